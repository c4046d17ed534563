"""Test that a data set's forces have the magnitude that its temperature implies.

In a Boltzmann ensemble, any vector field B obeys ⟨B · ∇U⟩ = kT ⟨div B⟩. The fields used here change
distances between beads in proportion to their deviations from the mean.
"""

from itertools import combinations

import numpy as np
from scipy import sparse

from cgplugin.cg.dataset import Dataset
from cgplugin.cg.mapping import Mapping
from cgplugin.cg.pair_search import FramePairSearch, compute_bead_spacing
from cgplugin.errors import InputError
from cgplugin.molecule import Molecule
from cgplugin.numerics import cells
from cgplugin.numerics.graphs import Bond, build_adjacency_lists, find_components
from cgplugin.numerics.projection import project_frames
from cgplugin.units import compute_thermal_energy

_MAX_SAMPLE_COUNT = 300_000  # frames × beads
_MAX_COUPLED_DISTANCES = 300  # larger systems have enough bonds for a precise estimate
_RIDGE = 0.1  # regularizes redundant distances; the metric's diagonal is 2
# Systematic deviations of correct data. Verlet integrators overheat stiff bonds at long time steps.
_MIN_SCALE, _MAX_SCALE = 1 / 1.2, 1.35
_VERLET_SCALE = 1.2  # typical at 4 fs with repartitioned hydrogen masses
_Z_SCORE_THRESHOLD = 3.5
_SHORT_SERIES_LENGTH = 40  # frames; such a series has at least twice the uncorrelated variance
_UNIT_MISMATCH_FACTORS = {
    4.184: "kJ/mol and kcal/mol",
    10.0: "nm and Å",
    23.06: "kcal/mol and eV",
    27.21: "hartree and eV",
    41.84: "kJ/mol/nm and kcal/mol/Å",
    96.49: "kJ/mol and eV",
    964.9: "kJ/mol/nm and eV/Å",
}


