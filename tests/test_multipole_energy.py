"""The energy of geometry-dependent multipoles, and its ASE calculator."""

import json
import subprocess
import sys
from dataclasses import replace
from itertools import combinations_with_replacement, product
from math import factorial
from pathlib import Path

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.calculators.calculator import Calculator
from ase.calculators.mixing import SumCalculator
from ase.md.verlet import VelocityVerlet
from hypothesis import given
from hypothesis import strategies as st
from ligands import PARACETAMOL, create_atoms, create_molecule, create_orthogonal_matrix
from rdkit import Chem
from scipy.spatial.distance import cdist

from cgplugin.ase import MultipoleCalculator
from cgplugin.chemistry.structure import Structure
from cgplugin.electrostatics.pairs import PairScales, compute_pair_energy, decompose_energy
from cgplugin.electrostatics.term import MultipoleTerm
from cgplugin.electrostatics.torch_energy import MultipoleEnergy
from cgplugin.errors import InputError
from cgplugin.multipoles import tensors
from cgplugin.units import COULOMB, KCAL_PER_MOL

ROOT = Path(__file__).parents[1]


def create_unbonded_scales(count):
    fragments = np.arange(count)
    positions_and_bonds = np.zeros((count, 3)), np.zeros((2, 0), int)
    return PairScales.from_structure(
        Structure("", fragments, *positions_and_bonds, fragments, 0 * fragments)
    )


def create_atoms_with_calculator(smiles, **options):
    atoms = create_atoms(smiles, formal_charges=True)
    atoms.calc = MultipoleCalculator(**options)
    return atoms


def create_cluster(order, rng, size):
    """Return 2ⁿ charges with no moment below order n, their positions, and that packed moment."""
    offsets = rng.normal(size=(order, 3))
    signs = np.array(list(product((1, -1), repeat=order))).reshape(2**order, order)
    charges, points = signs.prod(axis=1) / (2 * size) ** order, size * signs @ offsets
    moment = tensors.multiply_outer(charges, points, order).sum(axis=0, keepdims=True) / factorial(
        order
    )
    row = np.zeros(tensors.WIDTH)
    row[tensors.COLUMNS[order]] = tensors.pack(tensors.detrace(moment))[0]
    return charges / factorial(order), points, row


@pytest.mark.parametrize(("first", "second"), list(product(range(4), repeat=2)))
def test_pair_energy_is_the_limit_of_point_charge_clusters(first, second):
    coordinates, errors = np.array([[0.1, -0.2, 0.3], [1.9, 2.2, -1.1]]), []
    for size in (0.04, 0.02):
        rng = np.random.default_rng(4 * first + second)
        (p, a, first_row), (q, b, second_row) = (
            create_cluster(first, rng, size),
            create_cluster(second, rng, size),
        )
        offsets = (a + coordinates[0])[:, None].astype(np.longdouble) - (b + coordinates[1])
        explicit = COULOMB * p @ (1 / np.sqrt((offsets**2).sum(axis=2))) @ q
        decomposition = decompose_energy(
            coordinates, np.array([first_row, second_row]), create_unbonded_scales(2)
        )
        energy = compute_pair_energy(
            coordinates, np.array([first_row, second_row]), create_unbonded_scales(2)
        ).energy
        assert decomposition.by_order[min(first, second), max(first, second)] == pytest.approx(
            energy
        )
        errors.append(float(explicit / energy - 1))
    assert abs(4 * errors[1] - errors[0]) / 3 < 1e-4  # Richardson extrapolation to size 0


@given(seed=st.integers(0, 10_000), count=st.integers(2, 40))
def test_pair_gradients_match_finite_differences(seed, count):
    rng, scales = np.random.default_rng(seed), create_unbonded_scales(count)
    positions = 3.0 * np.array(np.unravel_index(range(count), (4, 4, 4))).T + rng.random((count, 3))
    moments, shift, change = (rng.normal(size=(count, n)) for n in (20, 3, 20))
    result = compute_pair_energy(positions, moments, scales)
    up, down = (
        compute_pair_energy(positions + h * shift, moments + h * change, scales).energy
        for h in (1e-6, -1e-6)
    )
    derivative = np.sum(result.grad_positions * shift) + np.sum(result.grad_moments * change)
    assert derivative == pytest.approx((up - down) / 2e-6, rel=1e-5, abs=1e-5)


