"""Periodic and large systems on the CPU backend, against torch, ASE and lattice symmetry."""

from dataclasses import replace

import mdtraj
import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.calculators.fd import calculate_numerical_stress
from ase.neighborlist import neighbor_list, primitive_neighbor_list
from hypothesis import given
from hypothesis import strategies as st
from models import TRICLINIC_CELL, assert_same_forces, create_chain_mapping, create_liquid
from scipy.spatial.transform import Rotation

import cgplugin
from cgplugin.ase import CGCalculator, bead_atoms
from cgplugin.cg.dataset import Dataset
from cgplugin.cg.model import Energy
from cgplugin.cg.torch_pairs import find_pairs_within_cutoff
from cgplugin.dynamics.boxes import with_molecules
from cgplugin.dynamics.langevin import Replicas
from cgplugin.dynamics.run import run_dynamics
from cgplugin.engine import create_backend
from cgplugin.errors import InputError
from cgplugin.nn.architecture import Architecture
from cgplugin.numerics.cell_list import PairSearch, create_empty_rules
from cgplugin.numerics.cells import (
    apply_minimum_image,
    build_cell,
    compute_volume,
    compute_widths,
    to_lower_triangular,
)
from cgplugin.training.splits import DatasetSplit

CHAIN = create_chain_mapping([6, 7, 8, 6])


@pytest.fixture(scope="module")
def chains():
    return create_liquid(TRICLINIC_CELL, 40, CHAIN)


@pytest.fixture(scope="module")
def water():
    return cgplugin.load("water")


def attach_calculator(force_field, atoms=None):
    atoms = bead_atoms(force_field) if atoms is None else atoms
    atoms.calc = CGCalculator(force_field)
    return atoms


def compute_energy(force_field, positions, cell=None):
    return create_backend(force_field).evaluate_frame(positions, cell)[0]


@given(
    seed=st.integers(0, 999),
    count=st.integers(2, 400),
    width_fraction=st.floats(0.1, 0.499),
    pbc=st.tuples(*[st.booleans()] * 3),
)
def test_the_cell_list_matches_ase(seed, count, width_fraction, pbc):
    rng = np.random.default_rng(seed)
    cell = 12 * np.eye(3) + rng.uniform(-3, 3, (3, 3))
    positions = rng.uniform(-1, 2, (count, 3)) @ cell
    cutoff = width_fraction * compute_widths(cell).min()
    i, j = neighbor_list("ij", Atoms(["X"] * count, positions, cell=cell, pbc=pbc), cutoff)
    pairs = PairSearch(create_empty_rules(count))(positions, cell * np.array(pbc)[:, None], cutoff)
    assert pairs[:, :2].tolist() == sorted(np.column_stack([i, j])[i < j].tolist())


def test_a_bead_may_have_any_number_of_neighbors():
    positions = np.random.default_rng(0).random((700, 3))
    assert len(PairSearch(create_empty_rules(700))(positions, None, 5.0)) == 700 * 699 // 2


def test_cell_angles_that_span_no_volume_raise():
    with pytest.raises(InputError, match=r"cell angles.*\[30, 30, 90\]"):
        build_cell(np.array([10, 10, 10, 30, 30, 90]))


@pytest.mark.parametrize("molecule_count", [10, 40])  # with all pairs, and with a Verlet list
def test_energy_forces_and_stress_match_torch(molecule_count):
    model = create_liquid(TRICLINIC_CELL, molecule_count, CHAIN)
    strain = torch.zeros(3, 3, dtype=torch.float64, requires_grad=True)
    positions = torch.tensor(model.starts[:1], requires_grad=True)
    deformation, cells = torch.eye(3) + strain, torch.tensor(TRICLINIC_CELL)[None]
    expected = Energy(model)(positions @ deformation, cells @ deformation)
    expected.backward()
    energy, forces, stress = create_backend(model).evaluate_with_stress(model.starts[0], model.cell)
    assert energy == pytest.approx(expected.item(), rel=1e-5, abs=1e-4)
    assert_same_forces(forces, -positions.grad[0].numpy())
    assert_same_forces(stress, strain.grad.numpy() / compute_volume(TRICLINIC_CELL))


