"""The verdict's statistics, on samples whose true distributions are known."""

from dataclasses import replace

import numpy as np
import pytest
from models import create_chain_mapping

from cgplugin.cg.mapping import Mapping
from cgplugin.numerics.statistics import compute_angle_histogram, compute_js_divergence
from cgplugin.reports.assessment import (
    assess_model,
    compare_histograms,
    compare_radial_distributions,
)
from cgplugin.reports.ensemble import Coordinates
from cgplugin.reports.observables import ObservableAccumulator, ObservableSpec
from cgplugin.reports.sampling import GROUP_COUNT, estimate_js_noise, estimate_variance

BASIN_CENTERS = np.array([[-1.4, 2.6], [-1.3, -0.5], [1.0, 0.6]])
POPULATIONS = [0.57, 0.40, 0.03]


def sample_surface(rng, frame_count, populations=POPULATIONS, dwell_frames=1):
    """Return histograms (groups, 60, 60) of frames that stay `dwell_frames` in each basin."""
    basins = rng.choice(3, frame_count // dwell_frames, p=populations).repeat(dwell_frames)
    angles = (rng.normal(BASIN_CENTERS[basins], 0.35) + np.pi) % (2 * np.pi) - np.pi
    return np.array(
        [compute_angle_histogram(group, None) for group in np.array_split(angles, GROUP_COUNT)]
    )


def test_the_variance_of_equal_groups_is_that_of_their_mean():
    values = np.array([1.0, 2.0, 4.0, 9.0])
    assert estimate_variance(5 * values, np.full(4, 5)) == pytest.approx(values.var(ddof=1) / 4)
    assert np.isnan(estimate_variance(np.array([3.0, 0]), np.array([1, 0])))


@pytest.mark.parametrize("frame_count", [200, 2_000, 20_000])
def test_the_noise_estimate_is_the_divergence_of_two_samples_of_one_distribution(frame_count):
    rng = np.random.default_rng(0)
    first, second = sample_surface(rng, frame_count), sample_surface(rng, frame_count)
    ratio = compute_js_divergence(first.sum(0), second.sum(0)) / estimate_js_noise(first, second)
    assert 0.9 < ratio < 2 * np.log(2)  # the limit for histograms that share no bin


@pytest.mark.parametrize(("frame_count", "dwell_frames"), [(40, 1), (400, 1), (4_000, 100)])
def test_an_exact_model_is_rarely_failed_for_few_or_correlated_frames(frame_count, dwell_frames):
    rng = np.random.default_rng(0)
    deviations = [
        compare_histograms(
            "", *(sample_surface(rng, frame_count, dwell_frames=dwell_frames) for _ in range(2))
        )
        for _ in range(100)
    ]
    assert sum(deviation.is_excessive for deviation in deviations) <= 3
    if frame_count == 40:
        assert not any(deviation.is_acceptable for deviation in deviations)


def test_an_exact_model_passes_and_a_wrong_one_fails_even_on_few_frames():
    rng = np.random.default_rng(0)
    for _ in range(20):
        reference = sample_surface(rng, 20_000, dwell_frames=50)
        exact = sample_surface(rng, 20_000, dwell_frames=50)
        assert compare_histograms("", exact, reference).is_acceptable
        wrong = sample_surface(rng, 200, [0.1, 0.07, 0.83])  # a true JS divergence of 0.39
        assert compare_histograms("", wrong, reference).is_excessive


def create_spec():
    mapping, empty = create_chain_mapping([6, 6]), np.empty((0, 4), int)
    coordinates = Coordinates(
        beads={"bonds": np.array([[0, 1]]), "angles": empty[:, :3], "dihedrals": empty},
        ranges={"bonds": np.array([[1.0], [2.0]])}
        | dict.fromkeys(("angles", "dihedrals"), np.empty((2, 0))),
        backbone={},
        max_bond_lengths=np.array([2.0]),
        stereocenters=empty,
        mean_improper_sines=np.empty(0),
    )
    return ObservableSpec(mapping, coordinates, empty, None, [], 0.0)


def create_ensemble(length, frame_count=4_000, group_count=GROUP_COUNT, seed=0):
    """Return the ensemble of one bond of this mean length, with a standard deviation of 0.1 Å."""
    ensemble = ObservableAccumulator(create_spec(), create_chain_mapping([6, 6]))
    positions = np.zeros((frame_count, 2, 3))
    positions[:, 1, 0] = np.random.default_rng(seed).normal(length, 0.1, frame_count)
    for group, frames in enumerate(np.array_split(positions, group_count)):
        ensemble.add_frames(frames, None, group, group)
    return ensemble


@pytest.mark.parametrize(
    ("model", "prior_length", "status", "reason"),
    [
        ({"length": 1.5}, 1.6, "passed", "close to its reference"),
        ({"length": 1.51}, 1.5, "passed", "close to its reference"),
        ({"length": 1.6}, 1.7, "failed", "differs from its reference in bonds"),
        ({"length": 1.555}, 1.6, "passed", "close to its reference"),
        ({"length": 1.555}, 1.5, "failed", "worse than its prior"),
        ({"length": 2.5}, 2.6, "failed", "did not stay intact"),
        ({"length": 1.5, "frame_count": 12}, 1.6, "unchecked", "12 effective frames"),
        ({"length": 1.7, "frame_count": 12}, 1.6, "unchecked", "12 effective frames"),
        ({"length": 1.7, "frame_count": 120}, 1.6, "failed", "differs from its reference"),
        ({"length": 2.5, "frame_count": 12}, 1.6, "failed", "did not stay intact"),
        ({"length": 1.5, "frame_count": 120}, 1.6, "unchecked", "too short to judge bonds"),
        ({"length": 1.5, "group_count": 1}, 1.6, "unchecked", "noise unknown"),
    ],
)
def test_verdicts_on_a_shifted_bond(model, prior_length, status, reason, alanine):
    """A shift of z standard deviations gives a JS divergence of about z² / 8."""
    verdict = assess_model(
        {
            "Reference": create_ensemble(1.5, seed=1),
            "Model": create_ensemble(**model),
            "Prior alone": create_ensemble(prior_length, seed=2),
        }
    )
    assert verdict.status == status
    assert reason in verdict.reason
    assessed = replace(alanine, verdict=verdict)
    assert type(alanine).from_stored(assessed.to_stored()).verdict == verdict
    assert assessed.compute_digest() == alanine.to_stored().compute_digest()


def test_clustering_fails_the_radial_distribution_and_an_ideal_gas_does_not():
    spec = replace(create_spec(), radial_types=["C"], radial_cutoff=4.0)
    mapping = Mapping.concatenate([create_chain_mapping([6, 6])] * 100)
    rng = np.random.default_rng(0)

    def create_gas(extent):
        ensemble = ObservableAccumulator(spec, mapping)
        for group in range(GROUP_COUNT):
            positions = extent * rng.random((100, 100, 1, 3)) + [[0, 0, 0], [1.5, 0, 0]]
            ensemble.add_frames(positions.reshape(100, -1, 3), 8.0 * np.eye(3), group, group)
        return ensemble

    reference = create_gas(8.0)
    (ideal,) = compare_radial_distributions(create_gas(8.0), reference)
    (clustered,) = compare_radial_distributions(create_gas(3.0), reference)
    assert not ideal.is_excessive
    assert clustered.is_excessive
