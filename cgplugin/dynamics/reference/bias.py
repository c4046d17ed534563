"""An adaptive bias that lowers torsional barriers, and the weights that remove its effect.

One small group of torsions is biased at a time, or none, and the walker moves between these
ensembles by Gibbs sampling. The weight of a frame is therefore at most 1 / _UNBIASED_FRACTION, for
any number of torsions. Energies are in units of kT, and angles in radians.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

HARMONICS = np.arange(1, 7)
_GROUP_SIZE = 3
_UNBIASED_FRACTION = 0.3
_BIAS_FACTOR = 8.0  # the converged bias divides free-energy barriers by this factor
_MAX_BIAS_ENERGY = 13.0
_KERNEL_WIDTH = 0.2
_BIN_COUNT = 72
_MAX_FIXED_BIAS_GROUPS = 2
_UPDATE_RATIO = 1.02  # of the frame counts at consecutive updates


@dataclass(frozen=True)
class TorsionBias:
    """A bias in which torsion t adds Re Σ_n amplitudes[t, n] exp(inθ) while its group is active."""

    amplitudes: np.ndarray  # (T, harmonics), complex
    offsets: np.ndarray  # (groups,), which make every group active equally often

    @classmethod
    def create_flat(cls, torsion_count: int) -> Self:
        """Return a bias that is zero everywhere."""
        group_count = max(1, -(-torsion_count // _GROUP_SIZE))
        return cls(np.zeros((torsion_count, len(HARMONICS)), complex), np.zeros(group_count))

    @property
    def groups(self) -> np.ndarray:
        """The group index (T,) of each torsion. Groups are contiguous, as φ and ψ are."""
        return np.arange(len(self.amplitudes)) * len(self.offsets) // max(1, len(self.amplitudes))

    def compute_energies(self, angles: np.ndarray) -> np.ndarray:
        """Return each group's bias energy (..., groups) at the torsion `angles` (..., T)."""
        per_torsion = (self.amplitudes * np.exp(1j * angles[..., None] * HARMONICS)).real.sum(-1)
        return per_torsion @ np.eye(len(self.offsets))[self.groups] + self.offsets

    def compute_densities(self, angles: np.ndarray) -> np.ndarray:
        """Return the mixture components (..., groups + 1), relative to the Boltzmann density.

        The last component is the unbiased ensemble.
        """
        biased = np.exp(-self.compute_energies(angles))
        biased *= (1 - _UNBIASED_FRACTION) / len(self.offsets)
        return np.concatenate([biased, np.full((*biased.shape[:-1], 1), _UNBIASED_FRACTION)], -1)

    def compute_weights(self, angles: np.ndarray) -> np.ndarray:
        """Return the Boltzmann weights of frames sampled under this bias. Their mean is near 1."""
        return 1 / self.compute_densities(angles).sum(-1)

    def draw_group(self, angles: np.ndarray, rng: np.random.Generator) -> int:
        """Draw the next group to bias at `angles` (T,). The number of groups means none."""
        cumulative = self.compute_densities(angles).cumsum()
        return int(cumulative.searchsorted(rng.random() * cumulative[-1]))


class BiasLearner:
    """Raises the bias at the angles that the walkers have sampled, as OPES-explore does.

    It counts samples without Boltzmann weights, which would respond slowly to a trapped walker.
    """

    def __init__(self, torsion_count: int) -> None:
        self.bias = TorsionBias.create_flat(torsion_count)
        self._histograms = np.zeros((torsion_count, _BIN_COUNT))
        self._angles: list[np.ndarray] = []
        self._weights: list[np.ndarray] = []
        self._frame_count = self._next_update_frame_count = 0.0

    @property
    def is_always_adaptive(self) -> bool:
        """Whether the bias must keep adapting during production.

        A long chain keeps reaching new conformations, in which a fixed bias would trap it.
        """
        return len(self.bias.offsets) > _MAX_FIXED_BIAS_GROUPS

    def add_samples(self, angles: np.ndarray) -> None:
        """Add `angles` (frames, T) that were sampled under the current bias, and update it."""
        weights = self.bias.compute_weights(angles)
        activities = (self.bias.compute_densities(angles) * weights[:, None])[:, self.bias.groups]
        for counts, column, activity in zip(self._histograms, angles.T, activities.T, strict=True):
            counts += np.histogram(column, _BIN_COUNT, (-np.pi, np.pi), weights=activity)[0]
        self._angles.append(angles)
        self._weights.append(weights)
        self._frame_count += len(angles)
        if self._frame_count >= self._next_update_frame_count:
            self._next_update_frame_count = _UPDATE_RATIO * self._frame_count
            self._update_bias()

    def _update_bias(self) -> None:
        grid = (np.arange(_BIN_COUNT) + 0.5) * (2 * np.pi / _BIN_COUNT) - np.pi
        density = self._histograms @ np.exp((np.cos(grid[:, None] - grid) - 1) / _KERNEL_WIDTH**2)
        floor = np.exp(-_MAX_BIAS_ENERGY / (_BIAS_FACTOR - 1))
        potential = (_BIAS_FACTOR - 1) * np.log(density / density.max(1, keepdims=True) + floor)
        amplitudes = potential @ np.exp(-1j * grid[:, None] * HARMONICS) * (2 / _BIN_COUNT)
        unshifted = TorsionBias(amplitudes, np.zeros_like(self.bias.offsets))
        energies = unshifted.compute_energies(np.vstack(self._angles))
        means = np.average(np.exp(-energies), axis=0, weights=np.concatenate(self._weights))
        self.bias = TorsionBias(amplitudes, np.log(means))
