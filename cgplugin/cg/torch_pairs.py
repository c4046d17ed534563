"""Periodic images and pair searches in torch.

Positions are (frames, beads, 3) and cells (frames, 3, 3) or None, in Å. A row of zeros in a cell
is a non-periodic direction. Pairs are (2, pairs), and index the beads of the flattened frames.
"""

import torch
from torch import Tensor


def compute_adjugate(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the adjugates and determinants of (frames, 3, 3), with no host synchronization."""
    cofactors = torch.linalg.cross(matrices.roll(-1, 1), matrices.roll(1, 1))
    return cofactors.transpose(1, 2), (matrices[:, 0] * cofactors[:, 0]).sum(1)


def _invert_cells(cells: Tensor) -> Tensor:
    """Return pseudoinverses without gradients. A row of zeros gives a column of zeros."""
    cells, transposed = cells.detach(), cells.detach().transpose(1, 2)
    metric = cells @ transposed + torch.diag_embed((cells == 0).all(2))
    adjugate, determinant = compute_adjugate(metric)
    return transposed @ adjugate / determinant[:, None, None]


def apply_minimum_image(vectors: Tensor, cells: Tensor | None) -> Tensor:
    """Return the minimum images of `vectors` (frames, ..., 3)."""
    if cells is None:
        return vectors
    flat = vectors.flatten(1, -2)
    return (flat - torch.round(flat.detach() @ _invert_cells(cells)) @ cells).view(vectors.shape)


def _compute_all_distances(positions: Tensor, cells: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return all pairs of one frame, and their distances (frames, pairs) without gradients."""
    bead_count, positions = positions.shape[1], positions.detach()
    pairs = torch.triu_indices(bead_count, bead_count, 1, device=positions.device)
    vectors = positions.index_select(1, pairs[0]) - positions.index_select(1, pairs[1])
    return pairs, torch.linalg.vector_norm(apply_minimum_image(vectors, cells), dim=-1)


def _find_pairs_in_adjacent_bins(positions: Tensor, cell: Tensor | None, cutoff: float) -> Tensor:
    """Return a superset of the pairs within `cutoff` of one frame (beads, 3), by a cell list."""
    if cell is None:  # bins that wrap around only add pairs
        cell = torch.diag(positions.amax(0) - positions.amin(0) + cutoff)
    inverse, device = _invert_cells(cell[None])[0], positions.device
    bin_counts = (1 / (cutoff * torch.linalg.vector_norm(inverse, dim=0))).clamp(max=64).long()
    bin_counts = torch.where(bin_counts < 3, 1, bin_counts)  # or two bins would be adjacent twice
    steps = torch.arange(-1, 2, device=device)
    offsets = torch.cartesian_prod(steps, steps, steps)
    offsets = offsets[((offsets == 0) | (bin_counts > 1)).all(1)]
    grid_coordinates = torch.floor(positions @ inverse * bin_counts).long()
    strides = torch.tensor([64 * 64, 64, 1], device=device)
    sorted_bins, order = (grid_coordinates % bin_counts * strides).sum(1).sort()
    adjacent_bins = ((grid_coordinates[:, None] + offsets) % bin_counts * strides).sum(2).flatten()
    starts = torch.searchsorted(sorted_bins, adjacent_bins)
    lengths = torch.searchsorted(sorted_bins, adjacent_bins, right=True) - starts
    query_indices = torch.repeat_interleave(lengths)  # per candidate, its entry of adjacent_bins
    rank_offsets = (starts + lengths - lengths.cumsum(0))[query_indices]
    second = order[torch.arange(len(query_indices), device=device) + rank_offsets]
    beads = torch.arange(len(positions), device=device)
    first = beads.repeat_interleave(len(offsets))[query_indices]
    selected = torch.nonzero(first < second)[:, 0]
    return torch.stack([first[selected], second[selected]])


def find_pairs_within_cutoff(positions: Tensor, cells: Tensor | None, cutoff: float) -> Tensor:
    """Return the pairs closer than `cutoff`. The cost is linear only for a single large frame."""
    frame_count, bead_count = positions.shape[0], positions.shape[1]
    cell = None if cells is None else cells[0].detach()
    if frame_count == 1 and bead_count > 400 and (cell is None or bool(cell.any(1).all())):
        pairs = _find_pairs_in_adjacent_bins(positions[0].detach(), cell, cutoff)
        return pairs[:, compute_pair_distances(positions.detach(), cells, pairs) < cutoff]
    pairs, distances = _compute_all_distances(positions, cells)
    selected = torch.nonzero(distances < cutoff)
    return pairs[:, selected[:, 1]] + selected[:, 0] * bead_count


def find_nearest_pairs(
    positions: Tensor, cells: Tensor | None, pair_count: int
) -> tuple[Tensor, Tensor]:
    """Return each frame's `pair_count` closest pairs, and the radius that they fully cover."""
    pairs, distances = _compute_all_distances(positions, cells)
    distances, selected = distances.topk(pair_count, largest=False, sorted=False)
    offsets = torch.arange(len(positions), device=positions.device)[:, None] * positions.shape[1]
    complete_distances = distances.amax(1) + (torch.inf if pair_count == pairs.shape[1] else 0.0)
    return (pairs[:, selected] + offsets).flatten(1), complete_distances


def compute_pair_distances(positions: Tensor, cells: Tensor | None, pairs: Tensor) -> Tensor:
    """Return the differentiable minimum-image distances (pairs,) in Å."""
    rows = positions.reshape(-1, 3)
    vectors = rows.index_select(0, pairs[0]) - rows.index_select(0, pairs[1])
    if cells is not None:
        if cells.shape[0] == 1:
            return torch.linalg.vector_norm(apply_minimum_image(vectors[None], cells)[0], dim=-1)
        fractions = (positions.detach() @ _invert_cells(cells)).reshape(-1, 3)
        shifts = torch.round(fractions[pairs[0]] - fractions[pairs[1]])
        vectors = vectors - (shifts[:, :, None] * cells[pairs[0] // positions.shape[1]]).sum(1)
    return torch.linalg.vector_norm(vectors, dim=-1)
