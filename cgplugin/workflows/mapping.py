"""The `map` workflow: from all-atom trajectories to a data set of beads and its mapping file."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

import numpy as np

from cgplugin import modelfile
from cgplugin.cg.dataset import Dataset
from cgplugin.cg.mapping import Mapping
from cgplugin.chemistry.complexes import check_solute
from cgplugin.errors import InputError, OutputExistsError
from cgplugin.io.beads import format_beads, is_edited, write_beads
from cgplugin.io.stream import FrameStream
from cgplugin.io.topology import read_topology, select_atoms
from cgplugin.io.trajectory_reader import TrajectoryReader, open_trajectory_reader
from cgplugin.molecule import Molecule
from cgplugin.numerics.geometry import compute_distances
from cgplugin.preparation.system_checks import BondMonitor
from cgplugin.runtime.files import PathLike, read_text
from cgplugin.runtime.outputs import reserve_files
from cgplugin.runtime.progress import Progress, ignore_progress
from cgplugin.training.priors.force_scale import check_force_scale
from cgplugin.workflows.beads import (
    MappingChoice,
    check_bead_count,
    check_mapping_choice,
    choose_mapping,
    compute_optional_charges,
    locate_mapping_choice,
)
from cgplugin.workflows.conditions import SpecifiedConditions, infer_ionic_strength
from cgplugin.workflows.projection import MIN_TEMPERATURE_FRAMES, SampledStream, project_stream


def list_mapping_outputs(data: Path, beads: MappingChoice) -> list[Path]:
    """Return the mapping file to write beside `data`, or nothing if that file is `beads` itself."""
    path, source = data.with_suffix(".beads.txt"), locate_mapping_choice(beads)
    return [] if path.exists() and source and source.exists() and path.samefile(source) else [path]


def map_trajectories(
    topology: PathLike,
    trajectories: Sequence[PathLike],
    output: PathLike,
    *,
    beads: MappingChoice = "moinn",
    select: str | None = None,
    units: str | None = None,
    forces: Sequence[PathLike] = (),
    temperature: float | None = None,
    pressure: float | None = None,
    ionic_strength: float | None = None,
    timestep: float | None = None,
    ignore_forces: bool = False,
    electrostatics: bool = False,
    charge: int | None = None,
    overwrite: bool = False,
    progress: Progress = ignore_progress,
) -> Dataset:
    """Write the data set to `output`, and the mapping as text beside it. Return the data set.

    `select` is an MDAnalysis selection. `units`, such as "nm,kJ/mol" or "real", are for files that
    specify none, and `forces` are .npy files, one per trajectory. `electrostatics` adds the beads'
    charges, for a molecule with the total `charge`.

    `temperature` (K), `pressure` (bar) and `ionic_strength` (mol/L) are the conditions of the run,
    and must agree with any that the files determine. `timestep` (fs) aligns the forces of an AMBER
    run without constraints. `ignore_forces` maps only the positions.
    """
    output, conditions = Path(output), SpecifiedConditions(temperature, pressure, ionic_strength)
    if forces and len(forces) != len(trajectories):
        raise InputError(
            f"`forces` must have one file for each of the {len(trajectories)} trajectories, "
            f"got {len(forces)}"
        )
    mapping_paths = list_mapping_outputs(output, beads)
    inputs = [topology, *trajectories, *forces, locate_mapping_choice(beads)]
    with reserve_files([output, *mapping_paths], inputs=inputs, overwrite=overwrite):
        system = read_topology(topology)
        check_mapping_choice(beads, system.molecule, topology)
        atoms = select_atoms(system, select)
        readers = [
            open_trajectory_reader(path, units, npy, timestep=timestep, ignore_forces=ignore_forces)
            for path, npy in zip_longest(trajectories, forces)
        ]
        _reject_broken_bonds(system.molecule, readers)
        source = SampledStream(FrameStream(system, readers, atoms))
        conditions.resolve_temperature(source.stream.temperatures)  # fails before the long steps

        mapping = choose_mapping(source.molecule, beads, source.frames, atoms)
        check_bead_count(mapping)
        for path in mapping_paths:
            _reject_edited_mapping(path, mapping, atoms)
        # The energy of an omitted solvent would dominate that of the solute.
        energies = "energies" if source.cell is None and not select else None
        extra_array = "cells" if _needs_cell(mapping, source) else energies
        data = replace(
            _create_empty_dataset(mapping, source, conditions),
            charges=compute_optional_charges(mapping, source.frames, electrostatics, charge),
            source_path=output.resolve(),
        )
        if electrostatics:
            data = replace(data, permittivity=conditions.resolve_value("permittivity", readers))

        with tempfile.TemporaryDirectory(prefix=f".{output.name}.", dir=output.parent) as directory:
            data = project_stream(data, source, extra_array, Path(directory), progress)
            data = replace(
                data,
                temperature=conditions.resolve_temperature(source.stream.temperatures),
                notes=(*source.stream.notes, *data.notes),
            )
            if temperature is not None and len(data) >= MIN_TEMPERATURE_FRAMES:
                check_force_scale(data)
            memory_maps: dict = modelfile.stream_contents(output, data.to_stored())
            data = replace(data, **memory_maps)
        for path in mapping_paths:
            write_beads(path, mapping, atoms)
    progress("Mapping", 1, 1, f"{len(mapping):,} beads")
    return data


def _create_empty_dataset(
    mapping: Mapping, source: SampledStream, conditions: SpecifiedConditions
) -> Dataset:
    """Return a data set without frames, with the resolved pressure and ionic strength."""
    stream, readers = source.stream, source.stream.readers
    pressure = conditions.resolve_value("pressure", readers)
    ionic_strength = conditions.resolve_value("ionic_strength", readers)
    if all(r.reference is None or r.reference.ionic_strength is None for r in readers):
        mapped_atoms = stream.atom_indices[list(mapping.atom_to_bead)]
        ionic_strength = infer_ionic_strength(
            stream.system.molecule, mapped_atoms, source.cell, ionic_strength
        )
    arrays = source.frames[:0], None, None, np.ones(0)
    return Dataset(mapping, 0.0, *arrays, pressure=pressure, ionic_strength=ionic_strength)


def _reject_broken_bonds(molecule: Molecule, readers: Sequence[TrajectoryReader]) -> None:
    """Raise if a bond dissociates in a reference without constraints, as a calculator's can."""
    references = [r.reference for r in readers if r.reference and not r.reference.constraints]
    for reference in (r for r in references if r.numbers == molecule.numbers):
        monitor = BondMonitor.from_molecule(molecule)
        for chunk in reference.read_chunks():
            for positions, cell in zip_longest(chunk["positions"], chunk.get("cells", ())):
                monitor.check_frame(positions, cell)


def _reject_edited_mapping(path: Path, mapping: Mapping, atoms: np.ndarray) -> None:
    """Raise if writing `mapping` to `path` would discard text that a user wrote."""
    if path.exists() and is_edited(path) and read_text(path) != format_beads(mapping, atoms):
        raise OutputExistsError(
            f"{path} may hold your edits, so `overwrite=True` does not replace it; pass it as "
            "`beads`, or move or delete it"
        )


def _needs_cell(mapping: Mapping, source: SampledStream) -> bool:
    """Return whether the data set needs cells. A complex loses them once it is whole."""
    molecule, cell = mapping.molecule, source.cell
    if cell is not None and molecule.bonds:
        lengths = compute_distances(source.frames[0], np.array(molecule.bonds))
        if lengths.max() > np.linalg.norm(cell, axis=1).min() / 2 > 0:
            raise InputError("a molecule is bonded to its periodic image, and cannot be unwrapped")
    if mapping.molecule_count == 1:
        return False
    if cell is None:
        check_solute(molecule, source.frames[0])
        return False
    if not cell.any(axis=1).all():
        raise InputError(
            f"the box must be periodic in 3 directions for training, got {cell.any(axis=1).sum()}"
        )
    return True
