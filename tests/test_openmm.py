"""Force fields in OpenMM. `make test-torchforce` runs the cases that need the real openmm-torch."""

import copy
import os
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import openmm
import pytest
from ase import units as ase_units
from models import (
    KT,
    assert_same_forces,
    compute_bond_temperature,
    create_chain_mapping,
    create_harmonic_chain,
    create_liquid,
)
from openmm import app, unit

from cgplugin.ase import CGCalculator, bead_atoms
from cgplugin.cg.screening import ScreenedCoulomb
from cgplugin.dynamics.boxes import with_molecules
from cgplugin.errors import InputError
from cgplugin.io.trajectory import open_trajectory
from cgplugin.openmm import ForceReporter, create_simulation, create_system, create_topology

KJ_PER_MOL = ase_units.kJ / ase_units.mol
needs_openmm_ml = pytest.mark.skipif(not find_spec("openmmml"), reason="OpenMM-ML is not installed")
# Eager torch takes too long for thousands of steps.
compiled_force_types = pytest.mark.parametrize("force", ["python", "real_plugin"], indirect=True)
pytest_plugins = ["openmm_routes"]


def evaluate_with_ase(force_field):
    """Return the energy in kJ/mol and the forces in kJ/mol/nm of the start structure."""
    beads = bead_atoms(force_field)
    beads.calc = CGCalculator(force_field)
    return beads.get_potential_energy() / KJ_PER_MOL, 10 * beads.get_forces() / KJ_PER_MOL


@pytest.mark.parametrize("platform", ["Reference", "CPU"])
def test_energy_and_forces_match_ase(alanine, force, platform):
    simulation = create_simulation(alanine, force, platform=platform)
    state = simulation.context.getState(energy=True, forces=True)
    energy, forces = evaluate_with_ase(alanine)
    assert state.getPotentialEnergy() / unit.kilojoule_per_mole == pytest.approx(energy, abs=5e-3)
    actual_forces = state.getForces(asNumpy=True).value_in_unit_system(unit.md_unit_system)
    assert_same_forces(actual_forces, forces)


def test_screened_charges_match_ase(alanine, force):
    model = replace(alanine, electrostatics=ScreenedCoulomb(np.linspace(-1, 1, 8), 10.0, 0.1))
    state = create_simulation(model, force).context.getState(forces=True)
    assert_same_forces(state.getForces(asNumpy=True)._value, evaluate_with_ase(model)[1])


@compiled_force_types
def test_harmonic_modes_have_the_set_temperature(force):
    simulation = create_simulation(create_harmonic_chain(), force, friction=0.05, seed=0)
    frames = []
    for _ in range(4000):
        simulation.step(4)
        state = simulation.context.getState(positions=True)
        frames.append(state.getPositions(asNumpy=True).value_in_unit(unit.angstrom))
    assert compute_bond_temperature(np.array(frames[20:])) == pytest.approx(300, rel=0.06)


@compiled_force_types
def test_energy_is_conserved_without_friction(alanine, force):
    integrator = openmm.VerletIntegrator(0.25 * unit.femtosecond)
    platform = openmm.Platform.getPlatformByName("Reference")
    context = openmm.Context(create_system(alanine, force), integrator, platform)
    context.setPositions(alanine.starts[0] / 10)
    context.setVelocitiesToTemperature(300, 1)
    total_energies = []
    for _ in range(40):
        integrator.step(25)
        state = context.getState(energy=True)
        total_energies.append(
            (state.getKineticEnergy() + state.getPotentialEnergy())._value * KJ_PER_MOL
        )
    assert np.ptp(total_energies) < 0.02 * KT


@pytest.mark.parametrize(
    "force",
    ["python", "real_plugin", pytest.param("mock_plugin", marks=pytest.mark.slow)],
    indirect=True,
)
def test_serialized_system_loads_in_a_new_process(alanine, tmp_path, force):
    simulation = create_simulation(alanine, force)
    simulation.step(1)
    xml = tmp_path / "system.xml"
    xml.write_text(openmm.XmlSerializer.serialize(copy.deepcopy(simulation.system)))
    script = f"""
import sys, openmm
{"import cgplugin.openmm; cgplugin.openmm.import_openmmtorch()" if force == "torch" else ""}
system = openmm.XmlSerializer.deserialize(open({str(xml)!r}).read())
context = openmm.Context(system, openmm.VerletIntegrator(0.001))
context.setPositions({(alanine.starts[0].astype(float) / 10).tolist()})
print(context.getState(energy=True).getPotentialEnergy()._value, "torch" in sys.modules)
"""
    environment = os.environ | {"PYTHONPATH": sys.path[0]}  # where any mock plugin is
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    energy, has_torch = output.split()
    assert float(energy) == pytest.approx(evaluate_with_ase(alanine)[0], abs=5e-3)
    assert has_torch == str(force == "torch")


def test_numerical_instability_raises(alanine, force):
    simulation = create_simulation(alanine, force, timestep=50 * unit.femtosecond, seed=1)
    with pytest.raises(openmm.OpenMMException, match="finite"):
        simulation.step(2000)


def test_simulation_has_one_molecule_and_the_model_settings(alanine):
    simulation = create_simulation("alanine-dipeptide")
    assert len(simulation.context.getMolecules()) == 1
    assert simulation.integrator.getTemperature() == 300 * unit.kelvin
    assert simulation.integrator.getStepSize() / unit.femtosecond == pytest.approx(alanine.timestep)
    assert simulation.integrator.getFriction() * unit.picosecond == pytest.approx(1)


def test_unknown_force_type_raises(alanine):
    with pytest.raises(InputError, match="'python' or 'torch'"):
        create_system(alanine, force="numba")


