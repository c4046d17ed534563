"""Rebuild water: about 10 minutes on two cores.

Run it again to continue after an interruption; work/water/ holds the finished steps.
"""

import shutil
import subprocess
import sys
from pathlib import Path

from openmm import app

WORK_DIRECTORY = Path("work/water")
box = WORK_DIRECTORY / "box.pdb"
if not box.exists():
    modeller = app.Modeller(app.Topology(), [])
    modeller.addSolvent(app.ForceField("tip3p.xml"), numAdded=512)
    WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    app.PDBFile.writeFile(modeller.topology, modeller.positions, str(box))

options = ["--beads", "molecule", "--force-field", "tip3p.xml", "--resume", "-o", WORK_DIRECTORY]
subprocess.run([sys.executable, "-m", "cgplugin", "build", box, *options], check=True)
shutil.copyfile(WORK_DIRECTORY / "model.safetensors", Path(__file__).with_name("model.safetensors"))
