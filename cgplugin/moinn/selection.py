"""Select representative molecules by their fingerprints, in memory linear in their number."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from cgplugin.errors import InputError
from cgplugin.numerics.graphs import group_indices_by_label
from cgplugin.runtime.memory import check_memory
from cgplugin.runtime.progress import Progress, ignore_progress

METHODS = ("reconstruction", "random", "stratified", "k-medoids")
_SPARSITY = 0.1  # λ, in units of the mean squared distance to a neighbor
_NEIGHBOR_COUNT = 32  # candidates from which one molecule is reconstructed
_RETAINED_FRACTION = 0.7  # of the candidates, in each round
_BYTES_PER_MOLECULE = 4 * _NEIGHBOR_COUNT**2  # of the Gram matrices alone
_MEDOID_ROUNDS = 10
_MEDOID_CANDIDATES = 50


def check_selection(method: str, count: int, available: int, skipped: Sequence[str] = ()) -> None:
    """Raise `InputError` unless `method` can select `count` of `available` molecules.

    `skipped` holds the errors of the unreadable records, for the message.
    """
    if method not in METHODS:
        raise InputError(f"`method` must be one of {', '.join(METHODS)}, got {method!r}")
    if not 1 <= count <= available:
        raise InputError(
            f"`count` must be from 1 to the data set's {available:,} molecules, got {count:,}"
            + (f"; {len(skipped):,} more were skipped, such as {skipped[0]}" if skipped else "")
        )
    if method == "reconstruction":
        job = f"selecting from {available:,} molecules"
        check_memory(_BYTES_PER_MOLECULE * available, job, "use `method='k-medoids'`")


def choose(
    fingerprints: np.ndarray,
    count: int,
    method: str = "reconstruction",
    seed: int = 0,
    progress: Progress = ignore_progress,
) -> np.ndarray:
    """Return the sorted indices of `count` of the `fingerprints` (M, K).

    `method` is one of `METHODS`. `seed` sets the random draws and breaks ties.
    """
    check_selection(method, count, len(fingerprints))
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(fingerprints))
    if method == "random":
        selected = np.arange(count)
    elif method == "stratified":  # a fingerprint sums to the number of atoms
        by_size = np.argsort(fingerprints[order].sum(1).round(), kind="stable")
        selected = by_size[(np.arange(count) * len(order) + rng.integers(len(order))) // count]
    else:
        select = _select_medoids if method == "k-medoids" else _select_basis
        selected = select(compute_principal_components(fingerprints)[order], count, progress)
    return np.sort(order[selected])


def compute_principal_components(fingerprints: np.ndarray) -> np.ndarray:
    """Project `fingerprints` (M, K) onto the two or more axes that hold 99.9% of the variance."""
    centered = fingerprints - fingerprints.mean(0)
    variances, axes = np.linalg.eigh((centered.T @ centered).astype(float))
    cumulative = np.cumsum(variances[::-1])
    axis_count = max(2, np.count_nonzero(cumulative < 0.999 * cumulative[-1]) + 1)
    return centered @ axes[:, ::-1][:, :axis_count].astype(centered.dtype)


def solve_reconstruction_weights(
    points: np.ndarray, neighbors: np.ndarray, sparsity: float, step_count: int = 40
) -> np.ndarray:
    """Minimize ‖H − H B‖² + λ ‖B‖₂,₁ by Frank-Wolfe, with B ≥ 0 and columns that sum to 1.

    The columns of H are `points` (M, K), and `sparsity` is λ in units of the mean squared distance
    to a neighbor. Column j of B is nonzero only in the rows `neighbors[j]`. Returns these entries,
    in the shape (M, m) of `neighbors`.
    """
    differences = points[neighbors] - points[:, None]
    gram = differences @ differences.mT
    penalty = sparsity * np.einsum("jkk->jk", gram).mean()
    weights, indices = np.full(neighbors.shape, 1 / neighbors.shape[1]), np.arange(len(points))
    half_gradient = gram.mean(2)  # of the squared residual
    for step in range(step_count):
        norms = _compute_row_norms(weights, neighbors)
        vertices = (2 * half_gradient + penalty * weights / norms[neighbors]).argmin(1)
        step_size = 2 / (step + 3)
        weights *= 1 - step_size
        weights[indices, vertices] += step_size
        half_gradient += step_size * (gram[indices, vertices] - half_gradient)
    return weights


def _compute_row_norms(weights: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.bincount(neighbors.ravel(), np.square(weights).ravel(), len(weights)))


def _select_basis(points: np.ndarray, count: int, progress: Progress) -> np.ndarray:
    """Remove the rows of B with the smallest norms and solve again, until `count` remain."""
    candidates, total_reduction = np.arange(len(points)), np.log(count / len(points))
    while len(candidates) > count:
        ranks = np.arange(min(_NEIGHBOR_COUNT, len(candidates))) + 1
        tree = KDTree(points[candidates])
        neighbors = candidates[tree.query(points, ranks, eps=1, workers=-1)[1]]
        weights = solve_reconstruction_weights(points, neighbors, _SPARSITY)
        order = np.argsort(-_compute_row_norms(weights, neighbors)[candidates], kind="stable")
        candidates = candidates[order[: max(count, int(_RETAINED_FRACTION * len(candidates)))]]
        progress("Selecting", np.log(len(candidates) / len(points)) / total_reduction, 1)
    return candidates


def _select_medoids(points: np.ndarray, count: int, progress: Progress) -> np.ndarray:
    """Run alternating k-medoids. Only the points nearest to a cluster's mean are candidates."""
    medoids = np.arange(count)
    for round_number in range(1, _MEDOID_ROUNDS + 1):
        labels = KDTree(points[medoids]).query(points, workers=-1)[1]
        labels[medoids] = np.arange(count)  # duplicate points would leave a cluster empty
        for label, members in enumerate(group_indices_by_label(labels)):
            cluster = points[members]
            central = np.argsort(np.square(cluster - cluster.mean(0)).sum(1))[:_MEDOID_CANDIDATES]
            medoids[label] = members[central[cdist(cluster[central], cluster).sum(1).argmin()]]
        progress("Selecting", round_number, _MEDOID_ROUNDS)
    return medoids
