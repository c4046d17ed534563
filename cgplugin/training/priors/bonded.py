"""Bonded priors by Boltzmann inversion. This module alone defines their functional forms."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import logsumexp

from cgplugin.cg.dataset import Dataset
from cgplugin.cg.mapping import Mapping
from cgplugin.cg.parameters import BondedTables, assign_prior_terms
from cgplugin.cg.prior import INTERVAL_COUNT, SWITCH_SIN2_THRESHOLD, Prior, Table, tabulate_periodic
from cgplugin.cg.term_keys import MoleculeKey, TermKey, TermKeyBuilder
from cgplugin.cg.terms import (
    BEAD_COUNT_BY_KIND,
    ROLES_BY_KIND,
    Beads,
    enumerate_bonded_terms,
    has_multiple_species_sets,
    hash_topology,
)
from cgplugin.errors import InputError
from cgplugin.numerics import geometry
from cgplugin.numerics.splines import tabulate_with_harmonic_extrapolation
from cgplugin.numerics.statistics import (
    compute_circular_moments,
    compute_effective_sample_size,
    temper_weights,
)
from cgplugin.training.priors.native_contacts import MIN_RESIDUE_COUNT, find_native_contacts
from cgplugin.units import compute_thermal_energy

_MAX_SAMPLE_COUNT = 10_000_000  # frames × beads
_MIN_EFFECTIVE_FRAME_COUNT = 1_000  # with fewer, the fitted terms are far too stiff
_MAX_STIFF_DIHEDRAL_STD = 0.3  # rad: a narrower distribution has a single well
_MIN_KERNEL_WIDTH = 0.07  # in Å, a cosine or rad; a steeper potential would shorten the time step
CONTACT_STIFFNESS_FRACTION = 0.15  # of an isolated restraint's, since each residue has many


def fit_prior(*datasets: Dataset) -> Prior:
    """Return the bonded terms of the first data set, with the tables of `fit_bonded_tables`."""
    return assign_prior_terms(fit_bonded_tables(*datasets), datasets[0].mapping)


def fit_bonded_tables(*datasets: Dataset) -> BondedTables:
    """Return a table for every bonded term and native contact of the data sets' molecules.

    Copies of a molecule share their tables. If the data sets differ in their molecules, so do
    chemically equivalent terms, and there are no contacts.
    """
    samples: dict[TermKey, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
    is_shared = has_multiple_species_sets(data.mapping for data in datasets)
    for mapping, positions, weights in _iterate_species(datasets):
        builder = TermKeyBuilder(mapping, is_shared)
        for kind, candidates in enumerate_bonded_terms(mapping):
            beads = _choose_beads(mapping, positions, candidates)
            values = geometry.compute_internal_coordinates(positions, np.array([beads]))[:, 0]
            if kind == "bond" and values.std() < 1e-3:
                first, second = map(mapping.format_bead, beads)
                raise InputError(
                    f"beads {first} and {second} never move apart: their distance varies by "
                    f"{values.std():.1g} Å, expected at least 0.001 Å; merge them into one bead"
                )
            for key in builder.build_keys(kind, beads):
                samples[key].append((values, weights))

    kt = compute_thermal_energy(datasets[0].temperature)
    tables: BondedTables = {role: {} for roles in ROLES_BY_KIND.values() for role in roles}
    for key, key_samples in samples.items():
        values, weights = map(np.concatenate, zip(*key_samples, strict=True))
        role = ROLES_BY_KIND[key.kind][0]
        if key.kind == "dihedral":
            deviation = compute_circular_moments(values[:, None], np.ones(len(values)))[1][0]
            role = "torsions" if deviation >= _MAX_STIFF_DIHEDRAL_STD else "stiff_dihedrals"
        invert = _invert_periodic if BEAD_COUNT_BY_KIND[key.kind] == 4 else _invert_boltzmann
        tables[role][key] = invert(values, weights, kt)
    if not is_shared and (contacts := _fit_contact_restraints(datasets, kt)):
        tables["contacts"] = contacts
    return tables


def _fit_contact_restraints(datasets: Sequence[Dataset], kt: float) -> dict[TermKey, Table]:
    """Fit a weak harmonic restraint to each native contact of each stably folded chain.

    A network that knows only bead types cannot learn a fold from one trajectory. Every data set,
    and every copy of the chain in it, must show the same fold.
    """
    chains: dict[str, list[tuple[Mapping, np.ndarray, np.ndarray]]] = defaultdict(list)
    for data, weights in map(_subsample_frames, datasets):
        for species in data.mapping.species:
            if len(species.mapping) >= MIN_RESIDUE_COUNT:
                chains[hash_topology(species.mapping)] += [
                    (species.mapping, data.positions[:, beads], weights) for beads in species.beads
                ]
    tables: dict[TermKey, Table] = {}
    for topology_hash, copies in chains.items():
        (mapping, *_), trajectories, copy_weights = zip(*copies, strict=True)
        positions, weights = np.concatenate(trajectories), np.concatenate(copy_weights)
        for pair in find_native_contacts(mapping, trajectories):
            lengths = geometry.compute_distances(positions, pair[None])[:, 0]
            key = MoleculeKey(topology_hash, "contact", tuple(pair.tolist()))
            tables[key] = tabulate_contact(lengths, weights, CONTACT_STIFFNESS_FRACTION * kt)
    return tables


def tabulate_contact(lengths: np.ndarray, weights: np.ndarray, energy: float) -> Table:
    """Tabulate a harmonic restraint at the mean of `lengths` (Å), with k var = `energy` in eV."""
    length, half_range = np.average(lengths, weights=weights), 5 * lengths.std() + 0.1
    stiffness = energy / max(lengths.var(), _MIN_KERNEL_WIDTH**2)
    low, high = length - half_range, length + half_range
    return tabulate_with_harmonic_extrapolation(
        lambda x: stiffness / 2 * (x - length) ** 2, low, high, INTERVAL_COUNT, (stiffness,) * 2
    )


def _subsample_frames(data: Dataset) -> tuple[Dataset, np.ndarray]:
    """Return the frames to fit, and their tempered weights with a mean of 1."""
    data = data.subsample(max(10, _MAX_SAMPLE_COUNT // len(data.mapping)))
    weights = temper_weights(data.weights, min(_MIN_EFFECTIVE_FRAME_COUNT, len(data) / 2))
    return data, weights / weights.mean()


def _iterate_species(
    datasets: Sequence[Dataset],
) -> Iterator[tuple[Mapping, np.ndarray, np.ndarray]]:
    """Yield the mapping of each species with bonds, and the frames and weights of its copies."""
    for data, weights in map(_subsample_frames, datasets):
        for species in data.mapping.species:
            if species.mapping.bonds:
                copy_weights = np.repeat(weights, len(species.beads))
                yield species.mapping, species.extract_frames(data.positions), copy_weights


def _choose_beads(mapping: Mapping, positions: np.ndarray, candidates: list[Beads]) -> Beads:
    """Prefer a dihedral whose angles are never close to straight, then one along the main chain."""
    if len(candidates) == 1:
        return candidates[0]
    degrees = np.bincount(np.ravel(mapping.bonds))

    def rank_candidate(beads: Beads) -> tuple[float, int, float]:
        cosines = geometry.compute_angle_cosines(positions, np.array([beads[:3], beads[1:]]))
        max_cos2 = float(np.percentile(np.square(cosines).max(1), 99))
        terminal_count = int((degrees[list(beads)] == 1).sum())
        return max(max_cos2, 1 - SWITCH_SIN2_THRESHOLD), terminal_count, max_cos2

    return min(candidates, key=rank_candidate)


def _compute_histogram(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the centers and log probabilities of the occupied bins of a fine histogram."""
    counts, edges = np.histogram(values, 360, weights=weights)
    return (edges[1:] + edges[:-1])[counts > 0] / 2, np.log(counts[counts > 0] / counts.sum())


