"""A coarse-grained force field as an ASE calculator, evaluated by the compiled engine."""

import copy
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator, PropertyNotImplementedError, all_changes
from ase.data import chemical_symbols

from cgplugin.ase.dynamics_checks import check_integrator, find_integrator
from cgplugin.cg.domain import check_domain
from cgplugin.cg.forcefield import ForceField, load_force_field
from cgplugin.cg.transfer import transfer_to_particles
from cgplugin.engine import Backend, create_backend
from cgplugin.errors import InputError, UnstableError
from cgplugin.numerics import cells
from cgplugin.runtime.files import PathLike

_TYPE_ARRAYS = ("bead_types", "numbers")
_INPUT_ARRAYS = ("positions", *_TYPE_ARRAYS)
_VOIGT_INDICES = [0, 1, 2, 1, 0, 0], [0, 1, 2, 2, 2, 1]


def bead_atoms(force_field: ForceField | PathLike) -> Atoms:
    """Return the first start structure as dummy atoms, with masses, bead types and any cell.

    The types are in `arrays["bead_types"]`.
    """
    force_field = load_force_field(force_field)
    mapping, cell, start = force_field.mapping, force_field.cell, force_field.starts[0]
    beads = Atoms(
        ["X"] * len(mapping), start, masses=mapping.masses, cell=cell, pbc=cell is not None
    )
    # The dtype is wider than needed, because NumPy would silently truncate an edited name.
    beads.new_array("bead_types", np.array(mapping.types, f"U{max(map(len, mapping.types)) + 16}"))
    return beads


