"""The electrostatic energy and forces of multipoles that are predicted for each geometry."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from cgplugin.chemistry.structure import Structure
from cgplugin.electrostatics import pairs
from cgplugin.multipoles.model import MultipoleModel, Prediction
from cgplugin.multipoles.structure import replace_positions


class MultipoleTerm:
    """The energy term of one `structure`, whose bonds, fragments and charges stay fixed.

    Positions have the shape (N, 3) and are in Å. `scales` are as in `pairs.PairScales`.
    """

    def __init__(
        self,
        model: MultipoleModel,
        structure: Structure,
        scales: Sequence[float] = pairs.AMOEBA_SCALES,
    ) -> None:
        self.model, self.structure, self._factors = model, structure, scales

    @cached_property
    def scales(self) -> pairs.PairScales:
        """The scale factor of each pair of atoms."""
        return pairs.PairScales.from_structure(self.structure, self._factors)

    def predict(self, positions: np.ndarray) -> Prediction:
        """Return the multipoles at `positions`."""
        return self.model.predict_prepared([replace_positions(self.structure, positions)])[0]

    def compute_energy(self, prediction: Prediction) -> float:
        """Return the energy of `prediction` in eV."""
        return self._compute_pair_energy(prediction).energy

    def decompose_energy(self, prediction: Prediction) -> pairs.Decomposition:
        """Return the energy of `prediction` in eV, by pair of orders and by pair of fragments."""
        return pairs.decompose_energy(prediction.positions, prediction.packed(), self.scales)

    def compute_forces(self, positions: np.ndarray) -> tuple[Prediction, float, np.ndarray]:
        """Return the multipoles, the energy in eV and the forces in eV/Å. This requires torch."""
        prediction, backpropagate = self._jacobian(replace_positions(self.structure, positions))
        energy, grad_positions, grad_moments = self._compute_pair_energy(prediction)
        return prediction, energy, -grad_positions - backpropagate(grad_moments)

    def _compute_pair_energy(self, prediction: Prediction) -> pairs.PairEnergy:
        return pairs.compute_pair_energy(prediction.positions, prediction.packed(), self.scales)

    @cached_property
    def _jacobian(self) -> Callable[[Structure], tuple[Prediction, Callable]]:
        from cgplugin.multipoles.jacobian import MultipoleJacobian

        return MultipoleJacobian(self.model)
