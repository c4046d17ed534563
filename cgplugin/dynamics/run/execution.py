"""Integrating the replicas of a coarse-grained run, and writing its frames and checkpoints."""

from pathlib import Path
from time import perf_counter

import numpy as np

from cgplugin import modelfile
from cgplugin.cg.forcefield import ForceField, load_force_field
from cgplugin.dynamics.langevin import Replicas
from cgplugin.dynamics.run.directory import (
    CHECKPOINT,
    CHECKPOINTS,
    MODEL_COPY,
    PRODUCTS,
    TOPOLOGY,
    WEIGHTS,
    Run,
    remove_derived_files,
)
from cgplugin.dynamics.run.planning import RunOptions, RunPlan, check_run
from cgplugin.dynamics.starts import start_positions
from cgplugin.dynamics.tempering import ReplicaExchange
from cgplugin.errors import InputError
from cgplugin.io import dcd
from cgplugin.io.bead_topology import write_bead_files
from cgplugin.runtime.files import PathLike, write_atomically
from cgplugin.runtime.outputs import lock_directory, reserve_directory
from cgplugin.runtime.progress import Progress, ignore_progress


def run_dynamics(
    model: ForceField | PathLike,
    output_directory: PathLike,
    *,
    time: float | None = None,
    replicas: int | None = None,
    timestep: float | None = None,
    save_every: float | None = None,
    friction: float | None = None,
    start: str | None = None,
    temperature: float | None = None,
    tempering: float | None = None,
    rungs: int | None = None,
    seed: int | None = None,
    threads: int | None = None,
    device: str = "cpu",
    scheduler: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: Progress = ignore_progress,
) -> Run:
    """Run Langevin NVT dynamics of `model` for `time` per replica, into `output_directory`.

    Times are in fs, `friction` in 1/fs and temperatures in K. `tempering` enables replica exchange
    between `rungs` temperatures, and is the highest of them.

    An omitted option is taken from the resumed run, where only `time` may change. The defaults
    are 1 ns, 64 replicas (1 for a box), the model's time step and temperature, one frame per ps, a
    friction of 1/ps, Boltzmann-distributed starts and a random seed. Replacing or extending a run
    deletes the report that `compare` wrote into its directory.
    """
    directory, force_field = Path(output_directory), load_force_field(model)
    options = RunOptions(
        time, replicas, timestep, save_every, friction, start, temperature, tempering, rungs, seed
    )
    with lock_directory(directory):
        plan = check_run(
            force_field,
            directory,
            options,
            bead_count=len(force_field.mapping),
            threads=threads,
            resume=resume,
            overwrite=overwrite,
        )
        settings, digest = plan.settings, force_field.compute_digest()
        settings.setdefault("model", digest)
        modelfile.check_same_job(directory, settings, {"model": digest})
        starts = start_positions(
            force_field, settings["replicas"], settings["start"], settings["seed"]
        )
        keywords = {name: settings[name] for name in ("timestep", "friction", "seed")}
        keywords |= {"threads": threads, "device": device, "scheduler": scheduler}
        if len(plan.temperatures) > 1:
            ensemble: Replicas = ReplicaExchange(force_field, starts, plan.temperatures, **keywords)
        else:
            ensemble = Replicas(force_field, starts, temperature=plan.temperatures, **keywords)
        if plan.checkpoint:
            ensemble.restore_checkpoint(plan.checkpoint)
            run = Run.from_manifest(directory, force_field, plan.checkpoint.manifest)
            _check_trajectories(run, plan.state["frames"])
        will_advance = ensemble.step < round(plan.state["time"] / ensemble.timestep)
        if will_advance and (directory / CHECKPOINT).exists():
            remove_derived_files(directory)
        with reserve_directory(  # `check_run` has checked the inputs, under this lock
            directory, PRODUCTS, CHECKPOINTS, inputs=(), resume=resume, overwrite=overwrite
        ):
            return _write_run(directory, force_field, ensemble, plan, starts[0], progress)


def _check_trajectories(run: Run, frame_count: int) -> None:
    """Raise unless every trajectory holds the `frame_count` frames of the checkpoint."""
    layout = len(run.force_field.mapping), run.force_field.cell is not None
    for path in run.trajectory_paths:
        actual_count = dcd.count_frames(path, *layout) if path.exists() else 0
        if actual_count < frame_count:
            raise InputError(
                f"{path} has lost frames: expected {frame_count:,}, got {actual_count:,}; restore "
                "it, or pass `overwrite=True` to start the run again"
            )


def _write_run(
    directory: Path,
    force_field: ForceField,
    ensemble: Replicas,
    plan: RunPlan,
    start: np.ndarray,
    progress: Progress,
) -> Run:
    """Advance `ensemble` to the plan's time, with a checkpoint after every chunk of frames."""
    settings, state, cell = plan.settings, dict(plan.state), force_field.cell

    def write_checkpoint() -> Run:
        checkpoint = ensemble.create_checkpoint()
        checkpoint.manifest.update(state | {"settings": settings})
        modelfile.write_contents(directory / CHECKPOINT, checkpoint)
        return Run.from_manifest(directory, force_field, checkpoint.manifest)

    run = write_checkpoint()
    if not (directory / MODEL_COPY).exists():
        force_field.save(directory / MODEL_COPY)
    write_bead_files(directory / TOPOLOGY, force_field.mapping, start, cell)
    paths = run.trajectory_paths
    for path in paths:
        if state["frames"] == 0:
            dcd.create_file(path, len(start), settings["save_every"], cell is not None)
        dcd.write_frames(path, state["frames"], np.empty((0, *start.shape)), cell)  # truncates

    previous_time, checkpoint_step = None, ensemble.step
    for frames in ensemble.run(state["time"], settings["save_every"]):
        for replica, path in enumerate(paths if len(frames) else ()):
            dcd.write_frames(path, state["frames"], frames[:, replica], cell)
        if ensemble.step == checkpoint_step:
            continue  # these frames precede an instability, and the checkpoint stays before them
        # The first chunk is not timed: it is one step, and includes loading the kernels.
        now = perf_counter()
        state["seconds"] += now - (previous_time or now)
        state["frames"] += len(frames)
        previous_time, checkpoint_step, run = now, ensemble.step, write_checkpoint()
        note = f"{run.ns_per_day:,.0f} ns/day" if run.wall_seconds else ""
        progress("Dynamics", ensemble.step, round(state["time"] / ensemble.timestep), note)
    if len(plan.temperatures) > 1:
        with write_atomically(directory / WEIGHTS) as path, path.open("wb") as file:
            np.save(file, run.compute_weights())
    return run
