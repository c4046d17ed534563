"""Sampling errors, estimated from independent groups of an ensemble's frames."""

import numpy as np

GROUP_COUNT = 4  # of replicas, or of time intervals
MIN_BIN_COUNT, MAX_BIN_COUNT = 20, 60


def choose_bin_count(sample_size: float) -> int:
    """Return the number of histogram bins for `sample_size` frames, by Rice's rule.

    The noise of a JS divergence grows with the number of bins. The minimum resolves a Gaussian in
    bins of 0.4 standard deviations, which lowers the divergence of a shifted one by about 1%.
    """
    return int(np.clip(2 * np.cbrt(sample_size), MIN_BIN_COUNT, MAX_BIN_COUNT))


def estimate_variance(sums: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the variance of the ratio Σ `sums` / Σ `weights`, from its scatter between groups.

    `sums` has shape (groups, ...) and `weights` (groups,). The result has shape (...), and is NaN
    if fewer than two groups hold frames.
    """
    count = np.count_nonzero(weights)
    if count < 2:
        return np.full(sums.shape[1:], np.nan)
    residuals = sums - np.multiply.outer(weights, sums.sum(0) / weights.sum())
    return np.square(residuals).sum(0) * count / (count - 1) / weights.sum() ** 2


def estimate_js_noise(*histograms: np.ndarray) -> float:
    """Return the JS divergence that sampling errors alone are expected to give.

    Each histogram has shape (groups, bins...). For two, this is the divergence between them if they
    sample one distribution; for one, that from its own limit. To second order, the divergence of
    p and q is Σ (p − q)² / (8 m), where m is their mean.
    """
    weights = [counts.reshape(len(counts), -1).sum(1) for counts in histograms]
    variance = sum(map(estimate_variance, histograms, weights))
    mean = np.mean([counts.sum(0) / counts.sum() for counts in histograms], axis=0)
    return float(np.sum(variance / np.maximum(mean, 1e-300)) / 8)


def merge_bins(histogram: np.ndarray, factor: int) -> np.ndarray:
    """Sum every `factor` adjacent bins of `histogram` (groups, bins...), along each bin axis."""
    for axis in range(1, histogram.ndim):
        histogram = np.add.reduceat(histogram, np.arange(0, histogram.shape[axis], factor), axis)
    return histogram
