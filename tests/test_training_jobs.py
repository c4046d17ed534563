"""The input checks, output protection, resumption and verdicts of `train` and `distill`."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import joblib
import numpy as np
import pytest
from models import (
    InterruptAt,
    create_chain_mapping,
    create_harmonic_chain,
    create_peptide,
    sample_dataset,
)
from training_support import skip_timestep_search  # noqa: F401

import cgplugin
from cgplugin import modelfile
from cgplugin.cg.dataset import Dataset
from cgplugin.cg.mapping import Mapping
from cgplugin.cg.model import NetworkEnergy
from cgplugin.cg.verdict import Verdict
from cgplugin.errors import InputError, OutputExistsError
from cgplugin.nn.architecture import Architecture
from cgplugin.numerics.geometry import compute_dihedrals
from cgplugin.training.distillation import distill
from cgplugin.training.force_field import train
from cgplugin.training.requirements import check_planned_training, estimate_correlation_length
from cgplugin.training.settings import PRESETS, Settings
from cgplugin.training.validation import UNSTABLE_SCORE, evaluate_student, evaluate_trial_run

pytestmark = pytest.mark.usefixtures("skip_timestep_search")

UNREFINED = Settings(epochs=1, refine_rounds=0)
SMALL_STUDENT = {"features": 4, "interactions": 1, "frames": 60, "epochs": 1}


@pytest.fixture(scope="module")
def harmonic_data():
    return sample_dataset(create_harmonic_chain(), 8e3)


@pytest.fixture(scope="module")
def peptide_data():
    return sample_dataset(create_peptide("ALA ALA ALA ALA"), 12e3)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("output", ["second", "link", "./second"])
def test_train_does_not_replace_any_of_its_data_sets(cli, harmonic_data, tmp_path, output):
    for name in ("first", "second"):
        harmonic_data.save(name)
    Path("link").symlink_to("second")
    expected = read_files(tmp_path)
    assert "would replace the input" in cli(f"train first second -o {output} --overwrite")[2]
    with pytest.raises(InputError, match="would replace the input"):
        train(Dataset.load("second"), output, overwrite=True)
    assert read_files(tmp_path) == expected


def test_distill_does_not_replace_its_teacher(cli, monkeypatch, tmp_path):
    path = tmp_path / "bundled" / "teacher" / "model.safetensors"
    path.parent.mkdir(parents=True)
    shutil.copyfile(modelfile.locate_model("alanine-dipeptide"), path)
    monkeypatch.setattr(modelfile, "BUNDLED", tmp_path / "bundled")
    expected = read_files(tmp_path)
    for model in ("teacher", path, path.parent):
        assert "would replace the input" in cli(f"distill {model} -o {path} --overwrite")[2]
    with pytest.raises(InputError, match="would replace the input"):
        distill(cgplugin.load(path), path, overwrite=True)
    assert read_files(tmp_path) == expected


def test_a_second_job_on_the_same_output_is_rejected(harmonic_data, alanine, tmp_path):
    output, errors = tmp_path / "model", {}

    def start_other_jobs(task, *_):
        if task not in errors:
            with ThreadPoolExecutor(1) as pool:
                errors[task] = [
                    pool.submit(
                        train, harmonic_data, output, UNREFINED, overwrite=True
                    ).exception(),
                    pool.submit(distill, alanine, output, resume=True).exception(),
                ]

    train(harmonic_data, output, UNREFINED, progress=start_other_jobs)
    assert list(errors) == ["Priors", "Force matching"]
    for error in (*errors["Priors"], *errors["Force matching"]):
        assert isinstance(error, OutputExistsError) and "another process" in str(error)
    assert list(tmp_path.iterdir()) == [output]


@pytest.mark.parametrize("is_finished", [False, True])
def test_resuming_with_any_other_input_is_rejected(harmonic_data, alanine, tmp_path, is_finished):
    output, settings = tmp_path / "model", replace(UNREFINED, epochs=2)
    if is_finished:
        model = train(harmonic_data, output, settings)
        replace(model, verdict=Verdict("passed", "by a later comparison")).save(output)
        (tmp_path / "model.checkpoints").mkdir()  # without checkpoints, it is no unfinished job
    else:
        with pytest.raises(KeyboardInterrupt):
            train(harmonic_data, output, settings, progress=InterruptAt("Force matching", 0.6))
    expected = read_files(tmp_path)
    for other_data in (
        replace(harmonic_data, positions=-harmonic_data.positions, forces=-harmonic_data.forces),
        replace(harmonic_data, mapping=create_chain_mapping([6, 16, 7])),
        replace(harmonic_data, temperature=301.0),
    ):
        with pytest.raises(InputError, match="data set"):
            train(other_data, output, settings, resume=True)
    for name, value in {"seed": 1, "cutoff": 6.0, "preset": PRESETS["paper"]}.items():
        with pytest.raises(InputError, match=name):
            train(harmonic_data, output, replace(settings, **{name: value}), resume=True)
    with pytest.raises(InputError, match="teacher"):
        distill(alanine, output, resume=True)
    with pytest.raises(InputError, match="contradict"):
        train(harmonic_data, output, settings, resume=True, overwrite=True)
    assert read_files(tmp_path) == expected
    verdict = train(harmonic_data, output, settings, resume=True).verdict
    assert verdict.status == ("passed" if is_finished else "unchecked")


def test_a_distillation_resumes_only_with_its_teacher(alanine, tmp_path):
    output = tmp_path / "student"
    with pytest.raises(KeyboardInterrupt):
        distill(alanine, output, **SMALL_STUDENT, progress=InterruptAt("Scoring the teacher", 0))
    with pytest.raises(InputError, match="teacher"):
        distill(replace(alanine, temperature=301.0), output, **SMALL_STUDENT, resume=True)
    compared = replace(alanine, verdict=Verdict("passed", "by a later comparison"))
    student = distill(compared, output, **SMALL_STUDENT, resume=True)
    assert student.provenance["training"]["teacher"] == alanine.compute_digest()
    assert list(tmp_path.iterdir()) == [output]


def test_too_few_frames_are_rejected_or_give_an_unvalidated_model(cli, data, tmp_path):
    data.select_frames(slice(0, 51 * 20, 20)).save("data")
    status, _, error = cli("train data -o model")
    assert status == 1 and "51 frames" in error and "needs 1,000" in error
    assert [path.name for path in tmp_path.iterdir()] == ["data"]
    assert cli("train data --epochs 1 --refine-rounds 0 -o model")[0] == 0
    assert "not validated" in " ".join(cli("info model")[1].split())


def test_correlated_frames_count_as_fewer_samples(harmonic_data, tmp_path):
    repeated = harmonic_data.select_frames(np.repeat(np.arange(100), 50))
    with pytest.raises(InputError, match=r"5,000 frames hold at most \d+ independent"):
        train(repeated, tmp_path / "model")
    rng, lengths = np.random.default_rng(0), np.zeros(10_000)
    for index in range(1, len(lengths)):
        lengths[index] = 0.8 * lengths[index - 1] + rng.normal(0, 0.01)
    positions = np.outer(3 + lengths, [0, 0, 0, 1, 0, 0]).reshape(-1, 2, 3)
    process = Dataset(
        create_chain_mapping([6, 6]), 300.0, positions, None, None, np.ones(len(lengths))
    )
    # (1 + ρ) / (1 − ρ) = 9, with a standard error of 0.3 from that of ρ, sqrt((1 − ρ²) / N).
    assert estimate_correlation_length(process) == pytest.approx(9, abs=0.9)


def test_a_model_that_disagrees_with_its_data_fails_and_is_kept(cli):
    """Two torsions that are always equal cannot be learned by the priors, nor in one round."""
    data = sample_dataset(create_peptide("ALA ALA ALA ALA ALA"), 60e3)
    torsions = compute_dihedrals(data.positions, np.array([[0, 1, 2, 3], [1, 2, 3, 4]]))
    data = data.select_frames(np.cos(np.diff(torsions)[:, 0]) > 0.9)
    replace(data, forces=None, energies=None).save("data")
    command = "train data --refine-rounds 1 -o model"
    for options in ("", " --resume"):
        status, _, error = cli(command + options)
        assert status == 3 and "trial run differs" in error and "model was kept" in error
    assert cgplugin.load("model").verdict.status == "failed"


def test_a_model_that_agrees_with_its_data_passes_on_any_core_count(
    peptide_data, monkeypatch, tmp_path
):
    for core_count in (1, 6):
        monkeypatch.setattr(joblib, "cpu_count", lambda count=core_count: count)
        model = train(peptide_data, tmp_path / f"{core_count}", Settings(epochs=1, refine_rounds=1))
        assert model.verdict.status == "passed"
    assert (tmp_path / "1").read_bytes() == (tmp_path / "6").read_bytes()


@pytest.mark.parametrize(
    ("divergence", "noise", "status", "cause"),
    [
        (0.01, 0.005, "passed", "0.01"),
        (0.2, 0.19, "unchecked", "too noisy"),
        (0.2, 0.1, "failed", "at most 0.05 more"),
        (0.6, 0.6, "failed", "longer reference"),
        (UNSTABLE_SCORE, 0.01, "failed", "unstable"),
    ],
)
def test_the_verdict_allows_for_the_noise_of_the_data(divergence, noise, status, cause):
    verdict = evaluate_trial_run(divergence, noise)
    assert verdict.status == status and cause in verdict.reason


def test_a_student_inherits_its_teachers_verdict():
    scores = {"energy_error_kt": 0.1, "js_divergence": 0.001}
    assert evaluate_student(scores, 8, None).status == "passed"
    for status in ("passed", "unchecked", "failed"):
        assert evaluate_student(scores, 8, Verdict(status, "")).status == status


def test_an_untrained_student_fails_and_is_kept(cli):
    status, _, error = cli("distill alanine-dipeptide --features 2 --frames 200 --epochs 1 -o m")
    assert status == 3 and "differ from its teacher's" in error
    assert cgplugin.load("m").verdict.status == "failed"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--features 1000000", "GB of memory"),
        (f"--features {10**200}", "GB of memory"),
        ("--interactions 100000000", "GB of memory"),
        ("--frames 100000000000", "GB of memory"),
        ("--epochs 100000000000", "expected 1 to 1,000,000"),
        ("--cutoff 1e300", "expected at most"),
        ("--cutoff inf", "finite"),
    ],
    ids=lambda text: text[:24],
)
def test_an_oversized_distillation_is_rejected(cli, tmp_path, options, cause):
    status, _, error = cli(f"distill alanine-dipeptide {options} -o student")
    assert status == 1 and cause in error
    assert not list(tmp_path.iterdir())


def test_a_large_preset_on_a_large_system_is_rejected(monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "8000")
    mapping, cell = Mapping.concatenate([create_chain_mapping([8])] * 18**3), 54.0 * np.eye(3)
    positions = 3.0 * np.indices((18,) * 3).reshape(3, -1).T
    frames = np.broadcast_to(positions, (50, *positions.shape))
    data = Dataset(mapping, 300.0, frames, frames, None, np.ones(50), pressure=1.0)
    settings = Settings(PRESETS["atomistic"])
    message = r"128 features.* on 5,832 beads would need about [\d.]+ GB"
    with pytest.raises(InputError, match=message):
        train(replace(data, cells=np.tile(cell, (50, 1, 1))), tmp_path / "model", settings)
    conditions = {"pressure": 1.0, "ionic_strength": None}
    with pytest.raises(InputError, match=message):
        check_planned_training(settings, mapping, positions, cell, 50, **conditions)
    check_planned_training(Settings(), mapping, positions, cell, 50, **conditions)


def test_the_parameter_count_is_that_of_the_network():
    architecture = Architecture(12, 3, 7, 5.0)
    blocks = NetworkEnergy(create_chain_mapping([6, 6]), architecture).representation.interactions
    assert architecture.count_parameters() == sum(p.numel() for p in blocks.parameters())
