"""Relax coarse-grained alanine dipeptide in ASE, then run Langevin dynamics."""

from ase import units
from ase.md.langevin import Langevin
from ase.optimize import BFGS

import cgplugin
from cgplugin.ase import CGCalculator, bead_atoms

force_field = cgplugin.load("alanine-dipeptide")
beads = bead_atoms(force_field)
beads.calc = CGCalculator(force_field)
BFGS(beads, logfile=None).run(fmax=0.01)

# This integrator needs a shorter time step than the model's. With few beads, fixcm=True would
# raise the temperature.
dynamics = Langevin(
    beads,
    timestep=2 * units.fs,
    temperature_K=force_field.temperature,
    friction=0.001 / units.fs,
    fixcm=False,
)
for picosecond in range(1, 6):
    dynamics.run(500)
    print(f"{picosecond} ps: φ = {(beads.get_dihedral(1, 2, 3, 5) + 180) % 360 - 180:.0f}°")
