"""OpenMM Systems with MMFF94 forces: in vacuum, in OBC implicit solvent, or periodic with PME."""

import json
from dataclasses import replace
from functools import cached_property

import numpy as np
import openmm

from cgplugin.molecule import Molecule
from cgplugin.preparation.mmff import kernels
from cgplugin.preparation.mmff.parameters import COULOMB_CONSTANT, MMFFParameters
from cgplugin.units import NANOMETER

# TIP3P, in nm, kJ/mol, radians and e.
_WATER_CHARGE, _WATER_SIGMA, _WATER_EPSILON = 0.417, 0.31507524065751241, 0.635968
_WATER_LENGTH, _WATER_BOND_STIFFNESS = 0.09572, 462750.4
_WATER_ANGLE, _WATER_ANGLE_STIFFNESS = 1.82421813418, 836.8


class _Callback:
    """The function of a PythonForce. Its pickle is part of a job's identity, so it holds JSON."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), (self._text,)

    @cached_property
    def _arguments(self) -> tuple[np.ndarray, ...]:
        lists, solvated_atoms, is_periodic = json.loads(self._text)
        terms, count = MMFFParameters.from_lists(lists), len(solvated_atoms)
        return (
            np.zeros((len(terms.charges), 3)),
            *(terms.bonds, terms.angles, terms.out_of_plane, terms.torsions),
            np.ascontiguousarray(terms.list_pairs(only_14=is_periodic)),
            np.array(solvated_atoms, float).reshape(-1, 3),
            np.zeros((count + 4, count)),
        )

    def __call__(self, state: openmm.State) -> tuple[float, np.ndarray]:
        arguments = self._arguments
        return kernels.compute_energy(state.getPositions(True)._value, *arguments), arguments[0]


def create_isolated_system(
    molecule: Molecule, parameters: MMFFParameters, obc: np.ndarray | None, flexible: bool
) -> openmm.System:
    """Return a System without a cell. `obc` (N, 2) has the radii (nm) and scales of its solvent."""
    solvated_atoms = [] if obc is None else np.column_stack([parameters.charges, obc]).tolist()
    return _create_system(molecule, parameters, solvated_atoms, False, flexible)


def create_periodic_system(
    molecule: Molecule, parameters: MMFFParameters, cell: np.ndarray, cutoff: float, flexible: bool
) -> openmm.System:
    """Return a System with PME in `cell` (3, 3), and a real-space `cutoff`, both in Å.

    Water is TIP3P, and has MMFF94's van der Waals terms only with other molecules. Positions must
    keep each molecule whole, as they do on the CPU and Reference platforms.
    """
    waters = _find_waters(molecule)
    is_water, charges = np.isin(range(len(molecule)), waters), parameters.charges.copy()
    charges[waters] = -2 * _WATER_CHARGE, _WATER_CHARGE, _WATER_CHARGE
    bonds = parameters.bonds[:, :2].astype(int)
    parameters = replace(
        parameters,
        charges=charges,
        bonds=parameters.bonds[~is_water[bonds[:, 0]]],
        angles=parameters.angles[~is_water[parameters.angles[:, 0].astype(int)]],
    )
    system = _create_system(molecule, parameters, [], True, flexible)
    system.setDefaultPeriodicBoxVectors(*cell / NANOMETER)
    _add_water_geometry(system, waters, flexible)

    ewald = openmm.NonbondedForce()
    ewald.setNonbondedMethod(ewald.PME)
    ewald.setCutoffDistance(cutoff / NANOMETER)
    for charge, has_repulsion in zip(charges, is_water & (charges < 0), strict=True):
        ewald.addParticle(charge, _WATER_SIGMA, _WATER_EPSILON * has_repulsion)
    ewald.createExceptionsFromBonds(bonds.tolist(), 0, 0)  # the callback has the 1-4 terms
    pairs = _create_pair_force(parameters, is_water, cutoff / NANOMETER)
    pairs.createExclusionsFromBonds(bonds.tolist(), 3)
    connectivity = openmm.HarmonicBondForce()  # tells the barostat which atoms form a molecule
    for i, j in parameters.bonds[:, :2].astype(int).tolist():
        connectivity.addBond(i, j, 0, 0)
    system.addForce(connectivity)
    system.addForce(ewald)
    system.addForce(pairs)
    return system


def _create_system(
    molecule: Molecule,
    parameters: MMFFParameters,
    solvated_atoms: list,
    is_periodic: bool,
    flexible: bool,
) -> openmm.System:
    system = openmm.System()
    for mass in molecule.masses:
        system.addParticle(mass)
    for i, j, _, length in () if flexible else parameters.bonds.tolist():
        if 1 in (molecule.numbers[int(i)], molecule.numbers[int(j)]):
            system.addConstraint(int(i), int(j), length)
    # Rounding makes the job's identity independent of the machine's last bits.
    lists = {name: array.round(10).tolist() for name, array in vars(parameters).items()}
    system.addForce(openmm.PythonForce(_Callback(json.dumps([lists, solvated_atoms, is_periodic]))))
    system.addForce(openmm.CMMotionRemover())
    return system


def _find_waters(molecule: Molecule) -> np.ndarray:
    """Return the atoms O, H and H (W, 3) of each water molecule."""
    numbers = np.array(molecule.numbers)
    waters = (
        copies[:, np.argsort(-numbers[copies[0]], kind="stable")]
        for copies in molecule.species_atom_indices
        if sorted(numbers[copies[0]]) == [1, 1, 8]
    )
    return np.vstack([np.empty((0, 3), int), *waters])


def _add_water_geometry(system: openmm.System, waters: np.ndarray, flexible: bool) -> None:
    bonds, angles = openmm.HarmonicBondForce(), openmm.HarmonicAngleForce()
    for oxygen, first, second in waters.tolist():
        if flexible:
            bonds.addBond(oxygen, first, _WATER_LENGTH, _WATER_BOND_STIFFNESS)
            bonds.addBond(oxygen, second, _WATER_LENGTH, _WATER_BOND_STIFFNESS)
            angles.addAngle(first, oxygen, second, _WATER_ANGLE, _WATER_ANGLE_STIFFNESS)
        else:
            system.addConstraint(oxygen, first, _WATER_LENGTH)
            system.addConstraint(oxygen, second, _WATER_LENGTH)
            system.addConstraint(first, second, 2 * _WATER_LENGTH * np.sin(_WATER_ANGLE / 2))
    system.addForce(bonds)
    system.addForce(angles)


def _create_pair_force(
    parameters: MMFFParameters, is_water: np.ndarray, cutoff: float
) -> openmm.CustomNonbondedForce:
    """Return the buffered 14-7 term, plus the difference of the buffered Coulomb term from PME's.

    That difference decays as 1/r², so it is shifted to zero energy and force at `cutoff` (nm).
    """
    buffer = kernels.CHARGE_BUFFER
    value, slope = 1 / (cutoff + buffer) - 1 / cutoff, cutoff**-2 - (cutoff + buffer) ** -2
    # Each atom has its row of the tables and a one-hot type; tabulated functions do not vectorize.
    types = range(len(parameters.van_der_waals))
    radius, depth = (" + ".join(f"{name}{t}_1*type{t}_2" for t in types) for name in ("r", "d"))
    force = openmm.CustomNonbondedForce(
        "(1 - water1*water2) * (depth * (1.07/(x + 0.07))^7 * (1.12/(x^7 + 0.12) - 2)"
        f" + {COULOMB_CONSTANT:.10g} * charge1*charge2 * step({cutoff} - r)"
        f" * ({-value:.10g} - {buffer}/(r*(r + {buffer})) + {slope:.10g}*({cutoff} - r)));"
        f"x = r/({radius}); depth = {depth}"
    )
    for name in ("charge", "water", *(f"{name}{t}_" for name in ("r", "d", "type") for t in types)):
        force.addPerParticleParameter(name)
    rows = np.hstack([*parameters.van_der_waals.T.round(10), np.eye(len(types))])[parameters.types]
    for row in np.column_stack([parameters.charges.round(10), is_water, rows]).tolist():
        force.addParticle(row)
    force.setNonbondedMethod(force.CutoffPeriodic)
    force.setCutoffDistance(cutoff)
    force.setUseLongRangeCorrection(True)
    return force
