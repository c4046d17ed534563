"""Files of version 0.2.0 load completely and resume, and the writers keep their keys."""

import gzip
import json
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import h5py
import numpy as np
import openmm
import pytest
import safetensors
import stored_jobs
import torch
from engines import evaluate_system
from models import assert_same_forces

import cgplugin
from cgplugin import modelfile
from cgplugin.cg.dataset import Dataset
from cgplugin.engine import create_backend
from cgplugin.io.trajectory import open_trajectory
from cgplugin.multipoles.labels import records

TESTS = Path(__file__).parent
SAMPLES = TESTS / "format-3"
RESULTS = json.loads((SAMPLES / "results.json").read_text("utf-8"))
CONTAINER_SUFFIXES = (".safetensors", ".checkpoint", ".part")


def flatten_json(value, path=""):
    """Return the leaves of nested dictionaries and lists by their paths."""
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {
        p: leaf for key, item in items for p, leaf in flatten_json(item, f"{path}/{key}").items()
    }


def read_raw(path):
    """Return the flattened metadata and the arrays of a file, without cgplugin's readers."""
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            header = {"kind": file.attrs["kind"], "settings": json.loads(file.attrs["settings"])}
            header |= {"units": {name: array.attrs.get("units") for name, array in file.items()}}
            return flatten_json(header), {name: array[...] for name, array in file.items()}
    with safetensors.safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["cgplugin"])
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    return flatten_json({"kind": header["kind"], "manifest": header["manifest"]}), arrays


def read_schema(path):
    """Return a file's kind, its metadata's key paths, and its arrays' names, types and ranks."""
    metadata, arrays = read_raw(path)
    key_paths = {re.sub(r"/\d+(?=/|$)", "/*", key_path) for key_path in metadata}
    array_types = {f"{name}: {array.dtype}, rank {array.ndim}" for name, array in arrays.items()}
    return {metadata["/kind"], *key_paths, *array_types}


def list_data_files(directory):
    paths = sorted(p for p in directory.rglob("*") if p.suffix in (*CONTAINER_SUFFIXES, ".h5"))
    assert paths
    return [path.relative_to(directory) for path in paths]


def assert_same_content(path, sample_path):
    """Every value of the sample is in the file, which may have more."""
    for received, expected in zip(read_raw(path), read_raw(sample_path), strict=True):
        for key, value in expected.items():
            np.testing.assert_array_equal(received[key], value, err_msg=key)


@pytest.mark.parametrize(
    "path",
    [
        *sorted(p for p in TESTS.glob("format-*/*.safetensors") if "head" not in p.name),
        *sorted(modelfile.BUNDLED.glob("*/model.safetensors")),
        *sorted(SAMPLES.glob("refinement-interrupted/*/round-*.checkpoint")),
    ],
    ids=lambda path: f"{path.parent.name}/{path.name}",
)
def test_loading_and_saving_keeps_every_key_and_value(path, tmp_path):
    metadata, output = read_raw(path)[0], tmp_path / "copy.safetensors"
    if metadata["/kind"] == "set of multipole labels":
        stored = modelfile.read_contents(path, metadata["/kind"])
        conformers = records.from_stored(stored)
        modelfile.write_contents(
            output, records.to_stored(conformers, stored.manifest["provenance"])
        )
    else:
        load = Dataset.load if metadata["/kind"] == "data set" else cgplugin.load
        load(path).save(output)
    assert_same_content(output, path)


@pytest.mark.parametrize("name", [*stored_jobs.FINISHED_JOBS, *stored_jobs.INTERRUPTED_JOBS])
def test_job_writes_the_released_files_and_keys(name, tmp_path):
    stored_jobs.write_sample(name, SAMPLES, tmp_path)
    for path in list_data_files(SAMPLES / name):
        assert read_schema(SAMPLES / name / path) - read_schema(tmp_path / path) == set(), path


def test_model_with_screened_charges_gives_its_energy_and_forces():
    model, expected = cgplugin.load(SAMPLES / "charged-model.safetensors"), RESULTS["charged-model"]
    energy, forces = create_backend(model).evaluate_frame(model.starts[0])
    assert energy == pytest.approx(expected["energy"], abs=1e-5)
    assert_same_forces(forces, np.array(expected["forces"]))


@pytest.mark.parametrize("name", ["engine-system", "multipole-system"])
def test_serialized_system_gives_its_energy_and_forces(name):
    """OpenMM unpickles the callbacks, so their import paths and arguments are part of the file."""
    xml = gzip.decompress((SAMPLES / f"{name}.xml.gz").read_bytes()).decode()
    energy, forces = evaluate_system(
        openmm.XmlSerializer.deserialize(xml), RESULTS[name]["positions"]
    )
    assert energy == pytest.approx(RESULTS[name]["energy"], rel=1e-5, abs=1e-5)
    assert_same_forces(forces, np.array(RESULTS[name]["forces"]))


def test_moinn_head_gives_its_assignments_and_round_trips(tmp_path):
    if not find_spec("schnetpack"):
        pytest.skip("SchNetPack is not installed")
    from cgplugin.schnetpack import BorrowedMoINN
    from cgplugin.schnetpack.loading import import_schnetpack

    potential = stored_jobs.create_schnetpack_model(import_schnetpack())
    model = BorrowedMoINN.with_head(potential, SAMPLES / "moinn-head.safetensors")
    assignments = model.compute_assignments(np.array([8, 1, 1]), np.eye(3))
    np.testing.assert_allclose(assignments, RESULTS["moinn-head"], atol=1e-5)
    model.save(tmp_path / "head.safetensors")
    assert_same_content(tmp_path / "head.safetensors", SAMPLES / "moinn-head.safetensors")


