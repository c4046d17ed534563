"""SchNet, with the mathematics and parameter names of SchNetPack's, on half pair lists."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cgplugin.nn.architecture import Architecture

_KNOTS_PER_GAUSSIAN, _OUTER_KNOT_COUNT = 4, 4


def compute_cosine_cutoff(distances: Tensor, cutoff: float) -> Tensor:
    """Return (1 + cos(π r / `cutoff`)) / 2 for each distance r, or 0 beyond `cutoff`."""
    return 0.5 * (1 + torch.cos(distances.clamp(max=cutoff) * (math.pi / cutoff)))


def _compute_gaussians(scaled_distances: Tensor, count: int) -> Tensor:
    """Return unit Gaussians centered on 0 to `count` − 1. Clamping avoids slow denormal floats."""
    offsets = scaled_distances - torch.arange(count, device=scaled_distances.device)
    return torch.exp(-0.5 * offsets.clamp(-8.0, 8.0).square())


def create_dense_layer(input_size: int, output_size: int, bias: bool = True) -> nn.Linear:
    """Return a linear layer with Xavier-uniform weights and zero bias, as in SchNetPack."""
    layer = nn.Linear(input_size, output_size, bias)
    nn.init.xavier_uniform_(layer.weight)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def _apply_shifted_softplus(x: Tensor) -> Tensor:
    return functional.softplus(x) - math.log(2.0)


def sum_messages(pairs: Tensor, filters: Tensor, sources: Tensor) -> Tensor:
    """Sum `filters` (P, ...) times `sources` (N, ...) over `pairs` (2, P), in both directions."""
    messages = torch.zeros_like(sources)
    messages.index_add_(0, pairs[0], filters * sources.index_select(0, pairs[1]))
    return messages.index_add_(0, pairs[1], filters * sources.index_select(0, pairs[0]))


class Interaction(nn.Module):
    """One continuous-filter convolution. A pair uses the same filter in both directions."""

    def __init__(self, features: int, gaussians: int) -> None:
        super().__init__()
        self.in2f = create_dense_layer(features, features, bias=False)
        self.f2out = nn.ModuleList(
            [create_dense_layer(features, features), create_dense_layer(features, features)]
        )
        self.filter_network = nn.ModuleList(
            [create_dense_layer(gaussians, features), create_dense_layer(features, features)]
        )

    def compute_filters(self, basis: Tensor) -> Tensor:
        """Return filters (P, ..., F) from the radial `basis` (P, ..., gaussians)."""
        return self.filter_network[1](_apply_shifted_softplus(self.filter_network[0](basis)))

    def compute_messages(self, pairs: Tensor, filters: Tensor, sources: Tensor) -> Tensor:
        """Return `sum_messages`, which a compiled kernel computes in training on the CPU."""
        if self.in2f.weight.requires_grad and filters.requires_grad and filters.is_cpu:
            from cgplugin.nn.convolution import Convolution  # Numba is slow to import

            return Convolution.apply(pairs, filters, sources)
        return sum_messages(pairs, filters, sources)

    def forward(self, x: Tensor, pairs: Tensor, filters: Tensor) -> Tensor:
        """Return the residual update of the features `x` (N, ..., F)."""
        messages = self.compute_messages(pairs, filters, self.in2f(x))
        return self.f2out[1](_apply_shifted_softplus(self.f2out[0](messages)))


class SchNet(nn.Module):
    """An embedding of particle types, followed by interaction blocks."""

    def __init__(self, type_count: int, architecture: Architecture) -> None:
        super().__init__()
        self.cutoff = float(architecture.cutoff)
        self.gaussians = architecture.gaussians
        self.interpolates_filters = False  # approximate, but faster in training wide networks
        self.embedding = nn.Embedding(type_count, architecture.features)
        self.interactions = nn.ModuleList(
            Interaction(architecture.features, architecture.gaussians)
            for _ in range(architecture.interactions)
        )

    def forward(self, types: Tensor, pairs: Tensor, distances: Tensor) -> Tensor:
        """Return features (N, F) from `types` (N,), `pairs` (2, P) and `distances` (P,) in Å.

        For frames with the same types and pairs, `distances` (P, frames) give (N, frames, F).
        """
        distances = distances.unsqueeze(-1)
        scaled_distances = distances * ((self.gaussians - 1) / self.cutoff)
        envelope = compute_cosine_cutoff(distances, self.cutoff)
        x = self.embedding(types)
        if distances.dim() == 3:
            x = x.unsqueeze(1).expand(-1, distances.shape[1], -1)
        return self.apply_interactions(x, pairs, scaled_distances, envelope)

    def apply_interactions(
        self, x: Tensor, pairs: Tensor, scaled_distances: Tensor, envelope: Tensor
    ) -> Tensor:
        """Update the features `x`. `scaled_distances` are in units of the Gaussians' spacing."""
        if self.interpolates_filters and self._count_knots() <= x.shape[-1] // 2:
            return self._apply_interpolated_filters(x, pairs, scaled_distances, envelope)
        return self.apply_exact_filters(x, pairs, scaled_distances, envelope)

    def apply_exact_filters(
        self, x: Tensor, pairs: Tensor, scaled_distances: Tensor, envelope: Tensor
    ) -> Tensor:
        """Update the features `x`, and run the filter networks on every pair."""
        basis = _compute_gaussians(scaled_distances, self.gaussians)
        for interaction in self.interactions:
            x = x + interaction(x, pairs, interaction.compute_filters(basis) * envelope)  # type: ignore[operator]
        return x

    def _count_knots(self) -> int:
        return _KNOTS_PER_GAUSSIAN * (self.gaussians - 1) + 1 + 2 * _OUTER_KNOT_COUNT

    def _apply_interpolated_filters(
        self, x: Tensor, pairs: Tensor, scaled_distances: Tensor, envelope: Tensor
    ) -> Tensor:
        """Run the filter networks on the knots only, and interpolate with a Gaussian kernel."""
        count = self._count_knots()
        knots = torch.arange(count, dtype=x.dtype, device=x.device)[:, None]
        knot_basis = _compute_gaussians(
            (knots - _OUTER_KNOT_COUNT) / _KNOTS_PER_GAUSSIAN, self.gaussians
        )
        inverse_kernel = _compute_gaussians(knots.double(), count).inverse().to(x.dtype)
        pair_kernel = (
            _compute_gaussians(scaled_distances * _KNOTS_PER_GAUSSIAN + _OUTER_KNOT_COUNT, count)
            * envelope
        )
        for interaction in cast(list[Interaction], self.interactions):
            x = x + interaction(
                x, pairs, pair_kernel @ (inverse_kernel @ interaction.compute_filters(knot_basis))
            )
        return x


class Readout(nn.Module):
    """A two-layer perceptron with one output per particle, like SchNetPack's `Atomwise`."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.outnet = nn.ModuleList(
            [create_dense_layer(features, features // 2), create_dense_layer(features // 2, 1)]
        )

    def zero_output_weights(self) -> None:
        """Set the last layer's weights to zero, so that the untrained output is zero."""
        nn.init.zeros_(cast(Tensor, self.outnet[1].weight))

    def forward(self, x: Tensor) -> Tensor:
        """Return the outputs (...) for features `x` (..., F)."""
        return self.outnet[1](functional.silu(self.outnet[0](x))).squeeze(-1)


@contextmanager
def use_torch_seed(seed: int) -> Iterator[None]:
    """Seed torch's CPU generator within the context, and restore its state afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def export_weights(module: nn.Module) -> dict[str, np.ndarray]:
    """Return copies of the parameters of `module` as NumPy arrays."""
    return {name: value.cpu().numpy().copy() for name, value in module.state_dict().items()}


def load_weights(module: nn.Module, weights: Mapping[str, np.ndarray]) -> None:
    """Copy `weights` into the parameters of `module`."""
    module.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
