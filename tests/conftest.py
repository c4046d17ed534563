"""Shared fixtures: bundled models, a reference trajectory and the command line."""

import json
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings

import cgplugin
from cgplugin.cli.main import main
from cgplugin.modelfile import BUNDLED

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")

# Triton selects its interpreter at its first import, which torch may trigger in any test. The
# attribute keeps the setting in this process, and subprocesses inherit no variable.
if find_spec("triton") and not shutil.which("nvidia-smi"):
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        import triton

        triton.knobs.runtime.interpret = True

SHARED = Path(__file__).parents[2] / "shared" / "data"


def pytest_configure(config):
    """Limit each pytest-xdist worker to one BLAS, OpenMP and OpenMM thread.

    The workers start after this hook and inherit the environment.
    """
    if getattr(config.option, "numprocesses", None):
        for library in ("OMP_NUM", "OPENBLAS_NUM", "MKL_NUM", "OPENMM_CPU"):
            os.environ.setdefault(f"{library}_THREADS", "1")


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("the reference data in ../shared is absent")
    return SHARED


@pytest.fixture(scope="session")
def alanine():
    return cgplugin.load("alanine-dipeptide")


@pytest.fixture(scope="session")
def alanine_pdb():
    return BUNDLED / "alanine-dipeptide" / "molecule.pdb"


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """A copy of 600 ps of biased all-atom dynamics; `data/make_reference.py` regenerates it."""
    from cgplugin.io.trajectory import open_trajectory

    directory = tmp_path_factory.mktemp("reference")
    shutil.copytree(Path(__file__).parent / "data" / "reference", directory, dirs_exist_ok=True)
    return open_trajectory(directory / "trajectory.h5")


@pytest.fixture(scope="session")
def data_path(reference, tmp_path_factory):
    from cgplugin.workflows.mapping import map_trajectories

    path = tmp_path_factory.mktemp("data") / "data.safetensors"
    map_trajectories(reference.path.with_name("topology.pdb"), [reference.path], path)
    return path


@pytest.fixture(scope="session")
def data(data_path):
    from cgplugin.cg.dataset import Dataset

    return Dataset.load(data_path)


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Run a command line in this process, in a temporary directory."""
    monkeypatch.chdir(tmp_path)

    def run_command(line):
        monkeypatch.setattr(sys, "argv", ["cgplugin", *line.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code or 0, *capsys.readouterr()

    return run_command


@pytest.fixture(scope="session")
def predictor():
    return cgplugin.load("multipoles")


@pytest.fixture(scope="session")
def psi4(shared):
    records = json.loads((shared / "multipoles/psi4_pbe0.json").read_text())
    return {record["name"]: record for record in records}
