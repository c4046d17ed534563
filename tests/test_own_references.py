"""References from a box, from an ASE calculator and from the user's own OpenMM script."""

import re

import ase.io
import numpy as np
import openmm
import pytest
from ase import Atoms, units
from ase.build import molecule
from ase.calculators.emt import EMT
from openmm import app

from cgplugin.dynamics.reference import plan_reference, run_reference
from cgplugin.errors import OutputExistsError
from cgplugin.io.pdb import read_pdb
from cgplugin.io.trajectory import open_trajectory
from cgplugin.openmm import ForceReporter
from cgplugin.workflows.mapping import map_trajectories

KJ_PER_MOL = units.kJ / units.mol


def write_water_box(path, model="tip3p"):
    force_field, modeller = app.ForceField(f"{model}.xml"), app.Modeller(app.Topology(), [])
    modeller.addSolvent(force_field, model=model, boxSize=openmm.Vec3(1.95, 1.95, 1.95))
    app.PDBFile.writeFile(modeller.topology, modeller.positions, str(path))
    return force_field, modeller


def test_force_reporter_output_maps_with_forces_cells_and_temperature(tmp_path):
    """The System has a barostat, and virtual sites whose forces must not be counted twice."""
    force_field, modeller = write_water_box(tmp_path / "box.pdb", "tip4pew")
    system = force_field.createSystem(modeller.topology, app.CutoffPeriodic, 0.8)
    system.addForce(openmm.MonteCarloBarostat(1, 290, 1))
    integrator = openmm.LangevinMiddleIntegrator(290, 1, 0.0005)
    simulation = app.Simulation(modeller.topology, system, integrator)
    simulation.context.setPositions(modeller.positions)
    simulation.context.applyConstraints(1e-6)
    for append in (False, True):
        simulation.reporters[:] = [ForceReporter(tmp_path / "forces.h5", 10, append=append)]
        simulation.step(20)
    with pytest.raises(OutputExistsError):
        ForceReporter(tmp_path / "forces.h5", 10)
    inputs = tmp_path / "box.pdb", [tmp_path / "forces.h5"], tmp_path / "data"
    data = map_trajectories(*inputs, beads="molecule")
    state = simulation.context.getState(forces=True)
    assert (len(data), data.temperature, data.has_forces) == (4, 290, True)
    forces = state.getForces(True)._value.reshape(-1, 4, 3)[:, :3].sum(1) * KJ_PER_MOL / 10
    np.testing.assert_allclose(data.forces[-1], forces, atol=1e-3)
    assert np.abs(data.forces.sum(1)).max() < 1e-2
    np.testing.assert_allclose(data.cells[-1], 10 * state.getPeriodicBoxVectors(True)._value)


@pytest.mark.slow
def test_periodic_box_works_with_reference_map_run_and_compare(cli, tmp_path):
    write_water_box(tmp_path / "box.pdb")
    line = "build box.pdb --beads molecule --reference-time 0.4ps -o out"
    assert "cannot hold the cutoff" in cli(f"{line} --cutoff 11 --reference-time 20ps")[2]
    assert cli("reference box.pdb --time 0.2ps --save-every 4fs --walkers 1 -o ref")[0] == 0
    assert cli("map ref/topology.pdb ref/trajectory.h5 --beads molecule -o data")[0] == 0
    assert (
        cli("run water --molecules 150 --time 2ps --save-every 0.2ps --replicas 2 -o run")[0] == 0
    )
    status, _, error = cli("compare data run")
    assert status == 3  # a failed comparison: 0.2 ps is too short for a reference
    assert re.search("differs from its reference in .*radial distribution", error)
    assert "Radial distribution functions</h2>" in (tmp_path / "run/report.html").read_text()
    assert cli("run water --structure box.pdb --time 1ps -o custom")[0] == 0


@pytest.mark.slow
def test_barostat_compresses_a_box_at_the_requested_pressure(tmp_path):
    """At 20 kbar a volume move of up to 1% changes PV by up to 36 kT, so compression prevails.

    The 200 steps make eight attempts, and the chance that none is a compression is 0.4%.
    """
    write_water_box(tmp_path / "box.pdb")
    options = {"time": 400, "save_every": 400, "walkers": 1, "pressure": 2e4}
    trajectory = run_reference(plan_reference(read_pdb(tmp_path / "box.pdb"), **options), tmp_path)
    assert next(trajectory.read_chunks())["cells"][-1, 0, 0] < 19.49
    assert open_trajectory(trajectory.path).pressure == 2e4


def test_nearly_empty_box_is_rejected(cli, tmp_path):
    write_water_box(tmp_path / "box.pdb")
    text = (tmp_path / "box.pdb").read_text()
    (tmp_path / "gas.pdb").write_text(text.replace("19.500", "49.500", 3))
    assert "nearly empty" in cli("reference gas.pdb -o gas")[2]


def test_reference_records_the_forces_of_an_ase_calculator(cli, tmp_path):
    ase.io.write("ethane.xyz", molecule("C2H6"))
    line = "reference ethane.xyz --time 40fs --save-every 10fs --walkers 1 -o out --calculator"
    assert "name its class" in cli(f"{line} emt")[2]
    assert (
        cli(f'{line} ase.calculators.emt:EMT --calculator-options {{"asap_cutoff":true}}')[0] == 0
    )
    trajectory = open_trajectory(tmp_path / "out" / "trajectory.h5")
    frames = next(trajectory.read_chunks())
    atoms = Atoms(trajectory.numbers, frames["positions"][-1], calculator=EMT(asap_cutoff=True))
    np.testing.assert_allclose(frames["forces"][-1], atoms.get_forces(), atol=1e-3)
    assert frames["energies"][-1] == pytest.approx(atoms.get_potential_energy(), abs=1e-4)
