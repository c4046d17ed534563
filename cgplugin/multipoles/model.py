"""A trained multipole model: its predictions, its limits and its file."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, starmap
from pathlib import Path
from typing import Any

import numpy as np

from cgplugin import modelfile
from cgplugin.chemistry.inputs import MoleculeLike, to_structure
from cgplugin.chemistry.structure import Structure
from cgplugin.errors import InputError
from cgplugin.multipoles import architectures, domain, network, tensors
from cgplugin.multipoles.architectures import EquivariantArchitecture, MultipoleArchitecture
from cgplugin.multipoles.assumed_charge import check_assumed_charge
from cgplugin.multipoles.engine import operations
from cgplugin.multipoles.graph import build_graph, join_fragments
from cgplugin.multipoles.moments import Multipoles
from cgplugin.multipoles.structure import iterate_batches
from cgplugin.runtime.devices import check_device, get_torch_device
from cgplugin.runtime.files import PathLike
from cgplugin.runtime.memory import check_memory
from cgplugin.runtime.workers import count_cores

KIND = "multipole model"
_DEVICE_BATCH_ATOM_COUNT = 5_000
_BYTES_PER_PAIR, _MAX_NEIGHBORS = 360, 55  # peak memory; atoms within the cutoff in a protein
_MIN_CHECKED_BYTES = 1e8
_MAX_THREADS = 3  # more would only wait for the GIL


@dataclass(frozen=True, eq=False)
class Prediction(Multipoles):
    """Predicted atomic multipoles, with the structure that they belong to."""

    structure: Structure  # holds the name, the elements, and notes on what was added to the input

    def copy(self) -> Prediction:
        """Return a prediction with copies of the positions and moments."""
        arrays = {name: a.copy() for name, a in vars(self).items() if isinstance(a, np.ndarray)}
        return Prediction(**arrays, structure=self.structure)


@dataclass(frozen=True, eq=False)
class MultipoleModel:
    """A network that predicts MBIS multipoles, with the domain that it was trained on."""

    architecture: MultipoleArchitecture
    weights: dict[str, np.ndarray] = field(repr=False)
    elements: tuple[int, ...]  # the trained atomic numbers
    charges: tuple[int, ...]  # the trained fragment charges
    provenance: dict[str, Any] = field(default_factory=dict, repr=False)
    device: str = "cpu"
    source_paths: tuple[Path, ...] = field(default=(), repr=False)  # not stored; jobs protect them

    @property
    def orders(self) -> list[str]:
        """The names of the orders that had training labels. All others are predicted as zero."""
        return list(self.provenance.get("orders", tensors.ORDERS))

    @cached_property
    def valence_states(self) -> frozenset[str]:
        """The states of the training labels, as `domain.format_valence_states` writes them."""
        return frozenset(self.provenance.get("valence_states", domain.BUNDLED_VALENCE_STATES))

    def on(self, device: str) -> MultipoleModel:
        """Return the same model, set to predict on `device`, such as "cuda"."""
        check_device(device)
        return self if device == self.device else replace(self, device=device)

    def predict(self, molecule: MoleculeLike, charge: int | None = None) -> Prediction:
        """Return the multipoles of a SMILES, an RDKit molecule or ASE Atoms, in its atom order.

        `charge` is the total charge, for input that specifies none.
        """
        return self.predict_prepared([self.prepare(molecule, charge)])[0]

    def predict_many(self, molecules: Iterable[MoleculeLike]) -> list[Prediction]:
        """Return the prediction of each molecule, computed in batches on several threads.

        An `InputError` names the index of the molecule that caused it.
        """
        if isinstance(molecules, MoleculeLike.__value__):
            raise InputError("molecules must be a list, got one molecule; use predict for one")

        def prepare_molecule(index: int, molecule: MoleculeLike) -> Structure:
            try:
                return self.prepare(molecule)
            except InputError as error:
                raise InputError(f"molecules[{index}]: {error}") from None

        batches = self._iterate_batches(starmap(prepare_molecule, enumerate(molecules)))
        with ThreadPoolExecutor(min(count_cores(), _MAX_THREADS)) as pool:
            return list(chain.from_iterable(pool.map(self.predict_prepared, batches)))

    def prepare(self, molecule: MoleculeLike, charge: int | None = None) -> Structure:
        """Return the structure to predict. Raise `InputError` if it is outside the domain."""
        structure = to_structure(molecule, charge, self.elements)
        for fragment, fragment_charge in enumerate(structure.fragment_charges.tolist()):
            if fragment_charge not in self.charges:
                raise InputError(
                    f"{structure.format_fragment_formula(fragment)} has the charge "
                    f"{fragment_charge:+d}, outside the trained range; expected one of "
                    f"{', '.join(map(str, self.charges))}"
                )
        atom_counts = np.bincount(structure.fragments)
        peak_bytes = _BYTES_PER_PAIR * float(atom_counts @ np.minimum(atom_counts, _MAX_NEIGHBORS))
        if peak_bytes > _MIN_CHECKED_BYTES:
            job = f"predicting {len(structure):,} atoms at once"
            check_memory(peak_bytes, job, "put each molecule in a separate record")
        check_assumed_charge(structure)
        domain.check_valence_states(structure, self.valence_states)
        notes = (f"left untrained {o}s at zero" for o in tensors.ORDERS if o not in self.orders)
        return replace(structure, notes=tuple(dict.fromkeys([*structure.notes, *notes])))

    def predict_prepared(self, structures: Iterable[Structure]) -> list[Prediction]:
        """Return the prediction of each structure, without the checks of `prepare`."""
        return [
            prediction
            for batch in self._iterate_batches(structures)
            for prediction in self.unpack_predictions(batch, self._evaluate(batch))
        ]

    def require_equivariant(self) -> EquivariantArchitecture:
        """Return the architecture. Raise `InputError` if it is not equivariant, as forces need."""
        if not isinstance(self.architecture, EquivariantArchitecture):
            raise InputError(
                "`model` must be equivariant, got PIL-Net, whose multipoles change under rotation "
                "and translation and so give no equivariant forces"
            )
        return self.architecture

    def unpack_predictions(
        self, structures: Sequence[Structure], rows: np.ndarray
    ) -> Iterator[Prediction]:
        """Yield the prediction of each structure from the network's output `rows` (N, 20)."""
        rows = rows.astype(float)
        if isinstance(self.architecture, EquivariantArchitecture):
            # This removes the float32 rounding error from each fragment's total charge.
            fragments, fragment_charges = join_fragments(structures)
            residuals = fragment_charges - np.bincount(fragments, rows[:, 0])
            rows[:, 0] += (residuals / np.bincount(fragments))[fragments]
        moments, start = tensors.unpack_all(rows * tensors.get_column_mask(self.orders)), 0
        for structure in structures:
            atoms = slice(start, start := start + len(structure))
            charges, dipoles, quadrupoles, octupoles = (moment[atoms] for moment in moments)
            yield Prediction(
                structure.positions, charges, dipoles, quadrupoles, octupoles, structure
            )

    def _iterate_batches(self, structures: Iterable[Structure]) -> Iterator[list[Structure]]:
        if self.device == "cpu":
            return iterate_batches(structures)
        return iterate_batches(structures, _DEVICE_BATCH_ATOM_COUNT)

    @cached_property
    def _evaluate(self) -> Callable[[Sequence[Structure]], np.ndarray]:
        architecture, weights = self.architecture, self.weights | network.build_constants()
        if isinstance(architecture, EquivariantArchitecture) and self.device == "cpu":
            return lambda batch: network.forward(
                operations, architecture, weights, build_graph(batch, architecture.cutoff)
            )
        from cgplugin.multipoles.torch_model import create_module

        module = create_module(architecture, self.weights).requires_grad_(False)
        module.to(get_torch_device(self.device))
        return lambda batch: module(batch).cpu().numpy()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_evaluate"}

    def to_stored(self) -> modelfile.FileContents:
        """Return the contents of the model's file."""
        manifest = {
            "architecture": architectures.to_manifest(self.architecture),
            "elements": list(self.elements),
            "charges": list(self.charges),
            "provenance": self.provenance,
        }
        return modelfile.FileContents(KIND, manifest, self.weights)

    @staticmethod
    def from_stored(contents: modelfile.FileContents) -> MultipoleModel:
        """Return the model that `to_stored` stored."""
        return MultipoleModel(
            architectures.from_manifest(contents.manifest["architecture"]),
            contents.arrays,
            tuple(contents.manifest["elements"]),
            tuple(contents.manifest["charges"]),
            contents.manifest["provenance"],
        )

    def save(self, path: PathLike) -> None:
        """Write the model to a safetensors file."""
        modelfile.write_contents(path, self.to_stored())


def as_multipole_model(model: MultipoleModel | PathLike) -> MultipoleModel:
    """Return `model`, after loading it if it is a path or the name of a bundled model."""
    if isinstance(model, MultipoleModel):
        return model
    path = modelfile.locate_model(model)
    model = MultipoleModel.from_stored(modelfile.read_contents(path, KIND))
    return replace(model, source_paths=(path.resolve(),))
