"""Extraction of one model, without alternate locations, from a PDB or mmCIF entry."""

import io
import re
import string
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from openmm.app.internal.pdbx.reader.PdbxReader import PdbxReader

from cgplugin.chemistry.elements import parse_element
from cgplugin.chemistry.splitting import select_first_locations
from cgplugin.errors import InputError
from cgplugin.io.pdb import MAX_ATOMS, read_fixed_width_text
from cgplugin.numerics import cells
from cgplugin.preparation.residues import Atom, Residue, format_count, format_labels, format_pdb
from cgplugin.runtime.files import PathLike

_ATOM_RECORD = re.compile(r"^ *((?:ATOM |HETATM).*)", re.MULTILINE)
_MODEL_BOUNDARY = re.compile(r"^(?:END(?:MDL)?\s*$|MODEL\b.*)", re.MULTILINE)
_CHAIN_IDS = string.ascii_uppercase + string.ascii_lowercase + string.digits
_CELL_KEYS = ("length_a", "length_b", "length_c", "angle_alpha", "angle_beta", "angle_gamma")


@dataclass(frozen=True)
class Entry:
    """One model as PDB text, the standard parent of each modified residue, and notes."""

    text: str
    parents: dict[str, str]  # by residue name
    notes: list[str]


def select_model(
    count: int, model: int | None, source: PathLike, notes: list[str], noun: str = "models"
) -> int:
    """Return the index of the one-based `model` among `count`, and note if it is the default."""
    if model is not None and not 1 <= model <= count:
        raise InputError(f"`model` is {model}; expected 1 to {count}, the {noun} in {source}")
    if model is None and count > 1:
        notes.append(f"Used the first of {count:,} {noun}; `cgplugin prepare` selects by `model`")
    return (model or 1) - 1


def read_pdb_entry(path: Path, model: int | None) -> Entry:
    """Read a PDB file. Its text is unchanged if it has one model and no alternate locations."""
    text, notes = read_fixed_width_text(path), list[str]()
    models = [part for part in _MODEL_BOUNDARY.split(text) if _ATOM_RECORD.search(part)]
    if not models:
        raise InputError(
            f"{path} cannot be read as a PDB file; expected ATOM records in the standard columns"
        )
    selected = models[select_model(len(models), model, path, notes)]
    records = [record.ljust(80) for record in _ATOM_RECORD.findall(selected)]
    retained = select_first_locations(records)
    _check_atom_count(len(retained), path)
    _note_alternate_locations(len(records) - len(retained), notes)
    parents = {line[12:15].strip(): line[24:27].strip() for line in _find_lines(text, "MODRES")}
    if len(models) > 1 or len(retained) < len(records):
        retained_records = set(retained)
        lines = [
            line if line.startswith("TER") else f"{line[:16]} {line[17:]}"
            for line in (line.lstrip().ljust(80) for line in selected.splitlines())
            if line in retained_records or line.startswith("TER")
        ]
        header, footer = _find_lines(text, "CRYST1")[:1], _find_lines(text, "CONECT")
        text = "\n".join([*header, *lines, *footer, "END\n"])
    return Entry(text, parents, notes)


def read_mmcif_entry(path: Path, model: int | None) -> Entry:
    """Read an mmCIF file, with the authors' chain IDs and residue numbers, as in the PDB format."""
    text, notes = read_fixed_width_text(path), list[str]()
    blocks: list[Any] = []
    try:
        PdbxReader(io.StringIO(text)).read(blocks)
        models: dict[str | None, list[dict[str, str]]] = {}
        for row in _list_rows(blocks[0], "atom_site"):
            models.setdefault(row.get("pdbx_PDB_model_num"), []).append(row)
        if not models:
            raise KeyError("atom_site")
        rows = list(models.values())[select_model(len(models), model, path, notes)]
        chains = _group_mmcif_atoms(rows)
        cell_rows = [row for row in _list_rows(blocks[0], "cell") if row.keys() >= {*_CELL_KEYS}]
        dimensions = [[float(row[key]) for key in _CELL_KEYS] for row in cell_rows]
    except InputError:
        raise
    except Exception as error:  # the reader raises arbitrary exception types
        raise InputError(
            f"{path} cannot be read as an mmCIF file ({error!r}); expected an atom_site table "
            "with names, elements and Cartesian coordinates"
        ) from error
    residues = [residue for chain in chains for residue in chain]
    atom_count = sum(len(residue.atoms) for residue in residues)
    _check_atom_count(atom_count, path)
    _note_alternate_locations(len(rows) - atom_count, notes)
    _shorten_identifiers(residues, path, notes)
    parents = {
        row.get("label_comp_id", "")[:3]: row.get("parent_comp_id", "")
        for row in _list_rows(blocks[0], "pdbx_struct_mod_residue")
    }
    cell = cells.build_cell(np.array(dimensions[0])) if dimensions and all(dimensions[0]) else None
    return Entry(format_pdb(chains, cell=cell), parents, notes)


