"""Inputs for the all-atom features. No model was trained or tuned on them as timed here."""

from itertools import count, cycle, product
from pathlib import Path

import numpy as np
from ase import Atoms
from openmm import app, unit
from rdkit import Chem

from cgplugin.chemistry.conformers import embed
from cgplugin.io.qm9 import read_qm9

DRUGS = {
    "celecoxib": "Cc1ccc(cc1)-c1cc(nn1-c1ccc(cc1)S(N)(=O)=O)C(F)(F)F",
    "ciprofloxacin": "OC(=O)c1cn(C2CC2)c2cc(N3CCNCC3)c(F)cc2c1=O",
    "clozapine": "CN1CCN(CC1)C1=Nc2cc(Cl)ccc2Nc2ccccc12",
    "diazepam": "CN1c2ccc(Cl)cc2C(=NCC1=O)c1ccccc1",
    "fluoxetine": "CNCCC(Oc1ccc(cc1)C(F)(F)F)c1ccccc1",
    "ibuprofen": "CC(C)Cc1ccc(cc1)C(C)C(=O)O",
    "imatinib": "Cc1ccc(NC(=O)c2ccc(CN3CCN(C)CC3)cc2)cc1Nc1nccc(n1)-c1cccnc1",
    "lidocaine": "CCN(CC)CC(=O)Nc1c(C)cccc1C",
    "penicillin G": "CC1(C)SC2C(NC(=O)Cc3ccccc3)C(=O)N2C1C(=O)O",
    "sulfamethoxazole": "Cc1cc(NS(=O)(=O)c2ccc(N)cc2)no1",
    "testosterone": "CC12CCC3C(C1CCC2O)CCC1=CC(=O)CCC13C",
    "warfarin": "CC(=O)CC(c1ccccc1)c1c(O)c2ccccc2oc1=O",
}
# A combinatorial library: every ligand is a head, a core and a tail.
HEADS = """Clc1ccc(cc1) COc1ccc(cc1) FC(F)(F)c1ccc(cc1) CN1CCN(CC1)C O1CCN(CC1)CC CC(=O)Nc1ccc(cc1)
Cc1cc(no1) N#Cc1ccc(cc1) CS(=O)(=O)c1ccc(cc1) C[NH+](C)CCC"""
CORES = """c1ccc(cc1)C(=O)N c1nc(cs1)CC(=O)N c1ccc(cc1)S(=O)(=O)N c1cc(n(C)n1)C(=O)N c1ccnc(n1)N
C(=O)N1CCC(CC1)N c1nc2ccc(cc2[nH]1)O C(=O)Nc1ccc(cc1)O c1nnc(o1)CCN C(C)NC(=O)N"""
TAILS = """Cc1ccccc1 c1cccnc1 C1CCOCC1 c1ccc(F)cc1F Cc1ccco1 C1CCCCC1 c1ccc2OCOc2c1 CCc1cccs1
c1cccc(c1)C(N)=O C(C)c1ccc(Cl)cc1"""


def enumerate_ligands():
    parts = product(HEADS.split(), CORES.split(), TAILS.split())
    return [Chem.AddHs(Chem.MolFromSmiles("".join(fragments))) for fragments in parts]


def embed_drugs(copies=1):
    return [embed(Chem.MolFromSmiles(smiles)) for smiles in DRUGS.values()] * copies


def to_atoms(molecule):
    numbers = [atom.GetAtomicNum() for atom in molecule.GetAtoms()]
    return Atoms(numbers, molecule.GetConformer().GetPositions())


def build_drug_grid(size):
    """Return drug molecules on a grid, with about `size` atoms in total."""
    atoms = Atoms()
    for index, molecule in zip(count(), cycle(map(to_atoms, embed_drugs()))):
        if len(atoms) >= size:
            return atoms
        atoms += Atoms(
            molecule.numbers, molecule.positions + 25 * np.array([index % 7, index // 7, 0])
        )


def sample_qm9(count):
    numbers, positions, _ = read_qm9()
    indices = np.random.default_rng(1).choice(len(numbers), count, replace=False)
    return [Atoms(numbers[index], positions[index]) for index in indices]


def build_protein_assembly(copies):
    """Return `copies` of OpenMM's villin headpiece (582 atoms) in a row, as one structure."""
    pdb = app.PDBFile(str(Path(app.__file__).parent / "data" / "test.pdb"))
    atoms = [atom for atom in pdb.topology.atoms() if len(atom.residue) > 3]
    positions = pdb.getPositions(True).value_in_unit(unit.angstrom)[[a.index for a in atoms]]
    monomer = Atoms(
        [a.element.atomic_number for a in atoms], positions, cell=np.ptp(positions, 0) + 2
    )
    return monomer.repeat((1, 1, copies))
