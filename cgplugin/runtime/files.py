"""Atomic writes, and the reading of text files."""

import gzip
import io
import os
import secrets
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cgplugin.errors import InputError

PathLike = str | os.PathLike[str]

MAX_DECOMPRESSED_BYTES = 1_000_000_000
_TOKEN_BYTES = 4


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path, unique to this writer, that replaces `path` if the block succeeds."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(_TOKEN_BYTES)}.partial")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_temporary_files(directory: Path, pattern: str) -> None:
    """Delete the temporary files that a killed writer left for the glob `pattern`."""
    relative, token = Path(pattern), "[0-9a-f]" * (2 * _TOKEN_BYTES)
    for path in directory.glob(str(relative.with_name(f".{relative.name}.{token}.partial"))):
        path.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def get_format_suffix(path: PathLike) -> str:
    """Return the suffix in lower case, ignoring a final .gz: ".sdf" for ligands.SDF.gz."""
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def read_text(path: PathLike) -> str:
    """Read a UTF-8 file, which is decompressed if its name ends in .gz.

    Raise `InputError` for another encoding, or above `MAX_DECOMPRESSED_BYTES`.
    """
    path = Path(path)
    stream = io.BytesIO(_decompress(path)) if path.suffix.lower() == ".gz" else path.open("rb")
    try:
        with io.TextIOWrapper(stream, encoding="utf-8-sig") as file:
            text = file.read()
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        byte = error.object[error.start]
        raise _create_encoding_error(path, line_number, byte) from None
    if (index := text.find("\0")) >= 0:
        raise _create_encoding_error(path, text.count("\n", 0, index) + 1, 0)
    return text


def _decompress(path: Path) -> bytes:
    try:
        with gzip.open(path) as file:
            content = file.read(MAX_DECOMPRESSED_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a complete gzip file ({error})") from None
    if len(content) > MAX_DECOMPRESSED_BYTES:
        raise InputError(
            f"{path} decompresses to more than the limit of {MAX_DECOMPRESSED_BYTES / 1e9:g} GB; "
            "decompress it first, or split it"
        )
    return content


def _create_encoding_error(path: Path, line_number: int, byte: int) -> InputError:
    return InputError(
        f"{path} is not UTF-8 text: line {line_number} has the byte 0x{byte:02x}; save it with the "
        "UTF-8 encoding, or decompress it if it is an archive"
    )
