"""Check and time the GPU backend against SchNetPack and the torch backend, on one CUDA device.

    python benchmarks/gpu.py [SYSTEM ...]

A backend's time is for a whole Langevin step of `Replicas`, with neighbor lists and frames.
SchNetPack's time is one force call of the network on a precomputed neighbor list, which is a lower
bound for its step. It is the best of eager and TorchScript execution, each with and without TF32.
The exit status is 1 if the forces differ from the CPU backend's.
"""

import gc
import sys
from collections.abc import Callable
from itertools import product
from time import perf_counter
from unittest import mock

import numpy as np
import torch

import cgplugin
from cgplugin import engine
from cgplugin.cg.dataset import Dataset
from cgplugin.cg.forcefield import ForceField
from cgplugin.cg.mapping import Mapping
from cgplugin.cg.model import NetworkEnergy
from cgplugin.cg.torch_pairs import find_pairs_within_cutoff
from cgplugin.dynamics.boxes import with_molecules
from cgplugin.dynamics.langevin import Replicas
from cgplugin.engine import create_backend
from cgplugin.engine.gpu.backend import TritonBackend
from cgplugin.errors import InputError
from cgplugin.molecule import Molecule
from cgplugin.nn.architecture import Architecture
from cgplugin.numerics.cells import invert_cell
from cgplugin.schnetpack import network_potential
from cgplugin.training.priors.bonded import fit_prior
from cgplugin.units import NANOSECOND, PICOSECOND

DEVICE = torch.device("cuda")
MAX_FORCE_ERROR = 1e-4  # relative to the norm of the forces
MIN_TIMING_SECONDS = 0.5


def create_globule(bead_count: int = 270) -> ForceField:
    """Return a compact chain with an untrained network of 128 features, 3 interactions and 15 Å.

    Its density of one bead per 27 Å³ is that of a folded protein with five beads per residue.
    """
    rng = np.random.default_rng(0)
    sites = 3.0 * (np.indices((11, 11, 11)).reshape(3, -1).T - 5)
    sites += rng.normal(0, 0.3, sites.shape)
    remaining = list(sites[np.argsort(np.linalg.norm(sites, axis=1))[:bead_count]])
    path = [remaining.pop()]
    while remaining:
        path.append(remaining.pop(np.linalg.norm(remaining - path[-1], axis=1).argmin()))
    frames = np.array(path) + rng.normal(0, 0.1, (128, bead_count, 3))
    molecule = Molecule(
        tuple(rng.choice([6, 7, 8], bead_count).tolist()),
        ("X",) * bead_count,
        (0,) * bead_count,
        ("UNK",) * bead_count,
        tuple((index, index + 1) for index in range(bead_count - 1)),
    )
    groups = [[index] for index in range(bead_count)]
    mapping = Mapping.from_composition(molecule, groups, [0] * bead_count)
    prior = fit_prior(Dataset(mapping, 300.0, frames, None, None, np.ones(len(frames))))
    network = NetworkEnergy(mapping, Architecture(128, 3, 50, 15.0)).to_network()
    network.weights["readout.outnet.1.weight"] *= 1e-3  # weak forces keep the chain compact
    return ForceField(mapping, prior, network, 300.0, 1.0, frames)


SYSTEMS: dict[str, tuple[Callable[[], ForceField], int]] = {
    "globule": (create_globule, 128),
    "alanine-64": (lambda: cgplugin.load("alanine-dipeptide"), 64),
    "alanine-8192": (lambda: cgplugin.load("alanine-dipeptide"), 8_192),
    "water-3000": (lambda: with_molecules("water", 3_000), 1),
    "water-50000": (lambda: with_molecules("water", 50_000), 1),
}


def measure_seconds(run_steps: Callable[[int], object]) -> float:
    """Return the median time per step of three runs, after a warm-up that sets their length."""

    def time_run(step_count: int) -> float:
        start = perf_counter()
        run_steps(step_count)
        torch.cuda.synchronize()
        return (perf_counter() - start) / step_count

    time_run(3)
    step_count = 3
    for _ in range(2):
        step_count = max(3, int(MIN_TIMING_SECONDS / time_run(step_count)))
    return float(np.median([time_run(step_count) for _ in range(3)]))


def time_driver(model: ForceField, positions: np.ndarray) -> float:
    driver = Replicas(model, positions, device="cuda")
    return measure_seconds(
        lambda step_count: driver.sample((driver.step + step_count) * model.timestep, PICOSECOND)
    )


def time_torch_backend(model: ForceField, positions: np.ndarray) -> float:
    with mock.patch.object(engine, "find_spec", return_value=None):  # as if Triton were absent
        return time_driver(model, positions)


