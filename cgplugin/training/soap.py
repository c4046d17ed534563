"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each weight matrix's gradient covariances."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM, _VARIANCE_DECAY, _COVARIANCE_DECAY = 0.9, 0.99, 0.95
_COVARIANCE_INTERVAL, _BASIS_INTERVAL = 2, 20  # steps; these are the costly parts


class Soap(torch.optim.Optimizer):
    """The SOAP optimizer on each parameter's last two axes. Vectors get plain Adam."""

    def __init__(
        self, parameters: Iterable[Tensor], learning_rate: float, weight_decay: float = 0.0
    ) -> None:
        super().__init__(parameters, {"lr": learning_rate, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update every parameter from its gradient. `closure` is not used."""
        for group in self.param_groups:
            for parameter in group["params"]:
                direction = _compute_direction(self.state[parameter], parameter.grad)
                if parameter.dim() > 1:
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.add_(direction, alpha=-group["lr"])


def _compute_direction(state: dict[str, Tensor], gradient: Tensor) -> Tensor:
    """Update one parameter's `state`, whose keys checkpoints store, and return its direction."""
    if not state:
        state["step"] = torch.zeros(())
        state["mean"], state["variance"] = torch.zeros_like(gradient), torch.zeros_like(gradient)
    step = int(state["step"].add_(1))
    if gradient.dim() > 1:
        _update_basis(state, gradient, step)
        gradient = state["left"].mT @ gradient @ state["right"]
    state["mean"].lerp_(gradient, 1 - _MOMENTUM)
    state["variance"].lerp_(gradient.square(), 1 - _VARIANCE_DECAY)
    bias_correction = (1 - _VARIANCE_DECAY**step) ** 0.5 / (1 - _MOMENTUM**step)
    direction = bias_correction * state["mean"] / (state["variance"].sqrt() + 1e-8)
    return state["left"] @ direction @ state["right"].mT if gradient.dim() > 1 else direction


def _update_basis(state: dict[str, Tensor], gradient: Tensor, step: int) -> None:
    """Update the covariances and their eigenbases, and rotate Adam's moments into those."""
    if (step - 1) % _COVARIANCE_INTERVAL:
        return
    for side, matrix in (("left", gradient), ("right", gradient.mT)):
        covariance = matrix @ matrix.mT
        state.setdefault(f"{side}_covariance", covariance).lerp_(covariance, 1 - _COVARIANCE_DECAY)
        if (step - 1) % _BASIS_INTERVAL and step > _BASIS_INTERVAL:
            continue
        covariance = state[f"{side}_covariance"]
        jitter = 1e-6 * covariance.amax((-2, -1), keepdim=True) + 1e-20  # LAPACK fails on zeros
        identity = torch.eye(covariance.shape[-1], device=covariance.device)
        basis = torch.linalg.eigh(covariance / jitter + identity).eigenvectors
        if side in state:
            rotation = basis.mT @ state[side]
            for name, factor in (("mean", rotation), ("variance", rotation.square())):
                state[name] = factor @ state[name] if side == "left" else state[name] @ factor.mT
        state[side] = basis
