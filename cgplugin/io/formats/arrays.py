"""Readers of NumPy's .npy and .npz files, and of H5MD and MDTraj's HDF5."""

import zipfile
from collections.abc import Container, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np
from numpy.lib import format as npy

from cgplugin.errors import InputError
from cgplugin.io.formats.binary import build_optional_cell
from cgplugin.io.formats.blocks import (
    FrameBlock,
    TruncatedError,
    Units,
    batch_frames,
    compute_block_size,
    require_units,
)
from cgplugin.units import NANOMETER, parse_unit_factor

# Per quantity, the array names under which a .npz file may store it.
_FRAME_KEYS = {
    "positions": ("positions", "coords", "coordinates", "xyz", "R"),
    "forces": ("forces", "Fs", "F"),
}
_METADATA_KEYS = {
    "cells": ("cells", "cell", "box"),
    "numbers": ("numbers", "z", "Z", "nuclear_charges", "atomic_numbers", "atom_numbers"),
    "symbols": ("symbols", "elements", "species"),
    "names": ("bead_names", "bead_types", "names", "types"),
    "masses": ("masses",),
    "bonds": ("bonds",),
    "temperature": ("temperature",),
}


class _NpyReader:
    """A sequential reader of the array in a .npy stream."""

    def __init__(self, file: IO[bytes]) -> None:
        is_version_1 = npy.read_magic(file) == (1, 0)
        header = (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(file)
        self.shape, is_fortran_order, self._dtype = header
        self._file, self._array = file, None
        if is_fortran_order:  # its frames are not contiguous
            self._array = np.frombuffer(file.read(), self._dtype).reshape(self.shape, order="F")

    def read_frames(self, start: int, count: int) -> np.ndarray:
        """Return up to `count` frames. `start` must be the number of frames read so far."""
        if self._array is not None:
            return self._array[start : start + count]
        frame_dtype = np.dtype((self._dtype, self.shape[1:]))
        content = self._file.read(count * frame_dtype.itemsize)
        return np.frombuffer(content, frame_dtype, len(content) // frame_dtype.itemsize)


def _match_keys(aliases: dict[str, Any], keys: Container[str]) -> dict[str, str]:
    """Return, for each quantity that has one, its first alias among `keys`."""
    return {name: key for name in aliases for key in reversed(aliases[name]) if key in keys}


def read_npz_metadata(path: Path) -> dict[str, np.ndarray]:
    """Return the recognized arrays of a .npz file other than positions and forces."""
    with np.load(path) as file:
        return {name: file[key] for name, key in _match_keys(_METADATA_KEYS, file.files).items()}


def read_numpy(path: Path, units: Units | None, forces: Path | None = None) -> Iterator[FrameBlock]:
    """Yield the frames of a .npy or .npz file in Å and eV. `forces` is a separate .npy file."""
    units = require_units(units, path, "angstrom,kcal/mol")
    with ExitStack() as stack:
        files: dict[str, IO[bytes]] = {}
        if path.suffix.lower() == ".npy":
            files["positions"], metadata = stack.enter_context(path.open("rb")), {}
        else:
            archive, metadata = stack.enter_context(zipfile.ZipFile(path)), read_npz_metadata(path)
            keys = [name.removesuffix(".npy") for name in archive.namelist()]
            for name, key in _match_keys(_FRAME_KEYS, keys).items():
                files[name] = stack.enter_context(archive.open(f"{key}.npy"))
            if "positions" not in files:
                raise InputError(
                    f"{path} must have an array named positions, got {', '.join(keys)}"
                )
        if forces:
            files["forces"] = stack.enter_context(forces.open("rb"))
        readers = {name: _NpyReader(file) for name, file in files.items()}
        for block in _iterate_numpy_blocks(path, readers, metadata):
            yield block.convert_units(units)


def _iterate_numpy_blocks(
    path: Path, readers: dict[str, _NpyReader], metadata: dict[str, np.ndarray]
) -> Iterator[FrameBlock]:
    shape = readers["positions"].shape
    for name, reader in readers.items():
        if len(shape) != 3 or reader.shape != (*shape[:2], 3):
            raise InputError(
                f"the {name} of {path} have shape {reader.shape}; expected positions and forces "
                "of one shape (frames, particles, 3)"
            )
    if (cells := metadata.get("cells")) is not None:
        is_matrix = cells.shape in ((3, 3), (shape[0], 3, 3))
        cells = np.broadcast_to(
            cells if is_matrix else cells[..., None] * np.eye(3), (shape[0], 3, 3)
        )
    temperature = metadata.get("temperature", np.empty(0))  # per frame, it is the kinetic one
    temperatures = (float(temperature.item()),) if temperature.size == 1 else ()
    for start in range(0, shape[0], block_size := compute_block_size(shape[1])):
        count = min(block_size, shape[0] - start)
        arrays = {name: reader.read_frames(start, count) for name, reader in readers.items()}
        if complete_count := min(map(len, arrays.values())):
            yield FrameBlock(
                arrays["positions"][:complete_count],
                arrays["forces"][:complete_count] if "forces" in arrays else None,
                None if cells is None else cells[start : start + complete_count],
                fraction_read=(start + count) / shape[0],
                temperatures=temperatures,
            )
        if complete_count < count:
            raise TruncatedError


def read_h5md(path: Path, units: Units | None) -> Iterator[FrameBlock]:
    """Yield the frames of an H5MD file in Å and eV. `units` override those of the file."""
    with h5py.File(path, "r") as file:
        groups = [group for group in file["particles"].values() if "position" in group]
        if len(groups) != 1:
            raise InputError(f"{path} must have one group of particles, got {len(groups)}")
        (group,), edge_scale = groups, 1.0
        values = [group[f"{name}/value"] for name in ("position", "force") if name in group]
        if units is None and all("unit" in value.attrs for value in values):
            length, force = [*map(_get_unit_factor, values), 1.0][:2]
            units = length, force * length
            edges = group.get("box/edges/value", group.get("box/edges"))
            if edges is not None and "unit" in edges.attrs:
                edge_scale = _get_unit_factor(edges) / length
        units = require_units(units, path, "nm,kJ/mol")
        yield from batch_frames(_iterate_h5md_frames(group, edge_scale), units)


def read_mdtraj_hdf5(path: Path) -> Iterator[FrameBlock]:
    """Yield the positions and cells of MDTraj's HDF5 format in Å. MDTraj would need PyTables."""
    with h5py.File(path, "r") as file:
        positions = file["coordinates"]
        size, frame_count = compute_block_size(positions.shape[1]), len(positions)
        for start in range(0, frame_count, size):
            rows, cells = slice(start, start + size), None
            if "cell_lengths" in file:
                boxes = np.hstack(
                    [NANOMETER * file["cell_lengths"][rows], file["cell_angles"][rows]]
                )
                matrices = [cell for cell in map(build_optional_cell, boxes) if cell is not None]
                cells = np.array(matrices) if len(matrices) == len(boxes) else None
            fraction_read = min((start + size) / frame_count, 1)
            yield FrameBlock(NANOMETER * positions[rows], cells=cells, fraction_read=fraction_read)


def _decode_attribute(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _get_unit_factor(dataset: Any) -> float:
    return parse_unit_factor(_decode_attribute(dataset.attrs["unit"]))


def _index_by_step(element: Any) -> tuple[Any, dict[int, int]]:
    """Return the values of a time-dependent element, and the row of each step."""
    values, steps = element["value"], element["step"]
    rows = np.arange(len(values))
    steps = steps[:] if steps.shape else steps.attrs.get("offset", 0) + steps[()] * rows
    return values, dict(zip(steps.tolist(), rows.tolist(), strict=False))


def _iterate_h5md_frames(group: Any, edge_scale: float) -> Iterator[FrameBlock]:
    """Yield frames matched by step. `edge_scale` converts the box to the positions' unit."""
    positions, position_rows = _index_by_step(group["position"])
    forces, force_rows = _index_by_step(group["force"]) if "force" in group else (None, {})
    boundaries = group["box"].attrs.get("boundary", []) if "box" in group else []
    is_periodic = np.array([_decode_attribute(boundary) == "periodic" for boundary in boundaries])
    edges = group["box/edges"] if is_periodic.any() else None
    edges, edge_rows = _index_by_step(edges) if isinstance(edges, h5py.Group) else (edges, None)
    for step, row in position_rows.items():
        cell = None if edges is None else edges[edge_rows[step] if edge_rows else ()]
        if cell is not None:
            cell = edge_scale * (np.diag(cell) if cell.ndim == 1 else cell) * is_periodic[:, None]
        force = forces[force_rows[step]] if forces and step in force_rows else None
        yield FrameBlock(positions[row], force, cell, fraction_read=(row + 1) / len(positions))
