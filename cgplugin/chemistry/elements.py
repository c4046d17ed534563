"""Determination of elements from all the evidence in a file. Number 0 means unknown."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from itertools import product

import numpy as np
from ase.data import atomic_numbers, chemical_symbols, covalent_radii

from cgplugin.chemistry.bonding import has_placeholder_coordinates
from cgplugin.chemistry.extra_particles import SITE_NAME
from cgplugin.chemistry.masses import Candidates, assign_by_mass
from cgplugin.errors import InputError
from cgplugin.molecule import Molecule
from cgplugin.numerics import cells

_ION_SYMBOLS = {"SOD": "Na", "CLA": "Cl", "POT": "K", "CAL": "Ca", "LIT": "Li", "RUB": "Rb"}
_ION_SYMBOLS |= {"CES": "Cs", "BAR": "Ba", "CAD": "Cd", "IOD": "I"}
# The symbols that may start the name of an atom within a molecule.
_NAME_PREFIXES = {
    symbol: atomic_numbers[symbol]
    for symbols in (
        "H B C N O F P S K I Li Na Mg Al Si Cl Ca Ti Cr Mn Fe Co Ni Cu Zn As Se Br Mo Ru Rh Pd",
        "Ag Cd Sn Te Ir Pt Au Hg",
    )
    for symbol in symbols.split()
}
_PREFERRED_PREFIXES = ("Cl", "Br", "Fe", "Se", "Si")  # over their first letters
_BEAD_PREFIXES = (5, 19, 53)  # B, K and I, which are more often beads if there is no hydrogen
_MAX_SITE_DISTANCE = 0.8  # Å; a particle this close to an atom is not an atom
_MAX_NEIGHBOR_DISTANCE = 2.4  # Å, of the bonds that distinguish light from heavy elements


def parse_element(text: str) -> int:
    """Return the atomic number of a symbol in any case, a label such as C12, or a number."""
    text = text.strip()
    if text.isdecimal() and int(text) < len(chemical_symbols):
        return int(text)
    symbol = text.rstrip("0123456789").capitalize()
    if symbol not in atomic_numbers and symbol != "D":
        raise InputError(f"{text!r} is not an element")
    return atomic_numbers.get(symbol, 1)


def assign_elements(
    molecule: Molecule,
    symbols: Sequence[str] = (),
    types: Sequence[str] = (),
    positions: np.ndarray | None = None,
    cell: np.ndarray | None = None,
) -> Molecule:
    """Return `molecule` with the atomic numbers that its file implies, and any masses restored.

    `symbols` is the file's element column, in which "EP" marks a particle that is not an atom, and
    `types` are force-field types. Names, residues, masses, bonds, and the distances in `positions`
    (N, 3) in Å determine the remaining elements. Repartitioned mass returns to the heavy atoms,
    and united atoms keep the mass of their implicit hydrogens. Particles without hydrogens are
    beads, whose masses match elements only by chance. Conflicting evidence raises `InputError`.
    """
    column = list(map(cache(_parse_element_column), symbols)) or [0] * len(molecule)
    specified, is_extra = np.maximum(column, 0), np.array(column) < 0
    candidates = _list_name_candidates(molecule)
    if molecule.explicit_masses:
        by_type = list(map(_parse_label, types)) or [()] * len(molecule)
        return assign_by_mass(molecule, specified, candidates, by_type)
    guessed = np.array([c[0] if c else 0 for c in candidates]) * ~is_extra
    numbers = np.where(specified, specified, guessed)
    if 1 not in numbers and not (numbers.all() and not np.isin(guessed, _BEAD_PREFIXES).any()):
        numbers = specified
    if positions is not None and numbers.any():
        numbers = _refine_by_distance(molecule, numbers, specified, candidates, positions, cell)
    return replace(molecule, numbers=tuple((numbers * ~is_extra).tolist()))


def _parse_element_column(symbol: str) -> int:
    symbol = symbol.strip().capitalize()
    return {"D": 1, "Ep": -1}.get(symbol, atomic_numbers.get(symbol, 0))


@lru_cache(4096)
def _parse_label(label: str) -> tuple[int, ...]:
    """Return the elements that a name or type within a molecule may denote, the likeliest first."""
    letters = re.sub("[^A-Za-z].*", "", label.lstrip("0123456789"))
    first, second = letters[:1].upper(), letters[:2].capitalize()
    if SITE_NAME.fullmatch(label) and not label.startswith("OM"):
        return ()
    if first not in _NAME_PREFIXES and len(letters) > 2:  # such as the bead ALA
        return ()
    prefers_second = second in _PREFERRED_PREFIXES or letters[:2] == second
    prefixes = dict.fromkeys((second, first) if prefers_second else (first, second))
    return tuple(_NAME_PREFIXES[prefix] for prefix in prefixes if prefix in _NAME_PREFIXES)


def _list_name_candidates(molecule: Molecule) -> Candidates:
    @cache
    def parse_name(name: str, residue_name: str, is_alone: bool) -> tuple[int, ...]:
        letters, residue = (re.sub("[^A-Z]", "", text.upper()) for text in (name, residue_name))
        symbol = _ION_SYMBOLS.get(letters, letters.capitalize())
        if letters == "CA" and not residue.startswith(("CA", "ION")):  # as in a Cα trace
            return (6, 20)
        if (is_alone or letters == residue) and len(letters) > 1 and symbol in atomic_numbers:
            return (atomic_numbers[symbol], *_parse_label(name)[-1:] * (letters != residue))
        if letters in _ION_SYMBOLS and atomic_numbers[symbol] not in _parse_label(name):
            return (*_parse_label(name)[:1], atomic_numbers[symbol])  # in a file without residues
        is_residue_bead = is_alone and letters == residue and len(letters) > 2  # such as HIS
        return () if is_residue_bead else _parse_label(name)

    residues = np.array(molecule.residues)
    is_alone = (np.bincount(residues)[residues] == 1).tolist()
    return list(map(parse_name, molecule.names, molecule.residue_names, is_alone))


def _refine_by_distance(
    molecule: Molecule,
    numbers: np.ndarray,
    specified: np.ndarray,
    candidates: Candidates,
    positions: np.ndarray,
    cell: np.ndarray | None,
) -> np.ndarray:
    """Resolve names such as CL, NA, OM and DO1 by the distances to the nearest atoms."""
    numbers, names, residues = numbers.copy(), molecule.names, np.array(molecule.residues)
    suspect_names = {name for name in set(names) if name[:1] == "D" or SITE_NAME.fullmatch(name)}
    is_suspect = np.array([name in suspect_names for name in names])
    is_suspect &= (numbers > 0) | np.array([name[:1] == "D" for name in names])
    is_atom = (numbers > 0) & ~is_suspect
    if is_suspect.any() and is_atom.any():
        suspects = np.flatnonzero(is_suspect)
        distances = _find_nearest_atoms(suspects, is_atom, positions, cell)[0][:, 0]
        is_deuterium = (numbers[suspects] == 0) & (distances < 1.2)
        numbers[suspects] = np.where(is_deuterium, 1, numbers[suspects])
        numbers[suspects[(distances < _MAX_SITE_DISTANCE) & (1 in numbers[is_atom])]] = 0

    @cache
    def get_alternatives(number: int, elements: tuple[int, ...]) -> tuple[int, int]:
        by_radius = sorted(elements, key=covalent_radii.__getitem__) or [0]
        light, heavy = by_radius[0], by_radius[-1]
        is_decidable = covalent_radii[heavy] > covalent_radii[light] + 0.2
        return (light, heavy) if is_decidable and number in (light, heavy) else (0, 0)

    light, heavy = np.array(list(map(get_alternatives, numbers.tolist(), candidates))).T
    in_amino_acid = np.ones(len(names), bool)
    for backbone_name in ("N", "CA", "C"):
        in_amino_acid &= np.isin(residues, residues[np.array(names) == backbone_name])
    is_alone = np.bincount(residues)[residues] == 1
    is_settled = (numbers == light) & (in_amino_acid | (specified > 0) | (1 not in numbers))
    atoms = np.flatnonzero((light > 0) & ~is_settled & ~is_alone)
    if not len(atoms):
        return numbers
    light, heavy = light[atoms], heavy[atoms]
    distances, neighbors = _find_nearest_atoms(atoms, numbers > 0, positions, cell)
    neighbor_numbers = numbers.copy()
    neighbor_numbers[atoms] = light
    is_oxygen = (numbers[neighbors] == 8) & (distances < 1.8)
    is_oxyanion = (heavy == 17) & (is_oxygen.sum(1) >= 3)  # whose bonds are as short as carbon's
    # A longer bond than the light element could form is the evidence for the heavy one.
    excess = (distances - covalent_radii[neighbor_numbers[neighbors]]).min(1)
    excess -= covalent_radii[light]
    is_valid = (distances[:, 0] > _MAX_SITE_DISTANCE) & ~is_oxyanion  # not placeholder coordinates
    for index in np.flatnonzero(is_valid & (specified[atoms] > 0) & (light < 10) & (excess < 0.05)):
        atom, neighbor = atoms[index], neighbors[index, 0]
        raise InputError(
            f"atom {atom} ({molecule.format_atom_label(atom)}) has the element "
            f"{chemical_symbols[specified[atom]]}, but is {distances[index, 0]:.2f} Å from "
            f"{molecule.format_atom_label(neighbor)}, as {chemical_symbols[light[index]]} would "
            "be; correct the element column, or remove it"
        )
    threshold = np.minimum(0.4 * (covalent_radii[heavy] - covalent_radii[light]), 0.3)
    is_decided = is_valid & (specified[atoms] == 0)
    numbers[atoms[is_decided]] = np.where(excess < threshold, light, heavy)[is_decided]
    return numbers


def _find_nearest_atoms(
    queries: np.ndarray, is_atom: np.ndarray, positions: np.ndarray, cell: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distances (Q, 4) in Å to the nearest other atoms, or infinity, and their indices.

    The cell applies only to a particle without neighbors, because it may be a crystal's.
    """
    from scipy.spatial import KDTree

    if not np.isfinite(positions).all():
        raise InputError("a coordinate is not a finite number")
    atoms = np.flatnonzero(is_atom)
    if has_placeholder_coordinates(positions[atoms]):
        return np.zeros((len(queries), 4)), np.zeros((len(queries), 4), int)

    def query(points: np.ndarray, rows: np.ndarray, shifts: np.ndarray) -> list[np.ndarray]:
        distances, ranks = KDTree(points[atoms], balanced_tree=False).query(
            points[rows, None] + shifts, 5, distance_upper_bound=_MAX_NEIGHBOR_DISTANCE
        )
        indices = atoms[ranks.clip(max=len(atoms) - 1)].reshape(len(rows), -1)
        distances = np.where(indices == rows[:, None], np.inf, distances.reshape(len(rows), -1))
        order = distances.argsort(1)[:, :4]
        return [np.take_along_axis(array, order, 1) for array in (distances, indices)]

    distances, indices = query(positions, queries, np.zeros((1, 3)))
    if cell is not None and (is_isolated := distances[:, 0] > 1.6).any():
        wrapped = positions - np.floor(positions @ cells.invert_cell(cell)) @ cell
        shifts = np.array(list(product((-1, 0, 1), repeat=3))) @ cell
        periodic = query(wrapped, queries[is_isolated], shifts)
        is_closer = periodic[0][:, 0] < distances[is_isolated, 0] - 0.4
        rows = np.flatnonzero(is_isolated)[is_closer]
        distances[rows], indices[rows] = (array[is_closer] for array in periodic)
    return distances, indices
