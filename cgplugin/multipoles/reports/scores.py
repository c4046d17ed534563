"""The errors of a multipole model: by order and element, of molecular moments, and of the ESP."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from ase.data import chemical_symbols
from scipy.spatial.transform import Rotation

from cgplugin.chemistry.structure import Structure
from cgplugin.errors import InputError
from cgplugin.multipoles import tensors
from cgplugin.multipoles.labels.records import ConformerRecord, LabeledConformer, LabelReader
from cgplugin.multipoles.model import MultipoleModel
from cgplugin.multipoles.moments import Multipoles
from cgplugin.runtime.progress import Progress, ignore_progress
from cgplugin.units import KCAL_PER_MOL

_BATCH_SIZE = 16  # conformers
_MAX_PLOTTED_VALUES = 5000  # per quantity
_ORDER_UNITS = list(zip(tensors.ORDERS, tensors.UNITS, strict=True))
QUANTITY_UNITS = {
    **dict(_ORDER_UNITS),
    **{f"{name} norm": unit for name, unit in _ORDER_UNITS[1:]},
    **{f"molecular {name}": unit for name, unit in _ORDER_UNITS[1:]},
    **{f"ESP through {name}s": "kcal/mol" for name in tensors.ORDERS},
}


@dataclass
class MetricAccumulator:
    """Running sums that give the metrics of PIL-Net's section S5 in constant memory."""

    row_count: int = 0
    # For each column, the sums of x, y, x², y², xy, |y - x| and (y - x)², where x is the label
    # and y is the prediction.
    sums: Any = 0.0
    plotted_values: np.ndarray = field(default_factory=lambda: np.empty((2, 0)))

    def add(self, labels: np.ndarray, predicted: np.ndarray) -> None:
        """Add `labels` and their predictions, both of shape (rows, components)."""
        x, y = labels.astype(float), predicted
        self.row_count += len(x)
        self.sums += np.sum([x, y, x * x, y * y, x * y, abs(y - x), (y - x) ** 2], axis=1)
        if self.plotted_values.shape[1] < _MAX_PLOTTED_VALUES:
            self.plotted_values = np.hstack([self.plotted_values, [x.ravel(), y.ravel()]])

    def compute_metrics(self) -> dict[str, float | None]:
        """Return the count, MAE, RMSD, R² and Pearson's r. The last two are None for constants."""
        x, y, xx, yy, xy, absolute_error, square_error = self.sums / self.row_count
        x_variance, y_variance = (xx - x * x).sum(), (yy - y * y).sum()
        varies = min(x_variance, y_variance) > 1e-12
        return {
            "count": self.row_count,
            "mae": absolute_error.mean(),
            "rmsd": square_error.mean() ** 0.5,
            "r2": 1 - square_error.sum() / x_variance if varies else None,
            "pearson": (xy - x * y).sum() / (x_variance * y_variance) ** 0.5 if varies else None,
        }


@dataclass
class MultipoleScores:
    """The errors of a model on two groups of conformers, "neutral molecules" and "ions"."""

    # The keys are the group, the quantity, and an element's symbol or "all".
    accumulators: dict[tuple[str, str, str], MetricAccumulator] = field(
        default_factory=lambda: defaultdict(MetricAccumulator)
    )
    conformer_counts: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    model_labeled_count: int = 0
    is_training_data: bool = False  # whether the model was trained or selected on these conformers
    skipped: list[str] = field(default_factory=list)  # the reason for each unusable conformer
    rotation_error: dict[str, float] = field(default_factory=dict)

    def to_table(self) -> dict[str, dict[str, dict[str, dict[str, float | None]]]]:
        """Return the metrics by group, quantity and element, where "all" is every element."""
        return {
            group: {
                quantity: {
                    element: self.accumulators[group, quantity, element].compute_metrics()
                    for element in ("all", *chemical_symbols)
                    if (group, quantity, element) in self.accumulators
                }
                for quantity in QUANTITY_UNITS
                if (group, quantity, "all") in self.accumulators
            }
            for group in sorted(self.conformer_counts, reverse=True)
        }


def score_model(
    model: MultipoleModel, records: Sequence[ConformerRecord], progress: Progress = ignore_progress
) -> MultipoleScores:
    """Return the errors of `model` on the usable `records`, in the units of `QUANTITY_UNITS`."""
    scores, reader = MultipoleScores(), LabelReader(model.elements)
    for start in range(0, len(records), _BATCH_SIZE):
        if conformers := reader.read(records[start : start + _BATCH_SIZE]):
            batch = [conformer.structure for conformer in conformers]
            for conformer, predicted in zip(conformers, model.predict_prepared(batch), strict=True):
                _add_conformer(scores, conformer, predicted)
            scores.rotation_error = scores.rotation_error or compute_rotation_error(model, batch)
        progress("Scoring", min(start + _BATCH_SIZE, len(records)), len(records))
    scores.skipped = list(reader.skipped.values())
    if not scores.conformer_counts:
        reason = next(iter(scores.skipped), "there are no records")
        raise InputError(f"the data must contain a conformer that can be scored; {reason}")
    return scores


def _add_conformer(
    scores: MultipoleScores, conformer: LabeledConformer, prediction: Multipoles
) -> None:
    structure = conformer.structure
    group = "ions" if structure.fragment_charges.any() else "neutral molecules"
    scores.conformer_counts[group] += 1
    scores.model_labeled_count += conformer.model_labeled

    def add_values(quantity: str, x: np.ndarray, y: np.ndarray, per_atom: bool = False) -> None:
        if x.size and np.isfinite(x).all():
            scores.accumulators[group, quantity, "all"].add(x, y)
            for number in np.unique(structure.numbers) if per_atom else ():
                mask = structure.numbers == number
                scores.accumulators[group, quantity, chemical_symbols[number]].add(x[mask], y[mask])

    label = Multipoles.from_packed(structure.positions, conformer.moments)
    center = structure.center_of_mass
    points, esp = conformer.esp[:, :3], conformer.esp[:, 3:] / KCAL_PER_MOL
    for order, name in enumerate(tensors.ORDERS):
        moments = prediction.by_order[order]
        add_values(name, tensors.pack(label.by_order[order]), tensors.pack(moments), per_atom=True)
        if order and conformer.norms is not None:
            norms = np.linalg.norm(moments.reshape(len(structure), -1), axis=1, keepdims=True)
            add_values(f"{name} norm", conformer.norms[:, [order - 1]], norms, per_atom=True)
        if order:
            x, y = (m.molecular_moment(order, center)[None] for m in (label, prediction))
            add_values(f"molecular {name}", tensors.pack(x), tensors.pack(y))
        potential = prediction.potential(points, order)[:, None]
        add_values(f"ESP through {name}s", esp, potential / KCAL_PER_MOL)


def compute_rotation_error(
    model: MultipoleModel, structures: Iterable[Structure]
) -> dict[str, float]:
    """Return each order's mean absolute equivariance error under random rotations, in e·Åⁿ."""
    rng, errors = np.random.default_rng(0), []
    for structure in structures:
        matrix = Rotation.random(None, rng).as_matrix()
        rotated = replace(structure, positions=structure.positions @ matrix.T)
        before, after = model.predict_prepared([structure, rotated])
        errors.append(np.abs(after.packed() - before.rotated(matrix).packed()))
    rows = np.concatenate(errors)
    return {
        name: float(rows[:, tensors.COLUMNS[n]].mean()) for n, name in enumerate(tensors.ORDERS)
    }
