"""Splitting of small-molecule files into records, each of which can fail independently."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from cgplugin.chemistry import parsers, v2000
from cgplugin.chemistry.inputs import MoleculeLike, parse_smiles
from cgplugin.chemistry.splitting import split_pdb_models, split_xyz_frames
from cgplugin.chemistry.structure import Structure
from cgplugin.chemistry.tables import split_table
from cgplugin.errors import InputError
from cgplugin.runtime.files import PathLike, get_format_suffix, read_text
from cgplugin.runtime.progress import Progress, ignore_progress

# Per record, its name, which may be empty, and its text. A table adds its header and the row.
type NamedTexts = Iterator[tuple[str, str, *tuple[str, ...]]]

_COUNTS_PATTERN = re.compile(r"\sV[23]000\s*$", re.IGNORECASE)
# The boundary between two records that are concatenated without $$$$.
_BOUNDARY_PATTERN = re.compile(r"(?<=\nM  END\n)(?=(?:(?!>).*\n){3}.*V[23]000)")


class RecordFormat(NamedTuple):
    """The functions that split and parse a file format, and the template that restores a record."""

    split: Callable[[str], NamedTexts]
    parse: Callable[[str], MoleculeLike]
    template: str = "{}"


@dataclass(frozen=True)
class Record:
    """The unparsed text of one molecule."""

    number: int  # one-based
    name: str
    text: str
    parser: Callable[[str], MoleculeLike]
    table_lines: Sequence[str] = field(default=(), kw_only=True)  # a table's header and this row

    def parse(self) -> MoleculeLike:
        """Return the molecule. Raise `InputError` if the text is invalid."""
        return self.parser(self.text)

    def format_failure(self, error: Exception) -> str:
        """Return the message of `error`, prefixed with the record's number and name."""
        return f"record {self.number} ({self.name}): {error}"


def get_source_path(source: PathLike) -> Path | None:
    """Return `source` as a path if it is a file, and None otherwise, as for a SMILES."""
    return Path(source) if os.path.isfile(source) else None  # noqa: PTH113, Path raises if too long


def read_records(source: PathLike) -> list[Record]:
    """Return the records of a file with a suffix in `FORMATS`, or of one SMILES string.

    The file may be gzipped.
    """
    path = Path(source)
    file_format = FORMATS.get(get_format_suffix(path))
    if get_source_path(source) is None:
        if file_format:
            raise InputError(f"there is no file {source}")
        return [_create_smiles_record(str(source))]
    if file_format is None:
        raise InputError(
            f"{path} has an unknown suffix; expected one of {' '.join(FORMATS)}, with optional .gz"
        )
    parts = list(file_format.split(read_text(path).replace("\N{NO-BREAK SPACE}", " ")))
    if not parts:
        raise InputError(f"{path} contains no molecule")
    stem, parser = re.sub(r"(?i)\.\w+(\.gz)?$", "", path.name), file_format.parse
    records = []
    for number, (name, text, *table_lines) in enumerate(parts, 1):
        name = unicodedata.normalize("NFC", name.strip()) or stem + f"-{number}" * (len(parts) > 1)
        records.append(Record(number, name, text, parser, table_lines=tuple(table_lines)))
    return records


def prepare_records(
    records: Sequence[Record],
    prepare: Callable[[MoleculeLike], Structure],
    progress: Progress = ignore_progress,
) -> tuple[dict[int, Structure], list[str]]:
    """Return the structures by record number, and an error message for each record that failed."""
    structures, failures = {}, []
    for completed_count, record in enumerate(records, 1):
        try:
            structures[record.number] = replace(prepare(record.parse()), name=record.name)
        except (ValueError, RuntimeError) as error:  # InputError, and RDKit's exceptions
            failures.append(record.format_failure(error))
        progress("Reading", completed_count, len(records))
    return structures, failures


def join_records(records: Sequence[Record], suffix: str) -> str:
    """Return the text of a file with this `suffix` that contains only `records`."""
    template = FORMATS[suffix].template
    headers = {record.table_lines[0] for record in records if record.table_lines} - {""}
    texts = [*headers, *(r.table_lines[1] if r.table_lines else r.text for r in records)]
    return "".join(template.format(text.removesuffix("\n") + "\n") for text in texts)


def _create_smiles_record(text: str) -> Record:
    try:
        return Record(1, parse_smiles(text).GetProp("_Name"), text, parse_smiles)
    except InputError as error:
        raise InputError(f"there is no file {text!r}, and as a SMILES: {error}") from None


def _split_sdf(text: str) -> NamedTexts:
    for part in re.split(r"^ *\$\$\$\$.*\n?", text, flags=re.MULTILINE):
        for block in _BOUNDARY_PATTERN.split(part) if part.count("M  END") > 1 else [part]:
            # The three header lines may be blank, so they are located from the counts line.
            lines = block.split("\n")
            index = _find_counts_line(lines)
            lines = [""] * (3 - index) + lines[max(index - 3, 0) :]
            if block.strip():
                yield lines[0], "\n".join(lines)


def _find_counts_line(lines: list[str]) -> int:
    """Return the index of the line with the version tag, or else of the one above the atoms."""
    tagged = (n for n, line in enumerate(lines) if _COUNTS_PATTERN.search(line))
    untagged = (n for n, line in enumerate(lines[1:]) if v2000.ATOM_PATTERN.match(line))
    return next(chain(tagged, untagged), 3)


def _split_mol2(text: str) -> NamedTexts:
    for block in re.split(r"^ *@<TRIPOS>MOLECULE.*\n?", text, flags=re.MULTILINE)[1:]:
        yield block.partition("\n")[0].strip("* "), block


def _split_xyz(text: str) -> NamedTexts:
    for lines in split_xyz_frames(text.strip().split("\n")):
        yield parsers.parse_xyz_name(parsers.split_xyz_header(lines)[1]), "\n".join(lines)


def _split_pdb(text: str) -> NamedTexts:
    return (("", "\n".join(lines)) for lines in split_pdb_models(text))


FORMATS = {
    suffix: file_format
    for suffixes, file_format in {
        ".smi .smiles .cxsmiles .ism .can .csv .tsv .txt": RecordFormat(split_table, parse_smiles),
        ".sdf .sd .mol .mdl": RecordFormat(_split_sdf, parsers.parse_mol, "{}$$$$\n"),
        ".mol2": RecordFormat(_split_mol2, parsers.parse_mol2, "@<TRIPOS>MOLECULE\n{}"),
        ".xyz .extxyz": RecordFormat(_split_xyz, parsers.parse_xyz),
        ".pdb .ent": RecordFormat(_split_pdb, parsers.parse_pdb, "{}END\n"),
    }.items()
    for suffix in suffixes.split()
}
