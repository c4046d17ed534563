"""The jobs that train a multipole model on label files, or score one, and write a report."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cgplugin.chemistry.structure import Structure
from cgplugin.errors import InputError
from cgplugin.modelfile import BUNDLED
from cgplugin.multipoles.architectures import EquivariantArchitecture, MultipoleArchitecture
from cgplugin.multipoles.labels.readers import read_label_sets
from cgplugin.multipoles.labels.records import LabelReader, split_records, subsample_formulas
from cgplugin.multipoles.model import MultipoleModel, as_multipole_model
from cgplugin.multipoles.reports.plots import plot_learning_curves, plot_parity
from cgplugin.multipoles.reports.scores import QUANTITY_UNITS, MultipoleScores, score_model
from cgplugin.multipoles.reports.summary import describe_multipoles, describe_scoring
from cgplugin.reports.html import render_template
from cgplugin.runtime.devices import check_device
from cgplugin.runtime.files import PathLike, write_text
from cgplugin.runtime.outputs import reserve_directory
from cgplugin.runtime.progress import Progress, ignore_progress

_REPORT_NAMES = ("report.html", "scores.json")
_CURVE_FRACTIONS = (1 / 8, 1 / 4, 1 / 2)
_CHECKPOINT_NAMES = {f: f"checkpoint-{100 * f:.0f}.safetensors" for f in (1, *_CURVE_FRACTIONS)}


@dataclass(frozen=True)
class MultipoleTrainingSettings:
    """The options that determine the result of `train_from_files`."""

    # The architecture of a new network, or the model to fine-tune.
    start: MultipoleArchitecture | MultipoleModel = EquivariantArchitecture()  # noqa: RUF009
    epochs: int | None = None  # by default, chosen from the number of conformers
    learning_curve: bool = False  # whether to train three more models on fractions of the data
    seed: int = 0


def train_from_files(
    data: Sequence[PathLike],
    output_directory: PathLike,
    settings: MultipoleTrainingSettings | None = None,
    *,
    esp: PathLike | None = None,
    device: str = "cpu",
    resume: bool = False,
    overwrite: bool = False,
    progress: Progress = ignore_progress,
) -> tuple[MultipoleModel, MultipoleScores]:
    """Train on the label files `data`, and return the model with its scores on the test set.

    `output_directory` receives model.safetensors, report.html, scores.json and the checkpoints.
    `esp` is QMDFAM's file of potentials.
    """
    from cgplugin.multipoles.training.fitting import create_default_schedule, train_model

    check_device(device)
    directory, settings = Path(output_directory), settings or MultipoleTrainingSettings()
    splits = split_records(read_label_sets(data, esp, progress), seed=settings.seed)
    if not splits["train"]:
        raise InputError("data must contain training conformers, got only validation and test sets")
    validation = splits["validation"] or splits["train"]
    test = splits["test"] or validation
    parent = settings.start if isinstance(settings.start, MultipoleModel) else None
    rehearsal = _load_rehearsal_structures(parent) if parent else []

    def train_on_fraction(fraction: float) -> tuple[int, MultipoleModel]:
        training = subsample_formulas(splits["train"], fraction, settings.seed)
        return len(training), train_model(
            settings.start,
            training,
            validation,
            create_default_schedule(settings.start, len(splits["train"]), settings.epochs),
            rehearsal=rehearsal,
            seed=settings.seed,
            device=device,
            checkpoint_path=directory / _CHECKPOINT_NAMES[fraction],
            progress=progress,
        )

    with reserve_directory(
        directory,
        ["model.safetensors", *_REPORT_NAMES],
        [*_CHECKPOINT_NAMES.values()],
        inputs=[*data, esp, *(parent.source_paths if parent else ())],
        resume=resume,
        overwrite=overwrite,
    ):
        full_size, model = train_on_fraction(1.0)
        model.save(directory / "model.safetensors")  # keeps the model if scoring fails
        scores = replace(score_model(model, test, progress), is_training_data=not splits["test"])
        provenance = model.provenance | {"rotation_error": scores.rotation_error}
        model = replace(model, provenance=provenance)
        model.save(directory / "model.safetensors")
        scores_by_size = {}
        if settings.learning_curve:
            # With the full model's elements, every model is scored on the same molecules.
            scores_by_size = {
                size: score_model(replace(subset_model, elements=model.elements), test)
                for size, subset_model in map(train_on_fraction, _CURVE_FRACTIONS)
            } | {full_size: scores}
        _write_report(directory, model, scores, scores_by_size)
    return model, scores


def score_files(
    model: MultipoleModel | PathLike,
    data: Sequence[PathLike],
    output_directory: PathLike | None = None,
    *,
    esp: PathLike | None = None,
    overwrite: bool = False,
    progress: Progress = ignore_progress,
) -> MultipoleScores:
    """Return the scores of `model` on the label files `data`, optionally with a report.

    The report goes to `output_directory`. Of a published split, only the test set is scored.
    """
    model, records = as_multipole_model(model), read_label_sets(data, esp, progress)
    test = [record for record in records if record.split in ("", "test")]
    if output_directory is None:
        return score_model(model, test, progress)
    directory, inputs = Path(output_directory), [*data, esp, *model.source_paths]
    with reserve_directory(directory, _REPORT_NAMES, inputs=inputs, overwrite=overwrite):
        scores = score_model(model, test, progress)
        _write_report(directory, model, scores, {})
    return scores


def _load_rehearsal_structures(model: MultipoleModel) -> list[Structure]:
    """Return the bundled training molecules within the elements and charges of `model`."""
    records = read_label_sets([BUNDLED / "multipoles" / "labels.safetensors"])
    structures = (conformer.structure for conformer in LabelReader(model.elements).read(records))
    return [structure for structure in structures if structure.charge in model.charges]


def _write_report(
    directory: Path,
    model: MultipoleModel,
    scores: MultipoleScores,
    scores_by_size: dict[int, MultipoleScores],
) -> None:
    table = scores.to_table()
    losses = [stage["validation_loss"] for stage in model.provenance.get("stages", [])]
    page = render_template(
        "multipole_page.html",
        "cgplugin.multipoles.reports",
        summary=describe_multipoles(model) | describe_scoring(scores),
        conformer_counts=scores.conformer_counts,
        table=table,
        units=QUANTITY_UNITS,
        parity_plots={group: plot_parity(scores, group) for group in table},
        learning_curves=plot_learning_curves(losses, scores_by_size) if losses else None,
    )
    write_text(directory / "report.html", page)
    write_text(directory / "scores.json", json.dumps(table, indent=1))
