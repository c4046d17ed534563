"""NetCDF trajectories in the AMBER convention, with positions aligned to their forces.

pmemd and sander write a frame after the leapfrog update x(t + dt) = x(t) + v dt, together with the
forces of x(t). Pairing the two scales the force of a mode of frequency ω by about cos(ω dt). This
reader therefore returns x - v dt, the positions at which the forces were computed.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cgplugin.errors import InputError
from cgplugin.io.formats.binary import build_optional_cell
from cgplugin.io.formats.blocks import FrameBlock, Units, compute_block_size
from cgplugin.units import PICOSECOND, parse_unit_factor

_VARIABLES = ("coordinates", "forces", "velocities", "cell_lengths", "cell_angles", "temp0")
_AMBER_PROGRAMS = ("pmemd", "sander", "cpptraj")  # cpptraj copies the forces of the other two
_VELOCITY_UNITS = {"angstrom/picosecond": 1 / PICOSECOND, "angstrom/femtosecond": 1.0}  # Å/fs
_SIGNIFICANT_Z_SCORE = 5.0
_MAX_HYDROGEN_BOND_LENGTH = 1.2  # Å
_MIN_CONSTRAINT_SAMPLES = 8
_TIMESTEP_RANGE = (0.05, 10.0)  # fs
_TIMESTEP_TOLERANCE = 0.05  # relative


@dataclass(frozen=True)
class _Chunk:
    """Consecutive frames in the file's own units."""

    arrays: dict[str, np.ndarray]
    units: dict[str, str]
    program: str
    total_frames: int

    def get_velocities(self) -> np.ndarray | None:
        """Return the velocities in Å/fs, or None if the file has none in a known unit."""
        factor = _VELOCITY_UNITS.get(self.units.get("velocities", "").lower())
        return None if factor is None else factor * self.arrays["velocities"]


def read_netcdf(
    path: Path, units: Units | None, timestep: float | None = None, ignore_forces: bool = False
) -> Iterator[FrameBlock]:
    """Yield the frames of `path` in Å and eV. `units` override the file's own.

    `timestep` is the time step in fs of an AMBER run. It is needed only if the run had no
    constraints, from which it can be inferred.
    """
    start, lag = 0, 0.0
    while len((chunk := _read_chunk(path, start)).arrays["coordinates"]):
        length, force = _get_unit_factors(chunk, units, ignore_forces)
        positions = length * chunk.arrays["coordinates"]
        forces = None if force is None else force * chunk.arrays["forces"]
        velocities = chunk.get_velocities()
        if not start and forces is not None:
            lag = _find_force_lag(path, chunk.program, positions, velocities, forces, timestep)
        note = ""
        if lag and velocities is not None:
            positions -= lag * velocities
            note = (
                f"The forces of {path.name} precede its coordinates by one time step of "
                f"{lag:.2f} fs, so the coordinates were moved back along their velocities."
            )
        start += len(positions)
        yield FrameBlock(
            positions,
            forces,
            _get_cells(chunk, length),
            fraction_read=start / chunk.total_frames,
            temperatures=tuple(np.unique(chunk.arrays.get("temp0", [])).tolist()),
            note=note,
        )


def _read_chunk(path: Path, start: int) -> _Chunk:
    """Copy one block of frames. The file is mapped per block, so that memory use stays constant.

    SciPy warns if a view of the map is alive when the file closes, so none may be bound to a name.
    """
    from scipy.io import netcdf_file

    with path.open("rb") as stream:
        if stream.read(4) in (b"CDF\x05", b"\x89HDF"):
            raise InputError(
                f"{path} is a CDF-5 or NetCDF-4 file; convert it with `nccopy -k 64-bit-offset`"
            )
        stream.seek(0)
        try:
            file = netcdf_file(stream, mmap=True)
        except ValueError as error:
            raise InputError(f"{path} is truncated or damaged; copy it again") from error
        with file:
            if "coordinates" not in file.variables:
                raise InputError(
                    f"{path} has no variable 'coordinates'; in AMBER, set ntwf = -1 and ntwv = -1 "
                    "to write forces and velocities into the coordinate file"
                )
            total_frames, atom_count = file.variables["coordinates"].shape[:2]
            frames, arrays, units = slice(start, start + compute_block_size(atom_count)), {}, {}
            for name in file.variables.keys() & _VARIABLES:
                scale_factor = float(getattr(file.variables[name], "scale_factor", 1))
                arrays[name] = scale_factor * file.variables[name][frames].astype(np.float32)
                units[name] = getattr(file.variables[name], "units", b"").decode()
            return _Chunk(arrays, units, getattr(file, "program", b"").decode(), total_frames)


