"""Run coarse-grained alanine dipeptide in OpenMM, and write beads.pdb and beads.dcd."""

import sys

from openmm import app

import cgplugin
from cgplugin.openmm import create_simulation

simulation = create_simulation(cgplugin.load("alanine-dipeptide"))
positions = simulation.context.getState(positions=True).getPositions()
app.PDBFile.writeFile(simulation.topology, positions, "beads.pdb")
simulation.reporters += [
    app.DCDReporter("beads.dcd", 100),
    app.StateDataReporter(sys.stdout, 2000, time=True, potentialEnergy=True, speed=True),
]
simulation.step(10_000)
