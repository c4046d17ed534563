"""A Newton step of the relative entropy on the prior's tables, in which the energy is linear.

It needs no reweighting, whose overlap vanishes as systems grow, so it suits liquids. It also makes
the first, long steps when there are no forces to start from.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from cgplugin.cg.forcefield import ForceField
from cgplugin.cg.pair_search import FramePairSearch
from cgplugin.cg.prior import INTERVAL_COUNT, Terms
from cgplugin.numerics.geometry import compute_internal_coordinates
from cgplugin.numerics.splines import tabulate_with_harmonic_extrapolation
from cgplugin.numerics.statistics import compute_js_divergence
from cgplugin.units import compute_thermal_energy

# Cubic B-splines between a table's extrapolated ends. A liquid's first peak needs twice as many.
_KNOT_COUNT = (INTERVAL_COUNT - 2) // 2
_STIFF_ROLES = ("bonds", "angles", "stiff_dihedrals", "contacts", "interface_contacts")
_MAX_STEP = 1.0  # kT
_PSEUDOCOUNT = 20.0  # a spline with fewer samples than this hardly changes
_SMOOTHING_WEIGHT = 0.3  # on a stiff table's second differences, relative to its mean count


def _select_refined_terms(force_field: ForceField) -> dict[str, Terms]:
    prior = force_field.prior
    terms_by_role = {role: prior[role] for role in (*_STIFF_ROLES, "torsions") if role in prior}
    if force_field.cell is not None and force_field.nonbonded:
        terms_by_role["nonbonded"] = force_field.nonbonded
    return terms_by_role


def _count_knots(role: str) -> int:
    return 2 * _KNOT_COUNT if role == "nonbonded" else _KNOT_COUNT


def _evaluate_splines(
    knot_coordinates: np.ndarray, knot_count: int, is_periodic: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices (4, ...) of the B-splines that cover each coordinate, and their values.

    Splines that would overlap a table's extrapolated ends are zero, so that those do not change.
    """
    lower_knots = np.floor(knot_coordinates)
    t = knot_coordinates - lower_knots
    values = [(1 - t) ** 3, 4 + t * t * (3 * t - 6), 1 + 3 * t * (1 + t - t * t), t**3]
    indices = np.add.outer(np.arange(-1, 3), lower_knots.astype(int))
    is_interior = is_periodic | ((indices >= 2) & (indices <= knot_count - 2))
    return indices % knot_count, np.array(values) / 6 * is_interior


@cache
def _tabulate_splines(knot_count: int, is_periodic: bool) -> np.ndarray:
    """Return the table coefficients of each B-spline, shape (knot_count, INTERVAL_COUNT, 4)."""

    def evaluate_spline(index: int, knot_coordinates: np.ndarray) -> np.ndarray:
        indices, values = _evaluate_splines(knot_coordinates, knot_count, is_periodic)
        return (values * (indices == index)).sum(0)

    splines = (partial(evaluate_spline, index) for index in range(knot_count))
    grid = 0, knot_count, INTERVAL_COUNT, (0, 0)
    coefficients = np.array([tabulate_with_harmonic_extrapolation(s, *grid)[0] for s in splines])
    return np.where(abs(coefficients) < 1e-7, 0, coefficients)


