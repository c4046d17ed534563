"""The container of models, data sets and checkpoints: safetensors with a JSON manifest."""

import hashlib
import json
import mmap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from cgplugin.errors import InputError, JobMismatchError
from cgplugin.runtime.files import PathLike, write_atomically
from cgplugin.runtime.memory import check_memory

FORMAT = 3
_BLOCK_BYTES = 1 << 20
MODEL_KINDS = ("force field", "MoINN model", "multipole model")

# A wheel has the models inside the package, and a checkout has them beside it.
_WHEEL_MODELS = Path(__file__).parent / "force_fields"
BUNDLED = _WHEEL_MODELS if _WHEEL_MODELS.is_dir() else Path(__file__).parents[1] / "force_fields"


@dataclass(frozen=True)
class FileContents:
    """The contents of one file: its kind, a JSON-serializable manifest, and named arrays."""

    kind: str
    manifest: dict[str, Any]
    arrays: dict[str, np.ndarray]

    def get_section(self, prefix: str) -> dict[str, np.ndarray]:
        """Return the arrays that `add_prefix` stored under `prefix`, by their original names."""
        return {
            name.removeprefix(f"{prefix}/"): array
            for name, array in self.arrays.items()
            if name.startswith(f"{prefix}/")
        }

    def compute_digest(self) -> str:
        """Return the SHA-256 of the contents, which detects damage and identifies job inputs."""
        digest = hashlib.sha256(json.dumps([self.kind, self.manifest], sort_keys=True).encode())
        for name, array in sorted(self.arrays.items()):
            digest.update(f"{name} {array.dtype} {array.shape}".encode())
            for block in _iterate_bytes(array):
                digest.update(block)
        return digest.hexdigest()


def add_prefix(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return `arrays` with each name changed to "prefix/name"."""
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def encode_contents(contents: FileContents) -> bytes:
    """Serialize `contents` to the bytes of a file."""
    arrays = {name: np.asarray(array, order="C") for name, array in contents.arrays.items()}
    return safetensors.numpy.save(arrays, _create_metadata(contents))


def decode_contents(data: bytes, source: PathLike, *kinds: str) -> FileContents:
    """Deserialize `data`, and verify its checksum and that its kind is one of `kinds`.

    `source` names the data in error messages.
    """
    expected = " or ".join(kinds)
    damage_error = InputError(
        f"{source} is damaged or is not a cgplugin {expected}; copy or create it again"
    )
    try:
        arrays = safetensors.numpy.load(data)
        header_length = int.from_bytes(data[:8], "little")
        header = json.loads(json.loads(data[8 : 8 + header_length])["__metadata__"]["cgplugin"])
        check_format(source, header["format"])
        contents = FileContents(header["kind"], header["manifest"], arrays)
        if contents.compute_digest() != header["sha256"]:
            raise damage_error
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise damage_error from error
    if contents.kind not in kinds:
        raise InputError(f"{source} holds a {contents.kind}; give a {expected}")
    return contents


def write_contents(path: PathLike, contents: FileContents) -> None:
    """Write `contents` to `path` atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(encode_contents(contents))


def stream_contents(path: PathLike, contents: FileContents) -> dict[str, np.ndarray]:
    """Write memory-mapped float arrays atomically, with a resident size independent of theirs.

    Returns the arrays as copy-on-write maps of the new file. `safetensors.numpy.save_file` is no
    substitute: it touches every mapped page, so the resident size grows to that of the file, and
    it ignores the umask.
    """
    arrays = sorted(contents.arrays.items(), key=lambda item: -item[1].itemsize)  # for alignment
    offsets = np.cumsum([0, *(array.nbytes for _, array in arrays)]).tolist()
    entries: dict[str, Any] = {
        name: {"dtype": f"F{8 * array.itemsize}", "shape": array.shape, "data_offsets": bounds}
        for (name, array), bounds in zip(arrays, pairwise(offsets), strict=True)
    }
    header = json.dumps(entries | {"__metadata__": _create_metadata(contents)}).encode()
    header += b" " * (-len(header) % 8)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for _, array in arrays:
            file.writelines(_iterate_bytes(array))
    return {
        name: np.asarray(np.memmap(path, array.dtype, "c", 8 + len(header) + offset, array.shape))
        for (name, array), offset in zip(arrays, offsets, strict=False)
    }


def read_contents(path: PathLike, *kinds: str) -> FileContents:
    """Read and verify the file `path`, whose kind must be one of `kinds`."""
    if not Path(path).is_file():
        raise InputError(f"{path} is not a file; expected the path of a {' or '.join(kinds)}")
    check_memory(2 * Path(path).stat().st_size, f"reading {path}", "use a file with fewer frames")
    return decode_contents(Path(path).read_bytes(), path, *kinds)


def check_format(path: PathLike, format_number: int) -> None:
    """Raise if `format_number`, which was read from `path`, is newer than `FORMAT`."""
    if format_number > FORMAT:
        raise InputError(
            f"{path} has the newer format {format_number} and this version reads up to {FORMAT}; "
            "upgrade cgplugin"
        )


def check_same_job(path: PathLike, stored: Mapping[str, Any], requested: Mapping[str, Any]) -> None:
    """Raise if a `requested` setting differs from the one `stored` in the checkpoint `path`."""
    for name, value in json.loads(json.dumps(requested)).items():
        if stored.get(name) != value:
            detail = f" ({stored.get(name)}, now {value})" if isinstance(value, int | float) else ""
            raise JobMismatchError(
                f"{path} was started with another {name.replace('_', ' ')}{detail}; "
                "resume with the same settings, or pass `overwrite=True` to start again"
            )


def locate_model(model: PathLike) -> Path:
    """Return the model file for a file path, a bundled model's name or a build directory."""
    bundled = {path.parent.name: path for path in sorted(BUNDLED.glob("*/model.safetensors"))}
    if Path(model).is_file():
        return Path(model)
    if isinstance(model, str) and model in bundled:
        return bundled[model]
    if (path := Path(model) / "model.safetensors").is_file():
        return path
    raise InputError(
        f"there is no model {str(model)!r}; expected a model file or one of: {', '.join(bundled)}"
    )


def _create_metadata(contents: FileContents) -> dict[str, str]:
    header = {
        "format": FORMAT,
        "kind": contents.kind,
        "sha256": contents.compute_digest(),
        "manifest": contents.manifest,
    }
    return {"cgplugin": json.dumps(header)}


def _iterate_bytes(array: np.ndarray) -> Iterator[bytes]:
    """Yield the bytes of `array`. A memory map is read from its file, so no page is touched."""
    if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap) and array.filename:
        with Path(array.filename).open("rb") as file:
            file.seek(array.offset)
            for start in range(0, array.nbytes, _BLOCK_BYTES):
                yield file.read(min(_BLOCK_BYTES, array.nbytes - start))
    else:
        yield array.tobytes()
