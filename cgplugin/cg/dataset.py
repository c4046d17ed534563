"""Mapped frames, on which a force field is trained and against which it is compared."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from cgplugin import modelfile
from cgplugin.cg.mapping import Mapping
from cgplugin.errors import InputError
from cgplugin.runtime.files import PathLike
from cgplugin.units import compute_thermal_energy

FRAME_ARRAY_NAMES = ("positions", "forces", "energies", "weights", "cells")
_BLOCK_COUNT = 50
_VALIDATION_PERIOD = 10  # every tenth block of consecutive frames is for validation


@dataclass(frozen=True)
class Dataset:
    """Frames in time order. Averages over them are Boltzmann averages only with `weights`."""

    mapping: Mapping
    temperature: float  # K, or 0 if the trajectory does not record it
    positions: np.ndarray  # (frames, beads, 3), Å, of unwrapped molecules
    forces: np.ndarray | None  # (frames, beads, 3), eV/Å
    energies: np.ndarray | None  # (frames,), eV, all-atom
    weights: np.ndarray  # (frames,)
    charges: np.ndarray | None = None  # (beads,), e
    cells: np.ndarray | None = None  # (frames, 3, 3), Å
    notes: tuple[str, ...] = ()  # messages for the user about the frames
    forces_are_biased: bool = False  # by constraints between beads, so that training ignores them
    pressure: float | None = None  # bar, of the reference's barostat; None if unknown
    ionic_strength: float | None = None  # mol/L, of the reference's solvent; None if unknown
    # K and its standard error, from the atoms' forces; short trajectories need this added precision
    configurational_temperature: tuple[float, float] | None = None
    permittivity: float | None = None  # of the reference's solvent, with `charges`; None if unknown
    source_path: Path | None = field(default=None, compare=False)  # its file, if any; not stored

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def has_forces(self) -> bool:
        """Whether the data set has forces that training can use."""
        return self.forces is not None and not self.forces_are_biased

    def with_temperature(self, temperature: float | None) -> Dataset:
        """Return the data set at `temperature` in K, which must agree with any recorded one."""
        if temperature is None:
            if not self.temperature:
                raise InputError("the trajectory does not state its temperature; set `temperature`")
        elif not self.temperature:
            compute_thermal_energy(temperature)  # raises for an invalid temperature
            return replace(self, temperature=float(temperature))
        elif not abs(temperature - self.temperature) < 0.5:
            raise InputError(
                f"the data was sampled at {self.temperature:g} K, and a force field is valid only "
                f"at the temperature of its data; run the reference with "
                f"`temperature={temperature:g}`"
            )
        return self

    def select_frames(self, frame_indices: np.ndarray | slice) -> Dataset:
        """Return the frames that an index array, a Boolean mask or a slice selects."""
        return replace(
            self,
            positions=self.positions[frame_indices],
            forces=None if self.forces is None else self.forces[frame_indices],
            energies=None if self.energies is None else self.energies[frame_indices],
            weights=self.weights[frame_indices],
            cells=None if self.cells is None else self.cells[frame_indices],
        )

    def subsample(self, max_frame_count: int) -> Dataset:
        """Return at most `max_frame_count` evenly spaced frames."""
        return self.select_frames(slice(None, None, -(-len(self) // max_frame_count)))

    @staticmethod
    def check_length(frame_count: int) -> None:
        """Raise `InputError` if `frame_count` frames are too few for `split`."""
        if frame_count < _BLOCK_COUNT:
            raise InputError(
                f"the reference has {frame_count} frames and training needs {_BLOCK_COUNT}; "
                "run a longer reference"
            )

    def split(self) -> tuple[Dataset, Dataset]:
        """Return the training and validation frames, in blocks, since frames are correlated."""
        self.check_length(len(self))
        blocks = np.arange(len(self)) * _BLOCK_COUNT // len(self)
        is_validation = blocks % _VALIDATION_PERIOD == _VALIDATION_PERIOD // 2
        return self.select_frames(~is_validation), self.select_frames(is_validation)

    def compute_digest(self) -> str:
        """Return the SHA-256 that identifies this data, apart from its molecule's annotations."""
        mapping = self.mapping.without_annotations()
        return replace(self, mapping=mapping).to_stored().compute_digest()

    def to_stored(self) -> modelfile.FileContents:
        """Return the manifest and the arrays of the data set file."""
        manifest = {
            "mapping": self.mapping.to_manifest(),
            "temperature": self.temperature,
            "notes": self.notes or None,
            "forces_are_biased": self.forces_are_biased or None,
            "configurational_temperature": self.configurational_temperature,
            "pressure": self.pressure,
            "ionic_strength": self.ionic_strength,
            "permittivity": self.permittivity,
        }
        arrays = {
            "positions": self.positions,
            "forces": self.forces,
            "energies": self.energies,
            "weights": self.weights,
            "cells": self.cells,
            "charges": self.charges,
        }
        return modelfile.FileContents(
            "data set",
            {name: value for name, value in manifest.items() if value is not None},
            {name: array for name, array in arrays.items() if array is not None},
        )

    def save(self, path: PathLike) -> None:
        """Write the data set file atomically."""
        modelfile.write_contents(path, self.to_stored())

    @classmethod
    def load(cls, path: PathLike) -> Dataset:
        """Read a data set file of any supported format."""
        contents = modelfile.read_contents(path, "data set")
        manifest, arrays = contents.manifest, contents.arrays
        estimate = manifest.get("configurational_temperature")
        return cls(
            Mapping.from_manifest(manifest["mapping"]),
            manifest["temperature"],
            positions=arrays["positions"],
            forces=arrays.get("forces"),
            energies=arrays.get("energies"),
            weights=arrays["weights"],
            charges=arrays.get("charges"),
            cells=arrays.get("cells"),
            notes=tuple(manifest.get("notes", ())),
            forces_are_biased=manifest.get("forces_are_biased", False),
            pressure=manifest.get("pressure"),
            ionic_strength=manifest.get("ionic_strength"),
            permittivity=manifest.get("permittivity"),
            configurational_temperature=estimate and tuple(estimate),
            source_path=Path(path).resolve(),
        )
