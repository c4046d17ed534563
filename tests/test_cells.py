"""Cell construction and reduction against ASE's slower functions."""

import numpy as np
import pytest
from ase.geometry import cell_to_cellpar, cellpar_to_cell, minkowski_reduce

from cgplugin.numerics.cells import build_cell, reduce_cell


def test_build_cell_matches_ase():
    cells = 12 * np.eye(3) + np.random.default_rng(0).uniform(-5, 5, (50, 3, 3))
    for parameters in [*map(cell_to_cellpar, cells), np.array([10.0, 11, 0, 90, 90, 120])]:
        np.testing.assert_allclose(build_cell(parameters), cellpar_to_cell(parameters), atol=1e-9)


def test_right_angles_give_an_exactly_diagonal_cell():
    parameters = np.array([10, 11, 12, 90, 90, 90], np.float32)
    np.testing.assert_array_equal(build_cell(parameters), np.diag([10.0, 11, 12]))


@pytest.mark.parametrize("dimension_count", [1, 2, 3])
def test_reduce_cell_keeps_the_lattice_and_finds_the_vector_lengths_of_ase(dimension_count):
    rng, pbc = np.random.default_rng(0), np.arange(3) < dimension_count
    for _ in range(30):
        shear = np.eye(3) + np.tril(rng.integers(-4, 5, (3, 3)), -1)
        cell = shear @ (12 * np.eye(3) + rng.uniform(-2, 2, (3, 3))) * pbc[:, None]
        actual, expected = reduce_cell(cell), np.array(minkowski_reduce(cell, pbc)[0])
        lengths = np.sort(np.linalg.norm([actual, expected], axis=2))
        np.testing.assert_allclose(*lengths)
        transform = (actual @ np.linalg.pinv(cell))[:dimension_count, :dimension_count]
        np.testing.assert_allclose(transform, transform.round(), atol=1e-8)
        assert abs(np.linalg.det(transform)) == pytest.approx(1)
