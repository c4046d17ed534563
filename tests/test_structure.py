"""`Molecule`, `Structure`, and the annotations that the readers fill in."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from ase.build import molecule as build_atoms
from ase.io import write

from cgplugin.chemistry.inputs import to_structure
from cgplugin.errors import InputError
from cgplugin.io.libraries import read_library
from cgplugin.io.pdb import read_pdb
from cgplugin.io.topology import read_structure, read_topology
from cgplugin.io.trajectory_reader import open_trajectory_reader
from cgplugin.molecule import Molecule

PDB_TEXT = """\
HETATM    1  OX  OHX A  17       0.000   0.000   0.000  1.00  0.00           O1-
HETATM    2  HX  OHX A  17       0.960   0.000   0.000  1.00  0.00           H
HETATM    3 NA    NA B 301       4.000   0.000   0.000  1.00  0.00          NA1+
END
"""


@pytest.fixture
def pdb_path(tmp_path):
    (tmp_path / "ions.pdb").write_text(PDB_TEXT)
    return tmp_path / "ions.pdb"


def get_annotations(molecule):
    return molecule.chain_ids, molecule.residue_numbers, molecule.formal_charges


@pytest.mark.parametrize("read", [read_pdb, read_topology, read_structure])
def test_pdb_readers_fill_annotations(pdb_path, read):
    molecule = read(pdb_path).molecule
    assert get_annotations(molecule) == (("A", "A", "B"), (17, 17, 301), (-1, 0, 1))
    assert (molecule.residues, molecule.bonds) == ((0, 0, 1), ((0, 1),))
    assert molecule.format_atom_label(2).startswith("NA2:")


def test_gro_reader_fills_residue_numbers(tmp_path):
    rows = (
        "   42SOL     OW    1   0.000   0.000   0.000\n   44NA      NA    2   0.400   0.000   0.000"
    )
    (tmp_path / "a.gro").write_text(f"title\n2\n{rows}\n   2.0   2.0   2.0\n")
    assert get_annotations(read_topology(tmp_path / "a.gro").molecule) == ((), (42, 44), ())


def test_rdkit_input_fills_formal_charges():
    expected = (0, 0, 0, -1, 0, 0, 0)
    assert to_structure("CC(=O)[O-]").molecule.formal_charges == expected
    assert read_library(["CC(=O)[O-]"]).entries[0].molecule.formal_charges == expected


def test_subset_and_join_keep_annotations(pdb_path):
    molecule = read_pdb(pdb_path).molecule
    joined = Molecule.join([molecule.subset([2]), molecule.subset([0, 1])])
    assert get_annotations(joined) == (("B", "A", "A"), (301, 17, 17), (1, -1, 0))
    assert (joined.residues, joined.bonds) == ((0, 1, 1), ((1, 2),))
    partly_annotated = Molecule.join([molecule, molecule.without_annotations()])
    assert get_annotations(partly_annotated) == ((), (), ())


def test_annotations_are_stored_under_optional_keys(pdb_path):
    molecule = replace(read_pdb(pdb_path).molecule, explicit_masses=(14.0, 3.0, 23.0))
    loaded = Molecule.from_manifest(json.loads(json.dumps(molecule.to_manifest())))
    assert (loaded, get_annotations(loaded)) == (molecule, get_annotations(molecule))
    released_keys = ["numbers", "names", "residues", "residue_names", "bonds", "given_masses"]
    assert list(molecule.without_annotations().to_manifest()) == released_keys


def test_annotations_do_not_affect_equality_species_or_the_model_digest(alanine):
    molecule = alanine.mapping.molecule
    first, second = (
        replace(molecule, chain_ids=(chain_id,) * 22, residue_numbers=(number,) * 22)
        for chain_id, number in (("A", 1), ("B", 7))
    )
    assert (first, hash(first)) == (molecule, hash(molecule))
    assert len(Molecule.join([first, second]).species_atom_indices) == 1
    annotated = replace(alanine, mapping=replace(alanine.mapping, molecule=first))
    assert annotated.compute_digest() == alanine.compute_digest()


def test_structure_without_fragment_charges_is_rejected_as_predictor_input():
    (entry,) = read_library(["C[NH3+]"]).entries
    with pytest.raises(InputError, match="no fragment charges"):
        to_structure(entry)
    assert to_structure(entry.atoms()).charge == entry.charge == 1


def test_incomplete_xyz_frame_before_the_last_is_rejected(tmp_path):
    write(path := tmp_path / "run.xyz", [build_atoms("H2O")] * 3)
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(np.delete(lines, 8)))
    with pytest.raises(InputError, match=r"damaged.*expected 3 complete atom lines, got 2"):
        list(open_trajectory_reader(path).read_blocks())


def test_topology_readers_do_not_import_rdkit_or_h5py_unnecessarily():
    program = """
import sys
from cgplugin.io.pdb import locate_pdb, read_pdb
read_pdb(locate_pdb("alanine-dipeptide"))
print("h5py" in sys.modules)
from cgplugin.io.topology import read_structure
read_structure(locate_pdb("alanine-dipeptide"))
print("rdkit" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\nFalse\n"
