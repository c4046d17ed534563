"""Equivariant products of traceless tensors, written as lists of sparse terms.

Features are arrays of shape (rows, atoms, channels). A tensor of order l occupies 2l + 1 rows, its
coordinates in `tensors.build_traceless_basis(l)`. The term (c, k, p, q, r) adds
c · x[p] · y[q] · weight[r] to out[k]. All products commute with rotation and reflection.
"""

from collections.abc import Sequence

import numpy as np

from cgplugin.multipoles.tensors import build_traceless_basis

Term = tuple[float, int, int, int, int]
Slot = tuple[int, int]  # a tensor's order and its first row

ROW_ORDERS = np.repeat([1, 2, 3], [3, 5, 7])  # of the rows of an atom's tensor features
DIRECTION_ORDERS = np.repeat([0, 1, 2, 3], [1, 3, 5, 7])  # of a pair's spherical harmonics
SENT_SCALAR_COUNT, SENT_TENSOR_ROW_COUNT, RECEIVED_SCALAR_COUNT = 5, 8, 4
RECEIVED_ROW_COUNT = RECEIVED_SCALAR_COUNT + len(ROW_ORDERS)


def _compute_coupling(first: int, second: int, third: int) -> np.ndarray:
    """Return the unique invariant contraction of three orders, scaled to preserve the variance."""
    half = (first + second + third) // 2
    a, b, c = "abc"[: half - third], "def"[: half - second], "ghi"[: half - first]
    bases = map(build_traceless_basis, (first, second, third))
    coupling = np.einsum(f"k{a}{b},p{a}{c},q{b}{c}->kpq", *bases)
    return coupling * np.sqrt((2 * first + 1) / np.sum(coupling**2))


def _build_terms(paths: Sequence[tuple[Slot, Slot, Slot]]) -> list[Term]:
    """Return the terms of `paths`. A path couples slots of out, x and y, and has one weight row."""
    return [
        (float(value), out[1] + k, x[1] + p, y[1] + q, path)
        for path, (out, x, y) in enumerate(paths)
        for (k, p, q), value in np.ndenumerate(_compute_coupling(out[0], x[0], y[0]))
        if abs(value) > 1e-9
    ]


def _get_slot(order: int, scalar_count: int = 0) -> Slot:
    """Return the slot of `order` in rows that start with scalars. Order 0 is the last of them."""
    return order, scalar_count + order**2 - 1


def differentiate_terms(terms: Sequence[Term], operand: int) -> list[Term]:
    """Return the terms of the gradient with respect to `operand`: 1 (x), 2 (y) or 3 (weight).

    In the result, the gradient with respect to `out` replaces that operand.
    """
    permutation = [0, 1, 2, 3]
    permutation[0], permutation[operand] = operand, 0
    k, p, q, r = permutation
    return [(c, rows[k], rows[p], rows[q], rows[r]) for c, *rows in terms]


# These couple the sent rows with a pair's spherical harmonics to give the received rows.
_MESSAGE_PATHS = [
    *(((0, row), (0, row), _get_slot(0, 1)) for row in (0, 1)),
    *((_get_slot(n, RECEIVED_SCALAR_COUNT), (0, 1 + n), _get_slot(n, 1)) for n in (1, 2, 3)),
    *(((0, 1 + n), _get_slot(n, SENT_SCALAR_COUNT), _get_slot(n, 1)) for n in (1, 2)),
    *(
        (_get_slot(out, RECEIVED_SCALAR_COUNT), _get_slot(x, SENT_SCALAR_COUNT), _get_slot(y, 1))
        for out, x, y in [(1, 1, 0), (2, 2, 0), (2, 1, 1), (1, 2, 1), (1, 1, 2), (3, 2, 1)]
    ),
]
# These couple two sets of tensors of the same atom. The first three paths only scale y.
_PRODUCT_PATHS = [
    (_get_slot(out), _get_slot(x), _get_slot(y))
    for out, x, y in [
        *((n, 0, n) for n in (1, 2, 3)),
        *[(2, 1, 1), (1, 2, 1), (2, 2, 2), (3, 1, 2), (1, 3, 2)],
    ]
]
MESSAGE_TERMS, MESSAGE_PATH_COUNT = _build_terms(_MESSAGE_PATHS), len(_MESSAGE_PATHS)
PRODUCT_TERMS, PRODUCT_PATH_COUNT = _build_terms(_PRODUCT_PATHS), len(_PRODUCT_PATHS)
