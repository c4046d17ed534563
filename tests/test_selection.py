"""The selection of representative molecules."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from cgplugin.errors import InputError
from cgplugin.moinn.selection import METHODS, check_selection, choose, solve_reconstruction_weights
from cgplugin.workflows.selection import select_molecules


def test_reconstruction_loss_matches_the_minimum_from_scipy():
    points = np.random.default_rng(0).normal(size=(6, 2))
    penalty = 0.3 * np.square(points[:, None] - points).sum(-1).mean()

    def compute_loss(flat):
        weights = flat.reshape(6, 6)
        norms = np.sqrt(np.square(weights).sum(0) + 1e-12)
        return np.square(points - weights @ points).sum() + penalty * norms.sum()

    constraint = {"type": "eq", "fun": lambda flat: flat.reshape(6, 6).sum(1) - 1}
    expected = minimize(
        compute_loss, np.full(36, 1 / 6), bounds=[(0, 1)] * 36, constraints=constraint
    )
    actual = solve_reconstruction_weights(
        points, np.tile(np.arange(6), (6, 1)), 0.3, step_count=500
    )
    assert compute_loss(actual) == pytest.approx(expected.fun, rel=0.01)


def test_reconstruction_selects_the_vertices_of_a_simplex():
    vertices = 10 * np.eye(4)
    mixtures = np.random.default_rng(0).dirichlet(np.full(4, 3), 26) @ vertices
    assert choose(np.vstack([vertices, mixtures]), 4).tolist() == [0, 1, 2, 3]


def test_a_medoid_minimizes_the_distance_to_its_cluster():
    points = np.random.default_rng(0).exponential(size=(40, 3))
    distances = np.linalg.norm(points[:, None] - points, axis=-1)
    selected = choose(points, 3, "k-medoids")
    for cluster, medoid in enumerate(selected):
        members = np.flatnonzero(distances[selected].argmin(0) == cluster)
        assert medoid == members[distances[np.ix_(members, members)].sum(1).argmin()]


def test_stratified_selection_preserves_the_size_distribution():
    sizes = np.repeat([5, 9, 20], [100, 60, 40])
    selected = choose(np.outer(sizes, [0.5, 0.5]), 10, "stratified")
    assert sizes[selected].tolist() == [5] * 5 + [9] * 3 + [20] * 2


@given(st.sampled_from(METHODS), st.integers(1, 50), st.integers(1, 4), st.integers(0, 99))
def test_a_subset_has_the_requested_size_despite_duplicates(method, count, value_count, seed):
    fingerprints = (
        np.random.default_rng(seed).integers(value_count, size=(50, 3)).astype(np.float32)
    )
    selected = choose(fingerprints, count, method, seed)
    assert len(set(selected)) == count
    np.testing.assert_array_equal(selected, choose(fingerprints, count, method, seed))


@pytest.mark.parametrize("method", ["reconstruction", "k-medoids"])
def test_peak_memory_is_less_than_a_pairwise_matrix(method):
    fingerprints = np.random.default_rng(0).random((8_000, 3), np.float32)
    tracemalloc.start()
    choose(fingerprints, 2_000 if method == "reconstruction" else 2, method)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * 8_000**2


def test_a_fingerprint_sums_to_the_number_of_atoms():
    selection = select_molecules(["C", "CCO", "CS"], 1)
    np.testing.assert_allclose(selection.fingerprints.sum(1), [5, 9, 6], rtol=1e-5)


def test_a_subset_larger_than_the_data_is_rejected(cli):
    Path("in.smi").write_text("C\nCC\nC1C bad\n")
    assert "the data set's 3 molecules, got 4" in cli("select in.smi -n 4 -o out")[2]
    assert "2 molecules, got 3; 1 more were skipped" in cli("select in.smi -n 3 -o out")[2]
    assert "k-medoids, got 'best'" in cli("select in.smi -n 1 --method best -o out")[2]
    assert not Path("out").exists()
    assert cli("select in.smi -n 2 -o out")[0] == 0
    error = cli("select out/subset.smi -n 1 -o out --overwrite")[2]
    assert "would replace the input" in error
    assert Path("out/subset.smi").read_text() == "C\nCC\n"


def test_a_selection_that_exceeds_the_memory_is_rejected():
    with pytest.raises(InputError, match="10,000,000,000 molecules would need about"):
        check_selection("reconstruction", 10, 10**10)
