"""MoINN's losses, type assignments and beads."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from ase.build import molecule as ase_molecule
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import cgplugin
from cgplugin.errors import InputError
from cgplugin.io.pdb import read_pdb
from cgplugin.moinn import moieties
from cgplugin.moinn.loss import compute_loss_terms
from cgplugin.moinn.model import MoINN
from cgplugin.moinn.molecules import Molecules
from cgplugin.moinn.objective import Objective
from cgplugin.molecule import Molecule, sorted_bonds
from cgplugin.nn.architecture import Architecture
from cgplugin.nn.schnet import load_weights
from cgplugin.numerics.graphs import find_components
from cgplugin.training.loop import Schedule
from cgplugin.training.moinn import train_features, train_head
from cgplugin.workflows.beads import choose_mapping

BUNDLED = ("moinn", "moinn-qm9", "moinn-qm9-end-to-end")
PUBLISHED_BEADS = [(0, 1, 2, 3), (4, 5), (6, 7), (8, 9), (10, 11, 12, 13), (14, 15), (16, 17)]
PUBLISHED_BEADS += [(18, 19, 20, 21)]


def compute_terms(assignments, positions, *objective):
    arrays = (torch.as_tensor(array).float()[None] for array in (assignments, positions))
    atom_mask = torch.ones(1, len(positions), dtype=bool)
    return compute_loss_terms(*arrays, atom_mask, *objective)[0].numpy()


def test_moinn_loss_of_a_bonded_pair_matches_the_analytic_value():
    positions, overlap = [[0, 0, 0], [1.0, 0, 0]], (1 + np.cos(np.pi / 3.5)) / 2
    cut, orthogonality = -2 * overlap / (1 + overlap**2), np.sqrt(2 - np.sqrt(2))
    np.testing.assert_allclose(compute_terms(np.eye(2), positions), 0, atol=1e-6)
    np.testing.assert_allclose(
        compute_terms(np.full((2, 4), 0.25), positions), [cut, orthogonality, np.log(4)], rtol=1e-5
    )


def test_pooling_losses_of_a_bonded_pair_match_the_analytic_values():
    positions, bond = [[0, 0, 0], [0.9, 0, 0]], 0.5  # halfway to the cutoff
    same_type, different_types = [[1, 0], [1, 0]], np.eye(2)
    mincut, diffpool = Objective("mincut"), Objective("diffpool")
    np.testing.assert_allclose(compute_terms(different_types, positions, mincut), 0, atol=1e-6)
    expected = [-1, np.sqrt(2 - np.sqrt(2)), 0]
    np.testing.assert_allclose(compute_terms(same_type, positions, mincut), expected, atol=1e-6)
    expected = [np.sqrt(2 + 2 * (1 - bond) ** 2), 0, 0]
    np.testing.assert_allclose(compute_terms(same_type, positions, diffpool), expected, atol=1e-6)


@pytest.mark.parametrize("name", BUNDLED)
def test_compiled_assignments_match_torch(alanine_pdb, name):
    structure, model = read_pdb(alanine_pdb), cgplugin.load(name)
    numbers = [np.array(structure.molecule.numbers)] * 60 + [np.array([8])]
    noise = np.random.default_rng(0).normal(0, 0.1, (60, 22, 3))
    positions = [*(structure.positions + noise), np.zeros((1, 3))]
    compiled = model.assign_each(Molecules(numbers, positions))
    for assignments, *geometry in zip(compiled, numbers, positions, strict=True):
        np.testing.assert_allclose(assignments, model.compute_assignments(*geometry), atol=1e-3)


def test_loss_does_not_depend_on_padding():
    generator = torch.Generator().manual_seed(0)
    assignments = torch.randn(1, 9, 5, generator=generator).softmax(-1)
    positions = 3 * torch.rand(1, 9, 3, generator=generator)
    padded = compute_loss_terms(assignments, positions, torch.arange(9)[None] < 6)[0]
    np.testing.assert_allclose(
        padded, compute_terms(assignments[0, :6], positions[0, :6]), rtol=1e-5
    )


@pytest.mark.parametrize("head", ["11k", "110k"])
def test_published_weights_reproduce_the_published_types_and_losses(shared, head):
    stored = np.load(shared / "moinn" / "authors_weights.npz")
    renames = {
        "schnet/": "",
        "cfconv.in2f": "in2f",
        "cfconv.f2out": "f2out.0",
        ".dense.": ".f2out.1.",
        f"head_{head}/0": "head.hidden",
        f"head_{head}/1": "head.output",
    }
    pattern = "|".join(map(re.escape, renames))
    weights = {re.sub(pattern, lambda m: renames[m[0]], name): stored[name] for name in stored}
    model = MoINN(range(1, 100))
    load_weights(model, {name: weights[name] for name in model.state_dict()})
    outputs = dict(np.load(shared / "moinn" / "authors_outputs.npz"))
    offsets = np.cumsum(outputs["n_atoms"])[:-1]
    numbers, positions = (np.split(outputs[key], offsets) for key in ("numbers", "positions"))
    assignments = list(model.assign_each(Molecules([z.astype(int) for z in numbers], positions)))
    assert np.mean(np.vstack(assignments).argmax(1) == outputs[f"types_{head}"]) >= 0.999
    losses = [compute_terms(*pair) for pair in zip(assignments, positions, strict=True)]
    np.testing.assert_allclose(losses, outputs[f"losses_{head}"], atol=1e-3)


def test_moieties_are_connected_and_hydrogens_join_their_heavy_atom():
    methanol = ((0, 1), (0, 2), (0, 3), (0, 4), (1, 5))
    molecule = Molecule((6, 8, 1, 1, 1, 1), ("",) * 6, (0,) * 6, ("",) * 6, methanol)
    types = np.array([7, 3, 7, 7, 3, 7])
    assert moieties.group_moieties(types, methanol) == [(0, 2, 3), (1,), (4,), (5,)]
    assert moieties.beads(types, molecule) == ([(0, 2, 3, 4), (1, 5)], [7, 3])


def test_alanine_dipeptide_maps_to_the_published_beads(data):
    assert list(data.mapping.groups) == PUBLISHED_BEADS
    assert data.mapping.types == ("CH3", "CO", "NH", "CH", "CH3", "CO", "NH", "CH3")


def test_single_thermal_frames_map_to_the_published_beads(reference, data):
    frames, molecule = reference.spread_positions(300), data.mapping.molecule
    copies = Molecules([np.array(molecule.numbers)] * len(frames), frames)
    types = (moieties.hard_types(a, molecule) for a in cgplugin.load("moinn").assign_each(copies))
    assert np.mean([moieties.beads(row, molecule)[0] == PUBLISHED_BEADS for row in types]) >= 0.9


@given(seed=st.integers(0, 999), name=st.sampled_from(BUNDLED))
def test_types_are_invariant_to_permutation_and_rigid_motion(alanine_pdb, seed, name):
    structure, model = read_pdb(alanine_pdb), cgplugin.load(name)
    molecule, order = structure.molecule, np.random.default_rng(seed).permutation(22)
    bonds = sorted_bonds(np.argsort(order)[np.array(molecule.bonds)])
    shuffled = Molecule(tuple(np.array(molecule.numbers)[order]), (), (), (), bonds)
    transformed = Rotation.random(random_state=seed).apply(structure.positions[order]) + seed
    expected = moieties.atom_types(model, molecule, structure.positions[None])[order]
    np.testing.assert_array_equal(moieties.atom_types(model, shuffled, transformed[None]), expected)


@given(seed=st.integers(0, 999), size=st.none() | st.integers(1, 8))
def test_beads_are_connected_and_within_the_size_limit(seed, size):
    rng = np.random.default_rng(seed)
    numbers = [*rng.choice([6, 7, 8], 20).tolist(), *[1] * 15]
    bonds = sorted_bonds((atom, rng.integers(min(atom, 20))) for atom in range(1, 35))
    molecule = Molecule(tuple(numbers), (), (), (), bonds)
    groups, _ = moieties.beads(rng.integers(2, size=35), molecule, size)
    bead_of = {atom: bead for bead, group in enumerate(groups) for atom in group}
    assert groups == find_components(35, [(i, j) for i, j in bonds if bead_of[i] == bead_of[j]])
    sizes = [sum(atom < 20 for atom in group) for group in groups]
    assert 1 <= min(sizes) <= max(sizes) <= (size or 6)
    if size:  # no two bonded beads can be merged
        assert all(
            sizes[bead_of[i]] + sizes[bead_of[j]] > size
            for i, j in bonds
            if bead_of[i] != bead_of[j]
        )


def test_coarser_beads_do_not_split_peptide_bonds(alanine_pdb):
    structure = read_pdb(alanine_pdb)
    mapping = choose_mapping(structure.molecule, "moinn:4", structure.positions[None])
    assert mapping.groups == tuple(tuple(range(*limits)) for limits in ((0, 8), (8, 14), (14, 22)))
    assert mapping.mapping_scheme == "moinn:4"
    with pytest.raises(InputError, match="must be 1 or more heavy atoms, got 0"):
        choose_mapping(structure.molecule, "moinn:0", structure.positions[None])


def test_deca_alanine_has_the_same_beads_in_every_residue(shared):
    structure = read_pdb(shared / "structures" / "decaalanine_charmm.pdb")
    mapping = choose_mapping(structure.molecule, "moinn", structure.positions[None])
    assert Counter(mapping.with_shared_types().types) == {
        "CH3": 10,
        "CH": 10,
        "CO": 10,
        "NH": 9,
        "NH2": 2,
    }


def test_an_unsupported_element_is_named_in_the_error():
    selenide = Molecule((34, 1, 1), ("",) * 3, (0,) * 3, ("",) * 3, ((0, 1), (0, 2)))
    with pytest.raises(InputError, match=r"not trained on Se,.*`beads="):
        choose_mapping(selenide, "moinn", np.eye(3)[None])
    with pytest.raises(InputError, match=r"not trained on S,.*`beads="):
        choose_mapping(replace(selenide, numbers=(16, 1, 1)), "moinn-qm9", np.eye(3)[None])


def test_both_training_stages_reduce_the_validation_loss(tmp_path):
    rng = np.random.default_rng(0)
    atoms = [ase_molecule(name) for name in ("CH3OH", "CH3CHO", "H2O", "C2H6")] * 40
    positions = [a.positions * rng.uniform(0.9, 1.1) for a in atoms]
    energies = np.array([np.linalg.norm(x[:, None] - x, axis=-1).mean() * 5 for x in positions])
    molecules = Molecules([a.numbers for a in atoms], positions)
    model = MoINN([1, 6, 8], Architecture(16, 1, 12, 5.0), 8)
    split = np.split(np.arange(160), [128])
    untrained, trained = (
        train_features(model, molecules, energies, *split, schedule).mean_absolute_error(split[1])
        for schedule in (Schedule(1, 128, 0.0), Schedule(25, 16, 1e-2))
    )
    assert trained < 0.3 * untrained
    initial_loss = train_head(model, molecules, *split, Schedule(1, 128, 0.0))
    assert train_head(model, molecules, *split, Schedule(15, 32, 2e-2)) < initial_loss - 0.1
    model.save(tmp_path / "moinn")
    np.testing.assert_array_equal(
        cgplugin.load(tmp_path / "moinn").compute_assignments(atoms[0].numbers, positions[0]),
        model.compute_assignments(atoms[0].numbers, positions[0]),
    )
