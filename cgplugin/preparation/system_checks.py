"""Checks that an all-atom Hamiltonian keeps a molecule intact, before a run and during it."""

from dataclasses import dataclass
from itertools import combinations
from typing import Any, Self

import numpy as np
import openmm
from ase.data import covalent_radii

from cgplugin.errors import InputError, UnstableError
from cgplugin.molecule import Molecule, sorted_bonds
from cgplugin.numerics import cells
from cgplugin.numerics.graphs import Bond, build_adjacency_lists

# Bonds to other elements, such as metals, are often modeled by nonbonded terms alone.
_COVALENT_ELEMENTS = frozenset({1, 6, 7, 8, 9, 15, 16, 17, 35, 53})
_MAX_BOND_STRETCH = 1.0  # Å beyond the sum of the covalent radii
# Any other force, such as a PythonForce, may supply any term, which only a run can show.
_INSPECTABLE_FORCES = (
    openmm.HarmonicBondForce,
    openmm.CustomBondForce,
    openmm.HarmonicAngleForce,
    openmm.CustomAngleForce,
    openmm.PeriodicTorsionForce,
    openmm.RBTorsionForce,
    openmm.CustomTorsionForce,
    openmm.CMAPTorsionForce,
    openmm.NonbondedForce,
    openmm.CustomNonbondedForce,
    openmm.AmoebaMultipoleForce,
    openmm.GBSAOBCForce,
    openmm.CustomGBForce,
    openmm.CustomExternalForce,
    openmm.CMMotionRemover,
)


def check_force_terms(system: openmm.System, molecule: Molecule, source: str) -> None:
    """Raise if `system` lacks a bond term, an angle term or the repulsion of a heavy atom.

    OpenMM omits the terms for which a force field has no parameters, without an error. `source`
    names the files in the message.
    """
    forces = [force for force in system.getForces() if not _is_coupling(force)]
    if not all(isinstance(force, _INSPECTABLE_FORCES) for force in forces):
        return
    bonds, restrained = _list_covalent_bonds(molecule), _list_restrained_pairs(system)
    angles = _list_angle_terms(forces)
    missing_angles = [
        (i, center, k)
        for center, neighbors in enumerate(build_adjacency_lists(len(molecule), bonds))
        for i, k in combinations(neighbors, 2)
        if (i, center, k) not in angles and (i, k) not in restrained
    ]
    missing_terms: dict[str, list[Any]] = {
        "bond term or constraint for {} of the bonds": [b for b in bonds if b not in restrained],
        "angle term for {} of the bond angles": missing_angles,
        "Lennard-Jones repulsion for {} of the heavy atoms": [
            (atom,) for atom in _list_atoms_without_repulsion(forces, molecule)
        ],
    }
    for description, missing in missing_terms.items():
        if missing:
            raise InputError(
                f"{source} has no {description.format(len(missing))}, such as "
                f"{'-'.join(map(molecule.format_atom_label, missing[0]))}; a reference needs a "
                "complete force field, with bonded and Lennard-Jones parameters as well as charges"
            )


def check_coupling_temperatures(system: openmm.System, temperature: float, source: str) -> None:
    """Raise if a barostat or thermostat of `system` is not at the run's `temperature` (K)."""
    for force in filter(_is_coupling, system.getForces()):
        if not np.isclose(actual := force.getDefaultTemperature()._value, temperature):
            raise InputError(
                f"the {type(force).__name__} of {source} is at {actual:g} K and `temperature` is "
                f"{temperature:g} K; expected equal temperatures"
            )


@dataclass(frozen=True)
class BondMonitor:
    """Detects the dissociation of a covalent bond, after which no mapping of the frames holds."""

    molecule: Molecule
    pairs: np.ndarray  # (B, 2)
    max_lengths: np.ndarray  # (B,), Å

    @classmethod
    def from_molecule(cls, molecule: Molecule) -> Self:
        """Return a monitor of the covalent bonds of `molecule`."""
        pairs = np.array(_list_covalent_bonds(molecule), int).reshape(-1, 2)
        radii = covalent_radii[np.array(molecule.numbers)[pairs]]
        return cls(molecule, pairs, radii.sum(1) + _MAX_BOND_STRETCH)

    def check_frame(self, positions: np.ndarray, cell: np.ndarray | None) -> None:
        """Raise if a bond is too long at `positions` (N, 3) in `cell` (3, 3), both in Å."""
        vectors = positions[self.pairs[:, 0]] - positions[self.pairs[:, 1]]
        lengths = np.linalg.norm(cells.apply_minimum_image(vectors, cell), axis=1)
        if (lengths > self.max_lengths).any():
            index = (lengths - self.max_lengths).argmax()
            raise UnstableError(
                f"the bond {'-'.join(map(self.molecule.format_atom_label, self.pairs[index]))} "
                f"broke in the all-atom run: its length is {lengths[index]:.2f} Å, expected at "
                f"most {self.max_lengths[index]:.2f} Å; check the force field or calculator, the "
                "temperature and the structure's bonds"
            )


def _is_coupling(force: openmm.Force) -> bool:
    """Return whether `force` is a barostat or a thermostat."""
    return hasattr(force, "getDefaultTemperature")


def _list_covalent_bonds(molecule: Molecule) -> list[Bond]:
    """Return the bonds between `_COVALENT_ELEMENTS`, except the H-H bond of a rigid water."""
    numbers = molecule.numbers
    bonds = [(i, j) for i, j in molecule.bonds if {numbers[i], numbers[j]} <= _COVALENT_ELEMENTS]
    return [(i, j) for i, j in bonds if numbers[i] + numbers[j] > 2]


def _list_restrained_pairs(system: openmm.System) -> set[Bond]:
    pairs = [system.getConstraintParameters(i)[:2] for i in range(system.getNumConstraints())]
    for force in system.getForces():
        if isinstance(force, openmm.HarmonicBondForce | openmm.CustomBondForce):
            terms = map(force.getBondParameters, range(force.getNumBonds()))
            is_custom = isinstance(force, openmm.CustomBondForce)
            pairs += [term[:2] for term in terms if is_custom or term[3]._value > 0]
    return set(sorted_bonds(pairs))


def _list_angle_terms(forces: list[openmm.Force]) -> set[tuple[int, int, int]]:
    terms = (
        force.getAngleParameters(index)[:3]
        for force in forces
        if isinstance(force, openmm.HarmonicAngleForce | openmm.CustomAngleForce)
        for index in range(force.getNumAngles())
    )
    return {(min(i, k), j, max(i, k)) for i, j, k in terms}


def _list_atoms_without_repulsion(forces: list[openmm.Force], molecule: Molecule) -> list[int]:
    """Hydrogens are exempt, since many force fields give polar ones no Lennard-Jones term."""
    if any(isinstance(force, openmm.CustomNonbondedForce) for force in forces):
        return []  # as in CHARMM, whose NonbondedForce holds only the charges
    atoms = [i for i, z in enumerate(molecule.numbers) if z > 1 and z in _COVALENT_ELEMENTS]
    for force in (force for force in forces if isinstance(force, openmm.NonbondedForce)):
        if force.getNumParticleParameterOffsets():
            return []
        terms = {atom: force.getParticleParameters(atom)[1:] for atom in atoms}
        atoms = [atom for atom, (sigma, eps) in terms.items() if not sigma._value * eps._value > 0]
    return atoms
