"""Dimer energies and potentials against DFT, compared with MMFF94 and Gasteiger, in kcal/mol."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
from ase import Atoms
from rdkit import Chem
from rdkit.Chem import AllChem
from scipy.spatial.distance import cdist

from cgplugin import modelfile
from cgplugin.ase import MultipoleCalculator
from cgplugin.chemistry.lewis import build_skeleton
from cgplugin.electrostatics.charges import fit_charges
from cgplugin.electrostatics.fixed import fix_multipoles
from cgplugin.multipoles.labels import records as labels
from cgplugin.units import COULOMB, KCAL_PER_MOL

REFERENCES = json.loads((Path(__file__).parent / "electrostatics/references.json").read_text())


def compute_peer_charges(smiles, structure):
    """Return charges for the bond orders of `smiles`, in the atom order of `structure`."""
    molecule, query_parameters = (
        Chem.AddHs(Chem.MolFromSmiles(smiles)),
        Chem.AdjustQueryParameters.NoAdjustments(),
    )
    query_parameters.makeBondsGeneric = True
    query = Chem.AdjustQueryProperties(
        build_skeleton(structure.numbers, structure.bonds), query_parameters
    )
    molecule = Chem.RenumberAtoms(molecule, molecule.GetSubstructMatch(query))
    AllChem.ComputeGasteigerCharges(molecule)
    mmff = AllChem.MMFFGetMoleculeProperties(Chem.Mol(molecule))
    return {
        "MMFF94": np.array([mmff.GetMMFFPartialCharge(i) for i in range(len(structure))]),
        "Gasteiger": np.array([a.GetDoubleProp("_GasteigerCharge") for a in molecule.GetAtoms()]),
    }


def create_monomer(smiles, positions):
    atoms = Chem.AddHs(Chem.MolFromSmiles(smiles)).GetAtoms()
    numbers, charges = zip(*((a.GetAtomicNum(), a.GetFormalCharge()) for a in atoms), strict=True)
    return Atoms(numbers, positions, charges=charges)


def compute_dimer_errors(dimer):
    first, second = monomers = list(map(create_monomer, dimer["smiles"], dimer["positions"]))
    first_charges, second_charges = (
        compute_peer_charges(smiles, fitted.structure) | {"Our fitted charges": fitted.charges}
        for smiles, fitted in zip(dimer["smiles"], map(fit_charges, monomers), strict=True)
    )
    energies = {name: [] for name in ("Our multipoles", *first_charges)}
    for shift in dimer["shifts"]:
        second.positions = np.add(dimer["positions"][1], shift)
        calculator = MultipoleCalculator(scales=[0])
        energies["Our multipoles"].append(calculator.get_potential_energy(first + second))
        for name in first_charges:
            coupling = COULOMB / cdist(first.positions, second.positions)
            energies[name].append(first_charges[name] @ coupling @ second_charges[name])
    return {name: np.subtract(row, dimer["energies"]) for name, row in energies.items()}


def compute_potential_errors(smiles, molecule, points, volts):
    fitted = fit_charges(molecule)
    peers = compute_peer_charges(smiles, fitted.structure)
    models = {name: replace(fitted, charges=charges) for name, charges in peers.items()} | {
        "MBIS charges": fit_charges(molecule, method="mbis"),
        "Fitted charges": fitted,
        "Fitted, with sites": fit_charges(molecule, sites=True),
    }
    for name, average in (("Fixed multipoles", True), ("Fixed, not averaged", False)):
        models[name] = fix_multipoles(molecule, average=average).in_lab(fitted.structure.positions)
    return {name: np.abs(model.potential(points) - volts).mean() for name, model in models.items()}


def main():
    dimers = [compute_dimer_errors(entry) for entry in REFERENCES.values() if "shifts" in entry]
    print(f"{len(dimers)} dimers: MAE at 1.25, 1.5, 1.75 and 2 times contact; MAE and RMSE of all")
    for name in dimers[0]:
        errors = np.abs([dimer[name] for dimer in dimers]) / KCAL_PER_MOL
        figures = *errors.mean(axis=0), errors.mean(), np.sqrt(np.mean(errors**2))
        print(f"{name:20}", *(f"{figure:6.2f}" for figure in figures))

    small, larger = (
        labels.from_stored(
            modelfile.read_contents(modelfile.BUNDLED / f"multipoles/{name}", labels.KIND)
        )
        for name in ("test-labels.safetensors", "larger-test-labels.safetensors")
    )
    groups = {
        "neutral": [e for e in small if not e.structure.charge],
        "ions": [e for e in small if e.structure.charge],
        "larger": larger,
    }
    columns = {
        f"{len(group)} {name}": [
            compute_potential_errors(e.smiles, e.structure, e.esp[:, :3], e.esp[:, 3])
            for e in group
        ]
        for name, group in groups.items()
    }
    case = REFERENCES["chlorobenzene"]
    atoms = create_monomer("Clc1ccccc1", case["positions"])
    columns["chlorobenzene's Cl"] = [
        compute_potential_errors("Clc1ccccc1", atoms, case["points"], case["volts"])
    ]
    print("\nMAE of the potential:", ", ".join(columns))
    for name in columns["chlorobenzene's Cl"][0]:
        figures = (np.mean([row[name] for row in rows]) / KCAL_PER_MOL for rows in columns.values())
        print(f"{name:20}", *(f"{figure:6.2f}" for figure in figures))


if __name__ == "__main__":
    main()
