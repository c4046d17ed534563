"""Reference jobs: protection of inputs, identity on resuming, schedules and size limits."""

import re
import shutil
from dataclasses import replace

import ase.build
import ase.io
import filelock
import numpy as np
import pytest
from ase.calculators.lj import LennardJones
from models import InterruptAt
from openmm import app

from cgplugin import modelfile
from cgplugin.dynamics.reference import check_resumable, plan_reference, run_reference
from cgplugin.dynamics.reference.identity import (
    check_stored_structure,
    compute_system_digest,
    compute_text_digest,
    matches_system_digest,
)
from cgplugin.errors import InputError, OutputExistsError
from cgplugin.io import pdb
from cgplugin.io.pdb import list_atom_records, read_pdb
from cgplugin.io.topology import read_structure
from cgplugin.io.trajectory import open_trajectory
from cgplugin.preparation.systems import AMBER_OBC
from cgplugin.runtime import workers

SHORT_RUN = {"time": 400, "save_every": 20, "walkers": 1}
RELEASED_KEYS = ("system", "temperature", "time", "frame_interval", "seed", "number_of_walkers")


@pytest.fixture
def structure(alanine_pdb):
    return read_pdb(alanine_pdb)


def mirror_structure(structure):
    return replace(structure, positions=-structure.positions)


def interrupt_run(plan, directory):
    with pytest.raises(KeyboardInterrupt):
        run_reference(plan, directory, progress=InterruptAt("Reference", 0))


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def create_calculator(**options):
    return LennardJones()


@pytest.mark.parametrize("options", [{}, {"overwrite": True}, {"resume": True}])
@pytest.mark.parametrize("reader", [read_pdb, read_structure])
def test_input_structure_is_never_replaced(alanine_pdb, tmp_path, reader, options):
    shutil.copyfile(alanine_pdb, tmp_path / "topology.pdb")
    plan = plan_reference(reader(tmp_path / "topology.pdb"), **SHORT_RUN)
    with pytest.raises(InputError, match="would replace the input") as error:
        run_reference(plan, tmp_path, **options)
    assert "overwrite" not in str(error.value)
    assert read_files(tmp_path) == {"topology.pdb": alanine_pdb.read_bytes()}


def test_plan_lists_every_file_that_it_read(structure, tmp_path):
    outer, inner, system = (tmp_path / name for name in ("outer.xml", "inner.xml", "system.xml"))
    outer.write_text('<ForceField><Include file="inner.xml"/></ForceField>')
    inner.write_text('<ForceField><Include file="amber99_obc.xml"/></ForceField>')
    plan = plan_reference(structure, force_field=[AMBER_OBC[0], outer])
    assert plan.source_files == (structure.source, outer, inner)
    system.write_text(plan.sampler.system_xml)
    assert plan_reference(structure, system=system).source_files == (structure.source, system)


def test_locked_directory_is_rejected(structure, tmp_path):
    plan = plan_reference(structure, **SHORT_RUN)
    lock = filelock.FileLock(tmp_path / ".cgplugin.lock")
    with lock, pytest.raises(OutputExistsError, match="another process"):
        run_reference(plan, tmp_path, overwrite=True)


@pytest.mark.parametrize("run", [run_reference, interrupt_run])
def test_resuming_with_any_other_input_is_rejected(structure, tmp_path, run):
    plan = plan_reference(structure, **SHORT_RUN)
    run(plan, tmp_path)
    before = read_files(tmp_path)
    renamed = replace(structure.molecule, names=("HX", *structure.molecule.names[1:]))
    for cause, other, options in [
        ("start geometry", mirror_structure(structure), {}),
        ("topology", replace(structure, explicit_molecule=renamed), {}),
        ("cell", replace(structure, cell=30 * np.eye(3)), {}),
        ("system", structure, {"vacuum": True}),
        ("number of walkers", structure, {"walkers": 2}),
        ("seed", structure, {"seed": 1}),
    ]:
        with pytest.raises(InputError, match=f"another {cause}"):
            run_reference(plan_reference(other, **SHORT_RUN | options), tmp_path, resume=True)
    assert read_files(tmp_path) == before
    assert run_reference(plan, tmp_path, resume=True).frame_count == 20


