"""MMFF94 Systems against RDKit's energies and gradients, and against OpenMM's OBC and TIP3P."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import openmm
import pytest
from openmm import app
from rdkit import Chem
from rdkit.Chem import rdForceFieldHelpers

from cgplugin.chemistry.inputs import to_structure
from cgplugin.chemistry.structure import Structure
from cgplugin.dynamics.reference import plan_reference, run_reference
from cgplugin.errors import InputError
from cgplugin.io.pdb import create_atom_topology, read_pdb, set_topology_cell
from cgplugin.molecule import Molecule
from cgplugin.numerics.geometry import compute_dihedrals
from cgplugin.preparation.mmff.parameters import MMFFParameters
from cgplugin.preparation.mmff.system import create_periodic_system

PARACETAMOL = "CC(=O)Nc1ccc(O)cc1"
IBUPROFEN = "CC(C)Cc1ccc(cc1)[C@H](C)C(=O)O"


def create_structure(smiles):
    structure = to_structure(smiles)
    molecule = structure.molecule
    return replace(structure, explicit_molecule=molecule, topology=create_atom_topology(molecule))


def create_box(smiles, count, spacing):
    """Return `count`³ molecules on a cubic lattice, cycling through the list `smiles`."""
    parts = [to_structure(text) for text in smiles]
    parts = [parts[index % len(parts)] for index in range(count**3)]
    sites = spacing * np.indices((count,) * 3).reshape(3, -1).T
    positions = np.vstack([part.positions + site for part, site in zip(parts, sites, strict=True)])
    molecule = Molecule.join([part.molecule for part in parts])
    cell, topology = count * spacing * np.eye(3), create_atom_topology(molecule)
    return Structure.from_molecule(molecule, positions, Path("box"), cell=cell, topology=topology)


def plan_mmff(structure, **options):
    return plan_reference(structure, force_field=["mmff94"], **options)


def create_system(structure, **options):
    return openmm.XmlSerializer.deserialize(plan_mmff(structure, **options).sampler.system_xml)


def evaluate_system(system, positions):
    """Return the energy in kcal/mol and the gradient in kcal/mol/Å."""
    platform = openmm.Platform.getPlatformByName("Reference")
    context = openmm.Context(system, openmm.VerletIntegrator(0.001), platform)
    context.setPositions(positions / 10)
    state = context.getState(energy=True, forces=True)
    return state.getPotentialEnergy()._value / 4.184, -state.getForces(True)._value / 41.84


def evaluate_rdkit(molecule, positions):
    molecule = Chem.Mol(molecule)
    properties = rdForceFieldHelpers.MMFFGetMoleculeProperties(molecule)
    force_field = rdForceFieldHelpers.MMFFGetMoleculeForceField(
        molecule, properties, ignoreInterfragInteractions=False
    )
    values = positions.ravel().tolist()
    return force_field.CalcEnergy(values), np.reshape(force_field.CalcGrad(values), (-1, 3))


def displace_atoms(structure):
    return structure.positions + np.random.default_rng(0).normal(0, 0.08, (len(structure), 3))


@pytest.mark.parametrize(
    "smiles",
    [
        PARACETAMOL,
        IBUPROFEN,
        "OCCOCCOCCO",
        "CC#CCC#N",
        "C=C=CCN=[N+]=[N-]",
        "C1CC1C1CCC1C1CO1",
        "Cn1cnc2c1c(=O)n(C)c(=O)n2C",
        "NS(=O)(=O)c1ccc(cc1Br)[N+](=O)[O-]",
        "COP(=O)([O-])OCC[N+](C)(C)C",
        "NC(=[NH2+])NCCSSC(F)(Cl)I",
        "c1ccsc1-c1cc[nH+]cc1",
        "C[Si](C)(C)OC=O",
        "CC(=O)[O-].C[NH3+]",
        "CO.CCO.CO",
        "C",
    ],
)
def test_energy_and_gradient_equal_those_of_rdkit(smiles):
    structure = create_structure(smiles)
    positions = displace_atoms(structure)
    energy, gradient = evaluate_system(create_system(structure, vacuum=True), positions)
    expected_energy, expected_gradient = evaluate_rdkit(structure.lewis, positions)
    assert energy == pytest.approx(expected_energy, abs=1e-4)
    np.testing.assert_allclose(gradient, expected_gradient, atol=1e-3)


@pytest.mark.parametrize("smiles", [IBUPROFEN, "[NH3+]CC(I)C(=O)[O-]", "CS[H]"])
def test_solvation_equals_that_of_openmm(smiles):
    structure = create_structure(smiles)
    positions, typed = displace_atoms(structure), Chem.Mol(structure.lewis)
    properties = rdForceFieldHelpers.MMFFGetMoleculeProperties(typed)
    mbondi2 = {1: (1.2, 0.85), 6: (1.7, 0.72), 7: (1.55, 0.79), 8: (1.5, 0.85), 16: (1.8, 0.96)}
    system, force = openmm.System(), openmm.GBSAOBCForce()
    for atom in typed.GetAtoms():
        radius, scale = mbondi2.get(atom.GetAtomicNum(), (1.98, 0.8))
        if atom.GetSymbol() + atom.GetNeighbors()[0].GetSymbol() == "HN":
            radius = 1.3
        system.addParticle(1)
        force.addParticle(properties.GetMMFFPartialCharge(atom.GetIdx()), radius / 10, scale)
    system.addForce(force)
    solvated = evaluate_system(create_system(structure), positions)
    isolated = evaluate_system(create_system(structure, vacuum=True), positions)
    for total, part, expected in zip(
        solvated, isolated, evaluate_system(system, positions), strict=True
    ):
        np.testing.assert_allclose(total - part, expected, atol=1e-4)


def test_perceived_bond_orders_give_the_same_system():
    structure = create_structure("[O-]C(=O)c1ccncc1")
    energies = [
        evaluate_system(create_system(item), structure.positions)[0]
        for item in (structure, replace(structure, lewis=None))
    ]
    assert energies[0] == pytest.approx(energies[1])


@pytest.mark.parametrize(
    ("smiles", "expected"),
    [
        (PARACETAMOL, ["NC"]),
        (IBUPROFEN, ["CC", "CC", "CC", "CC", "CO"]),
        ("CC(=O)OC", ["CO"]),
        ("c1ccccc1-c1ccccc1", ["CC"]),
        ("C/C=C/C", []),
        ("CCC#N", []),
    ],
)
def test_bias_covers_conjugated_bonds_but_no_amide_or_linear_bond(smiles, expected):
    structure = create_structure(smiles)
    symbols = structure.atoms().symbols
    bonds = ["".join(symbols[atoms[1:3]]) for atoms in plan_mmff(structure).sampler.torsions]
    assert sorted(bonds) == expected


def test_plan_has_constraints_conditions_and_a_reproducible_identity():
    plan = plan_mmff(create_structure(PARACETAMOL))
    assert (plan.sampler.timestep, len(plan.constraints)) == (3.125, 9)
    assert (plan.ionic_strength, plan.permittivity) == (0, 78.3)
    assert plan.settings["parameters"] == "MMFF94 with OBC implicit solvent"
    assert plan.settings == plan_mmff(create_structure(PARACETAMOL)).settings
    assert plan_mmff(create_structure("CC#N")).sampler.timestep == 2.5
    assert plan_mmff(create_structure("CCO"), flexible=True).constraints == ()


@pytest.mark.slow
def test_reference_crosses_the_barrier_of_an_acid(tmp_path):
    """In OBC both conformers are populated, so the walker must not stay in the first one."""
    plan = plan_mmff(create_structure("CC(=O)O"), time=3e6, walkers=1)
    frames = next(run_reference(plan, tmp_path).read_chunks())
    is_anti = np.cos(compute_dihedrals(frames["positions"], plan.sampler.torsions))[:, 0] < 0
    assert np.count_nonzero(np.diff(is_anti)) > 10


def test_unsupported_input_is_rejected(alanine_pdb):
    with pytest.raises(InputError, match=r"MMFF94 has no parameters for CB\(O\)O"):
        plan_mmff(create_structure("CB(O)O"))
    with pytest.raises(InputError, match="cannot be combined with Amber's"):
        plan_mmff(read_pdb(alanine_pdb))
    with pytest.raises(InputError, match="expected mmff94 alone"):
        plan_reference(create_structure("CO"), force_field=["mmff94", "tip3p.xml"])


def test_periodic_water_is_tip3p():
    box = create_box(["O"], 6, 3.1)
    expected_system = app.ForceField("tip3p.xml").createSystem(
        set_topology_cell(box.topology, box.cell), app.PME, 0.9, rigidWater=False
    )
    positions = displace_atoms(box)
    actual = evaluate_system(create_system(box, flexible=True), positions)
    for value, expected in zip(actual, evaluate_system(expected_system, positions), strict=True):
        np.testing.assert_allclose(value, expected, atol=1e-4)


def test_periodic_forces_of_a_cluster_equal_those_of_rdkit_with_the_ewald_corrections():
    cluster, length = create_structure("CCO.CO"), 40.0
    molecule, positions = cluster.molecule, cluster.positions
    parameters = MMFFParameters.from_species([(cluster.lewis, np.arange(15)[None])])
    system = create_periodic_system(molecule, parameters, length * np.eye(3), 9.0, flexible=True)
    (ewald,) = (force for force in system.getForces() if isinstance(force, openmm.NonbondedForce))
    ewald.setPMEParameters(3.2, 64, 64, 64)
    charges, expected = parameters.charges, evaluate_rdkit(cluster.lewis, positions)[1]
    # Ewald summation removes the surface term, and a constant force cancels the buffer's at 9 Å.
    expected -= 332.0716 * 4 * np.pi / (3 * length**3) * np.outer(charges, charges @ positions)
    vectors = positions[:, None] - positions
    distances = np.linalg.norm(vectors, axis=-1) + np.eye(15)
    is_shifted = (Chem.GetDistanceMatrix(cluster.lewis) > 3) & (distances < 9)
    shifts = 332.0716 * np.outer(charges, charges) * (9**-2 - 9.05**-2) * is_shifted
    expected -= np.einsum("ij,ijk->ik", shifts / distances, vectors)
    np.testing.assert_allclose(evaluate_system(system, positions)[1], expected, atol=0.005)


@pytest.mark.slow
def test_box_of_methanol_and_water_runs_at_constant_pressure(tmp_path):
    box = create_box(["CO", "O"], 6, 3.9)
    plan = plan_mmff(box, time=1e3, walkers=1)
    assert (plan.pressure, plan.sampler.timestep, len(plan.constraints)) == (1, 4, 108 * (4 + 3))
    frames = next(run_reference(plan, tmp_path).read_chunks())
    assert frames["cells"][-1, 0, 0] != box.cell[0, 0]


@pytest.mark.slow
def test_hot_carbonyl_group_is_stable(tmp_path):
    """With a step of 4 fs, acetone at 900 K resonates and fails within a few ps."""
    structure = create_structure("CC(C)=O")
    plan = plan_mmff(structure, time=5e4, walkers=1, vacuum=True, temperature=900)
    assert run_reference(plan, tmp_path).frame_count == 250
