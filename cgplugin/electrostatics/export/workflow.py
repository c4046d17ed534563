"""Predict the multipoles of a file of molecules and export them, skipping invalid records."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import joblib

from cgplugin.chemistry.inputs import parse_smiles
from cgplugin.chemistry.records import Record, get_source_path, prepare_records, read_records
from cgplugin.electrostatics.export.formats import (
    ExportContext,
    ExportFormat,
    ExportOptions,
    select_format,
)
from cgplugin.errors import InputError
from cgplugin.multipoles.model import MultipoleModel, Prediction, as_multipole_model
from cgplugin.runtime.files import PathLike, write_atomically, write_text
from cgplugin.runtime.outputs import reserve_files
from cgplugin.runtime.progress import Progress, ignore_progress
from cgplugin.runtime.workers import create_process_pool

_PICTURE_SUFFIXES = (".png", ".svg", ".pdf")
_CHUNK_SIZE = 100  # records per task
# Costs are relative to the prediction for one record that has coordinates.
_POOL_START_COST = 1500  # a worker process takes a second to start
_EMBEDDING_COST = 20


@dataclass
class PredictionSummary:
    """What `predict_file` has written, and one message per record that failed."""

    molecule_count: int = 0
    failures: list[str] = field(default_factory=list)
    notes: Counter[str] = field(default_factory=Counter)  # the molecule count of each note
    first_prediction: Prediction | None = None
    paths: list[Path] = field(default_factory=list)
    caveat: str = ""  # what the files omit

    def add(self, other: "PredictionSummary") -> None:
        """Add the results of later records."""
        self.molecule_count += other.molecule_count
        self.failures += other.failures
        self.notes += other.notes
        self.first_prediction = self.first_prediction or other.first_prediction


@dataclass(frozen=True)
class _ExportJob:
    model: MultipoleModel
    charge: int | None
    file_format: ExportFormat
    options: ExportOptions


def predict_file(
    source: PathLike,
    output: PathLike,
    *,
    picture: PathLike | None = None,
    model: MultipoleModel | PathLike = "multipoles",
    charge: int | None = None,
    options: ExportOptions | None = None,
    device: str = "cpu",
    scheduler: str | None = None,
    overwrite: bool = False,
    progress: Progress = ignore_progress,
) -> PredictionSummary:
    """Write the multipoles of `source`, a file or a SMILES, in the format of `output`'s suffix.

    `picture` is a .png, .svg or .pdf of the first molecule's surface potential. If no record
    succeeds, nothing is written.
    """
    paths, options = [Path(output)], options or ExportOptions()
    file_format = select_format(paths[0], options)
    if file_format.companion:
        paths.append(paths[0].with_suffix(file_format.companion[0]))
    if picture is not None:
        if Path(picture).suffix.lower() not in _PICTURE_SUFFIXES:
            raise InputError(
                f"`picture` must end in {' or '.join(_PICTURE_SUFFIXES)}, got {picture}"
            )
        paths.append(Path(picture))
    job = _ExportJob(as_multipole_model(model).on(device), charge, file_format, options)
    inputs = [get_source_path(source), *job.model.source_paths]
    with reserve_files(paths, inputs=inputs, overwrite=overwrite):
        summary = _write_predictions(source, paths, job, scheduler, progress)
        if picture is not None and summary.first_prediction:
            _write_picture(Path(picture), summary.first_prediction)
    return summary


def _write_picture(path: Path, prediction: Prediction) -> None:
    from cgplugin.multipoles.reports.plots import plot_surface_potential

    with write_atomically(path) as temporary_path:
        plot_surface_potential(prediction).savefig(temporary_path, format=path.suffix[1:], dpi=120)


def _write_predictions(
    source: PathLike, paths: list[Path], job: _ExportJob, scheduler: str | None, progress: Progress
) -> PredictionSummary:
    """Write `paths[0]`, and the format's companion file, if it has one, to `paths[1]`."""
    records, file_format = read_records(source), job.file_format
    if file_format.is_single_molecule and len(records) > 1:
        raise InputError(f"{paths[0]} can hold one molecule, but {source} has {len(records)}")
    chunk_size = max(1, _CHUNK_SIZE // job.options.conformers)
    task_progress = progress if len(records) == 1 and not scheduler else ignore_progress
    tasks = [
        joblib.delayed(_export_chunk)(records[start : start + chunk_size], job, task_progress)
        for start in range(0, len(records), chunk_size)
    ]
    embedding_count = job.options.conformers - 1 + (records[0].parser is parse_smiles)
    cost = len(records) * (file_format.relative_cost + _EMBEDDING_COST * embedding_count)
    summary = PredictionSummary(paths=paths, caveat=file_format.caveat)
    pool = create_process_pool(len(tasks) if cost > _POOL_START_COST else 1, "generator", scheduler)
    with pool, write_atomically(paths[0]) as path, path.open("w", encoding="utf-8") as file:
        file.write(file_format.header)
        for text, chunk_summary in pool(tasks):
            file.write(file_format.separator * bool(summary.molecule_count and text) + text)
            summary.add(chunk_summary)
            if len(tasks) > 1:
                progress("Predicting", summary.molecule_count + len(summary.failures), len(records))
        if summary.first_prediction is None:
            suffix = f"; all {len(records)} records failed" * (len(records) > 1)
            raise InputError(summary.failures[0] + suffix)
        file.write(file_format.footer)
        if file_format.companion:
            write_text(paths[1], file_format.companion[1](summary.first_prediction))
    return summary


def _export_chunk(
    records: Sequence[Record], job: _ExportJob, progress: Progress
) -> tuple[str, PredictionSummary]:
    """Return the text of the records that succeed, and the summary of all."""
    structures, failures = prepare_records(records, lambda m: job.model.prepare(m, job.charge))
    texts, summary = [], PredictionSummary(failures=failures)
    valid_records = (record for record in records if record.number in structures)
    predictions = job.model.predict_prepared(structures.values())
    for record, prediction in zip(valid_records, predictions, strict=True):
        try:
            context = ExportContext(prediction, record, job.options, job.model, progress)
            texts.append(job.file_format.render(context))
            summary.add(PredictionSummary(1, [], Counter(prediction.structure.notes), prediction))
        except (ValueError, RuntimeError) as error:  # from cgplugin or RDKit
            failures.append(record.format_failure(error))
    return job.file_format.separator.join(texts), summary