def test_charge_interactions_are_scaled_by_bond_distance(predictor):
    source = create_molecule("OCCc1ccco1.O")
    prediction, bond_distances = predictor.predict(source), Chem.GetDistanceMatrix(source)
    factors = np.select(
        [bond_distances < 3, bond_distances == 3, bond_distances == 4], [0, 0.4, 0.8], 1
    )
    distances = cdist(prediction.positions, prediction.positions) + np.eye(len(bond_distances))
    decomposition = MultipoleTerm(predictor, prediction.structure).decompose_energy(prediction)
    expected = COULOMB / 2 * prediction.charges @ (factors / distances) @ prediction.charges
    assert decomposition.by_order[0, 0] == pytest.approx(expected)


def test_torch_energy_matches_the_compiled_kernels(predictor):
    structure = predictor.prepare(create_molecule(PARACETAMOL + ".[OH-]"))
    term = MultipoleTerm(predictor, structure, (0, 0.1, 0.5))
    _, energy, forces = term.compute_forces(structure.positions)
    positions = torch.tensor(structure.positions, requires_grad=True)
    torch_energy = MultipoleEnergy(term)(positions)
    torch_energy.backward()
    assert torch_energy.item() == pytest.approx(energy, abs=1e-5)
    np.testing.assert_allclose(-positions.grad, forces, atol=1e-5)


@pytest.mark.parametrize("seed", [0, 1])
def test_reused_calculator_is_equivariant_under_isometries_and_permutations(seed):
    atoms, matrix = create_atoms_with_calculator("C[C@H](F)O.O"), create_orthogonal_matrix(seed)
    order = np.random.default_rng(seed).permutation(len(atoms))
    other = Atoms(
        atoms.numbers[order], atoms.positions[order] @ matrix.T + 50, calculator=atoms.calc
    )
    energy, forces = atoms.get_potential_energy(), atoms.get_forces()
    assert other.get_potential_energy() == pytest.approx(energy, abs=1e-5)
    np.testing.assert_allclose(other.get_forces(), forces[order] @ matrix.T, atol=1e-5)


def test_decomposition_sums_to_the_energy_and_gives_the_interaction_energy():
    atoms = create_atoms_with_calculator("CCO.OC=O.O")
    decomposition, energy = atoms.calc.get_decomposition(atoms), atoms.get_potential_energy()
    assert (decomposition.energy, decomposition.by_fragment.sum()) == pytest.approx(
        (energy, energy)
    )
    assert np.all(
        [decomposition.by_order[pair] for pair in combinations_with_replacement(range(4), 2)]
    )
    isolated_energies = [
        MultipoleCalculator().get_potential_energy(atoms[decomposition.fragments == n])
        for n in range(3)
    ]
    np.testing.assert_allclose(np.diag(decomposition.by_fragment), isolated_energies, atol=1e-5)
    interaction_energy = MultipoleCalculator(scales=[0]).get_potential_energy(atoms)
    assert interaction_energy == pytest.approx(decomposition.between_fragments)
    assert interaction_energy == pytest.approx(energy - sum(isolated_energies), abs=1e-5)


class HarmonicNetwork(Calculator):
    """Harmonic restraints between all pairs, with their minima at the initial distances."""

    implemented_properties = ("energy", "forces")

    def __init__(self, positions):
        super().__init__()
        self.rest_lengths = cdist(positions, positions)

    def calculate(self, atoms, properties, system_changes):
        super().calculate(atoms)
        lengths = cdist(atoms.positions, atoms.positions)
        coefficients = 2 * (lengths - self.rest_lengths) / (lengths + np.eye(len(atoms)))
        forces = (
            coefficients @ atoms.positions - coefficients.sum(axis=1)[:, None] * atoms.positions
        )
        self.results = {"energy": np.sum((lengths - self.rest_lengths) ** 2) / 2, "forces": forces}


