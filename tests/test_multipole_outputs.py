"""The multipole commands never replace an input, and hold a lock on their outputs."""

from contextlib import suppress
from contextvars import Context
from importlib.util import find_spec
from pathlib import Path

import pytest
from ligands import load_bundled_labels

import cgplugin
from cgplugin import modelfile
from cgplugin.chemistry.inputs import to_structure
from cgplugin.electrostatics.export.formats import ExportOptions
from cgplugin.electrostatics.export.workflow import predict_file
from cgplugin.errors import InputError
from cgplugin.multipoles.labels import records
from cgplugin.multipoles.labels.workflow import label_structures
from cgplugin.multipoles.training.workflow import (
    MultipoleTrainingSettings,
    score_files,
    train_from_files,
)

needs_pyscf = pytest.mark.skipif(not find_spec("pyscf"), reason="PySCF is not installed")


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def input_files(cli, predictor):
    modelfile.write_contents(
        "data.safetensors", records.to_stored(load_bundled_labels("labels")[:1], {})
    )
    predictor.save("tuned/model.safetensors")
    predictor.save("model.json")
    Path("in.smi").write_text("O\nN\n")
    Path("link.png").hardlink_to("in.smi")
    Path("link.safetensors").hardlink_to("in.smi")
    Path("scores").mkdir()
    Path("scores/scores.json").hardlink_to("data.safetensors")
    return read_files()


@pytest.mark.parametrize(
    "line",
    [
        "multipoles in.smi -o out.json --picture link.png",
        "multipoles O -o model.json --model model.json",
        pytest.param("label in.smi -o link.safetensors", marks=needs_pyscf),
        "train-multipoles data.safetensors --from tuned -o tuned",
        "train-multipoles data.safetensors -o scores",
        "score-multipoles multipoles data.safetensors -o scores",
    ],
)
def test_commands_do_not_overwrite_inputs(cli, input_files, line):
    status, _, errors = cli(f"{line} --overwrite")
    assert status == 1
    assert "would replace the input" in errors
    assert read_files() == input_files


def test_training_does_not_overwrite_a_loaded_starting_model(input_files):
    settings = MultipoleTrainingSettings(cgplugin.load("tuned"), epochs=1)
    with pytest.raises(InputError, match="would replace the input"):
        train_from_files(["data.safetensors"], "tuned", settings, overwrite=True)
    assert read_files() == input_files


def run_prediction(progress):
    predict_file(
        "CO", "a.key", picture="a.png", options=ExportOptions(conformers=2), progress=progress
    )


def run_labeling(progress):
    label_structures([to_structure("O")], "a.safetensors", progress=progress)


def run_training(progress):
    train_from_files(["data.safetensors"], "out", progress=progress)


def run_scoring(progress):
    score_files("multipoles", ["data.safetensors"], "out", progress=progress)


@pytest.mark.parametrize(
    ("run_job", "second_line"),
    [
        (run_prediction, "multipoles O -o a.key"),
        (run_prediction, "multipoles O -o a.xyz"),
        (run_prediction, "multipoles O -o b.json --picture a.png"),
        pytest.param(run_labeling, "label N -o a.safetensors", marks=needs_pyscf),
        (run_training, "train-multipoles data.safetensors -o out"),
        (run_scoring, "score-multipoles multipoles data.safetensors -o out"),
    ],
)
def test_concurrent_job_on_a_locked_output_fails(cli, input_files, run_job, second_line):
    results = []

    def start_second_job(*_):
        results.append(Context().run(cli, f"{second_line} --overwrite"))  # it inherits no lock
        raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        run_job(start_second_job)
    ((status, _, errors),) = results
    assert status == 1
    assert "another process is writing" in errors
    assert read_files() == input_files


@needs_pyscf
def test_resume_rejects_labels_of_another_method(cli, input_files):
    assert "holds labels of the method None" in cli("label O -o data.safetensors --resume")[2]
    assert read_files() == input_files
