"""The user's settings for training a force field. Importing this module loads no torch."""

from dataclasses import dataclass
from math import inf, isfinite
from typing import Any

from cgplugin.errors import InputError
from cgplugin.nn.architecture import Architecture

_MAX_EPOCHS = 1_000_000
_MAX_REFINE_ROUNDS = 1_000


@dataclass(frozen=True)
class Preset:
    """A network architecture with the hyperparameters of its force matching."""

    architecture: Architecture
    energy_weight: float  # ρ in `compute_matching_loss`
    learning_rate: float


PRESETS = {
    "default": Preset(Architecture(16, 2, 16, 7.0), energy_weight=0.1, learning_rate=1e-2),
    "paper": Preset(Architecture(128, 6, 10, 5.0), energy_weight=0.1, learning_rate=1e-3),
    "atomistic": Preset(Architecture(128, 6, 50, 10.0), energy_weight=0.1, learning_rate=1e-3),
}


@dataclass(frozen=True)
class Solvent:
    """The medium that screens the beads' charges. By default, that of the reference."""

    permittivity: float | None = None  # None takes the data set's, or else that of water
    ionic_strength: float | None = None  # mol/L; None takes the data set's

    def __post_init__(self) -> None:
        if self.permittivity is not None and not 1 <= self.permittivity < inf:
            raise InputError(f"`permittivity` is {self.permittivity}; expected 1 or more")
        if self.ionic_strength is not None and not 0 <= self.ionic_strength < inf:
            raise InputError(f"`ionic_strength` is {self.ionic_strength}; expected 0 or more")


@dataclass(frozen=True)
class Settings:
    """The options of `train` that determine the model, and that a resumed job must repeat."""

    preset: Preset = PRESETS["default"]
    epochs: int | None = None  # by default, 3 to 100, depending on the size of the data
    refine_rounds: int = 12
    seed: int = 0
    electrostatics: Solvent | None = None  # adds a term for the data set's bead charges
    cutoff: float | None = None  # Å; the default preset's grows with the beads' spacing
    pressure: float | None = None  # bar, of a liquid's reference; None takes the data set's

    def __post_init__(self) -> None:
        if self.epochs is not None:
            check_epochs(self.epochs)
        if not 0 <= self.refine_rounds <= _MAX_REFINE_ROUNDS:
            raise InputError(
                f"`refine_rounds` is {self.refine_rounds}; expected 0 to {_MAX_REFINE_ROUNDS:,}"
            )
        if self.pressure is not None and not isfinite(self.pressure):
            raise InputError(f"`pressure` is {self.pressure}; expected a finite number, in bar")

    def to_manifest(self) -> dict[str, Any]:
        """Return the settings under the keys that checkpoints and model files store."""
        preset, solvent = self.preset, self.electrostatics
        return {
            "preset": {
                "architecture": preset.architecture.to_manifest(),
                "energy_weight": preset.energy_weight,
                "learning_rate": preset.learning_rate,
            },
            "epochs": self.epochs,
            "refine_rounds": self.refine_rounds,
            "seed": self.seed,
            "electrostatics": solvent
            and {"permittivity": solvent.permittivity, "ionic_strength": solvent.ionic_strength},
            "cutoff": self.cutoff,
            "pressure": self.pressure,
        }


def check_epochs(epochs: int) -> None:
    """Raise `InputError` unless `epochs` is within the supported range."""
    if not 1 <= epochs <= _MAX_EPOCHS:
        raise InputError(f"`epochs` is {epochs}; expected 1 to {_MAX_EPOCHS:,}")


def get_preset(name: str) -> Preset:
    """Return the entry `name` of `PRESETS`, or raise `InputError`."""
    if name not in PRESETS:
        raise InputError(f"there is no preset {name!r}; set `preset` to {' or '.join(PRESETS)}")
    return PRESETS[name]


DEFAULT_SETTINGS = Settings()
