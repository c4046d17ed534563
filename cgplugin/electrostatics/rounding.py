"""Rounding of charges that preserves each fragment's total and the equality of equivalent atoms."""

import numpy as np

from cgplugin.numerics.graphs import group_indices_by_label

DECIMALS = 6


def round_charges(
    class_charges: np.ndarray, classes: np.ndarray, fragments: np.ndarray, totals: np.ndarray
) -> np.ndarray:
    """Return each atom's charge in e, with `DECIMALS` decimals and the fragments' exact `totals`.

    Where equality is impossible, as for seven equivalent CH groups with +1, the total has priority.
    """
    units = np.rint(class_charges * 10**DECIMALS).astype(int)[classes]
    for atoms, total in zip(group_indices_by_label(fragments), totals.tolist(), strict=True):
        _, inverse, counts = np.unique(classes[atoms], return_inverse=True, return_counts=True)
        residual = total * 10**DECIMALS - int(units[atoms].sum())
        remainder = residual % np.gcd.reduce(counts)
        units[atoms] += _find_minimal_adjustment(counts, residual - remainder)[inverse]
        units[atoms[:remainder]] += 1
    return units / 10**DECIMALS


def _find_minimal_adjustment(counts: np.ndarray, residual: int) -> np.ndarray:
    """Return integers x of minimal Σ|x| with x · `counts` = `residual`, by breadth-first search."""
    moves = [
        (sign * int(count), index, sign)
        for count, index in zip(*np.unique(counts, return_index=True), strict=True)
        for sign in (1, -1)
    ]
    last_moves, queue = {0: (0, 0, 0)}, [0]
    for total in queue:
        if residual in last_moves:
            break
        for move in moves:
            if total + move[0] not in last_moves:
                last_moves[total + move[0]] = move
                queue.append(total + move[0])
    adjustment = np.zeros_like(counts)
    while residual:
        change, index, sign = last_moves[residual]
        adjustment[index] += sign
        residual -= change
    return adjustment