def _iterate_coordinates(
    force_field: ForceField, role: str, positions: np.ndarray, cells: np.ndarray | None
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield blocks of frame indices, table indices and coordinates, with an entry for each term."""
    terms = _select_refined_terms(force_field)[role]
    if role == "nonbonded":
        types, table_indices = force_field.mapping.type_indices, force_field.pair_table_indices
        cutoffs = terms.ranges @ [1, INTERVAL_COUNT - 1] / INTERVAL_COUNT
        for pairs in FramePairSearch(force_field.mapping, cutoffs.max())(positions, cells):
            mask = pairs.is_nonbonded
            pair_types = types[pairs.first[mask]], types[pairs.second[mask]]
            yield pairs.frames[mask], table_indices[pair_types], pairs.distances[mask]
    elif terms:
        block_size = max(1, 200_000 // len(terms))
        for start in range(0, len(positions), block_size):
            block = positions[start : start + block_size]
            values = compute_internal_coordinates(block, terms.beads)
            frames, term_indices = np.indices(values.shape).reshape(2, -1)
            yield frames + start, terms.table_indices[term_indices], values.ravel()


def compute_spline_sums(
    force_field: ForceField, positions: np.ndarray, cells: np.ndarray | None
) -> np.ndarray:
    """Return each B-spline's sum over its table's terms, shape (frames, tables × splines).

    That is the derivative of the energy by the spline's amplitude. `positions` (frames, beads, 3)
    and `cells`, one (3, 3) or one per frame, are in Å.
    """
    cells = None if cells is None else np.broadcast_to(cells, (len(positions), 3, 3))
    blocks = []
    for role, terms in _select_refined_terms(force_field).items():
        knot_count, table_count = _count_knots(role), len(terms.ranges)
        sums = np.zeros((len(positions), table_count, knot_count), np.float32)
        for frames, tables, coordinates in _iterate_coordinates(
            force_field, role, positions, cells
        ):
            low, high = terms.ranges[tables].T
            grid_coordinates = (coordinates - low) / (high - low) * INTERVAL_COUNT - 1
            knot_coordinates = grid_coordinates * knot_count / (INTERVAL_COUNT - 2)
            is_periodic = terms.beads.shape[1] == 4
            indices, values = _evaluate_splines(knot_coordinates, knot_count, is_periodic)
            flat_indices = (frames * table_count + tables) * knot_count + indices
            np.add.at(sums.reshape(-1), flat_indices.ravel(), values.astype(np.float32).ravel())
        blocks.append(sums.reshape(len(positions), -1))
    return np.hstack(blocks)


def compute_table_divergence(sums: np.ndarray, reference_sums: np.ndarray) -> float:
    """Return the mean JS divergence of two means of `compute_spline_sums`, over tables in use."""
    pairs = zip(sums.reshape(-1, _KNOT_COUNT), reference_sums.reshape(-1, _KNOT_COUNT), strict=True)
    return float(np.mean([compute_js_divergence(*pair) for pair in pairs if pair[1].any()] or 0.0))


def take_newton_step(
    force_field: ForceField,
    run_sums: Sequence[np.ndarray],
    reference_sums: Sequence[np.ndarray],
    damping: float,
    pressures: Sequence[tuple[float, np.ndarray]] = (),
) -> ForceField:
    """Return `force_field` with updated tables.

    For each system, `run_sums` holds `compute_spline_sums` of a run, and `reference_sums` its mean
    over the reference. The Hessian is the covariance of the sums. A short run determines only a few
    of its directions, so the counts, times `damping`, are added to its diagonal; alone, they would
    give iterative Boltzmann inversion.

    `pressures` holds each liquid's excess pressure over its reference, and its derivative by each
    amplitude. The step keeps the mean excess at or above zero, or the liquid would cavitate.
    """
    terms_by_role = _select_refined_terms(force_field)
    means = [sums.mean(0, dtype=float) for sums in run_sums]
    gradient = sum(means) - sum(reference_sums)
    counts = (sum(means) + np.sum(reference_sums, axis=0)) / 2
    deviations = [
        ((sums - mean) / np.sqrt(len(sums))).astype(np.float32)
        for sums, mean in zip(run_sums, means, strict=True)
    ]
    diagonal = damping * counts + _PSEUDOCOUNT / sum(map(len, run_sums))
    # Oscillations in a stiff table would shorten the time step.
    is_stiff = np.concatenate(
        [
            [role in _STIFF_ROLES] * (len(terms.ranges) * _count_knots(role) // _KNOT_COUNT)
            for role, terms in terms_by_role.items()
        ]
    )
    curvature = np.diff(np.eye(_KNOT_COUNT), 2, axis=0)
    smoothing_weights = _SMOOTHING_WEIGHT * is_stiff * counts.reshape(-1, _KNOT_COUNT).mean(1)
    smoothing = sparse.kron(sparse.diags_array(smoothing_weights), curvature.T @ curvature)
    regularizer = (sparse.diags_array(diagonal) + smoothing).tocsr()

    def apply_hessian(x: np.ndarray) -> np.ndarray:
        return regularizer @ x + sum(d.T @ (d @ x.astype(np.float32)) for d in deviations)

    hessian = LinearOperator(regularizer.shape, apply_hessian)
    preconditioner = sparse.diags_array(1 / (regularizer.diagonal() + counts))
    solve = partial(cg, hessian, rtol=1e-3, maxiter=200, M=preconditioner)
    step = solve(gradient)[0]
    if pressures:
        excess, derivatives = (np.mean(values, axis=0) for values in zip(*pressures, strict=True))
        if (tension := -excess - derivatives @ step) > 0:
            direction = solve(derivatives)[0]  # the least relative entropy per change of pressure
            step += direction * tension / (derivatives @ direction)
    amplitudes = step.clip(-_MAX_STEP, _MAX_STEP) * compute_thermal_energy(force_field.temperature)
    for role, terms in terms_by_role.items():
        splines = _tabulate_splines(_count_knots(role), terms.beads.shape[1] == 4)
        role_amplitudes, amplitudes = np.split(amplitudes, [len(terms.ranges) * len(splines)])
        change = np.tensordot(role_amplitudes.reshape(-1, len(splines)), splines, 1)
        terms_by_role[role] = replace(terms, coefficients=terms.coefficients + change)
    nonbonded = terms_by_role.pop("nonbonded", force_field.nonbonded)
    return replace(force_field, prior=force_field.prior | terms_by_role, nonbonded=nonbonded)
