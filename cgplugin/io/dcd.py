"""DCD trajectories that can be appended to and truncated, which MDTraj's writer cannot do."""

import os
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cgplugin.errors import InputError

_HEADER = struct.Struct("<i4s9if10ii ii80si iii")
_FRAME_COUNT_OFFSET = 8
MAX_FRAMES = 2**31 - 1  # the header stores the frame count as an int32
_AKMA_TIME_UNIT = 48.88821  # fs


def _create_frame_dtype(bead_count: int, is_periodic: bool) -> np.dtype:
    """Return the layout of a frame. Each Fortran record has its byte count before and after it."""
    cell = [("prefix", "<i4"), ("cell", "<f8", 6), ("suffix", "<i4")] if is_periodic else []
    return np.dtype([*cell, ("axes", "<f4", (3, bead_count + 2))])


def compute_frame_bytes(bead_count: int, is_periodic: bool = False) -> int:
    """Return the size of one frame in bytes."""
    return _create_frame_dtype(bead_count, is_periodic).itemsize


def count_frames(path: Path, bead_count: int, is_periodic: bool = False) -> int:
    """Return the number of complete frames in the file."""
    body_bytes = max(0, path.stat().st_size - _HEADER.size)
    return body_bytes // compute_frame_bytes(bead_count, is_periodic)


def create_file(path: Path, bead_count: int, save_every: float, is_periodic: bool = False) -> None:
    """Write the header of an empty trajectory whose frames are `save_every` fs apart."""
    control = [0, 1, 1, *[0] * 6, save_every / _AKMA_TIME_UNIT, int(is_periodic), *[0] * 8, 24]
    header = _HEADER.pack(84, b"CORD", *control, 84, 84, 1, b"cgplugin", 84, 4, bead_count, 4)
    path.write_bytes(header)


def write_frames(
    path: Path, start_frame: int, frames: np.ndarray, cell: np.ndarray | None = None
) -> None:
    """Truncate the file to `start_frame` frames, and append `frames` (T, beads, 3) in Å."""
    frame_count, bead_count = frames.shape[:2]
    records = np.empty(frame_count, _create_frame_dtype(bead_count, cell is not None))
    records["axes"].view("<i4")[:] = 4 * bead_count
    records["axes"][:, :, 1:-1] = frames.swapaxes(1, 2)
    if cell is not None:
        lengths = np.linalg.norm(cell, axis=1)
        packed = np.where(np.eye(3), lengths, cell @ cell.T / np.outer(lengths, lengths))
        records["prefix"] = records["suffix"] = 48
        records["cell"] = packed[np.tril_indices(3)]  # a, cos γ, b, cos β, cos α, c
    offset = _HEADER.size + start_frame * records.itemsize
    with path.open("r+b") as file:
        if file.seek(0, os.SEEK_END) < offset:
            raise InputError(
                f"{path} has lost frames, and has fewer than the expected {start_frame:,}; "
                "pass `overwrite=True` to restart the run"
            )
        file.seek(offset)
        file.write(records.tobytes())
        file.truncate()
        file.seek(_FRAME_COUNT_OFFSET)
        file.write(struct.pack("<i", start_frame + frame_count))


def read_chunks(
    path: Path, bead_count: int, chunk_size: int, is_periodic: bool = False
) -> Iterator[np.ndarray]:
    """Yield positions (T, beads, 3) in Å, with up to `chunk_size` frames per array."""
    dtype = _create_frame_dtype(bead_count, is_periodic)
    frame_count = count_frames(path, bead_count, is_periodic)
    for start in range(0, frame_count, chunk_size):
        offset = _HEADER.size + start * dtype.itemsize
        records = np.fromfile(path, dtype, min(chunk_size, frame_count - start), offset=offset)
        yield records["axes"][:, :, 1:-1].swapaxes(1, 2)
