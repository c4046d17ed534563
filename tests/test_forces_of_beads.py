"""The optimized force map and the check of the forces' scale, on analytic cases."""

from dataclasses import replace

import numpy as np
import pytest
from models import create_chain_mapping, create_harmonic_chain, sample_dataset

import cgplugin
from cgplugin.cg.dataset import Dataset
from cgplugin.cg.force_map import build_sum_force_map, fit_minimum_variance_force_map
from cgplugin.cg.mapping import Mapping
from cgplugin.chemistry.bonding import infer_constraints
from cgplugin.engine import create_backend
from cgplugin.errors import InputError
from cgplugin.training.force_field import train
from cgplugin.training.priors.force_scale import check_force_scale, estimate_force_scale
from cgplugin.workflows.beads import choose_mapping
from cgplugin.workflows.mapping import map_trajectories


def test_unmapped_atom_force_is_distributed_by_stiffness():
    """With force constants 3 and 1, the noise cancels if the ends take 3/4 and 1/4 of its force."""
    mapping = Mapping.from_groups(create_chain_mapping([6] * 3).molecule, [[0], [2]], "AB")
    extensions = np.random.default_rng(0).normal(size=(20_000, 2, 3)) / np.sqrt([[3], [1]])
    forces = np.array([[3, 0], [-3, 1], [0, -1]]) @ extensions
    matrix = fit_minimum_variance_force_map(mapping, [], forces).toarray()
    np.testing.assert_allclose(matrix, [[1, 0.75, 0], [0, 0.25, 1]], atol=0.02)


def test_optimized_force_map_reduces_variance_and_preserves_constraints(
    alanine, reference, tmp_path
):
    (tmp_path / "beads").write_text("C 4\nN 6\nCA 8\nC 14\nN 16\n")
    topology = reference.path.with_name("topology.pdb")
    data = map_trajectories(topology, [reference.path], tmp_path / "data", beads=tmp_path / "beads")
    forces = np.concatenate([chunk["forces"] for chunk in reference.read_chunks()])
    summed_forces = build_sum_force_map(data.mapping, reference.constraints).toarray() @ forces
    reduction = 1 - np.square(data.forces).mean() / np.square(summed_forces).mean()
    assert reduction > 0.4  # 0.408 on the committed reference
    reported = data.notes[0].split("reduction of ")[1].split("%")[0]
    assert int(reported) == pytest.approx(100 * reduction, abs=5)
    assert estimate_force_scale(data)[0] == pytest.approx(1, abs=0.08)
    matrix = fit_minimum_variance_force_map(data.mapping, reference.constraints, forces).toarray()
    np.testing.assert_allclose(matrix @ data.mapping.position_matrix().T, np.eye(5))
    np.testing.assert_array_equal(*matrix.T[np.transpose(reference.constraints)])


def test_constraints_are_inferred_from_frames(alanine, reference):
    frames = next(reference.read_chunks())["positions"]
    for subset in (frames, frames[::300][:3], frames[:1]):
        assert infer_constraints(alanine.mapping.molecule, subset) == reference.constraints


def test_force_scale_is_one_for_correct_forces(data):
    assert estimate_force_scale(data)[0] == pytest.approx(1, abs=0.05)
    assert estimate_force_scale(sample_dataset(create_harmonic_chain(), 30e3))[0] == pytest.approx(
        1, abs=0.03
    )


def test_force_scale_is_one_without_bonds():
    water = cgplugin.load("water")
    frames = water.starts
    cells, forces = (
        np.tile(water.cell, (len(frames), 1, 1)),
        create_backend(water).evaluate(frames)[1],
    )
    data = Dataset(water.mapping, 300.0, frames, forces, None, np.ones(len(frames)), cells=cells)
    scale, error = estimate_force_scale(data)
    assert abs(scale - 1) < 4 * error < 0.2


@pytest.mark.parametrize(
    ("factor", "message"),
    [
        (4.184, "kJ/mol and kcal/mol"),
        (1 / 23.06, "kcal/mol and eV"),
        (0.1, "nm and Å"),
        (-1, "gradients"),
        (0, "are 0 times the size"),
    ],
)
def test_forces_in_wrong_units_are_rejected_before_training(data, tmp_path, factor, message):
    with pytest.raises(InputError, match=message):
        train(replace(data, forces=factor * data.forces), tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_wrong_or_missing_temperature_is_rejected(data, tmp_path):
    unknown = replace(data, temperature=0.0)
    with pytest.raises(InputError, match="set `temperature`"):
        train(unknown, tmp_path / "model")
    with pytest.raises(InputError, match="imply at 600 K"):
        check_force_scale(unknown.with_temperature(600))


@pytest.mark.parametrize("stride", [1, 5])
def test_sixty_frames_distinguish_300_from_500_kelvin(data, stride):
    def is_rejected(window, temperature):
        try:
            check_force_scale(replace(window, temperature=temperature))
        except InputError:
            return True
        return False

    starts = range(0, len(data) - 60 * stride, 30)
    windows = [data.select_frames(slice(start, start + 60 * stride, stride)) for start in starts]
    assert not any(is_rejected(window, 300) for window in windows)
    assert np.mean([is_rejected(window, 500) for window in windows]) > 0.8
    scales, errors = np.transpose([estimate_force_scale(window) for window in windows])
    assert scales.mean() == pytest.approx(estimate_force_scale(data)[0], abs=0.02)
    assert 0.75 < errors.mean() / scales.std() < 1.5  # conservative for uncorrelated frames


@pytest.mark.parametrize("beads", ["heavy", "residue"])
def test_short_trajectory_with_wrong_temperature_is_rejected(
    alanine_pdb, reference, tmp_path, beads
):
    """Three residue beads are too noisy for the test, which then relies on the atoms' forces."""
    chunk, path = next(reference.read_chunks()), tmp_path / "frames.npz"
    np.savez(path, positions=chunk["positions"][:60], forces=chunk["forces"][:60])
    arguments, options = (
        (alanine_pdb, [path], tmp_path / "data"),
        {"beads": beads, "units": "metal"},
    )
    with pytest.raises(InputError, match=r"at 500 K, as if the frames were sampled at [23]\d\d ± "):
        map_trajectories(*arguments, temperature=500, **options)
    assert list(tmp_path.iterdir()) == [path]
    map_trajectories(*arguments, **options)
    check_force_scale(Dataset.load(tmp_path / "data").with_temperature(300))
    with pytest.raises(InputError, match="at 500 K"):
        check_force_scale(Dataset.load(tmp_path / "data").with_temperature(500))


@pytest.mark.parametrize(
    ("beads", "types"),
    [("residue", "ACE ALA NME"), ("ca", "ALA"), ("molecule", "C6N2O2H12"), ("moinn", None)],
)
def test_molecules_of_one_species_get_equal_beads(alanine, reference, beads, types):
    molecule, frames = alanine.mapping.molecule, next(reference.read_chunks())["positions"][:60]
    mapping = choose_mapping(molecule.join([molecule] * 3), beads, frames.reshape(20, 66, 3))
    (species,) = mapping.species
    assert species.mapping.types == (tuple(types.split()) if types else alanine.mapping.types)
    assert mapping.types == 3 * species.mapping.types
