"""The scripts in `simulations/` run unmodified, and give physically correct results."""

import re
import runpy
import sys
from pathlib import Path

import mdtraj
import numpy as np
import openmm
import pytest
from ase import units
from engines import find_force

from cgplugin.engine import create_backend
from cgplugin.units import KJ_PER_MOL

ROOT = Path(__file__).parents[1]
# A test that compares an unseeded run with a distribution allows this many standard deviations.
DEVIATIONS = 6


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_example(monkeypatch, capsys):
    """Run a command line of `simulations/`, and return its variables and its standard output."""

    def run(command_line):
        script, *arguments = command_line.split()
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        variables = runpy.run_path(str(ROOT / "simulations" / script), run_name="__main__")
        return variables, capsys.readouterr().out

    return run


def parse_table(output, delimiter=None):
    rows = [line for line in output.splitlines() if re.match(r"\s*\d", line)]
    return np.loadtxt(rows, delimiter=delimiter)


def assert_thermal_energies(model, energies):
    """The energies in eV are like those of the model's Boltzmann-distributed start structures."""
    expected = create_backend(model).evaluate(model.starts)[0]
    assert np.abs(energies - expected.mean()).max() < 1.5 * DEVIATIONS * expected.std()  # skewed
    standard_error = expected.std() / np.sqrt(len(energies))
    assert np.mean(energies) == pytest.approx(expected.mean(), abs=DEVIATIONS * standard_error)


def test_in_ase(run_example, alanine):
    variables, output = run_example("in_ase.py")
    times, angles = np.array(re.findall(r"(\d+) ps: φ = (-?\d+)°", output), int).T
    assert times.tolist() == [1, 2, 3, 4, 5]
    assert variables["dynamics"].get_time() / units.fs == pytest.approx(5000)
    phi_beads = alanine.mapping.backbone_dihedrals()["ALA2"][0]
    expected = variables["beads"].get_dihedral(*phi_beads)
    assert (angles[-1] - expected + 180) % 360 == pytest.approx(180, abs=0.51)
    assert np.ptp(angles) > 0
    assert 30 < variables["beads"].get_temperature() < 900  # χ² of 24 degrees of freedom
    assert_thermal_energies(alanine, np.array([variables["beads"].get_potential_energy()]))


def test_in_openmm(run_example, alanine):
    variables, output = run_example("in_openmm.py")
    variables["simulation"].reporters[0]._out.close()
    times, energies, _ = parse_table(output.replace("--", "0"), ",").T
    np.testing.assert_allclose(times, 2 * alanine.timestep * np.arange(1, 6))
    frames = 10 * mdtraj.load("beads.dcd", top="beads.pdb").xyz
    assert frames.shape == (100, 8, 3)
    frame_energies = create_backend(alanine).evaluate(frames)[0]
    np.testing.assert_allclose(energies * KJ_PER_MOL, frame_energies[19::20], atol=1e-3)
    assert_thermal_energies(alanine, frame_energies[2::3])  # 2 ps or more apart


@pytest.mark.slow
def test_paper_campaign(run_example):
    variables, output = run_example("paper_campaign.py out --replicas 8 --time 200ps")
    counts = variables["counts"]  # by φ and ψ, in bins of 6° from -180°
    variables["plt"].close("all")
    assert counts.sum() == 8 * 200
    # L-alanine: β and polyproline II (φ < 0, ψ > 90°) are populated, and their mirror image is not.
    assert counts[:30, 45:].sum() > 0.2 * counts.sum() > 10 * counts[50:, :15].sum()
    assert Path(output.split()[-1]).read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_ligand_in_water(run_example):
    variables, output = run_example("ligand_in_water.py CC(=O)NCCl --steps 20 --padding 0.6")
    variables["simulation"].reporters[0]._out.close()
    nonbonded = find_force(variables["system"], openmm.NonbondedForce)
    charges = np.array([nonbonded.getParticleParameters(atom)[0]._value for atom in range(12)])
    assert charges.sum() == pytest.approx(0, abs=1e-6)
    assert charges[1] > 0.3 > -0.3 > charges[2]  # the carbonyl group
    times, energies, temperatures = parse_table(output, ",").T
    np.testing.assert_allclose(times, 0.004 * np.arange(1, 11))
    water_count = variables["modeller"].topology.getNumResidues() - 1
    assert -65 < energies[-1] / water_count < -30  # kJ/mol; TIP3P has -40 at 300 K
    assert 100 < temperatures.min() <= temperatures.max() < 400  # from a minimum, towards 150 K
    frames = mdtraj.load("ligand.dcd", top="ligand.pdb")
    np.testing.assert_allclose(10 * mdtraj.compute_distances(frames, [[1, 2]]), 1.22, atol=0.12)


def test_dimer_scan(run_example):
    table = parse_table(run_example("dimer_scan.py")[1])
    distances, charges_only, total = table[:, 0], table[:, 1], table[:, -1]
    np.testing.assert_allclose(distances - distances[0], np.linspace(0, 3, 13), atol=0.011)
    # Point multipoles lack penetration, which SAPT's -32 kcal/mol of electrostatics includes.
    assert -32 < total[0] < -12
    assert (np.diff(total) > 0).all()
    assert total[0] / 10 < total[-1] < 0
    # Higher orders decay faster than charges.
    assert abs(total - charges_only)[-1] < abs(total - charges_only)[0] / 3
    assert Path("scan.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_reactions(run_example):
    """The expected values are those of the manual's table for the Claisen rearrangement."""
    variables, output = run_example("moinn/reactions.py")
    variables["plt"].close("all")
    rows = re.findall(r"claisen, ([\d.]+) Å, (\w+), ([\d.]+), (\d+)%", output)
    actual = {(noise, name): (float(ratio), int(width)) for noise, name, ratio, width in rows}
    expected = {
        ("0.025", "MoINN"): (218, 4),
        ("0.025", "adjacency"): (11, 21),
        ("0.05", "MoINN"): (82, 5),
        ("0.05", "adjacency"): (5, 35),
    }
    assert actual.keys() == expected.keys()
    for case, (separation, width) in expected.items():  # the table has other random noise
        assert actual[case][0] == pytest.approx(separation, rel=0.25), case
        assert actual[case][1] == pytest.approx(width, abs=4), case
    assert Path("reactions.png").read_bytes().startswith(b"\x89PNG")
