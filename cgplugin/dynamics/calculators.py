"""An OpenMM System whose forces come from an ASE calculator, for reference runs."""

import json
import os
import pickle
import pkgutil
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import openmm
from ase import Atoms

from cgplugin.chemistry.structure import Structure
from cgplugin.errors import InputError
from cgplugin.units import KJ_PER_MOL, NANOMETER


class _Callback:
    """The function of a PythonForce. Each worker process creates its own calculator.

    A reference checkpoint stores the digest of this object's pickle, so the module path, the class
    name and the arguments must not change.
    """

    def __init__(
        self, calculator: Any, options: dict[str, Any], numbers: tuple, is_periodic: bool
    ) -> None:
        self._arguments = calculator, options, numbers, is_periodic

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), self._arguments

    @cached_property
    def _atoms(self) -> Atoms:
        calculator, options, numbers, is_periodic = self._arguments
        if isinstance(calculator, str):
            calculator = pkgutil.resolve_name(calculator)
        instance = calculator(**options) if callable(calculator) else calculator
        return Atoms(numbers, pbc=is_periodic, calculator=instance)

    def evaluate(self, positions: np.ndarray, cell: np.ndarray | None) -> tuple[float, np.ndarray]:
        """Return the energy (eV) and forces (eV/Å) at `positions` (N, 3) in `cell`, both in Å."""
        self._atoms.positions, self._atoms.cell = positions, cell
        forces = self._atoms.get_forces()
        return float(self._atoms.get_potential_energy()), forces

    def __call__(self, state: openmm.State) -> tuple[float, np.ndarray]:
        cell = state.getPeriodicBoxVectors(True)._value * NANOMETER if self._arguments[3] else None
        energy, forces = self.evaluate(state.getPositions(True)._value * NANOMETER, cell)
        return energy / KJ_PER_MOL, forces * (NANOMETER / KJ_PER_MOL)


def _parse_options(options: dict[str, Any] | str | None) -> dict[str, Any]:
    return json.loads(options) if isinstance(options, str) else options or {}


def list_calculator_files(options: dict[str, Any] | str | None) -> list[Path]:
    """Return the existing files that `options` name at any depth, such as a model's weights."""
    values: list[Any] = [_parse_options(options)]
    for value in values:  # the list grows as containers are opened
        if isinstance(value, dict | list | tuple):
            values += value.values() if isinstance(value, dict) else value
    names = (value for value in values if isinstance(value, str | os.PathLike))
    return [Path(name).absolute() for name in names if os.path.isfile(name)]  # noqa: PTH113


def create_calculator_system(
    structure: Structure, calculator: Any, options: dict[str, Any] | str | None
) -> openmm.System:
    """Create a System for `structure`, after one trial evaluation of the unpickled calculator.

    `calculator` is an instance, a class or factory function, or the "module:name" of one.
    `options` holds the keywords of the class or function, as a dictionary or as JSON.
    """
    try:
        keywords = _parse_options(options)
        callback = _Callback(
            calculator, keywords, structure.molecule.numbers, structure.cell is not None
        )
        pickle.loads(pickle.dumps(callback)).evaluate(structure.positions, structure.cell)
    except Exception as error:  # third-party code can raise anything
        raise InputError(
            f"the calculator {calculator!r} cannot be used ({type(error).__name__}: {error}); name "
            "its class as in ase.calculators.emt:EMT, and pass any options as JSON"
        ) from error
    system, force = openmm.System(), openmm.PythonForce(callback)
    for mass in structure.molecule.masses:
        system.addParticle(mass)
    if structure.cell is not None:
        force.setUsesPeriodicBoundaryConditions(True)
        system.setDefaultPeriodicBoxVectors(*structure.cell / NANOMETER)
    system.addForce(force)
    return system
