"""Find the types, moieties and beads of a library of molecules."""

from cgplugin.io.libraries import Library, Source, read_library
from cgplugin.moinn.model import MoINN
from cgplugin.moinn.moieties import check_bead_size
from cgplugin.reports.moieties.statistics import MoietyStatistics, MoleculeAssignment
from cgplugin.reports.moieties.writers import PRODUCTS, write_statistics
from cgplugin.runtime.files import PathLike
from cgplugin.runtime.outputs import reserve_directory
from cgplugin.runtime.progress import Progress, ignore_progress
from cgplugin.workflows.library_outputs import list_input_files, lock_results


def find_moieties(
    source: Source,
    output_directory: PathLike | None = None,
    *,
    model: MoINN | PathLike = "moinn",
    bead_size: int | None = None,
    sample: int | None = None,
    pictures: int = 1_000,
    overwrite: bool = False,
    progress: Progress = ignore_progress,
) -> MoietyStatistics:
    """Return the moieties and beads of the molecules in `source`, or of a random `sample` of them.

    `bead_size` is the maximum number of heavy atoms in a bead. An `output_directory` receives the
    CSV tables, an HTML report, and drawings of the first `pictures` molecules.
    """
    check_bead_size(bead_size)
    inputs = list_input_files(source, model)
    with lock_results(output_directory, PRODUCTS, inputs, overwrite) as directory:
        model = MoINN.load(model)
        library = read_library(source, elements=model.elements, sample=sample, progress=progress)
        statistics = take_census(library, model, bead_size, progress)
        if directory:
            with reserve_directory(directory, PRODUCTS, inputs=inputs, overwrite=overwrite):
                write_statistics(statistics, directory, pictures, bead_size is not None, progress)
    return statistics


def take_census(
    library: Library,
    model: MoINN,
    bead_size: int | None = None,
    progress: Progress = ignore_progress,
) -> MoietyStatistics:
    """Assign the types, moieties and beads of every entry of `library`. No file is written."""
    molecules = []
    for entry, rows in zip(library.entries, model.assign_each(library.molecules()), strict=True):
        molecules.append(MoleculeAssignment.from_assignments(entry, rows, bead_size))
        progress("Assigning types", len(molecules), len(library))
    return MoietyStatistics(library, molecules)
