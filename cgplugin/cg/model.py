"""The torch definition of a force field's energy, for training, GPUs and openmm-torch.

Every energy module takes `positions` (frames, beads, 3) and optional `cells` (frames, 3, 3) in Å,
and returns energies (frames,) in eV. Optional `pairs` must include every pair that
`find_pairs_within_cutoff` would return. TorchScript must be able to compile every `forward`.

Users pickle the prior's modules inside SchNetPack models, so their class names are stored keys.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cgplugin.cg.forcefield import ForceField, Network
from cgplugin.cg.mapping import Mapping
from cgplugin.cg.prior import SWITCH_SIN2_THRESHOLD, Terms
from cgplugin.cg.screening import ScreenedCoulomb
from cgplugin.cg.torch_pairs import (
    apply_minimum_image,
    compute_adjugate,
    compute_pair_distances,
    find_pairs_within_cutoff,
)
from cgplugin.nn.architecture import Architecture
from cgplugin.nn.schnet import Readout, SchNet, export_weights, load_weights, use_torch_seed

_MAX_DENSE_BEAD_COUNT = 24  # up to here, evaluating all pairs is faster than a pair search
_MIGRATED_ATTRIBUTES = {
    "constant": "constant_energy",
    "fade_below": "switch_threshold",
    "few_beads": "max_dense_bead_count",
    "inverse_length": "kappa",
    "look_up": "splines",
    "near": "exclusion_keys",
    "reach": "cutoff",
    "strengths": "prefactors",
    "tables": "table_indices",
}


def _compute_bond_vectors(positions: Tensor, beads: Tensor) -> Tensor:
    """Return the vectors (frames, terms, n − 1, 3) between consecutive `beads` (terms, n)."""
    return positions.index_select(1, beads.flatten()).unflatten(1, beads.shape).diff(dim=2)


class NetworkEnergy(nn.Module):
    """The energy of a SchNet on the bead types of `mapping`, initialized from `seed`."""

    types: Tensor
    all_pairs: Tensor

    def __init__(self, mapping: Mapping, architecture: Architecture, seed: int = 0) -> None:
        super().__init__()
        self._architecture = [architecture]  # in a list, which TorchScript does not compile
        with use_torch_seed(seed):
            self.representation = SchNet(len(mapping.type_names), architecture)
            self.readout = Readout(architecture.features)
        count = len(mapping) if len(mapping) <= _MAX_DENSE_BEAD_COUNT else 0
        self.register_buffer("types", torch.tensor(mapping.type_indices), persistent=False)
        self.register_buffer("all_pairs", torch.triu_indices(count, count, 1), persistent=False)

    @classmethod
    def from_network(cls, mapping: Mapping, network: Network) -> "NetworkEnergy":
        """Return the module with the weights of `network`."""
        module = cls(mapping, network.architecture)
        load_weights(module, network.weights)
        return module

    def to_network(self) -> Network:
        """Return a copy of the current weights as plain data."""
        return Network(self._architecture[0], export_weights(self))

    def with_mapping(self, mapping: Mapping) -> "NetworkEnergy":
        """Return a module for the beads of `mapping` that shares this module's parameters."""
        module = NetworkEnergy(mapping, self._architecture[0])
        module.representation, module.readout = self.representation, self.readout
        return module

    def forward(
        self, positions: Tensor, cells: Tensor | None = None, pairs: Tensor | None = None
    ) -> Tensor:
        """Return the sum of the bead energies."""
        return self.compute_bead_energies(positions, cells, pairs).sum(1)

    def compute_bead_energies(
        self, positions: Tensor, cells: Tensor | None, pairs: Tensor | None
    ) -> Tensor:
        """Return the energy of each bead in eV, shape (frames, beads)."""
        frame_count, bead_count, all_pairs = positions.shape[0], positions.shape[1], self.all_pairs
        if all_pairs.shape[1] > 0 and cells is None and pairs is None:
            by_bead = positions.transpose(0, 1)
            vectors = by_bead.index_select(0, all_pairs[0]) - by_bead.index_select(0, all_pairs[1])
            distances = torch.linalg.vector_norm(vectors, dim=-1)
            return self.readout(self.representation(self.types, all_pairs, distances)).t()
        if pairs is None:
            pairs = find_pairs_within_cutoff(positions, cells, self.representation.cutoff)
        distances = compute_pair_distances(positions, cells, pairs)
        features = self.representation(self.types.repeat(frame_count), pairs, distances)
        return self.readout(features).view(frame_count, bead_count)


