"""The block of frames that every trajectory reader yields."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cgplugin.errors import InputError

type Units = tuple[float, float]  # the length unit in Å, and the energy unit in eV
_ATOMS_PER_BLOCK = 200_000  # summed over frames
_ARRAY_NAMES = ("positions", "forces", "cells", "energies", "weights")


class TruncatedError(InputError):
    """The file ends within a frame. All frames before it were yielded."""


@dataclass(frozen=True)
class FrameBlock:
    """Consecutive frames of one file."""

    positions: np.ndarray  # (frames, atoms, 3)
    forces: np.ndarray | None = None  # (frames, atoms, 3)
    cells: np.ndarray | None = None  # (frames, 3, 3)
    energies: np.ndarray | None = None  # (frames,)
    weights: np.ndarray | None = None  # (frames,)
    numbers: tuple[int, ...] = ()  # the atomic numbers, if the file has them
    types: tuple[str, ...] = ()  # the atom types, if the file has them in place of elements
    fraction_read: float = 0.0  # of the file, including this block
    temperatures: tuple[float, ...] = ()  # K, the distinct thermostat settings in the file
    note: str = ""  # for the user, on how the frames were interpreted

    def __len__(self) -> int:
        return len(self.positions)

    def get_arrays(self) -> dict[str, np.ndarray]:
        """Return the per-frame arrays that are present, by name."""
        return {name: array for name in _ARRAY_NAMES if (array := getattr(self, name)) is not None}

    def convert_units(self, units: Units) -> "FrameBlock":
        """Return a copy in Å and eV of a block that is in `units`."""
        length, energy = units
        factors = {"positions": length, "cells": length, "energies": energy}
        factors["forces"] = energy / length
        arrays: dict = {name: factors.get(name, 1) * a for name, a in self.get_arrays().items()}
        return replace(self, **arrays)


def compute_block_size(atom_count: int) -> int:
    """Return the number of frames per block."""
    return int(np.clip(_ATOMS_PER_BLOCK // max(atom_count, 1), 1, 2_000))


def batch_frames(frames: Iterable[FrameBlock], units: Units) -> Iterator[FrameBlock]:
    """Stack single frames in `units`, whose arrays lack the first axis, into blocks in Å and eV.

    Frames that precede a `TruncatedError` are yielded before it is raised.
    """
    pending: list[FrameBlock] = []
    block_size, pending_layout = 0, None

    def flush() -> Iterator[FrameBlock]:
        if pending:
            names = pending[0].get_arrays()
            arrays: dict = {n: np.array([getattr(frame, n) for frame in pending]) for n in names}
            block = replace(pending[-1], **arrays)
            pending.clear()
            yield block.convert_units(units)

    try:
        for frame in frames:
            is_absent = frame.forces is None, frame.cells is None, frame.energies is None
            layout = len(frame.positions), frame.numbers, is_absent
            if len(pending) == block_size or layout != pending_layout:
                yield from flush()
                block_size, pending_layout = compute_block_size(len(frame.positions)), layout
            pending.append(frame)
    except TruncatedError:
        yield from flush()
        raise
    yield from flush()


def require_units(units: Units | None, path: Path, example: str) -> Units:
    """Return `units`. If there are none, raise an `InputError` that suggests `example`."""
    if units is None:
        raise InputError(f"{path} does not state its units; set `units`, for example to {example}")
    return units
