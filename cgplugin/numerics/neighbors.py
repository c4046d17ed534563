"""Pairs of particles within a cutoff, without periodic boundaries."""

import numpy as np
from scipy.spatial import KDTree


def find_pairs_within(positions: np.ndarray, cutoff: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices (2, P) and distances (P,) of the pairs within `cutoff`, each pair once."""
    pairs = KDTree(positions).query_pairs(cutoff, output_type="ndarray").T
    return pairs, np.linalg.norm(positions[pairs[0]] - positions[pairs[1]], axis=-1)