@pytest.mark.slow
def test_dynamics_with_a_sum_calculator_conserves_energy():
    atoms, calculator = create_atoms("OCCO.O"), MultipoleCalculator()
    atoms.calc = SumCalculator([HarmonicNetwork(atoms.positions), calculator])
    atoms.set_momenta(np.random.default_rng(0).normal(0, 0.2, (len(atoms), 3)))
    totals, electrostatic = [], []
    for _ in VelocityVerlet(atoms, 0.2 * units.fs).irun(250):
        totals.append(atoms.get_total_energy())
        electrostatic.append(calculator.get_potential_energy(atoms))
    assert np.ptp(totals) < 0.005 * np.ptp(electrostatic)


def test_energy_is_smooth_along_a_proton_transfer():
    atoms = Atoms(
        "OH2OH2",
        [(0, 0, 0), (0.96, 0, 0), (-0.24, 0.93, 0), (2.6, 0, 0), (3.1, 0, 0.8), (3.1, 0, -0.8)],
    )
    atoms.calc, coordinates = MultipoleCalculator(), np.linspace(0.96, 1.6, 65)
    energies, derivatives = [], []
    for atoms.positions[1, 0] in coordinates:
        derivatives.append(-atoms.get_forces()[1, 0])
        energies.append(atoms.get_potential_energy())
    work = np.diff(coordinates) * (np.array(derivatives[1:]) + derivatives[:-1]) / 2
    np.testing.assert_allclose(np.diff(energies), work, atol=2e-4)
    assert atoms.calc.get_decomposition().fragments.tolist() == [0, 0, 0, 1, 1, 1]


def test_bonds_persist_for_a_strained_geometry_but_not_for_an_isomer():
    atoms = create_atoms_with_calculator("CCCO")
    atoms.get_potential_energy()
    atoms.set_distance(3, 11, 1.7, fix=0)
    assert atoms.calc.get_decomposition(atoms).by_fragment.shape == (1, 1)
    isomer = create_atoms("CC(C)O")
    assert isomer.numbers.tolist() == atoms.numbers.tolist()
    expected = MultipoleCalculator().get_potential_energy(isomer)
    assert atoms.calc.get_potential_energy(isomer) == expected
    isomer.positions[-1] += 9
    with pytest.raises(InputError, match=r"odd number|ambiguous"):
        atoms.calc.get_potential_energy(isomer)


def test_reset_discards_the_bonds():
    hydronium = [(0, 0, 0), (1, 0, 0), (-0.4, 0.8, 0.4), (-0.4, -0.8, 0.4)]
    water = [(2.6, 0, 0), (3.0, 0.8, -0.4), (3.0, -0.8, -0.4)]
    atoms = Atoms("OH3OH2", hydronium + water)
    atoms.calc = MultipoleCalculator(charge=1)
    for atoms.positions[1, 0] in np.linspace(1.0, 1.6, 4):
        stale_energy = atoms.get_potential_energy()
    atoms.calc.reset()
    expected = MultipoleCalculator(charge=1).get_potential_energy(atoms)
    assert atoms.get_potential_energy() == expected != pytest.approx(stale_energy, abs=0.05)
    assert atoms.calc.get_decomposition().fragments.tolist() == [0, 1, 0, 0, 1, 1, 1]


def test_set_applies_and_records_supported_parameters(predictor, tmp_path):
    atoms = create_atoms_with_calculator("CCO")
    energy, charges = atoms.get_potential_energy(), atoms.get_charges()
    assert (atoms.calc.todict(), atoms.calc.set(charge=None)) == ({}, {})
    assert atoms.calc.set(scales=(0,)) == atoms.calc.todict() == {"scales": [0]}
    assert atoms.get_potential_energy() == 0 != energy
    assert MultipoleCalculator(scales=[0], charge=-1).todict() == {"scales": [0], "charge": -1}
    other = replace(predictor, provenance={"orders": ["charge"]})
    other.save(tmp_path / "other.safetensors")
    for model in (other, tmp_path / "other.safetensors"):
        assert list(atoms.calc.set(model=model)) == ["model"]
        assert not atoms.calc.get_multipoles(atoms).dipoles.any()
        np.testing.assert_allclose(atoms.get_charges(), charges)
        atoms.write(tmp_path / "atoms.traj")
        assert ase.io.read(tmp_path / "atoms.traj").calc.parameters == atoms.calc.todict()


