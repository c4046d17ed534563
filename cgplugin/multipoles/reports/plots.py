"""Figures of predicted potentials and of a model's errors. They use no global Matplotlib state."""

from collections.abc import Sequence

import numpy as np
from ase.data import chemical_symbols
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from cgplugin.errors import InputError
from cgplugin.multipoles import tensors
from cgplugin.multipoles.model import Prediction
from cgplugin.multipoles.reports.scores import QUANTITY_UNITS, MultipoleScores
from cgplugin.multipoles.surface import get_vdw_radii
from cgplugin.units import KCAL_PER_MOL

_SURFACE_SCALE = 1.4  # times the van der Waals radii, as in the innermost shell of an ESP fit
_IMAGE_WIDTH = 480  # pixels
_MAX_DRAWN_ATOMS = 50_000
_SECONDS_PER_DRAWN_ATOM = 0.004
_MAX_LABELED_ATOMS = 120
_COLUMN_COUNT = 4


def plot_surface_potential(prediction: Prediction) -> Figure:
    """Return front and back views of the surface, colored by potential, with the bonds on top.

    The viewing direction is the principal axis of least extent.
    """
    if (atom_count := len(prediction.positions)) > _MAX_DRAWN_ATOMS:
        raise InputError(
            f"`picture` is limited to {_MAX_DRAWN_ATOMS:,} atoms, got {atom_count:,}, which would "
            f"take about {atom_count * _SECONDS_PER_DRAWN_ATOM / 60:,.0f} minutes; omit it"
        )
    center = prediction.positions.mean(axis=0)
    basis = np.linalg.eigh(np.cov((prediction.positions - center).T, ddof=0))[1].T[::-1]
    basis[2] = np.cross(basis[0], basis[1])  # a left-handed basis would show the mirror image
    views = {"Front": basis, "Back": basis * [[-1], [1], [-1]]}
    renderings = {name: _render_surface(prediction, center, view) for name, view in views.items()}
    values = np.concatenate([potential.compressed() for potential, _, _ in renderings.values()])
    midpoint = np.median(values) if prediction.structure.charge else 0.0
    half_range = max(np.percentile(abs(values - midpoint), 99.5), 1.0)
    limits = {"vmin": midpoint - half_range, "vmax": midpoint + half_range}

    height, width = renderings["Front"][0].shape
    figure = Figure(figsize=(11, 1.1 + 4.8 * height / width), layout="constrained")
    panels = figure.subplots(1, 2)
    for axes, (name, (potential, light, extent)) in zip(panels, renderings.items(), strict=True):
        image = axes.imshow(potential, cmap="RdBu", origin="lower", extent=extent, **limits)
        shading = np.dstack([np.zeros((*light.shape, 3)), 0.4 * (1 - light)])
        axes.imshow(shading, origin="lower", extent=extent)
        _draw_bonds(axes, prediction, (prediction.positions - center) @ views[name][:2].T)
        axes.set_title(name, size=10)
        axes.axis("off")
    label = f"potential at {_SURFACE_SCALE} van der Waals radii (kcal/mol per e)"
    figure.colorbar(image, ax=panels, label=label, extend="both", shrink=0.5, location="bottom")
    figure.suptitle(prediction.structure.name[:100], parse_math=False)
    return figure


