"""Statistics of weighted samples, and distances between distributions."""

import numpy as np


def compute_effective_sample_size(weights: np.ndarray) -> float:
    """Return Kish's effective sample size, which ignores correlation between the samples."""
    return float(weights.sum() ** 2 / np.square(weights).sum())


def temper_weights(weights: np.ndarray, min_size: float) -> np.ndarray:
    """Raise `weights` to the power 0.8 until their effective sample size is at least `min_size`."""
    while compute_effective_sample_size(weights) < min(min_size, 0.99 * np.count_nonzero(weights)):
        weights = weights**0.8
    return weights


def resample_indices(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` indices in random order, by systematic (low-variance) resampling."""
    quantiles = (np.arange(count) + rng.random()) / count
    cumulative = np.cumsum(weights, dtype=float)
    return rng.permutation(np.searchsorted(cumulative, quantiles * cumulative[-1]))


def compute_angle_histogram(
    angles: np.ndarray, weights: np.ndarray | None, bins: int = 60
) -> np.ndarray:
    """Return the histogram of `angles` (frames, D), with `bins` bins over [−π, π] on each axis."""
    bin_indices = np.minimum(((angles + np.pi) * (bins / (2 * np.pi))).astype(int), bins - 1)
    shape = (bins,) * angles.shape[1]
    flat_indices = np.ravel_multi_index(tuple(bin_indices.T), shape)
    return np.bincount(flat_indices, weights, int(np.prod(shape))).reshape(shape).astype(float)


def compute_js_divergence(first: np.ndarray, second: np.ndarray) -> float:
    """Return the Jensen–Shannon divergence of two histograms in nats, without a square root."""
    p, q = (counts / max(counts.sum(), 1e-300) + 1e-10 for counts in (first, second))
    mean = (p + q) / 2
    return float((p * np.log(p / mean) + q * np.log(q / mean)).sum() / 2)


def compute_circular_moments(
    angles: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the circular mean and standard deviation (M,) of `angles` (frames, M), in radians."""
    resultant = weights @ np.exp(1j * angles) / weights.sum()
    return np.angle(resultant), np.sqrt(-2 * np.log(np.abs(resultant).clip(1e-12, 1 - 1e-12)))
