"""`cgplugin.ase` and `cgplugin.openmm` import each product only when it is used."""

import ast
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

COARSE_GRAINING_PROGRAM = """
from cgplugin.ase import CGCalculator, bead_atoms
from cgplugin.openmm import create_simulation, create_system, create_topology
beads = bead_atoms("alanine-dipeptide")
assert CGCalculator("alanine-dipeptide").get_forces(beads).any()
assert create_system("water").usesPeriodicBoundaryConditions()
create_simulation("alanine-dipeptide").step(1)
"""
OPENMM_ML_PROGRAM = """
from openmmml import MLPotential
MLPotential("cgplugin", model="water").createSystem(create_topology("water"))
"""


def find_imported_modules(program, prefixes):
    """Run `program` in a new process, and return its modules that start with any of `prefixes`."""
    command = [sys.executable, "-c", f"{program}\nimport sys; print(*sys.modules)"]
    modules = subprocess.check_output(command, text=True).split()
    assert "cgplugin.openmm" in modules
    return [name for name in modules if name.startswith(prefixes)]


def test_coarse_graining_imports_no_multipole_module_rdkit_h5py_or_torch():
    program = COARSE_GRAINING_PROGRAM + OPENMM_ML_PROGRAM * bool(find_spec("openmmml"))
    prefixes = ("cgplugin.multipoles", "cgplugin.electrostatics", "rdkit", "h5py", "torch")
    assert find_imported_modules(program, prefixes) == []


def test_multipole_names_import_no_coarse_graining_module():
    program = """
from cgplugin.ase import MultipoleCalculator
from cgplugin.openmm import add_multipole_force, amoeba_force, create_modeller, set_charges
"""
    prefixes = ("cgplugin.cg", "cgplugin.engine", "cgplugin.dynamics")
    assert find_imported_modules(program, prefixes) == []


@pytest.mark.parametrize("package_name", ["cgplugin.ase", "cgplugin.openmm"])
def test_exports_match_the_imports_for_type_checkers_and_appear_in_dir(package_name):
    package = import_module(package_name)
    statements = ast.parse(Path(package.__file__).read_text("utf-8")).body
    (type_checking_block,) = [node for node in statements if isinstance(node, ast.If)]
    expected = {
        alias.name: node.module for node in type_checking_block.body for alias in node.names
    }
    assert {name: getattr(package, name).__module__ for name in package.__all__} == expected
    assert expected.keys() <= set(dir(package))
    with pytest.raises(AttributeError, match=f"'{package_name}' has no attribute 'missing'"):
        _ = package.missing
