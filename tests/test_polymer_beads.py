"""The beads of polymers follow their repeat units, and all beads the molecule's symmetry."""

from collections import Counter

import numpy as np
import pytest
from rdkit import Chem
from rdkit.Chem import AllChem

from cgplugin.moinn import moieties
from cgplugin.molecule import Molecule, sorted_bonds
from cgplugin.workflows.beads import choose_mapping

PEG = "O" + "CCO" * 10
POLYPROPYLENE = "CC(C)" * 8 + "CC"
POLYSTYRENE = "CC(c1ccccc1)" * 5
SYMMETRIC = [
    *("C" * count for count in (5, 8, 13, 20, 21)),
    PEG,
    "CC(C)" * 8 + "C",
    POLYSTYRENE + "C",
    "CC(C)Cc1ccc(cc1)C(C)C(=O)O",
    "CCCCCCCCN(CCCCCCCC)CCCCCCCC",
    "c1ccc2ccccc2c1",
    "OCCO" + "C(=O)c1ccc(cc1)C(=O)OCCO" * 4,
]


def convert_molecule(source):
    count = source.GetNumAtoms()
    numbers = tuple(atom.GetAtomicNum() for atom in source.GetAtoms())
    bonds = sorted_bonds((b.GetBeginAtomIdx(), b.GetEndAtomIdx()) for b in source.GetBonds())
    return Molecule(numbers, ("X",) * count, (0,) * count, ("UNL",) * count, bonds)


def list_heavy_groups(source, size, order=None):
    """Return the beads' heavy atoms for one moiety type, after renumbering the atoms by `order`."""
    source = Chem.AddHs(source)
    order = list(range(source.GetNumAtoms())) if order is None else order
    molecule = convert_molecule(Chem.RenumberAtoms(source, order))
    groups = moieties.beads(np.zeros(len(molecule), int), molecule, size)[0]
    return {frozenset(order[a] for a in group if molecule.numbers[a] > 1) for group in groups}


def map_conformer(smiles, beads, seed):
    source = Chem.AddHs(Chem.MolFromSmiles(smiles))
    assert AllChem.EmbedMolecule(source, randomSeed=seed, useRandomCoords=True) == 0
    AllChem.MMFFOptimizeMolecule(source, maxIters=50)
    return choose_mapping(
        convert_molecule(source), beads, source.GetConformer().GetPositions()[None]
    )


@pytest.mark.parametrize(
    ("count", "size", "expected"),
    [
        (20, 4, [4] * 5),
        (21, 4, [3] * 7),
        (22, 4, [3, 4, 4, 4, 4, 3]),
        (23, 4, [4, 3, 3, 3, 3, 3, 4]),
        (18, None, [6] * 3),
        (100, 4, [4] * 25),
    ],
)
def test_an_alkane_has_equal_inner_beads(count, size, expected):
    groups = sorted(list_heavy_groups(Chem.MolFromSmiles("C" * count), size), key=min)
    assert list(map(len, groups)) == expected


@pytest.mark.parametrize("smiles", SYMMETRIC)
def test_every_automorphism_maps_beads_to_beads(smiles):
    source = Chem.MolFromSmiles(smiles)
    automorphisms = source.GetSubstructMatches(source, uniquify=False)
    assert len(automorphisms) > 1
    for size in (2, 3, 4, 5, None):
        groups = list_heavy_groups(source, size)
        assert max(map(len, groups)) <= (size or 6)
        for images in automorphisms:
            assert {frozenset(images[atom] for atom in group) for group in groups} == groups


@pytest.mark.parametrize("smiles", [*SYMMETRIC, POLYPROPYLENE, POLYSTYRENE, "C" * 14 + "O"])
def test_beads_are_independent_of_the_atom_order(smiles):
    source, rng = Chem.MolFromSmiles(smiles), np.random.default_rng(0)
    for size in (2, 3, 4, 5, None) * 2:
        order = rng.permutation(Chem.AddHs(source).GetNumAtoms()).tolist()
        assert list_heavy_groups(source, size, order) == list_heavy_groups(source, size)


def test_a_ring_of_equivalent_atoms_is_split_equally():
    for smiles, size, expected in (("c1ccccc1", 4, [3, 3]), ("C1CCCCCCCCCCC1", 5, [4] * 3)):
        assert list(map(len, list_heavy_groups(Chem.MolFromSmiles(smiles), size))) == expected


@pytest.mark.parametrize(
    ("smiles", "beads", "expected"),
    [
        ("C" * 20, "moinn:4", {"C4H9": 2, "C4H8": 3}),
        (PEG, "moinn:4", {"COH3": 2, "C2OH4": 9}),
        (POLYPROPYLENE, "moinn:3", {"C3H7": 1, "C3H6": 7, "C2H5": 1}),
        (POLYSTYRENE, "moinn:8", {"C8H9": 1, "C8H8": 3, "C8H9_2": 1}),
    ],
)
def test_repeat_units_get_one_bead_type(smiles, beads, expected):
    assert Counter(map_conformer(smiles, beads, seed=1).types) == expected


@pytest.mark.parametrize(
    ("beads", "expected"),
    [("heavy", "CH3 CH2 OH"), ("atoms", "CH3 CH2 O H"), ("molecule", "C2OH6")],
)
def test_united_atoms_are_typed_with_their_implicit_hydrogens(beads, expected):
    bonds, masses = ((0, 1), (1, 2), (2, 3)), (15.035, 14.027, 15.999, 1.008)
    ethanol = Molecule((6, 6, 8, 1), ("X",) * 4, (0,) * 4, ("UNK",) * 4, bonds, masses)
    assert choose_mapping(ethanol, beads, np.zeros((1, 4, 3))).types == tuple(expected.split())