class CGCalculator(Calculator):
    """Computes the energy in eV, forces in eV/Å and, in a periodic box, the stress in eV/Å³.

    The beads of each molecule must be consecutive and in the force field's order. A force field
    that was trained on many molecules accepts any number of them, near its training density.
    `threads` is the maximum thread count for a large system. `set` changes either parameter.

    Attaching the calculator gives the force field's masses to beads that have none, such as those
    read from an XYZ file. `Langevin` needs `fixcm=False` for up to 100 beads.
    """

    atoms: Atoms
    _force_field_name: str | None
    implemented_properties: ClassVar[list[str]] = ["energy", "free_energy", "forces", "stress"]
    default_parameters: ClassVar[dict[str, Any]] = {"force_field": None, "threads": None}

    def __init__(self, force_field: ForceField | PathLike, threads: int | None = None) -> None:
        self._load_force_field(force_field)
        self._backend: Backend | None = None
        self._type_arrays: list[np.ndarray | None] = []  # those that `_backend` was created for
        super().__init__(threads=threads)
        self.parameters["force_field"] = force_field

    @property
    def force_field(self) -> ForceField:
        """The loaded force field. Assigning to it is the same as `set(force_field=...)`."""
        return self._force_field

    @force_field.setter
    def force_field(self, force_field: ForceField | PathLike) -> None:
        """Replace the force field."""
        self.set(force_field=force_field)

    def set(self, **parameters: Any) -> dict[str, Any]:
        """Change `force_field` or `threads`, and return the parameters that changed."""
        if unknown := sorted(parameters.keys() - self.default_parameters.keys()):
            raise InputError(
                f"expected the parameter force_field or threads, got {', '.join(unknown)}"
            )
        threads = parameters.get("threads")
        if threads is not None and not (isinstance(threads, int | np.integer) and threads > 0):
            raise InputError(f"`threads` must be a positive integer or None, got {threads!r}")
        changed = {key: value for key, value in parameters.items() if value != self.parameters[key]}
        if "force_field" in parameters:  # also for the same path, whose file may have changed
            self._load_force_field(parameters["force_field"])
        self.parameters.update(changed)
        if changed or "force_field" in parameters:
            self.reset()
        return changed

    def reset(self) -> None:
        """Discard the results and the backend, with its neighbor list."""
        super().reset()
        self._backend = None

    def todict(self, skip_default: bool = True) -> dict[str, Any]:
        """Return the parameters for JSON. A force field object is named by its SHA-256 digest."""
        if self._force_field_name is None:
            self._force_field_name = f"sha256:{self.force_field.compute_digest()}"
        return super().todict(skip_default) | {"force_field": self._force_field_name}

    def set_atoms(self, atoms: Atoms) -> None:
        """Set the masses of beads that have none. ASE calls this on `atoms.calc = calculator`.

        Beads with momenta are left unchanged, since other masses would change their temperature.
        """
        if atoms.has("masses") or atoms.get_momenta().any():
            return
        with suppress(InputError):  # `calculate` reports beads that do not match the force field
            masses = self._get_backend(atoms).force_field.mapping.masses
            if not np.array_equal(masses, atoms.get_masses()):
                atoms.set_masses(masses)

    def get_property(
        self, name: str, atoms: Atoms | None = None, allow_calculation: bool = True
    ) -> Any:
        """Return a result, cached or not, after checking any integrator that requests it."""
        if atoms is not None and (integrator := find_integrator(atoms)):
            check_integrator(integrator, self._get_backend(atoms).force_field.mapping.masses)
        return super().get_property(name, atoms, allow_calculation)

    def check_state(self, atoms: Atoms, tol: float = 0.0) -> list[str]:
        """List the changed inputs. This ignores all other arrays, and is faster than ASE's."""
        if (previous := self.atoms) is None:
            return list(all_changes)
        old, new = previous.arrays, atoms.arrays
        changes = [key for key in _INPUT_ARRAYS if not _are_identical(old.get(key), new.get(key))]
        if not (
            _are_identical(previous.pbc, atoms.pbc)
            and _are_identical(previous.cell.array, atoms.cell.array)
        ):
            changes.append("cell")
        return changes

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Sequence[str] = all_changes,
    ) -> None:
        """Store the energy, the forces and, in a fully periodic cell, the stress in `results`."""
        atoms = self.atoms if atoms is None else atoms
        cell, backend = _get_periodic_cell(atoms), self._get_backend(atoms)
        check_domain(self.force_field, backend.force_field.mapping, cell)
        results = {}
        if cell is not None and atoms.pbc.all():
            energy, forces, stress = backend.evaluate_with_stress(atoms.positions, cell)
            results["stress"] = stress[_VOIGT_INDICES]
        elif "stress" in properties:
            raise PropertyNotImplementedError(
                f"stress needs periodicity in all three directions, got pbc={atoms.pbc.tolist()}"
            )
        else:
            energy, forces = backend.evaluate_frame(atoms.positions, cell)
        if not np.isfinite(energy):
            raise UnstableError(
                "the beads' positions are not finite; if the dynamics became numerically unstable, "
                "use a shorter time step"
            )
        self.atoms = atoms.copy()
        self.results = results | {"energy": energy, "free_energy": energy, "forces": forces}

    def _load_force_field(self, source: ForceField | PathLike) -> None:
        self._force_field = load_force_field(source)
        self._force_field_name = None if isinstance(source, ForceField) else os.fspath(source)

    def _get_backend(self, atoms: Atoms) -> Backend:
        arrays = [atoms.arrays.get(key) for key in _TYPE_ARRAYS]
        if self._backend is None or not all(map(_are_identical, arrays, self._type_arrays)):
            types = self._get_bead_types(atoms)
            applied = transfer_to_particles(self.force_field, types, len(atoms), cell=None)
            self._backend = create_backend(applied, threads=self.parameters["threads"])
            self._type_arrays = copy.deepcopy(arrays)
        return self._backend

    def _get_bead_types(self, atoms: Atoms) -> list[str] | None:
        """Without the array, which some file formats omit, use the elements or else the order."""
        if atoms.has("bead_types"):
            return atoms.arrays["bead_types"].tolist()
        mapping = self.force_field.mapping
        is_atomistic = mapping.mapping_scheme == "atoms" and atoms.numbers.all()
        has_element_types = is_atomistic and set(mapping.type_names) <= set(chemical_symbols)
        return atoms.get_chemical_symbols() if has_element_types else None


def _are_identical(old: np.ndarray | None, new: np.ndarray | None) -> bool:
    if old is None or new is None:
        return old is new
    return old.dtype == new.dtype and old.tobytes() == new.tobytes()


def _get_periodic_cell(atoms: Atoms) -> np.ndarray | None:
    """Return the reduced cell, with zero rows for non-periodic directions, or None."""
    if not atoms.pbc.any():
        return None
    return _reduce_cell(tuple((atoms.cell.array * atoms.pbc[:, None]).flat), int(atoms.pbc.sum()))


@lru_cache(maxsize=4)
def _reduce_cell(components: tuple[float, ...], dimension_count: int) -> np.ndarray:
    cell = np.reshape(components, (3, 3))
    if not np.isfinite(cell).all() or np.linalg.matrix_rank(cell) < dimension_count:
        raise InputError(
            f"the atoms are periodic without a box: expected {dimension_count} independent, finite "
            f"cell vectors, got {cell.tolist()}; set a cell, or set pbc to False"
        )
    return cells.reduce_cell(cell)
