"""Runs on disk: their files, their failures, and resuming them."""

import signal
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import mdtraj
import numpy as np
import pytest
from ase import Atoms
from models import InterruptAt, run_cli_process, start_command

from cgplugin.cg.prior import INTERVAL_COUNT, Terms
from cgplugin.cg.verdict import Verdict
from cgplugin.dynamics.langevin import Replicas
from cgplugin.dynamics.run import REPORT_HEADING, open_run, run_dynamics
from cgplugin.dynamics.starts import start_positions
from cgplugin.errors import InputError, OutputExistsError, UnstableError
from cgplugin.numerics.splines import tabulate_with_harmonic_extrapolation
from cgplugin.workflows.structures import for_structure


def read_trajectories(directory):
    return [path.read_bytes() for path in sorted(directory.glob("replica-*.dcd"))]


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_mdtraj_reads_the_simulated_frames_and_bonds(alanine, tmp_path):
    run = run_dynamics(alanine, tmp_path, time=10e3, replicas=3, seed=1)
    expected = Replicas(alanine, start_positions(alanine, 3, seed=1), seed=1).sample(10e3, 1e3)
    trajectory = mdtraj.load(tmp_path / "replica-002.dcd", top=tmp_path / "topology.pdb")
    np.testing.assert_allclose(10 * trajectory.xyz, expected[:, 2], atol=1e-5)
    np.testing.assert_array_equal(np.concatenate(list(run.chunks(2))), expected[:, 2])
    bonds = sorted((a.index, b.index) for a, b in trajectory.topology.bonds)
    assert bonds == list(alanine.mapping.bonds)


@pytest.mark.parametrize("timestep", [1.7, 3.0, 6.0, 7.0])
def test_frame_count_does_not_depend_on_the_timestep(alanine, tmp_path, timestep):
    run = run_dynamics(alanine, tmp_path, time=10e3, replicas=1, timestep=timestep)
    assert sum(map(len, run.chunks(0))) == 10


def test_runs_without_a_seed_differ(alanine, tmp_path):
    for name in "ab":
        run_dynamics(alanine, tmp_path / name, time=1e3, replicas=1)
    assert read_trajectories(tmp_path / "a") != read_trajectories(tmp_path / "b")


RUN_TIME = 200e3


@pytest.fixture(scope="module")
def expected_trajectories(tmp_path_factory):
    directory = tmp_path_factory.mktemp("uninterrupted")
    run_dynamics("alanine-dipeptide", directory, time=RUN_TIME, replicas=8, seed=3)
    return read_trajectories(directory)


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_resume_after_a_signal_reproduces_the_uninterrupted_run(
    tmp_path, tmp_path_factory, signal_number
):
    directory = tmp_path_factory.mktemp("expected")
    run_dynamics("alanine-dipeptide", directory, time=1e6, replicas=8, seed=3)
    expected_trajectories = read_trajectories(directory)
    arguments = ["run", "alanine-dipeptide", "--time", "1ns", "--replicas", 8, "--seed", 3]
    arguments += ["--threads", 1, "-o", tmp_path]
    with start_command(*arguments) as process:
        last_path = tmp_path / "replica-007.dcd"
        while process.poll() is None and not (
            last_path.exists() and last_path.stat().st_size > 5000
        ):
            time.sleep(0.005)
        process.send_signal(signal_number)
        message = process.communicate()[1]
    assert read_trajectories(tmp_path) != expected_trajectories
    if signal_number == signal.SIGINT:
        assert process.returncode == 130
        assert message.count("\n") == 1
        assert "--resume" in message
    with last_path.open("ab") as file:
        file.write(b"half a frame")
    assert run_cli_process("run", "alanine-dipeptide", "--resume", "-o", tmp_path).returncode == 0
    assert read_trajectories(tmp_path) == expected_trajectories


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("part", ["checkpoint", "frames"])
def test_full_disk_leaves_a_run_that_resumes(tmp_path, expected_trajectories, part, monkeypatch):
    import resource

    def exhaust_disk_space(task, done, total, note=""):
        if done > 1_000 and part == "checkpoint":
            monkeypatch.setattr("secrets.token_hex", lambda _: "0" * 8)
            (tmp_path / ".run.checkpoint.00000000.partial").symlink_to("/dev/full")
        elif done > 1_000:  # in the middle of a frame
            size = (tmp_path / "replica-000.dcd").stat().st_size
            resource.setrlimit(resource.RLIMIT_FSIZE, (size + 50, limits[1]))

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    job = {"time": RUN_TIME, "replicas": 8, "seed": 3}
    try:
        with pytest.raises(OSError, match=r"No space left|too large"):
            run_dynamics("alanine-dipeptide", tmp_path, progress=exhaust_disk_space, **job)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    run_dynamics("alanine-dipeptide", tmp_path, resume=True)
    assert read_trajectories(tmp_path) == expected_trajectories


