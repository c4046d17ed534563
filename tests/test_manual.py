"""The manual's links and names resolve, and its commands and Python blocks run.

A `sh` block with a second word, such as `sh gpu`, needs special hardware and is only parsed.
`test_schnetpack.py` runs the `import-schnetpack` command, and `test_packaging.py` the installation.
"""

import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import typer
from ase import units
from ase.build import molecule
from openmm import NonbondedForce, app, unit
from rdkit import Chem

from cgplugin.cli import main as cli_main
from cgplugin.engine import create_backend
from cgplugin.modelfile import BUNDLED
from cgplugin.multipoles.conformers import embed
from cgplugin.units import KJ_PER_MOL

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]
CARDS = [*ROOT.glob("force_fields/*/README.md"), *ROOT.glob("benchmarks/*/README.md")]
DOCUMENTS = [*PAGES, "CHANGELOG.md", *sorted(path.relative_to(ROOT).as_posix() for path in CARDS)]
CODE_BLOCK = re.compile(r"^```(.*?)\n(.*?)^```", re.DOTALL | re.MULTILINE)
CODE_SPAN = re.compile(r"`([^`]+)`")
# A test that compares an unseeded run with a distribution allows this many standard deviations.
MAX_Z_SCORE = 6

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr", "127.0.0.1"]
SHORT_TRAINING = "--epochs 1 --refine-rounds 0"
# Appended to a command that contains the key. The last value of a repeated option takes effect.
SIZE_OPTIONS = {
    "cgplugin build": f"{SHORT_TRAINING} --reference-time 12ps --run-time 2ps --replicas 2",
    "cgplugin reference": "--time 12ps --walkers 1",
    "--calculator": "--time 0.1ps --save-every 10fs",
    "cgplugin train": SHORT_TRAINING,
    "cgplugin distill": "--frames 200 --epochs 1",
    "cgplugin run": "--time 2ps",
    "--molecules": "--molecules 300",
    "--conformers": "--conformers 2",
    "cgplugin select": "--count 2",
    "cgplugin train-moinn": "--epochs 1",
    "cgplugin train-multipoles": "--epochs 1",
}
# At these sizes a build cannot pass its validation, and the other two models may fail theirs.
EXIT_STATUSES = {"build": {3}, "compare": {0, 3}, "distill": {0, 3}}
# The files that the manual documents in each command's output directory.
DOCUMENTED_OUTPUTS = {
    "build": "model.safetensors report.html data.safetensors data.beads.txt run/topology.pdb "
    "reference/trajectory.h5",
    "reference": "topology.pdb trajectory.h5",
    "run": "topology.pdb topology.psf replica-000.dcd force-field.safetensors",
    "moieties": "report.html molecules.csv types.csv largest.csv rings.csv ring-types.csv pictures",
    "select": "subset.sdf selected.csv fingerprints.csv selection.png",
    "reaction-coordinate": "coordinate.csv types.csv coordinate.png",
    "train-multipoles": "model.safetensors report.html scores.json",
    "score-multipoles": "report.html scores.json",
}


def read_document(name):
    return (ROOT / name).read_text("utf-8")


def read_prose(name):
    return CODE_BLOCK.sub("", read_document(name))


def list_code_blocks(page, *languages):
    blocks = CODE_BLOCK.findall(read_document(page))
    return [code for language, code in blocks if language in languages]


def list_commands(page, languages=("sh",)):
    """Return the words of each command line that calls cgplugin."""
    script = "".join(list_code_blocks(page, *languages)).replace("\\\n", "")
    lines = [shlex.split(line, comments=True) for line in script.splitlines()]
    return [words for words in lines if "cgplugin" in words]


def split_command(words):
    """Return the launcher's words, the command's name, and its arguments."""
    index = words.index("cgplugin")
    return words[:index], words[index + 1], words[index + 2 :]


