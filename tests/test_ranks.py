"""Two real DDP ranks train the same weights as one process. This file is their script too."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from ase.build import molecule

import cgplugin
from cgplugin import modelfile
from cgplugin.cg.dataset import Dataset
from cgplugin.cg.model import NetworkEnergy
from cgplugin.dynamics.boxes import with_molecules
from cgplugin.engine import create_backend
from cgplugin.multipoles.architectures import PILNetArchitecture
from cgplugin.multipoles.labels.readers import read_label_sets
from cgplugin.multipoles.training import fitting
from cgplugin.nn.architecture import Architecture
from cgplugin.nn.schnet import export_weights
from cgplugin.training.force_matching import JointObjective, MatchingObjective
from cgplugin.training.loop import Schedule, run_training_loop
from cgplugin.training.moinn_settings import MoINNSettings
from cgplugin.training.ranks import BatchShard, shard_batches, together
from cgplugin.workflows.train_moinn import train_moinn

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
TORCHRUN += ["--standalone", "--local-addr", "127.0.0.1"]


def match_forces(model, batch_size, learning_rate=0.1):
    """Return weights from plain gradient descent, which exposes a wrongly scaled gradient."""
    frames = model.starts[np.arange(7) % len(model.starts)]
    frames = frames + np.random.default_rng(0).normal(0, 0.02, frames.shape).astype(np.float32)
    energies, forces = create_backend(model).evaluate(frames)
    cells = None if model.cell is None else np.tile(model.cell, (7, 1, 1))
    data = Dataset(model.mapping, 300.0, frames, forces, energies, np.ones(7), cells=cells)
    network = NetworkEnergy(model.mapping, Architecture(8, 1, 8, 4.0))
    objective = JointObjective(network, [MatchingObjective(network, model, data, 0.5, 1.0)])
    options = {"task": "", "optimizer": torch.optim.SGD(network.parameters(), learning_rate)}
    run_training_loop(
        objective, np.arange(7), lambda: 0.0, Schedule(2, batch_size, learning_rate), **options
    )
    return export_weights(network)


# With its default epsilon, Adam turns the rounding error of a vanishing gradient into a whole step.
@patch.object(torch.optim, "Adam", partial(torch.optim.Adam, eps=1e-3))
def train_all_models(output_directory):
    frames = [molecule(name) for name in ("CH3OH", "CH3CHO", "H2O", "C2H6", "NH3")] * 6
    labels = read_label_sets([modelfile.BUNDLED / "multipoles" / "labels.safetensors"])
    parts = {
        "molecule": match_forces(cgplugin.load("alanine-dipeptide"), 3),
        "batches of one": match_forces(cgplugin.load("alanine-dipeptide"), 1),
        "box": match_forces(with_molecules("water", 200), 4, learning_rate=0.01),
        "moinn": export_weights(
            train_moinn(frames, output_directory / "moinn", MoINNSettings(epochs=1)).model
        ),
        "pilnet": fitting.train_model(
            PILNetArchitecture(), labels[:10], labels[:2], Schedule(1, 5, 1e-3)
        ).weights,
    }
    return {f"{part}/{name}": parts[part][name] for part in parts for name in parts[part]}


@pytest.mark.parametrize("rank_count", [1, 2, 3])
def test_the_ranks_partition_each_batch(rank_count):
    batch, parts = np.arange(7), []
    for rank in range(rank_count):
        with shard_batches(SimpleNamespace(world_size=rank_count, global_rank=rank)):
            parts.append(batch[BatchShard(len(batch)).local_slice])
    np.testing.assert_array_equal(np.concatenate(parts), batch)
    assert np.ptp([len(part) for part in parts]) <= 1


@pytest.mark.slow
def test_two_ranks_give_the_weights_of_one_process(tmp_path):
    (tmp_path / "two").mkdir()
    subprocess.run([*TORCHRUN, __file__, tmp_path / "two"], check=True, timeout=300)
    actual = np.load(tmp_path / "two" / "weights.npz")
    for name, expected in train_all_models(tmp_path).items():
        np.testing.assert_allclose(actual[name], expected, rtol=0, atol=2e-5, err_msg=name)


@pytest.mark.slow
def test_the_command_writes_one_model(data_path, tmp_path):
    arguments = ["-m", "cgplugin", "train", data_path, "--epochs", "1", "--refine-rounds", "0"]
    output = subprocess.check_output(
        [*TORCHRUN, *arguments, "-o", "model"], cwd=tmp_path, timeout=300
    )
    assert output.count(b"Wrote model") == 1
    losses = cgplugin.load(tmp_path / "model").provenance["validation_loss"]
    assert losses["force_matched"] < losses["prior_alone"]


if __name__ == "__main__":
    with together() as is_rank_zero:
        if is_rank_zero:
            np.savez(Path(sys.argv[1], "weights.npz"), **train_all_models(Path(sys.argv[1])))