def test_job_that_cannot_fit_in_memory_is_rejected_with_its_estimate(cli, data_path, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "10")
    for line in ("run alanine-dipeptide --replicas 9000", "distill alanine-dipeptide"):
        assert "would need about" in cli(f"{line} -o out")[2]
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "2")
    assert "training on these frames would need" in cli(f"train {data_path} -o out")[2]
    assert not Path("out").exists()


def test_resume_extends_a_finished_run(tmp_path, expected_trajectories):
    run_dynamics("alanine-dipeptide", tmp_path, time=123.4e3, replicas=8, seed=3)
    run_dynamics("alanine-dipeptide", tmp_path, time=RUN_TIME, resume=True)
    assert read_trajectories(tmp_path) == expected_trajectories


def test_existing_results_are_kept_without_overwrite(alanine, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_dynamics(
            alanine, tmp_path, time=9e3, replicas=3, seed=1, progress=InterruptAt("Dynamics", 0.3)
        )
    (tmp_path / "notes.txt").write_text("user text")
    before = read_trajectories(tmp_path)
    with pytest.raises(OutputExistsError, match="`overwrite=True`"):
        run_dynamics(alanine, tmp_path)
    with pytest.raises(InputError, match=r"another seed \(1, now 2\)"):
        run_dynamics(alanine, tmp_path, seed=2, resume=True)
    with pytest.raises(InputError, match="another model"):
        run_dynamics(alanine.without_network(), tmp_path, resume=True)
    with pytest.raises(InputError, match="replicas"):
        run_dynamics(alanine, tmp_path, replicas=0, overwrite=True)
    assert read_trajectories(tmp_path) == before
    run_dynamics(alanine, tmp_path, time=1e3, replicas=1, overwrite=True)
    assert len(read_trajectories(tmp_path)) == 1
    assert (tmp_path / "notes.txt").read_text() == "user text"


def test_resume_without_a_checkpoint_keeps_existing_files(alanine, tmp_path):
    (tmp_path / "topology.pdb").write_text("user text")
    with pytest.raises(OutputExistsError, match="pass `overwrite=True`"):
        run_dynamics(alanine, tmp_path, resume=True)
    assert (tmp_path / "topology.pdb").read_text() == "user text"


def test_resume_detects_truncated_trajectories(alanine, tmp_path):
    run = run_dynamics(alanine, tmp_path, time=5e3, replicas=2)
    run.trajectory_paths[1].write_bytes(run.trajectory_paths[1].read_bytes()[:-200])
    expected = read_files(tmp_path)
    with pytest.raises(InputError, match=r"replica-001\.dcd has lost frames"):
        run_dynamics(alanine, tmp_path, time=9e3, resume=True)
    assert read_files(tmp_path) == expected


def test_instability_names_its_beads_and_keeps_earlier_frames(alanine, tmp_path):
    # The end-to-end potential decreases without bound below 5.5 Å.
    table = tabulate_with_harmonic_extrapolation(np.zeros_like, 5.5, 6.5, INTERVAL_COUNT, (-1e4, 0))
    unstable_term = Terms.from_tables(np.array([[0, 7]]), [table])
    is_extended = np.linalg.norm(alanine.starts[:, 0] - alanine.starts[:, 7], axis=1) > 7.5
    model = replace(
        alanine,
        prior=alanine.prior | {"unstable_term": unstable_term},
        starts=alanine.starts[is_extended],
    )
    with pytest.raises(
        UnstableError, match=r"replica \d became numerically unstable .* 0 \(CH3\), 7 \(CH3\)"
    ) as error:
        run_dynamics(model, tmp_path, time=5e6, replicas=4, timestep=5, save_every=50, seed=0)
    step = int(str(error.value).split("step ")[1].split()[0])
    for replica in range(4):
        frames = np.concatenate(list(open_run(tmp_path).chunks(replica)))
        assert len(frames) == (step - 1) // 10
        assert np.abs(frames).max() < 6


@pytest.mark.slow
def test_memory_does_not_grow_with_the_length_of_a_run(alanine, tmp_path):
    def measure_peak_memory(time):
        tracemalloc.start()
        options = {"replicas": 64, "save_every": 7, "timestep": 7, "overwrite": True}
        run_dynamics(alanine.without_network(), tmp_path, time=time, **options)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert measure_peak_memory(200e3) < 1.3 * measure_peak_memory(50e3)


def test_run_that_exceeds_disk_space_is_rejected_before_writing(alanine, tmp_path):
    with pytest.raises(InputError, match="GB is free"):
        run_dynamics(alanine, tmp_path / "new", time=1e15, replicas=1000)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("water --molecules 1000000 --replicas 10000", "10,000 replicas of 1,000,000 beads"),
        ("water --molecules 10000000000", "10,000,000,000 beads, and the limit"),
        ("water --molecules 900000 --time 1000000us", "GB of disk space"),
        ("alanine-dipeptide --time 1000000us --save-every 1000us", "steps of"),
        ("alanine-dipeptide --replicas 10000000000", "limit of 10,000"),
        ("alanine-dipeptide --tempering 600 --rungs 10000000000", "limit of 1,000"),
    ],
)
def test_oversized_run_is_rejected_before_it_is_built(cli, monkeypatch, options, message):
    monkeypatch.setattr("cgplugin.dynamics.run.planning.count_cores", lambda: 1)
    monkeypatch.setattr("cgplugin.runtime.memory.get_total_memory", lambda: 16e9)
    monkeypatch.setattr("cgplugin.dynamics.boxes.with_molecules", None)
    monkeypatch.setattr("cgplugin.dynamics.run.execution.start_positions", None)
    status, _, error = cli(f"run {options} -o out")
    assert (status, error.count("\n")) == (1, 1)
    assert message in error
    assert not Path("out").exists()


