"""A reaction coordinate from the type assignments along a trajectory, and its baseline."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, svds

from cgplugin.errors import InputError
from cgplugin.moinn.model import MoINN
from cgplugin.moinn.molecules import Molecules, compute_pair_distances
from cgplugin.moinn.objective import DEFAULT_OBJECTIVE
from cgplugin.nn.schnet import compute_cosine_cutoff
from cgplugin.runtime.progress import Progress, ignore_progress

_MIN_PROBABILITY = 1e-5  # most are smaller; dropping them lets a long trajectory fit in memory
_MIN_VARIANCE = 1e-10  # per frame; less is rounding error


@dataclass(frozen=True)
class PrincipalComponent:
    """The projection of a trajectory's descriptors onto their first principal axis."""

    values: np.ndarray  # (T,), with mean 0, and no lower in the last frame than in the first
    explained_variance_ratio: float


@dataclass(frozen=True)
class Reaction:
    """The atom types along a trajectory, and two reaction coordinates."""

    types: np.ndarray  # (T, N)
    coordinate: PrincipalComponent  # of the type assignments
    adjacency: PrincipalComponent  # of the smooth adjacency matrix, as a baseline


def follow(
    model: MoINN, numbers: np.ndarray, frames: np.ndarray, progress: Progress = ignore_progress
) -> Reaction:
    """Return the types and reaction coordinates of `frames` (T, N, 3) in Å.

    Assignments are not averaged over equivalent atoms, since a reaction breaks their symmetry.
    """
    if len(frames) < 2:
        raise InputError(f"a reaction coordinate needs 2 frames or more, got {len(frames)}")
    molecules = Molecules([numbers] * len(frames), list(frames))
    cutoff = DEFAULT_OBJECTIVE.bond_cutoff
    types, assignment_rows, adjacency_rows = np.empty(frames.shape[:2], np.int16), [], []
    for frame, assignments in enumerate(model.assign_each(molecules)):
        indices = np.flatnonzero(assignments > _MIN_PROBABILITY)
        types[frame] = assignments.argmax(1)
        assignment_rows.append((indices, assignments.flat[indices]))
        _, positions, pairs = molecules.build_graph(np.array([frame]), cutoff)
        distances = torch.from_numpy(compute_pair_distances(positions, pairs))
        adjacency = compute_cosine_cutoff(distances, cutoff).numpy()
        adjacency_rows.append((pairs.min(0) * len(numbers) + pairs.max(0), adjacency))
        progress("Assigning types", frame + 1, len(frames))
    return Reaction(types, *map(_compute_first_component, (assignment_rows, adjacency_rows)))


def _compute_first_component(rows: list[tuple[np.ndarray, np.ndarray]]) -> PrincipalComponent:
    """Each row of the sparse matrix is a pair of column indices and values."""
    indices, values = (np.concatenate(arrays) for arrays in zip(*rows, strict=True))
    unique_indices, columns = np.unique(indices, return_inverse=True)
    offsets = np.cumsum([0, *(len(row[0]) for row in rows)])
    shape = len(rows), len(unique_indices) + 2  # svds needs at least two columns
    matrix = sparse.csr_array((values.astype(float), columns, offsets), shape)
    mean = matrix.mean(0)
    variance = np.square(matrix.data).sum() - len(rows) * mean @ mean
    if variance < _MIN_VARIANCE * len(rows):
        return PrincipalComponent(np.zeros(len(rows)), 0.0)
    centered = LinearOperator(
        shape,
        lambda axis: matrix @ axis.ravel() - mean @ axis.ravel(),
        lambda scores: matrix.T @ scores.ravel() - mean * scores.sum(),
        dtype=float,
    )
    left, (sigma,), _ = svds(centered, 1, v0=np.random.default_rng(0).normal(size=min(shape)))
    scores = sigma * left[:, 0] * (1 if left[-1, 0] >= left[0, 0] else -1)
    return PrincipalComponent(scores, float(sigma**2 / variance))
