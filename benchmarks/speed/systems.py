"""Coarse-grained systems by name: "paper 8", "bundled 3000". Eight beads are alanine dipeptide."""

from dataclasses import replace

import numpy as np

import cgplugin
from cgplugin.cg.dataset import Dataset
from cgplugin.dynamics.boxes import with_molecules
from cgplugin.dynamics.langevin import Replicas
from cgplugin.dynamics.starts import start_positions
from cgplugin.engine import create_backend
from cgplugin.training.settings import PRESETS


def create_force_field(name):
    """Return the named model. Untrained networks get small output weights, to remain stable."""
    preset, bead_count = name.split()
    model = (
        cgplugin.load("alanine-dipeptide")
        if bead_count == "8"
        else with_molecules("water", int(bead_count))
    )
    if preset == "bundled":
        return model
    from cgplugin.cg.model import NetworkEnergy

    network = NetworkEnergy(model.mapping, PRESETS[preset].architecture).to_network()
    network.weights["readout.outnet.1.weight"] *= 0.01
    return replace(model, network=network)


def sample_dataset(model, frame_count):
    replica_count = 1 if model.cell is not None else min(frame_count, 50)
    interval, run = 20 * model.timestep, Replicas(model, start_positions(model, replica_count))
    positions = np.concatenate(
        run.sample(-(-frame_count // replica_count) * interval, interval).swapaxes(0, 1)
    )
    energies, forces = create_backend(model).evaluate(positions := positions[:frame_count])
    cells = None if model.cell is None else np.tile(model.cell, (frame_count, 1, 1))
    labels = forces.astype(np.float32), energies, np.ones(frame_count)
    return Dataset(model.mapping, model.temperature, positions, *labels, cells=cells)
