"""Algorithms on undirected graphs, which are represented as lists of bonds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from scipy import sparse

Bond = tuple[int, int]


def build_adjacency_lists(node_count: int, bonds: Iterable[Bond]) -> list[list[int]]:
    """Return the sorted neighbors of each node."""
    neighbors: list[list[int]] = [[] for _ in range(node_count)]
    for i, j in bonds:
        neighbors[i].append(j)
        neighbors[j].append(i)
    return [sorted(row) for row in neighbors]


def iterate_spanning_trees(node_count: int, bonds: Iterable[Bond]) -> Iterator[list[Bond]]:
    """Yield the (parent, node) pairs of each connected component, in breadth-first order.

    A tree starts with its lowest node, whose parent is -1. SciPy's `csgraph` is not used, because
    its overhead per call makes it over ten times slower on a small molecule.
    """
    neighbors, is_visited = build_adjacency_lists(node_count, bonds), [False] * node_count
    for root in range(node_count):
        if not is_visited[root]:
            tree, is_visited[root] = [(-1, root)], True
            for _, node in tree:  # the list grows during the iteration
                for neighbor in neighbors[node]:
                    if not is_visited[neighbor]:
                        is_visited[neighbor] = True
                        tree.append((node, neighbor))
            yield tree


def find_components(node_count: int, bonds: Iterable[Bond]) -> list[tuple[int, ...]]:
    """Return the sorted nodes of each connected component, ordered by their lowest node."""
    trees = iterate_spanning_trees(node_count, bonds)
    return [tuple(sorted([node for _, node in tree])) for tree in trees]


def group_indices_by_label(labels: np.ndarray) -> list[np.ndarray]:
    """Return a list whose entry n holds the indices at which `labels` equals n."""
    return np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])


def compute_bond_distances(
    node_count: int, bonds: np.ndarray, max_distance: int
) -> sparse.csr_array:
    """Return the shortest path lengths up to `max_distance`, for `bonds` of shape (2, B).

    The zeros on the diagonal are stored explicitly.
    """
    reachable = sparse.eye_array(node_count, dtype=int, format="csr")
    bonded = sparse.csr_array((np.ones(bonds.shape[1], int), tuple(bonds)), shape=reachable.shape)
    step, visits = bonded + bonded.T + reachable, reachable.copy()
    for _ in range(max_distance):
        reachable = (reachable @ step).sign()
        visits += reachable
    visits.data = max_distance + 1 - visits.data
    return visits


def compute_symmetry_classes(
    labels: Sequence[Any] | np.ndarray, bonds: Iterable[Bond]
) -> np.ndarray:
    """Return a class index per node, by Weisfeiler–Leman refinement of `labels` along `bonds`."""
    neighbors = build_adjacency_lists(len(labels), bonds)
    classes = np.unique(labels, return_inverse=True)[1].tolist()
    while True:
        keys = [(classes[i], *sorted(classes[j] for j in row)) for i, row in enumerate(neighbors)]
        ranks = {key: rank for rank, key in enumerate(sorted(set(keys)))}
        if len(ranks) == len(set(classes)):
            return np.array(classes)
        classes = [ranks[key] for key in keys]
