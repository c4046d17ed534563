"""The observables of a run and its reference, and a text summary of their differences."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cgplugin.cg.verdict import Verdict
from cgplugin.reports.assessment import (
    JS_TOLERANCE,
    Deviation,
    assess_model,
    format_noise,
    measure_deviations,
)
from cgplugin.reports.ensemble import KINDS, surface_scores
from cgplugin.reports.observables import MAX_R_HAT, ObservableAccumulator, ObservableSpec

_MAX_LISTED_RESIDUES = 3
_MAX_LISTED_TORSIONS = 40  # except in a peptide


@dataclass(frozen=True)
class Comparison:
    """Ensembles with the same observables. Methods compare the one called `name` to "Reference"."""

    spec: ObservableSpec
    ensembles: dict[str, ObservableAccumulator]  # "Reference", "Model" and optional "Prior alone"
    swap_counts: list[list[int]]  # accepted and attempted replica exchanges; empty if not tempered

    @cached_property
    def verdict(self) -> Verdict:
        """Whether the model passed or failed, or the samples were too few to decide."""
        return assess_model(self.ensembles)

    @cached_property
    def _deviations(self) -> dict[str, list[Deviation]]:
        reference = self.ensembles["Reference"]
        others = {name: e for name, e in self.ensembles.items() if e is not reference}
        return {name: list(measure_deviations(e, reference)) for name, e in others.items()}

    def get_deviations(self, name: str, observable: str) -> list[Deviation]:
        """Return the deviations in `observable`, such as "bonds", in the order of `spec`."""
        return [d for d in self._deviations[name] if d.observable == observable]

    def get_largest_deviation(self, name: str, observable: str) -> Deviation | None:
        """Return the largest of `get_deviations`, or None if there is none."""
        return max(self.get_deviations(name, observable), key=lambda d: d.value, default=None)

    def estimate_surface_noise(self, name: str, residue: str) -> float:
        """Return the JS divergence of the residue's φ and ψ that an exact model would have."""
        return self.ensembles[name].noise(residue) + self.ensembles["Reference"].noise(residue)

    def compute_surface_scores(self, name: str, residue: str) -> dict[str, float]:
        """Return the `surface_scores` of the residue's φ and ψ."""
        return surface_scores(*(self.ensembles[n].surface(residue) for n in (name, "Reference")))

    def sort_residues(self) -> list[str]:
        """Return the residues with φ and ψ, in descending order of the model's JS divergence."""
        residues = self.spec.coordinates.backbone
        return sorted(residues, key=lambda r: -self.compute_surface_scores("Model", r)["js"])


def summarize_comparison(comparison: Comparison) -> list[str]:
    """Return sentences on the molecule's integrity, the verdict, convergence and the metrics."""
    return [
        _describe_integrity(comparison),
        f"Verdict: {comparison.verdict.status}; {comparison.verdict.reason}.",
        *_describe_convergence(comparison),
        *_describe_metrics(comparison),
    ]


def _describe_integrity(comparison: Comparison) -> str:
    model = comparison.ensembles["Model"]
    frames = f"{model.frames:,} {'single-molecule frames' if model.radial else 'frames'}"
    if model.mirrored or model.broken:
        return (
            f"The molecule did not stay intact: of {frames}, {model.mirrored:,} have an inverted "
            f"stereocenter and {model.broken:,} a broken bond."
        )
    is_chiral = len(comparison.spec.coordinates.stereocenters) > 0
    return f"All {frames} are intact{' and have the correct chirality' * is_chiral}."


def _describe_convergence(comparison: Comparison) -> Iterator[str]:
    run, reference = (comparison.ensembles[name].compute_r_hat() for name in ("Model", "Reference"))
    if run is None:
        yield "The run's convergence is unknown, since it has no independent replicas."
    elif run[1] < MAX_R_HAT:
        yield f"The replicas agree with each other (maximum R̂ {run[1]:.2f})."
    else:
        yield (
            f"The replicas do not agree with each other (R̂ {run[1]:.2f} for the {run[0]}). "
            "They still depend on their initial structures; run longer, or set `tempering`."
        )
    if reference and reference[1] >= MAX_R_HAT:
        yield (
            f"The reference has not converged: its quarters differ in the {reference[0]} "
            f"(R̂ {reference[1]:.2f}). Agreement with it does not validate the model; extend it."
        )
    if comparison.swap_counts:
        accepted, attempted = np.array(comparison.swap_counts)
        rates = accepted / attempted.clip(1)
        yield (
            f"Tempering: {rates.min():.0%} to {rates.max():.0%} of swaps were accepted. Frames at "
            "all temperatures are reweighted to the lowest."
        )


def _describe_metrics(comparison: Comparison) -> Iterator[str]:
    model, reference = comparison.ensembles["Model"], comparison.ensembles["Reference"]
    for deviation in comparison.get_deviations("Model", "the radial distribution"):
        yield (
            f"Radial distribution of {deviation.label}: at most {deviation.value:.3f} from the "
            f"reference's (sampling noise {format_noise(deviation.noise, 3)})."
        )
    for name in model.shapes:
        actual, expected = (
            f"{mean:.2f}" + f" ± {error:.2f}" * (error > 0)
            for mean, error in (model.compute_mean(name), reference.compute_mean(name))
        )
        divergence = _format_divergence(*comparison.get_deviations("Model", f"the {name}"))
        yield f"Mean {name}: {actual} Å, and {expected} in the reference; {divergence}."
    for deviation in comparison.get_deviations("Model", "contacts"):
        yield (
            f"Contacts between residues: probabilities differ by up to {deviation.value:.2f}, for "
            f"{deviation.label} (sampling noise {format_noise(deviation.noise, 2)})."
        )
    for key in comparison.sort_residues()[:_MAX_LISTED_RESIDUES]:
        js, baselines = comparison.compute_surface_scores("Model", key)["js"], []
        if "Prior alone" in comparison.ensembles:
            prior_js = comparison.compute_surface_scores("Prior alone", key)["js"]
            baselines.append(f"prior alone {prior_js:.4f}")
        noise = comparison.estimate_surface_noise("Model", key)
        baselines.append(f"sampling noise {format_noise(noise)}")
        yield (
            f"φ/ψ of {comparison.spec.format_residue(key)}: JS divergence {js:.4f} from the "
            f"reference ({', '.join(baselines)})."
        )
    yield from _describe_coordinates(comparison)


def _describe_coordinates(comparison: Comparison) -> Iterator[str]:
    torsions = sorted(comparison.get_deviations("Model", "torsions"), key=lambda d: -d.value)
    is_peptide = comparison.spec.labels.names.count("CA") > 1
    limit = _MAX_LISTED_RESIDUES if is_peptide else _MAX_LISTED_TORSIONS
    for deviation in torsions[:limit]:
        yield f"Torsion {deviation.label}: {_format_divergence(deviation)}."
    if len(torsions) > limit:
        yield f"The other torsions, {len(torsions) - limit:,} of {len(torsions):,}, differ less."
    for kind in KINDS[1:]:
        worst = comparison.get_largest_deviation("Model", kind)
        if worst and worst.value > JS_TOLERANCE:
            yield f"Worst {kind[:-1]}, {worst.label}: {_format_divergence(worst)}."


def _format_divergence(deviation: Deviation) -> str:
    return f"JS divergence {deviation.value:.4f} (sampling noise {format_noise(deviation.noise)})"
