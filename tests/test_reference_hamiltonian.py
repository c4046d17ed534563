"""The forces of a reference: incomplete force fields, vacuum, and the recorded conditions."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import openmm
import pytest
from ase.calculators.lj import LennardJones
from openmm import app

from cgplugin.dynamics.reference import plan_reference, run_reference
from cgplugin.errors import InputError, UnstableError
from cgplugin.io.pdb import read_pdb
from cgplugin.preparation.system_checks import BondMonitor
from cgplugin.preparation.systems import AMBER_OBC, AMBER_TIP3P, create_system_from_files
from cgplugin.workflows.mapping import map_trajectories

OPENMM_DATA = Path(app.__file__).parent / "data"


@pytest.fixture
def structure(alanine_pdb):
    return read_pdb(alanine_pdb)


@pytest.fixture(scope="module")
def saline(tmp_path_factory):
    """A box of water to which OpenMM has added 1 mol/L of sodium chloride."""
    modeller, path = app.Modeller(app.Topology(), []), tmp_path_factory.mktemp("box") / "box.pdb"
    modeller.addSolvent(
        app.ForceField(*AMBER_TIP3P),
        boxSize=openmm.Vec3(1.95, 1.95, 1.95),
        ionicStrength=1 * openmm.unit.molar,
    )
    app.PDBFile.writeFile(modeller.topology, modeller.positions, str(path))
    return read_pdb(path)


def write_system(system, directory):
    (directory / "system.xml").write_text(openmm.XmlSerializer.serialize(system))
    return directory / "system.xml"


@pytest.mark.parametrize(
    ("tag", "message"),
    [
        ("HarmonicBondForce", "no bond term or constraint for [1-9][0-9]? of the bonds"),
        ("HarmonicAngleForce", "no angle term for 36 of the bond angles"),
        ("NonbondedForce", "no Lennard-Jones repulsion for 10 of the heavy atoms"),
    ],
)
def test_incomplete_force_field_or_system_is_rejected(structure, tmp_path, tag, message):
    tree, path = ElementTree.parse(OPENMM_DATA / AMBER_OBC[0]), tmp_path / "incomplete.xml"
    tree.getroot().remove(tree.find(tag))
    tree.write(path)
    with pytest.raises(InputError, match=message):
        plan_reference(structure, force_field=[path], vacuum=True)
    system = openmm.XmlSerializer.deserialize(plan_reference(structure).sampler.system_xml)
    system.removeForce([type(force).__name__ for force in system.getForces()].index(tag))
    with pytest.raises(InputError, match=message):
        plan_reference(structure, system=write_system(system, tmp_path))


def test_one_atom_without_repulsion_is_named(structure, tmp_path):
    system = app.ForceField(*AMBER_OBC).createSystem(structure.topology)
    (force,) = (force for force in system.getForces() if isinstance(force, openmm.NonbondedForce))
    force.setParticleParameters(5, -0.57, 0.3, 0)
    with pytest.raises(InputError, match="repulsion for 1 of the heavy atoms, such as ACE1:O"):
        plan_reference(structure, system=write_system(system, tmp_path))


def test_run_in_which_a_bond_breaks_is_an_error(structure, tmp_path):
    system = create_system_from_files(structure, AMBER_OBC)
    (bonds,) = (f for f in system.getForces() if isinstance(f, openmm.HarmonicBondForce))
    first, second, _, stiffness = bonds.getBondParameters(0)
    bonds.setBondParameters(0, first, second, 0.3, stiffness)
    plan = plan_reference(structure, system=write_system(system, tmp_path), time=400, walkers=1)
    with pytest.raises(UnstableError, match=r"the bond \S+ broke"):
        run_reference(plan, tmp_path / "reference")
    assert not (tmp_path / "reference").exists()


def test_reaction_under_a_calculator_is_recorded_but_not_mapped(structure, tmp_path):
    repulsion = LennardJones(sigma=2.5, epsilon=1e-3, rc=2.8)
    plan = plan_reference(structure, calculator=repulsion, time=200, save_every=20, walkers=1)
    trajectory = run_reference(plan, tmp_path)
    assert trajectory.frame_count == 10
    with pytest.raises(UnstableError, match=r"the bond \S+ broke"):
        map_trajectories(tmp_path / "topology.pdb", [trajectory.path], tmp_path / "data")
    assert not (tmp_path / "data").exists()


def test_bond_across_the_periodic_boundary_is_intact(structure):
    monitor, positions = BondMonitor.from_molecule(structure.molecule), structure.positions.copy()
    positions[:6, 0] += 30
    monitor.check_frame(positions, 30 * np.eye(3))
    with pytest.raises(UnstableError, match="ACE1:C-ALA2:N"):
        monitor.check_frame(positions, None)


def test_vacuum_must_be_requested(cli, structure, saline):
    command = "reference alanine-dipeptide --force-field amber14-all.xml --time 0.2ps -o out"
    assert "or pass --vacuum" in cli(command)[2]
    assert cli(f"{command} --vacuum")[0] == 0
    assert "GB" not in plan_reference(structure, vacuum=True).sampler.system_xml
    with pytest.raises(InputError, match="contradicts the force field's implicit solvent"):
        plan_reference(structure, force_field=AMBER_OBC, vacuum=True)
    with pytest.raises(InputError, match="contradicts the periodic box"):
        plan_reference(saline, vacuum=True)


def test_implicit_solvent_gives_its_ionic_strength(structure, tmp_path):
    default = plan_reference(structure)
    assert (default.pressure, default.ionic_strength) == (None, 0)
    force_field = app.ForceField("amber99sbildn.xml", "implicit/obc2.xml")
    # Amber scales the inverse Debye length, 0.304 nm / sqrt(I) in water at 298 K, by 0.73.
    for expected in (0, 0.1):
        kappa = 0.73 * np.sqrt(expected) / 0.304
        system = force_field.createSystem(structure.topology, implicitSolventKappa=kappa)
        plan = plan_reference(structure, system=write_system(system, tmp_path), temperature=298)
        assert plan.ionic_strength == pytest.approx(expected, rel=5e-3)


def test_box_gives_its_pressure_and_ionic_strength(saline):
    plan = plan_reference(saline)
    assert plan.pressure == 1
    assert plan.ionic_strength == pytest.approx(1, abs=0.13)  # half an ion pair in 220 waters
    assert plan_reference(saline, pressure=500).pressure == 500


def test_system_has_a_pressure_only_with_a_barostat(saline, tmp_path):
    system = openmm.XmlSerializer.deserialize(plan_reference(saline).sampler.system_xml)
    system.removeForce(system.getNumForces() - 1)
    assert plan_reference(saline, system=write_system(system, tmp_path)).pressure is None
    system.addForce(openmm.MonteCarloAnisotropicBarostat(openmm.Vec3(50, 50, 50), 320))
    path = write_system(system, tmp_path)
    assert plan_reference(saline, system=path, temperature=320).pressure == 50
    with pytest.raises(InputError, match="at 320 K and `temperature` is 300 K"):
        plan_reference(saline, system=path)
    with pytest.raises(InputError, match="`pressure` applies only to force-field files"):
        plan_reference(saline, system=path, pressure=1)


def test_conditions_that_do_not_apply_are_unknown_or_rejected(structure):
    plan = plan_reference(structure, calculator=LennardJones(), time=200)
    assert (plan.pressure, plan.ionic_strength) == (None, None)
    with pytest.raises(InputError, match="not a box"):
        plan_reference(structure, pressure=1)


def test_reference_topology_keeps_chain_ids_and_residue_numbers(structure, tmp_path):
    topology = structure.topology
    next(topology.chains()).id = "B"
    for number, residue in enumerate(topology.residues(), 41):
        residue.id = str(number)
    with (tmp_path / "input.pdb").open("w") as file:
        app.PDBFile.writeFile(topology, structure.positions, file, keepIds=True)
    plan = plan_reference(read_pdb(tmp_path / "input.pdb"), time=400, walkers=1)
    run_reference(plan, tmp_path / "reference")
    molecule = read_pdb(tmp_path / "reference" / "topology.pdb").molecule
    assert (set(molecule.chain_ids), set(molecule.residue_numbers)) == ({"B"}, {41, 42, 43})