def _find_lines(text: str, record_name: str) -> list[str]:
    return re.findall(rf"^{record_name}.*", text, re.MULTILINE)


def _check_atom_count(atom_count: int, path: Path) -> None:
    if atom_count > MAX_ATOMS:
        raise InputError(f"{path} has {atom_count:,} atoms; the limit is {MAX_ATOMS:,}")


def _note_alternate_locations(removed_count: int, notes: list[str]) -> None:
    if removed_count:
        removed = format_count(removed_count, "atom")
        notes.append(f"Kept the first alternate location of each residue, and removed {removed}")


def _list_rows(block: Any, category: str) -> list[dict[str, str]]:
    """Return the rows of an mmCIF table, without their unknown and inapplicable values."""
    if (table := block.getObj(category)) is None:
        return []
    keys = table.getAttributeList()
    return [
        {key: value for key, value in zip(keys, row, strict=True) if value not in (".", "?")}
        for row in table.getRowList()
    ]


def _group_mmcif_atoms(rows: list[dict[str, str]]) -> list[list[Residue]]:
    """Group atom_site rows into chains.

    OpenMM's `PDBxFile` would replace the authors' chain IDs in most entries that have a ligand.
    """

    def get_field(row: dict[str, str], name: str, default: str = " ") -> str:
        return row.get(f"auth_{name}") or row.get(f"label_{name}", default)

    def get_residue_key(row: dict[str, str]) -> tuple[str, int, str]:
        number = int(get_field(row, "seq_id", "1"))
        return get_field(row, "asym_id"), number, row.get("pdbx_PDB_ins_code", " ")

    chains: list[list[Residue]] = []
    for _, chain_rows in groupby(rows, lambda r: (r.get("label_asym_id"), r.get("auth_asym_id"))):
        chains.append([])
        for key, residue_rows in groupby(chain_rows, get_residue_key):
            residue, first_location = Residue("", *key), None
            for row in residue_rows:
                first_location = first_location or row.get("label_alt_id")
                if row.get("label_alt_id", first_location) == first_location:
                    residue.name = residue.name or get_field(row, "comp_id", "UNK")
                    position = np.array([float(row[f"Cartn_{axis}"]) for axis in "xyz"])
                    charge = int(row.get("pdbx_formal_charge", 0))
                    atom = Atom(parse_element(row["type_symbol"]), position, charge)
                    residue.add_atom(get_field(row, "atom_id"), atom)
            chains[-1].append(residue)
    return chains


def _shorten_identifiers(residues: list[Residue], path: Path, notes: list[str]) -> None:
    """Fit chain IDs and residue names into the PDB format's columns, in place."""
    chain_ids = dict.fromkeys(residue.chain_id for residue in residues)
    if len(chain_ids) > len(_CHAIN_IDS):
        raise InputError(f"{path} has {len(chain_ids)} chains; the limit is {len(_CHAIN_IDS)}")
    unused_ids = (chain_id for chain_id in _CHAIN_IDS if chain_id not in chain_ids)
    new_ids = {chain_id: next(unused_ids) for chain_id in chain_ids if len(chain_id) > 1}
    changes = {f"chain {old} to {new}": None for old, new in new_ids.items()}
    for residue in residues:
        if len(residue.name) > 3:
            changes[f"residue {residue.name} to {residue.name[:3]}"] = None
        if not -999 <= residue.number <= 9999:
            changes[f"residue number {residue.number} to {residue.number % 10_000}"] = None
            residue.number %= 10_000
        residue.name = residue.name[:3]
        residue.chain_id = new_ids.get(residue.chain_id, residue.chain_id)
    if changes:
        notes.append(f"Renamed {format_labels(list(changes))}, to fit the PDB format")
