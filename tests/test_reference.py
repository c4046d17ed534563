"""All-atom reference runs, their bias, and the PDB files that they start from."""

import os
import signal
import time
from dataclasses import replace

import numpy as np
import openmm
import pytest
from ase import units as ase_units
from models import KT, InterruptAt, start_command
from openmm import app

from cgplugin.dynamics.reference import plan_reference, run_reference
from cgplugin.dynamics.reference.bias import BiasLearner, TorsionBias
from cgplugin.dynamics.reference.walkers import WalkerSampler
from cgplugin.errors import InputError
from cgplugin.io.pdb import read_pdb
from cgplugin.numerics.geometry import compute_dihedrals
from cgplugin.preparation.systems import AMBER_OBC

KJ_PER_MOL = ase_units.kJ / ase_units.mol


def read_all_frames(trajectory, name):
    return np.concatenate([chunk[name] for chunk in trajectory.read_chunks()])


def test_recorded_forces_and_energies_are_those_of_the_unbiased_system(
    short_reference, alanine_pdb
):
    topology = app.PDBFile(str(alanine_pdb)).topology
    system = app.ForceField(*AMBER_OBC).createSystem(topology, constraints=app.HBonds)
    platform = openmm.Platform.getPlatformByName("Reference")
    context = openmm.Context(system, openmm.VerletIntegrator(0.001), platform)
    frames = next(short_reference.read_chunks())
    assert np.ptp(frames["weights"]) > 0.1  # the bias is active
    frame = {name: values[frames["weights"].argmin()] for name, values in frames.items()}
    context.setPositions(frame["positions"].astype(float) / 10)
    state = context.getState(energy=True, forces=True)
    assert frame["energies"] == pytest.approx(
        state.getPotentialEnergy()._value * KJ_PER_MOL, abs=1e-4
    )
    np.testing.assert_allclose(
        frame["forces"], state.getForces(True)._value * KJ_PER_MOL / 10, atol=1e-3
    )


@pytest.fixture(scope="module")
def short_reference(alanine_pdb, tmp_path_factory):
    """Ten frames under a bias that is learned in only three stages."""
    plan = plan_reference(read_pdb(alanine_pdb), time=2e3, walkers=1)
    schedule = replace(plan.schedule, adaptation_stage_count=3, learns_bias=True)
    return run_reference(replace(plan, schedule=schedule), tmp_path_factory.mktemp("short"))


@pytest.mark.slow
def test_bias_oversamples_rare_basin_and_weights_correct_it(alanine_pdb, tmp_path):
    reference = run_reference(plan_reference(read_pdb(alanine_pdb), time=600e3), tmp_path)
    positions = read_all_frames(reference, "positions")
    phi = compute_dihedrals(positions, np.array([[4, 6, 8, 14]]))[:, 0]
    is_rare = (phi > 0) & (phi < 2.2)
    assert is_rare.mean() > 0.15
    assert 0.002 < np.average(is_rare, weights=read_all_frames(reference, "weights")) < 0.1


@pytest.mark.slow
def test_weights_recover_boltzmann_moments_with_several_bias_groups():
    """Each of the five torsions of a chain has the energy kT × (1 + cos θ)."""
    system, torsions = openmm.System(), np.arange(5)[:, None] + np.arange(4)
    bonds, angles = openmm.HarmonicBondForce(), openmm.HarmonicAngleForce()
    periodic = openmm.PeriodicTorsionForce()
    for _ in range(8):
        system.addParticle(12)
    for i in range(7):
        bonds.addBond(i, i + 1, 0.15, 5e4)
    for i in range(6):
        angles.addAngle(i, i + 1, i + 2, 1.9, 400)
    for atoms in torsions.tolist():
        periodic.addTorsion(*atoms, 1, 0, KT / KJ_PER_MOL)
    for force in (bonds, angles, periodic):
        system.addForce(force)
    bias = TorsionBias.create_flat(5)
    bias = replace(bias, amplitudes=bias.amplitudes + np.array([-1, 0.5j, 0, 0, 0, 0]))
    assert len(bias.offsets) == 2
    sampler = WalkerSampler(openmm.XmlSerializer.serialize(system), 300, 4, 100, torsions)
    start = {"last_positions": np.random.default_rng(0).normal(size=(8, 3)) + np.arange(8)[:, None]}
    result = sampler.advance_walker(start, bias, 8000, [0])
    theta = compute_dihedrals(result["positions"], torsions)
    moments = np.array([np.cos(theta).mean(1), np.sin(2 * theta).mean(1)])
    expected = [-0.4464, 0]  # −I1(1) / I0(1)
    np.testing.assert_allclose(np.average(moments, 1, result["weights"]), expected, atol=0.03)
    assert np.abs(moments.mean(1) - expected).min() > 0.06  # without weights, it would fail


