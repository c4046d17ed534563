"""Measure how often a single thermal frame of alanine dipeptide gives the ensemble's beads.

It takes a minute. Run it again to resume after an interruption.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from cgplugin.cli.display import progress_display
from cgplugin.dynamics.reference import plan_reference, run_reference
from cgplugin.io.pdb import locate_pdb, read_pdb
from cgplugin.moinn import moieties
from cgplugin.moinn.model import MoINN
from cgplugin.moinn.molecules import Molecules
from cgplugin.molecule import Molecule, sorted_bonds
from cgplugin.units import parse_time
from cgplugin.workflows.beads import choose_mapping

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output_directory", type=Path)
parser.add_argument("--time", type=parse_time, default="1ns")
options = parser.parse_args()

structure, rng = read_pdb(locate_pdb("alanine-dipeptide")), np.random.default_rng(0)
molecule, numbers = structure.molecule, np.array(structure.molecule.numbers)
with progress_display() as progress:
    plan = plan_reference(structure, time=options.time, flexible=True, walkers=1, seed=7)
    reference = run_reference(plan, options.output_directory, resume=True, progress=progress)
frames = reference.spread_positions(1_000)


def assign_beads(model, order, positions):
    """Yield each frame's bead types by atom set, for `positions` with the atoms in `order`."""
    bonds = sorted_bonds(np.argsort(order)[np.array(molecule.bonds)])
    shuffled = Molecule(tuple(numbers[order].tolist()), (), (), (), bonds)
    for assignments in model.assign_each(Molecules([numbers[order]] * len(positions), positions)):
        groups, types = moieties.beads(moieties.hard_types(assignments, shuffled), shuffled)
        yield {frozenset(order[list(g)].tolist()): k for g, k in zip(groups, types, strict=True)}


for name in ("moinn", "moinn-qm9", "moinn-qm9-end-to-end"):
    model, order = MoINN.load(name), rng.permutation(len(numbers))
    groups, types = moieties.beads(moieties.atom_types(model, molecule, frames), molecule)
    expected = dict(zip(map(frozenset, groups), types, strict=True))
    per_frame = list(assign_beads(model, np.arange(len(numbers)), frames))
    rotated = frames[:, order] @ Rotation.random(len(frames), rng).as_matrix()
    transformed = assign_beads(model, order, rotated)
    same_beads = np.mean([beads.keys() == expected.keys() for beads in per_frame])
    same_types = np.mean([beads == expected for beads in per_frame])
    invariant = np.mean(
        [first == second for first, second in zip(per_frame, transformed, strict=True)]
    )
    print(
        f"{name}: {' '.join(choose_mapping(molecule, model, frames).types)}\n"
        f"  of {len(frames):,} frames, {same_beads:.1%} give these beads, {same_types:.1%} also "
        f"their types, and {invariant:.1%} are invariant to permutation and rotation"
    )
