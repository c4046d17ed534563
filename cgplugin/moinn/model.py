"""The MoINN network: SchNet features, and a head that assigns each atom to types."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import numpy as np
import torch
from ase.data import chemical_symbols
from torch import Tensor, nn

from cgplugin import modelfile
from cgplugin.errors import InputError
from cgplugin.moinn.molecules import Molecules, compute_pair_distances
from cgplugin.nn.architecture import Architecture
from cgplugin.nn.schnet import (
    SchNet,
    create_dense_layer,
    export_weights,
    load_weights,
    use_torch_seed,
)
from cgplugin.numerics.neighbors import find_pairs_within
from cgplugin.runtime.files import PathLike

PAPER_ARCHITECTURE = Architecture(features=128, interactions=3, gaussians=50, cutoff=10.0)
USED_SHARE = 0.05  # a type is in use if any atom's assignment probability exceeds this
AssignmentFunction = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


class TypeHead(nn.Module):
    """The layers that map atomic features to soft type assignments."""

    def __init__(self, feature_count: int, type_count: int) -> None:
        super().__init__()
        self.hidden = create_dense_layer(feature_count, type_count)
        self.output = create_dense_layer(type_count, type_count)
        nn.init.orthogonal_(self.output.weight)

    def forward(self, features: Tensor) -> Tensor:
        """Return the assignment probabilities (..., K) of `features` (..., F)."""
        logits = self.output(nn.functional.silu(self.hidden(features)))
        # Without the clamp, products of unused types' probabilities are denormal, which is slow.
        return (logits - logits.detach().amax(-1, keepdim=True)).clamp(min=-25.0).softmax(-1)


class MoINN(nn.Module):
    """A network that assigns atoms to `type_count` (K) environment types.

    `elements` are the atomic numbers in the training data. Other elements raise `InputError`.
    """

    def __init__(
        self,
        elements: Iterable[int],
        architecture: Architecture = PAPER_ARCHITECTURE,
        type_count: int = 100,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.elements = sorted(int(number) for number in elements)
        self.architecture, self.type_count = architecture, type_count
        self.provenance: dict[str, Any] = {}
        with use_torch_seed(seed):
            self.representation = SchNet(self.elements[-1] + 1, architecture)
            self.head = TypeHead(architecture.features, type_count)

    @torch.no_grad()
    def compute_assignments(
        self, numbers: np.ndarray, positions: np.ndarray, pairs: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the assignment probabilities (N, K) of one geometry, `positions` (N, 3) in Å.

        Only `pairs` (2, P) interact. The default is all pairs within the cutoff.
        """
        self._check_elements(numbers)
        if pairs is None:
            pairs = find_pairs_within(positions, self.architecture.cutoff)[0]
        return self.head(self.compute_features(numbers, positions, pairs)).numpy()

    def compile_assignments(self) -> AssignmentFunction:
        """Return a compiled `compute_assignments` for the current weights. It requires `pairs`."""
        from cgplugin.nn.evaluator import FeatureEvaluator  # Numba is slow to import

        evaluator = FeatureEvaluator(self.architecture, export_weights(self))

        @torch.no_grad()
        def assign(numbers: np.ndarray, positions: np.ndarray, pairs: np.ndarray) -> np.ndarray:
            self._check_elements(numbers)
            features = evaluator(numbers, pairs, compute_pair_distances(positions, pairs))
            return self.head(torch.from_numpy(features)).numpy()

        return assign

    def assign_each(
        self, molecules: Molecules, indices: np.ndarray | None = None
    ) -> Iterator[np.ndarray]:
        """Yield the assignment probabilities (N, K) of each molecule, or of those at `indices`."""
        assign = self.compile_assignments()
        indices = np.arange(len(molecules)) if indices is None else indices
        for batch in molecules.split_batches(indices):
            assignments = assign(*molecules.build_graph(batch, self.architecture.cutoff))
            yield from np.split(assignments, np.cumsum(molecules.get_atom_counts(batch))[:-1])

    def compute_features(
        self, numbers: np.ndarray, positions: np.ndarray, pairs: np.ndarray
    ) -> Tensor:
        """Return the atomic features (N, F) of a graph from `Molecules.build_graph`."""
        inputs = numbers, pairs, compute_pair_distances(positions, pairs)
        device = self.representation.embedding.weight.device
        return self.representation(*(torch.tensor(array, device=device) for array in inputs))

    def _check_elements(self, numbers: np.ndarray) -> None:
        if unsupported := sorted(set(numbers.tolist()) - set(self.elements)):
            raise InputError(
                f"the MoINN model was not trained on {_format_symbols(unsupported)}, only on "
                f"{_format_symbols(self.elements)}; exclude ions with `select`, or use another "
                "mapping, such as `beads='heavy'`"
            )

    def save(self, path: PathLike) -> None:
        """Write the model file to `path`."""
        modelfile.write_contents(path, self.to_stored())

    def to_stored(self) -> modelfile.FileContents:
        """Return the contents of the model file."""
        manifest = {
            "elements": self.elements,
            "architecture": self.architecture.to_manifest(),
            "type_count": self.type_count,
            "provenance": self.provenance,
        }
        return modelfile.FileContents("MoINN model", manifest, export_weights(self))

    @classmethod
    def from_stored(cls, contents: modelfile.FileContents) -> Self:
        """Return the model that `to_stored` stored."""
        manifest = contents.manifest
        architecture = Architecture.from_manifest(manifest["architecture"])
        model = cls(manifest["elements"], architecture, manifest["type_count"])
        model.provenance = manifest["provenance"]
        load_weights(model, contents.arrays)
        return model

    @classmethod
    def load(cls, model: "MoINN | PathLike") -> "MoINN":
        """Return the model at a path or of a bundled name. A `MoINN` is returned unchanged."""
        if isinstance(model, MoINN):
            return model
        return cls.from_stored(
            modelfile.read_contents(modelfile.locate_model(model), "MoINN model")
        )


def _format_symbols(numbers: list[int]) -> str:
    return ", ".join(chemical_symbols[number] for number in numbers)
