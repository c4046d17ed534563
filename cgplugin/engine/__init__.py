"""Backends that evaluate a coarse-grained force field and integrate its dynamics."""

from importlib.util import find_spec

from cgplugin.cg.forcefield import ForceField
from cgplugin.engine.backend import Backend
from cgplugin.engine.cpu.backend import CPUBackend
from cgplugin.runtime.devices import get_torch_device

__all__ = ["Backend", "create_backend"]


def create_backend(
    force_field: ForceField, device: str = "cpu", threads: int | None = None
) -> Backend:
    """Return the backend for `force_field` on `device`: "cpu", "cuda", "cuda:N" or "torch".

    "cpu" uses the compiled kernels on up to `threads` threads, by default on all cores. A CUDA
    device uses the Triton kernels if Triton is installed, and otherwise the torch backend. "torch"
    runs the torch backend on the CPU.
    """
    if device == "cpu":
        return CPUBackend(force_field, threads)
    torch_device = get_torch_device(device)
    if device.startswith("cuda") and find_spec("triton"):
        from cgplugin.engine.gpu.backend import TritonBackend  # imports torch and Triton

        return TritonBackend(force_field, torch_device)
    from cgplugin.engine.torch_backend import TorchBackend  # imports torch

    return TorchBackend(force_field, torch_device)
