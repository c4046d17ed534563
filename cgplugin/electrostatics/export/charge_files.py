"""Point charges in SDF and MOL2. The other data of an input record in that format is kept."""

import re
import textwrap

from rdkit import Chem

from cgplugin.chemistry.lewis import build_lewis_structure
from cgplugin.chemistry.parsers import MOL2_SITE_TYPES
from cgplugin.electrostatics.charges import PointCharges
from cgplugin.electrostatics.export import sybyl
from cgplugin.electrostatics.export.comments import (
    format_charge_caveat,
    format_comment,
    sanitize_name,
)

_CHARGE_TAG, _CAVEAT_TAG, _NOTES_TAG = "atom.dprop.PartialCharge", "cgplugin", "cgplugin_notes"


def format_sdf_record(fitted: PointCharges, original: str = "") -> str:
    """Return an SDF record with the charges, and the comment and data items of `original`."""
    molecule = build_lewis_structure(fitted.structure)
    molecule.SetProp("_Name", sanitize_name(fitted.structure.name))
    notes = fitted.structure.notes
    replaced_tags = "|".join([_CHARGE_TAG, _CAVEAT_TAG] + [_NOTES_TAG] * bool(notes))
    lines = Chem.MolToMolBlock(molecule).split("\n")
    lines[2] = original.split("\n")[2] if original else ""  # the header's comment line
    data = re.split(r"^M  END.*\n?", original, maxsplit=1, flags=re.MULTILINE)[1:]
    kept_items = [
        item.rstrip() + "\n\n"
        for item in re.split(r"\n\s*\n(?=>)", "".join(data).strip())
        if item and not re.match(rf">.*<({replaced_tags})>", item)
    ]
    charges = textwrap.fill(" ".join(f"{charge:.6f}" for charge in fitted.charges), 190)
    caveat = format_charge_caveat(fitted.method)
    new_items = f">  <{_CHARGE_TAG}>\n{charges}\n\n>  <{_CAVEAT_TAG}>\n{caveat}\n\n"
    if notes:
        new_items += f">  <{_NOTES_TAG}>\n{format_comment('', notes, '')}\n"
    return "\n".join(lines) + f"{''.join(kept_items)}{new_items}$$$$\n"


def format_mol2_record(fitted: PointCharges, original: str = "") -> str:
    """Return the MOL2 record `original` with new charges, or a new record if that is empty."""
    body = _replace_mol2_charges(original, fitted) if original else _format_new_mol2(fitted)
    header = format_comment(
        format_charge_caveat(fitted.method), fitted.structure.notes, "# cgplugin: "
    )
    return f"{header}@<TRIPOS>MOLECULE\n{body}"


def _format_new_mol2(fitted: PointCharges) -> str:
    structure, molecule = fitted.structure, build_lewis_structure(fitted.structure)
    lines = [
        sanitize_name(structure.name) or "LIG",
        f"{len(structure)} {molecule.GetNumBonds()} 1 0 0",
        "SMALL",
        "USER_CHARGES",
        "",
        "@<TRIPOS>ATOM",
    ]
    atom_types, bond_types = sybyl.assign_types(molecule)
    columns = structure.get_unique_atom_names(), structure.positions, atom_types, fitted.charges
    for number, (name, position, sybyl_type, charge) in enumerate(zip(*columns, strict=True), 1):
        coordinates = (f"{value:.4f}" for value in position)
        lines.append(_format_atom_line([str(number), name, *coordinates, sybyl_type], charge))
    if ions := {a.GetIdx() + 1: q for a in molecule.GetAtoms() if (q := a.GetFormalCharge())}:
        lines.append("@<TRIPOS>UNITY_ATOM_ATTR")
        # Open Babel reads the first attribute, and RDKit the second.
        lines += [f"{atom} 2\ncharge {q}\nAtomExpr {q:+d}" for atom, q in ions.items()]
    lines.append("@<TRIPOS>BOND")
    for number, (bond, sybyl_type) in enumerate(
        zip(molecule.GetBonds(), bond_types, strict=True), 1
    ):
        first, second = bond.GetBeginAtomIdx() + 1, bond.GetEndAtomIdx() + 1
        lines.append(f"{number:6d} {first:5d} {second:5d} {sybyl_type}")
    return "\n".join([*lines, "@<TRIPOS>SUBSTRUCTURE", "     1 LIG 1", "", ""])


def _replace_mol2_charges(original: str, fitted: PointCharges) -> str:
    """Keep the names, types and bonds. Lone pairs, which the reader skips, get a zero charge."""
    lines = [line for line in original.rstrip().split("\n") if not line.startswith("# cgplugin")]
    charges, section = iter(fitted.charges), ""
    for index, line in enumerate(lines):
        fields = line.split("#")[0].split()
        if index and line.lstrip().startswith("@<TRIPOS>"):
            section = fields[0]
        elif index == 3 and not section:
            lines[index] = "USER_CHARGES"
        elif fields and section == "@<TRIPOS>ATOM":
            lines[index] = _format_atom_line(
                fields, 0.0 if fields[5].upper() in MOL2_SITE_TYPES else next(charges)
            )
    return "\n".join(lines).rstrip() + "\n\n"


def _format_atom_line(fields: list[str], charge: float) -> str:
    residue = [*fields[6:8], *("1", "LIG")[len(fields[6:8]) :]]
    line = "{:>7} {:8} {:>10} {:>10} {:>10} {:6} {:>4} {:8}".format(*fields[:6], *residue)
    return " ".join([line, f"{charge:10.6f}", *fields[9:]])
