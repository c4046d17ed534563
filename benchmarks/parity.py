"""The largest force difference between routes, relative to the frame's largest force.

Run it in the TorchForce environment: .envs/torchforce/bin/python benchmarks/parity.py
"""

from dataclasses import replace

import numpy as np
import torch
from openmm import unit

import cgplugin
from cgplugin.ase import CGCalculator, bead_atoms
from cgplugin.cg.model import Energy, NetworkEnergy, compute_energies_and_forces
from cgplugin.engine import create_backend
from cgplugin.openmm import create_simulation
from cgplugin.training.settings import PRESETS
from cgplugin.units import KJ_PER_MOL


def compute_openmm_forces(model, force, frames):
    context = create_simulation(model, force).context
    for positions in frames:
        context.setPositions(positions * unit.angstrom)
        forces = context.getState(forces=True).getForces(asNumpy=True)
        yield forces.value_in_unit(unit.kilojoule_per_mole / unit.angstrom) * KJ_PER_MOL


def compute_ase_forces(model, frames):
    beads = bead_atoms(model)
    beads.calc = CGCalculator(model)
    for beads.positions in frames:
        yield beads.get_forces()


def format_max_error(forces, expected):
    errors = np.abs(np.subtract(list(forces), expected)).max((1, 2))
    return f"{(errors / np.abs(expected).max((1, 2))).max():.0e}"


bundled = cgplugin.load("alanine-dipeptide")
network = NetworkEnergy(bundled.mapping, PRESETS["paper"].architecture).to_network()
frames = bundled.starts[:500].astype(float)
print("| Model | Engine against torch | OpenMM against ASE | TorchForce against ASE |")
print("|---|---|---|---|")
for name, model in {
    "Bundled": bundled,
    "Paper size, untrained, no prior": replace(bundled, prior={}, network=network),
}.items():
    exact = compute_energies_and_forces(Energy(model), torch.tensor(frames))[1].numpy()
    ase = list(compute_ase_forces(model, frames))
    routes = (
        format_max_error(compute_openmm_forces(model, force, frames), ase)
        for force in ("python", "torch")
    )
    backend_error = format_max_error(create_backend(model).evaluate(frames)[1], exact)
    print(f"| {name} | {backend_error} | {' | '.join(routes)} |")
