"""Rebuild alanine-dipeptide: about 20 minutes on two cores.

These are the steps of `cgplugin build`, with a longer reference.
Run it again to continue after an interruption; work/alanine-dipeptide/ holds the finished steps.
"""

import shutil
import subprocess
import sys
from pathlib import Path

MODEL_DIRECTORY = Path(__file__).parent
WORK_DIRECTORY = Path("work/alanine-dipeptide")
reference = WORK_DIRECTORY / "reference"
data, model = WORK_DIRECTORY / "data.safetensors", WORK_DIRECTORY / "model.safetensors"


def run_cgplugin(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "cgplugin", *map(str, arguments)], check=True)


sampling = ["--time", "140ns", "--save-every", "0.4ps", "--walkers", 2, "--seed", 1]
run_cgplugin("reference", MODEL_DIRECTORY / "molecule.pdb", *sampling, "--resume", "-o", reference)
run_cgplugin(
    "map", reference / "topology.pdb", reference / "trajectory.h5", "--overwrite", "-o", data
)
run_cgplugin("train", data, "--resume", "-o", model)
shutil.copyfile(model, MODEL_DIRECTORY / "model.safetensors")
