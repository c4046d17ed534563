"""Hamiltonians of molecules without Amber templates: OpenFF where installed, or else MMFF94."""

from importlib.util import find_spec

import numpy as np
import openmm
from ase.data import vdw_radii
from openmm import app
from openmm.app.internal.customgbforces import GBSAOBC2Force
from rdkit import Chem

from cgplugin.chemistry.lewis import build_lewis_structure
from cgplugin.chemistry.stereo import assign_stereo
from cgplugin.chemistry.structure import Structure, assemble_structure, format_hill_formula
from cgplugin.errors import InputError
from cgplugin.preparation import systems
from cgplugin.preparation.mmff import system as mmff
from cgplugin.preparation.mmff.kernels import SOLVENT_PERMITTIVITY
from cgplugin.preparation.mmff.parameters import MMFFParameters
from cgplugin.preparation.system_checks import check_force_terms
from cgplugin.units import NANOMETER

_DEFAULT_OPENFF = "openff-2.2.1"
_MAX_MMFF_ATOMS = 1000  # without a cell, where all pairs interact
_OPENFF_HINT = "install openmmforcefields from conda-forge"
_ROTATABLE_BOND = Chem.MolFromSmarts("[!D1;!$(*#*);!$([D2](=*)=*)]-!@[!D1;!$(*#*);!$([D2](=*)=*)]")
_AMIDE_BOND = Chem.MolFromSmarts("[NX3]-!@[$([CX3]=[O,S])]")
_ACID_TORSION = Chem.MolFromSmarts("O=[CX3]-[OX2]-[#1]")
# An anharmonic bond resonates with a time step of a quarter of its period, as a carbonyl group does
# with 4 fs. These limits in fs keep over five steps per period, and divide 100 fs.
_MAX_TIMESTEPS = {"*=,:*": 3.125, "[$(*#*),$([D2](=*)=*)]": 2.5}


def create_ligand_hamiltonian(
    structure: Structure, name: str | None, unmatched: set[int], *, flexible: bool, vacuum: bool
) -> systems.Hamiltonian:
    """Parameterize `structure` with the force field `name`: "mmff94" or an OpenFF release.

    `unmatched` has the indices of the species that Amber's templates do not cover. OpenFF applies
    to those, and MMFF94 to all species. A structure without a cell gets OBC implicit solvent,
    unless `vacuum` is true, and one with a cell gets PME and no barostat.
    """
    has_openff = all(map(find_spec, ("openmmforcefields", "openff", "openff.toolkit")))
    name = name or (_DEFAULT_OPENFF if has_openff else systems.MMFF)
    if name == systems.MMFF:
        _check_mmff_input(structure)
    elif not has_openff:
        raise InputError(f"`force_field` is {name}, which is not installed; {_OPENFF_HINT}")
    molecule, cell = structure.molecule, structure.cell
    species = molecule.species_atom_indices
    indices = range(len(species)) if name == systems.MMFF else sorted(unmatched)
    ligands = {index: _build_rdkit_molecule(structure, species[index][0]) for index in indices}
    obc = None if vacuum or cell is not None else _list_obc_parameters(structure)
    if name != systems.MMFF:
        system = _create_openff_system(structure, name, list(ligands.values()), obc, flexible)
    else:
        parameters = MMFFParameters.from_species([(ligands[i], species[i]) for i in indices])
        if cell is None:
            system = mmff.create_isolated_system(molecule, parameters, obc, flexible)
        else:
            cutoff = systems.get_pme_cutoff(cell)
            system = mmff.create_periodic_system(molecule, parameters, cell, cutoff, flexible)
    label = "MMFF94" if name == systems.MMFF else name
    if systems.list_polymer_atoms(molecule):
        label += " and Amber ff99SB-ILDN"
    if cell is not None:
        conditions: dict = {"parameters": f"{label} with PME; any water is TIP3P"}
    else:
        conditions = {
            "parameters": f"{label} {'in vacuum' if vacuum else 'with OBC implicit solvent'}",
            "ionic_strength": 0.0,
            "permittivity": 1.0 if vacuum else SOLVENT_PERMITTIVITY,
        }
    timesteps = (
        timestep
        for smarts, timestep in _MAX_TIMESTEPS.items()
        for ligand in ligands.values()
        if ligand.HasSubstructMatch(Chem.MolFromSmarts(smarts))
    )
    torsions = {index: find_rotatable_torsions(ligand) for index, ligand in ligands.items()}
    return systems.Hamiltonian(system, conditions, torsions, min(timesteps, default=np.inf))


