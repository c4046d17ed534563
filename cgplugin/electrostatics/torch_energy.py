"""A second implementation of `term`, in torch alone, for openmm-torch."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cgplugin.electrostatics.engine import derivatives
from cgplugin.electrostatics.term import MultipoleTerm
from cgplugin.multipoles import tensors, torch_operations
from cgplugin.multipoles.graph import Graph
from cgplugin.multipoles.torch_model import create_module
from cgplugin.units import COULOMB

_MAX_ORDER = 6  # for the energy of two octupoles


class MultipoleEnergy(nn.Module):
    """The energy of a `MultipoleTerm` as a differentiable module. Its memory grows as N²."""

    def __init__(self, term: MultipoleTerm) -> None:
        super().__init__()
        model, structure, fragments = term.model, term.structure, term.structure.fragments
        self.network: Any = create_module(model.require_equivariant(), model.weights)
        self.network.requires_grad_(False)
        row_count = (_MAX_ORDER + 1) ** 2
        constants = {
            "numbers": structure.numbers,
            "fragments": fragments,
            "charges": structure.fragment_charges[fragments, None].astype(np.float32),
            "pairs": np.array(np.nonzero(np.triu(fragments[:, None] == fragments, 1))),
            "scales": term.scales.to_dense(),
            "to_operator": derivatives.TO_OPERATOR * tensors.get_column_mask(model.orders)[:, None],
            "recurrence": derivatives.RECURRENCE,
            "potential": derivatives.POTENTIAL[: derivatives.MOMENT_ROW_COUNT, :, :row_count],
        }
        for name, array in constants.items():
            self.register_buffer(name, torch.tensor(array))

    def forward(self, positions: Tensor, operations: Any = torch_operations) -> Tensor:
        """Return the energy in eV at float64 `positions` (N, 3) in Å."""
        return self._compute_pair_energy(positions, self._predict_moments(positions, operations))

    def _predict_moments(self, positions: Tensor, operations: Any) -> Tensor:
        pairs = self.get_buffer("pairs")
        offsets = positions[pairs[1]] - positions[pairs[0]]
        indices = torch.nonzero(offsets.norm(dim=1) < self.network.architecture.cutoff)[:, 0]
        numbers, fragments, charges = map(self.get_buffer, ("numbers", "fragments", "charges"))
        graph = Graph(numbers, fragments, charges, pairs[:, indices], offsets[indices].T.float())
        return self.network.evaluate_graph(graph, operations=operations).double()

    def _compute_pair_energy(self, positions: Tensor, moments: Tensor) -> Tensor:
        scales, recurrence = self.get_buffer("scales"), self.get_buffer("recurrence")
        offsets = (positions.T[:, :, None] - positions.T[:, None]).flatten(1)
        inverse_squares = 1 / (offsets.square().sum(0) + (scales.flatten() == 0))
        factors = torch.cat([offsets * inverse_squares, inverse_squares[None]])
        table = (scales.flatten() * inverse_squares.sqrt())[None]  # of the derivatives of 1/R
        for n in range(1, _MAX_ORDER + 1):
            terms = recurrence[n**2 : (n + 1) ** 2, :, : n**2] @ table
            table = torch.cat([table, (terms * factors).sum(1)])
        operators = moments @ self.get_buffer("to_operator")
        sums = operators.T @ (table.reshape(-1, *scales.shape) @ operators)
        return COULOMB / 2 * (sums.permute(1, 2, 0) * self.get_buffer("potential")).sum()
