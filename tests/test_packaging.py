"""A wheel and a git URL install outside the checkout, and run the bundled models.

The new environments reuse this one's dependencies, so a separate test checks their declaration.
"""

import ast
import json
import os
import re
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run_command(*arguments, directory):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.check_output(arguments, cwd=directory, env=environment, text=True).strip()


def run_pip(*arguments, directory):
    run_command(sys.executable, "-m", "pip", "--quiet", *arguments, directory=directory)


def build_wheel(directory):
    run_pip("wheel", "--no-deps", ROOT, directory=directory)
    (wheel,) = directory.glob("cgplugin-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    models = {f"cgplugin/{p.relative_to(ROOT)}" for p in ROOT.glob("force_fields/*/model.*")}
    arrays = {name for name in names if name.endswith((".safetensors", ".npz"))}
    assert arrays == models | {"cgplugin/force_fields/multipoles/labels.safetensors"}
    return wheel


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_installed_copy_runs_bundled_models(tmp_path, route):
    if route == "git" and not (ROOT / ".git").exists():
        pytest.skip("this source tree is not a git repository")
    source = build_wheel(tmp_path) if route == "wheel" else f"git+{ROOT.as_uri()}"
    prefix = tmp_path / "environment"
    python, cgplugin = prefix / "bin" / "python", prefix / "bin" / "cgplugin"
    run_command(sys.executable, "-m", "venv", "--without-pip", prefix, directory=tmp_path)
    run_pip("--python", python, "install", "--no-deps", source, directory=tmp_path)
    # Python does not follow the .pth files of this directory, one of which names the checkout.
    (site_packages,) = prefix.glob("lib/python*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    program = "from cgplugin.modelfile import BUNDLED; print(BUNDLED)"
    assert Path(run_command(python, "-c", program, directory=tmp_path)).is_relative_to(prefix)
    for arguments in (
        "run alanine-dipeptide --time 3ps --replicas 2 -o run",
        "multipoles CC(=O)[O-] -o acetate.json",
        "moieties CCO -o moieties",
    ):
        run_command(cgplugin, *arguments.split(), directory=tmp_path)

    import mdtraj

    run = tmp_path / "run"
    assert mdtraj.load(run / "replica-001.dcd", top=run / "topology.pdb").xyz.shape == (3, 8, 3)
    (acetate,) = json.loads((tmp_path / "acetate.json").read_text("utf-8"))["molecules"]
    assert sum(acetate["charges"]) == pytest.approx(-1, abs=1e-4)
    assert (tmp_path / "moieties" / "molecules.csv").is_file()


def list_imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.split(".")[0]


def test_every_imported_package_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]
    requirements = project["dependencies"] + extras["label"] + extras["qm9"] + extras["cluster"]
    declared = {re.match(r"[\w-]+", requirement)[0].lower() for requirement in requirements}
    declared |= {"cgplugin", "distributed"}  # the latter through dask[distributed]
    # These are used only where they are installed: torch pins Triton, and OpenFF is on conda-forge.
    declared |= {"triton", "openff", "openmmforcefields"}
    imported = {name for p in ROOT.glob("cgplugin/**/*.py") for name in list_imported_packages(p)}
    distributions = packages_distributions()
    undeclared = {
        name
        for name in imported - sys.stdlib_module_names
        if not declared & {distribution.lower() for distribution in distributions.get(name, [name])}
    }
    assert not undeclared
