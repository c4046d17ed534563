"""The pickled state of the callbacks in a serialized System.

Each decoder imports its model when it is called, so that neither product loads the other.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from cgplugin import modelfile

if TYPE_CHECKING:
    from cgplugin.cg.forcefield import ForceField
    from cgplugin.chemistry.structure import Structure
    from cgplugin.electrostatics.term import MultipoleTerm
    from cgplugin.multipoles.model import MultipoleModel

_SOURCE_NAME = "the System's model"
_STRUCTURE_KEYS = ("numbers", "positions", "bonds", "fragments", "fragment_charges")


class SerializableCallback:
    """A callback that is pickled as its class's path and its constructor's arguments.

    Users' serialized Systems hold both, so neither may change in any subclass.
    """

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), self._arguments


def decode_force_field(model_file: bytes) -> "ForceField":
    """Return the force field from the first argument of a coarse-grained callback."""
    from cgplugin.cg.forcefield import ForceField

    return ForceField.from_stored(
        modelfile.decode_contents(model_file, _SOURCE_NAME, "force field")
    )


def encode_multipole_term(
    model: "MultipoleModel", structure: "Structure", particles: np.ndarray, scales: tuple
) -> tuple:
    """Return the arguments of a multipole callback. `particles` (N,) are the System's indices."""
    arrays = {key: getattr(structure, key) for key in _STRUCTURE_KEYS}
    return modelfile.encode_contents(model.to_stored()), arrays, particles, scales


def decode_multipole_term(
    model_file: bytes, arrays: dict[str, Any], particles: np.ndarray, scales: tuple
) -> tuple["MultipoleTerm", np.ndarray]:
    """Return the energy term and its `particles` from the arguments of a multipole callback."""
    from cgplugin.chemistry.structure import Structure
    from cgplugin.electrostatics.term import MultipoleTerm
    from cgplugin.multipoles.model import KIND, MultipoleModel

    model = MultipoleModel.from_stored(modelfile.decode_contents(model_file, _SOURCE_NAME, KIND))
    return MultipoleTerm(model, Structure("", **arrays), scales), particles
