"""Conversion of LAMMPS data files of any atom style to the subset that MDAnalysis reads."""

import re
from pathlib import Path

from cgplugin.errors import InputError

# Per atom style, the columns between the atom ID and the position. "_" is not used here.
_COLUMNS = {
    style: columns
    for columns, styles in {
        "type": "atomic spin hybrid oxdna",
        "type charge": "charge dipole",
        "type charge _ _": "electron",
        "type _": "dpd mdpd",
        "type _ _": "body edpd ellipsoid peri sphere rheo",
        "type _ _ _": "sph rheo/thermal",
        "resid type": "angle bond molecular",
        "resid type charge": "full amoeba dielectric",
        "resid type _ _": "line tri bpm/sphere",
        "resid _ _ type": "template",
    }.items()
    for style in styles.split()
}


def normalize_data_file(text: str, path: Path) -> tuple[str, str, dict[str, str]]:
    """Return the text of the sections that matter, its `atom_style`, and a label for each type.

    A label is a type label, or else a short comment on a mass, such as "OW".
    """
    header: list[list[str]] = []
    sections: dict[str, list[list[str]]] = {}
    rows, style, labels = header, "", {}
    for line in text.splitlines()[1:]:
        content, _, comment = line.partition("#")
        fields, words = content.split(), comment.split()
        if re.fullmatch(r"[A-Z][A-Za-z]+( [A-Z][a-z]+)*", title := " ".join(fields)):
            rows = sections[title] = []
            style = words[0].removesuffix("/kk") if title == "Atoms" and words else style
        elif fields:
            rows.append(fields)
            if rows is sections.get("Masses") and words and re.fullmatch(r"\w{1,4}", words[0]):
                labels[fields[0]] = words[0]
    for title, unit in (("Atoms", "atoms"), ("Bonds", "bonds")):
        expected = next((int(row[0]) for row in header if row[1:] == [unit]), 0)
        if (count := len(sections.get(title, ()))) != expected or not sections.get("Atoms"):
            raise InputError(
                f"the header of {path} declares {expected:,} {unit}, and its {title} section has "
                f"{count:,}; expected a complete LAMMPS data file"
            )
    masses = {row[0]: row[1] for row in sections.get("Masses", ())}
    for number, label in sections.get("Atom Type Labels", ()):
        labels[number] = labels[label] = label
        if mass := masses.get(number, masses.get(label)):
            masses[number] = masses[label] = mass
    sections["Masses"] = [list(item) for item in masses.items()]
    if style not in _COLUMNS:
        style = _infer_atom_style(sections, path)
    lines = ["", *map(" ".join, header)]
    for title in filter(sections.get, ("Masses", "Atoms", "Bonds")):
        lines += [title, *map(" ".join, sections[title])]
    return "\n".join(lines), f"id {_COLUMNS[style]} x y z", labels


def _infer_atom_style(sections: dict[str, list[list[str]]], path: Path) -> str:
    """Infer one of the four common styles from the columns, which may end in 3 image flags."""
    rows = sections["Atoms"]
    if len(rows[0]) in (6, 9):
        types = {row[2] for row in rows}
        are_types = all(re.fullmatch(r"[1-9]\d*|[A-Za-z].*", value) for value in types)
        return "molecular" if are_types else "charge"
    if style := {5: "atomic", 8: "atomic", 7: "full", 10: "full"}.get(len(rows[0])):
        return style
    raise InputError(
        f"the Atoms section of {path} has {len(rows[0])} columns of an unknown style; name it as "
        f"in 'Atoms # full', with one of {' '.join(_COLUMNS)}"
    )
