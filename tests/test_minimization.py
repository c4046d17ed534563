"""Steepest descent on a harmonic well, whose minimum and stability limit are known."""

import numpy as np

from cgplugin.numerics.minimization import minimize_steepest_descent

MINIMUM = np.array([[1.0, -2.0, 0.5]])


def minimize_harmonic(compute_displacement, max_step_length, backtrack):
    return minimize_steepest_descent(
        lambda positions: (0.5 * np.sum((positions - MINIMUM) ** 2), MINIMUM - positions),
        np.zeros((1, 3)),
        compute_displacement,
        max_step_length=max_step_length,
        max_iterations=60,
        backtrack=backtrack,
    )


def test_backtracking_converges_with_a_step_length_that_otherwise_diverges():
    def scale_forces(forces, step_length, iteration):
        return step_length * forces

    np.testing.assert_allclose(minimize_harmonic(scale_forces, 3, True), MINIMUM, atol=1e-6)
    assert np.abs(minimize_harmonic(scale_forces, 3, False)).max() > 1e6


def test_descent_stops_when_the_displacement_is_none():
    def scale_forces(forces, step_length, iteration):
        return step_length * forces if iteration < 2 else None

    np.testing.assert_allclose(minimize_harmonic(scale_forces, 0.5, False), 0.75 * MINIMUM)
