"""Time `cgplugin build` with its defaults on capped peptides.

python benchmarks/build_peptides.py DIRECTORY SEQUENCE...     one-letter codes, such as W P GA
"""

import subprocess
import sys
import time
from pathlib import Path

from peptides import write_peptide

output_directory = Path(sys.argv[1])
for sequence in sys.argv[2:]:
    write_peptide(sequence, output_directory / f"{sequence}.pdb")
    command = ["build", f"{sequence}.pdb", "-o", sequence, "--overwrite"]
    start = time.perf_counter()
    log = subprocess.check_output(
        [sys.executable, "-m", "cgplugin", *command], cwd=output_directory, text=True
    )
    print(f"{sequence}: {(time.perf_counter() - start) / 60:.1f} minutes")
    print(log[log.rindex("\nMapping ") + 1 :], flush=True)
