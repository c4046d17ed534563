"""Readers of the particles of topology files other than PDB, and of trajectories that name them."""

import io
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from ase.data import chemical_symbols

from cgplugin.chemistry.elements import assign_elements, parse_element
from cgplugin.chemistry.structure import Structure
from cgplugin.errors import InputError
from cgplugin.io.formats import arrays, atoms, lammps
from cgplugin.io.formats.binary import build_optional_cell, import_mdanalysis
from cgplugin.io.formats.lammps_data import normalize_data_file
from cgplugin.io.formats.mdcrd import parse_prmtop_cell
from cgplugin.io.formats.pdb_models import read_first_model
from cgplugin.io.formats.text import decompress_file, open_lines
from cgplugin.io.pdb import read_fixed_width_text
from cgplugin.io.residues import index_residues
from cgplugin.molecule import Molecule, sorted_bonds
from cgplugin.runtime.files import get_format_suffix

MDANALYSIS_FORMATS = {".tpr": "TPR", ".gro": "GRO", ".psf": "PSF", ".data": "DATA", ".lmp": "DATA"}
MDANALYSIS_FORMATS |= dict.fromkeys((".prmtop", ".parm7"), "TOP")
_AMBER_SECTION = re.compile("TITLE|POINTERS|ATOM|MASS|RESIDUE|BOND|ANGLE|DIHEDRAL|AMBER_ATOM|BOX")
_NO_POSITIONS = np.empty((0, 3))


def get_mdanalysis_format(path: Path) -> str | None:
    """Return MDAnalysis's name of the format of a topology other than PDB, such as data.water."""
    has_prefix = path.name.startswith("data.") and get_format_suffix(path) not in (".pdb", ".ent")
    return MDANALYSIS_FORMATS.get(get_format_suffix(path), "DATA" if has_prefix else None)


def open_universe(path: Path) -> tuple[Any, Sequence[str], np.ndarray | None]:
    """Return a topology file as an MDAnalysis universe, its particles' type labels and its cell."""
    mdanalysis, file_format = import_mdanalysis(), get_mdanalysis_format(path) or "PDB"
    options: dict[str, Any] = {"topology_format": file_format, "to_guess": ()}
    if file_format == "TPR":
        with decompress_file(path) as source:
            universe = mdanalysis.Universe(str(source), **options)
        return universe, universe.atoms.types, None
    if file_format == "PDB":
        with open_lines(path) as (lines, _):
            model, connections = read_first_model(lines)
        text = "\n".join([model.box, *model.records, *connections, "END\n"])
    else:
        text = read_fixed_width_text(path)
    labels: dict[str, str] = {}
    if file_format == "DATA":
        text, options["atom_style"], labels = normalize_data_file(text, path)
    if file_format == "TOP" and "%FLAG CTITLE" in text:  # MDAnalysis rejects CHARMM's additions
        header, *sections = text.replace("%FLAG CTITLE", "%FLAG TITLE").split("%FLAG ")
        text = "%FLAG ".join([header, *filter(_AMBER_SECTION.match, sections)])
    if file_format in ("PDB", "GRO", "DATA"):
        options["format"] = file_format
    text = text.encode("ascii", "replace").decode()  # its readers count bytes
    stream = mdanalysis.lib.util.NamedStream(io.StringIO(text), f"topology.{file_format}")
    universe = mdanalysis.Universe(stream, **options)
    types = [labels.get(name, name) for name in getattr(universe.atoms, "types", ())]
    if file_format == "GRO" and universe.dimensions is not None:
        return universe, types, build_optional_cell(universe.dimensions)
    return universe, types, parse_prmtop_cell(text) if file_format == "TOP" else None