def test_multipole_json_keeps_its_keys_and_values(cli):
    shutil.copy(SAMPLES / "methanol.xyz", ".")
    assert cli("multipoles methanol.xyz -o multipoles.json")[0] == 0
    received, expected = (
        flatten_json(json.loads((directory / "multipoles.json").read_text("utf-8")))
        for directory in (Path(), SAMPLES)
    )
    assert {key: received[key] for key in expected} == pytest.approx(expected, abs=2e-5)


def test_reference_trajectory_loads_every_array():
    path = SAMPLES / "reference" / "trajectory.h5"
    trajectory, arrays = open_trajectory(path), read_raw(path)[1]
    assert (trajectory.frame_count, trajectory.settings["temperature"]) == (3, 300)
    np.testing.assert_array_equal(trajectory.numbers, arrays["numbers"])
    np.testing.assert_array_equal(trajectory.constraints, arrays["constraints"])
    (chunk,) = trajectory.read_chunks()
    for name in ("positions", "forces", "energies", "weights"):
        np.testing.assert_array_equal(chunk[name], arrays[name])


@pytest.mark.parametrize("name", ["tempering-run", "box-run"])
def test_run_resumes_on_its_recorded_trajectory(name, tmp_path):
    directory, expected = shutil.copytree(SAMPLES / name, tmp_path / name), RESULTS[name]
    progress = ProgressRecorder("Dynamics")
    options = {"time": expected["time"], "resume": True, "progress": progress}
    run = stored_jobs.FINISHED_JOBS[name](SAMPLES, directory, **options)
    assert progress.fractions[0] > 0.5
    frames = np.concatenate(list(run.chunks(0)))
    np.testing.assert_allclose(frames[-1, :8], expected["last_positions"], atol=1e-3)


class ProgressRecorder:
    """A progress callback that records a task's fractions, and interrupts after `max_count`."""

    def __init__(self, task, max_count=None):
        self.task, self.max_count, self.fractions = task, max_count, []

    def __call__(self, task, done, total, note=""):
        if task == self.task:
            self.fractions.append(done / total)
            if len(self.fractions) == self.max_count:
                raise KeyboardInterrupt


@pytest.fixture
def released_openmm_version(monkeypatch):
    """A released checkpoint holds the digest of a System's XML, which names OpenMM's version."""
    serialize = openmm.XmlSerializer.serialize

    def serialize_as_released(system):
        return re.sub(r'openmmVersion="[^"]*"', 'openmmVersion="8.6.1"', serialize(system))

    monkeypatch.setattr(openmm.XmlSerializer, "serialize", serialize_as_released)


@pytest.mark.parametrize("name", ["reference", "reference-interrupted"])
def test_reference_resumes_on_its_recorded_trajectory(name, tmp_path, released_openmm_version):
    directory = shutil.copytree(SAMPLES / name, tmp_path / name)
    (chunk,) = stored_jobs.write_reference(SAMPLES, directory, resume=True).read_chunks()
    expected = read_raw(SAMPLES / "reference" / "trajectory.h5")[1]["positions"]
    assert chunk["positions"].shape == expected.shape
    np.testing.assert_allclose(chunk["positions"][0], expected[0], atol=1e-3)


def test_build_resumes_after_its_stored_stage(tmp_path, released_openmm_version):
    sample = SAMPLES / "build-interrupted"
    directory = shutil.copytree(sample, tmp_path / "build")
    progress = ProgressRecorder("Reference", 3)
    parts = sorted(directory.glob("reference/*.part"))
    modification_times = [part.stat().st_mtime_ns for part in parts]
    with pytest.raises(KeyboardInterrupt):
        stored_jobs.write_build(SAMPLES, directory, resume=True, progress=progress)
    assert [part.stat().st_mtime_ns for part in parts] == modification_times
    assert len(list(directory.glob("reference/*.part"))) == 2 * len(parts) == 4


@pytest.mark.parametrize("name", ["matching", "distillation", "moinn", "multipoles"])
def test_training_resumes_after_its_stored_epochs(name, tmp_path):
    name = f"{name}-interrupted"
    write_job, task, _ = stored_jobs.INTERRUPTED_JOBS[name]
    directory = shutil.copytree(SAMPLES / name, tmp_path / name)
    progress = ProgressRecorder(task, 1)
    with pytest.raises(KeyboardInterrupt):
        write_job(SAMPLES, directory, resume=True, progress=progress)
    headers = [read_raw(SAMPLES / name / path)[0] for path in list_data_files(SAMPLES / name)]
    epoch_count = sum(key.startswith("/manifest/history/") for h in headers for key in h)
    assert epoch_count > 0
    assert progress.fractions == [epoch_count / 4]  # the first step's, of four epochs


def test_refinement_resumes_after_its_stored_round(tmp_path):
    directory = shutil.copytree(SAMPLES / "refinement-interrupted", tmp_path / "training")
    stored = cgplugin.load(next(directory.glob("*/round-1.checkpoint"))).provenance
    progress = ProgressRecorder("Force matching")
    model = stored_jobs.write_training(SAMPLES, directory, resume=True, progress=progress)
    assert progress.fractions == []
    first_score, _ = model.provenance["refinement_scores"]
    assert [first_score] == stored["refinement_scores"]


def test_prior_of_a_pickled_schnetpack_model_loads():
    """`network_potential(prior=True)` contains this module, and SchNetPack pickles its models."""
    with gzip.open(SAMPLES / "prior-module.pt.gz") as file:
        module = torch.load(file, weights_only=False)
    force_field = cgplugin.load(SAMPLES / "charged-model.safetensors").without_network()
    positions = force_field.starts[:1].astype(float)
    expected = create_backend(force_field).evaluate(positions)[0]
    np.testing.assert_allclose(module.energy(torch.tensor(positions)), expected, atol=1e-5)
