"""The released Python names, keywords, attributes and command-line options keep working."""

import ast
import inspect
import re
from importlib import import_module
from importlib.metadata import metadata
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import typer
from ase.build import molecule
from ase.io import read
from models import run_cli_process

import cgplugin
from cgplugin.ase import MultipoleCalculator, bead_atoms
from cgplugin.cli.main import app
from cgplugin.dynamics.langevin import Replicas
from cgplugin.dynamics.run import open_run, run_dynamics
from cgplugin.electrostatics.charges import fit_charges
from cgplugin.electrostatics.fixed import fix_multipoles
from cgplugin.errors import CGPluginError, UnstableError
from cgplugin.io.libraries import read_library
from cgplugin.io.pdb import read_pdb
from cgplugin.modelfile import BUNDLED
from cgplugin.moinn.model import MoINN
from cgplugin.moinn.objective import ENTROPY_WEIGHTS
from cgplugin.moinn.reaction import follow
from cgplugin.moinn.selection import METHODS
from cgplugin.openmm import create_topology
from cgplugin.reports.ensemble import Coordinates, Ensemble, surface_scores
from cgplugin.training.settings import PRESETS
from cgplugin.workflows.moieties import find_moieties
from cgplugin.workflows.selection import select_molecules

# A name, or a call in the form that the manual and `simulations/` use. `name=_` is a keyword, which
# must never change. Positional parameters must keep their order, which is checked by their names:
# they may be renamed, here and in the source together. Methods omit `self`.
PUBLIC_NAMES = {
    "": ["load(model)"],
    "errors": ["CGPluginError", "UnstableError"],
    "modelfile": ["BUNDLED"],
    "units": ["HARTREE", "NANOSECOND", "PICOSECOND", "parse_time(text)"],
    "molecule": ["Molecule(numbers, names, residues, residue_names, bonds)", "sorted_bonds(pairs)"],
    "ase": [
        "bead_atoms(force_field)",
        "CGCalculator(force_field)",
        "MultipoleCalculator(scales=_)",
        "MultipoleCalculator.get_multipoles(atoms)",
        "MultipoleCalculator.get_decomposition(atoms)",
    ],
    "openmm": [
        "create_simulation(force_field, timestep=_, friction=_, seed=_, platform=_, force=_)",
        "create_system(force_field, force=_)",
        "create_topology(force_field)",
        "create_modeller(molecule)",
        "python_force(force_field)",
        "torch_force(force_field)",
        "amoeba_force(molecules, topology)",
        "add_multipole_force(system, molecule, topology, force=_, atoms=_, scales=_)",
        "set_charges(system, molecule, topology, atoms=_, coulomb_14=_)",
        "place_sites(system, positions)",
        "ForceReporter(path, interval, append=_)",
    ],
    "schnetpack": [
        "load_pickled_model(path)",
        "import_schnet(model, atoms, units)",
        "network_potential(force_field, prior=_)",
        "BorrowedMoINN(model, elements)",
        "BorrowedMoINN.save(path)",
        "BorrowedMoINN.with_head(model, path)",
    ],
    "schnetpack.md": ["md_system(force_field)", "EngineCalculator(force_field)"],
    "cg.dataset": ["Dataset", "Dataset.load(path)"],
    "cli.display": ["progress_display()"],
    "dynamics.boxes": ["with_molecules(model, count)"],
    "dynamics.langevin": [
        "Replicas(force_field, positions, seed=_, threads=_)",
        "Replicas.sample(time, save_every)",
        "Replicas.sample(time=_, save_every=_)",
    ],
    "dynamics.reference": [
        "plan_reference(structure, calculator=_, time=_, flexible=_, save_every=_)",
        "plan_reference(structure, walkers=_, seed=_)",
        "run_reference(plan, output_directory, resume=_, progress=_)",
    ],
    "dynamics.run": [
        "run_dynamics(model, output_directory, time=_, save_every=_, replicas=_, device=_)",
        "run_dynamics(model, output_directory, seed=_, resume=_, progress=_)",
        "open_run(run_directory)",
    ],
    "dynamics.starts": ["start_positions(force_field, count)"],
    "electrostatics.beads": ["bead_multipoles(mapping, atomic)"],
    "electrostatics.charges": ["fit_charges(molecule, conformers=_, sites=_)"],
    "electrostatics.fixed": ["fix_multipoles(molecule, conformers=_, average=_)"],
    "io.libraries": [
        "Energy()",
        "Library(entries)",
        "Library.molecules()",
        "read_library(source, energy=_)",
    ],
    "io.pdb": ["locate_pdb(molecule)", "read_pdb(path)"],
    "io.qm9": ["qm9_molecules()"],
    "moinn.model": [
        "MoINN(elements, architecture, seed=_)",
        "MoINN.load(model)",
        "MoINN.assign_each(molecules)",
        "USED_SHARE",
    ],
    "moinn.moieties": [
        "atom_types(model, molecule, frames)",
        "beads(types, molecule)",
        "hard_types(assignments, molecule)",
    ],
    "moinn.molecules": ["Molecules(numbers, positions)"],
    "moinn.objective": ["ENTROPY_WEIGHTS", "Objective(name=_, bond_cutoff=_, bead_cutoff=_)"],
    "moinn.reaction": ["follow(model, numbers, frames)"],
    "moinn.selection": ["METHODS", "choose(fingerprints, count, method, seed)"],
    "multipoles.conformers": ["embed(molecule)"],
    "multipoles.structure": ["touching_pairs(numbers, positions)"],
    "multipoles.surface": ["surface_points(numbers, positions, scale=_)"],
    "nn.architecture": ["Architecture(features, interactions, gaussians, cutoff)"],
    "reports.drawings": [
        "as_image(png)",
        "colours_of(types)",
        "draw_groups(molecule, groups, types, colors, labelled=_)",
    ],
    "reports.ensemble": [
        "Coordinates.of(force_field, positions)",
        "Ensemble(coordinates)",
        "Ensemble.add(positions, group, weights)",
        "Ensemble.surface(residue)",
        "Ensemble.noise(residue)",
        "surface_scores(surface, reference)",
    ],
    "training.force_field": ["train(data, output, settings, resume=_, progress=_)"],
    "training.loop": ["Schedule(epochs, batch_size, learning_rate, patience=_)"],
    "training.moinn": [
        "train_features(model, molecules, energies, training, validation, schedule, seed=_)",
        "train_head(model, molecules, training, validation, schedule, entropy_weight, objective=_)",
    ],
    "training.ranks": ["together()"],
    "training.settings": ["PRESETS", "Settings(preset=_, epochs=_, refine_rounds=_)"],
    "workflows.beads": ["choose_mapping(molecule, beads, frames)"],
    "workflows.build": ["build(molecule, output_directory, progress=_)"],
    "workflows.compare": ["compare(data, run_directory, output, progress=_)"],
    "workflows.mapping": [
        "map_trajectories(topology, trajectories, output, beads=_, overwrite=_, progress=_)"
    ],
    "workflows.moieties": [
        "find_moieties(source, output_directory, model=_, bead_size=_, pictures=_)",
        "find_moieties(source, output_directory, overwrite=_, progress=_)",
        "take_census(library, model)",
    ],
    "workflows.reaction": ["reaction_coordinate(source, progress=_)"],
    "workflows.selection": [
        "select_molecules(source, count, progress=_)",
        "fingerprints_of(library, model)",
    ],
    "workflows.structures": ["for_structure(model, structure)"],
    "workflows.train_moinn": ["train_moinn(source, output, progress=_)"],
}

