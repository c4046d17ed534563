"""A mock of openmm-torch's `PythonTorchForce`, which no release has yet, on `PythonForce`."""

import numpy as np
import openmm
import torch


class _State:
    """The state that a computation receives. It has no positions."""

    def __init__(self, state):
        self.getParameters = state.getParameters
        # OpenMM raises unless the force uses periodic boundary conditions.
        self.getPeriodicBoxVectors = state.getPeriodicBoxVectors


class _Adapter:
    def __init__(self, computation, particles):
        self.computation, self.particles = computation, list(particles) or slice(None)

    def __call__(self, state):
        all_positions = state.getPositions(asNumpy=True)._value
        buffer = all_positions[self.particles].copy()
        result = self.computation(_State(state), torch.from_numpy(buffer).requires_grad_())
        if not np.array_equal(buffer, all_positions[self.particles], equal_nan=True):
            raise ValueError("the computation modified OpenMM's positions")
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError("expected a tuple of two values")
        if not all(isinstance(value, torch.Tensor) for value in result):
            raise TypeError("expected the energy and the forces as tensors")
        energy, forces = result
        if not forces.is_contiguous() or forces.dtype != torch.float64:
            raise TypeError("the Reference platform reads the forces as contiguous float64")
        all_forces = np.zeros(all_positions.shape)
        all_forces[self.particles] = forces.detach().numpy()
        return energy.item(), all_forces


class PythonTorchForce(openmm.PythonForce):
    def __init__(self, computation, globalParameters=None, particles=()):
        super().__init__(_Adapter(computation, particles), globalParameters or {})
