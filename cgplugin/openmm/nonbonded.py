"""Replace the point charges of a molecule in a System."""

from collections.abc import Sequence
from statistics import mode

import numpy as np
import openmm
from openmm import app, unit

from cgplugin.chemistry.structure import Structure
from cgplugin.electrostatics.charges import PointCharges, fit_charges
from cgplugin.errors import InputError
from cgplugin.molecule import sorted_bonds
from cgplugin.multipoles.conformers import MoleculeOrPrediction
from cgplugin.numerics.graphs import Bond, compute_bond_distances
from cgplugin.openmm.matching import FragmentMatch, get_forces, get_particle_charge, match_particles
from cgplugin.openmm.virtual_sites import add_sites, find_site_parents

_PER_PARTICLE_FORCES = (
    openmm.CustomNonbondedForce,
    openmm.GBSAOBCForce,
    openmm.CustomGBForce,
    openmm.CustomManyParticleForce,
    openmm.AmoebaVdwForce,
)


def set_charges(
    system: openmm.System,
    molecule: PointCharges | MoleculeOrPrediction,
    topology: app.Topology | None = None,
    *,
    atoms: Sequence[int] | None = None,
    coulomb_14: float | None = None,
) -> None:
    """Replace the charges of `molecule`, including those in exceptions and implicit solvent.

    Charges are fitted unless `molecule` is a result of `fit_charges`. With a `topology`, every copy
    of `molecule` among the particle indices `atoms` is found by its bonds. Without one, `atoms`
    must be the molecule's particles, in its order.

    `coulomb_14` scales the 1-4 Coulomb terms. By default it is inferred from the exceptions, which
    needs non-zero old charges. Off-center charges are appended to the System and to `topology` as
    virtual sites; `place_sites` computes their positions.
    """
    fitted = molecule if isinstance(molecule, PointCharges) else fit_charges(molecule)
    force = _get_nonbonded_force(system)
    matches = match_particles(system, fitted.structure, topology, atoms)
    old_charges = np.array([get_particle_charge(force, i) for i in range(force.getNumParticles())])
    charges: dict[int, float] = {}
    for match in matches:
        charges |= zip(match.particles.tolist(), fitted.charges[match.atoms], strict=True)
    old_sites = find_site_parents(system, set(charges))
    _check_total_charges(fitted.structure, matches, old_charges, old_sites)
    charges |= dict.fromkeys(old_sites, 0.0)
    check_no_offsets(force, set(charges))
    scales = _compute_exception_scales(force, old_charges, fitted.structure, matches, coulomb_14)
    if fitted.sites and (conflicts := get_forces(system, *_PER_PARTICLE_FORCES)):
        raise InputError(
            f"the System's {conflicts[0].getName()} would need parameters for off-center sites; "
            "fit the charges with `sites=False`"
        )

    for particle, charge in charges.items():
        force.setParticleParameters(particle, charge, *force.getParticleParameters(particle)[1:])
    for index, ((i, j), scale) in enumerate(scales.items()):
        if i in charges or j in charges:
            product = scale * get_particle_charge(force, i) * get_particle_charge(force, j)
            lennard_jones = force.getExceptionParameters(index)[3:]
            force.setExceptionParameters(index, i, j, product, *lennard_jones)
    _set_implicit_solvent_charges(system, charges)
    if fitted.sites:
        add_sites(system, force, fitted, matches, scales)
    if topology and topology.getNumAtoms() < system.getNumParticles():
        chain = topology.addChain()
        for _ in range(topology.getNumAtoms(), system.getNumParticles()):
            topology.addAtom("EP", None, topology.addResidue("EP", chain))


def check_no_offsets(force: openmm.NonbondedForce, particles: set[int]) -> None:
    """Raise `InputError` if the charge of one of `particles` has a parameter offset."""
    for index in range(force.getNumParticleParameterOffsets()):
        name, particle, charge, *_ = force.getParticleParameterOffset(index)
        if charge and particle in particles:
            raise InputError(
                f"the charge of particle {particle} depends on the parameter {name!r}; "
                "change the electrostatics before you add such offsets"
            )


