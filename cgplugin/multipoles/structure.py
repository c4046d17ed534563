"""Geometry checks and batching of the structures that the predictor evaluates."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from cgplugin.chemistry.structure import Structure, touching_pairs
from cgplugin.errors import InputError

__all__ = ["iterate_batches", "replace_positions", "touching_pairs"]


def replace_positions(structure: Structure, positions: np.ndarray) -> Structure:
    """Return `structure` at `positions` (N, 3) in Å, with the same bonds and charges.

    Bonds may have any length. Raise `InputError` if atoms overlap or a coordinate is not finite.
    """
    positions = np.array(positions, dtype=float)
    if np.array_equal(positions, structure.positions):
        return structure
    if positions.shape != structure.positions.shape:
        raise InputError(f"positions must have shape ({len(structure)}, 3), got {positions.shape}")
    touching_pairs(structure.numbers, positions)
    return replace(structure, positions=positions)


def iterate_batches(
    structures: Iterable[Structure], atom_count: int = 500
) -> Iterator[list[Structure]]:
    """Yield batches of about `atom_count` atoms. The default size fits in a CPU's cache."""
    batch: list[Structure] = []
    batch_atom_count = 0
    for structure in structures:
        batch.append(structure)
        if (batch_atom_count := batch_atom_count + len(structure)) >= atom_count:
            yield batch
            batch, batch_atom_count = [], 0
    if batch:
        yield batch
