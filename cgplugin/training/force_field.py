"""The training job: check the data sets and the settings, resume or fit, and write the model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cgplugin import modelfile
from cgplugin.cg.dataset import Dataset
from cgplugin.cg.forcefield import ForceField
from cgplugin.cg.pair_search import compute_bead_spacing
from cgplugin.cg.terms import has_multiple_species_sets
from cgplugin.errors import InputError
from cgplugin.nn.architecture import Architecture
from cgplugin.runtime.devices import check_device
from cgplugin.runtime.files import PathLike
from cgplugin.runtime.progress import Progress, ignore_progress
from cgplugin.training import requirements
from cgplugin.training.conditions import get_stored_pressure, has_pressure, resolve_conditions
from cgplugin.training.jobs import JobContext, PreviousJob, reserve_checkpoints, reserve_model
from cgplugin.training.priors.force_scale import check_force_scale
from cgplugin.training.settings import DEFAULT_SETTINGS, Settings
from cgplugin.training.stages import fit_force_field


def train(
    data: Dataset | Sequence[Dataset],
    output: PathLike,
    settings: Settings = DEFAULT_SETTINGS,
    *,
    temperature: float | None = None,
    device: str = "cpu",
    resume: bool = False,
    overwrite: bool = False,
    progress: Progress = ignore_progress,
) -> ForceField:
    """Train a force field on `data`, write it to `output`, and return it.

    Several data sets give one force field for all of them and for new sequences, with the mapping
    of the first. `temperature` (K) is needed only if the data does not record it. Interrupted
    training continues unless `overwrite` is set. With `resume`, a finished model of the same job is
    returned unchanged.

    The model's `verdict` gives the result of its trial runs. A failed model is written and returned
    too, and one that is trained with `refine_rounds=0` is "unchecked".
    """
    check_device(device)
    output = Path(output)
    datasets = [data] if isinstance(data, Dataset) else list(data)
    inputs = [dataset.source_path for dataset in datasets]
    datasets = _unify_bead_types([dataset.with_temperature(temperature) for dataset in datasets])
    if settings.electrostatics and len(datasets) > 1:
        raise InputError(
            "`electrostatics` needs exactly one data set, since bead charges belong to one "
            f"molecule; got {len(datasets)}"
        )
    if settings.electrostatics and datasets[0].charges is None:
        raise InputError(
            "the data set has no bead charges; map it again with `electrostatics=True`"
        )
    with reserve_model(output, inputs=inputs, resume=resume, overwrite=overwrite) as previous:
        settings = resolve_conditions(settings, datasets, previous.identity if previous else {})
        identity = _identify_job(datasets, settings, previous)
        if previous and previous.finished_model:
            return previous.finished_model
        architecture = _check_job(datasets, settings, device, is_new=previous is None)
        with reserve_checkpoints(output, inputs=inputs, overwrite=overwrite) as directory:
            job = JobContext(identity, directory, device, progress)
            model = fit_force_field(datasets, settings, architecture, job)
            model.save(output)
    return model


def _unify_bead_types(datasets: list[Dataset]) -> list[Dataset]:
    """Return the data sets with one list of bead types. Raises if they cannot share a model."""
    if not datasets:
        raise InputError("`data` is empty; expected at least one data set")
    if len(datasets) == 1:
        return datasets
    properties: dict[str, list] = {
        "temperature": [data.temperature for data in datasets],
        "mapping scheme": [data.mapping.mapping_scheme for data in datasets],
        "periodicity": [data.cells is not None for data in datasets],
    }
    for name, values in properties.items():
        if len(set(values)) > 1:
            raise InputError(f"the data sets differ in {name}, {values}; train on those that agree")
    mappings = [data.mapping.with_shared_types() for data in datasets]
    if not has_multiple_species_sets(mappings):  # the same molecules keep all their types
        mappings = [data.mapping for data in datasets]
    type_names = tuple(dict.fromkeys(name for mapping in mappings for name in mapping.types))
    return [
        replace(data, mapping=replace(mapping, bead_type_names=type_names))
        for data, mapping in zip(datasets, mappings, strict=True)
    ]


def _identify_job(
    datasets: Sequence[Dataset], settings: Settings, previous: PreviousJob | None
) -> dict[str, Any]:
    """Return the identity of all input. Raises if `previous` had other input."""
    digests = " ".join(data.compute_digest() for data in datasets)
    identity = {"data_set": digests, **settings.to_manifest()}
    if previous is None:
        return identity
    stored_identity = previous.identity
    if any(map(has_pressure, datasets)):
        stored_identity = stored_identity | {"pressure": get_stored_pressure(stored_identity)}
    modelfile.check_same_job(previous.path, stored_identity, identity)
    return {name: previous.identity.get(name) for name in identity}  # as its checkpoints store it


def _check_job(
    datasets: Sequence[Dataset], settings: Settings, device: str, is_new: bool
) -> Architecture:
    """Raise `InputError` for a job that cannot succeed, and return its architecture."""
    for data in datasets:
        Dataset.check_length(len(data))
    spacing = max(compute_bead_spacing(data.positions[0]) for data in datasets)
    architecture = requirements.choose_architecture(settings, spacing, [d.cells for d in datasets])
    requirements.check_training_memory(settings, architecture, datasets, device)
    for data in datasets:
        check_force_scale(data)
    if not (settings.refine_rounds or any(data.has_forces for data in datasets)):
        raise InputError(
            "data without forces trains by refinement alone; `refine_rounds` must be at least 1, "
            "got 0"
        )
    if is_new:  # a job that has checkpoints finishes, and gets its verdict
        requirements.check_training_samples(settings, datasets)
    return architecture
