"""The thermodynamic conditions that an OpenMM System simulates: pressure, solvent and salt."""

import re

import numpy as np
import openmm

from cgplugin.molecule import Molecule
from cgplugin.numerics import cells
from cgplugin.units import MOLAR, WATER_MOLARITY

_IMPLICIT_SOLVENT_FORCES = (
    openmm.GBSAOBCForce,
    openmm.CustomGBForce,
    openmm.AmoebaGeneralizedKirkwoodForce,
)
# OpenMM and Amber set kappa (1/nm) to this factor times sqrt(I / (permittivity * T)), I in mol/L.
_KAPPA_FACTOR = 367.434915
_MIN_AQUEOUS_MOLE_FRACTION = 0.8
_MAX_ION_ATOMS = 10  # guanidinium; a larger charged molecule counts as a solute


def has_implicit_solvent(system: openmm.System) -> bool:
    """Return whether `system` has a generalized Born or Kirkwood force."""
    return any(isinstance(force, _IMPLICIT_SOLVENT_FORCES) for force in system.getForces())


def get_pressure(system: openmm.System) -> float | None:
    """Return the barostat's pressure in bar, or None at constant volume or if it is anisotropic."""
    for force in system.getForces():
        if hasattr(force, "getDefaultPressure") and force.getFrequency() > 0:
            pressures = np.unique(force.getDefaultPressure().value_in_unit(openmm.unit.bar))
            return float(pressures[0]) if len(pressures) == 1 else None
    return None


def get_permittivity(system: openmm.System) -> float | None:
    """Return the relative permittivity of the implicit solvent, 1 in vacuum, or else None."""
    for force in system.getForces():
        if isinstance(force, openmm.CustomGBForce):
            return _parse_solvent_constants(force).get("solventDielectric")
        if isinstance(force, _IMPLICIT_SOLVENT_FORCES):
            return force.getSolventDielectric()
    has_charges = any(isinstance(force, openmm.NonbondedForce) for force in system.getForces())
    return 1.0 if has_charges and not system.usesPeriodicBoundaryConditions() else None


def compute_ionic_strength(
    system: openmm.System, molecule: Molecule, cell: np.ndarray | None, temperature: float
) -> float | None:
    """Return the ionic strength in mol/L, or None if the forces of `system` do not determine it.

    An implicit solvent gives it through its screening parameter kappa at `temperature` (K). A
    periodic `cell` (3, 3) in Å gives it through its ions, counterions included.
    """
    forces = system.getForces()
    for force in forces:
        if isinstance(force, openmm.CustomGBForce):
            return _convert_kappa(force, temperature)
    if has_implicit_solvent(system):
        return 0.0
    nonbonded = next((force for force in forces if isinstance(force, openmm.NonbondedForce)), None)
    if nonbonded is None:
        return None
    return 0.0 if cell is None else _sum_ion_concentrations(nonbonded, molecule, cell)


def _parse_solvent_constants(force: openmm.CustomGBForce) -> dict[str, float]:
    terms = (force.getEnergyTermParameters(i)[0] for i in range(force.getNumEnergyTerms()))
    pattern = r"\b(kappa|solventDielectric)\s*=\s*(\d[\d.]*(?:e[-+]?\d+)?)\s*(?=;|$)"
    return {name: float(value) for name, value in re.findall(pattern, ";".join(terms))}


def _convert_kappa(force: openmm.CustomGBForce, temperature: float) -> float | None:
    constants = _parse_solvent_constants(force)
    if len(constants) < 2:
        return None
    return (constants["kappa"] / _KAPPA_FACTOR) ** 2 * constants["solventDielectric"] * temperature


def _sum_ion_concentrations(
    nonbonded: openmm.NonbondedForce, molecule: Molecule, cell: np.ndarray
) -> float:
    """Return ½ Σ c z² in mol/L.

    In water, c refers to the volume of the water, which excludes the solute and does not depend
    on how densely the input box was packed.
    """
    squared_charges, water_count = 0, 0
    for copies in molecule.species_atom_indices:
        atoms = copies[0].tolist()
        if sorted(molecule.numbers[atom] for atom in atoms if molecule.numbers[atom]) == [1, 1, 8]:
            water_count += len(copies)
        elif len(atoms) <= _MAX_ION_ATOMS:
            charge = sum(nonbonded.getParticleParameters(atom)[0]._value for atom in atoms)
            squared_charges += len(copies) * round(charge) ** 2
    if water_count >= _MIN_AQUEOUS_MOLE_FRACTION * sum(map(len, molecule.species_atom_indices)):
        return 0.5 * squared_charges * WATER_MOLARITY / water_count
    return 0.5 * squared_charges / (MOLAR * float(cells.compute_volume(cell)))
