"""Reject, before any allocation, a training job that has too little data or too little memory."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy.spatial import KDTree

from cgplugin.cg.complexes import may_be_complex
from cgplugin.cg.dataset import Dataset
from cgplugin.cg.mapping import Mapping
from cgplugin.cg.pair_search import compute_bead_spacing
from cgplugin.errors import InputError
from cgplugin.nn.architecture import Architecture
from cgplugin.numerics import cells, geometry
from cgplugin.runtime.devices import get_torch_device
from cgplugin.runtime.memory import check_memory
from cgplugin.training import ranks
from cgplugin.training.conditions import resolve_conditions
from cgplugin.training.refinement import network as network_refinement
from cgplugin.training.settings import PRESETS, Settings

MIN_SAMPLE_COUNT = 1_000  # a tenth is the validation set, for histograms of 18 × 18 bins
BATCH_BEAD_COUNT = 1_024
_DEFAULT_CUTOFF_SPACINGS, _MAX_CUTOFF_SPACINGS = 2.5, 50
_CORRELATION_BOND_COUNT, _CORRELATION_FRAME_COUNT = 200, 10_000
_PAIR_COUNT_SAMPLE_SIZE = 200  # beads whose neighbors are counted

_BYTES_PER_BEAD = 150  # in each frame: the data, its split, and the prior's residual forces
_BYTES_PER_PARAMETER = 120  # gradient, optimizer state, checkpoint, and the engine's packed copy
_BYTES_PER_ACTIVATION = 40  # per feature, interaction, and pair or bead, in a second derivative
_BYTES_PER_CHARGED_PAIR = 40


def check_planned_training(
    settings: Settings,
    mapping: Mapping,
    positions: np.ndarray,
    cell: np.ndarray | None,
    frame_count: int,
    *,
    pressure: float | None,
    ionic_strength: float | None,
) -> None:
    """Raise `InputError` if training on a reference that has not been run yet would be rejected.

    `positions` (beads, 3) and `cell` (3, 3) are the initial ones, in Å. `pressure` (bar) and
    `ionic_strength` (mol/L) are the reference's, or None where unknown.
    """
    Dataset.check_length(frame_count)
    _check_sample_count(settings, frame_count * _count_rarest_species(mapping), frame_count)
    is_solute = mapping.molecule_count == 1 or may_be_complex(mapping, cell)
    initial_cells = None if cell is None or is_solute else cell[None]
    data = Dataset(mapping, 0.0, positions[None], None, None, np.ones(1), cells=initial_cells)
    data = replace(data, pressure=pressure, ionic_strength=ionic_strength)
    architecture = choose_architecture(settings, compute_bead_spacing(positions), [initial_cells])
    _check_dataset_memory(frame_count * len(mapping))
    _check_system_memory(settings, architecture, data, "cpu")
    resolve_conditions(settings, [data], {})


def check_training_memory(
    settings: Settings, architecture: Architecture, datasets: Sequence[Dataset], device: str
) -> None:
    """Raise `InputError`, with the estimate, if the frames or the network do not fit in memory."""
    _check_dataset_memory(sum(len(data) * len(data.mapping) for data in datasets))
    for data in datasets:
        if data.has_forces or data.cells is None:  # otherwise the model has no network
            _check_system_memory(settings, architecture, data, device)


def check_training_samples(settings: Settings, datasets: Sequence[Dataset]) -> None:
    """Raise `InputError` if the frames are too few, or too correlated, to refine and validate."""
    sample_count = sum(
        len(data) * _count_rarest_species(data.mapping) / estimate_correlation_length(data)
        for data in datasets
    )
    _check_sample_count(settings, sample_count, sum(map(len, datasets)))


def choose_architecture(
    settings: Settings, spacing: float, dataset_cells: Iterable[np.ndarray | None]
) -> Architecture:
    """Return the architecture for beads that are `spacing` Å apart, in any of these cells."""
    architecture = settings.preset.architecture
    if settings.cutoff is not None:
        architecture = replace(architecture, cutoff=settings.cutoff)
    elif settings.preset == PRESETS["default"]:
        cutoff = round(2 * _DEFAULT_CUTOFF_SPACINGS * spacing) / 2
        architecture = replace(architecture, cutoff=max(architecture.cutoff, cutoff))
    for cell in dataset_cells:
        check_network_cutoff(architecture.cutoff, spacing, cell)
    return architecture


def check_network_cutoff(cutoff: float, spacing: float, cell: np.ndarray | None) -> None:
    """Raise if `cutoff` exceeds `cell`, or is too long to resolve `spacing`; all are in Å."""
    if cell is not None:
        cells.check_cutoff(cell, cutoff, "reduce `cutoff`, or use a larger box")
    if cutoff > _MAX_CUTOFF_SPACINGS * spacing:
        raise InputError(
            f"`cutoff` is {cutoff:g} Å, at which the network cannot resolve beads that are "
            f"{spacing:.1f} Å apart; expected at most {_MAX_CUTOFF_SPACINGS * spacing:.0f} Å"
        )


def choose_batch_size(bead_count: float, is_periodic: bool) -> int:
    """Return the number of frames in a batch of force matching."""
    return max(1 if is_periodic else 8, int(BATCH_BEAD_COUNT / bead_count))


def estimate_correlation_length(data: Dataset) -> float:
    """Return the number of frames per independent sample of the fastest bond vibration.

    That is the statistical inefficiency of an AR(1) process, and a lower bound for every slower
    coordinate. It is 1 for beads without bonds.
    """
    if not data.mapping.bonds:
        return 1.0
    bonds = np.array(data.mapping.bonds[:: 1 + len(data.mapping.bonds) // _CORRELATION_BOND_COUNT])
    lengths = geometry.compute_distances(data.positions[:_CORRELATION_FRAME_COUNT], bonds).astype(
        float
    )
    step_variances = np.square(np.diff(lengths, axis=0)).mean(0)
    decorrelation = (step_variances / (2 * lengths.var(0) + 1e-12)).max()  # 1 − ρ at a lag of 1
    return float(np.clip(2 / (decorrelation + 1e-12) - 1, 1, len(data)))


def check_frame_memory(bead_count: int, job: str, remedy: str) -> None:
    """Raise if `bead_count` beads, summed over frames, do not fit in memory for `job`."""
    check_memory(_clamp_bytes(_BYTES_PER_BEAD * bead_count), job, remedy)


def check_network_memory(
    architecture: Architecture,
    positions: np.ndarray,
    cell: np.ndarray | None,
    batch_size: int,
    device: str,
    remedy: str,
) -> None:
    """Raise if training on batches of `batch_size` frames like `positions` exceeds the memory."""
    row_count = batch_size * (len(positions) + _count_pairs(positions, cell, architecture.cutoff))
    activation_count = row_count * architecture.features * architecture.interactions
    activation_bytes = _BYTES_PER_ACTIVATION * activation_count
    required_bytes = _BYTES_PER_PARAMETER * architecture.count_parameters()
    job = f"training a network of {architecture} on {len(positions):,} beads"
    if (resolved_device := get_torch_device(device)).type == "cuda":
        available = torch.cuda.get_device_properties(resolved_device).total_memory
        bytes_per_rank = activation_bytes // min(batch_size, ranks.count_ranks())
        check_memory(_clamp_bytes(bytes_per_rank), f"{job}, on {device},", remedy, available)
    else:
        required_bytes += activation_bytes
    check_memory(_clamp_bytes(required_bytes), job, remedy)


def _check_dataset_memory(bead_count: int) -> None:
    check_frame_memory(bead_count, "training on these frames", "map fewer, or coarser beads")


def _check_system_memory(
    settings: Settings, architecture: Architecture, data: Dataset, device: str
) -> None:
    bead_count, cell = len(data.mapping), None if data.cells is None else data.cells[0]
    batch_size = choose_batch_size(bead_count, cell is not None)
    if settings.refine_rounds and cell is None:
        # Its batch is twice this size, but needs no second derivative.
        batch_size = max(batch_size, network_refinement.choose_batch_size(bead_count))
    remedy = "choose a smaller `preset`, a shorter `cutoff`, or coarser beads"
    check_network_memory(architecture, data.positions[0], cell, batch_size, device, remedy)
    if settings.electrostatics:
        job = f"`electrostatics` between {bead_count:,} beads"
        check_memory(_BYTES_PER_CHARGED_PAIR * bead_count**2 // 2, job, "map coarser beads")


def _check_sample_count(settings: Settings, sample_count: float, frame_count: int) -> None:
    if settings.refine_rounds and sample_count < MIN_SAMPLE_COUNT:
        raise InputError(
            f"the reference's {frame_count:,} frames hold at most {sample_count:,.0f} independent "
            f"samples, and refining and validating a force field needs {MIN_SAMPLE_COUNT:,}; run a "
            "longer reference, or pass `refine_rounds=0` for an unvalidated model"
        )


def _count_rarest_species(mapping: Mapping) -> int:
    return min(len(species.beads) for species in mapping.species)


def _count_pairs(positions: np.ndarray, cell: np.ndarray | None, cutoff: float) -> int:
    """Estimate the number of pairs within `cutoff`, without listing them."""
    if cell is not None:
        neighbor_count = len(positions) / cells.compute_volume(cell) * 4 / 3 * np.pi * cutoff**3
    else:
        sample = positions[:: 1 + len(positions) // _PAIR_COUNT_SAMPLE_SIZE]
        counts = KDTree(positions).query_ball_point(sample, cutoff, return_length=True)
        neighbor_count = counts.mean() - 1
    return int(len(positions) * neighbor_count / 2)


def _clamp_bytes(byte_count: int) -> float:
    """An option's integer can exceed the range of a float."""
    return float(min(byte_count, 10**30))
