"""Recognition of a complex: a few molecules that stay in contact, and so need no box."""

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from cgplugin.cg.dataset import Dataset
from cgplugin.cg.mapping import Mapping
from cgplugin.cg.pair_search import FramePairSearch
from cgplugin.chemistry.complexes import MAX_SOLUTE_COPIES
from cgplugin.numerics.cells import apply_minimum_image, compute_widths
from cgplugin.numerics.unwrap import build_spanning_forest, pack_cell, unwrap_in_place

_SAMPLE_FRAME_COUNT, _BLOCK_BEAD_COUNT = 200, 200_000
_SCREENING_FRAME_COUNT = 10
_MAX_UNBOUND_FRACTION = 0.01  # of the frames
_MAX_IMAGE_CONTACT_FRACTION = 0.9  # a fibril or a crystal touches its images in every frame
_BEAD_DENSITY = 0.6  # Da/Å³, which gives a bead's radius
_CONTACT_GAP, _IMAGE_GAP = 4.0, 1.0  # Å between the surfaces of two beads


def may_be_complex(mapping: Mapping, cell: np.ndarray | None) -> bool:
    """Return whether the beads are several molecules, but no solution or liquid in `cell` (Å)."""
    copy_counts = [len(species.beads) for species in mapping.species]
    is_solute = sum(copy_counts) > 1 and max(copy_counts) <= MAX_SOLUTE_COPIES
    return is_solute and (cell is None or not mapping.is_liquid(cell))


def find_links(data: Dataset) -> np.ndarray | None:
    """Return the bead pairs (molecules − 1, 2) that join a complex, or None if it is not one.

    They are the minimum spanning tree of the molecules, by a pair's largest distance in any frame.
    """
    mapping = data.mapping
    if not may_be_complex(mapping, None if data.cells is None else data.cells[0]):
        return None
    sample = data.subsample(_SAMPLE_FRAME_COUNT)
    molecules, count = mapping.molecule_indices, mapping.molecule_count
    # The first frames reject most solutions without paging in all of a memory-mapped data set.
    for frames in (sample.select_frames(slice(_SCREENING_FRAME_COUNT)), sample):
        contacts = _find_contacts(frames, _CONTACT_GAP)
        frame_clusters = [DisjointSet(range(count)) for _ in range(len(frames))]
        molecule_contacts = np.column_stack([contacts[:, 0], molecules[contacts[:, 1:]]])
        for frame, first, second in np.unique(molecule_contacts, axis=0).tolist():
            frame_clusters[frame].merge(first, second)
        unbound_count = sum(clusters.n_subsets > 1 for clusters in frame_clusters)
        if unbound_count > _MAX_UNBOUND_FRACTION * len(sample):
            return None
    pairs, clusters = np.unique(contacts[:, 1:], axis=0), DisjointSet(range(count))
    pairs = pairs[np.argsort(compute_max_distances(sample, pairs), kind="stable")]
    return np.array([pair for pair in pairs if clusters.merge(*molecules[pair].tolist())])


def compute_max_distances(data: Dataset, pairs: np.ndarray) -> np.ndarray:
    """Return the largest minimum-image distance in Å of each of the bead `pairs` (P, 2)."""
    maxima, block_size = np.zeros(len(pairs)), max(1, _BLOCK_BEAD_COUNT // len(pairs))
    for start in range(0, len(data), block_size):
        block = data.select_frames(slice(start, start + block_size))
        vectors = block.positions[:, pairs[:, 0]] - block.positions[:, pairs[:, 1]]
        distances = np.linalg.norm(apply_minimum_image(vectors.astype(float), block.cells), axis=-1)
        maxima = np.maximum(maxima, distances.max(0))
    return maxima


def assemble_complex(data: Dataset) -> bool:
    """Move the molecules of periodic `data` into their nearest images, in place, if they are bound.

    Returns whether they form a complex that is separate from its periodic images in `data.cells`.
    Only whole molecules move, by lattice vectors, so the data remains valid in either case.
    """
    if (links := find_links(data)) is None:
        return False
    cells, mapping = np.asarray(data.cells), data.mapping
    sample = data.subsample(_SAMPLE_FRAME_COUNT)
    # A pair that separates reaches this distance before its nearest image changes.
    if compute_max_distances(data, links).max() > 0.45 * compute_widths(cells).min():
        return False
    forest = build_spanning_forest(len(mapping), [*mapping.bonds, *links.tolist()])
    block_size = max(1, _BLOCK_BEAD_COUNT // len(mapping))
    for start in range(0, len(data), block_size):
        block = slice(start, start + block_size)
        unwrap_in_place(np.asarray(data.positions[block]), pack_cell(cells[block]), forest)
    frames, first, second = _find_contacts(sample, _IMAGE_GAP).T
    distances = np.linalg.norm(
        sample.positions[frames, first] - sample.positions[frames, second], axis=-1
    )
    image_frames = np.unique(frames[distances > _compute_diameter(mapping) + _CONTACT_GAP])
    return len(image_frames) <= _MAX_IMAGE_CONTACT_FRACTION * len(sample)


def _compute_diameter(mapping: Mapping) -> float:
    """Return the diameter in Å of the heaviest bead, with the unmapped atoms nearest to it."""
    nearest = mapping.atom_to_nearest_bead
    mass = np.bincount(list(nearest.values()), mapping.molecule.masses[list(nearest)]).max()
    return float((6 / np.pi * mass / _BEAD_DENSITY) ** (1 / 3))


def _find_contacts(data: Dataset, gap: float) -> np.ndarray:
    """Return the frame and the two beads (contacts, 3) of each contact between molecules."""
    cutoff, molecules = _compute_diameter(data.mapping) + gap, data.mapping.molecule_indices
    if data.cells is not None:
        cutoff = min(cutoff, 0.45 * compute_widths(data.cells).min())
    contacts = []
    for pairs in FramePairSearch(data.mapping, cutoff)(data.positions, data.cells):
        rows = np.column_stack([pairs.frames, pairs.first, pairs.second])
        contacts.append(rows[molecules[pairs.first] != molecules[pairs.second]])
    return np.vstack(contacts)
