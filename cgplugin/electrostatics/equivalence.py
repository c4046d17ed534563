"""Classes of topologically equivalent atoms, and averages over them."""

from collections.abc import Sequence

import numpy as np

from cgplugin.chemistry.structure import Structure
from cgplugin.multipoles.moments import Multipoles
from cgplugin.numerics.graphs import compute_symmetry_classes


def find_equivalent_atoms(structure: Structure) -> np.ndarray:
    """Return each atom's class (N,). Bond orders are ignored, so resonance partners share one."""
    species = [
        f"{structure.format_fragment_formula(fragment)} {charge}"
        for fragment, charge in enumerate(structure.fragment_charges)
    ]
    species_indices = np.unique(species, return_inverse=True)[1][structure.fragments]
    labels = 119 * species_indices + structure.numbers
    return compute_symmetry_classes(labels, structure.bonds.T.tolist())


def average_by_class(values: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return, for each class, the mean of the rows of `values` that belong to it."""
    sums = np.zeros((classes.max() + 1, *values.shape[1:]))
    np.add.at(sums, classes, values)
    return (sums.T / np.bincount(classes)).T


def average_charges(conformers: Sequence[Multipoles], classes: np.ndarray) -> np.ndarray:
    """Return each class's charge in e, averaged over its atoms and over `conformers`."""
    return average_by_class(np.mean([c.charges for c in conformers], axis=0), classes)
