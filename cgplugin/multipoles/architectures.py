"""The hyperparameters of the two multipole networks, and their form in a model file."""

from dataclasses import dataclass
from typing import Any

from cgplugin.errors import InputError

CONSTRAINTS = ("soft", "hard", "none")


@dataclass(frozen=True)
class EquivariantArchitecture:
    """The hyperparameters of the default network, which is equivariant under O(3)."""

    scalar_count: int = 96
    channel_count: int = 32  # tensors of each order per atom
    hidden_width: int = 128
    layer_count: int = 4
    cutoff: float = 5.0  # Å

    def __post_init__(self) -> None:
        if self.channel_count < 16 or self.channel_count % 16:
            raise InputError(
                f"channel_count must be a positive multiple of 16, got {self.channel_count}"
            )

    def __str__(self) -> str:
        return (
            f"equivariant, {self.layer_count} layers of {self.scalar_count} scalars and "
            f"{self.channel_count} tensors of each order, {self.cutoff:g} Å"
        )


@dataclass(frozen=True)
class PILNetArchitecture:
    """The hyperparameters of PIL-Net, whose output changes under rotation and translation."""

    constraint: str = "soft"  # "hard" always corrects the net charge; "none" has no constraints
    width: int = 256
    layer_count: int = 5
    # These standardize the edge feature exp(-d²/2), and are measured on the training set's bonds.
    closeness_mean: float = 0.0
    closeness_deviation: float = 1.0

    def __post_init__(self) -> None:
        if self.constraint not in CONSTRAINTS:
            raise InputError(
                f"constraint must be one of {', '.join(CONSTRAINTS)}, got {self.constraint!r}"
            )

    def __str__(self) -> str:
        return (
            f"PIL-Net as published, {self.layer_count} layers of {self.width} per order, "
            f"constraint: {self.constraint}"
        )


MultipoleArchitecture = EquivariantArchitecture | PILNetArchitecture

_CLASSES_BY_NAME = {"equivariant": EquivariantArchitecture, "pilnet": PILNetArchitecture}
# For each architecture's name: the keys in stored files, which must never change, and their fields.
_FIELDS_BY_KEY = {
    "equivariant": {
        "scalars": "scalar_count",
        "channels": "channel_count",
        "hidden": "hidden_width",
        "layers": "layer_count",
        "cutoff": "cutoff",
    },
    "pilnet": {
        "constraint": "constraint",
        "width": "width",
        "layers": "layer_count",
        "closeness_mean": "closeness_mean",
        "closeness_deviation": "closeness_deviation",
    },
}


def choose_architecture(name: str | None, constraint: str | None) -> MultipoleArchitecture:
    """Return the default hyperparameters of the architecture `name`, equivariant if it is None."""
    if name == "pilnet":
        return PILNetArchitecture(constraint or "soft")
    if name not in (None, "equivariant"):
        raise InputError(f"`architecture` must be {' or '.join(_CLASSES_BY_NAME)}, got {name!r}")
    if constraint:
        raise InputError(
            f"`constraint={constraint!r}` applies only to PIL-Net; omit it, or pass "
            "`architecture='pilnet'`"
        )
    return EquivariantArchitecture()


def to_manifest(architecture: MultipoleArchitecture) -> dict[str, Any]:
    """Return the JSON object that stores `architecture` in model files and checkpoints."""
    name = "pilnet" if isinstance(architecture, PILNetArchitecture) else "equivariant"
    values = {key: getattr(architecture, field) for key, field in _FIELDS_BY_KEY[name].items()}
    return {"name": name, **values}


def from_manifest(manifest: dict[str, Any]) -> MultipoleArchitecture:
    """Return the architecture that `to_manifest` stored."""
    name = manifest["name"]
    values = {field: manifest[key] for key, field in _FIELDS_BY_KEY[name].items()}
    return _CLASSES_BY_NAME[name](**values)
