"""The models of a PDB file, as records and as the frames of a trajectory."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase.data import atomic_numbers

from cgplugin.chemistry.splitting import select_first_locations
from cgplugin.errors import InputError
from cgplugin.io.formats.binary import build_optional_cell
from cgplugin.io.formats.blocks import FrameBlock, TruncatedError, batch_frames
from cgplugin.io.formats.text import open_lines


class Model(NamedTuple):
    """The records of one model, padded to 80 columns and without alternate locations."""

    records: list[str]  # ATOM, HETATM and TER
    box: str  # the CRYST1 record, or ""
    terminator: str  # "MODEL", "ENDMDL" or "END", or "" at the end of the file

    def list_atom_records(self) -> list[str]:
        """Return the records other than TER."""
        return [record for record in self.records if record[0] != "T"]

    def parse_positions(self) -> np.ndarray:
        """Return the positions (N, 3) in Å."""
        text = "".join([record[30:54] for record in self.list_atom_records()])
        return np.frombuffer(text.encode("ascii"), "S8").astype(float).reshape(-1, 3)

    def parse_cell(self) -> np.ndarray | None:
        """Return the cell (3, 3) in Å, or None if there is none or it is a placeholder."""
        if not self.box:
            return None
        bounds = (6, 15), (15, 24), (24, 33), (33, 40), (40, 47), (47, 54)
        return build_optional_cell(
            np.array([self.box[start:stop] for start, stop in bounds], float)
        )


def iterate_models(lines: Iterator[str], connections: list[str] | None = None) -> Iterator[Model]:
    """Yield each model that has atoms, and append the CONECT records so far to `connections`."""
    records: list[str] = []
    box = model_box = ""
    for line in lines:
        line = line.replace("\N{NO-BREAK SPACE}", " ").strip()  # as in text from a web page
        if line.startswith(("ATOM ", "HETATM")):
            model_box = model_box if records else box
            records.append(line if line[0] == "H" else f"ATOM  {line[6:]}")  # of any serial number
        elif (keyword := line[:6].partition(" ")[0]) == "CRYST1":
            box = line
        elif keyword == "CONECT" and connections is not None:
            connections.append(line)
        elif keyword == "TER" and records:
            records.append("TER")
        elif keyword in ("MODEL", "ENDMDL", "END") and records:
            yield Model(select_first_locations(records), model_box or box, keyword)
            records = []
        elif len(line) >= 54 and ("ATOM" in line[:10] or "HETATM" in line[:12]) and line[0] != "#":
            raise InputError(f"an atom record must start with ATOM or HETATM, got {line[:30]!r}")
    if records:
        yield Model(select_first_locations(records), model_box or box, "")


def read_first_model(lines: Iterator[str]) -> tuple[Model, list[str]]:
    """Return the first model, and the CONECT records of the whole file.

    An END record separates frames in VMD's files. If different atoms follow it, the file is a
    concatenation, such as of a protein and a ligand, and they belong to the first model.
    """
    connections: list[str] = []
    models = iterate_models(lines, connections)
    first = next(models, Model([], "", ""))
    names = "".join(record[12:26] for record in first.list_atom_records())
    while first.terminator == "END" and (model := next(models, None)):
        if names.startswith("".join(r[12:26] for r in model.list_atom_records()).rstrip()):
            break
        first = Model([*first.records, "TER", *model.records], first.box, model.terminator)
    connections += [line.rstrip() for line in lines if line.startswith("CONECT")]
    return first, list(dict.fromkeys(connections))


def read_pdb_frames(path: Path) -> Iterator[FrameBlock]:
    """Yield the positions and cells of the models of a PDB file in Å."""
    return batch_frames(_iterate_frames(path), (1.0, 1.0))


def _iterate_frames(path: Path) -> Iterator[FrameBlock]:
    numbers: tuple[int, ...] = ()
    with open_lines(path) as (lines, get_fraction_read):
        for index, model in enumerate(iterate_models(lines), 1):
            records = model.list_atom_records()
            # Only one-letter symbols are compared with the topology; some programs write CA as Ca.
            numbers = numbers or tuple(
                atomic_numbers.get(record[76:78].lstrip(), 0) * (record[76] == " ")
                for record in records
            )
            if not model.terminator and (len(records) < len(numbers) or records[-1][53] == " "):
                raise TruncatedError
            if len(records) != len(numbers):
                raise InputError(
                    f"model {index} of {path} has {len(records):,} atoms; expected "
                    f"{len(numbers):,}, as in the first model"
                )
            yield FrameBlock(
                model.parse_positions(),
                cells=model.parse_cell(),
                numbers=numbers,
                fraction_read=get_fraction_read(),
            )
