"""MMFF94 and OBC energies and forces, in nm, kJ/mol and radians.

OpenMM's custom forces can express these terms, but take several times as long for a small molecule.
Each term is a row of atom indices and parameters, in the layout that `MMFFParameters` documents.
"""

import math

import numpy as np

from cgplugin.jit.compiler import entry_point, inlined, kernel
from cgplugin.numerics.vector3 import (
    Vector3,
    accumulate_force,
    combine_vectors,
    compute_displacement,
    cross,
    dot,
)

CHARGE_BUFFER = 0.005  # nm
_CUBIC_STRETCH = -20.0  # 1/nm
_CUBIC_BEND = -0.4  # 1/rad
_MIN_SQUARED_SINE = 1e-16
# The constants of OpenMM's GBSAOBCForce.
_RADIUS_OFFSET, _PROBE_RADIUS = 0.009, 0.14
_SURFACE_ENERGY = 4 * math.pi * 2.25936
SOLVENT_PERMITTIVITY = 78.3
_SOLVATION_FACTOR = -138.93545764438198 * (1 - 1 / SOLVENT_PERMITTIVITY)


@inlined
def _compute_cosine(a: Vector3, b: Vector3) -> tuple[float, Vector3, Vector3]:
    """Return the cosine of the angle between `a` and `b`, and its gradients by both."""
    a_squared, b_squared = dot(a, a), dot(b, b)
    scale = 1 / math.sqrt(a_squared * b_squared)
    cosine = dot(a, b) * scale
    return (
        min(1.0, max(-1.0, cosine)),
        combine_vectors(scale, b, -cosine / a_squared, a),
        combine_vectors(scale, a, -cosine / b_squared, b),
    )


@inlined
def _compute_sine(cosine: float) -> float:
    return math.sqrt(max(1 - cosine * cosine, _MIN_SQUARED_SINE))


@kernel
def _add_bonds(positions: np.ndarray, forces: np.ndarray, terms: np.ndarray) -> float:
    energy = 0.0
    for row in terms:
        i, j, stiffness = int(row[0]), int(row[1]), row[2]
        vector = compute_displacement(positions, i, j)
        length = math.sqrt(dot(vector, vector))
        stretch = length - row[3]
        cubic = _CUBIC_STRETCH * stretch
        energy += 0.5 * stiffness * stretch * stretch * (1 + cubic * (1 + 7 / 12 * cubic))
        slope = stiffness * stretch * (1 + cubic * (1.5 + 7 / 6 * cubic))
        accumulate_force(forces, i, j, vector, slope / length)
    return energy


@kernel
def _add_angles(positions: np.ndarray, forces: np.ndarray, terms: np.ndarray) -> float:
    energy = 0.0
    for row in terms:
        i, j, k, stiffness = int(row[0]), int(row[1]), int(row[2]), row[3]
        first, second = compute_displacement(positions, j, i), compute_displacement(positions, j, k)
        cosine, first_gradient, second_gradient = _compute_cosine(first, second)
        if row[5]:
            energy += stiffness * (1 + cosine)
            slope = stiffness
        else:
            first_length = math.sqrt(dot(first, first))
            second_length = math.sqrt(dot(second, second))
            bend = math.acos(cosine) - row[4]
            coupling = row[6] * (first_length - row[8]) + row[7] * (second_length - row[9])
            energy += bend * (0.5 * stiffness * bend * (1 + _CUBIC_BEND * bend) + coupling)
            torque = stiffness * bend * (1 + 1.5 * _CUBIC_BEND * bend) + coupling
            slope = -torque / _compute_sine(cosine)
            accumulate_force(forces, j, i, first, bend * row[6] / first_length)
            accumulate_force(forces, j, k, second, bend * row[7] / second_length)
        accumulate_force(forces, j, i, first_gradient, slope)
        accumulate_force(forces, j, k, second_gradient, slope)
    return energy


