"""All-atom reference trajectories: HDF5 with positions, forces, energies and weights."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from cgplugin import modelfile
from cgplugin.errors import InputError
from cgplugin.molecule import sorted_bonds
from cgplugin.numerics.graphs import Bond
from cgplugin.runtime.files import PathLike, write_atomically

_KIND = "cgplugin reference trajectory"
_UNITS = {"positions": "angstrom", "forces": "eV/angstrom", "energies": "eV", "weights": "1"}
_UNITS |= {"cells": "angstrom"}
_CHUNK_ATOMS = 200_000


class RecordedConditions:
    """The conditions in the `settings` of a reference, which older files do not store."""

    settings: dict[str, Any]

    @property
    def pressure(self) -> float | None:
        """The barostat's pressure in bar. None at constant volume, without a box, or if unknown."""
        return self.settings.get("pressure")

    @property
    def ionic_strength(self) -> float | None:
        """The ionic strength of the solvent in mol/L, or None if it is unknown."""
        return self.settings.get("ionic_strength")

    @property
    def permittivity(self) -> float | None:
        """The relative permittivity of the implicit solvent, 1 in vacuum, or else None."""
        return self.settings.get("permittivity")


@dataclass(frozen=True)
class Trajectory(RecordedConditions):
    """A reference trajectory file. Its weights reweight the frames to the Boltzmann ensemble."""

    path: Path
    numbers: tuple[int, ...]
    constraints: tuple[Bond, ...]
    frame_count: int
    settings: dict[str, Any]  # of the run that wrote it, including "temperature"

    def read_chunks(self) -> Iterator[dict[str, np.ndarray]]:
        """Yield positions, forces, energies, weights and any cells, in chunks of a few MB."""
        chunk_size = max(1, _CHUNK_ATOMS // len(self.numbers))
        with h5py.File(self.path, "r") as file:
            for start in range(0, self.frame_count, chunk_size):
                frames = slice(start, min(start + chunk_size, self.frame_count))
                yield {name: file[name][frames] for name in _UNITS if name in file}

    def compute_mean_weight(self) -> float:
        """Return the mean of the frames' weights."""
        with h5py.File(self.path, "r") as file:
            return float(file["weights"][:].mean())

    def spread_positions(self, count: int) -> np.ndarray:
        """Return the positions (T, N, 3) in Å of up to `count` evenly spaced frames."""
        with h5py.File(self.path, "r") as file:
            return file["positions"][:: -(-self.frame_count // count)]


def open_trajectory(path: PathLike) -> Trajectory:
    """Read the header of a reference trajectory. Only frames with all arrays are counted."""
    if not Path(path).is_file():
        raise InputError(
            f"{path} is not a file; expected the trajectory.h5 of `cgplugin reference`"
        )
    try:
        with h5py.File(path, "r") as file:
            modelfile.check_format(path, file.attrs["format"])
            return Trajectory(
                Path(path),
                tuple(file["numbers"][:].tolist()),
                sorted_bonds(file["constraints"][:]),
                min(len(file[name]) for name in _UNITS if name in file or name == "weights"),
                json.loads(file.attrs["settings"]),
            )
    except (OSError, KeyError) as error:
        raise InputError(
            f"{path} is damaged or is not a {_KIND}; use the trajectory.h5 of `cgplugin reference`"
        ) from error


def write_trajectory(trajectory: Trajectory, chunks: Iterable[dict[str, np.ndarray]]) -> None:
    """Write the header of `trajectory` and all `chunks` to its path, atomically."""
    with (
        write_atomically(trajectory.path) as temporary_path,
        h5py.File(temporary_path, "w") as file,
    ):
        settings = json.dumps(trajectory.settings)
        file.attrs.update(kind=_KIND, format=modelfile.FORMAT, settings=settings)
        file["numbers"] = trajectory.numbers
        file["constraints"] = np.array(trajectory.constraints, dtype=int).reshape(-1, 2)
        for chunk in chunks:
            append_frames(file, chunk)


def append_frames(file: h5py.File, chunk: dict[str, np.ndarray]) -> None:
    """Write the arrays of `chunk` after the last complete frame of `file`."""
    start = min((len(file[name]) for name in _UNITS if name in file), default=0)
    for name in (name for name in _UNITS if name in chunk):
        values, shape = chunk[name], chunk[name].shape[1:]
        if name not in file:
            chunk_shape = max(1, 10_000 // values[0].size), *shape
            file.create_dataset(
                name, (0, *shape), values.dtype, maxshape=(None, *shape), chunks=chunk_shape
            )
            file[name].attrs["units"] = _UNITS[name]
        file[name].resize(start + len(values), axis=0)
        file[name][start:] = values
