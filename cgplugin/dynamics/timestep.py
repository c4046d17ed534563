"""Selection of the longest time step that is stable and leaves the ensemble unbiased."""

from dataclasses import replace

import numpy as np

from cgplugin.cg.forcefield import ForceField
from cgplugin.dynamics.langevin import Replicas
from cgplugin.dynamics.starts import start_positions
from cgplugin.engine import create_backend
from cgplugin.errors import UnstableError
from cgplugin.runtime.progress import Progress, ignore_progress
from cgplugin.units import ACCELERATION, PICOSECOND, compute_thermal_energy

_CANDIDATES = (40.0, 25.0, 20.0, 16.0, 12.0, 10.0, 9.0, 8.0, 7.0, 6.0, 5.0, 4.0, 3.0, 2.0, 1.0, 0.5)
_SAFETY_FACTOR = 1.15  # a time step that is longer by this factor must be stable too
_MAX_BIAS = 0.02  # relative, in the temperature; up to twice that if within 2 standard errors
_MAX_TEST_STEPS = 5_000
_MAX_BEAD_STEPS = 3_000_000
_TEST_BEAD_COUNT = 512  # summed over replicas
_TEST_FRICTION = 5 / PICOSECOND  # vibrational energies decorrelate quickly, so means converge


def estimate_stability_limit(force_field: ForceField) -> float:
    """Return 2/ω in fs for the fastest vibration in the start structures, by power iteration."""
    hessian = _Hessian(force_field)
    positions = start_positions(force_field, _choose_replica_count(force_field))
    mode = np.random.default_rng(0).normal(size=positions.shape)
    for _ in range(30):
        mode /= np.linalg.norm(mode, axis=(1, 2), keepdims=True) + 1e-300
        mode = hessian.multiply_vectors(positions, mode)
    return float(2 / np.sqrt(np.linalg.norm(mode, axis=(1, 2)).max() + 1e-30))


def select_timestep(force_field: ForceField, progress: Progress = ignore_progress) -> ForceField:
    """Return a copy with the longest time step that passes, and the test result in its provenance.

    In a Boltzmann ensemble ⟨|∇U|²⟩ = kT ⟨∇²U⟩. A time step passes if it is stable and this
    configurational temperature equals the force field's.
    """
    progress("Time step", 0, 1)
    hessian, limit = _Hessian(force_field), estimate_stability_limit(force_field)
    starts = start_positions(force_field, _choose_replica_count(force_field))
    kt = compute_thermal_energy(force_field.temperature)
    step_count = int(np.clip(_MAX_BEAD_STEPS // starts[..., 0].size, 600, _MAX_TEST_STEPS))

    def sample_frames(timestep: float) -> np.ndarray:
        replicas = Replicas(force_field, starts, timestep=timestep, friction=_TEST_FRICTION)
        return replicas.sample(step_count * timestep, 20 * timestep)[20:].swapaxes(0, 1)

    for timestep in (step for step in _CANDIDATES if step * _SAFETY_FACTOR < limit):
        try:
            sample_frames(timestep * _SAFETY_FACTOR)
            blocks = np.array_split(np.concatenate(sample_frames(timestep)), max(8, len(starts)))
        except UnstableError:
            continue
        biases = np.array([hessian.estimate_kt(block) / kt - 1 for block in blocks])
        bias, error = float(biases.mean()), float(biases.std(ddof=1) / np.sqrt(len(biases)))
        if abs(bias) < max(_MAX_BIAS, min(2 * error, 2 * _MAX_BIAS)):
            result = {"stability_limit": limit, "temperature_bias": bias, "standard_error": error}
            progress("Time step", 1, 1, f"{timestep:g} fs")
            provenance = force_field.provenance | {"timestep_test": result}
            return replace(force_field, timestep=timestep, provenance=provenance)
    raise UnstableError(
        f"the force field is unstable or biased at every time step down to {_CANDIDATES[-1]:g} fs; "
        "train on a longer reference, with refinement"
    )


class _Hessian:
    """Second derivatives in mass-weighted coordinates, in 1/fs², from differences of forces."""

    def __init__(self, force_field: ForceField) -> None:
        self._backend = create_backend(force_field)
        self._scale = np.sqrt(ACCELERATION / force_field.mapping.masses)[:, None]
        self._rng = np.random.default_rng(0)

    def _compute_forces(self, positions: np.ndarray) -> np.ndarray:
        return self._scale * self._backend.evaluate(positions)[1]

    def multiply_vectors(self, positions: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """Return the Hessian–vector products. All three arrays are (frames, beads, 3)."""
        shift = 0.05 * self._scale * vectors  # about 0.001 Å
        backward, forward = positions - shift, positions + shift
        return (self._compute_forces(backward) - self._compute_forces(forward)) / 0.1

    def estimate_kt(self, frames: np.ndarray) -> float:
        """Return ⟨|∇U|²⟩ / ⟨∇²U⟩ in eV, with Hutchinson's estimator of the trace."""
        signs = self._rng.choice([-1.0, 1.0], frames.shape)
        trace = (signs * self.multiply_vectors(frames, signs)).sum()
        return np.square(self._compute_forces(frames)).sum() / trace


def _choose_replica_count(force_field: ForceField) -> int:
    """Return the number of test replicas, which is lower for a wide and thus slow network."""
    width = force_field.network.architecture.features if force_field.network else 0
    return max(
        8 if force_field.cell is None else 2,
        _TEST_BEAD_COUNT // len(force_field.mapping) // max(1, width // 32),
    )
