"""How accurate each network is on the same data: the basis of the default preset.

python benchmarks/network_size.py DATA TEST_DATA [NAME...]

Models are trained on DATA and scored against TEST_DATA, a longer and independent reference:
the JS divergence of φ/ψ, and the force loss.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from cgplugin.cg.dataset import Dataset
from cgplugin.dynamics.langevin import Replicas
from cgplugin.dynamics.starts import start_positions
from cgplugin.nn.architecture import Architecture
from cgplugin.numerics.geometry import compute_dihedrals
from cgplugin.numerics.statistics import compute_angle_histogram, compute_js_divergence
from cgplugin.training.force_field import train
from cgplugin.training.force_matching import compute_dataset_loss
from cgplugin.training.settings import DEFAULT_SETTINGS, PRESETS, Settings


def create_settings(features, interactions):
    architecture = Architecture(features, interactions, 16, 7.0)
    return Settings(replace(DEFAULT_SETTINGS.preset, architecture=architecture))


CANDIDATES = {
    "16x1": create_settings(16, 1),
    "16x2": create_settings(16, 2),
    "32x2": create_settings(32, 2),
    "16x2-unrefined": Settings(refine_rounds=0),
    "16x2-unrefined-no-energies": Settings(
        replace(DEFAULT_SETTINGS.preset, energy_weight=0.0), refine_rounds=0
    ),
    "paper": Settings(PRESETS["paper"]),
    "paper-unrefined": Settings(PRESETS["paper"], refine_rounds=0),
}

data, test_data = Dataset.load(sys.argv[1]), Dataset.load(sys.argv[2])
beads = next(iter(data.mapping.backbone_dihedrals().values()))
expected = compute_angle_histogram(compute_dihedrals(test_data.positions, beads), test_data.weights)


def compute_score(positions, weights=None):
    return compute_js_divergence(
        compute_angle_histogram(compute_dihedrals(positions, beads), weights), expected
    )


data_score = compute_score(data.positions, data.weights)
print(f"| the training frames themselves | {data_score:.4f} |", flush=True)
for name in sys.argv[3:] or CANDIDATES:
    with tempfile.TemporaryDirectory() as directory:
        model = train(data, Path(directory) / "model", CANDIDATES[name])
    frames = Replicas(model, start_positions(model, 192)).sample(500e3, 500)
    js = compute_score(frames.reshape(-1, *frames.shape[2:]))
    loss = compute_dataset_loss(model, test_data.subsample(20_000), 0)
    print(f"| {name} | {js:.4f} | {loss:.3f} |", flush=True)
