"""Train one force field on six capped dipeptides, and run a tripeptide outside its training data.

python benchmarks/new_sequence.py DIRECTORY
"""

import subprocess
import sys
from pathlib import Path

from peptides import write_peptide

TRAINING, NEW = ("AG", "GV", "VA", "GA", "AV", "VG"), "AVG"
output_directory = Path(sys.argv[1])


def run_command(arguments):
    subprocess.run(
        [sys.executable, "-m", "cgplugin", *arguments.split()], cwd=output_directory, check=True
    )


for name in (*TRAINING, NEW):
    if not (output_directory / f"{name}.pdb").exists():
        write_peptide(name, output_directory / f"{name}.pdb")
    run_command(f"reference {name}.pdb --time {4 if name == NEW else 1}ns --resume -o {name}")
    run_command(
        f"map {name}/topology.pdb {name}/trajectory.h5 --beads heavy --overwrite -o {name}/data"
    )
run_command(f"train {' '.join(f'{name}/data' for name in TRAINING)} --resume -o model")
run_command(
    f"run model --structure {NEW}.pdb --tempering 600 --time 0.5ns --seed 0 --resume -o run"
)
run_command(f"compare {NEW}/data run --overwrite")
