"""Rebuild moinn from egnn_labelled.npz: about five minutes of one core.

Run it again to continue after an interruption; checkpoints are kept in work/moinn/.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from ase import Atoms

from cgplugin.cli.display import progress_display
from cgplugin.io.libraries import read_library
from cgplugin.training.moinn import compute_clustering_scores
from cgplugin.workflows.train_moinn import train_moinn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("geometries", type=Path, help="egnn_labelled.npz")
arrays = np.load(parser.parse_args().geometries)
offsets = np.cumsum(arrays["n_atoms"])[:-1]
numbers, positions = (
    np.split(arrays["numbers"], offsets),
    np.split(arrays["positions"] / 1e3, offsets),
)
order = np.random.default_rng(0).permutation(len(numbers))
molecules = [Atoms(numbers[index], positions[index]) for index in order]

with progress_display() as progress:
    output = "work/moinn/model.safetensors"
    model = train_moinn(molecules[:-2_000], output, resume=True, progress=progress).model
test = read_library(molecules[-2_000:]).molecules()
scores = {"molecules": len(test)} | compute_clustering_scores(model, test, np.arange(len(test)))
model.provenance |= {"data": "RDKit conformers of ToxCast, NCI and QM9 molecules"}
model.provenance |= {f"test_{name}": value for name, value in scores.items()}
model.save(Path(__file__).parent / "model.safetensors")
print(json.dumps(model.provenance, indent=1))
