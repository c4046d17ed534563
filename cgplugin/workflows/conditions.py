"""The temperature, pressure and ionic strength at which a set of trajectories was sampled."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from ase.data import atomic_numbers

from cgplugin.errors import InputError
from cgplugin.io.trajectory_reader import TrajectoryReader
from cgplugin.molecule import Molecule
from cgplugin.numerics import cells
from cgplugin.numerics.graphs import group_indices_by_label
from cgplugin.units import MOLAR, WATER_MOLARITY, compute_thermal_energy

_ION_CHARGES = {
    atomic_numbers[symbol]: charge
    for charge, symbols in {1: "Li Na K Rb Cs", 2: "Mg Ca Sr Ba Zn", -1: "F Cl Br I"}.items()
    for symbol in symbols.split()
}
_WATER_FRACTION_RANGE = (0.5, 1.2)  # of the cell's volume; less indicates a stripped topology
_MAX_UNKNOWN_COPIES = 2  # of an unmapped residue, such as a cap; more may be a salt or cosolvent
_UNITS = {"pressure": "bar", "ionic_strength": "mol/L", "permittivity": "ε₀"}


@dataclass(frozen=True)
class SpecifiedConditions:
    """The conditions that the user specifies, which must agree with any that the files have."""

    temperature: float | None = None  # K
    pressure: float | None = None  # bar
    ionic_strength: float | None = None  # mol/L

    def __post_init__(self) -> None:
        if self.temperature is not None:
            compute_thermal_energy(self.temperature)  # validates it
        if self.pressure is not None and not math.isfinite(self.pressure):
            raise InputError(f"`pressure` is {self.pressure}; expected a finite number, in bar")
        if self.ionic_strength is not None and not 0 <= self.ionic_strength <= 30:
            raise InputError(f"`ionic_strength` is {self.ionic_strength}; expected 0 to 30 mol/L")

    def resolve_value(self, name: str, readers: Sequence[TrajectoryReader]) -> float | None:
        """Return the "pressure", "ionic_strength" or "permittivity" of all sources, or None."""
        values = {str(r.path): getattr(r.reference, name) for r in readers if r.reference}
        values[f"`{name}`"] = getattr(self, name, None)
        items = [(source, value) for source, value in values.items() if value is not None]
        for source, value in items[1:]:
            if not math.isclose(value, items[0][1], rel_tol=0.05, abs_tol=1e-3):
                raise InputError(
                    f"{items[0][0]} states the {name.replace('_', ' ')} {items[0][1]:.4g} "
                    f"{_UNITS[name]}, and {source} states {value:.4g} {_UNITS[name]}; a data set "
                    "must have one value"
                )
        return items[0][1] if items else None

    def resolve_temperature(self, file_temperatures: dict[float, Path]) -> float:
        """Return the temperature in K on which all sources agree, or 0 if it is unknown.

        `file_temperatures` maps each temperature that a trajectory specifies to that trajectory.
        """
        items = [(f"{path} states {value:g} K", value) for value, path in file_temperatures.items()]
        if self.temperature is not None:
            items.append((f"`temperature` is {self.temperature:g} K", self.temperature))
        for source, value in items[1:]:
            if abs(value - items[0][1]) >= 0.5:
                raise InputError(
                    f"{items[0][0]} and {source}, which differ in temperature; a data set must "
                    "have one temperature"
                )
        return float(items[0][1]) if items else 0.0


def infer_ionic_strength(
    molecule: Molecule,
    mapped_atoms: Iterable[int],
    cell: np.ndarray | None,
    specified: float | None,
) -> float | None:
    """Return the ionic strength in mol/L of the aqueous solvent that the mapping omits.

    `molecule` is the full topology, and `cell` (3, 3) its cell in Å. Counterions count, and
    concentrations refer to the volume of the water. A `specified` value is returned if it is
    compatible with the ion counts, or if the topology does not determine the ionic strength.
    """
    if cell is None or (counts := _count_solvent(molecule, mapped_atoms)) is None:
        return specified
    water_count, charges = counts
    water_volume = water_count / (WATER_MOLARITY * MOLAR)  # Å³
    minimum, maximum = np.multiply(_WATER_FRACTION_RANGE, cells.compute_volume(cell))
    if not minimum < water_volume < maximum:
        return specified
    concentration_per_ion = WATER_MOLARITY / water_count
    total = 0.5 * concentration_per_ion * sum(charge**2 for charge in charges)
    if specified is None:
        return total
    # A nominal concentration may omit the counterions, and is rounded to whole ion pairs.
    salt = total - 0.5 * concentration_per_ion * abs(sum(charges))
    if not salt / 1.3 - concentration_per_ion <= specified <= 1.3 * total + concentration_per_ion:
        raise InputError(
            f"`ionic_strength` is {specified:g} mol/L, but the topology's {len(charges):,} ions in "
            f"{water_count:,} waters give {total:.3g} mol/L; remove `ionic_strength`"
        )
    return specified


def _count_solvent(molecule: Molecule, mapped_atoms: Iterable[int]) -> tuple[int, list[int]] | None:
    """Return the count of unmapped waters and the ions' charges, or None for other solvents."""
    mapped_residues = {molecule.residues[atom] for atom in mapped_atoms}
    water_count, charges = 0, []
    unknown_residues: Counter[str] = Counter()
    for atoms in map(np.ndarray.tolist, group_indices_by_label(np.array(molecule.residues))):
        if not atoms or molecule.residues[atoms[0]] in mapped_residues:
            continue
        numbers = sorted(molecule.numbers[atom] for atom in atoms)
        if [number for number in numbers if number] == [1, 1, 8]:  # virtual sites have number 0
            water_count += 1
        elif len(atoms) > 1:
            unknown_residues[molecule.residue_names[atoms[0]]] += 1
        elif numbers[0] in _ION_CHARGES:
            charges.append(_ION_CHARGES[numbers[0]])
        else:
            return None
    has_cosolvent = max(unknown_residues.values(), default=0) > _MAX_UNKNOWN_COPIES
    return None if has_cosolvent else (water_count, charges)
