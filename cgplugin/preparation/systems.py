"""Creating, loading and reading the all-atom OpenMM System of a structure."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import openmm
from openmm import app, unit

from cgplugin.chemistry.structure import Structure
from cgplugin.errors import InputError
from cgplugin.io.pdb import set_topology_cell
from cgplugin.molecule import Molecule, sorted_bonds
from cgplugin.numerics import cells
from cgplugin.numerics.graphs import Bond
from cgplugin.preparation.conditions import has_implicit_solvent
from cgplugin.preparation.system_checks import check_coupling_temperatures, check_force_terms
from cgplugin.runtime.files import PathLike, read_text
from cgplugin.units import KJ_PER_MOL, NANOMETER

AMBER_VACUUM = ("amber99sbildn.xml",)
AMBER_OBC = ("amber99sbildn.xml", "amber99_obc.xml")
AMBER_TIP3P = ("amber99sbildn.xml", "tip3p.xml")
MMFF = "mmff94"
_POLYMER_RESIDUES = {*app.PDBFile._standardResidues, "ACE", "NME"} - {"HOH"}
_PME_CUTOFF = 9.0  # Å
_HYDROGEN_MASS = 3.0  # dalton; masses do not change the distribution of positions


@dataclass(frozen=True)
class Hamiltonian:
    """A System, and what its forces do not reveal about it."""

    system: openmm.System
    conditions: dict[str, Any] = field(default_factory=dict)  # entries of a reference's settings
    # The rotatable torsions (T, 4) by species index, for the species whose bond orders are known.
    torsions: dict[int, np.ndarray] = field(default_factory=dict)
    max_timestep: float = np.inf  # fs


def create_system_from_files(
    structure: Structure, files: Sequence[str], flexible: bool = False
) -> openmm.System:
    """Apply the force-field `files` to `structure`, as `apply_force_field` does."""
    if structure.cell is not None:
        get_pme_cutoff(structure.cell)
    try:
        force_field = app.ForceField(*files)
        unmatched = force_field.getUnmatchedResidues(structure.topology)
        if not unmatched:
            return apply_force_field(force_field, structure, flexible)
    except Exception as error:  # OpenMM raises the base class
        names = " and ".join(files)
        raise InputError(f"{names} cannot be used: {error}; check `force_field`") from error
    raise create_template_error(files, unmatched)


def apply_force_field(
    force_field: app.ForceField, structure: Structure, flexible: bool
) -> openmm.System:
    """Return the System of `structure`, with PME in a cell. No barostat is added.

    Bonds to hydrogen are constrained and water is rigid, unless `flexible` is true.
    """
    cell = structure.cell
    return force_field.createSystem(
        set_topology_cell(structure.topology, cell),
        app.NoCutoff if cell is None else app.PME,
        (1.0 if cell is None else get_pme_cutoff(cell) / NANOMETER) * unit.nanometer,
        constraints=None if flexible else app.HBonds,
        rigidWater=not flexible,
    )


def get_pme_cutoff(cell: np.ndarray) -> float:
    """Return the real-space cutoff in Å. Raise if `cell` (3, 3), in Å, is too small for it."""
    cells.check_cutoff(cell, _PME_CUTOFF)
    return _PME_CUTOFF


def create_template_error(files: Sequence[str], unmatched: list[app.Residue]) -> InputError:
    """Return the error for the residues `unmatched`, which have no template in `files`."""
    residues = ", ".join(f"{residue.name} {residue.id}" for residue in unmatched[:8])
    return InputError(
        f"no template in {' and '.join(files)} matches {residues}: a residue is unknown, or lacks "
        "atoms or a cap; correct the structure, or provide parameters with `force_field` or "
        "`system`"
    )


def list_polymer_atoms(molecule: Molecule) -> list[int]:
    """Return the atoms of the standard amino acids, nucleotides and caps."""
    return [atom for atom, name in enumerate(molecule.residue_names) if name in _POLYMER_RESIDUES]


def load_system(structure: Structure, path: PathLike, temperature: float) -> openmm.System:
    """Load the serialized System `path`, and validate it for `structure` at `temperature` (K).

    A System defines its own solvent, which may be none.
    """
    text = read_text(path)
    try:
        system = openmm.XmlSerializer.deserialize(text)
    except (ValueError, openmm.OpenMMException):
        system = None
    if not isinstance(system, openmm.System):
        raise InputError(f"{path} is not an OpenMM System; write one with XmlSerializer.serialize")
    if system.getNumParticles() != len(structure.molecule):
        raise InputError(
            f"the `system` {path} has {system.getNumParticles()} particles; expected one for each "
            f"of the structure's {len(structure.molecule)} atoms"
        )
    check_force_terms(system, structure.molecule, f"the System {path}")
    check_coupling_temperatures(system, temperature, f"the System {path}")
    return system


def check_vacuum(system: openmm.System) -> None:
    """Raise if `system` is periodic or has an implicit solvent."""
    if system.usesPeriodicBoundaryConditions():
        raise InputError(
            "`vacuum=True` contradicts the periodic box; omit it, or keep one molecule"
        )
    if has_implicit_solvent(system):
        raise InputError("`vacuum=True` contradicts the force field's implicit solvent; omit one")


def list_force_field_files(names: Sequence[str]) -> list[Path]:
    """Return the user's files among `names` and all that they include, without OpenMM's own."""
    paths = [Path(name).absolute() for name in names if Path(name).is_file()]
    for path in paths:  # the list grows as includes are found
        for include in ElementTree.parse(path).getroot().findall("Include"):
            candidates = path.parent / include.attrib["file"], Path(include.attrib["file"])
            included = next((file.resolve() for file in candidates if file.is_file()), None)
            if included and included not in paths:
                paths.append(included)
    return paths


def list_constraints(system: openmm.System) -> tuple[Bond, ...]:
    """Return the sorted atom pairs whose distances `system` constrains."""
    count = system.getNumConstraints()
    return sorted_bonds(system.getConstraintParameters(index)[:2] for index in range(count))


def repartition_hydrogen_mass(system: openmm.System, molecule: Molecule) -> float:
    """Move mass from heavy atoms to hydrogens in place, and return a stable time step in fs."""
    bonds = molecule.find_bonds_to_hydrogen()
    for hydrogen, heavy_atom in bonds:
        hydrogen_mass, heavy_mass = (
            system.getParticleMass(atom) / unit.dalton for atom in (hydrogen, heavy_atom)
        )
        transferred_mass = max(0.0, _HYDROGEN_MASS - hydrogen_mass)
        system.setParticleMass(hydrogen, hydrogen_mass + transferred_mass)
        system.setParticleMass(heavy_atom, heavy_mass - transferred_mass)
    return 4.0 if set(sorted_bonds(bonds)) <= set(list_constraints(system)) else 1.0


def extract_frame(state: openmm.State, is_periodic: bool) -> dict[str, np.ndarray]:
    """Return the `positions` (Å), `forces` (eV/Å), `energies` (eV) and any `cells` (Å) of `state`.

    Reading `_value` is twice as fast as converting OpenMM's quantities with `value_in_unit`.
    """
    frame = {
        "positions": (state.getPositions(True)._value * NANOMETER).astype(np.float32),
        "forces": (state.getForces(True)._value * (KJ_PER_MOL / NANOMETER)).astype(np.float32),
        "energies": np.array(state.getPotentialEnergy()._value * KJ_PER_MOL),
    }
    if is_periodic:
        frame["cells"] = state.getPeriodicBoxVectors(True)._value * NANOMETER
    return frame
