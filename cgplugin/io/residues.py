"""Repair of the residues of a topology file."""

import re
from collections.abc import Hashable, Sequence
from itertools import groupby

import numpy as np
from ase.data import atomic_numbers

_WATER_NAMES = ("HOH", "SOL", "WAT", "H2O")


def index_residues(
    keys: Sequence[Hashable], names: Sequence[str], residue_names: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return each atom's residue index, and the index of its copy among those that share a key.

    Consecutive atoms with equal `keys` form a residue, unless they repeat one list of `names`, as
    molecules with one residue number do. Bare element symbols also repeat within a molecule.
    """
    residues: list[int] = []
    copies: list[int] = []
    for _, run in groupby(keys):
        start, size = len(residues), len(list(run))
        block, period = list(names[start : start + size]), size
        if block[0] in block[1:]:
            period = block.index(block[0], 1)
            label = re.sub("[^A-Z]", "", block[0].upper())
            is_ion = period == 1 and label == re.sub("[^A-Z]", "", residue_names[start].upper())
            is_named = period > 1 and not all(
                n.capitalize() in atomic_numbers for n in block[:period]
            )
            is_molecule = is_ion or is_named or residue_names[start] in _WATER_NAMES
            if not (is_molecule and block == block[:period] * (size // period)):
                period = size
        first = residues[-1] + 1 if residues else 0
        copies += [index // period for index in range(size)]
        residues += [first + copy for copy in copies[start:]]
    return np.array(residues, int), np.array(copies, int)
