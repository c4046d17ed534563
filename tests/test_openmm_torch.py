"""The choice between `PythonTorchForce` and `TorchForce`, and installations that have neither."""

import pickle
import sys
from importlib import metadata

import openmm
import pytest
import torch
from engines import create_bare_system
from ligands import create_atoms
from models import assert_same_forces

from cgplugin import modelfile
from cgplugin.engine import create_backend
from cgplugin.errors import CGPluginError
from cgplugin.openmm import add_multipole_force, import_openmmtorch, torch_force
from cgplugin.openmm.torch_callbacks import BeadTorchCallback
from cgplugin.units import KJ_PER_MOL

pytest_plugins = ["openmm_routes"]


def write_plugin(directory, source, is_wheel=False):
    (directory / "openmmtorch.py").write_text(source)
    (info := directory / "openmmtorch-1.5.dist-info").mkdir()
    (info / "METADATA").write_text("Name: openmmtorch\nVersion: 1.5\n")
    library = "OpenMM.libs/libOpenMMTorch.so" if is_wheel else "libOpenMMTorch.so"
    (directory / library).parent.mkdir(exist_ok=True)
    (directory / library).touch()
    (info / "RECORD").write_text(f"openmmtorch.py,,\n{library},,\n")
    return directory


def test_python_torch_force_is_preferred(alanine, mock_plugin):
    assert type(torch_force(alanine)).__name__ == "PythonTorchForce"


def test_a_released_plugin_gets_a_torchscript_module(alanine, real_plugin):
    plugin = import_openmmtorch()
    assert isinstance(torch_force(alanine), getattr(plugin, "PythonTorchForce", plugin.TorchForce))


def test_forces_have_the_dtype_of_the_platforms_positions(alanine):
    callback = pickle.loads(
        pickle.dumps(BeadTorchCallback(modelfile.encode_contents(alanine.to_stored())))
    )
    with torch.no_grad():
        energy, forces = callback(None, torch.tensor(alanine.starts[0] / 10, dtype=torch.float32))
    expected_energy, expected_forces = create_backend(alanine).evaluate_frame(alanine.starts[0])
    assert forces.dtype == torch.float32
    assert energy.item() * KJ_PER_MOL == pytest.approx(expected_energy, abs=5e-5)
    assert_same_forces(forces.numpy() * KJ_PER_MOL / 10, expected_forces)


def test_missing_plugin_error_names_the_extra(alanine, monkeypatch):
    monkeypatch.setitem(sys.modules, "openmmtorch", None)
    with pytest.raises(CGPluginError, match=r"not installed.*\[torchforce\]"):
        torch_force(alanine)


def test_plugin_that_needs_torchscript_is_rejected_before_its_import(
    alanine, install_plugin, monkeypatch, tmp_path
):
    install_plugin(write_plugin(tmp_path, "raise SystemExit('imported')"))
    monkeypatch.delattr(torch.jit, "script", raising=False)
    message = r"needs TorchScript.*\[torchforce\]"
    with pytest.raises(CGPluginError, match=message):
        torch_force(alanine)
    atoms = create_atoms("O")
    system = create_bare_system(atoms.numbers)
    before = openmm.XmlSerializer.serialize(system)
    with pytest.raises(CGPluginError, match=message):
        add_multipole_force(system, atoms, force="torch")
    assert openmm.XmlSerializer.serialize(system) == before


@pytest.mark.parametrize(("package", "version"), [("torch", "2.11.0"), ("openmm", "8.6.1")])
def test_wheel_is_rejected_with_incompatible_library_versions(
    install_plugin, monkeypatch, tmp_path, package, version
):
    install_plugin(write_plugin(tmp_path, "raise SystemExit('imported')", is_wheel=True))
    monkeypatch.setattr(torch.jit, "script", lambda module: module, raising=False)
    versions = {"openmmtorch": "1.5", "torch": "2.9.1", "openmm": "8.5.2", package: version}
    monkeypatch.setattr(metadata, "version", versions.get)
    with pytest.raises(CGPluginError, match=f"{package} {version} is installed"):
        import_openmmtorch()


def test_plugin_import_error_names_the_cause_and_the_extra(install_plugin, tmp_path):
    install_plugin(write_plugin(tmp_path, "raise ImportError('libc10.so')  # PythonTorchForce"))
    with pytest.raises(CGPluginError, match=r"libc10.*\[torchforce\]"):
        import_openmmtorch()
