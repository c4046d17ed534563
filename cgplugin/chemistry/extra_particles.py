"""Particles of an all-atom system that are not atoms: virtual sites, Drude particles, dummies."""

import re

import numpy as np

from cgplugin.molecule import Molecule

DUMMY_MASS_NAME = re.compile(r"M[CN][A-Z\d]*\d|MW[12]")  # GROMACS's, for virtual hydrogens
SITE_NAME = re.compile(rf"(M|MW|OM|MN|MC[A-Z]|DUM|VS)\d*|(EP|LP)\w*|{DUMMY_MASS_NAME.pattern}")
MIN_ATOM_MASS = 0.9  # Da; Drude particles are lighter


def find_extra_particles(molecule: Molecule) -> np.ndarray:
    """Return which particles (N,) of an all-atom system are virtual sites or auxiliary masses."""
    is_extra = np.zeros(len(molecule), bool)
    if 1 in molecule.numbers:
        masses = molecule.explicit_masses
        for index in np.flatnonzero(np.array(molecule.numbers) == 0):
            is_extra[index] = (
                masses[index] < MIN_ATOM_MASS
                if masses
                else bool(SITE_NAME.fullmatch(molecule.names[index]))
            )
        is_extra[find_auxiliary_particles(molecule)[0]] = True
    return is_extra


def find_auxiliary_particles(molecule: Molecule) -> np.ndarray:
    """Return the indices (2, P) of Drude particles and dummy masses, and of their parent atoms.

    Unlike virtual sites, these have forces that the engine does not distribute to any atom.
    """
    numbers, names, masses = np.array(molecule.numbers), molecule.names, molecule.explicit_masses
    heavy_atoms, pairs = np.flatnonzero(numbers > 1), []
    particles = [
        index
        for index in np.flatnonzero(numbers == 0).tolist()
        if (masses[index] if masses else re.match("D|M[CN]|MW[12]", names[index]))
    ]
    if not (particles and len(heavy_atoms) and 1 in numbers):
        return np.empty((2, 0), int)
    bonded = {i: j for b in molecule.bonds for i, j in (b, b[::-1]) if numbers[j] > 1}
    named = {(molecule.residues[atom], names[atom]): atom for atom in heavy_atoms.tolist()}
    for index in particles:
        name, rank = names[index], int(np.searchsorted(heavy_atoms, index))
        is_drude = masses[index] < MIN_ATOM_MASS if masses else name.startswith("D")
        if is_drude:  # by convention, it follows its parent
            parent = bonded.get(index, named.get((molecule.residues[index], name[1:])))
            if parent is not None or masses:
                pairs.append((index, heavy_atoms[rank - 1] if parent is None else parent))
        elif DUMMY_MASS_NAME.fullmatch(name):
            pairs.append((index, heavy_atoms[min(rank, len(heavy_atoms) - 1)]))  # it precedes it
    return np.array(pairs, int).reshape(-1, 2).T
