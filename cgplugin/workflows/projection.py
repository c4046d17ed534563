"""Projection of streamed all-atom frames onto beads, in constant memory."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np
from scipy import sparse

from cgplugin.cg import force_map
from cgplugin.cg.complexes import assemble_complex, find_links
from cgplugin.cg.dataset import FRAME_ARRAY_NAMES, Dataset
from cgplugin.cg.mapping import Mapping
from cgplugin.chemistry.bonding import infer_constraints
from cgplugin.errors import InputError
from cgplugin.io.array_writer import AppendableArrayStore
from cgplugin.io.formats.blocks import FrameBlock
from cgplugin.io.stream import FrameStream
from cgplugin.io.topology import extract_molecule
from cgplugin.molecule import sorted_bonds
from cgplugin.numerics.graphs import Bond
from cgplugin.numerics.projection import project_frames
from cgplugin.numerics.unwrap import build_spanning_forest, pack_cell, unwrap_in_place
from cgplugin.runtime.memory import check_disk_space
from cgplugin.runtime.progress import Progress
from cgplugin.training.priors.force_scale import estimate_configurational_temperature

MIN_TEMPERATURE_FRAMES = 50  # fewer give no reliable standard error of the temperature
_MAX_SAMPLE_FRAMES, _MAX_SAMPLE_ATOMS = 2_000, 500_000  # atoms are summed over frames
_REFERENCE_SAMPLE_FRAMES = 200


class SampledStream:
    """A stream of unwrapped frames whose first blocks, the `sample`, are kept in memory.

    The mapping, the constraints and the force map are determined from the sample. `molecule` and
    `cell` are those of the first frame, and `remaining` yields the blocks after the sample.
    """

    def __init__(self, stream: FrameStream) -> None:
        self.stream, blocks = stream, iter(stream)
        first, system, indices = next(blocks), stream.system, stream.atom_indices
        self.cell = None if first.cells is None else first.cells[0]
        self.molecule = extract_molecule(system, indices, first.positions[0], self.cell)
        self.remaining = self._unwrap_blocks(chain([first], blocks))
        self.sample: list[FrameBlock] = []
        frame_count = min(_MAX_SAMPLE_FRAMES, max(10, _MAX_SAMPLE_ATOMS // len(indices)))
        for block in self.remaining:
            self.sample.append(block)
            if sum(map(len, self.sample)) >= frame_count:
                break

    def _unwrap_blocks(self, blocks: Iterator[FrameBlock]) -> Iterator[FrameBlock]:
        forest = build_spanning_forest(len(self.molecule), self.molecule.bonds)
        for block in blocks:
            if block.cells is not None:
                unwrap_in_place(block.positions, pack_cell(block.cells), forest)
            yield block

    @cached_property
    def frames(self) -> np.ndarray:
        """Representative positions (T, N, 3): evenly spaced if possible, or else the sample's."""
        reference = self.stream.readers[0].reference
        if reference and self.cell is None and len(self.molecule) == len(self.stream.system):
            return reference.spread_positions(_REFERENCE_SAMPLE_FRAMES)
        return np.concatenate([block.positions for block in self.sample])

    @cached_property
    def constraints(self) -> tuple[Bond, ...]:
        """The constraints of any trajectory. A spurious one adds a little noise, but no bias."""
        readers = self.stream.readers
        stored = (pair for r in readers if r.reference for pair in r.reference.constraints)
        pairs = select_pairs(stored, self.stream.atom_indices)
        if not all(reader.reference for reader in readers):
            pairs += infer_constraints(self.molecule, self.frames)
        return sorted_bonds(pairs)


def select_pairs(pairs: Iterable[Bond], atoms: np.ndarray) -> list[Bond]:
    """Return the pairs that lie within the selection `atoms`, as indices into `atoms`."""
    index_map = {atom: index for index, atom in enumerate(atoms.tolist())}
    return [(index_map[i], index_map[j]) for i, j in pairs if i in index_map and j in index_map]


