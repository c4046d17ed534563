"""Cubic spline tables. Each interval has a polynomial in its local coordinate t ∈ [0, 1]."""

from collections.abc import Callable

import numpy as np

Function = Callable[[np.ndarray], np.ndarray]


def tabulate_hermite(
    function: Function, low: float, high: float, interval_count: int
) -> np.ndarray:
    """Return coefficients (intervals, 4, ...) that match the value and derivative at the knots.

    The constant coefficient comes first.
    """
    knots = np.linspace(low, high, interval_count + 1)
    shift = 1e-4 * (high - low) / interval_count
    values = function(knots)
    derivatives = (function(knots + shift) - function(knots - shift)) / 2e-4
    delta, start, end = np.diff(values, axis=0), derivatives[:-1], derivatives[1:]
    return np.stack([values[:-1], start, 3 * delta - 2 * start - end, start + end - 2 * delta], 1)


def tabulate_with_harmonic_extrapolation(
    function: Function, low: float, high: float, interval_count: int, stiffness: tuple[float, float]
) -> tuple[np.ndarray, tuple[float, float]]:
    """Return a table and its range. Its first and last intervals are parabolas with `stiffness`.

    Evaluation extrapolates those two intervals, so there is a restoring force outside the range.
    """
    inner = tabulate_hermite(function, low, high, interval_count - 2)
    width = (high - low) / (interval_count - 2)
    left, right = (0.5 * curvature * width**2 for curvature in stiffness)
    value, derivative = inner[0, :2]
    first = [value - derivative + left, derivative - 2 * left, left, 0]
    last = [inner[-1].sum(), inner[-1] @ np.arange(4), right, 0]
    return np.vstack([first, inner, last]), (low - width, high + width)
