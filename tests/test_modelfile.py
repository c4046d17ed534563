"""The file container: round trips, damage detection and older formats."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors
from hypothesis import given
from hypothesis import strategies as st

import cgplugin
from cgplugin import modelfile
from cgplugin.cg.dataset import Dataset
from cgplugin.dynamics.boxes import with_molecules
from cgplugin.dynamics.run import run_dynamics
from cgplugin.engine import create_backend
from cgplugin.errors import InputError
from cgplugin.io.trajectory import open_trajectory
from cgplugin.runtime.files import write_atomically

FORMAT_1 = Path(__file__).parent / "format-1"


def test_model_round_trips_through_a_standard_safetensors_file(alanine, tmp_path):
    alanine.save(tmp_path / "model.safetensors")
    loaded = cgplugin.load(tmp_path)
    assert loaded.mapping == alanine.mapping
    np.testing.assert_array_equal(
        *(create_backend(m).evaluate_frame(m.starts[0])[1] for m in (loaded, alanine))
    )
    with safetensors.safe_open(tmp_path / "model.safetensors", "numpy") as file:
        assert json.loads(file.metadata()["cgplugin"])["manifest"]["temperature"] == 300


@given(fraction=st.floats(0, 0.999), is_truncated=st.booleans())
def test_bit_flips_and_truncation_are_detected(alanine, fraction, is_truncated):
    content = bytearray(modelfile.encode_contents(alanine.to_stored()))
    index = int(fraction * len(content))
    content[index] ^= 0x04
    with pytest.raises(InputError, match="damaged"):
        modelfile.decode_contents(
            bytes(content[:index] if is_truncated else content), "data", "force field"
        )


def test_newer_format_is_rejected_with_its_number(alanine, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(modelfile, "FORMAT", 7)
        alanine.save(tmp_path / "model")
    with pytest.raises(InputError, match=r"newer format 7.*upgrade"):
        cgplugin.load(tmp_path / "model")


def test_loading_never_executes_a_pickle(tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "model").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(InputError, match="not a cgplugin"):
        cgplugin.load(tmp_path / "model")
    assert not (tmp_path / "ran").exists()


def test_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "result").write_text("old")
    with (
        pytest.raises(OSError, match="full"),
        write_atomically(tmp_path / "result") as temporary_path,
    ):
        temporary_path.write_text("half")
        raise OSError("full")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_files_of_format_1_still_open(tmp_path):
    expected = json.loads((FORMAT_1 / "expected.json").read_text())
    model = cgplugin.load(FORMAT_1 / "model.safetensors")
    data = Dataset.load(FORMAT_1 / "data.safetensors")
    assert create_backend(model).evaluate_frame(data.positions[0])[0] == pytest.approx(
        expected["energy"], abs=1e-4
    )
    assert open_trajectory(FORMAT_1 / "trajectory.h5").frame_count == len(data) == 5
    assignments = cgplugin.load(FORMAT_1 / "moinn.safetensors").compute_assignments(
        np.array([8, 1, 1]), np.eye(3)
    )
    np.testing.assert_allclose(assignments, expected["assignments"], atol=1e-5)
    for name in ("run.checkpoint", "replica-000.dcd"):
        (tmp_path / name).write_bytes((FORMAT_1 / name).read_bytes())
    run = run_dynamics(model, tmp_path, time=3e3, resume=True)
    assert len(np.concatenate(list(run.chunks(0)))) == 3


def test_files_of_format_3_still_open():
    directory = FORMAT_1.with_name("format-3")
    model, data = cgplugin.load(directory), Dataset.load(directory / "data.safetensors")
    expected = json.loads((directory / "expected.json").read_text())
    assert create_backend(model).evaluate_frame(data.positions[0], data.cells[0])[
        0
    ] == pytest.approx(expected, abs=1e-4)
    assert (data.forces, data.temperature, len(data.notes)) == (None, 0, 1)
    assert len(with_molecules(model, 12).prior["bonds"]) == 12
