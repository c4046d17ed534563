"""A relative-entropy step on the network, by reweighting the frames of its last trial run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from cgplugin.cg.forcefield import ForceField, Network
from cgplugin.cg.model import NetworkEnergy
from cgplugin.cg.prior import Terms, tabulate_periodic
from cgplugin.engine import create_backend
from cgplugin.numerics.geometry import compute_dihedrals
from cgplugin.numerics.statistics import compute_effective_sample_size, resample_indices
from cgplugin.runtime.devices import get_torch_device
from cgplugin.training.force_matching import MatchingObjective
from cgplugin.training.loop import compute_learning_rate_factor
from cgplugin.training.refinement.trial_runs import TARGET_OVERLAP, TrialRun
from cgplugin.training.system_network import SystemNetwork
from cgplugin.units import compute_thermal_energy

_BATCH_BEAD_COUNT = 3_072
_EPOCHS_PER_ROUND = 1.5
_MAX_SAMPLE_COUNT = 4_000_000  # frames × beads that are drawn in a round
_MIN_STEPS_WITHOUT_FORCES = 100  # the network then has had no force matching
_FORCE_WEIGHT = 0.3  # Å²/eV²
_HARMONICS = np.arange(1, 11)
_HARMONIC_SCALES = 0.1 / _HARMONICS  # eV at an amplitude of 1, so that high harmonics learn slowly
_OUTLIER_DEVIATIONS = 3.0  # standard deviations below the mean of the reference's energies


@dataclass(frozen=True)
class ReweightingConfig:
    """The hyperparameters of one round's step."""

    sampling_fraction: float  # of the full effort; the number of updates follows its square root
    learning_rate: float
    damping: float  # the step is shortened by at least 1 + damping
    device: str


