"""PIL-Net's weighted loss over a batch of conformers, and a robust variant of it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from cgplugin.multipoles import tensors
from cgplugin.multipoles.labels.records import LabeledConformer
from cgplugin.training.ranks import BatchShard

_HUBER_DELTA = 0.003  # the robust loss is linear in larger errors, so outliers do not dominate it
_CHARGE_ERROR_FACTOR = 3.0  # the published weights nearly ignore the charges
_LOSS_SCALE = 1e3  # keeps gradients well above the optimizers' epsilon


def compute_order_weights(conformers: Sequence[LabeledConformer]) -> np.ndarray:
    """Return PIL-Net's w, shape (4,): each order's interquartile range, normalized to sum to 1."""
    rows = np.concatenate([conformer.moments for conformer in conformers])
    labels = (rows[:, columns][np.isfinite(rows[:, columns])] for columns in tensors.COLUMNS)
    ranges = np.array([np.ptp(np.percentile(x, [25, 75])) if x.size else 0.0 for x in labels])
    ranges = np.maximum(ranges, 1e-3)  # for absent labels, or a few symmetric molecules
    return ranges / ranges.sum()


class WeightedLoss(nn.Module):
    """The sum of MSE / w over the orders, for the `weights` w.

    If `robust`, the penalty is pseudo-Huber, errors of charges are scaled up, and the error of the
    molecular dipole, times `dipole_weight`, is penalized too.
    """

    def __init__(
        self, network: nn.Module, weights: np.ndarray, robust: bool, dipole_weight: float = 0.0
    ) -> None:
        super().__init__()
        self.network, self.robust, self.dipole_weight = network, robust, dipole_weight
        widths = tensors.ORDER_WIDTHS
        scales = weights**-0.5 * [_CHARGE_ERROR_FACTOR if robust else 1.0, 1.0, 1.0, 1.0]
        self.error_scales = torch.tensor(np.repeat(scales, widths), dtype=torch.float32)
        self.column_weights = torch.tensor(1 / np.repeat(widths, widths), dtype=torch.float32)

    def compute_errors(self, conformers: Sequence[LabeledConformer]) -> Tensor:
        """Return prediction minus label, shape (N, 20), with NaN where there is no label."""
        shard = BatchShard(len(conformers))
        local_conformers = conformers[shard.local_slice]
        structures = [conformer.structure for conformer in local_conformers]
        flags = np.repeat([c.model_labeled for c in local_conformers], list(map(len, structures)))
        rows = self.network(structures, torch.tensor(flags[:, None]).float())
        labels = torch.tensor(np.concatenate([conformer.moments for conformer in conformers]))
        return shard.gather_rows(rows.cpu()) - labels.float()

    def reduce_errors(self, conformers: Sequence[LabeledConformer], errors: Tensor) -> Tensor:
        """Return the scalar loss from the result of `compute_errors`."""
        has_label = ~errors.isnan()
        errors = torch.where(has_label, errors, 0.0)
        penalties = self._compute_penalties(errors * self.error_scales)
        loss = penalties.sum(0) / has_label.sum(0).clamp(min=1) @ self.column_weights
        if self.robust:
            offsets = [c.structure.positions - c.structure.positions.mean(0) for c in conformers]
            terms = errors[:, :1] * torch.tensor(np.concatenate(offsets)).float() + errors[:, 1:4]
            indices = torch.repeat_interleave(torch.tensor(list(map(len, offsets))))
            dipole_errors = terms.new_zeros(len(conformers), 3)
            dipole_errors = dipole_errors.index_add(0, indices, terms * has_label[:, 1:4])
            loss = loss + self._compute_penalties(self.dipole_weight * dipole_errors).mean()
        return _LOSS_SCALE * loss

    def _compute_penalties(self, errors: Tensor) -> Tensor:
        if not self.robust:
            return errors.square()
        return 2 * _HUBER_DELTA * ((errors.square() + _HUBER_DELTA**2).sqrt() - _HUBER_DELTA)