def _render_surface(
    prediction: Prediction, center: np.ndarray, view: np.ndarray
) -> tuple[np.ma.MaskedArray, np.ndarray, tuple]:
    """Return the potential and the lighting of each pixel's visible point, and the image extent."""
    positions = (prediction.positions - center) @ view.T
    radii = _SURFACE_SCALE * get_vdw_radii(prediction.structure.numbers)
    low, high = (positions.T - radii).min(axis=1), (positions.T + radii).max(axis=1)
    x, y = (np.arange(low[n], high[n], (high[0] - low[0]) / _IMAGE_WIDTH) for n in (0, 1))
    depth, light = np.full((len(y), len(x)), -np.inf), np.ones((len(y), len(x)))
    for (x0, y0, z0), radius in zip(positions, radii, strict=True):
        height = np.sqrt(np.maximum(radius**2 - (x - x0) ** 2 - (y[:, None] - y0) ** 2, 0))
        is_nearer = (height > 0) & (z0 + height > depth)
        depth[is_nearer], light[is_nearer] = z0 + height[is_nearer], height[is_nearer] / radius
    is_surface = np.isfinite(depth)
    points = np.dstack([*np.meshgrid(x, y), depth])[is_surface] @ view + center
    potential = np.ma.masked_array(np.zeros(depth.shape), ~is_surface)
    potential[is_surface] = prediction.potential(points) / KCAL_PER_MOL
    return potential, light, (x[0], x[-1], y[0], y[-1])


def _draw_bonds(axes: Axes, prediction: Prediction, positions: np.ndarray) -> None:
    is_small = len(positions) <= _MAX_LABELED_ATOMS
    segments = list(positions[prediction.structure.bonds.T])
    axes.add_collection(LineCollection(segments, colors="0.2", linewidths=1.0 if is_small else 0.3))
    bbox = {"boxstyle": "circle,pad=0.12", "fc": "white", "ec": "none", "alpha": 0.85}
    for (x, y), number in zip(positions, prediction.structure.numbers, strict=True):
        if is_small and number not in (1, 6):
            axes.text(x, y, chemical_symbols[number], ha="center", va="center", size=8, bbox=bbox)


def plot_parity(scores: MultipoleScores, group: str) -> Figure:
    """Return predictions against labels for each quantity. A large set shows its first values."""
    quantities = [name for name in QUANTITY_UNITS if (group, name, "all") in scores.accumulators]
    row_count = -(-len(quantities) // _COLUMN_COUNT)
    figure = Figure(figsize=(11, 2.8 * row_count), layout="constrained")
    for number, quantity in enumerate(quantities, 1):
        axes = figure.add_subplot(row_count, _COLUMN_COUNT, number)
        labels, predicted = scores.accumulators[group, quantity, "all"].plotted_values
        axes.axline((labels[0],) * 2, slope=1, c="0.6", lw=0.8)
        axes.plot(labels, predicted, ".", ms=2.5, c="#0b62c4", alpha=0.6)
        axes.set(xlabel="label", ylabel="predicted")
        axes.set_title(f"{quantity} ({QUANTITY_UNITS[quantity]})", size=9)
        axes.tick_params(labelsize=8)
    return figure


def plot_learning_curves(
    losses: Sequence[Sequence[float]], scores_by_size: dict[int, MultipoleScores]
) -> Figure:
    """Return each training stage's validation loss, and the test error by training set size."""
    figure = Figure(figsize=(11, 3), layout="constrained")
    panels = figure.subplots(1, len(losses) + bool(scores_by_size), squeeze=False)[0]
    for stage, (axes, history) in enumerate(zip(panels, losses, strict=False), 1):
        axes.semilogy(range(1, len(history) + 1), history, ".-", c="#0b62c4")
        axes.set(xlabel="epoch", ylabel="validation loss", title=f"Training stage {stage}")
        axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    if scores_by_size:
        axes, sizes = panels[-1], list(scores_by_size)
        tables = [next(iter(scores.to_table().values())) for scores in scores_by_size.values()]
        for order in (name for name in tensors.ORDERS if name in tables[0]):
            axes.loglog(sizes, [table[order]["all"]["mae"] for table in tables], ".-", label=order)
        axes.set(xlabel="training conformers", ylabel="test MAE (e·Åⁿ)", title="Training set size")
        axes.set_xticks(sizes, list(map(str, sizes)))
        axes.set_xticks([], minor=True)
        axes.legend(frameon=False, fontsize=8)
    return figure
