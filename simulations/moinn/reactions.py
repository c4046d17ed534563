"""S5.4: MoINN's reaction coordinate against the adjacency baseline, under thermal noise.

The noise is Gaussian, on the points of each path, which takes seconds. --dynamics adds runs over
the barrier at 300 K, which take minutes and need `pip install tblite`.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from ase import units
from ase.io import read
from ase.md.langevin import Langevin

from cgplugin.moinn.model import MoINN
from cgplugin.moinn.reaction import follow
from cgplugin.multipoles.structure import touching_pairs

COPY_COUNT = 40  # of each point of a path
NOISES = (0.025, 0.05)  # Å per coordinate. The first matches a bond's fluctuation at 300 K.
RUN_COUNT, STEP_COUNT = 8, 400  # of 0.5 fs, in each direction

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("paths", nargs="*", type=Path, help="XYZ files, besides the Claisen path")
parser.add_argument("--model", default="moinn")
parser.add_argument("--dynamics", action="store_true")
options = parser.parse_args()
model, paths = MoINN.load(options.model), [*options.paths, Path(__file__).with_name("claisen.xyz")]
rng = np.random.default_rng(0)


def perturb_path(points, noise):
    positions = np.repeat([point.positions for point in points], COPY_COUNT, axis=0)
    return [positions + rng.normal(0, noise, positions.shape)]


def sample_crossings(points):
    """Return trajectories through the transition state that connect reactant and product."""
    from tblite.ase import TBLite

    def find_bonds(positions):
        return set(zip(*touching_pairs(saddle.numbers, positions), strict=True))

    saddle = max(points, key=lambda point: TBLite(verbosity=0).get_potential_energy(point))
    end_bonds, trajectories = [find_bonds(points[end].positions) for end in (0, -1)], []
    while len(trajectories) < RUN_COUNT:
        sigma = np.sqrt(300 * units.kB * saddle.get_masses())[:, None]
        momenta, halves = rng.normal(0, sigma, (len(saddle), 3)), []
        for sign in (-1, 1):
            atoms = saddle.copy()
            atoms.calc = TBLite(verbosity=0)
            atoms.set_momenta(sign * momenta)
            thermostat = {"temperature_K": 300, "friction": 0.01 / units.fs, "fixcm": False}
            run = Langevin(atoms, 0.5 * units.fs, rng=rng, **thermostat)
            halves.append([atoms.positions.copy() for _ in run.irun(STEP_COUNT)])
        frames = np.array(halves[0][:0:-1] + halves[1])
        for trajectory in (frames, frames[::-1]):
            if [find_bonds(trajectory[0]), find_bonds(trajectory[-1])] == end_bonds:
                trajectories.append(trajectory)
    return trajectories


def score_coordinate(values):
    """Return `values` scaled from 0 to 1, the separation of the states and the transition's width.

    The separation is in standard deviations, and the width is the fraction of frames in neither.
    """
    reactant, *_, product = np.array_split(values, 5)
    difference = product.mean() - reactant.mean()
    scaled = (values - reactant.mean()) / difference
    separation = abs(difference) / np.sqrt((reactant.var() + product.var()) / 2)
    return scaled, separation, np.mean((scaled > 0.1) & (scaled < 0.9))


shape = len(paths), len(NOISES) + options.dynamics
figure, panels = plt.subplots(*shape, figsize=(12, 3.2 * shape[0]), layout="constrained")
print("path, noise, coordinate, median separation, median width")
for row, path in zip(np.reshape(panels, shape), paths, strict=True):
    points = read(path, ":")
    cases = {f"{noise} Å": perturb_path(points, noise) for noise in NOISES}
    cases |= {"dynamics": sample_crossings(points)} if options.dynamics else {}
    for axes, (case, runs) in zip(row, cases.items(), strict=True):
        reactions = [follow(model, points[0].numbers, frames) for frames in runs]
        for name, attribute in (("adjacency", "adjacency"), ("MoINN", "coordinate")):
            results = (
                score_coordinate(getattr(reaction, attribute).values) for reaction in reactions
            )
            curves, separations, widths = zip(*results, strict=True)
            medians = f"{np.median(separations):.1f}, {np.median(widths):.0%}"
            print(path.stem, case, name, medians, sep=", ", flush=True)
            axes.plot(curves[0], ".", ms=2, label=name)
        axes.set(title=f"{path.stem}, {case}", xlabel="frame", ylabel="coordinate")
figure.axes[0].legend(markerscale=5)
figure.savefig("reactions.png", dpi=90)
print("Wrote reactions.png")
