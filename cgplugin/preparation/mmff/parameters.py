"""RDKit's MMFF94 parameters of a molecule, as arrays in nm, kJ/mol, radians and e."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, product
from typing import Any, Self

import numpy as np
from rdkit import Chem, rdBase
from rdkit.Chem import rdForceFieldHelpers

from cgplugin.chemistry.stereo import format_smiles
from cgplugin.errors import InputError
from cgplugin.numerics.graphs import compute_bond_distances
from cgplugin.units import NANOMETER

_KCAL = 4.184  # kJ
_MILLIDYNE_ANGSTROM = 143.9325 * _KCAL  # kJ/mol
COULOMB_CONSTANT = 332.0716 * _KCAL / NANOMETER  # as MMFF94 rounds it
_CHARGE_SCALE_14 = 0.75
_LINEAR_TYPES = (4, 53, 61)
_TORSION_BOND = Chem.MolFromSmarts("[!$(*#*)&!D1;^2,^3]~[!$(*#*)&!D1;^2,^3]")
# The atom count and the column count of each kind of bonded term.
_LAYOUTS = {"bonds": (2, 4), "angles": (3, 10), "out_of_plane": (4, 5), "torsions": (4, 7)}


@dataclass(frozen=True)
class MMFFParameters:
    """The terms of one or more molecules. Each row of a bonded term starts with its atoms."""

    bonds: np.ndarray  # i, j, stiffness, length
    # i, j, k, stiffness, angle, whether j is linear, 2 stretch-bend constants, 2 bond lengths
    angles: np.ndarray
    out_of_plane: np.ndarray  # i, center, k, apex, stiffness
    torsions: np.ndarray  # i, j, k, l, V1, V2, V3
    charges: np.ndarray  # (N,)
    types: np.ndarray  # (N,), indices into `van_der_waals`
    van_der_waals: np.ndarray  # (types, types, 2), the radius and the well depth

    @classmethod
    def from_species(cls, species: list[tuple[Chem.Mol, np.ndarray]]) -> Self:
        """Parameterize each molecule once, for all its copies, with indices (copies, atoms)."""
        combined = Chem.RWMol()  # RDKit combines van der Waals parameters only within a molecule
        for molecule, _ in species:
            _assign_types(molecule)
            combined.InsertMol(molecule)
        Chem.SanitizeMol(combined)
        typed, properties = _assign_types(combined)
        rows = {
            "bonds": _list_bonds(typed, properties),
            "angles": _list_angles(typed, properties),
            "out_of_plane": _list_out_of_plane(typed, properties),
            "torsions": _list_torsions(typed, properties),
        }
        copies = [column for _, indices in species for column in indices.T]  # by template atom
        terms = {name: _replicate_terms(rows[name], copies, *_LAYOUTS[name]) for name in rows}
        atoms = range(len(copies))
        templates = np.repeat(atoms, list(map(len, copies)))[np.concatenate(copies).argsort()]
        _, examples, types = np.unique(
            [properties.GetMMFFAtomType(i) for i in atoms], return_index=True, return_inverse=True
        )
        indices = examples.tolist()
        table = [[properties.GetMMFFVdWParams(i, j)[2:] for j in indices] for i in indices]
        return cls(
            **terms,
            charges=np.array([properties.GetMMFFPartialCharge(i) for i in atoms])[templates],
            types=types[templates],
            van_der_waals=np.array(table) * (1 / NANOMETER, _KCAL),
        )

    @classmethod
    def from_lists(cls, lists: dict[str, list]) -> Self:
        """Return the parameters whose fields are the nested `lists`."""
        arrays = {name: np.array(values) for name, values in lists.items()}
        terms = {name: arrays[name].reshape(-1, width) for name, (_, width) in _LAYOUTS.items()}
        return cls(**(arrays | terms))

    def list_pairs(self, only_14: bool) -> np.ndarray:
        """Return the nonbonded terms (P, 5): i, j, radius, well depth and Coulomb coefficient.

        They cover the atoms that are three bonds apart, and unless `only_14`, all that are further.
        """
        count = len(self.charges)
        distances = compute_bond_distances(count, self.bonds[:, :2].astype(int).T, 3).tocoo()
        if only_14:
            is_selected = (distances.data == 3) & (distances.row < distances.col)
            i, j, is_14 = distances.row[is_selected], distances.col[is_selected], np.array(True)
        else:
            dense = distances.toarray()
            i, j = np.triu((dense == 0) | (dense == 3), 1).nonzero()
            is_14 = dense[i, j] == 3
        coulomb = COULOMB_CONSTANT * self.charges[i] * self.charges[j]
        coulomb *= np.where(is_14, _CHARGE_SCALE_14, 1.0)
        return np.column_stack([i, j, self.van_der_waals[self.types[i], self.types[j]], coulomb])


def _assign_types(molecule: Chem.Mol) -> tuple[Chem.Mol, Any]:
    """Return a copy with MMFF94's aromaticity, and RDKit's object that looks up its parameters."""
    typed = Chem.Mol(molecule)
    with rdBase.BlockLogs():
        properties = rdForceFieldHelpers.MMFFGetMoleculeProperties(typed)
    if properties is None:
        raise InputError(
            f"MMFF94 has no parameters for {format_smiles(molecule)}; provide them with "
            "`force_field`, `system` or `calculator`"
        )
    return typed, properties


def _replicate_terms(
    rows: Iterator[tuple], copies: list[np.ndarray], atom_count: int, width: int
) -> np.ndarray:
    blocks = [np.empty((0, width))]
    for row in rows:
        blocks.append(np.tile(np.array(row, float), (len(copies[row[0]]), 1)))
        blocks[-1][:, :atom_count] = np.column_stack([copies[atom] for atom in row[:atom_count]])
    return np.vstack(blocks)


def _list_neighbors(molecule: Chem.Mol, atom: int) -> list[int]:
    return sorted(other.GetIdx() for other in molecule.GetAtomWithIdx(atom).GetNeighbors())


def _list_bonds(molecule: Chem.Mol, properties: Any) -> Iterator[tuple]:
    for bond in molecule.GetBonds():
        i, j = bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()
        _, stiffness, length = properties.GetMMFFBondStretchParams(molecule, i, j)
        yield i, j, stiffness * _MILLIDYNE_ANGSTROM * NANOMETER**2, length / NANOMETER


def _list_angles(molecule: Chem.Mol, properties: Any) -> Iterator[tuple]:
    for j in range(molecule.GetNumAtoms()):
        is_linear = properties.GetMMFFAtomType(j) in _LINEAR_TYPES
        for i, k in combinations(_list_neighbors(molecule, j), 2):
            _, stiffness, angle = properties.GetMMFFAngleBendParams(molecule, i, j, k)
            _, *couplings = properties.GetMMFFStretchBendParams(molecule, i, j, k) or (0, 0, 0)
            lengths = (properties.GetMMFFBondStretchParams(molecule, j, end)[2] for end in (i, k))
            yield (
                *(i, j, k, stiffness * _MILLIDYNE_ANGSTROM, math.radians(angle), is_linear),
                *(coupling * _MILLIDYNE_ANGSTROM * NANOMETER for coupling in couplings),
                *(length / NANOMETER for length in lengths),
            )


def _list_out_of_plane(molecule: Chem.Mol, properties: Any) -> Iterator[tuple]:
    for j in range(molecule.GetNumAtoms()):
        if len(neighbors := _list_neighbors(molecule, j)) == 3:
            a, b, c = neighbors
            if stiffness := properties.GetMMFFOopBendParams(molecule, a, j, b, c):
                for i, k, apex in ((a, b, c), (a, c, b), (b, c, a)):
                    yield i, j, k, apex, stiffness * _MILLIDYNE_ANGSTROM


def _list_torsions(molecule: Chem.Mol, properties: Any) -> Iterator[tuple]:
    for j, k in molecule.GetSubstructMatches(_TORSION_BOND, maxMatches=molecule.GetNumBonds() + 1):
        for i, m in product(_list_neighbors(molecule, j), _list_neighbors(molecule, k)):
            is_torsion = len({i, j, k, m}) == 4
            if is_torsion and (term := properties.GetMMFFTorsionParams(molecule, i, j, k, m)):
                yield i, j, k, m, *(barrier * _KCAL for barrier in term[1:])
