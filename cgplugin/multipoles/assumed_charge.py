"""The check that a geometry without a stated charge is that of a neutral molecule."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from cgplugin.chemistry.inputs import ASSUMED_CHARGE_NOTE
from cgplugin.chemistry.lewis import (
    SUPPORTED_ELEMENTS,
    BondOrders,
    build_molecule,
    find_bond_orders,
    solve_bond_orders,
    split_fragments,
)
from cgplugin.chemistry.structure import CHARGE_HINT, Structure
from cgplugin.errors import InputError
from cgplugin.multipoles import domain

# Per element, its contribution in Å to a conjugated single, a double and a triple bond.
_BOND_RADII = np.full((119, 3), np.nan)
_BOND_RADII[6], _BOND_RADII[7] = (0.735, 0.67, 0.6), (0.655, 0.62, 0.555)
_BOND_RADII[8], _BOND_RADII[16] = (0.625, 0.555, 0.53), (1.01, 0.97, 0.95)
_MIN_ELONGATION = 0.025  # Å, of a multiple bond, above which other charges are tried
_MIN_ERROR_REDUCTION = 0.01  # Å², in the sum of squared bond-length errors


def check_assumed_charge(structure: Structure) -> None:
    """Raise `InputError` if charge 0 was assumed, and a fragment is implausible as neutral.

    An odd charge changes the electron parity, which `assemble_structure` checks. A dication
    or dianion can have the atoms of a neutral molecule, but not its bond lengths.
    """
    if ASSUMED_CHARGE_NOTE not in structure.notes:
        return
    for _, fragment in split_fragments(structure):
        if SUPPORTED_ELEMENTS.issuperset(fragment.numbers) and (cause := _find_cause(fragment)):
            formula = fragment.format_fragment_formula(0)
            raise InputError(f"the input states no charge, and {formula} {cause}; {CHARGE_HINT}")


def _find_cause(fragment: Structure) -> str | None:
    neutral = find_bond_orders(fragment)
    if neutral is None or not _is_plausible(fragment, neutral):
        return "has no plausible Lewis structure with charge 0"
    if not (candidate_charges := _list_candidate_charges(fragment, neutral)):
        return None
    orders, errors = _compute_length_errors(fragment, neutral)
    if not (errors[orders > 1] > _MIN_ELONGATION).any():
        return None
    for charge in candidate_charges:
        ion = solve_bond_orders(replace(fragment, fragment_charges=np.array([charge])))
        if ion and _is_plausible(fragment, ion):
            ion_errors = _compute_length_errors(fragment, ion)[1]
            if np.nansum(errors**2 - ion_errors**2) > _MIN_ERROR_REDUCTION:
                return f"has bond lengths that fit charge {charge:+d} better than charge 0"
    return None


def _list_candidate_charges(fragment: Structure, neutral: BondOrders) -> list[int]:
    """Return those of +2 and -2 for which two conjugated atoms could take a formal charge."""
    numbers, bonds, charges = fragment.numbers, fragment.bonds, neutral.formal_charges
    degrees = np.bincount(bonds.ravel(), minlength=len(fragment))
    has_pi_bond = np.isin(np.arange(len(fragment)), bonds[:, neutral.pi_bonds > 0])
    is_conjugated = np.isin(np.arange(len(fragment)), bonds[:, has_pi_bond[bonds].any(axis=0)])
    is_nitrogen = numbers == 7
    donors = is_conjugated & ~has_pi_bond & ((is_nitrogen & (degrees == 3)) | (charges < 0))
    is_terminal = ((numbers == 8) | (numbers == 16)) & (degrees == 1)
    acceptors = has_pi_bond & (is_terminal | (is_nitrogen & ((degrees == 2) | (charges > 0))))
    return [charge for charge, sites in ((2, donors), (-2, acceptors)) if sites.sum() >= 2]


def _is_plausible(fragment: Structure, lewis: BondOrders) -> bool:
    """Return whether all charged atoms have common states, and no ion has like charges bonded."""
    charges = lewis.formal_charges
    if not charges.any():
        return True
    states = domain.format_valence_states(fragment, lewis)
    are_common = all(
        states[atom] in domain.BUNDLED_VALENCE_STATES for atom in np.flatnonzero(charges)
    )
    has_like_charges = (charges[fragment.bonds].prod(axis=0) > 0).any()
    return are_common and not (charges.sum() and has_like_charges)


def _compute_length_errors(fragment: Structure, lewis: BondOrders) -> tuple[np.ndarray, np.ndarray]:
    """Return each bond's order (1.5 if aromatic), and its length minus the expected one, in Å.

    The error is NaN unless the bond joins carbon to C, N, O or S: others vary too much.
    """
    orders = 1.0 + lewis.pi_bonds
    with suppress(InputError):  # RDKit rejects some hypervalent atoms; the Kekulé orders remain
        molecule = build_molecule(fragment, lewis)
        orders[[bond.GetIsAromatic() for bond in molecule.GetBonds()]] = 1.5
    numbers = fragment.numbers[fragment.bonds]
    radii = (
        _BOND_RADII[numbers, round_order(orders).astype(int) - 1]
        for round_order in (np.floor, np.ceil)
    )
    first, second = fragment.positions[fragment.bonds]
    errors = np.linalg.norm(first - second, axis=1) - np.sum(list(radii), axis=(0, 1)) / 2
    return orders, np.where((numbers == 6).any(axis=0), errors, np.nan)
