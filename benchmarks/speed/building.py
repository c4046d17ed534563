"""The steps that make a force field. Files are written to the working directory."""

from functools import partial
from pathlib import Path

import MDAnalysis
import numpy as np
from openmm import app

from cgplugin.io.pdb import locate_pdb
from speed.systems import create_force_field, sample_dataset
from speed.timing import measure_seconds, time_command


def time_training(name, batch_size):
    """Return the seconds per frame of the training loop, including the neighbor search."""
    from cgplugin.cg.model import NetworkEnergy
    from cgplugin.training.force_matching import JointObjective, MatchingObjective
    from cgplugin.training.loop import Schedule, run_training_loop
    from speed.peers import time_with_best_thread_count

    data = sample_dataset(
        model := create_force_field(name), (4 if name.startswith("paper") else 20) * batch_size
    )
    network = NetworkEnergy.from_network(model.mapping, model.network)
    # The high-density penalty is omitted: it adds a frame that the peers do not compute.
    prior_model = model.select_terms(model.prior)
    objective = JointObjective(network, [MatchingObjective(network, prior_model, data, 0.1)])
    frames, schedule = np.arange(len(data)), Schedule(1, batch_size, 1e-4)
    return time_with_best_thread_count(
        partial(run_training_loop, objective, frames, float, schedule, task="")
    ) / len(data)


def time_reference(time):
    arguments = "reference", "alanine-dipeptide", "--time", f"{time}ns", "--overwrite", "-o", "out"
    return time_command(*arguments) / time


def time_train(frames):
    sample_dataset(create_force_field("bundled 8"), frames).save("data")
    return time_command(
        "train", "data", "--epochs", 3, "--refine-rounds", 1, "--overwrite", "-o", "out"
    )


def time_distill(frames):
    arguments = "distill", "alanine-dipeptide", "--frames", frames, "--epochs", 3
    return time_command(*arguments, "--overwrite", "-o", "out")


def time_compare(frames):
    from cgplugin.dynamics.run import run_dynamics

    sample_dataset(model := create_force_field("bundled 8"), frames).save("data")
    run_dynamics(model, "run", time=1e3 * frames / 10, replicas=10)
    return time_command("compare", "data", "run", "--overwrite")


def _write_trajectory(suffix, frames, is_water):
    topology = locate_pdb("alanine-dipeptide")
    if is_water:
        topology, modeller = Path("box.pdb"), app.Modeller(app.Topology(), [])
        modeller.addSolvent(app.ForceField("tip3p.xml"), numAdded=3_000)
        app.PDBFile.writeFile(modeller.topology, modeller.positions, str(topology))
    universe, rng = MDAnalysis.Universe(topology), np.random.default_rng(0)
    step, start = universe.trajectory.ts, universe.atoms.positions
    options = {"forces": True} if suffix == "nc" else {}
    with MDAnalysis.Writer(path := f"frames.{suffix}", len(start), **options) as writer:
        step.forces = rng.normal(0, 50, start.shape)
        for _ in range(frames):
            step.positions = start + rng.uniform(-0.03, 0.03, start.shape)
            writer.write(universe.atoms)
    return topology, path


def time_mapping(suffix, frames, is_water=True):
    from cgplugin.workflows.mapping import map_trajectories

    topology, path = _write_trajectory(suffix, frames, is_water)
    options = {"beads": "molecule" if is_water else "moinn", "overwrite": True}
    return measure_seconds(lambda: map_trajectories(topology, [path], "data", **options))


def time_reading(suffix, frames, is_water=True):
    topology, path = _write_trajectory(suffix, frames, is_water)
    return measure_seconds(lambda: [0 for _ in MDAnalysis.Universe(topology, path).trajectory])
