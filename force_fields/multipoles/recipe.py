"""Rebuild the bundled multipole model, and the PIL-Net baseline on the same data.

python recipe.py label|model|baseline DATA_DIRECTORY CHECKPOINT_DIRECTORY

DATA_DIRECTORY holds egnn_labelled.npz, and qcml62_pbe0.npz, whose molecules are excluded from
training. Labeling resumes from the label files, and training from CHECKPOINT_DIRECTORY.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import data
import numpy as np

from cgplugin.cli.display import progress_display
from cgplugin.multipoles.architectures import EquivariantArchitecture, PILNetArchitecture
from cgplugin.multipoles.labels.records import read_labels, to_records
from cgplugin.multipoles.labels.workflow import label_structures
from cgplugin.multipoles.reports.scores import compute_rotation_error
from cgplugin.multipoles.training.fitting import train_model
from cgplugin.training.loop import Schedule

LABELED_MOLECULE_COUNT = 1021
# The baseline's epochs are those that fit into the same processor time.
SCHEDULES = {
    "model": (Schedule(24, 32, 6e-3), Schedule(4, 32, 4e-3)),
    "baseline": (Schedule(10, 32, 1e-3), Schedule(4, 32, 1e-3)),
}


def compute_labels(data_directory, progress):
    pool = np.load(data_directory / "egnn_labelled.npz")["smiles"].astype(str).tolist()
    for structures, path in (
        (data.build_test_structures(pool), data.TEST_LABELS),
        (data.build_training_structures(pool, LABELED_MOLECULE_COUNT), data.TRAINING_LABELS),
    ):
        print(*label_structures(structures, path, resume=True, progress=progress), sep="\n")


def split_conformers(conformers, test_conformers):
    kept = data.exclude_molecules(conformers, test_conformers)
    is_validation = list(map(data.is_validation, kept))
    return (
        to_records(c for c, flag in zip(kept, is_validation, strict=True) if flag == selected)
        for selected in (False, True)
    )


def train_stages(step, data_directory, checkpoint_directory, progress):
    test_conformers = read_labels(data.TEST_LABELS) + data.read_qcml(
        data_directory / "qcml62_pbe0.npz"
    )
    model_labeled, model_labeled_validation = split_conformers(
        data.read_model_labels(data_directory / "egnn_labelled.npz"), test_conformers
    )
    dft_labeled, validation = split_conformers(read_labels(data.TRAINING_LABELS), test_conformers)
    model = EquivariantArchitecture() if step == "model" else PILNetArchitecture()
    stages = (
        (model_labeled, model_labeled_validation[:500]),
        (model_labeled + dft_labeled, validation),
    )
    for stage, (records, schedule) in enumerate(zip(stages, SCHEDULES[step], strict=True), 1):
        path = checkpoint_directory / f"{step}-{stage}.checkpoint"
        model = train_model(model, *records, schedule, checkpoint_path=path, progress=progress)
    errors = compute_rotation_error(model, [record.read().structure for record in validation])
    return replace(model, provenance=model.provenance | {"rotation_error": errors})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["label", *SCHEDULES])
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("checkpoint_directory", type=Path)
    arguments = parser.parse_args()
    with progress_display() as progress:
        if arguments.step == "label":
            return compute_labels(arguments.data_directory, progress)
        model = train_stages(
            arguments.step, arguments.data_directory, arguments.checkpoint_directory, progress
        )
    if arguments.step == "model":
        return model.save(data.DIRECTORY / "model.safetensors")
    float16_weights = {name: array.astype(np.float16) for name, array in model.weights.items()}
    replace(model, weights=float16_weights).save(
        data.DIRECTORY.parents[1] / "benchmarks/pilnet/model.safetensors"
    )


if __name__ == "__main__":
    main()
