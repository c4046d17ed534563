"""Build liquid ethanol in two beads, and methanol with water, and score their structure.

python benchmarks/liquids.py DIRECTORY [ethanol] [methanol-water]

The references use MMFF94 and TIP3P. An interrupted build continues when the script is run again.
"""

import sys
from pathlib import Path

import numpy as np
from openmm import app, unit
from rdkit import Chem

from cgplugin.chemistry.conformers import embed
from cgplugin.cli.display import progress_display
from cgplugin.workflows.build import build

TOLERANCE = 0.05
# The SMILES by residue name, the beads, the molecules per edge, and their spacing in Å.
LIQUIDS = {
    "ethanol": ({"EOH": "CCO"}, "moinn:2", 6, 4.7),
    "methanol-water": ({"MOH": "CO", "HOH": "O"}, "molecule", 7, 3.7),
}


def write_box(path, species, edge_count, spacing):
    """Write a PDB file of equally many molecules of each species, at random sites of a grid."""
    sites = spacing * np.random.default_rng(0).permutation(
        np.indices([edge_count] * 3).reshape(3, -1).T
    )
    topology, positions = app.Topology(), []
    topology.setUnitCellDimensions([edge_count * spacing] * 3 * unit.angstrom)
    for (name, smiles), centers in zip(
        species.items(), np.array_split(sites, len(species)), strict=True
    ):
        molecule, chain = embed(Chem.MolFromSmiles(smiles)), topology.addChain()
        conformer = molecule.GetConformer().GetPositions()
        symbols = [atom.GetSymbol() for atom in molecule.GetAtoms()]
        names = [
            s + str(symbols[: i + 1].count(s)) * (symbols.count(s) > 1)
            for i, s in enumerate(symbols)
        ]
        for center in centers:
            residue = topology.addResidue(name, chain)
            atoms = [
                topology.addAtom(names[i], app.Element.getBySymbol(s), residue)
                for i, s in enumerate(symbols)
            ]
            for bond in molecule.GetBonds():
                topology.addBond(atoms[bond.GetBeginAtomIdx()], atoms[bond.GetEndAtomIdx()])
            positions.append(conformer - conformer.mean(0) + center)
    app.PDBFile.writeFile(topology, np.vstack(positions), str(path))


def score_liquid(directory, name):
    """Build the liquid `name`, print its deviations, and return whether all are in tolerance."""
    species, beads, *grid = LIQUIDS[name]
    write_box(path := directory / f"{name}.pdb", species, *grid)
    with progress_display() as progress:
        comparison = build(path, directory / name, beads=beads, resume=True, progress=progress)[1]
    deviations = comparison.get_deviations("Model", "the radial distribution")
    print(f"{name}: {comparison.verdict}")
    for deviation in deviations:
        print(f"  {deviation.label}: {deviation.value:.3f} (noise {deviation.noise:.3f})")
    return max(deviation.value for deviation in deviations) <= TOLERANCE


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    output_directory.mkdir(parents=True, exist_ok=True)
    results = [score_liquid(output_directory, name) for name in sys.argv[2:] or LIQUIDS]
    sys.exit(0 if all(results) else f"a radial distribution deviates by more than {TOLERANCE}")
