"""The settings of MoINN's training. This module does not import torch."""

from dataclasses import dataclass
from math import inf
from typing import Any

from cgplugin.errors import InputError
from cgplugin.moinn.objective import DEFAULT_OBJECTIVE, ENTROPY_WEIGHTS, Objective
from cgplugin.nn.architecture import Architecture

_MAX_TYPE_COUNT = 1_000


@dataclass(frozen=True)
class MoINNPreset:
    """A network size, and the perturbation of the training geometries."""

    architecture: Architecture
    noise: float  # the standard deviation of the Gaussian noise on each coordinate, in Å


PRESETS = {
    # With a short cutoff, an atom's type is independent of the conformer and of distant groups.
    "default": MoINNPreset(Architecture(64, 2, 16, 3.0), noise=0.05),
    "paper": MoINNPreset(Architecture(128, 3, 50, 10.0), noise=0.0),
}


@dataclass(frozen=True)
class MoINNSettings:
    """The options of `train_moinn` that determine the trained model."""

    variant: str = "end-to-end"  # or "pretrained", which trains the head on frozen features
    preset: MoINNPreset = PRESETS["default"]
    objective: Objective = DEFAULT_OBJECTIVE
    type_count: int = 100
    entropy_weight: float | None = None  # α; the default is the objective's published value
    epochs: int | None = None  # of each stage; the default depends on the size of the data set
    warm_up: tuple[float, float] | None = None  # fractions of the run, for the cut and the entropy
    seed: int = 0

    def __post_init__(self) -> None:
        alpha, warm_up = self.effective_entropy_weight, self.warm_up_fractions
        if self.variant not in ("end-to-end", "pretrained"):
            raise InputError(f"`variant` must be end-to-end or pretrained, got {self.variant!r}")
        if not 2 <= self.type_count <= _MAX_TYPE_COUNT:
            raise InputError(
                f"the number of types must be from 2 to {_MAX_TYPE_COUNT:,}, "
                f"got {self.type_count:,}"
            )
        if not 0 <= alpha < inf:
            raise InputError(f"the entropy weight α must be finite and >= 0, got {alpha}")
        if self.epochs is not None and self.epochs < 1:
            raise InputError(f"`epochs` must be 1 or more, got {self.epochs}")
        if not all(0 <= fraction <= 1 for fraction in warm_up):
            raise InputError(f"`warm_up` must be two fractions from 0 to 1, got {warm_up}")

    @property
    def end_to_end(self) -> bool:
        """Whether the features are trained together with the head."""
        return self.variant == "end-to-end"

    @property
    def effective_entropy_weight(self) -> float:
        """`entropy_weight`, or its default."""
        weight = self.entropy_weight
        return ENTROPY_WEIGHTS[self.objective.name] if weight is None else weight

    @property
    def warm_up_fractions(self) -> tuple[float, float]:
        """`warm_up`, or a default that lets the types form before the entropy term fixes them."""
        return self.warm_up or ((0.0, 0.6) if self.end_to_end else (0.0, 0.15))

    def to_manifest(self) -> dict[str, Any]:
        """Return the settings under the keys that checkpoints and model files store."""
        return {
            "variant": self.variant,
            "preset": {
                "architecture": self.preset.architecture.to_manifest(),
                "noise": self.preset.noise,
            },
            "objective": {
                "name": self.objective.name,
                "bond_cutoff": self.objective.bond_cutoff,
                "bead_cutoff": self.objective.bead_cutoff,
            },
            "type_count": self.type_count,
            "entropy_weight": self.entropy_weight,
            "epochs": self.epochs,
            "warm_up": self.warm_up,
            "seed": self.seed,
        }


DEFAULT_SETTINGS = MoINNSettings()
