"""Steepest-descent energy minimization, for removing steric clashes from a start structure."""

from collections.abc import Callable

import numpy as np


def minimize_steepest_descent(
    evaluate: Callable[[np.ndarray], tuple[float, np.ndarray]],
    positions: np.ndarray,
    compute_displacement: Callable[[np.ndarray, float, int], np.ndarray | None],
    *,
    max_step_length: float,
    max_iterations: int,
    backtrack: bool,
) -> np.ndarray:
    """Move `positions` (N, 3) along the forces, and return the result in the caller's units.

    `evaluate(positions)` returns the energy and the forces (N, 3).
    `compute_displacement(forces, step_length, iteration)` scales the forces to a displacement
    (N, 3) within `step_length`, or returns None at convergence. With `backtrack`, a step that does
    not lower the energy is rejected and the step length is reduced; otherwise all are accepted.
    """
    (energy, forces), step_length = evaluate(positions), max_step_length
    for iteration in range(max_iterations):
        if (displacement := compute_displacement(forces, step_length, iteration)) is None:
            break
        trial_energy, trial_forces = evaluate(positions + displacement)
        if trial_energy < energy or not backtrack:
            positions, energy, forces = positions + displacement, trial_energy, trial_forces
            step_length = min(1.5 * step_length, max_step_length)
        else:
            step_length /= 3
    return positions
