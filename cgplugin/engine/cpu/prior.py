"""The energy and forces of tabulated distances, angles and dihedrals, and of screened charges."""

import math

import numpy as np

from cgplugin.cg.prior import SWITCH_SIN2_THRESHOLD
from cgplugin.engine.cpu.packing import PackedPrior, ThreadPartition
from cgplugin.jit.compiler import inlined, kernel
from cgplugin.numerics.vector3 import (
    Vector3,
    accumulate_force,
    combine_vectors,
    compute_displacement,
    cross,
    dot,
)

_EPSILON = 1e-24  # prevents division by zero for coincident or collinear beads


@kernel
def add_prior(prior: PackedPrior, partition: ThreadPartition, positions: np.ndarray) -> None:
    """Add the listed terms at `positions` (rows, 3), whose molecules are unwrapped.

    The energy of a term is counted by the partition that contains its first bead.
    """
    energies, forces = partition.energies, partition.forces
    bead_count = len(positions) // len(energies)
    for term in prior.terms:
        table, grid = prior.coefficients[term[4]], prior.grids[term[4]]
        is_counted = partition.row_start <= term[0] < partition.row_stop
        # Replicas are the inner loop: they are independent, so the processor pipelines them.
        for replica in range(len(energies)):
            offset = replica * bead_count
            i, j, k, m = offset + term[0], offset + term[1], offset + term[2], offset + term[3]
            if term[2] < 0:
                energy = _add_distance(table, grid, positions, forces, i, j)
            elif term[3] < 0:
                energy = _add_angle(table, grid, positions, forces, i, j, k)
            else:
                energy = _add_dihedral(table, grid, positions, forces, i, j, k, m)
            energies[replica] += is_counted * energy
    for pair in prior.charged_pairs:
        is_counted = partition.row_start <= pair[0] < partition.row_stop
        for replica in range(len(energies)):
            i, j = replica * bead_count + int(pair[0]), replica * bead_count + int(pair[1])
            vector = compute_displacement(positions, i, j)
            length = np.sqrt(dot(vector, vector) + _EPSILON)
            energy = pair[2] * math.exp(-prior.inverse_debye_length * length) / length
            scale = -energy * (prior.inverse_debye_length + 1 / length) / length
            accumulate_force(forces, i, j, vector, scale)
            energies[replica] += is_counted * energy


@inlined
def evaluate_spline(table: np.ndarray, grid: np.ndarray, coordinate: float) -> tuple[float, float]:
    """Return the value and the derivative. The first and last intervals are extrapolated."""
    scaled = (coordinate - grid[0]) * grid[1]
    interval = np.uintp(min(scaled, len(table) - 1.0) if scaled > 0 else 0.0)  # NaN gives 0
    t, c = scaled - interval, table[interval]
    value = c[0] + t * (c[1] + t * (c[2] + t * c[3]))
    return value, (c[1] + t * (2 * c[2] + 3 * t * c[3])) * grid[1]


@inlined
def _add_distance(
    table: np.ndarray, grid: np.ndarray, positions: np.ndarray, forces: np.ndarray, i: int, j: int
) -> float:
    bond = compute_displacement(positions, i, j)
    length = np.sqrt(dot(bond, bond) + _EPSILON)
    energy, derivative = evaluate_spline(table, grid, length)
    if derivative != 0:
        accumulate_force(forces, i, j, bond, derivative / length)
    return energy


@inlined
def _add_angle(
    table: np.ndarray,
    grid: np.ndarray,
    positions: np.ndarray,
    forces: np.ndarray,
    i: int,
    j: int,
    k: int,
) -> float:
    a, b = compute_displacement(positions, j, i), compute_displacement(positions, j, k)
    cosine, grad_a, grad_b = _compute_cosine(a, b)
    energy, derivative = evaluate_spline(table, grid, cosine)
    accumulate_force(forces, j, i, grad_a, derivative)
    accumulate_force(forces, j, k, grad_b, derivative)
    return energy


@inlined
def _compute_cosine(a: Vector3, b: Vector3) -> tuple[float, Vector3, Vector3]:
    """Return the cosine between `a` and `b`, and its gradient with respect to each."""
    inverse_aa, inverse_bb = 1 / (dot(a, a) + _EPSILON), 1 / (dot(b, b) + _EPSILON)
    inverse_ab = np.sqrt(inverse_aa * inverse_bb)
    cosine = dot(a, b) * inverse_ab
    grad_a = combine_vectors(inverse_ab, b, -cosine * inverse_aa, a)
    return cosine, grad_a, combine_vectors(inverse_ab, a, -cosine * inverse_bb, b)


@kernel
def _compute_switching_factor(a: Vector3, b: Vector3) -> tuple[float, Vector3, Vector3]:
    """Return the factor that switches a dihedral off for collinear bonds, and its two gradients."""
    cosine, grad_a, grad_b = _compute_cosine(a, b)
    x = min(1.0, (1 - cosine * cosine) / SWITCH_SIN2_THRESHOLD)
    derivative = -4 * (1 - x) * cosine / SWITCH_SIN2_THRESHOLD
    grad_a = combine_vectors(derivative, grad_a, 0.0, a)
    return x * (2 - x), grad_a, combine_vectors(derivative, grad_b, 0.0, b)


@inlined
def _add_dihedral(
    table: np.ndarray,
    grid: np.ndarray,
    positions: np.ndarray,
    forces: np.ndarray,
    i: int,
    j: int,
    k: int,
    m: int,
) -> float:
    """Add the forces and return the energy, for bonds b1, b2, b3 and plane normals n1, n2."""
    b1, b2 = compute_displacement(positions, i, j), compute_displacement(positions, j, k)
    b3 = compute_displacement(positions, k, m)
    n1, n2 = cross(b1, b2), cross(b2, b3)
    length = np.sqrt(dot(b2, b2) + _EPSILON)
    energy, derivative = evaluate_spline(table, grid, math.atan2(length * dot(b1, n2), dot(n1, n2)))
    threshold = SWITCH_SIN2_THRESHOLD * length * length
    if dot(n1, n1) < threshold * dot(b1, b1) or dot(n2, n2) < threshold * dot(b3, b3):
        switch1, grad1_b1, grad1_b2 = _compute_switching_factor(b1, b2)
        switch2, grad2_b2, grad2_b3 = _compute_switching_factor(b2, b3)
        accumulate_force(forces, i, j, grad1_b1, switch2 * energy)
        accumulate_force(
            forces, j, k, combine_vectors(switch2, grad1_b2, switch1, grad2_b2), energy
        )
        accumulate_force(forces, k, m, grad2_b3, switch1 * energy)
        energy, derivative = switch1 * switch2 * energy, switch1 * switch2 * derivative
    scale1, scale2 = derivative / (dot(n1, n1) + _EPSILON), derivative / (dot(n2, n2) + _EPSILON)
    accumulate_force(forces, i, j, n1, scale1 * length)
    accumulate_force(forces, k, m, n2, scale2 * length)
    grad_b2 = combine_vectors(scale1 * dot(b1, b2), n1, scale2 * dot(b3, b2), n2)
    accumulate_force(forces, j, k, grad_b2, -1 / length)
    return energy
