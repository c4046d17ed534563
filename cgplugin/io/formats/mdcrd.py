"""Reader of AMBER's text trajectories.

The readers of MDAnalysis and MDTraj assume right angles, which breaks a truncated octahedron.
"""

import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np
from ase.geometry import cell_to_cellpar

from cgplugin.errors import InputError
from cgplugin.io.formats.binary import build_optional_cell
from cgplugin.io.formats.blocks import FrameBlock, TruncatedError, batch_frames
from cgplugin.io.formats.text import open_lines

_FIELD_WIDTH, _FIELDS_PER_LINE = 8, 10
_REPLICA_HEADERS = ("REMD", "HREMD", "RXSGLD")


def read_mdcrd(path: Path, atom_count: int, cell: np.ndarray | None) -> Iterator[FrameBlock]:
    """Yield the frames in Å. The file lacks `atom_count`, and the angles, which `cell` has."""
    angles = np.full(3, 90.0) if cell is None else cell_to_cellpar(cell)[3:]
    return batch_frames(_iterate_frames(path, atom_count, angles), (1.0, 1.0))


def parse_prmtop_cell(text: str) -> np.ndarray | None:
    """Return the cell (3, 3) in Å of a PRMTOP file, which stores only its angle β, or None."""
    if not (match := re.search(r"%FLAG BOX_DIMENSIONS.*\n(?:%.*\n)+(.*)", text)):
        return None
    beta, *lengths = map(float, match[1].split())
    angles = [90.0, beta, 90.0]
    if abs(beta - 109.47) < 0.1:  # a truncated octahedron
        angles = [beta] * 3
    elif abs(beta - 60) < 0.1:  # a rhombic dodecahedron
        angles = [60.0, 60.0, 90.0]
    return build_optional_cell(np.array(lengths + angles))


def _iterate_frames(path: Path, atom_count: int, angles: np.ndarray) -> Iterator[FrameBlock]:
    line_count = -(-3 * atom_count // _FIELDS_PER_LINE)
    with open_lines(path) as (file, get_fraction_read):
        next(file, None)  # the title
        rows = (row for line in file if (row := line.rstrip()))
        rows = (row for row in rows if not row.startswith(_REPLICA_HEADERS))
        head = list(islice(rows, line_count + 1))
        has_box = len(head) > line_count and len(head[-1]) in (3 * _FIELD_WIDTH, 6 * _FIELD_WIDTH)
        has_box = has_box and len(head[-1]) != len(head[0])
        lines = chain(head, rows)
        expected = 3 * atom_count * _FIELD_WIDTH + has_box * len("".join(head[line_count:]))
        while text := "".join(islice(lines, line_count + has_box)):
            if len(text) != expected:
                if len(text) < expected and next(lines, None) is None:
                    raise TruncatedError
                raise InputError(
                    f"the frames of {path} do not have the topology's {atom_count:,} atoms in "
                    "AMBER's 10F8.3 format; use the topology of this trajectory"
                )
            values = np.frombuffer(text.encode("ascii"), f"S{_FIELD_WIDTH}").astype(float)
            positions, box = np.split(values, [3 * atom_count])
            cell = build_optional_cell(np.append(box, angles)[:6]) if has_box else None
            yield FrameBlock(
                positions.reshape(-1, 3), cells=cell, fraction_read=get_fraction_read()
            )
