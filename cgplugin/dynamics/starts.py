"""Initial positions for the replicas of a coarse-grained run."""

import numpy as np

from cgplugin.cg.forcefield import ForceField
from cgplugin.engine import create_backend
from cgplugin.errors import InputError
from cgplugin.numerics.geometry import compute_dihedrals
from cgplugin.numerics.statistics import resample_indices
from cgplugin.units import compute_thermal_energy

_MAX_PEAK_COUNT = 6
_KERNEL_WIDTH = 0.25  # rad


def start_positions(
    force_field: ForceField, count: int, kind: str = "boltzmann", seed: int = 0
) -> np.ndarray:
    """Draw `count` start configurations, with shape (count, beads, 3) in Å.

    `kind` "boltzmann" draws from the reference frames that the force field stores. "minima" draws
    from `find_torsional_minima`, with Boltzmann weights.
    """
    rng = np.random.default_rng(seed)
    if kind == "boltzmann":
        starts = force_field.starts
        if torsions := force_field.prior.get("torsions"):
            # Stratifying along a slow coordinate lets even a few replicas represent a rare basin.
            starts = starts[np.argsort(compute_dihedrals(starts, torsions.beads[:1])[:, 0])]
        return starts[resample_indices(np.ones(len(starts)), count, rng)]
    if kind != "minima":
        raise InputError(f"`start` must be boltzmann or minima, got {kind!r}")
    positions, energies = find_torsional_minima(force_field)
    weights = np.exp((energies.min() - energies) / compute_thermal_energy(force_field.temperature))
    return positions[resample_indices(weights, count, rng)]


def find_torsional_minima(force_field: ForceField) -> tuple[np.ndarray, np.ndarray]:
    """Minimize the energy from the highest density peaks of the starts in torsion space.

    Returns the positions (M, beads, 3) in Å and the energies (M,) in eV of the distinct minima.
    """
    from scipy.optimize import minimize  # slow to import, and most runs do not need it

    if force_field.cell is not None or "torsions" not in force_field.prior:
        raise InputError(
            "`start='minima'` needs a single molecule with torsions; use `start='boltzmann'`"
        )
    torsions = force_field.prior["torsions"].beads

    def compute_similarity(positions: np.ndarray) -> np.ndarray:
        phases = np.exp(1j * compute_dihedrals(positions, torsions))
        return np.exp(((phases @ phases.conj().T).real - len(torsions)) / _KERNEL_WIDTH**2)

    kernel = compute_similarity(force_field.starts)
    density = kernel.sum(1)
    order = np.argsort(-density, kind="stable")
    has_denser_neighbor = np.tril(kernel[np.ix_(order, order)] > np.exp(-2), -1).any(1)
    backend = create_backend(force_field)

    def compute_energy_and_gradient(coordinates: np.ndarray) -> tuple[float, np.ndarray]:
        energy, forces = backend.evaluate_frame(coordinates.reshape(-1, 3))
        return energy, -forces.ravel()

    peaks = force_field.starts[order[~has_denser_neighbor][:_MAX_PEAK_COUNT]].astype(float)
    results = [
        minimize(compute_energy_and_gradient, x.ravel(), jac=True, method="L-BFGS-B") for x in peaks
    ]
    positions = np.reshape([result.x for result in results], peaks.shape)
    is_distinct = ~np.tril(compute_similarity(positions) > np.exp(-1), -1).any(1)
    return positions[is_distinct], np.array([result.fun for result in results])[is_distinct]