def choose_batch_size(bead_count: int) -> int:
    """Return the number of frames that a batch takes from the reference, and from the run."""
    return max(48, _BATCH_BEAD_COUNT // bead_count)


def take_reweighting_step(
    force_field: ForceField,
    runs: Sequence[TrialRun],
    config: ReweightingConfig,
    rng: np.random.Generator,
) -> ForceField:
    """Return `force_field`, which must have a network, with updated weights and torsion tables.

    They minimize ⟨ΔU⟩_reference + ln ⟨exp(−ΔU)⟩_run, with ΔU in kT, plus a small force loss.
    """
    network = NetworkEnergy.from_network(force_field.mapping, cast(Network, force_field.network))
    network.to(get_torch_device(config.device))
    correction = _TorsionCorrection(force_field.prior["torsions"])
    optimizer = torch.optim.Adam([*network.parameters(), correction.amplitudes], fused=True)
    losses = [_SystemLoss(force_field, network, correction, run, config.damping) for run in runs]
    full_step_count = np.mean([loss.step_count for loss in losses])
    step_count = max(10, round(config.sampling_fraction**0.5 * full_step_count))
    batches = [
        resample_indices(loss.weights, step_count * loss.batch_size, rng).reshape(step_count, -1)
        for loss in losses
    ]
    for step in range(step_count):
        factor = compute_learning_rate_factor(step, step_count)
        optimizer.param_groups[0]["lr"] = config.learning_rate * factor
        optimizer.zero_grad()
        for loss, reference_indices in zip(losses, batches, strict=True):
            loss(reference_indices[step], rng).backward()
        optimizer.step()
    prior = force_field.prior | {"torsions": correction.to_terms()}
    return replace(force_field, prior=prior, network=network.to_network())


def _evaluate_fourier_basis(angles: np.ndarray) -> np.ndarray:
    phases = angles[..., None] * _HARMONICS
    return np.concatenate([np.cos(phases), np.sin(phases)], -1) * np.tile(_HARMONIC_SCALES, 2)


class _TorsionCorrection:
    """A Fourier series for each torsion table, for detail that a distance network smooths out."""

    def __init__(self, torsions: Terms) -> None:
        self._torsions = torsions
        self.amplitudes = torch.zeros(len(torsions.ranges), 2 * len(_HARMONICS), requires_grad=True)

    def __call__(self, torsions: Terms, positions: np.ndarray) -> Tensor:
        """Return the correction's energies (frames,) in eV, on the `torsions` of one system."""
        basis = _evaluate_fourier_basis(compute_dihedrals(positions, torsions.beads))
        amplitudes = self.amplitudes[torch.tensor(torsions.table_indices)]
        return (torch.tensor(basis, dtype=torch.float32) * amplitudes).sum((1, 2))

    def to_terms(self) -> Terms:
        """Return the torsions with the correction added to their tables."""

        def tabulate_series(amplitudes: np.ndarray) -> np.ndarray:
            return tabulate_periodic(lambda angles: _evaluate_fourier_basis(angles) @ amplitudes)[0]

        coefficients = self._torsions.coefficients
        changes = [tabulate_series(row) for row in self.amplitudes.detach().numpy()]
        coefficients = coefficients + np.reshape(changes, coefficients.shape)
        return replace(self._torsions, coefficients=coefficients)


class _SystemLoss:
    """The loss on one data set and its trial run.

    A penalty on the variance of ΔU shortens the step by 1 + `damping`, and by more while the
    overlap of the run's frames with the updated model is below `TARGET_OVERLAP`. It covers the
    reference's frames too, or the energy would fall without limit where the run has no samples.
    """

    def __init__(
        self,
        force_field: ForceField,
        network: NetworkEnergy,
        correction: _TorsionCorrection,
        run: TrialRun,
        damping: float,
    ) -> None:
        target = run.target
        model, data = target.split.adapt_force_field(force_field), target.split.training
        self._run_frames, self._reference_frames = run.frames, data.positions
        self._network = SystemNetwork(network, data.mapping)
        self._kt = compute_thermal_energy(data.temperature)
        self._correction, self._torsions = correction, model.prior["torsions"]
        self._matching = MatchingObjective(network, model, data, 0.0) if data.has_forces else None
        self._initial_backends = (
            create_backend(target.add_bias(force_field).without_network()),
            create_backend(model.select_terms({}, model.network)),
        )
        self._damping = self._penalty = damping
        self.weights, self.batch_size = target.weights, choose_batch_size(len(data.mapping))
        frame_count = min(_EPOCHS_PER_ROUND * len(data), _MAX_SAMPLE_COUNT / len(data.mapping))
        min_step_count = 0 if data.has_forces else _MIN_STEPS_WITHOUT_FORCES
        self.step_count = max(frame_count / self.batch_size, min_step_count)

    def __call__(self, reference_indices: np.ndarray, rng: np.random.Generator) -> Tensor:
        run_indices = rng.integers(len(self._run_frames), size=self.batch_size)
        frames = [self._reference_frames[reference_indices], self._run_frames[run_indices]]
        positions = np.concatenate(frames, dtype=np.float32)
        prior_energies, initial_energies = (
            torch.from_numpy(backend.evaluate(positions)[0] / self._kt).float()
            for backend in self._initial_backends
        )
        energies = self._network(torch.from_numpy(positions)).sum(1)
        energies = (energies + self._correction(self._torsions, positions)) / self._kt
        loss, changes = _compute_relative_entropy(
            prior_energies + energies, energies - initial_energies
        )
        weights = (-changes.detach()).softmax(0).numpy()
        overlap = compute_effective_sample_size(weights) / len(changes)
        growth = np.exp(0.3 * (TARGET_OVERLAP - overlap))
        self._penalty = max(self._damping, (1 + self._penalty) * growth - 1)
        loss = loss + self._penalty / 2 * changes.var()
        if self._matching:
            loss = loss + _FORCE_WEIGHT * self._matching(reference_indices[: self.batch_size // 8])
        return loss


def _compute_relative_entropy(energies: Tensor, changes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the loss, and the `changes` of the frames that were not low-energy outliers.

    Both arguments are in kT, with reference frames in their first half and the run's in the second.
    Reweighting raises a deep spurious minimum by only a few kT per round, so frames far below all
    those of the reference are penalized directly.
    """
    reference_energies, run_energies = energies.chunk(2)
    reference_changes, run_changes = changes.chunk(2)
    threshold = reference_energies.mean() - _OUTLIER_DEVIATIONS * reference_energies.std().detach()
    was_outlier = run_energies - run_changes < threshold - reference_changes.mean()
    loss = reference_changes.mean() + (-run_changes).logsumexp(0)
    loss = loss + (threshold - run_energies).relu().mean()
    return loss, torch.cat([reference_changes, run_changes[~was_outlier]])