def read_with_mdanalysis(path: Path) -> Structure:
    """Read a GRO, TPR, PSF, PRMTOP or LAMMPS data file. Only GRO gives positions."""
    (universe, types, cell), file_format = open_universe(path), get_mdanalysis_format(path)
    particles, positions = universe.atoms, _NO_POSITIONS
    names = particles.names if hasattr(particles, "names") else _name_types(particles.types)
    residues = particles.resindices
    residue_names = tuple(map(str, getattr(particles, "resnames", ["UNK"] * len(names))))
    if file_format == "GRO":
        positions = particles.positions.astype(float)
        residues = index_residues(residues.tolist(), names, residue_names)[0]
    bonds = universe.bonds.indices.tolist() if hasattr(universe, "bonds") else []
    chain_attribute = "segids" if file_format == "PSF" else "chainIDs"
    molecule = replace(
        _create_molecule(names, residues, bonds, getattr(particles, "masses", ())),
        residue_names=residue_names,
        chain_ids=tuple(map(str, getattr(particles, chain_attribute, ()))),
        residue_numbers=tuple(particles.resids.tolist()),
    )
    symbols = getattr(particles, "elements", ())
    if file_format == "DATA":  # its names are its types, which are weaker evidence than names
        unnamed = replace(molecule, names=("?",) * len(molecule))
        molecule = replace(assign_elements(unnamed, (), types), names=molecule.names)
    else:
        molecule = assign_elements(
            molecule, symbols, types, positions if len(positions) else None, cell
        )
    return _create_structure(molecule, path, positions, cell, has_bonds=bool(bonds))


def read_ase_topology(path: Path) -> Structure:
    """Read the first frame of an XYZ file, a .traj file or a database."""
    with decompress_file(path, atoms.is_container(path)) as source:
        image, block = next(atoms.iterate_images(source))[0], next(atoms.read_atoms(source, None))
    positions, cell = block.positions[0], None if block.cells is None else block.cells[0]
    labels, numbers = image.info.get("atom_labels", ()), image.numbers
    if labels and all(map(str.isdecimal, labels)):
        values = set(map(int, labels))
        are_types = image.info["has_type_numbers"] or max(values) == len(values)
        if not are_types and values & {6, 7, 8} and max(values) < len(chemical_symbols):
            labels, numbers = (), np.array(labels, int)
    symbols = [chemical_symbols[number] for number in numbers]
    names = image.arrays.get("bead_types", _name_types(labels) or symbols)
    molecule = _create_molecule(names, masses=image.arrays.get("masses", ()))
    if labels:
        molecule = assign_elements(molecule, positions=positions, cell=cell)
    else:
        molecule = _apply_numbers(molecule, numbers)
    return _create_structure(molecule, path, positions, cell)


def read_lammps_dump_topology(path: Path) -> Structure:
    """Read the columns type, mass, element and mol of a dump's first frame."""
    snapshot = next(lammps.iterate_snapshots(path))
    columns = {
        name: snapshot.get_columns([name], str)[:, 0].tolist()
        for name in {"type", "typelabel", "mass", "element", "mol"}.intersection(snapshot.columns)
    }
    symbols = columns.get("element", [])
    types = columns.get("type", columns.get("typelabel", symbols or ["X"] * len(snapshot.rows)))
    masses = [float(mass) for mass in columns.get("mass", ())]
    if set(symbols) == {"C"} and len(set(types)) + len(set(masses)) > 1 + bool(masses):
        if not masses:
            raise InputError(
                f"the element column of {path} is C for all {len(set(types))} atom types, which is "
                "LAMMPS's default; set `dump_modify element`, dump the mass, or put a data file "
                "before it"
            )
        symbols = symbols if np.allclose(masses, 12.01, atol=0.02) else []
    residues = np.array(columns["mol"], int) if "mol" in columns else None
    molecule = _create_molecule(_name_types(types), residues, masses=masses)
    if symbols or masses:
        unnamed = replace(molecule, names=("?",) * len(molecule))
        labels = columns.get("typelabel", types)
        molecule = replace(assign_elements(unnamed, symbols, labels), names=molecule.names)
    return _create_structure(molecule, path)


