"""Reaction coordinates from type assignments, and their command."""

from pathlib import Path

import numpy as np
import pytest
from ase.build import molecule
from ase.io import read

import cgplugin
from cgplugin.errors import InputError
from cgplugin.moinn.reaction import follow
from cgplugin.workflows.reaction import reaction_coordinate

CLAISEN = Path(__file__).parents[1] / "simulations" / "moinn" / "claisen.xyz"


def test_both_coordinates_are_the_first_component_of_a_dense_svd():
    frames, model = read(CLAISEN, ":"), cgplugin.load("moinn")
    reaction = reaction_coordinate(frames)
    assignments = [
        model.compute_assignments(frame.numbers, frame.positions).ravel() for frame in frames
    ]
    distances = np.array([frame.get_all_distances()[np.triu_indices(14, 1)] for frame in frames])
    adjacency = np.cos(np.pi / 2 * np.minimum(distances / 1.8, 1)) ** 2
    for component, rows in (
        (reaction.coordinate, np.array(assignments)),
        (reaction.adjacency, adjacency),
    ):
        left, sigmas, _ = np.linalg.svd(rows - rows.mean(0), full_matrices=False)
        expected = sigmas[0] * left[:, 0] * np.sign(left[-1, 0] - left[0, 0])
        np.testing.assert_allclose(component.values, expected, atol=1e-3)
        assert component.explained_variance_ratio == pytest.approx(
            sigmas[0] ** 2 / np.sum(sigmas**2), abs=1e-3
        )


def test_the_claisen_end_states_have_less_variance_than_in_the_baseline():
    end_states = read(CLAISEN, "::24")
    positions = np.repeat([state.positions for state in end_states], 50, axis=0)
    perturbed = positions + np.random.default_rng(0).normal(0, 0.04, positions.shape)
    reaction = follow(cgplugin.load("moinn"), end_states[0].numbers, perturbed)
    coordinate, baseline = (
        c.values.reshape(2, 50) for c in (reaction.coordinate, reaction.adjacency)
    )
    assert coordinate[0].max() < coordinate[1].min()
    assert (
        coordinate.std(1).mean() / coordinate.std() < 0.5 * baseline.std(1).mean() / baseline.std()
    )


def test_a_symmetric_proton_transfer_has_an_odd_coordinate(shared):
    values = reaction_coordinate(shared / "reactions/malonaldehyde_irc.xyz").coordinate.values
    np.testing.assert_allclose(values, -values[::-1], atol=0.02)
    assert values[-1] > 0.5


def test_the_command_skips_a_corrupt_frame(cli):
    lines = CLAISEN.read_text("utf-8").splitlines(keepends=True)
    Path("path.xyz").write_text("".join(lines[:20] + lines[21:]))
    status, _, errors = cli("reaction-coordinate path.xyz -o out")
    assert (status, errors.split(" (")[0]) == (0, "skipped: record 2")
    table = np.loadtxt("out/coordinate.csv", delimiter=",", skiprows=1)
    assert table[:, 0].tolist() == [1, *range(3, 26)]
    assert Path("out/coordinate.png").stat().st_size


def test_identical_frames_have_a_constant_coordinate(tmp_path):
    reaction = reaction_coordinate([molecule("H2O")] * 3, tmp_path)
    assert not reaction.coordinate.values.any()


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        ([molecule("H2O")], "2 frames or more"),
        ([molecule("H2O"), molecule("NH3")], "frame 2 of the list has the atoms NH3; expected OH2"),
        (["CCO", "COC"], "lacks coordinates"),
        ([molecule("PH3")] * 2, "the element P"),
    ],
)
def test_an_invalid_trajectory_is_rejected(frames, message):
    with pytest.raises(InputError, match=message):
        reaction_coordinate(frames)
