"""S5.3: map amino acids, drugs and optional PDB files, such as deca-alanine's, to beads."""

import argparse
from pathlib import Path

from rdkit import Chem

from cgplugin.workflows.moieties import find_moieties

DRUGS = [
    "CC(=O)Oc1ccccc1C(=O)O aspirin",
    "CN1C(=O)CN=C(c2ccccc2)c2cc(Cl)ccc12 diazepam",
    "CNCCC(Oc1ccc(cc1)C(F)(F)F)c1ccccc1 fluoxetine",
    "CC(C)Cc1ccc(cc1)C(C)C(=O)O ibuprofen",
    "CC1(C)SC2C(NC(=O)Cc3ccccc3)C(=O)N2C1C(=O)O penicillin G",
    "Cc1cc(NS(=O)(=O)c2ccc(N)cc2)no1 sulfamethoxazole",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output_directory", type=Path)
parser.add_argument("structures", nargs="*", type=Path)
options = parser.parse_args()

peptides = [
    f"{Chem.MolToSmiles(Chem.MolFromSequence(f'G{code}G'))} G{code}G"
    for code in "ACDEFGHIKLMNPQRSTVWY"
]
sources = {"peptides": peptides, "drugs": DRUGS} | {p.stem: p for p in options.structures}
for name, source in sources.items():
    for size in (None, 4):
        directory = options.output_directory / (f"{name}-{size}" if size else name)
        for result in find_moieties(source, directory, bead_size=size, overwrite=True).molecules:
            beads = " ".join(map(result.formula, result.beads))
            print(
                f"{result.entry.name}, size {size or 'default'}: {len(result.beads)} beads, {beads}"
            )
print(f"Wrote pictures and tables to {options.output_directory}")
