"""End-to-end tests of the commands, their errors and their imports."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import run_cli_process

import cgplugin
from cgplugin.modelfile import locate_model
from cgplugin.units import parse_time


@pytest.mark.slow
def test_build_writes_all_outputs_and_resumes(tmp_path):
    arguments = ["build", "alanine-dipeptide", "--reference-time", "240ps", "--run-time", "5ps"]
    arguments += ["--epochs", 2, "--refine-rounds", 1, "--replicas", 4]
    result = run_cli_process(*arguments, cwd=tmp_path)
    assert result.returncode == 3  # 20 frames cannot validate a model
    assert result.stderr.startswith("error: the model")
    assert result.stderr.count("\n") == 1  # no leak report follows it
    assert "zero force" in result.stdout
    assert "ns/day" in result.stdout
    directory = tmp_path / "alanine-dipeptide-cg"
    for name in ("report.html", "data.beads.txt", "run/topology.pdb", "run/replica-003.dcd"):
        assert (directory / name).is_file()
    assert len(cgplugin.load(directory / "model.safetensors").mapping.groups) == 8
    modification_time = (directory / "model.safetensors").stat().st_mtime_ns
    assert "--overwrite" in run_cli_process(*arguments, cwd=tmp_path).stderr
    assert run_cli_process(*arguments, "--resume", cwd=tmp_path).returncode == 3
    assert (directory / "model.safetensors").stat().st_mtime_ns == modification_time


@pytest.mark.slow
def test_separate_commands_complete_with_the_paper_preset(cli):
    for line in (
        "reference alanine-dipeptide --time 12ps --walkers 1 -o ref",
        "map ref/topology.pdb ref/trajectory.h5 --beads heavy -o data",
        "train data --temperature 300 --preset paper --epochs 1 --refine-rounds 0 -o model",
        "run model --time 1ps --replicas 2 --save-every 0.1ps --start minima --seed 1 -o run",
    ):
        assert cli(line)[::2] == (0, "")
    status, output, _ = cli("compare data run")
    assert status == (3 if "Verdict: failed" in output else 0)
    assert "Wrote run/report.html" in output
    assert "128 features, 6 interactions, 10 Gaussians, 5 Å" in cli("info model")[1]
    assert "H C N O F" in cli("info moinn-qm9")[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("build -o out", "either an input molecule or --sequence"),
        ("build CCO --force-field amber14-all.xml -o out", "UNL 1: a residue is unknown"),
        ("build notes.txt -o out", "is not a SMILES"),
        ("build missing.pdb -o out", "there is no file missing.pdb"),
        ("build alanine-dipeptide --beads notes.txt -o out", "notes.txt, line 1"),
        ("build alanine-dipeptide --beads coarse -o out", "ca, molecule or a mapping file"),
        ("build alanine-dipeptide --reference-time 2ps -o out", "training needs 50"),
        ("build alanine-dipeptide --preset huge -o out", "--preset to default or paper"),
        ("reference alanine-dipeptide --force-field none.xml -o out", "none.xml"),
        ("reference alanine-dipeptide --system notes.txt -o out", "not an OpenMM System"),
        ("reference alanine-dipeptide --temperature -3 -o out", "in kelvin"),
        ("map bare.pdb notes.txt -o out", "no hydrogens"),
        ("map good.pdb notes.txt -o out", "not a cgplugin reference trajectory"),
        ("train data --temperature 350 -o out", "sampled at 300 K"),
        ("train cut.safetensors -o out", "damaged"),
        ("run alanine-dipeptide --time 10 -o out", "'10' has no unit; add fs, ps, ns or us"),
        ("run alanine-dipeptide --time 1min -o out", "'1min' is not a time"),
        ("run alanine-dipeptide --save-every 1fs -o out", "closer than the time step"),
        ("run alanine-dipeptide --start hot -o out", "boltzmann or minima"),
        ("run alanine-dipeptide --replica 4 -o out", "--replicas"),
        ("run alanine-dipeptide -o notes.txt", "is a file"),
        ("run alanine-dipeptide -o notes.txt/run", "Not a directory"),
        ("run alanine -o out", "one of: alanine-dipeptide"),
        ("run moinn-qm9 -o out", "holds a MoINN model; give a force field"),
        ("run cut.safetensors -o out", "damaged"),
        (
            "run alanine-dipeptide --timestep 30fs -o unstable",
            "became numerically unstable at step",
        ),
        ("compare data out", "holds no run"),
        ("info data", "holds a data set"),
    ],
)
def test_invalid_input_gives_a_one_line_error(cli, tmp_path, alanine_pdb, data_path, line, message):
    lines = alanine_pdb.read_text().splitlines(keepends=True)
    files = {
        "good.pdb": "".join(lines),
        "bare.pdb": "".join(line for line in lines if not line.endswith("H\n")),
        "notes.txt": "Plain text\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "cut.safetensors").write_bytes(locate_model("alanine-dipeptide").read_bytes()[:-9])
    (tmp_path / "data").symlink_to(data_path)
    status, _, error = cli(line)
    assert status != 0
    assert error.count("\n") == 1
    assert message in error
    assert not (tmp_path / "out").exists()


@given(number=st.floats(1e-3, 1e4), separator=st.sampled_from(["", " "]))
def test_parse_time_converts_each_unit_to_femtoseconds(number, separator):
    for unit, femtoseconds in {"fs": 1, "ps": 1e3, "NS": 1e6, "us": 1e9, "µs": 1e9}.items():
        assert parse_time(f"{number}{separator}{unit}") == pytest.approx(number * femtoseconds)


@pytest.mark.parametrize(
    ("arguments", "forbidden"),
    [
        (["--help"], {"torch", "numba", "numpy", "openmm"}),
        (["run", "alanine-dipeptide", "--time", "1ps", "-o", "out"], {"torch"}),
    ],
)
def test_commands_skip_unneeded_imports(tmp_path, arguments, forbidden):
    program = [sys.executable, "-X", "importtime", "-m", "cgplugin", *arguments]
    log = subprocess.run(program, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "typer" in imported
    assert not imported & forbidden
