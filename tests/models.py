"""Small force fields with analytic properties, and other helpers for several test modules."""

import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from cgplugin.cg.dataset import Dataset
from cgplugin.cg.forcefield import ForceField, Network
from cgplugin.cg.mapping import Mapping
from cgplugin.cg.model import NetworkEnergy
from cgplugin.cg.prior import INTERVAL_COUNT, Terms, tabulate_periodic
from cgplugin.cg.screening import ScreenedCoulomb
from cgplugin.dynamics.langevin import Replicas
from cgplugin.dynamics.starts import start_positions
from cgplugin.engine import create_backend
from cgplugin.molecule import Molecule
from cgplugin.nn.architecture import Architecture
from cgplugin.numerics.splines import tabulate_with_harmonic_extrapolation
from cgplugin.training.priors.bonded import fit_prior
from cgplugin.units import BOLTZMANN

KT = BOLTZMANN * 300
STIFFNESS, LENGTH = 10.0, 3.0  # eV/Å², Å
TRICLINIC_CELL = np.array([[15.0, 0, 0], [4, 14, 0], [-5, 3, 16]])
CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
)


def create_chain_mapping(numbers):
    """Return a linear molecule with one bead per atom, typed by element."""
    count = len(numbers)
    bonds = tuple((i, i + 1) for i in range(count - 1))
    molecule = Molecule(tuple(numbers), ("X",) * count, (0,) * count, ("UNK",) * count, bonds)
    return Mapping.from_composition(molecule, [[i] for i in range(count)], [0] * count)


def create_harmonic_chain():
    """Return a force field of three beads with unequal masses and two harmonic bonds."""
    mapping = create_chain_mapping([6, 16, 8])
    table = tabulate_with_harmonic_extrapolation(
        lambda r: STIFFNESS / 2 * (r - LENGTH) ** 2, 2.95, 3.05, INTERVAL_COUNT, (STIFFNESS,) * 2
    )
    prior = {"bonds": Terms.from_tables(np.array(mapping.bonds), [table] * 2)}
    start = LENGTH * np.array([[[0, 0, 0], [1, 0, 0], [1, 1, 0]]], float)
    return ForceField(mapping, prior, None, 300.0, 5.0, start)


def compute_bond_temperature(positions):
    """Return the harmonic chain's temperature by equipartition, for `positions` (..., 3, 3)."""
    lengths = np.linalg.norm(np.diff(positions, axis=-2), axis=-1)
    return STIFFNESS * lengths.var() / BOLTZMANN


def add_random_network(force_field, architecture, seed=0):
    """Return a copy with a random network. Its biases are non-zero, so that they are tested too."""
    weights = NetworkEnergy(force_field.mapping, architecture, seed).to_network().weights
    rng = np.random.default_rng(seed)
    for name, array in weights.items():
        if name.endswith("bias"):
            array += rng.normal(0, 0.1, array.shape)
    return replace(force_field, network=Network(architecture, weights))


def create_network_only(numbers, architecture, seed=0):
    """Return a random network without a prior, with five random start structures."""
    edge = 2 * len(numbers) ** 0.33
    positions = np.random.default_rng(seed).uniform(0, edge, (5, len(numbers), 3))
    force_field = ForceField(create_chain_mapping(numbers), {}, None, 300.0, 1.0, positions)
    return add_random_network(force_field, architecture, seed)


def add_bead_charges(force_field):
    charges = np.linspace(-1, 1, len(force_field.mapping))
    return replace(force_field, electrostatics=ScreenedCoulomb(charges, 10, 0.1))


def assert_same_forces(forces, expected):
    assert np.abs(forces - expected).max() < 1e-4 * np.abs(expected).max()


def build_command(*arguments):
    return [sys.executable, "-m", "cgplugin", *map(str, arguments)]


