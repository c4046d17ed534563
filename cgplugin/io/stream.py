"""The selected atoms of several trajectories, as one stream of validated frames."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cgplugin.chemistry.extra_particles import find_auxiliary_particles
from cgplugin.chemistry.structure import Structure
from cgplugin.errors import InputError
from cgplugin.io.formats.blocks import FrameBlock, TruncatedError
from cgplugin.io.trajectory_reader import FORCE_OUTPUT_HINTS, TrajectoryReader
from cgplugin.numerics import cells

# Relative to the values for uncorrelated forces. Exact forces give 1e-6, and rotated ones about 1.
_MAX_NET_FORCE, _MAX_NET_TORQUE = 0.01, 0.15
_TORQUE_FRAMES = 200


class FrameStream:
    """An iterable of validated blocks of the atoms `atom_indices` of `system`.

    Iteration fills `notes` for the user, and `temperatures`, which maps each temperature in K that
    a file has specified so far to that file. It also gives `system` the positions of the first
    frame, which determine the bonds of unselected atoms.
    """

    def __init__(
        self, system: Structure, readers: Sequence[TrajectoryReader], atom_indices: np.ndarray
    ) -> None:
        if not readers:
            raise InputError("expected at least one trajectory to map, got none")
        self.system, self.readers, self.atom_indices = system, readers, atom_indices
        self._auxiliaries = find_auxiliary_particles(system.molecule)
        self.notes: list[str] = []
        self.temperatures: dict[float, Path] = {
            temperature: reader.path
            for reader in readers
            if reader.reference and (temperature := reader.reference.settings["temperature"])
        }

    def __iter__(self) -> Iterator[FrameBlock]:
        """Yield blocks in float32, whose `fraction_read` refers to all files together."""
        path_by_has_forces: dict[bool, Path] = {}
        for index, reader in enumerate(self.readers):
            path, frame_count, force_frame_count = reader.path, 0, 0
            try:
                for block in reader.read_blocks(len(self.system), self.system.cell):
                    self.temperatures |= {t: path for t in block.temperatures if t > 0}
                    if block.note and not frame_count:
                        self.notes.append(block.note)
                    arrays = self._select_arrays(path, block, frame_count)
                    if not frame_count and not reader.reference:
                        _check_torque(path, block)
                    if not (index or frame_count):
                        self._store_first_frame(block)
                    fraction_read = (index + block.fraction_read) / len(self.readers)
                    yield replace(block, **arrays, fraction_read=fraction_read)
                    frame_count += len(block)
                    force_frame_count += len(block) * (block.forces is not None)
            except TruncatedError:
                if not frame_count:
                    raise InputError(f"{path} is truncated within its first frame") from None
                self.notes.append(f"The last frame of {path.name} is truncated, and was left out.")
            if not frame_count:
                raise InputError(f"{path} contains no frame with positions")
            path_by_has_forces.setdefault(force_frame_count > 0, path)
            if len(path_by_has_forces) == 2:
                raise InputError(
                    f"{path_by_has_forces[False]} has no forces and {path_by_has_forces[True]} has "
                    "forces; map them separately, and train on both data sets"
                )
            if force_frame_count < frame_count:
                self.notes.append(_describe_missing_forces(reader, frame_count, force_frame_count))

    def _store_first_frame(self, block: FrameBlock) -> None:
        positions, system = block.positions[0].astype(float), self.system
        if len(positions) == len(system) and np.isfinite(positions).all():
            cell = system.cell if block.cells is None else block.cells[0].astype(float)
            self.system = replace(system, positions=positions, cell=cell)

    def _select_arrays(self, path: Path, block: FrameBlock, first_frame: int) -> dict:
        """Return the block's arrays for the selected atoms, after validating them."""
        system, indices, atom_count = self.system, self.atom_indices, block.positions.shape[1]
        if atom_count not in (len(system), len(indices)):  # a run may save only the selection
            raise InputError(
                f"{path} has {atom_count:,} atoms and the topology {system.name} has "
                f"{len(system):,}; use the topology of this trajectory"
            )
        expected = system.numbers if atom_count == len(system) else system.numbers[indices]
        if block.types and not first_frame:
            _check_types(path, block.types, expected)
        if actual := block.numbers:
            for atom in np.flatnonzero((expected != actual) & (expected * actual > 0)):
                raise InputError(
                    f"atom {atom} of frame {first_frame} of {path} has atomic number {actual[atom]}"
                    f", but the topology has {expected[atom]}; use the topology of this "
                    "trajectory, with the same atom order"
                )
        arrays = block.get_arrays()
        if block.forces is not None and self._auxiliaries.size and atom_count == len(system):
            (particles, parents), arrays["forces"] = self._auxiliaries, block.forces.copy()
            np.add.at(
                arrays["forces"].swapaxes(0, 1), parents, block.forces.swapaxes(0, 1)[particles]
            )
        for name, values in arrays.items():
            is_per_atom = name in ("positions", "forces")
            if is_per_atom:
                selected = values if atom_count == len(indices) else values.take(indices, 1)
                arrays[name] = np.ascontiguousarray(selected, np.float32)
            if not np.isfinite(arrays[name]).all():
                frame, *element = np.argwhere(~np.isfinite(arrays[name]))[0]
                location = "".join(
                    f" at atom {atom} ({system.molecule.format_atom_label(atom)})"
                    for atom in (indices[element[:1]] if is_per_atom else ())
                )
                raise InputError(
                    f"the {name} in frame {first_frame + frame} of {path} are NaN or infinite"
                    f"{location}; the simulation became unstable, so truncate it before that frame"
                )
        return arrays


