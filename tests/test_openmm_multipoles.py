"""Geometry-dependent multipoles, as a PythonForce and through openmm-torch."""

import copy

import numpy as np
import openmm
import pytest
from ase import Atoms
from engines import create_bare_system, create_context, evaluate_system
from ligands import create_atoms, create_molecule
from openmm import app, unit

from cgplugin.ase import MultipoleCalculator
from cgplugin.electrostatics.term import MultipoleTerm
from cgplugin.errors import InputError
from cgplugin.openmm import add_multipole_force, amoeba_force

DIPEPTIDE = "CC(=O)N[C@@H](C)C(=O)NC"
pytest_plugins = ["openmm_routes"]


@pytest.fixture
def solvated_peptide(alanine_pdb):
    pdb = app.PDBFile(str(alanine_pdb))
    modeller = app.Modeller(pdb.topology, pdb.positions)
    force_field = app.ForceField("amber14-all.xml", "tip3p.xml")
    modeller.addSolvent(force_field, numAdded=30)
    modeller.delete(list(modeller.topology.residues())[6:])
    modeller.topology.setPeriodicBoxVectors(None)
    atoms = Atoms(
        [a.element.symbol for a in modeller.topology.atoms()], modeller.positions / unit.angstrom
    )
    return modeller.topology, force_field.createSystem(modeller.topology, rigidWater=False), atoms


def evaluate_with_ase(atoms):
    calculator = MultipoleCalculator()
    forces = calculator.get_forces(atoms)
    return calculator.get_potential_energy(atoms), forces


def test_a_subset_in_any_order_matches_ase_after_a_copy(force):
    atoms, particles = create_atoms("OCC(=O)[O-].O"), [11, 2, 3, 7, 5, 4, 8, 9, 1, 12, 6]
    numbers, positions = np.full(14, 18), np.zeros((14, 3))
    numbers[particles] = atoms.numbers
    system = create_bare_system(numbers)
    add_multipole_force(system, atoms, atoms=particles, force=force)
    atoms.rattle(0.04, seed=1)
    positions[particles] = atoms.positions
    (energy, forces), expected = (
        evaluate_system(copy.deepcopy(system), positions),
        evaluate_with_ase(atoms),
    )
    assert energy == pytest.approx(expected[0], abs=2e-5)
    np.testing.assert_allclose(forces[particles], expected[1], atol=2e-5)
    assert not np.delete(forces, particles, axis=0).any()


def test_pairs_enter_and_leave_the_cutoff(predictor, force):
    alcohol = create_molecule("OCCCCCO")
    structure = predictor.prepare(alcohol)
    term, system = MultipoleTerm(predictor, structure), create_bare_system(structure.numbers)
    add_multipole_force(system, alcohol, force=force)
    for scale in (0.9, 1.15):
        energy, forces = evaluate_system(system, structure.positions * scale)
        _, expected_energy, expected_forces = term.compute_forces(structure.positions * scale)
        assert energy == pytest.approx(expected_energy, abs=2e-5)
        np.testing.assert_allclose(forces, expected_forces, atol=2e-5)


def copy_without_charges(system, particles):
    system = copy.deepcopy(system)
    force = next(f for f in system.getForces() if isinstance(f, openmm.NonbondedForce))
    for i in particles:
        force.setParticleParameters(i, 0, *force.getParticleParameters(i)[1:])
    for n in range(force.getNumExceptions()):
        i, j, _, *lennard_jones = force.getExceptionParameters(n)
        if i in particles:
            force.setExceptionParameters(n, i, j, 0, *lennard_jones)
    return system


@pytest.mark.parametrize(("smiles", "count"), [(DIPEPTIDE, 22), (DIPEPTIDE + ".O", 31)])
def test_force_replaces_the_coulomb_terms_between_its_atoms(solvated_peptide, force, smiles, count):
    topology, system, atoms = solvated_peptide
    all_charged, subset_charged, uncharged = (
        evaluate_system(copy_without_charges(system, particles), atoms.positions)[0]
        for particles in (range(0), range(count, 31), range(31))
    )
    add_multipole_force(system, create_molecule(smiles), topology, force=force)
    expected = all_charged - (subset_charged - uncharged) + evaluate_with_ase(atoms[:count])[0]
    assert evaluate_system(system, atoms.positions)[0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("force", ["python", "real_plugin"], indirect=True)
def test_a_run_without_a_thermostat_conserves_energy(solvated_peptide, force):
    topology, system, atoms = solvated_peptide
    add_multipole_force(
        system, create_molecule(DIPEPTIDE + ".O"), topology, force=force
    ).setForceGroup(1)
    context, total_energies, multipole_energies = (
        create_context(system, atoms.positions, 0.0001),
        [],
        [],
    )
    for _ in range(15):
        context.getIntegrator().step(10)
        state = context.getState(energy=True)
        total_energies.append((state.getPotentialEnergy() + state.getKineticEnergy())._value)
        multipole_energies.append(
            context.getState(energy=True, groups={1}).getPotentialEnergy()._value
        )
    assert np.ptp(total_energies) < 0.01 * np.ptp(multipole_energies)


def test_invalid_input_leaves_the_system_unchanged(solvated_peptide):
    topology, system, atoms = solvated_peptide
    periodic = copy.deepcopy(system)
    with_amoeba = create_bare_system(atoms.numbers, amoeba_force(atoms))
    for force in periodic.getForces():
        if isinstance(force, openmm.NonbondedForce):
            force.setNonbondedMethod(force.PME)
    for target_system, molecule, options, message in [
        (periodic, atoms, {}, "periodic.*PME.*amoeba_force"),
        (with_amoeba, atoms, {}, "count twice"),
        (system, atoms[::-1], {}, "does not match"),
        (system, "CCO", {"topology": topology}, "no whole molecule"),
        (system, atoms, {"force": "jax"}, "must be 'python' or 'torch', got 'jax'"),
    ]:
        before = openmm.XmlSerializer.serialize(target_system)
        with pytest.raises(InputError, match=message):
            add_multipole_force(target_system, molecule, **options)
        assert openmm.XmlSerializer.serialize(target_system) == before
