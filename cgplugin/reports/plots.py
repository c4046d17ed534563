"""The plots of the comparison report. They use no global Matplotlib state."""

import numpy as np
from ase.data import chemical_symbols
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from rdkit.Chem import rdCoordGen

from cgplugin.cg.mapping import Mapping
from cgplugin.chemistry.lewis import build_skeleton
from cgplugin.reports.assessment import Deviation, format_noise
from cgplugin.reports.comparison import Comparison
from cgplugin.reports.labels import Labels
from cgplugin.reports.sampling import estimate_variance, merge_bins

MAX_PANELS = 16
_COLORS = {"Reference": "0.78", "Model": "#0b62c4", "Prior alone": "#e07b00"}
_COLUMN_COUNT, _TITLE_WIDTH = 4, 36
_MAX_FREE_ENERGY = 8.0  # kT
_BAND_STANDARD_ERRORS = 2
_TAIL_FRACTION = 0.002  # of the model and of the reference, beyond each end of a shape's axis
_MAX_DRAWN_BINS, _MAX_RESIDUE_TICKS = 150, 10


def plot_mapping(mapping: Mapping) -> Figure:
    """Draw the molecule in 2D, with its atoms colored by bead type and its beads labeled."""
    molecule, points = mapping.molecule, _compute_layout(mapping)
    extent = np.ptp(points, axis=0) + 2.4
    inches = min(0.42, 11 / extent[0])  # per Å of the drawing
    figure = Figure((max(6, extent[0] * inches), extent[1] * inches + 0.9), layout="constrained")
    axes, size = figure.subplots(), 72 * inches
    palette = colormaps["Set3"].colors + colormaps["Pastel1"].colors  # type: ignore[attr-defined]
    colors = [palette[index % len(palette)] for index in mapping.type_indices]
    for i, j in molecule.bonds:
        bead = mapping.atom_to_bead.get(i)
        if bead is not None and bead == mapping.atom_to_bead.get(j):
            axes.plot(
                *points[[i, j]].T, c=colors[bead], lw=0.95 * size, zorder=1, solid_capstyle="round"
            )
        segment = points[[i, j]] + 0.25 * (points[[j, i]] - points[[i, j]])
        axes.plot(*segment.T, c="0.25", lw=0.04 * size, zorder=2)
    for atom, bead in mapping.atom_to_bead.items():
        axes.plot(*points[atom], "o", c=colors[bead], ms=0.95 * size, mew=0, zorder=1)
    for (x, y), number in zip(points, molecule.numbers, strict=True):
        axes.text(x, y, chemical_symbols[number], ha="center", va="center", size=0.38 * size)
    _label_beads(axes, mapping, points, 0.27 * size)
    type_colors = dict(zip(mapping.types, colors, strict=True))
    handles = [Patch(color=color, label=name) for name, color in type_colors.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=6, frameon=False)
    (left, bottom), (right, top) = points.min(0) - 1.2, points.max(0) + 1.2
    axes.set(xlim=(left, right), ylim=(bottom, top), aspect="equal")
    axes.axis("off")
    return figure


def _label_beads(axes: Axes, mapping: Mapping, points: np.ndarray, font_size: float) -> None:
    """Write each bead's name below its atom, and the residue at its Cα bead or its first bead."""
    molecule, labels = mapping.molecule, Labels(mapping)
    order = sorted(range(len(mapping)), key=lambda bead: (labels.names[bead] == "CA", -bead))
    residue_beads = {labels.residues[bead]: bead for bead in order}.values()
    box = {"boxstyle": "round,pad=0.12", "facecolor": "white", "linewidth": 0, "alpha": 0.85}
    style: dict = {"ha": "center", "va": "top", "c": "#b00020", "bbox": box, "parse_math": False}
    for bead, (group, name) in enumerate(zip(mapping.groups, labels.names, strict=True)):
        x, y = points[max(group, key=lambda a: (molecule.names[a] == name, molecule.numbers[a]))]
        text = labels.format_beads([bead]) if bead in residue_beads else name
        axes.text(x, y - 0.27, text, size=font_size, **style)


