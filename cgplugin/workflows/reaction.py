"""Compute a reaction coordinate from the frames of a trajectory, and write its tables and plot."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols
from rdkit import Chem

from cgplugin.chemistry.records import Record
from cgplugin.chemistry.structure import touching_pairs
from cgplugin.errors import InputError
from cgplugin.io.csv_writer import write_csv
from cgplugin.io.libraries import Source, check_geometry, get_source_name, open_source
from cgplugin.moinn.model import MoINN
from cgplugin.moinn.reaction import Reaction, follow
from cgplugin.reports.html import save_figure
from cgplugin.reports.moieties.plots import plot_reaction_path
from cgplugin.runtime.files import PathLike
from cgplugin.runtime.progress import Progress, ignore_progress
from cgplugin.workflows.library_outputs import list_input_files, lock_results

_PRODUCTS = ("coordinate.csv", "types.csv", "skipped.csv", "coordinate.png")


@dataclass(frozen=True)
class ReactionCoordinateResult(Reaction):
    """A `Reaction`, with the records of the source that it used and skipped."""

    frame_numbers: list[int]  # the record number of each frame, counted from 1
    failures: list[str]  # the error of each skipped record


def reaction_coordinate(
    source: Source,
    output_directory: PathLike | None = None,
    *,
    model: MoINN | PathLike = "moinn",
    overwrite: bool = False,
    progress: Progress = ignore_progress,
) -> ReactionCoordinateResult:
    """Return the reaction coordinate of the trajectory whose frames are the records of `source`.

    Unreadable frames are skipped. An `output_directory` receives the CSV tables and a plot.
    """
    inputs = list_input_files(source, model)
    with lock_results(output_directory, _PRODUCTS, inputs, overwrite) as directory:
        model = MoINN.load(model)
        numbers, frames, failures = _read_frames(source, model, progress)
        positions = np.array(list(frames.values()))
        reaction = follow(model, numbers, positions, progress)
        result = ReactionCoordinateResult(
            reaction.types, reaction.coordinate, reaction.adjacency, list(frames), failures
        )
        if directory:
            _write_results(result, numbers, positions, directory)
    return result


def _read_frames(
    source: Source, model: MoINN, progress: Progress
) -> tuple[np.ndarray, dict[int, np.ndarray], list[str]]:
    """Return the atomic numbers, the positions by record number, and the parse errors."""
    record_count, records = open_source(source)
    numbers, failures = np.empty(0, int), []
    frames: dict[int, np.ndarray] = {}
    for record in records:
        progress("Reading", record.number, record_count)
        try:
            atoms = _parse_frame(record, model)
        except (ValueError, RuntimeError) as error:  # InputError, and RDKit's errors
            failures.append(record.format_failure(error))
            continue
        if frames and not np.array_equal(atoms.numbers, numbers):
            raise InputError(
                f"frame {record.number} of {get_source_name(source)} has the atoms "
                f"{atoms.symbols}; expected {Atoms(numbers).symbols}, in this order, as in the "
                "previous frames"
            )
        numbers, frames[record.number] = atoms.numbers, atoms.positions
    if len(frames) < 2 and failures:
        raise InputError(f"{failures[0]}; fewer than 2 frames remain")
    return numbers, frames, failures


def _parse_frame(record: Record, model: MoINN) -> Atoms:
    """Valences are not checked, since bonds are partly formed along a reaction path."""
    molecule = record.parse()
    if isinstance(molecule, Chem.Mol) and molecule.GetNumConformers():
        numbers = [atom.GetAtomicNum() for atom in molecule.GetAtoms()]
        if 1 in numbers or molecule.GetNumAtoms(onlyExplicit=False) == len(numbers):
            molecule = Atoms(numbers, molecule.GetConformer().GetPositions())
    if not isinstance(molecule, Atoms):
        raise InputError("the frame lacks coordinates; expected them for all atoms, hydrogens too")
    check_geometry(molecule, model.elements)
    touching_pairs(molecule.numbers, molecule.positions)  # raises if atoms overlap
    return molecule


def _write_results(
    result: ReactionCoordinateResult, numbers: np.ndarray, positions: np.ndarray, directory: Path
) -> None:
    coordinate_path, types_path, skipped_path, plot_path = (directory / p for p in _PRODUCTS)
    frames = result.frame_numbers
    columns = frames, result.coordinate.values.tolist(), result.adjacency.values.tolist()
    write_csv(coordinate_path, ["frame", "moinn", "adjacency"], zip(*columns, strict=True))
    header = ["frame", *(f"{chemical_symbols[z]}_{atom}" for atom, z in enumerate(numbers))]
    write_csv(types_path, header, np.column_stack([frames, result.types]).tolist())
    write_csv(skipped_path, ["reason"], zip(result.failures))
    save_figure(plot_reaction_path(result, numbers, positions, frames), plot_path)