def start_command(*arguments):
    """Start a command in the background. It receives SIGINT even if this process ignores it."""
    return subprocess.Popen(
        build_command(*arguments),
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def run_cli_process(*arguments, **options):
    return subprocess.run(build_command(*arguments), capture_output=True, text=True, **options)


class InterruptAt:
    """A progress callback that raises KeyboardInterrupt once `task` is past `fraction`."""

    def __init__(self, task, fraction):
        self.task, self.fraction = task, fraction

    def __call__(self, task, done, total, note=""):
        if task == self.task and done > self.fraction * total:
            raise KeyboardInterrupt


def create_liquid(cell, count, molecule=None, seed=0, architecture=None):
    """Return molecules on a perturbed grid, with a fitted prior, repulsion and a random network."""
    molecule, rng = molecule or create_chain_mapping([8]), np.random.default_rng(seed)
    side, size = int(np.ceil(count ** (1 / 3))), len(molecule)
    sites = rng.permutation(np.indices((side,) * 3).reshape(3, -1).T)[:count] / side @ cell
    shape = 1.5 * np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [1, 1, 1]])[:size]
    frames = sites[:, None] + shape + rng.normal(0, 0.1, (40, count, size, 3))
    mapping, frames = Mapping.concatenate([molecule] * count), frames.reshape(40, -1, 3)
    data = Dataset(mapping, 300.0, frames, None, None, np.ones(40))
    pairs = np.column_stack(np.triu_indices(len(mapping.type_names)))
    repulsion = tabulate_with_harmonic_extrapolation(
        lambda r: 0.1 * np.minimum(r - 3.5, 0) ** 2, 1, 4, INTERVAL_COUNT, (0.2, 0)
    )
    nonbonded = Terms.from_tables(pairs, [repulsion] * len(pairs))
    model = ForceField(mapping, fit_prior(data), None, 300.0, 2.0, frames[:4], nonbonded=nonbonded)
    model = replace(
        model, cell=np.array(cell, float), has_intermolecular_terms=True, pressure_offset=1e-3
    )
    return add_random_network(model, architecture or Architecture(16, 2, 8, 5.0), seed)


def sample_dataset(model, time, seed=0):
    """Return a data set of frames sampled from `model`, with its exact energies and forces."""
    frames = Replicas(model, start_positions(model, 200), seed=seed).sample(time, 500)[10:]
    positions = frames.swapaxes(0, 1).reshape(-1, *frames.shape[2:])
    energies, forces = create_backend(model).evaluate(positions)
    return Dataset(model.mapping, 300.0, positions, forces, energies, np.ones(len(positions)))


COSINES = {"ALA": 0.0, "GLY": -0.5, "VAL": -0.25}


def tabulate_harmonic(center, stiffness):
    return tabulate_with_harmonic_extrapolation(
        lambda x: stiffness / 2 * (x - center) ** 2,
        center - 1,
        center + 1,
        INTERVAL_COUNT,
        (stiffness,) * 2,
    )


def create_peptide(sequence):
    """Return a Cα chain whose angles depend on the middle residue, with torsions near +90°."""
    names, count = tuple(sequence.split()), len(sequence.split())
    atoms = Molecule(
        (6,) * count,
        ("CA",) * count,
        tuple(range(count)),
        names,
        create_chain_mapping([6] * count).bonds,
    )
    mapping = Mapping(atoms, tuple((n,) for n in range(count)), names, "ca")
    rows = {size: np.arange(count - size + 1)[:, None] + np.arange(size) for size in (2, 3, 4)}
    torsion_table = tabulate_periodic(lambda angle: -KT * np.sin(angle))
    prior = {
        "bonds": Terms.from_tables(rows[2], [tabulate_harmonic(3.8, 3)] * (count - 1)),
        "angles": Terms.from_tables(
            rows[3], [tabulate_harmonic(COSINES[n], 3) for n in names[1:-1]]
        ),
        "torsions": Terms.from_tables(rows[4], [torsion_table] * (count - 3)),
    }
    zigzag = np.array([[[3.0 * n, 2.3 * (n % 2), 0] for n in range(count)]])
    return ForceField(mapping, prior, None, 300.0, 10.0, zigzag)
