"""The multipole model's domain: valence states, assumed charges and chosen stereoisomers."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from ase import Atoms
from ligands import create_atoms, create_molecule, load_bundled_labels, load_varied_structures
from rdkit import Chem
from rdkit.Chem import rdDepictor

from cgplugin.chemistry import lewis
from cgplugin.chemistry.conformers import copy_with_conformer, embed
from cgplugin.chemistry.inputs import to_structure
from cgplugin.errors import InputError
from cgplugin.multipoles import conformers, domain
from cgplugin.multipoles.labels.workflow import label_structure
from cgplugin.runtime import memory

PARAQUAT = "C[n+]1ccc(cc1)-c1cc[n+](C)cc1"


def create_atoms_without_charge(smiles):
    atoms = create_atoms(smiles)
    atoms.info.clear()
    return atoms


def perceive_smiles(structure):
    """Return the isomeric SMILES that RDKit assigns from the coordinates alone."""
    copy = copy_with_conformer(structure.lewis, structure.positions)
    Chem.RemoveStereochemistry(copy)
    Chem.AssignStereochemistryFrom3D(copy)
    return Chem.MolToSmiles(Chem.RemoveHs(copy))


def test_the_bundled_valence_states_are_those_of_the_training_labels():
    structures = (example.structure for example in load_bundled_labels("labels"))
    assert domain.collect_valence_states(structures) == domain.BUNDLED_VALENCE_STATES


@pytest.mark.parametrize(
    ("smiles", "cause"),
    [
        ("C[C+](C)C", r"atom 2 \(C\) is a carbocation"),
        ("[CH2+]c1ccccc1", "carbocation"),
        ("O.[cH+]1cccccc1", "carbocation"),
        ("[CH2-]C=C", "carbanion|hydrogens are missing"),
        ("CC#[C-]", "carbanion"),
        ("c1cc[o+]cc1", "oxonium"),
        ("CC#[O+]", "oxonium"),
        ("C[Cl+]C", r"Cl\+X2v2"),
        ("[NH2+]", "nitrenium"),
        ("C[O+]", "oxenium"),
        ("Cl[C]Cl", "carbenes|hydrogens are missing"),
        ("[H-]", "no Lewis structure|H-X0v0"),
    ],
)
def test_untrained_valence_state_is_rejected_with_or_without_bond_orders(predictor, smiles, cause):
    with pytest.raises(InputError, match=cause):
        predictor.prepare(smiles)
    with pytest.raises(InputError, match=f"{cause}|hydrogens are missing"):
        predictor.prepare(create_atoms(smiles, formal_charges=True))


@pytest.mark.parametrize(
    "smiles", ["N[C+](N)N", "[CH2+]N(C)C", "C[S+](C)[O-]", "C[N+](=O)[O-]", "C1C2CC1C2", "[C-]#N"]
)
def test_a_trained_resonance_structure_is_accepted(predictor, smiles):
    assert predictor.prepare(smiles).charge == Chem.GetFormalCharge(create_molecule(smiles))


def test_an_enolate_drawn_as_a_carbanion_is_accepted(predictor):
    assert predictor.prepare("CC(=O)[CH-]C(C)=O").charge == -1


def test_a_contact_across_a_small_ring_is_not_a_fifth_bond(predictor):
    atoms = create_atoms_without_charge("C1C2CC1C2")
    atoms.set_distance(1, 3, 1.87)  # the measured distance between the bridgeheads
    structure = predictor.prepare(atoms)
    assert structure.bonds.shape[1] == create_molecule("C1C2CC1C2").GetNumBonds() + 1


def test_a_model_without_a_list_of_states_keeps_its_other_elements(predictor):
    assert len(replace(predictor, elements=(1, 6, 35)).prepare("CBr")) == 5


def test_greedy_matching_and_integer_program_give_equal_counts():
    solved_count = 0
    for _, structure in load_varied_structures():
        if greedy := lewis._match_greedily(structure):
            exact, solved_count = lewis.solve_bond_orders(structure), solved_count + 1
            assert [np.abs(part).sum() for part in greedy] == [np.abs(part).sum() for part in exact]
    assert solved_count > 100


@pytest.mark.parametrize(
    ("smiles", "cause"),
    [
        (PARAQUAT, r"fit charge \+2"),
        ("c1c[nH+]cc[nH+]1", r"fit charge \+2"),
        ("[NH2+]=C1C=CC(=[NH2+])C=C1", r"fit charge \+2"),
        ("[O-]c1ccc([O-])cc1", "fit charge -2"),
        ("[O-]c1ccc[o+]c1", "no plausible Lewis structure"),
    ],
)
def test_charge_0_is_not_assumed_where_it_is_implausible(predictor, smiles, cause):
    with pytest.raises(InputError, match=f"states no charge.*{cause}.*`charge`"):
        predictor.predict(create_atoms_without_charge(smiles))


def test_dication_is_not_labeled_as_neutral():
    pytest.importorskip("pyscf")
    with pytest.raises(InputError, match="states no charge"):
        label_structure(to_structure(create_atoms_without_charge(PARAQUAT)))


@pytest.mark.parametrize("smiles", ["CN1C=CC(C=C1)=C1C=CN(C)C=C1", "O=C1C=CC(=O)C=C1", "O"])
def test_the_neutral_form_is_accepted_and_only_an_assumed_charge_is_noted(predictor, smiles):
    atoms = create_atoms_without_charge(smiles)
    assert predictor.prepare(atoms).notes == ("assumed a total charge of 0",)
    assert predictor.prepare(atoms, 0).notes == ()


def test_all_neutral_test_molecules_are_accepted_without_a_charge(predictor):
    structures = [e.structure for e in load_bundled_labels("test-labels") if not e.structure.charge]
    charges = [predictor.prepare(Atoms(s.numbers, s.positions)).charge for s in structures]
    assert charges == [0] * 46


@pytest.mark.parametrize("suffix", ["json", "extxyz", "cube", "sdf", "mol2", "xml", "key"])
def test_every_output_states_the_assumed_charge_and_the_chosen_stereoisomer(cli, suffix):
    create_atoms_without_charge("O").write("water.xyz", format="xyz")
    isomer = perceive_smiles(to_structure("CC(F)Cl"))
    notes = {"water.xyz": "assumed a total charge of 0", "CC(F)Cl": f"stereoisomer {isomer}"}
    for source, note in notes.items():
        status, output, _ = cli(f"multipoles {source} -o out.{suffix} --overwrite")
        assert status == 0
        assert note in output
        assert note in Path(f"out.{suffix}").read_text("utf-8")


@pytest.mark.parametrize(
    "smiles_variants",
    [
        ["CC(N)C(=O)O", "OC(=O)C(C)N", "NC([H])(C)C(O)=O", "C(C)(C(=O)O)N"],
        ["CC=CC(O)[C@H](F)Cl", "F[C@H](Cl)C(O)C=CC"],
    ],
)
def test_reported_stereoisomer_matches_the_conformer_for_any_smiles_order(smiles_variants):
    assert len(set(map(Chem.CanonSmiles, smiles_variants))) == 1
    structures = list(map(to_structure, smiles_variants))
    (isomer,) = set(map(perceive_smiles, structures))
    assert {s.notes[-1] for s in structures} == {f"chose the stereoisomer {isomer}"}
    specified = Chem.MolFromSmiles(smiles_variants[0])
    assert Chem.MolFromSmiles(isomer).HasSubstructMatch(specified, useChirality=True)
    assert to_structure(isomer).notes == ("added hydrogens", "made a 3D conformer")


def test_crossed_double_bond_gets_a_reported_configuration(cli):
    drawing = Chem.MolFromSmiles("CC=CF")
    rdDepictor.Compute2DCoords(drawing)
    Path("in.mol").write_text(Chem.MolToMolBlock(drawing))
    assert cli("multipoles in.mol -o out.json")[0] == 0
    note = json.loads(Path("out.json").read_text())["molecules"][0]["notes"][-1]
    assert note.removeprefix("chose the stereoisomer ") in ("C/C=C/F", "C/C=C\\F")


def test_inverted_conformers_are_discarded(predictor, monkeypatch):
    def embed_with_inversions(source, seed):
        conformer = embed(source, seed)
        return copy_with_conformer(
            conformer, (-1) ** seed * conformer.GetConformer().GetPositions()
        )

    monkeypatch.setattr(conformers, "embed", embed_with_inversions)
    predictions = conformers.predict_conformers("CC=CC(O)C(C)F", 6, predictor)
    assert len(predictions) == 6
    assert len({perceive_smiles(prediction.structure) for prediction in predictions}) == 1


def test_structure_exceeding_memory_is_rejected_with_an_estimate(predictor, monkeypatch):
    monkeypatch.setattr(memory, "get_total_memory", lambda: 1e8)
    count = 20_000
    chain = replace(
        to_structure("O"),
        numbers=np.full(count, 6),
        positions=np.zeros((count, 3)),
        fragments=np.zeros(count, int),
    )
    with pytest.raises(InputError, match=r"20,000 atoms at once would need about 0\.4 GB"):
        predictor.prepare(chain)