def _fit_kernels(offsets: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the centers, log weights and width of a Gaussian mixture for `offsets` from a mean.

    The mixture preserves the variance, so a narrow distribution gives a single Gaussian, and thus a
    harmonic potential.
    """
    sigma = max(1e-3, np.sqrt(np.average(offsets**2, weights=weights)))
    width = np.clip(_MIN_KERNEL_WIDTH, 0.2 * sigma, sigma)
    centers, log_weights = _compute_histogram(offsets, weights)
    return centers * np.sqrt(1 - (width / sigma) ** 2), log_weights, width


def _invert_boltzmann(values: np.ndarray, weights: np.ndarray, kt: float) -> Table:
    """Tabulate −kT ln of the smoothed density of a distance or a cosine."""
    mean = np.average(values, weights=weights)
    centers, log_weights, width = _fit_kernels(values - mean, weights)

    def compute_energy(x: np.ndarray) -> np.ndarray:
        return -kt * logsumexp(log_weights - 0.5 * ((x[:, None] - mean - centers) / width) ** 2, 1)

    low, high = values.min() - 3 * width, values.max() + 3 * width
    return tabulate_with_harmonic_extrapolation(
        compute_energy, low, high, INTERVAL_COUNT, (kt / width**2,) * 2
    )


def _invert_periodic(angles: np.ndarray, weights: np.ndarray, kt: float) -> Table:
    """Tabulate −kT ln of a dihedral's density, smoothed by von Mises kernels, with minimum 0."""
    (mean,), (deviation,) = compute_circular_moments(angles[:, None], weights)
    offsets = (angles - mean + np.pi) % (2 * np.pi) - np.pi
    if deviation < _MAX_STIFF_DIHEDRAL_STD:
        centers, log_weights, width = _fit_kernels(offsets, weights)
    else:  # the width follows Scott's rule
        centers, log_weights = _compute_histogram(offsets, weights)
        width = np.clip(0.9 * compute_effective_sample_size(weights) ** -0.2, 0.1, 0.3)

    def compute_energy(x: np.ndarray) -> np.ndarray:
        exponents = (np.cos(x[:, None] - mean - centers) - 1) / width**2
        return -kt * logsumexp(log_weights + exponents, 1)

    min_energy = compute_energy(mean + centers).min()
    return tabulate_periodic(lambda x: compute_energy(x) - min_energy)