# The number of positional arguments, and every option of the released `--help`.
COMMANDS = {
    "build": (
        1,
        "--output -o --beads --select --preset --cutoff --epochs --refine-rounds "
        "--electrostatics --permittivity --ionic-strength --charge --reference-time --run-time "
        "--replicas --tempering --temperature --force-field --system --seed --device --resume "
        "--overwrite",
    ),
    "reference": (
        1,
        "--output -o --time --temperature --force-field --flexible --system --calculator "
        "--calculator-options --save-every --walkers --seed --scheduler --resume --overwrite",
    ),
    "map": (
        2,
        "--output -o --beads --select --units --forces --temperature --electrostatics --charge "
        "--overwrite",
    ),
    "train": (
        1,
        "--output -o --temperature --pressure --preset --cutoff --epochs --refine-rounds "
        "--electrostatics --permittivity --ionic-strength --seed --device --resume --overwrite",
    ),
    "distill": (
        1,
        "--output -o --features --interactions --cutoff --frames --epochs --seed --device "
        "--resume --overwrite",
    ),
    "run": (
        1,
        "--output -o --time --replicas --molecules --structure --select --beads --temperature "
        "--tempering --rungs --timestep --save-every --friction --start --seed --threads "
        "--device --scheduler --resume --overwrite",
    ),
    "compare": (2, "--output -o --overwrite"),
    "info": (1, ""),
    "multipoles": (
        1,
        "--output -o --picture --charge --conformers --charges --sites --average --no-average "
        "--first-type --model --device --scheduler --overwrite",
    ),
    "label": (1, "--output -o --charge --workers --memory --scheduler --resume --overwrite"),
    "train-multipoles": (
        1,
        "--output -o --from --architecture --constraint --epochs --learning-curve --esp --seed "
        "--device --resume --overwrite",
    ),
    "score-multipoles": (2, "--output -o --esp --overwrite"),
    "moieties": (1, "--output -o --model --bead-size --sample --pictures --overwrite"),
    "select": (1, "--output -o --count -n --method --model --seed --overwrite"),
    "reaction-coordinate": (1, "--output -o --model --overwrite"),
    "train-moinn": (
        1,
        "--output -o --variant --features --energy --energy-unit --preset --objective --types "
        "--alpha --bond-cutoff --bead-cutoff --warm-up --epochs --sample --seed --device "
        "--resume --overwrite",
    ),
    "import-schnetpack": (2, "--output -o --units --temperature --timestep --overwrite"),
}


