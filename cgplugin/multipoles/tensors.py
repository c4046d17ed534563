"""The algebra of symmetric Cartesian tensors of orders 0 to 3, in arrays (N,) + (3,) * order.

A packed row holds the distinct components in alphabetical order: xx xy xz yy yz zz, and so on.
"""

from collections.abc import Collection, Sequence
from functools import cache
from itertools import combinations_with_replacement, permutations, product

import numpy as np

ORDERS = ("charge", "dipole", "quadrupole", "octupole")
UNITS = ("e", "e·Å", "e·Å²", "e·Å³")
# The layout of a packed row of all four orders.
COMPONENTS = ["".join(axes) for n in range(4) for axes in combinations_with_replacement("xyz", n)]
COLUMNS = (slice(0, 1), slice(1, 4), slice(4, 10), slice(10, 20))
ORDER_WIDTHS = tuple(columns.stop - columns.start for columns in COLUMNS)
WIDTH = len(COMPONENTS)


def get_column_mask(orders: Collection[str]) -> np.ndarray:
    """Return a mask, shape (20,), of the packed columns that belong to the named `orders`."""
    return np.repeat([name in orders for name in ORDERS], ORDER_WIDTHS)


def get_component_names(order: int) -> list[str]:
    """Return the names of the packed components of `order`, such as "xy"."""
    return COMPONENTS[COLUMNS[order]]


@cache
def _build_packed_index(order: int) -> np.ndarray:
    """Return the packed index of each component of the flattened full tensor."""
    names = get_component_names(order)
    return np.array([names.index("".join(sorted(axes))) for axes in product("xyz", repeat=order)])


def get_multiplicities(order: int) -> np.ndarray:
    """Return how often each packed component occurs in the full tensor."""
    return np.bincount(_build_packed_index(order))


def pack(tensors: np.ndarray) -> np.ndarray:
    """Return the distinct components of `tensors`, one row per tensor."""
    order = tensors.ndim - 1
    _, first_indices = np.unique(_build_packed_index(order), return_index=True)
    return tensors.reshape(len(tensors), 3**order)[:, first_indices]


def unpack(rows: np.ndarray, order: int) -> np.ndarray:
    """Return the full tensors of `order` from their packed `rows`."""
    return rows[:, _build_packed_index(order)].reshape((len(rows),) + (3,) * order)


def pack_all(by_order: Sequence[np.ndarray]) -> np.ndarray:
    """Return packed rows, shape (N, 20), from the tensors of orders 0 to 3."""
    return np.hstack([pack(tensors) for tensors in by_order])


def unpack_all(rows: np.ndarray) -> list[np.ndarray]:
    """Return the tensors of orders 0 to 3 from packed `rows`, shape (N, 20)."""
    return [unpack(rows[:, columns], order) for order, columns in enumerate(COLUMNS)]


def multiply_outer(tensors: np.ndarray, vectors: np.ndarray, power: int = 1) -> np.ndarray:
    """Return each tensor's outer product with `power` copies of its row of `vectors` (N, 3)."""
    for _ in range(power):
        tensors = np.einsum("n...,na->n...a", tensors, vectors)
    return tensors


def symmetrize(tensors: np.ndarray) -> np.ndarray:
    """Return the mean of each tensor over all permutations of its indices."""
    all_axes = permutations(range(1, tensors.ndim))
    return np.mean([tensors.transpose(0, *axes) for axes in all_axes], axis=0)


def detrace(tensors: np.ndarray) -> np.ndarray:
    """Return the traceless part. Unlike PIL-Net's equation S5, this commutes with rotation."""
    order = tensors.ndim - 1
    if order < 2:
        return tensors
    trace = np.trace(tensors, axis1=1, axis2=2)
    return tensors - {2: 1 / 3, 3: 3 / 5}[order] * symmetrize(np.multiply.outer(trace, np.eye(3)))


def rotate(tensors: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return the tensors of a body after each of its points r has moved to `matrix @ r`.

    `matrix` is a rotation or a reflection, of shape (3, 3), or (N, 3, 3) for one per tensor.
    """
    matrices = np.broadcast_to(matrix, (len(tensors), 3, 3))
    for _ in range(tensors.ndim - 1):
        tensors = np.einsum("nab,nb...->n...a", matrices, tensors)
    return tensors


@cache
def build_traceless_basis(order: int) -> np.ndarray:
    """Return 2·order + 1 orthonormal traceless tensors. Stored weights depend on this choice."""
    names = get_component_names(order)
    monomials = np.eye(len(names))[[name.count("z") < 2 for name in names]]
    basis: list[np.ndarray] = []
    for tensor in detrace(unpack(monomials, order)):
        remainder = tensor - sum(np.sum(tensor * other) * other for other in basis)
        basis.append(remainder / np.sqrt(np.sum(remainder**2)))
    return np.array(basis)