def find_rotatable_torsions(molecule: Chem.Mol) -> np.ndarray:
    """Return one torsion (T, 4) per acyclic single bond that moves heavy atoms, or an acid's H.

    Conjugated bonds are included, such as those of esters and aryl groups. Amide bonds are not,
    since the bias is too weak for their barrier, nor are bonds at linear atoms.
    """

    def list_matches(pattern: Chem.Mol) -> list[tuple[int, ...]]:
        return list(molecule.GetSubstructMatches(pattern, maxMatches=8 * molecule.GetNumAtoms()))

    def list_heavy_neighbors(atom: int, excluded: int) -> list[int]:
        neighbors = molecule.GetAtomWithIdx(atom).GetNeighbors()
        return sorted({a.GetIdx() for a in neighbors if a.GetAtomicNum() > 1} - {excluded})

    amides, torsions = set(map(frozenset, list_matches(_AMIDE_BOND))), list_matches(_ACID_TORSION)
    for j, k in map(sorted, list_matches(_ROTATABLE_BOND)):
        before, after = list_heavy_neighbors(j, k), list_heavy_neighbors(k, j)
        if before and after and {j, k} not in amides:
            torsions.append((before[0], j, k, after[0]))
    return np.array(sorted(torsions, key=lambda atoms: atoms[1:3]), int).reshape(-1, 4)


def _check_mmff_input(structure: Structure) -> None:
    molecule = structure.molecule
    for atom in systems.list_polymer_atoms(molecule)[:1]:
        raise InputError(
            f"MMFF94 cannot be combined with Amber's parameters, which "
            f"{molecule.format_atom_label(atom)} needs; remove the ligands, provide parameters "
            f"with `force_field` or `system`, or {_OPENFF_HINT}"
        )
    if structure.cell is None and len(molecule) > _MAX_MMFF_ATOMS:
        raise InputError(
            f"the structure has {len(molecule):,} atoms; the limit of MMFF94 without a box is "
            f"{_MAX_MMFF_ATOMS:,}"
        )


def _build_rdkit_molecule(structure: Structure, atoms: np.ndarray) -> Chem.Mol:
    """Return the molecule of `atoms`, with the input's bond orders or else with perceived ones."""
    positions = structure.positions[atoms]
    if structure.lewis:
        members: list[tuple[int, ...]] = []
        fragments = Chem.GetMolFrags(structure.lewis, asMols=True, fragsMolAtomMapping=members)
        return assign_stereo(fragments[members.index(tuple(atoms))], positions)
    molecule = structure.molecule.subset(atoms.tolist())
    numbers, charge = np.array(molecule.numbers), sum(molecule.formal_charges)
    if len(atoms) == 1 and charge:
        return Chem.MolFromSmiles(f"[{format_hill_formula(numbers)}{charge:+d}]")
    bonds = np.array(molecule.bonds, int).reshape(-1, 2).T
    try:
        return build_lewis_structure(
            assemble_structure("", numbers, positions, charge, None, bonds)
        )
    except InputError as error:
        raise InputError(
            f"no bond orders fit {molecule.residue_names[0]} ({format_hill_formula(numbers)}, "
            f"with {bonds.shape[1]} bonds and a charge of {charge}); use an SDF or a SMILES, or a "
            "PDB file with all hydrogens, CONECT records, and formal charges in columns 79 and 80"
        ) from error


def _list_obc_parameters(structure: Structure) -> np.ndarray:
    """Return Amber's mbondi2 radii (nm) and scales (N, 2), with Bondi's radii for Br and I."""
    parameters = np.array(GBSAOBC2Force.getStandardParameters(structure.topology), float)
    numbers = np.array(structure.molecule.numbers)
    is_unlisted = np.isin(numbers, (35, 53))
    parameters[is_unlisted, 0] = vdw_radii[numbers[is_unlisted]] / NANOMETER
    return parameters


def _create_openff_system(
    structure: Structure, name: str, ligands: list[Chem.Mol], obc: np.ndarray | None, flexible: bool
) -> openmm.System:
    files = systems.AMBER_VACUUM if structure.cell is None else systems.AMBER_TIP3P
    try:
        from openff.toolkit import Molecule
        from openmmforcefields.generators import SMIRNOFFTemplateGenerator

        molecules = [
            Molecule.from_rdkit(ligand, allow_undefined_stereo=True, hydrogens_are_explicit=True)
            for ligand in ligands
        ]
        generator = SMIRNOFFTemplateGenerator(molecules=molecules, forcefield=name)
        force_field = app.ForceField(*files)
        force_field.registerTemplateGenerator(generator.generator)
        system = systems.apply_force_field(force_field, structure, flexible)
    except Exception as error:  # third-party code can raise anything
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name} cannot parameterize the structure ({type(error).__name__}: {cause}); try "
            "`force_field=['mmff94']`"
        ) from error
    check_force_terms(system, structure.molecule, name)
    if obc is not None:
        (nonbonded,) = (f for f in system.getForces() if isinstance(f, openmm.NonbondedForce))
        solvent = openmm.GBSAOBCForce()
        for atom, (radius, scale) in enumerate(obc.tolist()):
            solvent.addParticle(nonbonded.getParticleParameters(atom)[0], radius, scale)
        system.addForce(solvent)
    return system
