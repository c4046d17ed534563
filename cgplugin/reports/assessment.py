"""The criterion by which a model passes or fails its comparison with the reference.

Every observable has a deviation from the reference, a tolerance, and a sampling noise. The model
fails if a deviation exceeds its tolerance by more than the noise can explain. It passes if every
deviation, noise included, is within its tolerance, and the noise is small enough to decide.
Otherwise the comparison is inconclusive.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from cgplugin.cg.verdict import Verdict
from cgplugin.numerics.statistics import compute_js_divergence
from cgplugin.reports.observables import ObservableAccumulator
from cgplugin.reports.sampling import estimate_js_noise, merge_bins

JS_TOLERANCE = 0.05
_RADIAL_TOLERANCE = 0.1
_CONTACT_TOLERANCE = 0.2
_PRIOR_TOLERANCE = 0.01  # of the JS divergence, by which the model may be worse than its prior
_NOISE_MARGIN = 3.0
# With fewer, the noise estimate is unreliable: 10 exact frames exceed the margin in 10% of tests.
_MIN_EFFECTIVE_FRAMES = 100
_MAX_NOISE_FRACTION = 0.5  # of the tolerance, for a pass
# Merging bins never raises a divergence and lowers its noise, so a short run can still fail.
_MERGE_FACTORS = (1, 3, 10)
_SURFACE_MERGE_FACTOR = 3  # a pass is judged in bins of 18°; those of 6° are mostly noise
_BONDED_RESIDUES = 2  # along the chain, which are always in contact
_JS = "JS divergence"


@dataclass(frozen=True)
class Deviation:
    """The difference between a model and its reference in one observable."""

    observable: str  # as named in the verdict; several deviations can share a name
    metric: str
    value: float
    noise: float  # the typical `value` of an exact model; NaN if it cannot be estimated
    lower_bound: float  # of the deviation that infinite sampling would give
    tolerance: float
    label: str = ""  # of the beads, residue or pair of types

    @property
    def is_excessive(self) -> bool:
        """Whether the deviation exceeds the tolerance by more than the noise can explain."""
        return self.lower_bound > self.tolerance

    @property
    def is_acceptable(self) -> bool:
        """Whether the deviation is within the tolerance, and the noise small enough to decide."""
        return self.value <= self.tolerance and self.noise <= _MAX_NOISE_FRACTION * self.tolerance

    def __str__(self) -> str:
        return (
            f"{self.metric} {self.value:.3f}{f' for {self.label}' if self.label else ''}, "
            f"sampling noise {format_noise(self.noise, 3)}, tolerance {self.tolerance:g}"
        )


def format_noise(noise: float, digits: int = 4) -> str:
    """Return `noise` with `digits` decimals, or "unknown" if it is NaN."""
    return f"{noise:.{digits}f}" if np.isfinite(noise) else "unknown"


def assess_model(ensembles: Mapping[str, ObservableAccumulator]) -> Verdict:
    """Return the verdict on the "Model" ensemble, given the "Reference" and any "Prior alone"."""
    model, reference = ensembles["Model"], ensembles["Reference"]
    deviations = list(measure_deviations(model, reference))
    divergences = _select_divergences(deviations)
    metrics = _collect_metrics(deviations)
    metrics |= {"frames": model.frames, "mirrored": model.mirrored, "broken": model.broken}
    failures = []
    if model.mirrored or model.broken:
        failures.append(
            f"the molecule did not stay intact ({model.mirrored:,} mirrored and {model.broken:,} "
            f"broken frames of {model.frames:,})"
        )
    frame_counts = {"run": model.effective_frames, "reference": reference.effective_frames}
    name, frame_count = min(frame_counts.items(), key=lambda item: item[1])
    if frame_count < _MIN_EFFECTIVE_FRAMES:
        if failures:
            return Verdict("failed", failures[0], metrics)
        reason = (
            f"the {name} is too short to judge the model ({frame_count:.0f} effective frames; "
            f"expected {_MIN_EFFECTIVE_FRAMES} or more)"
        )
        return Verdict("unchecked", reason, metrics)
    if excessive := [deviation for deviation in deviations if deviation.is_excessive]:
        failures.append(f"the model differs from its reference in {_describe(excessive)}")
    if divergences and "Prior alone" in ensembles:
        prior = _select_divergences(measure_deviations(ensembles["Prior alone"], reference))
        metrics["prior_js_divergence"] = prior_value = max(d.value for d in prior)
        upper_bound = np.max([d.value + _NOISE_MARGIN * d.noise for d in prior])
        lower_bound = max(_compute_lower_bound(d.value, d.noise) for d in divergences)
        if lower_bound > upper_bound + _PRIOR_TOLERANCE:
            failures.append(
                f"the model is worse than its prior alone (largest {_JS} "
                f"{metrics['js_divergence']:.3f} against {prior_value:.3f})"
            )
    if failures:
        return Verdict("failed", ", and ".join(failures), metrics)
    if not deviations:
        return Verdict("unchecked", "the model has no observable that can be compared", metrics)
    if undecided := [deviation for deviation in deviations if not deviation.is_acceptable]:
        reason = f"the reference or the run is too short to judge {_describe(undecided)}"
        return Verdict("unchecked", reason, metrics)
    return Verdict("passed", "the model is close to its reference in all observables", metrics)


def measure_deviations(
    model: ObservableAccumulator, reference: ObservableAccumulator
) -> Iterator[Deviation]:
    """Yield the deviation in every observable that both ensembles have."""
    yield from compare_radial_distributions(model, reference)
    for name, histogram in model.shapes.items():
        yield compare_histograms(f"the {name}", histogram, reference.shapes[name])
    if contacts := compare_contacts(model, reference):
        yield contacts
    for key, surface in model.surfaces.items():
        residue = model.spec.format_residue(key)
        yield compare_histograms("φ and ψ", surface, reference.surfaces[key], residue)
    for kind in model.histograms:
        yield from compare_coordinates(model, reference, kind)


def compare_coordinates(
    model: ObservableAccumulator, reference: ObservableAccumulator, kind: str
) -> list[Deviation]:
    """Return the JS divergence of each internal coordinate of `kind`, such as "bonds"."""
    labels = map(model.spec.labels.format_beads, model.spec.coordinates.beads[kind])
    rows = zip(model.histograms[kind], reference.histograms[kind], labels, strict=True)
    return [compare_histograms(kind, *row) for row in rows]


def compare_histograms(
    observable: str, actual: np.ndarray, expected: np.ndarray, label: str = ""
) -> Deviation:
    """Return the JS divergence of two histograms, (groups, bins) or (groups, bins, bins)."""
    estimates = {}
    for factor in _MERGE_FACTORS:
        first, second = merge_bins(actual, factor), merge_bins(expected, factor)
        divergence = compute_js_divergence(first.sum(0), second.sum(0))
        estimates[factor] = divergence, estimate_js_noise(first, second)
    lower_bound = max(_compute_lower_bound(*estimate) for estimate in estimates.values())
    value, noise = estimates[_SURFACE_MERGE_FACTOR if actual.ndim > 2 else 1]
    return Deviation(observable, _JS, value, noise, lower_bound, JS_TOLERANCE, label)


def compare_radial_distributions(
    model: ObservableAccumulator, reference: ObservableAccumulator
) -> list[Deviation]:
    """Return the largest difference in g(r) for each pair of bead types, if periodic."""
    if not (model.radial and reference.radial):
        return []
    actual, expected = model.radial.compute_curves(), reference.radial.compute_curves()
    first, second = model.radial.estimate_variances(), reference.radial.estimate_variances()
    return [
        _find_largest_difference(
            "the radial distribution",
            actual[pair] - expected[pair],
            first[pair] + second[pair],
            _RADIAL_TOLERANCE,
            pair,
        )
        for pair in actual
        if pair in expected
    ]


def compare_contacts(
    model: ObservableAccumulator, reference: ObservableAccumulator
) -> Deviation | None:
    """Return the largest difference in a contact's probability, or None for a short chain."""
    actual, expected = model.contacts, reference.contacts
    if actual is None or expected is None:
        return None
    variances = model.estimate_contact_variances() + reference.estimate_contact_variances()
    pairs = np.triu_indices(len(actual), _BONDED_RESIDUES + 1)
    differences = (actual - expected)[pairs]
    worst, residues = np.abs(differences).argmax(), model.spec.labels.distinct_residues
    label = " – ".join(residues[indices[worst]] for indices in pairs)
    return _find_largest_difference(
        "contacts", differences, variances[pairs], _CONTACT_TOLERANCE, label
    )


