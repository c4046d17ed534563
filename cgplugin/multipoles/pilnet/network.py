"""The baseline: PIL-Net as published by Whitter, Pothen and Clark (Digital Discovery, 2025).

There are two departures from the paper, both in its favor. The net charge is corrected to the
molecule's charge rather than to zero, and the detracing of octupoles commutes with rotation.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import celu

from cgplugin.chemistry.structure import Structure
from cgplugin.multipoles import tensors
from cgplugin.multipoles.architectures import PILNetArchitecture
from cgplugin.multipoles.pilnet.features import EDGE_WIDTH, NODE_WIDTH, featurize
from cgplugin.multipoles.torch_operations import sum_over_fragments

_CHARGE_TOLERANCE = 0.01  # e; the soft constraint leaves a smaller error uncorrected


class _Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        input_widths = (NODE_WIDTH, EDGE_WIDTH, 3)
        self.widen = nn.ModuleList(nn.Linear(input_width, width) for input_width in input_widths)
        self.combine = nn.Linear(width, width)
        self.narrow = nn.ModuleList(nn.Linear(width, input_width) for input_width in input_widths)

    def forward(self, state: Sequence[Tensor], bonds: Tensor) -> list[Tensor]:
        """Update `state`: nodes, edges and coordinates. A bond's edge serves both directions."""
        nodes, edges, coordinates = (celu(f(x)) for f, x in zip(self.widen, state, strict=True))
        first, second = bonds
        offsets = coordinates.index_select(0, first) - coordinates.index_select(0, second)
        weights, messages = offsets.abs() * edges, torch.zeros_like(nodes)
        messages.index_add_(0, first, weights * nodes.index_select(0, second))
        messages.index_add_(0, second, weights * nodes.index_select(0, first))
        hidden = (celu(self.combine(messages)), edges, coordinates)
        return [x + celu(f(y)) for x, f, y in zip(state, self.narrow, hidden, strict=True)]


class _Tower(nn.Module):
    """The layers and the readout of one order."""

    def __init__(self, architecture: PILNetArchitecture, output_count: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            _Layer(architecture.width) for _ in range(architecture.layer_count)
        )
        self.readout = nn.Linear(NODE_WIDTH, output_count)

    def forward(self, state: Sequence[Tensor], bonds: Tensor) -> Tensor:
        for layer in self.layers:
            state = layer(state, bonds)
        return self.readout(state[0])


class PILNetModule(nn.Module):
    """Four independent networks, one per order, followed by PIL-Net's constraints."""

    def __init__(self, architecture: PILNetArchitecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.towers = nn.ModuleList(_Tower(architecture, width) for width in tensors.ORDER_WIDTHS)
        basis = tensors.unpack_all(np.eye(tensors.WIDTH))
        detracing = tensors.pack_all([tensors.detrace(moments) for moments in basis])
        self.detracing = nn.Buffer(torch.tensor(detracing).float(), persistent=False)

    def forward(self, structures: Sequence[Structure], _: Tensor | None = None) -> Tensor:
        """Return the packed moments of `structures`, shape (N, 20), in e·Åⁿ."""
        device, architecture = self.detracing.device, self.architecture
        nodes, edges, positions, bonds = (
            torch.from_numpy(array).to(device) for array in featurize(structures)
        )
        edges[:, 0] = (edges[:, 0] - architecture.closeness_mean) / architecture.closeness_deviation
        charges, *moments = (tower((nodes, edges, positions), bonds.T) for tower in self.towers)
        if architecture.constraint == "none":
            return torch.cat([charges, *moments], 1)
        charges = torch.where(nodes[:, :1] == 1, charges.abs(), charges)  # of hydrogens
        counts, totals = torch.tensor([(len(s), s.charge) for s in structures], device=device).T
        molecules = torch.repeat_interleave(counts)
        excess = sum_over_fragments(charges, molecules) - totals[molecules, None]
        if architecture.constraint == "soft":
            excess = excess * (excess.abs() >= _CHARGE_TOLERANCE)
        return torch.cat([charges - excess / counts[molecules, None], *moments], 1) @ self.detracing
