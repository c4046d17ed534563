"""Compute the DFT references in references.json, at PBE0/def2-TZVP. It resumes where it stopped.

Each dimer is the lowest of several MMFF94 minima. Its monomers are pulled apart along the line of
their centers until their closest atoms are 1.25 to 2 times as far apart as in that minimum.
"""

import json
from pathlib import Path

import numpy as np
from pyscf import df, gto
from rdkit import Chem
from rdkit.Chem import rdForceFieldHelpers
from scipy.linalg import solve
from scipy.optimize import brentq
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from cgplugin.chemistry.conformers import copy_with_conformer, embed
from cgplugin.multipoles.labels import dft
from cgplugin.multipoles.surface import surface_points
from cgplugin.runtime.files import write_text
from cgplugin.units import BOHR, HARTREE

OUTPUT_PATH = Path(__file__).with_name("references.json")
SCALES = (1.25, 1.5, 1.75, 2.0)
# The first of each pair is in the model's test set.
DIMERS = {
    "methimazole, methanol": ("Cn1cc[nH]c1=S", "CO"),
    "lactate, methanol": ("CC(O)C(=O)[O-]", "CO"),
    "fluorouracil, fluorouracil": ("O=c1[nH]cc(F)c(=O)[nH]1",) * 2,
    "paracetamol, water": ("CC(=O)Nc1ccc(O)cc1", "O"),
    "isoniazid, acetic acid": ("NNC(=O)c1ccncc1", "CC(=O)O"),
    "trifluoromethylpyridine, chloroform": ("FC(F)(F)c1cccnc1", "ClC(Cl)Cl"),
    "clomethiazole, acetonitrile": ("Cc1ncsc1CCCl", "CC#N"),
    "isoflurane, acetone": ("FC(F)OC(Cl)C(F)(F)F", "CC(C)=O"),
    "chlorzoxazone, ammonia": ("O=c1[nH]c2cc(Cl)ccc2o1", "N"),
    "sulfanilamide, dimethyl sulfoxide": ("Nc1ccc(cc1)S(N)(=O)=O", "CS(C)=O"),
    "caffeine, benzene": ("Cn1cnc2c1c(=O)n(C)c(=O)n2C", "c1ccccc1"),
    "nicotine, water": ("CN1CCCC1c1cccnc1", "O"),
    "methylmorpholinium, benzene": ("C[NH+]1CCOCC1", "c1ccccc1"),
    "ethylguanidinium, lactate": ("CCNC(N)=[NH2+]", "CC(O)C(=O)[O-]"),
}


def solve_ground_state(molecule, positions):
    numbers = np.array([atom.GetAtomicNum() for atom in molecule.GetAtoms()])
    return dft.solve_ground_state(numbers, positions, Chem.GetFormalCharge(molecule), 6000)


def find_lowest_minimum(first, second, attempt_count=20):
    rng, pair, minima = np.random.default_rng(0), Chem.CombineMols(first, second), []
    Chem.SanitizeMol(pair)
    for _ in range(attempt_count):
        a, b = (m.GetConformer().GetPositions() for m in (first, second))
        a, b = (Rotation.random(None, rng).apply(x - x.mean(0)) for x in (a, b))
        b[:, 0] += a[:, 0].max() - b[:, 0].min() + 2
        trial = copy_with_conformer(pair, np.vstack([a, b]))
        ((_, energy),) = rdForceFieldHelpers.MMFFOptimizeMoleculeConfs(
            trial, maxIters=3000, ignoreInterfragInteractions=False
        )
        minima.append((energy, trial.GetConformer().GetPositions().round(4)))
    return np.split(min(minima, key=lambda item: item[0])[1], [first.GetNumAtoms()])


def find_shift(a, b, scale):
    axis, target_distance = b.mean(0) - a.mean(0), scale * cdist(a, b).min()
    return (axis * brentq(lambda t: cdist(a, b + t * axis).min() - target_distance, 0, 10)).round(4)


def project_density(molecule, density, basis):
    """Return the Coulomb energy of the electrons with each fitting function."""
    return np.einsum("ijp,ij->p", df.incore.aux_e2(molecule, basis), density)


def fit_density(molecule, density):
    basis = df.make_auxmol(molecule)
    return solve(basis.intor("int2c2e"), project_density(molecule, density, basis), assume_a="pos")


def compute_coulomb_energy(a, density_a, fit_a, b, density_b, fit_b):
    """Return eV. The electronic part uses Dunlap's robust fit, whose error is of second order."""
    basis_a, basis_b = df.make_auxmol(a), df.make_auxmol(b)
    electrons = (
        project_density(a, density_a, basis_b) @ fit_b
        + project_density(b, density_b, basis_a) @ fit_a
    )
    electrons -= fit_a @ gto.intor_cross("int2c2e", basis_a, basis_b) @ fit_b
    nuclei = a.atom_charges() @ (1 / cdist(a.atom_coords(), b.atom_coords())) @ b.atom_charges()
    on_nuclei = b.atom_charges() @ dft.compute_potential(a, density_a, b.atom_coords())
    on_nuclei += a.atom_charges() @ dft.compute_potential(b, density_b, a.atom_coords())
    return HARTREE * (electrons + on_nuclei - nuclei)


def compute_dimer_reference(smiles):
    monomers = [embed(Chem.MolFromSmiles(text)) for text in smiles]
    positions = find_lowest_minimum(*monomers)
    (a, density_a), (b, density_b) = map(solve_ground_state, monomers, positions)
    fit_a, fit_b = fit_density(a, density_a), fit_density(b, density_b)
    shifts = [find_shift(*positions, scale) for scale in SCALES]
    shifted = (b.set_geom_((positions[1] + s) / BOHR, unit="bohr", inplace=False) for s in shifts)
    return {
        "smiles": smiles,
        "positions": [x.tolist() for x in positions],
        "shifts": [shift.tolist() for shift in shifts],
        "energies": [
            round(compute_coulomb_energy(a, density_a, fit_a, m, density_b, fit_b), 7)
            for m in shifted
        ],
    }


def compute_chlorobenzene_reference():
    """Return the potential in volts at the points of three surfaces nearest to the chlorine."""
    molecule = embed(Chem.MolFromSmiles("Clc1ccccc1"))
    positions = molecule.GetConformer().GetPositions().round(4)
    solved, density = solve_ground_state(molecule, positions)
    shells = [surface_points(solved.atom_charges(), positions, s, 0.7) for s in (1.4, 1.7, 2.0)]
    points = np.concatenate(shells).round(4)
    points = points[cdist(points, positions).argmin(1) == 0]
    volts = HARTREE * dft.compute_potential(solved, density, points / BOHR)
    return {
        "positions": positions.tolist(),
        "points": points.tolist(),
        "volts": volts.round(6).tolist(),
    }


def main():
    references = json.loads(OUTPUT_PATH.read_text()) if OUTPUT_PATH.exists() else {}
    for name in ["chlorobenzene", *DIMERS]:
        if name not in references:
            references[name] = (
                compute_dimer_reference(DIMERS[name])
                if name in DIMERS
                else compute_chlorobenzene_reference()
            )
            lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in references.items())
            write_text(OUTPUT_PATH, "{\n" + ",\n".join(lines) + "\n}\n")
            print(name, flush=True)


if __name__ == "__main__":
    main()
