"""Streaming access to text files and gzip files."""

import gzip
import io
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from cgplugin.errors import InputError
from cgplugin.io.formats.blocks import TruncatedError
from cgplugin.runtime.memory import check_disk_space

_COPY_BYTES = 2**26


@contextmanager
def open_lines(path: Path) -> Iterator[tuple[Iterator[str], Callable[[], float]]]:
    """Yield the lines of a UTF-8 file or its .gz, and a function that returns the fraction read."""
    with path.open("rb") as file:
        stream, size = gzip.GzipFile(fileobj=file) if _is_gzip(path) else file, path.stat().st_size
        try:
            with io.TextIOWrapper(stream, encoding="utf-8-sig") as text:
                yield text, lambda: os.lseek(file.fileno(), 0, os.SEEK_CUR) / size
        except UnicodeDecodeError as error:
            raise InputError(
                f"{path} is not UTF-8 text: it has the byte 0x{error.object[error.start]:02x}; "
                "save it with the UTF-8 encoding"
            ) from None
        except EOFError:
            raise TruncatedError(f"{path} is not a complete gzip file") from None


@contextmanager
def decompress_file(path: Path, needs_copy: bool = True) -> Iterator[Path]:
    """Yield `path`, or a temporary decompressed copy of a .gz file for a reader that must seek."""
    if not (needs_copy and _is_gzip(path)):
        yield path
        return
    with tempfile.TemporaryDirectory() as directory:
        copy = Path(directory, path.stem)
        with gzip.open(path) as source, copy.open("wb") as target:
            while chunk := source.read(_COPY_BYTES):
                check_disk_space(len(chunk), copy.parent, f"decompressing {path}", "set TMPDIR")
                target.write(chunk)
        yield copy


def _is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"
