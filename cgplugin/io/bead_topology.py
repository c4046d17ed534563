"""Topologies of beads: PDB and PSF files, OpenMM topologies, and the bead types that they imply.

A PDB file names each bead after one of its atoms. The PSF file beside it adds the bead types and
the masses. In an OpenMM topology from `create_bead_topology`, the names are the types.
"""

import io
import re
from collections.abc import Iterator, Sequence
from itertools import batched, cycle
from pathlib import Path
from string import ascii_lowercase, ascii_uppercase, digits

import numpy as np
from ase.geometry import cell_to_cellpar
from openmm import app

from cgplugin.cg.forcefield import ForceField
from cgplugin.cg.mapping import Mapping
from cgplugin.cg.transfer import build_mapping_from_types
from cgplugin.chemistry.structure import Structure
from cgplugin.errors import InputError
from cgplugin.io.bead_labels import BeadLabel, label_beads, name_species_beads
from cgplugin.io.formats.binary import import_mdanalysis
from cgplugin.io.pdb import create_atom_topology, set_topology_cell
from cgplugin.molecule import Molecule, sorted_bonds
from cgplugin.numerics import cells
from cgplugin.numerics.graphs import build_adjacency_lists
from cgplugin.numerics.unwrap import unwrap_molecules
from cgplugin.runtime.files import PathLike, read_text, write_text

_SIGNATURE = "cgplugin beads"  # in a remark at the start of both files
_TYPED_RESIDUE = "CGB"  # the residue name of beads that are named by their types
_MAX_PDB_SERIAL, _MAX_PDB_RESIDUE = 99_999, 9_999
_PSF_TYPE = re.compile("[!-~]{1,6}")  # VMD misreads a line with a longer type
_PSF_EMPTY_SECTIONS = ("NTHETA", "NPHI", "NIMPHI", "NDON", "NACC")
type _Names = tuple[tuple[str, str], ...]  # per bead, the residue name and the bead name


def create_bead_topology(mapping: Mapping, cell: np.ndarray | None = None) -> app.Topology:
    """Return the beads as an OpenMM topology, each named by its type and in its own residue."""
    count = len(mapping)
    beads = Molecule(
        (0,) * count, mapping.types, tuple(range(count)), (_TYPED_RESIDUE,) * count, mapping.bonds
    )
    return set_topology_cell(create_atom_topology(beads), cell)


def write_bead_files(
    path: Path, mapping: Mapping, positions: np.ndarray, cell: np.ndarray | None = None
) -> None:
    """Write the PDB file `path` with `positions` (beads, 3) in Å, and the PSF file beside it.

    A PSF file that another program wrote is kept.
    """
    labels, psf_path = label_beads(mapping), path.with_suffix(".psf")
    write_text(path, "\n".join(_format_pdb(mapping, labels, positions, cell)) + "\n")
    if not psf_path.exists() or _has_signature(psf_path):
        write_text(psf_path, "\n".join(_format_psf(mapping, labels)) + "\n")


def _format_pdb(
    mapping: Mapping, labels: list[BeadLabel], positions: np.ndarray, cell: np.ndarray | None
) -> Iterator[str]:
    """Numbers wrap around, since ASE and MDAnalysis do not read OpenMM's hexadecimal ones."""
    yield f"REMARK 999 {_SIGNATURE}; the PSF file of the same name has their types and masses"
    if cell is not None:
        pattern = "CRYST1{:9.3f}{:9.3f}{:9.3f}{:7.2f}{:7.2f}{:7.2f} P 1           1"
        yield pattern.format(*cell_to_cellpar(cell))
    chain_ids = dict.fromkeys(label.chain_id for label in labels)
    unused = [c for c in ascii_uppercase + ascii_lowercase + digits if c not in chain_ids]
    letters = cycle(unused or "Z")
    chain_letters = {name: name if len(name) == 1 else next(letters) for name in chain_ids}
    # Readers bond the consecutive residues of a chain, so each polymer ends in a TER record.
    polymers = mapping.molecule_indices.copy()
    for species in mapping.species:
        if len(set(species.mapping.molecule.residues)) == 1:
            polymers[species.beads] = -1
    for bead, (label, position) in enumerate(zip(labels, positions.tolist(), strict=True)):
        name = label.name if len(label.name) == 4 or len(label.symbol) == 2 else f" {label.name}"
        number = label.residue_number
        number = number if -1_000 < number < 0 else number % (_MAX_PDB_RESIDUE + 1)
        coordinates = "".join(f"{value:8.3f}"[:8] for value in position)
        yield (
            f"ATOM  {(bead + 1) % (_MAX_PDB_SERIAL + 1):5} {name:4} {label.residue_name:>3}".ljust(
                21
            )
            + f"{chain_letters[label.chain_id]}{number:4}{label.insertion_code:4}{coordinates}"
            + f"  1.00  0.00{label.symbol.upper():>12}  "
        )
        is_last = bead + 1 == len(labels) or labels[bead + 1].chain_id != label.chain_id
        if is_last or polymers[bead + 1] != polymers[bead]:
            yield "TER"
    if len(labels) <= _MAX_PDB_SERIAL:
        for bead, neighbors in enumerate(build_adjacency_lists(len(labels), mapping.bonds)):
            for batch in batched(neighbors, 4):
                yield "CONECT" + "".join(f"{index + 1:5}" for index in (bead, *batch))
    yield "END"