def _find_largest_difference(
    observable: str, differences: np.ndarray, variances: np.ndarray, tolerance: float, label: str
) -> Deviation:
    """The largest standard error is used for all elements, since individual ones are imprecise."""
    value, noise = float(np.abs(differences).max()), float(np.sqrt(variances.max()))
    lower_bound = _compute_lower_bound(value, noise)
    return Deviation(observable, "largest difference", value, noise, lower_bound, tolerance, label)


def _compute_lower_bound(value: float, noise: float) -> float:
    return max(0.0, value - _NOISE_MARGIN * noise) if np.isfinite(noise) else 0.0


def _select_divergences(deviations: Iterable[Deviation]) -> list[Deviation]:
    return [deviation for deviation in deviations if deviation.metric == _JS]


def _collect_metrics(deviations: list[Deviation]) -> dict[str, float]:
    """Return the largest deviation of each kind with its noise, under their stored keys."""
    keys = {"the radial distribution": "radial_error", "contacts": "contact_error"}
    metrics: dict[str, float] = {}
    for deviation in sorted(deviations, key=lambda deviation: deviation.value):
        key = keys.get(deviation.observable, "js_divergence")
        metrics |= {key: deviation.value, f"{key}_noise": deviation.noise}
    return {key: value for key, value in metrics.items() if np.isfinite(value)}


def _describe(deviations: list[Deviation]) -> str:
    observables = ", ".join(dict.fromkeys(deviation.observable for deviation in deviations))
    worst = max(deviations, key=lambda deviation: deviation.value / deviation.tolerance)
    return f"{observables} (worst: {worst})"
