"""Parsers of one molecule's text. Formats with bond orders give RDKit molecules, others Atoms."""

import io
import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from rdkit import Chem, rdBase

from cgplugin.chemistry import labels, v2000
from cgplugin.chemistry.bonding import BOND_TOLERANCE, find_covalent_pairs
from cgplugin.chemistry.inputs import sanitize_molecule
from cgplugin.chemistry.ions import MULTIPLE_BONDS_KEY
from cgplugin.chemistry.splitting import select_first_locations
from cgplugin.errors import InputError
from cgplugin.units import BOHR

ASE_JSON_PREFIX = "_JSON "  # in extended XYZ, it marks a value that is encoded as JSON
_KEY_VALUE_TEMPLATE = r"(?i)(?<![^\s,;])(?:{})(?:\s*[=:]\s*|\s+(?=[-+−]?\d))\"?([^\s,;\"]+)"
_XYZ_PROPERTY_PATTERNS = {
    "charge": re.compile(_KEY_VALUE_TEMPLATE.format("(?:total_?|net_?)?charge|chrg")),
    "multiplicity": re.compile(_KEY_VALUE_TEMPLATE.format("multiplicity|mult|spin")),
}
_XYZ_ATOM_PATTERN = re.compile(
    r"\s*(?:\d+\s+)?(\d*[A-Za-z]{1,3}(?![a-z])[^\s,]*|\d+)(?:[\s,]+[-+−]?\.?\d[^\s,]*){3}"
)
_XYZ_UNIT_PATTERN = re.compile(
    r"(?i)(?:(?<!\w)(?<!energy )(?:length_|distance_)?units?[\s=:\"]+|^\s*|\(|"
    r"(?:coordinates|geometry|positions) in )"
    r"(?:(?P<bohr>bohrs?)|ang(?:stro?e?ms?)?|å)(?![\w-])"
)
_STANDARD_MOL_PATTERN = re.compile(r"(?:.*\n){4}(?:M  |(?:.{5}\.\d{4}){3} \S)")
_MOL2_MULTIPLE_BOND_PATTERN = re.compile(r"(?im)^\s*\d+\s+(\d+)\s+(\d+)\s+(?:2|3|ar)\b")
_DELOCALIZED_BOND = Chem.MolFromSmarts("*:;!@*")  # as some programs type a carboxylate
MOL2_SITE_TYPES = ("LP", "LPH", "EP")  # lone pairs and σ-holes


def parse_mol(text: str) -> Chem.Mol | Atoms:
    """Parse a V2000 or V3000 record, keeping its hydrogens.

    A 3D record with hydrogens gives Atoms if it omits the formal charges that its bonds require.
    """
    with rdBase.BlockLogs():
        is_standard = _STANDARD_MOL_PATTERN.match(text)
        molecule = Chem.MolFromMolBlock(text, removeHs=False) if is_standard else None
        has_type_4 = "  4  0" in text or "  4\n" in text  # faster than the substructure search
        if molecule is None or (has_type_4 and molecule.HasSubstructMatch(_DELOCALIZED_BOND)):
            return _parse_irregular_mol(text)
    return _set_dimension(molecule, text)


def _parse_irregular_mol(text: str) -> Chem.Mol | Atoms:
    try:
        normalized, cause = v2000.normalize_record(text), ""
    except (ValueError, IndexError) as error:
        normalized, cause = text, f" ({error})" * isinstance(error, ValueError)
    if (unsanitized := Chem.MolFromMolBlock(normalized, sanitize=False)) is None:
        raise InputError(f"expected a complete V2000 or V3000 record{cause}")
    numbers = [atom.GetAtomicNum() for atom in unsanitized.GetAtoms()]
    molecule = Chem.MolFromMolBlock(normalized, removeHs=False)
    lacks_charges = molecule is None or molecule.HasSubstructMatch(_DELOCALIZED_BOND)
    # Programs that omit M  END, such as GaussView, write all hydrogens but no charges.
    if molecule and not v2000.END_PATTERN.search(text):
        lacks_charges |= molecule.GetNumAtoms(onlyExplicit=False) > len(numbers)
    if lacks_charges and 1 in numbers and _set_dimension(unsanitized, text).GetConformer().Is3D():
        atoms = Atoms(numbers, unsanitized.GetConformer().GetPositions())
        atoms.set_initial_charges([atom.GetFormalCharge() for atom in unsanitized.GetAtoms()])
        bonds = (bond for bond in unsanitized.GetBonds() if bond.GetBondTypeAsDouble() > 1)
        pairs = ((bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()) for bond in bonds)
        atoms.info[MULTIPLE_BONDS_KEY] = {(min(pair), max(pair)) for pair in pairs}
        return atoms
    return _set_dimension(molecule or sanitize_molecule(unsanitized), text)


def _set_dimension(molecule: Chem.Mol, text: str) -> Chem.Mol:
    """RDKit treats z = 0 as 2D, but a planar molecule is 3D unless the header says otherwise."""
    if molecule.GetNumConformers():
        conformer = molecule.GetConformer()
        conformer.Set3D(conformer.Is3D() or "2D" not in text.split("\n", 2)[1])
    return molecule


