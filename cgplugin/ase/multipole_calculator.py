"""Predicted atomic multipoles, and their energy and forces, as an ASE calculator."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator, all_changes

from cgplugin.chemistry import valence
from cgplugin.chemistry.structure import Structure, parse_total_charge
from cgplugin.electrostatics.pairs import AMOEBA_SCALES, Decomposition, check_scales
from cgplugin.electrostatics.term import MultipoleTerm
from cgplugin.errors import InputError
from cgplugin.multipoles.model import MultipoleModel, Prediction, as_multipole_model
from cgplugin.runtime.files import PathLike

_INPUT_ARRAYS = ("positions", "numbers", "initial_charges", "initial_magmoms")
_INPUT_INFO_KEYS = ("charge", "spin", "multiplicity")
_MAX_STEP_DISPLACEMENT = 0.5  # Å, in one step of dynamics or optimization
_MAX_RELATIVE_BOND_LENGTH = 2.0  # of the sum of covalent radii


class MultipoleCalculator(Calculator):
    """Predicts atomic multipoles, and computes their electrostatic energy and forces.

    The results are MBIS charges in e, the dipole moment about the origin in e·Å, the energy in eV
    and forces in eV/Å. The total charge comes from `charge`, `atoms.info["charge"]` or the initial
    charges, which must agree. `scales` multiply the energy of atoms that are 1, 2, … bonds apart,
    and the last one applies to all other pairs within a molecule. The bonds of the first geometry
    are kept until `reset`, a change of parameters, or a change of molecules.
    """

    atoms: Atoms
    results: dict[str, Any]
    parameters: dict[str, Any]
    model: MultipoleModel
    _previous_atoms: Atoms | None  # ASE discards `self.atoms` whenever they change
    _prediction: Prediction
    _term: MultipoleTerm
    implemented_properties: ClassVar[list[str]] = [
        "charges",
        "dipole",
        "energy",
        "free_energy",
        "forces",
    ]
    default_parameters: ClassVar[dict[str, Any]] = {
        "model": "multipoles",
        "scales": list(AMOEBA_SCALES),
        "charge": None,
    }

    def __init__(
        self,
        model: MultipoleModel | PathLike = "multipoles",
        scales: Sequence[float] = AMOEBA_SCALES,
        charge: int | None = None,
    ) -> None:
        self._previous_atoms = None
        super().__init__(model=model, scales=scales, charge=charge)

    def set(self, **parameters: Any) -> dict[str, Any]:
        """Change `model`, `scales` or `charge`, and return the parameters that changed.

        In `self.parameters`, a model is its name or path, or the SHA-256 of a model object.
        """
        if unknown := sorted(parameters.keys() - self.default_parameters.keys()):
            raise InputError(
                f"MultipoleCalculator has no parameter {', '.join(unknown)}; expected "
                f"{', '.join(self.default_parameters)}"
            )
        if "scales" in parameters:
            parameters["scales"] = list(check_scales(parameters["scales"]))
        if parameters.get("charge") is not None:
            parameters["charge"] = parse_total_charge(parameters["charge"])
        if has_model := "model" in parameters:
            model = parameters["model"]
            self.model = as_multipole_model(model)
            parameters["model"] = (
                f"sha256:{model.to_stored().compute_digest()}"
                if isinstance(model, MultipoleModel)
                else os.fspath(model)
            )
        changed = {key: value for key, value in parameters.items() if value != self.parameters[key]}
        self.parameters.update(changed)
        if changed or has_model:  # the file at an unchanged path may have been replaced
            self.reset()
        return changed

    def reset(self) -> None:
        """Discard the results and the bonds; the next geometry determines new bonds."""
        super().reset()
        self._previous_atoms = None

    def get_multipoles(self, atoms: Atoms | None = None) -> Prediction:
        """Return a copy of the predicted charges, dipoles, quadrupoles and octupoles."""
        self.get_property("charges", atoms)
        return self._prediction.copy()

    def get_decomposition(self, atoms: Atoms | None = None) -> Decomposition:
        """Return the energy in eV by pair of multipole orders, and by pair of fragments."""
        prediction = self.get_multipoles(atoms)
        return self._term.decompose_energy(prediction)

    def check_state(self, atoms: Atoms, tol: float = 0.0) -> list[str]:
        """List the changed inputs. Unlike ASE's check, this includes the total charge."""
        return _list_changes(self.atoms, atoms)

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Sequence[str] = all_changes,
    ) -> None:
        """Store the charges, the dipole and any other requested `properties` in `results`."""
        atoms = self.atoms if atoms is None else atoms
        if atoms is None:
            raise InputError("`atoms` is required in the first calculation, got None")
        cached_results = {} if self.check_state(atoms) else self.results
        term = self._select_term(atoms)
        if "forces" in properties:
            prediction, energy, forces = term.compute_forces(atoms.positions)
            results = {"energy": energy, "free_energy": energy, "forces": forces}
        else:
            prediction = self._prediction if cached_results else term.predict(atoms.positions)
            results = {}
            if "energy" in properties or "free_energy" in properties:
                results = dict.fromkeys(("energy", "free_energy"), term.compute_energy(prediction))
        self._term, self._prediction = term, self._prediction if cached_results else prediction
        self.atoms = self._previous_atoms = atoms.copy()
        results |= {"charges": prediction.charges, "dipole": prediction.molecular_moment(1)}
        self.results = results | cached_results

    def _prepare(self, atoms: Atoms) -> Structure:
        return self.model.prepare(atoms, self.parameters["charge"])

    def _select_term(self, atoms: Atoms) -> MultipoleTerm:
        """Keep the bonds along a trajectory, unless a large displacement gives a valid isomer."""
        previous = self._previous_atoms
        if previous is None or set(_list_changes(previous, atoms)) - {"positions"}:
            return MultipoleTerm(self.model, self._prepare(atoms), self.parameters["scales"])
        displacements = np.linalg.norm(atoms.positions - previous.positions, axis=1)
        if displacements.max() < _MAX_STEP_DISPLACEMENT:
            return self._term
        old = replace(self._term.structure, positions=atoms.positions)
        is_intact = (valence.compute_relative_bond_lengths(old) < _MAX_RELATIVE_BOND_LENGTH).all()
        try:
            new = self._prepare(atoms)
        except InputError:
            if is_intact:
                return self._term
            raise
        if new.has_same_bonds(old) or (is_intact and valence.has_shared_hydrogen(new)):
            return self._term
        return MultipoleTerm(self.model, new, self.parameters["scales"])


def _list_changes(previous: Atoms | None, atoms: Atoms) -> list[str]:
    if previous is None:
        return list(all_changes)
    old, new = previous.arrays | previous.info, atoms.arrays | atoms.info
    keys = _INPUT_ARRAYS + _INPUT_INFO_KEYS
    changes = [key for key in keys if not np.array_equal(old.get(key), new.get(key))]
    return [*changes, "pbc"] if atoms.pbc.any() else changes
