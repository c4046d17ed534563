"""Validation of device names. The name "cpu" is validated without importing torch."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from cgplugin.errors import InputError

if TYPE_CHECKING:
    import torch


def check_device(name: str) -> None:
    """Raise if `name` is not a device that is available on this machine."""
    if name != "cpu":
        get_torch_device(name)


def get_torch_device(name: str) -> torch.device:
    """Return the torch device for `name`. "torch" selects the GPU code path, but on the CPU."""
    if not re.fullmatch(r"cpu|torch|cuda(:\d{1,2})?", name):
        raise InputError(
            f"there is no device {name!r}; `device` must be cpu, cuda, cuda:N or torch"
        )
    import torch

    if not name.startswith("cuda"):
        return torch.device("cpu")
    gpu_count = torch.cuda.device_count()
    if int(name[5:] or 0) >= gpu_count:
        detected = f"detects {gpu_count} GPU{'s' * (gpu_count != 1)}"
        raise InputError(
            f"`device={name!r}` cannot be used, since torch {torch.__version__} "
            f"{detected if torch.version.cuda else 'has no CUDA'}; omit it to use the CPU"
        )
    return torch.device("cuda", int(name[5:] or torch.cuda.current_device()))
