"""Reader of LAMMPS's text dumps."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from cgplugin.errors import InputError
from cgplugin.io.formats.blocks import (
    FrameBlock,
    TruncatedError,
    Units,
    batch_frames,
    require_units,
)
from cgplugin.io.formats.text import open_lines
from cgplugin.units import parse_units

_COORDINATE_STYLES = ("{}u", "{}", "{}su", "{}s")
_TOTAL_FORCE_COLUMNS = ["fx", "fy", "fz"]


@dataclass(frozen=True)
class Snapshot:
    """The unparsed text of one frame."""

    items: dict[str, list[str]]  # the lines under each heading
    columns: list[str]
    rows: list[str]
    fraction_read: float

    def get_columns(self, names: list[str], dtype: type = float) -> np.ndarray:
        """Return the columns `names` as an array (atoms, columns), sorted by atom ID."""
        indices = [self.columns.index(name) for name in ("id", *names)]
        table: np.ndarray = np.loadtxt(self.rows, dtype, usecols=indices, ndmin=2)
        return table[np.argsort(table[:, 0].astype(int)), 1:]

    def parse_cell(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the cell (3, 3), and whether each of its vectors is periodic."""
        heading = next(item for item in self.items if item.startswith("BOX BOUNDS"))
        bounds = np.loadtxt(self.items[heading])
        is_periodic = np.array([not set(flag) <= set("fsm") for flag in heading.split()[-3:]])
        if "abc" in heading:
            return bounds[:, :3], is_periodic
        xy, xz, yz = bounds[:, 2] if bounds.shape[1] > 2 else np.zeros(3)
        x, y, z = bounds[:, 1] - bounds[:, 0] - [np.ptp([0, xy, xz, xy + xz]), abs(yz), 0]
        return np.array([[x, 0, 0], [xy, y, 0], [xz, yz, z]]), is_periodic


def iterate_snapshots(path: Path) -> Iterator[Snapshot]:
    """Yield each frame, and then raise `TruncatedError` if the last one is incomplete."""
    with open_lines(path) as (file, get_fraction_read):
        lines = filter(str.strip, file)
        items: dict[str, list[str]] = {}
        for line in lines:
            if line.startswith("ITEM: ATOMS"):
                columns, count = line.split()[2:], int(items["NUMBER OF ATOMS"][0])
                rows = list(islice(lines, count))
                if len(rows) < count or len(rows[-1].split()) < len(columns):
                    raise TruncatedError
                if "id" not in columns:
                    raise InputError(f"{path} has no atom IDs; add the column id to the dump")
                yield Snapshot(items, columns, rows, get_fraction_read())
                items = {}
            elif line.startswith("ITEM:") or "ITEM:".startswith(line):
                entries = items[" ".join(line.split()[1:])] = []
            elif not items or "ITEM:" in line:
                raise InputError(f"{path} is not a LAMMPS dump: expected ITEM:, got {line[:30]!r}")
            else:
                entries.append(line)
        if items:
            raise TruncatedError


def read_lammps(
    path: Path, units: Units | None, ignore_forces: bool = False
) -> Iterator[FrameBlock]:
    """Yield the frames of a dump in Å and eV. `units` override the dump's own unit style."""
    first = next(iterate_snapshots(path))
    if units is None and "UNITS" in first.items:
        units = parse_units(first.items["UNITS"][0])
    units = require_units(units, path, "real (the run's unit style: real, metal or electron)")
    force_columns = [] if ignore_forces else _select_force_columns(path, first)
    note = ""
    if force_columns not in ([], _TOTAL_FORCE_COLUMNS):
        note = f"The forces of {path.name} were read from {' '.join(force_columns)}."

    def create_frame(snapshot: Snapshot) -> FrameBlock:
        style = next((s for s in _COORDINATE_STYLES if s.format("x") in snapshot.columns), None)
        if style is None:
            raise InputError(f"{path} has no positions; dump x y z")
        forces = force_columns if set(force_columns) <= set(snapshot.columns) else []
        table = snapshot.get_columns([style.format(axis) for axis in "xyz"] + forces)
        cell, is_periodic = snapshot.parse_cell()
        return FrameBlock(
            table[:, :3] @ cell if "s" in style else table[:, :3],
            table[:, 3:] if forces else None,
            cell * is_periodic[:, None] if is_periodic.any() else None,
            fraction_read=snapshot.fraction_read,
            note=note,
        )

    return batch_frames(map(create_frame, iterate_snapshots(path)), units)


def _select_force_columns(path: Path, snapshot: Snapshot) -> list[str]:
    """Return the columns of `fix store/force` if there are any, else fx fy fz, else none.

    fx fy fz include the random forces of thermostats. A dump does not state a fix's style, so a
    fix's vector replaces them only if it correlates with them and, unlike them, sums to zero.
    """
    columns = set(snapshot.columns)
    fixes = [match[1] for name in sorted(columns) if (match := re.fullmatch(r"(f_.+)\[1]", name))]
    vectors = [[f"{fix}[{n}]" for n in (1, 2, 3)] for fix in fixes if f"{fix}[4]" not in columns]
    vectors = [names for names in vectors if columns.issuperset(names)]
    if "fx" not in columns:
        if len(vectors) > 1:
            raise InputError(
                f"{path} has no fx fy fz, and the forces could be {vectors[0][0]} or "
                f"{vectors[1][0]}; dump only the vector of fix store/force, or pass "
                "`ignore_forces=True`"
            )
        return vectors[0] if vectors else []
    total = snapshot.get_columns(_TOTAL_FORCE_COLUMNS)
    for names in [] if _sums_to_zero(total) else vectors:
        values = snapshot.get_columns(names)
        threshold = 0.2 * np.linalg.norm(values) * np.linalg.norm(total)
        if _sums_to_zero(values) and np.vdot(values, total) > threshold:
            return names
    return _TOTAL_FORCE_COLUMNS


def _sums_to_zero(forces: np.ndarray) -> bool:
    """Return whether the net force is under 1% of that of uncorrelated forces (atoms, 3)."""
    return bool(np.linalg.norm(forces.sum(0)) < 0.01 * np.linalg.norm(forces))
