"""Train a MoINN model on a library of molecules, and plot its types."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cgplugin import modelfile
from cgplugin.errors import InputError, OutputExistsError
from cgplugin.io.libraries import Energy, Library, Source, read_library
from cgplugin.moinn.model import MoINN
from cgplugin.reports.html import save_figure
from cgplugin.reports.moieties.plots import plot_common_moieties
from cgplugin.runtime.devices import check_device
from cgplugin.runtime.files import PathLike
from cgplugin.runtime.memory import check_memory
from cgplugin.runtime.outputs import reject_resume_with_overwrite, reserve_directory, reserve_files
from cgplugin.runtime.progress import Progress, ignore_progress
from cgplugin.training.loop import Schedule, clear_checkpoints, get_checkpoint_directory
from cgplugin.training.moinn import compute_clustering_scores, train_features, train_head
from cgplugin.training.moinn_settings import DEFAULT_SETTINGS, MoINNSettings
from cgplugin.version import __version__
from cgplugin.workflows.library_outputs import list_input_files
from cgplugin.workflows.moieties import take_census

_MAX_VALIDATION_SIZE = 1_000
_SAMPLES_PER_STAGE = 150_000  # the default number of molecules times epochs
_MAX_STEPS_PER_DAY = 86_400_000  # no device takes less than 1 ms for a step
_MAX_DAYS = 365
_BYTES_PER_ATOM_PAIR = 40  # the loss keeps at least ten float32 matrices per molecule
_GRAPH_KEY = "set_of_molecular_graphs"
_JOB_KIND = "MoINN training checkpoint"


@dataclass(frozen=True)
class MoINNTrainingResult:
    """The trained model, the molecules that were read, and the path of the plot of the types."""

    model: MoINN
    library: Library
    chart: Path


@dataclass(frozen=True)
class _TrainingJob:
    library: Library
    settings: MoINNSettings
    feature_model: MoINN | None  # supplies frozen features
    training: np.ndarray  # indices into the library
    validation: np.ndarray

    @property
    def schedule(self) -> Schedule:
        settings, count = self.settings, len(self.training)
        epochs = settings.epochs or int(np.clip(round(_SAMPLES_PER_STAGE / count), 3, 300))
        batch_size = int(np.clip(count // 8, 2, 32))
        return Schedule(epochs, batch_size, 3e-4 if settings.end_to_end else 3e-3, patience=epochs)


def train_moinn(
    source: Source,
    output: PathLike,
    settings: MoINNSettings = DEFAULT_SETTINGS,
    *,
    features: PathLike | None = None,
    energy: Energy | None = None,
    sample: int | None = None,
    device: str = "cpu",
    resume: bool = False,
    overwrite: bool = False,
    progress: Progress = ignore_progress,
) -> MoINNTrainingResult:
    """Train a model on `source`, or on a random `sample` of it, and write the model to `output`.

    The pretrained variant takes frozen features from the MoINN model `features`, or first fits
    them to the property `energy`. Interrupted training continues unless `overwrite` is set.
    """
    check_device(device)
    output, directory = Path(output), get_checkpoint_directory(Path(output))
    chart = output.with_name(f"{output.stem}.types.png")
    if (features or energy) and (settings.end_to_end or (features and energy)):
        raise InputError(
            "`features` and `energy` exclude each other, and require `variant='pretrained'`; got "
            + ("both" if features and energy else f"`variant={settings.variant!r}`")
        )
    reject_resume_with_overwrite(resume, overwrite)
    inputs = list_input_files(source, features)
    with reserve_files([output, chart], inputs=inputs, overwrite=overwrite or resume):
        is_started = any(directory.glob("*.checkpoint"))
        is_finished = resume and output.is_file() and not is_started
        if resume and chart.exists() and not (is_started or is_finished):
            raise OutputExistsError(f"{chart} exists; choose another name or pass `overwrite=True`")
        feature_model = MoINN.load(features) if features else None
        library = read_library(
            source,
            elements=feature_model.elements if feature_model else range(1, 119),
            energy=None if settings.end_to_end or feature_model else energy or Energy(),
            sample=sample,
            seed=settings.seed,
            progress=progress,
        )
        order = np.random.default_rng(settings.seed).permutation(len(library))
        job = _TrainingJob(library, settings, feature_model, *_split_indices(library, order))
        identity = _build_job_identity(job)
        if is_finished:
            model = MoINN.load(output)
            _check_same_job(output, model.provenance.get("training", {}), identity)
            return MoINNTrainingResult(model, library, chart)
        _check_job_size(job)
        with reserve_directory(
            directory,
            [],
            ["*.checkpoint"],
            inputs=inputs,
            resume=not overwrite,
            overwrite=overwrite,
        ):
            if (job_path := directory / "job.checkpoint").exists():
                stored_identity = modelfile.read_contents(job_path, _JOB_KIND).manifest
                _check_same_job(directory, stored_identity, identity)
            modelfile.write_contents(job_path, modelfile.FileContents(_JOB_KIND, identity, {}))
            model = _train_model(job, directory, device, progress)
            model.provenance |= {"cgplugin": __version__, "training": identity}
            subset = Library([library.entries[index] for index in order[:_MAX_VALIDATION_SIZE]])
            save_figure(plot_common_moieties(take_census(subset, model)), chart)
            model.save(output)
        clear_checkpoints(directory)
    return MoINNTrainingResult(model, library, chart)


def _split_indices(library: Library, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split the permutation `order` into training and validation indices.

    The model accepts every element of the library, so each must occur in the training set.
    """
    if len(library) < 2:
        raise InputError("training needs 2 molecules or more, including one for validation; got 1")
    validation, training = np.split(order, [np.clip(len(order) // 10, 1, _MAX_VALIDATION_SIZE)])
    numbers = library.molecules().numbers
    elements = set(np.concatenate([numbers[index] for index in training]).tolist())
    is_novel = np.array([not elements.issuperset(numbers[index].tolist()) for index in validation])
    training = np.concatenate([training, validation[is_novel]])
    return training, validation if is_novel.all() else validation[~is_novel]


def _build_job_identity(job: _TrainingJob) -> dict:
    """Return the settings and the input hashes that a resumed job must match."""
    entries, molecules = job.library.entries, job.library.molecules()
    geometries = {
        "numbers": np.concatenate(molecules.numbers),
        "positions": np.concatenate(molecules.positions),
    }
    graphs = {
        "sizes": np.array([(len(e.numbers), e.bonds.shape[1]) for e in entries], np.int64),
        "bonds": np.concatenate(molecules.bonds, axis=1).astype(np.int64),
    }
    energies = {"energies": [entry.energy or 0.0 for entry in entries]}
    return {
        "data_set": modelfile.FileContents("", energies, geometries).compute_digest(),
        **job.settings.to_manifest(),
        "features": job.feature_model and job.feature_model.to_stored().compute_digest(),
        _GRAPH_KEY: modelfile.FileContents("", {}, graphs).compute_digest(),
    }


def _check_same_job(path: Path, stored: dict, requested: dict) -> None:
    """Raise if `requested` differs from `stored`, in which the hash of the graphs is optional."""
    modelfile.check_same_job(path, {_GRAPH_KEY: requested[_GRAPH_KEY]} | stored, requested)


def _check_job_size(job: _TrainingJob) -> None:
    """Raise if the job cannot fit in memory or finish in a year."""
    schedule, atom_count = job.schedule, max(len(entry.numbers) for entry in job.library.entries)
    check_memory(
        _BYTES_PER_ATOM_PAIR * schedule.batch_size * atom_count**2,
        f"a batch of {schedule.batch_size} molecules of up to {atom_count:,} atoms",
        "train on smaller molecules",
    )
    step_count = schedule.epochs * -(-len(job.training) // schedule.batch_size)
    if step_count > _MAX_STEPS_PER_DAY * _MAX_DAYS:
        raise InputError(
            f"`epochs={schedule.epochs}` gives {step_count:,} steps, which would take at least "
            f"{step_count // _MAX_STEPS_PER_DAY:,} days; the limit is {_MAX_DAYS} days"
        )


def _train_model(
    job: _TrainingJob, checkpoint_directory: Path, device: str, progress: Progress
) -> MoINN:
    molecules, settings, seed = job.library.molecules(), job.settings, job.settings.seed
    if base := job.feature_model:
        model = MoINN(base.elements, base.architecture, settings.type_count, seed)
        model.representation = base.representation
    else:
        elements = np.unique(np.concatenate(molecules.numbers))
        model = MoINN(elements, settings.preset.architecture, settings.type_count, seed)
    model.provenance = {"molecules": len(job.training), "validation_molecules": len(job.validation)}
    if not (base or settings.end_to_end):
        energy_objective = train_features(
            model,
            molecules,
            np.array([entry.energy for entry in job.library.entries]),
            job.training,
            job.validation,
            replace(job.schedule, learning_rate=1e-3),
            checkpoint_directory / "features.checkpoint",
            progress,
            seed=seed,
            device=device,
        )
        error = energy_objective.mean_absolute_error(job.validation)
        model.provenance["validation_mae_ev"] = round(error, 4)
    train_head(
        model,
        molecules,
        job.training,
        job.validation,
        job.schedule,
        settings.effective_entropy_weight,
        seed,
        checkpoint_directory / "types.checkpoint",
        progress,
        objective=settings.objective,
        end_to_end=settings.end_to_end,
        warm_up=settings.warm_up_fractions,
        noise=settings.preset.noise,
        device=device,
    )
    scores = compute_clustering_scores(model, molecules, job.validation, settings.objective)
    model.provenance |= {f"validation_{name}": value for name, value in scores.items()}
    return model
