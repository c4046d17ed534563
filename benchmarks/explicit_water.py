"""Train on published frames of alanine dipeptide in water, and score the φ/ψ surface.

python benchmarks/explicit_water.py cgnet_6bead.npz phi_psi_explicit.npz DIR [--without-forces]
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from cgplugin.cli.display import progress_display
from cgplugin.dynamics.run import run_dynamics
from cgplugin.numerics.geometry import compute_dihedrals
from cgplugin.numerics.statistics import compute_angle_histogram, compute_js_divergence
from cgplugin.training.force_field import train
from cgplugin.workflows.mapping import map_trajectories

PHI_PSI = np.array([[0, 1, 2, 4], [1, 2, 4, 5]])
frames, table, output_directory = (
    sys.argv[1],
    np.load(sys.argv[2])["probability"],
    Path(sys.argv[3]),
)


def compute_surface(chunks):
    return sum(
        compute_angle_histogram(compute_dihedrals(positions, PHI_PSI), None) for positions in chunks
    )


with progress_display() as progress:
    options = {"beads": "atoms", "units": "angstrom,kcal/mol", "temperature": 300}
    data = map_trajectories(
        frames, [frames], output_directory / "data.safetensors", overwrite=True, **options
    )
    if "--without-forces" in sys.argv:
        data = replace(data, forces=None)
    model = train(data, output_directory / "model.safetensors", resume=True, progress=progress)
    run = run_dynamics(
        model, output_directory / "run", time=10e6, seed=0, resume=True, progress=progress
    )
model_surface = compute_surface(
    chunk for replica in range(len(run.trajectory_paths)) for chunk in run.chunks(replica)
)
for name, surface in (("data", compute_surface([data.positions])), ("model", model_surface)):
    divergence = compute_js_divergence(surface, table)
    print(f"JS of the {name}'s {surface.sum():,.0f} frames from the table: {divergence:.4f}")
