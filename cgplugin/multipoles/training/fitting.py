"""Training and fine-tuning of either multipole architecture."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from cgplugin import modelfile
from cgplugin.chemistry.structure import Structure
from cgplugin.multipoles import architectures, domain, network, tensors
from cgplugin.multipoles.architectures import MultipoleArchitecture, PILNetArchitecture
from cgplugin.multipoles.labels.records import ConformerRecord, LabeledConformer, LabelReader
from cgplugin.multipoles.model import MultipoleModel
from cgplugin.multipoles.pilnet import features
from cgplugin.multipoles.torch_model import create_module
from cgplugin.multipoles.training.loss import WeightedLoss, compute_order_weights
from cgplugin.nn.schnet import export_weights
from cgplugin.runtime.progress import Progress, ignore_progress
from cgplugin.training.loop import Schedule, run_training_loop
from cgplugin.training.soap import Soap

_SAMPLE_SIZE = 2000  # conformers, for the labels' statistics and for each validation
_DFT_FRACTION = 0.8  # of an epoch, at least, when model-labeled molecules are mixed in
_MAX_CHARGE = 100
# For a new network, and for fine-tuning, which has fewer but more accurate labels.
_WEIGHT_DECAYS, _MOLECULAR_DIPOLE_WEIGHTS = (0.01, 0.1), (0.03, 0.06)


def create_default_schedule(
    start: MultipoleArchitecture | MultipoleModel, conformer_count: int, epochs: int | None = None
) -> Schedule:
    """Return a schedule that by default presents about 200,000 conformers, in 5 to 100 epochs."""
    architecture = start.architecture if isinstance(start, MultipoleModel) else start
    epochs = int(np.clip(200_000 / conformer_count, 5, 100)) if epochs is None else epochs
    if isinstance(architecture, PILNetArchitecture):
        return Schedule(epochs, 256, 1e-3)
    return Schedule(epochs, 32, 3e-4 if isinstance(start, MultipoleModel) else 6e-3)


class _Objective(nn.Module):
    """Maps a batch of record indices to its loss. Checkpoints store its attributes by name."""

    def __init__(
        self,
        loss: WeightedLoss,
        records: Sequence[ConformerRecord],
        reader: LabelReader,
        parent: MultipoleModel | None,
        rehearsal: Sequence[Structure],
    ) -> None:
        super().__init__()
        self.loss, self.records, self.reader, self.parent = loss, records, reader, parent
        self.rehearsal = [
            LabeledConformer(s, np.full((len(s), tensors.WIDTH), np.nan)) for s in rehearsal
        ]
        # These flag the elements and charges trained so far. As buffers, they survive resuming.
        self.elements = nn.Buffer(torch.zeros(119))
        self.charges = nn.Buffer(torch.zeros(2 * _MAX_CHARGE + 1))

    def forward(self, batch: np.ndarray) -> Tensor:
        conformers = self.reader.read(self.records[index] for index in batch)
        rehearsal_count = round(len(batch) * min(1, len(self.rehearsal) / len(self.records)))
        indices = np.random.default_rng(batch).choice(len(self.rehearsal), rehearsal_count)
        conformers += [self.rehearsal[index] for index in indices]
        if not conformers:
            return sum((0 * weight.sum() for weight in self.parameters()), torch.zeros(()))
        if self.parent:
            conformers = [_fill_missing_labels(conformer, self.parent) for conformer in conformers]
        self.elements[np.concatenate([c.structure.numbers for c in conformers]).tolist()] = 1
        charges = np.concatenate([c.structure.fragment_charges for c in conformers])
        self.charges[(charges + _MAX_CHARGE).tolist()] = 1
        return self.loss.reduce_errors(conformers, self.loss.compute_errors(conformers))


def train_model(
    start: MultipoleArchitecture | MultipoleModel,
    training: Sequence[ConformerRecord],
    validation: Sequence[ConformerRecord],
    schedule: Schedule,
    *,
    rehearsal: Sequence[Structure] = (),
    seed: int = 0,
    device: str = "cpu",
    checkpoint_path: Path | None = None,
    progress: Progress = ignore_progress,
) -> MultipoleModel:
    """Train a new network or fine-tune a model, and return the best epoch on `validation`.

    Against catastrophic forgetting, fine-tuning also fits the predictions that `start` makes for
    the structures in `rehearsal`. Training resumes from `checkpoint_path` if that file exists.
    """
    parent = start if isinstance(start, MultipoleModel) else None
    architecture = start.architecture if isinstance(start, MultipoleModel) else start
    is_pilnet = isinstance(architecture, PILNetArchitecture)
    elements = features.ELEMENTS if is_pilnet else range(1, network.MAX_ATOMIC_NUMBER + 1)
    reader, indices = LabelReader(elements), _build_epoch_indices(training)
    sample = reader.read_sample([training[index] for index in indices], _SAMPLE_SIZE)
    validation_sample = reader.read_sample(validation, _SAMPLE_SIZE)
    if isinstance(start, PILNetArchitecture):
        closeness = features.featurize([conformer.structure for conformer in sample]).edges[:, 0]
        mean, deviation = float(closeness.mean()), float(closeness.std()) or 1.0
        architecture = replace(start, closeness_mean=mean, closeness_deviation=deviation)

    module = create_module(architecture, parent.weights if parent else None, seed)
    decay, dipole_weight = _WEIGHT_DECAYS[bool(parent)], _MOLECULAR_DIPOLE_WEIGHTS[bool(parent)]
    loss = WeightedLoss(module, compute_order_weights(sample), not is_pilnet, dipole_weight)
    objective = _Objective(loss, training, reader, parent, rehearsal if parent else ())
    error_summary = ""

    def compute_validation_loss() -> float:
        nonlocal error_summary
        value, error_summary = _evaluate_loss(loss, validation_sample)
        return value

    job_identity = {  # checkpoints store these keys
        "architecture": architectures.to_manifest(architecture),
        "start": parent.to_stored().compute_digest() if parent else None,
        "data": _hash_sample(training, sample),
    }
    labels_digest, valence_states = _scan_labels(training, validation, elements, progress)
    if _has_labels_digest(checkpoint_path):
        job_identity["set_of_labels"] = labels_digest
    history = run_training_loop(
        objective,
        indices,
        compute_validation_loss,
        schedule,
        task="Training",
        format_status=lambda best: f"best validation loss {best:.4f}; {error_summary}",
        seed=seed,
        optimizer=None if is_pilnet else Soap(module.parameters(), schedule.learning_rate, decay),
        device=device,
        checkpoint_path=checkpoint_path,
        job_identity=job_identity,
        progress=progress,
    )
    model_labeled_count = sum(record.model_labeled for record in training)
    is_trained = np.isfinite(np.concatenate([c.moments for c in sample])).any(axis=0)
    is_trained |= tensors.get_column_mask(parent.orders if parent else ())
    stage = {
        "computed_labels": len(training) - model_labeled_count,
        "model_labelled": model_labeled_count,
        "skipped": len(reader.skipped),
        "validation_loss": history,
    }
    return MultipoleModel(
        architecture,
        export_weights(module),
        _merge_flagged(objective.elements.numpy(), 0, parent.elements if parent else ()),
        _merge_flagged(objective.charges.numpy(), -_MAX_CHARGE, parent.charges if parent else ()),
        {
            "orders": [o for o in tensors.ORDERS if is_trained[tensors.get_column_mask([o])].all()],
            "valence_states": sorted(valence_states.union(parent.valence_states if parent else ())),
            "stages": [*(parent.provenance.get("stages", []) if parent else []), stage],
        },
    )


def _fill_missing_labels(conformer: LabeledConformer, parent: MultipoleModel) -> LabeledConformer:
    """Replace missing labels by the parent's predictions, so that those orders do not drift."""
    is_missing = np.isnan(conformer.moments) & tensors.get_column_mask(parent.orders)
    if not is_missing.any():
        return conformer
    predicted = parent.predict_prepared([conformer.structure])[0].packed()
    return replace(conformer, moments=np.where(is_missing, predicted, conformer.moments))


