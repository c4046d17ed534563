"""A network under training, evaluated on one system with the compiled pair search."""

import numpy as np
import torch
from torch import Tensor

from cgplugin.cg.mapping import Mapping
from cgplugin.cg.model import NetworkEnergy
from cgplugin.cg.pair_search import FramePairSearch
from cgplugin.numerics.cell_list import MAX_ALL_PAIRS_BEAD_COUNT


class SystemNetwork(torch.nn.Module):
    """The parameters of `network`, shared, on the beads of `mapping`."""

    def __init__(self, network: NetworkEnergy, mapping: Mapping) -> None:
        super().__init__()
        self.network = network.with_mapping(mapping)
        self._pair_search = FramePairSearch(mapping, network.representation.cutoff)

    def forward(
        self, positions: Tensor, cells: np.ndarray | None = None, scale: Tensor | float = 1.0
    ) -> Tensor:
        """Return the bead energies (frames, beads) in eV of `positions` (frames, beads, 3) in Å.

        `scale` multiplies both `positions` and `cells`, so that its gradient gives the virial. The
        network runs on the device of its weights; arguments and results are on the CPU.
        """
        bead_count, pairs, device = positions.shape[1], None, next(self.parameters()).device
        if self.network.types.device != device:
            self.network.to(device)
        if bead_count > MAX_ALL_PAIRS_BEAD_COUNT:
            blocks = self._pair_search(positions.detach().numpy(), cells)
            rows = [np.array([b.first, b.second]) + b.frames * bead_count for b in blocks]
            pairs = torch.from_numpy(np.hstack(rows)).to(device)
        scaled_cells = None
        if cells is not None:
            scaled_cells = (scale * torch.tensor(cells).float()).to(device)
            positions = scale * positions
        return self.network.compute_bead_energies(positions.to(device), scaled_cells, pairs).cpu()
