"""The prior's bonded terms, pair tables and screened charges, and the sum of all forces.

One kernel writes the forces of each bonded term to a buffer, and each bead then gathers its own.
"""

import math

import numpy as np
import torch
import triton
import triton.language as tl

from cgplugin.cg.forcefield import ForceField
from cgplugin.cg.prior import INTERVAL_COUNT, SWITCH_SIN2_THRESHOLD
from cgplugin.engine.cpu.packing import pack_prior
from cgplugin.engine.gpu.neighbors import NeighborList
from cgplugin.engine.gpu.primitives import (
    add_scaled,
    allocate_zeros,
    compute_displacement,
    cross,
    dot,
    get_tile_rows,
    kernel,
    load_masked_vector,
    load_vector,
    scale_vector,
    store_vector,
    upload_array,
)

_EPSILON = tl.constexpr(1e-18)  # prevents division by zero for coincident or collinear beads
_SWITCH_SIN2_THRESHOLD = tl.constexpr(SWITCH_SIN2_THRESHOLD)
_INTERVAL_COUNT = tl.constexpr(INTERVAL_COUNT)
_PI = tl.constexpr(math.pi)


@triton.jit
def _evaluate_table(coefficients, grids, table, coordinate):
    """Return a table's value and slope. The first and last intervals extrapolate."""
    density = tl.load(grids + 3 * table + 1)
    scaled = (coordinate - tl.load(grids + 3 * table)) * density
    interval = tl.where(scaled > 0, tl.minimum(scaled, _INTERVAL_COUNT - 1.0), 0.0).to(tl.int32)
    t, pointer = scaled - interval, coefficients + 4 * (table * _INTERVAL_COUNT + interval)
    b, c, d = load_vector(pointer + 1)
    return tl.load(pointer) + t * (b + t * (c + t * d)), (b + t * (2 * c + 3 * t * d)) * density


@triton.jit
def _compute_atan2(y, x):
    """Refine a quadratic estimate to float32 accuracy. Triton's interpreter has no atan2."""
    ratio = tl.minimum(tl.abs(x), tl.abs(y)) / (tl.maximum(tl.abs(x), tl.abs(y)) + _EPSILON)
    angle = ratio * (_PI / 4 + 0.273 * (1.0 - ratio))
    angle = tl.where(tl.abs(y) > tl.abs(x), _PI / 2 - angle, angle)
    angle = tl.where(x < 0, _PI - angle, angle)
    angle = tl.where(y < 0, -angle, angle)
    sine, cosine = tl.sin(angle), tl.cos(angle)
    return angle + (y * cosine - x * sine) / (x * cosine + y * sine + _EPSILON)


@triton.jit
def _compute_cosine(a, b):
    """Return the cosine between two vectors, and its gradient with respect to each."""
    inverse_a, inverse_b = tl.rsqrt(dot(a, a) + _EPSILON), tl.rsqrt(dot(b, b) + _EPSILON)
    unit_a, unit_b = scale_vector(inverse_a, a), scale_vector(inverse_b, b)
    cosine = dot(unit_a, unit_b)
    gradient_a = scale_vector(inverse_a, add_scaled(unit_b, -cosine, unit_a))
    return cosine, gradient_a, scale_vector(inverse_b, add_scaled(unit_a, -cosine, unit_b))


@triton.jit
def _compute_switch(cosine, is_dihedral):
    """Return the factor by which a nearly straight angle scales a dihedral, and its derivative."""
    x = tl.where(
        is_dihedral, tl.minimum((1.0 - cosine * cosine) / _SWITCH_SIN2_THRESHOLD, 1.0), 1.0
    )
    return x * (2.0 - x), -4.0 * (1.0 - x) * cosine / _SWITCH_SIN2_THRESHOLD


