"""The stages of fitting a force field: priors, force matching, refinement and the time step."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cgplugin.cg.dataset import Dataset
from cgplugin.cg.domain import compute_density
from cgplugin.cg.forcefield import ForceField, load_force_field
from cgplugin.cg.model import NetworkEnergy
from cgplugin.cg.parameters import ParameterSet, parameterize_system
from cgplugin.cg.screening import ScreenedCoulomb
from cgplugin.dynamics.pressure import calibrate_pressure
from cgplugin.dynamics.timestep import select_timestep
from cgplugin.errors import InputError
from cgplugin.nn.architecture import Architecture
from cgplugin.training.force_matching import JointObjective, MatchingObjective, compute_dataset_loss
from cgplugin.training.jobs import JobContext
from cgplugin.training.loop import Schedule, run_training_loop
from cgplugin.training.priors.bonded import fit_bonded_tables
from cgplugin.training.priors.interfaces import fit_interface_terms
from cgplugin.training.priors.native_contacts import MIN_RESIDUE_COUNT, find_alpha_carbon_beads
from cgplugin.training.priors.repulsion import fit_repulsion
from cgplugin.training.priors.scales import scale_prior
from cgplugin.training.refinement.rounds import refine_force_field
from cgplugin.training.requirements import choose_batch_size
from cgplugin.training.settings import Settings
from cgplugin.training.splits import DatasetSplit
from cgplugin.training.validation import NOT_VALIDATED
from cgplugin.version import __version__

_START_BEAD_COUNT = 8_192  # summed over the start structures that the model stores
_DEFAULT_SAMPLE_COUNT = 2_400_000  # epochs × frames × beads of force matching


def fit_force_field(
    datasets: Sequence[Dataset], settings: Settings, architecture: Architecture, job: JobContext
) -> ForceField:
    """Run the stages that `job` has no checkpoint of, and return the first data set's model."""
    splits = [DatasetSplit(*data.split()) for data in datasets]
    force_splits = [split for split in splits if split.training.has_forces]
    matched_path = job.checkpoint_directory / "matched.checkpoint"
    if matched_path.exists():
        model = load_force_field(matched_path)
    else:
        job.progress("Priors", 0, 1)
        model = _fit_priors(splits, architecture.cutoff, settings.seed, job)
        # The network fits the residual of this term, so the term must have the reference's salt.
        screening = _create_screening(datasets[0], settings, datasets[0].ionic_strength)
        model = replace(model, electrostatics=screening)
        model = scale_prior(model, *(split.training for split in force_splits))
        job.progress("Priors", 1, 1, _describe_prior_limits(model, bool(force_splits)))
        network = NetworkEnergy(model.mapping, architecture, settings.seed)
        network.readout.zero_output_weights()  # so that training starts from the prior alone
        if force_splits:
            model = _match_forces(model, network, force_splits, settings, job)
        elif model.cell is None:  # in a periodic system, refinement changes only the tables
            model = replace(model, network=network.to_network())
        model.save(matched_path)
    model = replace(model, verdict=NOT_VALIDATED)
    if settings.refine_rounds:
        model = refine_force_field(model, splits, settings, job)
        if force_splits:
            loss = _compute_validation_loss(model, force_splits, settings)
            model.provenance["validation_loss"]["refined"] = loss
    model = replace(model, electrostatics=_create_screening(datasets[0], settings))
    systems = [select_timestep(split.adapt_force_field(model), job.progress) for split in splits]
    limiting_system = min(systems, key=lambda system: system.timestep)
    model = replace(model, timestep=limiting_system.timestep, provenance=limiting_system.provenance)
    if settings.pressure is None:
        return model
    return calibrate_pressure(model, settings.pressure, job.progress)


