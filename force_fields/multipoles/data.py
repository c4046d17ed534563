"""The bundled model's data: the structures to label, and the training and validation sets."""

import zlib
from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path

import molecules
import numpy as np
from rdkit import Chem

from cgplugin.chemistry.conformers import copy_with_conformer, embed
from cgplugin.chemistry.inputs import to_structure
from cgplugin.chemistry.structure import Structure, assemble_structure, format_hill_formula
from cgplugin.errors import InputError
from cgplugin.multipoles import tensors
from cgplugin.multipoles.labels.records import LabeledConformer

DIRECTORY = Path(__file__).parent
TRAINING_LABELS, TEST_LABELS = (
    DIRECTORY / "labels.safetensors",
    DIRECTORY / "test-labels.safetensors",
)
_NOISE = 0.025  # Å, on every third molecule: users' geometries do not all come from MMFF94


def build_test_structures(pool: list[str]) -> list[Structure]:
    """Return one conformer of each test molecule."""
    return [_build_structure(smiles) for smiles in molecules.select_test_molecules(pool)]


def build_training_structures(pool: list[str], count: int) -> list[Structure]:
    """Return conformers of `count` molecules outside the test set, and distorted small ones."""

    def iterate_distinct_smiles() -> Iterator[str]:
        seen = {
            Chem.CanonSmiles(smiles, useChiral=0)
            for smiles in molecules.select_test_molecules(pool)
        }
        for smiles in molecules.iterate_training_molecules(pool):
            if (key := Chem.CanonSmiles(smiles, useChiral=0)) not in seen:
                seen.add(key)
                yield smiles

    # A very small molecule has no analogs to generalize from, so it gets several geometries.
    small_smiles = [
        smiles
        for smiles in molecules.ESSENTIAL_SMILES.split()
        if 1 < len(_build_structure(smiles)) < 6
    ]
    distorted = [
        _build_structure(smiles, _NOISE, seed, scale)
        for seed, (smiles, scale) in enumerate(product(small_smiles, (0.94, 0.98, 1.04)))
    ]
    return distorted + [
        _build_structure(smiles, _NOISE * (index % 3 == 2 and index > 120), index)
        for index, smiles in enumerate(islice(iterate_distinct_smiles(), count))
    ]


def _build_structure(
    smiles: str, noise: float = 0.0, seed: int = 0, scale: float = 1.0
) -> Structure:
    molecule = embed(Chem.MolFromSmiles(smiles))
    molecule.SetProp("_Name", smiles)
    positions = scale * molecule.GetConformer().GetPositions()
    positions += np.random.default_rng(seed).normal(0, noise, positions.shape)
    return to_structure(copy_with_conformer(molecule, positions.round(4)))


def read_model_labels(path: Path) -> list[LabeledConformer]:
    """Return the model-labeled conformers, except the few in which noise has broken a bond.

    The file stores positions in 0.001 Å and moments in 0.0001 e·Åⁿ.
    """
    data = dict(np.load(path))
    rows = np.full((len(data["numbers"]), tensors.WIDTH), np.nan, np.float32)
    rows[:, :10] = 1e-4 * np.column_stack([data[f"{name}s"] for name in tensors.ORDERS[:3]])
    conformers = []
    for smiles, atoms in zip(data["smiles"].astype(str), _to_slices(data["n_atoms"]), strict=True):
        try:
            structure = assemble_structure(
                smiles, data["numbers"][atoms], 1e-3 * data["positions"][atoms]
            )
        except InputError:
            continue
        conformers.append(
            LabeledConformer(structure, rows[atoms], smiles=smiles, model_labeled=True)
        )
    return conformers


def read_qcml(path: Path) -> list[LabeledConformer]:
    """Return QCMLForge's test molecules, which are used only for scoring."""
    data = dict(np.load(path))
    octupoles = np.full((len(data["Z"]), 3, 3, 3), np.nan)
    rows = tensors.pack_all(
        [data["q"].ravel(), data["mu"], tensors.detrace(data["quad"]), octupoles]
    )
    return [
        LabeledConformer(
            assemble_structure(name, data["Z"][atoms], data["xyz"][atoms]), rows[atoms]
        )
        for name, atoms in zip(data["name"], _to_slices(data["n_atoms"]), strict=True)
    ]


def _to_slices(counts: np.ndarray) -> list[slice]:
    ends = np.cumsum(counts, dtype=int)
    return list(map(slice, ends - counts, ends))


def is_validation(conformer: LabeledConformer) -> bool:
    """Return True for one molecule in twelve, but for none of the essential molecules."""
    name = Chem.CanonSmiles(conformer.smiles, useChiral=0)
    return name not in _ESSENTIAL_SMILES and zlib.crc32(name.encode()) % 12 == 0


def exclude_molecules(
    conformers: list[LabeledConformer], excluded: list[LabeledConformer]
) -> list[LabeledConformer]:
    """Return the `conformers` whose bond graph is not that of a molecule in `excluded`."""
    formulas = {format_hill_formula(conformer.structure.numbers) for conformer in excluded}
    graphs = set(map(_format_bond_graph, excluded))
    return [
        conformer
        for conformer in conformers
        if format_hill_formula(conformer.structure.numbers) not in formulas
        or _format_bond_graph(conformer) not in graphs
    ]


def _format_bond_graph(conformer: LabeledConformer) -> str:
    graph = Chem.RWMol()
    for number in conformer.structure.numbers.tolist():
        graph.AddAtom(Chem.Atom(number))
    for pair in conformer.structure.bonds.T.tolist():
        graph.AddBond(*pair, Chem.BondType.SINGLE)
    return Chem.MolToSmiles(graph)


_ESSENTIAL_SMILES = {
    Chem.CanonSmiles(smiles, useChiral=0) for smiles in molecules.ESSENTIAL_SMILES.split()
}
