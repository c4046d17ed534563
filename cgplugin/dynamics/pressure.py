"""Calibration of a liquid's force field to the pressure of its reference.

Matching the structure leaves a pressure error of up to thousands of bar, so a barostat would expand
or compress the box. An energy term proportional to the volume corrects it and changes no force.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from cgplugin.cg.forcefield import ForceField
from cgplugin.dynamics.langevin import Replicas
from cgplugin.dynamics.starts import start_positions
from cgplugin.engine import create_backend
from cgplugin.numerics.cells import compute_volume
from cgplugin.runtime.progress import Progress, ignore_progress
from cgplugin.units import BAR, PICOSECOND, compute_thermal_energy

_SAMPLED_BEADS = 1_000_000
_REPLICA_COUNT = 4
_FRAME_INTERVAL = 0.1 * PICOSECOND


def compute_mean_pressure(
    force_field: ForceField, positions: np.ndarray, cells: Iterable[np.ndarray]
) -> float:
    """Return the mean pressure in eV/Å³, including the ideal-gas term of the beads.

    `positions` has shape (frames, beads, 3), and `cells` has one (3, 3) cell per frame, in Å.
    """
    backend, kt = create_backend(force_field), compute_thermal_energy(force_field.temperature)
    pressures = [
        len(frame) * kt / compute_volume(cell)
        - np.trace(backend.evaluate_with_stress(frame, cell)[2]) / 3
        for frame, cell in zip(positions, cells, strict=True)
    ]
    return float(np.mean(pressures))


def calibrate_pressure(
    force_field: ForceField, pressure: float, progress: Progress = ignore_progress
) -> ForceField:
    """Return a copy whose `pressure_offset` gives its box the mean `pressure`, in bar.

    A force field that is not a liquid, such as a solute without its solvent, is returned unchanged.
    """
    cell, bead_count = force_field.cell, len(force_field.mapping)
    if cell is None or not force_field.mapping.is_liquid(cell):
        return force_field
    uncorrected = replace(force_field, pressure_offset=0.0)
    replicas = Replicas(uncorrected, start_positions(uncorrected, _REPLICA_COUNT))
    frame_count, chunks = int(np.clip(_SAMPLED_BEADS / bead_count / _REPLICA_COUNT, 30, 1000)), []
    for frames in replicas.run(frame_count * _FRAME_INTERVAL, _FRAME_INTERVAL):
        chunks.append(frames)
        progress("Pressure", sum(map(len, chunks)), frame_count)
    positions = np.concatenate(chunks)[frame_count // 10 :].reshape(-1, bead_count, 3)
    offset = compute_mean_pressure(uncorrected, positions, [cell] * len(positions)) - pressure * BAR
    provenance = force_field.provenance | {"pressure": pressure}
    return replace(force_field, pressure_offset=offset, provenance=provenance)
