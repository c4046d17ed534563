"""A penalty that keeps a liquid's network from favoring densities above those of its data.

Without it the network extrapolates, and about once per nanosecond a bead attracts a dozen
neighbors irreversibly.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from cgplugin.cg.forcefield import ForceField
from cgplugin.dynamics.boxes import minimize_clashes, scale_molecule_centers
from cgplugin.dynamics.langevin import Replicas
from cgplugin.dynamics.timestep import estimate_stability_limit
from cgplugin.errors import UnstableError
from cgplugin.numerics.cells import compute_widths
from cgplugin.training.system_network import SystemNetwork

_DENSITY_RATIOS = (1.15, 1.3, 1.45, 1.6, 1.8, 2.0)  # to the reference's density
_TEMPERATURE_FACTOR = 2.0
_FRAMES_PER_DENSITY, _STEPS_PER_FRAME = 20, 30
_THRESHOLD_DEVIATIONS = 2.0  # standard deviations below the mean energy of a type in the data
_PENALTY_WEIGHT = 10.0  # 1/Å²


class HighDensityPenalty:
    """A penalty on low bead energies in hot, compressed runs of a periodic force field's prior."""

    def __init__(self, force_field: ForceField) -> None:
        mapping, reference_cell = force_field.mapping, np.asarray(force_field.cell)
        self._one_hot_types = torch.eye(len(mapping.type_names))[mapping.type_indices].float()
        self._frames: list[tuple[Tensor, np.ndarray]] = []
        positions, previous_cell = force_field.starts[0].astype(float), reference_cell
        min_scale = 2.001 * force_field.cutoff / compute_widths(reference_cell).min()
        temperature = _TEMPERATURE_FACTOR * force_field.temperature
        for ratio in _DENSITY_RATIOS:
            cell = reference_cell * min(1.0, max(ratio ** (-1 / 3), min_scale))
            starts = scale_molecule_centers(mapping, positions, previous_cell, cell)[None]
            model = minimize_clashes(replace(force_field, network=None, cell=cell, starts=starts))
            timestep = 0.2 * estimate_stability_limit(model)
            friction, interval = 0.05 / timestep, _STEPS_PER_FRAME * timestep
            replicas = Replicas(
                model, model.starts, timestep=timestep, friction=friction, temperature=temperature
            )
            with suppress(UnstableError):  # the frames before the instability are still usable
                for frames in replicas.run(_FRAMES_PER_DENSITY * interval, interval):
                    self._frames += [(torch.tensor(frame), cell[None]) for frame in frames]
                positions, previous_cell = replicas.positions[0], cell

    def __call__(self, network: SystemNetwork, data_energies: Tensor, frame_index: int) -> Tensor:
        """Return the penalty on the compressed frame `frame_index`, modulo their number.

        `data_energies` (frames, beads) are the network's bead energies in eV on training frames.
        """
        if not self._frames:
            return torch.zeros(())
        mean = self._average_by_type(data_energies)
        deviation = self._average_by_type((data_energies - mean).square()).sqrt().detach()
        threshold = mean - _THRESHOLD_DEVIATIONS * deviation
        energies = network(*self._frames[frame_index % len(self._frames)])
        return _PENALTY_WEIGHT * (threshold - energies).relu().square().mean()

    def _average_by_type(self, values: Tensor) -> Tensor:
        """Return, for each bead, the mean of `values` (frames, beads) over its type."""
        one_hot = self._one_hot_types
        return one_hot @ (values.mean(0) @ one_hot / one_hot.sum(0).clamp(min=1))
