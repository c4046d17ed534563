"""The graph that the equivariant network reads, built from one or more structures."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cgplugin.chemistry.structure import Structure
from cgplugin.numerics.neighbors import find_pairs_within


class Graph(NamedTuple):
    """Atoms and pairs, as NumPy arrays or torch tensors. No pair joins two fragments."""

    numbers: Any  # (N,)
    fragments: Any  # (N,), numbered across all structures
    fragment_charges: Any  # (N, 1), the charge of each atom's fragment
    pairs: Any  # (2, P), each listed once
    offsets: Any  # (3, P) in Å, from the first atom to the second


def join_fragments(structures: Sequence[Structure]) -> tuple[np.ndarray, np.ndarray]:
    """Return each atom's fragment index across all `structures`, and each fragment's charge."""
    starts = np.cumsum([0, *(len(s.fragment_charges) for s in structures[:-1])])
    fragments = [s.fragments + start for s, start in zip(structures, starts, strict=True)]
    return np.concatenate(fragments), np.concatenate([s.fragment_charges for s in structures])


def build_graph(structures: Sequence[Structure], cutoff: float) -> Graph:
    """Return one graph of all `structures`, with the pairs within `cutoff` in Å."""
    fragments, charges = join_fragments(structures)
    positions = np.concatenate([structure.positions for structure in structures])
    # A fourth coordinate separates the fragments, so that one search serves all of them.
    pairs, _ = find_pairs_within(np.column_stack([positions, 1000 * cutoff * fragments]), cutoff)
    pairs = np.ascontiguousarray(pairs, dtype=np.int64)
    offsets = positions.T.take(pairs[1], axis=1) - positions.T.take(pairs[0], axis=1)
    return Graph(
        np.concatenate([structure.numbers for structure in structures]),
        fragments,
        charges[fragments, None].astype(np.float32),
        pairs,
        offsets.astype(np.float32),
    )
