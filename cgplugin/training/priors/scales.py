"""Scale down prior terms that restrain the same degree of freedom more than once.

A ring has more bonds, angles and dihedrals than degrees of freedom, so their separate Boltzmann
inversions add up to a prior that is far too stiff. A network that has to cancel it learns concave
energies, which are unbounded below away from the data.
"""

from dataclasses import replace

import numpy as np
import torch
from scipy import optimize, sparse

from cgplugin.cg.dataset import Dataset
from cgplugin.cg.forcefield import ForceField
from cgplugin.cg.model import TermsEnergy, compute_energies_and_forces
from cgplugin.cg.prior import Terms
from cgplugin.engine import create_backend
from cgplugin.training.splits import DatasetSplit

_SCALED_ROLES = ("bonds", "angles", "stiff_dihedrals")  # impropers must keep the chirality
_MIN_SCALE = 0.15
_MAX_SAMPLE_COUNT = 100_000  # frames × beads


def scale_prior(force_field: ForceField, *datasets: Dataset) -> ForceField:
    """Return a copy with each stiff table scaled by the factor up to 1 that fits the forces."""
    table_counts = {role: len(force_field.prior[role].ranges) for role in _SCALED_ROLES}
    total_count = sum(table_counts.values())
    if not (datasets and total_count):
        return force_field
    gram, projection = sparse.csr_array((total_count, total_count)), np.zeros(total_count)
    for data in datasets:
        model, mapping = DatasetSplit(data, data).adapt_force_field(force_field), data.mapping
        frame_count = max(200 // mapping.molecule_count, _MAX_SAMPLE_COUNT // len(mapping), 5)
        data = data.subsample(frame_count)
        design = sparse.hstack(
            [_compute_table_forces(model.prior[role], data.positions) for role in _SCALED_ROLES]
        )
        residuals = data.forces - create_backend(model).evaluate(data.positions, data.cells)[1]
        gram, projection = gram + design.T @ design, projection + design.T @ residuals.ravel()
    norms = np.sqrt(gram.diagonal()) + 1e-12  # x = norms × (scales − 1) has unit curvature

    def compute_loss_and_gradient(x: np.ndarray) -> tuple[float, np.ndarray]:
        product = gram @ (x / norms)
        return (x / norms) @ (product / 2 - projection), (product - projection) / norms

    bounds = optimize.Bounds((_MIN_SCALE - 1) * norms, 0)
    solution = optimize.minimize(compute_loss_and_gradient, 0 * norms, jac=True, bounds=bounds)
    scales, prior = 1 + solution.x / norms, dict(force_field.prior)
    for role, table_count in table_counts.items():
        role_scales, scales = np.split(scales, [table_count])
        prior[role] = prior[role].scale_energies(role_scales)
    return replace(force_field, prior=prior)


def _compute_table_forces(terms: Terms, positions: np.ndarray) -> sparse.csr_array:
    """Return each table's forces in eV/Å, as a matrix (frames × beads × 3, tables)."""
    shape = positions.size, len(terms.ranges)
    if not len(terms):
        return sparse.csr_array(shape)
    # Each term gets its own copies of its beads, so that the terms' forces are not summed.
    beads = terms.beads.ravel()
    energy = TermsEnergy(replace(terms, beads=np.arange(len(beads)).reshape(terms.beads.shape)))
    forces = compute_energies_and_forces(energy, torch.tensor(positions[:, beads]).double())[1]
    rows = np.arange(positions.size).reshape(positions.shape)[:, beads]
    table_indices = np.repeat(terms.table_indices, terms.beads.shape[1])
    columns = np.broadcast_to(table_indices[:, None], rows.shape)
    return sparse.csr_array((forces.numpy().ravel(), (rows.ravel(), columns.ravel())), shape=shape)
