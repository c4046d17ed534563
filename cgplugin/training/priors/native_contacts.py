"""Decide whether a chain's reference shows a stable fold, and select its native contacts.

Restraints on contacts prevent unfolding, so a wrong positive locks a disordered chain. A short
trajectory of such a chain also has pairs that stay close, because it has had no time to move.
"""

from collections.abc import Sequence

import numpy as np

from cgplugin.cg.mapping import Mapping
from cgplugin.numerics import geometry
from cgplugin.numerics.neighbors import find_pairs_within

MIN_RESIDUE_COUNT = 20
_MIN_SEPARATION = 4  # residues along the chain
_MIN_TERTIARY_SEPARATION = 8  # beyond the contacts within one helix
_MAX_MEAN_DISTANCE, _MAX_DISTANCE_STD = 10.0, 1.2  # Å, of a persistent contact
_FORMED_DISTANCE = 8.0  # Å, for the mean over one block of frames
_BLOCK_COUNT, _MIN_BLOCK_LENGTH = 16, 2
_MIN_CORE_RESIDUE_COUNT = 10
_MIN_CONTACTS_PER_CORE_RESIDUE = 1.0
_MIN_PERSISTENT_FRACTION = 0.75
# Of a distance's variance, the part between blocks. It is about 0.9 for a random walk of any
# amplitude, and 0.5 where the correlation time is half of one block.
_MAX_SLOW_VARIANCE_FRACTION = 0.5


def find_alpha_carbon_beads(mapping: Mapping) -> np.ndarray:
    """Return the index of the bead that holds each residue's Cα atom, in chain order."""
    molecule, bead_of_residue = mapping.molecule, {}
    for bead, group in enumerate(mapping.groups):
        if "CA" in (molecule.names[atom] for atom in group):
            bead_of_residue[molecule.residues[group[0]]] = bead
    return np.array(list(bead_of_residue.values()), int)


def find_native_contacts(mapping: Mapping, trajectories: Sequence[np.ndarray]) -> np.ndarray:
    """Return the bead pairs (pairs, 2) to restrain, which are none without a stable fold.

    `trajectories` are (frames, beads, 3) in Å, of one chain, with each walker's frames in time
    order. The core consists of the residues with a persistent tertiary contact. A fold is stable
    if its core is large and densely connected, if the contacts that form in the core persist, and
    if their distances neither drift nor differ between walkers. Residues away from the core, as in
    a disordered tail, get no contacts.
    """
    beads, no_contacts = find_alpha_carbon_beads(mapping), np.empty((0, 2), int)
    if len(beads) < MIN_RESIDUE_COUNT:
        return no_contacts
    blocks = [block for frames in trajectories for block in _split_into_blocks(frames[:, beads])]
    if len(blocks) < _BLOCK_COUNT:
        return no_contacts
    search_cutoff = _MAX_MEAN_DISTANCE + 3 * _MAX_DISTANCE_STD
    candidates = [
        find_pairs_within(block[0], search_cutoff)[0].T for block in blocks[:_BLOCK_COUNT]
    ]
    pairs = np.unique(np.sort(np.vstack(candidates), axis=1), axis=0)
    pairs = pairs[np.ptp(pairs, axis=1) >= _MIN_SEPARATION]
    if not len(pairs):
        return no_contacts

    distances = (geometry.compute_distances(block, pairs).astype(float) for block in blocks)
    moments = np.array([(values.mean(0), values.var(0, ddof=1)) for values in distances])
    block_means, fast_variance = moments[:, 0], moments[:, 1].mean(0)
    sampling_variance = fast_variance * np.mean([1 / len(block) for block in blocks])
    slow_variance = (block_means.var(0, ddof=1) - sampling_variance).clip(0)
    variance = fast_variance + slow_variance
    is_persistent = (block_means.mean(0) < _MAX_MEAN_DISTANCE) & (variance < _MAX_DISTANCE_STD**2)
    is_tertiary = np.ptp(pairs, axis=1) >= _MIN_TERTIARY_SEPARATION

    core = np.unique(pairs[is_persistent & is_tertiary])
    is_formed = is_tertiary & np.isin(pairs, core).all(1) & (block_means.min(0) < _FORMED_DISTANCE)
    is_stable = (
        len(core) >= _MIN_CORE_RESIDUE_COUNT
        and np.sum(is_persistent & is_tertiary) >= _MIN_CONTACTS_PER_CORE_RESIDUE * len(core)
        and is_formed.any()
        and is_persistent[is_formed].mean() >= _MIN_PERSISTENT_FRACTION
        and np.median((slow_variance / (variance + 1e-12))[is_formed]) < _MAX_SLOW_VARIANCE_FRACTION
    )
    if not is_stable:
        return no_contacts
    is_near_core = np.abs(np.arange(len(beads))[:, None] - core).min(1) <= _MIN_SEPARATION
    return beads[pairs[is_persistent & is_near_core[pairs].all(1)]]


def find_interface_contacts(
    mapping: Mapping, positions: np.ndarray, native_contacts: np.ndarray
) -> np.ndarray:
    """Return the persistent contacts (pairs, 2) of folded chains with other molecules.

    `positions` is (frames, beads, 3) in Å. A folded chain takes part with the beads that have
    `native_contacts`, another chain with its Cα beads, and any other molecule with all its beads.
    """
    molecules, folded = mapping.molecule_indices, np.unique(native_contacts)
    beads = folded
    for candidates in (find_alpha_carbon_beads(mapping), np.arange(len(mapping))):
        beads = np.union1d(beads, candidates[~np.isin(molecules[candidates], molecules[beads])])
    search_cutoff = _MAX_MEAN_DISTANCE + 3 * _MAX_DISTANCE_STD
    pairs = beads[find_pairs_within(positions[0, beads], search_cutoff)[0].T]
    pairs = pairs[(np.ptp(molecules[pairs], axis=1) > 0) & np.isin(pairs, folded).any(1)]
    distances = geometry.compute_distances(positions, pairs).astype(float)
    return pairs[(distances.mean(0) < _MAX_MEAN_DISTANCE) & (distances.std(0) < _MAX_DISTANCE_STD)]


def _split_into_blocks(frames: np.ndarray) -> list[np.ndarray]:
    if len(frames) < _BLOCK_COUNT * _MIN_BLOCK_LENGTH:
        return []
    return np.array_split(frames, _BLOCK_COUNT)
