"""The equilibrium population of alanine dipeptide's rare basin, 0 < φ < 2.2, in a model.

python benchmarks/population.py MODEL DATA

A plain run enters that basin about once in 40 ns, so even microseconds give a rough estimate. This
run lowers the barriers of DATA, starts with the basin empty, and is reweighted.
"""

import sys
from dataclasses import replace

import numpy as np

import cgplugin
from cgplugin.cg.dataset import Dataset
from cgplugin.dynamics.langevin import Replicas
from cgplugin.engine import create_backend
from cgplugin.numerics.geometry import compute_dihedrals
from cgplugin.training.priors.bonded import fit_prior
from cgplugin.units import compute_thermal_energy

model = cgplugin.load(sys.argv[1])
phi, kt = model.mapping.backbone_dihedrals()["ALA2"][:1], compute_thermal_energy(model.temperature)
torsions = fit_prior(Dataset.load(sys.argv[2]).subsample(100_000))["torsions"]
bias_terms = {"lowering": replace(torsions, coefficients=-0.75 * torsions.coefficients)}
starts = model.starts[compute_dihedrals(model.starts, phi)[:, 0] < 0][:48]
frames = Replicas(replace(model, prior=model.prior | bias_terms), starts).sample(4e6, 1000)[400:]

bias = create_backend(replace(model, prior=bias_terms, network=None))
populations = []
for group in np.split(frames, 8, axis=1):
    positions = group.reshape(-1, *starts.shape[1:])
    weights = np.exp(bias.evaluate(positions)[0] / kt)
    populations.append(
        np.average(abs(compute_dihedrals(positions, phi)[:, 0] - 1.1) < 1.1, weights=weights)
    )
print(f"{np.mean(populations):.2%} ± {np.std(populations, ddof=1) / np.sqrt(len(populations)):.2%}")
