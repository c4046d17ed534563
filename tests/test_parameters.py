"""Parameter sets, their structured keys, and the text form of those keys in model files."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import add_random_network, create_chain_mapping, create_peptide

import cgplugin
from cgplugin import modelfile
from cgplugin.cg.dataset import Dataset
from cgplugin.cg.forcefield import ForceField
from cgplugin.cg.mapping import Mapping
from cgplugin.cg.parameters import ParameterSet, parameterize_system
from cgplugin.cg.screening import ScreenedCoulomb
from cgplugin.cg.term_keys import MoleculeKey, SharedKey, Site, format_key, parse_key
from cgplugin.cg.transfer import transfer_force_field
from cgplugin.errors import InputError
from cgplugin.nn.architecture import Architecture
from cgplugin.training.priors.bonded import fit_bonded_tables

TESTS = Path(__file__).parent
STORED_MODELS = [
    *TESTS.glob("format-*/*model.safetensors"),
    *TESTS.glob("format-3/*/force-field.safetensors"),
    *TESTS.glob("format-3/*/*.checkpoints/matched.checkpoint"),
    *TESTS.glob("format-3/*/*.checkpoints/round-*.checkpoint"),
    *map(modelfile.locate_model, ["alanine-dipeptide", "water"]),
]


def create_type_sites(*names):
    return tuple(Site(bead_type=name) for name in names)


def create_noisy_dataset(mapping, positions):
    frames = positions + np.random.default_rng(0).normal(0, 0.2, (40, *positions.shape))
    return Dataset(mapping, 300.0, frames, None, None, np.ones(len(frames)))


@pytest.fixture(scope="module")
def peptide_parameters():
    models = [create_peptide(sequence) for sequence in ("VAL GLY ALA ALA GLY", "ALA GLY VAL ALA")]
    datasets = [create_noisy_dataset(model.mapping, model.starts[0]) for model in models]
    return ParameterSet(("VAL", "GLY", "ALA"), fit_bonded_tables(*datasets), 300.0, 10.0)


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("000189dd angle (0, 1, 12)", MoleculeKey("000189dd", "angle", (0, 1, 12))),
        ("c543fe79 3 17", MoleculeKey("c543fe79", "contact", (3, 17))),
        (
            "bond in ALA C-1 N=NH",
            SharedKey("bond", "residue", (Site("N", 0, "NH"), Site("C", -1)), "ALA"),
        ),
        ("bond of types CO NH", SharedKey("bond", "types", create_type_sites("NH", "CO"))),
        ("improper of types D C B A", SharedKey("improper", "types", create_type_sites(*"DCBA"))),
        (
            "angle of the backbone CA CA+1 CH3+2",
            SharedKey("angle", "backbone", (Site("CA"), Site("CA", 1), Site("CH3", 2))),
        ),
        ("dihedral about CH NH", SharedKey("dihedral", "axis", create_type_sites("CH", "NH"))),
    ],
)
def test_keys_have_the_text_form_of_released_files(text, key):
    assert (format_key(key), parse_key(text)) == (text, key)


@given(
    atom_names=st.lists(st.sampled_from(["", "CA", "C-1", "H5'", "Na+", "C 2"]), min_size=3),
    bead_type=st.sampled_from(["CH3_2", "C=O", "Mg+2", "in"]),
    offsets=st.tuples(*[st.integers(-12, 12)] * 3),
)
def test_keys_with_unusual_names_round_trip(atom_names, bead_type, offsets):
    sites = tuple(
        Site(name, offset, "" if offset else bead_type)
        for name, offset in zip(atom_names, offsets, strict=False)
    )
    key = SharedKey("angle", "residue", sites, "UNK")
    assert parse_key(format_key(key)) == key


@pytest.mark.parametrize("text", ["", "bond", "bond of types A", "spring of types A B"])
def test_an_unknown_key_is_rejected(text):
    with pytest.raises(InputError, match="unknown prior table key"):
        parse_key(text)


@pytest.mark.parametrize("path", STORED_MODELS, ids=lambda path: "/".join(path.parts[-2:]))
def test_a_stored_model_is_rewritten_with_the_same_digest(path):
    contents = modelfile.read_contents(path, "force field")
    assert (
        ForceField.from_stored(contents).to_stored().compute_digest() == contents.compute_digest()
    )


def test_a_force_field_is_rebuilt_from_its_parameter_set():
    for model in map(cgplugin.load, (TESTS / "format-3" / "model.safetensors", "water")):
        parameter_set = ParameterSet.from_force_field(model)
        rebuilt = parameterize_system(parameter_set, model.mapping, model.starts, model.cell)
        assert rebuilt.compute_digest() == model.compute_digest()


def test_shared_tables_survive_a_file_and_a_transfer(peptide_parameters, tmp_path):
    source, target = (create_peptide(s).mapping for s in ("GLY VAL", "ALA ALA VAL GLY GLY ALA"))
    model = parameterize_system(peptide_parameters, source)
    model = add_random_network(model, Architecture(4, 1, 4, 7.0))
    model.save(tmp_path / "model")
    expected = parameterize_system(replace(peptide_parameters, network=model.network), target)
    actual = transfer_force_field(cgplugin.load(tmp_path / "model"), target, expected.starts, None)
    assert actual.compute_digest() == expected.compute_digest()
    assert actual.mapping.type_indices.tolist() == [2, 2, 0, 1, 1, 2]
    assert len(actual.prior["bonds"]) == 5


def test_a_term_gets_the_table_of_its_highest_priority_key(peptide_parameters):
    mapping = create_peptide("GLY GLY").mapping
    tables = dict(peptide_parameters.bonded_tables["bonds"])
    tables[SharedKey("bond", "types", create_type_sites("GLY", "GLY"))] = next(
        iter(tables.values())
    )
    for expected_level in ("residue", "types", "backbone"):
        parameter_set = replace(peptide_parameters, bonded_tables={"bonds": tables})
        bonds = parameterize_system(parameter_set, mapping).prior["bonds"]
        key = bonds.keys[bonds.table_indices[0]]
        assert key.level == expected_level
        del tables[key]
    with pytest.raises(InputError, match="no parameters for the bond GLY of GLY1:CA – GLY of"):
        parameterize_system(parameter_set, mapping)


def test_charges_transfer_only_if_they_depend_on_the_bead_type():
    sodium, chloride = create_chain_mapping([11]), create_chain_mapping([17])
    source = Mapping.concatenate([sodium, chloride, sodium])
    target = Mapping.concatenate([chloride, sodium, sodium])

    def transfer_charges(charges):
        term, starts = ScreenedCoulomb(np.array(charges), 78.4, 0.1), np.zeros((1, 3, 3))
        model = ForceField(source, {}, None, 300.0, 1.0, starts, electrostatics=term)
        model = replace(model, has_intermolecular_terms=True)
        return transfer_force_field(model, target, starts, None).electrostatics.charges.tolist()

    assert transfer_charges([1.0, -1.0, 1.0]) == [-1.0, 1.0, 1.0]
    with pytest.raises(InputError, match="charges belong to its 3 beads, not to bead types"):
        transfer_charges([1.0, -1.0, 0.5])
