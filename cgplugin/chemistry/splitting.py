"""Splitting of XYZ and PDB text into frames, for both molecule files and trajectories."""

import re
from collections.abc import Iterable, Iterator


def split_xyz_frames(lines: Iterable[str]) -> Iterator[list[str]]:
    """Yield the lines of each frame, starting with its atom count and its comment.

    A frame extends to the next count line, so that a wrong count affects only its own frame.
    """
    frame: list[str] = []
    for line in lines:
        if len(frame) > 1 and line.strip().isdecimal():
            yield frame
            frame = []
        if frame or line.strip():
            frame.append(line)
    if frame:
        yield frame


def split_pdb_models(text: str) -> Iterator[list[str]]:
    """Yield the ATOM and HETATM records of each model that has any."""
    for model in re.split(r"^(?:END(?:MDL)?\s*$|MODEL\b)", text, flags=re.MULTILINE):
        if records := re.findall(r"^ *((?:ATOM |HETATM).*)", model, flags=re.MULTILINE):
            yield records


def select_first_locations(records: Iterable[str]) -> list[str]:
    """Return PDB records padded to 80 columns, keeping a residue's first alternate location."""
    first_locations: dict[str, str] = {}
    return [
        line
        for line in (record.ljust(80) for record in records)
        if line[16] == " " or line[16] == first_locations.setdefault(line[21:27], line[16])
    ]
