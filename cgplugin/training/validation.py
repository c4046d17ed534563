"""Verdicts on a trained or distilled force field, from its own trial runs."""

from collections.abc import Mapping
from dataclasses import replace
from math import log

from cgplugin.cg.verdict import Verdict

UNSTABLE_SCORE = log(2)  # the largest JS divergence
MAX_EXCESS_DIVERGENCE = 0.05
_MAX_NOISE = UNSTABLE_SCORE / 2  # beyond it, a wrong ensemble scores almost as the right one does
# In kT². For 8 beads it is a JS divergence of 0.05, which is an eighth of the variance.
_MAX_ENERGY_VARIANCE_PER_BEAD = 0.05

NOT_VALIDATED = Verdict(
    "unchecked", "not validated; it was trained with `refine_rounds=0`, which runs no trial"
)


def evaluate_trial_run(divergence: float, noise: float) -> Verdict:
    """Return the verdict on a trial run at this JS `divergence` from the validation frames.

    `noise` is the divergence of the training frames from them, which a perfect fit would score.
    """
    metrics = {"trial_js_divergence": divergence, "data_js_divergence": noise}
    if divergence >= UNSTABLE_SCORE:
        reason = "its trial runs were numerically unstable; train on a longer reference"
        return Verdict("failed", reason, metrics)
    if noise > _MAX_NOISE:
        reason = (
            f"the reference's training and validation frames differ by a JS divergence of "
            f"{noise:.2f}, and validation needs at most {_MAX_NOISE:.2f}; run a longer reference"
        )
        return Verdict("failed", reason, metrics)
    comparison = (
        f"its trial run differs from the validation frames by a JS divergence of {divergence:.2g}, "
        f"and the training frames by {noise:.2g}"
    )
    if divergence > noise + MAX_EXCESS_DIVERGENCE:
        remedy = "train on a longer reference, or increase `refine_rounds`"
        limit = f"expected at most {MAX_EXCESS_DIVERGENCE} more"
        return Verdict("failed", f"{comparison} ({limit}); {remedy}", metrics)
    if noise > MAX_EXCESS_DIVERGENCE:
        return Verdict("unchecked", f"{comparison}, which is too noisy to confirm it", metrics)
    return Verdict("passed", comparison, metrics)


def evaluate_student(
    scores: Mapping[str, float], bead_count: int, teacher_verdict: Verdict | None
) -> Verdict:
    """Return the verdict on a student with the `scores` of `compare_models`.

    A student that reproduces its teacher is no better validated than that teacher.
    """
    error = scores["energy_error_kt"]
    max_error = (_MAX_ENERGY_VARIANCE_PER_BEAD * bead_count) ** 0.5
    metrics = {"energy_error_kt": error}
    comparison = f"its energies differ from its teacher's by {error:.2f} kT"
    # The JS divergence in all coordinates bounds that of every histogram, but grows with the size.
    if scores["js_divergence"] > MAX_EXCESS_DIVERGENCE and error > max_error:
        remedy = "increase `frames`, `epochs` or `features`"
        reason = f"{comparison} (expected at most {max_error:.2f}); {remedy}"
        return Verdict("failed", reason, metrics)
    if teacher_verdict and teacher_verdict.status != "passed":
        return replace(teacher_verdict, reason=f"as its teacher: {teacher_verdict.reason}")
    return Verdict("passed", comparison, metrics)
