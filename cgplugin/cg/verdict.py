"""The result of comparing a force field's ensemble with its reference."""

from dataclasses import dataclass, field
from typing import Any, Literal, Self

type Status = Literal["passed", "failed", "unchecked"]


@dataclass(frozen=True)
class Verdict:
    """Whether a force field reproduces its reference, as stored in the model file.

    `status` is "unchecked" if there was no comparison, or too few samples to decide. `reason` is
    one line that can follow a colon. `metrics` holds the finite measured values behind it, by name.
    """

    status: Status
    reason: str
    metrics: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.status}: {self.reason}"

    def to_manifest(self) -> dict[str, Any]:
        """Return the verdict under the keys of the file format."""
        return {"status": self.status, "reason": self.reason, "figures": self.metrics}

    @classmethod
    def from_manifest(cls, manifest: dict[str, Any]) -> Self:
        """Return the verdict that `to_manifest` stored."""
        return cls(manifest["status"], manifest["reason"], manifest["figures"])
