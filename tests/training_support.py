"""Shortcuts for tests that train, and whose subject is not the time step."""

from contextlib import contextmanager
from dataclasses import replace

import pytest

from cgplugin.dynamics.timestep import estimate_stability_limit
from cgplugin.training import distillation, stages


@contextmanager
def patch_timestep_search():
    """Give trained models a fixed fraction of their stability limit, without a simulation."""

    def set_timestep(model, progress):
        return replace(model, timestep=min(10.0, round(0.6 * estimate_stability_limit(model))))

    with pytest.MonkeyPatch.context() as patch:
        for module in (stages, distillation):
            patch.setattr(module, "select_timestep", set_timestep)
        yield


@pytest.fixture
def skip_timestep_search():
    with patch_timestep_search():
        yield