def test_interrupted_reference_resumes_to_the_same_frames(alanine_pdb, tmp_path):
    plan = plan_reference(read_pdb(alanine_pdb), time=4e3, save_every=20, walkers=1)
    stages = {"adaptation_stage_count": 3, "production_stage_frames": 50, "learns_bias": True}
    plan = replace(plan, schedule=replace(plan.schedule, **stages))
    expected = run_reference(plan, tmp_path / "expected")
    with pytest.raises(KeyboardInterrupt):
        run_reference(plan, tmp_path / "interrupted", progress=InterruptAt("Reference", 0.5))
    other = replace(plan, settings=plan.settings | {"temperature": 310})
    with pytest.raises(InputError, match="another temperature"):
        run_reference(other, tmp_path / "interrupted", resume=True)
    resumed = run_reference(plan, tmp_path / "interrupted", resume=True)
    np.testing.assert_array_equal(
        read_all_frames(resumed, "positions"), read_all_frames(expected, "positions")
    )


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_workers_exit_when_the_parent_receives_a_signal(tmp_path, signal_number):
    with start_command("reference", "alanine-dipeptide", "--walkers", 2, "-o", tmp_path) as process:
        while process.poll() is None and not any(tmp_path.glob("*.part")):
            time.sleep(0.05)
        # A terminal sends Ctrl-C to the workers too; kill -9 hits the parent alone.
        (os.killpg if signal_number == signal.SIGINT else os.kill)(process.pid, signal_number)
        message = process.communicate(timeout=20)[1]  # returns once no worker holds the pipe
    assert process.returncode == (130 if signal_number == signal.SIGINT else -9)
    assert "Traceback" not in message


def test_serialized_system_and_other_force_fields_are_used(alanine_pdb, tmp_path):
    structure = read_pdb(alanine_pdb)
    flexible = app.ForceField("amber14-all.xml").createSystem(structure.topology)
    (tmp_path / "system.xml").write_text(openmm.XmlSerializer.serialize(flexible))
    plan = plan_reference(structure, time=2e3, system=tmp_path / "system.xml", walkers=1)
    assert plan.sampler.timestep == 1
    assert run_reference(plan, tmp_path / "out").constraints == ()
    vacuum = plan_reference(structure, force_field=["amber14-all.xml"], vacuum=True)
    assert len(vacuum.constraints) == 12
    assert "GBSAOBCForce" not in vacuum.sampler.system_xml


def test_flexible_reference_has_no_constraints(alanine_pdb):
    plan = plan_reference(read_pdb(alanine_pdb), flexible=True)
    assert (plan.constraints, plan.sampler.timestep) == ((), 1)
    with pytest.raises(InputError, match="`flexible` applies only to force-field files"):
        plan_reference(read_pdb(alanine_pdb), flexible=True, system="system.xml")


def test_only_single_bonds_outside_rings_and_amides_are_biased(alanine_pdb):
    torsions = read_pdb(alanine_pdb).molecule.find_rotatable_torsions()
    assert torsions.tolist() == [[4, 6, 8, 14], [6, 8, 14, 16]]


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: (
            "CRYST1    0.000    0.000    0.000  90.00  90.00  90.00 P 1           1\n" + text
        ),
        lambda text: text.replace("ATOM      9", "ATOM\xa0     9"),
        lambda text: "".join(line[:54] + "\n" for line in text.splitlines()),
    ],
)
def test_pdb_formatting_variants_parse_identically(alanine_pdb, tmp_path, transform):
    (tmp_path / "my file.PDB").write_bytes(transform(alanine_pdb.read_text()).encode())
    expected, actual = read_pdb(alanine_pdb), read_pdb(tmp_path / "my file.PDB")
    assert actual.molecule == expected.molecule
    np.testing.assert_array_equal(actual.positions, expected.positions)


def test_hydrogens_with_unusual_names_are_bonded(alanine_pdb, tmp_path):
    (tmp_path / "renamed.pdb").write_text(alanine_pdb.read_text().replace(" HB", " HQ"))
    assert read_pdb(tmp_path / "renamed.pdb").molecule.bonds == read_pdb(alanine_pdb).molecule.bonds


def test_bundled_molecule_has_the_published_atom_order(alanine, shared):
    assert alanine.mapping.molecule == read_pdb(shared / "structures" / "ala2.pdb").molecule


def test_adaptive_bias_follows_a_conformational_change():
    """Nine torsions stay near 0 while the bias is learned, and near π afterwards."""
    learner, rng = BiasLearner(9), np.random.default_rng(0)
    assert learner.is_always_adaptive
    assert not BiasLearner(6).is_always_adaptive
    for _ in range(20):
        learner.add_samples(rng.vonmises(0, 20, (20, 9)))
    late_angles = rng.vonmises(np.pi, 20, (200, 20, 9))
    assert learner.bias.compute_weights(late_angles[0]).mean() < 1e-6
    for angles in late_angles:
        learner.add_samples(angles)
    assert learner.bias.compute_weights(late_angles[0]).mean() > 0.5