def _format_psf(mapping: Mapping, labels: list[BeadLabel]) -> Iterator[str]:
    """The NAMD variant of the format has fields that are separated by spaces."""
    long_types = [name for name in mapping.type_names if not _PSF_TYPE.fullmatch(name)]
    aliases = {name: f"@{index}" for index, name in enumerate(long_types, 1)}
    yield f"PSF NAMD\n\n{1 + len(aliases):8} !NTITLE\n REMARKS {_SIGNATURE}"
    yield from (f" REMARKS type {alias} is {name}" for name, alias in aliases.items())
    yield f"\n{len(labels):8} !NATOM"
    rows = zip(labels, mapping.types, mapping.masses.tolist(), strict=True)
    for serial, (label, bead_type, mass) in enumerate(rows, 1):
        yield (
            f"{serial:8} {label.chain_id:4} {label.residue_number:<4} {label.residue_name:4} "
            f"{label.name:4} {aliases.get(bead_type, bead_type):6} {0:9.6f} {mass:13.6f} {0:11}"
        )
    yield f"\n{len(mapping.bonds):8} !NBOND: bonds"
    for batch in batched(mapping.bonds, 4):
        yield "".join(f"{i + 1:8}{j + 1:8}" for i, j in batch)
    yield from (f"\n{0:8} !{section}\n" for section in _PSF_EMPTY_SECTIONS)


def _has_signature(path: Path) -> bool:
    with path.open("rb") as file:
        return _SIGNATURE.encode() in file.read(80)


def read_bead_topology(path: Path) -> Structure | None:
    """Read a file of `write_bead_files`, or return None for any other file.

    The particles have no elements, are named by their bead types, and have their masses and bonds.
    """
    if path.suffix not in (".pdb", ".psf") or not _has_signature(path):
        return None
    psf_path = path.with_suffix(".psf")
    if not (psf_path.is_file() and _has_signature(psf_path)):
        raise InputError(
            f"{path} holds beads, whose types and masses are in a PSF file; copy the run's "
            f"topology.psf to {psf_path}"
        )
    full_names = dict(re.findall(r"REMARKS type (@\d+) is (.*)", read_text(psf_path)))
    try:
        with import_mdanalysis().topology.PSFParser.PSFParser(str(psf_path)) as parser:
            beads = import_mdanalysis().Universe(parser.parse(), to_guess=()).atoms
    except (ValueError, IndexError, StopIteration) as error:
        raise InputError(f"{psf_path} cannot be read as a PSF file ({error})") from error
    molecule = Molecule(
        (0,) * len(beads),
        tuple(full_names.get(name, name) for name in beads.types),
        tuple(beads.resindices.tolist()),
        tuple(beads.resnames),
        sorted_bonds(beads.bonds.indices.tolist()),
        tuple(beads.masses.tolist()),
        chain_ids=tuple(beads.segids),
        residue_numbers=tuple(beads.resids.tolist()),
    )
    if path == psf_path:
        return Structure.from_molecule(molecule, np.empty((0, 3)), path, has_all_bonds=True)
    names, positions, cell = _parse_pdb(path)
    if names != tuple(zip(beads.resnames, beads.names, strict=True)):
        raise InputError(
            f"{path} and {psf_path} must list the same beads, got {len(names):,} and "
            f"{len(beads):,} with different names; use the two files of one run"
        )
    return Structure.from_molecule(molecule, positions, path, has_all_bonds=True, cell=cell)


