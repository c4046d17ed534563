"""PDB files of simulation systems, through OpenMM, whose residue templates provide the bonds."""

import io
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from ase.data import chemical_symbols
from openmm import Vec3, app, unit

from cgplugin.chemistry.bonding import (
    find_undeclared_bonds,
    has_placeholder_coordinates,
    infer_bonds,
)
from cgplugin.chemistry.elements import assign_elements
from cgplugin.chemistry.structure import Structure
from cgplugin.errors import InputError
from cgplugin.io.formats.pdb_models import Model, read_first_model
from cgplugin.io.formats.text import open_lines
from cgplugin.io.residues import index_residues
from cgplugin.modelfile import BUNDLED
from cgplugin.molecule import Molecule, sorted_bonds
from cgplugin.numerics import cells
from cgplugin.runtime.files import PathLike, read_text, write_text

MAX_ATOMS = 200_000
_COPY_MARKER = "~"  # an insertion code that separates molecules with one residue number
_MAX_HYDROGEN_BOND_LENGTH = 1.6  # Å, of a covalent bond


def locate_pdb(molecule: PathLike) -> Path:
    """Return the path of a PDB file, given that path or the name of a bundled molecule."""
    bundled = {path.parent.name: path for path in BUNDLED.glob("*/molecule.pdb")}
    if Path(molecule).is_file():
        return Path(molecule)
    if str(molecule) in bundled:
        return bundled[str(molecule)]
    raise InputError(f"there is no file {molecule}; expected a PDB file or {' or '.join(bundled)}")


def read_pdb(path: PathLike) -> Structure:
    """Read the first model of a file of up to `MAX_ATOMS` atoms, which must include hydrogens."""
    with open_lines(Path(path)) as (lines, _):
        structure = _parse_lines(lines, Path(path), MAX_ATOMS)
    for atom in (a for a in structure.topology.atoms() if not a.element and 1 in structure.numbers):
        raise InputError(
            f"atom {atom.id} ({atom.name}) of {path} has no known element; "
            "write its symbol in columns 77 and 78"
        )
    if 1 not in structure.numbers:
        raise InputError(
            f"{path} has no hydrogens; add them first, for example with PDBFixer or "
            "OpenMM's Modeller.addHydrogens"
        )
    return structure


def read_fixed_width_text(path: PathLike) -> str:
    """Read a text file, replacing the no-break spaces of text copied from a web page."""
    return read_text(path).replace("\N{NO-BREAK SPACE}", " ")


def list_atom_records(text: str) -> list[str]:
    """Return the atom records in the first model of PDB `text`, without alternate locations."""
    return read_first_model(io.StringIO(text))[0].list_atom_records()


def read_pdb_particles(path: PathLike) -> Structure:
    """Read the first model of a file, whose particles may be beads or virtual sites."""
    with open_lines(Path(path)) as (lines, _):
        return _parse_lines(lines, Path(path))


def parse_pdb_particles(text: str, path: Path) -> Structure:
    """Parse the first model of PDB `text`, as `read_pdb_particles` would from the file `path`."""
    return _parse_lines(io.StringIO(text), path)


def _parse_lines(lines: Iterator[str], path: Path, max_atoms: float = np.inf) -> Structure:
    model, connections = read_first_model(lines)
    if (atom_count := len(model.list_atom_records())) > max_atoms:
        raise InputError(f"{path} has {atom_count:,} atoms; the limit is {max_atoms:,}")
    try:
        model = model._replace(records=_remove_repeated_records(model.records))
        records, names = _rewrite_records(model)
        with warnings.catch_warnings(action="ignore"):  # about irregularities that it handles
            pdb = app.PDBFile(io.StringIO("\n".join([model.box, *records, *connections])))
        positions = np.array(pdb.positions.value_in_unit(unit.angstrom))
        for atom, name in zip(pdb.topology.atoms(), names, strict=True):
            atom.name = name if atom.name.startswith(_COPY_MARKER) else atom.name
            atom.residue.insertionCode = atom.residue.insertionCode.replace(_COPY_MARKER, " ")
    except InputError:
        raise
    except Exception as error:  # the reader raises arbitrary exception types
        raise InputError(
            f"{path} cannot be read as a PDB file; expected ATOM records in the standard columns"
        ) from error
    topology, vectors = pdb.topology, pdb.topology.getPeriodicBoxVectors()
    cell = None if vectors is None else np.array(vectors.value_in_unit(unit.angstrom))
    if cell is not None and not cells.compute_volume(cell) > 2:  # lengths of 0 or 1 mean no cell
        cell = None
    topology.setPeriodicBoxVectors(None)
    atoms = list(topology.atoms())
    numbers = np.array([atom.element.atomic_number if atom.element else 0 for atom in atoms])
    residues = np.array([atom.residue.index for atom in atoms])
    _attach_hydrogens(topology, names, numbers, residues, positions)
    chain_ids = tuple(atom.residue.chain.id.strip() for atom in atoms)
    formal_charges = tuple(atom.formalCharge or 0 for atom in atoms)
    molecule = Molecule(
        tuple(numbers.tolist()),
        tuple(atom.name for atom in atoms),
        tuple(residues.tolist()),
        tuple(atom.residue.name for atom in atoms),
        sorted_bonds((first.index, second.index) for first, second in topology.bonds()),
        chain_ids=chain_ids if any(chain_ids) else (),
        residue_numbers=tuple(int(atom.residue.id) for atom in atoms),
        formal_charges=formal_charges if any(formal_charges) else (),
    )
    if 1 in numbers and (missing := find_undeclared_bonds(molecule, positions).tolist()):
        for i, j in missing:
            topology.addBond(atoms[i], atoms[j])
        molecule = replace(molecule, bonds=sorted_bonds([*molecule.bonds, *missing]))
    return Structure.from_molecule(molecule, positions, path, cell=cell, topology=topology)