@pytest.mark.parametrize("module_name", PUBLIC_NAMES)
def test_names_import_and_arguments_bind(module_name):
    if module_name == "schnetpack.md" and not find_spec("schnetpack"):
        pytest.skip("SchNetPack is not installed")
    module = import_module(f"cgplugin.{module_name}".rstrip("."))
    for usage in PUBLIC_NAMES[module_name]:
        target, call = attrgetter(usage.partition("(")[0])(module), ast.parse(usage).body[0].value
        if not isinstance(call, ast.Call):
            continue
        parameters = inspect.signature(target).parameters
        positional = ["self"] * ("self" in parameters) + [argument.id for argument in call.args]
        keywords = {keyword.arg: None for keyword in call.keywords}
        inspect.signature(target).bind(*positional, **keywords)
        assert list(parameters)[: len(positional)] == positional, usage
        assert keywords.keys() <= parameters.keys(), usage  # `**kwargs` would bind any keyword


@pytest.mark.parametrize("name", COMMANDS)
def test_command_has_its_arguments_and_options(name, cli):
    argument_count, options = COMMANDS[name]
    parameters = typer.main.get_command(app).commands[name].params
    assert sum(p.param_type_name == "argument" for p in parameters) >= argument_count
    status, help_text, _ = cli(f"{name} --help")
    listed = re.findall(r"^  (-.*?)(?:  |$)", help_text, re.MULTILINE)
    assert status == 0
    assert {"--help", *options.split()} <= set(re.findall(r"--?[a-z][a-z-]*", " ".join(listed)))


def test_package_runs_as_a_module():
    assert run_cli_process("--version").stdout.strip() == cgplugin.__version__


def test_openmm_ml_finds_the_potential():
    pytest.importorskip("openmmml")
    from openmmml import MLPotential

    topology = create_topology("alanine-dipeptide")
    system = MLPotential("cgplugin", model="alanine-dipeptide").createSystem(topology)
    assert system.getNumParticles() == 8


def test_extras_and_bundled_files():
    assert {"label", "qm9", "cluster"} <= set(metadata("cgplugin").get_all("Provides-Extra"))
    assert (BUNDLED / "alanine-dipeptide" / "molecule.pdb").is_file()
    assert {"default", "paper", "atomistic"} <= PRESETS.keys()
    assert {"reconstruction", "random", "stratified", "k-medoids"} <= set(METHODS)
    assert {"mincut", "diffpool"} <= ENTROPY_WEIGHTS.keys()
    assert issubclass(UnstableError, CGPluginError)


