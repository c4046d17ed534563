"""ASE's binary containers, .db and .traj. A SchNetPack database is a .db that stores its units."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from ase import Atoms

from cgplugin.errors import InputError
from cgplugin.io.formats.blocks import TruncatedError
from cgplugin.units import parse_unit_factor

SUFFIXES = (".db", ".traj")
_PAGE_SIZE = 200  # rows per query, because ASE fetches all rows of a query at once


def read_header(path: Path) -> tuple[int, dict[str, Any]]:
    """Return the number of rows, and the metadata, which is empty for a .traj file."""
    if _is_trajectory(path):
        with _open_container(path) as file:
            return len(file), {}
    # Count in read-only mode first: ASE would write its tables into a file that lacks them.
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as connection:
        (count,) = connection.execute("SELECT COUNT(*) FROM systems").fetchone()
    with _open_container(path) as database:
        return count, database.metadata


def iterate_rows(path: Path) -> Iterator[Atoms]:
    """Yield each row in the file's units, with its properties in `info`.

    Raise `TruncatedError` if only the last frame of a .traj file is damaged.
    """
    with _open_container(path) as container:
        if _is_trajectory(path):
            for index in range(len(container)):
                try:
                    yield container[index]
                except (ValueError, AssertionError):
                    if index + 1 < len(container):
                        raise
                    raise TruncatedError("the last frame is truncated") from None
            return
        last_id = 0
        while page := list(container.select(f"id>{last_id}", limit=_PAGE_SIZE, sort="id")):
            for row in page:
                atoms, last_id = row.toatoms(), row.id
                atoms.info |= {**row.data, **row.key_value_pairs}
                yield atoms


def read_database(path: Path) -> tuple[int, Iterator[Atoms]]:
    """Return the number of molecules, and each in Å. `info["units"]` has its properties' units."""
    try:
        count, metadata = read_header(path)
        if _is_trajectory(path):
            return count, iter(list(iterate_rows(path)))
    except (sqlite3.Error, OSError, ValueError) as error:
        raise InputError(f"{path} is no ASE or SchNetPack file, or is damaged ({error})") from error
    length_unit = metadata.get("_distance_unit", 1.0)
    factor = parse_unit_factor(length_unit) if isinstance(length_unit, str) else length_unit

    def convert_units(atoms: Atoms) -> Atoms:
        atoms.positions *= factor
        atoms.info["units"] = metadata.get("_property_unit_dict", {})
        return atoms

    return count, map(convert_units, iterate_rows(path))


def copy_rows(source: Path, numbers: Sequence[int], target: Path) -> None:
    """Copy the database rows with the one-based indices `numbers`, with properties and units."""
    with _open_container(source) as original, _open_container(target) as copy:
        ids = [row.id for row in original.select(columns=["id"], include_data=False)]
        copy.metadata = original.metadata
        for number in numbers:
            copy.write(original.get(ids[number - 1]))


def _is_trajectory(path: Path) -> bool:
    return path.suffix.lower() == ".traj"


def _open_container(path: Path) -> Any:
    from ase.db import connect  # both are slow to import
    from ase.io.trajectory import Trajectory

    return Trajectory(path) if _is_trajectory(path) else connect(path, "db", use_lock_file=False)
