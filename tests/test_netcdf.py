"""NetCDF trajectories: units, temperatures, and AMBER's forces, which lag by one step."""

import numpy as np
import openmm
import pytest
from engines import create_context
from openmm import app, unit
from scipy.io import netcdf_file

from cgplugin.cg.dataset import Dataset
from cgplugin.errors import InputError
from cgplugin.io.formats.netcdf import infer_timestep
from cgplugin.io.trajectory_reader import open_trajectory_reader
from cgplugin.units import KCAL_PER_MOL
from cgplugin.workflows.mapping import map_trajectories

AMBER_VELOCITY_SCALE = 20.455


def simulate_leapfrog(pdb_path, timestep, constraints):
    """Return 60 frames in Å, Å/ps and kcal/mol/Å, with the previous step's positions and forces."""
    pdb = app.PDBFile(str(pdb_path))
    system = app.ForceField("amber99sbildn.xml").createSystem(
        pdb.topology, constraints=constraints, removeCMMotion=False
    )
    context = create_context(system, pdb.positions, timestep / 1000)
    openmm.LocalEnergyMinimizer.minimize(context, maxIterations=50)
    rows = []
    for seed in range(1, 66):
        context.setVelocitiesToTemperature(300, seed)
        context.getIntegrator().step(30)
        previous = context.getState(positions=True, forces=True)
        context.getIntegrator().step(1)
        state = context.getState(positions=True, velocities=True, forces=True)
        rows.append(
            {
                "previous_positions": 10 * previous.getPositions(asNumpy=True)._value,
                "previous_forces": previous.getForces(asNumpy=True)._value / 41.84,
                "positions": 10 * state.getPositions(asNumpy=True)._value,
                "velocities": 10 * state.getVelocities(asNumpy=True)._value,
                "forces": state.getForces(asNumpy=True)._value / 41.84,
            }
        )
    return {name: np.array([row[name] for row in rows[5:]]) for name in rows[0]}


@pytest.fixture(scope="module")
def constrained_run(alanine_pdb):
    return simulate_leapfrog(alanine_pdb, 2.0, app.HBonds)


@pytest.fixture(scope="module")
def flexible_run(alanine_pdb):
    return simulate_leapfrog(alanine_pdb, 1.0, None)


def write_netcdf(
    path,
    run,
    program="pmemd",
    forces="previous_forces",
    has_velocities=True,
    force_unit="kilocalorie/mole/angstrom",
    temperatures=None,
):
    variables = {"coordinates": (run["positions"], "angstrom"), "forces": (run[forces], force_unit)}
    if has_velocities:
        variables["velocities"] = run["velocities"] / AMBER_VELOCITY_SCALE, "angstrom/picosecond"
    with netcdf_file(path, "w", version=2) as file:
        file.program = program
        for name, size in {"frame": None, "atom": 22, "spatial": 3}.items():
            file.createDimension(name, size)
        for name, (values, unit_name) in variables.items():
            variable = file.createVariable(name, "f", ("frame", "atom", "spatial"))
            variable[:], variable.units = values, unit_name
        if has_velocities:
            file.variables["velocities"].scale_factor = AMBER_VELOCITY_SCALE
        if temperatures is not None:
            file.createVariable("temp0", "d", ("frame",))[:] = temperatures
    return path


def read_block(path, units=None, **options):
    (block,) = open_trajectory_reader(path, units, **options).read_blocks()
    return block


@pytest.mark.parametrize("program", ["pmemd", "sander", "cpptraj", "MDAnalysis.coordinates.TRJ"])
def test_lagged_forces_get_the_positions_of_their_step(constrained_run, tmp_path, program):
    block = read_block(write_netcdf(tmp_path / "run.nc", constrained_run, program))
    np.testing.assert_allclose(block.positions, constrained_run["previous_positions"], atol=1e-4)
    expected = KCAL_PER_MOL * constrained_run["previous_forces"]
    np.testing.assert_allclose(block.forces, expected, atol=1e-5)
    assert "2.00 fs" in block.note


@pytest.mark.parametrize(
    ("program", "has_velocities"), [("ParmEd", True), ("MDAnalysis", False), ("cpptraj", True)]
)
def test_synchronous_forces_keep_their_positions(
    constrained_run, tmp_path, program, has_velocities
):
    path = write_netcdf(tmp_path / "run.nc", constrained_run, program, "forces", has_velocities)
    np.testing.assert_allclose(read_block(path).positions, constrained_run["positions"], atol=1e-5)
    with pytest.raises(InputError, match="`timestep`"):
        read_block(path, timestep=2.0)


