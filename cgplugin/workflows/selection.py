"""Select a representative subset of a library of molecules, and write it in the same format."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from cgplugin.chemistry.structure import Structure
from cgplugin.io.csv_writer import write_csv
from cgplugin.io.libraries import Library, Source, read_library
from cgplugin.io.subsets import get_subset_suffix, write_subset
from cgplugin.moinn.model import USED_SHARE, MoINN
from cgplugin.moinn.selection import check_selection, choose
from cgplugin.reports.html import save_figure
from cgplugin.reports.moieties.plots import plot_subset
from cgplugin.runtime.files import PathLike
from cgplugin.runtime.progress import Progress, ignore_progress
from cgplugin.workflows.library_outputs import list_input_files, lock_results

_PRODUCTS = ("selected.csv", "fingerprints.csv", "skipped.csv", "selection.png")


@dataclass(frozen=True)
class Selection:
    """A library, and the subset that was selected from it."""

    library: Library
    fingerprints: np.ndarray  # (M, K), of the library's entries
    indices: np.ndarray  # of the selected entries, sorted

    @property
    def entries(self) -> list[Structure]:
        """The selected entries, in the order of the library."""
        return [self.library.entries[index] for index in self.indices]


def fingerprints_of(
    library: Library, model: MoINN, progress: Progress = ignore_progress
) -> np.ndarray:
    """Return each molecule's type assignments summed over its atoms, shape (M, K)."""
    fingerprints = np.empty((len(library), model.type_count), np.float32)
    for index, assignments in enumerate(model.assign_each(library.molecules())):
        fingerprints[index] = assignments.sum(0)
        progress("Assigning types", index + 1, len(library))
    return fingerprints


def select_molecules(
    source: Source,
    count: int,
    output_directory: PathLike | None = None,
    *,
    method: str = "reconstruction",
    model: MoINN | PathLike | None = None,
    seed: int = 0,
    overwrite: bool = False,
    progress: Progress = ignore_progress,
) -> Selection:
    """Select `count` representative molecules of `source`.

    An `output_directory` receives the subset, the CSV tables and a plot. The default `model` is
    moinn-qm9-end-to-end if no molecule exceeds QM9's size and elements, and moinn otherwise.
    """
    subset_name, inputs = f"subset{get_subset_suffix(source)}", list_input_files(source, model)
    with lock_results(output_directory, [*_PRODUCTS, subset_name], inputs, overwrite) as directory:
        network = MoINN.load("moinn" if model is None else model)
        check_count = partial(check_selection, method, count)
        library = read_library(
            source, elements=network.elements, check_count=check_count, progress=progress
        )
        check_count(len(library), library.failures)
        if model is None and all(map(_is_in_qm9_domain, library.entries)):
            network = MoINN.load("moinn-qm9-end-to-end")  # its fingerprints discriminate better
        fingerprints = fingerprints_of(library, network, progress)
        indices = choose(fingerprints, count, method, seed, progress)
        selection = Selection(library, fingerprints, indices)
        if directory:
            write_subset(source, selection.entries, directory / subset_name)
            _write_results(selection, directory)
    return selection


def _is_in_qm9_domain(entry: Structure) -> bool:
    """QM9's molecules have at most nine heavy atoms, none heavier than fluorine."""
    return bool((entry.numbers > 1).sum() <= 9 and entry.numbers.max() <= 9)


def _write_results(selection: Selection, directory: Path) -> None:
    selected_path, fingerprint_path, skipped_path, plot_path = (directory / p for p in _PRODUCTS)
    library, fingerprints = selection.library, selection.fingerprints
    rows = ((entry.number, entry.name, len(entry.numbers)) for entry in selection.entries)
    write_csv(selected_path, ["number", "name", "atoms"], rows)
    used_types = np.flatnonzero(fingerprints.max(0) > USED_SHARE)
    pairs = zip(library.entries, fingerprints[:, used_types].astype(float).round(4), strict=True)
    header = ["number", "name", *(f"type_{index}" for index in used_types)]
    write_csv(fingerprint_path, header, ((e.number, e.name, *row.tolist()) for e, row in pairs))
    write_csv(skipped_path, ["reason"], zip(library.failures))
    save_figure(plot_subset(fingerprints, selection.indices), plot_path)