def assert_attributes(instance, names):
    for name in names.split():
        assert attrgetter(name)(instance) is not None, name


def test_attributes_of_force_fields_and_runs(alanine, tmp_path):
    assert_attributes(alanine, "temperature timestep starts")
    mapping = alanine.mapping
    assert_attributes(mapping, "groups types masses bonds molecule.numbers type_names type_indices")
    assert mapping.position_matrix().shape == (8, 22)
    assert mapping.backbone_dihedrals()["ALA2"].shape == (2, 4)
    assert tuple(bead_atoms(alanine).arrays["bead_types"]) == mapping.types
    assert Replicas(alanine, alanine.starts[:1]).step == 0
    run_dynamics(alanine, tmp_path, time=2e3, replicas=1)
    assert np.concatenate(list(open_run(tmp_path).chunks(0))).shape == (2, 8, 3)


def test_attributes_of_references_and_ensembles(alanine, alanine_pdb, reference, data):
    assert len(read_pdb(alanine_pdb).molecule.numbers) == 22
    assert reference.path.name == "trajectory.h5"
    assert reference.spread_positions(10).shape == (10, 22, 3)
    ensemble = Ensemble(Coordinates.of(alanine, data.positions[::10]))
    for half in (0, 1):
        ensemble.add(data.positions[half::2], half, data.weights[half::2])
    assert (ensemble.mirrored, ensemble.broken, ensemble.frames) == (0, 0, len(data))
    scores = surface_scores(ensemble.surface("ALA2"), ensemble.surface("ALA2"))
    assert (scores["js"], scores["rmse"]) == pytest.approx((0, 0), abs=1e-9)


def test_attributes_of_multipoles(predictor):
    atoms = molecule("CH3OH")
    prediction, points = predictor.predict(atoms), [[4.0, 0.0, 0.0]]
    assert_attributes(predictor, "predict_many on")
    assert_attributes(prediction, "charges dipoles quadrupoles octupoles positions")
    assert_attributes(prediction.structure, "numbers positions notes")
    assert prediction.potential(points).shape == (1,)
    assert prediction.field(points, order=2).shape == (1, 3)
    assert prediction.molecular_moment(2, origin=np.zeros(3)).shape == (3, 3)
    assert prediction.rotated(np.eye(3)).packed().shape == (6, 20)
    for convention in ("atomic", "buckingham", "tinker", "openmm"):
        assert prediction.in_convention(convention) is not None
    decomposition = MultipoleCalculator().get_decomposition(atoms)
    assert_attributes(decomposition, "between_fragments by_fragment by_order fragments")
    assert_attributes(fit_charges(atoms), "charges site_charges")
    fixed = fix_multipoles(atoms)
    assert fixed.in_lab(fixed.structure.positions).charges.shape == (6,)


def test_attributes_of_moinn_results():
    smiles, model = ["c1ccccc1O phenol", "CCO ethanol", "CC(N)=O acetamide"], MoINN.load("moinn")
    assert model.type_count > 1
    (entry, *_) = read_library(smiles).entries
    assert (len(entry.numbers), len(entry.atoms()), entry.energy) == (13, 13, None)
    assert entry.with_bond_orders().GetNumAtoms() == 13
    statistics = find_moieties(smiles)
    phenol = statistics.molecules[0]
    assert_attributes(phenol, "beads entry.name")
    assert "OH" in [phenol.formula(atoms) for atoms in phenol.moieties]
    assert sum(statistics.atoms_of_type.values()) == 13 + 9 + 9
    assert_attributes(next(iter(statistics.common.values()))[0], "moiety share")
    assert_attributes(statistics.ring_means[0], "kind size rings types moieties")
    names = {entry.name for entry in select_molecules(smiles, 2).entries}
    assert len(names & {"phenol", "ethanol", "acetamide"}) == 2
    path = read(Path(__file__).parents[1] / "simulations" / "moinn" / "claisen.xyz", ":")
    reaction = follow(model, path[0].numbers, np.array([frame.positions for frame in path]))
    assert len(reaction.coordinate.values) == len(reaction.adjacency.values) == len(path)
