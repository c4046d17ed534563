"""Point charges fitted to the electrostatic potential of the predicted multipoles."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist

from cgplugin.chemistry.structure import Structure
from cgplugin.electrostatics.equivalence import average_charges, find_equivalent_atoms
from cgplugin.electrostatics.rounding import round_charges
from cgplugin.electrostatics.shells import generate_shell_points
from cgplugin.electrostatics.sites import VirtualSite, choose_sites
from cgplugin.errors import InputError
from cgplugin.multipoles import tensors
from cgplugin.multipoles.conformers import Conformers, MoleculeOrPrediction, predict_conformers
from cgplugin.multipoles.model import MultipoleModel, Prediction
from cgplugin.multipoles.moments import Multipoles
from cgplugin.runtime.files import PathLike
from cgplugin.runtime.progress import Progress, ignore_progress
from cgplugin.units import COULOMB

METHODS = ("fitted", "mbis")
MAX_ATOMS = 5_000
# These weigh squared charges against the squared error in (e/Å)², integrated over a shell in Å².
_ATOM_RESTRAINT, _SITE_RESTRAINT = 0.02, 0.002


@dataclass(frozen=True, eq=False)
class PointCharges:
    """Charges in e, with six decimals. A fragment's atoms and sites sum to its charge."""

    structure: Structure
    charges: np.ndarray  # (N,)
    sites: tuple[VirtualSite, ...]
    site_charges: np.ndarray  # (S,)
    method: str

    def potential(self, points: ArrayLike) -> np.ndarray:
        """Return the potential in volts at `points` (..., 3) in Å, for `structure.positions`."""
        positions = _append_sites(self.structure.positions, self.sites)
        rows = np.zeros((len(positions), tensors.WIDTH))
        rows[:, 0] = np.concatenate([self.charges, self.site_charges])
        return Multipoles.from_packed(positions, rows).potential(points)


def fit_charges(
    molecule: MoleculeOrPrediction,
    conformers: Conformers = 1,
    *,
    sites: bool = False,
    method: str = "fitted",
    model: MultipoleModel | PathLike = "multipoles",
    progress: Progress = ignore_progress,
) -> PointCharges:
    """Return point charges that reproduce the predicted potential, equal on equivalent atoms.

    `conformers` is a count, which includes the input's conformer, or positions (C, N, 3) in Å.
    `sites` adds virtual sites for σ-holes and lone pairs. With `method="mbis"`, the MBIS charges
    are averaged and not fitted.
    """
    check_method(method, sites)
    predictions = predict_conformers(molecule, conformers, model, progress)
    structure = predictions[0].structure
    if len(structure) > MAX_ATOMS:
        raise InputError(
            f"molecule has {len(structure):,} atoms, and charges are fitted for up to "
            f"{MAX_ATOMS:,}; pass one molecule of each species"
        )
    classes = find_equivalent_atoms(structure)
    charges = average_charges(predictions, classes)
    all_sites = (
        choose_sites(structure, classes, [p.positions for p in predictions]) if sites else ()
    )
    parents = np.array([site.atoms[0] for site in all_sites], dtype=int)
    classes = np.concatenate([classes, len(charges) + np.unique_inverse(classes[parents])[1]])
    fragments = np.concatenate([structure.fragments, structure.fragments[parents]])
    charges = np.pad(charges, (0, classes.max() + 1 - len(charges)))
    if method == "fitted":
        charges += _fit_correction(predictions, all_sites, charges, classes, fragments)
    rounded = round_charges(charges, classes, fragments, structure.fragment_charges)
    atom_charges, site_charges = np.split(rounded, [len(structure)])
    return PointCharges(structure, atom_charges, all_sites, site_charges, method)


def check_method(method: str, sites: bool) -> None:
    """Raise `InputError` if `method` is unknown, or does not support `sites`."""
    if method not in METHODS:
        raise InputError(f"the charge method must be {' or '.join(METHODS)}, got {method!r}")
    if sites and method != "fitted":
        raise InputError(f"only fitted charges support `sites=True`, got the method {method!r}")


def _append_sites(positions: np.ndarray, sites: Sequence[VirtualSite]) -> np.ndarray:
    return np.vstack([positions, *(site.compute_position(positions) for site in sites)])


def _fit_correction(
    predictions: Sequence[Prediction],
    sites: Sequence[VirtualSite],
    initial_charges: np.ndarray,
    classes: np.ndarray,
    fragments: np.ndarray,
) -> np.ndarray:
    """Return the change to each class's charge, by restrained least squares.

    Lagrange multipliers make the changes sum to 0 in each fragment. `classes` and `fragments` list
    the atoms and then the sites.
    """
    class_count = len(initial_charges)
    matrix, rhs = len(predictions) * _build_restraints(sites, classes), np.zeros(class_count)
    for prediction in predictions:
        positions = _append_sites(prediction.positions, sites)
        for fragment, atoms in enumerate(prediction.structure.list_fragment_atoms()):
            mask = fragments == fragment
            gram, projections = _build_normal_equations(prediction, atoms, positions[mask])
            np.add.at(matrix, np.ix_(classes[mask], classes[mask]), gram)
            np.add.at(rhs, classes[mask], projections - gram @ initial_charges[classes[mask]])
    constraints = np.zeros((fragments.max() + 1, class_count))
    np.add.at(constraints, (fragments, classes), 1)
    # Fragments of one species give the same constraint, which must appear only once.
    constraints = constraints[np.unique((constraints > 0).argmax(axis=1), return_index=True)[1]]
    matrix = np.block([[matrix, constraints.T], [constraints, np.zeros((len(constraints),) * 2)]])
    return np.linalg.solve(matrix, np.pad(rhs, (0, len(constraints))))[:class_count]


def _build_restraints(sites: Sequence[VirtualSite], classes: np.ndarray) -> np.ndarray:
    """Restrain each atom with its sites to its MBIS charge, and each site more weakly to zero."""
    atom_count = len(classes) - len(sites)
    parents = np.array([*range(atom_count), *(site.atoms[0] for site in sites)])
    first, second = np.nonzero(parents[:, None] == parents)
    site_counts = np.bincount(classes[atom_count:], minlength=classes.max() + 1)
    matrix = np.diag(_SITE_RESTRAINT * site_counts)
    np.add.at(matrix, (classes[first], classes[second]), _ATOM_RESTRAINT)
    return matrix


def _build_normal_equations(
    prediction: Prediction, atoms: np.ndarray, positions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return AᵀA and Aᵀb of the fit of charges at `positions` to the potential of `atoms` alone."""
    target = Multipoles(prediction.positions[atoms], *(t[atoms] for t in prediction.by_order))
    numbers = prediction.structure.numbers[atoms]
    gram, projections = np.zeros((len(positions),) * 2), np.zeros(len(positions))
    for points, areas in generate_shell_points(numbers, target.positions):
        weights = np.sqrt(areas)
        design = weights[:, None] / cdist(points, positions)
        gram += design.T @ design
        projections += (weights * target.potential(points) / COULOMB) @ design
    return gram, projections
