"""The cells and densities in which a force field is valid."""

import math

import numpy as np

from cgplugin.cg.forcefield import ForceField
from cgplugin.cg.mapping import Mapping
from cgplugin.errors import InputError
from cgplugin.numerics import cells

# A barostat changes the density of the smallest permitted box of water by a few percent.
MAX_DENSITY_RATIO = 1.5
_MIN_CONDENSED_DENSITY = 0.4  # g/cm³; below it, the beads are a gas or solutes in implicit solvent
_GRAMS_PER_CUBIC_CM = 1.66053907  # of 1 dalton/Å³


def compute_density(mapping: Mapping, cell: np.ndarray) -> float:
    """Return the mass density in g/cm³ of the beads of `mapping` in `cell` (3, 3), in Å."""
    return float(_GRAMS_PER_CUBIC_CM * mapping.masses.sum() / cells.compute_volume(cell))


def compute_density_range(force_field: ForceField) -> tuple[float, float]:
    """Return the lowest and the highest density in g/cm³ at which `force_field` is valid.

    A model of a condensed phase is valid within a factor `MAX_DENSITY_RATIO` of its training
    densities. A model of a dilute box can be diluted without limit, but not condensed. The range is
    (0, inf) for a model without a cell, and where the training densities are unknown.
    """
    densities, provenance = _get_training_densities(force_field), force_field.provenance
    # With several data sets, the force field's cell is that of the first one only.
    is_complete = "densities" in provenance or provenance.get("data_sets", 1) == 1
    if not (densities and is_complete):
        return 0.0, math.inf
    is_condensed = min(densities) >= _MIN_CONDENSED_DENSITY
    minimum = min(densities) / MAX_DENSITY_RATIO if is_condensed else 0.0
    return minimum, max(max(densities) * MAX_DENSITY_RATIO, _MIN_CONDENSED_DENSITY)


def check_domain(force_field: ForceField, mapping: Mapping, cell: np.ndarray | None) -> None:
    """Raise `InputError` unless `force_field` is valid for the beads of `mapping` in `cell`.

    `force_field` has its training mapping and cell, as before any transfer. `cell` is
    (3, 3) in Å, with a row of zeros for a direction that is not periodic, or None. A model of a
    condensed phase needs a fully periodic cell, and every model a density in
    `compute_density_range`.
    """
    if cell is not None and cell.any(axis=1).all():
        minimum, maximum = compute_density_range(force_field)
        if (density := compute_density(mapping, cell)) < minimum or density > maximum:
            raise InputError(
                f"the force field was trained at a density of {_format_densities(force_field)}; "
                f"expected {minimum:.3g} to {maximum:.3g} g/cm³, got {density:.3g} g/cm³; change "
                "the cell or the number of molecules, or train a force field at this density"
            )
    elif min(_get_training_densities(force_field), default=0.0) >= _MIN_CONDENSED_DENSITY:
        received = "no cell" if cell is None else "a cell with a non-periodic direction"
        raise InputError(
            f"the force field was trained on a periodic box at {_format_densities(force_field)}, "
            "and is not valid for clusters or surfaces; expected a cell that is periodic in all "
            f"three directions, got {received}"
        )


def _get_training_densities(force_field: ForceField) -> list[float]:
    """Return the densities in g/cm³ of the training data, or none if they are unknown."""
    # An imported model's cell is that of its start structure, not of its training data.
    cell, provenance = force_field.cell, force_field.provenance
    if cell is None or "imported" in provenance:
        return []
    return provenance.get("densities") or [compute_density(force_field.mapping, cell)]


def _format_densities(force_field: ForceField) -> str:
    densities = _get_training_densities(force_field)
    limits = dict.fromkeys([f"{min(densities):.3g}", f"{max(densities):.3g}"])
    return f"{' to '.join(limits)} g/cm³"
