"""Import SchNetPack, and load its model files."""

import os
import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch

from cgplugin.errors import InputError


def import_schnetpack() -> ModuleType:
    """Import and return `schnetpack`, without changing the process's global state.

    SchNetPack 2.2 decorates one function with `torch.jit.script`, which torch 2.16 removed. The
    decorator is the identity during the import, so that function runs in eager mode. Afterwards,
    a plain `import schnetpack` works too.
    """
    if "schnetpack" in sys.modules:
        return import_module("schnetpack")
    script = getattr(torch.jit, "script", lambda function: function)
    with _preserve_global_state(), patch.object(torch.jit, "script", script, create=True):
        return import_module("schnetpack")


@contextmanager
def _preserve_global_state() -> Iterator[None]:
    """SchNetPack's imports add warning filters and environment variables, and use `random`."""
    random_state, variables = random.getstate(), dict(os.environ)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        random.setstate(random_state)
        for name in os.environ.keys() - variables:
            del os.environ[name]
        os.environ.update(variables)


def load_pickled_model(path: str | Path) -> Any:
    """Load a model that SchNetPack saved. The file is a pickle: loading runs any code in it."""
    if not Path(path).is_file():
        raise InputError(f"{path} is not a file; expected SchNetPack's best_model")
    schnetpack = import_schnetpack()
    try:
        model = schnetpack.utils.load_model(str(path), device="cpu")
    except Exception as error:  # unpickling can raise anything
        raise InputError(
            f"{path} is not a SchNetPack model ({error}); expected its best_model"
        ) from error
    return check_model(model)


def check_model(model: Any) -> Any:
    """Return `model`, or raise if it is not a SchNetPack model."""
    if not hasattr(model, "representation"):
        raise InputError(
            f"expected a SchNetPack model, got a {type(model).__name__}; `load_pickled_model` "
            "reads one from a file that you trust"
        )
    return model
