"""Parallel tempering (replica exchange), and the reweighting of its frames to one temperature."""

from typing import Any

import numpy as np

from cgplugin import modelfile
from cgplugin.cg.forcefield import ForceField
from cgplugin.dynamics.langevin import Replicas
from cgplugin.engine.integration import IntegrationResult
from cgplugin.errors import InputError

MAX_TEMPERATURE_COUNT = 1_000
_SWAP_INTERVAL = 100  # steps
# The difference of adjacent mean energies, in standard deviations. It gives 35% acceptance.
_ENERGY_SPACING = 1.3


def build_temperature_ladder(
    min_temperature: float, max_temperature: float, bead_count: int, rungs: int | None = None
) -> np.ndarray:
    """Return `rungs` geometrically spaced temperatures in K.

    The default number is the one that a harmonic system of `bead_count` beads needs.
    """
    if not min_temperature < max_temperature < np.inf:
        raise InputError(
            f"`tempering` must be finite and above the run's temperature of {min_temperature:g} K; "
            f"got {max_temperature:g} K"
        )
    energy_range = np.log(max_temperature / min_temperature) * np.sqrt(1.5 * bead_count)
    count = 1 + int(np.ceil(energy_range / _ENERGY_SPACING)) if rungs is None else rungs
    if not 2 <= count <= MAX_TEMPERATURE_COUNT:
        raise InputError(
            f"tempering up to {max_temperature:g} K would use {count:,} temperatures; expected 2 "
            f"to the limit of {MAX_TEMPERATURE_COUNT:,}; change `rungs` or `tempering`"
        )
    return np.geomspace(min_temperature, max_temperature, count)


def check_replica_count(replica_count: int, temperature_count: int) -> None:
    """Raise `InputError` unless the replicas form complete temperature ladders."""
    if replica_count % temperature_count:
        raise InputError(
            f"`replicas` must be a multiple of {temperature_count}, the number of temperatures; "
            f"got {replica_count}"
        )


class ReplicaExchange(Replicas):
    """Replicas that swap configurations with those at the adjacent temperatures.

    Replica i stays at `temperatures[i % len(temperatures)]`. `swap_counts` (2, temperatures − 1)
    holds the accepted and the attempted swaps between each temperature and the next.
    """

    def __init__(
        self,
        force_field: ForceField,
        positions: np.ndarray,
        temperatures: np.ndarray,
        **options: Any,
    ) -> None:
        self._temperature_count = len(temperatures)
        check_replica_count(len(positions), len(temperatures))
        replica_temperatures = np.resize(temperatures, len(positions))
        super().__init__(force_field, positions, temperature=replica_temperatures, **options)
        self.swap_counts = np.zeros((2, len(temperatures) - 1), int)

    def create_checkpoint(self) -> modelfile.FileContents:
        """Return a copy of the state between two chunks, with the swap counts."""
        checkpoint = super().create_checkpoint()
        checkpoint.manifest["swaps"] = self.swap_counts.tolist()
        return checkpoint

    def restore_checkpoint(self, checkpoint: modelfile.FileContents) -> None:
        """Continue from the result of `create_checkpoint`."""
        super().restore_checkpoint(checkpoint)
        self.swap_counts[:] = checkpoint.manifest["swaps"]

    def _advance_to(self, stop: int, save_steps: np.ndarray) -> IntegrationResult:
        chunks, failure, first_step = [], None, self.step
        while self.step < stop and not failure:
            end = min(stop, (self.step // _SWAP_INTERVAL + 1) * _SWAP_INTERVAL)
            saved = slice(*np.searchsorted(save_steps, [self.step, end], side="right"))
            frames, failure = super()._advance_to(end, save_steps[saved])
            chunks.append(frames)
            if end % _SWAP_INTERVAL == 0 and not failure:
                self._attempt_swaps(end // _SWAP_INTERVAL)
        if failure:  # as in `Replicas`, a failed chunk is not progress that could be checkpointed
            self._state.step = first_step
        return IntegrationResult(np.concatenate(chunks), failure)

    def _attempt_swaps(self, attempt: int) -> None:
        """Apply the Metropolis test to the even or the odd pairs, by the parity of `attempt`."""
        energies, forces = self._backend.evaluate(self.positions)
        levels, kts = np.arange(len(energies)) % self._temperature_count, self._kts
        lower = np.flatnonzero((levels % 2 == attempt % 2) & (levels < self._temperature_count - 1))
        log_ratios = (1 / kts[lower] - 1 / kts[lower + 1]) * (energies[lower] - energies[lower + 1])
        rng = np.random.default_rng([self._state.seed, attempt])
        is_accepted = -rng.exponential(size=len(lower)) < log_ratios
        np.add.at(self.swap_counts[0], levels[lower], is_accepted)
        np.add.at(self.swap_counts[1], levels[lower], 1)
        source, swapped = np.arange(len(energies)), lower[is_accepted]
        source[swapped], source[swapped + 1] = swapped + 1, swapped
        # Only the on-step velocities are independent of the positions, so those are rescaled.
        half_step = (self._state.coefficients[..., :1] * forces / 2)[source]
        scales = np.sqrt(kts / kts[source])[:, None, None]
        self.velocities[:] = scales * (self.velocities[source] + half_step) - half_step
        self.positions[:] = self.positions[source]


def compute_mbar_weights(energies: np.ndarray, kts: np.ndarray, target_kt: float) -> np.ndarray:
    """Return MBAR weights at `target_kt`, which sum to 1 and have the shape of `energies`.

    `energies` (temperatures, frames) were sampled at the thermal energies `kts`, all in eV.
    """
    from scipy.special import logsumexp, softmax  # slow to import, and most runs do not need it

    reduced = np.outer(1 / kts, energies.ravel() - energies.mean())
    means = energies.mean(axis=1) - energies.mean()
    free_energies = np.cumsum([0, *(np.diff(1 / kts) * (means[1:] + means[:-1]) / 2)])
    for _ in range(50):  # Newton's method, starting from thermodynamic integration
        probabilities = softmax(free_energies[:, None] - reduced, axis=0)
        totals = probabilities.sum(axis=1)
        hessian = np.diag(totals) - probabilities @ probabilities.T
        step = np.linalg.lstsq(hessian, totals - totals.mean(), 1e-10)[0]
        free_energies -= step / max(1, np.abs(step).max())
        if np.abs(step).max() < 1e-8:
            break
    log_mixture = logsumexp(free_energies[:, None] - reduced, axis=0)
    return softmax(-reduced[0] * kts[0] / target_kt - log_mixture).reshape(energies.shape)
