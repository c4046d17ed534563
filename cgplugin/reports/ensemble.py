"""Histograms of an ensemble's internal coordinates, accumulated in chunks, and their scores."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from cgplugin.cg.forcefield import ForceField
from cgplugin.numerics import geometry
from cgplugin.numerics.statistics import compute_angle_histogram, compute_js_divergence
from cgplugin.reports.sampling import GROUP_COUNT, estimate_js_noise

BIN_COUNT = 60  # over the full circle, for torsions, φ and ψ
# Torsions are the dihedrals that rotate; "dihedrals" are the stiff and the improper ones.
KINDS = ("torsions", "bonds", "angles", "dihedrals")
_TAIL_FRACTION, _RANGE_MARGIN = 0.001, 0.1  # of the frames, and of the range without the tails
_BIN_CENTERS = (np.arange(BIN_COUNT) + 0.5) * (2 * np.pi / BIN_COUNT) - np.pi
_PHI, _PSI = np.meshgrid(_BIN_CENTERS, _BIN_CENTERS, indexing="ij")
_RARE, _HELICAL = (_PHI > 0) & (_PHI < 2.2), (_PSI > -2.0) & (_PSI < 0.9)
BASINS = {"β and PPII": ~_RARE & ~_HELICAL, "αR": ~_RARE & _HELICAL, "0 < φ < 2.2": _RARE}
_BROKEN_BOND_FACTOR = 1.3  # times the bond's maximum length in the reference
_MAX_SCORED_FREE_ENERGY = 4.0  # kT above the reference's minimum


def get_term_beads(force_field: ForceField, role: str, width: int = 4) -> np.ndarray:
    """Return the bead indices (terms, `width`) of the prior's terms of `role`, if it has any."""
    prior = force_field.prior
    return prior[role].beads if role in prior else np.empty((0, width), int)


def _measure_coordinates(kind: str, positions: np.ndarray, beads: np.ndarray) -> np.ndarray:
    """Return bonds in Å, and angles and dihedrals in degrees."""
    if kind == "bonds":
        return geometry.compute_distances(positions, beads)
    if kind == "angles":
        return np.degrees(np.arccos(geometry.compute_angle_cosines(positions, beads)))
    return np.degrees(geometry.compute_dihedrals(positions, beads))


