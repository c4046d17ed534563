"""Parity of the SchNet with SchNetPack's, and the import and export of models."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import molecule
from models import add_random_network, assert_same_forces

import cgplugin
from cgplugin.ase import CGCalculator
from cgplugin.engine import create_backend
from cgplugin.errors import InputError
from cgplugin.io.pdb import read_pdb
from cgplugin.schnetpack import (
    BorrowedMoINN,
    import_schnet,
    import_schnetpack,
    load_pickled_model,
    network_potential,
)
from cgplugin.training.loop import Schedule
from cgplugin.training.moinn import Molecules, train_head
from cgplugin.training.settings import PRESETS
from cgplugin.units import KCAL_PER_MOL
from cgplugin.workflows.beads import choose_mapping

# SchNetPack passes tensors to ASE, and NumPy warns about their `__array__` method.
pytestmark = pytest.mark.filterwarnings("ignore:__array(_wrap)?__ :DeprecationWarning")


@pytest.fixture(scope="module", autouse=True)
def make_schnetpack_importable():
    import_schnetpack()


@pytest.mark.slow
def test_importing_schnetpack_changes_no_global_state():
    program = """
import logging, os, random, warnings, torch
from cgplugin.schnetpack import import_schnetpack

def get_state():
    return (
        dict(vars(torch.jit)).get("script"), list(warnings.filters), dict(os.environ),
        random.getstate(), torch.get_rng_state().tolist(), torch.get_default_dtype(),
        torch.get_num_threads(), logging.root.level, list(logging.root.handlers),
    )

