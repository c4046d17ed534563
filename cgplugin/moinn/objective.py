"""The choice of clustering loss and its cutoffs. This module does not import torch."""

from dataclasses import dataclass
from math import inf

from cgplugin.errors import InputError

ENTROPY_WEIGHTS = {"moinn": 0.16, "mincut": 0.0, "diffpool": 1.0}  # as published


@dataclass(frozen=True)
class Objective:
    """MoINN's loss, or one of its graph-pooling baselines, "mincut" and "diffpool"."""

    name: str = "moinn"
    bond_cutoff: float = 1.8  # Å; a longer cutoff gives larger moieties
    bead_cutoff: float = 3.5  # Å; more distant atoms of one type belong to different beads

    def __post_init__(self) -> None:
        if self.name not in ENTROPY_WEIGHTS:
            raise InputError(
                f"`objective` must be one of {', '.join(ENTROPY_WEIGHTS)}, got {self.name!r}"
            )
        for name, cutoff in (("bond_cutoff", self.bond_cutoff), ("bead_cutoff", self.bead_cutoff)):
            if not 1 < cutoff < inf:
                raise InputError(f"`{name}` must be finite and > 1 Å, got {cutoff}")


DEFAULT_OBJECTIVE = Objective()
