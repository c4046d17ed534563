"""Import openmm-torch, after checking that it can run with the installed torch and OpenMM."""

import ctypes
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import openmm

from cgplugin.errors import CGPluginError, InputError

_REMEDY = (
    "install cgplugin's torchforce extra in a separate environment (`pip install "
    "'.[torchforce]'` in a clone), install an openmm-torch that has PythonTorchForce, or use "
    'force="python"'
)
# The release series that the PyPI wheel of openmmtorch 1.5 is compiled against. With another
# torch it can abort the process, and with another OpenMM its deserialization segfaults.
_WHEEL_REQUIREMENTS = {"torch": "2.9", "openmm": "8.5"}


def check_force_type(force: str, particle_count: int, max_torch_count: int) -> None:
    """Raise `InputError` unless `force` is "python", or "torch" within `max_torch_count`."""
    if force not in ("python", "torch"):
        raise InputError(f"`force` must be 'python' or 'torch', got {force!r}")
    if force == "torch" and particle_count > max_torch_count:
        raise InputError(
            f'force="torch" takes up to {max_torch_count:,} particles, got {particle_count:,}; '
            'use force="python"'
        )


def import_openmmtorch() -> ModuleType:
    """Import and return `openmmtorch`, with its kernels registered in OpenMM.

    Call this before deserializing a System that was made with `force="torch"`. Raises
    `CGPluginError` if openmm-torch is missing or cannot run with the installed libraries.
    """
    has_python_force = _has_python_torch_force()
    import torch

    if not (has_python_force or hasattr(torch.jit, "script")):
        raise CGPluginError(
            f"the installed openmm-torch needs TorchScript, which torch {torch.__version__} no "
            f"longer has; {_REMEDY}"
        )
    try:
        if _is_pypi_wheel():
            _check_wheel_requirements()
            _load_wheel_libraries()
        return import_module("openmmtorch")
    except (ImportError, OSError) as error:
        raise CGPluginError(f"openmm-torch failed to load ({error}); {_REMEDY}") from error


def _has_python_torch_force() -> bool:
    """An incompatible build can abort the process on import, so its source is read instead."""
    if module := sys.modules.get("openmmtorch"):
        return hasattr(module, "PythonTorchForce")
    if (spec := find_spec("openmmtorch")) is None or spec.origin is None:
        raise CGPluginError(f'force="torch" needs openmm-torch, which is not installed; {_REMEDY}')
    return b"PythonTorchForce" in Path(spec.origin).read_bytes()


def _list_package_files(package: str) -> list[Path]:
    try:
        return [Path(file.locate()) for file in metadata.files(package) or []]
    except metadata.PackageNotFoundError:
        return []


def _is_pypi_wheel() -> bool:
    """Return whether openmmtorch is the PyPI wheel 1.5, which installs into OpenMM.libs."""
    files = _list_package_files("openmmtorch")
    is_wheel = any("OpenMM.libs" in path.parts for path in files)
    return is_wheel and metadata.version("openmmtorch") == "1.5"


def _check_wheel_requirements() -> None:
    for package, series in _WHEEL_REQUIREMENTS.items():
        if not (installed := metadata.version(package)).startswith(f"{series}."):
            raise CGPluginError(
                f"openmmtorch 1.5 is compiled against {package} {series}, but {package} "
                f"{installed} is installed; {_REMEDY}"
            )


@cache
def _load_wheel_libraries() -> None:
    """The wheel links to NVRTC without a search path, so `import openmm` skips its plugins."""
    if sys.platform != "linux":
        return
    for path in _list_package_files("nvidia-cuda-nvrtc"):
        if path.name == "libnvrtc.so.13":
            ctypes.CDLL(str(path))
    failures = "\n".join(openmm.Platform.getPluginLoadFailures())
    for path in Path(openmm.version.openmm_library_path, "plugins").glob("libOpenMMTorch*.so"):
        if path.name in failures:
            with suppress(openmm.OpenMMException):  # a GPU platform's plugin needs its driver
                openmm.Platform.loadPluginLibrary(str(path))
