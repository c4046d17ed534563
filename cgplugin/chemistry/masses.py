"""Elements from the masses of a topology, and the masses that beads should be built from."""

from dataclasses import replace
from functools import cache

import numpy as np
from ase.data import atomic_masses, chemical_symbols

from cgplugin.chemistry.extra_particles import (
    DUMMY_MASS_NAME,
    MIN_ATOM_MASS,
    SITE_NAME,
    find_auxiliary_particles,
)
from cgplugin.errors import InputError
from cgplugin.molecule import Molecule

_MASS_TOLERANCE = 0.06  # Da
_HYDROGEN_MASS, _DEUTERIUM_MASS = 1.008, 2.014
_MAX_HYDROGEN_MASS = 4.1  # after repartitioning
_VALENCES = {6: 4, 7: 4, 8: 2, 16: 2}  # of the elements that can be united with their hydrogens
# Each element with each possible count of implicit hydrogens, and the resulting mass.
_MASS_HYPOTHESES = [(z, k) for z in range(1, 93) for k in range(_VALENCES.get(z, 0) + 1)]
_HYPOTHESIS_MASSES = np.array([atomic_masses[z] + k * _HYDROGEN_MASS for z, k in _MASS_HYPOTHESES])

type Candidates = list[tuple[int, ...]]  # per particle, atomic numbers, the most likely first


