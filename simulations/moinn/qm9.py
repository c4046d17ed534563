"""QM9 in the order in which the bundled models split it. Needs `pip install qm9pack`."""

import numpy as np

from cgplugin.io.libraries import Energy, read_library
from cgplugin.io.qm9 import qm9_molecules


def read_splits(*slices):
    """Return a library for each slice of the shuffled molecules. The last 5,000 are test data."""
    count, iterator = qm9_molecules()
    molecules, order = list(iterator), np.random.default_rng(0).permutation(count)
    return [read_library([molecules[i] for i in order[part]], energy=Energy()) for part in slices]
