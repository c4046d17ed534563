"""Distillation: the accuracy of a student, its reported errors, and its pressure."""

from dataclasses import replace

import numpy as np
import pytest
from training_support import skip_timestep_search  # noqa: F401

import cgplugin
from cgplugin.dynamics import pressure
from cgplugin.dynamics.boxes import with_molecules
from cgplugin.dynamics.langevin import Replicas
from cgplugin.dynamics.pressure import compute_mean_pressure
from cgplugin.engine import create_backend
from cgplugin.errors import InputError
from cgplugin.training.distillation import compare_models, distill
from cgplugin.units import BAR

pytestmark = pytest.mark.usefixtures("skip_timestep_search")


@pytest.mark.slow
def test_the_student_learns_the_forces_and_reports_its_error(cli, alanine):
    command = "distill alanine-dipeptide --features 20 --frames 8000 --epochs 12 -o m"
    status, stdout, _ = cli(command)
    assert (status, "Force error" in stdout) == (0, True)
    student, frames = cgplugin.load("m"), alanine.starts[-300:]
    assert student.network.architecture.features == 20
    (energies, forces), actual, prior = (
        create_backend(model).evaluate(frames)
        for model in (alanine, student, alanine.without_network())
    )
    error = np.std(actual[1] - forces)
    assert error < 0.6 * np.std(prior[1] - forces)
    # The report gives the larger error, of that on the teacher's frames and that on the student's.
    student_frames = Replicas(student, frames[::6], seed=7).sample(2e3, 200).reshape(-1, 8, 3)
    student_frame_error = np.std(
        create_backend(student).evaluate(student_frames)[1]
        - create_backend(alanine).evaluate(student_frames)[1]
    )
    reported = student.provenance["distillation"]["force_error"]
    assert reported == pytest.approx(max(error, student_frame_error), rel=0.3)
    assert abs(np.mean(actual[0] - energies)) < 0.02
    assert "exists" in cli(command)[2]
    assert cli(f"{command} --resume")[0] == 0
    assert "another seed" in cli(f"{command} --resume --seed 1")[2]


def test_scores_are_zero_for_the_teacher_and_large_for_its_prior(alanine):
    scores = compare_models(alanine, alanine, 200, 0)
    assert (scores["force_error"], scores["js_divergence"]) == (0, pytest.approx(0, abs=1e-12))
    assert compare_models(alanine.without_network(), alanine, 200, 0)["js_divergence"] > 0.1


@pytest.mark.slow
def test_a_liquids_student_keeps_its_pressure(tmp_path):
    water = with_molecules("water", 200)
    water = pressure.calibrate_pressure(water, 2000.0)
    student = distill(water, tmp_path / "m", features=4, interactions=1, frames=60, epochs=1)
    replicas = Replicas(student, np.repeat(water.starts[:1], 8, 0), seed=5)
    runs = replicas.sample(1e4, 100)[30:].astype(float).swapaxes(0, 1)
    means = [compute_mean_pressure(student, run, [water.cell] * len(run)) / BAR for run in runs]
    # Training measures the offset on seven times as many frames, which adds little to this error.
    standard_error = np.std(means, ddof=1) / np.sqrt(len(means))
    assert abs(np.mean(means) - 2000) < 4 * standard_error < 300
    assert student.provenance["pressure"] == 2000


def test_a_model_without_a_network_is_rejected(alanine, tmp_path):
    with pytest.raises(InputError, match="nothing to distill"):
        distill(replace(alanine, network=None), tmp_path / "m")
