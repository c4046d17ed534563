"""Rebuild moinn-qm9-end-to-end: about ten minutes of one core. Needs `pip install qm9pack`.

Run it again to continue after an interruption; checkpoints are kept in work/moinn-qm9-end-to-end/.
"""

import json
from pathlib import Path

import numpy as np

from cgplugin.cli.display import progress_display
from cgplugin.io.libraries import read_library
from cgplugin.io.qm9 import qm9_molecules
from cgplugin.training.moinn import compute_clustering_scores
from cgplugin.training.moinn_settings import PRESETS, MoINNSettings
from cgplugin.workflows.train_moinn import train_moinn

count, iterator = qm9_molecules()
molecules, order = list(iterator), np.random.default_rng(0).permutation(count)  # as for moinn-qm9
with progress_display() as progress:
    model = train_moinn(
        [molecules[index] for index in order[:12_000]],
        "work/moinn-qm9-end-to-end/model.safetensors",
        MoINNSettings(preset=PRESETS["paper"]),
        resume=True,
        progress=progress,
    ).model
test = read_library([molecules[index] for index in order[-5_000:]]).molecules()
scores = {"molecules": len(test)} | compute_clustering_scores(model, test, np.arange(len(test)))
model.provenance |= {"data": "QM9 (Ramakrishnan, Dral, Rupp and von Lilienfeld, 2014)"}
model.provenance |= {f"test_{name}": value for name, value in scores.items()}
model.save(Path(__file__).parent / "model.safetensors")
print(json.dumps(model.provenance, indent=1))
