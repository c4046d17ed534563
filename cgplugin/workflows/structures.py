"""Apply a force field to a user's structure, such as a new sequence or another periodic box."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from cgplugin.cg.domain import check_domain
from cgplugin.cg.forcefield import ForceField, load_force_field
from cgplugin.cg.mapping import Mapping
from cgplugin.cg.transfer import has_shared_tables, transfer_force_field
from cgplugin.chemistry.structure import Structure
from cgplugin.dynamics.boxes import minimize_clashes, with_origin
from cgplugin.errors import InputError
from cgplugin.io.bead_topology import match_bead_pdb, read_bead_topology
from cgplugin.io.pdb import read_pdb_particles
from cgplugin.io.topology import extract_molecule, read_structure, select_atoms
from cgplugin.molecule import Molecule, sorted_bonds
from cgplugin.numerics import cells, geometry
from cgplugin.numerics.unwrap import unwrap_molecules
from cgplugin.preparation.completeness import has_standard_residues, is_complete
from cgplugin.preparation.inputs import PDB_SUFFIXES, is_molecule_source, load_structure
from cgplugin.runtime.files import PathLike, get_format_suffix
from cgplugin.units import compute_thermal_energy
from cgplugin.workflows.beads import choose_mapping, locate_mapping_choice

_MAX_INVERSION_GAIN_KT = 10.0  # by which inverting an improper dihedral may lower its energy


def for_structure(
    model: ForceField | PathLike,
    structure: PathLike,
    *,
    select: str | None = None,
    beads: PathLike | None = None,
    on_note: Callable[[str], None] | None = None,
) -> ForceField:
    """Return `model` applied to the atoms of `structure`, starting at their positions.

    `structure` is a GRO or XYZ file, or any input of `cgplugin.workflows.prepare.prepare`. If it
    lacks atoms, it is prepared likewise, and `on_note` is called with a sentence for each change.
    `select` is an MDAnalysis selection. The atoms are mapped as the model's training data was,
    unless `beads` specifies a mapping. Steric clashes are removed from the start structure.
    """
    force_field = load_force_field(model)
    if matched := None if select or beads else match_bead_pdb(force_field, structure):
        mapping, start, cell = matched
    else:
        atoms = _read_atoms(structure, select, force_field.mapping.molecule, beads)
        if on_note:
            for note in atoms.notes:
                on_note(note)
        molecule, cell = atoms.molecule, atoms.cell
        positions = unwrap_molecules(atoms.positions, cell, molecule.bonds)
        if not beads:
            molecule, positions = _reorder_atoms(force_field.mapping, molecule, positions)
        if reused := None if beads else _reuse_mapping(force_field.mapping, molecule):
            mapping = reused
        elif scheme := beads or force_field.mapping.mapping_scheme:
            mapping = choose_mapping(molecule, scheme, positions[None])
            if has_shared_tables(force_field.prior):
                mapping = mapping.with_shared_types()
        else:
            raise InputError(f"{structure} holds new molecules; specify their mapping with `beads`")
        start = mapping.build_position_map() @ positions
    if force_field.is_complex and mapping.types == force_field.mapping.types:
        start, cell = unwrap_molecules(start, cell, force_field.connectivity), None
    if cell is None or (mapping.molecule_count == 1 and force_field.cell is None):
        cell = None
    elif (is_periodic := cell.any(axis=1)).all():
        cell, rotation = cells.to_lower_triangular(cell)
        start = start @ rotation
    else:
        raise InputError(
            f"{structure} must be periodic in 0 or 3 directions, got {sum(is_periodic)}"
        )
    check_domain(force_field, mapping, cell)
    applied = transfer_force_field(force_field, mapping, start[None], cell)
    _check_chirality(applied)
    inputs = structure, beads and locate_mapping_choice(beads)
    source_paths = *force_field.source_paths, *(Path(path).resolve() for path in inputs if path)
    return with_origin(minimize_clashes(replace(applied, source_paths=source_paths)), force_field)


def _read_atoms(
    source: PathLike, select: str | None, model_molecule: Molecule, beads: PathLike | None
) -> Structure:
    """Return the selected atoms of `source`, which is prepared first if the model needs that."""
    if not (is_molecule_source(source) or _lacks_atoms(Path(source), model_molecule, beads)):
        return read_structure(source, select)
    prepared = load_structure(source)
    indices = select_atoms(prepared, select)
    positions = prepared.positions[indices]
    molecule = extract_molecule(prepared, indices, positions, prepared.cell)
    return Structure.from_molecule(
        molecule, positions, Path(source), cell=prepared.cell, notes=prepared.notes
    )


def _lacks_atoms(path: Path, model_molecule: Molecule, beads: PathLike | None) -> bool:
    """Return whether `path` is an incomplete all-atom PDB file, and the model is all-atom.

    Beads, a Cα trace and the model's own atoms are not, nor are atoms that a mapping file indexes.
    """
    is_pdb = get_format_suffix(path) in PDB_SUFFIXES and path.is_file()
    has_mapping_file = beads and Path(beads).is_file() and Path(beads).suffix != ".safetensors"
    if (
        not is_pdb
        or has_mapping_file
        or 1 not in model_molecule.numbers
        or read_bead_topology(path)
    ):
        return False
    particles = read_pdb_particles(path)
    numbers = particles.molecule.numbers
    is_all_atom = all(numbers) and 8 in numbers and has_standard_residues(particles)
    return is_all_atom and numbers != model_molecule.numbers and not is_complete(particles)


def _reorder_atoms(
    model_mapping: Mapping, molecule: Molecule, positions: np.ndarray
) -> tuple[Molecule, np.ndarray]:
    """Put the atoms of each species that the model has, by their names, in the model's order."""
    order = np.arange(len(molecule))
    for copies in molecule.species_atom_indices:
        species = molecule.subset(copies[0].tolist())
        for template in (entry.mapping.molecule for entry in model_mapping.species):
            is_ordered = (template.numbers, template.bonds) == (species.numbers, species.bonds)
            if not is_ordered and (indices := _match_atom_names(template, species)):
                order[copies] = copies[:, indices]
    if (np.diff(order) > 0).all():
        return molecule, positions
    reordered = molecule.subset(order.tolist())
    return replace(reordered, bonds=sorted_bonds(reordered.bonds)), positions[order]


