"""The observables of a comparison, and its HTML report."""

import re
from dataclasses import replace
from pathlib import Path

import mdtraj
import numpy as np
import pytest
from models import create_chain_mapping, create_peptide, sample_dataset, tabulate_harmonic
from scipy.spatial.transform import Rotation

from cgplugin.cg.dataset import Dataset
from cgplugin.cg.forcefield import ForceField
from cgplugin.cg.mapping import Mapping
from cgplugin.cg.prior import Terms
from cgplugin.dynamics.run import run_dynamics
from cgplugin.errors import InputError, OutputExistsError
from cgplugin.io.bead_topology import create_bead_topology
from cgplugin.reports.comparison import summarize_comparison
from cgplugin.reports.ensemble import Coordinates, Ensemble, surface_scores
from cgplugin.reports.radial import RadialDistribution
from cgplugin.reports.shape import compute_gyration_radii, compute_rmsd
from cgplugin.workflows.compare import compare


def test_mirrored_and_broken_frames_are_counted(alanine, data):
    ensemble = Ensemble(Coordinates.of(alanine, data.positions))
    frames = alanine.starts[:100].copy()
    frames[:7] *= -1
    frames[10:13] = frames[10:13, [7, 1, 2, 3, 4, 5, 6, 0]]
    ensemble.add(frames, 0)
    assert (ensemble.frames, ensemble.mirrored, ensemble.broken) == (100, 7, 3)


def test_surface_scores_match_the_analytic_values():
    reference, surface = np.zeros((2, 60, 60))
    bins = [10, 40], [55, 35]  # (−117°, 153°) and (63°, 33°)
    reference[bins], surface[bins] = [0.5, 0.5], [0.8, 0.2]
    scores = surface_scores(surface, reference)
    assert scores["rmse"] == pytest.approx(np.log(4) / 2)
    assert [scores[basin] for basin in ("β and PPII", "αR", "0 < φ < 2.2")] == [0.8, 0, 0.2]


@pytest.mark.slow
def test_the_report_is_self_contained_and_escapes_user_text(alanine, data, tmp_path):
    molecule = replace(alanine.mapping.molecule, residue_names=("<b>",) * 22)
    types = [name.replace("CO", "<i>$x") for name in alanine.mapping.types]
    mapping = Mapping.from_groups(molecule, alanine.mapping.groups, types)
    replace(data, mapping=mapping).save(tmp_path / "data")
    run_dynamics(replace(alanine, mapping=mapping), tmp_path, time=100e3, replicas=8, seed=0)
    arguments = tmp_path / "data", tmp_path, tmp_path / "report.html"
    comparison = compare(*arguments)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<b>" not in page
    assert "<i>" not in page
    assert "φ and ψ of &lt;b&gt;2" in page
    assert re.findall(r'(?:src|href)="(.{10})', page) == ["data:image"] * 6
    assert comparison.ensembles["Model"].frames == 800
    assert f"{comparison.compute_surface_scores('Model', '<b>2')['js']:.4f}" in page
    with pytest.raises(OutputExistsError):
        compare(*arguments)


@pytest.mark.parametrize(
    "name", ["data", "topology.pdb", "topology.psf", "replica-000.dcd", "run.checkpoint"]
)
def test_the_report_never_replaces_an_input(alanine, data, tmp_path, name):
    data.save(tmp_path / "data")
    run_dynamics(alanine, tmp_path, time=1e3, replicas=1)
    with pytest.raises(InputError, match="would replace the input"):
        compare(tmp_path / "data", tmp_path, tmp_path / name, overwrite=True)


@pytest.mark.parametrize(("length", "status", "verdict"), [(3.8, 0, "passed"), (4.0, 3, "failed")])
def test_compare_reports_its_verdict_in_the_page_and_the_exit_status(cli, length, status, verdict):
    def create_dimer(length):
        prior = {"bonds": Terms.from_tables(np.array([[0, 1]]), [tabulate_harmonic(length, 3)])}
        starts = np.array([[[0, 0, 0], [length, 0, 0]]])
        return ForceField(create_chain_mapping([6, 6]), prior, None, 300.0, 10.0, starts)

    sample_dataset(create_dimer(3.8), 10e3).save("data")
    run_dynamics(create_dimer(length), "run", time=200e3, replicas=1, save_every=100, seed=0)
    assert cli("compare data run")[0] == status
    assert f"Verdict: {verdict}" in Path("run/report.html").read_text(encoding="utf-8")


