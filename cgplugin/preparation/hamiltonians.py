"""The choice of a structure's all-atom parameters, solvent and barostat."""

from collections.abc import Sequence

import openmm
from openmm import app

from cgplugin.chemistry.complexes import check_solute
from cgplugin.chemistry.structure import Structure
from cgplugin.errors import InputError
from cgplugin.io.caps import separate_cap_residues
from cgplugin.molecule import is_liquid
from cgplugin.preparation import systems
from cgplugin.preparation.conditions import has_implicit_solvent
from cgplugin.preparation.system_checks import check_force_terms

_DEFAULT_PRESSURE = 1.0  # bar


def create_hamiltonian(
    structure: Structure,
    files: Sequence[str],
    *,
    temperature: float,
    pressure: float | None,
    flexible: bool,
    vacuum: bool,
) -> systems.Hamiltonian:
    """Create and validate the Hamiltonian of force-field `files`, or of the default parameters.

    The default is Amber, with OpenFF or MMFF94 for molecules that have no Amber template. `files`
    may also be one name, "mmff94" or an OpenFF release such as "openff-2.2.1".

    A structure with a cell gets a barostat at `temperature` (K) and `pressure` (bar; default 1).
    One without a cell needs an implicit solvent among the files, unless `vacuum` is true.
    """
    if structure.cell is None:
        if pressure is not None:
            raise InputError(
                f"`pressure` is {pressure:g} bar, but the structure is not a box of several "
                "molecules; omit `pressure`"
            )
        default_files: Sequence[str] = systems.AMBER_VACUUM if vacuum else systems.AMBER_OBC
    elif is_liquid(structure.molecule.masses, structure.cell):
        default_files = systems.AMBER_TIP3P
    else:  # such as a crystal's cell around a chain and a few waters
        raise InputError(
            "the structure has several molecules in a box that is nearly empty; fill it with "
            "solvent, or keep one molecule, without water or ions"
        )
    if not files:  # Amber's caps are residues, and CHARMM's are part of an amino acid
        structure = separate_cap_residues(structure)
    name = _find_ligand_force_field(files)
    unmatched = _find_unmatched_species(structure, default_files) if name or not files else set()
    if name or unmatched:
        from cgplugin.preparation import ligand_parameters  # loads RDKit and Numba

        if structure.cell is None:
            check_solute(structure.molecule, structure.positions)
        hamiltonian = ligand_parameters.create_ligand_hamiltonian(
            structure, name, unmatched, flexible=flexible, vacuum=vacuum
        )
    else:
        system = _create_checked_system(structure, files or default_files, flexible, vacuum)
        hamiltonian = systems.Hamiltonian(system)
    if structure.cell is not None:
        barostat = openmm.MonteCarloBarostat(pressure or _DEFAULT_PRESSURE, temperature)
        hamiltonian.system.addForce(barostat)
    return hamiltonian


def _find_ligand_force_field(files: Sequence[str]) -> str | None:
    names = [file.lower() for file in files if not file.lower().endswith(".xml")]
    for name in (name for name in names if name == systems.MMFF or name.startswith("openff-")):
        if len(files) > 1:
            raise InputError(f"`force_field` has {name} and other files; expected {name} alone")
        return name
    return None


def _find_unmatched_species(structure: Structure, files: Sequence[str]) -> set[int]:
    """Return the indices of the species that are no biopolymer, and that `files` do not cover.

    Raise for an unmatched residue of a biopolymer, which is more likely incomplete than novel.
    """
    molecule = structure.molecule
    residues = app.ForceField(*files).getUnmatchedResidues(structure.topology)
    atoms = {atom.index: residue for residue in residues for atom in residue.atoms()}
    polymer_atoms, indices = set(systems.list_polymer_atoms(molecule)), set()
    for index, copies in enumerate(molecule.species_atom_indices):
        if unmatched := dict.fromkeys(atoms[atom] for atom in copies[0].tolist() if atom in atoms):
            if not polymer_atoms.isdisjoint(copies[0].tolist()):
                raise systems.create_template_error(files, list(unmatched))
            indices.add(index)
    return indices


def _create_checked_system(
    structure: Structure, files: Sequence[str], flexible: bool, vacuum: bool
) -> openmm.System:
    system = systems.create_system_from_files(structure, files, flexible)
    source = f"the force field {' and '.join(files)}"
    check_force_terms(system, structure.molecule, source)
    if structure.cell is None and not (vacuum or has_implicit_solvent(system)):
        check_solute(structure.molecule, structure.positions)
        raise InputError(
            f"{source} has no implicit solvent and the structure has no box of solvent, so the "
            "molecule would be in vacuum; add a solvent model such as implicit/obc2.xml to "
            "`force_field`, or pass `vacuum=True`"
        )
    return system
