"""Symmetries and derivatives that every model must satisfy, on every backend."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pytest
import torch
from ligands import create_atoms
from models import (
    CUDA,
    TRICLINIC_CELL,
    add_bead_charges,
    assert_same_forces,
    create_chain_mapping,
    create_liquid,
    create_network_only,
)
from scipy.spatial.transform import Rotation

import cgplugin
from cgplugin.ase import MultipoleCalculator
from cgplugin.cg.model import Energy, compute_energies_and_forces
from cgplugin.engine import create_backend
from cgplugin.moinn.molecules import Molecules
from cgplugin.nn.architecture import Architecture

ARCHITECTURE = Architecture(16, 2, 8, 5.0)
INTERPRETER = pytest.param("triton interpreter", marks=pytest.mark.slow)
INTERPRETED_FORCE_FIELDS = ["prior only", "network only"]  # the others would take minutes
BACKENDS = ["cpu", "torch", CUDA, INTERPRETER, "plain torch"]
FORCE_FIELDS = {
    "alanine": lambda: cgplugin.load("alanine-dipeptide"),
    "prior only": lambda: cgplugin.load("alanine-dipeptide").without_network(),
    "charges": lambda: add_bead_charges(cgplugin.load("alanine-dipeptide")),
    "network only": lambda: create_network_only([6, 7, 6, 8, 6], ARCHITECTURE),
    "periodic chains": lambda: create_liquid(
        TRICLINIC_CELL, 40, create_chain_mapping([6, 7, 8, 6])
    ),
    "water": lambda: cgplugin.load("water"),
}
PERIODIC = ["periodic chains", "water"]
MULTIPOLE_SMILES = ["OCC#N", "CC(=O)[O-].C[NH3+]", "CSCCl.[Cl-]", "C[C@H](F)O.O"]
MOINN_MODELS = ["moinn", "moinn-qm9", "moinn-qm9-end-to-end"]


@dataclass(frozen=True)
class System:
    """A model on one backend, with configurations (frames, particles, 3) to test it on."""

    evaluate: Callable  # from frames and a cell to energies and forces
    frames: np.ndarray
    cell: np.ndarray | None
    sample_count: int  # of random transformations
    energy_tolerance: float  # eV

    def iterate_samples(self):
        """Yield a random generator, positions, and their energy and forces."""
        for seed in range(self.sample_count):
            positions = self.frames[seed % len(self.frames)]
            energies, forces = self.evaluate(positions[None], self.cell)
            yield np.random.default_rng(seed), positions, energies[0], forces[0]

    def assert_results(self, positions, cell, expected_energy, expected_forces):
        energies, forces = self.evaluate(positions[None], cell)
        assert energies[0] == pytest.approx(expected_energy, abs=self.energy_tolerance)
        assert_same_forces(forces[0], expected_forces)
        return forces[0]


def create_evaluator(force_field, backend):
    if backend == "triton interpreter":
        if not pytest.importorskip("triton").knobs.runtime.interpret:
            pytest.skip("Triton compiles for the GPU in this process")
        from cgplugin.engine.gpu.backend import TritonBackend

        return TritonBackend(force_field, torch.device("cpu")).evaluate
    if backend != "plain torch":
        return create_backend(force_field, backend).evaluate
    energy = Energy(force_field)

    def evaluate(frames, cell):
        cells = None if cell is None else torch.tensor(cell).expand(len(frames), 3, 3)
        results = compute_energies_and_forces(lambda x: energy(x, cells), torch.tensor(frames))
        return tuple(result.numpy() for result in results)

    return evaluate


def create_multipole_evaluator(atoms):
    """Return a function that computes the costly forces only for a batch of one frame."""
    atoms.calc = MultipoleCalculator()

    def evaluate(frames, cell):
        energies = []
        for atoms.positions in frames:
            energies.append(atoms.get_potential_energy())
        return np.array(energies), atoms.get_forces()[None] if len(frames) == 1 else None

    return evaluate


@cache
def load_force_field(name):
    return FORCE_FIELDS[name]()


@cache
def create_system(name, backend):
    if backend == "multipoles":
        atoms = create_atoms(name, formal_charges=True)
        frames = atoms.get_positions()[None]
        return System(create_multipole_evaluator(atoms), frames, None, 2, 1e-5)
    model = load_force_field(name)
    frames, sample_count = model.starts[:70].astype(float), 25 if backend == "cpu" else 2
    frames = frames[:5] if backend == "triton interpreter" else frames
    tolerance = 1e-5 if model.cell is None else 1e-4
    return System(create_evaluator(model, backend), frames, model.cell, sample_count, tolerance)


def parametrize_systems(force_fields, multipole_smiles=()):
    cases = [pytest.param(smiles, "multipoles") for smiles in multipole_smiles]
    for backend in BACKENDS:
        values, marks = (
            ([backend], ()) if isinstance(backend, str) else (backend.values, backend.marks)
        )
        cases += [
            pytest.param(name, *values, marks=marks)
            for name in force_fields
            if backend is not INTERPRETER or name in INTERPRETED_FORCE_FIELDS
        ]
    return pytest.mark.parametrize(("name", "backend"), cases)


@parametrize_systems(FORCE_FIELDS, MULTIPOLE_SMILES)
def test_energy_is_invariant_and_forces_are_equivariant_under_rigid_motion(name, backend):
    system = create_system(name, backend)
    for rng, positions, energy, forces in system.iterate_samples():
        rotation = Rotation.random(rng=rng).as_matrix()
        cell = None if system.cell is None else system.cell @ rotation
        system.assert_results(positions + 1e4, system.cell, energy, forces)
        system.assert_results(positions @ rotation + 1e4, cell, energy, forces @ rotation)


@parametrize_systems(FORCE_FIELDS, MULTIPOLE_SMILES)
def test_net_force_and_torque_are_zero(name, backend):
    system = create_system(name, backend)
    torque_tolerance = 1e-5 if backend == "multipoles" else 1e-10  # its vectors are float32
    for _, positions, _, forces in system.iterate_samples():
        assert np.abs(forces).max() > 0.05
        force_tolerance = 1e-10
        if backend in ("cuda", "triton interpreter"):  # each bead's force is a float32 sum
            force_tolerance = 8 * np.finfo(np.float32).eps * np.linalg.norm(forces)
            torque_tolerance = force_tolerance * np.linalg.norm(positions, axis=1).max()
        assert np.abs(forces.sum(0)).max() < force_tolerance
        if system.cell is None:
            assert np.abs(np.cross(positions, forces).sum(0)).max() < torque_tolerance


@parametrize_systems(FORCE_FIELDS, MULTIPOLE_SMILES)
def test_forces_match_finite_differences(name, backend):
    system = create_system(name, backend)
    positions = system.frames[min(3, len(system.frames) - 1)]
    step, tolerance = (4e-3, 1e-3) if backend == "multipoles" else (1e-3, 2e-3)
    coordinates = np.arange(positions.size)
    if system.cell is not None:  # the rounding error of a large float32 energy needs a long step
        step, coordinates = 1e-2, np.random.default_rng(0).choice(coordinates, 6)
    shifts = step * np.eye(positions.size)[coordinates].reshape(-1, *positions.shape)
    above, below = (system.evaluate(positions + s, system.cell)[0] for s in (shifts, -shifts))
    forces = system.evaluate(positions[None], system.cell)[1].ravel()[coordinates]
    np.testing.assert_allclose(forces, (below - above) / (2 * step), atol=tolerance)


@parametrize_systems(["network only", *PERIODIC])
def test_permuting_identical_beads_or_molecules_permutes_the_forces(name, backend):
    system, molecule_size = create_system(name, backend), 4 if name == "periodic chains" else 1
    for rng, positions, energy, forces in system.iterate_samples():
        order = rng.permutation(np.arange(len(positions)).reshape(-1, molecule_size)).ravel()
        order = [4, 1, 0, 3, 2] if name == "network only" else order
        system.assert_results(positions[order], system.cell, energy, forces[order])


@pytest.mark.parametrize("smiles", MULTIPOLE_SMILES)
def test_multipole_forces_follow_any_permutation_and_reflection(smiles):
    system, atoms = create_system(smiles, "multipoles"), create_atoms(smiles, formal_charges=True)
    for rng, positions, energy, forces in system.iterate_samples():
        order, reflection = rng.permutation(len(atoms)), -Rotation.random(rng=rng).as_matrix()
        permuted = replace(system, evaluate=create_multipole_evaluator(atoms[order]))
        expected = forces[order] @ reflection
        actual = permuted.assert_results(positions[order] @ reflection + 50, None, energy, expected)
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@parametrize_systems(PERIODIC)
def test_wrapped_and_unwrapped_positions_give_the_same_results(name, backend):
    system = create_system(name, backend)
    for rng, positions, energy, forces in system.iterate_samples():
        shifted = positions + rng.normal(0, 50, 3)
        wrapped = shifted @ np.linalg.inv(system.cell) % 1 @ system.cell
        images = positions + rng.integers(-9, 9, positions.shape) @ system.cell
        for equivalent in (shifted, wrapped, images):
            system.assert_results(equivalent, system.cell, energy, forces)


@parametrize_systems(FORCE_FIELDS)
def test_a_frame_does_not_depend_on_its_batch(name, backend):
    system = create_system(name, backend)
    frames = system.frames if system.cell is None else system.frames[:3]
    index = 41 % len(frames)  # of 70 small frames, this is in the CPU backend's second block
    energies, forces = system.evaluate(frames, system.cell)
    single_forces = system.assert_results(
        frames[index], system.cell, energies[index], forces[index]
    )
    if backend == "cpu":
        np.testing.assert_array_equal(single_forces, forces[index])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("term", ["network", "non-bonded prior"])
def test_energy_and_forces_vanish_smoothly_at_the_cutoff(term, backend):
    model = create_network_only([6, 7], ARCHITECTURE)
    if term == "non-bonded prior":
        model = replace(create_liquid(TRICLINIC_CELL, 2).without_network(), cell=None)
    distances = [2.0, model.cutoff - 1e-4, np.nextafter(model.cutoff, 0), model.cutoff, 50.0]
    frames = np.array([[[0, 0, 0], [distance, 0, 0]] for distance in distances])
    energies, forces = create_evaluator(model, backend)(frames, None)
    assert np.ptp(energies[1:]) < 1e-6 < abs(energies[0] - energies[-1])
    assert np.abs(forces[1:]).max() < 1e-4


@pytest.fixture(scope="module", params=MOINN_MODELS)
def moinn(request):
    return cgplugin.load(request.param)


@pytest.fixture(scope="module", params=["compiled", "torch"])
def assign_types(moinn, request):
    """A function from lists of atomic numbers and of positions to a list of soft assignments."""
    if request.param == "torch":
        return lambda numbers, positions: list(map(moinn.compute_assignments, numbers, positions))
    return lambda numbers, positions: list(moinn.assign_each(Molecules(numbers, positions)))


def test_moinn_assignments_are_invariant_to_symmetry_operations_and_the_batch(assign_types):
    atoms, rng = create_atoms("CC(=O)NCCO"), np.random.default_rng(0)
    (expected,) = assign_types([atoms.numbers], [atoms.positions])
    orders = [rng.permutation(len(atoms)) for _ in range(4)]
    matrices = Rotation.random(4, rng=rng).as_matrix() * np.array([1, -1, 1, -1])[:, None, None]
    positions = [atoms.positions[o] @ m + 1e3 for o, m in zip(orders, matrices, strict=True)]
    actual = assign_types([atoms.numbers[order] for order in orders], positions)
    assert len(set(expected.argmax(1))) > 1
    np.testing.assert_allclose(actual, expected[np.array(orders)], atol=1e-4)


def test_moinn_assignments_are_continuous_at_the_cutoff(moinn, assign_types):
    cutoff = moinn.architecture.cutoff
    positions = [np.array([[0, 0, 0], [r, 0, 0]]) for r in (1.2, cutoff - 1e-3, cutoff + 1e-3)]
    bonded, inside, outside = assign_types([np.array([6, 8])] * 3, positions)
    np.testing.assert_allclose(inside, outside, atol=1e-5)
    assert np.abs(bonded - outside).max() > 1e-3