def _get_nonbonded_force(system: openmm.System) -> openmm.NonbondedForce:
    forces = get_forces(system, openmm.NonbondedForce)
    if (counts := [force.getNumParticles() for force in forces]) != [system.getNumParticles()]:
        raise InputError(
            f"the System needs exactly one NonbondedForce with all {system.getNumParticles()} "
            f"particles, got {len(forces)} with the particle counts {counts}"
        )
    return forces[0]


def _check_total_charges(
    structure: Structure,
    matches: list[FragmentMatch],
    old_charges: np.ndarray,
    site_parents: dict[int, int],
) -> None:
    """Require each fragment's old total charge, unless all its charges are zero placeholders."""
    with_sites = old_charges.copy()
    np.add.at(with_sites, list(site_parents.values()), old_charges[list(site_parents)])
    for fragment, _, particles in matches:
        old_total, new_total = with_sites[particles].sum(), structure.fragment_charges[fragment]
        if old_charges[particles].any() and abs(old_total - new_total) > 0.5:
            raise InputError(
                f"{structure.format_fragment_formula(fragment)} has the charge {new_total:+d}, but "
                f"{old_total:+.2f} in the System; expected the same charge state"
            )


def _compute_exception_scales(
    force: openmm.NonbondedForce,
    old_charges: np.ndarray,
    structure: Structure,
    matches: list[FragmentMatch],
    coulomb_14: float | None,
) -> dict[Bond, float]:
    """Return the factor on the product of charges for every exception, in the force's order."""
    if coulomb_14 is not None and not 0 <= coulomb_14 <= 1:
        raise InputError(f"`coulomb_14` must be from 0 to 1, got {coulomb_14}")
    distances = compute_bond_distances(len(structure), structure.bonds, 3).tocoo()
    atom_pairs = np.column_stack(distances.coords)[distances.data == 3]
    pairs_14 = {
        pair
        for match in matches
        for pair in sorted_bonds(match.build_index_map(structure)[atom_pairs].tolist())
    }
    scales, undetermined = {}, []
    for index in range(force.getNumExceptions()):
        i, j, product, *_ = force.getExceptionParameters(index)
        pair, unscaled = (min(i, j), max(i, j)), old_charges[i] * old_charges[j]
        scales[pair] = product / unit.elementary_charge**2 / unscaled if unscaled else 0.0
        if pair in pairs_14 and (coulomb_14 is not None or not unscaled):
            undetermined.append(pair)
    nonzero_scales = [round(scale, 10) for scale in scales.values() if scale]
    if undetermined and coulomb_14 is None and not nonzero_scales:
        raise InputError(
            "the System's old charges are zero, so its 1-4 scale cannot be inferred; "
            "pass `coulomb_14` (1/1.2 for Amber and OpenFF, 0.5 for OPLS, 1 for CHARMM)"
        )
    scale_14 = mode(nonzero_scales or [0.0]) if coulomb_14 is None else coulomb_14
    return scales | dict.fromkeys(undetermined, scale_14)


def _set_implicit_solvent_charges(system: openmm.System, charges: dict[int, float]) -> None:
    for force in get_forces(system, openmm.GBSAOBCForce):
        for i, charge in charges.items():
            force.setParticleParameters(i, charge, *force.getParticleParameters(i)[1:])
    for force in get_forces(system, openmm.CustomGBForce):
        count = force.getNumPerParticleParameters()
        is_charge = [force.getPerParticleParameterName(n) in ("charge", "q") for n in range(count)]
        for i, charge in charges.items():
            values = np.where(is_charge, charge, force.getParticleParameters(i))
            force.setParticleParameters(i, values.tolist())