@kernel
def _add_out_of_plane(positions: np.ndarray, forces: np.ndarray, terms: np.ndarray) -> float:
    energy = 0.0
    for row in terms:
        i, j, k, apex = int(row[0]), int(row[1]), int(row[2]), int(row[3])
        first, second = compute_displacement(positions, j, i), compute_displacement(positions, j, k)
        cosine, normal_gradient, apex_gradient = _compute_cosine(
            cross(first, second), compute_displacement(positions, j, apex)
        )
        wilson_angle = math.asin(cosine)
        energy += 0.5 * row[4] * wilson_angle * wilson_angle
        slope = row[4] * wilson_angle / _compute_sine(cosine)
        accumulate_force(forces, j, i, cross(second, normal_gradient), slope)
        accumulate_force(forces, j, k, cross(normal_gradient, first), slope)
        accumulate_force(forces, j, apex, apex_gradient, slope)
    return energy


@kernel
def _add_torsions(positions: np.ndarray, forces: np.ndarray, terms: np.ndarray) -> float:
    energy = 0.0
    for row in terms:
        i, j, k, m = int(row[0]), int(row[1]), int(row[2]), int(row[3])
        first, last = compute_displacement(positions, i, j), compute_displacement(positions, k, m)
        axis = compute_displacement(positions, j, k)
        cosine, first_gradient, last_gradient = _compute_cosine(
            cross(first, axis), cross(axis, last)
        )
        v1, v2, v3, square = row[4], row[5], row[6], cosine * cosine
        energy += 0.5 * (v1 * (1 + cosine) + v3 * (1 + cosine * (4 * square - 3)))
        energy += v2 * (1 - square)
        slope = 0.5 * v1 - 2 * v2 * cosine + v3 * (6 * square - 1.5)
        axis_gradient = combine_vectors(
            1.0, cross(first_gradient, first), 1.0, cross(last, last_gradient)
        )
        accumulate_force(forces, i, j, cross(axis, first_gradient), slope)
        accumulate_force(forces, j, k, axis_gradient, slope)
        accumulate_force(forces, k, m, cross(last_gradient, axis), slope)
    return energy


@kernel
def _add_pairs(positions: np.ndarray, forces: np.ndarray, terms: np.ndarray) -> float:
    energy = 0.0
    for row in terms:
        i, j, inverse_radius = int(row[0]), int(row[1]), 1 / row[2]
        vector = compute_displacement(positions, i, j)
        distance = math.sqrt(dot(vector, vector))
        ratio = distance * inverse_radius
        ratio6 = ratio**6
        repulsion, attraction = 1.07 / (ratio + 0.07), 1.12 / (ratio6 * ratio + 0.12)
        prefactor, inverse = row[3] * repulsion**7, 1 / (distance + CHARGE_BUFFER)
        energy += prefactor * (attraction - 2) + row[4] * inverse
        decay = repulsion * (attraction - 2) / 1.07 + attraction * attraction * ratio6 / 1.12
        slope = -7 * prefactor * decay * inverse_radius - row[4] * inverse * inverse
        accumulate_force(forces, i, j, vector, slope / distance)
    return energy


@inlined
def _compute_descreening(distance: float, radius: float, other: float) -> tuple[float, float]:
    """Return twice the descreening integral of a sphere of radius `other`, and its derivative."""
    if radius >= distance + other:
        return 0.0, 0.0
    lower, upper = 1 / max(radius, abs(distance - other)), 1 / (distance + other)
    inverse = 1 / distance
    squares = 0.25 * (lower * lower - upper * upper)
    logarithm = 0.5 * inverse * math.log(upper / lower)
    integral = lower - upper + (other * other * inverse - distance) * squares + logarithm
    if radius < other - distance:
        integral += 2 * (1 / radius - lower)
    return integral, -(1 + (other * inverse) ** 2) * squares - logarithm * inverse