def _get_unit_factors(
    chunk: _Chunk, units: Units | None, ignore_forces: bool
) -> tuple[float, float | None]:
    """Return the length unit in Å, and the force unit in eV/Å or None if no forces are read."""
    length = units[0] if units else parse_unit_factor(chunk.units["coordinates"])
    if ignore_forces or "forces" not in chunk.arrays:
        return length, None
    return length, units[1] / length if units else parse_unit_factor(chunk.units["forces"])


def _get_cells(chunk: _Chunk, length_unit: float) -> np.ndarray | None:
    if "cell_lengths" not in chunk.arrays:
        return None
    rows = np.hstack([length_unit * chunk.arrays["cell_lengths"], chunk.arrays["cell_angles"]])
    cells = [build_optional_cell(row) for row in rows]
    return None if any(cell is None for cell in cells) else np.array(cells)


def _find_force_lag(
    path: Path,
    program: str,
    positions: np.ndarray,
    velocities: np.ndarray | None,
    forces: np.ndarray,
    timestep: float | None,
) -> float:
    """Return the time in fs by which `forces` precede `positions`, or raise if it is unknown."""
    is_amber = program.lower().startswith(_AMBER_PROGRAMS)
    cause = f"{path} was written by {program}, whose forces precede the coordinates by a time step"
    if velocities is None or not velocities.any():
        if is_amber or timestep:
            raise InputError(
                f"{cause if is_amber else f'`timestep` was given for {path}'}, and aligning the "
                "forces needs velocities, which the file lacks; run AMBER with ntwv = -1, or pass "
                "`ignore_forces=True` to train on the positions alone"
            )
        return 0.0
    # The mean of F · v is positive if the forces precede the half-step velocities, and negative if
    # they follow them. This identifies files that another program has converted.
    powers = np.vecdot(forces, velocities).astype(float)
    z_score = powers.sum() / max(float(np.linalg.norm(powers)), 1e-30)
    is_lagged = z_score > (-_SIGNIFICANT_Z_SCORE if is_amber else _SIGNIFICANT_Z_SCORE)
    if not is_lagged:
        if timestep:
            raise InputError(
                f"the forces of {path} do not precede its coordinates; remove `timestep`"
            )
        return 0.0
    inferred = infer_timestep(positions, velocities)
    if timestep and inferred and abs(timestep / inferred - 1) > _TIMESTEP_TOLERANCE:
        raise InputError(
            f"`timestep` is {timestep:g} fs, but the constrained bonds in {path} show a time step "
            f"of {inferred:.2f} fs; remove `timestep`"
        )
    if timestep and timestep > _TIMESTEP_RANGE[1]:
        raise InputError(
            f"`timestep` is {timestep:g} fs; expected the integrator's time step of at most "
            f"{_TIMESTEP_RANGE[1]:g} fs, not the interval between frames"
        )
    if is_amber and not (timestep or inferred):
        raise InputError(
            f"{cause}, and no constrained bonds reveal that step; pass the run's dt, as in "
            "`timestep=1`, or pass `ignore_forces=True` to train on the positions alone"
        )
    return timestep or inferred or 0.0


def infer_timestep(positions: np.ndarray, velocities: np.ndarray) -> float | None:
    """Return the leapfrog time step in fs from constrained bonds, or None if there are none.

    Both arrays are (frames, atoms, 3), in Å and Å/fs. A constrained bond r with relative velocity u
    had the same length one step earlier, so |r - u dt| = |r| and dt = 2 r · u / u². Bonds are
    taken between consecutive atoms, since a hydrogen follows its heavy atom in AMBER's topologies.
    """
    vectors, rates = (np.diff(array.astype(float), axis=1) for array in (positions, velocities))
    is_bond = (np.linalg.norm(vectors, axis=-1) < _MAX_HYDROGEN_BOND_LENGTH) & rates.any(axis=-1)
    vectors, rates = vectors[is_bond], rates[is_bond]
    if len(vectors) < _MIN_CONSTRAINT_SAMPLES:
        return None
    estimates = 2 * np.vecdot(vectors, rates) / np.vecdot(rates, rates)
    median = float(np.median(estimates))
    is_consistent = np.mean(np.abs(estimates - median) < _TIMESTEP_TOLERANCE * median) > 0.5
    return median if is_consistent and _TIMESTEP_RANGE[0] < median < _TIMESTEP_RANGE[1] else None
