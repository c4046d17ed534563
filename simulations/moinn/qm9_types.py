"""S4.3 and S5.1: the types and rings of QM9's test molecules, under each bundled model."""

import argparse
from pathlib import Path

from qm9 import read_splits

from cgplugin.workflows.moieties import find_moieties

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output_directory", type=Path)
directory = parser.parse_args().output_directory

test = [entry.atoms() for entry in read_splits(slice(-5_000, None))[0].entries]
for model in ("moinn-qm9", "moinn-qm9-end-to-end", "moinn"):
    statistics = find_moieties(test, directory / model, model=model, pictures=12, overwrite=True)
    print(f"{model}: {len(statistics.common)} types; see {directory / model / 'report.html'}")
    for label, rows in list(statistics.common.items())[:12]:
        fraction = statistics.atoms_of_type[label] / sum(statistics.atoms_of_type.values())
        moieties = ", ".join(f"{row.moiety} {row.share:.0%}" for row in rows[:3])
        print(f"  {fraction:4.0%} of atoms: {moieties}")
    for row in (row for row in statistics.ring_means if row.size == "all"):
        print(f"  {row.rings} {row.kind} rings: {row.types:.2f} types, {row.moieties:.2f} moieties")
