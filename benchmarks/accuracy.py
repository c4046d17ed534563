"""Score a run of alanine dipeptide against an independent φ/ψ table.

python benchmarks/accuracy.py RUN_DIRECTORY phi_psi_obc.npz [PICTURE.png]
"""

import sys

import numpy as np

from cgplugin.dynamics.run import open_run
from cgplugin.numerics.geometry import compute_dihedrals
from cgplugin.reports.ensemble import Coordinates, Ensemble, surface_scores
from cgplugin.reports.plots import plot_free_energy_maps
from cgplugin.units import format_time

run, table = open_run(sys.argv[1]), np.load(sys.argv[2])["beads"]
model = run.force_field
ensemble, transition_count, impropers = Ensemble(Coordinates.of(model, model.starts)), 0, []
for replica in range(len(run.trajectory_paths)):
    positions = np.concatenate(list(run.chunks(replica)))
    ensemble.add(positions, replica % 2)
    impropers.append(np.degrees(compute_dihedrals(positions, model.prior["impropers"].beads)))
    phi = compute_dihedrals(positions, model.mapping.backbone_dihedrals()["ALA2"])[:, 0]
    is_rare, is_main = abs(phi - 1.1) < 0.4, abs(phi + 1.9) < 0.9
    transition_count += np.count_nonzero(np.diff(is_rare[is_rare | is_main]))

print(f"{len(run.trajectory_paths)} × {format_time(run.time)} in {run.wall_seconds:.0f} s")
print(f"{run.ns_per_day:,.0f} ns/day; {ensemble.frames:,} frames")
print(f"{ensemble.mirrored} mirrored, {ensemble.broken} with a broken bond")
print(f"the improper at Cα spans {np.min(impropers):.1f}° to {np.max(impropers):.1f}°")
print(f"{transition_count} transitions to or from the rare basin")
print(f"sampling noise: {ensemble.noise('ALA2'):.4f}")
surface, table = ensemble.surface("ALA2"), table / table.sum()
for (name, value), expected in zip(
    surface_scores(surface, table).items(), surface_scores(table, table).values(), strict=True
):
    print(f"{name}: {value:.4f} (table {expected:.4f})")
if len(sys.argv) > 3:
    plot_free_energy_maps({"All-atom": table, "Coarse-grained": surface}).savefig(
        sys.argv[3], dpi=90
    )
