"""Turn any input into a complete all-atom structure, and change only what it lacks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from ase.data import atomic_masses

from cgplugin.chemistry.splitting import select_first_locations, split_pdb_models
from cgplugin.chemistry.structure import Structure
from cgplugin.errors import InputError
from cgplugin.io.pdb import MAX_ATOMS, locate_pdb, parse_pdb_particles
from cgplugin.molecule import is_liquid
from cgplugin.preparation import entries
from cgplugin.preparation.completeness import has_standard_residues, is_complete
from cgplugin.preparation.residues import Residue, format_count, format_pdb, list_residues
from cgplugin.runtime.files import PathLike, get_format_suffix

DEFAULT_PH = 7.0
_FASTA_SUFFIXES = (".fasta", ".fa", ".faa", ".fas")
_MMCIF_SUFFIXES = (".cif", ".mmcif", ".pdbx")
PDB_SUFFIXES = (".pdb", ".ent")
_UNIDENTIFIED_RESIDUE = "UNX"  # the PDB's name for an atom of unknown element


@dataclass(frozen=True)
class PreparationOptions:
    """The options of `cgplugin.workflows.prepare.prepare`, which documents them."""

    sequence: str | None = None
    caps: bool = False
    ph: float | None = None
    model: int | None = None
    chains: Sequence[str] = ()
    keep: Sequence[str] = ()
    replaces_modified_residues: bool = False  # those that an entry declares, even if complete

    def list_changes(self) -> list[str]:
        """Return the names of the options that are set and that change a complete polymer."""
        is_set = {"caps": self.caps, "ph": self.ph is not None, "chains": self.chains}
        return [name for name, value in (is_set | {"keep": self.keep}).items() if value]


def load_structure(
    source: PathLike | None,
    *,
    sequence: str | None = None,
    caps: bool = False,
    ph: float | None = None,
    repair: bool = True,
) -> Structure:
    """Return a file, a SMILES, a bundled molecule or a `sequence` with all of its atoms.

    A complete input is unchanged. Otherwise the result's `notes` say what was added and removed.
    Unless `repair` is true, a PDB file with any hydrogens counts as complete, as a caller needs
    whose parameters are for exactly those atoms.
    """
    return prepare_input(source, PreparationOptions(sequence, caps, ph), repair)[0]


def is_molecule_source(source: PathLike) -> bool:
    """Return whether `source` is a SMILES, or a file that only `load_structure` can read."""
    suffix = get_format_suffix(source)
    if suffix in (*PDB_SUFFIXES, ".gro", ".xyz", ".extxyz"):  # without loading RDKit
        return False
    from cgplugin.chemistry.records import FORMATS, get_source_path

    return suffix in (*_MMCIF_SUFFIXES, *_FASTA_SUFFIXES, *FORMATS) or not get_source_path(source)


def prepare_input(
    source: PathLike | None, options: PreparationOptions, repair: bool = True
) -> tuple[Structure, str]:
    """Return what `load_structure` does, and the same atoms as the text of a PDB file."""
    if (source is None) == (options.sequence is None):
        received = "neither" if source is None else "both"
        raise InputError(f"expected either an input molecule or `sequence`, got {received}")
    if options.ph is not None and not 0 <= options.ph <= 14:
        raise InputError(f"`ph` is {options.ph:g}; expected 0 to 14")
    if source is None:
        return _prepare_sequence(str(options.sequence), None, options, [])
    try:
        path = locate_pdb(source)
    except (InputError, OSError):  # a SMILES may be too long for a path
        if get_format_suffix(source) in (*PDB_SUFFIXES, *_MMCIF_SUFFIXES, *_FASTA_SUFFIXES):
            raise
        return _prepare_record(source, None, options)
    suffix, notes = get_format_suffix(path), list[str]()
    if suffix in _FASTA_SUFFIXES:
        from cgplugin.preparation.sequences import read_fasta

        sequences = read_fasta(path)
        index = entries.select_model(len(sequences), options.model, path, notes, "sequences")
        return _prepare_sequence(sequences[index], path, options, notes)
    if suffix in _MMCIF_SUFFIXES:
        return _prepare_entry(entries.read_mmcif_entry(path, options.model), path, options, repair)
    if suffix not in PDB_SUFFIXES:
        from cgplugin.chemistry.records import FORMATS  # loads RDKit

        if suffix in FORMATS:
            return _prepare_record(path, path, options)
    return _prepare_entry(entries.read_pdb_entry(path, options.model), path, options, repair)


def _prepare_record(
    source: PathLike, path: Path | None, options: PreparationOptions
) -> tuple[Structure, str]:
    from cgplugin.chemistry.records import read_records
    from cgplugin.preparation.small_molecules import prepare_small_molecule

    try:
        records = read_records(source)
    except InputError as error:
        if path or not str(source).replace("-", "").isalpha():
            raise
        raise InputError(
            f"{error}; expected a file, a SMILES, alanine-dipeptide, or a peptide as `sequence`"
        ) from None
    for name in options.list_changes():
        raise InputError(
            f"`{name}` applies only to PDB, mmCIF and FASTA files and to `sequence`; a small "
            "molecule keeps the atoms and charges that its input has, so omit it"
        )
    notes: list[str] = []
    record = records[entries.select_model(len(records), options.model, source, notes, "records")]
    structure, text = prepare_small_molecule(record.parse(), str(source), path)
    return replace(structure, notes=(*notes, *structure.notes)), text


def _prepare_sequence(
    sequence: str, path: Path | None, options: PreparationOptions, notes: list[str]
) -> tuple[Structure, str]:
    from cgplugin.preparation.repair import complete_polymers
    from cgplugin.preparation.sequences import build_backbone

    for name in {"chains", "keep"}.intersection(options.list_changes()):
        raise InputError(f"`{name}` applies only to PDB and mmCIF files; omit it with a sequence")
    chain, ph = build_backbone(sequence), DEFAULT_PH if options.ph is None else options.ph
    ends = "the caps ACE and NME" if options.caps else "charged termini"
    length = format_count(len(chain), "residue")
    notes.append(f"Built an extended chain of {length} with {ends}, at pH {ph:g}")
    complete_polymers([chain], [], ph, options.caps, [])
    text = format_pdb([chain])
    structure = parse_pdb_particles(text, path or Path("the sequence"))
    return replace(structure, notes=tuple(notes), source=path and path.absolute()), text


def _prepare_entry(
    entry: entries.Entry, path: Path, options: PreparationOptions, repair: bool
) -> tuple[Structure, str]:
    text, notes = entry.text, entry.notes
    structure = parse_pdb_particles(text, path)
    for atom in (atom for atom in structure.topology.atoms() if atom.element is None):
        if atom.residue.name != _UNIDENTIFIED_RESIDUE:
            raise InputError(
                f"atom {atom.id} ({atom.name}) of {path} has no known element; write its symbol "
                "in columns 77 and 78 of a PDB file, or as the type_symbol of an mmCIF file"
            )
    is_trusted = not repair and (1 in structure.numbers or not has_standard_residues(structure))
    replaced_names = set(entry.parents) if options.replaces_modified_residues else set()
    needs_change = options.list_changes() or replaced_names & {*structure.molecule.residue_names}
    if needs_change or 0 in structure.numbers or not (is_trusted or is_complete(structure)):
        text = _repair_entry(structure, entry, options)
        structure = parse_pdb_particles(text, path)
    if structure.cell is None and not has_standard_residues(structure):
        from cgplugin.preparation.small_molecules import perceive_bond_orders

        structure = perceive_bond_orders(structure)
    return replace(structure, notes=tuple(notes)), text


def _repair_entry(structure: Structure, entry: entries.Entry, options: PreparationOptions) -> str:
    """Return the completed `structure` as PDB text, and append to the notes of `entry`."""
    from cgplugin.preparation import repair
    from cgplugin.preparation.ligands import select_ligands

    notes, cell, positions = entry.notes, structure.cell, structure.positions
    if has_solvent := cell is not None and _is_filled_with_solvent(structure, cell):
        from cgplugin.numerics.unwrap import unwrap_molecules

        positions = unwrap_molecules(positions, cell, structure.molecule.bonds)
    elif cell is not None:
        notes.append("Removed the unit cell, which no solvent fills")
    residues = _select_chains(list_residues(structure, positions), options.chains, notes)
    records = select_first_locations(next(split_pdb_models(entry.text)))
    names = {(line[21], line[22:26].strip(), line[26]): line[17:20].strip() for line in records}
    hydrogen_counts = {}
    for residue in residues:
        key = residue.chain_id, str(residue.number), residue.insertion_code
        repair.assign_variant(residue, names.get(key, ""), keeps_protonation=options.ph is None)
        hydrogen_counts[residue] = int((residue.numbers == 1).sum())
    residues = [part for residue in residues for part in repair.separate_charmm_caps(residue)]
    chains, others = repair.extract_polymers(residues, entry.parents, notes)
    ligands = select_ligands(others, options.keep, has_solvent, notes)
    if not (chains or ligands):
        raise InputError(
            f"{structure.name} has no hydrogens and no standard residue, and a PDB file has no "
            "bond orders; use a SMILES or an SDF file, or `cgplugin prepare` with "
            f"`keep={residues[0].name}=SMILES`"
        )
    links, ph = [], DEFAULT_PH if options.ph is None else options.ph
    if polymers := [residue for chain in chains for residue in chain]:
        links = repair.complete_polymers(chains, ligands, ph, options.caps, notes)
        added_count = sum(int((r.numbers == 1).sum()) for chain in chains for r in chain)
        removed_count = sum(hydrogen_counts.get(residue, 0) for residue in polymers)
        replaced = f", in place of the input's {removed_count:,}" * (removed_count > 0)
        notes.append(f"Added {format_count(added_count, 'hydrogen')} for pH {ph:g}{replaced}")
    chains += repair.group_into_chains(ligands)
    if (atom_count := sum(len(r.atoms) for chain in chains for r in chain)) > MAX_ATOMS:
        raise InputError(
            f"{structure.name} has {atom_count:,} atoms with hydrogens; the limit is {MAX_ATOMS:,}"
        )
    return format_pdb(chains, links, cell if has_solvent else None)


def _is_filled_with_solvent(structure: Structure, cell: np.ndarray) -> bool:
    """Distinguish a simulation box from a crystal's cell, whose solvent is mostly unmodeled."""
    residues = np.array(structure.molecule.residues)
    is_polymer = np.bincount(residues, np.isin(structure.molecule.names, ["CA", "C1'"])) > 0
    return is_liquid(atomic_masses[structure.numbers[~is_polymer[residues]]], cell)


def _select_chains(
    residues: list[Residue], chains: Sequence[str], notes: list[str]
) -> list[Residue]:
    chain_ids = dict.fromkeys(residue.chain_id for residue in residues)
    for chain_id in (chain_id for chain_id in chains if chain_id not in chain_ids):
        raise InputError(f"`chains` has {chain_id!r}; expected IDs among {', '.join(chain_ids)}")
    if chains and (removed := [chain_id for chain_id in chain_ids if chain_id not in chains]):
        notes.append(f"Removed the chains {', '.join(removed)}, with their ligands")
    return [residue for residue in residues if not chains or residue.chain_id in chains]