def list_anchors(path):
    headings = re.findall(r"^#+ (.*)", read_prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("document", DOCUMENTS)
def test_relative_links_resolve(document):
    text = CODE_SPAN.sub("", read_prose(document))  # a SMILES can look like a link
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", text):
        target, _, anchor = link.partition("#")
        path = (ROOT / document).parent / target if target else ROOT / document
        assert path.exists(), link
        assert not anchor or anchor in list_anchors(path), link


def test_readme_links_to_every_document():
    assert set(DOCUMENTS) - set(re.findall(r"\]\(([^)#]+)", read_prose("README.md"))) == {
        "README.md",
        "benchmarks/pilnet/README.md",  # linked from the model card of `multipoles`
    }


@pytest.mark.parametrize("page", PAGES)
def test_options_names_and_paths_in_prose_exist(page):
    commands = typer.main.get_command(cli_main.app).commands
    options = {
        name: {option for p in command.params for option in (*p.opts, *p.secondary_opts)}
        for name, command in commands.items()
    }
    for span in CODE_SPAN.findall(read_prose(page)):
        first_word = span.removeprefix("cgplugin ").split()[0]
        if first_word in commands or first_word.startswith("--"):
            expected = options.get(first_word, set().union(*options.values()))
            assert set(re.findall(r"--[a-z-]+", span)) <= {"--help", *expected}, span
        for name in re.findall(r"(?<![\w.])cgplugin(?:\.\w+)+", span):
            pkgutil.resolve_name(name)
        if re.match(r"(benchmarks|cgplugin|simulations|tests)/", span):
            assert any(ROOT.glob(first_word)), span
    for target in re.findall(r"(?:^|`)make ([a-z-]+)(?=`| [A-Z]| +#|$)", read_document(page), re.M):
        assert f"\n{target}:" in read_document("Makefile"), target


def test_all_commands_parse_and_every_command_is_shown():
    commands = typer.main.get_command(cli_main.app).commands
    shown_names = set()
    for page in PAGES:
        languages = {language for language, _ in CODE_BLOCK.findall(read_document(page))}
        assert languages <= {"python", "sh", "sh gpu", "sh slurm", "text"}, page
        for words in list_commands(page, ("sh", "sh gpu", "sh slurm")):
            _, name, arguments = split_command(words)
            commands[name].make_context(name, arguments)
            shown_names.add(name)
    assert shown_names == set(commands)


def write_protein_trajectory(directory):
    """Write OpenMM's villin headpiece and one water, with each atom in a harmonic well at 300 K."""
    import MDAnalysis

    with warnings.catch_warnings(action="ignore"):
        universe = MDAnalysis.Universe(Path(app.__file__).parent / "data" / "test.pdb")
        atoms, rng = universe.select_atoms("protein or resid 100"), np.random.default_rng(0)
        atoms.write(directory / "run.gro")
        initial_positions, deviation = atoms.positions, 0.06  # Å
        stiffness = units.kB * 300 / KJ_PER_MOL / deviation**2  # kJ/mol/Å²
        universe.trajectory.ts.has_forces = True
        with MDAnalysis.Writer(str(directory / "run.trr"), len(atoms)) as writer:
            for _ in range(100):
                displacements = rng.normal(0, deviation, initial_positions.shape)
                atoms.positions = initial_positions + displacements
                atoms.forces = -stiffness * displacements
                writer.write(atoms)


def run_command(*arguments):
    """Run cgplugin in this process, and return its exit status."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exit_info:
        patch.setattr(sys, "argv", ["cgplugin", *map(str, arguments)])
        cli_main.main()
    return exit_info.value.code or 0


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory, alanine_pdb, data_path):
    """The files that the manual expects its reader to have."""
    directory = tmp_path_factory.mktemp("inputs")
    copies = {
        alanine_pdb: ["peptide.pdb", "AVG.pdb"],
        data_path: [f"{name}.safetensors" for name in ("AG", "GV", "VA", "data")],
        BUNDLED / "alanine-dipeptide" / "model.safetensors": ["model.safetensors"],
        BUNDLED / "multipoles" / "larger-test-labels.safetensors": ["other.safetensors"],
        ROOT / "simulations" / "moinn" / "claisen.xyz": ["path.xyz"],
    }
    for source, names in copies.items():
        for name in names:
            shutil.copy(source, directory / name)
    with Chem.SDWriter(str(directory / "ligands.sdf")) as writer:
        for smiles in ("CCO", "c1ccsc1", "CC(N)=O"):
            writer.write(embed(Chem.MolFromSmiles(smiles)))
    (directory / "mine.smi").write_text("F\nO\n[H][H]\n")
    molecule("CH3CH2OH").write(directory / "ethanol.xyz")
    Chem.MolToXYZFile(embed(Chem.MolFromSmiles("CC(=O)[O-]")), str(directory / "acetate.xyz"))
    assert run_command("multipoles", "CCO", "-o", directory / "ligand.mol2") == 0
    water = app.Modeller(app.Topology(), [])
    water.addSolvent(app.ForceField("tip3p.xml"), boxSize=(2.2, 2.2, 2.2))
    app.PDBFile.writeFile(water.topology, water.positions, str(directory / "box.pdb"))
    write_protein_trajectory(directory)
    return directory


@pytest.fixture
def dask_cluster(tmp_path):
    from distributed import Client, LocalCluster

    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    options["scheduler_kwargs"] = {"dashboard": False}
    with LocalCluster(host="127.0.0.1", **options) as cluster, Client(cluster) as client:
        client.write_scheduler_file(str(tmp_path / "dask.json"))
        yield


def list_runnable_commands(page):
    return [words for words in list_commands(page) if "import-schnetpack" not in words]


def get_output(words):
    return Path(words[words.index("-o") + 1]) if "-o" in words else None


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if list_runnable_commands(page)])
def test_commands_run_in_order_and_write_their_outputs(page, input_directory, tmp_path, request):
    commands = list_runnable_commands(page)
    output_names = [output.name for output in map(get_output, commands) if output]
    ignore_outputs = shutil.ignore_patterns(*output_names)
    shutil.copytree(input_directory, tmp_path, ignore=ignore_outputs, dirs_exist_ok=True)
    if any("--scheduler" in words for words in commands):
        request.getfixturevalue("dask_cluster")
    for words in commands:
        launcher, name, arguments = split_command(words)
        for key, options in SIZE_OPTIONS.items():
            if f" {key} " in f" {shlex.join(words)} ":
                arguments += options.split()
        if launcher:
            assert launcher[0] == "torchrun"
            command_line = [*TORCHRUN, *launcher[1:], "cgplugin", name, *arguments]
            status = subprocess.call(command_line, timeout=300)
        else:
            status = run_command(name, *arguments)
        assert status in EXIT_STATUSES.get(name, {0}), words
        if output := get_output(words):
            paths = [output / file for file in DOCUMENTED_OUTPUTS.get(name, "").split()]
            assert all(path.stat().st_size for path in paths or [output]), words
        if name == "compare":
            assert "Verdict:" in Path(arguments[1], "report.html").read_text("utf-8")


def assert_thermal_energies(model, energies):
    """The energies in eV are like those of the model's Boltzmann-distributed start structures."""
    expected = create_backend(model).evaluate(model.starts)[0]
    assert np.abs(energies - expected.mean()).max() < 1.5 * MAX_Z_SCORE * expected.std()  # skewed
    standard_error = expected.std() / np.sqrt(len(energies))
    assert np.mean(energies) == pytest.approx(expected.mean(), abs=MAX_Z_SCORE * standard_error)


def get_state(simulation):
    return simulation.context.getState(positions=True, energy=True)


def check_simulation(variables):
    assert variables["simulation"].currentStep == 1000
    energy = get_state(variables["simulation"]).getPotentialEnergy()._value * KJ_PER_MOL
    assert_thermal_energies(variables["force_field"], np.array([energy]))


def check_readme(variables):
    model = variables["force_field"]
    expected_forces = create_backend(model).evaluate_frame(model.starts[0])[1]
    np.testing.assert_allclose(variables["forces"], expected_forces)
    check_simulation(variables)
    assert variables["charges"].sum() == pytest.approx(0, abs=1e-9)
    assert variables["atoms"].symbols[variables["charges"].argmin()] == "O"


def check_running_page(variables):
    assert variables["dynamics"].get_time() / units.fs == pytest.approx(200)
    energy = variables["beads"].get_potential_energy()
    assert_thermal_energies(variables["force_field"], np.array([energy]))
    check_simulation(variables)
    assert variables["system"].getNumParticles() == 8


def check_python_page(variables):
    model, frames = variables["force_field"], variables["frames"]
    assert frames.shape == (10, 16, 8, 3)
    energies = create_backend(model).evaluate(frames[4::5].reshape(-1, 8, 3))[0]
    assert_thermal_energies(model, energies)


def check_trajectories_page(variables):
    data = variables["data"]
    assert data.forces.shape == (5, 10, 3)
    assert data.temperature == 300
    atom_positions = get_state(variables["simulation"]).getPositions(asNumpy=True)
    expected = data.mapping.position_matrix() @ atom_positions.value_in_unit(unit.angstrom)
    np.testing.assert_allclose(
        np.diff(data.positions[-1], axis=0), np.diff(expected, axis=0), atol=1e-3
    )


def check_systems_page(variables):
    beads = variables["beads"]
    pressure = len(beads) * units.kB * 300 / beads.get_volume() - variables["stress"][:3].mean()
    assert abs(pressure) < 1000 * units.bar  # of one frame; the ideal-gas part alone is 1,360 bar
    volume = get_state(variables["simulation"]).getPeriodicBoxVolume()
    density = 300 * 18.015 / units.mol / volume.value_in_unit(unit.centimeter**3)
    assert density == pytest.approx(0.985, abs=0.08)


def check_ligands_page(variables):
    fitted, system = variables["fitted"], variables["system"]
    (nonbonded,) = (force for force in system.getForces() if isinstance(force, NonbondedForce))
    particle_count = system.getNumParticles()
    assert len(variables["positions"]) == particle_count > 22  # the atoms and the virtual sites
    charges = [nonbonded.getParticleParameters(i)[0]._value for i in range(particle_count)]
    np.testing.assert_allclose(np.sort(charges[:22]), np.sort(fitted.charges), atol=1e-9)
    assert sum(charges) == pytest.approx(0, abs=1e-6)


def check_multipoles_page(variables):
    assert variables["results"][0].charges.sum() == pytest.approx(-1)
    dipole = np.linalg.norm(variables["atoms"].get_dipole_moment()) / units.Debye
    assert dipole == pytest.approx(1.70, abs=0.15)  # of methanol, from experiment


def check_electrostatics_page(variables):
    assert variables["force"].getNumMultipoles() == 12 + 2 * 3
    assert variables["beads"].charges.shape == (8,)
    assert variables["beads"].charges.sum() == pytest.approx(0, abs=1e-6)
    assert variables["decomposition"].between_fragments < -0.5  # eV, of two hydrogen bonds
    np.testing.assert_allclose(variables["forces"].sum(axis=0), 0, atol=1e-4)


def check_moinn_page(variables):
    assert len(set(variables["selected_names"])) == 2
    assert "CH3" in variables["formulas"]
    atoms = [atom for moiety in variables["aspirin"].moieties for atom in moiety]
    assert sorted(atoms) == list(range(21))


def check_scaling_page(variables):
    assert next(variables["run"].chunks(1)).shape == (2, 8, 3)
    assert variables["run"].time == pytest.approx(140)
    assert [len(prediction.charges) for prediction in variables["predictions"]] == [9, 10]


RESULT_CHECKS = {
    "README.md": check_readme,
    "docs/electrostatics.md": check_electrostatics_page,
    "docs/ligands.md": check_ligands_page,
    "docs/moinn.md": check_moinn_page,
    "docs/multipoles.md": check_multipoles_page,
    "docs/python.md": check_python_page,
    "docs/running.md": check_running_page,
    "docs/scaling.md": check_scaling_page,
    "docs/systems.md": check_systems_page,
    "docs/trajectories.md": check_trajectories_page,
}


@pytest.mark.parametrize("page", [page for page in PAGES if list_code_blocks(page, "python")])
def test_python_blocks_run_and_give_correct_results(page):
    variables = {}
    exec("\n".join(list_code_blocks(page, "python")), variables)
    RESULT_CHECKS[page](variables)
