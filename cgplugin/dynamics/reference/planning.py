"""Validation of a reference run's input, and the creation of its System and schedule."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import openmm

from cgplugin.chemistry.complexes import MAX_SOLUTE_COPIES, check_solute, is_solute
from cgplugin.chemistry.structure import Structure
from cgplugin.dynamics.calculators import create_calculator_system, list_calculator_files
from cgplugin.dynamics.reference import identity
from cgplugin.dynamics.reference.schedule import (
    DEFAULT_FRAME_INTERVAL,
    ReferenceSchedule,
    choose_walker_count,
    create_schedule,
)
from cgplugin.dynamics.reference.walkers import WalkerSampler
from cgplugin.errors import InputError
from cgplugin.io.pdb import MAX_ATOMS, list_atom_records, read_fixed_width_text
from cgplugin.io.trajectory import RecordedConditions
from cgplugin.molecule import is_liquid
from cgplugin.numerics import cells
from cgplugin.numerics.geometry import compute_angle_cosines
from cgplugin.numerics.graphs import Bond
from cgplugin.numerics.unwrap import unwrap_molecules
from cgplugin.preparation import conditions, systems
from cgplugin.preparation.hamiltonians import create_hamiltonian
from cgplugin.preparation.system_checks import BondMonitor
from cgplugin.runtime.files import PathLike
from cgplugin.units import NANOMETER, NANOSECOND, compute_thermal_energy, format_time

_MAX_ATOMS_WITHOUT_BOX = 10_000
_MAX_STEPS_PER_FRAME = 2**31 - 1  # OpenMM counts them in a C int
_LINEAR_COSINE = -0.94  # of 160°
_LIQUID_TIME = 0.3 * NANOSECOND


@dataclass(frozen=True)
class ReferenceConfig(RecordedConditions):
    """A reference run that has been validated and not yet started."""

    structure: Structure
    sampler: WalkerSampler
    constraints: tuple[Bond, ...]
    schedule: ReferenceSchedule
    settings: dict[str, Any]  # the job's identity and conditions, as stored with its results
    source_files: tuple[Path, ...]  # every file that was read, which the run must not replace
    has_default_walkers: bool

    @property
    def walker_count(self) -> int:
        """The number of independent walkers."""
        return self.schedule.walker_count

    @property
    def frames_per_walker(self) -> int:
        """The number of frames that each walker records."""
        return self.schedule.frame_count


def plan_reference(
    structure: Structure,
    *,
    time: float | None = None,
    temperature: float = 300.0,
    force_field: Sequence[PathLike] = (),
    flexible: bool = False,
    system: PathLike | None = None,
    calculator: Any = None,
    calculator_options: dict[str, Any] | str | None = None,
    save_every: float | None = None,
    walkers: int | None = None,
    seed: int = 0,
    vacuum: bool = False,
    pressure: float | None = None,
) -> ReferenceConfig:
    """Validate the input of a reference run at `temperature` (K), and return its plan.

    `time` (fs) is the recorded time summed over the `walkers`, with a frame every `save_every`
    (fs). Equilibration and learning the bias precede it. The default number of walkers is 2 to 8,
    by the length of the run and never by the machine.

    The forces come from `force_field` files (see `create_hamiltonian`), a serialized `system`, or
    an ASE `calculator` in a form that `create_calculator_system` takes. With files, a box of
    several molecules runs at `pressure` (bar; default 1), and a molecule or complex needs an
    implicit solvent unless `vacuum` is true. `flexible` removes their constraints on bonds to
    hydrogen, as beads that are single atoms need, and takes four times as long. A System or
    calculator runs as it is.
    """
    compute_thermal_energy(temperature)
    for name, value in {"time": time, "save_every": save_every, "pressure": pressure}.items():
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"`{name}` is {value}; expected a positive, finite number")
    if seed < 0:
        raise InputError(f"`seed` is {seed}; expected 0 or more")
    files, has_calculator = [str(file) for file in force_field], calculator is not None
    if (source_count := bool(files) + bool(system) + has_calculator) > 1:
        raise InputError(
            f"expected one of `force_field`, `system` and `calculator`, got {source_count}"
        )
    if (flexible or pressure is not None) and (system or has_calculator):
        raise InputError(
            f"`{'flexible' if flexible else 'pressure'}` applies only to force-field files; omit "
            f"it with `{'system' if system else 'calculator'}`"
        )
    if calculator_options and not has_calculator:
        raise InputError("`calculator_options` applies only with `calculator`; add that")
    if has_calculator and not time:
        raise InputError("`time` is required with `calculator`, whose cost per step is unknown")

    input_structure, molecule = structure, structure.molecule
    _check_atom_count(len(molecule), input_structure.cell is not None)
    structure = _normalize_cell(input_structure, may_be_crystal=has_calculator)
    if not (system or has_calculator) and _has_crystal_cell(structure):
        structure = replace(structure, cell=None)
    _check_atom_count(len(molecule), structure.cell is not None)
    if has_calculator:
        hamiltonian = systems.Hamiltonian(
            create_calculator_system(structure, calculator, calculator_options)
        )
        force_files = list_calculator_files(calculator_options)
    elif system:
        hamiltonian = systems.Hamiltonian(systems.load_system(structure, system, temperature))
        force_files = [Path(system).absolute()]
    else:
        hamiltonian = create_hamiltonian(
            structure,
            files,
            temperature=temperature,
            pressure=pressure,
            flexible=flexible,
            vacuum=vacuum,
        )
        force_files = systems.list_force_field_files(files)
    openmm_system = hamiltonian.system
    if vacuum:
        systems.check_vacuum(openmm_system)
    structure = _synchronize_cell(structure, openmm_system)

    time = time or _choose_default_time(structure)
    timestep = systems.repartition_hydrogen_mass(openmm_system, molecule)
    timestep = min(timestep, hamiltonian.max_timestep)
    steps_per_frame = _count_steps_per_frame(save_every or DEFAULT_FRAME_INTERVAL, timestep, time)
    frame_interval = steps_per_frame * timestep
    sampler = WalkerSampler(
        openmm.XmlSerializer.serialize(openmm_system),
        temperature,
        timestep,
        steps_per_frame,
        _find_biased_torsions(structure, hamiltonian),
        None if has_calculator else BondMonitor.from_molecule(molecule),  # it may be reactive
        has_calculator,
    )
    settings: dict[str, Any] = {
        "temperature": temperature,
        "pressure": conditions.get_pressure(openmm_system),
        "time": time,
        "frame_interval": frame_interval,
        "seed": seed,
        "number_of_walkers": choose_walker_count(walkers, time, frame_interval),
        **identity.compute_input_digests(input_structure, force_files if has_calculator else ()),
        "system": identity.compute_system_digest(sampler.system_xml),
        "ionic_strength": conditions.compute_ionic_strength(
            openmm_system, molecule, structure.cell, temperature
        ),
        "permittivity": conditions.get_permittivity(openmm_system),
        **hamiltonian.conditions,
    }
    return ReferenceConfig(
        structure,
        sampler,
        systems.list_constraints(openmm_system),
        create_schedule(settings, structure, len(sampler.torsions) > 0),
        settings,
        tuple(path for path in (input_structure.source, *force_files) if path),
        has_default_walkers=walkers is None,
    )


def check_pdb_size(path: PathLike) -> None:
    """Raise if a PDB file has too many atoms for a reference, without parsing it."""
    text = read_fixed_width_text(path)
    _check_atom_count(len(list_atom_records(text)), has_box="CRYST1" in text)


def _check_atom_count(atom_count: int, has_box: bool) -> None:
    if atom_count > (MAX_ATOMS if has_box else _MAX_ATOMS_WITHOUT_BOX):
        raise InputError(
            f"the structure has {atom_count:,} atoms; the limit is {_MAX_ATOMS_WITHOUT_BOX:,} for "
            f"one molecule and {MAX_ATOMS:,} for a box of several"
        )


def _count_steps_per_frame(save_every: float, timestep: float, time: float) -> int:
    if time < save_every:
        raise InputError(
            f"the time is {format_time(time)}; expected at least the frame interval of "
            f"{format_time(save_every)}"
        )
    if not 1 <= save_every / timestep <= _MAX_STEPS_PER_FRAME:
        raise InputError(
            f"`save_every` is {format_time(save_every)}; expected one time step "
            f"({format_time(timestep)}) to the limit of "
            f"{format_time(_MAX_STEPS_PER_FRAME * timestep)}"
        )
    return round(save_every / timestep)


def _normalize_cell(structure: Structure, may_be_crystal: bool) -> Structure:
    """Remove the cell of a single molecule. Make any other lower triangular, and unwrap in it."""
    molecule = structure.molecule
    if structure.cell is None or (
        sum(map(len, molecule.species_atom_indices)) == 1 and not may_be_crystal
    ):
        return replace(structure, cell=None)
    if not structure.cell.any(axis=1).all():
        raise InputError(
            "the cell has a zero vector; a reference needs periodicity along all three"
        )
    cell, rotation = cells.to_lower_triangular(structure.cell)
    return replace(
        structure,
        positions=unwrap_molecules(structure.positions @ rotation, cell, molecule.bonds),
        cell=cell,
    )


def _has_crystal_cell(structure: Structure) -> bool:
    """Return whether the cell is nearly empty around a complex, as a crystal structure's is."""
    molecule, cell = structure.molecule, structure.cell
    return cell is not None and is_solute(molecule) and not is_liquid(molecule.masses, cell)


