"""Plots of moieties, rings, subsets and reactions. They use no global Matplotlib state."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

import numpy as np
from ase.data import chemical_symbols
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from cgplugin.chemistry.lewis import build_skeleton
from cgplugin.chemistry.structure import Structure, touching_pairs
from cgplugin.moinn.moieties import group_moieties
from cgplugin.moinn.reaction import Reaction
from cgplugin.moinn.selection import compute_principal_components
from cgplugin.reports import drawings
from cgplugin.reports.moieties.statistics import RING_KINDS, RING_SIZES, MoietyStatistics

_MAX_TYPES, _MAX_ATOM_ROWS = 25, 30
_BLUE, _ORANGE = "#0b62c4", "#e07b00"


def plot_common_moieties(statistics: MoietyStatistics) -> Figure:
    """Plot the frequency of the 25 most frequent types, and their composition by moiety."""
    atom_counts = statistics.atoms_of_type
    types, total = list(atom_counts)[:_MAX_TYPES], sum(atom_counts.values())
    colors = drawings.colours_of(types)
    figure = Figure(figsize=(9, 1 + 0.32 * len(types)), layout="constrained")
    type_axes, axes = figure.subplots(1, 2, sharey=True, width_ratios=(1, 2.5))
    for row, label in enumerate(types):
        type_axes.barh(row, 100 * atom_counts[label] / total, color=colors[label])
        left = 0.0
        for frequency in statistics.common[label][:6]:
            width, formula = 100 * frequency.share, frequency.moiety
            axes.barh(row, width, left=left, color=colors[label], edgecolor="white")
            if width > 1.4 * len(formula) + 1:
                axes.text(left + width / 2, row, formula, ha="center", va="center", size=9)
            left += width
    type_axes.set_yticks(range(len(types)), list(map(str, types)))
    type_axes.set(xlabel="% of all atoms", ylabel="type", ylim=(len(types) - 0.4, -0.6))
    axes.set(xlabel="% of the type's atoms, in its most frequent moieties", xlim=(0, 100))
    return figure


def plot_ring_statistics(statistics: MoietyStatistics) -> Figure:
    """Plot the types of ring atoms, and histograms of the type and moiety counts per ring."""
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    type_axes, *histograms = figure.subplots(1, 3)
    colors = drawings.colours_of(list(statistics.atoms_of_type))
    ticks = 1 + np.arange(RING_SIZES[-1])
    for column, (kind, color) in enumerate(zip(RING_KINDS, (_BLUE, _ORANGE), strict=True)):
        bottom, rings = 0.0, statistics.get_rings(kind)
        for label, fraction in statistics.compute_ring_type_fractions(kind).items():
            height = 100 * fraction
            type_axes.bar(column, height, bottom=bottom, color=colors[label], edgecolor="white")
            if height > 6:
                type_axes.text(column, bottom + height / 2, str(label), ha="center", va="center")
            bottom += height
        samples = [len(set(ring.types)) for ring in rings], [ring.moiety_count for ring in rings]
        for axes, counts in zip(histograms, samples, strict=True):
            heights = 100 * np.bincount(counts, minlength=len(ticks) + 1)[1:] / max(len(rings), 1)
            legend = f"{kind} ({len(rings):,})"
            axes.bar(ticks + 0.4 * column - 0.2, heights, 0.4, color=color, label=legend)
    type_axes.set_xticks([0, 1], RING_KINDS)
    type_axes.set(ylabel="% of ring atoms, by type", xlim=(-0.6, 1.6))
    for axes, name in zip(histograms, ("types", "moieties"), strict=True):
        axes.set(xlabel=f"{name} per ring", ylabel="% of rings", xticks=ticks)
    figure.legend(*histograms[0].get_legend_handles_labels(), loc="outside upper right", ncols=2)
    return figure


def plot_subset(fingerprints: np.ndarray, selected: np.ndarray) -> Figure:
    """Plot the principal components and sizes of all `fingerprints` (M, K) and the `selected`."""
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    scatter, histogram = figure.subplots(1, 2, width_ratios=(3, 2))
    points, sizes = compute_principal_components(fingerprints)[:, :2], fingerprints.sum(1).round()
    edges = np.arange(sizes.min(), sizes.max() + 2) - 0.5
    for name, indices, color in (("all", slice(None), "0.72"), ("selected", selected, _BLUE)):
        count = len(sizes[indices])
        marker = float(np.clip(60 / count**0.4, 1.5, 7 if name == "selected" else 11))
        scatter.plot(
            *points[indices].T, "o", c=color, ms=marker, mew=0, label=f"{name} ({count:,})"
        )
        heights = 100 * np.histogram(sizes[indices], edges, density=True)[0]
        histogram.stairs(heights, edges, color=color, fill=name == "all", linewidth=1.5)
    scatter.set(xlabel="principal component 1 of the fingerprints", ylabel="principal component 2")
    histogram.set(xlabel="atoms", ylabel="% of molecules")
    histogram.xaxis.set_major_locator(MaxNLocator(integer=True))
    scatter.legend(frameon=False)
    return figure


def plot_reaction_path(
    reaction: Reaction, numbers: np.ndarray, frames: np.ndarray, frame_numbers: Sequence[int]
) -> Figure:
    """Plot three of the `frames` (T, N, 3), both coordinates, and the types over the trajectory."""
    figure = Figure(figsize=(9, 9), layout="constrained")
    panels = figure.subplot_mosaic("abc;ddd;eee", height_ratios=(1, 1.2, 1.2))
    curves, table = panels["d"], panels["e"]
    labels, inverse, counts = np.unique(reaction.types, return_inverse=True, return_counts=True)
    colors = drawings.colours_of(labels[np.argsort(-counts, kind="stable")].tolist())
    values = reaction.coordinate.values
    indices = [0, int(np.abs(values - (values[0] + values[-1]) / 2).argmin()), len(frames) - 1]
    images = _draw_frames(numbers, frames[indices], reaction.types[indices], colors)
    for key, index, png in zip_longest("abc", indices, images):
        panels[key].axis("off")
        if png:
            panels[key].imshow(drawings.as_image(png))
            panels[key].set_title(f"frame {frame_numbers[index]}")
    for name, component, color in (
        ("adjacency", reaction.adjacency, _ORANGE),
        ("MoINN", reaction.coordinate, _BLUE),
    ):
        scaled = (component.values - component.values.min()) / (np.ptp(component.values) or 1)
        legend = f"{name}, {component.explained_variance_ratio:.0%} of the variance"
        curves.plot(frame_numbers, scaled, ".-", c=color, lw=1, ms=4, label=legend)
    curves.set(ylabel="first principal component, scaled")
    curves.legend(frameon=False)

    change_counts = (reaction.types != reaction.types[0]).sum(0)
    atoms = np.sort(np.argsort(-change_counts, kind="stable")[:_MAX_ATOM_ROWS])
    cell_colors = np.array([colors[label] for label in labels.tolist()])[inverse[:, atoms].T]
    table.pcolormesh(frame_numbers, np.arange(len(atoms)), cell_colors, shading="nearest")
    table.set_yticks(range(len(atoms)), [f"{chemical_symbols[numbers[a]]} {a}" for a in atoms])
    table.set(xlabel="frame", ylabel="atom")
    table.invert_yaxis()
    table.xaxis.set_major_locator(MaxNLocator(integer=True))
    curves.sharex(table)
    handles = [Patch(color=color, label=str(label)) for label, color in colors.items()][:_MAX_TYPES]
    figure.legend(handles=handles, title="type", loc="outside lower center", ncols=9, frameon=False)
    return figure


def _draw_frames(
    numbers: np.ndarray, frames: np.ndarray, types: np.ndarray, colors: dict
) -> Iterator[bytes]:
    """Yield a PNG of each frame. All share one 2D layout, so that only bonds and types differ."""
    if len(numbers) > drawings.MAX_ATOMS:
        return
    bonds = [np.sort(touching_pairs(numbers, positions), axis=0) for positions in frames]
    template = build_skeleton(numbers, np.unique(np.hstack(bonds), axis=1))
    template.UpdatePropertyCache(strict=False)
    for positions, pairs, atom_types in zip(frames, bonds, types, strict=True):
        groups = group_moieties(atom_types, pairs.T.tolist())
        molecule = Structure("", numbers, positions, pairs).with_bond_orders()
        group_types = [atom_types[group[0]] for group in groups]
        yield drawings.draw_groups(molecule, groups, group_types, colors, layout_template=template)
