"""Linear maps from the forces on atoms to the forces on beads.

MD engines omit constraint forces. Those cancel in a sum over a cluster of atoms that are
constrained together, so a bead takes every atom of such a cluster with the same coefficient.
"""

from collections.abc import Iterable

import numpy as np
from scipy import sparse

from cgplugin.cg.mapping import Mapping
from cgplugin.errors import InputError
from cgplugin.numerics.graphs import Bond, find_components

_MAX_BOND_DISTANCE = 4  # from a bead to the atoms whose forces may cancel its noise
_MIN_SAMPLES_PER_COEFFICIENT = 10


def find_split_constraint(mapping: Mapping, constraints: Iterable[Bond]) -> Bond | None:
    """Return two atoms that are constrained together but lie in different beads, or None."""
    atom_to_bead = mapping.atom_to_bead
    for cluster in find_components(len(mapping.molecule), constraints):
        atom_by_bead = {atom_to_bead[atom]: atom for atom in cluster if atom in atom_to_bead}
        if len(atom_by_bead) > 1:
            first, second, *_ = atom_by_bead.values()
            return first, second
    return None


def build_sum_force_map(mapping: Mapping, constraints: Iterable[Bond]) -> sparse.csr_array:
    """Return the map (beads, atoms) that sums the forces on a bead's atoms and their clusters."""
    constraints, molecule = list(constraints), mapping.molecule
    if split_atoms := find_split_constraint(mapping, constraints):
        first, second = (f"{atom} ({molecule.format_atom_label(atom)})" for atom in split_atoms)
        raise InputError(
            f"atoms {first} and {second} are constrained together but lie in different "
            "beads, whose forces are then unknown; assign them to one bead"
        )
    clusters = _build_cluster_matrix(len(molecule), constraints)
    return (mapping.build_position_map().sign() @ clusters.T).sign() @ clusters


def _build_cluster_matrix(atom_count: int, constraints: Iterable[Bond]) -> sparse.csr_array:
    """Return the indicator matrix (clusters, atoms). An unconstrained atom is its own cluster."""
    clusters = find_components(atom_count, constraints)
    entries = np.ones(atom_count), np.concatenate(clusters), np.cumsum([0, *map(len, clusters)])
    return sparse.csr_array(entries, (len(clusters), atom_count))


def fit_minimum_variance_force_map(
    mapping: Mapping, constraints: Iterable[Bond], forces: np.ndarray
) -> sparse.csr_array:
    """Return the map (beads, atoms) that minimizes the mean square of the mapped `forces`.

    It is the sum map plus a linear combination of nearby unmapped clusters. These have no mean
    force at fixed bead positions, so the beads' mean forces do not change (Krämer et al., J. Phys.
    Chem. Lett. 14, 3970). `forces` is a sample (frames, atoms, 3). All copies of a molecule get the
    same coefficients.
    """
    constraints, molecule = list(constraints), mapping.molecule
    sum_map = build_sum_force_map(mapping, constraints)
    clusters = _build_cluster_matrix(len(molecule), constraints)
    unmapped = clusters[np.flatnonzero(clusters @ sum_map.sum(axis=0) == 0)]
    if not unmapped.shape[0]:
        return sum_map
    nearby_atoms = molecule.find_pairs_within_bonds(_MAX_BOND_DISTANCE).sign()
    correction = mapping.build_position_map().sign() @ nearby_atoms @ unmapped.T
    correction.sort_indices()
    correction.data[:] = 0
    atom_forces = forces.transpose(1, 0, 2).reshape(len(molecule), -1).astype(float)
    bead_forces, cluster_forces = sum_map @ atom_forces, unmapped @ atom_forces
    for beads in (copies for species in mapping.species for copies in species.beads.T):
        row_starts, counts = correction.indptr[beads], np.diff(correction.indptr)[beads]
        is_determined = bead_forces[beads].size >= _MIN_SAMPLES_PER_COEFFICIENT * counts[0] > 0
        if is_determined and (counts == counts[0]).all():
            entries = row_starts + np.arange(counts[0])[:, None]
            design = cluster_forces[correction.indices[entries]].reshape(counts[0], -1).T
            coefficients = np.linalg.lstsq(design, -bead_forces[beads].ravel())[0]
            correction.data[entries] = coefficients[:, None]
    return sum_map + correction @ unmapped
