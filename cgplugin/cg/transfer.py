"""Transfer of a force field to another system: another number of molecules, or a new sequence."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cgplugin.cg.forcefield import ForceField
from cgplugin.cg.mapping import Mapping
from cgplugin.cg.parameters import ParameterSet, parameterize_system
from cgplugin.cg.prior import Prior
from cgplugin.cg.term_keys import has_shared_keys
from cgplugin.errors import InputError


def has_shared_tables(prior: Prior) -> bool:
    """Return whether the tables are keyed by chemistry, as after training on several molecules."""
    return has_shared_keys(terms.keys for terms in prior.values())


def transfer_force_field(
    force_field: ForceField, mapping: Mapping, starts: np.ndarray, cell: np.ndarray | None
) -> ForceField:
    """Return `force_field` for the beads of `mapping`, as `parameterize_system` does.

    If the bead types and bonds are unchanged, all terms are kept, including tables without keys and
    per-bead charges, which a `ParameterSet` cannot hold.
    """
    source = force_field.mapping
    is_supported = force_field.has_intermolecular_terms or force_field.is_complex
    is_same_system = (mapping.types, mapping.bonds) == (source.types, source.bonds)
    if is_same_system and (is_supported or mapping.molecule_count == 1):
        mapping = mapping.with_type_names(source.type_names)
        return replace(force_field, mapping=mapping, starts=starts, cell=cell)
    if force_field.is_complex and mapping.molecule_count > 1:
        raise InputError(
            f"the force field is that of a complex; expected its {source.molecule_count} molecules "
            f"with {len(source):,} beads, in the same order, got {mapping.molecule_count:,} "
            f"molecules with {len(mapping):,} beads"
        )
    system = parameterize_system(ParameterSet.from_force_field(force_field), mapping, starts, cell)
    return replace(system, verdict=force_field.verdict, source_paths=force_field.source_paths)


def build_mapping_from_types(force_field: ForceField, types: Sequence[str]) -> Mapping:
    """Return the mapping of consecutive molecules of `force_field` that has these bead types."""
    source = force_field.mapping
    templates = sorted((species.mapping for species in source.species), key=len, reverse=True)
    molecules, bead, types = [], 0, tuple(types)
    while bead < len(types):
        molecule = next((m for m in templates if types[bead : bead + len(m)] == m.types), None)
        if molecule is None:
            raise InputError(
                f"{_describe_type(source, types, bead)}, where none of the force field's molecules "
                "starts; keep the beads of each molecule consecutive and in the force field's order"
            )
        molecules.append(molecule)
        bead += len(molecule)
    if not molecules:
        raise InputError("expected at least 1 bead, got no beads")
    return Mapping.concatenate(molecules)


def transfer_to_particles(
    force_field: ForceField,
    types: Sequence[str] | None,
    particle_count: int,
    cell: np.ndarray | None,
) -> ForceField:
    """Return `force_field` for the particles of an ASE or OpenMM system, in `cell` (3, 3) in Å.

    Without `types`, the particles are copies of the force field's only molecular species.
    """
    source = force_field.mapping
    if particle_count == len(source) and (types is None or tuple(types) == source.types):
        return replace(force_field, cell=cell)
    if not force_field.has_intermolecular_terms:
        if types is None or particle_count != len(source):
            system = "complex" if force_field.is_complex else "molecule"
            raise InputError(
                f"got {particle_count} particles for a force field of one {system} of "
                f"{len(source)} beads; create the particles from the force field's beads"
            )
        bead = next(index for index, name in enumerate(types) if name != source.types[index])
        raise InputError(
            f"{_describe_type(source, types, bead)} where the force field has "
            f"{source.types[bead]!r}; keep the types and the order of the force field's beads"
        )
    if types is None:
        molecule = source.species[0].mapping
        if len(source.species) > 1 or particle_count % len(molecule):
            raise InputError(
                f"{particle_count} particles without bead types are not copies of one molecule of "
                f"the force field, which has {len(source.species)} species; set the bead types"
            )
        types = molecule.types * (particle_count // len(molecule))
    mapping = build_mapping_from_types(force_field, types)
    return transfer_force_field(force_field, mapping, np.empty((0, particle_count, 3)), cell)


def _describe_type(source: Mapping, types: Sequence[str], bead: int) -> str:
    description = "type" if types[bead] in source.type_names else "unknown bead type"
    return f"bead {bead} has the {description} {types[bead]!r}"
