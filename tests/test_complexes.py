"""A complex of several molecules as one solute, from `map` to the simulation programs."""

from dataclasses import replace

import numpy as np
import pytest
from models import KT, create_chain_mapping, create_peptide, tabulate_harmonic
from test_native_contacts import add_noise, build_bundle, build_helix
from training_support import patch_timestep_search, skip_timestep_search  # noqa: F401

from cgplugin.ase import CGCalculator, bead_atoms
from cgplugin.cg.complexes import assemble_complex
from cgplugin.cg.dataset import Dataset
from cgplugin.cg.forcefield import ForceField
from cgplugin.cg.mapping import Mapping
from cgplugin.cg.prior import Terms
from cgplugin.cg.transfer import transfer_force_field
from cgplugin.chemistry.complexes import check_solute
from cgplugin.dynamics.langevin import Replicas
from cgplugin.dynamics.run import run_dynamics
from cgplugin.dynamics.starts import start_positions
from cgplugin.engine import create_backend
from cgplugin.errors import InputError
from cgplugin.molecule import Molecule
from cgplugin.openmm import create_simulation
from cgplugin.training.force_field import train
from cgplugin.training.priors.bonded import fit_prior
from cgplugin.training.priors.interfaces import fit_interface_terms
from cgplugin.training.settings import Settings
from cgplugin.units import KJ_PER_MOL
from cgplugin.workflows.compare import compare
from cgplugin.workflows.mapping import map_trajectories

pytestmark = pytest.mark.usefixtures("skip_timestep_search")

EDGE = 30.0
DIMER = Mapping.concatenate([create_chain_mapping([6, 16, 8])] * 2)
WATER = Molecule((8, 1, 1), ("O", "H1", "H2"), (0,) * 3, ("HOH",) * 3, ((0, 1), (0, 2)))


@pytest.fixture(scope="module")
def frames():
    """Positions and forces of two chains whose middle beads are bound by a harmonic well."""
    bonds = Terms.from_tables(np.array(DIMER.bonds), [tabulate_harmonic(2.0, 3)] * 4)
    angles = Terms.from_tables(np.arange(6).reshape(2, 3), [tabulate_harmonic(-0.4, 2)] * 2)
    well = Terms.from_tables(np.array([[1, 4]]), [tabulate_harmonic(5.5, KT / 0.3**2)])
    chain = np.array([[-1.7, 1.1, 0], [0, 0, 0], [1.7, 1.1, 0]])
    start = np.vstack([chain, chain + np.array([0, 0, 5.5])])[None]
    model = ForceField(DIMER, {"bonds": bonds, "angles": angles, "well": well}, None, 300, 4, start)
    positions = Replicas(model, np.repeat(start, 20, 0)).sample(55e3, 500)[10:]
    positions = positions.swapaxes(0, 1).reshape(-1, 6, 3)
    return positions, create_backend(model).evaluate(positions)[1]


def map_frames(directory, positions, forces, **arrays):
    path, molecule = directory / "frames.npz", DIMER.molecule
    arrays |= {"numbers": molecule.numbers, "bonds": molecule.bonds, "names": list("CSO") * 2}
    np.savez(path, positions=positions, forces=forces, **arrays)
    options = {"beads": "atoms", "units": "angstrom,eV", "temperature": 300}
    return map_trajectories(path, [path], directory / "data.safetensors", **options)


def separate_chains(positions):
    """Translate the second chain by up to 14 Å in the second half of the frames."""
    shifts = np.linspace(-14, 14, len(positions)).clip(0)
    return positions + shifts[:, None, None] * np.repeat([0, 1], 3)[:, None]


def compute_separations(positions):
    return np.linalg.norm(positions[..., 1, :] - positions[..., 4, :], axis=-1)


@pytest.fixture(scope="module")
def data(frames, tmp_path_factory):
    return map_frames(tmp_path_factory.mktemp("dimer"), *frames)


@pytest.fixture(scope="module")
def model(data, tmp_path_factory):
    """A model with too little training to bind the chains by its network."""
    with patch_timestep_search():
        path = tmp_path_factory.mktemp("model") / "model"
        return train(data.subsample(200), path, Settings(epochs=1, refine_rounds=0))


def test_a_wrapped_dimer_is_made_whole_and_loses_its_box(frames, tmp_path):
    positions, forces = frames
    data = map_frames(tmp_path, positions % EDGE, forces, cell=EDGE * np.eye(3))
    assert Dataset.load(data.source_path).cells is None
    expected = positions - positions[:, :1]
    np.testing.assert_allclose(data.positions - data.positions[:, :1], expected, atol=1e-4)


def test_molecules_that_separate_keep_their_box(frames, tmp_path):
    positions = separate_chains(frames[0])
    assert map_frames(tmp_path, positions, frames[1], cell=EDGE * np.eye(3)).cells is not None


def test_molecules_that_separate_without_a_box_are_rejected(frames, tmp_path):
    with pytest.raises(InputError, match="the 2 molecules do not stay in contact"):
        map_frames(tmp_path, separate_chains(frames[0]), frames[1])
    assert not (tmp_path / "data.safetensors").exists()


def test_a_fibril_keeps_its_box():
    mapping = Mapping.concatenate([create_chain_mapping([16])] * 4)
    for length, is_complex in ((18.0, False), (30.0, True)):
        positions = np.tile(np.outer(np.arange(4), [4.5, 0, 0]), (5, 1, 1))
        cells = np.tile(np.diag([length, 30, 30]), (5, 1, 1))
        data = Dataset(mapping, 300, positions, None, None, np.ones(5), cells=cells)
        assert assemble_complex(data) == is_complex


