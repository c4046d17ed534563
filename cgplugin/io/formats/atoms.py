"""Readers of ASE's formats: extended XYZ, .traj, and databases, including SchNetPack's."""

import io
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers

from cgplugin.chemistry.splitting import split_xyz_frames
from cgplugin.errors import InputError
from cgplugin.io import databases
from cgplugin.io.formats.blocks import FrameBlock, TruncatedError, Units, batch_frames
from cgplugin.io.formats.text import open_lines
from cgplugin.runtime.files import get_format_suffix
from cgplugin.units import parse_unit_factor

_FORCE_NAMES = ("forces", "force", "REF_forces")


def is_container(path: Path) -> bool:
    """Return whether `path` is a .traj file or a database, rather than text."""
    return get_format_suffix(path) in databases.SUFFIXES


def iterate_images(path: Path) -> Iterator[tuple[Atoms, float]]:
    """Yield each frame in the file's units, with the fraction of the file that has been read."""
    if not is_container(path):
        return _iterate_xyz(path)
    count = databases.read_header(path)[0]
    return ((atoms, n / count) for n, atoms in enumerate(databases.iterate_rows(path), 1))


def _iterate_xyz(path: Path) -> Iterator[tuple[Atoms, float]]:
    """Parse one frame at a time, because ASE would first index the whole file.

    A first column of atom names or types, as from VMD or LAMMPS, becomes `info["atom_labels"]`.
    """
    from ase.io.extxyz import read_extxyz

    with open_lines(path) as (file, get_fraction_read):
        frames, has_labels = split_xyz_frames(file), None
        for lines in frames:
            count, rows = int(lines[0]), list(filter(str.strip, lines[2:]))
            if len(rows) != count or len(rows[-1].split()) < len(rows[0].split()):
                if len(rows) > count or len(next(frames, ())) > 1:
                    raise ValueError(f"expected {count} complete atom lines, got {len(rows)} lines")
                raise TruncatedError
            if has_labels is None:
                has_labels = not re.search('Properties=(?!"?species:)', lines[1]) and any(
                    row.split()[0] not in atomic_numbers for row in rows
                )
            if has_labels:
                labels, values = zip(*(row.split(maxsplit=1) for row in rows), strict=True)
                rows = [f"X {text}" for text in values]
            atoms = next(read_extxyz(io.StringIO("".join(lines[:2] + rows)), 0))
            if has_labels:
                atoms.info["atom_labels"] = labels
                atoms.info["has_type_numbers"] = lines[1].lstrip().startswith("Atoms. Timestep")
            yield atoms, get_fraction_read()


def read_atoms(path: Path, units: Units | None) -> Iterator[FrameBlock]:
    """Yield the frames in Å and eV, which are also the file's units by default.

    `units`, or else SchNetPack's metadata, override that default. Energies are dropped if the
    metadata gives them another unit than the forces.
    """
    keeps_energies = True
    metadata = databases.read_header(path)[1] if path.suffix.lower() == ".db" else {}
    if units is None and (unit_names := metadata.get("_property_unit_dict")):
        length = parse_unit_factor(metadata["_distance_unit"])
        force = next((parse_unit_factor(unit_names[n]) for n in _FORCE_NAMES if n in unit_names), 1)
        units = length, force * length
        keeps_energies = math.isclose(parse_unit_factor(unit_names.get("energy", "eV")), units[1])

    def create_frame(atoms: Atoms, fraction_read: float) -> FrameBlock:
        values = atoms.info | atoms.arrays | (atoms.calc.results if atoms.calc else {})
        forces = next((np.asarray(values[n], float) for n in _FORCE_NAMES if n in values), None)
        if forces is not None and forces.size != atoms.positions.size:
            raise InputError(f"{path} has forces of shape {forces.shape} for {len(atoms)} atoms")
        return FrameBlock(
            atoms.positions,
            None if forces is None else forces.reshape(-1, 3),
            atoms.cell.array * atoms.pbc[:, None] if atoms.pbc.any() and atoms.cell.rank else None,
            np.reshape(values["energy"], ()) if keeps_energies and "energy" in values else None,
            numbers=tuple(atoms.numbers.tolist()),
            types=atoms.info.get("atom_labels", ()),
            fraction_read=fraction_read,
        )

    return batch_frames((create_frame(*item) for item in iterate_images(path)), units or (1.0, 1.0))