@kernel
def _add_solvent(
    positions: np.ndarray, forces: np.ndarray, atoms: np.ndarray, workspace: np.ndarray
) -> float:
    count, energy = len(atoms), 0.0
    integrals, born_radii, radius_slopes = workspace[0], workspace[1], workspace[2]
    energy_slopes, integral_slopes = workspace[3], workspace[4:]
    integrals[:] = 0.0
    for i in range(count):
        radius = atoms[i, 1] - _RADIUS_OFFSET
        for j in range(i + 1, count):
            vector, other = compute_displacement(positions, i, j), atoms[j, 1] - _RADIUS_OFFSET
            distance = math.sqrt(dot(vector, vector))
            first, first_slope = _compute_descreening(distance, radius, other * atoms[j, 2])
            second, second_slope = _compute_descreening(distance, other, radius * atoms[i, 2])
            integrals[i] += first
            integrals[j] += second
            integral_slopes[i, j] = first_slope / distance
            integral_slopes[j, i] = second_slope / distance
        psi = 0.5 * radius * integrals[i]
        tanh = math.tanh(psi * (1 + psi * (4.85 * psi - 0.8)))
        born_radii[i] = born = 1 / (1 / radius - tanh / atoms[i, 1])
        tanh_slope = (1 - tanh * tanh) * (1 + psi * (14.55 * psi - 1.6))
        radius_slopes[i] = born * born * tanh_slope * 0.5 * radius / atoms[i, 1]
        surface = _SURFACE_ENERGY * (atoms[i, 1] + _PROBE_RADIUS) ** 2 * (atoms[i, 1] / born) ** 6
        self_energy = 0.5 * _SOLVATION_FACTOR * atoms[i, 0] ** 2 / born
        energy += surface + self_energy
        energy_slopes[i] = -(6 * surface + self_energy) / born
    for i in range(count):
        for j in range(i + 1, count):
            charges = atoms[i, 0] * atoms[j, 0]
            if charges == 0:  # as in MMFF94's alkyl groups
                continue
            vector, radii = compute_displacement(positions, i, j), born_radii[i] * born_radii[j]
            square = dot(vector, vector)
            exponent = 0.25 * square / radii
            gaussian = math.exp(-exponent)
            inverse = 1 / (square + radii * gaussian)
            pair_energy = _SOLVATION_FACTOR * charges * math.sqrt(inverse)
            energy += pair_energy
            accumulate_force(forces, i, j, vector, pair_energy * inverse * (0.25 * gaussian - 1))
            slope = -0.5 * pair_energy * inverse * gaussian * (1 + exponent)
            energy_slopes[i] += slope * born_radii[j]
            energy_slopes[j] += slope * born_radii[i]
        energy_slopes[i] *= radius_slopes[i]  # now the derivative by the atom's integral
    for i in range(count):
        for j in range(i + 1, count):
            slope = energy_slopes[i] * integral_slopes[i, j]
            slope += energy_slopes[j] * integral_slopes[j, i]
            accumulate_force(forces, i, j, compute_displacement(positions, i, j), slope)
    return energy


@entry_point
def compute_energy(
    positions: np.ndarray,
    forces: np.ndarray,
    bonds: np.ndarray,
    angles: np.ndarray,
    out_of_plane: np.ndarray,
    torsions: np.ndarray,
    pairs: np.ndarray,
    solvated_atoms: np.ndarray,
    workspace: np.ndarray,
) -> float:
    """Return the energy at `positions` (N, 3), and overwrite `forces` (N, 3).

    `solvated_atoms` (M, 3) has each atom's charge, OBC radius and OBC scale, with M = N, or M = 0
    without implicit solvent. `workspace` has the shape (M + 4, M).
    """
    forces[:] = 0.0
    return (
        _add_bonds(positions, forces, bonds)
        + _add_angles(positions, forces, angles)
        + _add_out_of_plane(positions, forces, out_of_plane)
        + _add_torsions(positions, forces, torsions)
        + _add_pairs(positions, forces, pairs)
        + _add_solvent(positions, forces, solvated_atoms, workspace)
    )