@kernel
def _compute_bonded_terms(
    positions, terms, coefficients, grids, term_forces, term_energies, item_count, term_count,
    bead_count, ROWS: tl.constexpr,
):  # fmt: skip
    """Evaluate distances, angles and dihedrals without branches. An item is a replica's term."""
    items, in_range = get_tile_rows(item_count, ROWS)
    term, origin = (
        terms + 5 * (items % term_count),
        positions + items // term_count * bead_count * 3,
    )
    i, j, k = load_vector(term)
    m = tl.load(term + 3)
    is_distance, is_dihedral = k < 0, m >= 0
    is_angle = ~is_distance & ~is_dihedral
    second, third = load_vector(origin + 3 * j), load_vector(origin + 3 * tl.maximum(k, 0))
    first = compute_displacement(load_vector(origin + 3 * i), second, origin, False)
    axis = compute_displacement(second, third, origin, False)
    last = compute_displacement(third, load_vector(origin + 3 * tl.maximum(m, 0)), origin, False)

    distance, length = tl.sqrt(dot(first, first) + _EPSILON), tl.sqrt(dot(axis, axis) + _EPSILON)
    near_cosine, near_by_first, near_by_axis = _compute_cosine(first, axis)
    far_cosine, far_by_axis, far_by_last = _compute_cosine(axis, last)
    near_normal, far_normal = cross(first, axis), cross(axis, last)
    dihedral = _compute_atan2(length * dot(first, far_normal), dot(near_normal, far_normal))
    coordinate = tl.where(is_distance, distance, tl.where(is_angle, -near_cosine, dihedral))
    value, slope = _evaluate_table(coefficients, grids, tl.load(term + 4), coordinate)
    near_switch, near_switch_slope = _compute_switch(near_cosine, is_dihedral)
    far_switch, far_switch_slope = _compute_switch(far_cosine, is_dihedral)
    tl.store(term_energies + items, near_switch * far_switch * value, in_range)

    # The derivatives of the energy with respect to each internal coordinate, then to each vector.
    by_near_cosine = tl.where(is_angle, -slope, near_switch_slope * far_switch * value)
    by_far_cosine = near_switch * far_switch_slope * value
    by_dihedral = tl.where(is_dihedral, near_switch * far_switch * slope, 0.0)
    near_weight = by_dihedral / (dot(near_normal, near_normal) + _EPSILON)
    far_weight = by_dihedral / (dot(far_normal, far_normal) + _EPSILON)
    by_first = scale_vector(tl.where(is_distance, slope / distance, 0.0), first)
    by_first = add_scaled(by_first, by_near_cosine, near_by_first)
    by_first = add_scaled(by_first, near_weight * length, near_normal)
    by_axis = add_scaled(scale_vector(by_near_cosine, near_by_axis), by_far_cosine, far_by_axis)
    by_axis = add_scaled(by_axis, -near_weight * dot(first, axis) / length, near_normal)
    by_axis = add_scaled(by_axis, -far_weight * dot(last, axis) / length, far_normal)
    by_last = add_scaled(scale_vector(by_far_cosine, far_by_last), far_weight * length, far_normal)
    output = term_forces + 12 * items
    store_vector(output, 1, by_first, in_range)
    store_vector(output + 3, 1, add_scaled(by_axis, -1.0, by_first), in_range)
    store_vector(output + 6, 1, add_scaled(by_last, -1.0, by_axis), in_range)
    store_vector(output + 9, 1, scale_vector(-1.0, by_last), in_range)


