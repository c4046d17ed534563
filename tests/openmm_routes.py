"""Fixtures that select how OpenMM evaluates a model."""

import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


@pytest.fixture
def install_plugin(monkeypatch):
    """A function that makes the `openmmtorch.py` of a directory the one that is imported."""
    original = sys.modules.pop("openmmtorch", None)
    yield monkeypatch.syspath_prepend
    sys.modules.pop("openmmtorch", None)
    if original is not None:
        sys.modules["openmmtorch"] = original


@pytest.fixture
def mock_plugin(install_plugin):
    install_plugin(Path(__file__).parent / "mocks")


@pytest.fixture
def real_plugin():
    if find_spec("openmmtorch") is None:
        pytest.skip("openmm-torch is not installed; `make test-torchforce` runs this")


@pytest.fixture(params=["python", "real_plugin", "mock_plugin"])
def force(request):
    """The value of `force=`, with the plugin that it needs."""
    if request.param == "python":
        return "python"
    request.getfixturevalue(request.param)
    return "torch"
