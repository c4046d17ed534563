"""Multipole interactions as derivatives of 1/R, in tables that the kernel and torch both read.

A site is the differential operator Σ c[a] ∂^a. Since ∂zz = −∂xx − ∂yy on a potential, derivatives
with at most one ∂z form a basis. It has 2n + 1 elements of order n, in the rows n² to (n + 1)².
"""

from math import factorial, prod

import numpy as np

from cgplugin.multipoles.tensors import COMPONENTS

_MAX_ORDER = 7  # for the force between two octupoles
_EXPONENTS = [
    (n - y - z, y, z) for n in range(_MAX_ORDER + 1) for z in (0, 1) for y in range(n - z + 1)
]
_AXES = np.eye(3, dtype=int)
ROW_ORDERS = np.sum(_EXPONENTS, axis=1)
MOMENT_ROW_COUNT, FIELD_ROW_COUNT, ROW_COUNT = 4**2, 5**2, len(_EXPONENTS)  # to orders 3, 4 and 7


def _expand_derivative(exponents: np.ndarray) -> np.ndarray:
    """Return the coefficients, shape (ROW_COUNT,), of any derivative in the basis."""
    if exponents.min() < 0:
        return np.zeros(ROW_COUNT)
    if exponents[2] > 1:
        terms = [_expand_derivative(exponents + 2 * (axis - _AXES[2])) for axis in _AXES[:2]]
        return -np.sum(terms, axis=0)
    return 1.0 * (np.arange(ROW_COUNT) == _EXPONENTS.index(tuple(exponents)))


def _build_recurrence(exponents: np.ndarray) -> np.ndarray:
    """Return the coefficients, shape (4, ROW_COUNT), of a derivative of 1/R in lower derivatives.

    The four rows are to be multiplied by x/R², y/R², z/R² and 1/R².
    """
    n, steps = exponents.sum(), list(zip(exponents, _AXES, strict=True))
    once = [(1 - 2 * n) * k * _expand_derivative(exponents - axis) for k, axis in steps]
    twice = sum((1 - n) * k * (k - 1) * _expand_derivative(exponents - 2 * a) for k, a in steps)
    return np.array([*once, twice]) / max(n, 1)


_BASIS = np.array(_EXPONENTS)
_MOMENT_BASIS, _FIELD_BASIS = _BASIS[:MOMENT_ROW_COUNT], _BASIS[:FIELD_ROW_COUNT]
_PACKED_EXPONENTS = np.array([[*map(name.count, "xyz")] for name in COMPONENTS])

# Shape (20, MOMENT_ROW_COUNT). It maps packed moments to the operator's coefficients.
TO_OPERATOR = np.array(
    [_expand_derivative(e)[:MOMENT_ROW_COUNT] / prod(map(factorial, e)) for e in _PACKED_EXPONENTS]
)
# Shape (ROW_COUNT, 4, ROW_COUNT).
RECURRENCE = np.array([_build_recurrence(exponents) for exponents in _BASIS])
# Shape (FIELD_ROW_COUNT, MOMENT_ROW_COUNT, ROW_COUNT). It maps a source's operator and the
# derivatives of 1/R to the derivatives of the potential.
POTENTIAL = np.array(
    [[(-1) ** b.sum() * _expand_derivative(a + b) for b in _MOMENT_BASIS] for a in _FIELD_BASIS]
)
# Shape (3, MOMENT_ROW_COUNT, FIELD_ROW_COUNT). It differentiates an operator along each axis.
GRADIENT = np.array(
    [[_expand_derivative(a + axis)[:FIELD_ROW_COUNT] for a in _MOMENT_BASIS] for axis in _AXES]
)