def test_aligned_pmemd_frames_reproduce_openmm_forces(shared):
    block = read_block(shared / "formats/ace_tip3p.nc")
    system = app.AmberPrmtopFile(str(shared / "formats/ace_tip3p.parm7")).createSystem(
        nonbondedMethod=app.PME, nonbondedCutoff=0.8, constraints=app.HBonds
    )
    context = create_context(system, block.positions[5])
    context.setPeriodicBoxVectors(*block.cells[5] / 10)
    forces = context.getState(forces=True).getForces(asNumpy=True)
    expected = forces.value_in_unit(unit.kilocalorie_per_mole / unit.angstrom)
    errors = block.forces[5] / KCAL_PER_MOL - expected
    assert np.sqrt(np.mean(errors**2)) < 0.03  # about 0.7 without the alignment


def test_flexible_bonds_reveal_no_timestep(flexible_run, constrained_run):
    for frames in (slice(None), *(slice(n, n + 2) for n in range(58))):
        flexible, constrained = (
            infer_timestep(run["positions"][frames], run["velocities"][frames] / 1000)
            for run in (flexible_run, constrained_run)
        )
        assert flexible is None
        assert constrained == pytest.approx(2, rel=0.01)


def test_an_unconstrained_run_needs_its_timestep(cli, flexible_run, alanine_pdb):
    write_netcdf("run.nc", flexible_run)
    command = f"map {alanine_pdb} run.nc --beads atoms -o data"
    assert "pass the run's dt, as in --timestep" in cli(command)[2]
    assert "not the interval between frames" in cli(f"{command} --timestep 1ps")[2]
    assert "one time step of 1.00 fs" in cli(f"{command} --timestep 1fs")[1]
    expected = flexible_run["previous_positions"]
    np.testing.assert_allclose(Dataset.load("data").positions, expected, atol=1e-4)


def test_timestep_that_contradicts_the_constraints_is_rejected(constrained_run, tmp_path):
    with pytest.raises(InputError, match=r"is 4 fs, but .* 2\.00 fs"):
        read_block(write_netcdf(tmp_path / "run.nc", constrained_run), timestep=4.0)


def test_amber_forces_without_velocities_are_rejected_or_ignored(cli, constrained_run, alanine_pdb):
    write_netcdf("run.nc", constrained_run, has_velocities=False)
    command = f"map {alanine_pdb} run.nc --beads atoms -o data"
    status, _, error = cli(command)
    assert status == 1
    assert "ntwv = -1, or pass --ignore-forces" in error
    assert "were ignored" in cli(f"{command} --ignore-forces")[1]
    data = Dataset.load("data")
    assert data.forces is None
    np.testing.assert_allclose(data.positions, constrained_run["positions"], atol=1e-5)


@pytest.mark.parametrize(
    ("force_unit", "units"),
    [("(Kcal/mol)/angstrom)", None), ("(Kcal/mol)/angstrom)", "real"), ("unknown", "real")],
)
def test_lammps_real_units(constrained_run, tmp_path, force_unit, units):
    path = write_netcdf(tmp_path / "run.nc", constrained_run, "LAMMPS", "forces", False, force_unit)
    expected = KCAL_PER_MOL * constrained_run["forces"]
    np.testing.assert_allclose(read_block(path, units).forces, expected, atol=1e-5)


@pytest.mark.filterwarnings("error")
def test_unknown_unit_is_rejected_without_a_warning(constrained_run, tmp_path):
    path = write_netcdf(tmp_path / "run.nc", constrained_run, force_unit="Newton")
    with pytest.raises(InputError, match="'Newton' is unknown"):
        read_block(path)


def test_file_temperature_is_used_and_enforced(constrained_run, alanine_pdb, tmp_path):
    path = write_netcdf(tmp_path / "run.nc", constrained_run, temperatures=[300] * 60)
    arguments = alanine_pdb, [path], tmp_path / "data"
    with pytest.raises(InputError, match="states 300 K and `temperature` is 310 K"):
        map_trajectories(*arguments, beads="heavy", temperature=310)
    assert map_trajectories(*arguments, beads="heavy").temperature == 300
    write_netcdf(path, constrained_run, temperatures=[300, 320] * 30)
    with pytest.raises(InputError, match="states 320 K"):
        map_trajectories(*arguments, beads="heavy", overwrite=True)
