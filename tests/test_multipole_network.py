"""The equivariant network: symmetries, constraints, parity of implementations, and accuracy."""

import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from ase import Atoms
from hypothesis import given
from hypothesis import strategies as st
from ligands import (
    PARACETAMOL,
    create_atoms,
    create_molecule,
    create_orthogonal_matrix,
    load_bundled_labels,
)
from numpy.testing import assert_allclose
from rdkit import Chem

from cgplugin.ase import MultipoleCalculator
from cgplugin.chemistry.conformers import copy_with_conformer
from cgplugin.errors import InputError
from cgplugin.modelfile import locate_model
from cgplugin.multipoles.labels.records import to_records
from cgplugin.multipoles.reports.scores import score_model
from cgplugin.multipoles.torch_model import create_module

VARIED_SMILES = [PARACETAMOL, "CC(=O)[O-]", "FC(Cl)c1cccs1", "C[NH3+].[Cl-]", "C#N", "O"]


@given(st.sampled_from(VARIED_SMILES), st.integers(0, 10_000))
def test_prediction_is_equivariant_under_isometries_and_permutations(predictor, smiles, seed):
    atoms, matrix, rng = (
        create_atoms(smiles, True),
        create_orthogonal_matrix(seed),
        np.random.default_rng(seed),
    )
    permutation = rng.permutation(len(atoms))
    transformed = atoms[permutation]
    transformed.positions = transformed.positions @ matrix.T + rng.normal(0, 1000, 3)
    expected = predictor.predict(atoms).rotated(matrix).packed()[permutation]
    assert_allclose(predictor.predict(transformed).packed(), expected, atol=3e-6)


def test_prediction_is_independent_of_the_lewis_structure(predictor):
    acetate = create_molecule("CC(=O)[O-]")
    resonance_form = copy_with_conformer(
        create_molecule("CC([O-])=O"), acetate.GetConformer().GetPositions()
    )
    results = [
        p.packed()
        for p in predictor.predict_many([acetate, resonance_form, create_atoms("CC(=O)[O-]")])
    ]
    assert_allclose(results[1:], [results[0]] * 2, atol=2e-6)


def test_prediction_is_smooth_across_the_cutoff(predictor):
    start = predictor.prepare(create_molecule("OCCCCCCl"))
    path = [replace(start, positions=start.positions * s) for s in np.linspace(0.95, 1.1, 300)]
    values = np.array([prediction.packed() for prediction in predictor.predict_prepared(path)])
    assert np.abs(np.diff(values, axis=0)).max() > 1e-4
    assert np.abs(np.diff(values, 2, axis=0)).max() < 2e-5


def test_fragments_have_exact_charges_and_independent_moments(predictor):
    salt = predictor.predict("C[NH3+].CC(=O)[O-].O")
    fragments = salt.structure.fragments
    assert_allclose(np.bincount(fragments, salt.charges), [1, -1, 0], atol=1e-12)
    isolated = Atoms(salt.structure.numbers[fragments == 2], salt.positions[fragments == 2])
    assert_allclose(predictor.predict(isolated).packed(), salt.packed()[fragments == 2], atol=2e-6)
    assert_allclose(np.trace(salt.octupoles, axis1=1, axis2=2), 0, atol=1e-7)
    assert_allclose(predictor.predict("[Cl-]").packed(), [[-1] + [0] * 19], atol=1e-12)


def test_hydrogens_of_neutral_molecules_are_positive_with_biased_weights(predictor):
    bias = predictor.weights["output_bias"].copy()
    bias[0] -= 5
    biased_model = replace(predictor, weights=predictor.weights | {"output_bias": bias})
    prediction = biased_model.predict(create_molecule(PARACETAMOL))
    assert prediction.charges[prediction.structure.numbers == 1].min() > -1e-6


def test_compiled_operations_and_gradients_match_plain_torch(predictor):
    structures = [predictor.prepare(create_molecule(smiles)) for smiles in VARIED_SMILES]
    compiled = create_module(predictor.architecture, predictor.weights)
    plain = create_module(predictor.architecture, predictor.weights).double()
    expected = plain(structures)
    numpy_result = np.concatenate([p.packed() for p in predictor.predict_prepared(structures)])
    assert_allclose(numpy_result, expected.detach(), atol=3e-6)
    grad_output = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))
    for result in (expected, compiled(structures)):
        (grad_output * result).sum().backward()
    for actual, reference in zip(compiled.parameters(), plain.parameters(), strict=True):
        assert_allclose(actual.grad, reference.grad, atol=1e-6 + 1e-4 * reference.grad.abs().max())


def test_bundled_model_meets_its_error_limits_on_the_test_set(predictor):
    table = score_model(predictor, to_records(load_bundled_labels("test-labels"))).to_table()
    errors = {
        name: by_element["all"]["mae"] for name, by_element in table["neutral molecules"].items()
    }
    limits = {"charge": 0.004, "dipole": 0.0011, "quadrupole": 0.001, "octupole": 0.0018}
    limits |= {"molecular dipole": 0.03, "ESP through octupoles": 0.35}
    assert {name: errors[name] for name in limits if errors[name] > limits[name]} == {}
    assert table["ions"]["charge"]["all"]["mae"] < 0.015
    assert locate_model("multipoles").stat().st_size < 5e6


def test_test_set_and_training_set_are_disjoint():
    test, training = (
        {Chem.CanonSmiles(conformer.smiles, useChiral=0) for conformer in load_bundled_labels(name)}
        for name in ("test-labels", "labels")
    )
    assert len(test) > 55
    assert not test & training


@pytest.mark.parametrize(("smiles", "debye"), [("O", 2.1), ("Cl", 1.2), ("c1ccccc1", 0.0)])
def test_dipole_moments_match_def2_tzvp_values(smiles, debye):
    atoms = create_atoms(smiles)
    atoms.calc = MultipoleCalculator()
    assert np.linalg.norm(atoms.get_dipole_moment()) / 0.208194 == pytest.approx(debye, abs=0.12)


def test_calculator_detects_changes_and_returns_copies():
    atoms = create_atoms("CC(=O)[O-]")
    atoms.calc = MultipoleCalculator()
    first = atoms.get_properties(["charges", "dipole"])
    atoms.calc.get_multipoles(atoms).charges[:] = 0
    assert atoms.get_charges().sum() == pytest.approx(-1)
    atoms.translate([1, 0, 0])
    assert_allclose(atoms.get_dipole_moment() - first["dipole"], [-1, 0, 0], atol=1e-5)
    assert_allclose(pickle.loads(pickle.dumps(atoms)).get_charges(), first["charges"], atol=1e-6)
    atoms.info["charge"] = 0
    for _ in range(2):
        with pytest.raises(InputError, match="odd number of electrons"):
            atoms.get_charges()


def test_prediction_does_not_import_torch():
    code = "import sys, cgplugin; cgplugin.load('multipoles').predict('O'); print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()