def test_identity_is_independent_of_the_openmm_version(structure):
    plan = plan_reference(structure)
    upgraded = re.sub('openmmVersion="[^"]*"', 'openmmVersion="99.0"', plan.sampler.system_xml)
    assert upgraded != plan.sampler.system_xml
    assert compute_system_digest(upgraded) == plan.settings["system"]


def test_calculators_options_and_files_are_part_of_the_identity(structure, tmp_path):
    weights = tmp_path / "weights.bin"

    def plan_job(content, scale):
        weights.write_text(content)
        options = {"models": [str(weights)], "scale": scale}
        return plan_reference(
            structure, time=200, calculator=create_calculator, calculator_options=options
        )

    plan = plan_job("a", 1)
    assert weights in plan.source_files
    assert plan_job("a", 1).settings == plan.settings
    assert plan_job("b", 1).settings != plan.settings
    assert plan_job("a", 2).settings != plan.settings


def test_calculator_system_matches_the_digest_of_version_0_1_0(structure):
    """The digest covers the callback's pickle, including its import path."""
    options = {"calculator": "ase.calculators.emt:EMT", "calculator_options": {"asap_cutoff": True}}
    digest = "77b49353dd403a77f080b15d660d1f8e0cbccca33255ffea829c4b100e6f8b8e"
    plan = plan_reference(structure, time=200, **options)
    assert matches_system_digest(digest, plan.sampler.system_xml)


def test_released_trajectory_resumes_only_with_the_same_structure(reference, structure):
    directory = reference.path.parent
    assert (reference.pressure, reference.ionic_strength) == (None, None)
    resumed = run_reference(plan_reference(structure, time=600e3), directory, resume=True)
    assert (resumed.frame_count, resumed.ionic_strength) == (3000, 0)
    with pytest.raises(InputError, match="another start geometry"):
        check_resumable(plan_reference(mirror_structure(structure), time=600e3), directory)
    with pytest.raises(InputError, match="another system"):
        check_resumable(plan_reference(structure, time=600e3, vacuum=True), directory)


def test_stored_topology_comparison_includes_atoms_with_repeated_names(tmp_path):
    ase.io.write(tmp_path / "ethane.xyz", ase.build.molecule("C2H6"))
    ethane = read_structure(tmp_path / "ethane.xyz")
    pdb.write_pdb(tmp_path / "topology.pdb", ethane.topology, ethane.positions)
    check_stored_structure(tmp_path, ethane, ethane.positions)
    ethane.positions[-1] += 0.01
    with pytest.raises(InputError, match="another start geometry"):
        check_stored_structure(tmp_path, ethane, ethane.positions)


def test_released_checkpoint_keeps_its_walkers_and_stereoisomer(structure, tmp_path):
    """It has no input digests, and comes from a machine with one core and an older OpenMM."""
    plan = plan_reference(structure, **SHORT_RUN)
    expected = next(run_reference(plan, tmp_path / "expected").read_chunks())["positions"]
    interrupt_run(plan, directory := tmp_path / "released")
    (part,) = directory.glob("*.part")
    stored = modelfile.read_contents(part, "reference checkpoint")
    xml = re.sub('openmmVersion="[^"]*"', 'openmmVersion="8.5.1"', plan.sampler.system_xml)
    manifest = {key: stored.manifest[key] for key in RELEASED_KEYS}
    modelfile.write_contents(
        part, replace(stored, manifest=manifest | {"system": compute_text_digest(xml)})
    )

    cis = structure.positions.copy()  # the acetyl cap, rotated by 180° about its amide bond
    axis = (cis[6] - cis[4]) / np.linalg.norm(cis[6] - cis[4])
    cis[:6] = cis[4] + (cis[:6] - cis[4]) @ (2 * np.outer(axis, axis) - np.eye(3))
    options = SHORT_RUN | {"walkers": None}
    for other in (mirror_structure(structure), replace(structure, positions=cis)):
        with pytest.raises(InputError, match="another stereoisomer"):
            run_reference(plan_reference(other, **options), directory, resume=True)
    resumed = run_reference(plan_reference(structure, **options), directory, resume=True)
    np.testing.assert_array_equal(next(resumed.read_chunks())["positions"], expected)


