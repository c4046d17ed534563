"""Simulate a SMILES in water in OpenMM with cgplugin's charges, and write ligand.pdb and .dcd.

cgplugin supplies only electrostatics. To avoid further dependencies, the ligand's other terms are
approximated from RDKit's MMFF94 and UFF. For production, take them from OpenFF or GAFF.
"""

import argparse
import io
import sys
from itertools import combinations, product

import numpy as np
import openmm
from openmm import app, unit
from rdkit import Chem
from rdkit.Chem import AllChem

from cgplugin.multipoles.conformers import embed
from cgplugin.openmm import create_modeller, set_charges

KCAL = 4.184  # kJ
MDYNE_ANGSTROM = 602.214  # kJ/mol


def build_uncharged_force_field(ligand):
    """Return an OpenMM XML file object with one atom type per atom."""
    mmff = AllChem.MMFFGetMoleculeProperties(Chem.Mol(ligand))
    neighbors = [[other.GetIdx() for other in atom.GetNeighbors()] for atom in ligand.GetAtoms()]
    types, residue, bonds, angles, torsions, lj = ([] for _ in range(6))

    def format_element(tag, atoms=(), **values):
        values |= {f"type{n}": f"L{atom}" for n, atom in enumerate(atoms, 1)}
        return f"<{tag} " + " ".join(f'{key}="{value}"' for key, value in values.items()) + "/>"

    def format_torsion(tag, atoms, periodicity, barrier):
        phase = np.pi * (periodicity == 2)
        terms = {"periodicity": periodicity, "phase": phase, "k": KCAL * barrier / 2}
        return format_element(tag, atoms, **{f"{key}1": value for key, value in terms.items()})

    for j, atom in enumerate(ligand.GetAtoms()):
        attributes = {"name": f"L{j}", "class": f"L{j}", "element": atom.GetSymbol()}
        types.append(format_element("Type", **attributes, mass=atom.GetMass()))
        residue.insert(j, format_element("Atom", name=j, type=f"L{j}"))
        r_min, depth = AllChem.GetUFFVdWParams(ligand, j, j)
        if atom.GetSymbol() == "H" and atom.GetNeighbors()[0].GetSymbol() in ("N", "O"):
            r_min = 1.2  # Å, as in Amber, so that it can form hydrogen bonds
        sigma = r_min / 10 / 2 ** (1 / 6)
        lj.append(format_element("Atom", type=f"L{j}", charge=0, sigma=sigma, epsilon=KCAL * depth))
        for i, k in combinations(neighbors[j], 2):
            _, stiffness, angle = mmff.GetMMFFAngleBendParams(ligand, i, j, k)
            angles.append(
                format_element(
                    "Angle", (i, j, k), angle=np.radians(angle), k=MDYNE_ANGSTROM * stiffness
                )
            )
        if len(neighbors[j]) == 3 and atom.GetSymbol() == "C":
            torsions.append(format_torsion("Improper", (j, *neighbors[j]), 2, 5.0))
        for k in (other for other in neighbors[j] if other > j):
            _, stiffness, length = mmff.GetMMFFBondStretchParams(ligand, j, k)
            residue.append(format_element("Bond", atomName1=j, atomName2=k))
            bonds.append(
                format_element(
                    "Bond", (j, k), length=length / 10, k=100 * MDYNE_ANGSTROM * stiffness
                )
            )
            for i, m in product(neighbors[j], neighbors[k]):
                atoms = i, j, k, m
                if len(set(atoms)) == 4 and (terms := mmff.GetMMFFTorsionParams(ligand, *atoms)):
                    order = 1 + np.abs(terms[1:]).argmax()  # only the largest term is kept
                    torsions.append(format_torsion("Proper", atoms, order, terms[order]))
    return io.StringIO(
        f"""<ForceField><AtomTypes>{"".join(types)}</AtomTypes>
        <Residues><Residue name="LIG">{"".join(residue)}</Residue></Residues>
        <HarmonicBondForce>{"".join(bonds)}</HarmonicBondForce>
        <HarmonicAngleForce>{"".join(angles)}</HarmonicAngleForce>
        <PeriodicTorsionForce>{"".join(torsions)}</PeriodicTorsionForce>
        <NonbondedForce coulomb14scale="0.833333" lj14scale="0.5">{"".join(lj)}</NonbondedForce>
        </ForceField>"""
    )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("smiles", nargs="?", default="CC(=O)Nc1ccc(O)cc1")
parser.add_argument("--steps", type=int, default=2500, help="of 2 fs")
parser.add_argument("--padding", type=float, default=1.0, help="of water on each side, in nm")
options = parser.parse_args()

ligand = embed(Chem.MolFromSmiles(options.smiles))
force_field = app.ForceField("tip3p.xml", build_uncharged_force_field(ligand))
modeller = create_modeller(ligand)
side = np.ptp(ligand.GetConformer().GetPositions(), axis=0).max() / 10 + 2 * options.padding
modeller.addSolvent(force_field, boxSize=openmm.Vec3(side, side, side))
system = force_field.createSystem(
    modeller.topology, app.PME, min(0.9, 0.49 * side), constraints=app.HBonds
)
set_charges(system, ligand, modeller.topology, coulomb_14=1 / 1.2)

integrator = openmm.LangevinMiddleIntegrator(300, 5 / unit.picosecond, 2 * unit.femtosecond)
simulation = app.Simulation(modeller.topology, system, integrator)
simulation.context.setPositions(modeller.positions)
simulation.minimizeEnergy(maxIterations=100)
simulation.context.setVelocitiesToTemperature(300)
app.PDBFile.writeFile(modeller.topology, modeller.positions, "ligand.pdb")
interval = max(1, options.steps // 10)
simulation.reporters += [
    app.DCDReporter("ligand.dcd", interval),
    app.StateDataReporter(sys.stdout, interval, time=True, potentialEnergy=True, temperature=True),
]
simulation.step(options.steps)
