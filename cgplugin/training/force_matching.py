"""The energy and force loss of a network, on the residual of the prior."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from cgplugin.cg.dataset import Dataset
from cgplugin.cg.forcefield import ForceField
from cgplugin.cg.model import NetworkEnergy
from cgplugin.dynamics.pressure import compute_mean_pressure
from cgplugin.engine import create_backend
from cgplugin.numerics.cells import compute_volume
from cgplugin.training.density_regularization import HighDensityPenalty
from cgplugin.training.ranks import BatchShard
from cgplugin.training.system_network import SystemNetwork
from cgplugin.units import BAR

_VIRIAL_WEIGHT = 3.0  # 1/Å²


def compute_matching_loss(
    energy_errors: Tensor, force_errors: Tensor, energy_weight: float
) -> Tensor:
    """Return ρ var(energy errors) + (1 − ρ) mean(|force errors|²), with ρ = `energy_weight`.

    The errors are (frames,) in eV and (frames, beads, 3) in eV/Å. The variance removes the mean
    energy error, because the zero of energy is arbitrary.
    """
    force_term = force_errors.square().sum(-1).mean()
    return energy_weight * energy_errors.var(correction=0) + (1 - energy_weight) * force_term


def compute_dataset_loss(
    force_field: ForceField | None, data: Dataset, energy_weight: float
) -> float:
    """Return the loss of `force_field` on `data`, which has forces. None predicts zero forces."""
    errors = _compute_residuals(force_field, data)
    return float(compute_matching_loss(*errors, energy_weight * (data.energies is not None)))


def _compute_residuals(force_field: ForceField | None, data: Dataset) -> tuple[Tensor, Tensor]:
    """Return the data's energies, with a mean of zero, and forces, minus those of `force_field`."""
    energies, forces = (
        create_backend(force_field).evaluate(data.positions, data.cells) if force_field else (0, 0)
    )
    residuals = np.zeros(len(data)) if data.energies is None else data.energies - energies
    force_residuals = np.asarray(data.forces) - forces
    return torch.tensor(residuals - residuals.mean()).float(), torch.tensor(force_residuals).float()


class MatchingObjective(nn.Module):
    """The loss of `network`, added to the other terms of `force_field`, on a batch of `data`.

    Frames count equally whatever their weights: a bias on the torsions hardly changes the mean
    force at a given conformation, and barriers and rare basins need the frames that it added.
    Forces do not determine a liquid's pressure, so its deviation from any `pressure` (bar) is
    penalized too.
    """

    def __init__(
        self,
        network: NetworkEnergy,
        force_field: ForceField,
        data: Dataset,
        energy_weight: float,
        pressure: float | None = None,
    ) -> None:
        super().__init__()
        # In a list, so that the shared parameters are not registered a second time.
        self._network = [SystemNetwork(network, data.mapping)]
        self._energy_weight = energy_weight * (data.energies is not None)
        self.positions, self._cells = torch.tensor(data.positions).float(), data.cells
        prior_model, cell = force_field.without_network(), force_field.cell
        self.energies, self.forces = _compute_residuals(prior_model, data)
        has_repulsion = cell is not None and force_field.nonbonded
        self._density_penalty = HighDensityPenalty(force_field) if has_repulsion else None
        self._target_virial = None  # the network's dU / d ln V per bead, in eV
        if pressure is not None and cell is not None and data.mapping.is_liquid(cell):
            sample = data.subsample(200)
            cells = np.asarray(sample.cells)
            prior_pressure = compute_mean_pressure(prior_model, sample.positions, cells)
            excess_pressure = prior_pressure - pressure * BAR
            self._target_virial = excess_pressure * compute_volume(cell) / len(data.mapping)

    def forward(self, frame_indices: np.ndarray) -> Tensor:
        """Return the loss on these frames, of which each rank evaluates its shard."""
        (network,), shard = self._network, BatchShard(len(frame_indices))
        local_indices, scale = frame_indices[shard.local_slice], torch.ones((), requires_grad=True)
        positions = self.positions[local_indices].requires_grad_()
        cells = None if self._cells is None else self._cells[local_indices]
        energies = network(positions, cells, scale)
        grad_positions, grad_scale = torch.autograd.grad(
            energies.sum(), (positions, scale), create_graph=True, allow_unused=True
        )
        energies, grad_positions = shard.gather_rows(energies), shard.gather_rows(grad_positions)
        energy_errors = energies.sum(1) - self.energies[frame_indices]
        force_errors = -grad_positions - self.forces[frame_indices]
        loss = compute_matching_loss(energy_errors, force_errors, self._energy_weight)
        if self._target_virial is not None:
            virial = shard.gather_rows(grad_scale[None]).sum() / grad_positions.numel()
            loss = loss + _VIRIAL_WEIGHT * (virial - self._target_virial) ** 2
        if self._density_penalty:
            loss = loss + self._density_penalty(network, energies, int(frame_indices[0]))
        return loss


class JointObjective(nn.Module):
    """The objectives of several data sets, whose frames are indexed consecutively."""

    def __init__(self, network: NetworkEnergy, objectives: Sequence[MatchingObjective]) -> None:
        super().__init__()
        self.network, self.objectives = network, nn.ModuleList(objectives)
        network.representation.interpolates_filters = True  # validation uses the exact filters
        self._offsets = np.cumsum([0, *(len(objective.positions) for objective in objectives)])

    def forward(self, frame_indices: np.ndarray) -> Tensor:
        """Return the mean of the data sets' losses, weighted by their frames in the batch."""
        sources = np.searchsorted(self._offsets, frame_indices, side="right") - 1
        losses = [
            self.objectives[source](frame_indices[sources == source] - self._offsets[source])
            * np.mean(sources == source)
            for source in np.unique(sources).tolist()
        ]
        return torch.stack(losses).sum()
