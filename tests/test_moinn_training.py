"""`train_moinn` and its command."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from ase.build import molecule
from ase.calculators.singlepoint import SinglePointCalculator
from ase.io import write

import cgplugin
from cgplugin import modelfile
from cgplugin.errors import InputError
from cgplugin.moinn.model import MoINN
from cgplugin.moinn.molecules import Molecules
from cgplugin.molecule import Molecule
from cgplugin.nn.schnet import export_weights
from cgplugin.training import moinn
from cgplugin.training.loop import Schedule
from cgplugin.training.moinn_settings import MoINNSettings
from cgplugin.workflows.beads import choose_mapping
from cgplugin.workflows.train_moinn import train_moinn


def create_frames(names=("CH3OH", "CH3CHO", "H2O", "C2H6", "CH3SiH3")):
    frames = [molecule(name) for name in names for _ in range(4)]
    for seed, frame in enumerate(frames):
        frame.rattle(0.03, seed)
        frame.calc = SinglePointCalculator(frame, energy=frame.get_all_distances().mean())
    return frames


@pytest.mark.slow
def test_end_to_end_training_reduces_the_loss_and_maps_new_elements(tmp_path):
    def train_and_score(epochs):
        path = tmp_path / f"{epochs}.safetensors"
        scores = train_moinn(create_frames(), path, MoINNSettings(epochs=epochs)).model.provenance
        names = ("cut_loss", "orthogonality_loss", "entropy")
        return np.dot([scores[f"validation_{name}"] for name in names], [1, 1, 0.16])

    assert train_and_score(25) < train_and_score(1) - 0.2
    silane = molecule("CH3SiH3")
    bonds = ((0, 1), (0, 2), (0, 3), (0, 4), (1, 5), (1, 6), (1, 7))
    graph = Molecule(tuple(silane.numbers), *[("",) * 8] * 3, bonds)
    mapping = choose_mapping(graph, f"{tmp_path}/25.safetensors:1", silane.positions[None])
    assert mapping.types == ("CH3", "SiH3")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--objective mincut", "end-to-end, with the mincut loss"),
        ("--objective diffpool --warm-up 0.5 0.65", "with the diffpool loss"),
        ("--variant pretrained", "Validation mae ev"),
    ],
)
def test_the_command_writes_and_summarizes_the_model(cli, options, expected):
    write("data.extxyz", create_frames())
    status, output, _ = cli(f"train-moinn data.extxyz -o m.safetensors --epochs 1 {options}")
    assert status == 0
    assert expected in output
    assert "H C O Si" in output
    assert Path("m.types.png").exists()
    assert not Path("m.safetensors.checkpoints").exists()


def test_frozen_features_are_unchanged_by_training(tmp_path):
    settings = MoINNSettings("pretrained", type_count=7, epochs=1)
    result = train_moinn(create_frames(), tmp_path / "m", settings, features="moinn-qm9")
    assert len(result.library.failures) == 4  # the silanes
    expected = export_weights(cgplugin.load("moinn-qm9").representation)
    np.testing.assert_equal(export_weights(cgplugin.load(tmp_path / "m").representation), expected)


def test_resumed_training_matches_uninterrupted_training(tmp_path):
    def interrupt(task, step, total, note=""):
        if task == "Types" and step > total / 2:
            raise KeyboardInterrupt

    frames, settings = create_frames(), MoINNSettings(epochs=4)
    with pytest.raises(KeyboardInterrupt):
        train_moinn(frames, tmp_path / "resumed", settings, progress=interrupt)
    with pytest.raises(InputError, match="seed"):
        train_moinn(frames, tmp_path / "resumed", replace(settings, seed=1), resume=True)
    job_path = tmp_path / "resumed.checkpoints/job.checkpoint"
    job = modelfile.read_contents(job_path, "MoINN training checkpoint")
    del job.manifest["set_of_molecular_graphs"]  # optional in stored checkpoints
    modelfile.write_contents(job_path, job)
    resumed = train_moinn(frames, tmp_path / "resumed", settings, resume=True).model
    uninterrupted = train_moinn(frames, tmp_path / "uninterrupted", settings).model
    for name, expected in export_weights(uninterrupted).items():
        np.testing.assert_allclose(export_weights(resumed)[name], expected, atol=1e-5)


def test_resuming_with_other_molecules_raises(tmp_path):
    def interrupt(task, *_):
        if task == "Types":
            raise KeyboardInterrupt

    waters = [molecule("H2O") for _ in range(3)]
    for index, water in enumerate(waters):
        water.translate([5 * index, 0, 0])
    first, second, third = waters
    with pytest.raises(KeyboardInterrupt):
        train_moinn([first + second, third], tmp_path / "model", progress=interrupt)
    with pytest.raises(InputError, match="another set of molecular graphs"):
        train_moinn([first, second + third], tmp_path / "model", resume=True)
    third.positions *= -1
    with pytest.raises(InputError, match="another data set"):
        train_moinn([first + second, third], tmp_path / "model", resume=True)


def test_loss_weights_rise_over_their_warm_up_fractions(monkeypatch):
    weights, compute_total_loss = [], moinn.compute_total_loss
    monkeypatch.setattr(
        moinn, "compute_total_loss", lambda t, *w: weights.append(w) or compute_total_loss(t, *w)
    )
    frames, indices = create_frames(["H2O"]), np.arange(4)
    molecules = Molecules([f.numbers for f in frames], [f.positions for f in frames])
    schedule = Schedule(1, 1, 1e-3)
    moinn.train_head(MoINN([1, 8]), molecules, indices, indices, schedule, 2.0, warm_up=(0.25, 0.5))
    assert weights[:4] == [(0, 0), (0.5, 1), (2, 1), (2, 1)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--variant pretrained", "no property 'energy'"),
        ("--variant end-to-end --features moinn", "require --variant pretrained"),
        ("--objective best", "one of moinn, mincut, diffpool, got 'best'"),
        ("--types 1", "from 2 to 1,000, got 1"),
        ("--bead-cutoff 0.5", "--bead-cutoff must be finite and > 1 Å, got 0.5"),
        ("--epochs 1000000000000", "at least 11,574 days"),
        ("--sample 3", "a sample of 3"),
    ],
)
def test_invalid_options_are_rejected(cli, options, message):
    Path("in.smi").write_text("C\nCC\n")
    assert message in cli(f"train-moinn in.smi -o model {options}")[2]
    assert not list(Path().glob("model*"))