def create_schnetpack_batch(model: ForceField, positions: np.ndarray) -> dict[str, torch.Tensor]:
    replica_count, bead_count, _ = positions.shape
    frames = torch.tensor(positions, dtype=torch.float32, device=DEVICE)
    cell = np.zeros((3, 3)) if model.cell is None else model.cell
    boxes = torch.tensor(cell).to(frames).expand(replica_count, 3, 3)
    cutoff, rows = model.network.architecture.cutoff, frames.flatten(0, 1)
    pairs = find_pairs_within_cutoff(frames, None if model.cell is None else boxes, cutoff)
    pairs = torch.cat([pairs, pairs.flip(0)], dim=1)
    first, second = pairs[:, pairs[0].argsort()]
    fractions = (rows[second] - rows[first]) @ torch.tensor(invert_cell(cell)).to(frames)
    types = torch.tensor(model.mapping.type_indices + 1, device=DEVICE)
    return {
        "_atomic_numbers": types.repeat(replica_count),
        "_positions": rows,
        "_idx_i": first,
        "_idx_j": second,
        "_offsets": -fractions.round() @ boxes[0],
        "_idx_m": torch.arange(replica_count, device=DEVICE).repeat_interleave(bead_count),
        "_n_atoms": torch.full((replica_count,), bead_count, device=DEVICE),
        "_cell": boxes,
        "_pbc": boxes.any(dim=2).flatten(),
    }


def time_schnetpack(model: ForceField, positions: np.ndarray) -> float:
    batch = create_schnetpack_batch(model, positions)
    potential = network_potential(model).to(DEVICE).requires_grad_(False)
    print(f"  {len(batch['_idx_i']) / len(batch['_positions']):.0f} neighbors per bead")
    variants, times = {"eager": potential}, []
    try:
        variants["TorchScript"] = torch.jit.script(potential)
    except (AttributeError, RuntimeError) as error:  # torch 2.16 has no `torch.jit.script`
        print(f"  SchNetPack, TorchScript: {str(error).strip().splitlines()[0][:80]}")
    for (name, variant), use_tf32 in product(variants.items(), (False, True)):

        def call_repeatedly(call_count: int, variant: Callable = variant) -> None:
            for _ in range(call_count):
                variant(batch | {"_positions": batch["_positions"].detach()})

        torch.backends.cuda.matmul.allow_tf32 = use_tf32
        try:
            times.append(measure_seconds(call_repeatedly))
            print(f"  SchNetPack, {name}, TF32 {use_tf32}: {1e3 * times[-1]:.3f} ms")
        except RuntimeError as error:  # TorchScript wraps out-of-memory errors in this type
            print(f"  SchNetPack, {name}, TF32 {use_tf32}: {str(error).splitlines()[-1][:80]}")
        finally:
            torch.backends.cuda.matmul.allow_tf32 = False
    return min(times, default=np.nan)


def compute_force_error(model: ForceField, positions: np.ndarray) -> float:
    """Return the larger relative error of the total forces and of the network's forces alone."""
    errors = []
    for part in (model, model.select_terms({}, model.network)):
        forces = TritonBackend(part, DEVICE).evaluate(positions)[1][-8:]
        expected = create_backend(part).evaluate(positions[-8:])[1]
        errors.append(np.linalg.norm(forces - expected) / np.linalg.norm(expected))
    return float(np.max(errors))


def benchmark_system(name: str) -> bool:
    """Print one system's results, and return whether its forces match the CPU backend's."""
    create_model, replica_count = SYSTEMS[name]
    model = create_model()
    positions = model.starts[np.arange(replica_count) % len(model.starts)].astype(float)
    print(f"{name}: {replica_count:,} × {len(model.mapping):,} beads, {model.network.architecture}")
    error = compute_force_error(model, positions)
    print(f"  relative force error against the CPU backend: {error:.1e}")
    routes = {"Triton": time_driver, "torch": time_torch_backend, "SchNetPack": time_schnetpack}
    times = {}
    for route, time_route in routes.items():
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        try:
            times[route] = seconds = time_route(model, positions)
        except (InputError, torch.OutOfMemoryError) as failure:
            print(f"  {route}: {str(failure)[:120]}")
            continue
        print(
            f"  {route}: {1e3 * seconds:.3f} ms per step, "
            f"{replica_count * model.timestep / NANOSECOND * 86_400 / seconds:,.0f} ns/day, "
            f"{torch.cuda.max_memory_allocated() / 1e9:.2f} GB, "
            f"{seconds / times.get('Triton', np.nan):.1f} times the time of Triton",
            flush=True,
        )
    return error < MAX_FORCE_ERROR


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(SYSTEMS):
        sys.exit(f"SYSTEM must be one of {', '.join(SYSTEMS)}, got {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        sys.exit(f"this benchmark needs a CUDA device, and torch {torch.__version__} finds none")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    results = [benchmark_system(name) for name in sys.argv[1:] or SYSTEMS]
    sys.exit(not all(results))