def _parse_pdb(path: Path) -> tuple[_Names, np.ndarray, np.ndarray | None]:
    """Return the names as written, the positions and the cell of the first model."""
    lines = read_text(path).partition("\nEND")[0].splitlines()
    records = [line for line in lines if line.startswith(("ATOM", "HETATM"))]
    names = tuple((line[17:21].strip(), line[12:16].strip()) for line in records)
    try:
        positions = np.array([(line[30:38], line[38:46], line[46:54]) for line in records], float)
        boxes = [np.array(line[6:54].split(), float) for line in lines if line.startswith("CRYST1")]
    except ValueError as error:
        raise InputError(f"{path} cannot be read as a PDB file ({error})") from error
    has_cell = bool(boxes) and boxes[0][:3].prod() > 2  # lengths of 0 or 1 mean no cell
    return names, positions, cells.build_cell(boxes[0]) if has_cell else None


def match_bead_pdb(
    force_field: ForceField, path: PathLike
) -> tuple[Mapping, np.ndarray, np.ndarray | None] | None:
    """Return the mapping, unwrapped positions and cell of a PDB file of the force field's beads.

    The file may be a run's topology.pdb, or a frame that another program saved with that topology.
    For any other file, the result is None.
    """
    mapping, path = force_field.mapping, Path(path)
    if path.suffix.lower() != ".pdb" or not path.is_file() or mapping.mapping_scheme == "atoms":
        return None
    try:
        names, positions, cell = _parse_pdb(path)
    except InputError:  # the reader of atoms handles or reports irregular files
        return None
    if {residue for residue, _ in names} == {_TYPED_RESIDUE}:
        types = _expand_type_names(mapping, [name for _, name in names])
    elif not (types := _match_species(mapping, names)):
        return None
    if tuple(types) != mapping.types:
        mapping = build_mapping_from_types(force_field, types)
    return mapping, unwrap_molecules(positions, cell, mapping.bonds), cell


def find_bead_types(mapping: Mapping, topology: app.Topology) -> list[str]:
    """Return the type of each particle of `topology`, among the types of `mapping`.

    The particles may be named as in `write_bead_files`, or by their types. The atoms of a model
    with the scheme "atoms" are also recognized by element. An unknown name is returned unchanged.
    """
    particles = list(topology.atoms())
    names = [particle.name for particle in particles]
    if types := _match_species(mapping, tuple((p.residue.name, p.name) for p in particles)):
        return types
    types = _expand_type_names(mapping, names)
    if mapping.mapping_scheme == "atoms" and not set(types) <= set(mapping.type_names):
        return [p.element.symbol if p.element else p.name for p in particles]
    return types


def _expand_type_names(mapping: Mapping, names: Sequence[str]) -> list[str]:
    """Restore the types that a PDB file truncated to 4 characters, where that is unambiguous."""
    if [name[:4] for name in names] == [name[:4] for name in mapping.types]:
        return list(mapping.types)
    prefixes = [name[:4] for name in mapping.type_names]
    full_names = {name[:4]: name for name in mapping.type_names if prefixes.count(name[:4]) == 1}
    return [full_names.get(name, name) for name in names]


def _match_species(mapping: Mapping, names: _Names) -> list[str]:
    """Return the types of whole molecules of `mapping` that have `names`, or an empty list."""
    templates: dict[_Names, set[tuple[str, ...]]] = {}
    for species, written in zip(mapping.species, name_species_beads(mapping), strict=True):
        for template in (written, _standardize_names(written)):
            templates.setdefault(template, set()).add(species.mapping.types)
    lengths = sorted(set(map(len, templates)), reverse=True)
    types: list[str] = []
    while (start := len(types)) < len(names):
        matches = next(filter(None, (templates.get(names[start : start + n]) for n in lengths)), ())
        if len(matches) != 1:
            return []
        types += next(iter(matches))
    return types


def _standardize_names(names: _Names) -> _Names:
    """Return `names` as the PDB readers of OpenMM and MDTraj rename them, such as WAT to HOH."""
    distinct = list(dict.fromkeys(names))
    records = (
        f"ATOM      1 {name:4} {residue:>3}".ljust(21) + f"A{index % 2:4}{0:12}{0:8}{0:8}{'EP':>24}"
        for index, (residue, name) in enumerate(distinct)
    )
    atoms = app.PDBFile(io.StringIO("\n".join(records))).topology.atoms()
    renamed = dict(zip(distinct, ((atom.residue.name, atom.name) for atom in atoms), strict=True))
    return tuple(renamed[name] for name in names)
