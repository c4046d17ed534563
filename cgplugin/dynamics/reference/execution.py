"""Running a planned reference in stages, with one checkpoint file per stage and walker."""

from dataclasses import replace
from pathlib import Path

import joblib
import numpy as np

from cgplugin import modelfile
from cgplugin.dynamics.reference import identity
from cgplugin.dynamics.reference.bias import BiasLearner
from cgplugin.dynamics.reference.planning import ReferenceConfig
from cgplugin.dynamics.reference.schedule import create_schedule
from cgplugin.errors import InputError
from cgplugin.io.pdb import set_topology_cell, write_pdb
from cgplugin.io.trajectory import Trajectory, open_trajectory, write_trajectory
from cgplugin.numerics.geometry import compute_dihedrals
from cgplugin.runtime.files import PathLike
from cgplugin.runtime.memory import check_disk_space, check_memory
from cgplugin.runtime.outputs import reserve_directory
from cgplugin.runtime.progress import Progress, ignore_progress
from cgplugin.runtime.workers import create_process_pool
from cgplugin.units import format_time

_TOPOLOGY, _TRAJECTORY, _PARTS = "topology.pdb", "trajectory.h5", "reference-*.part"
PRODUCTS, CHECKPOINTS = (_TOPOLOGY,), (_PARTS, _TRAJECTORY)
_PART_KIND = "reference checkpoint"
_DERIVED_KEYS = ("ionic_strength", "permittivity")  # the System determines these settings
_MAX_STEPS = 10**11  # weeks of CPU time for the smallest molecules


def run_reference(
    plan: ReferenceConfig,
    output_directory: PathLike,
    *,
    scheduler: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: Progress = ignore_progress,
) -> Trajectory:
    """Run `plan`, and write topology.pdb and trajectory.h5 into `output_directory`.

    The walkers run on this machine's cores, or on the Dask cluster of `scheduler`; the number of
    workers does not change the sampling. `resume` continues the same job, or returns its result.
    """
    directory, structure = Path(output_directory), plan.structure
    path = directory / _TRAJECTORY
    if not (resume and path.exists()):  # before `overwrite` deletes anything
        check_reference_size(plan, directory)
    with reserve_directory(
        directory,
        PRODUCTS,
        CHECKPOINTS,
        inputs=plan.source_files,
        resume=resume,
        overwrite=overwrite,
    ):
        plan = check_resumable(plan, directory)
        if not path.exists():
            parts = _run_stages(plan, directory, scheduler, progress)
            topology = set_topology_cell(structure.topology, structure.cell)
            write_pdb(directory / _TOPOLOGY, topology, structure.positions)
            frame_count = plan.frames_per_walker * plan.walker_count
            numbers = structure.molecule.numbers
            write_trajectory(
                Trajectory(path, numbers, plan.constraints, frame_count, plan.settings),
                (modelfile.read_contents(part, _PART_KIND).arrays for part in parts),
            )
        for part in directory.glob(_PARTS):
            part.unlink()
        return replace(open_trajectory(path), settings=plan.settings)


def check_reference_size(plan: ReferenceConfig, directory: Path) -> None:
    """Raise if the run exceeds the disk space of `directory`, the memory or the step limit.

    Files of an earlier run in `directory` count as free space, since they are resumed or deleted.
    """
    schedule, atom_count = plan.schedule, len(plan.structure.molecule)
    frame_count, walker_count = schedule.frame_count, schedule.walker_count
    frame_bytes = 24 * atom_count + 16 + (0 if plan.structure.cell is None else 72)
    part_overhead = 48 * atom_count + 4096  # the walker's state, the header and block rounding
    # Each recorded frame is in a checkpoint and in trajectory.h5 until the run ends.
    stored_frames = schedule.adaptation_frame_count + 2 * frame_count
    walker_bytes = stored_frames * frame_bytes + schedule.stage_count * part_overhead
    existing = sum(path.stat().st_size for name in CHECKPOINTS for path in directory.glob(name))
    job = f"a reference of {frame_count * walker_count:,} frames of {atom_count:,} atoms"
    remedy = "shorten the time, or use a longer `save_every` or fewer `walkers`"
    check_disk_space(walker_count * walker_bytes - existing, directory, job, remedy)
    stage_frames = max(
        schedule.adaptation_stage_frames, min(schedule.production_stage_frames, frame_count)
    )
    check_memory(3 * walker_count * (stage_frames * frame_bytes + part_overhead), job, remedy)
    if (step_count := plan.settings["time"] / plan.sampler.timestep) > _MAX_STEPS:
        raise InputError(
            f"the time {format_time(plan.settings['time'])} needs {step_count:.2g} steps, and the "
            f"limit is {_MAX_STEPS:.0e}; shorten the time"
        )


