"""MoINN on the features of any representation that was trained in SchNetPack."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cgplugin import modelfile
from cgplugin.errors import InputError
from cgplugin.moinn.model import AssignmentFunction, MoINN
from cgplugin.nn.architecture import Architecture
from cgplugin.nn.schnet import export_weights, load_weights
from cgplugin.runtime.files import PathLike
from cgplugin.schnetpack.loading import check_model, import_schnetpack

_KIND = "MoINN head"


class BorrowedMoINN(MoINN):
    """A MoINN type head on the frozen features of a SchNetPack model, such as SchNet or PaiNN.

    `model` must take positions in Å, and be trained on the atomic numbers `elements`. `save` writes
    only the head, so `with_head` needs the same `model` again.
    """

    def __init__(self, model: Any, elements: Sequence[int], type_count: int = 100) -> None:
        representation = copy.deepcopy(check_model(model).representation).cpu().float().eval()
        architecture = Architecture(representation.n_atom_basis, 1, 2, float(representation.cutoff))
        super().__init__(elements, architecture, type_count)
        self.representation = representation.requires_grad_(False)

    def compute_features(
        self, numbers: np.ndarray, positions: np.ndarray, pairs: np.ndarray
    ) -> Tensor:
        """Return the scalar features (N, F) from `positions` (N, 3) in Å and `pairs` (2, P)."""
        keys, (first, second) = import_schnetpack().properties, np.hstack([pairs, pairs[::-1]])
        inputs = {
            keys.Z: torch.tensor(numbers),
            keys.idx_i: torch.tensor(first),
            keys.idx_j: torch.tensor(second),
            keys.Rij: torch.tensor(positions[second] - positions[first]).float(),
        }
        return self.representation(inputs)["scalar_representation"].reshape(len(numbers), -1)

    def compile_assignments(self) -> AssignmentFunction:
        """Return the torch implementation, since the kernels support only cgplugin's SchNet."""
        return self.compute_assignments

    def _hash_representation(self) -> str:
        return modelfile.FileContents("", {}, export_weights(self.representation)).compute_digest()

    def to_stored(self) -> modelfile.FileContents:
        """Return the head's weights, with a digest of the representation's."""
        manifest = {
            "elements": self.elements,
            "type_count": self.type_count,
            "representation": self._hash_representation(),
        }
        return modelfile.FileContents(_KIND, manifest, export_weights(self.head))

    @classmethod
    def with_head(cls, model: Any, path: PathLike) -> "BorrowedMoINN":
        """Load the head that `save` wrote to `path`, on top of the `model` it was trained on."""
        contents = modelfile.read_contents(path, _KIND)
        moinn = cls(model, contents.manifest["elements"], contents.manifest["type_count"])
        if moinn._hash_representation() != contents.manifest["representation"]:
            raise InputError(f"the head in {path} was trained on another model's features")
        load_weights(moinn.head, contents.arrays)
        return moinn
