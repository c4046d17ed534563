"""S5.2: SchNet's error in U0 after training on subsets of 10,000 QM9 molecules.

About half an hour of one core. Run it again to resume.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from qm9 import read_splits

from cgplugin.io.libraries import Library
from cgplugin.moinn.model import MoINN
from cgplugin.moinn.selection import METHODS, choose
from cgplugin.nn.architecture import Architecture
from cgplugin.training.loop import Schedule
from cgplugin.training.moinn import train_features
from cgplugin.units import HARTREE
from cgplugin.workflows.selection import fingerprints_of

EPOCHS = {100: 200, 300: 100, 1_000: 50}  # by the size of the subset
# QM9's energies of the free atoms, in hartree.
ATOM_ENERGIES = {1: -0.500273, 6: -37.846772, 7: -54.583861, 8: -75.064579, 9: -99.718730}
SEED_COUNT, POOL_SIZE, VALIDATION_SIZE = 3, 10_000, 100

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output_directory", type=Path)
parser.add_argument("--model", default="moinn-qm9-end-to-end")
parser.add_argument("--methods", nargs="+", default=METHODS)
options = parser.parse_args()
options.output_directory.mkdir(parents=True, exist_ok=True)
pools, test = read_splits(slice(SEED_COUNT * POOL_SIZE + VALIDATION_SIZE), slice(-5_000, None))
library = Library(pools.entries + test.entries)
molecules = library.molecules()
# Atomization energies. Otherwise, an element that a subset lacks gives errors of thousands of eV.
energies = np.array(
    [e.energy - HARTREE * sum(map(ATOM_ENERGIES.get, e.numbers)) for e in library.entries]
)
fingerprints = fingerprints_of(pools, MoINN.load(options.model))
validation, test_indices = (
    np.arange(SEED_COUNT * POOL_SIZE, len(pools)),
    np.arange(len(pools), len(library)),
)


def compute_test_error(method, count, seed):
    """Return the test MAE in eV. Each seed has a separate pool, which all methods use."""
    path = options.output_directory / f"{options.model}-{method}-{count}-{seed}.txt"
    if not path.exists():
        pool = np.arange(seed * POOL_SIZE, (seed + 1) * POOL_SIZE)
        training = pool[choose(fingerprints[pool], count, method, seed)]
        model = MoINN([1, 6, 7, 8, 9], Architecture(32, 3, 20, 4.0), seed=seed)
        schedule = Schedule(EPOCHS[count], 20, 5e-3, patience=EPOCHS[count])
        fit = train_features(model, molecules, energies, training, validation, schedule, seed=seed)
        path.write_text(str(fit.mean_absolute_error(test_indices)))
    return float(path.read_text())


figure, axes = plt.subplots(figsize=(5.5, 4), layout="constrained")
for method in options.methods:
    errors = np.array(
        [[compute_test_error(method, n, seed) for seed in range(SEED_COUNT)] for n in EPOCHS]
    )
    means, standard_errors = errors.mean(1), errors.std(1, ddof=1) / np.sqrt(SEED_COUNT)
    columns = (
        f"{n}: {m:.3f} ± {d:.3f}" for n, m, d in zip(EPOCHS, means, standard_errors, strict=True)
    )
    print(f"{method:15}", *columns, sep="   ", flush=True)
    axes.errorbar(list(EPOCHS), means, standard_errors, marker="o", capsize=3, label=method)
axes.set(xscale="log", xlabel="training molecules", ylabel="test MAE (eV)", ylim=(0, None))
axes.legend()
figure.savefig(options.output_directory / "selection.png", dpi=90)
print(f"Wrote {options.output_directory / 'selection.png'}")
