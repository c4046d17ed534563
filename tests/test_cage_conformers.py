"""Conformers of strained cages, for which RDKit's chirality checks reject the true geometry."""

import pytest
from rdkit import Chem

from cgplugin.multipoles.conformers import predict_conformers


@pytest.mark.parametrize("smiles", ["CC12CC(C1)C2", "C1C2C1C1OC21"])
def test_strained_cage_gets_conformers_of_one_stereoisomer(predictor, smiles):
    isomers = []
    for prediction in predict_conformers(smiles, 5, predictor):
        molecule = Chem.AddHs(Chem.MolFromSmiles(smiles))
        conformer = Chem.Conformer(molecule.GetNumAtoms())
        conformer.SetPositions(prediction.structure.positions)
        molecule.AddConformer(conformer)
        Chem.AssignStereochemistryFrom3D(molecule)
        isomers.append(Chem.MolToSmiles(molecule))
    assert isomers == isomers[:1] * 5
