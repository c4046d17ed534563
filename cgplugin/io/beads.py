"""The text format of a mapping: one line per bead, with its type and its atom indices."""

import re
import zlib

import numpy as np

from cgplugin.cg.mapping import Mapping
from cgplugin.errors import InputError
from cgplugin.molecule import Molecule
from cgplugin.numerics.graphs import build_adjacency_lists
from cgplugin.runtime.files import PathLike, read_text, write_text

# Files without a checksum are recognized as unedited by comparison with this exact text.
_HEADER = """\
# One bead per line: its type, then its atoms, counted from 0 in the order of the topology.
# Edit it and pass it back with --beads. Masses and bonds follow from the atoms.
# A molecule that is left out is mapped like the first that equals it.
"""
_TYPE_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9_+'-]*")
_RANGE_PATTERN = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


def write_beads(path: PathLike, mapping: Mapping, atoms: np.ndarray | None = None) -> None:
    """Write `mapping` as text, with a checksum by which `is_edited` detects changes.

    `atoms` are the molecule's indices in the topology, if it is a selection.
    """
    write_text(path, _prepend_checksum(format_beads(mapping, atoms)))


def is_edited(path: PathLike) -> bool:
    """Return whether the file `path` lacks the valid checksum that `write_beads` gives it."""
    text = read_text(path)
    return text != _prepend_checksum(text.partition("\n")[2])


def _prepend_checksum(text: str) -> str:
    checksum = zlib.crc32(text.encode())
    return f"# Checksum {checksum:08x} protects your edits; do not update it.\n{text}"


def format_beads(mapping: Mapping, atoms: np.ndarray | None = None) -> str:
    """Return the text of a mapping file, without its checksum.

    Copies of a species are omitted if they are mapped like its first molecule.
    """
    molecule, masses, lines = mapping.molecule, mapping.masses, []
    atoms = np.arange(len(molecule)) if atoms is None else atoms
    neighbors = build_adjacency_lists(len(mapping), mapping.bonds)
    first_copies = {atom for copies in molecule.species_atom_indices for atom in copies[0].tolist()}
    listed_beads = (
        s.beads[:1] if mapping.groups[s.beads[0, 0]][0] in first_copies else s.beads
        for s in mapping.species
    )
    for bead in np.sort(np.concatenate([beads.ravel() for beads in listed_beads])).tolist():
        group, bonded = mapping.groups[bead], " ".join(map(str, neighbors[bead])) or "none"
        labels = " ".join(map(molecule.format_atom_label, group))
        comment = f"bead {bead}, {masses[bead]:.2f} Da, bonded to {bonded}: {labels}"
        ranges = _format_ranges(atoms[list(group)])
        lines.append(f"{mapping.types[bead]:<7} {ranges:<12} # {comment}\n")
    return _HEADER + "".join(lines)


def read_beads(path: PathLike, molecule: Molecule, atoms: np.ndarray | None = None) -> Mapping:
    """Read a mapping of `molecule`, whose indices in the topology are `atoms` if it is a selection.

    A molecule that the file omits is mapped like the first listed molecule of its species.
    """
    groups, types = [], []
    indices = range(len(molecule)) if atoms is None else atoms.tolist()
    index_map = {atom: index for index, atom in enumerate(indices)}
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        content = re.sub(r"(?<=\d)\s*[-–]\s*(?=\d)", "-", line.partition("#")[0])
        if words := re.findall(r'[^\s,;:"]+', content):
            location = f"{path}, line {line_number}"
            if not _TYPE_PATTERN.fullmatch(words[0]) or len(words) == 1:
                raise InputError(
                    f"{location}: expected a type that starts with a letter and then atom indices, "
                    f"as in 'CH3 0-3', or a comment after #; got {content.strip()[:40]!r}"
                )
            types.append(words[0])
            groups.append(
                [a for word in words[1:] for a in _parse_range(word, index_map, location)]
            )
    listed = Mapping.from_groups(molecule, groups, types)
    for copies in molecule.species_atom_indices:
        is_listed = np.isin(copies, list(listed.atom_to_bead)).any(axis=1)
        template = {atom: index for index, atom in enumerate(copies[is_listed.argmax()].tolist())}
        for bead in {listed.atom_to_bead[a] for a in template if a in listed.atom_to_bead}:
            group = [template[atom] for atom in listed.groups[bead] if atom in template]
            groups += copies[~is_listed][:, group].tolist()
            types += [listed.types[bead]] * int((~is_listed).sum())
    return Mapping.from_groups(molecule, groups, types)


def _parse_range(word: str, index_map: dict[int, int], location: str) -> list[int]:
    match = _RANGE_PATTERN.fullmatch(word)
    atoms = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
    if not atoms:
        raise InputError(f"{location}: expected an index or a range, as in 4 or 4-7, got {word!r}")
    if atoms[-1] > (last := next(reversed(index_map))):
        raise InputError(f"{location}: there is no atom {atoms[-1]}; expected 0 to {last}")
    for atom in (atom for atom in atoms if atom not in index_map):
        raise InputError(f"{location}: atom {atom} is a virtual site, or is outside `select`")
    return [index_map[atom] for atom in atoms]


def _format_ranges(indices: np.ndarray) -> str:
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return " ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
