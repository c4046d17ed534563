"""PIL-Net's input features: RDKit's descriptors of atoms and bonds, and raw coordinates."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from rdkit import Chem, rdBase
from rdkit.Chem import rdDetermineBonds

from cgplugin.chemistry.lewis import build_skeleton
from cgplugin.chemistry.structure import Structure

ELEMENTS = (1, 6, 7, 8, 9, 16, 17)
_HYBRIDIZATION_COUNT, _BOND_TYPE_COUNT = 9, 22
NODE_WIDTH, EDGE_WIDTH = len(ELEMENTS) + _HYBRIDIZATION_COUNT, 1 + _BOND_TYPE_COUNT + 3


class PILNetFeatures(NamedTuple):
    """The input arrays of PIL-Net for N atoms and B bonds."""

    nodes: np.ndarray  # (N, 16)
    edges: np.ndarray  # (B, 26); the first column is exp(-d²/2), not yet standardized
    positions: np.ndarray  # (N, 3) in Å
    bonds: np.ndarray  # (B, 2)


_cache: WeakKeyDictionary[Structure, PILNetFeatures] = WeakKeyDictionary()  # serves later epochs


def featurize(structures: Sequence[Structure]) -> PILNetFeatures:
    """Return the concatenated features of `structures`, with atoms numbered across all of them."""
    parts, start = [], 0
    for structure in structures:
        if structure not in _cache:
            _cache[structure] = _compute_features(structure)
        parts.append(_cache[structure]._replace(bonds=_cache[structure].bonds + start))
        start += len(structure)
    return PILNetFeatures(*map(np.concatenate, zip(*parts, strict=True)))


def _compute_features(structure: Structure) -> PILNetFeatures:
    molecule = structure.lewis or _perceive_bond_orders(structure)
    hybridizations = [
        int(molecule.GetAtomWithIdx(atom).GetHybridization()) for atom in range(len(structure))
    ]
    nodes = [structure.numbers[:, None] == ELEMENTS, np.eye(_HYBRIDIZATION_COUNT)[hybridizations]]
    bonds = (molecule.GetBondBetweenAtoms(*pair) for pair in structure.bonds.T.tolist())
    descriptors = np.array(
        [(b.GetBondType(), b.GetIsAromatic(), b.GetIsConjugated(), b.IsInRing()) for b in bonds],
        dtype=int,
    ).reshape(-1, 4)
    first, second = structure.positions[structure.bonds]
    closeness = np.exp(-0.5 * np.square(first - second).sum(axis=1, keepdims=True))
    edges = [closeness, np.eye(_BOND_TYPE_COUNT)[descriptors[:, 0]], descriptors[:, 1:]]
    return PILNetFeatures(
        np.hstack(nodes, dtype=np.float32),
        np.hstack(edges, dtype=np.float32),
        structure.positions.astype(np.float32),
        structure.bonds.T.astype(np.int64),
    )


def _perceive_bond_orders(structure: Structure) -> Chem.Mol:
    """Return RDKit's bond orders, as the paper obtains ANI-1x's, or single bonds if RDKit fails."""
    molecule = build_skeleton(structure.numbers, structure.bonds)
    with rdBase.BlockLogs():
        with suppress(ValueError, RuntimeError):
            rdDetermineBonds.DetermineBondOrders(
                molecule, structure.charge, embedChiral=False, maxIterations=1000
            )
        molecule.UpdatePropertyCache(strict=False)
        Chem.SanitizeMol(molecule, Chem.SANITIZE_ALL ^ Chem.SANITIZE_PROPERTIES, catchErrors=True)
    return molecule
