"""`build`: its verdict, and which steps a change repeats."""

import shutil
from pathlib import Path

import pytest

import cgplugin
from cgplugin.errors import UnstableError
from cgplugin.training.settings import Settings
from cgplugin.workflows import build as workflow

OPTIONS = "-o out --reference-time 12ps --epochs 1 --refine-rounds 0 --run-time 3ps --replicas 2"
BUILD = f"build alanine-dipeptide {OPTIONS}"
EDITED_BEADS = "# edited\nACE 0-5\nNH 6 7\nCA 8-13\nCO 14 15\nNME 16-21\n"
STEP_FILES = {
    "reference": "reference/trajectory.h5",
    "map": "data.safetensors",
    "train": "model.safetensors",
    "run": "run/run.checkpoint",
}


def run_build(directory, **options):
    settings = Settings(epochs=1, refine_rounds=0)
    sizes = {"reference_time": 12e3, "run_time": 3e3, "replicas": 2}
    return workflow.build("alanine-dipeptide", directory, settings=settings, **sizes, **options)


@pytest.fixture(scope="module", autouse=True)
def skip_slow_rendering():
    """The plots and the prior's run take most of a small build's time; test_report covers them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cgplugin.workflows.compare.render_page", lambda *_: "report")
        patch.setattr("cgplugin.workflows.compare._sample_prior", lambda *_: ())
        yield


@pytest.fixture(scope="module")
def finished_build(tmp_path_factory, skip_slow_rendering):
    directory = tmp_path_factory.mktemp("build")
    return directory, *run_build(directory)


@pytest.fixture
def directory(finished_build, tmp_path):
    return shutil.copytree(finished_build[0], tmp_path / "out")


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_step_results(directory):
    """The reference is deterministic, so only its time stamp shows a repetition."""
    results = {step: (directory / name).read_bytes() for step, name in STEP_FILES.items()}
    return results | {
        "reference": (directory / STEP_FILES["reference"]).stat().st_mtime_ns,
        "train": cgplugin.load(directory).compute_digest(),
    }


def list_changed_steps(cli, directory, options=""):
    before = read_step_results(directory)
    status, _, error = cli(f"{BUILD} --resume {options}")
    assert status == 3, error
    return [step for step, result in read_step_results(directory).items() if result != before[step]]


def test_model_that_does_not_pass_is_kept_with_its_verdict(cli, finished_build, directory):
    _, model, comparison = finished_build
    assert model.verdict == comparison.verdict == cgplugin.load(directory).verdict
    assert model.verdict.status != "passed"
    modification_time = (directory / "model.safetensors").stat().st_mtime_ns
    status, output, error = cli(f"{BUILD} --resume")
    assert status == 3
    assert model.verdict.reason in error
    assert "close to its reference" not in output
    assert (directory / "model.safetensors").stat().st_mtime_ns == modification_time
    assert (directory / "report.html").is_file()
    assert not list(directory.rglob(".*"))
    for line in ("info out", "info out/run/force-field.safetensors", "run out --time 1ps -o new"):
        assert str(model.verdict) in cli(line)[1]


def test_unstable_run_stores_a_failed_verdict(directory, monkeypatch):
    def raise_unstable(*_, **__):
        raise UnstableError("replica 0")

    monkeypatch.setattr("cgplugin.dynamics.langevin.Replicas.run", raise_unstable)
    with pytest.raises(UnstableError):
        run_build(directory, resume=True)
    assert str(cgplugin.load(directory).verdict) == "failed: its run was unstable: replica 0"
    assert not (directory / "report.html").exists()


@pytest.mark.parametrize(
    "options", ["", pytest.param("--beads out/data.beads.txt", marks=pytest.mark.slow)]
)
def test_an_edited_mapping_is_applied_once_and_kept(cli, directory, options):
    original = (directory / "model.safetensors").read_bytes()
    (directory / "data.beads.txt").write_text(EDITED_BEADS)
    assert list_changed_steps(cli, directory, options) == ["map", "train", "run"]
    assert cgplugin.load(directory).mapping.types == ("ACE", "NH", "CA", "CO", "NME")
    assert list_changed_steps(cli, directory) == []
    assert (directory / "data.beads.txt").read_text() == EDITED_BEADS
    assert (directory / "model.previous.safetensors").read_bytes() == original


def test_comment_in_the_mapping_file_repeats_no_step(cli, directory):
    with (directory / "data.beads.txt").open("a") as file:
        file.write("# checked\n")
    assert list_changed_steps(cli, directory) == []
    assert (directory / "data.beads.txt").read_text().endswith("# checked\n")


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["--resume", "--overwrite"])
def test_changing_beads_backs_up_the_edited_mapping(cli, directory, mode):
    (directory / "data.beads.txt").write_text(EDITED_BEADS)
    assert cli(f"{BUILD} {mode} --beads heavy")[0] == 3
    assert len(cgplugin.load(directory).mapping) == 10
    assert (directory / "data.beads.edited-1.txt").read_text() == EDITED_BEADS


@pytest.mark.parametrize(
    ("options", "expected"),
    [("--epochs 2", ["train", "run"]), ("--run-time 4ps", ["run"]), ("--tempering 330", ["run"])],
)
def test_a_changed_option_repeats_its_step_and_the_later_ones(cli, directory, options, expected):
    assert list_changed_steps(cli, directory, options) == expected


def test_reducing_replicas_removes_stale_trajectories(cli, directory):
    assert cli(f"{BUILD} --resume --replicas 1")[0] == 3
    assert [path.name for path in directory.glob("run/*.dcd")] == ["replica-000.dcd"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (BUILD, "--resume to continue"),
        (f"build mirrored.pdb {OPTIONS} --resume", "another start geometry"),
        (f"{BUILD} --resume --temperature 310", "another temperature"),
        (f"{BUILD} --resume --refine-rounds 2", "--refine-rounds 0"),
        (f"{BUILD} --resume --beads invalid.txt", "invalid.txt, line 1"),
        (f"{BUILD} --overwrite --run-time 1000000us", "GB"),
        (f"{BUILD} --overwrite --force-field amber14-all.xml", "--vacuum"),
        (f"build out/reference/topology.pdb {OPTIONS} --overwrite", "would replace the input"),
    ],
)
def test_rejected_build_modifies_no_file(cli, directory, alanine_pdb, line, message):
    Path("invalid.txt").write_text("0 1 2\n")
    records = [
        f"{record[:30]}{-float(record[30:38]):8.3f}{record[38:]}"
        if record.startswith(("ATOM", "HETATM"))
        else record
        for record in alanine_pdb.read_text().splitlines()
    ]
    Path("mirrored.pdb").write_text("\n".join(records))
    expected = read_files(directory)
    status, _, error = cli(line)
    assert (status, error.count("\n")) == (1, 1)
    assert message in error
    assert read_files(directory) == expected
