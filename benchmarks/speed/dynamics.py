"""Dynamics and force calls, in seconds per step of all replicas."""

from itertools import cycle
from time import perf_counter

import numpy as np
import openmm
from ase.calculators.calculator import Calculator

from cgplugin.ase import CGCalculator, bead_atoms
from cgplugin.cg.pair_search import FramePairSearch
from cgplugin.dynamics.run import run_dynamics
from cgplugin.engine import create_backend
from cgplugin.openmm import create_simulation
from cgplugin.units import NANOSECOND
from speed.systems import create_force_field
from speed.timing import IS_QUICK, measure_seconds, time_command


def time_driver_step(name, replicas, threads=None, device="cpu"):
    """Time `run_dynamics` after its first step, with priors, thermostat and file output."""
    model, step_count, times = create_force_field(name), 4, []
    sample_count, min_seconds = (1, 0.1) if IS_QUICK else (3, 1.2)
    while len(times) < sample_count:
        time = step_count * model.timestep
        options = {"replicas": replicas, "threads": threads, "device": device, "overwrite": True}
        run = run_dynamics(model, "run", time=time, save_every=min(time, 1e3), seed=0, **options)
        step_seconds = run.wall_seconds / (step_count - 1)
        times += [step_seconds] * (run.wall_seconds > min_seconds)
        step_count = max(step_count, min(30 * step_count, int(5 / 3 * min_seconds / step_seconds)))
    return min(times)


def time_nanosecond(name, replicas):
    return (
        time_driver_step(name, replicas) * NANOSECOND / create_force_field(name).timestep / replicas
    )


def time_teraflop(name, replicas):
    """Return the seconds per 10¹² floating-point operations of the tabulated network."""
    model = create_force_field(name)
    architecture, frames = model.network.architecture, model.starts[:100]
    pair_lists = FramePairSearch(model.mapping, architecture.cutoff)(frames, None)
    pair_count = sum(len(pair_list.first) for pair_list in pair_lists) / len(frames)
    product_operations = (
        (2 * (3 * architecture.interactions - 1) + 1) * 2 * architecture.features**2
    )
    filter_operations = (
        10 * (2 * architecture.interactions - 1) + 10 * architecture.interactions
    ) * architecture.features
    return (
        1e12
        * time_driver_step(name, replicas)
        / (replicas * (len(model.mapping) * product_operations + pair_count * filter_operations))
    )


def time_run_command(name, replicas, step_count):
    """Return the seconds per step of `cgplugin run`, including the start of the process."""
    (model := create_force_field(name)).save("model")
    time = f"{step_count * model.timestep}fs"
    frames = time if step_count < 200 else "1ps"
    options = "--replicas", replicas, "--time", time, "--save-every", frames, "--overwrite"
    return time_command("run", "model", *options, "-o", "run") / step_count


def cycle_positions(model):
    start = model.starts[0].astype(float)
    return cycle(start + np.random.default_rng(0).normal(0, 1e-3, (2, *start.shape)))


def time_force_call(atoms, positions):
    def call():
        atoms.positions = next(positions)
        atoms.get_forces()

    return measure_seconds(call)


def time_backend_call(name):
    backend, positions = create_backend(model := create_force_field(name)), cycle_positions(model)
    return measure_seconds(lambda: backend.evaluate_frame(next(positions)))


def time_ase_call(name):
    beads = bead_atoms(model := create_force_field(name))
    beads.calc = CGCalculator(model)
    return time_force_call(beads, cycle_positions(model))


def time_openmm_step(name, force="python"):
    return _time_step(create_simulation(create_force_field(name), force))


def _time_step(simulation):
    integrator = simulation.integrator
    integrator.step(1)
    start = perf_counter()
    integrator.step(1)
    step_count = int(np.clip(0.05 / (perf_counter() - start), 1, 200))
    return measure_seconds(lambda: integrator.step(step_count)) / step_count


def time_interface_overhead(interface, name):
    """Alternate the two measurements, because their difference is sensitive to drift."""
    time_interface = {"ase": time_ase_call, "openmm": time_openmm_step}[interface]
    interface_seconds, backend_seconds = np.min(
        [(time_interface(name), time_backend_call(name)) for _ in range(3)], axis=0
    )
    return interface_seconds - backend_seconds


def time_empty_ase(name):
    class EmptyCalculator(Calculator):
        implemented_properties = ("energy", "forces")

        def calculate(self, atoms, *arguments):
            super().calculate(atoms, *arguments)
            self.results = {"energy": 0.0, "forces": np.zeros((len(atoms), 3))}

    beads = bead_atoms(model := create_force_field(name))
    beads.calc = EmptyCalculator()
    return time_force_call(beads, cycle_positions(model))


def time_empty_openmm(name):
    """Time the same simulation with a `PythonForce` that reads positions and returns zeros."""
    simulation = create_simulation(model := create_force_field(name))
    zeros, forces = np.zeros((len(model.mapping), 3)), simulation.system

    def compute_zero_forces(state):
        state.getPositions(asNumpy=True)
        return 0.0, zeros

    forces.removeForce([force.getName() for force in forces.getForces()].index("cgplugin"))
    forces.addForce(openmm.PythonForce(compute_zero_forces))
    simulation.context.reinitialize(preserveState=True)
    return _time_step(simulation)
