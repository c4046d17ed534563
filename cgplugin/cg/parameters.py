"""A force field's parameters without a molecule, and their assignment to a system's beads."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from cgplugin.cg.forcefield import ForceField, Network
from cgplugin.cg.mapping import Mapping
from cgplugin.cg.prior import Prior, Table, Terms
from cgplugin.cg.screening import ScreenedCoulomb
from cgplugin.cg.term_keys import MoleculeKey, TermKey, TermKeyBuilder, has_shared_keys
from cgplugin.cg.terms import (
    BEAD_COUNT_BY_KIND,
    ROLES_BY_KIND,
    Beads,
    enumerate_bonded_terms,
    enumerate_orderings,
    hash_species,
    hash_topology,
)
from cgplugin.errors import InputError

type BondedTables = dict[str, dict[TermKey, Table]]  # by role, then by key

_BEAD_COUNT_BY_ROLE = {"contacts": 2} | {
    role: BEAD_COUNT_BY_KIND[kind] for kind, roles in ROLES_BY_KIND.items() for role in roles
}


@dataclass(frozen=True, eq=False, repr=False)
class ParameterSet:
    """The parameters of a force field, by bead type and by term key, without a molecule.

    `parameterize_system` assigns them to a system. Arrays by type, and the network's embedding,
    follow the order of `bead_type_names`. Units are those of `ForceField`.
    """

    bead_type_names: tuple[str, ...]
    bonded_tables: BondedTables
    temperature: float
    timestep: float
    network: Network | None = None
    nonbonded: Terms | None = None  # its `beads` are pairs of type indices
    electrostatics: ScreenedCoulomb | None = None  # its `charges` have the shape (types,)
    type_energies: np.ndarray | None = None
    pressure_offset: float = 0.0
    has_intermolecular_terms: bool = False
    # The `hash_topology` of the only molecules that it describes, or None for any molecule.
    topology_hashes: frozenset[str] | None = None
    provenance: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_force_field(cls, force_field: ForceField) -> Self:
        """Return the parameters of `force_field`.

        Prior tables without keys, as in files of formats 1 and 2, are tied to their bead indices
        and are omitted. Raises `InputError` if the charges are not a function of the bead type.
        """
        mapping = force_field.mapping
        tables = {
            role: {
                key: (terms.coefficients[index], tuple(terms.ranges[index]))
                for index, key in enumerate(terms.keys)
            }
            for role, terms in force_field.prior.items()
            if role in _BEAD_COUNT_BY_ROLE
        }
        is_transferable = has_shared_keys(tables.values()) or not mapping.bonds
        return cls(
            mapping.type_names,
            tables,
            force_field.temperature,
            force_field.timestep,
            force_field.network,
            force_field.nonbonded,
            force_field.electrostatics and _reduce_to_types(force_field.electrostatics, mapping),
            force_field.type_energies,
            force_field.pressure_offset,
            force_field.has_intermolecular_terms,
            None if is_transferable else hash_species(mapping),
            force_field.provenance,
        )


def parameterize_system(
    parameter_set: ParameterSet,
    mapping: Mapping,
    starts: np.ndarray | None = None,
    cell: np.ndarray | None = None,
) -> ForceField:
    """Return the force field of the beads of `mapping`.

    `starts` (count, beads, 3) and `cell` (3, 3), in Å, are its initial structures, none by default.
    Raises `InputError` for a bead type, a molecule or a bonded term that has no parameters.
    """
    _check_system(parameter_set, mapping)
    mapping = mapping.with_type_names(parameter_set.bead_type_names)
    if electrostatics := parameter_set.electrostatics:
        charges = electrostatics.charges[mapping.type_indices]
        electrostatics = replace(electrostatics, charges=charges)
    return ForceField(
        mapping,
        assign_prior_terms(parameter_set.bonded_tables, mapping),
        parameter_set.network,
        parameter_set.temperature,
        parameter_set.timestep,
        np.empty((0, len(mapping), 3)) if starts is None else starts,
        parameter_set.provenance,
        electrostatics,
        parameter_set.nonbonded,
        cell,
        parameter_set.pressure_offset,
        parameter_set.type_energies,
        parameter_set.has_intermolecular_terms,
    )


def assign_prior_terms(tables: BondedTables, mapping: Mapping) -> Prior:
    """Return the bonded terms of `mapping`, each with the table of its most specific key.

    The result keeps all `tables`, used or not, so that it can be transferred again.
    """
    locations = {key: (role, index) for role in tables for index, key in enumerate(tables[role])}
    # A row is a term's beads, followed by the index of its table.
    rows = {role: [np.empty((0, _BEAD_COUNT_BY_ROLE[role] + 1), int)] for role in tables}
    is_shared = has_shared_keys(tables.values())
    for species in mapping.species:
        for beads, key in _match_keys(species.mapping, locations, is_shared):
            role, index = locations[key]
            rows[role].append(np.insert(species.beads[:, beads], len(beads), index, axis=1))
    return {
        role: Terms.from_tables(
            terms[:, :-1].copy(), [*tables[role].values()], terms[:, -1].copy(), tuple(tables[role])
        )
        for role, terms in zip(rows, map(np.vstack, rows.values()), strict=True)
    }


def _match_keys(
    mapping: Mapping, available_keys: Collection[TermKey], is_shared: bool
) -> Iterator[tuple[Beads, TermKey]]:
    """Yield the beads and the key of each bonded term and contact restraint of one molecule."""
    builder = TermKeyBuilder(mapping, is_shared)
    for kind, candidates in enumerate_bonded_terms(mapping):
        matches = [
            (level, rank, beads, key)
            for rank, beads in enumerate(enumerate_orderings(kind, candidates))
            for level, key in enumerate(builder.build_keys(kind, beads))
            if key in available_keys
        ]
        if not matches:
            format_atom = mapping.molecule.format_atom_label
            labels = (
                f"{mapping.types[bead]} of {format_atom(mapping.groups[bead][0])}"
                for bead in candidates[0]
            )
            raise InputError(
                f"the force field has no parameters for the {kind} {' – '.join(labels)}; "
                "train it on a molecule that has such a term"
            )
        yield min(matches)[2:]
    for key in available_keys:
        match key:
            case MoleculeKey(builder.topology_hash, "contact", pair):
                yield pair, key


def _check_system(parameter_set: ParameterSet, mapping: Mapping) -> None:
    type_names, hashes = parameter_set.bead_type_names, parameter_set.topology_hashes
    if unknown_types := sorted(set(mapping.types) - set(type_names)):
        raise InputError(
            f"the force field has no bead type {', '.join(unknown_types)}, "
            f"only {', '.join(type_names)}"
        )
    if mapping.molecule_count > 1 and not parameter_set.has_intermolecular_terms:
        raise InputError(
            f"the structure has {mapping.molecule_count:,} molecules, but the force field has no "
            "intermolecular terms; train on a data set with at least 2 molecules"
        )
    for species in mapping.species:
        if hashes is not None and hash_topology(species.mapping) not in hashes:
            raise InputError(
                "the force field has no parameters for the molecule "
                f"{' '.join(species.mapping.types)}; new sequences need a force field that is "
                "trained on several data sets"
            )


def _reduce_to_types(electrostatics: ScreenedCoulomb, mapping: Mapping) -> ScreenedCoulomb:
    """Return `electrostatics` with one charge per bead type in place of one per bead."""
    charges = np.full(len(mapping.type_names), np.nan)
    charges[mapping.type_indices] = electrostatics.charges
    if np.isnan(charges).any() or (charges[mapping.type_indices] != electrostatics.charges).any():
        raise InputError(
            f"the force field's charges belong to its {len(mapping)} beads, not to bead types, so "
            "it cannot be transferred to other molecules; train a force field on the new system"
        )
    return replace(electrostatics, charges=charges)
