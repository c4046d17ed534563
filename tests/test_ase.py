"""`CGCalculator` and `bead_atoms` in ASE's optimizers, integrators and files."""

import copy
import json
import pickle

import ase.db
import ase.io
import numpy as np
import pytest
from ase import units
from ase.calculators.fd import calculate_numerical_forces
from ase.calculators.mixing import SumCalculator
from ase.constraints import FixCom
from ase.md.langevin import Langevin
from ase.md.verlet import VelocityVerlet
from ase.optimize import BFGS
from models import KT, compute_bond_temperature, create_harmonic_chain

import cgplugin
from cgplugin.ase import CGCalculator, bead_atoms, cg_calculator
from cgplugin.dynamics.boxes import with_molecules
from cgplugin.errors import InputError, UnstableError


@pytest.fixture
def beads(alanine):
    beads = bead_atoms(alanine)
    beads.calc = CGCalculator(alanine)
    return beads


def test_forces_match_finite_differences(beads):
    np.testing.assert_allclose(
        beads.get_forces(), calculate_numerical_forces(beads, 1e-3), atol=2e-3
    )
    assert beads.get_potential_energy(force_consistent=True) == beads.get_potential_energy()


def test_masses_are_those_of_the_atoms_in_each_bead(beads):
    expected = [15.035, 28.010, 15.015, 13.019, 15.035, 28.010, 15.015, 15.035]
    np.testing.assert_allclose(beads.get_masses(), expected, atol=2e-3)


def test_optimization_converges(beads):
    start = beads.get_potential_energy()
    assert BFGS(beads, logfile=None).run(fmax=0.005, steps=400)
    assert beads.get_potential_energy() < start - KT


def test_energy_is_conserved_without_friction(beads):
    dynamics, total_energies = VelocityVerlet(beads, 0.25 * units.fs), []
    dynamics.attach(lambda: total_energies.append(beads.get_total_energy()), 20)
    dynamics.run(2000)
    assert np.ptp(total_energies) < 0.02 * KT < 0.02 * beads.get_kinetic_energy()


@pytest.mark.slow
def test_harmonic_modes_have_the_set_temperature():
    beads, frames = create_harmonic_beads(), []
    rng = np.random.default_rng(0)
    dynamics = Langevin(
        beads, 2 * units.fs, temperature_K=300, friction=0.08 / units.fs, fixcm=False, rng=rng
    )
    dynamics.attach(lambda: frames.append(beads.get_positions()), 4)
    dynamics.run(20_000)
    assert compute_bond_temperature(np.array(frames[20:])) == pytest.approx(300, rel=0.08)


@pytest.mark.parametrize("name", ["beads.extxyz", "beads.traj"])
def test_beads_round_trip_through_a_file(beads, alanine, tmp_path, name):
    ase.io.write(tmp_path / name, beads)
    restored = ase.io.read(tmp_path / name)
    restored.calc = CGCalculator("alanine-dipeptide")
    assert restored.get_potential_energy() == pytest.approx(beads.get_potential_energy(), abs=1e-5)
    np.testing.assert_allclose(restored.get_masses(), alanine.mapping.masses)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda b: b.arrays["bead_types"].put(0, "CH3X"), "unknown bead type 'CH3X'"),
        (lambda b: b.arrays["bead_types"].put(0, "NH"), "bead 0 has the type 'NH'"),
        (lambda b: b.pop(), "7 particles"),
        (lambda b: b.set_pbc(True), "without a box"),
    ],
)
def test_invalid_change_after_a_cached_result_raises(beads, change, message):
    beads.get_forces()
    change(beads)
    for _ in range(2):
        with pytest.raises(InputError, match=message):
            beads.get_forces()


def test_non_finite_positions_raise(beads):
    beads.positions[3] = np.nan
    with pytest.raises(UnstableError, match="not finite"):
        beads.get_forces()


def create_langevin(beads, **options):
    options = {"friction": 0.05 / units.fs, "rng": np.random.default_rng(0)} | options
    return Langevin(beads, 1 * units.fs, temperature_K=300, **options)


def measure_temperature(beads, step_count, **options):
    """Return the kinetic temperature in K in the center-of-mass frame, and its standard error."""
    dynamics, temperatures, masses = create_langevin(beads, **options), [], beads.get_masses()
    for _ in range(step_count):
        dynamics.step()
        momentum = beads.get_momenta().sum(axis=0)
        internal_energy = beads.get_kinetic_energy() - momentum @ momentum / masses.sum() / 2
        temperatures.append(2 * internal_energy / (3 * len(beads) - 3) / units.kB)
    block_means = np.reshape(temperatures, (21, -1))[1:].mean(axis=1)  # the first equilibrates
    return block_means.mean(), block_means.std(ddof=1) / np.sqrt(len(block_means))


def create_harmonic_beads():
    beads = bead_atoms(create_harmonic_chain())
    beads.calc = CGCalculator(create_harmonic_chain())
    return beads


