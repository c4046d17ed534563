"""Reading a library of small molecules from a file, database or list, skipping invalid records."""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched, chain
from pathlib import Path

import joblib
import numpy as np
from ase import Atoms
from rdkit import Chem

from cgplugin.chemistry import valence
from cgplugin.chemistry.inputs import MoleculeLike, check_elements, parse_smiles, to_structure
from cgplugin.chemistry.records import Record, read_records
from cgplugin.chemistry.stereo import CHOICE_NOTE_PREFIX
from cgplugin.chemistry.structure import Structure, touching_pairs
from cgplugin.errors import InputError
from cgplugin.io import databases
from cgplugin.io.qm9 import qm9_molecules
from cgplugin.moinn.molecules import Molecules
from cgplugin.runtime.files import PathLike
from cgplugin.runtime.memory import check_memory
from cgplugin.runtime.progress import Progress, ignore_progress
from cgplugin.runtime.workers import create_process_pool
from cgplugin.units import parse_unit_factor

type Source = PathLike | Sequence[MoleculeLike]  # a file, "qm9", a SMILES, or molecules
_CHUNK_SIZE = 100  # records
_MAX_NAMED_STEREOISOMERS = 10
_BYTES_PER_ENTRY = 1_000  # a lower bound, for a small molecule
_MAX_SERIAL_SMILES_COUNT = 100  # more conformers than this repay starting a process pool


@dataclass
class Library:
    """The molecules of a source. To save memory, the entries have no fragments assigned."""

    entries: list[Structure] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)  # one message per skipped record
    notes: Counter[str] = field(default_factory=Counter)  # the number of molecules per note

    def __len__(self) -> int:
        return len(self.entries)

    def molecules(self) -> Molecules:
        """Return the atomic numbers, positions and bonds of all entries as input for MoINN."""
        rows = ((entry.numbers, entry.positions, entry.bonds) for entry in self.entries)
        return Molecules(*zip(*rows, strict=True))


@dataclass(frozen=True)
class Energy:
    """The name of the energy property in a file, and its unit if the file specifies none."""

    name: str = "energy"
    unit: str | None = None


@dataclass(frozen=True)
class ParsedRecord(Record):
    """A record from a database or a list, which needs no parsing."""

    molecule: MoleculeLike = ""

    def parse(self) -> MoleculeLike:
        """Return the molecule."""
        return self.molecule


def get_source_name(source: Source) -> str:
    """Return the text that identifies `source` in messages."""
    return str(source) if isinstance(source, str | os.PathLike) else "the list"


def open_source(source: Source) -> tuple[int, Iterator[Record]]:
    """Return the number of records in `source`, and an iterator over them."""
    molecules: Iterable[MoleculeLike]
    if not isinstance(source, str | os.PathLike):
        count, molecules = len(source), source
    elif str(source).lower() == "qm9" and not Path(source).is_file():
        count, molecules = qm9_molecules()
    elif (path := Path(source)).suffix.lower() in databases.SUFFIXES:
        if not path.is_file():
            raise InputError(f"there is no file {path}")
        count, molecules = databases.read_database(path)
    else:
        records = read_records(source)
        return len(records), iter(records)
    if not count:
        raise InputError(f"{get_source_name(source)} contains no molecule")
    return count, (
        ParsedRecord(number, _get_molecule_name(molecule), "", parse_smiles, molecule)
        for number, molecule in enumerate(molecules, 1)
    )


def _get_molecule_name(molecule: MoleculeLike) -> str:
    if isinstance(molecule, Atoms):
        return str(molecule.info.get("name", "")) or molecule.get_chemical_formula()
    if isinstance(molecule, Chem.Mol):
        return molecule.GetPropsAsDict(True).get("_Name") or Chem.MolToSmiles(molecule)
    if isinstance(molecule, str):
        return molecule.strip().partition(" ")[2] or molecule
    return getattr(molecule, "name", "")