def _remove_repeated_records(records: list[str]) -> list[str]:
    """Remove a line that repeats the previous one, including its serial number."""
    return [
        line for line, previous in zip(records, ["", *records], strict=False) if line != previous
    ]


def _rewrite_records(model: Model) -> tuple[list[str], list[str]]:
    """Return records that OpenMM reads correctly, and the atoms' original names.

    OpenMM guesses elements from names alone, and keeps one atom of each name in a residue.
    """
    records, chain_count, keys = model.list_atom_records(), 0, []
    for record in model.records:
        if record[0] == "T":
            chain_count += 1
        else:
            keys.append((chain_count, record[17:27]))
    names, residue_names = ([r[i : i + 4].strip() for r in records] for i in (12, 17))
    residue_indices, copies = index_residues(keys, names, residue_names)
    residues = residue_indices.tolist()
    labels = Molecule((0,) * len(names), tuple(names), tuple(residues), tuple(residue_names), ())
    symbols, positions = [record[76:78] for record in records], model.parse_positions()
    numbers = assign_elements(labels, symbols, (), positions, model.parse_cell()).numbers
    name_counts = Counter(zip(residues, names, strict=True))
    for index, record in enumerate(records):
        name, code, symbol = record[12:16], record[26], symbols[index]
        if name_counts[residues[index], names[index]] > 1:  # any 3 characters that are distinct
            name = _COPY_MARKER + "".join(chr(33 + index // 90**k % 90) for k in range(3))
        if symbol.strip() != "D" or not numbers[index]:
            symbol = chemical_symbols[numbers[index]] if numbers[index] else "EP"
        code = _COPY_MARKER if copies[index] % 2 else code
        records[index] = (
            f"{record[:12]}{name}{record[16:26]}{code}{record[27:76]}{symbol:>2}{record[78:]}"
        )
    rewritten = iter(records)
    return [record if record[0] == "T" else next(rewritten) for record in model.records], names


def _attach_hydrogens(
    topology: app.Topology,
    names: list[str],
    numbers: np.ndarray,
    residues: np.ndarray,
    positions: np.ndarray,
) -> None:
    """Bond by distance the hydrogens whose `names` OpenMM's templates omit or misinterpret.

    For example, CHARMM's HT1 belongs to the nitrogen of a terminus, or to the carbon of a cap.
    """
    bonds = np.array([(i.index, j.index) for i, j in topology.bonds()], int).reshape(-1, 2)
    lengths = np.linalg.norm(positions[bonds[:, 0]] - positions[bonds[:, 1]], axis=1)
    is_loose = numbers == 1
    is_loose[bonds[lengths < _MAX_HYDROGEN_BOND_LENGTH]] = False
    if not is_loose.any() or has_placeholder_coordinates(positions):
        return
    # The offset separates residues, so placeholder coordinates give no quadratic pair count.
    candidates = numbers * np.isin(residues, residues[is_loose])
    pairs = infer_bonds(candidates, residues, positions + 100.0 * residues[:, None], None)
    pairs, atoms = np.vstack([pairs, pairs[:, ::-1]]), list(topology.atoms())
    pairs = pairs[is_loose[pairs[:, 0]] & (numbers[pairs[:, 1]] > 1)]
    declared = set(sorted_bonds(bonds[is_loose[bonds].any(1)].tolist()))
    parents = {h: other for h, other in sorted(pairs.tolist()) if (h, other) not in declared}
    parents = {h: other for h, other in parents.items() if (other, h) not in declared}
    is_wrong = np.isin(bonds, list(parents)).any(1)
    for hydrogen in np.intersect1d(bonds[is_wrong], list(parents)):
        atoms[int(hydrogen)].name = names[int(hydrogen)]
    # OpenMM has no public method that removes a bond.
    topology._bonds = [b for b, wrong in zip(topology.bonds(), is_wrong, strict=True) if not wrong]
    for hydrogen, other in parents.items():
        topology.addBond(atoms[other], atoms[hydrogen])


def create_atom_topology(molecule: Molecule) -> app.Topology:
    """Return `molecule` as an OpenMM topology with one chain."""
    topology = app.Topology()
    chain = topology.addChain()
    names = dict(zip(molecule.residues, molecule.residue_names, strict=True))
    residues = {index: topology.addResidue(name, chain) for index, name in names.items()}
    atoms = [
        topology.addAtom(name, app.Element.getByAtomicNumber(z) if z else None, residues[residue])
        for name, z, residue in zip(
            molecule.names, molecule.numbers, molecule.residues, strict=True
        )
    ]
    for i, j in molecule.bonds:
        topology.addBond(atoms[i], atoms[j])
    return topology


def set_topology_cell(topology: app.Topology, cell: np.ndarray | None) -> app.Topology:
    """Set the lower-triangular `cell` (3, 3) in Å on `topology` in place, and return it."""
    vectors = None if cell is None else [Vec3(*row) for row in cell.tolist()] * unit.angstrom
    topology.setPeriodicBoxVectors(vectors)
    return topology


def write_pdb(path: PathLike, topology: app.Topology, positions: np.ndarray) -> None:
    """Write one model with `positions` (N, 3) in Å."""
    text = io.StringIO()
    if topology.getPeriodicBoxVectors() is not None:
        header = io.StringIO()
        app.PDBFile.writeHeader(topology, header)
        text.write(header.getvalue().splitlines(keepends=True)[-1])  # CRYST1, without the date
    app.PDBFile.writeModel(topology, positions * unit.angstrom, text, keepIds=True)
    app.PDBFile.writeFooter(topology, text)
    write_text(path, text.getvalue())