def test_solvent_without_beads_does_not_make_a_liquid():
    solvated = replace(DIMER, molecule=Molecule.join([DIMER.molecule, *[WATER] * 900]))
    assert not solvated.is_liquid(EDGE * np.eye(3))
    assert Mapping.from_groups(solvated.molecule, np.arange(2706)[:, None], "X" * 2706).is_liquid(
        EDGE * np.eye(3)
    )


def test_only_molecules_in_contact_are_a_solute_without_a_box():
    chloride = Molecule((1, 17), ("H", "CL"), (0, 0), ("HCL",) * 2, ((0, 1),))
    positions = np.array([[-1.3, 0, 0], [0, 0, 0], [1.3, 0, 0], [0, 0, 0]])

    def check_pair(distance):
        shifts = np.outer([0, 0, 1, 1], [distance, 0, 0])
        check_solute(Molecule.join([chloride] * 2), positions + shifts)

    check_pair(3.8)
    with pytest.raises(InputError, match=r"are only 2\.00 Å apart; add missing bonds"):
        check_pair(2.0)
    with pytest.raises(InputError, match="over 6 Å from the rest"):
        check_pair(7.0)
    for parts in ([chloride, WATER], [chloride] * 10):
        with pytest.raises(InputError, match="keep one molecule or complex without solvent"):
            check_solute(molecule := Molecule.join(parts), np.zeros((len(molecule), 3)))


def test_restraints_hold_a_complex_together_and_vanish_on_its_data(data, model):
    assert (model.cell, model.pressure_offset, model.is_complex) == (None, 0, True)
    restraints = {"distance_restraints": model.prior["distance_restraints"]}
    training = data.subsample(200).split()[0]
    assert (
        create_backend(model.select_terms(restraints)).evaluate(training.positions)[0].max() < 1e-9
    )
    unrestrained = replace(
        model, prior={r: t for r, t in model.prior.items() if r not in restraints}
    )
    bound, free = (
        compute_separations(Replicas(m, start_positions(m, 8)).sample(40e3, 1e3)).max()
        for m in (model, unrestrained)
    )
    assert bound < compute_separations(data.positions).max() + 1.5 < 15 < free


def test_ase_and_openmm_keep_a_complex_whole(model):
    beads = bead_atoms(model)
    beads.calc = CGCalculator(model)
    expected = beads.get_potential_energy()
    simulation = create_simulation(model)
    state = simulation.context.getState(energy=True)
    assert state.getPotentialEnergy()._value * KJ_PER_MOL == pytest.approx(expected, abs=1e-4)
    assert len(simulation.context.getMolecules()) == 1
    beads.positions -= (beads.positions[1] + beads.positions[4]) / 2
    beads.cell, beads.pbc = [EDGE] * 3, True
    beads.wrap()
    assert compute_separations(beads.positions) > 15
    assert beads.get_potential_energy() == pytest.approx(expected, abs=1e-4)


def test_a_complex_does_not_transfer_to_other_molecules(data, model):
    tetramer = Mapping.concatenate([data.mapping] * 2)
    with pytest.raises(InputError, match="expected its 2 molecules with 6 beads"):
        transfer_force_field(model, tetramer, np.zeros((1, 12, 3)), None)
    monomer = replace(
        data, mapping=data.mapping.species[0].mapping, positions=data.positions[:, :3]
    )
    with pytest.raises(InputError, match="all data sets must hold the same complex"):
        fit_interface_terms([data, monomer], {})


def test_a_folded_chain_gets_contacts_with_its_partner():
    structure = np.vstack([build_bundle(), build_helix(8) + np.array([4.5, -7.8, 4])])
    mapping = Mapping.concatenate([create_peptide("ALA " * n).mapping for n in (36, 8)])
    positions = add_noise(structure)
    data = Dataset(mapping, 300.0, positions, None, None, np.ones(len(positions)))
    contacts = fit_interface_terms([data], fit_prior(data))["interface_contacts"]
    distances = np.linalg.norm(structure[:36, None] - structure[36:], axis=-1)
    actual = {(i, j - 36) for i, j in contacts.beads.tolist()}
    assert set(map(tuple, np.argwhere(distances < 9.9).tolist())) <= actual
    assert actual <= set(map(tuple, np.argwhere(distances < 10.1).tolist()))
    model = ForceField(mapping, {"interface_contacts": contacts}, None, 300, 1, positions)
    energies = create_backend(model).evaluate(positions)[0]
    assert energies.mean() == pytest.approx(6 * KT / 2, rel=0.05)  # six rigid-body modes


@pytest.mark.slow
def test_a_trained_complex_reproduces_its_binding_well(data, tmp_path):
    model = train(data, tmp_path / "model", Settings(epochs=15, refine_rounds=2))
    separations = compute_separations(Replicas(model, start_positions(model, 20)).sample(50e3, 500))
    expected = compute_separations(data.positions)
    assert separations.mean() == pytest.approx(expected.mean(), abs=0.1)
    assert separations.std() == pytest.approx(expected.std(), rel=0.2)
    run_dynamics(model, tmp_path / "run", time=100e3, replicas=16)
    assert (
        compare(data.source_path, tmp_path / "run", tmp_path / "r.html").verdict.status == "passed"
    )
