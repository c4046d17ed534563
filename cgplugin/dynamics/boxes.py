"""Resizing periodic boxes, and removing steric clashes from start structures."""

from dataclasses import replace

import numpy as np

from cgplugin.cg.forcefield import ForceField, load_force_field
from cgplugin.cg.mapping import MAX_BEADS, Mapping
from cgplugin.cg.transfer import transfer_force_field
from cgplugin.chemistry.complexes import MAX_SOLUTE_COPIES
from cgplugin.engine import create_backend
from cgplugin.errors import InputError
from cgplugin.numerics import cells
from cgplugin.numerics.minimization import minimize_steepest_descent
from cgplugin.runtime.files import PathLike
from cgplugin.units import compute_thermal_energy

_MINIMIZATION_STEPS = 150
_MAX_DISPLACEMENT = 0.1  # Å per step
_CLASH_FORCE = 40  # kT/Å


def scale_molecule_centers(
    mapping: Mapping, positions: np.ndarray, source_cell: np.ndarray, target_cell: np.ndarray
) -> np.ndarray:
    """Translate the molecules at `positions` (..., beads, 3), in Å, into `target_cell`.

    Each center keeps its fractional coordinates in `source_cell`, wrapped into [0, 1).
    """
    centers = mapping.compute_molecule_centers(positions)
    return positions - centers + (centers @ cells.invert_cell(source_cell) % 1) @ target_cell


def count_beads(force_field: ForceField, molecule_count: int) -> int:
    """Return the number of beads in a box of `molecule_count` molecules, without building it.

    Raises if the force field's box cannot be resized, or the new one exceeds the bead limit.
    """
    mapping = force_field.mapping
    if force_field.cell is None or not force_field.has_intermolecular_terms:
        raise InputError(
            "this force field was not trained on a box of molecules, so it has no box to resize"
        )
    if (copy_count := min(len(species.beads) for species in mapping.species)) <= MAX_SOLUTE_COPIES:
        raise InputError(
            f"a box with a solute cannot be resized: expected at least {MAX_SOLUTE_COPIES + 1} "
            f"copies of every molecule, got {copy_count}; provide the new box as `structure`"
        )
    bead_count = molecule_count * len(mapping) // mapping.molecule_count
    max_molecules = MAX_BEADS * mapping.molecule_count // len(mapping)
    if not 1 <= molecule_count <= max_molecules:
        raise InputError(
            f"{molecule_count:,} molecules would be {bead_count:,} beads, and the limit is "
            f"{MAX_BEADS:,}; choose 1 to {max_molecules:,} molecules"
        )
    return bead_count


def with_molecules(model: ForceField | PathLike, count: int) -> ForceField:
    """Return the force field with a box of `count` molecules, at the same density and composition.

    The box is cut from a periodic tiling of the original, and clashes at its faces are removed.
    """
    force_field = load_force_field(model)
    count_beads(force_field, count)
    mapping, cell = force_field.mapping, np.asarray(force_field.cell)
    cell_scale = (count / mapping.molecule_count) ** (1 / 3)
    cells.check_cutoff(cell_scale * cell, force_field.cutoff, "use more molecules")
    positions = force_field.starts[0].astype(float)
    centers = mapping.compute_molecule_centers(positions)
    tiles = np.indices((int(cell_scale) + 2,) * 3).reshape(3, -1).T
    offsets = np.cumsum([0] + [len(species.beads) for species in mapping.species])
    copy_counts = np.diff(np.rint(offsets * count / mapping.molecule_count).astype(int))
    molecules, blocks = [], []
    for species, copy_count in zip(mapping.species, copy_counts, strict=True):
        fractions = centers[species.beads[:, 0]] @ cells.invert_cell(cell) % 1
        fractions = (tiles[:, None] + fractions).reshape(-1, 3)
        # The copies nearest to the origin's corner fill a smaller cell. They stay in tile order.
        selected = np.sort(np.argsort(fractions.max(axis=1), kind="stable")[:copy_count])
        scale = cell_scale / (fractions[selected].max(initial=0) + 1e-9)
        centered = (positions - centers)[species.beads][selected % len(species.beads)]
        blocks.append((centered + (scale * fractions[selected] @ cell)[:, None]).reshape(-1, 3))
        molecules += [species.mapping] * copy_count
    resized = transfer_force_field(
        force_field, Mapping.concatenate(molecules), np.concatenate(blocks)[None], cell_scale * cell
    )
    return with_origin(minimize_clashes(resized), force_field)


def with_origin(force_field: ForceField, origin: ForceField) -> ForceField:
    """Record that `force_field` is `origin` on another structure, so either resumes its run."""
    provenance = origin.provenance | {"applied_from": origin.compute_digest()}
    return replace(force_field, provenance=provenance)


def minimize_clashes(force_field: ForceField) -> ForceField:
    """Return a copy whose only start is `force_field.starts[0]` without steric clashes.

    Steepest descent runs on the prior, since the network is unreliable at short distances. Beads
    with a force below `_CLASH_FORCE` stay fixed, which preserves the rest of the structure.
    """
    threshold = _CLASH_FORCE * compute_thermal_energy(force_field.temperature)

    def compute_displacement(forces: np.ndarray, length: float, step: int) -> np.ndarray | None:
        norms = np.linalg.norm(forces, axis=1, keepdims=True)
        lengths = (norms / threshold - 1).clip(0, 1) * length * (1 - step / _MINIMIZATION_STEPS)
        return None if norms.max() < 2 * threshold else lengths * forces / (norms + 1e-30)

    positions = minimize_steepest_descent(
        create_backend(force_field.without_network()).evaluate_frame,
        force_field.starts[0].astype(float),
        compute_displacement,
        max_step_length=_MAX_DISPLACEMENT,
        max_iterations=_MINIMIZATION_STEPS,
        backtrack=False,
    )
    return replace(force_field, starts=positions[None].astype(np.float32))