def test_set_applies_the_charge_and_is_atomic_on_errors():
    atoms = create_atoms("C[O-]")
    atoms.info, atoms.calc = {}, MultipoleCalculator()
    atoms.calc.set(charge=-1)
    assert atoms.get_charges().sum() == pytest.approx(-1)
    for parameters, pattern in [
        ({"charge": 0, "xc": "PBE"}, "no parameter xc; expected model, scales, charge"),
        ({"charge": 0, "scales": [40]}, "factors from 0 to 1"),
        ({"charge": 0, "model": "missing"}, "no model"),
        ({"charge": 0.5}, "whole number"),
    ]:
        with pytest.raises(InputError, match=pattern):
            atoms.calc.set(**parameters)
        assert atoms.calc.todict() == {"charge": -1}
    atoms.calc.set(charge=0)
    with pytest.raises(InputError, match="odd number of electrons"):
        atoms.get_charges()
    with pytest.raises(InputError, match="given as 1, but the input has 0"):
        MultipoleCalculator(charge=1).get_charges(create_atoms("CO"))


def test_computing_forces_does_not_change_cached_results():
    atoms = create_atoms_with_calculator("CCO")
    before = atoms.get_potential_energy(force_consistent=True), *atoms.get_charges()
    with torch.inference_mode():
        assert atoms.get_forces().any()
    assert (atoms.get_potential_energy(), *atoms.get_charges()) == before


def test_single_ion_has_no_force_and_two_ions_follow_coulombs_law():
    atoms = Atoms("ClF", [(0, 0, 0), (0, 0, 8)], charges=[-1, -1], calculator=MultipoleCalculator())
    assert atoms.get_forces()[1, 2] == pytest.approx(COULOMB / 64)
    assert not atoms.calc.get_forces(atoms[:1]).any()


def test_invalid_calculator_input_raises_input_error():
    atoms = create_atoms_with_calculator("CO")
    atoms.get_forces()
    atoms.cell, atoms.pbc = [9] * 3, True
    with pytest.raises(InputError, match=r"periodic.*PME.*amoeba_force"):
        atoms.get_potential_energy()
    atoms.pbc, atoms.positions[0, 0] = False, np.nan
    with pytest.raises(InputError, match="not a finite"):
        atoms.get_forces()
    with pytest.raises(InputError, match="factors from 0 to 1"):
        MultipoleCalculator(scales=(0, 40))
    with pytest.raises(InputError, match="no equivariant forces"):
        create_atoms_with_calculator("CO", model=ROOT / "benchmarks" / "pilnet").get_forces()


def test_energy_does_not_import_torch():
    code = (
        "import sys; from ase.build import molecule; from cgplugin.ase import MultipoleCalculator;"
        "assert MultipoleCalculator().get_potential_energy(molecule('CH3OH'));"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_dimer_energies_approach_the_coulomb_energy_of_dft_densities():
    references = json.loads((ROOT / "benchmarks/electrostatics/references.json").read_text())
    errors = []
    for dimer in (reference for reference in references.values() if "shifts" in reference):
        first, second = (create_atoms(smiles, formal_charges=True) for smiles in dimer["smiles"])
        first.positions, second.positions = dimer["positions"]
        second.positions += dimer["shifts"][-1]
        first.info = {}
        energy = MultipoleCalculator(scales=[0]).get_potential_energy(first + second)
        errors.append(abs(energy - dimer["energies"][-1]) / KCAL_PER_MOL)
    assert len(errors) >= 10
    assert np.mean(errors) < 0.1