def assign_by_mass(
    molecule: Molecule, specified: np.ndarray, by_name: Candidates, by_type: Candidates
) -> Molecule:
    """Identify each heavy atom by its mass before any repartitioning or Drude particle.

    `specified` (N,) are the file's atomic numbers, or 0. The elements that the names allow must
    agree with the masses, whereas those of the types only select among equal masses.
    """
    masses, count = molecule.masses.astype(float), len(molecule)
    candidates = [first + second for first, second in zip(by_name, by_type, strict=True)]
    is_site_name = cache(lambda name: bool(SITE_NAME.fullmatch(name)))
    is_dummy = np.array([bool(DUMMY_MASS_NAME.fullmatch(name)) for name in molecule.names])
    is_dummy &= (specified == 0) & (masses == 0).any() & (masses < 50)  # MN1 may be manganese
    has_mass = (masses > MIN_ATOM_MASS) & ~is_dummy
    is_virtual = (masses == 0) & ~np.array(list(map(is_site_name, molecule.names)))
    specified = specified * (has_mass | is_virtual)
    bonds = np.array(molecule.bonds, int).reshape(-1, 2)
    bonds = bonds[(has_mass | (specified > 0))[bonds].all(1)]
    # Rigid water has a bond between its hydrogens, whose masses are equal.
    unequal_bonds = bonds[masses[bonds[:, 0]] != masses[bonds[:, 1]]]
    unequal_degrees = np.bincount(unequal_bonds.ravel(), minlength=count)
    is_isotope = np.abs(masses[:, None] - [_HYDROGEN_MASS, _DEUTERIUM_MASS]).min(1) < 0.01
    is_light = has_mass & (masses < _MAX_HYDROGEN_MASS) & (unequal_degrees <= 1)
    has_hydrogen_name = np.array([1 in elements for elements in candidates])
    is_hydrogen = is_light & (is_isotope | has_hydrogen_name | (unequal_degrees == 1))
    is_hydrogen = np.where(specified, specified == 1, is_hydrogen)
    is_heavy = (has_mass | (specified > 0)) & ~is_hydrogen

    hydrogens, parents = np.vstack([bonds, bonds[:, ::-1]]).T
    is_pair = is_hydrogen[hydrogens] & is_heavy[parents]
    hydrogens, parents = hydrogens[is_pair], parents[is_pair]
    provisional = replace(molecule, numbers=tuple((is_hydrogen + 6 * is_heavy).tolist()))
    auxiliaries, hosts = find_auxiliary_particles(provisional)
    core_masses = masses + np.bincount(hosts, masses[auxiliaries], count)
    totals = core_masses + np.bincount(parents, masses[hydrogens] - _HYDROGEN_MASS, count)
    # Virtual hydrogens and unknown bonds leave the origin of redistributed mass unknown.
    residues = np.array(molecule.residues)
    is_redistributed = np.isin(residues, residues[is_dummy])
    is_orphan = is_hydrogen & ~is_isotope & (unequal_degrees == 0)
    is_redistributed |= np.isin(residues, residues[is_orphan])
    degrees = np.bincount(bonds.ravel(), minlength=count)
    max_degrees = np.where(np.bincount(parents, minlength=count), 9, degrees)  # 9: not united

    numbers, restored, conflicts = is_hydrogen.astype(int), masses.copy(), []
    match_mass, heavy_atoms = cache(_match_mass), np.flatnonzero(is_heavy).tolist()
    columns = (array[is_heavy].tolist() for array in (specified, core_masses, totals, max_degrees))
    for atom, number, mass, total, degree in zip(heavy_atoms, *columns, strict=True):
        claimed = (number,) if number else candidates[atom]
        numbers[atom], restored[atom], is_conflict = match_mass(claimed, mass, total, degree)
        if is_redistributed[atom] and claimed and not (numbers[atom] == claimed[0] == 6):
            numbers[atom], restored[atom] = claimed[0], atomic_masses[claimed[0]]
        elif is_conflict and (number or by_name[atom]):
            conflicts.append((atom, claimed[0]))
        numbers[atom] = number or numbers[atom]
    is_standard = np.abs(restored - atomic_masses[numbers]) < _MASS_TOLERANCE
    is_named = np.array([z in c for z, c in zip(numbers.tolist(), candidates, strict=True)])
    is_confirmed = (
        is_standard & is_heavy & (np.isin(numbers, (6, 7, 8)) | is_named | (specified > 0))
    )
    if not (is_hydrogen.any() and (is_confirmed.any() or 1 in specified)):
        return replace(molecule, numbers=tuple(specified.tolist()))
    for atom, number in conflicts:
        source = "element column" if specified[atom] else "name"
        raise InputError(
            f"atom {atom} ({molecule.format_atom_label(atom)}) is {chemical_symbols[number]} by "
            f"its {source}, but its mass of {masses[atom]:g} Da is that of another element; "
            "correct one of them"
        )
    for atom in np.flatnonzero(is_light & (numbers == 0)).tolist():
        raise InputError(
            f"atom {atom} ({molecule.format_atom_label(atom)}) has the mass {masses[atom]:g} Da, "
            "as a hydrogen after repartitioning, which makes the other masses ambiguous; use a "
            "topology with bonds or elements"
        )
    has_united_atoms = ((numbers == 6) & (restored > 12.9)).any()
    for atom in np.flatnonzero(
        (masses == 14) & (max_degrees <= 2) & ~is_named & (specified == 0) & has_united_atoms
    ):
        raise InputError(
            f"atom {atom} has the mass 14 Da, which may be nitrogen or a united CH2; write it as "
            "14.007 or 14.027"
        )
    is_deuterium = is_hydrogen & is_isotope & (masses > 1.5) & ~is_redistributed
    is_deuterium[hydrogens] &= restored[parents] == core_masses[parents]
    restored[is_hydrogen & ~is_deuterium] = _HYDROGEN_MASS
    is_fractional = np.abs((restored - atomic_masses[numbers] + 0.5) % _HYDROGEN_MASS - 0.5) > 0.06
    is_reset = is_redistributed & (numbers > 1) & (is_fractional | (restored < 12))
    restored[is_reset] = atomic_masses[numbers[is_reset]]
    return replace(
        molecule, numbers=tuple(numbers.tolist()), explicit_masses=tuple(restored.tolist())
    )


def _match_mass(
    claimed: tuple[int, ...], mass: float, total: float, degree: int
) -> tuple[int, float, bool]:
    """Return a heavy atom's element, its mass in Da, and whether that contradicts `claimed`.

    `claimed` are the elements that its labels allow, and `total` is its `mass` plus the excess
    mass of its hydrogens. A united atom with `degree` bonds cannot exceed its valence.
    """
    matches = []
    for value, penalty in ((total, 0.0), (mass, 0.01)):  # deuterium takes no mass from its parent
        errors = np.abs(_HYPOTHESIS_MASSES - value)
        for index in np.flatnonzero(errors < _MASS_TOLERANCE):
            number, implicit_count = _MASS_HYPOTHESES[index]
            is_united = (number == 6 or number in claimed) and implicit_count > 0
            if not implicit_count or (is_united and degree + implicit_count <= _VALENCES[number]):
                matches.append((number not in claimed, errors[index] + penalty, number, value))
    if matches:
        is_unclaimed, _, number, value = min(matches)
        return number, value, is_unclaimed and bool(claimed)
    nearest = min(claimed, key=lambda number: abs(atomic_masses[number] - total), default=0)
    return nearest * bool(abs(atomic_masses[nearest] - total) < 10), total, False
