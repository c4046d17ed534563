"""The multipole algebra, checked against clusters of point charges, finite differences and Psi4."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ligands import create_atoms, create_orthogonal_matrix
from numpy.testing import assert_allclose

from cgplugin.errors import InputError
from cgplugin.multipoles import tensors
from cgplugin.multipoles.moments import Multipoles
from cgplugin.multipoles.surface import surface_points
from cgplugin.units import KCAL_PER_MOL

seeds = st.integers(0, 10_000)
COULOMB_CONSTANT = 14.399645


def compute_moments(charges, offsets):
    raw = [np.einsum("i", charges).sum(), charges @ offsets]
    raw.append(np.einsum("i,ia,ib->ab", charges, offsets, offsets))
    raw.append(np.einsum("i,ia,ib,ic->abc", charges, offsets, offsets, offsets))
    return [tensors.detrace(np.array([moment]))[0] for moment in raw]


def create_clusters(seed, size=1.0):
    """Return the multipoles of three clusters of point charges, the charges and their positions."""
    rng = np.random.default_rng(seed)
    sites, charges = rng.normal(size=(3, 3)), rng.normal(size=(3, 6))
    offsets = size * rng.normal(size=(3, 6, 3))
    moments = map(np.array, zip(*map(compute_moments, charges, offsets), strict=True))
    return Multipoles(sites, *moments), charges.ravel(), (sites[:, None] + offsets).reshape(-1, 3)


@given(seeds)
def test_detrace_removes_all_traces_and_commutes_with_rotation(seed):
    rng, matrix = np.random.default_rng(seed), create_orthogonal_matrix(seed)
    for order, width in ((2, 6), (3, 10)):
        raw = tensors.unpack(rng.normal(size=(2, width)), order)
        traceless = tensors.detrace(raw)
        assert_allclose(np.trace(traceless, axis1=-1, axis2=-2), 0, atol=1e-12)
        assert_allclose(tensors.unpack(tensors.pack(traceless), order), traceless, atol=1e-12)
        assert_allclose(
            tensors.detrace(tensors.rotate(raw, matrix)), tensors.rotate(traceless, matrix)
        )


def test_pack_uses_the_published_component_order():
    digits = np.fromfunction(lambda a, b, c: 100 * a + 10 * b + c, (3, 3, 3))
    assert tensors.pack(digits[None]).tolist() == [[0, 1, 2, 11, 12, 22, 111, 112, 122, 222]]


@given(seeds)
def test_translation_and_rotation_are_exact(seed):
    multipoles, charges, positions = create_clusters(seed)
    matrix, origin = create_orthogonal_matrix(seed), np.array([0.3, -2.0, 1.0])
    for order, expected in enumerate(compute_moments(charges, positions @ matrix.T - origin)):
        assert_allclose(
            multipoles.rotated(matrix).molecular_moment(order, origin), expected, atol=1e-9
        )


@pytest.mark.parametrize("order", range(4))
def test_truncation_error_of_the_potential_scales_with_the_next_order(order):
    points = 8 * create_orthogonal_matrix(1)

    def compute_error(size):
        multipoles, charges, positions = create_clusters(0, size)
        exact = COULOMB_CONSTANT * (
            charges / np.linalg.norm(points[:, None] - positions, axis=2)
        ).sum(axis=1)
        return np.linalg.norm(multipoles.potential(points, order) - exact)

    assert compute_error(0.2) / compute_error(0.1) == pytest.approx(2 ** (order + 1), rel=0.15)


@given(seeds)
def test_field_is_the_negative_gradient_of_the_potential(seed):
    multipoles, point, steps = (
        create_clusters(seed)[0],
        np.array([5.0, 4.0, -3.0]),
        1e-5 * np.eye(3),
    )
    gradient = (multipoles.potential(point + steps) - multipoles.potential(point - steps)) / 2e-5
    assert_allclose(multipoles.field(point), -gradient, atol=1e-7)


def test_conventions_match_the_analytic_moments_of_a_point_charge():
    moments = [np.array([t]) for t in compute_moments(np.ones(1), np.array([[0, 0, 2.0]]))]
    multipoles = Multipoles(np.zeros((1, 3)), *moments)
    assert [t.ravel()[-1] for t in multipoles.in_convention("buckingham")] == pytest.approx(
        [1, 2, 4, 8]
    )
    assert multipoles.in_convention("openmm")[2][0, 2, 2] == pytest.approx(0.2**2 / 3)
    assert multipoles.in_convention("tinker")[2][0, 2, 2] == pytest.approx((2 / 0.52917721) ** 2)


def test_invalid_points_raise_input_error():
    multipoles = create_clusters(0)[0]
    for points, pattern in ((multipoles.positions, "on an atom"), (np.ones((3, 2)), r"\(3, 2\)")):
        with pytest.raises(InputError, match=pattern):
            multipoles.potential(points)
    assert multipoles.potential(np.empty((0, 3))).shape == (0,)


def test_surface_points_lie_on_the_union_of_the_spheres():
    atoms = create_atoms("CCl")
    points = surface_points(atoms.numbers, atoms.positions, density=2.0)
    relative_distances = np.linalg.norm(points[:, None] - atoms.positions, axis=2) / [
        1.7,
        1.75,
        1.2,
        1.2,
        1.2,
    ]
    assert_allclose(relative_distances.min(axis=1), 2.0)
    assert len(surface_points(np.array([6]), np.zeros((1, 3)))) == np.ceil(4 * np.pi * 3.4**2)


def test_molecular_moments_and_potential_match_psi4(psi4):
    for reference in psi4.values():
        keys = ("positions", *(f"{name}s" for name in tensors.ORDERS))
        multipoles = Multipoles(*(np.array(reference[key]) for key in keys))
        assert_allclose(
            tensors.detrace(np.array(reference["raw_octupoles"])), reference["octupoles"], atol=1e-6
        )
        for order, name in enumerate(tensors.ORDERS[1:], 1):
            assert_allclose(
                multipoles.molecular_moment(order), reference[f"molecular_{name}"], atol=2e-4
            )
        assert (
            np.abs(multipoles.potential(reference["esp_points"]) - reference["esp"]).mean()
            < 0.3 * KCAL_PER_MOL
        )