def _match_atom_names(template: Molecule, species: Molecule) -> list[int] | None:
    """Return the index in `species` of each atom of `template`, if only their order differs."""

    def list_keys(molecule: Molecule) -> list[tuple]:
        columns = molecule.residues, molecule.residue_names, molecule.names, molecule.numbers
        return list(zip(*columns, strict=True))

    indices, keys = (
        {key: index for index, key in enumerate(list_keys(species))},
        list_keys(template),
    )
    if not len(indices) == len(species) == len(template) or indices.keys() != set(keys):
        return None
    order = [indices[key] for key in keys]
    bonds = sorted_bonds((order[first], order[second]) for first, second in template.bonds)
    return order if bonds == species.bonds else None


def _reuse_mapping(model_mapping: Mapping, molecule: Molecule) -> Mapping | None:
    """Apply the model's beads to `molecule`, or return None unless every species matches."""
    scheme = model_mapping.mapping_scheme

    def get_species_key(species: Molecule) -> tuple:
        residue_names = species.residue_names if scheme in ("ca", "residue") else ()
        atom_names = () if all(species.numbers) else species.names
        return species.numbers, species.bonds, residue_names, atom_names

    templates = {get_species_key(s.mapping.molecule): s.mapping for s in model_mapping.species}
    groups, types = [], []
    for copies in molecule.species_atom_indices:
        if (
            template := templates.get(get_species_key(molecule.subset(copies[0].tolist())))
        ) is None:
            return None
        for group, name in zip(template.groups, template.types, strict=True):
            groups += copies[:, list(group)].tolist()
            types += [name] * len(copies)
    return replace(Mapping.from_groups(molecule, groups, types), mapping_scheme=scheme)


def _check_chirality(force_field: ForceField) -> None:
    """Reject an inverted stereocenter, which the clash removal would silently invert back."""
    impropers, mapping = force_field.prior.get("impropers"), force_field.mapping
    if not impropers:
        return
    angles = geometry.compute_dihedrals(force_field.starts[0], impropers.beads)
    gain = impropers.compute_energies(angles) - impropers.compute_energies(-angles)
    is_inverted = gain > _MAX_INVERSION_GAIN_KT * compute_thermal_energy(force_field.temperature)
    for center, *neighbors in impropers.beads[is_inverted]:
        if len({mapping.types[bead] for bead in neighbors}) == 3:
            label = mapping.molecule.format_atom_label(mapping.groups[center][0])
            raise InputError(
                f"the stereocenter at {label} is the mirror image of those that the force field "
                "was trained on"
            )