def parse_mol2(text: str) -> Atoms:
    """Parse a record with the atom types of SYBYL or of a force field, skipping lone pairs.

    The initial charges are the record's formal charges, or else its partial charges.
    """
    sections = dict(reversed(re.findall(r"@<TRIPOS>(\w+).*\n([^@]*)", text)))
    rows = _split_mol2_rows(sections.get("ATOM", ""))
    count = re.match(r".*\n(?:\s*#.*\n)*\s*(\d+)", text)
    if not count or int(count[1]) != len(rows) or any(len(row) < 6 for row in rows):
        raise InputError(
            f"the ATOM section is truncated or does not match the atom count: expected "
            f"{count[1] if count else 'a count and'} rows, got {sum(len(r) > 5 for r in rows)}"
        )
    rows.sort(key=lambda row: row[5].upper() in MOL2_SITE_TYPES)
    values = _parse_floats([[*row[2:5], row[8] if len(row) > 8 else "0"] for row in rows])
    rows = [row for row in rows if row[5].upper() not in MOL2_SITE_TYPES]
    if not rows:
        raise InputError("the molecule has no atoms")
    positions, charges = values[: len(rows), :3], values[: len(rows), 3]
    for site in values[len(rows) :]:
        charges[np.linalg.norm(positions - site[:3], axis=1).argmin()] += site[3]
    indices = {row[0]: index for index, row in enumerate(rows)}
    if formal := _parse_mol2_formal_charges(sections.get("UNITY_ATOM_ATTR", "")):
        charges = np.array([formal.get(row[0], 0.0) for row in rows])
    atoms = Atoms(labels.parse_mol2_elements(rows, positions), positions, charges=charges)
    atoms.new_array("atomtypes", np.array([row[1] for row in rows]))  # ASE's key for atom names
    bonds = _MOL2_MULTIPLE_BOND_PATTERN.findall(sections.get("BOND", ""))
    pairs = ((indices.get(first, -1), indices.get(second, -1)) for first, second in bonds)
    atoms.info[MULTIPLE_BONDS_KEY] = {(min(pair), max(pair)) for pair in pairs}
    return atoms


def _split_mol2_rows(section: str) -> list[list[str]]:
    return [row for line in section.split("\n") if (row := line.split("#")[0].split())]


def _parse_mol2_formal_charges(section: str) -> dict[str, float]:
    """Return the charge attributes of a UNITY_ATOM_ATTR section, by atom ID."""
    charges, atom_id = {}, ""
    for key, *values in _split_mol2_rows(section):
        if key.isdecimal():
            atom_id = key
        elif key == "charge" and values:
            charges[atom_id] = _parse_floats([values[:1]]).item()
    return charges


def parse_xyz(text: str) -> Atoms:
    """Parse one XYZ or extended XYZ frame. `info` has any charge and multiplicity it specifies.

    Text below the atoms, as in QM9, is skipped. The result is in Å, also for a frame in bohr.
    """
    count, comment, lines = split_xyz_header(text.split("\n"))
    if not count.isdecimal():
        raise InputError(f"an XYZ frame must start with its atom count, got {count[:30]!r}")
    lines = list(filter(str.strip, lines))
    lines, trailer = lines[: int(count)], lines[int(count) :]
    is_extended = re.search(r"\b(Properties|Lattice)=", comment)
    rows = [line.split() if "," not in line else _split_commas(line) for line in lines]
    excess_count = sum(bool(_XYZ_ATOM_PATTERN.match(line)) for line in trailer)
    if (row_count := sum(len(row) > 3 for row in rows) + excess_count) != int(count):
        raise InputError(
            f"expected a comment line and {int(count)} lines of an element and x, y, z, "
            f"got {row_count}"
        )
    properties = comment
    if is_extended:
        atoms = _parse_extended_xyz("\n".join([count, comment, *lines, ""]))
        atoms.pbc &= atoms.cell.any(axis=1)  # QUIP writes a zero lattice for a molecule
        properties = " ".join(f"{k}={v}" for k, v in atoms.info.items() if not isinstance(v, str))
        atoms.positions *= _get_length_unit(comment)
    else:
        atoms = _parse_xyz_rows(rows, _get_length_unit(comment))
        if match := re.fullmatch(r"\s*([-+]?\d)\s+([1-9])\s*", comment):  # as in Gaussian's input
            properties = f"charge={match[1]} multiplicity={match[2]}"
    if _is_in_bohr(atoms) and not _XYZ_UNIT_PATTERN.search(comment):
        raise InputError(
            "no atoms are bonded if the length unit is Å, but they are if it is bohr; write "
            "units=bohr or units=angstrom in the comment line"
        )
    for key, pattern in _XYZ_PROPERTY_PATTERNS.items():
        if match := pattern.search(" ".join([properties, *trailer]).replace("$", " ")):
            atoms.info[key] = float(_parse_floats([[match[1]]])[0, 0])
    return atoms


def _split_commas(line: str) -> list[str]:
    return (line.replace(",", " ") if "." in line else line).split()  # but not at decimal commas


