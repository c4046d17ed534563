"""The derivative of predicted multipoles with respect to the atoms' positions."""

from collections.abc import Callable

import numpy as np
import torch

from cgplugin.chemistry.structure import Structure
from cgplugin.multipoles import network, tensors, torch_operations
from cgplugin.multipoles.graph import Graph, build_graph
from cgplugin.multipoles.model import MultipoleModel, Prediction


class MultipoleJacobian:
    """Computes the predictions of an equivariant model with their vector-Jacobian product."""

    def __init__(self, model: MultipoleModel) -> None:
        self._model, self._architecture = model, model.require_equivariant()
        with torch.inference_mode(False):
            weights = model.weights | network.build_constants()
            self._weights = {name: torch.tensor(array) for name, array in weights.items()}

    def __call__(
        self, structure: Structure
    ) -> tuple[Prediction, Callable[[np.ndarray], np.ndarray]]:
        """Return the prediction and its backward pass, which may be called once.

        The backward pass maps a gradient with respect to the packed moments, shape (N, 20), to the
        gradient with respect to the positions, shape (N, 3).
        """
        arrays = build_graph([structure], self._architecture.cutoff)
        with torch.inference_mode(False), torch.enable_grad():  # overrides the caller's modes
            graph = Graph(*map(torch.from_numpy, arrays))
            graph.offsets.requires_grad_()
            rows = network.forward(torch_operations, self._architecture, self._weights, graph)

        def backpropagate(grad_moments: np.ndarray) -> np.ndarray:
            grad_rows = torch.from_numpy(grad_moments * tensors.get_column_mask(self._model.orders))
            (grad_offsets,) = torch.autograd.grad(rows, graph.offsets, grad_rows.float())
            first, second = (
                [np.bincount(atoms, axis, len(structure)) for axis in grad_offsets.numpy()]
                for atoms in arrays.pairs
            )
            return np.subtract(second, first).T

        (prediction,) = self._model.unpack_predictions([structure], rows.detach().numpy())
        return prediction, backpropagate