@pytest.mark.parametrize(("time", "expected"), [(200, 1), (12e3, 2), (1e6, 2), (8e6, 4), (None, 8)])
def test_default_plan_ignores_the_core_count(structure, monkeypatch, time, expected):
    for core_count in (1, 64):
        monkeypatch.setattr("joblib.cpu_count", lambda count=core_count: count)
        assert workers.count_cores() == core_count
        assert plan_reference(structure, time=time).walker_count == expected


@pytest.mark.slow
def test_one_core_and_two_give_the_same_frames(structure, monkeypatch, tmp_path):
    plan, frames = plan_reference(structure, time=4e3, save_every=4), []
    assert plan.schedule.learns_bias
    for core_count in (1, 2):
        monkeypatch.setattr(workers, "count_cores", lambda count=core_count: count)
        frames.append(next(run_reference(plan, tmp_path / str(core_count)).read_chunks()))
    np.testing.assert_equal(*frames)


@pytest.mark.parametrize("options", [{"walkers": 1}, {"walkers": 64}, {"save_every": 10e3}])
def test_only_the_total_time_decides_whether_torsions_are_biased(structure, options):
    schedule = plan_reference(structure, time=1e6, **options).schedule
    assert schedule.learns_bias
    assert schedule.adaptation_frame_count * schedule.adaptation_frame_interval == 192e3
    assert not plan_reference(structure, time=100e3, **options).schedule.learns_bias


def test_command_reports_a_run_too_short_for_a_bias(cli):
    status, output, _ = cli("reference alanine-dipeptide --time 0.2ps -o out")
    assert status == 0
    assert "unbiased" in output
    assert open_trajectory("out/trajectory.h5").ionic_strength == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--time 1000000us", "5,000,000,000,000 frames .* GB of disk space"),
        ("--time 100us --save-every 4fs", "GB of disk space"),
        ("--time 1000000us --save-every 5us", "steps, and the limit"),
        ("--time 100us --save-every 50us", "--save-every is 50 µs"),
        ("--save-every 0.001fs", "expected one time step"),
        ("--walkers 1000000000", "limit of 1,024"),
        ("--time 1ps --walkers 100", "only 5 frames"),
    ],
)
def test_oversized_job_is_rejected_before_anything_is_deleted(cli, tmp_path, options, message):
    (tmp_path / "trajectory.h5").write_text("an earlier result")
    status, _, error = cli(f"reference alanine-dipeptide {options} --overwrite -o .")
    assert status == 1
    assert re.search(message, error)
    assert read_files(tmp_path) == {"trajectory.h5": b"an earlier result"}


@pytest.mark.parametrize("name", ["time", "save_every", "pressure", "walkers"])
@pytest.mark.parametrize("value", [0, -1, np.inf, np.nan])
def test_number_out_of_range_is_rejected(structure, name, value):
    with pytest.raises(InputError, match=f"`{name}` is {value}"):
        plan_reference(structure, **{name: value})


def test_oversized_pdb_is_rejected_without_parsing(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(app.PDBFile, "__init__", None)
    record = "HETATM    1  O   HOH A   1       0.000   0.000   0.000\n"
    (tmp_path / "box.pdb").write_text("CRYST1\n" + record * 200_001)
    (tmp_path / "chain.pdb").write_text(record * 10_001)
    assert "200,001 atoms; the limit" in cli("reference box.pdb -o out")[2]
    assert "10,001 atoms; the limit" in cli("reference chain.pdb -o out")[2]
    with pytest.raises(InputError, match="200,001 atoms; the limit"):
        read_pdb(tmp_path / "box.pdb")


def test_atom_count_excludes_later_models_and_alternate_locations(alanine_pdb, tmp_path):
    records = re.findall("^(?:ATOM|HETATM).*", alanine_pdb.read_text(), re.MULTILINE)
    records[8:9] = [records[8][:16] + location + records[8][17:] for location in "AB"]
    text = "".join(f"MODEL     {n:4d}\n" + "\n".join(records) + "\nENDMDL\n" for n in (1, 2))
    (tmp_path / "models.pdb").write_text(text)
    assert len(list_atom_records(text)) == 22
    assert app.PDBFile(str(tmp_path / "models.pdb")).topology.getNumAtoms() == 22