def split_xyz_header(lines: list[str]) -> tuple[str, str, list[str]]:
    """Return a frame's atom count, its comment and its other lines.

    The comment may follow the count on the first line, as in Tinker, and both may be absent.
    """
    if _XYZ_ATOM_PATTERN.match(lines[0]):
        return str(sum(bool(line.strip()) for line in lines)), "", lines
    count, title = [*lines[0].split(maxsplit=1), "", ""][:2]
    comment = "".join(lines[1:2])
    if _XYZ_ATOM_PATTERN.match(comment):
        matches = [match for line in lines[1:] if (match := _XYZ_ATOM_PATTERN.match(line))]
        if str(len(matches)) == count and len({m[1].isdecimal() for m in matches}) == 1:
            return count, title, lines[1:]
    return count, comment if comment.strip() else title, lines[2:]


def _parse_xyz_rows(rows: list[list[str]], length_unit: float) -> Atoms:
    if not rows:
        raise InputError("the molecule has no atoms")
    if all(row[0].isdecimal() and row[1][0].isalpha() and len(row) > 4 for row in rows):
        rows = [row[1:] for row in rows]  # without the index
    names = [row[0] for row in rows]
    if all(len(row) == 5 and re.fullmatch(r"[1-9]\d*(\.0*)?", row[1]) for row in rows):
        nuclear_charges = [int(float(row[1])) for row in rows]  # as in GAMESS
        if (
            labels.parse_xyz_elements(names, _parse_floats([r[2:] for r in rows]))
            == nuclear_charges
        ):
            rows = [row[1:] for row in rows]
    positions = length_unit * _parse_floats([row[1:4] for row in rows])
    return Atoms(labels.parse_xyz_elements(names, positions), positions)


def _get_length_unit(comment: str) -> float:
    """Return the length unit that an XYZ comment specifies, in Å, or else 1."""
    match = _XYZ_UNIT_PATTERN.search(comment)
    return BOHR if match and match["bohr"] else 1.0


def _is_in_bohr(atoms: Atoms) -> bool:
    """Return whether a molecule has no bonds as it is, but has some if its unit is bohr."""
    positions, radii = atoms.positions, covalent_radii[atoms.numbers]
    for point, radius in zip(positions[1:], radii[1:], strict=True):  # usually one iteration
        if math.dist(point, positions[0]) < radius + radii[0] + BOND_TOLERANCE:
            return False
    if len(atoms) < 2 or atoms.pbc.any() or find_covalent_pairs(radii, positions)[0].size:
        return False
    bonded_atoms = np.unique(find_covalent_pairs(radii, BOHR * positions)[0])
    return bool(np.isin(atoms.numbers[bonded_atoms], (1, 6, 7, 8, 9, 16, 17)).any())


def parse_xyz_name(comment: str) -> str:
    """Return the value of name= in an XYZ comment, or else the comment if it has no properties."""
    if match := re.search(r'(?<!\S)name=(?:"((?:\\.|[^"\\])*)"|(\S+))', comment):
        name = re.sub(r"\\(.)", r"\1", match[1] or match[2] or "")
        if name.startswith(ASE_JSON_PREFIX):
            with suppress(ValueError):  # the record fails when it is parsed
                return str(json.loads(name.removeprefix(ASE_JSON_PREFIX)))
        return name
    return "" if "=" in comment else comment.strip().partition("\t")[0]


def _parse_extended_xyz(text: str) -> Atoms:
    from ase.io.extxyz import read_xyz

    try:
        return next(read_xyz(io.StringIO(text), 0))
    except Exception as error:  # the reader raises arbitrary exception types
        raise InputError(f"ASE cannot read the frame as extended XYZ ({error!r})") from error


def parse_pdb(text: str) -> Atoms:
    """Parse the ATOM and HETATM records of one model, with their names and formal charges."""
    lines = select_first_locations(text.split("\n"))
    try:
        positions = _parse_floats([[line[30:38], line[38:46], line[46:54]] for line in lines])
    except InputError as error:
        raise InputError(f"{error}; expected coordinates in columns 31 to 54") from None
    atoms = Atoms(labels.parse_pdb_elements(lines, positions), positions)
    atoms.new_array("atomtypes", np.array([line[12:16].strip() for line in lines]))
    matches = (re.fullmatch(r"(\d)([-+])", line[78:80]) for line in lines)
    atoms.set_initial_charges([int(match[2] + match[1]) if match else 0 for match in matches])
    return atoms


def _parse_floats(rows: Sequence[Sequence[str]]) -> np.ndarray:
    try:
        with suppress(ValueError):
            return np.array(list(map(float, chain.from_iterable(rows)))).reshape(len(rows), -1)
        # Fortran writes exponents with D, and Mathematica, as in QM9, with *^.
        rows = [[re.sub(r"(?<=[\d.])([dD]|\*\^)", "e", word) for word in row] for row in rows]
        return np.array([[float(word.replace("−", "-")) for word in row] for row in rows])
    except ValueError as error:
        raise InputError(f"{str(error).partition(': ')[2]} is not a number") from None
