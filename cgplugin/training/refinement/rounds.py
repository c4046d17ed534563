"""Relative-entropy refinement: adjust the model until its trial runs match the reference."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cgplugin.cg.forcefield import ForceField, load_force_field
from cgplugin.training.jobs import JobContext
from cgplugin.training.refinement.network import ReweightingConfig, take_reweighting_step
from cgplugin.training.refinement.tables import take_newton_step
from cgplugin.training.refinement.trial_runs import RefinementTarget
from cgplugin.training.settings import Settings
from cgplugin.training.splits import DatasetSplit
from cgplugin.training.validation import UNSTABLE_SCORE, evaluate_trial_run

_LEARNING_RATE_FACTOR = 0.2  # relative to force matching
# Without forces, systems up to this size use the full rate; in larger ones the changes add up.
_FULL_RATE_BEAD_COUNT = 6
_TABLE_ROUND_FRACTION = 1 / 3  # for a fold, or without forces, these first rounds fit the tables
_TIE_RATIO = 1.25  # validation frames are few, and cannot rank scores that are closer than this


def refine_force_field(
    force_field: ForceField, splits: Sequence[DatasetSplit], settings: Settings, job: JobContext
) -> ForceField:
    """Return the last round's model that scores about as well as the best, with its verdict.

    Each round scores the previous round's model and writes a checkpoint, so a final, extra round
    scores the last model.
    """
    total_count = settings.refine_rounds + 1
    job.progress("Refinement", 0, total_count)
    targets = [RefinementTarget(force_field, split) for split in splits]
    models, scores = [force_field], []
    for index in range(total_count):
        path = job.checkpoint_directory / f"round-{index + 1}.checkpoint"
        if path.exists():
            models.append(load_force_field(path))
            scores = models[-1].provenance["refinement_scores"]
            continue
        model, score = _run_round(models[-1], targets, index, settings, job.device)
        scores = [*scores, score]
        models.append(replace(model, provenance=model.provenance | {"refinement_scores": scores}))
        models[-1].save(path)
        job.progress("Refinement", index + 1, total_count, f"validation JS divergence {score:.2g}")
    # An unstable round never ties with a stable one.
    max_score = max(min(scores), min(_TIE_RATIO * min(scores), np.nextafter(UNSTABLE_SCORE, 0)))
    selected = max(index for index, score in enumerate(scores) if score <= max_score)
    noise = float(np.mean([target.estimate_noise() for target in targets]))
    verdict = evaluate_trial_run(scores[selected], noise)
    record = {"refinement_scores": scores, "refinement_round": selected}
    return replace(models[selected], provenance=force_field.provenance | record, verdict=verdict)


def _run_round(
    model: ForceField,
    targets: Sequence[RefinementTarget],
    index: int,
    settings: Settings,
    device: str,
) -> tuple[ForceField, float]:
    """Return the model after round `index`, and the score of `model` before it."""
    round_count, rng = settings.refine_rounds, np.random.default_rng([settings.seed, index])
    # Early rounds correct large errors, which need little sampling.
    sampling_fraction = float(np.clip(((index + 1) / round_count) ** 2, 0.2, 1))
    runs = [target.run_trial(model, sampling_fraction, rng) for target in targets]
    is_stable = all(run.is_stable for run in runs)
    score = float(np.mean([run.compute_score() for run in runs])) if is_stable else UNSTABLE_SCORE
    if index == round_count:
        return model, score
    # Later rounds take shorter steps, which averages out the noise of their runs.
    damping = 0.2 + max(0.0, index - 0.7 * round_count) / 2
    datasets = [target.split.training for target in targets]
    has_forces = any(data.has_forces for data in datasets)
    needs_tables = not has_forces or "contacts" in model.prior
    if model.cell is not None or (needs_tables and index < _TABLE_ROUND_FRACTION * round_count):
        run_sums = [run.spline_sums for run in runs]
        reference_sums = [target.reference_sums for target in targets]
        pressures = [p for run in runs if (p := run.compute_excess_pressure(settings.pressure))]
        return take_newton_step(model, run_sums, reference_sums, 0.3 + damping, pressures), score
    size_factor = min(1.0, (_FULL_RATE_BEAD_COUNT / max(len(d.mapping) for d in datasets)) ** 0.5)
    factor = _LEARNING_RATE_FACTOR if has_forces else size_factor
    learning_rate = factor * settings.preset.learning_rate / (1 + damping)
    config = ReweightingConfig(sampling_fraction, learning_rate, damping, device)
    return take_reweighting_step(model, runs, config, rng), score
