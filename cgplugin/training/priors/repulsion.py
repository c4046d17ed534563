"""The non-bonded prior: a repulsive core for each pair of bead types."""

import numpy as np

from cgplugin.cg.dataset import Dataset
from cgplugin.cg.pair_search import FramePairSearch
from cgplugin.cg.prior import INTERVAL_COUNT, Table, Terms
from cgplugin.numerics.cell_list import MAX_ALL_PAIRS_BEAD_COUNT
from cgplugin.numerics.splines import tabulate_with_harmonic_extrapolation
from cgplugin.units import compute_thermal_energy

_MAX_SAMPLE_COUNT = 10_000_000  # frames × beads; a twentieth of this in large systems
_THERMAL_OVERLAP = 0.1  # Å inside the harmonic repulsion at which its energy is kT/2
# In a periodic system: the core's energy in kT at the closest approach, and the multiple of that
# distance at which it reaches zero.
_CORE_HEIGHT, _CORE_RANGE_FACTOR = 9.0, 1.24


def fit_repulsion(*datasets: Dataset, cutoff: float) -> Terms:
    """Return a repulsion for each pair of types, at the closest approach of its non-bonded pairs.

    In a periodic system each table extends to `cutoff` (Å), so that refinement can adjust it.
    """
    type_count = len(datasets[0].mapping.type_names)
    kt = compute_thermal_energy(datasets[0].temperature)
    min_distances = np.full((type_count, type_count), cutoff)
    for data in datasets:
        bead_count, types = len(data.mapping), data.mapping.type_indices
        cost_factor = 1 if bead_count <= MAX_ALL_PAIRS_BEAD_COUNT else 20
        data = data.subsample(max(10, _MAX_SAMPLE_COUNT // bead_count // cost_factor))
        for pairs in FramePairSearch(data.mapping, cutoff)(data.positions, data.cells):
            mask = pairs.is_nonbonded
            pair_types = types[pairs.first[mask]], types[pairs.second[mask]]
            np.minimum.at(min_distances, pair_types, pairs.distances[mask])
    min_distances = np.minimum(min_distances, min_distances.T)
    # Types that by chance never came close in the data must still be able to.
    radii = 0.55 * min_distances.min(1)
    min_distances = np.minimum(min_distances, radii[:, None] + radii).clip(max=0.8 * cutoff)
    type_pairs = np.column_stack(np.triu_indices(type_count))
    distances = min_distances[tuple(type_pairs.T)]
    if datasets[0].cells is not None:
        tables = [_build_repulsive_table(distance, cutoff, kt) for distance in distances]
        return Terms.from_tables(type_pairs, tables)
    distances, table_indices = np.unique(distances.round(2), return_inverse=True)
    stiffnesses = (kt / _THERMAL_OVERLAP**2, 0.0)
    tables = [
        tabulate_with_harmonic_extrapolation(np.zeros_like, r, r + 1, INTERVAL_COUNT, stiffnesses)
        for r in distances
    ]
    return Terms.from_tables(type_pairs, tables, table_indices)


def _build_repulsive_table(min_distance: float, cutoff: float, kt: float) -> Table:
    """Tabulate a quartic, whose end is smooth enough for the splines of refinement to correct."""
    width, height = (_CORE_RANGE_FACTOR - 1) * min_distance, _CORE_HEIGHT * kt

    def compute_energy(x: np.ndarray) -> np.ndarray:
        return height * np.minimum((x - min_distance) / width - 1, 0) ** 4

    low, high, stiffness = 0.92 * min_distance, cutoff * (1 - 1e-9), 12 * height / width**2
    return tabulate_with_harmonic_extrapolation(
        compute_energy, low, high, INTERVAL_COUNT, (stiffness, 0.0)
    )
