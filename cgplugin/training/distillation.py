"""Distillation of a large force field into a small one, from its noise-free energies and forces."""

from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter

import numpy as np

from cgplugin import modelfile
from cgplugin.cg.dataset import Dataset
from cgplugin.cg.forcefield import ForceField, Network, load_force_field
from cgplugin.cg.model import NetworkEnergy
from cgplugin.cg.pair_search import compute_bead_spacing
from cgplugin.cg.transfer import has_shared_tables
from cgplugin.dynamics.langevin import Replicas
from cgplugin.dynamics.pressure import calibrate_pressure, compute_mean_pressure
from cgplugin.dynamics.starts import start_positions
from cgplugin.dynamics.timestep import select_timestep
from cgplugin.engine import create_backend
from cgplugin.errors import InputError
from cgplugin.nn.architecture import Architecture
from cgplugin.numerics.statistics import compute_js_divergence
from cgplugin.runtime.devices import check_device
from cgplugin.runtime.files import PathLike
from cgplugin.runtime.progress import Progress, ignore_progress
from cgplugin.training import requirements
from cgplugin.training.force_matching import JointObjective, MatchingObjective, compute_dataset_loss
from cgplugin.training.jobs import JobContext, reserve_checkpoints, reserve_model
from cgplugin.training.loop import Schedule, run_training_loop
from cgplugin.training.settings import PRESETS, check_epochs
from cgplugin.training.soap import Soap
from cgplugin.training.validation import evaluate_student
from cgplugin.units import BAR, compute_thermal_energy
from cgplugin.version import __version__

_DEFAULT_ARCHITECTURE = PRESETS["default"].architecture
_SAMPLE_COUNT, _PERIODIC_SAMPLE_COUNT = 400_000, 100_000  # frames × beads, by default
_STEPS_PER_FRAME = 25
# The teacher runs with lower torsional barriers and at a higher temperature, so that its frames
# also cover barriers, rare basins and the tails of distributions.
_BARRIER_REDUCTION, _TEMPERATURE_FACTOR = 0.6, 1.2
_ENERGY_WEIGHT = 0.95  # these energies are exact, and they set the basins' populations
_LEARNING_RATE = 1e-2
_MIN_FRAME_COUNT = 50
_INHERITED_PROVENANCE = ("pressure", "densities", "imported")


@dataclass(frozen=True)
class _StudentConfig:
    architecture: Architecture
    frame_count: int
    schedule: Schedule
    seed: int