def _fit_priors(
    splits: Sequence[DatasetSplit], cutoff: float, seed: int, job: JobContext
) -> ForceField:
    """Fit prior parameters to all training frames, and assign them to the first system."""
    datasets, first = [split.training for split in splits], splits[0].training
    provenance = {
        "cgplugin": __version__,
        "frames": sum(len(split.training) + len(split.validation) for split in splits),
        "data_sets": len(splits),
        "data_sets_with_forces": sum(data.has_forces for data in datasets),
        "training": job.identity,
    }
    if densities := [
        compute_density(s.training.mapping, s.cell) for s in splits if s.cell is not None
    ]:
        provenance["densities"] = densities
    parameter_set = ParameterSet(
        first.mapping.type_names,
        fit_bonded_tables(*datasets),
        first.temperature,
        timestep=0.0,
        nonbonded=fit_repulsion(*datasets, cutoff=cutoff),
        has_intermolecular_terms=any(data.mapping.molecule_count > 1 for data in datasets),
        provenance=provenance,
    )
    start_count = max(64 if first.cells is None else 4, _START_BEAD_COUNT // len(first.mapping))
    starts = splits[0].sample_starts(first.weights, start_count, np.random.default_rng(seed))
    model = parameterize_system(parameter_set, first.mapping, starts, splits[0].cell)
    if terms := fit_interface_terms(datasets, model.prior):  # they fix the number of molecules
        return replace(model, prior=model.prior | terms, has_intermolecular_terms=False)
    return model


def _describe_prior_limits(model: ForceField, has_forces: bool) -> str:
    notes = [] if has_forces else ["no forces to match: training by relative entropy alone"]
    residue_count = max(len(find_alpha_carbon_beads(s.mapping)) for s in model.mapping.species)
    if residue_count >= MIN_RESIDUE_COUNT and "contacts" not in model.prior:
        notes.append("no contact restraints: they need one sequence with a stable fold")
    return "; ".join(notes)


def _create_screening(
    data: Dataset, settings: Settings, ionic_strength: float | None = None
) -> ScreenedCoulomb | None:
    """Return the term of the bead charges, at `ionic_strength` or else at that of `settings`."""
    solvent = settings.electrostatics
    if solvent is None or data.charges is None:
        return None
    if solvent.permittivity is None or solvent.ionic_strength is None:
        raise InputError(f"`settings` must come from `resolve_conditions`, got {solvent}")
    ionic_strength = solvent.ionic_strength if ionic_strength is None else ionic_strength
    return ScreenedCoulomb(data.charges, solvent.permittivity, ionic_strength)


def _compute_validation_loss(
    model: ForceField | None, splits: Sequence[DatasetSplit], settings: Settings
) -> float:
    weight = settings.preset.energy_weight
    losses = [
        compute_dataset_loss(model and split.adapt_force_field(model), split.validation, weight)
        for split in splits
    ]
    return float(np.mean(losses))


def _match_forces(
    prior_model: ForceField,
    network: NetworkEnergy,
    splits: Sequence[DatasetSplit],
    settings: Settings,
    job: JobContext,
) -> ForceField:
    """Train `network` on the residual forces of `prior_model`, and return the sum of the two."""
    losses = {
        "zero_force": _compute_validation_loss(None, splits, settings),
        "prior_alone": _compute_validation_loss(prior_model, splits, settings),
    }
    baselines = "zero force {zero_force:.3f}, prior alone {prior_alone:.3f}".format(**losses)

    def export_model() -> ForceField:
        return replace(prior_model, network=network.to_network())

    frame_count = sum(len(split.training) for split in splits)
    mean_bead_count = sum(len(s.training) * len(s.training.mapping) for s in splits) / frame_count
    is_periodic = prior_model.cell is not None  # a liquid's bead has several times the neighbors
    frame_budget = _DEFAULT_SAMPLE_COUNT / mean_bead_count / (3 if is_periodic else 1)
    default_epochs = int(np.clip(round(frame_budget / frame_count), 1 if is_periodic else 3, 100))
    batch_size, preset = choose_batch_size(mean_bead_count, is_periodic), settings.preset
    objectives = [
        MatchingObjective(
            network,
            split.adapt_force_field(prior_model),
            split.training,
            preset.energy_weight,
            settings.pressure,
        )
        for split in splits
    ]
    history = run_training_loop(
        JointObjective(network, objectives),
        np.arange(frame_count),
        lambda: _compute_validation_loss(export_model(), splits, settings),
        Schedule(settings.epochs or default_epochs, batch_size, preset.learning_rate),
        task="Force matching",
        format_status=lambda loss: f"validation loss {loss:.3f} ({baselines})",
        seed=settings.seed,
        device=job.device,
        checkpoint_path=job.checkpoint_directory / "matching.checkpoint",
        job_identity=job.identity,
        progress=job.progress,
    )
    losses["force_matched"] = min(history)
    return replace(export_model(), provenance=prior_model.provenance | {"validation_loss": losses})
