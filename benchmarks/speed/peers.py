"""SchNetPack, TorchMD-Net and all-atom OpenMM, each at the best of its settings.

The SchNets have no priors and write no files. TorchMD-Net's step is a bare force call.
"""

from contextlib import suppress
from itertools import product

import joblib
import numpy as np
import openmm
import torch
from ase import Atoms

from cgplugin.io.pdb import locate_pdb, read_pdb
from cgplugin.preparation.systems import (
    AMBER_OBC,
    create_system_from_files,
    repartition_hydrogen_mass,
)
from cgplugin.schnetpack import import_schnetpack, network_potential
from cgplugin.units import NANOSECOND
from speed.dynamics import cycle_positions, time_force_call
from speed.systems import create_force_field, sample_dataset
from speed.timing import measure_seconds

CORES = joblib.cpu_count()
CAN_SCRIPT = hasattr(torch.jit, "script")  # from torch 2.16 on, the peers run in eager mode only


def time_with_best_thread_count(job):
    times = []
    for threads in {1, CORES}:
        torch.set_num_threads(threads)
        times.append(measure_seconds(job, 0.2))
    return min(times)


def time_matrix_product():
    """Return the seconds per 10¹² float32 operations, in the faster of NumPy and torch."""
    times = []
    for size in (512, 2048):
        array = np.random.default_rng(0).random((size, size), np.float32)
        for matrix in (array, torch.from_numpy(array)):
            times.append(measure_seconds(lambda matrix=matrix: matrix @ matrix) / (2 * size**3))
    return 1e12 * min(times)


def _to_atoms(model, positions):
    cell = {} if model.cell is None else {"cell": model.cell, "pbc": True}
    return Atoms(model.mapping.type_indices + 1, positions, masses=model.mapping.masses, **cell)


def _select_frames(model, count):
    return model.starts[np.arange(count) % len(model.starts)]


def _select_neighbor_list(model):
    transform = import_schnetpack().transform
    return transform.TorchNeighborList if model.cell is None else transform.VesinNeighborList


