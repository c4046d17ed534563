"""Streaming of a trajectory in any supported format, in Å and eV."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import h5py
import numpy as np

from cgplugin.errors import InputError
from cgplugin.io.formats import arrays, atoms, binary, lammps, mdcrd, netcdf, pdb_models
from cgplugin.io.formats.blocks import FrameBlock
from cgplugin.io.formats.text import decompress_file
from cgplugin.io.trajectory import Trajectory, open_trajectory
from cgplugin.runtime.files import PathLike, get_format_suffix
from cgplugin.units import parse_units

FORMATS = {
    suffix: name
    for name, suffixes in {
        "GROMACS": ".trr .xtc",
        "DCD": ".dcd",
        "NetCDF": ".nc .ncdf .netcdf",
        "mdcrd": ".mdcrd .crd .crdbox .trj",
        "PDB": ".pdb .ent",
        "LAMMPS": ".lammpstrj .lammpsdump .dump",
        "H5MD": ".h5md",
        "ASE": ".extxyz .xyz .traj .db",
        "NumPy": ".npz .npy",
    }.items()
    for suffix in suffixes.split()
}
FORCE_OUTPUT_HINTS = {
    "GROMACS": "set nstfout equal to nstxout, and use the TRR file",
    "DCD": "use nstfout in GROMACS, ntwf = ntwv = -1 in AMBER, or cgplugin.openmm.ForceReporter",
    "NetCDF": "set ntwf = -1 and ntwv = -1",
    "mdcrd": "set ioutfm = 1, ntwf = -1 and ntwv = -1",
    "PDB": "use a format that stores forces, such as TRR, or cgplugin.openmm.ForceReporter",
    "MDTraj": "use cgplugin.openmm.ForceReporter",
    "LAMMPS": "add `fix store/force` and dump its three columns, or dump fx fy fz",
    "H5MD": "add `force` to `dump h5md`",
    "ASE": "write atoms that have a calculator, or a property named forces",
    "NumPy": "add an array named forces, or pass `forces`",
}
_FIXED_UNIT_FORMATS = ("GROMACS", "DCD", "mdcrd", "PDB", "MDTraj", "cgplugin")
_TEXT_FORMATS = ("mdcrd", "PDB", "LAMMPS", "ASE")


@dataclass(frozen=True)
class TrajectoryReader:
    """A trajectory file and the options for reading it, as from `open_trajectory_reader`."""

    path: Path
    format_name: str  # a value of FORMATS, "MDTraj" or "cgplugin"
    units: tuple[float, float] | None = None  # of length in Å and energy in eV, if overridden
    forces: Path | None = None  # a .npy file
    reference: Trajectory | None = None  # if the format is "cgplugin"
    timestep: float | None = None  # fs, of an AMBER run
    ignore_forces: bool = False

    def read_blocks(
        self, atom_count: int = 0, cell: np.ndarray | None = None
    ) -> Iterator[FrameBlock]:
        """Yield blocks of frames, and then raise `TruncatedError` if the last one is incomplete.

        Only mdcrd needs the topology's `atom_count`, and the angles of its `cell` (3, 3).
        """
        is_binary = self.format_name not in _TEXT_FORMATS or atoms.is_container(self.path)
        try:
            with decompress_file(self.path, is_binary) as path:
                for block in self._open_blocks(path, atom_count, cell):
                    yield replace(block, forces=None) if self.ignore_forces else block
        except (InputError, PermissionError):
            raise
        except Exception as error:  # the readers raise arbitrary exception types
            raise InputError(
                f"{self.path} is truncated or damaged, or is not a {self.format_name} file "
                f"({str(error)[:80] or type(error).__name__})"
            ) from error

    def _open_blocks(
        self, path: Path, atom_count: int, cell: np.ndarray | None
    ) -> Iterator[FrameBlock]:
        if self.reference:
            return _read_reference(self.reference)
        units = self.units
        return {
            "GROMACS": lambda: binary.read_gromacs(path),
            "DCD": lambda: binary.read_dcd(path),
            "NetCDF": lambda: netcdf.read_netcdf(path, units, self.timestep, self.ignore_forces),
            "mdcrd": lambda: mdcrd.read_mdcrd(path, atom_count, cell),
            "PDB": lambda: pdb_models.read_pdb_frames(path),
            "MDTraj": lambda: arrays.read_mdtraj_hdf5(path),
            "LAMMPS": lambda: lammps.read_lammps(path, units, self.ignore_forces),
            "H5MD": lambda: arrays.read_h5md(path, units),
            "ASE": lambda: atoms.read_atoms(path, units),
            "NumPy": lambda: arrays.read_numpy(path, units, self.forces),
        }[self.format_name]()


def open_trajectory_reader(
    path: PathLike,
    units: str | None = None,
    forces: PathLike | None = None,
    *,
    timestep: float | None = None,
    ignore_forces: bool = False,
) -> TrajectoryReader:
    """Identify the format of the trajectory `path`, and validate the options for reading it.

    `units` are such as "nm,kJ/mol" or "real". `forces` is a .npy file. `timestep` is the time step
    in fs of an AMBER run. With `ignore_forces`, the frames have no forces.
    """
    path = Path(path)
    if not path.is_file():
        raise InputError(f"{path} is not a file; expected a trajectory")
    factors = parse_units(units) if units else None
    format_name = identify_format(path)
    if units and format_name in _FIXED_UNIT_FORMATS:
        raise InputError(f"{path} has fixed units; remove `units`, which is {units!r}")
    if forces and format_name != "NumPy":
        raise InputError(f"`forces` applies only to NumPy arrays of positions, not to {path}")
    if timestep is not None and format_name != "NetCDF":
        raise InputError(f"`timestep` applies only to AMBER's NetCDF files, not to {path}")
    if timestep is not None and not timestep > 0:
        raise InputError(f"`timestep` must be positive, got {timestep} fs")
    if ignore_forces and (forces or timestep):
        raise InputError("`ignore_forces=True` contradicts `forces` and `timestep`; remove one")
    reference = open_trajectory(path) if format_name == "cgplugin" else None
    force_path = Path(forces) if forces else None
    return TrajectoryReader(
        path, format_name, factors, force_path, reference, timestep, ignore_forces
    )


def identify_format(path: Path) -> str:
    """Return the name of a trajectory's format, from its suffix or its HDF5 layout."""
    if format_name := FORMATS.get(get_format_suffix(path)):
        # AMBER writes NetCDF by default, whatever the file's name.
        with path.open("rb") as file:
            return "NetCDF" if format_name == "mdcrd" and file.read(3) == b"CDF" else format_name
    if path.suffix.lower() == ".gz":
        raise InputError(f"{path} must be decompressed, unless it is one of {' '.join(FORMATS)}")
    if not h5py.is_hdf5(path):
        raise InputError(
            f"{path} is not a cgplugin reference trajectory, nor one of {' '.join(FORMATS)}"
        )
    try:
        with h5py.File(path, "r") as file:
            return "H5MD" if "h5md" in file else "MDTraj" if "coordinates" in file else "cgplugin"
    except OSError as error:
        raise InputError(f"{path} is truncated or damaged, or is still being written") from error


def _read_reference(trajectory: Trajectory) -> Iterator[FrameBlock]:
    frames_read, mean_weight = 0, trajectory.compute_mean_weight()
    for chunk in trajectory.read_chunks():
        frames_read += len(chunk["weights"])
        columns: dict = chunk | {"weights": chunk["weights"] / mean_weight}
        fraction_read = frames_read / trajectory.frame_count
        yield FrameBlock(**columns, numbers=trajectory.numbers, fraction_read=fraction_read)
