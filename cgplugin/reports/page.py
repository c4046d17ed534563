"""Render a comparison as a self-contained HTML page."""

from dataclasses import replace

from cgplugin.cg.dataset import Dataset
from cgplugin.dynamics.run import REPORT_HEADING, Run
from cgplugin.numerics.statistics import compute_effective_sample_size
from cgplugin.reports import html, plots
from cgplugin.reports.comparison import Comparison, summarize_comparison
from cgplugin.reports.ensemble import BASINS, KINDS
from cgplugin.reports.shape import CONTACT_DISTANCE
from cgplugin.reports.summary import describe_force_field

_MAX_MAPS = 24
_MAX_DRAWN_ATOMS = 250


def render_page(comparison: Comparison, run: Run, reference: Dataset) -> str:
    """Return the HTML report on the `comparison` of `run` with `reference`."""
    mapping, ensembles = comparison.spec.mapping, comparison.ensembles
    coordinates = comparison.spec.coordinates
    residues = list(coordinates.backbone)
    if len(residues) > _MAX_MAPS:
        residues = comparison.sort_residues()[:_MAX_MAPS]
    kinds = [kind for kind in KINDS if len(coordinates.beads[kind])]
    models = [name for name in ensembles if name != "Reference"]
    return html.render_template(
        "page.html",
        report_heading=REPORT_HEADING,
        comparison=comparison,
        coordinates=coordinates,
        ensembles=ensembles,
        run=run,
        summary=summarize_comparison(comparison),
        description=describe_force_field(replace(run.force_field, verdict=comparison.verdict)),
        effective_frames=compute_effective_sample_size(reference.weights),
        molecule=plots.plot_mapping(mapping) if len(mapping.molecule) <= _MAX_DRAWN_ATOMS else None,
        notes=reference.notes,
        is_biased=reference.weights.std() > 0,
        radial=plots.plot_radial_distributions(comparison),
        shapes=plots.plot_shape_distributions(comparison),
        contacts=plots.plot_contact_maps(comparison),
        contact_distance=CONTACT_DISTANCE,
        distributions={kind: plots.plot_distributions(comparison, kind) for kind in kinds},
        max_panels=plots.MAX_PANELS,
        models=models,
        torsion_rows=zip(*(comparison.get_deviations(n, "torsions") for n in models), strict=True),
        maps={residue: plots.plot_backbone_maps(comparison, residue) for residue in residues},
        basins=BASINS,
    )
