"""The clustering losses. A molecule's loss is independent of the other molecules in its batch."""

import torch
from torch import Tensor
from torch.linalg import matrix_norm

from cgplugin.moinn.objective import DEFAULT_OBJECTIVE, Objective
from cgplugin.nn.schnet import compute_cosine_cutoff


def compute_loss_terms(
    assignments: Tensor,
    positions: Tensor,
    atom_mask: Tensor,
    objective: Objective = DEFAULT_OBJECTIVE,
) -> Tensor:
    """Return the cut, orthogonality and entropy terms of each molecule, shape (B, 3).

    Molecules are padded to N atoms: `assignments` has shape (B, N, K), `positions` (B, N, 3) in Å,
    and `atom_mask` (B, N), which is false for padding. DiffPool's link loss is its cut term.
    """
    mask = atom_mask.to(assignments.dtype)
    atom_counts = mask.sum(1)
    assignments = assignments * mask[..., None]
    identity = torch.diag_embed(mask)
    distances = (positions[:, :, None] - positions[:, None]).norm(dim=-1)
    pair_mask = mask[:, :, None] * mask[:, None] - identity
    adjacency = compute_cosine_cutoff(distances, objective.bond_cutoff) * pair_mask
    similarity = assignments @ assignments.mT

    if objective.name == "moinn":
        beads = similarity * compute_cosine_cutoff(distances, objective.bead_cutoff)
        cut = _compute_cut_loss(beads, adjacency)
        orthogonality = _compute_normalized_distance(similarity, identity)
    elif objective.name == "mincut":
        cut = _compute_cut_loss(assignments, adjacency)
        type_identity = torch.eye(assignments.shape[2]).to(assignments)
        orthogonality = _compute_normalized_distance(assignments.mT @ assignments, type_identity)
    else:
        cut, orthogonality = matrix_norm(adjacency - similarity), torch.zeros_like(atom_counts)
    entropy = -(assignments * assignments.clamp(min=1e-20).log()).sum((1, 2)) / atom_counts
    return torch.stack([cut, orthogonality, entropy], dim=1)


def compute_total_loss(terms: Tensor, entropy_weight: float, cut_weight: float = 1.0) -> Tensor:
    """Return the weighted sum of `terms` (..., 3), as `compute_loss_terms` orders them."""
    return cut_weight * terms[..., 0] + terms[..., 1] + entropy_weight * terms[..., 2]


def _compute_cut_loss(clusters: Tensor, adjacency: Tensor) -> Tensor:
    """Return −Tr(Cᵀ A C) / Tr(Cᵀ D C), for the symmetrically normalized A and its degrees D."""
    degree = adjacency.sum(-1)
    scale = torch.where(degree > 0, degree.rsqrt(), 0.0)
    adjacency = scale[:, :, None] * adjacency * scale[:, None]
    association = (clusters * (adjacency @ clusters)).sum((1, 2))
    volume = (clusters.square() * adjacency.sum(-1, keepdim=True)).sum((1, 2))
    return -association / volume.clamp(min=1e-12)


def _compute_normalized_distance(first: Tensor, second: Tensor) -> Tensor:
    first, second = (matrix / matrix_norm(matrix, keepdim=True) for matrix in (first, second))
    return matrix_norm(first - second)
