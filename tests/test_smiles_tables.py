"""The columns, headers and quoting of SMILES tables."""

import pytest
from rdkit import Chem

from cgplugin.chemistry.records import read_records
from cgplugin.errors import InputError


@pytest.fixture
def read_table(tmp_path):
    def parse_record(record):
        try:
            return record.name, Chem.MolToSmiles(record.parse())
        except InputError:
            return record.name, None

    def read(text):
        (tmp_path / "in.csv").write_text(text, "utf-8")
        return list(map(parse_record, read_records(tmp_path / "in.csv")))

    return read


@pytest.mark.parametrize(
    "template",
    [
        "{smiles} {name}",
        "{smiles}\t{name}\t4.2",
        '{smiles},"{name}"',
        "{name};{smiles}",
        "{name}\t{smiles}",
        "{smiles} |$;;$| {name}",
        "{smiles}\t|$;;$|\t{name}",
        "SMILES\n{smiles} {name}",
        "# smiles of two alcohols\n{smiles} {name}",
        "#smiles name\n{smiles} {name}",
        "smiles name pIC50\n{smiles} {name} 4.2",
        "No name smiles\n1 {name} {smiles}",
        "smiles\tname\tpIC50\tseries\n{smiles}\t{name}\t4.2\tB",
        "smiles,name,pIC50\n{smiles},{name},4.2",
        '"pIC50", "Name", "SMILES"\n"4.2", "{name}", "{smiles}"',
        "series;Molecule ChEMBL ID;canonical_smiles;\nC;{name};{smiles};",
        "sep=;\npIC50;mol;Compound\n4,2;{smiles};{name}",
        "Exported SMILES\n\n,,\n,smiles,solvent\n0,{smiles},{name}",
        "SMILES export\nsmiles\tpIC50\tname\n{smiles}\t4.2\t{name}",
        "cid\tcanonicalsmiles\tisosmiles\tcmpdname\n1\tC\t{smiles}\t{name}",
        'name,cxsmiles\n"{name}","{smiles} |atomProp:0.a.b,$;;$|"',
    ],
)
def test_layouts_give_the_same_names_and_molecules(read_table, template):
    expected = [("ethyl alcohol", "CCO"), ("1,2-ethanediol", "OCCO")]
    *header, row = template.split("\n")
    rows = (row.format(name=name, smiles=smiles) for name, smiles in expected)
    assert read_table("\n".join([*header, *rows, "", " "])) == expected


def test_invalid_rows_fail_individually(read_table):
    text = 'name,smiles\na,C1C\nb,\n"c,CC\n#4,CN\n,,\n"e\n""f""",CO\nname,smiles\n,CF\n'
    expected = [("a", None), ("b", None), ("c", "CC"), ("#4", "CN"), ('e "f"', "CO"), ("CF", "CF")]
    assert read_table(text) == expected


def test_names_and_numbers_are_not_mistaken_for_titles(read_table):
    assert read_table("CCO smiles_1\nCO CO\n") == [("smiles_1", "CCO"), ("CO", "CO")]
    assert read_table("smiles,pIC50\nCCO,4.2\n") == [("CCO", "CCO")]


@pytest.mark.parametrize("header", ["", "id,solute_smiles,solvent_smiles\n"])
def test_several_smiles_columns_are_rejected(read_table, header):
    with pytest.raises(InputError, match=r"columns 2 and 3 .* title 'smiles'"):
        read_table(header + "1,CCO,O\n2,CN,O\n")