before = get_state()
import_schnetpack()
assert get_state() == before
"""
    subprocess.run([sys.executable, "-W", "error", "-c", program], check=True)


@pytest.mark.parametrize("size", ["bundled", "paper"])
def test_engine_matches_schnetpack_on_the_same_weights(alanine, size):
    from schnetpack.interfaces import AtomsConverter
    from schnetpack.transform import ASENeighborList

    model = replace(alanine, prior={})
    if size == "paper":
        model = add_random_network(model, PRESETS["paper"].architecture)
    convert = AtomsConverter(ASENeighborList(model.network.architecture.cutoff))
    batch = [Atoms(model.mapping.type_indices + 1, positions) for positions in model.starts[:20]]
    expected = network_potential(model)(convert(batch))
    energies, forces = create_backend(model).evaluate(model.starts[:20])
    assert energies == pytest.approx(expected["energy"].detach().numpy(), abs=1e-4)
    assert_same_forces(forces.reshape(-1, 3), expected["forces"].detach().numpy())


def create_schnetpack_model(representation_name="SchNet", hidden_width=None, basis=None, **options):
    """Return a model with the modules of a trained one, in Å and kcal/mol."""
    import schnetpack as spk

    torch.manual_seed(0)
    basis = basis or spk.nn.GaussianRBF(12, 4.5)
    representation = getattr(spk.representation, representation_name)(
        24, 2, basis, spk.nn.CosineCutoff(4.5), **options
    )
    offsets = spk.transform.AddOffsets(
        "energy", True, True, atomrefs=-torch.arange(100.0), property_mean=torch.tensor([0.7])
    )
    model = spk.model.NeuralNetworkPotential(
        representation,
        input_modules=[spk.atomistic.PairwiseDistances()],
        output_modules=[
            spk.atomistic.Atomwise(24, n_hidden=hidden_width, output_key="energy"),
            spk.atomistic.Forces(),
        ],
        postprocessors=[spk.transform.CastTo64(), offsets],
    )
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, 0, 0.1)
    return model.eval()


def evaluate_with_schnetpack(model, atoms):
    import schnetpack as spk

    neighbors = spk.transform.ASENeighborList(float(model.representation.cutoff))
    results = model(spk.interfaces.AtomsConverter(neighbors)(atoms))
    return results["energy"].item(), results["forces"].detach().numpy()


@pytest.mark.parametrize(
    "options", [{}, {"n_filters": 40, "hidden_width": 30, "shared_interactions": True}]
)
def test_an_imported_schnet_gives_schnetpacks_forces(cli, tmp_path, options):
    model, start = create_schnetpack_model(**options), molecule("CH3CH2OH")
    torch.save(model, tmp_path / "best_model")
    start.write(tmp_path / "start.xyz")
    assert "not a cgplugin" in cli("info best_model")[2]
    manual = (Path(__file__).parents[1] / "docs" / "python.md").read_text("utf-8")
    before = (tmp_path / "best_model").read_bytes()
    command = "import-schnetpack best_model start.xyz --units angstrom,eV --overwrite -o"
    for name in ("best_model", "start.xyz"):
        assert "would replace the input" in cli(f"{command} {name}")[2]
    assert (tmp_path / "best_model").read_bytes() == before
    assert cli(re.search(r"^cgplugin (import-schnetpack .*)", manual, re.MULTILINE)[1])[0] == 0
    box = molecule("H2O", cell=[[3, 0, 0], [1, 3, 0], [0, 0, 3.2]], pbc=True) * 4
    for atoms in (start, molecule("CH3COOH"), box):
        atoms.rattle(0.05)
        energy, forces = evaluate_with_schnetpack(model, atoms)
        atoms.calc = CGCalculator(tmp_path / "model.safetensors")
        assert_same_forces(atoms.get_forces(), forces * KCAL_PER_MOL)
        assert atoms.get_potential_energy() == pytest.approx(energy * KCAL_PER_MOL, abs=1e-4)
    options = "--time 50fs --save-every 10fs --temperature 500 --replicas 2"
    assert cli(f"run model.safetensors {options} -o run")[0] == 0


def test_unsupported_model_is_rejected():
    import schnetpack as spk

    for model, message in (
        (create_schnetpack_model("PaiNN"), "is a PaiNN"),
        (create_schnetpack_model(activation=torch.tanh), "not a plain SchNet"),
        (
            create_schnetpack_model(basis=spk.nn.GaussianRBF(12, 4.5, start=1.0)),
            "not a plain SchNet",
        ),
        ("best_model", "load_pickled_model"),
    ):
        with pytest.raises(InputError, match=message):
            import_schnet(model, molecule("H2O"), "angstrom,eV")


@pytest.mark.parametrize("name", ["alanine-dipeptide", "water"])
def test_exported_force_field_matches_the_engine_and_schnetpack_md_conserves_energy(name, tmp_path):
    from schnetpack import md

    from cgplugin.schnetpack.md import EngineCalculator, md_system

    model = cgplugin.load(name)
    torch.save(network_potential(model, prior=True), tmp_path / "exported")
    atoms = Atoms(
        model.mapping.type_indices + 1, model.starts[0], cell=model.cell, pbc=name == "water"
    )
    energy, forces = evaluate_with_schnetpack(load_pickled_model(tmp_path / "exported"), atoms)
    expected_energy, expected_forces = create_backend(model).evaluate_frame(model.starts[0])
    assert energy == pytest.approx(expected_energy, rel=1e-5, abs=1e-4)
    assert_same_forces(forces, expected_forces)

    torch.manual_seed(0)
    system = md_system(model, 2)
    md.UniformInit(300, remove_rotation=False, wrap_positions=False).initialize_system(system)
    simulator = md.Simulator(
        system, md.integrators.VelocityVerlet(0.5), EngineCalculator(model), progress=False
    )
    total_energies, potential_energies = [], []
    for _ in range(10):
        simulator.double().simulate(20)
        potential_energies.append(system.energy.sum().item())
        total_energies.append(potential_energies[-1] + system.kinetic_energy.sum().item())
    assert np.ptp(total_energies) < 0.03 * np.ptp(potential_energies)


def test_water_outside_its_domain_is_rejected():
    from cgplugin.schnetpack.md import EngineCalculator, md_system

    water = cgplugin.load("water")
    exported = network_potential(water, prior=True)
    for scale, is_periodic, message in ((2, True, "got 0.12"), (1, False, "periodic in all three")):
        numbers, cell = water.mapping.type_indices + 1, scale * water.cell
        atoms = Atoms(numbers, scale * water.starts[0], cell=cell, pbc=is_periodic)
        with pytest.raises(InputError, match=message):
            evaluate_with_schnetpack(exported, atoms)
        system = md_system(water)
        system.cells *= scale
        system.pbc[:] = is_periodic
        with pytest.raises(InputError, match=message):
            EngineCalculator(water).calculate(system)


@pytest.mark.parametrize("representation_name", ["SchNet", "PaiNN"])
def test_moinn_head_trains_on_a_schnetpack_representation(
    alanine, alanine_pdb, tmp_path, representation_name
):
    import schnetpack as spk

    model, structure = create_schnetpack_model(representation_name), read_pdb(alanine_pdb)
    moinn = BorrowedMoINN(model, [1, 6, 7, 8], 10)
    atoms = Atoms(structure.numbers, structure.positions)
    inputs = spk.interfaces.AtomsConverter(spk.transform.ASENeighborList(4.5))(atoms)
    expected = model.representation(model.input_modules[0](inputs))[
        "scalar_representation"
    ].detach()
    pairs = np.array(np.triu_indices(22, 1))
    np.testing.assert_allclose(
        moinn.compute_features(atoms.numbers, atoms.positions, pairs), expected, atol=1e-4
    )

    names = ["CH3CH2OH", "CH3CONH2", "CH3COOH", "C3H8", "H3CNH2", "CH3COCH3"]
    molecules = Molecules(
        *zip(*((m.numbers, m.positions) for m in map(molecule, names)), strict=True)
    )
    indices = np.arange(6)
    losses = [train_head(moinn, molecules, indices, indices, Schedule(n, 6, 1e-2)) for n in (1, 60)]
    assert losses[1] < losses[0] - 0.05
    moinn.save(tmp_path / "head")
    restored, frames = BorrowedMoINN.with_head(model, tmp_path / "head"), structure.positions[None]
    mappings = [choose_mapping(structure.molecule, m, frames) for m in (moinn, restored)]
    assert mappings[0] == mappings[1]
    assert len(mappings[0].atom_to_bead) == 22
    with pytest.raises(InputError, match="another model's features"):
        BorrowedMoINN.with_head(
            create_schnetpack_model(representation_name, shared_interactions=True),
            tmp_path / "head",
        )
