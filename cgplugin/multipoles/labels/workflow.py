"""A parallel, resumable job that computes DFT labels and continues after failures."""

import importlib.util
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import joblib
import numpy as np

from cgplugin import modelfile
from cgplugin.chemistry.stereo import format_smiles
from cgplugin.chemistry.structure import Structure
from cgplugin.errors import CGPluginError, InputError, OutputExistsError
from cgplugin.multipoles import tensors
from cgplugin.multipoles.assumed_charge import check_assumed_charge
from cgplugin.multipoles.labels import records
from cgplugin.multipoles.labels.records import LabeledConformer
from cgplugin.multipoles.surface import surface_points
from cgplugin.runtime.files import PathLike
from cgplugin.runtime.memory import get_total_memory
from cgplugin.runtime.outputs import Inputs, reject_resume_with_overwrite, reserve_files
from cgplugin.runtime.progress import Progress, ignore_progress
from cgplugin.runtime.workers import count_cores, create_process_pool

MAX_ATOMS = 100
_MAX_ATOMIC_NUMBER = 36  # def2 bases replace the core electrons of heavier atoms, which MBIS needs
_ESP_DENSITY = 0.5  # points per Å²
_METHOD = "PBE0/def2-TZVP with density fitting in PySCF; MBIS"  # stored, and compared on resuming


def label_structure(structure: Structure, megabytes: float = 4000) -> LabeledConformer:
    """Return the MBIS multipoles, and the potential at twice the van der Waals radii."""
    from cgplugin.multipoles.labels import dft

    numbers, positions = structure.numbers, structure.positions
    if len(numbers) > MAX_ATOMS:
        raise InputError(f"structure must have at most {MAX_ATOMS} atoms, got {len(numbers)}")
    if numbers.max() > _MAX_ATOMIC_NUMBER:
        atom_label = structure.format_atom_label(int(numbers.argmax()))
        raise InputError(f"{atom_label} is heavier than krypton, the last supported element")
    check_assumed_charge(structure)
    points = surface_points(numbers, positions, density=_ESP_DENSITY)
    moments, potential = dft.compute_labels(numbers, positions, structure.charge, points, megabytes)
    return LabeledConformer(
        structure,
        tensors.pack_all(moments),
        np.column_stack([points, potential]),
        smiles=format_smiles(structure.lewis) if structure.lewis else "",
    )


@contextmanager
def reserve_labels(
    output: Path, *, inputs: Inputs, resume: bool, overwrite: bool
) -> Iterator[None]:
    """Lock the label file `output` for the block. Raise at once if the job cannot run."""
    if not importlib.util.find_spec("pyscf"):
        raise CGPluginError("labeling needs PySCF; run: pip install 'cgplugin[label]'")
    if output.suffix != ".safetensors":
        raise InputError(f"`output` must end in .safetensors, got {output}")
    reject_resume_with_overwrite(resume, overwrite)
    with reserve_files([output], inputs=inputs, overwrite=True):
        if output.is_file() and not (resume or overwrite):
            raise OutputExistsError(
                f"{output} exists; pass `resume=True` to add to it, or `overwrite=True` to "
                "start again"
            )
        yield


def label_structures(
    structures: Sequence[Structure],
    output: PathLike,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    megabytes: float = 4000,
    resume: bool = False,
    overwrite: bool = False,
    progress: Progress = ignore_progress,
) -> list[str]:
    """Write labels to `output` as they are computed, and return a message for each failure.

    `megabytes` is the memory budget of one worker, and `scheduler` is a Dask scheduler's address.
    With `resume`, every label in `output` is kept and is not computed again.
    """
    output, workers = Path(output), workers or count_cores()
    if not scheduler:  # a smaller budget selects PySCF's slower algorithm, with the same results
        megabytes = min(megabytes, get_total_memory() / 1e6 / min(workers, count_cores()))
    requested = {records.hash_geometry(structure): structure for structure in structures}
    failures: list[str] = []

    def save_labels() -> None:
        if conformers := [completed[key] for key in requested | completed if key in completed]:
            modelfile.write_contents(output, records.to_stored(conformers, {"method": _METHOD}))

    with ExitStack() as stack:
        stack.enter_context(reserve_labels(output, inputs=(), resume=resume, overwrite=overwrite))
        completed = _read_completed_labels(output) if resume and output.exists() else {}
        jobs = [
            joblib.delayed(_try_labeling)(key, structure, megabytes)
            for key, structure in requested.items()
            if key not in completed
        ]
        if not jobs:
            return failures
        progress("Labeling", len(requested) - len(jobs), len(requested))
        pool = create_process_pool(min(workers, len(jobs)), "generator_unordered", scheduler)
        stack.enter_context(pool)
        stack.callback(save_labels)
        next_save_time = 0.0
        for count, (key, result) in enumerate(pool(jobs), len(requested) - len(jobs) + 1):
            if isinstance(result, str):
                failures.append(f"{requested[key].name}: {result}")
            else:
                completed[key] = result
            if (start := time.monotonic()) > next_save_time:  # saving takes at most 5% of the time
                save_labels()
                next_save_time = start + 20 * (time.monotonic() - start)
            status = f"{len(failures)} failed" if failures else ""
            progress("Labeling", count, len(requested), status)
    return failures


def _read_completed_labels(path: Path) -> dict[str, LabeledConformer]:
    contents = modelfile.read_contents(path, records.KIND)
    if (method := contents.manifest["provenance"].get("method")) != _METHOD:
        raise InputError(
            f"{path} holds labels of the method {method!r}, and `resume=True` would add labels of "
            f"{_METHOD!r}; choose another `output`"
        )
    return {records.hash_geometry(c.structure): c for c in records.from_stored(contents)}


def _try_labeling(
    key: str, structure: Structure, megabytes: float
) -> tuple[str, LabeledConformer | str]:
    try:
        return key, label_structure(structure, megabytes)
    except Exception as error:  # no exception from PySCF may stop the other molecules
        return key, str(error) or type(error).__name__