def plot_distributions(comparison: Comparison, kind: str) -> Figure:
    """Plot the histograms of the `MAX_PANELS` coordinates of `kind` with the largest divergence."""
    coordinates, deviations = comparison.spec.coordinates, comparison.get_deviations("Model", kind)
    indices = np.sort(np.argsort([-deviation.value for deviation in deviations])[:MAX_PANELS])
    row_count, unit = -(-len(indices) // _COLUMN_COUNT), "Å" if kind == "bonds" else "degrees"
    figure = Figure((11, 2.1 * row_count + 0.4), layout="constrained")
    for panel, index in enumerate(indices, 1):
        axes = figure.add_subplot(row_count, _COLUMN_COUNT, panel)
        low, high = coordinates.ranges[kind][:, index]
        edges = np.linspace(low, high, coordinates.get_bin_count(kind) + 1)
        counts = {name: e.histograms[kind][index] for name, e in comparison.ensembles.items()}
        _draw_histograms(axes, counts, edges)
        title = f"{_wrap_label(deviations[index].label)}\n{_format_divergence(deviations[index])}"
        axes.set_title(title, size=8, parse_math=False)
        axes.set_xlabel(unit, size=8)
        axes.tick_params(labelsize=8)
    _add_legend(figure, axes)
    return figure


def plot_radial_distributions(comparison: Comparison) -> Figure | None:
    """Plot g(r) for each pair of bead types. Returns None without a periodic cell."""
    if not (deviations := comparison.get_deviations("Model", "the radial distribution")):
        return None
    radial = {name: e.radial for name, e in comparison.ensembles.items() if e.radial}
    curves = {name: radial[name].compute_curves() for name in radial}
    first, second = (radial[name].estimate_variances() for name in ("Model", "Reference"))
    column_count, row_count = min(3, len(deviations)), -(-len(deviations) // 3)
    figure = Figure((11, 3.2 * row_count + 0.4), layout="constrained")
    for panel, deviation in enumerate(deviations, 1):
        axes, pair = figure.add_subplot(row_count, column_count, panel), deviation.label
        heights, edges = {name: curves[name][pair] for name in curves}, radial["Model"].edges
        _draw_curves(axes, heights, first[pair] + second[pair], edges)
        axes.set_title(f"{pair}\n{_format_difference(deviation)}", size=9, parse_math=False)
        axes.set(xlabel="distance (Å)", ylabel="g(r)", xlim=(0, edges[-1]))
    _add_legend(figure, axes)
    return figure


def plot_shape_distributions(comparison: Comparison) -> Figure | None:
    """Plot the histograms of the radius of gyration and the RMSD; None for a small molecule."""
    if not comparison.spec.shape:
        return None
    figure = Figure((11, 3.2), layout="constrained")
    for panel, (observable, edges) in enumerate(comparison.spec.shape.edges.items(), 1):
        axes = figure.add_subplot(1, 2, panel, xlabel=f"{observable} (Å)")
        counts = {name: e.shapes[observable] for name, e in comparison.ensembles.items()}
        start, stop, factor = _choose_visible_bins(counts["Model"], counts["Reference"])
        merged = {name: merge_bins(histogram, factor) for name, histogram in counts.items()}
        _draw_histograms(axes, merged, np.append(edges[:-1:factor], edges[-1]))
        (deviation,) = comparison.get_deviations("Model", f"the {observable}")
        width = edges[1] - edges[0]
        axes.set_title(f"{_format_divergence(deviation)}, in bins of {width:.2g} Å", size=9)
        axes.set_xlim(edges[start], edges[stop])
    _add_legend(figure, axes)
    return figure


def _choose_visible_bins(*histograms: np.ndarray) -> tuple[int, int, int]:
    """Return the start and stop of the bins that hold frames, and the factor to merge them by."""
    quantiles = [_TAIL_FRACTION, 1 - _TAIL_FRACTION]
    limits = np.array([np.searchsorted(h.sum(0).cumsum() / h.sum(), quantiles) for h in histograms])
    margin = 2 + np.ptp(limits) // 10
    start, stop = np.clip([limits.min() - margin, limits.max() + margin], 0, histograms[0].shape[1])
    return start, stop, -(-(stop - start) // _MAX_DRAWN_BINS)


def plot_contact_maps(comparison: Comparison) -> Figure | None:
    """Plot each ensemble's residue contact probabilities. Returns None for a short chain."""
    maps = {name: e.contacts for name, e in comparison.ensembles.items() if e.contacts is not None}
    if not maps:
        return None
    figure = Figure((3.3 * len(maps) + 1.3, 4.2), layout="constrained")
    panels = figure.subplots(1, len(maps), sharey=True)
    residues = comparison.spec.labels.distinct_residues
    stride = -(-len(residues) // _MAX_RESIDUE_TICKS)
    ticks, style = range(0, len(residues), stride), {"size": 8, "parse_math": False}
    for axes, (name, contacts) in zip(panels, maps.items(), strict=True):
        image = axes.imshow(contacts, "Blues", origin="lower", vmin=0, vmax=1)
        deviations = [] if name == "Reference" else comparison.get_deviations(name, "contacts")
        axes.set_title("\n".join([name, *map(_format_difference, deviations)]), size=10)
        axes.set_xticks(ticks, residues[::stride], rotation=90, **style)
    panels[0].set_yticks(ticks, residues[::stride], **style)
    figure.colorbar(image, ax=panels, label="probability of contact", shrink=0.75)
    return figure


def plot_backbone_maps(comparison: Comparison, residue: str) -> Figure:
    """Plot each ensemble's free energy over the residue's φ and ψ, with its JS divergence."""
    surfaces = {}
    for name, ensemble in comparison.ensembles.items():
        js = comparison.compute_surface_scores(name, residue)["js"]
        noise = format_noise(comparison.estimate_surface_noise(name, residue))
        title = name if name == "Reference" else f"{name}\nJS {js:.4f}, noise {noise}"
        surfaces[title] = ensemble.surface(residue)
    return plot_free_energy_maps(surfaces)


def plot_free_energy_maps(surfaces: dict[str, np.ndarray]) -> Figure:
    """Plot the free energy of each named result of `Ensemble.surface`. Empty bins are white."""
    figure = Figure((3.4 * len(surfaces) + 0.8, 3.7), layout="constrained")
    panels = figure.subplots(1, len(surfaces), sharey=True, squeeze=False)[0]
    ticks = range(-180, 181, 90)
    for axes, (name, surface) in zip(panels, surfaces.items(), strict=True):
        free_energy = -np.ma.log(surface / surface.max())
        image = axes.imshow(
            free_energy.T, origin="lower", extent=(-180, 180) * 2, vmin=0, vmax=_MAX_FREE_ENERGY
        )
        axes.set_title(name, size=10)
        axes.set(xlabel="φ (degrees)", xticks=ticks, yticks=ticks)
    panels[0].set_ylabel("ψ (degrees)")
    figure.colorbar(image, ax=panels, label="free energy (kT)", extend="max", shrink=0.85)
    return figure


def _compute_layout(mapping: Mapping) -> np.ndarray:
    """Return 2D coordinates (atoms, 2), with bonds of 1.5 Å."""
    molecule = mapping.molecule
    graph = build_skeleton(np.array(molecule.numbers), np.array(molecule.bonds).T)
    graph.UpdatePropertyCache(strict=False)
    rdCoordGen.AddCoords(graph)  # in RDKit's default layout, a long chain overlaps itself
    return 1.5 * graph.GetConformer().GetPositions()[:, :2]


def _wrap_label(label: str) -> str:
    """Break a label that is wider than a panel after its second residue."""
    parts = label.split(" – ")
    if len(label) <= _TITLE_WIDTH or len(parts) < 3:
        return label
    return f"{' – '.join(parts[:2])} –\n{' – '.join(parts[2:])}"


def _format_divergence(deviation: Deviation) -> str:
    return f"JS {deviation.value:.4f}, noise {format_noise(deviation.noise)}"


def _format_difference(deviation: Deviation) -> str:
    return f"largest difference {deviation.value:.3f}, noise {format_noise(deviation.noise, 3)}"


def _draw_histograms(axes: Axes, histograms: dict[str, np.ndarray], edges: np.ndarray) -> None:
    """Draw `histograms` (groups, bins) as probabilities, scaled to the model and the reference."""
    heights = {name: counts.sum(0) / counts.sum() for name, counts in histograms.items()}
    first, second = (histograms[name] for name in ("Model", "Reference"))
    variances = estimate_variance(first, first.sum(1)) + estimate_variance(second, second.sum(1))
    _draw_curves(axes, heights, variances, edges)
    axes.set(yticks=[], ylim=(0, 1.3 * max(heights["Model"].max(), heights["Reference"].max())))
    axes.spines["left"].set_visible(False)


def _draw_curves(
    axes: Axes, heights: dict[str, np.ndarray], variances: np.ndarray, edges: np.ndarray
) -> None:
    """Draw each ensemble's `heights`, and the band around the reference that `variances` give."""
    for name, values in heights.items():
        style: dict = {"color": _COLORS[name], "fill": name == "Reference", "linewidth": 1.3}
        axes.stairs(values, edges, label=name, zorder=1 + (name == "Model"), **style)
    if np.isfinite(errors := _BAND_STANDARD_ERRORS * np.sqrt(variances)).all():
        upper, lower = heights["Reference"] + errors, (heights["Reference"] - errors).clip(0)
        label = f"Noise: ±{_BAND_STANDARD_ERRORS} standard errors of the difference"
        style = {"fill": True, "color": "#2ca25f", "alpha": 0.3, "linewidth": 0, "zorder": 1}
        axes.stairs(upper, edges, baseline=lower, label=label, **style)
    axes.spines[["top", "right"]].set_visible(False)


def _add_legend(figure: Figure, axes: Axes) -> None:
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper left", ncols=4, frameon=False, fontsize=9)
