"""`MLPotential("cgplugin", model=...)` in OpenMM-ML.

OpenMM-ML loads this whenever it is imported, so nothing heavy is imported here until it is used.
"""

from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, NoReturn

from cgplugin.errors import InputError

_MIXED_SYSTEM_ERROR = "cgplugin's beads cannot be mixed with atoms; use createSystem"


class Factory:
    """The entry point through which OpenMM-ML creates the potential."""

    def createImpl(self, name: str, model: Any = None, modelPath: Any = None) -> "Potential":
        """Load `model`, or its synonym `modelPath`: a force field, a path or a bundled name."""
        from cgplugin.cg.forcefield import load_force_field

        if (model is None) == (modelPath is None):
            raise InputError(
                "expected either `model` or `modelPath`, as in MLPotential('cgplugin', "
                f"model='water'), got {'neither' if model is None else 'both'}"
            )
        return Potential(load_force_field(modelPath if model is None else model))


@dataclass(frozen=True)
class Potential:
    """A force field with the methods of OpenMM-ML's `MLPotentialImpl`."""

    force_field: Any

    def addForces(
        self,
        topology: Any,
        system: Any,
        atoms: Any,
        forceGroup: int,
        force: str = "python",
        **args: Any,
    ) -> None:
        """Add the force field to `system`, whose particles are the beads and get their masses.

        `args` holds options of OpenMM-ML's other potentials, such as `device`, and has no effect.
        """
        from cgplugin.openmm.system import add_forces, apply_to_topology

        if atoms is not None:
            raise InputError(_MIXED_SYSTEM_ERROR)
        if misspelled := get_close_matches("force", args, cutoff=0.8):
            raise InputError(f"got the unknown option {misspelled[0]!r}; expected 'force'")
        if args.get("precision") == "double" and force == "python":
            raise InputError(
                'precision="double" needs force="torch"; force="python" evaluates the network in '
                "single precision"
            )
        add_forces(system, apply_to_topology(self.force_field, topology), force, forceGroup)

    def createMixedSystem(self, *arguments: Any, **args: Any) -> NoReturn:
        """Raise `InputError`, since beads cannot be embedded in an all-atom System."""
        raise InputError(_MIXED_SYSTEM_ERROR)

    def getSupportedEmbeddings(self) -> list[str]:
        """Claim the default embedding, so that OpenMM-ML calls `createMixedSystem` above."""
        return ["mechanical"]

    def getMLLongRange(self) -> bool:
        """Return False, since the potential has no long-range part."""
        return False
