"""The MoINN paper's campaign: 300 replicas of 8 ns of alanine dipeptide, from relaxed minima.

Run it again to resume after an interruption.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import mdtraj
import numpy as np

import cgplugin

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output_directory", type=Path)
parser.add_argument("--replicas", default="300")
parser.add_argument("--time", default="8ns")
options = parser.parse_args()
directory = options.output_directory

command = ["run", "alanine-dipeptide", "--start", "minima", "--seed", "1", "--resume"]
command += ["--replicas", options.replicas, "--time", options.time, "-o", str(directory)]
subprocess.run([sys.executable, "-m", "cgplugin", *command], check=True)

phi_and_psi = cgplugin.load("alanine-dipeptide").mapping.backbone_dihedrals()["ALA2"]
counts = np.zeros((60, 60))
for path in directory.glob("replica-*.dcd"):
    angles = mdtraj.compute_dihedrals(
        mdtraj.load(path, top=directory / "topology.pdb"), phi_and_psi
    )
    counts += np.histogram2d(*np.degrees(angles).T, bins=60, range=[(-180, 180)] * 2)[0]

plt.imshow(-np.ma.log(counts / counts.max()).T, origin="lower", extent=(-180, 180) * 2, vmax=8)
plt.colorbar(label="free energy (kT)")
plt.xlabel("φ (degrees)")
plt.ylabel("ψ (degrees)")
plt.savefig(directory / "surface.png")
print(f"Wrote {directory / 'surface.png'}")
