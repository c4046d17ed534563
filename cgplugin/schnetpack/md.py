"""A force field in SchNetPack's molecular dynamics. Importing this module imports SchNetPack."""

from typing import Any

import numpy as np
import torch
from ase import Atoms

from cgplugin.cg.domain import check_domain
from cgplugin.cg.forcefield import ForceField, load_force_field
from cgplugin.dynamics.starts import start_positions
from cgplugin.engine import create_backend
from cgplugin.errors import InputError, UnstableError
from cgplugin.runtime.files import PathLike
from cgplugin.schnetpack.loading import import_schnetpack

md: Any = import_schnetpack().md


def md_system(force_field: ForceField | PathLike, copies: int = 1) -> Any:
    """Return a `System` of `copies` independent start structures, with the beads' masses."""
    force_field = load_force_field(force_field)
    mapping, cell, system = force_field.mapping, force_field.cell, md.System()
    molecules = [
        Atoms(
            mapping.type_indices + 1, start, masses=mapping.masses, cell=cell, pbc=cell is not None
        )
        for start in start_positions(force_field, copies)
    ]
    system.load_molecules(molecules, 1, "Angstrom")
    return system


class EngineCalculator(md.calculators.MDCalculator):
    """Evaluates a force field with the compiled engine, which has its own neighbor list."""

    def __init__(self, force_field: ForceField | PathLike) -> None:
        force_field = load_force_field(force_field)
        stress_key = None if force_field.cell is None else "stress"
        super().__init__([], "forces", "eV", "Angstrom", "energy", stress_key)
        self._backend = create_backend(force_field)

    def calculate(self, system: Any) -> None:
        """Update the energy, the forces and, in a periodic cell, the stress of `system`."""
        force_field, bead_count = self._backend.force_field, self._backend.bead_count
        if (system.n_atoms != bead_count).any():
            raise InputError(
                f"expected systems of {bead_count} beads, got {system.n_atoms.tolist()}; "
                "create the system with `md_system`"
            )
        positions = (
            system.positions.cpu().numpy().reshape(-1, bead_count, 3) / self.position_conversion
        )
        if force_field.cell is None:
            results = dict(
                zip(("energy", "forces"), self._backend.evaluate(positions), strict=True)
            )
        else:
            cells = system.cells.cpu().double().numpy().reshape(-1, 3, 3) / self.position_conversion
            is_periodic = system.pbc.cpu().expand(system.n_replicas, -1, -1).reshape(-1, 3, 1)
            for cell in cells * is_periodic.numpy():
                check_domain(force_field, force_field.mapping, cell)
            columns = zip(*map(self._backend.evaluate_with_stress, positions, cells), strict=True)
            results = dict(zip(("energy", "forces", "stress"), map(np.array, columns), strict=True))
        if not np.isfinite(results["energy"]).all():
            raise UnstableError("the beads' positions are not finite; use a shorter time step")
        results["forces"] = results["forces"].reshape(-1, 3)
        self.results = {name: torch.tensor(x).to(system.positions) for name, x in results.items()}
        self._update_system(system)
