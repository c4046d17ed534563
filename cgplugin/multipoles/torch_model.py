"""Both architectures as torch modules, which map structures to packed moments of shape (N, 20)."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cgplugin.chemistry.structure import Structure
from cgplugin.multipoles import network, torch_operations
from cgplugin.multipoles.architectures import EquivariantArchitecture, MultipoleArchitecture
from cgplugin.multipoles.graph import Graph, build_graph
from cgplugin.multipoles.pilnet.network import PILNetModule
from cgplugin.nn.schnet import load_weights, use_torch_seed


class EquivariantModule(nn.Module):
    """Holds the weights of `network.forward` as torch parameters."""

    def __init__(self, architecture: EquivariantArchitecture, seed: int) -> None:
        super().__init__()
        self.architecture = architecture
        for name, array in network.initialize_weights(architecture, seed).items():
            self.register_parameter(name, nn.Parameter(torch.from_numpy(array)))
        for name, array in network.build_constants().items():
            self.register_buffer(name, torch.tensor(array), persistent=False)

    def forward(
        self, structures: Sequence[Structure], model_labeled: Tensor | float = 0.0
    ) -> Tensor:
        """Return the packed moments of `structures`, in the weights' precision and device."""
        weight = self.get_parameter("embedding")
        arrays = map(torch.from_numpy, build_graph(structures, self.architecture.cutoff))
        graph = Graph(*(a.to(weight if a.is_floating_point() else weight.device) for a in arrays))
        return self.evaluate_graph(graph, torch.as_tensor(model_labeled).to(weight))

    def evaluate_graph(
        self, graph: Graph, model_labeled: Tensor | float = 0.0, operations: Any = torch_operations
    ) -> Tensor:
        """Return the packed moments of a `graph` of tensors, computed with `operations`."""
        weights = dict(self.named_parameters()) | dict(self.named_buffers())
        return network.forward(operations, self.architecture, weights, graph, model_labeled)


def create_module(
    architecture: MultipoleArchitecture,
    weights: Mapping[str, np.ndarray] | None = None,
    seed: int = 0,
) -> nn.Module:
    """Return the module of `architecture`, with `weights` or else with random ones from `seed`."""
    with use_torch_seed(seed):
        module = (
            EquivariantModule(architecture, seed)
            if isinstance(architecture, EquivariantArchitecture)
            else PILNetModule(architecture)
        )
    if weights is not None:
        load_weights(module, weights)
    return module
