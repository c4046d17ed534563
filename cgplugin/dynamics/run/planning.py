"""The options of a coarse-grained run: their defaults, and the limits that are checked first."""

import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cgplugin import modelfile
from cgplugin.cg.forcefield import ForceField
from cgplugin.dynamics.langevin import FRICTION, compute_steps_per_frame
from cgplugin.dynamics.run.directory import (
    CHECKPOINT,
    CHECKPOINTS,
    MODEL_COPY,
    PRODUCTS,
    count_trajectory_bytes,
    resolve_temperatures,
)
from cgplugin.dynamics.tempering import check_replica_count
from cgplugin.errors import InputError
from cgplugin.io import dcd
from cgplugin.runtime.memory import check_disk_space, check_memory
from cgplugin.runtime.outputs import check_directory
from cgplugin.runtime.workers import count_cores
from cgplugin.units import NANOSECOND, PICOSECOND, format_time

DEFAULT_REPLICAS = 64
MAX_REPLICAS = 10_000
MAX_STEPS = 10**12  # per replica: weeks even at a microsecond per step
_STATE_BYTES_PER_BEAD = 350  # in each replica: its state, frames and checkpoint
_PAIR_BYTES_PER_BEAD = 8_000  # in each box that is being integrated; measured on water
_MBAR_BYTES_PER_ENERGY = 32  # four float64 arrays of shape (temperatures, frames of all replicas)


@dataclass(frozen=True)
class RunOptions:
    """The options of `run_dynamics` that determine the trajectories. None means unspecified."""

    time: float | None = None
    replicas: int | None = None
    timestep: float | None = None
    save_every: float | None = None
    friction: float | None = None
    start: str | None = None
    temperature: float | None = None
    tempering: float | None = None
    rungs: int | None = None
    seed: int | None = None

    def to_keywords(self) -> dict[str, Any]:
        """Return the specified options by their keywords, which are also a checkpoint's keys."""
        keywords = {
            "time": self.time,
            "replicas": self.replicas,
            "timestep": self.timestep,
            "save_every": self.save_every,
            "friction": self.friction,
            "start": self.start,
            "temperature": self.temperature,
            "tempering": self.tempering,
            "rungs": self.rungs,
            "seed": self.seed,
        }
        return {name: value for name, value in keywords.items() if value is not None}


@dataclass(frozen=True)
class RunPlan:
    """A validated run, with every option resolved."""

    settings: dict[str, Any]  # fixed when the run starts
    state: dict[str, Any]  # "frames" written, "seconds" of wall time, and the target "time" in fs
    temperatures: np.ndarray  # K
    checkpoint: modelfile.FileContents | None


def check_run(
    force_field: ForceField,
    directory: Path,
    options: RunOptions,
    *,
    bead_count: int,
    threads: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
) -> RunPlan:
    """Check the outputs and sizes of a run, and complete `options` from its checkpoint or defaults.

    Nothing is written. `bead_count` may be that of a larger system, so that a run is rejected
    before that system is built.
    """
    is_resumed = resume and (directory / CHECKPOINT).exists()
    # A resumed run does not rewrite its copy of the model, so that copy may be its input.
    kept_path = (directory / MODEL_COPY).resolve() if is_resumed else None
    inputs = [path for path in force_field.source_paths if path != kept_path]
    check_directory(
        directory, PRODUCTS, CHECKPOINTS, inputs=inputs, resume=resume, overwrite=overwrite
    )
    requested, checkpoint = options.to_keywords(), None
    state: dict[str, Any] = {"frames": 0, "seconds": 0.0, "time": NANOSECOND}
    if is_resumed:
        checkpoint = modelfile.read_contents(directory / CHECKPOINT, "run checkpoint")
        state = {name: checkpoint.manifest[name] for name in state}
    state["time"] = requested.pop("time", state["time"])
    if checkpoint:
        settings = checkpoint.manifest["settings"]
        modelfile.check_same_job(directory, settings, requested)
        temperatures = resolve_temperatures(force_field, settings, bead_count)
    else:
        temperatures = resolve_temperatures(force_field, requested, bead_count)
        settings = _choose_default_settings(force_field, temperatures) | requested
    compute_steps_per_frame(settings["save_every"], settings["timestep"])
    check_run_size(
        directory,
        bead_count=bead_count,
        is_periodic=force_field.cell is not None,
        replicas=settings["replicas"],
        rungs=len(temperatures),
        time=state["time"],
        save_every=settings["save_every"],
        threads=threads,
        reusable_bytes=count_trajectory_bytes(directory),
    )
    if (step_count := state["time"] / settings["timestep"]) > MAX_STEPS:
        raise InputError(
            f"{format_time(state['time'])} would take {step_count:.1e} steps of "
            f"{settings['timestep']:g} fs, and the limit is {MAX_STEPS:.0e} per replica; "
            "lower `time`"
        )
    return RunPlan(settings, state, temperatures, checkpoint)


def check_run_size(
    directory: Path,
    *,
    bead_count: int,
    is_periodic: bool,
    replicas: int,
    rungs: int,
    time: float,
    save_every: float,
    threads: int | None = None,
    reusable_bytes: int = 0,
) -> None:
    """Raise if a run would give no frame, or exceed the memory or the disk space of `directory`.

    Times are in fs. `rungs` is the number of temperatures. `reusable_bytes` is the size of the
    trajectories that the run continues or replaces.
    """
    if not 1 <= replicas <= MAX_REPLICAS:
        raise InputError(f"`replicas` is {replicas:,}; expected 1 to the limit of {MAX_REPLICAS:,}")
    check_replica_count(replicas, rungs)
    if not time >= save_every:
        raise InputError(
            f"{format_time(time)} ends before the first frame at {format_time(save_every)}; "
            "run longer or lower `save_every`"
        )
    job = f"{replicas:,} replica{'s' * (replicas > 1)} of {bead_count:,} beads"
    active_boxes = min(replicas, threads or count_cores()) if is_periodic else 0
    bytes_per_bead = _STATE_BYTES_PER_BEAD * replicas + _PAIR_BYTES_PER_BEAD * active_boxes
    check_memory(bytes_per_bead * bead_count, job, "run fewer replicas or fewer beads")
    frame_count, remedy = time / save_every, "lower `time`, or raise `save_every`"
    job += f" for {format_time(time)}"
    total_bytes = frame_count * replicas * dcd.compute_frame_bytes(bead_count, is_periodic)
    check_disk_space(total_bytes - reusable_bytes, directory, job, remedy)
    if frame_count > dcd.MAX_FRAMES:
        raise InputError(
            f"{job} would write {frame_count:,.0f} frames each, and the limit of a DCD file is "
            f"{dcd.MAX_FRAMES:,}; {remedy}"
        )
    if rungs > 1:
        mbar_bytes = _MBAR_BYTES_PER_ENERGY * rungs * replicas * frame_count
        check_memory(mbar_bytes, f"reweighting {job}", remedy)


def _choose_default_settings(force_field: ForceField, temperatures: np.ndarray) -> dict[str, Any]:
    # Every temperature has the same number of replicas. A box already holds many molecules.
    ladder_count = max(1, DEFAULT_REPLICAS // len(temperatures)) if force_field.cell is None else 1
    temperature_ratio = force_field.temperature / temperatures[-1]
    return dict.fromkeys(("temperature", "tempering", "rungs")) | {
        "replicas": len(temperatures) * ladder_count,
        "timestep": force_field.timestep * min(1.0, temperature_ratio) ** 0.5,
        "save_every": PICOSECOND,
        "friction": FRICTION,
        "start": "boltzmann",
        "seed": secrets.randbits(31),
    }