def distill(
    model: ForceField | PathLike,
    output: PathLike,
    *,
    features: int = _DEFAULT_ARCHITECTURE.features,
    interactions: int = _DEFAULT_ARCHITECTURE.interactions,
    cutoff: float | None = None,
    frames: int | None = None,
    epochs: int = 20,
    seed: int = 0,
    device: str = "cpu",
    resume: bool = False,
    overwrite: bool = False,
    progress: Progress = ignore_progress,
) -> ForceField:
    """Train a small network on `frames` frames of `model`, write it to `output`, and return it.

    The student keeps the teacher's priors, pressure and solvent. `cutoff` is in Å.
    `provenance["distillation"]` holds its errors, and `verdict` says whether they are acceptable.
    A failed student is written and returned too.
    """
    check_device(device)
    teacher, output = load_force_field(model), Path(output)
    if teacher.network is None:
        raise InputError("the force field has no network, so there is nothing to distill")
    prior_model = _extract_prior_model(teacher)
    bead_count, is_periodic = len(teacher.mapping), teacher.cell is not None
    if cutoff is None:  # fewer interactions need a longer cutoff, which is cheap without a cell
        min_cutoff = 0 if is_periodic else _DEFAULT_ARCHITECTURE.cutoff
        cutoff = max(teacher.network.architecture.cutoff, min_cutoff)
    if frames is None:
        frames = max(200, (_PERIODIC_SAMPLE_COUNT if is_periodic else _SAMPLE_COUNT) // bead_count)
    architecture = Architecture(features, interactions, _DEFAULT_ARCHITECTURE.gaussians, cutoff)
    schedule = Schedule(epochs, max(1, requirements.BATCH_BEAD_COUNT // bead_count), _LEARNING_RATE)
    config = _StudentConfig(architecture, frames, schedule, seed)
    _check_job(teacher, config, device)
    identity = {
        "teacher": teacher.compute_digest(),
        "network": architecture.to_manifest(),
        "frames": frames,
        "epochs": epochs,
        "seed": seed,
    }
    inputs = teacher.source_paths
    with reserve_model(output, inputs=inputs, resume=resume, overwrite=overwrite) as previous:
        if previous:
            modelfile.check_same_job(previous.path, previous.identity, identity)
            if previous.finished_model:
                return previous.finished_model
        with reserve_checkpoints(output, inputs=inputs, overwrite=overwrite) as directory:
            job = JobContext(identity, directory, device, progress)
            student = _fit_student(teacher, prior_model, config, job)
            student.save(output)
    return student


def _check_job(teacher: ForceField, config: _StudentConfig, device: str) -> None:
    architecture, frame_count = config.architecture, config.frame_count
    if frame_count < _MIN_FRAME_COUNT:
        raise InputError(f"`frames` is {frame_count}; expected at least {_MIN_FRAME_COUNT}")
    check_epochs(config.schedule.epochs)
    positions, cell = teacher.starts[0], teacher.cell
    requirements.check_network_cutoff(architecture.cutoff, compute_bead_spacing(positions), cell)
    bead_count = frame_count * len(positions)
    requirements.check_frame_memory(bead_count, f"{frame_count:,} frames", "reduce `frames`")
    remedy = "reduce `features`, `interactions` or `cutoff`"
    batch_size = min(config.schedule.batch_size, frame_count)
    requirements.check_network_memory(architecture, positions, cell, batch_size, device, remedy)


def _fit_student(
    teacher: ForceField, prior_model: ForceField, config: _StudentConfig, job: JobContext
) -> ForceField:
    frames_path = job.checkpoint_directory / "frames.checkpoint"
    if not frames_path.exists():
        contents = _generate_teacher_dataset(teacher, config, job.progress).to_stored()
        contents.manifest["job"] = job.identity
        modelfile.write_contents(frames_path, contents)
    training, validation = Dataset.load(frames_path).split()
    network = NetworkEnergy(teacher.mapping, config.architecture, config.seed)
    network.readout.zero_output_weights()

    def export_model() -> ForceField:
        return replace(prior_model, network=network.to_network())

    sample, pressure = training.subsample(200), None
    if sample.cells is not None:
        pressure = compute_mean_pressure(teacher, sample.positions, sample.cells) / BAR
    objective = MatchingObjective(network, prior_model, training, _ENERGY_WEIGHT, pressure)
    run_training_loop(
        JointObjective(network, [objective]),
        np.arange(len(training)),
        lambda: compute_dataset_loss(export_model(), validation, _ENERGY_WEIGHT),
        config.schedule,
        task="Distilling",
        format_status="validation loss {:.2g}".format,
        seed=config.seed,
        optimizer=Soap(network.parameters(), _LEARNING_RATE),
        device=job.device,
        checkpoint_path=job.checkpoint_directory / "matching.checkpoint",
        progress=job.progress,
    )
    student = select_timestep(export_model(), job.progress)
    if "pressure" in teacher.provenance:
        student = calibrate_pressure(student, teacher.provenance["pressure"], job.progress)
    student = _align_energy_offset(student, network.to_network(), training.subsample(2_000))
    score_frame_count = config.frame_count // 10
    scores = compare_models(student, teacher, score_frame_count, config.seed + 1, job.progress)
    record = {"cgplugin": __version__, "training": job.identity, "distillation": scores}
    verdict = evaluate_student(scores, len(teacher.mapping), teacher.verdict)
    return replace(student, provenance=student.provenance | record, verdict=verdict)


def _extract_prior_model(teacher: ForceField) -> ForceField:
    """Return the part of `teacher` that the student keeps."""
    prior = teacher.prior
    if has_shared_tables(prior):  # the student sees one sequence, and must reject the others
        if teacher.has_intermolecular_terms:
            raise InputError(
                "the force field was trained on boxes of different molecules, and distillation "
                "would sample only the first; distill a force field of one system"
            )
        prior = {role: replace(terms, keys=()) for role, terms in prior.items()}
    provenance = {k: v for k, v in teacher.provenance.items() if k in _INHERITED_PROVENANCE}
    return replace(
        teacher, network=None, prior=prior, provenance=provenance, verdict=None, source_paths=()
    )


def _sample_frames(
    model: ForceField,
    frame_count: int,
    temperature_factor: float,
    seed: int,
    task: str,
    progress: Progress,
) -> tuple[np.ndarray, float]:
    """Return frames (frames, beads, 3), replica by replica, and the speed in fs per second."""
    replica_count = max(2, min(48 if model.cell is None else 4, frame_count // 10))
    frames_per_replica = -(-frame_count // replica_count)
    timestep = model.timestep / temperature_factor
    temperature, interval = temperature_factor * model.temperature, _STEPS_PER_FRAME * timestep
    starts = start_positions(model, replica_count, seed=seed)
    replicas = Replicas(model, starts, timestep=timestep, temperature=temperature, seed=seed)
    chunks = [replicas.sample(timestep, interval)]  # an untimed step, which loads the kernels
    start_time = perf_counter()
    for chunk in replicas.run(frames_per_replica * interval, interval):
        chunks.append(chunk)
        progress(task, replicas.step, frames_per_replica * _STEPS_PER_FRAME)
    speed = replica_count * (replicas.step - 1) * timestep / (perf_counter() - start_time)
    return np.concatenate(chunks).swapaxes(0, 1).reshape(-1, *starts.shape[1:]), speed


def _generate_teacher_dataset(
    teacher: ForceField, config: _StudentConfig, progress: Progress
) -> Dataset:
    """Return frames of a biased run, labeled with the unbiased teacher's energies and forces."""
    biased_model = teacher
    if torsions := teacher.prior.get("torsions"):
        bias = torsions.scale_energies(-_BARRIER_REDUCTION)
        biased_model = replace(teacher, prior=teacher.prior | {"torsion_bias": bias})
    positions, _ = _sample_frames(
        biased_model,
        config.frame_count,
        _TEMPERATURE_FACTOR,
        config.seed,
        "Teacher's frames",
        progress,
    )
    energies, forces = create_backend(teacher).evaluate(positions)
    cells = None if teacher.cell is None else np.tile(teacher.cell, (len(positions), 1, 1))
    labels = forces.astype(np.float32), energies, np.ones(len(positions))
    return Dataset(teacher.mapping, teacher.temperature, positions, *labels, cells=cells)


def _align_energy_offset(student: ForceField, network: Network, data: Dataset) -> ForceField:
    """Return `student` with the output bias of its `network` set to match the mean energy."""
    offset = np.mean(data.energies - create_backend(student).evaluate(data.positions)[0])
    network.weights["readout.outnet.1.bias"] += np.float32(offset / len(student.mapping))
    return replace(student, network=network)


def compare_models(
    student: ForceField,
    teacher: ForceField,
    frame_count: int,
    seed: int,
    progress: Progress = ignore_progress,
) -> dict[str, float]:
    """Return the student's errors on new runs of both models, the larger of the two for each.

    The student's run reveals its spurious minima. "force_error" is the RMS error in eV/Å, and
    "network_force" that of the prior alone. "energy_error_kt" is the standard deviation of the
    energy error, "js_divergence" that between the ensembles, and "speed_up" the ratio of speeds.
    """
    kt, rows, speeds = compute_thermal_energy(teacher.temperature), [], []
    backends = [create_backend(model) for model in (teacher, student, teacher.without_network())]
    for name, model in (("teacher", teacher), ("student", student)):
        task = f"Scoring the {name}"
        frames, speed = _sample_frames(model, max(frame_count, 20), 1.0, seed, task, progress)
        energies, forces = zip(*(backend.evaluate(frames) for backend in backends), strict=True)
        energy_errors = (energies[1] - energies[0]) / kt * (1 if model is teacher else -1)
        weights = np.exp(energy_errors.min() - energy_errors)
        force_errors = (np.sqrt(np.square(other - forces[0]).mean()) for other in forces[1:])
        divergence = compute_js_divergence(np.ones(len(frames)), weights)
        rows.append([*force_errors, energy_errors.std(), divergence])
        speeds.append(speed)
    names = ("force_error", "network_force", "energy_error_kt", "js_divergence")
    max_errors = dict(zip(names, np.max(rows, axis=0).tolist(), strict=True))
    return max_errors | {"speed_up": speeds[1] / speeds[0]}