def _wrap_degrees(angles: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Return the images of `angles` that are within 180° of `centers`."""
    return (angles - centers + 180) % 360 - 180 + centers


def _fit_ranges(kind: str, values: np.ndarray) -> np.ndarray:
    """Return the histogram limits (2, coordinates) for `values` (T, coordinates)."""
    circle = np.outer([-180.0, 180.0], np.ones(values.shape[1]))
    if kind == "torsions" or not values.size:
        return circle
    if kind == "dihedrals":
        values = _wrap_degrees(values, np.angle(np.exp(1j * np.radians(values)).sum(0), deg=True))
    low, high = np.quantile(values, [_TAIL_FRACTION, 1 - _TAIL_FRACTION], axis=0)
    margin = _RANGE_MARGIN * (high - low) + 1e-3
    ranges = np.array([low - margin, high + margin])
    return np.where(ranges[1] - ranges[0] > 360, circle, ranges) if kind == "dihedrals" else ranges


def _is_mirrored(sines: np.ndarray, means: np.ndarray) -> np.ndarray:
    """The margin is needed since a large bead can cross the plane without an atomic inversion."""
    return sines * means < -0.25 * means**2


@dataclass(frozen=True)
class Coordinates:
    """The internal coordinates to measure, and their limits in an intact molecule."""

    beads: dict[str, np.ndarray]  # per kind, the bead indices of each coordinate
    ranges: dict[str, np.ndarray]  # per kind, the histogram limits (2, coordinates)
    backbone: dict[str, np.ndarray]  # per residue, the bead indices of φ and ψ
    max_bond_lengths: np.ndarray  # in the reference, in Å
    stereocenters: np.ndarray  # the impropers that are never inverted in the reference
    mean_improper_sines: np.ndarray  # of the stereocenters
    bin_count: int = BIN_COUNT  # of every kind except torsions

    @classmethod
    def of(cls, force_field: ForceField, positions: np.ndarray, bin_count: int = BIN_COUNT) -> Self:
        """Return the prior's coordinates, with limits from reference frames (T, beads, 3) in Å."""
        impropers = get_term_beads(force_field, "impropers")
        beads = {
            "torsions": get_term_beads(force_field, "torsions"),
            "bonds": get_term_beads(force_field, "bonds", 2),
            "angles": get_term_beads(force_field, "angles", 3),
            "dihedrals": np.vstack([get_term_beads(force_field, "stiff_dihedrals"), impropers]),
        }
        values = {kind: _measure_coordinates(kind, positions, beads[kind]) for kind in KINDS}
        ranges = {kind: _fit_ranges(kind, values[kind]) for kind in KINDS}
        sines = np.sin(geometry.compute_dihedrals(positions, impropers))
        is_chiral = ~_is_mirrored(sines, sines.mean(0)).any(0)
        return cls(
            beads,
            ranges,
            force_field.mapping.backbone_dihedrals(),
            values["bonds"].max(0),
            impropers[is_chiral],
            sines.mean(0)[is_chiral],
            bin_count,
        )

    def get_bin_count(self, kind: str) -> int:
        """Return the number of bins in a histogram of `kind`. The outermost ones have no limit."""
        return BIN_COUNT if kind == "torsions" else self.bin_count


class Ensemble:
    """Histograms of `coordinates`, kept per group of frames to estimate the sampling noise.

    `frames` counts all frames, `mirrored` those with an inverted stereocenter, and `broken` those
    with a bond longer than 1.3 times its maximum in the reference.
    """

    def __init__(self, coordinates: Coordinates) -> None:
        self._coordinates = coordinates
        self.frames = self.mirrored = self.broken = 0
        self._weight_sum = self._squared_weight_sum = 0.0
        self.histograms = {
            kind: np.zeros((len(beads), GROUP_COUNT, coordinates.get_bin_count(kind)))
            for kind, beads in coordinates.beads.items()
        }
        self.surfaces = {
            name: np.zeros((GROUP_COUNT, BIN_COUNT, BIN_COUNT)) for name in coordinates.backbone
        }

    def add(self, positions: np.ndarray, group: int, weights: np.ndarray | None = None) -> None:
        """Add frames (T, beads, 3) in Å to a `group`, from 0 to 3. Groups must be independent."""
        coordinates = self._coordinates
        self.frames += len(positions)
        weights = np.ones(len(positions)) if weights is None else weights
        self._weight_sum += float(weights.sum())
        self._squared_weight_sum += float(weights @ weights)
        for kind, counts in self.histograms.items():
            values = _measure_coordinates(kind, positions, coordinates.beads[kind])
            (low, high), bin_count = coordinates.ranges[kind], counts.shape[2]
            if kind == "dihedrals":
                values = _wrap_degrees(values, (low + high) / 2)
            bins = ((values - low) / (high - low) * bin_count).astype(int).clip(0, bin_count - 1)
            for histogram, column in zip(counts[:, group], bins.T, strict=True):
                histogram += np.bincount(column, weights, bin_count)
            if kind == "bonds":
                is_broken = values > _BROKEN_BOND_FACTOR * coordinates.max_bond_lengths
                self.broken += int(is_broken.any(1).sum())
        sines = np.sin(geometry.compute_dihedrals(positions, coordinates.stereocenters))
        self.mirrored += int(_is_mirrored(sines, coordinates.mean_improper_sines).any(1).sum())
        for residue, beads in coordinates.backbone.items():
            angles = geometry.compute_dihedrals(positions, beads)
            self.surfaces[residue][group] += compute_angle_histogram(angles, weights, BIN_COUNT)

    @property
    def effective_frames(self) -> float:
        """Kish's effective sample size. It accounts for the weights, but not for correlation."""
        return self._weight_sum**2 / self._squared_weight_sum if self._squared_weight_sum else 0.0

    def surface(self, residue: str) -> np.ndarray:
        """Return the probabilities (60, 60) of the residue's φ and ψ, in bins from −180°."""
        counts = self.surfaces[residue].sum(0)
        return counts / counts.sum()

    def noise(self, residue: str) -> float:
        """Return the expected JS divergence of `surface` from its infinite-sampling limit."""
        return estimate_js_noise(self.surfaces[residue])


def surface_scores(surface: np.ndarray, reference: np.ndarray) -> dict[str, float]:
    """Compare two results of `Ensemble.surface`.

    Returns the JS divergence ("js"), the free-energy RMSE in kT over the bins within 4 kT of the
    reference's minimum ("rmse"), and the population of each of the `BASINS` in `surface`.
    """
    is_scored = reference > reference.max() * np.exp(-_MAX_SCORED_FREE_ENERGY)
    floor = surface[surface > 0].min() / 2  # the probability assumed for an empty bin
    errors = np.log(np.maximum(surface[is_scored], floor) / reference[is_scored])
    scores = {"js": compute_js_divergence(surface, reference), "rmse": float(errors.std())}
    return scores | {basin: float(surface[mask].sum()) for basin, mask in BASINS.items()}
