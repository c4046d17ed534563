"""Jobs on a local Dask cluster, in which a worker is killed while it runs a job."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from cgplugin.dynamics.reference import plan_reference, run_reference
from cgplugin.dynamics.run import run_dynamics
from cgplugin.io.pdb import read_pdb
from cgplugin.runtime.workers import create_process_pool

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def cluster():
    options = {"threads_per_worker": 1, "silence_logs": 100}
    # Port 0 selects a free port. The default one is in use when test workers run in parallel.
    options |= {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with (
        distributed.LocalCluster(n_workers=1, host="127.0.0.1", **options) as local,
        distributed.Client(local, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def extra_worker(cluster):
    """A second worker process, which a test may kill."""
    command = [sys.executable, "-m", "dask", "worker", cluster.scheduler.address, "--no-nanny"]
    command += ["--nthreads", "1", "--host", "127.0.0.1", "--no-dashboard"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            while process.pid not in cluster.run(os.getpid, on_error="ignore").values():
                assert process.poll() is None
                time.sleep(0.1)
            yield process
        finally:
            process.kill()


@pytest.fixture
def address(cluster, extra_worker):
    """The scheduler's address. The second worker is killed as soon as it has a job."""
    (name,) = (worker for worker, pid in cluster.run(os.getpid).items() if pid == extra_worker.pid)
    finished = threading.Event()

    def kill_busy_worker():
        while not finished.wait(0.002):
            if cluster.processing().get(name):
                extra_worker.kill()
                return

    thread = threading.Thread(target=kill_busy_worker)
    thread.start()
    yield cluster.scheduler.address
    finished.set()
    thread.join()
    assert extra_worker.poll() == -signal.SIGKILL


def test_job_of_a_killed_worker_is_rerun(cluster, extra_worker):
    def run_job(number, worker_pid):
        if number >= 5 and os.getpid() == worker_pid:
            os.kill(worker_pid, signal.SIGKILL)
        time.sleep(0.02)
        return number

    with create_process_pool(2, "generator", cluster.scheduler.address) as pool:
        results = list(pool((run_job, (n, extra_worker.pid), {}) for n in range(30)))
    assert results == list(range(30))
    assert extra_worker.wait(5) == -signal.SIGKILL


def test_arguments_that_resemble_dask_tasks_are_passed_unchanged(cluster):
    argument = [(len, "abc")]
    with create_process_pool(1, scheduler=cluster.scheduler.address) as pool:
        assert pool([(list, (argument,), {})]) == [argument]


@pytest.mark.parametrize(
    "options", [{"replicas": 5}, {"replicas": 4, "tempering": 350, "rungs": 2}]
)
def test_cluster_trajectories_equal_single_threaded_ones(alanine, address, tmp_path, options):
    local, remote = (
        run_dynamics(alanine, tmp_path / name, time=5e3, seed=3, **options, **execution)
        for name, execution in (("a", {"threads": 1}), ("b", {"scheduler": address}))
    )
    assert [path.read_bytes() for path in local.trajectory_paths] == [
        path.read_bytes() for path in remote.trajectory_paths
    ]


@pytest.mark.slow
def test_cluster_reference_equals_the_local_one(alanine_pdb, address, tmp_path):
    plan = plan_reference(read_pdb(alanine_pdb), time=6e3, walkers=3)
    local, remote = (
        next(run_reference(plan, tmp_path / name, scheduler=scheduler).read_chunks())
        for name, scheduler in (("a", None), ("b", address))
    )
    np.testing.assert_equal(remote, local)


@pytest.mark.slow
def test_cluster_multipoles_equal_local_ones(cli, address):
    Path("in.smi").write_text("C1C bad\n" + "CO\nN\nCCl\n" * 70)
    assert "(bad)" in cli(f"multipoles in.smi --scheduler {address} -o remote.json")[2]
    cli("multipoles in.smi -o local.json")
    assert Path("remote.json").read_text("utf-8") == Path("local.json").read_text("utf-8")


@pytest.mark.slow
def test_cluster_labels_equal_local_ones(cli, address):
    from cgplugin.multipoles.labels.readers import read_label_sets

    pytest.importorskip("pyscf")
    Path("in.smi").write_text("F\n[H][H]\n")
    assert cli(f"label in.smi --scheduler {address} -o remote.safetensors")[0] == 0
    cli("label in.smi --workers 1 -o local.safetensors")
    entries = read_label_sets(["remote.safetensors", "local.safetensors"])
    for remote, local in zip(entries[:2], entries[2:], strict=True):
        np.testing.assert_allclose(remote.read().moments, local.read().moments, atol=1e-5)


def test_unreachable_scheduler_is_reported_before_any_output(cli, monkeypatch):
    monkeypatch.setattr("cgplugin.runtime.cluster._CONNECT_TIMEOUT_SECONDS", 0.3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        message = cli(f"run alanine-dipeptide --scheduler {address} -o out")[2]
    assert f"no Dask scheduler answers at {address}" in message
    assert "no scheduler file" in cli("multipoles CCO --scheduler absent.json -o out.json")[2]
    assert not list(Path().iterdir())
