"""Off-center charges as virtual sites."""

from itertools import combinations

import numpy as np
import openmm
from openmm import unit

from cgplugin.electrostatics.charges import PointCharges
from cgplugin.errors import InputError
from cgplugin.numerics.graphs import Bond
from cgplugin.openmm.matching import FragmentMatch, get_particle_charge
from cgplugin.units import NANOMETER


def find_site_parents(system: openmm.System, particles: set[int]) -> dict[int, int]:
    """Return a map from each virtual site whose parent is in `particles` to that parent."""
    sites = filter(system.isVirtualSite, range(system.getNumParticles()))
    parents = {site: system.getVirtualSite(site).getParticle(0) for site in sites}
    return {site: parent for site, parent in parents.items() if parent in particles}


def add_sites(
    system: openmm.System,
    force: openmm.NonbondedForce,
    fitted: PointCharges,
    matches: list[FragmentMatch],
    scales: dict[Bond, float],
) -> None:
    """Append the sites of `fitted` for every match, without mass or Lennard-Jones terms.

    A site inherits the exceptions of its parent atom, whose Coulomb factors are `scales`.
    """
    groups: dict[int, list[int]] = {}  # each parent, followed by its sites
    for match in matches:
        particles = match.build_index_map(fitted.structure).tolist()
        for site, charge in zip(fitted.sites, fitted.site_charges, strict=True):
            if (parent := particles[site.atoms[0]]) >= 0:
                weights = site.origin_weights, site.x_weights, site.y_weights
                offset = openmm.Vec3(*site.offset) / NANOMETER
                parents = [particles[atom] for atom in site.atoms]
                index = system.addParticle(0.0)
                system.setVirtualSite(index, openmm.LocalCoordinatesSite(parents, *weights, offset))
                force.addParticle(charge, 0.1, 0.0)
                groups.setdefault(parent, [parent]).append(index)
    pairs = {pair: 0.0 for group in groups.values() for pair in combinations(group, 2)}
    for (i, j), scale in scales.items():
        pairs |= {(a, b): scale for a in groups.get(i, [i]) for b in groups.get(j, [j])}
    for (i, j), scale in pairs.items():
        if (i, j) not in scales:
            product = scale * get_particle_charge(force, i) * get_particle_charge(force, j)
            force.addException(i, j, product, 0.1, 0.0)


def place_sites(system: openmm.System, positions: unit.Quantity) -> unit.Quantity:
    """Return `positions` (N, 3), followed by those of the sites that `set_charges` has added."""
    site_system = openmm.System()  # without forces, so that its Context is fast to create
    for _ in range(system.getNumParticles()):
        site_system.addParticle(0.0)
    for particle in range(len(positions), system.getNumParticles()):
        if not system.isVirtualSite(particle):
            raise InputError(
                f"`positions` must include particle {particle}, which is not a virtual site; got "
                f"{len(positions)} positions"
            )
        site = system.getVirtualSite(particle)
        parents = [site.getParticle(n) for n in range(site.getNumParticles())]
        weights = site.getOriginWeights(), site.getXWeights(), site.getYWeights()
        site_system.setVirtualSite(
            particle, openmm.LocalCoordinatesSite(parents, *weights, site.getLocalPosition())
        )
    context = openmm.Context(
        site_system, openmm.VerletIntegrator(1.0), openmm.Platform.getPlatformByName("Reference")
    )
    padding = (0, system.getNumParticles() - len(positions)), (0, 0)
    context.setPositions(np.pad(np.array(positions.value_in_unit(unit.nanometer)), padding))
    context.computeVirtualSites()
    return context.getState(positions=True).getPositions()