@kernel
def _sum_forces(
    positions, forces, pair_energies, term_forces, incidences, coefficients, grids, tables,
    distances, directions, counts, couplings, partial_forces, row_count, bead_count, term_count,
    incidence_count, capacity, partial_count, inverse_debye_length, HAS_PAIR_TABLES: tl.constexpr,
    HAS_CHARGES: tl.constexpr, ROWS: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    rows, in_range = get_tile_rows(row_count, ROWS)
    replicas, beads, lanes = rows // bead_count, rows % bead_count, tl.arange(0, SLOTS)[None, :]
    energy = tl.zeros((ROWS, SLOTS), tl.float32)
    force = energy, energy, energy
    for start in range(0, incidence_count, SLOTS):
        slots = start + lanes
        entry = tl.load(incidences + beads * incidence_count + slots, slots < incidence_count, -1)
        pointer = term_forces + 12 * replicas * term_count + 3 * entry
        force = add_scaled(force, 1.0, load_masked_vector(pointer, 1, entry >= 0))
    for start in range(0, partial_count, SLOTS):
        slots = start + lanes
        pointer = partial_forces + 3 * (slots * row_count + rows)
        force = add_scaled(force, 1.0, load_masked_vector(pointer, 1, slots < partial_count))
    if HAS_PAIR_TABLES:
        sizes = tl.load(counts + rows)
        for start in range(0, tl.max(sizes), SLOTS):
            slots = start + lanes
            table = tl.load(tables + rows * capacity + slots, slots < sizes, other=-1)
            distance = tl.load(distances + rows * capacity + slots, slots < sizes, other=0.0)
            within = distance * distance < tl.load(grids + 3 * table + 2, table >= 0, other=0.0)
            value, slope = _evaluate_table(coefficients, grids, tl.maximum(table, 0), distance)
            pointer = directions + 3 * rows * capacity + slots
            force = add_scaled(force, slope, load_masked_vector(pointer, capacity, within))
            energy += tl.where(within, value, 0.0)
    if HAS_CHARGES:
        position = load_vector(positions + 3 * rows)
        for start in range(0, bead_count, SLOTS):
            slots = start + lanes
            coupling = tl.load(couplings + beads * bead_count + slots, slots < bead_count, 0.0)
            others = replicas * bead_count + tl.minimum(slots, bead_count - 1)
            other_position = load_vector(positions + 3 * others)
            vector = compute_displacement(position, other_position, positions, False)
            distance = tl.sqrt(dot(vector, vector) + _EPSILON)
            value = coupling * tl.exp(-inverse_debye_length * distance) / distance
            slope = -value * (inverse_debye_length + 1.0 / distance)
            force = add_scaled(force, slope / distance, vector)
            energy += value
    for axis in tl.static_range(3):
        tl.store(forces + 3 * rows + axis, tl.sum(force[axis], 1, keep_dims=True), in_range)
    tl.store(pair_energies + rows, 0.5 * tl.sum(energy, 1, keep_dims=True), in_range)


def _list_incidences(term_beads: np.ndarray, bead_count: int) -> np.ndarray:
    """Return each bead's flat indices into `term_beads` (terms, 4), padded with -1."""
    beads = term_beads.ravel()
    entries = np.argsort(beads, kind="stable")[np.count_nonzero(beads < 0) :]
    lengths = np.bincount(beads[entries], minlength=bead_count)
    incidences = np.full((bead_count, lengths.max()), -1)
    incidences[np.arange(lengths.max()) < lengths[:, None]] = entries
    return incidences


class PriorParameters:
    """A force field's prior on the device."""

    def __init__(self, force_field: ForceField, device: torch.device) -> None:
        prior, bead_count = pack_prior(force_field), len(force_field.mapping)
        self.terms = upload_array(prior.terms, device, torch.int32)
        incidences = _list_incidences(prior.terms[:, :4], bead_count)
        self.incidences = upload_array(incidences, device, torch.int32)
        self.coefficients = upload_array(prior.coefficients, device)
        self.grids = upload_array(prior.grids, device)
        self.has_pair_tables, self.has_charges = prior.cutoff > 0, len(prior.charged_pairs) > 0
        self.inverse_debye_length = float(prior.inverse_debye_length)
        self.couplings = allocate_zeros((bead_count * self.has_charges, bead_count), device)
        first, second = upload_array(prior.charged_pairs[:, :2].T, device, torch.int64)
        strengths = upload_array(prior.charged_pairs[:, 2], device)
        self.couplings[first, second] = self.couplings[second, first] = strengths


class PriorForces:
    """The prior's buffers for device positions (replicas, beads, 3) of unwrapped molecules.

    `compute_total_forces` writes `forces` in eV/Å, and `term_energies` (replicas, terms) and
    `pair_energies` (replicas, beads) in eV.
    """

    def __init__(self, parameters: PriorParameters, positions: torch.Tensor) -> None:
        self._parameters, self._positions, device = parameters, positions, positions.device
        self.forces = allocate_zeros(positions.shape, device)
        self.pair_energies = allocate_zeros(positions.shape[:2], device)
        self.term_energies = allocate_zeros((len(positions), len(parameters.terms)), device)
        self._term_forces = allocate_zeros((*self.term_energies.shape, 4, 3), device)

    def compute_total_forces(self, pairs: NeighborList, partial_forces: torch.Tensor) -> None:
        """Launch the kernels that add the prior's forces to `partial_forces` (..., rows, 3)."""
        parameters, bead_count = self._parameters, self._positions.shape[1]
        if item_count := self.term_energies.numel():
            _compute_bonded_terms[(triton.cdiv(item_count, 128),)](
                self._positions, parameters.terms, parameters.coefficients, parameters.grids,
                self._term_forces, self.term_energies, item_count, len(parameters.terms),
                bead_count, ROWS=128,
            )  # fmt: skip
        _sum_forces[pairs.grid](
            self._positions, self.forces, self.pair_energies, self._term_forces,
            parameters.incidences, parameters.coefficients, parameters.grids, pairs.tables,
            pairs.distances, pairs.directions, pairs.counts, parameters.couplings, partial_forces,
            pairs.row_count, bead_count, len(parameters.terms), parameters.incidences.shape[1],
            pairs.capacity, partial_forces.numel() // self.forces.numel(),
            parameters.inverse_debye_length, HAS_PAIR_TABLES=parameters.has_pair_tables,
            HAS_CHARGES=parameters.has_charges, **pairs.tile,
        )  # fmt: skip
