"""The Claisen rearrangement of allyl vinyl ether, by NEB on GFN2-xTB. Needs `pip install tblite`.

It takes a minute, and reproduces claisen.xyz in this script's directory.
"""

import argparse

from ase import Atoms
from ase.constraints import FixBondLengths
from ase.io import write
from ase.mep import NEB
from ase.optimize import BFGS, FIRE
from rdkit import Chem
from rdkit.Chem import rdDistGeom
from tblite.ase import TBLite

BREAKING, FORMING = (2, 3), (0, 5)  # in C=COCC=C
IMAGE_COUNT = 25

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output")
output = parser.parse_args().output


def attach_calculator(atoms):
    atoms = atoms.copy()
    atoms.calc = TBLite(verbosity=0)
    return atoms


def relax_geometry(atoms, lengths=None):
    """Return a relaxed copy. `lengths` in Å constrain the breaking and the forming bond."""
    atoms = attach_calculator(atoms)
    if lengths:
        atoms.constraints = [FixBondLengths([BREAKING, FORMING], 1e-8, lengths)]
        atoms.set_positions(atoms.positions)
    BFGS(atoms, logfile=None).run(fmax=0.01, steps=500)
    atoms.constraints = []
    return atoms


ether = Chem.AddHs(Chem.MolFromSmiles("C=COCC=C"))
bounds, settings = rdDistGeom.GetMoleculeBoundsMatrix(ether), rdDistGeom.KDG()
bounds[FORMING], bounds[FORMING[::-1]] = 2.9, 2.6  # selects folded conformers
settings.SetBoundsMat(bounds)
settings.randomSeed = 0
rdDistGeom.EmbedMultipleConfs(ether, 8, settings)
numbers = [atom.GetAtomicNum() for atom in ether.GetAtoms()]
guesses = [
    relax_geometry(Atoms(numbers, c.GetPositions()), (1.8, 2.1)) for c in ether.GetConformers()
]
chair = min(guesses, key=Atoms.get_potential_energy)
reactant, product = (
    relax_geometry(relax_geometry(chair, pair)) for pair in ((1.43, 2.9), (2.8, 1.54))
)

images = [reactant]
for start, end in ((reactant, chair), (chair, product)):
    segment = [start, *(attach_calculator(start) for _ in range(IMAGE_COUNT // 2 - 1)), end]
    NEB(segment, method="improvedtangent").interpolate("idpp")
    images += segment[1:]
band = NEB(
    images, k=1.0, climb=True, method="improvedtangent", remove_rotation_and_translation=True
)
if not FIRE(band, logfile=None).run(fmax=0.03, steps=1_000):
    raise SystemExit("the NEB did not converge to 0.03 eV/Å in 1,000 steps")
energies = [image.get_potential_energy() - reactant.get_potential_energy() for image in images]
frames = [Atoms(numbers, image.positions.round(4)) for image in images]
for frame, energy in zip(frames, energies, strict=True):
    frame.info["relative_energy_ev"] = round(energy, 4)
write(output, frames, "extxyz")
transition_state = images[energies.index(max(energies))]
print(
    f"Barrier {max(energies):.2f} eV, at O–C {transition_state.get_distance(*BREAKING):.2f} Å "
    f"and C–C {transition_state.get_distance(*FORMING):.2f} Å; "
    f"reaction energy {energies[-1]:.2f} eV. Wrote {output}"
)
