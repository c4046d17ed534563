"""Write a capped peptide's PDB file: python benchmarks/peptides.py SEQUENCE OUT.pdb

SEQUENCE is in one-letter codes.
"""

import io
import sys
from pathlib import Path

import openmm
from openmm import app, unit
from rdkit import Chem
from rdkit.Chem import rdDistGeom

from cgplugin.io.pdb import write_pdb
from cgplugin.preparation.systems import AMBER_OBC

# A glycine at each end is truncated to a cap, which keeps these atoms under new names.
CAPS = {"ACE": {"CA": "CH3", "C": "C", "O": "O"}, "NME": {"N": "N", "CA": "C"}}


def build_heavy_atom_pdb(sequence: str) -> app.PDBFile:
    molecule = Chem.AddHs(Chem.MolFromSequence(f"G{sequence}G"))
    rdDistGeom.EmbedMolecule(molecule, randomSeed=1)
    lines = []
    for line in Chem.MolToPDBBlock(Chem.RemoveHs(molecule)).splitlines():
        if line.startswith("ATOM"):
            cap = {1: "ACE", len(sequence) + 2: "NME"}.get(int(line[22:26]))
            if cap is None:
                lines.append(line)
            elif name := CAPS[cap].get(line[12:16].strip()):
                lines.append(f"{line[:12]} {name:<3} {cap}{line[20:]}")
    return app.PDBFile(io.StringIO("\n".join(lines)))


def write_peptide(sequence: str, path: Path) -> None:
    pdb, force_field = build_heavy_atom_pdb(sequence), app.ForceField(*AMBER_OBC)
    modeller = app.Modeller(pdb.topology, pdb.positions)
    platform = openmm.Platform.getPlatformByName("Reference")
    modeller.addHydrogens(force_field, platform=platform)
    system = force_field.createSystem(modeller.topology)
    context = openmm.Context(system, openmm.VerletIntegrator(0.001), platform)
    context.setPositions(modeller.positions)
    openmm.LocalEnergyMinimizer.minimize(context)
    positions = context.getState(positions=True).getPositions(True).value_in_unit(unit.angstrom)
    write_pdb(path, modeller.topology, positions)


if __name__ == "__main__":
    write_peptide(sys.argv[1], Path(sys.argv[2]))