def project_stream(
    data: Dataset,
    source: SampledStream,
    extra_array: str | None,
    directory: Path,
    progress: Progress,
) -> Dataset:
    """Return the empty `data` with the beads' frames, as memory maps of files in `directory`.

    `extra_array` names an array to copy from the frames: "cells", "energies" or None.
    """
    mapping, store = data.mapping, AppendableArrayStore(directory)
    position_matrix, force_matrix = mapping.build_position_map(), None
    sample_forces = [block.forces for block in source.sample if block.forces is not None]
    for block in chain(source.sample, source.remaining):
        if block.forces is not None and force_matrix is None:
            store.clear()  # any frames so far had no forces
            force_matrix, is_biased, notes = _choose_force_map(
                mapping, source.constraints, np.concatenate(sample_forces or [block.forces])
            )
            data = replace(data, forces_are_biased=is_biased, notes=notes)
        if extra_array == "cells" and block.cells is None:
            raise InputError("some frames have a box and others have none; map them separately")
        if block.forces is not None or force_matrix is None:
            arrays = {n: a.astype(float) for n, a in block.get_arrays().items() if n == extra_array}
            arrays["weights"] = np.ones(len(block)) if block.weights is None else block.weights
            arrays["positions"] = project_frames(position_matrix, block.positions)
            if block.forces is not None:
                arrays["forces"] = project_frames(force_matrix, block.forces)
            store.append(arrays)
            if block is source.sample[-1] and block.fraction_read:
                frame_bytes = sum(array[0].nbytes for array in arrays.values())
                check_disk_space(  # for the rest of the store and for the output, which coexist
                    frame_bytes * store.frame_count * (2 / min(block.fraction_read, 1) - 1),
                    directory,
                    f"mapping about {store.frame_count / block.fraction_read:,.0f} frames",
                    "map fewer frames or coarser beads",
                )
        progress("Mapping", min(block.fraction_read, 0.999), 1, f"{len(mapping):,} beads")
    frame_arrays: dict = dict.fromkeys(FRAME_ARRAY_NAMES) | store.map_arrays("r+")
    data = _resolve_complex(replace(data, **frame_arrays))
    # The start of a longer trajectory may be unequilibrated, and its beads give enough precision.
    if data.has_forces and MIN_TEMPERATURE_FRAMES <= len(data) == sum(map(len, sample_forces)):
        positions = np.concatenate([b.positions for b in source.sample if b.forces is not None])
        estimate = estimate_configurational_temperature(
            mapping.molecule, source.constraints, positions, np.concatenate(sample_forces)
        )
        data = replace(data, configurational_temperature=estimate)
    return data


def _resolve_complex(data: Dataset) -> Dataset:
    """Return a complex without its cells. Raises for molecules that separate and have no cell."""
    count = data.mapping.molecule_count
    if data.cells is not None and assemble_complex(data):
        note = f"The {count} molecules stay in contact, so they are one solute without a box."
        return replace(data, cells=None, notes=(*data.notes, note))
    if data.cells is None and count > 1 and find_links(data) is None:
        raise InputError(
            f"the {count} molecules do not stay in contact, and without a box they have no "
            "equilibrium; map only the frames of the bound complex, or simulate it in a box"
        )
    return data


def _choose_force_map(
    mapping: Mapping, constraints: tuple[Bond, ...], forces: np.ndarray
) -> tuple[sparse.csr_array, bool, tuple[str, ...]]:
    """Return the force map, whether its forces are biased, and notes for the user."""
    if mapping.mapping_scheme and (pair := force_map.find_split_constraint(mapping, constraints)):
        first, second = map(mapping.molecule.format_atom_label, pair)
        note = (
            f"Constraints join different beads, as at {first} and {second}, and the recorded "
            "forces leave theirs out. Training will use relative entropy alone."
        )
        return force_map.build_sum_force_map(mapping, ()), True, (note,)
    sum_map = force_map.build_sum_force_map(mapping, constraints)
    training, validation = np.split(forces, [max(1, len(forces) * 3 // 4)])
    if len(mapping.atom_to_bead) == len(mapping.molecule) or not len(validation):
        return sum_map, False, ()
    fitted_map = force_map.fit_minimum_variance_force_map(mapping, constraints, training)
    sum_rms, fitted_rms = (
        np.sqrt(np.square(project_frames(m, validation)).mean()) for m in (sum_map, fitted_map)
    )
    if not fitted_rms < sum_rms:
        return sum_map, False, ()
    note = (
        f"The optimised force map lowers the forces' RMS from {sum_rms:.3f} to {fitted_rms:.3f} "
        f"eV/Å, a reduction of {1 - (fitted_rms / sum_rms) ** 2:.0%} in their mean square, on "
        "frames that it was not fitted to."
    )
    return fitted_map, False, (note,)
