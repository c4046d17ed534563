"""The global shape of a chain: radius of gyration, RMSD and residue contacts."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from cgplugin.reports.labels import Labels

# The bins are as narrow as the reference needs, and extend far enough for a model that unfolds.
SHAPE_BIN_COUNT = 3_000
_MIN_BIN_WIDTH = 1e-4  # Å
CONTACT_DISTANCE = 8.0  # Å between the centroids of two residues' beads
_MIN_BEADS, _MIN_RESIDUES, _MAX_RESIDUES = 10, 5, 2_000
_MEDOID_CANDIDATES = 60  # frames
_MAX_PAIRS_PER_FRAME = 2_000  # of residues, on average; frames are subsampled to meet this


def compute_gyration_radii(positions: np.ndarray, masses: np.ndarray) -> np.ndarray:
    """Return the mass-weighted radius of gyration (T,) of frames (T, beads, 3), in their unit."""
    weights = masses / masses.sum()
    centered = positions - (weights @ positions)[:, None]
    return np.sqrt(np.square(centered).sum(-1) @ weights)


def compute_rmsd(positions: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the RMSD (T,) of frames (T, beads, 3) from `target` after optimal superposition."""
    # mdtraj.rmsd is faster, but its float32 QCP solver is off by up to 0.7 Å for extended chains.
    positions = positions - positions.mean(1, keepdims=True, dtype=float)
    target = target - target.mean(0)
    covariance = positions.mT @ target
    singular_values = np.linalg.svd(covariance, compute_uv=False)
    singular_values[:, 2] *= np.sign(np.linalg.det(covariance))  # excludes reflections
    norms = np.square(positions).sum((1, 2)) + np.square(target).sum()
    return np.sqrt((norms - 2 * singular_values.sum(1)).clip(0) / len(target))


def count_contacts(centroids: np.ndarray, positions: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the summed `weights` (residues, residues) of the frames in which a pair is in contact.

    `centroids` (residues, beads) maps `positions` (T, beads, 3) in Å to residue centroids. The
    diagonal of the result is the total weight of the frames that were evaluated.
    """
    stride = 1 + len(centroids) ** 2 // _MAX_PAIRS_PER_FRAME
    centers = centroids @ positions[::stride]
    norms = np.vecdot(centers, centers)
    squared_distances = norms[:, None] + norms[:, :, None] - 2 * centers @ centers.mT
    return np.tensordot(weights[::stride], squared_distances < CONTACT_DISTANCE**2, 1)


@dataclass(frozen=True)
class ShapeSpec:
    """The parameters of one molecule's shape observables."""

    masses: np.ndarray
    central_structure: np.ndarray  # the reference's medoid, (beads, 3) in Å
    centroids: np.ndarray | None  # see `count_contacts`; None if contacts are not measured
    edges: dict[str, np.ndarray]  # by observable, the equally spaced bin edges in Å

    @classmethod
    def from_frames(
        cls, masses: np.ndarray, labels: Labels, frames: np.ndarray, bin_count: int
    ) -> Self | None:
        """Return the parameters for one molecule or complex, or None if it is too small.

        `frames` (T, beads, 3) in Å must be Boltzmann distributed and in random order. The central
        95% of them span half of `bin_count` bins.
        """
        residue_count = len(labels.distinct_residues)
        if len(masses) < _MIN_BEADS and residue_count < _MIN_RESIDUES:
            return None
        candidates = frames[:_MEDOID_CANDIDATES].astype(float)
        medoid = min(candidates, key=lambda frame: compute_rmsd(candidates, frame).mean())
        centroids = None
        if _MIN_RESIDUES <= residue_count <= _MAX_RESIDUES:
            centroids = np.equal.outer(labels.distinct_residues, labels.residues).astype(float)
            centroids /= centroids.sum(1, keepdims=True)
        spec, edges = cls(masses, medoid, centroids, {}), {}
        for name, values in spec.measure_frames(frames).items():
            low, high = np.quantile(values, [0.025, 0.975])
            width = max(2 * (high - low) / bin_count, _MIN_BIN_WIDTH)
            origin = max(0.0, low - width * SHAPE_BIN_COUNT / 3)
            edges[name] = origin + width * np.arange(SHAPE_BIN_COUNT + 1)
        return replace(spec, edges=edges)

    def measure_frames(self, positions: np.ndarray) -> dict[str, np.ndarray]:
        """Return each observable (T,) in Å by name, for frames (T, beads, 3) in Å."""
        return {
            "radius of gyration": compute_gyration_radii(positions, self.masses),
            "RMSD": compute_rmsd(positions, self.central_structure),
        }

    def compute_histogram(self, name: str, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the histogram of the observable's `values` in Å. The end bins have no limit."""
        bins = np.searchsorted(self.edges[name][1:-1], values)
        return np.bincount(bins, weights, SHAPE_BIN_COUNT)
