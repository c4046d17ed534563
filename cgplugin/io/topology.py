"""Topologies from files of any format, and selections of their atoms."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from ase.data import atomic_masses, chemical_symbols

from cgplugin.cg.mapping import Mapping
from cgplugin.chemistry.bonding import (
    complete_bonds,
    has_placeholder_coordinates,
    infer_bonds,
    remove_chain_breaks,
)
from cgplugin.chemistry.extra_particles import find_extra_particles
from cgplugin.chemistry.structure import Structure
from cgplugin.chemistry.united_atoms import add_implicit_hydrogen_masses
from cgplugin.errors import InputError
from cgplugin.io import topology_readers
from cgplugin.io.bead_topology import read_bead_topology
from cgplugin.io.formats.binary import import_mdanalysis
from cgplugin.io.formats.pdb_models import read_first_model
from cgplugin.io.formats.text import open_lines
from cgplugin.io.pdb import create_atom_topology, read_pdb_particles
from cgplugin.io.trajectory_reader import FORMATS, identify_format
from cgplugin.molecule import Molecule, sorted_bonds
from cgplugin.numerics.graphs import Bond, find_components
from cgplugin.runtime.files import PathLike, get_format_suffix

_TRAJECTORY_READERS = {
    "ASE": topology_readers.read_ase_topology,
    "LAMMPS": topology_readers.read_lammps_dump_topology,
    "NumPy": topology_readers.read_npz_topology,
    "MDTraj": topology_readers.read_mdtraj_topology,
}
_HDF5_SUFFIXES = (".h5", ".hdf5")
_MAX_MASS_ROUNDING = 0.1  # Da


def read_topology(path: PathLike) -> Structure:
    """Read every particle of a topology file, or of a trajectory that identifies its particles.

    The bonds may be incomplete and the positions empty, depending on the format.
    """
    path = Path(path)
    if not path.is_file():
        raise InputError(f"there is no file {path}; expected a topology, such as a PDB or TPR file")
    if not path.stat().st_size:
        raise InputError(f"{path} is empty")
    if beads := read_bead_topology(path):
        return beads
    reader, suffix = _select_reader(path), get_format_suffix(path)
    if reader is read_pdb_particles:
        return replace(reader(path), has_all_bonds=False, topology=None)
    try:
        with warnings.catch_warnings(action="ignore"):  # about attributes that a format lacks
            return reader(path)
    except InputError as error:
        if str(error):
            raise
        raise InputError(f"{path} is truncated within its first frame") from None
    except Exception as error:  # the readers raise arbitrary exception types
        cause = " ".join(str(error).rpartition("Error: ")[2].split())[:120]
        raise InputError(f"{path} cannot be read as a {suffix} file ({cause})") from error


def _is_trajectory(path: Path) -> bool:
    suffix = get_format_suffix(path)
    return FORMATS.get(suffix, "PDB") != "PDB" or suffix in _HDF5_SUFFIXES


def _select_reader(path: Path) -> Callable[[Path], Structure]:
    if not _is_trajectory(path):
        is_pdb = topology_readers.get_mdanalysis_format(path) is None
        return read_pdb_particles if is_pdb else topology_readers.read_with_mdanalysis
    reader = _TRAJECTORY_READERS.get(identify_format(path))
    if reader is None or get_format_suffix(path) == ".npy":
        raise InputError(
            f"{path} does not identify its atoms; put a topology before it: .pdb "
            + " ".join(topology_readers.MDANALYSIS_FORMATS)
        )
    return reader


def read_structure(path: PathLike, select: str | None = None) -> Structure:
    """Read the atoms of the selection `select` from a topology with positions, with all bonds."""
    system, path = read_topology(path), Path(path)
    if not len(system.positions):
        raise InputError(f"{path} has no positions; expected a PDB, GRO or XYZ file")
    indices = select_atoms(system, select)
    positions, cell = system.positions[indices], system.cell
    if cell is not None and not _is_trajectory(path):
        # A PDB file's cell has no meaning for one unwrapped molecule, and may be too small for it.
        with suppress(InputError):
            isolated = extract_molecule(system, indices, positions, None)
            cell = None if len(find_components(len(isolated), isolated.bonds)) == 1 else cell
    molecule = extract_molecule(system, indices, positions, cell)
    topology = create_atom_topology(molecule)
    return Structure.from_molecule(molecule, positions, path, cell=cell, topology=topology)


def select_atoms(system: Structure, select: str | None) -> np.ndarray:
    """Return the indices of the MDAnalysis selection `select`, or all, without extra particles.

    Those are virtual sites, whose forces engines distribute to atoms, and Drude particles and dummy
    masses, whose forces `FrameStream` adds to their parent atoms.
    """
    indices = np.arange(len(system))
    if select is not None:
        try:
            with warnings.catch_warnings(action="ignore"):
                indices = _create_selection_universe(system).select_atoms(select).indices
        except Exception as error:  # the selection parser raises arbitrary exception types
            raise InputError(
                f"`select` {select!r} is not understood ({error}); expected MDAnalysis syntax, "
                "such as 'protein' or 'not resname SOL'"
            ) from error
    indices = indices[~find_extra_particles(system.molecule)[indices]]
    if not len(indices):
        raise InputError(f"`select` {select!r} matches no atom of {system.name}")
    return indices


def extract_molecule(
    system: Structure, indices: np.ndarray, positions: np.ndarray, cell: np.ndarray | None
) -> Molecule:
    """Return the atoms `indices` with all their bonds, given their `positions` in one frame.

    Atoms that are connected through unselected atoms are bonded, as the beads of a mapping are.
    """
    molecule = system.molecule.subset(indices.tolist())
    if molecule.explicit_masses and all(molecule.numbers) and 1 in molecule.numbers:
        deviations = molecule.masses - atomic_masses[list(molecule.numbers)]
        if np.abs(deviations).max() < _MAX_MASS_ROUNDING:  # neither united atoms nor isotopes
            molecule = replace(molecule, explicit_masses=())
    indirect_bonds = _find_indirect_bonds(system, indices, cell)
    molecule = complete_bonds(molecule, positions, cell, system.has_all_bonds, indirect_bonds)
    has_masses = system.molecule.explicit_masses or not all(molecule.numbers)
    if has_masses or not system.source or _is_trajectory(system.source):
        return molecule
    residues, is_omitted = np.array(system.molecule.residues), system.numbers > 0
    is_omitted[indices] = False
    is_complete = ~np.isin(residues[indices], residues[is_omitted])
    return add_implicit_hydrogen_masses(molecule, is_complete, positions, cell)


def _find_indirect_bonds(
    system: Structure, indices: np.ndarray, cell: np.ndarray | None
) -> set[Bond]:
    """Return the bonds through unselected atoms, as pairs of indices into `indices`."""
    if len(indices) == len(system):
        return set()
    molecule, bonds, numbers = system.molecule, system.bonds.T, system.numbers
    is_selected, is_atom = np.zeros(len(system), bool), ~find_extra_particles(molecule)
    is_selected[indices] = True
    if not system.has_all_bonds and len(system.positions):
        # Neither a hydrogen nor a water or an ion lies between two atoms of a chain.
        residues = np.array(molecule.residues)
        is_chain = (np.bincount(residues, numbers > 1) > 1)[residues] & is_atom
        if (is_chain & ~is_selected & (numbers > 1)).any():
            cell = None if cell is None else cell if system.cell is None else system.cell
            bonds = remove_chain_breaks(molecule, bonds, system.positions, cell)
            if not has_placeholder_coordinates(system.positions[is_chain]):
                inferred = infer_bonds(numbers * is_chain, residues, system.positions, cell)
                bonds = np.vstack([bonds, inferred])
    bonds = bonds[is_atom[bonds].all(1)]
    is_internal = is_selected[bonds].all(1)
    if not (is_selected[bonds].any(1) & ~is_internal & (numbers[bonds] != 1).any(1)).any():
        return set()
    external = replace(molecule, bonds=sorted_bonds(bonds[~is_internal].tolist()))
    return set(Mapping(external, tuple((i,) for i in indices.tolist()), ("",) * len(indices)).bonds)


def _create_selection_universe(system: Structure) -> Any:
    """Return the file's universe, whose names a PDB reader has not replaced, if it has one."""
    molecule, path = system.molecule, system.source
    symbols = [chemical_symbols[number] for number in molecule.numbers]
    if path and not _is_trajectory(path) and _has_same_atoms(system, path):
        universe = topology_readers.open_universe(path)[0]
        universe.add_TopologyAttr("elements", symbols)
        return universe
    first_atoms = np.unique(molecule.residues, return_index=True)[1]
    chain_ids = np.array(molecule.chain_ids or [""] * len(molecule))
    segments, segment_indices = np.unique(chain_ids[first_atoms], return_inverse=True)
    universe = import_mdanalysis().Universe.empty(
        len(molecule),
        len(first_atoms),
        len(segments),
        atom_resindex=molecule.residues,
        residue_segindex=segment_indices,
        trajectory=bool(len(system.positions)),
    )
    residue_numbers = np.array(molecule.residue_numbers or np.add(molecule.residues, 1))
    for attribute, values in {
        "names": molecule.names,
        "types": [n.removeprefix("T") if n[1:].isdigit() else n for n in molecule.names],
        "elements": symbols,
        "masses": molecule.masses,
        "chainIDs": chain_ids,
        "segids": segments,
        "resnames": np.array(molecule.residue_names)[first_atoms],
        "resids": residue_numbers[first_atoms],
        "resnums": residue_numbers[first_atoms],
    }.items():
        universe.add_TopologyAttr(attribute, values)
    if len(system.positions):
        universe.atoms.positions = system.positions
    return universe


def _has_same_atoms(system: Structure, path: Path) -> bool:
    """Return whether `path` has the atoms of `system`, which preparation may have changed."""
    if system.topology is None:
        return system.explicit_molecule is not None
    with suppress(InputError, ValueError), open_lines(path) as (lines, _):
        positions = read_first_model(lines)[0].parse_positions()
        return positions.shape == system.positions.shape and np.allclose(
            positions, system.positions
        )
    return False
