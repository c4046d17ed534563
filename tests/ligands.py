"""Small molecules for the multipole tests."""

from functools import cache

import numpy as np
from ase import Atoms
from rdkit import Chem
from scipy.spatial.transform import Rotation

from cgplugin import modelfile
from cgplugin.chemistry.conformers import embed
from cgplugin.multipoles.labels.records import read_labels

PARACETAMOL = "CC(=O)Nc1ccc(O)cc1"


@cache
def _embed_smiles(smiles):
    return embed(Chem.MolFromSmiles(smiles))


def create_molecule(smiles):
    """Return an RDKit molecule with hydrogens and a conformer."""
    return Chem.Mol(_embed_smiles(smiles))


def create_atoms(smiles, formal_charges=False):
    source = create_molecule(smiles)
    atoms = Atoms([a.GetSymbol() for a in source.GetAtoms()], source.GetConformer().GetPositions())
    atoms.info["charge"] = Chem.GetFormalCharge(source)
    if formal_charges:
        atoms.set_initial_charges([atom.GetFormalCharge() for atom in source.GetAtoms()])
    return atoms


def create_orthogonal_matrix(seed):
    """Return a rotation for an even seed, and a reflection for an odd one."""
    return Rotation.random(None, np.random.default_rng(seed)).as_matrix() * (-1) ** seed


@cache
def load_bundled_labels(name):
    return read_labels(modelfile.BUNDLED / "multipoles" / f"{name}.safetensors")


@cache
def load_varied_structures():
    """Return over 200 training molecules: the smallest and least common, and a regular sample."""
    distinct = list({c.smiles: c for c in reversed(load_bundled_labels("labels"))}.values())[::-1]
    triple_bonded = [c for c in distinct if "#" in c.smiles][::2]
    selected = dict.fromkeys([*distinct[:130], *distinct[130::12], *triple_bonded])
    return [(conformer.smiles, conformer.structure) for conformer in selected]
