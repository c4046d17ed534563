"""A coarse-grained force field as plain data, and its file format. It needs no torch."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from cgplugin import modelfile
from cgplugin.cg.mapping import Mapping
from cgplugin.cg.prior import Prior, Terms
from cgplugin.cg.screening import ScreenedCoulomb
from cgplugin.cg.term_keys import format_key, parse_key
from cgplugin.cg.verdict import Verdict
from cgplugin.errors import InputError
from cgplugin.nn.architecture import Architecture
from cgplugin.numerics.graphs import Bond
from cgplugin.runtime.files import PathLike


@dataclass(frozen=True, eq=False)
class Network:
    """A SchNet on bead types, with a readout in eV. The weights have SchNetPack's names."""

    architecture: Architecture
    weights: dict[str, np.ndarray] = field(repr=False)

    @property
    def output_bias(self) -> float:
        """The constant energy of each bead in eV."""
        return float(self.weights["readout.outnet.1.bias"][0])


@dataclass(frozen=True, eq=False)
class ForceField:
    """The free energy of one system's beads at one temperature: a prior plus a network."""

    mapping: Mapping = field(repr=False)
    prior: Prior = field(repr=False)
    network: Network | None
    temperature: float  # K
    timestep: float  # fs, tested with the BAOAB integrator
    starts: np.ndarray = field(repr=False)  # (count, beads, 3), Å, Boltzmann distributed
    provenance: dict[str, Any] = field(default_factory=dict, repr=False)
    electrostatics: ScreenedCoulomb | None = field(default=None, repr=False)
    # Its `beads` are pairs of type indices. It acts between molecules, and beyond two bonds.
    nonbonded: Terms | None = field(default=None, repr=False)
    cell: np.ndarray | None = field(default=None, repr=False)  # (3, 3), Å, of `starts`
    pressure_offset: float = 0.0  # eV/Å³: an energy per volume, which corrects the pressure
    type_energies: np.ndarray | None = field(default=None, repr=False)  # (types,), eV
    has_intermolecular_terms: bool = False  # if so, the number of molecules may change
    verdict: Verdict | None = field(default=None, repr=False)  # None if the file records none
    # The files that it was read from, which no job on it may replace. They are not stored.
    source_paths: tuple[Path, ...] = field(default=(), repr=False)

    @property
    def cutoff(self) -> float:
        """The larger of the network's cutoff and that of the non-bonded prior, in Å."""
        prior_cutoff = float(self.nonbonded.cutoffs.max()) if self.nonbonded else 0.0
        return max(prior_cutoff, self.network.architecture.cutoff if self.network else 0.0)

    @property
    def is_complex(self) -> bool:
        """Whether the beads are several molecules that restraints hold together."""
        return "distance_restraints" in self.prior

    @property
    def connectivity(self) -> tuple[Bond, ...]:
        """The pairs of beads that unwrapping keeps together: bonds, and a complex's restraints."""
        links = self.prior["distance_restraints"].beads.tolist() if self.is_complex else []
        return *self.mapping.bonds, *map(tuple, links)

    @property
    def pair_table_indices(self) -> np.ndarray:
        """The index of the non-bonded table of each pair of types, or -1; shape (types, types)."""
        indices = np.full((len(self.mapping.type_names),) * 2, -1)
        if self.nonbonded:
            first, second = self.nonbonded.beads.T
            indices[first, second] = indices[second, first] = self.nonbonded.table_indices
        return indices

    @property
    def constant_energy(self) -> float:
        """The sum of `type_energies` over all beads, in eV."""
        if self.type_energies is None:
            return 0.0
        return float(self.type_energies[self.mapping.type_indices].sum())

    def without_network(self) -> ForceField:
        """Return a copy that has every term except the network."""
        return replace(self, network=None)

    def select_terms(self, prior: Prior, network: Network | None = None) -> ForceField:
        """Return a copy whose only terms are `prior` and `network`."""
        stripped = replace(self, electrostatics=None, nonbonded=None, type_energies=None)
        return replace(stripped, prior=prior, network=network, pressure_offset=0.0)

    def compute_digest(self) -> str:
        """Return the SHA-256 that identifies this model, apart from verdict and annotations."""
        mapping = self.mapping.without_annotations()
        return replace(self, mapping=mapping, verdict=None).to_stored().compute_digest()

    def to_stored(self) -> modelfile.FileContents:
        """Return the manifest and the arrays of the model file."""
        manifest: dict[str, Any] = {
            "mapping": self.mapping.to_manifest(),
            "prior": list(self.prior),
            "architecture": self.network and self.network.architecture.to_manifest(),
            "temperature": self.temperature,
            "timestep": self.timestep,
            "provenance": self.provenance,
        }
        optional_entries = {
            "keys": {role: [*map(format_key, t.keys)] for role, t in self.prior.items() if t.keys},
            "pressure_offset": self.pressure_offset,
            "mixes": self.has_intermolecular_terms,
            "verdict": self.verdict and self.verdict.to_manifest(),
            "screening": self.electrostatics and self.electrostatics.to_manifest(),
        }
        manifest |= {name: value for name, value in optional_entries.items() if value}
        optional_arrays = {
            "starts": self.starts,
            "cell": self.cell,
            "type_energies": self.type_energies,
            "charges": self.electrostatics.charges if self.electrostatics else None,
        }
        arrays = {name: array for name, array in optional_arrays.items() if array is not None}
        arrays |= modelfile.add_prefix("network", self.network.weights if self.network else {})
        for role, terms in self.prior.items():
            arrays |= modelfile.add_prefix(f"prior/{role}", terms.to_arrays())
        if self.nonbonded:
            arrays |= modelfile.add_prefix("nonbonded", self.nonbonded.to_arrays())
        return modelfile.FileContents("force field", manifest, arrays)

    @classmethod
    def from_stored(cls, contents: modelfile.FileContents) -> ForceField:
        """Return the force field of a model file of any supported format."""
        manifest, arrays = contents.manifest, contents.arrays
        architecture, screening = manifest["architecture"], manifest.get("screening")
        weights, nonbonded = contents.get_section("network"), contents.get_section("nonbonded")
        prior = {
            role: Terms.from_arrays(
                contents.get_section(f"prior/{role}"),
                tuple(map(parse_key, manifest.get("keys", {}).get(role, ()))),
            )
            for role in manifest["prior"]
        }
        return cls(
            Mapping.from_manifest(manifest["mapping"]),
            prior,
            Network(Architecture.from_manifest(architecture), weights) if architecture else None,
            manifest["temperature"],
            manifest["timestep"],
            arrays["starts"],
            manifest["provenance"],
            ScreenedCoulomb.from_manifest(screening, arrays["charges"]) if screening else None,
            Terms.from_arrays(nonbonded) if nonbonded else None,
            arrays.get("cell"),
            manifest.get("pressure_offset", 0.0),
            arrays.get("type_energies"),
            manifest.get("mixes", False),
            Verdict.from_manifest(manifest["verdict"]) if "verdict" in manifest else None,
        )

    def save(self, path: PathLike) -> None:
        """Write the model file atomically."""
        modelfile.write_contents(path, self.to_stored())


def load_force_field(model: ForceField | PathLike) -> ForceField:
    """Return the force field of a path or a bundled model's name. A `ForceField` passes through."""
    if isinstance(model, ForceField):
        return model
    if not isinstance(model, str) and not hasattr(model, "__fspath__"):
        raise InputError(
            f"expected a force field, its path or its name, got a {type(model).__name__}"
        )
    path = modelfile.locate_model(model)
    force_field = ForceField.from_stored(modelfile.read_contents(path, "force field"))
    return replace(force_field, source_paths=(path.resolve(),))
