"""S5.3: alanine dipeptide in four representations, trained and run in the same way.

About an hour of one core. Run it again to resume after an interruption.
"""

import argparse
from dataclasses import replace
from itertools import product
from pathlib import Path
from time import perf_counter

import matplotlib.pyplot as plt
import numpy as np

from cgplugin.cg.dataset import Dataset
from cgplugin.cli.display import progress_display
from cgplugin.dynamics.langevin import Replicas
from cgplugin.dynamics.reference import plan_reference, run_reference
from cgplugin.dynamics.run import open_run, run_dynamics
from cgplugin.dynamics.starts import start_positions
from cgplugin.errors import UnstableError
from cgplugin.io.libraries import read_library
from cgplugin.io.pdb import locate_pdb, read_pdb
from cgplugin.reports.drawings import as_image, colours_of, draw_groups
from cgplugin.reports.ensemble import Coordinates, Ensemble, surface_scores
from cgplugin.training.force_field import train
from cgplugin.training.settings import PRESETS, Settings
from cgplugin.units import NANOSECOND, PICOSECOND
from cgplugin.workflows.mapping import map_trajectories

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output_directory", type=Path)
parser.add_argument("--scale", type=float, default=1.0, help="of the reference and the runs")
parser.add_argument("--refine-rounds", type=int, default=12)
options = parser.parse_args()
directory, nanosecond = options.output_directory, options.scale * NANOSECOND

backbone, default = directory / "backbone.txt", Settings(refine_rounds=options.refine_rounds)
# A round of refinement runs dynamics, which is too slow for the atomistic network.
atomistic = replace(default, preset=PRESETS["atomistic"], epochs=1, refine_rounds=0)
CASES = {  # beads, settings, replicas, ns per replica
    "backbone atoms": (backbone, default, 64, 1.0),
    "MoINN": ("moinn", default, 64, 1.0),
    "united atoms": ("heavy", default, 64, 1.0),
    "atomistic SchNet": ("atoms", atomistic, 8, 0.2),
}


def complete_run(model, directory, time, replicas, seed, progress):
    if not (directory / "unstable").exists():
        options = {"replicas": replicas, "save_every": 0.1 * PICOSECOND, "seed": seed}
        try:
            run_dynamics(model, directory, time=time, resume=True, progress=progress, **options)
        except UnstableError as error:
            (directory / "unstable").write_text(str(error), encoding="utf-8")
    return open_run(directory)


def measure_ns_per_day(model):
    """Return the throughput on one thread, measured over a few seconds."""
    replicas = Replicas(model, start_positions(model, 16), threads=1)
    interval = 100 * model.timestep
    replicas.sample(interval, interval)
    first_step, start = replicas.step, perf_counter()
    while perf_counter() - start < 3 * options.scale:
        replicas.sample(replicas.step * model.timestep + interval, interval)
    simulated = 16 * (replicas.step - first_step) * model.timestep / NANOSECOND
    return simulated * 86_400 / (perf_counter() - start)


results = {}
with progress_display() as progress:
    plan = plan_reference(
        read_pdb(locate_pdb("alanine-dipeptide")),
        time=12 * nanosecond,
        flexible=True,
        save_every=0.1 * PICOSECOND,
    )
    reference = run_reference(plan, directory / "reference", resume=True, progress=progress)
    backbone.write_text("C 4\nN 6\nCA 8\nC 14\nN 16\n")
    for name, (beads, settings, replicas, time) in CASES.items():
        case_directory = directory / name.replace(" ", "-")
        if not (path := case_directory / "data.safetensors").exists():
            topology = directory / "reference" / "topology.pdb"
            map_trajectories(topology, [reference.path], path, beads=beads, overwrite=True)
        data = Dataset.load(path)
        model = train(
            data, case_directory / "model.safetensors", settings, resume=True, progress=progress
        )
        # One unstable replica ends a run, so the unrefined network's replicas run separately.
        names = ["run"] if settings is default else [f"run-{n}" for n in range(8)]
        run_paths = [case_directory / name for name in names]
        runs = [
            complete_run(
                model, run_path, time * nanosecond, replicas // len(run_paths), seed, progress
            )
            for seed, run_path in enumerate(run_paths, 1)
        ]
        coordinates = Coordinates.of(model, data.positions[::10])
        expected, actual = Ensemble(coordinates), Ensemble(coordinates)
        for half, frames in enumerate(np.array_split(np.arange(len(data)), 2)):
            expected.add(data.positions[frames], half, data.weights[frames])
        for number, (run, replica) in enumerate(product(runs, range(replicas // len(runs)))):
            actual.add(np.concatenate(list(run.chunks(replica))), number % 2)
        results[name] = model, expected, actual, len(list(case_directory.glob("*/unstable")))

molecule = read_library(locate_pdb("alanine-dipeptide")).entries[0].with_bond_orders()
figure, panels = plt.subplots(3, len(CASES), figsize=(13, 9), layout="constrained")
for column, (name, (model, expected, actual, unstable_count)) in zip(
    panels.T, results.items(), strict=True
):
    scores = surface_scores(actual.surface("ALA2"), expected.surface("ALA2"))
    print(
        f"{name}: {len(model.mapping)} beads, {model.timestep:g} fs, "
        f"{measure_ns_per_day(model):,.0f} ns/day; φ/ψ JS {scores['js']:.4f} (sampling noise "
        f"{expected.noise('ALA2'):.4f} + {actual.noise('ALA2'):.4f}), "
        f"RMSE {scores['rmse']:.2f} kT; "
        f"{actual.mirrored} mirrored and {actual.broken} broken of {actual.frames:,} frames; "
        f"{unstable_count} runs became unstable"
    )
    mapping = model.mapping
    colors, types = colours_of(range(len(mapping.type_names))), mapping.type_indices.tolist()
    column[0].imshow(as_image(draw_groups(molecule, mapping.groups, types, colors, labelled=False)))
    column[0].set_title(name)
    column[0].axis("off")
    for axes, ensemble, title in zip(
        column[1:], (expected, actual), ("all-atom", "model"), strict=True
    ):
        surface = ensemble.surface("ALA2")
        free_energy = -np.ma.log(surface / surface.max()).T
        image = axes.imshow(free_energy, origin="lower", extent=(-180, 180) * 2, vmin=0, vmax=8)
        axes.set(title=title, xlabel="φ (degrees)", ylabel="ψ (degrees)")
figure.colorbar(image, ax=panels[1:], label="free energy (kT)", shrink=0.6)
figure.savefig(directory / "representations.png", dpi=80)
print(f"Wrote {directory / 'representations.png'}")
