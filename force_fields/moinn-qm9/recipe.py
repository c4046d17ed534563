"""Rebuild moinn-qm9: about half an hour of one core. Needs `pip install qm9pack`.

Run it again to continue after an interruption; checkpoints are kept in work/moinn-qm9/.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from cgplugin.cli.display import progress_display
from cgplugin.io.qm9 import qm9_molecules
from cgplugin.moinn.model import MoINN
from cgplugin.moinn.molecules import Molecules
from cgplugin.training.loop import Schedule
from cgplugin.training.moinn import compute_clustering_scores, train_features, train_head

MODEL_PATH = Path(__file__).parent / "model.safetensors"
CHECKPOINTS = Path("work/moinn-qm9")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--head-only", action="store_true", help="keep the features; two minutes")
options = parser.parse_args()

rows = [(atoms.numbers, atoms.positions, atoms.info["energy"]) for atoms in qm9_molecules()[1]]
numbers, positions, energies = zip(*rows, strict=True)
molecules, energies = Molecules(numbers, positions), np.array(energies)
order = np.random.default_rng(0).permutation(len(numbers))
training, validation, test = order[:40_000], order[-6_000:-5_000], order[-5_000:]

with progress_display() as progress:
    if options.head_only:
        model = MoINN.load(MODEL_PATH)
    else:
        model = MoINN(elements=[1, 6, 7, 8, 9])
        schedule = Schedule(epochs=25, batch_size=16, learning_rate=1e-3)
        checkpoint = CHECKPOINTS / "features.checkpoint"
        fit = train_features(
            model, molecules, energies, training, validation, schedule, checkpoint, progress
        )
        model.provenance["test_u0_mae_ev"] = round(fit.mean_absolute_error(test), 4)
    train_head(
        model,
        molecules,
        training[:11_000],
        validation,
        Schedule(epochs=15, batch_size=100, learning_rate=3e-3),
        checkpoint=CHECKPOINTS / "head.checkpoint",
        progress=progress,
        warm_up=(0.0, 0.15),
    )

scores = {"molecules": len(test)} | compute_clustering_scores(model, molecules, test)
model.provenance |= {"data": "QM9 (Ramakrishnan, Dral, Rupp and von Lilienfeld, 2014)"}
model.provenance |= {f"test_{name}": value for name, value in scores.items()}
model.save(MODEL_PATH)
print(json.dumps(model.provenance, indent=1))
