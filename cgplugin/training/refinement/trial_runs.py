"""The trial runs that refinement compares with a reference.

Both ensembles are compared with their torsional barriers lowered by the same known bias. That does
not move the optimum, and lets short runs sample each basin's true population.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cgplugin.cg.dataset import Dataset
from cgplugin.cg.forcefield import ForceField
from cgplugin.dynamics.boxes import scale_molecule_centers
from cgplugin.dynamics.langevin import Replicas
from cgplugin.dynamics.pressure import compute_mean_pressure
from cgplugin.dynamics.timestep import estimate_stability_limit
from cgplugin.engine import create_backend
from cgplugin.errors import UnstableError
from cgplugin.numerics.cells import compute_volume
from cgplugin.numerics.geometry import compute_dihedrals
from cgplugin.numerics.statistics import (
    compute_angle_histogram,
    compute_effective_sample_size,
    compute_js_divergence,
    resample_indices,
)
from cgplugin.training.refinement.tables import compute_spline_sums, compute_table_divergence
from cgplugin.training.splits import DatasetSplit
from cgplugin.units import BAR, PICOSECOND, compute_thermal_energy

TARGET_OVERLAP = 0.4  # the effective fraction of frames that any reweighting tries to keep
_BIAS_FRACTIONS = (0.0, 0.2, 0.4, 0.6, 0.75)  # of the torsion energy that the bias may cancel
_REPLICA_COUNT, _PERIODIC_REPLICA_COUNT = 48, 4
_FRAME_INTERVAL = 0.3 * PICOSECOND
_BURN_IN_FRACTION = 0.1
# Frames × beads of a run. The minimum suffices for a short reference, whose noise dominates.
_MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT = 160_000, 2_000_000
_MAX_PERIODIC_SAMPLE_COUNT = 250_000  # each bead is a sample, as a single molecule's frame is
_MAX_SPLINE_SUM_COUNT = 50_000_000  # frames × splines that are held in memory
_PRESSURE_FRAME_COUNT, _PRESSURE_CELL_SCALE = 200, 1.002
# The time step of each attempt, as a fraction of the stability limit.
_TIMESTEP_FRACTIONS = (0.75, 0.6, 0.6, 0.6, 0.5, 0.5, 0.5, 0.5)
_PERIODIC_TIMESTEP_FACTOR = 0.5  # collisions are stiffer than any in the start structures


class RefinementTarget:
    """One system's reference, reweighted to the biased ensemble.

    The length of its trial runs grows with its number of frames, whose noise limits the accuracy.
    """

    def __init__(self, force_field: ForceField, split: DatasetSplit) -> None:
        self.split, self._model = split, split.adapt_force_field(force_field)
        torsions = self._model.prior["torsions"]
        kt = compute_thermal_energy(split.training.temperature)
        torsion_model = replace(self._model.select_terms({"torsions": torsions}), cell=None)
        backend = create_backend(torsion_model)

        def compute_biased_weights(data: Dataset) -> dict[float, np.ndarray]:
            energies = backend.evaluate(data.positions)[0] / kt
            energies = energies - energies.max()
            return {f: data.weights * np.exp(f * energies) for f in _BIAS_FRACTIONS}

        # Use the strongest bias that the reference's frames can still be reweighted to.
        weights = compute_biased_weights(split.training)
        sizes = {f: compute_effective_sample_size(weights[f]) for f in _BIAS_FRACTIONS}
        fraction = max(f for f in sizes if sizes[f] > TARGET_OVERLAP * max(sizes.values()))
        self._bias, self.weights = torsions.scale_energies(-fraction), weights[fraction]
        self._validation_weights = compute_biased_weights(split.validation)[fraction]
        self.is_scored_on_tables = self._model.cell is not None or not len(torsions)

    def add_bias(self, force_field: ForceField) -> ForceField:
        """Return `force_field` for this system, with the bias that lowers its barriers."""
        model = self.split.adapt_force_field(force_field)
        return replace(model, prior=model.prior | {"torsion_bias": self._bias})

    def run_trial(
        self, force_field: ForceField, sampling_fraction: float, rng: np.random.Generator
    ) -> TrialRun:
        """Simulate `force_field` with the bias, for `sampling_fraction` of a full run's length.

        After an instability the replicas restart from new frames. The frames before it are kept,
        since they show what to correct.
        """
        model, frame_count = self.add_bias(force_field), len(self.split.training)
        bead_count, is_periodic = len(model.mapping), model.cell is not None
        frame_count = max(frame_count, min(4 * frame_count, _MIN_SAMPLE_COUNT // bead_count))
        frame_count = min(frame_count, _MAX_SAMPLE_COUNT // bead_count)
        replica_count, timestep_limit = _REPLICA_COUNT, estimate_stability_limit(model)
        if is_periodic:
            frame_count = min(4 * frame_count, _MAX_PERIODIC_SAMPLE_COUNT // bead_count)
            replica_count = _PERIODIC_REPLICA_COUNT
            timestep_limit *= _PERIODIC_TIMESTEP_FACTOR
        remaining_count = max(20, int(sampling_fraction * frame_count / replica_count))
        segments, is_stable = [], True
        for fraction in _TIMESTEP_FRACTIONS:
            starts = self.split.sample_starts(self.weights, replica_count, rng)
            timestep = min(fraction * timestep_limit, 40.0)
            replicas = Replicas(model, starts, timestep=timestep, seed=int(rng.integers(2**32)))
            chunks = []
            try:
                for chunk in replicas.run(remaining_count * _FRAME_INTERVAL, _FRAME_INTERVAL):
                    chunks.append(chunk)
            except UnstableError:
                is_stable = False
            frames = np.concatenate(chunks)
            burn_in_count = int(_BURN_IN_FRACTION * len(frames))
            segments.append(frames[burn_in_count:].reshape(-1, bead_count, 3))
            if not (remaining_count := remaining_count - len(frames)):
                break
        if not sum(map(len, segments)):
            raise UnstableError(
                "the force field became numerically unstable before the first frame of every "
                "trial run; train on a longer reference"
            )
        return TrialRun(self, force_field, np.concatenate(segments), is_stable)

    @cached_property
    def reference_sums(self) -> np.ndarray:
        """The weighted mean of `compute_spline_sums` over the training frames."""
        return self._compute_mean_sums(self.split.training, self.weights)

    @cached_property
    def validation_sums(self) -> np.ndarray:
        """The weighted mean of `compute_spline_sums` over the validation frames."""
        return self._compute_mean_sums(self.split.validation, self._validation_weights)

    def _compute_mean_sums(self, data: Dataset, weights: np.ndarray) -> np.ndarray:
        draw_count = min(_MAX_SAMPLE_COUNT // len(data.mapping) + 1, 4 * len(data))
        draws = resample_indices(weights, draw_count, np.random.default_rng(0))
        frame_indices, counts = np.unique(draws, return_counts=True)
        total = np.zeros(())
        for start in range(0, len(frame_indices), 500):
            block = data.select_frames(frame_indices[start : start + 500])
            sums = compute_spline_sums(self._model, block.positions, block.cells)
            total = total + counts[start : start + 500] @ sums
        return total / counts.sum()

    def estimate_noise(self) -> float:
        """Return the score of the training frames, which is due to finite sampling alone."""
        if self.is_scored_on_tables:
            return compute_table_divergence(self.reference_sums, self.validation_sums)
        return self.score_torsions(self.split.training.positions, self.weights)

    def score_torsions(self, positions: np.ndarray, weights: np.ndarray | None) -> float:
        """Return the mean JS divergence from the validation frames, over pairs of torsions."""
        actual = self._compute_histograms(positions, weights)
        validation = self.split.validation.positions
        expected = self._compute_histograms(validation, self._validation_weights)
        return float(np.mean(list(map(compute_js_divergence, actual, expected))))

    def _compute_histograms(
        self, positions: np.ndarray, weights: np.ndarray | None
    ) -> list[np.ndarray]:
        angles = compute_dihedrals(positions, self._bias.beads)
        indices = range(max(1, angles.shape[1] - 1))  # a single torsion gives one 1D histogram
        return [compute_angle_histogram(angles[:, i : i + 2], weights, bins=18) for i in indices]


@dataclass(frozen=True, eq=False)
class TrialRun:
    """The frames of one round's simulation of `force_field`, with the bias of `target`."""

    target: RefinementTarget
    force_field: ForceField
    frames: np.ndarray  # (frames, beads, 3), Å
    is_stable: bool

    @cached_property
    def _model(self) -> ForceField:
        return self.target.split.adapt_force_field(self.force_field)

    @cached_property
    def spline_sums(self) -> np.ndarray:
        """`compute_spline_sums` of as many evenly spaced frames as fit in memory."""
        stride = 1 + len(self.frames) * len(self.target.reference_sums) // _MAX_SPLINE_SUM_COUNT
        return compute_spline_sums(self._model, self.frames[::stride], self._model.cell)

    def compute_score(self) -> float:
        """Return the mean JS divergence from the validation frames.

        It is over pairs of torsions, or, in a periodic system or without torsions, over the
        coordinates of the tables.
        """
        if self.target.is_scored_on_tables:
            return compute_table_divergence(self.spline_sums.mean(0), self.target.validation_sums)
        return self.target.score_torsions(self.frames, None)

    def compute_excess_pressure(self, pressure: float | None) -> tuple[float, np.ndarray] | None:
        """Return a liquid's excess over `pressure` (bar) in eV/Å³, or None for any other system.

        The second value is its derivative by the amplitude, in kT, of each spline.
        """
        model = self._model
        cell, mapping = model.cell, model.mapping
        if pressure is None or cell is None or not mapping.is_liquid(cell):
            return None
        frames = self.frames[:: 1 + len(self.frames) // _PRESSURE_FRAME_COUNT].astype(float)
        excess = compute_mean_pressure(model, frames, [cell] * len(frames)) - pressure * BAR
        mean_sums = []
        for scaled_cell in (cell, _PRESSURE_CELL_SCALE * cell):
            positions = scale_molecule_centers(mapping, frames[::5], cell, scaled_cell)
            mean_sums.append(compute_spline_sums(model, positions, scaled_cell).mean(0))
        volume_change = (_PRESSURE_CELL_SCALE**3 - 1) * compute_volume(cell)
        kt = compute_thermal_energy(model.temperature)
        return excess, -kt * (mean_sums[1] - mean_sums[0]) / volume_change