def test_threads_within_a_replica_give_bitwise_equal_forces():
    architecture = Architecture(64, 3, 8, 5.0)
    model = create_liquid(1.6 * TRICLINIC_CELL, 150, CHAIN, architecture=architecture)
    model.network.weights["readout.outnet.1.weight"] *= 0.05
    backends = [create_backend(model, threads=threads) for threads in (1, 3)]
    assert backends[1]._evaluation_threads == 3  # dynamics uses at least as many
    serial, parallel = (b.evaluate_with_stress(model.starts[0], model.cell) for b in backends)
    np.testing.assert_array_equal(serial[1], parallel[1])
    assert serial[0] == pytest.approx(parallel[0])
    np.testing.assert_allclose(serial[2], parallel[2], atol=1e-12)
    runs = [Replicas(model, model.starts[:1], threads=n).sample(400, 100) for n in (1, 3)]
    np.testing.assert_array_equal(*runs)


def test_a_reused_verlet_list_misses_no_pair_along_a_trajectory(water):
    frames = Replicas(water, water.starts[:1]).sample(40 * water.timestep, water.timestep)[:, 0]
    backend = create_backend(water)
    unwrapped = frames[0] + apply_minimum_image(frames - frames[0], water.cell)
    for index, positions in enumerate(unwrapped):
        forces = backend.evaluate_frame(positions)[1]
        if index % 8 == 7:
            np.testing.assert_array_equal(
                forces, create_backend(water).evaluate_frame(positions)[1]
            )


def test_stress_in_ase_matches_finite_differences(chains):
    beads = attach_calculator(chains)
    expected = calculate_numerical_stress(beads, 1e-4)
    np.testing.assert_allclose(beads.get_stress(), expected, atol=2e-3 * np.abs(expected).max())


def test_the_energy_of_a_supercell_is_extensive(chains):
    beads = attach_calculator(chains)
    energy, forces, stress = beads.get_potential_energy(), beads.get_forces(), beads.get_stress()
    beads *= (2, 1, 3)
    assert beads.get_potential_energy() == pytest.approx(6 * energy, rel=1e-5)
    assert_same_forces(beads.get_forces(), np.tile(forces, (6, 1)))
    assert_same_forces(beads.get_stress(), stress)


def test_all_cells_of_one_lattice_give_the_same_energy(chains):
    beads, rotation = attach_calculator(chains), Rotation.random(random_state=0).as_matrix()
    expected = pytest.approx(beads.get_potential_energy(), abs=1e-4)
    beads.cell = [[1, 0, 0], [3, 1, 0], [0, -2, -1]] @ TRICLINIC_CELL @ rotation
    beads.positions = beads.positions @ rotation
    assert beads.get_potential_energy() == expected
    cell, rotation = to_lower_triangular(beads.cell.array)
    assert np.linalg.det(rotation) == pytest.approx(1)
    assert compute_energy(chains, beads.positions @ rotation, cell) == expected


@pytest.mark.parametrize("open_axes", [[2], [0], [0, 1]])
def test_a_non_periodic_direction_equals_a_long_lattice_vector(chains, open_axes):
    unrestricted = replace(chains, cell=None, pressure_offset=0.0)  # a liquid's model rejects both
    slab, padded = (attach_calculator(unrestricted, bead_atoms(chains)) for _ in range(2))
    slab.pbc[open_axes], padded.cell[open_axes] = False, 9 * TRICLINIC_CELL[open_axes]
    assert slab.get_potential_energy() == pytest.approx(padded.get_potential_energy(), abs=1e-4)


def test_one_molecule_in_a_cell_may_be_wrapped(alanine):
    beads = attach_calculator(alanine)
    forces = beads.get_forces()
    beads.cell, beads.pbc = 2 * TRICLINIC_CELL, True
    beads.wrap()
    assert_same_forces(beads.get_forces(), forces)
    with pytest.raises(InputError, match="one molecule of 8 beads"):
        attach_calculator(alanine, beads * (2, 1, 1)).get_forces()


def test_a_cell_narrower_than_twice_the_cutoff_raises(chains, water):
    beads = attach_calculator(chains)
    beads.cell[0] *= 0.6
    beads.cell[1] /= 0.6
    for _ in range(2):
        with pytest.raises(InputError, match="cannot hold the cutoff of 5 Å"):
            beads.get_forces()
    with pytest.raises(InputError, match=r"cannot hold the cutoff.*more `?molecules"):
        with_molecules(water, 20)