@pytest.mark.filterwarnings("ignore:The implementation of `fixcm=True`")
class TestDefaultLangevin:
    @pytest.mark.parametrize("is_wrapped", [False, True])
    def test_raises_for_few_beads_before_any_step(self, beads, is_wrapped):
        if is_wrapped:
            beads.calc = SumCalculator([beads.calc])
        start = beads.get_positions()
        with pytest.raises(InputError, match=r"overheats 8 beads by about 14%; pass fixcm=False"):
            create_langevin(beads).run(1)
        np.testing.assert_array_equal(beads.positions, start)

    def test_raises_with_cached_forces(self, beads):
        beads.get_forces()
        with pytest.raises(InputError, match="fixcm=False"):
            create_langevin(beads).step()

    def test_overheats_without_the_check(self, monkeypatch):
        """If this fails, ASE has corrected its thermostat and the check is obsolete."""
        monkeypatch.setattr(cg_calculator, "check_integrator", lambda *_: None)
        temperature, error = measure_temperature(create_harmonic_beads(), 3150)
        assert temperature > 300 + 4 * error
        assert temperature == pytest.approx(450, abs=4 * error)

    def test_samples_the_set_temperature_for_many_beads(self):
        beads = bead_atoms(with_molecules("water", 101))
        beads.calc = CGCalculator(cgplugin.load("water").without_network())
        temperature, error = measure_temperature(beads, 1260, friction=0.1 / units.fs)
        assert error < 4
        assert temperature == pytest.approx(300, abs=3 + 3 * error)  # 1% is permitted


def test_the_recommended_langevin_samples_the_set_temperature():
    beads = create_harmonic_beads()
    beads.set_constraint(FixCom())
    temperature, error = measure_temperature(beads, 3150, fixcm=False)
    assert error < 20
    assert temperature == pytest.approx(300, abs=3 * error)


@pytest.fixture
def xyz_beads(beads, tmp_path):
    ase.io.write(tmp_path / "beads.xyz", beads, format="xyz")
    return ase.io.read(tmp_path / "beads.xyz")


def test_beads_from_xyz_follow_the_same_trajectory(beads, xyz_beads, alanine):
    np.testing.assert_array_equal(xyz_beads.get_masses(), 1)
    xyz_beads.calc = CGCalculator(alanine)
    for atoms in (beads, xyz_beads):
        VelocityVerlet(atoms, 1 * units.fs).run(20)
    np.testing.assert_allclose(xyz_beads.positions, beads.positions, atol=1e-6)


def test_masses_set_by_the_user_are_kept(xyz_beads, alanine):
    xyz_beads.set_masses([20.0] * 8)
    xyz_beads.calc = CGCalculator(alanine)
    VelocityVerlet(xyz_beads, 1 * units.fs).run(2)
    np.testing.assert_array_equal(xyz_beads.get_masses(), 20)


@pytest.mark.parametrize("velocity", [0.0, 0.01])
def test_integrator_created_with_unit_masses_raises(xyz_beads, alanine, velocity):
    xyz_beads.set_velocities(np.full((8, 3), velocity))
    dynamics = VelocityVerlet(xyz_beads, 1 * units.fs)
    xyz_beads.calc = CGCalculator(alanine)
    with pytest.raises(InputError, match=r"mass of 15\.0\d dalton for bead 0, got 1 "):
        dynamics.run(1)


def test_set_changes_the_force_field(beads, alanine):
    prior = alanine.without_network()
    energy, expected = beads.get_potential_energy(), CGCalculator(prior).get_potential_energy(beads)
    assert beads.calc.set(force_field=prior, threads=None) == {"force_field": prior}
    assert beads.get_potential_energy() == expected != energy
    assert beads.calc.parameters == {"force_field": prior, "threads": None}
    beads.calc.force_field = "alanine-dipeptide"
    assert beads.get_potential_energy() == energy


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"cutoff": 5, "threads": 2}, "force_field or threads, got cutoff"),
        ({"threads": 0}, "positive integer or None, got 0"),
        ({"force_field": "absent", "threads": 2}, "absent"),
    ],
)
def test_an_invalid_parameter_changes_nothing(beads, alanine, parameters, message):
    with pytest.raises(InputError, match=message):
        beads.calc.set(**parameters)
    assert beads.calc.parameters == {"force_field": alanine, "threads": None}


def test_parameters_are_recorded_in_files(beads, alanine, tmp_path):
    parameters = json.loads(json.dumps(CGCalculator("alanine-dipeptide", threads=2).todict()))
    assert parameters == {"force_field": "alanine-dipeptide", "threads": 2}
    assert CGCalculator(**parameters).get_potential_energy(beads) == beads.get_potential_energy()
    database = ase.db.connect(tmp_path / "beads.json")
    recorded = database.get(database.write(beads)).calculator_parameters
    assert recorded == {"force_field": f"sha256:{alanine.compute_digest()}"}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_used_calculator_can_be_copied(beads, duplicate):
    beads.get_forces()
    copied = duplicate(beads)
    for atoms in (beads, copied):
        atoms.rattle(0.05, seed=1)
    np.testing.assert_array_equal(copied.get_forces(), beads.get_forces())