def time_schnetpack_md(name, replicas, device="cpu"):
    """Time steps so short that the neighbor list is never rebuilt, which favors SchNetPack."""
    md = import_schnetpack().md
    model, times = create_force_field(name), []
    torch.save(network_potential(model), "potential")
    steps = int(np.clip(200 // (replicas * len(model.mapping)), 2, 20))
    for script in {False, CAN_SCRIPT}:
        state = md.System()
        state.load_molecules(
            [_to_atoms(model, x) for x in _select_frames(model, replicas)], 1, "Angstrom"
        )
        md.UniformInit(300, remove_rotation=False).initialize_system(state)
        cutoff = model.network.architecture.cutoff
        neighbor_list = md.neighborlist_md.NeighborListMD(cutoff, 0.1, _select_neighbor_list(model))
        calculator = md.calculators.SchNetPackCalculator(
            "potential", "forces", "eV", "Angstrom", neighbor_list, "energy", script_model=script
        )
        hooks = [md.simulation_hooks.LangevinThermostat(300, 1000)]
        integrator = md.integrators.VelocityVerlet(0.001)
        simulator = md.Simulator(state, integrator, calculator, hooks, progress=False)
        simulator = simulator.to(device, torch.float32)

        def advance(simulator=simulator):
            simulator.simulate(steps)  # which makes one force call before its first step
            simulator.system.positions.cpu()  # and this waits for a GPU

        times.append(time_with_best_thread_count(advance) / (steps + 1))
    return min(times)


def time_schnetpack_ase(name):
    spk = import_schnetpack()
    model, times = create_force_field(name), []
    lists = {_select_neighbor_list(model), spk.transform.MatScipyNeighborList}
    for threads, neighbors in product({1, CORES}, lists):
        torch.set_num_threads(threads)
        atoms, cutoff = _to_atoms(model, model.starts[0]), model.network.architecture.cutoff
        potential = network_potential(model)
        atoms.calc = spk.interfaces.SpkCalculator(potential, neighbors(cutoff), energy_unit="eV")
        times.append(time_force_call(atoms, cycle_positions(model)))
    return min(times)


def _create_torchmd_network(model, frames):
    """Return TorchMD-Net's SchNet of the same size, and its arguments for `frames`."""
    from torchmdnet.models.model import create_model

    architecture, bead_count = model.network.architecture, len(model.mapping)
    network = create_model(
        {
            "model": "graph-network",
            "embedding_dimension": architecture.features,
            "num_layers": architecture.interactions,
            "num_rbf": architecture.gaussians,
            "cutoff_lower": 0.0,
            "cutoff_upper": architecture.cutoff,
            "max_z": 10,
            "max_num_neighbors": min(bead_count, 80),
            "rbf_type": "gauss",
            "trainable_rbf": False,
            "activation": "ssp",
            "neighbor_embedding": False,
            "aggr": "add",
            "derivative": True,
            "output_model": "Scalar",
            "reduce_op": "add",
            "prior_model": None,
            "atom_filter": -1,
            "precision": 32,
        }
    )
    types = torch.tensor(model.mapping.type_indices + 1).repeat(len(frames))
    frame_indices = torch.arange(len(frames)).repeat_interleave(bead_count)
    cell = None if model.cell is None else torch.tensor(model.cell).float()
    return network, (types, torch.tensor(frames).float().reshape(-1, 3), frame_indices, cell)


def time_torchmd_step(name, replicas):
    model = create_force_field(name)
    network, inputs = _create_torchmd_network(model, _select_frames(model, replicas))
    routes = [network.eval().requires_grad_(False)]
    if CAN_SCRIPT:
        with suppress(Exception):  # a route that it does not support
            routes.append(torch.jit.script(network))
    return min(time_with_best_thread_count(lambda route=route: route(*inputs)) for route in routes)


def _time_training_step(network, predict, data):
    optimizer = torch.optim.Adam(network.parameters(), 1e-4, fused=True)
    forces = torch.tensor(data.forces).reshape(-1, 3)

    def step():
        optimizer.zero_grad()
        energies, predicted = predict()
        (0.1 * energies.var(correction=0) + 0.9 * (predicted - forces).square().mean()).backward()
        optimizer.step()

    return time_with_best_thread_count(step) / len(data)


def time_torchmd_training(name, batch_size):
    data = sample_dataset(model := create_force_field(name), batch_size)
    network, inputs = _create_torchmd_network(model, data.positions)
    return _time_training_step(network, lambda: network(*inputs), data)


def time_schnetpack_training(name, batch_size):
    """Return the seconds per frame, with a prepared batch and neighbor list, without Lightning."""
    spk = import_schnetpack()
    data = sample_dataset(model := create_force_field(name), batch_size)
    network = network_potential(model).train().requires_grad_()
    neighbors = _select_neighbor_list(model)(model.network.architecture.cutoff)
    batch = spk.interfaces.AtomsConverter(neighbors)([_to_atoms(model, x) for x in data.positions])

    def predict():
        predicted = network(dict(batch))
        return predicted["energy"], predicted["forces"]

    return _time_training_step(network, predict, data)


def _time_all_atom_process(platform, options):
    structure = read_pdb(locate_pdb("alanine-dipeptide"))
    forces = create_system_from_files(structure, AMBER_OBC)
    timestep = repartition_hydrogen_mass(forces, structure.molecule)
    integrator = openmm.LangevinMiddleIntegrator(300, 1, timestep / 1000)
    context = openmm.Context(
        forces, integrator, openmm.Platform.getPlatformByName(platform), options
    )
    context.setPositions(structure.positions / 10)
    return measure_seconds(lambda: integrator.step(1000)) / 1000 * NANOSECOND / timestep


def time_all_atom_nanosecond():
    """Return the seconds per ns of alanine dipeptide at 4 fs, with one process per core."""
    pool, rates = joblib.Parallel(CORES), []
    for platform in (("Reference", {}), ("CPU", {"Threads": "1"})):
        times = pool(joblib.delayed(_time_all_atom_process)(*platform) for _ in range(CORES))
        rates.append(sum(1 / time for time in times))
    return 1 / max(rates)
