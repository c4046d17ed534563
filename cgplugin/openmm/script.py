"""Compile torch modules to TorchScript, for `TorchForce`. This needs a torch older than 2.16."""

from typing import Any

import torch
from torch import Tensor, nn

from cgplugin.nn.schnet import Interaction, SchNet, sum_messages

jit: Any = torch.jit  # the type checker's torch has neither `script` nor `trace`


class _ScriptableInteraction(Interaction):
    def compute_messages(self, pairs: Tensor, filters: Tensor, sources: Tensor) -> Tensor:
        return sum_messages(pairs, filters, sources)


class _ScriptableSchNet(SchNet):
    def apply_interactions(
        self, x: Tensor, pairs: Tensor, scaled_distances: Tensor, envelope: Tensor
    ) -> Tensor:
        return self.apply_exact_filters(x, pairs, scaled_distances, envelope)


# These subclasses omit the branches for training, which TorchScript cannot compile.
_SCRIPTABLE_CLASSES = {Interaction: _ScriptableInteraction, SchNet: _ScriptableSchNet}


def script_module(root: nn.Module) -> nn.Module:
    """Return `root` compiled to TorchScript. Its submodules are modified in place."""
    for module in root.modules():
        module.__class__ = _SCRIPTABLE_CLASSES.get(type(module), type(module))
        # The compiler reads this attribute, which instances no longer inherit in Python 3.14.
        vars(module)["__annotations__"] = {}
    return jit.script(root)