def _check_types(path: Path, types: tuple[str, ...], numbers: np.ndarray) -> None:
    """Raise if the atom names or type numbers in `path` contradict the topology's elements."""
    number_by_type: dict[str, int] = {}
    for atom, (name, number) in enumerate(zip(types, numbers.tolist(), strict=True)):
        expected = number_by_type.setdefault(name, number) if name.isdecimal() else number
        if name[0] in "CNO" and name[1:].isdecimal():
            expected = 6 + "CNO".index(name[0])
        if number and expected not in (0, number):
            raise InputError(
                f"atom {atom} of {path} has the type {name} of atomic number {expected}, but the "
                f"topology has {number}; use the topology of this trajectory, with the same atom "
                "order"
            )


def _check_torque(path: Path, block: FrameBlock) -> None:
    """Raise if an isolated system has a net torque, which no potential can exert on it."""
    if block.forces is None:
        return
    positions, forces = block.positions[:_TORQUE_FRAMES], block.forces[:_TORQUE_FRAMES]
    if not np.linalg.norm(forces.sum(1)) < _MAX_NET_FORCE * np.linalg.norm(forces):
        return
    arms = positions - positions.mean(1, keepdims=True)
    radius = np.linalg.norm(arms, axis=2).max()
    if block.cells is not None and not 4 * radius < cells.compute_widths(block.cells[0]).min():
        return
    torques = np.cross(arms, forces)
    net, scale = np.linalg.norm(torques.sum(1)), np.linalg.norm(torques)
    # The second bound excludes the rounding errors of a linear molecule's torques.
    if net > max(_MAX_NET_TORQUE * scale, 0.01 * radius * np.linalg.norm(forces)):
        raise InputError(
            f"the forces in {path} exert a net torque on an isolated system, as if its positions "
            "were rotated without them, for example by `gmx trjconv -fit`; map the trajectory from "
            "before the fit, or pass `ignore_forces=True`"
        )


def _describe_missing_forces(
    reader: TrajectoryReader, frame_count: int, force_frame_count: int
) -> str:
    name = reader.path.name
    if reader.ignore_forces:
        return f"The forces of {name} were ignored, so training will use relative entropy alone."
    if not force_frame_count:
        return (
            f"{name} has no forces, so training will use relative entropy alone. "
            f"To write them, {FORCE_OUTPUT_HINTS[reader.format_name]}."
        )
    return (
        f"Skipped {frame_count - force_frame_count:,} of the {frame_count:,} frames of {name}, "
        "which have no forces."
    )