def _build_epoch_indices(records: Sequence[ConformerRecord]) -> np.ndarray:
    """Return the record indices of one epoch, with DFT labels oversampled to `_DFT_FRACTION`."""
    is_dft = np.array([not record.model_labeled for record in records], dtype=bool)
    repeats = _DFT_FRACTION / (1 - _DFT_FRACTION) * (~is_dft).sum() / max(1, is_dft.sum())
    return np.repeat(np.arange(len(records)), np.where(is_dft, max(1, round(repeats)), 1))


@torch.no_grad()
def _evaluate_loss(loss: WeightedLoss, conformers: Sequence[LabeledConformer]) -> tuple[float, str]:
    """Return the loss of `conformers`, and a summary of their mean absolute errors."""
    batches = (conformers[start : start + 32] for start in range(0, len(conformers), 32))
    errors = torch.cat([loss.compute_errors(batch) for batch in batches])
    means = " ".join(f"{errors[:, columns].abs().nanmean():.4f}" for columns in tensors.COLUMNS)
    return float(loss.reduce_errors(conformers, errors)), f"MAE by order {means}"


def _hash_sample(records: Sequence[ConformerRecord], sample: Sequence[LabeledConformer]) -> str:
    formulas = " ".join(record.formula for record in records).encode()
    return hashlib.sha256(formulas + b"".join(c.moments.tobytes() for c in sample)).hexdigest()


def _scan_labels(
    training: Sequence[ConformerRecord],
    validation: Sequence[ConformerRecord],
    elements: Collection[int],
    progress: Progress,
) -> tuple[str, set[str]]:
    """Read every record once. Return their SHA-256, and the valence states of `training`."""
    digest, reader, records = hashlib.sha256(), LabelReader(elements), [*training, *validation]

    def read_structures() -> Iterator[Structure]:
        for index, record in enumerate(records):
            for conformer in reader.read([record]):
                structure, is_training = conformer.structure, index < len(training)
                digest.update(f"{is_training} {record.model_labeled} {len(structure)}".encode())
                arrays = (structure.numbers, structure.positions, structure.fragments)
                for array in (*arrays, structure.fragment_charges, conformer.moments):
                    digest.update(np.asarray(array, np.float64).tobytes())
                if is_training:
                    yield structure
            progress("Reading labels", index + 1, len(records))

    valence_states = domain.collect_valence_states(read_structures())
    return digest.hexdigest(), valence_states


def _has_labels_digest(path: Path | None) -> bool:
    """Return whether the checkpoint at `path` has this optional key. A new one always gets it."""
    if path is None or not path.exists():
        return True
    return "set_of_labels" in modelfile.read_contents(path, "training checkpoint").manifest["job"]


def _merge_flagged(flags: np.ndarray, offset: int, inherited: Sequence[int]) -> tuple[int, ...]:
    """Return the sorted union of `inherited` and the flagged indices plus `offset`."""
    return tuple(sorted({*(np.flatnonzero(flags) + offset).tolist(), *inherited}))
