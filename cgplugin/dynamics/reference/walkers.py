"""Biased all-atom Langevin dynamics of one walker, in OpenMM."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import openmm

from cgplugin.dynamics.reference.bias import HARMONICS, TorsionBias
from cgplugin.errors import UnstableError
from cgplugin.numerics.geometry import compute_dihedrals
from cgplugin.numerics.minimization import minimize_steepest_descent
from cgplugin.preparation.system_checks import BondMonitor
from cgplugin.preparation.systems import extract_frame
from cgplugin.units import KJ_PER_MOL, NANOMETER, PICOSECOND, compute_thermal_energy

type Arrays = dict[str, np.ndarray]

_MAX_FORCE = 1e4  # eV/Å
_FRICTION = 1.0  # 1/ps
_BIAS_FORCE_GROUP = 31
_UNBIASED_FORCE_GROUPS = (1 << _BIAS_FORCE_GROUP) - 1
_MAX_DESCENT_STEP = 0.005  # nm
_MIN_CPU_PLATFORM_ATOMS = 75  # the Reference platform is faster for smaller systems
_CALLBACK_FORCES = (openmm.PythonForce, openmm.PeriodicTorsionForce, openmm.CMMotionRemover)
_CPU_PROPERTIES = {"Threads": "1", "DeterministicForces": "true"}


@dataclass(frozen=True)
class WalkerSampler:
    """The picklable description of the dynamics, which is sent to each worker process."""

    system_xml: str
    temperature: float  # K
    timestep: float  # fs
    steps_per_frame: int
    torsions: np.ndarray  # (T, 4), the atoms of the biased torsions
    bond_monitor: BondMonitor | None = None
    has_calculator: bool = False

    def advance_walker(
        self, walker: Arrays, bias: TorsionBias, frame_count: int, seed: Sequence[int]
    ) -> Arrays:
        """Continue `walker` under `bias` for `frame_count` frames.

        `walker` has `last_positions` (Å), and optionally `last_velocities` (nm/ps) and `last_cell`
        (Å). Without velocities, its energy is minimized first. The result has the same keys for
        the final state, the stacked arrays of `extract_frame`, and the frames' Boltzmann `weights`.
        Its forces and energies exclude the bias.
        """
        try:
            return self._sample_frames(walker, bias, frame_count, np.random.default_rng(seed))
        except (openmm.OpenMMException, FloatingPointError) as error:
            raise UnstableError(
                f"the all-atom run became numerically unstable ({error}); check the structure for "
                "overlapping atoms"
            ) from error

    def _sample_frames(
        self, walker: Arrays, bias: TorsionBias, frame_count: int, rng: np.random.Generator
    ) -> Arrays:
        context, bias_force = self._create_context(walker, rng)
        is_periodic = context.getSystem().usesPeriodicBoundaryConditions()
        positions, active_group, frames = walker["last_positions"], None, []
        integrator = context.getIntegrator()
        for _ in range(frame_count):
            group = bias.draw_group(compute_dihedrals(positions, self.torsions), rng)
            if group != active_group:
                self._activate_group(bias_force, context, bias, active_group := group)
            integrator.step(self.steps_per_frame)
            state = context.getState(
                positions=True, forces=True, energy=True, groups=_UNBIASED_FORCE_GROUPS
            )
            frames.append(frame := extract_frame(state, is_periodic))
            positions = frame["positions"]
            if not (max_force := np.abs(frame["forces"]).max()) < _MAX_FORCE:
                raise FloatingPointError(f"a force is {max_force:.3g} eV/Å")
            if self.bond_monitor:
                self.bond_monitor.check_frame(positions, frame.get("cells"))
        result = {name: np.array([frame[name] for frame in frames]) for name in frames[0]}
        state = context.getState(positions=True, velocities=True)
        result |= {
            "weights": bias.compute_weights(compute_dihedrals(result["positions"], self.torsions)),
            "last_positions": state.getPositions(True)._value * NANOMETER,
            "last_velocities": state.getVelocities(True)._value,
        }
        if is_periodic:
            result["last_cell"] = result["cells"][-1]
        else:
            result["positions"] -= result["positions"].mean(1, keepdims=True)
        return result

    def _create_context(
        self, walker: Arrays, rng: np.random.Generator
    ) -> tuple[openmm.Context, openmm.PeriodicTorsionForce]:
        """Return a context in the state of `walker`, and its bias force with zero amplitudes."""
        system = openmm.XmlSerializer.deserialize(self.system_xml)
        for force in system.getForces():
            force.setForceGroup(0)
            if hasattr(force, "setRandomNumberSeed"):  # a barostat
                force.setRandomNumberSeed(int(rng.integers(1, 2**31)))
        bias_force = openmm.PeriodicTorsionForce()
        bias_force.setForceGroup(_BIAS_FORCE_GROUP)
        for atoms in self.torsions.tolist():
            for harmonic in HARMONICS.tolist():
                bias_force.addTorsion(*atoms, harmonic, 0.0, 0.0)
        system.addForce(bias_force)

        integrator = openmm.LangevinMiddleIntegrator(
            self.temperature, _FRICTION, self.timestep / PICOSECOND
        )
        integrator.setRandomNumberSeed(int(rng.integers(1, 2**31)))
        context = openmm.Context(system, integrator, *_choose_platform(system))
        if "last_cell" in walker:
            context.setPeriodicBoxVectors(*walker["last_cell"] / NANOMETER)
        context.setPositions(walker["last_positions"] / NANOMETER)
        if "last_velocities" in walker:
            context.setVelocities(walker["last_velocities"])
        else:
            _minimize_energy(context, self.has_calculator)
            context.setVelocitiesToTemperature(self.temperature, int(rng.integers(1, 2**31)))
        return context, bias_force

    def _activate_group(
        self,
        force: openmm.PeriodicTorsionForce,
        context: openmm.Context,
        bias: TorsionBias,
        group: int,
    ) -> None:
        """Set the bias of the torsions in `group`, and zero that of the others."""
        amplitudes = bias.amplitudes * (bias.groups == group)[:, None]
        heights = (np.abs(amplitudes) * compute_thermal_energy(self.temperature) / KJ_PER_MOL).flat
        phases, torsions = (-np.angle(amplitudes)).flat, self.torsions.tolist()
        for index in range(amplitudes.size):
            torsion, order = divmod(index, len(HARMONICS))
            force.setTorsionParameters(
                index, *torsions[torsion], order + 1, float(phases[index]), float(heights[index])
            )
        force.updateParametersInContext(context)


def _choose_platform(system: openmm.System) -> tuple[openmm.Platform, dict[str, str]]:
    """Return the faster platform, and its properties. The CPU one accelerates only pair forces."""
    has_only_callbacks = all(isinstance(force, _CALLBACK_FORCES) for force in system.getForces())
    if has_only_callbacks or system.getNumParticles() < _MIN_CPU_PLATFORM_ATOMS:
        return openmm.Platform.getPlatformByName("Reference"), {}
    return openmm.Platform.getPlatformByName("CPU"), _CPU_PROPERTIES


def _minimize_energy(context: openmm.Context, has_calculator: bool) -> None:
    """Minimize the energy of `context` in place.

    A calculator's System uses steepest descent: the first trial step of OpenMM's minimizer is 1 nm
    long, and quantum chemistry programs fail on such geometries.
    """
    if not has_calculator:
        openmm.LocalEnergyMinimizer.minimize(context, maxIterations=500)
        return

    def evaluate_positions(positions: np.ndarray) -> tuple[float, np.ndarray]:
        context.setPositions(positions)
        state = context.getState(forces=True, energy=True)
        return state.getPotentialEnergy()._value, state.getForces(True)._value

    context.setPositions(
        minimize_steepest_descent(
            evaluate_positions,
            context.getState(positions=True).getPositions(True)._value,
            lambda forces, step_length, _: step_length * forces / (np.abs(forces).max() or 1.0),
            max_step_length=_MAX_DESCENT_STEP,
            max_iterations=50,
            backtrack=True,
        )
    )
