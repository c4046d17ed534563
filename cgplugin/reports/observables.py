"""Accumulate all observables of an ensemble, and the convergence statistic R̂ of its chains."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from cgplugin.cg.dataset import Dataset
from cgplugin.cg.forcefield import ForceField
from cgplugin.cg.mapping import Mapping, Species
from cgplugin.cg.transfer import transfer_force_field
from cgplugin.errors import InputError
from cgplugin.numerics.cells import compute_widths
from cgplugin.numerics.geometry import compute_dihedrals
from cgplugin.numerics.statistics import compute_effective_sample_size, resample_indices
from cgplugin.reports.ensemble import Coordinates, Ensemble, get_term_beads
from cgplugin.reports.labels import Labels
from cgplugin.reports.radial import RadialDistribution
from cgplugin.reports.sampling import GROUP_COUNT, choose_bin_count, estimate_variance
from cgplugin.reports.shape import SHAPE_BIN_COUNT, ShapeSpec, count_contacts

MAX_R_HAT = 1.1  # of chains that sample the same ensemble
_MAX_RADIAL_TYPES = 3
_SHAPE_SAMPLE_SIZE = 2_000  # frames to which the bins of the shape observables are fitted
_RADIAL_CUTOFF = 10.0  # Å; or 1.5 times the force field's cutoff, if that is larger


@dataclass(frozen=True)
class ObservableSpec:
    """The observables to measure. Intramolecular ones are of a complex or the largest species."""

    mapping: Mapping  # of that complex, or of one molecule of that species
    coordinates: Coordinates
    torsions: np.ndarray  # bead indices (torsions, 4)
    shape: ShapeSpec | None
    radial_types: list[str]  # the most frequent bead types; empty without a periodic cell
    radial_cutoff: float  # Å

    @classmethod
    def from_reference(
        cls, force_field: ForceField, reference: Dataset, run_frame_count: float = np.inf
    ) -> Self:
        """Return the observables of `force_field`, with histogram bins fitted to `reference`.

        The number of bins suits the smaller of the reference and a run of `run_frame_count` frames.
        """
        mapping, monomer = force_field.mapping, force_field
        is_complex = force_field.cell is None and find_matching_species(mapping, reference.mapping)
        if mapping.molecule_count == 1 or not is_complex:
            mapping = max((species.mapping for species in mapping.species), key=len)
            if force_field.mapping.molecule_count > 1:
                monomer = transfer_force_field(force_field, mapping, force_field.starts[:0], None)
        species = _get_matching_species(mapping, reference.mapping)
        sample = reference.subsample(20_000).subsample(max(10, 2_000_000 // len(reference.mapping)))
        frame_count = min(compute_effective_sample_size(reference.weights), run_frame_count)
        bin_count = choose_bin_count(frame_count * len(species.beads))
        frames, rng = species.extract_frames(sample.positions), np.random.default_rng(0)
        weights = np.repeat(sample.weights, len(species.beads))
        resampled = frames[resample_indices(weights, min(len(frames), _SHAPE_SAMPLE_SIZE), rng)]
        types, cutoff = [], max(_RADIAL_CUTOFF, 1.5 * force_field.cutoff)
        if force_field.cell is not None and sample.cells is not None:
            counts = Counter(force_field.mapping.types)
            types = [name for name, _ in counts.most_common(_MAX_RADIAL_TYPES)]
            widths = compute_widths(np.array([force_field.cell, *sample.cells]))
            cutoff = min(cutoff, widths.min() / 2)
        coordinates = Coordinates.of(monomer, frames, bin_count)
        shape = ShapeSpec.from_frames(mapping.masses, Labels(mapping), resampled, bin_count)
        return cls(mapping, coordinates, get_term_beads(monomer, "torsions"), shape, types, cutoff)

    @cached_property
    def labels(self) -> Labels:
        """The names of the beads of `mapping`."""
        return Labels(self.mapping)

    def format_residue(self, key: str) -> str:
        """Return the chain and residue number of a key of `coordinates.backbone`."""
        return self.labels.residues[self.coordinates.backbone[key][0, 2]]


def find_matching_species(molecule: Mapping, system: Mapping) -> Species | None:
    """Return the species of `system`, or all of it, that has the atoms and beads of `molecule`."""
    key = molecule.groups, molecule.molecule.numbers
    candidates = *system.species, Species(system, np.arange(len(system))[None])
    matches = (s for s in candidates if (s.mapping.groups, s.mapping.molecule.numbers) == key)
    return next(matches, None)


def _get_matching_species(molecule: Mapping, system: Mapping) -> Species:
    if not (species := find_matching_species(molecule, system)):
        raise InputError(f"the system has no molecule with the beads {' '.join(molecule.types)}")
    return species


class ObservableAccumulator(Ensemble):
    """The observables of `spec`, accumulated over frames of the system `mapping`.

    Frames belong to chains that should sample the same distribution: the replicas of a run, or
    time intervals of the reference.
    """

    def __init__(self, spec: ObservableSpec, mapping: Mapping) -> None:
        super().__init__(spec.coordinates)
        self.spec, self._species = spec, _get_matching_species(spec.mapping, mapping)
        types = spec.radial_types
        self.radial = RadialDistribution(mapping, types, spec.radial_cutoff) if types else None
        self.shapes: dict[str, np.ndarray] = defaultdict(
            lambda: np.zeros((GROUP_COUNT, SHAPE_BIN_COUNT))
        )
        self._contacts: dict[int, np.ndarray] = {}  # by group
        # By observable and chain: the sums of w, w x and w x².
        self._moments: dict[str, dict[int, np.ndarray]] = defaultdict(
            lambda: defaultdict(lambda: np.zeros(3))
        )

    def add_frames(
        self,
        positions: np.ndarray,
        cells: np.ndarray | None,
        chain: int,
        group: int,
        weights: np.ndarray | None = None,
    ) -> None:
        """Add frames (T, beads, 3) of the whole system, in `cells` (3, 3) or (T, 3, 3), in Å.

        R̂ is computed between chains, and sampling errors between the `GROUP_COUNT` groups.
        """
        if not len(positions):
            return
        spec, weights = self.spec, np.ones(len(positions)) if weights is None else weights
        if self.radial and cells is not None:
            cells = np.broadcast_to(cells, (len(positions), 3, 3))
            packing = self.radial.add_frames(positions, cells, weights, group)
            self._add_moments("packing", chain, packing, weights)
        positions = self._species.extract_frames(positions)
        weights = np.repeat(weights, len(self._species.beads))
        self.add(positions, group, weights)
        torsions = compute_dihedrals(positions, spec.torsions).T
        for beads, angles in zip(spec.torsions, torsions, strict=True):
            name = f"torsion {spec.labels.format_beads(beads)}"
            self._add_moments(f"{name} (cosine)", chain, np.cos(angles), weights)
            self._add_moments(f"{name} (sine)", chain, np.sin(angles), weights)
        if spec.shape:
            for name, values in spec.shape.measure_frames(positions).items():
                self.shapes[name][group] += spec.shape.compute_histogram(name, values, weights)
                self._add_moments(name, chain, values, weights)
            if spec.shape.centroids is not None:
                contacts = count_contacts(spec.shape.centroids, positions, weights)
                self._contacts[group] = self._contacts.get(group, 0) + contacts

    def _add_moments(self, name: str, chain: int, values: np.ndarray, weights: np.ndarray) -> None:
        self._moments[name][chain] += weights.sum(), weights @ values, weights @ np.square(values)

    @property
    def contacts(self) -> np.ndarray | None:
        """The contact probabilities (residues, residues), or None if they are not measured."""
        if not self._contacts:
            return None
        sums = np.sum(list(self._contacts.values()), axis=0)
        return sums / sums[0, 0]

    def estimate_contact_variances(self) -> np.ndarray:
        """Return the sampling variance of `contacts`, (residues, residues)."""
        sums = np.array(list(self._contacts.values()))
        return estimate_variance(sums, sums[:, 0, 0])

    def compute_mean(self, name: str) -> tuple[float, float]:
        """Return an observable's mean and its standard error between chains (NaN for one chain)."""
        weights, sums, _ = np.transpose(list(self._moments[name].values()))
        error = (sums / weights).std(ddof=1) / np.sqrt(len(sums)) if len(sums) > 1 else np.nan
        return float(sums.sum() / weights.sum()), float(error)

    def compute_r_hat(self) -> tuple[str, float] | None:
        """Return the name and R̂ of the least converged observable, or None for one chain.

        R̂ is the standard deviation of all frames, divided by that within a chain.
        """
        r_hats = {}
        for name, moments in self._moments.items():
            weights, sums, squares = np.transpose(list(moments.values()))
            means = sums / weights
            within_variance = (squares / weights - means**2).mean()
            if len(moments) > 1 and within_variance > 1e-12:
                r_hats[name] = float(np.sqrt(1 + means.var(ddof=1) / within_variance))
        return max(r_hats.items(), key=lambda item: item[1], default=None)
