"""Record the forces of an OpenMM simulation, which OpenMM's reporters do not write."""

from pathlib import Path
from typing import Any

import h5py
import numpy as np
import openmm
from openmm import app

from cgplugin.errors import InputError, OutputExistsError
from cgplugin.io.trajectory import Trajectory, append_frames, open_trajectory, write_trajectory
from cgplugin.molecule import Molecule, sorted_bonds
from cgplugin.preparation.conditions import compute_ionic_strength, get_permittivity, get_pressure
from cgplugin.preparation.systems import extract_frame, list_constraints
from cgplugin.runtime.files import PathLike


class ForceReporter:
    """Writes positions, forces and the box every `interval` steps, for `cgplugin map`.

    The file is valid after every frame. `append` continues an existing file, and `overwrite`
    replaces it.
    """

    def __init__(
        self, path: PathLike, interval: int, *, append: bool = False, overwrite: bool = False
    ) -> None:
        self._path, self._interval = Path(path), int(interval)
        if self._interval < 1:
            raise InputError(f"`interval` must be at least 1 step, got {interval}")
        if self._path.exists() and not (append or overwrite):
            raise OutputExistsError(f"{path} exists; pass `append=True` or `overwrite=True`")
        self._trajectory = open_trajectory(path) if append and self._path.exists() else None

    def describeNextReport(self, simulation: app.Simulation) -> dict[str, Any]:
        """Return the number of steps until the next frame, and the data that it needs."""
        steps = self._interval - simulation.currentStep % self._interval
        return {"steps": steps, "periodic": None, "include": ["positions", "forces", "energy"]}

    def report(self, simulation: app.Simulation, state: openmm.State) -> None:
        """Append one frame, and create the file first if necessary."""
        system = simulation.system
        frame = extract_frame(state, system.usesPeriodicBoundaryConditions())
        frame["weights"] = np.ones(())
        if self._trajectory is None:
            molecule = _convert_topology(simulation.topology)
            settings = _get_conditions(simulation, molecule, frame.get("cells"))
            self._trajectory = Trajectory(
                self._path, molecule.numbers, list_constraints(system), 0, settings
            )
            write_trajectory(self._trajectory, [])
        if len(self._trajectory.numbers) != system.getNumParticles():
            raise InputError(
                f"{self._path} holds another system, of {len(self._trajectory.numbers)} particles; "
                f"expected {system.getNumParticles()}, so choose another `path`"
            )
        with h5py.File(self._path, "r+") as file:
            append_frames(file, {name: value[None] for name, value in frame.items()})


def _convert_topology(topology: app.Topology) -> Molecule:
    atoms = list(topology.atoms())
    return Molecule(
        tuple(atom.element.atomic_number if atom.element else 0 for atom in atoms),
        tuple(atom.name for atom in atoms),
        tuple(atom.residue.index for atom in atoms),
        tuple(atom.residue.name for atom in atoms),
        sorted_bonds([(first.index, second.index) for first, second in topology.bonds()]),
    )


def _get_conditions(
    simulation: app.Simulation, molecule: Molecule, cell: np.ndarray | None
) -> dict[str, Any]:
    """Return the temperature in K, the pressure in bar, ionic strength in mol/L and permittivity.

    An unknown temperature is 0, and the other unknown values are None.
    """
    system, integrator = simulation.system, simulation.integrator
    temperature, ionic_strength = 0.0, None
    if hasattr(integrator, "getTemperature"):
        temperature = integrator.getTemperature()._value
        ionic_strength = compute_ionic_strength(system, molecule, cell, temperature)
    return {
        "temperature": temperature,
        "pressure": get_pressure(system),
        "ionic_strength": ionic_strength,
        "permittivity": get_permittivity(system),
    }
