"""Bundled water in a larger box for 1 ns, against the reference of force_fields/water/recipe.py.

python benchmarks/water.py work/water
"""

import sys
from pathlib import Path

import numpy as np
import openmm

from cgplugin.cg.dataset import Dataset
from cgplugin.cli.display import progress_display
from cgplugin.dynamics.boxes import with_molecules
from cgplugin.dynamics.run import run_dynamics
from cgplugin.numerics import cells
from cgplugin.openmm import create_simulation
from cgplugin.reports.comparison import summarize_comparison
from cgplugin.workflows.compare import compare

output_directory, model = Path(sys.argv[1]), with_molecules("water", 1_000)
data = output_directory / "data.safetensors"
with progress_display() as progress:
    run = run_dynamics(
        model, output_directory / "larger", time=1e6, seed=0, resume=True, progress=progress
    )
    comparison = compare(data, run.directory, run.directory / "report.html", overwrite=True)
print(*summarize_comparison(comparison), f"{run.ns_per_day:,.0f} ns/day", sep="\n")

simulation, volumes = create_simulation(model, seed=0), []
simulation.system.addForce(openmm.MonteCarloBarostat(1, 300, 10))
simulation.context.reinitialize(preserveState=True)
for _ in range(600):
    simulation.step(50)
    volumes.append(1000 * simulation.context.getState().getPeriodicBoxVolume()._value)
reference = Dataset.load(data)
for name, mapping, cell_volumes in (
    ("Model", model.mapping, np.array(volumes[50:])),
    ("Reference", reference.mapping, cells.compute_volume(reference.cells)),
):
    density = mapping.masses.sum() / cell_volumes.mean() * 1.66054
    compressibility = cell_volumes.var() / cell_volumes.mean() / (1.380649e2 * 300)
    print(f"{name} at 1 bar: {density:.4f} g/cm³, compressibility {compressibility:.1e} per bar")
