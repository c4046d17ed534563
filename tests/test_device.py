"""The torch backend against the CPU backend, and both device backends on a GPU if there is one."""

import numpy as np
import pytest
import torch
from models import CUDA, add_bead_charges, add_random_network

import cgplugin
from cgplugin import engine
from cgplugin.dynamics.boxes import with_molecules
from cgplugin.dynamics.langevin import Replicas
from cgplugin.dynamics.run import run_dynamics
from cgplugin.engine import create_backend, torch_backend
from cgplugin.errors import InputError, UnstableError
from cgplugin.nn.architecture import Architecture

DEVICES = ["torch", CUDA]


@pytest.fixture(params=["molecule", "charged and wide", "prior only", "periodic"])
def model(request, alanine):
    if request.param == "periodic":
        return with_molecules("water", 200)
    if request.param == "charged and wide":
        return add_random_network(add_bead_charges(alanine), Architecture(24, 3, 10, 4.0), 0)
    return alanine if request.param == "molecule" else alanine.without_network()


@pytest.fixture
def without_triton(monkeypatch):
    """Make "cuda" select the torch backend, which draws the same noise as the CPU backend."""
    monkeypatch.setattr(engine, "find_spec", lambda name: None)


def assert_follows_cpu_trajectory(model, device, step_count, **options):
    starts, time = np.repeat(model.starts[:1], 3, axis=0), step_count * model.timestep
    frames = [
        Replicas(model, starts, device=d, **options).sample(time, time / 4) for d in ("cpu", device)
    ]
    np.testing.assert_allclose(*frames, atol=1e-3)


@pytest.mark.parametrize("device", [CUDA])
def test_trajectory_without_friction_matches_the_cpu_backend(model, device):
    assert_follows_cpu_trajectory(model, device, 40, friction=0)


@pytest.mark.usefixtures("without_triton")
@pytest.mark.parametrize("device", DEVICES)
def test_trajectory_matches_the_cpu_backend(model, device):
    assert_follows_cpu_trajectory(model, device, 40)


def test_step_has_no_host_synchronization(model):
    """Tensors on the meta device hold no values, so reading one, or using a host tensor, raises."""
    integrator = torch_backend._Integrator(
        torch_backend.TorchBackend(model, torch.device("meta")), 3
    )
    integrator.pair_capacity = 20
    integrator.advance_step()
    assert integrator.state.is_meta


def test_steps_are_repeated_after_a_pair_list_overflow(monkeypatch):
    too_few_pairs = torch.zeros(2, 2000, dtype=int)
    monkeypatch.setattr(torch_backend, "find_pairs_within_cutoff", lambda *_: too_few_pairs)
    assert_follows_cpu_trajectory(with_molecules("water", 200), "torch", 8)


@pytest.mark.usefixtures("without_triton")
@pytest.mark.parametrize("device", DEVICES)
def test_an_instability_is_reported_as_on_the_cpu_backend(alanine, device):
    messages = []
    for name in ("cpu", device):
        with pytest.raises(UnstableError) as error:
            Replicas(alanine, alanine.starts[:4], timestep=40, device=name).sample(4e3, 400)
        messages.append(str(error.value))
    assert messages[0] == messages[1]


@pytest.mark.usefixtures("without_triton")
@pytest.mark.parametrize("device", DEVICES)
def test_a_run_resumes_on_another_device(alanine, tmp_path, device):
    options = {"replicas": 2, "seed": 1, "save_every": 70}
    expected = run_dynamics(alanine, tmp_path / "a", time=420, **options)
    run_dynamics(alanine, tmp_path / "b", time=210, device=device, **options)
    resumed = run_dynamics(alanine, tmp_path / "b", time=420, resume=True)
    np.testing.assert_allclose(next(resumed.chunks(1)), next(expected.chunks(1)), atol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_multipoles_match_the_cpu(device):
    model, molecules = cgplugin.load("multipoles"), ["CC(=O)[O-]", "c1ccsc1"]
    predictions = model.on(device).predict_many(molecules), model.predict_many(molecules)
    for actual, expected in zip(*predictions, strict=True):
        np.testing.assert_allclose(actual.packed(), expected.packed(), atol=1e-5)


@pytest.mark.parametrize(
    "command",
    [
        "run alanine-dipeptide",
        "build alanine-dipeptide",
        "distill alanine-dipeptide",
        "train-moinn CCO",
        "train-multipoles absent",
        "multipoles CCO",
    ],
)
def test_a_missing_gpu_is_rejected_before_any_work(cli, tmp_path, command):
    status, _, message = cli(f"{command} --device cuda:99 -o out.json")
    assert (status, "--device cuda:99 cannot be used" in message) == (1, True)
    assert not list(tmp_path.iterdir())


def test_a_job_that_exceeds_the_memory_raises_with_its_estimate():
    with pytest.raises(InputError, match=r"would need about [\d,.]+ GB"):
        create_backend(with_molecules("water", 3_000), "torch").check_replica_memory(10_000)