def _synchronize_cell(structure: Structure, system: openmm.System) -> Structure:
    """Give a periodic `system` the structure's cell if it has one. Return it with the system's."""
    if not system.usesPeriodicBoundaryConditions():
        check_solute(structure.molecule, structure.positions)
        return replace(structure, cell=None)
    if structure.cell is None:
        vectors = [vector._value for vector in system.getDefaultPeriodicBoxVectors()]
        return replace(structure, cell=NANOMETER * np.array(vectors))
    system.setDefaultPeriodicBoxVectors(*structure.cell / NANOMETER)
    return structure


def _list_solutes(structure: Structure) -> dict[int, np.ndarray]:
    """Return by species index the atoms (copies, atoms) of a complex, or of unique molecules."""
    max_copies = MAX_SOLUTE_COPIES if structure.cell is None else 1
    species = enumerate(structure.molecule.species_atom_indices)
    return {index: copies for index, copies in species if len(copies) <= max_copies}


def _find_biased_torsions(structure: Structure, hamiltonian: systems.Hamiltonian) -> np.ndarray:
    """Return the torsions (T, 4) of the solutes. The many copies in a liquid need no bias.

    A torsion with a linear angle is omitted, since its bias force would diverge.
    """
    blocks = [np.empty((0, 4), int)]
    for index, copies in _list_solutes(structure).items():
        if (local := hamiltonian.torsions.get(index)) is None:
            local = structure.molecule.subset(copies[0].tolist()).find_rotatable_torsions()
        blocks.append(copies[:, local].reshape(-1, 4))
    torsions = np.vstack(blocks)
    cosines = [compute_angle_cosines(structure.positions, torsions[:, i : i + 3]) for i in (0, 1)]
    return torsions[np.minimum(*cosines) > _LINEAR_COSINE]


def _choose_default_time(structure: Structure) -> float:
    """Return the time in fs: 18 ns up to 22 atoms, and less for larger molecules and liquids."""
    if not _list_solutes(structure):
        return _LIQUID_TIME
    return max(1, round(18 * 22 / max(len(structure.molecule), 22))) * NANOSECOND