def test_a_periodic_run_resumes_exactly_and_mdtraj_reads_its_cell(chains, tmp_path):
    model = chains.without_network()
    expected_path = run_dynamics(model, tmp_path / "a", time=3e3, seed=1).trajectory_paths[0]
    run_dynamics(model, tmp_path / "b", time=1.3e3, seed=1)
    resumed = run_dynamics(model, tmp_path / "b", time=3e3, resume=True)
    assert expected_path.read_bytes() == resumed.trajectory_paths[0].read_bytes()
    trajectory = mdtraj.load(expected_path, top=tmp_path / "a" / "topology.pdb")
    np.testing.assert_allclose(10 * trajectory.unitcell_vectors, [TRICLINIC_CELL] * 3, atol=1e-4)
    bonds = np.array(model.mapping.bonds)
    assert mdtraj.compute_distances(trajectory, bonds, periodic=False).max() < 0.25


@pytest.mark.slow
def test_water_of_another_size_keeps_its_density_structure_and_pressure(water, tmp_path):
    model = with_molecules(water, 300)
    density = 300 * 18.015 / units.mol / compute_volume(model.cell) * 1e24
    assert density == pytest.approx(0.985, abs=0.01)
    run = run_dynamics(model, tmp_path, time=25e3, save_every=100, replicas=2, seed=0)
    trajectory = mdtraj.load(run.trajectory_paths, top=tmp_path / "topology.pdb")
    trajectory = trajectory[np.arange(len(trajectory)) % 250 >= 30]
    pairs = np.column_stack(np.triu_indices(300, 1))
    radii, rdf = mdtraj.compute_rdf(trajectory[::4], pairs, (0.2, 0.8), 0.005)
    assert radii[rdf.argmax()] == pytest.approx(0.277, abs=0.006)  # TIP3P's oxygens
    assert rdf.max() == pytest.approx(2.7, abs=0.2)
    beads, pressures = attach_calculator(model), []
    for positions in trajectory.xyz:
        beads.positions = 10 * positions
        pressures.append(300 * 300 * units.kB / beads.get_volume() - beads.get_stress()[:3].mean())
    assert abs(np.mean(pressures)) < 100 * units.bar


def test_more_chains_fill_a_larger_cell_at_the_same_density(chains):
    larger = with_molecules(chains, 107)
    assert larger.mapping.types == chains.mapping.types[:4] * 107
    assert compute_volume(larger.cell) / 107 == pytest.approx(compute_volume(TRICLINIC_CELL) / 40)
    frames = Replicas(larger.without_network(), larger.starts).sample(500, 500)
    assert frames.shape == (1, 1, 428, 3)


def test_the_neighbor_list_is_rebuilt_after_non_finite_positions(chains):
    backend, positions = create_backend(chains), chains.starts[0].copy()
    positions[:4] = np.nan
    assert np.isnan(backend.evaluate_frame(positions)[0])
    assert backend.evaluate_frame(chains.starts[0])[0] == compute_energy(chains, chains.starts[0])


def test_starts_keep_their_structure_when_a_barostat_scales_a_dodecahedron():
    """Its last vector is sheared by exactly half of the first, so rounding can go either way."""
    cell = 20 * np.array([[1, 0, 0], [0, 1, 0], [0.5, 0.5, 0.5**0.5]])
    model, rotation = create_liquid(cell, 64), Rotation.random(random_state=0).as_matrix()
    scales = np.random.default_rng(0).normal(1, 1e-3, (8, 1, 1))
    cells = (scales * cell @ rotation).astype(np.float32)
    cells[5, 2] -= cells[5, 0]
    data = Dataset(
        model.mapping, 300.0, scales * model.starts[0] @ rotation, None, None, np.ones(8)
    )
    split = DatasetSplit(replace(data, cells=cells), data)
    starts = split.sample_starts(data.weights, 8, np.random.default_rng(0))
    energies = create_backend(split.adapt_force_field(model)).evaluate(starts)[0]
    np.testing.assert_allclose(energies, compute_energy(model, model.starts[0]), atol=0.1)


@pytest.mark.parametrize(
    "cell", [None, [[30, 0, 0], [9, 25, 0], [-7, 4, 13]], np.diag([90, 11, 20])]
)
def test_the_torch_cell_list_matches_ase(cell):
    positions, is_periodic = np.random.default_rng(0).uniform(-20, 20, (450, 3)), cell is not None
    cell = np.array(cell if is_periodic else np.eye(3), float)
    first, second = primitive_neighbor_list("ij", [is_periodic] * 3, cell, positions, 5.0)
    cells = torch.tensor(cell)[None] if is_periodic else None
    pairs = find_pairs_within_cutoff(torch.tensor(positions)[None], cells, 5.0).T.tolist()
    assert sorted(pairs) == sorted([i, j] for i, j in zip(first, second, strict=True) if i < j)