class _PriorModule(nn.Module):
    """A module whose pickled attributes from version 0.2.0 are migrated when it is loaded."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        for attributes in (state, state["_buffers"], state["_modules"]):
            for name in attributes.keys() & _MIGRATED_ATTRIBUTES.keys():
                attributes[_MIGRATED_ATTRIBUTES[name]] = attributes.pop(name)
        super().__setstate__(state)


class Tables(nn.Module):
    """The cubic spline tables of `terms`."""

    coefficients: Tensor
    ranges: Tensor

    def __init__(self, terms: Terms) -> None:
        super().__init__()
        self.register_buffer("coefficients", torch.tensor(terms.coefficients))
        self.register_buffer("ranges", torch.tensor(terms.ranges))

    def forward(self, table_indices: Tensor, coordinates: Tensor) -> Tensor:
        """Return the energies in eV of the tables (terms,) at `coordinates` (..., terms)."""
        interval_count = self.coefficients.shape[1]
        low, high = self.ranges[table_indices, 0], self.ranges[table_indices, 1]
        grid_coordinates = (coordinates - low) / (high - low) * interval_count
        intervals = grid_coordinates.detach().long().clamp(0, interval_count - 1)
        t, c = grid_coordinates - intervals, self.coefficients[table_indices, intervals]
        return c[..., 0] + t * (c[..., 1] + t * (c[..., 2] + t * c[..., 3]))


class TermsEnergy(_PriorModule):
    """The energy of the prior terms of one role."""

    beads: Tensor
    table_indices: Tensor

    def __init__(self, terms: Terms) -> None:
        super().__init__()
        self.switch_threshold = SWITCH_SIN2_THRESHOLD
        self.splines = Tables(terms)
        self.register_buffer("beads", torch.tensor(terms.beads))
        self.register_buffer("table_indices", torch.tensor(terms.table_indices))

    def forward(
        self, positions: Tensor, cells: Tensor | None = None, pairs: Tensor | None = None
    ) -> Tensor:
        """Return the sum over the terms' distances, angles or dihedrals."""
        bonds = apply_minimum_image(_compute_bond_vectors(positions, self.beads), cells)
        if bonds.shape[2] == 1:
            lengths = torch.linalg.vector_norm(bonds[:, :, 0], dim=-1)
            return self.splines(self.table_indices, lengths).sum(1)
        cosines = -nn.functional.cosine_similarity(bonds[:, :, :-1], bonds[:, :, 1:], dim=-1)
        if bonds.shape[2] == 2:
            return self.splines(self.table_indices, cosines[:, :, 0]).sum(1)
        first, axis, last = bonds.unbind(2)
        first_normal, last_normal = torch.linalg.cross(first, axis), torch.linalg.cross(axis, last)
        sine = torch.linalg.vector_norm(axis, dim=-1) * (first * last_normal).sum(-1)
        x = ((1 - cosines.square()) / self.switch_threshold).clamp(max=1.0)
        switch = x * (2 - x)
        angles = torch.atan2(sine, (first_normal * last_normal).sum(-1))
        return (switch[..., 0] * switch[..., 1] * self.splines(self.table_indices, angles)).sum(1)