def check_resumable(plan: ReferenceConfig, directory: Path) -> ReferenceConfig:
    """Raise if `directory` holds the results of another job. Nothing is written.

    Returns the plan that continues them. It differs from `plan` only for results that store no
    input digests, whose default number of walkers was their machine's number of cores.
    """
    if (directory / _TRAJECTORY).exists():
        trajectory = open_trajectory(directory / _TRAJECTORY)
        stored, frame = trajectory.settings, trajectory.spread_positions(1)[0]
    elif parts := sorted(directory.glob(_PARTS)):
        part = modelfile.read_contents(parts[0], _PART_KIND)
        stored, frame = part.manifest, part.arrays["positions"][0]
    else:
        return plan
    expected = {name: value for name, value in plan.settings.items() if name not in _DERIVED_KEYS}
    if identity.matches_system_digest(stored.get("system", ""), plan.sampler.system_xml):
        del expected["system"]
    if identity.has_input_digests(stored):
        modelfile.check_same_job(directory, stored, expected)
        return plan
    compared = {"system", *stored} - ({"number_of_walkers"} if plan.has_default_walkers else set())
    modelfile.check_same_job(
        directory, stored, {name: value for name, value in expected.items() if name in compared}
    )
    identity.check_stored_structure(directory, plan.structure, frame)
    settings = stored | {name: plan.settings[name] for name in ("pressure", *_DERIVED_KEYS)}
    if "number_of_walkers" not in stored:  # a finished trajectory, which needs no schedule
        return replace(plan, settings=settings)
    schedule = create_schedule(settings, plan.structure, len(plan.sampler.torsions) > 0)
    return replace(plan, settings=settings, schedule=schedule)


def _run_stages(
    plan: ReferenceConfig, directory: Path, scheduler: str | None, progress: Progress
) -> list[Path]:
    """Run the stages that are not on disk yet. Return the production parts, walker by walker."""
    schedule, settings, walkers = plan.schedule, plan.settings, range(plan.walker_count)
    stage_frames = schedule.list_stage_frames()
    parts = [
        [directory / f"reference-{stage:04d}-{walker:03d}.part" for walker in walkers]
        for stage in range(len(stage_frames))
    ]
    adaptation_steps = round(schedule.adaptation_frame_interval / plan.sampler.timestep)
    adaptation_sampler = replace(plan.sampler, steps_per_frame=adaptation_steps)
    learner = BiasLearner(len(plan.sampler.torsions))
    states = [{"last_positions": plan.structure.positions} for _ in walkers]
    completed_frames, total_frames = 0, sum(stage_frames)
    progress("Reference", completed_frames, total_frames)
    with create_process_pool(plan.walker_count, scheduler=scheduler) as pool:
        for stage, (frame_count, paths) in enumerate(zip(stage_frames, parts, strict=True)):
            is_adapting = stage < schedule.adaptation_stage_count
            if all(path.exists() for path in paths):
                states = [modelfile.read_contents(path, _PART_KIND).arrays for path in paths]
            else:
                sampler = adaptation_sampler if is_adapting else plan.sampler
                states = pool(
                    joblib.delayed(sampler.advance_walker)(
                        {name: array for name, array in state.items() if name.startswith("last_")},
                        learner.bias,
                        frame_count,
                        [settings["seed"], stage, walker],
                    )
                    for walker, state in enumerate(states)
                )
                for path, state in zip(paths, states, strict=True):
                    modelfile.write_contents(
                        path, modelfile.FileContents(_PART_KIND, settings, state)
                    )
            if schedule.learns_bias and (is_adapting or learner.is_always_adaptive):
                positions = np.concatenate([state["positions"] for state in states])
                learner.add_samples(compute_dihedrals(positions, plan.sampler.torsions))
            completed_frames += frame_count
            note = "equilibrating" if is_adapting else format_time(settings["time"])
            progress("Reference", completed_frames, total_frames, note)
    production_parts = parts[schedule.adaptation_stage_count :]
    return [paths[walker] for walker in walkers for paths in production_parts]
