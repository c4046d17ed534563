"""The bins and labels of a comparison, on samples whose true distributions are known."""

from dataclasses import replace

import numpy as np
import pytest
from models import create_peptide

from cgplugin.cg.dataset import Dataset
from cgplugin.cg.mapping import Mapping
from cgplugin.reports.assessment import compare_coordinates
from cgplugin.reports.comparison import Comparison, summarize_comparison
from cgplugin.reports.labels import Labels
from cgplugin.reports.observables import ObservableAccumulator, ObservableSpec
from cgplugin.reports.plots import plot_shape_distributions
from cgplugin.reports.sampling import GROUP_COUNT

JS_AT_ONE_SIGMA = 0.1114  # between two Gaussians whose means are one standard deviation apart
TURNS = np.radians(100) * np.arange(8)
HELIX = np.stack([2.3 * np.cos(TURNS), 2.3 * np.sin(TURNS), 1.5 * np.arange(8)], axis=1)


@pytest.fixture(scope="module")
def peptide():
    model = create_peptide("ALA GLY VAL VAL ALA GLY ALA GLY")
    numbers = {"residue_numbers": tuple(range(33, 41)), "chain_ids": ("B",) * 8}
    molecule = replace(model.mapping.molecule, **numbers)
    return replace(model, mapping=replace(model.mapping, molecule=molecule))


def scale_helix(mean, seed, frame_count=8_000):
    """Return a helix at Gaussian scale factors, whose standard deviation is 0.2%."""
    return HELIX * np.random.default_rng(seed).normal(mean, 0.002, (frame_count, 1, 1))


def create_comparison(model, reference, frames):
    data = Dataset(model.mapping, 300.0, reference, None, None, np.ones(len(reference)))
    spec, ensembles = ObservableSpec.from_reference(model, data), {}
    for name, positions in (("Reference", reference), ("Model", frames)):
        ensembles[name] = ObservableAccumulator(spec, model.mapping)
        for group, chunk in enumerate(np.array_split(positions, GROUP_COUNT)):
            ensembles[name].add_frames(chunk, None, group, group)
    return Comparison(spec, ensembles, [])


@pytest.mark.parametrize("frame_count", [1_000, 8_000])
def test_a_shift_of_a_narrow_distribution_has_its_analytic_divergence(peptide, frame_count):
    comparison = create_comparison(peptide, scale_helix(1, 0, frame_count), scale_helix(1.002, 1))
    for observable in ("the radius of gyration", "bonds"):
        deviation = comparison.get_largest_deviation("Model", observable)
        assert deviation.value == pytest.approx(JS_AT_ONE_SIGMA, abs=0.02)
        assert deviation.is_excessive


def test_the_divergence_of_an_exact_model_is_its_noise(peptide):
    comparison = create_comparison(peptide, scale_helix(1, 0, 500), scale_helix(1, 1))
    for observable in ("the radius of gyration", "the RMSD", "bonds"):
        deviation = comparison.get_largest_deviation("Model", observable)
        assert deviation.value < min(0.01, 2.5 * deviation.noise)


def test_the_shape_plot_shows_a_model_that_is_far_from_the_reference(peptide):
    comparison = create_comparison(peptide, scale_helix(1, 0), scale_helix(1.3, 1))
    low, high = plot_shape_distributions(comparison).axes[0].get_xlim()
    radius = np.sqrt(HELIX.var(0).sum())
    assert 0.9 * radius < low < radius < 1.3 * radius < high < 1.4 * radius


def test_a_stiff_dihedral_around_180_degrees_is_resolved(peptide):
    def create_frames(mean, seed):
        angles = np.radians(np.random.default_rng(seed).normal(mean, 1.0, 4_000))
        frames = np.tile(HELIX, (len(angles), 1, 1))
        frames[:, :3] = [[3, 0, -1], [0, 0, 0], [0, 0, 3]]
        frames[:, 3] = np.stack([3 * np.cos(angles), 3 * np.sin(angles), 4 + 0 * angles], axis=1)
        return frames

    model = replace(peptide, prior={"stiff_dihedrals": peptide.prior["torsions"]})
    ensembles = create_comparison(model, create_frames(180, 0), create_frames(181, 1)).ensembles
    deviation = compare_coordinates(ensembles["Model"], ensembles["Reference"], "dihedrals")[0]
    assert deviation.value == pytest.approx(JS_AT_ONE_SIGMA, abs=0.02)


def test_the_summary_names_torsions_by_residue_number_with_their_noise(peptide):
    comparison = create_comparison(peptide, scale_helix(1, 0), scale_helix(1, 1))
    torsions = [line for line in summarize_comparison(comparison) if line.startswith("Torsion ")]
    assert len(torsions) == 3
    labels = [d.label for d in comparison.get_deviations("Model", "torsions")]
    assert labels[0] == "ALA33 CA – GLY34 CA – VAL35 CA – VAL36 CA"
    assert {line.removeprefix("Torsion ").partition(":")[0] for line in torsions} < set(labels)
    assert all("(sampling noise 0.0" in line for line in torsions)


def test_labels_name_the_chain_only_if_there_are_several(alanine, peptide):
    assert Labels(alanine.mapping).format_beads([1, 2, 3, 5]) == "ACE1 C – ALA2 N–CA–C"
    molecule = replace(peptide.mapping.molecule, chain_ids=("C",) * 8)
    dimer = Mapping.concatenate([peptide.mapping, replace(peptide.mapping, molecule=molecule)])
    assert Labels(dimer).format_beads([2, 10]) == "B:VAL35 CA – C:VAL35 CA"


def test_a_complex_is_compared_as_a_whole(peptide):
    dimer = replace(
        peptide, mapping=Mapping.concatenate([peptide.mapping] * 2), starts=np.zeros((1, 16, 3))
    )
    bound, separated = (
        np.concatenate([scale_helix(1, 0, 400), scale_helix(1, 1, 400) + offset], axis=1)
        for offset in ([7, 0, 0], [20, 0, 0])
    )
    verdict = create_comparison(dimer, bound, separated).verdict
    assert verdict.status == "failed"
    assert "the radius of gyration, the RMSD, contacts" in verdict.reason