def read_library(
    source: Source,
    *,
    elements: Collection[int] = range(1, 119),
    energy: Energy | None = None,
    sample: int | None = None,
    seed: int = 0,
    check_count: Callable[[int], None] | None = None,
    progress: Progress = ignore_progress,
) -> Library:
    """Read the molecules of `source`, skipping those that are invalid or have other `elements`.

    With `energy`, each entry has that property in eV. `sample` reads that many random records.
    `check_count` is called with the number of records before any is parsed.
    """
    if energy and energy.unit:
        parse_unit_factor(energy.unit)
    count, records = open_source(source)
    if check_count:
        check_count(count)
    if sample is not None:
        if not 1 <= sample <= count:
            raise InputError(
                f"a sample of {sample:,} was requested, but `sample` must be 1 to {count:,}, the "
                f"number of records in {get_source_name(source)}"
            )
        indices = set(np.random.default_rng(seed).choice(count, sample, replace=False).tolist())
        count, records = sample, (record for record in records if record.number - 1 in indices)
    check_memory(_BYTES_PER_ENTRY * count, f"reading {count:,} molecules", "use fewer molecules")
    first = next(records)
    is_smiles = first.parser is parse_smiles and isinstance(getattr(first, "molecule", ""), str)
    max_workers = count if is_smiles and count > _MAX_SERIAL_SMILES_COUNT else 1
    chunks = batched(chain([first], records), _CHUNK_SIZE)
    jobs = (joblib.delayed(_read_chunk)(chunk, elements, energy) for chunk in chunks)
    library = Library()
    for part in create_process_pool(max_workers, "generator")(jobs):
        library.entries += part.entries
        library.failures += part.failures
        library.notes += part.notes
        progress("Reading", len(library) + len(library.failures), count)
    if not library.entries:
        raise InputError(library.failures[0] + f"; all {count:,} records failed" * (count > 1))
    choices = [note for note in library.notes if note.startswith(CHOICE_NOTE_PREFIX)]
    for note in choices[_MAX_NAMED_STEREOISOMERS:]:
        library.notes["chose other stereoisomers"] += library.notes.pop(note)
    return library


def _read_chunk(
    records: Sequence[Record], elements: Collection[int], energy: Energy | None
) -> Library:
    part = Library()
    for record in records:
        try:
            molecule = record.parse()
            value = _read_energy(molecule, record.text, energy) if energy else None
            if isinstance(molecule, Atoms) and not _may_be_incomplete(molecule):
                check_geometry(molecule, elements)  # radicals and ions of any charge are accepted
                numbers, positions = molecule.numbers, molecule.positions
                bonds = touching_pairs(numbers, positions)
                charge, lewis = molecule.info.get("charge"), None
            else:
                structure = to_structure(molecule, elements=elements)
                numbers, positions, bonds = structure.numbers, structure.positions, structure.bonds
                charge, lewis = structure.charge, structure.lewis and structure.lewis.ToBinary()
                part.notes.update(structure.notes)
            entry = Structure(
                record.name,
                numbers,
                positions,
                bonds.copy("K"),  # a view would keep a second array object in memory
                lewis=lewis,
                number=record.number,
                specified_charge=charge,
                energy=value,
            )
            part.entries.append(entry)
        except (ValueError, RuntimeError) as error:  # InputError, and RDKit's exceptions
            part.failures.append(record.format_failure(error))
    return part


def check_geometry(atoms: Atoms, elements: Collection[int]) -> None:
    """Raise `InputError` if `atoms` are periodic or have an atomic number outside `elements`."""
    check_elements(atoms.numbers, elements)
    if atoms.pbc.any():
        raise InputError("the atoms are periodic; expected unwrapped molecules with pbc=False")


def _may_be_incomplete(atoms: Atoms) -> bool:
    """Return whether `atoms` may be a 2D drawing or lack hydrogens, as `to_structure` decides."""
    return not atoms.pbc.any() and (1 not in atoms.numbers or valence.is_flat(atoms.positions))


def _read_energy(molecule: MoleculeLike, text: str, energy: Energy) -> float:
    """Return the energy in eV from the properties of `molecule`, or else from its `text`."""
    name, unit, value = re.escape(energy.name), energy.unit, None
    if isinstance(molecule, Atoms):
        value = {**getattr(molecule.calc, "results", {}), **molecule.info}.get(energy.name)
        units = molecule.info.get("units")
        file_unit = units.get(energy.name) if isinstance(units, dict) else None
        unit = unit or file_unit or ("eV" if energy.name == "energy" else None)  # ASE's convention
    if match := re.search(rf"(?m)^>.*<{name}>.*\n(.*)|(?<!\S){name}=(\S+)", text):
        value = match[1] or match[2] if value is None else value
    if value is None:
        raise InputError(f"the record has no property {energy.name!r}; set `energy` to its name")
    if unit is None:
        raise InputError(f"the property {energy.name!r} has no stated unit; set `energy_unit`")
    values = np.ravel(np.asarray(value, float))
    if values.size != 1 or not np.isfinite(values[0]):
        raise InputError(f"the property {energy.name!r} must be one finite number, got {value}")
    return float(values[0]) * (parse_unit_factor(unit) if isinstance(unit, str) else unit)