class NonbondedEnergy(_PriorModule):
    """The energy of `terms`, the non-bonded prior of `force_field`."""

    types: Tensor
    table_indices: Tensor
    exclusion_keys: Tensor

    def __init__(self, force_field: ForceField, terms: Terms) -> None:
        super().__init__()
        mapping, exclusions = force_field.mapping, force_field.mapping.exclusion_matrix.tocoo()
        self.cutoff = float(terms.cutoffs.max())
        self.splines = Tables(terms)
        self.register_buffer("types", torch.tensor(mapping.type_indices))
        self.register_buffer("table_indices", torch.tensor(force_field.pair_table_indices))
        keys = torch.tensor(exclusions.row.astype(int) * len(mapping) + exclusions.col)
        self.register_buffer("exclusion_keys", keys.sort().values)

    def forward(
        self, positions: Tensor, cells: Tensor | None = None, pairs: Tensor | None = None
    ) -> Tensor:
        """Return the sum over the pairs that have a table and are not excluded."""
        if pairs is None:
            pairs = find_pairs_within_cutoff(positions, cells, self.cutoff)
        bead_count, distances = positions.shape[1], compute_pair_distances(positions, cells, pairs)
        first, second = pairs[0] % bead_count, pairs[1] % bead_count
        table_indices = self.table_indices[self.types[first], self.types[second]]
        keys = first * bead_count + second
        # The exclusions contain the diagonal, so the search never returns an index past the end.
        is_included = self.exclusion_keys[torch.searchsorted(self.exclusion_keys, keys)] != keys
        is_active = (table_indices >= 0) & is_included & (distances < self.cutoff)
        energies = self.splines(table_indices, distances) * is_active
        frames = pairs[0] // bead_count
        return positions.new_zeros(positions.shape[0]).index_add(0, frames, energies)


class ScreenedEnergy(_PriorModule):
    """The energy of a `ScreenedCoulomb` term at `temperature` in K."""

    pairs: Tensor
    prefactors: Tensor

    def __init__(self, term: ScreenedCoulomb, mapping: Mapping, temperature: float) -> None:
        super().__init__()
        self.kappa = term.compute_inverse_debye_length(temperature)
        for name, array in zip(("pairs", "prefactors"), term.build_pairs(mapping), strict=True):
            self.register_buffer(name, torch.tensor(array))

    def forward(
        self, positions: Tensor, cells: Tensor | None = None, pairs: Tensor | None = None
    ) -> Tensor:
        """Return the sum over all interacting pairs, without periodic images."""
        vectors = _compute_bond_vectors(positions, self.pairs)[:, :, 0]
        distances = torch.linalg.vector_norm(vectors, dim=-1)
        return (self.prefactors * torch.exp(-self.kappa * distances) / distances).sum(1)


class Energy(_PriorModule):
    """The total energy of `force_field` in float64, with frozen parameters."""

    def __init__(self, force_field: ForceField) -> None:
        super().__init__()
        mapping = force_field.mapping
        self.constant_energy = force_field.constant_energy
        self.cutoff, self.max_dense_bead_count = float(force_field.cutoff), _MAX_DENSE_BEAD_COUNT
        self.pressure_offset = float(force_field.pressure_offset)
        self.parts = nn.ModuleList(TermsEnergy(t) for t in force_field.prior.values() if len(t))
        if force_field.nonbonded:
            self.parts.append(NonbondedEnergy(force_field, force_field.nonbonded))
        if force_field.network:
            self.parts.append(NetworkEnergy.from_network(mapping, force_field.network))
        if term := force_field.electrostatics:
            self.parts.append(ScreenedEnergy(term, mapping, force_field.temperature))
        self.double().requires_grad_(False)

    def forward(
        self, positions: Tensor, cells: Tensor | None = None, pairs: Tensor | None = None
    ) -> Tensor:
        """Return the sum of all terms, which share one pair search."""
        energy = positions.new_zeros(positions.shape[0]) + self.constant_energy
        if pairs is None and self.cutoff > 0 and positions.shape[1] > self.max_dense_bead_count:
            pairs = find_pairs_within_cutoff(positions, cells, self.cutoff)
        for part in self.parts:
            energy = energy + part(positions, cells, pairs)
        if cells is not None:
            energy = energy + self.pressure_offset * compute_adjugate(cells)[1].abs()
        return energy


def compute_energies_and_forces(
    energy: Callable[[Tensor], Tensor], positions: Tensor, differentiable: bool = False
) -> tuple[Tensor, Tensor]:
    """Return `energy(positions)` and its negative gradient, with a graph if `differentiable`."""
    with torch.enable_grad():
        positions = positions.detach().requires_grad_()
        energies = energy(positions)
        (gradient,) = torch.autograd.grad(energies.sum(), positions, create_graph=differentiable)
    return (energies if differentiable else energies.detach()), -gradient
