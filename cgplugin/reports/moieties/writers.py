"""Write moiety statistics as CSV tables, PNG images and an HTML page."""

from collections.abc import Iterable
from pathlib import Path
from statistics import mode

from cgplugin.io.csv_writer import write_csv
from cgplugin.moinn.moieties import Groups
from cgplugin.reports import drawings, html
from cgplugin.reports.moieties.plots import plot_common_moieties, plot_ring_statistics
from cgplugin.reports.moieties.statistics import RING_KINDS, MoietyStatistics, MoleculeAssignment
from cgplugin.runtime.files import write_atomically, write_text
from cgplugin.runtime.progress import Progress

_TABLE_HEADERS = {
    "molecules.csv": "number name formula atoms types moieties moiety_atoms beads bead_atoms",
    "types.csv": "type moiety occurrences atoms share",
    "largest.csv": "moiety type size number name atoms",
    "rings.csv": "kind size rings types moieties",
    "ring-types.csv": "kind type share",
    "skipped.csv": "reason",
}
_IMAGES = ("types.png", "rings.png", "pictures/molecule-*.png", "pictures/largest-*.png")
PRODUCTS = [*_TABLE_HEADERS, *_IMAGES, "report.html"]
_MAX_LISTED_MOIETIES, _MAX_DRAWN_MOIETIES, _MAX_PAGE_PICTURES = 100, 8, 200


def describe_statistics(statistics: MoietyStatistics) -> dict[str, str]:
    """Return the numbers of molecules, types, moieties and beads as labeled lines of text."""
    moiety_count = sum(len(molecule.moieties) for molecule in statistics.molecules)
    bead_count = sum(len(molecule.beads) for molecule in statistics.molecules)
    return {
        "Molecules": f"{len(statistics.molecules):,}",
        "Types": f"{len(statistics.atoms_of_type)}",
        "Moieties": f"{moiety_count:,}, which form {bead_count:,} beads",
    }


def write_statistics(
    statistics: MoietyStatistics,
    directory: Path,
    max_pictures: int,
    draw_beads: bool,
    progress: Progress,
) -> None:
    """Write the `PRODUCTS` to `directory`, with drawings of the first `max_pictures` molecules.

    The drawings highlight beads if `draw_beads` is set, and moieties otherwise.
    """
    largest = statistics.find_largest_moieties(_MAX_LISTED_MOIETIES)
    _write_tables(statistics, largest, directory)
    html.save_figure(plot_common_moieties(statistics), directory / "types.png")
    if statistics.ring_means:
        html.save_figure(plot_ring_statistics(statistics), directory / "rings.png")
    colors = drawings.colours_of(list(statistics.atoms_of_type))

    def write_picture(name: str, molecule: MoleculeAssignment, groups: Groups) -> str:
        types = [mode(molecule.types[list(group)].tolist()) for group in groups]
        png = drawings.draw_groups(molecule.entry.with_bond_orders(), groups, types, colors)
        with write_atomically(directory / "pictures" / f"{name}.png") as temporary_path:
            temporary_path.write_bytes(png)
        return f"pictures/{name}.png"

    examples = [
        (
            write_picture(f"largest-{rank}", molecule, [moiety]),
            f"{molecule.formula(moiety)} in {molecule.entry.name}",
        )
        for rank, (molecule, moiety) in enumerate(largest[:_MAX_DRAWN_MOIETIES], 1)
        if _is_drawable(molecule) and len(statistics.molecules) > 1
    ]
    molecules, gallery = list(filter(_is_drawable, statistics.molecules))[:max_pictures], []
    for molecule in molecules:
        groups = molecule.beads if draw_beads else molecule.moieties
        path = write_picture(f"molecule-{molecule.entry.number:06}", molecule, groups)
        gallery.append((path, f"{molecule.entry.number}: {molecule.entry.name}"))
        progress("Drawing", len(gallery), len(molecules))
    page = html.render_template(
        "moieties_page.html",
        "cgplugin.reports.moieties",
        summary=describe_statistics(statistics) | {"Drawings": f"{len(gallery):,}, in pictures/"},
        statistics=statistics,
        largest=examples,
        pictures=gallery[:_MAX_PAGE_PICTURES],
        group_name="bead" if draw_beads else "moiety",
    )
    write_text(directory / "report.html", page)


def _is_drawable(molecule: MoleculeAssignment) -> bool:
    return len(molecule.types) <= drawings.MAX_ATOMS


def _write_tables(
    statistics: MoietyStatistics,
    largest: list[tuple[MoleculeAssignment, tuple[int, ...]]],
    directory: Path,
) -> None:
    tables: dict[str, Iterable] = {
        "molecules.csv": map(_build_molecule_row, statistics.molecules),
        "types.csv": (row for rows in statistics.common.values() for row in rows),
        "largest.csv": (_build_moiety_row(*pair) for pair in largest),
        "rings.csv": statistics.ring_means,
        "ring-types.csv": (
            (kind, *pair)
            for kind in RING_KINDS
            for pair in statistics.compute_ring_type_fractions(kind).items()
        ),
        "skipped.csv": zip(statistics.library.failures),
    }
    for name, header in _TABLE_HEADERS.items():
        write_csv(directory / name, header.split(), tables[name])


def _build_molecule_row(molecule: MoleculeAssignment) -> list[object]:
    entry, types = molecule.entry, molecule.types.tolist()
    formula = molecule.formula(range(len(types)))
    row = [entry.number, entry.name, formula, len(types), _join_integers(types)]
    for groups in (molecule.moieties, molecule.beads):
        row += [" ".join(map(molecule.formula, groups)), " | ".join(map(_join_integers, groups))]
    return row


def _build_moiety_row(molecule: MoleculeAssignment, moiety: tuple[int, ...]) -> list[object]:
    location = molecule.entry.number, molecule.entry.name, _join_integers(moiety)
    return [molecule.formula(moiety), molecule.types[moiety[0]], len(moiety), *location]


def _join_integers(values: Iterable[int]) -> str:
    return " ".join(map(str, values))
