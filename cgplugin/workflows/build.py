"""The main workflow: reference, mapping, training, a run and a report, in one directory."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from cgplugin.cg.complexes import may_be_complex
from cgplugin.cg.dataset import Dataset
from cgplugin.cg.forcefield import ForceField
from cgplugin.cg.mapping import Mapping
from cgplugin.cg.verdict import Verdict
from cgplugin.chemistry.structure import Structure
from cgplugin.dynamics import reference, run
from cgplugin.dynamics.tempering import build_temperature_ladder
from cgplugin.errors import InputError, JobMismatchError, UnstableError
from cgplugin.io.topology import select_atoms
from cgplugin.io.trajectory import open_trajectory
from cgplugin.reports.comparison import Comparison
from cgplugin.runtime.devices import check_device
from cgplugin.runtime.files import PathLike
from cgplugin.runtime.progress import Progress, ignore_progress
from cgplugin.training.force_field import train
from cgplugin.training.requirements import check_planned_training
from cgplugin.training.settings import DEFAULT_SETTINGS, Settings
from cgplugin.units import PICOSECOND
from cgplugin.workflows.beads import locate_mapping_choice
from cgplugin.workflows.build_directory import BuildDirectory
from cgplugin.workflows.build_mapping import (
    DEFAULT_BEADS,
    MappingOptions,
    MappingPlan,
    plan_mapping,
)
from cgplugin.workflows.compare import compare
from cgplugin.workflows.mapping import map_trajectories

_PERIODIC_REPLICA_COUNT, _PERIODIC_RUN_TIME = 4, 200 * PICOSECOND


def build(
    molecule: PathLike | Structure,
    output_directory: PathLike,
    *,
    beads: PathLike = DEFAULT_BEADS,
    select: str | None = None,
    settings: Settings = DEFAULT_SETTINGS,
    charge: int | None = None,
    reference_time: float | None = None,
    run_time: float | None = None,
    replicas: int | None = None,
    tempering: float | None = None,
    temperature: float = 300.0,
    force_field: Sequence[str] = (),
    system: PathLike | None = None,
    calculator: Any = None,
    calculator_options: dict[str, Any] | str | None = None,
    vacuum: bool = False,
    device: str = "cpu",
    resume: bool = False,
    overwrite: bool = False,
    progress: Progress = ignore_progress,
) -> tuple[ForceField, Comparison]:
    """Build a force field from a structure file, a SMILES or the name of a bundled molecule.

    Raw input is prepared first, and `progress` receives the notes on that. `molecule` may also be
    a prepared `Structure`. The all-atom forces are chosen as in `plan_reference`.

    Times are in fs, and `temperature` and `tempering` in K. Returns the force field and its
    comparison with the reference. The comparison's `verdict` is stored in the model too; a model
    that does not pass raises no error.

    With `resume`, a change to the input of the reference raises `InputError`. Any other change,
    including an edit of data.beads.txt, repeats the step that it affects and all later ones.
    """
    directory, has_calculator = BuildDirectory(Path(output_directory)), calculator is not None
    mapping_options = MappingOptions(beads, select, settings.electrostatics is not None, charge)
    run_options = run.RunOptions(run_time, replicas, tempering=tempering, seed=settings.seed)
    check_device(device)
    if has_calculator and not reference_time:
        raise InputError(
            "`reference_time` is required with `calculator`, whose cost per step is unknown"
        )
    if isinstance(molecule, Structure):
        structure = molecule
    else:
        structure = reference.load_start_structure(
            molecule, has_system=bool(system), has_calculator=has_calculator
        )
        if structure.notes:
            progress("Preparation", 1, 1, "; ".join(structure.notes))
    with directory.lock():
        # Every step is planned and checked before anything is computed or deleted.
        checkpoint = directory.read_checkpoint() if resume else {}
        atoms, uses_files = select_atoms(structure, select), not (system or has_calculator)
        is_flexible = uses_files and (beads == "atoms" or _was_flexible(checkpoint, len(atoms)))
        config = reference.plan_reference(
            structure,
            time=reference_time,
            temperature=temperature,
            force_field=force_field,
            flexible=is_flexible,
            system=system,
            calculator=calculator,
            calculator_options=calculator_options,
            seed=settings.seed,
            vacuum=vacuum,
            pressure=settings.pressure if uses_files else None,
        )
        if resume:
            reference.check_resumable(config, directory.reference)
        if not (resume and directory.trajectory.exists()):
            reference.check_reference_size(config, directory.reference)
        plan = plan_mapping(directory, checkpoint, config, atoms, mapping_options)
        plan.identity["flexible"] = is_flexible
        inputs = [*config.source_files, locate_mapping_choice(plan.options.beads)]
        directory.check_outputs(
            inputs, writes_beads=plan.writes_beads, resume=resume, overwrite=overwrite
        )
        if plan.is_stale or not directory.has_training_results():
            _check_training(config, plan, settings)
        run_options = _plan_run(directory, plan.draft, config, run_options)

        if overwrite:
            directory.remove_results()
            if plan.writes_beads:
                directory.remove_beads(progress)
        data = _update_dataset(directory, checkpoint, config, plan, progress)
        train_model = partial(
            train, data, directory.model, settings, device=device, progress=progress
        )
        try:
            model = train_model(resume=True)
        except JobMismatchError:
            _check_training(config, plan, settings)
            directory.remove_training_results(progress)
            model = train_model()
        model = _store_parameter_source(directory, model, config.settings.get("parameters"))
        return _validate_model(directory, model, run_options, progress)


def _was_flexible(checkpoint: dict[str, Any], atom_count: int) -> bool:
    """Return whether the resumed reference is flexible. It stays so if `beads` changes."""
    mapping = checkpoint.get("mapping")  # without the key "flexible", one bead per atom implies it
    return checkpoint.get("flexible", isinstance(mapping, list) and len(mapping[0]) == atom_count)


def _check_training(
    config: reference.ReferenceConfig, plan: MappingPlan, settings: Settings
) -> None:
    check_planned_training(
        settings,
        plan.draft,
        plan.start,
        config.structure.cell,
        config.frames_per_walker * config.walker_count,
        pressure=config.pressure,
        ionic_strength=config.ionic_strength,
    )


def _plan_run(
    directory: BuildDirectory,
    mapping: Mapping,
    config: reference.ReferenceConfig,
    options: run.RunOptions,
) -> run.RunOptions:
    """Return `options` with the default time and replica count, after checking the run's size."""
    cell, temperature, bead_count = config.structure.cell, config.sampler.temperature, len(mapping)
    is_periodic = (
        cell is not None and mapping.molecule_count > 1 and not may_be_complex(mapping, cell)
    )
    time, replicas, temperature_count = options.time, options.replicas, 1
    if options.tempering is not None:
        ladder = build_temperature_ladder(temperature, options.tempering, bead_count)
        temperature_count = len(ladder)
    if replicas is None:
        replicas = _PERIODIC_REPLICA_COUNT if is_periodic else run.DEFAULT_REPLICAS
        replicas = temperature_count * max(2, replicas // temperature_count)
    if time is None:  # for one molecule, 2 ns up to 8 beads, and less for more
        picoseconds = max(20, round(2000 * (8 / max(bead_count, 8)) ** 1.5, -1))
        time = _PERIODIC_RUN_TIME if is_periodic else picoseconds * PICOSECOND
    run.check_run_size(
        directory.run,
        bead_count=bead_count,
        is_periodic=is_periodic,
        replicas=replicas,
        rungs=temperature_count,
        time=time,
        save_every=PICOSECOND,
        reusable_bytes=run.count_trajectory_bytes(directory.run),
    )
    return replace(options, time=time, replicas=replicas)


def _update_dataset(
    directory: BuildDirectory,
    checkpoint: dict[str, Any],
    config: reference.ReferenceConfig,
    plan: MappingPlan,
    progress: Progress,
) -> Dataset:
    """Finish the reference and return the data set, which is mapped again only if it is stale."""
    had_reference = directory.trajectory.exists()
    if not checkpoint:
        directory.write_checkpoint(plan.identity)
    trajectory = reference.run_reference(
        config, directory.reference, resume=True, progress=progress
    )
    reference_identity = open_trajectory(trajectory.path).settings
    previous_identity = checkpoint.get("reference", reference_identity if had_reference else {})
    if plan.is_stale or previous_identity != reference_identity:
        directory.remove_training_results(progress)
        directory.data.unlink(missing_ok=True)
        if plan.writes_beads:
            directory.remove_beads(progress)
    directory.write_checkpoint(plan.identity | {"reference": reference_identity})
    if not directory.data.exists():
        map_trajectories(
            directory.reference / "topology.pdb",
            [trajectory.path],
            directory.data,
            **vars(plan.options),
            pressure=trajectory.pressure,
            ionic_strength=trajectory.ionic_strength,
            progress=progress,
        )
    return Dataset.load(directory.data)


def _store_parameter_source(
    directory: BuildDirectory, model: ForceField, source: str | None
) -> ForceField:
    """Record in the model which small-molecule parameters its reference used, if any."""
    if source and model.provenance.get("reference") != source:
        model = replace(model, provenance=model.provenance | {"reference": source})
        model.save(directory.model)
    return model


def _validate_model(
    directory: BuildDirectory, model: ForceField, options: run.RunOptions, progress: Progress
) -> tuple[ForceField, Comparison]:
    """Run the model, compare the run with the reference, and store the verdict."""
    directory.report.unlink(missing_ok=True)
    try:
        _continue_or_restart_run(directory.run, model, options, progress)
    except UnstableError as error:
        _store_verdict(directory, model, Verdict("failed", f"its run was unstable: {error}"))
        raise
    comparison = compare(directory.data, directory.run, directory.report, progress=progress)
    return _store_verdict(directory, model, comparison.verdict), comparison


def _continue_or_restart_run(
    directory: Path, model: ForceField, options: run.RunOptions, progress: Progress
) -> None:
    run_model = partial(
        run.run_dynamics, model, directory, **options.to_keywords(), progress=progress
    )
    is_started = (directory / run.MODEL_COPY).exists() and (directory / run.CHECKPOINT).exists()
    # On resuming, an omitted `tempering` would be inherited.
    if is_started and run.open_run(directory).settings.get("tempering") == options.tempering:
        with suppress(JobMismatchError):
            run_model(resume=True)
            return
    run_model(overwrite=True)


def _store_verdict(directory: BuildDirectory, model: ForceField, verdict: Verdict) -> ForceField:
    assessed = replace(model, verdict=verdict, source_paths=(directory.model.resolve(),))
    if verdict != model.verdict:
        assessed.save(directory.run / run.MODEL_COPY)
        assessed.save(directory.model)
    return assessed
