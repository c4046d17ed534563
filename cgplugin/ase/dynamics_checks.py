"""Reject ASE integrators that would sample the wrong distribution of beads.

ASE does not pass the integrator to the calculator, so it is looked up on the call stack.
"""

import inspect

import numpy as np
from ase import Atoms
from ase.md.langevin import Langevin
from ase.md.md import MolecularDynamics

from cgplugin.errors import InputError

_MAX_RELATIVE_TEMPERATURE_ERROR = 0.01


def find_integrator(atoms: Atoms) -> MolecularDynamics | None:
    """Return the ASE integrator that is advancing `atoms` in this thread, if there is one."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name in ("step", "irun"):
            caller = frame.f_locals.get("self")
            if isinstance(caller, MolecularDynamics) and caller.atoms is atoms:
                return caller
    return None


def check_integrator(integrator: MolecularDynamics, bead_masses: np.ndarray) -> None:
    """Raise `InputError` for unset masses, or a thermostat that is more than 1% too hot.

    `bead_masses` (beads,) are the force field's, in dalton. Masses that the user has set before
    creating the integrator are accepted, since they do not change the distribution of positions.
    """
    atoms = integrator.atoms
    expected_masses = atoms.get_masses() if atoms.has("masses") else bead_masses
    received_masses = integrator.masses.ravel()
    if len(mismatches := np.flatnonzero(np.abs(received_masses - expected_masses) > 0.01)):
        bead = mismatches[0]
        raise InputError(
            f"expected a mass of {expected_masses[bead]:.4g} dalton for bead {bead}, got "
            f"{received_masses[bead]:.4g} in the integrator; attach the CGCalculator, which sets "
            "missing masses, before setting velocities and creating the integrator"
        )
    # With fixcm=True, ASE scales the variance of the noise by N / (N - 1) and not the friction.
    relative_error = 1 / max(len(atoms) - 1, 1)
    has_fixcm = isinstance(integrator, Langevin) and getattr(integrator, "fix_com", False)
    if has_fixcm and relative_error > _MAX_RELATIVE_TEMPERATURE_ERROR:
        raise InputError(
            f"ASE's Langevin with fixcm=True, its default, overheats {len(atoms)} beads by about "
            f"{relative_error:.0%}; pass fixcm=False, and add ase.constraints.FixCom to fix the "
            "center of mass"
        )