def test_data_with_other_beads_raises(alanine, tmp_path):
    mapping = Mapping.from_groups(alanine.mapping.molecule, [[0], [9]], "AB")
    Dataset(mapping, 300.0, *np.ones((2, 9, 2, 3)), *np.ones((2, 9))).save(tmp_path / "data")
    run_dynamics(alanine, tmp_path, time=1e3, replicas=1)
    with pytest.raises(InputError, match="different beads"):
        compare(tmp_path / "data", tmp_path, tmp_path / "report.html")


def test_shapes_match_mdtraj(alanine):
    frames = alanine.starts[:20].copy()
    frames[3] *= -1  # no rotation undoes a mirror image
    trajectory = mdtraj.Trajectory(
        frames / 10, mdtraj.Topology.from_openmm(create_bead_topology(alanine.mapping))
    )
    np.testing.assert_allclose(
        compute_gyration_radii(frames, np.ones(8)), 10 * mdtraj.compute_rg(trajectory), rtol=1e-5
    )
    np.testing.assert_allclose(
        compute_rmsd(frames, frames[0]), 10 * mdtraj.rmsd(trajectory, trajectory), atol=3e-3
    )


def test_rmsd_of_an_extended_chain_matches_scipy():
    """The superposition of nearly collinear beads is ill-conditioned in float32."""
    line = np.outer(3.8 * (np.arange(60) - 29.5), [1, 0, 0])
    frames = line + np.random.default_rng(0).normal(0, 0.3, (20, 60, 3))
    frames -= frames.mean(1, keepdims=True)
    expected = [Rotation.align_vectors(frames[0], frame)[1] / np.sqrt(60) for frame in frames]
    np.testing.assert_allclose(compute_rmsd(frames, frames[0]), expected, atol=1e-4)


def test_the_radial_distributions_of_an_ideal_gas_of_molecules_are_one():
    cell = np.array([[15.0, 0, 0], [4, 14, 0], [-5, 3, 16]])
    mapping = Mapping.concatenate([create_chain_mapping([6, 8])] * 60)
    centers = np.random.default_rng(0).random((400, 60, 1, 3)) @ cell
    radial = RadialDistribution(mapping, ["C", "O"], 6.0)
    radial.add_frames(
        (centers + np.eye(3)[:2] * 2).reshape(400, -1, 3), np.tile(cell, (400, 1, 1)), np.ones(400)
    )
    curves = np.array(list(radial.compute_curves().values()))[:, 40:].reshape(3, 8, 10).mean(2)
    np.testing.assert_allclose(curves, 1, atol=0.05)


@pytest.mark.slow
def test_the_report_detects_a_wrong_model_and_unconverged_sampling(tmp_path):
    exact = create_peptide("ALA GLY ALA VAL ALA GLY ALA")
    restraint = Terms.from_tables(np.array([[0, 6]]), [tabulate_harmonic(5, 0.02)])
    data = sample_dataset(exact, 30e3)
    data.save(tmp_path / "data")
    order = np.argsort(compute_gyration_radii(data.positions, np.ones(7)))
    data.select_frames(order).save(tmp_path / "drifting")

    def summarize_run(model, reference="data", time=100e3, **options):
        model = replace(model, starts=data.positions[::100])
        run_dynamics(model, tmp_path, time=time, seed=0, overwrite=True, **options)
        comparison = compare(tmp_path / reference, tmp_path, tmp_path / "a", overwrite=True)
        return "\n".join(summarize_comparison(comparison))

    exact_summary = summarize_run(exact, tempering=600)
    assert "is close to its reference" in exact_summary
    assert "replicas agree" in exact_summary
    assert "not converged" not in exact_summary
    assert "Probabilities of contacts" in (tmp_path / "a").read_text(encoding="utf-8")
    biased_summary = summarize_run(replace(exact, prior=exact.prior | {"restraint": restraint}))
    assert "differs from its reference in the radius of gyration" in biased_summary
    assert "contacts" in biased_summary.splitlines()[1]
    assert "reference has not converged" in summarize_run(exact, "drifting", time=10e3)
    assert "replicas do not agree" in summarize_run(exact, time=300, save_every=50)
