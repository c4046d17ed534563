"""A collection of molecular geometries, and the batched graphs that the network evaluates."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from cgplugin.numerics.graphs import compute_bond_distances
from cgplugin.numerics.neighbors import find_pairs_within

# An atom in a folded chain has more neighbors than any in the training data, and long backbone
# segments then collapse to one type. So in larger molecules, pairs are limited by bond distance.
_MAX_UNRESTRICTED_ATOMS = 29  # the largest molecule of QM9
_MAX_BOND_DISTANCE = 5
_MAX_ALL_PAIRS_ATOMS = 64  # up to this size, testing every pair is faster than a k-d tree
_BATCH_ATOMS = 1_000  # the features of this many atoms fit in the CPU cache


@dataclass(frozen=True)
class Molecules:
    """The atomic numbers (N,), positions (N, 3) in Å and optional fixed bonds (2, B) of each."""

    numbers: Sequence[np.ndarray]
    positions: Sequence[np.ndarray]
    bonds: Sequence[np.ndarray] = ()

    def __len__(self) -> int:
        return len(self.numbers)

    def get_atom_counts(self, indices: np.ndarray) -> list[int]:
        """Return the number of atoms of each molecule at `indices`."""
        return [len(self.numbers[index]) for index in indices]

    def split_batches(self, indices: np.ndarray) -> list[np.ndarray]:
        """Split `indices` into consecutive batches of about 1,000 atoms."""
        batch_indices = np.cumsum(self.get_atom_counts(indices)) // _BATCH_ATOMS
        return np.split(indices, np.flatnonzero(np.diff(batch_indices)) + 1)

    def build_graph(
        self, indices: np.ndarray, cutoff: float, displacements: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the numbers (N,), positions (N, 3) and pairs (2, P) of the molecules at `indices`.

        Pairs are closer than `cutoff` in Å, and none connects two molecules. `displacements`
        (N, 3) in Å are added to the positions first.
        """
        positions = np.concatenate([self.positions[index] for index in indices])
        positions = positions if displacements is None else positions + displacements
        blocks, bonds, start = [], [], 0
        for index, size in zip(indices, self.get_atom_counts(indices), strict=True):
            if size > _MAX_UNRESTRICTED_ATOMS and self.bonds and self.bonds[index].size:
                bonds.append(start + self.bonds[index])
            elif size <= _MAX_ALL_PAIRS_ATOMS:
                blocks.append(start + _enumerate_pairs(size))
            else:
                blocks.append(start + find_pairs_within(positions[start : start + size], cutoff)[0])
            start += size
        if bonds:
            matrix = compute_bond_distances(start, np.hstack(bonds), _MAX_BOND_DISTANCE).tocoo()
            blocks.append(np.array([matrix.row, matrix.col], int)[:, matrix.row < matrix.col])
        pairs = np.concatenate(blocks, axis=1)
        pairs = pairs.compress(compute_pair_distances(positions, pairs) < cutoff, axis=1)
        return np.concatenate([self.numbers[index] for index in indices]), positions, pairs


def compute_pair_distances(positions: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return the float32 distances (P,) of `pairs` (2, P), in the unit of `positions` (N, 3)."""
    vectors = positions.take(pairs[0], axis=0) - positions.take(pairs[1], axis=0)
    return np.sqrt(np.einsum("px,px->p", vectors, vectors)).astype(np.float32)


@cache
def _enumerate_pairs(atom_count: int) -> np.ndarray:
    return np.array(np.triu_indices(atom_count, 1))
