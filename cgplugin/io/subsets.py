"""Writing a subset of a library's molecules with all the properties that their source has."""

from collections.abc import Sequence
from pathlib import Path

from ase import Atoms

from cgplugin.chemistry.records import FORMATS, join_records
from cgplugin.chemistry.structure import Structure
from cgplugin.io.databases import copy_rows
from cgplugin.io.libraries import Source, get_source_name, open_source
from cgplugin.runtime.files import get_format_suffix, write_atomically, write_text


def get_subset_suffix(source: Source) -> str:
    """Return the suffix of a text file, without .gz, or of a database, and otherwise ".extxyz"."""
    suffix = get_format_suffix(get_source_name(source))
    return suffix if suffix in (*FORMATS, ".db") else ".extxyz"


def write_subset(source: Source, entries: Sequence[Structure], path: Path) -> None:
    """Write the records of `entries` to `path`, whose suffix is `get_subset_suffix(source)`."""
    from ase.io import write  # slow to import

    selected, source_path = {e.number: e for e in entries}, Path(get_source_name(source))
    if path.suffix == ".db":
        with write_atomically(path) as temporary_path:
            temporary_path.unlink(missing_ok=True)  # ASE would append to an interrupted copy
            copy_rows(source_path, list(selected), temporary_path)
        return
    records = [record for record in open_source(source)[1] if record.number in selected]
    if get_format_suffix(source_path) in FORMATS:
        write_text(path, join_records(records, path.suffix))
        return
    images = [
        molecule if isinstance(molecule := r.parse(), Atoms) else selected[r.number].atoms()
        for r in records
    ]
    with write_atomically(path) as temporary_path:
        write(temporary_path, images, "extxyz")
