"""Tables of SMILES, separated by whitespace, tabs, commas or semicolons, with optional headers."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from rdkit import Chem, rdBase

from cgplugin.errors import InputError

_DELIMITERS = ("\t", ",", ";", " ")  # a space stands for any whitespace
_SAMPLE_SIZE = 30  # the lines that determine the layout
_MAX_ROW_LINES = 200  # a quoted cell may contain line breaks
_COMMENT_PATTERN = re.compile(r"\s*(#(?!\d)|```)")
_WORD_PATTERN = re.compile(r'"[^"]*"(?!\S)|\S+(?:\s+\|\S*\|)?')  # a CXSMILES is one word
# Column titles in lower case, by descending priority.
_SMILES_TITLES = (r"^(cx)?smiles$", r"iso.*smiles", r"smiles", r"^(smi|structure|mol)$")
_NAME_TITLES = (
    r"^((mol(ecule)?|compound|ligand|drug)[ _]?)?(name|title)$",
    r"name",
    r"(\b|_)(c|mol|chembl|zinc|compound)?id(number)?\b",
    r"^(molecule|compound|ligand|drug)$",
)


class TableRow(NamedTuple):
    """One molecule of a table. `header` and `line` are the file's text, which a subset keeps."""

    name: str
    smiles: str
    header: str
    line: str


class _Layout(NamedTuple):
    delimiter: str | None  # None if each line is a SMILES and then a name
    smiles_column: int = 0
    name_column: int | None = None
    column_count: int = 0  # of the header
    header: str = ""


def split_table(text: str) -> Iterator[TableRow]:
    """Yield each row that is not blank, a comment, a header, or a title above the header."""
    lines = text.split("\n")
    sample = list(islice(filter(str.strip, lines), _SAMPLE_SIZE))
    layout = _find_header(sample) or _infer_layout(sample)
    index, is_above_header = 0, bool(layout.header)
    while index < len(lines):
        line, index = lines[index], index + 1
        if layout.header and line == layout.header:
            is_above_header = False
            continue
        if _COMMENT_PATTERN.match(line):
            continue
        cells = _split_line(line, layout.delimiter)
        if layout.delimiter not in (None, " ") and line.count('"') % 2:
            row_lines = [f"{part}\n" for part in lines[index - 1 : index + _MAX_ROW_LINES]]
            reader = _create_reader(row_lines, layout.delimiter)
            with suppress(csv.Error):  # an unclosed quote affects only its own line
                cells = [" ".join(cell.split()) for cell in next(reader)]
                line = "".join(row_lines[: reader.line_num])
                index += reader.line_num - 1
        name, smiles = _select_cells(cells, layout)
        is_title = "smiles" in smiles.partition(" ")[0].lower()
        if any(cells) and not (is_title or (is_above_header and not _is_smiles(smiles))):
            is_above_header = False
            yield TableRow(name, smiles, layout.header, line)