def estimate_force_scale(data: Dataset) -> tuple[float, float]:
    """Return the configurational temperature divided by `data.temperature`, and its standard error.

    The ratio is 1 for correct forces. The error accounts for correlation between successive frames.
    """
    if data.forces is None:
        raise InputError("the data set has no forces, so their scale is undefined")
    data = data.subsample(max(200, _MAX_SAMPLE_COUNT // len(data.mapping)))
    compute_terms = _compute_bonded_terms if data.mapping.bonds else _compute_contact_terms
    virials, divergences = compute_terms(data)
    expected = compute_thermal_energy(data.temperature) * divergences
    scale = virials.sum() / expected.sum()
    # A molecule's vibrational energy varies too slowly for a short series to reveal it.
    minimum_factor = 1 + min(_SHORT_SERIES_LENGTH / len(data), 1) if data.mapping.bonds else 1
    error = _estimate_standard_error(virials - scale * expected, minimum_factor)
    return float(scale), float(error / abs(expected.mean()))


def estimate_configurational_temperature(
    molecule: Molecule, constraints: tuple[Bond, ...], positions: np.ndarray, forces: np.ndarray
) -> tuple[float, float] | None:
    """Return the temperature in K that the atoms' forces imply, and its standard error.

    `positions` (Å, unwrapped) and `forces` (eV/Å) are (frames, atoms, 3). Atoms that are
    constrained together act as one site. Returns None if no flexible bond joins two sites.
    """
    sites = find_components(len(molecule), constraints)
    mapping = Mapping.from_groups(molecule, sites, ["X"] * len(sites))
    if not (mapping.bonds and all(molecule.numbers)):
        return None
    matrix = mapping.build_position_map()
    arrays = project_frames(matrix, positions), project_frames(matrix.sign(), forces)
    return estimate_force_scale(Dataset(mapping, 1.0, *arrays, None, np.ones(len(positions))))


def check_force_scale(data: Dataset) -> None:
    """Raise if the forces contradict `data.temperature` beyond statistical and systematic error.

    A data set without usable forces cannot be tested, and passes.
    """
    if not data.has_forces:
        return
    _check_estimate(*estimate_force_scale(data), data.temperature)
    if data.configurational_temperature:
        scale, error = (value / data.temperature for value in data.configurational_temperature)
        _check_estimate(scale, error, data.temperature)


def _check_estimate(scale: float, error: float, temperature: float) -> None:
    margin = _Z_SCORE_THRESHOLD * error
    rotation = ", or the positions were fitted to a reference without rotating their forces"
    rotation *= -0.5 < scale < 1
    if scale < -margin:
        raise InputError(
            f"the forces are {scale:.3g} times the expected size, so they push bonds away from "
            f"their mean lengths; they may be gradients{rotation}"
        )
    if 1 - margin <= scale <= _VERLET_SCALE + margin:
        return
    if scale > margin:  # the error is proportional to the estimate, so compare logarithms
        center, limit = (_VERLET_SCALE, _MAX_SCALE) if scale > 1 else (1, _MIN_SCALE)
        if abs(np.log(scale / center)) <= np.hypot(np.log(limit / center), margin / scale):
            return
    elif not scale + 2 * margin < _MIN_SCALE:
        return
    factor = max(scale, 1 / max(scale, 1e-9))
    ratio = min(_UNIT_MISMATCH_FACTORS, key=lambda ratio: abs(np.log(ratio / factor)))
    if abs(np.log(ratio / factor)) < 0.25:
        cause = f"as if {_UNIT_MISMATCH_FACTORS[ratio]} were confused"
    else:
        cause = (
            f"as if the frames were sampled at {scale * temperature:.0f} ± "
            f"{error * temperature:.0f} K"
        )
    raise InputError(
        f"the forces are {scale:.3g} times the size that the positions' fluctuations imply at "
        f"{temperature:g} K, {cause}{rotation}; check `temperature` and `units`, and that the run "
        "is equilibrated and its forces belong to its positions, or map with `ignore_forces=True`"
    )


def _compute_distances(
    data: Dataset, frames: np.ndarray, first: np.ndarray, second: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the distances r between beads, their unit vectors, and ∇r · ∇U."""
    forces = np.asarray(data.forces)
    vectors = data.positions[frames, second] - data.positions[frames, first]
    vectors = cells.apply_minimum_image(
        vectors, None if data.cells is None else data.cells[frames[:, 0]]
    )
    lengths = np.linalg.norm(vectors, axis=-1).astype(float)
    directions = vectors / lengths[..., None]
    return (
        lengths,
        directions,
        np.vecdot(forces[frames, first] - forces[frames, second], directions),
    )


def _compute_contact_terms(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Return B · ∇U and div B per frame, for a field that separates beads in close contact."""
    spacing = 1.05 * compute_bead_spacing(data.positions[0])
    blocks = FramePairSearch(data.mapping, spacing)(data.positions, data.cells)
    frames, first, second = np.hstack([[b.frames, b.first, b.second] for b in blocks])[:, :, None]
    lengths, _, gradients = _compute_distances(data, frames, first, second)
    overlaps = lengths - spacing
    return (
        np.bincount(frames[:, 0], (overlaps * gradients)[:, 0]),
        np.bincount(frames[:, 0], (2 + 4 * overlaps / lengths)[:, 0]),
    )


def _compute_bonded_terms(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Return B · ∇U and div B per frame, for a field that scales bonds and 1-3 distances.

    The inverse of the mean metric ∇r_a · ∇r_b decouples the distances, so that each contributes one
    nearly independent sample per frame.
    """
    bonds = set(data.mapping.bonds)
    neighbors = build_adjacency_lists(len(data.mapping), bonds)
    distances = bonds | {pair for beads in neighbors for pair in combinations(sorted(beads), 2)}
    is_coupled = len(distances) <= _MAX_COUPLED_DISTANCES
    pairs = np.array(sorted(distances if is_coupled else bonds))
    lengths, directions, gradients = _compute_distances(
        data, np.arange(len(data))[:, None], *pairs.T
    )
    laplacians, metric_diagonal = 4 / lengths, np.full(len(pairs), 2.0)
    if is_coupled:
        incidence = sparse.eye_array(len(data.mapping), format="csr")
        incidence = incidence[pairs[:, 1]] - incidence[pairs[:, 0]]
        cosines = np.tensordot(directions, directions, ([0, 2], [0, 2])) / len(data)
        metric = (incidence @ incidence.T).toarray() * cosines
        inverse = np.linalg.inv(metric + _RIDGE * np.eye(len(pairs)))
        gradients, laplacians = gradients @ inverse, laplacians @ inverse
        metric_diagonal = np.diag(metric @ inverse)
    deviations = lengths - lengths.mean(0)
    # Weights from the frames that they multiply would favor distances that are cold by chance.
    weights = np.ones_like(lengths)
    if len(data) >= 20:
        halves = slice(len(data) // 2), slice(len(data) // 2, None)
        for fit_frames, target_frames in (halves, halves[::-1]):
            weights[target_frames] = _compute_weights(
                lengths[fit_frames], gradients[fit_frames] / metric_diagonal
            )
    weights /= metric_diagonal
    divergences = metric_diagonal * (1 - 1 / max(len(data), 2)) + deviations * laplacians
    return (weights * deviations * gradients).sum(1), (weights * divergences).sum(1)


def _compute_weights(lengths: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """Return each distance's normalized inverse-variance weight, from (frames, distances)."""
    covariances = ((lengths - lengths.mean(0)) * gradients).mean(0)
    noise = lengths.var(0) * gradients.var(0) - covariances**2
    weights = 1 / (2 * np.median(covariances) ** 2 + noise + 1e-30)
    return weights / weights.sum()


def _estimate_standard_error(residuals: np.ndarray, minimum_factor: float) -> float:
    """Return the standard error of a correlated time series' mean.

    Geyer's initial positive sequence captures slow modes but is noisy for short series, and an
    AR(1) fit is stable but misses slow modes. The variance is the geometric mean of the two,
    and at least `minimum_factor` times that of uncorrelated samples.
    """
    count = len(residuals)
    if count < 2:
        return float("inf")
    if not residuals.any():
        return 0.0
    spectrum = np.abs(np.fft.rfft(residuals, 2 * count)) ** 2
    covariances = np.fft.irfft(spectrum)[: count - count % 2] / (count - 1)
    pair_sums = covariances.reshape(-1, 2).sum(1)
    initial_sum = pair_sums[np.logical_and.accumulate(pair_sums > 0)].sum()
    geyer_factor = max(2 * initial_sum / covariances[0] - 1, 1)
    correlation = np.clip(covariances[1] / covariances[0], 0, 1 - 1 / count)
    autoregressive_factor = (1 + correlation) / (1 - correlation)
    factor = max(np.sqrt(geyer_factor * autoregressive_factor), minimum_factor)
    return float(np.sqrt(covariances[0] / count * factor))
