"""Short text summaries of multipole models, predictions and scores."""

import numpy as np
from ase.data import chemical_symbols

from cgplugin.multipoles.model import MultipoleModel, Prediction
from cgplugin.multipoles.reports.scores import QUANTITY_UNITS, MultipoleScores
from cgplugin.units import DEBYE


def describe_multipoles(model: MultipoleModel) -> dict[str, str]:
    """Return the network, the domain and the training history of `model`, keyed by caption."""
    weight_count = sum(array.size for array in model.weights.values())
    summary = {
        "Network": f"{model.architecture}; {weight_count:,} weights",
        "Elements": " ".join(chemical_symbols[number] for number in model.elements),
        "Fragment charges": " ".join(map(str, model.charges)),
        "Trained orders": ", ".join(model.orders),
    }
    for number, stage in enumerate(model.provenance.get("stages", []), 1):
        summary[f"Training stage {number}"] = (
            f"{len(stage['validation_loss'])} epochs on {stage['computed_labels']:,} computed and "
            f"{stage['model_labelled']:,} model-labeled conformers"
        ) + (f", of which {stage['skipped']:,} were unusable" if stage["skipped"] else "")
    if errors := model.provenance.get("rotation_error"):
        text = ", ".join(f"{order} {error:.1e}" for order, error in errors.items())
        summary["Rotation error"] = f"{text} (mean, e·Åⁿ)"
    return summary


def describe_scoring(scores: MultipoleScores) -> dict[str, str]:
    """Return the numbers of scored and skipped conformers, keyed by caption."""
    summary = {"Scored": f"{sum(scores.conformer_counts.values()):,} conformers"}
    if scores.model_labeled_count:
        summary["Scored"] += f", {scores.model_labeled_count:,} of them model-labeled"
    if scores.is_training_data:
        summary["Scored"] += ", which were used in training: no molecule was left for a test set"
    if scores.skipped:
        summary["Skipped"] = f"{len(scores.skipped):,}; the first: {scores.skipped[0]}"
    return summary


def format_score_table(scores: MultipoleScores) -> list[str]:
    """Return the lines of a table with each quantity's metrics over all elements."""
    lines = []
    for group, quantities in scores.to_table().items():
        title = f"{group.capitalize()} ({scores.conformer_counts[group]:,})"
        lines.append(f"\n{title:<38}{'MAE':>9}{'RMSD':>9}{'R²':>9}{'Pearson':>9}")
        for quantity, elements in quantities.items():
            values = (elements["all"][name] for name in ("mae", "rmsd", "r2", "pearson"))
            cells = "".join(f"{'–':>9}" if value is None else f" {value:8.4f}" for value in values)
            lines.append(f"{f'{quantity} ({QUANTITY_UNITS[quantity]})':<38}{cells}")
    return lines


def describe_prediction(prediction: Prediction) -> str:
    """Return one line with the name, the size, the charge and the dipole moment in debye."""
    structure = prediction.structure
    dipole = np.linalg.norm(prediction.molecular_moment(1, structure.center_of_mass)) / DEBYE
    size = f"{len(structure)} atom{'s' * (len(structure) > 1)}"
    return f"{structure.name}: {size}, charge {structure.charge}, dipole {dipole:.2f} D"