def _create_reader(lines: Sequence[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def _split_line(line: str, delimiter: str | None) -> list[str]:
    if delimiter is None:
        return [" ".join(line.split()) if "\t" in line else line.strip()]
    if delimiter == " ":
        return [word.strip('"') for word in _WORD_PATTERN.findall(line)]
    line = line.replace("\t|", " |")  # the extension of a CXSMILES is no column
    if '"' not in line:
        return [cell.strip() for cell in line.split(delimiter)]
    with suppress(csv.Error):
        return [cell.strip() for cell in next(_create_reader([line], delimiter))]
    return [cell.strip(' "') for cell in line.split(delimiter)]


def _select_cells(cells: list[str], layout: _Layout) -> tuple[str, str]:
    """Return the name and the SMILES. Cells beyond the header's count belong to the name."""
    column, name = layout.name_column, ""
    if column is not None and column < len(cells):
        while len(cells) > layout.column_count > 0 and not cells[-1]:
            cells = cells[:-1]
        if layout.column_count and (excess := len(cells) - layout.column_count) > 0:
            merged = str(layout.delimiter).join(cells[column : column + excess + 1])
            cells = [*cells[:column], merged, *cells[column + excess + 1 :]]
        name = cells[column]
    smiles = cells[layout.smiles_column] if layout.smiles_column < len(cells) else ""
    first_word, _, remainder = smiles.partition(" ")
    return re.sub(r"^\s*\|.*\|", "", remainder).strip() or name or first_word, smiles


def _find_header(sample: list[str]) -> _Layout | None:
    """Return the layout from the first line that has the title of a column of SMILES."""
    for index, line in enumerate(sample[:-1]):
        if _is_smiles(line.split()[0]) and _is_smiles(sample[index + 1].split()[0]):
            break  # a molecule's name may resemble a title
        for delimiter in (d for d in _DELIMITERS if d in line or d == " "):
            titles = [title.lower() for title in _split_line(line.lstrip("# "), delimiter)]
            if not (columns := _match_titles(titles, _SMILES_TITLES)):
                continue
            rows = [_split_line(row, delimiter) for row in sample[index + 1 :]]
            columns = [column for column in columns if _count_smiles(rows, column)]
            if not columns or "smiles" in "".join(rows[0][columns[0] :][:1]).lower():
                continue
            if len(columns) > 1:
                raise _create_ambiguity_error(columns)
            is_prose = line.startswith("#") and not _match_titles(titles, _NAME_TITLES)
            if len(titles) == 1 or is_prose:
                return _infer_layout(sample[index + 1 :])._replace(header=line)
            name_column = _find_name_column(titles, rows[0])
            return _Layout(delimiter, columns[0], name_column, len(titles), line)
    return None


def _create_ambiguity_error(columns: list[int]) -> InputError:
    return InputError(
        f"columns {' and '.join(str(column + 1) for column in columns)} of the table contain "
        "SMILES; in a header line, give the title 'smiles' to the one to read, and to no other"
    )


def _match_titles(titles: list[str], patterns: Sequence[str]) -> list[int]:
    """Return the indices of the titles that match the first pattern that matches any."""
    matches = ([i for i, title in enumerate(titles) if re.search(p, title)] for p in patterns)
    return next(filter(None, matches), [])


def _find_name_column(titles: list[str], first_row: list[str]) -> int | None:
    """Return the column with the title of a name, or else the first column of other text."""
    text_columns = [
        column
        for column, (title, cell) in enumerate(zip(titles, first_row, strict=False))
        if re.search(r"[^-+.,\deE]", cell) and not _match_titles([title], _SMILES_TITLES)
    ]
    return next(iter(_match_titles(titles, _NAME_TITLES) or text_columns), None)


def _infer_layout(sample: list[str]) -> _Layout:
    """Return the layout of a table without a header. The name is its first other column."""
    sample = [line for line in sample if not _COMMENT_PATTERN.match(line)]
    tables = {d: [_split_line(line, d) for line in sample] for d in _DELIMITERS}
    widths = {delimiter: max(map(len, rows), default=0) for delimiter, rows in tables.items()}
    delimiter = max(tables, key=lambda d: (_count_smiles(tables[d], 0), widths[d] > 1))
    if _count_smiles(tables[delimiter], 0) > len(sample) / 4:
        return _Layout(None) if delimiter == " " else _Layout(delimiter, 0, 1)
    for delimiter, rows in tables.items():
        columns = [c for c in range(widths[delimiter]) if _count_smiles(rows, c) > len(rows) / 2]
        if len(columns) > 1:
            raise _create_ambiguity_error(columns)
        if columns:
            return _Layout(delimiter, columns[0], 0, widths[delimiter] * (delimiter == " "))
    return _Layout(None)


def _count_smiles(rows: list[list[str]], column: int) -> int:
    return sum(_is_smiles(row[column]) for row in rows if column < len(row))


def _is_smiles(text: str) -> bool:
    """Return whether `text` has the syntax of a SMILES or a CXSMILES, without a name."""
    if not (text.isascii() and re.fullmatch(r"(?![a-z]$)\S+(\s+\|.*\|)?", text)):
        return False
    with rdBase.BlockLogs():
        return Chem.MolFromSmiles(text.split()[0], sanitize=False) is not None
