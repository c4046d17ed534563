"""The elements of a small molecule's atoms, from the labels in XYZ, MOL2 and PDB records.

A label that can only be a symbol is read directly. `assign_elements` decides the others.
"""

import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from ase.data import atomic_numbers, chemical_symbols

from cgplugin.chemistry.elements import assign_elements, parse_element
from cgplugin.errors import InputError
from cgplugin.molecule import Molecule

type Residues = Sequence[tuple[str, ...]]  # per atom, its residue's ID and name

_MAX_LIGHT_BOND_LENGTH = 1.7  # Å, among H, C, N and O
_parse_symbol = lru_cache(1024)(parse_element)


def parse_xyz_elements(labels: Sequence[str], positions: np.ndarray) -> list[int]:
    """Return the atomic numbers for symbols, atomic numbers or atom names at `positions` in Å."""
    distinct = set(labels)
    if len(distinct) > 1 and distinct == {str(n + 1) for n in range(len(distinct))}:
        raise InputError(
            f"the labels 1 to {len(distinct)} are atom types rather than atomic numbers; replace "
            "them with element symbols"
        )
    symbols = list(map(_get_symbol, labels))
    for index, label in enumerate(labels) if not all(symbols) else ():
        if not symbols[index] and label.rstrip("0123456789").capitalize() in atomic_numbers:
            distances = np.linalg.norm(positions - positions[index], axis=1)
            may_be_name = label[0] in "HCNO" and (distances < _MAX_LIGHT_BOND_LENGTH).sum() > 1
            symbols[index] = "" if may_be_name else label  # such as CA or HG1
    return _complete_elements(symbols, labels, positions)


def parse_mol2_elements(rows: Sequence[Sequence[str]], positions: np.ndarray) -> list[int]:
    """Return the atomic numbers for the fields of each ATOM line, by its type or else its name."""
    types = [row[5] for row in rows]
    if all(symbols := list(map(_get_type_symbol, types))):
        return list(map(_parse_symbol, symbols))
    # Among the types of another force field, Os and Ho are not metals.
    symbols = [t.partition(".")[0] if re.fullmatch(r"[A-Za-z]+\.\w+", t) else "" for t in types]
    is_known = re.compile(r"(?!DU|ANY|OPLS|(?:I[MP]|C0)$|[XYZM]\d)\d?[A-Z]").match
    labels = [(row[5] if is_known(row[5].upper()) else row[1]).upper() for row in rows]
    residues = [(*row[6:8], "", "")[:2] for row in rows]
    return _complete_elements(symbols, labels, positions, residues)


def parse_pdb_elements(lines: Sequence[str], positions: np.ndarray) -> list[int]:
    """Return the atomic numbers for ATOM records, by their element column or else their names."""
    names = [line[12:16].strip() for line in lines]
    symbols = [
        line[76:78] if line[76:78].strip().isalpha() else name * bool(re.fullmatch(r"\D\d*", name))
        for line, name in zip(lines, names, strict=True)
    ]
    residues = [(line[21:27], line[17:21].strip()) for line in lines]
    return _complete_elements(symbols, names, positions, residues)


@lru_cache(1024)
def _get_symbol(label: str) -> str:
    """Return `label` if it is a number, or a symbol that is not two upper-case letters, or ""."""
    letters = label.rstrip("0123456789")
    is_symbol = letters.capitalize() in (*atomic_numbers, "D") and not letters[1:].isupper()
    return label if is_symbol or label.isdecimal() else ""


@lru_cache(1024)
def _get_type_symbol(atom_type: str) -> str:
    """Return the symbol of a SYBYL or GAFF type, or ""."""
    if match := re.fullmatch(r"(cl|br|CL|BR)|([hcnofpsi])[a-z\d+]?", atom_type):
        return match[1] or match[2]
    symbol = atom_type.partition(".")[0]
    return symbol if symbol in atomic_numbers else ""


def _complete_elements(
    symbols: Sequence[str], labels: Sequence[str], positions: np.ndarray, residues: Residues = ()
) -> list[int]:
    """Return the numbers of `symbols`. Where one is empty, the label and the geometry decide."""
    numbers = [_parse_symbol(symbol) if symbol else 0 for symbol in symbols]
    if all(symbols):
        return numbers
    residues = residues or [("", "")] * len(labels)
    indices = {residue: index for index, residue in enumerate(dict.fromkeys(residues))}
    molecule = Molecule(
        tuple(numbers),
        tuple(labels),
        tuple(indices[residue] for residue in residues),
        tuple(name for _, name in residues),
        (),
    )
    column = [chemical_symbols[number] for number in numbers]
    numbers = list(assign_elements(molecule, column, positions=positions).numbers)
    if 0 in numbers:
        index = numbers.index(0)
        raise InputError(f"{labels[index]!r} is not an element, at atom {index + 1}")
    return numbers
