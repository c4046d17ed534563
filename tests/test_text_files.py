"""The decoding and decompression of text files."""

import gzip

import pytest

from cgplugin.errors import InputError
from cgplugin.runtime import files

COMPRESSED = gzip.compress(b"CCO ethanol\n" * 100)


@pytest.mark.parametrize(("name", "compress"), [("a.smi", bytes), ("a.SMI.GZ", gzip.compress)])
def test_byte_order_mark_and_line_endings_are_normalized(tmp_path, name, compress):
    (tmp_path / name).write_bytes(compress("é\r\nb\rc\n".encode("utf-8-sig")))
    assert files.read_text(tmp_path / name) == "é\nb\nc\n"
    assert files.get_format_suffix(name) == ".smi"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.smi", "C\nCCO éthanol".encode("cp1252"), "line 2 has the byte 0xe9.*UTF-8 encoding"),
        ("a.smi", "C".encode("utf-16"), "line 1 has the byte 0xff.*UTF-8 encoding"),
        ("a.smi", "C".encode("utf-16-le"), "line 1 has the byte 0x00.*UTF-8 encoding"),
        ("a.smi", COMPRESSED, "decompress it"),
        ("a.smi.gz", b"CCO", "not a complete gzip file"),
        ("a.smi.gz", COMPRESSED[:-10], "not a complete gzip file"),
        ("a.smi.gz", COMPRESSED[:10] + b"\xff" * 30, "not a complete gzip file"),
    ],
    ids=["cp1252", "utf-16", "utf-16-le", "gzip", "not-gzip", "truncated", "corrupt"],
)
def test_unreadable_file_error_names_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        files.read_text(tmp_path / name)


def test_decompressed_size_is_limited(tmp_path, monkeypatch):
    (tmp_path / "a.gz").write_bytes(COMPRESSED)
    monkeypatch.setattr(files, "MAX_DECOMPRESSED_BYTES", 1200)
    assert len(files.read_text(tmp_path / "a.gz")) == 1200
    monkeypatch.setattr(files, "MAX_DECOMPRESSED_BYTES", 1199)
    with pytest.raises(InputError, match="more than the limit"):
        files.read_text(tmp_path / "a.gz")
