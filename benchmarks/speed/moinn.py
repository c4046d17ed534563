"""MoINN's types and its commands, against the features of SchNetPack's SchNet."""

from itertools import product
from pathlib import Path

import numpy as np
import torch
from ase.io import read, write

from cgplugin.moinn.model import MoINN
from cgplugin.moinn.molecules import Molecules
from cgplugin.schnetpack import import_schnetpack
from cgplugin.workflows.moieties import find_moieties
from speed.molecules import build_protein_assembly, sample_qm9
from speed.timing import measure_seconds, time_command


def _load_molecules(count):
    return Molecules(
        *zip(*((atoms.numbers, atoms.positions) for atoms in sample_qm9(count)), strict=True)
    )


def time_typing(name, count):
    model, molecules = MoINN.load(name), _load_molecules(count)
    return measure_seconds(
        lambda: [assignments.argmax(1) for assignments in model.assign_each(molecules)]
    )


@torch.no_grad()
def time_schnetpack_features(count):
    """Time a SchNet of moinn-qm9's size on prepared inputs, at its best batch size and threads."""
    spk = import_schnetpack()
    architecture, keys, molecules = (
        MoINN.load("moinn-qm9").architecture,
        spk.properties,
        _load_molecules(count),
    )
    basis = (
        spk.nn.GaussianRBF(architecture.gaussians, architecture.cutoff),
        spk.nn.CosineCutoff(architecture.cutoff),
    )
    network = spk.representation.SchNet(
        architecture.features, architecture.interactions, *basis
    ).eval()

    def time_batches(count, threads, batch_size):
        torch.set_num_threads(threads)
        batches = []
        for batch in np.array_split(np.arange(count), count // batch_size):
            numbers, positions, pairs = molecules.build_graph(batch, architecture.cutoff)
            first, second = np.hstack([pairs, pairs[::-1]])
            displacements = (positions[second] - positions[first]).astype(np.float32)
            arrays = {
                keys.Z: numbers,
                keys.idx_i: first,
                keys.idx_j: second,
                keys.Rij: displacements,
            }
            batches.append({key: torch.tensor(array) for key, array in arrays.items()})
        return measure_seconds(lambda: [len(network(dict(batch))) for batch in batches], 0.1)

    settings = product({1, torch.get_num_threads()}, (4, 10, 30, 100))
    return time_batches(count, *min(settings, key=lambda setting: time_batches(100, *setting)))


def time_protein_moieties(copies):
    assembly = [build_protein_assembly(copies)]
    return measure_seconds(lambda: find_moieties(assembly))


def time_qm9_command(command_line, count):
    write("in.xyz", sample_qm9(count), "xyz")
    name, *options = command_line.split()
    return time_command(name, "in.xyz", *options, "--overwrite", "-o", "out")


def time_full_qm9_selection():
    return time_command("select", "qm9", "--count", 1_000, "--overwrite", "-o", "out")


def time_reaction_coordinate(frames):
    points = read(Path(__file__).parents[2] / "simulations" / "moinn" / "claisen.xyz", ":")
    write("in.xyz", [point for point in points for _ in range(frames // len(points))], "xyz")
    return time_command("reaction-coordinate", "in.xyz", "--overwrite", "-o", "out")
