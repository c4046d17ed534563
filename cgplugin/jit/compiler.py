"""Decorators that compile kernels without the GIL or reference counts, and cache them on disk."""

import inspect
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np

# Kernels allocate nothing. Counting references to the shared weights would make threads contend.
_OPTIONS = {
    "_nrt": False,
    "error_model": "numpy",
    "fastmath": {"contract", "arcp", "nsz"},
    "no_cfunc_wrapper": True,
}


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that only other kernels call."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a short function that is always inlined into the calling kernel."""
    return numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)


def entry_point(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a kernel that Python calls, and cache its machine code on disk."""
    # Numba invalidates its cache only when the function's file changes, but the name is in the key.
    function.__qualname__ += f"_{_hash_dependencies(function.__module__):08x}"
    return numba.njit(cache=True, nogil=True, **_OPTIONS)(function)


def _hash_dependencies(module_name: str) -> int:
    """Return a checksum of everything that Numba can compile into the kernels of a module.

    It covers the sources in `jit` and in the module's directory, which may generate code. It also
    covers, transitively, the modules of all imported kernels and named tuples, and their numeric
    globals, which Numba treats as compile-time constants.
    """
    package_prefix = module_name.partition(".")[0] + "."
    modules, contents = [sys.modules[module_name]], []
    for module in modules:  # the list grows during the iteration
        for value in vars(module).values():
            if isinstance(value, int | float | np.ndarray):
                contents.append(np.asarray(value).tobytes())
            elif inspect.ismodule(value) or hasattr(value, "py_func") or hasattr(value, "_fields"):
                origin = inspect.getmodule(value)
                if origin and origin.__name__.startswith(package_prefix) and origin not in modules:
                    modules.append(origin)
    paths = [Path(inspect.getfile(module)) for module in modules]
    paths += [*Path(__file__).parent.glob("*.py"), *paths[0].parent.glob("*.py")]
    return zlib.crc32(b"".join(contents + [path.read_bytes() for path in sorted(set(paths))]))
