"""Compare a run with its reference data set, and with a run of the prior alone."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from cgplugin.cg.dataset import Dataset
from cgplugin.cg.transfer import has_shared_tables
from cgplugin.dynamics.langevin import Replicas
from cgplugin.dynamics.run import CHECKPOINTS, PRODUCTS, Run, open_run
from cgplugin.dynamics.starts import start_positions
from cgplugin.dynamics.timestep import select_timestep
from cgplugin.errors import InputError, UnstableError
from cgplugin.reports.comparison import Comparison
from cgplugin.reports.observables import (
    ObservableAccumulator,
    ObservableSpec,
    find_matching_species,
)
from cgplugin.reports.page import render_page
from cgplugin.reports.sampling import GROUP_COUNT
from cgplugin.runtime.files import PathLike, write_text
from cgplugin.runtime.outputs import reserve_files
from cgplugin.runtime.progress import Progress, ignore_progress

_PRIOR_REPLICA_COUNT, _PERIODIC_PRIOR_REPLICA_COUNT = 64, 2
_MAX_PRIOR_BEAD_STEPS = 1e8  # limits the prior's run to a few seconds
_MAX_PERIODIC_BEAD_FRAMES = 2_000_000  # beads × analyzed frames, per periodic ensemble
_CHUNK_BEAD_FRAMES = 200_000
_NO_FRAMES_ERROR = "{} holds no frames yet; continue the run with `resume=True`"


def compare(
    data: PathLike,
    run_directory: PathLike,
    output: PathLike,
    *,
    overwrite: bool = False,
    progress: Progress = ignore_progress,
) -> Comparison:
    """Compare a run with the data set `data`, and write a self-contained HTML report to `output`.

    The result's `verdict` says whether the model passed. A failed model raises no error.
    """
    run_files = [path for name in PRODUCTS + CHECKPOINTS for path in Path(run_directory).glob(name)]
    with reserve_files([Path(output)], inputs=[data, *run_files], overwrite=overwrite):
        reference, run = Dataset.load(data), open_run(run_directory)
        _check_comparable(reference, run, data)
        if has_shared_tables(run.force_field.prior):
            reference = replace(reference, mapping=reference.mapping.with_shared_types())
        comparison = _measure_ensembles(reference, run, progress)
        write_text(output, render_page(comparison, run, reference))
    return comparison


def _check_comparable(reference: Dataset, run: Run, data: PathLike) -> None:
    model, temperature = run.force_field, run.temperatures[0]
    if not all(find_matching_species(s.mapping, reference.mapping) for s in model.mapping.species):
        raise InputError(
            f"{data} and {run.directory} have different beads; expected a data set with the "
            "model's mapping"
        )
    if reference.temperature and abs(reference.temperature - temperature) > 0.5:
        raise InputError(
            f"{data} is at {reference.temperature:g} K and the run at {temperature:g} K; expected "
            "the same temperature"
        )
    if run.time < run.settings["save_every"] - run.settings["timestep"]:
        raise InputError(_NO_FRAMES_ERROR.format(run.directory))


def _measure_ensembles(reference: Dataset, run: Run, progress: Progress) -> Comparison:
    model = run.force_field
    frame_count = run.time / run.settings["save_every"] * len(run.trajectory_paths)
    spec = ObservableSpec.from_reference(model, reference, frame_count / len(run.temperatures))
    ensembles = {
        "Reference": _measure_reference(spec, reference),
        "Model": _measure_run(spec, run, progress),
    }
    prior = ObservableAccumulator(spec, model.mapping)
    for frames in _sample_prior(run, progress) if model.prior else ():
        for group in range(GROUP_COUNT):
            positions = frames[:, group::GROUP_COUNT].reshape(-1, *frames.shape[2:])
            prior.add_frames(positions, model.cell, group, group)
    if prior.frames:
        ensembles["Prior alone"] = prior
    return Comparison(spec, ensembles, run.swap_counts)


def _measure_reference(spec: ObservableSpec, reference: Dataset) -> ObservableAccumulator:
    accumulator, bead_count = ObservableAccumulator(spec, reference.mapping), len(reference.mapping)
    if reference.cells is not None:
        reference = reference.subsample(max(4, _MAX_PERIODIC_BEAD_FRAMES // bead_count))
    for group, frames in enumerate(np.array_split(np.arange(len(reference)), GROUP_COUNT)):
        for indices in np.array_split(frames, 1 + len(frames) * bead_count // _CHUNK_BEAD_FRAMES):
            chunk = reference.select_frames(indices)
            accumulator.add_frames(chunk.positions, chunk.cells, group, group, chunk.weights)
    return accumulator


def _measure_run(spec: ObservableSpec, run: Run, progress: Progress) -> ObservableAccumulator:
    """The replicas of one temperature ladder form one independent chain.

    If there are fewer chains than groups, each chain is split into time intervals.
    """
    model, replica_count = run.force_field, len(run.trajectory_paths)
    accumulator, ladder_size = ObservableAccumulator(spec, model.mapping), len(run.temperatures)
    weights = run.compute_weights() if ladder_size > 1 else None
    frame_count = run.time / run.settings["save_every"]
    bead_frames = frame_count * replica_count * len(model.mapping)
    interval_count = max(1, GROUP_COUNT // (replica_count // ladder_size))
    stride = 1 if model.cell is None else 1 + int(bead_frames / _MAX_PERIODIC_BEAD_FRAMES)
    for replica in range(replica_count):
        offset, chain = 0, replica // ladder_size
        for positions in run.chunks(replica):
            frames = np.arange(offset, offset := offset + len(positions))
            is_used = (frames % stride == 0) & (weights is None or frames < weights.shape[1])
            intervals = (frames * interval_count / frame_count).astype(int)
            intervals = intervals.clip(max=interval_count - 1)
            for interval in np.unique(intervals[is_used]).tolist():
                mask = is_used & (intervals == interval)
                group = (chain * interval_count + interval) % GROUP_COUNT
                frame_weights = None if weights is None else weights[replica, frames[mask]]
                accumulator.add_frames(positions[mask], model.cell, chain, group, frame_weights)
        progress("Reading the run", replica + 1, replica_count)
    if not accumulator.frames:
        raise InputError(_NO_FRAMES_ERROR.format(run.directory))
    return accumulator


def _sample_prior(run: Run, progress: Progress) -> Iterator[np.ndarray]:
    """Yield frames of the prior alone, for the total time of `run` or until a cost limit."""
    with suppress(UnstableError):  # the earlier frames remain valid, and the report counts them
        prior = run.force_field.without_network()
        bead_count, is_periodic = len(prior.mapping), prior.cell is not None
        prior = (
            replace(prior, timestep=prior.timestep / 2) if is_periodic else select_timestep(prior)
        )
        count = _PERIODIC_PRIOR_REPLICA_COUNT if is_periodic else _PRIOR_REPLICA_COUNT
        max_steps = _MAX_PRIOR_BEAD_STEPS / (bead_count * np.clip(bead_count / 16, 1, 4))
        total_time = min(run.time * len(run.trajectory_paths), max_steps * prior.timestep)
        time = max(total_time / count, 20 * prior.timestep)
        replicas = Replicas(prior, start_positions(prior, count))
        save_every = np.clip(run.settings["save_every"], prior.timestep, time / 10)
        for frames in replicas.run(time, save_every):
            yield frames
            progress("Prior alone", replicas.step, round(time / prior.timestep))
