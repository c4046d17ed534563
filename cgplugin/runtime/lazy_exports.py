"""Export names from a package without importing their modules until first use."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any


def export_lazily(
    package: str, submodules: dict[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """Return `__getattr__`, `__dir__` and `__all__` for `package`.

    `submodules` maps each exported name to the submodule that defines it.
    """

    def import_name(name: str) -> Any:
        if name not in submodules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{submodules[name]}"), name)

    return import_name, lambda: sorted({*vars(sys.modules[package]), *submodules}), list(submodules)
