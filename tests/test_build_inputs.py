"""`build` and `reference` from a SMILES, a sequence, a complex or a calculator."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import openmm
import pytest

import cgplugin
from cgplugin.dynamics.reference import load_start_structure, plan_reference
from cgplugin.errors import InputError
from cgplugin.io.pdb import read_pdb
from cgplugin.io.trajectory import open_trajectory

HAS_OPENFF = all(map(find_spec, ("openmmforcefields", "openff", "openff.toolkit")))
SIZES = "--epochs 1 --refine-rounds 0 --run-time 3ps --replicas 2"


@pytest.fixture(autouse=True)
def skip_slow_rendering(monkeypatch):
    monkeypatch.setattr("cgplugin.workflows.compare.render_page", lambda *_: "report")
    monkeypatch.setattr("cgplugin.workflows.compare._sample_prior", lambda *_: ())


def test_reference_of_a_smiles_keeps_its_structure_and_resumes(cli):
    command = "reference CC(=O)[O-] --force-field mmff94 --time 1ps --walkers 1 -o out"
    status, output, _ = cli(command)
    assert status == 0
    assert "Note: Added hydrogens" in output
    assert "Parameters: MMFF94 with OBC implicit solvent" in output
    molecule = read_pdb("out/topology.pdb").molecule
    assert (len(molecule), len(molecule.bonds), sum(molecule.formal_charges)) == (7, 6, -1)
    assert open_trajectory("out/trajectory.h5").permittivity == 78.3
    assert cli(f"{command} --resume")[0] == 0
    assert "was started with another" in cli(f"{command} --resume --vacuum")[2]


def test_reference_of_a_sequence_uses_amber(cli):
    status, output, _ = cli("reference --sequence A --caps --time 0.2ps -o out")
    assert status == 0
    assert "Parameters" not in output
    assert len(read_pdb("out/topology.pdb")) == 22


@pytest.mark.slow
def test_build_of_a_smiles_has_a_safe_directory_and_names_its_parameters(cli):
    command = f"build C/C=C/CO --force-field mmff94 --beads heavy --reference-time 12ps {SIZES}"
    assert cli(command)[0] == 3
    assert [path.name for path in Path().iterdir()] == ["C4H8O-cg"]
    assert "MMFF94 with OBC implicit solvent" in cli("info C4H8O-cg")[1]
    modification_time = Path("C4H8O-cg/model.safetensors").stat().st_mtime_ns
    assert cli(f"{command} --resume")[0] == 3
    assert Path("C4H8O-cg/model.safetensors").stat().st_mtime_ns == modification_time


@pytest.mark.slow
def test_build_uses_an_ase_calculator(cli):
    pytest.importorskip("tblite")
    calculator = '--calculator tblite.ase:TBLite --calculator-options {"verbosity":0}'
    assert cli(f"build CO {calculator} --beads heavy --reference-time 10ps {SIZES} -o out")[0] == 3
    assert len(cgplugin.load("out").mapping) == 2
    assert open_trajectory("out/reference/trajectory.h5").constraints == ()


def test_build_with_a_calculator_needs_a_reference_time(cli):
    assert "--reference-time is required" in cli("build CO --calculator a:B -o out")[2]


def test_each_copy_in_a_complex_is_biased():
    plan = plan_reference(load_start_structure("CCCO.CCCO"), force_field=["mmff94"])
    assert plan.sampler.torsions.tolist() == [[0, 1, 2, 3], [12, 13, 14, 15]]
    assert plan.settings["time"] == 16e6


@pytest.mark.skipif(HAS_OPENFF, reason="OpenFF is installed")
def test_default_is_mmff94_without_openff():
    structure = load_start_structure("CCO")
    assert plan_reference(structure).settings["parameters"].startswith("MMFF94")
    with pytest.raises(InputError, match="not installed; install openmmforcefields"):
        plan_reference(structure, force_field=["openff-2.2.1"])


@pytest.mark.skipif(not HAS_OPENFF, reason="OpenFF is available only from conda-forge")
@pytest.mark.filterwarnings("ignore")  # OpenFF's dependencies use deprecated interfaces
def test_default_is_openff_where_installed():
    structure = load_start_structure("CC(=O)[O-]")
    plan = plan_reference(structure)
    assert plan.settings["parameters"] == "openff-2.2.1 with OBC implicit solvent"
    assert plan.settings == plan_reference(structure).settings
    assert (plan.sampler.timestep, len(plan.constraints)) == (3.125, 3)
    assert plan_reference(structure, flexible=True).constraints == ()
    forces = openmm.XmlSerializer.deserialize(plan.sampler.system_xml)
    (solvent,) = (force for force in forces.getForces() if isinstance(force, openmm.GBSAOBCForce))
    charges = [solvent.getParticleParameters(atom)[0]._value for atom in range(len(structure))]
    assert np.sum(charges) == pytest.approx(-1)