def read_npz_topology(path: Path) -> Structure:
    """Read the arrays of a .npz file that identify its particles."""
    with decompress_file(path) as source:
        metadata = arrays.read_npz_metadata(source)
    if "symbols" in metadata and "numbers" not in metadata:
        symbols = metadata["symbols"].astype(str)
        metadata["numbers"] = np.reshape([parse_element(s) for s in symbols.flat], symbols.shape)
    if not {"numbers", "names"} & set(metadata):
        raise InputError(
            f"{path} does not identify its particles; add an array named numbers or bead_names, "
            "or put a topology before it"
        )
    rows = np.atleast_2d(metadata.get("numbers", [0] * len(metadata.get("names", ()))))
    if (rows != rows[0]).any() or not np.isin(rows[0], range(len(chemical_symbols))).all():
        raise InputError(f"the numbers in {path} must be atomic numbers, the same in every frame")
    numbers = rows[0].astype(int)
    labels = metadata["names"] if "names" in metadata else np.array(chemical_symbols)[numbers]
    bonds, masses = metadata.get("bonds", np.empty((0, 2), int)), metadata.get("masses", ())
    if len(labels) != len(numbers) or len(masses) not in (0, len(numbers)):
        raise InputError(
            f"the numbers, names and masses in {path} must have one length, got {len(numbers)}, "
            f"{len(labels)} and {len(masses)}"
        )
    if bonds.shape[1:] != (2,) or not np.isin(bonds, np.arange(len(numbers))).all():
        raise InputError(f"the bonds in {path} must be pairs of indices 0 to {len(numbers) - 1}")
    molecule = _create_molecule(
        _name_types(labels.astype(str).tolist()), None, bonds.tolist(), masses
    )
    return _create_structure(_apply_numbers(molecule, numbers), path, has_bonds="bonds" in metadata)


def read_mdtraj_topology(path: Path) -> Structure:
    """Read the topology that a file in MDTraj's HDF5 format stores as JSON."""
    with decompress_file(path) as source, h5py.File(source, "r") as file:
        content = json.loads(file["topology"][0])
    residues = [residue for chain in content["chains"] for residue in chain["residues"]]
    rows = sorted(
        (atom["index"], atom["name"], atom["element"], index, residue["name"], residue["resSeq"])
        for index, residue in enumerate(residues)
        for atom in residue["atoms"]
    )
    _, names, symbols, indices, residue_names, residue_numbers = zip(*rows, strict=True)
    molecule = replace(
        _create_molecule(names, indices, content["bonds"]),
        residue_names=residue_names,
        residue_numbers=residue_numbers,
    )
    symbols = tuple("EP" if symbol == "VS" else symbol for symbol in symbols)
    return _create_structure(assign_elements(molecule, symbols), path)


def _name_types(types: Sequence[str]) -> list[str]:
    """Return particle names for `types`, with the prefix T for a type number."""
    return [f"T{name}" if re.fullmatch(r"[\d.]+", name) else name for name in types]


def _create_molecule(
    names: Any, residues: Any = None, bonds: Any = (), masses: Any = ()
) -> Molecule:
    residues = [0] * len(names) if residues is None else residues
    return Molecule(
        (0,) * len(names),
        tuple(map(str, names)),
        tuple(np.unique(residues, return_inverse=True)[1].tolist()),
        ("UNK",) * len(names),
        sorted_bonds(bonds),
        tuple(map(float, masses)),
    )


def _apply_numbers(molecule: Molecule, numbers: np.ndarray) -> Molecule:
    """Set atomic numbers that a file specifies. Only an all-atom system's masses are examined."""
    if molecule.explicit_masses and 1 in numbers and numbers.all():
        return assign_elements(molecule, [chemical_symbols[number] for number in numbers])
    return replace(molecule, numbers=tuple(numbers.tolist()))


def _create_structure(
    molecule: Molecule,
    path: Path,
    positions: np.ndarray = _NO_POSITIONS,
    cell: np.ndarray | None = None,
    has_bonds: bool = False,
) -> Structure:
    structure = Structure.from_molecule(molecule, positions, path, cell=cell)
    # A topology may omit the bonds of rigid molecules, such as water.
    hydrogens = np.flatnonzero(structure.numbers == 1)
    has_all_bonds = has_bonds and bool(np.isin(hydrogens, structure.bonds).all())
    return replace(structure, has_all_bonds=has_all_bonds)