def test_run_never_replaces_its_structure_or_its_model(alanine_pdb, tmp_path):
    structure, model_copy = tmp_path / "topology.pdb", tmp_path / "force-field.safetensors"
    structure.write_bytes(alanine_pdb.read_bytes())
    model, options = for_structure("alanine-dipeptide", structure), {"time": 1e3, "replicas": 1}
    with pytest.raises(InputError, match="would replace the input"):
        run_dynamics(model, tmp_path, overwrite=True, **options)
    assert read_files(tmp_path) == {"topology.pdb": alanine_pdb.read_bytes()}
    structure.unlink()
    run_dynamics("alanine-dipeptide", tmp_path, **options)
    with pytest.raises(InputError, match="would replace the input"):
        run_dynamics(model_copy, tmp_path, overwrite=True, **options)
    assert run_dynamics(model_copy, tmp_path, time=2e3, resume=True).time > 1.9e3


def test_second_job_cannot_resume_an_active_run(alanine, tmp_path):
    def start_second_job(*_):
        expected = read_files(tmp_path)
        with ThreadPoolExecutor(1) as pool, pytest.raises(OutputExistsError, match="another proc"):
            pool.submit(run_dynamics, alanine, tmp_path, resume=True).result()
        assert read_files(tmp_path) == expected
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_dynamics(alanine, tmp_path, replicas=1, progress=start_second_job)


@pytest.mark.parametrize(
    ("heading", "options", "is_kept"),
    [
        (REPORT_HEADING, {"overwrite": True, "time": 1e3}, False),
        (REPORT_HEADING, {"resume": True, "time": 2e3}, False),
        (REPORT_HEADING, {"resume": True}, True),
        ("Unrelated", {"overwrite": True, "time": 1e3}, True),
    ],
)
def test_report_is_deleted_when_its_frames_change(alanine, tmp_path, heading, options, is_kept):
    run_dynamics(alanine, tmp_path, time=1e3, replicas=1)
    (tmp_path / "report.html").write_text(f"<h1>{heading}</h1>")
    run_dynamics(alanine, tmp_path, replicas=1, **options)
    assert (tmp_path / "report.html").exists() == is_kept


def test_verdict_does_not_prevent_resuming(alanine, tmp_path):
    run_dynamics(alanine, tmp_path, time=1e3, replicas=1)
    assessed = replace(alanine, verdict=Verdict("failed", "too far from its reference"))
    assert run_dynamics(assessed, tmp_path, time=2e3, resume=True).time > 1.9e3


@pytest.mark.parametrize("model", ["alanine-dipeptide", "water"])
def test_default_results_do_not_depend_on_the_core_count(model, tmp_path, monkeypatch):
    for core_count in (1, 3):
        monkeypatch.setattr("joblib.cpu_count", lambda count=core_count: count)
        run_dynamics(model, tmp_path / str(core_count), time=200, save_every=100, seed=0)
    assert read_trajectories(tmp_path / "1") == read_trajectories(tmp_path / "3")


@pytest.mark.parametrize(("edge", "message"), [(None, "got no cell"), (50.0, "density")])
def test_structure_outside_the_models_domain_is_rejected(cli, edge, message):
    """512 molecules fill 25 Å at the density of water."""
    oxygens = np.indices((8, 8, 8)).reshape(3, -1).T * (edge or 25) / 8
    positions = oxygens[:, None] + [[0, 0, 0], [0.96, 0, 0], [-0.24, 0.93, 0]]
    cell = {"cell": [edge] * 3, "pbc": True} if edge else {}
    Atoms("OHH" * 512, positions.reshape(-1, 3), **cell).write("water.xyz")
    assert message in cli("run water --structure water.xyz -o out")[2]
    assert not Path("out").exists()