def test_a_box_matches_ase_with_wrapped_positions(force):
    cell = np.array([[15.0, 0, 0], [4, 14, 0], [-5, 3, 16]])
    model = create_liquid(cell, 30, create_chain_mapping([6, 7, 8, 6]))
    context = create_simulation(model, force).context
    context.setPositions(model.starts[0] @ np.linalg.inv(cell) % 1 @ cell / 10)
    state, (energy, forces) = context.getState(energy=True, forces=True), evaluate_with_ase(model)
    assert state.getPotentialEnergy()._value == pytest.approx(energy, rel=1e-5)
    assert_same_forces(state.getForces(asNumpy=True)._value, forces)
    assert len(context.getMolecules()) == 30
    context.setPeriodicBoxVectors(*0.06 * cell)
    with pytest.raises(Exception, match="cannot hold the cutoff"):
        context.getState(energy=True)


def test_water_at_an_eighth_of_its_density_raises(force):
    model = with_molecules("water", 150)
    context = create_simulation(model, force).context
    context.setPeriodicBoxVectors(*2 * model.cell / 10)
    with pytest.raises(openmm.OpenMMException, match=r"density.*got 0\.12"):
        context.getState(energy=True)


@pytest.mark.slow
def test_water_keeps_its_density_under_a_barostat():
    """The volume fluctuates by 2% and is independent after 13 samples: the mean's error is 0.4%."""
    model = with_molecules("water", 250)
    simulation, volumes = create_simulation(model, seed=0), []
    barostat = openmm.MonteCarloBarostat(1, 300, 5)
    barostat.setRandomNumberSeed(1)
    simulation.system.addForce(barostat)
    simulation.context.reinitialize(preserveState=True)
    for _ in range(400):
        simulation.step(25)
        volumes.append(1000 * simulation.context.getState().getPeriodicBoxVolume()._value)
    assert np.mean(volumes[20:]) == pytest.approx(np.linalg.det(model.cell), rel=0.02)
    assert np.std(volumes[20:]) > 0.005 * np.mean(volumes)


@needs_openmm_ml
def test_openmm_ml_loads_the_plugin_lazily_and_matches_ase(alanine):
    program = "import sys, openmmml; assert not {'torch', 'numba', 'rdkit'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
    from openmmml import MLPotential

    for name, model in (("alanine-dipeptide", alanine), ("water", with_molecules("water", 150))):
        system = MLPotential("cgplugin", model=name).createSystem(create_topology(model))
        assert system.getParticleMass(1)._value == pytest.approx(model.mapping.masses[1])
        context = openmm.Context(system, openmm.VerletIntegrator(0.001))
        context.setPositions(model.starts[0] / 10)
        assert_same_forces(
            context.getState(forces=True).getForces(True)._value, evaluate_with_ase(model)[1]
        )
    with pytest.raises(TypeError, match="modell"):
        MLPotential("cgplugin", modell="water")
    with pytest.raises(InputError, match="unknown bead type 'CH3'"):
        MLPotential("cgplugin", model="water").createSystem(create_topology(alanine))


@needs_openmm_ml
def test_openmm_ml_adds_only_a_motion_remover_and_accepts_its_common_options(alanine):
    from openmmml import MLPotential

    potential, topology = MLPotential("cgplugin", model=alanine), create_topology(alanine)
    direct = create_system(alanine)
    expected = [force.getName() for force in direct.getForces()]
    for options, added in (
        ({"precision": "single", "device": "cpu"}, ["CMMotionRemover"]),
        ({"removeCMMotion": False}, []),
    ):
        system = potential.createSystem(topology, **options)
        assert [force.getName() for force in system.getForces()] == expected + added
    with pytest.raises(InputError, match="unknown option 'forces'"):
        potential.createSystem(topology, forces="torch")
    with pytest.raises(InputError, match='needs force="torch"'):
        potential.createSystem(topology, precision="double")
    with pytest.raises(InputError, match="cannot be mixed with atoms"):
        potential.createMixedSystem(topology, direct, [0, 1])


@needs_openmm_ml
def test_openmm_ml_rejects_water_outside_its_domain():
    from openmmml import MLPotential

    model = with_molecules("water", 150)
    potential, topology = MLPotential("cgplugin", model="water"), create_topology(model)
    for vectors, message in ((2 * model.cell * unit.angstrom, "got 0.12"), (None, "got no cell")):
        topology.setPeriodicBoxVectors(vectors)
        with pytest.raises(InputError, match=message):
            potential.createSystem(topology)


def test_force_reporter_records_pressure_and_ionic_strength(tmp_path):
    force_field = app.ForceField("amber14/tip3p.xml")
    modeller = app.Modeller(app.Topology(), [])
    modeller.addSolvent(force_field, numAdded=120, ionicStrength=1 * unit.molar)
    system = force_field.createSystem(modeller.topology, app.CutoffPeriodic, 0.6)
    system.addForce(openmm.MonteCarloBarostat(500, 300))
    integrator = openmm.LangevinMiddleIntegrator(300, 1, 1e-5)
    platform = openmm.Platform.getPlatformByName("Reference")
    simulation = app.Simulation(modeller.topology, system, integrator, platform)
    simulation.context.setPositions(modeller.positions)
    simulation.reporters.append(ForceReporter(tmp_path / "forces.h5", 1))
    simulation.step(1)
    trajectory = open_trajectory(tmp_path / "forces.h5")
    assert trajectory.pressure == 500
    assert trajectory.ionic_strength == pytest.approx(2 / 116 * 55.4, rel=0.01)  # two ion pairs
