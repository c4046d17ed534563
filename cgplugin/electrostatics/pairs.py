"""The Coulomb energy of point multipoles, through octupole–octupole terms and with no cutoff."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cgplugin.chemistry.structure import Structure
from cgplugin.electrostatics.engine import derivatives, kernel
from cgplugin.errors import InputError
from cgplugin.jit.simd import LANES, allocate_aligned
from cgplugin.numerics.graphs import compute_bond_distances, group_indices_by_label
from cgplugin.units import COULOMB

# The factors for atoms of one fragment that are 1, 2, … bonds apart. The last applies beyond too.
AMOEBA_SCALES = (0.0, 0.0, 0.4, 0.8, 1.0)


class PairScales(NamedTuple):
    """The scale factor of each pair of atoms. Between fragments it is 1."""

    fragments: np.ndarray  # (N,)
    distant_factor: float  # for the pairs within a fragment that are not listed below
    # A sparse matrix in CSR form, which includes the diagonal.
    row_starts: np.ndarray  # (N + 1,)
    partners: np.ndarray
    factors: np.ndarray

    @classmethod
    def from_structure(
        cls, structure: Structure, scales: Sequence[float] = AMOEBA_SCALES
    ) -> PairScales:
        """Return the factors of `structure`, given `scales` for atoms 1, 2, … bonds apart."""
        factors = np.array([0.0, *check_scales(scales)])
        distances = compute_bond_distances(len(structure), structure.bonds, len(scales) - 1)
        row_starts, partners = distances.indptr.astype(int), distances.indices.astype(int)
        return cls(structure.fragments, factors[-1], row_starts, partners, factors[distances.data])

    def to_dense(self) -> np.ndarray:
        """Return the factors as a matrix of shape (N, N)."""
        matrix = np.where(self.fragments[:, None] == self.fragments, self.distant_factor, 1.0)
        rows = np.repeat(np.arange(len(matrix)), np.diff(self.row_starts))
        matrix[rows, self.partners] = self.factors
        return matrix


def check_scales(scales: Sequence[float]) -> tuple[float, ...]:
    """Return `scales` as a tuple. Raise `InputError` unless it has factors between 0 and 1."""
    factors = np.asarray(scales, dtype=float)
    if factors.ndim != 1 or not len(factors) or not ((factors >= 0) & (factors <= 1)).all():
        raise InputError(
            "scales must be factors from 0 to 1 for atoms 1, 2, … bonds apart, such as "
            f"{AMOEBA_SCALES}, got {scales}"
        )
    return tuple(factors.tolist())


class PairEnergy(NamedTuple):
    """The energy of a set of multipoles, and its partial derivatives."""

    energy: float  # eV
    grad_positions: np.ndarray  # (N, 3) in eV/Å, with the moments fixed in the laboratory frame
    grad_moments: np.ndarray  # (N, 20), with respect to the packed moments


@dataclass(frozen=True, eq=False)
class Decomposition:
    """The terms of the energy in eV. Each matrix is upper triangular and sums to the energy."""

    by_order: np.ndarray  # (4, 4); [0, 2] is the charge–quadrupole term
    by_fragment: np.ndarray  # (F, F); the diagonal holds the energy within each fragment
    fragments: np.ndarray  # (N,), each atom's fragment

    @property
    def energy(self) -> float:
        """The total energy in eV."""
        return float(self.by_order.sum())

    @property
    def between_fragments(self) -> float:
        """The interaction energy of all pairs of fragments, in eV."""
        return float(np.triu(self.by_fragment, 1).sum())


def compute_pair_energy(
    positions: np.ndarray, moments: np.ndarray, scales: PairScales
) -> PairEnergy:
    """Return the energy of packed `moments` (N, 20) at `positions` (N, 3) in Å, with gradients."""
    operators = moments @ derivatives.TO_OPERATOR
    potentials = _compute_potentials(positions, operators, np.arange(len(positions)), scales)
    grad_operators = potentials[:, : derivatives.MOMENT_ROW_COUNT]
    return PairEnergy(
        float(np.sum(operators * grad_operators)) / 2,
        np.einsum("xnf,nf->nx", operators @ derivatives.GRADIENT, potentials),
        grad_operators @ derivatives.TO_OPERATOR.T,
    )


def decompose_energy(
    positions: np.ndarray, moments: np.ndarray, scales: PairScales
) -> Decomposition:
    """Return the energy of `compute_pair_energy` by pair of orders and by pair of fragments."""
    operators, fragments = moments @ derivatives.TO_OPERATOR, scales.fragments
    orders, atoms = derivatives.ROW_ORDERS[: operators.shape[1]], np.arange(len(positions))

    def compute_terms(source_operators: np.ndarray, sources: np.ndarray) -> np.ndarray:
        potentials = _compute_potentials(positions, source_operators, sources, scales)
        return operators * potentials[:, : len(orders)] / 2

    by_order = [
        np.bincount(orders, compute_terms(operators * (orders == order), atoms).sum(0))
        for order in range(4)
    ]
    by_fragment = [
        np.bincount(fragments, compute_terms(operators, sources).sum(1))
        for sources in group_indices_by_label(fragments)
    ]
    return Decomposition(_to_upper_triangle(by_order), _to_upper_triangle(by_fragment), fragments)


def _to_upper_triangle(rows: Sequence[np.ndarray]) -> np.ndarray:
    return np.triu(rows) + np.tril(rows, -1).T


def _compute_potentials(
    positions: np.ndarray, operators: np.ndarray, sources: np.ndarray, scales: PairScales
) -> np.ndarray:
    """Return the potential of `sources` and its derivatives, shape (N, FIELD_ROW_COUNT)."""
    width = len(positions) + -len(positions) % LANES
    sites, out = (
        allocate_aligned((n, width), dtype=float) for n in (3, derivatives.FIELD_ROW_COUNT)
    )
    sites[:, : len(positions)] = positions.T
    scratch = kernel.allocate_scratch(width)
    kernel.add_potentials(out, sites, operators, sources, tuple(scales), scratch)
    return COULOMB * out.T[: len(positions)]
