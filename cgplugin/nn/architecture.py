"""The hyperparameters of a SchNet. This module does not import torch."""

from dataclasses import dataclass
from math import inf
from typing import Any, Self

from cgplugin.errors import InputError

_MANIFEST_KEYS = ("features", "interactions", "gaussians", "cutoff")


@dataclass(frozen=True)
class Architecture:
    """The numbers of features, interaction blocks and radial Gaussians, and the cutoff in Å."""

    features: int
    interactions: int
    gaussians: int
    cutoff: float

    def __post_init__(self) -> None:
        is_too_small = min(self.features, self.gaussians) < 2 or self.interactions < 1
        if is_too_small or not 0 < self.cutoff < inf:
            raise InputError(
                f"{self} is too small or invalid; a SchNet needs at least 2 features, "
                "1 interaction, 2 Gaussians and a finite, positive cutoff"
            )

    def to_manifest(self) -> dict[str, Any]:
        """Return the hyperparameters under the keys that model files use."""
        values = self.features, self.interactions, self.gaussians, self.cutoff
        return dict(zip(_MANIFEST_KEYS, values, strict=True))

    @classmethod
    def from_manifest(cls, manifest: dict[str, Any]) -> Self:
        """Return the architecture that `to_manifest` described."""
        return cls(*(manifest[key] for key in _MANIFEST_KEYS))

    def count_parameters(self) -> int:
        """Return the number of weights and biases of the interaction blocks."""
        return self.interactions * self.features * (4 * self.features + self.gaussians + 4)

    def __str__(self) -> str:
        return (
            f"{self.features} features, {self.interactions} interactions, "
            f"{self.gaussians} Gaussians, {self.cutoff:g} Å cutoff"
        )
