"""The files in a run directory, and reading a run from them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from cgplugin import modelfile
from cgplugin.cg.forcefield import ForceField, load_force_field
from cgplugin.dynamics.tempering import build_temperature_ladder, compute_mbar_weights
from cgplugin.engine import create_backend
from cgplugin.errors import InputError
from cgplugin.io import dcd
from cgplugin.runtime.files import PathLike
from cgplugin.units import NANOSECOND, compute_thermal_energy

MODEL_COPY, REPORT = "force-field.safetensors", "report.html"
CHECKPOINT, TOPOLOGY, WEIGHTS = "run.checkpoint", "topology.pdb", "tempering-weights.npy"
PRODUCTS = (MODEL_COPY, TOPOLOGY, "topology.psf", "replica-*.dcd", WEIGHTS)
CHECKPOINTS = (CHECKPOINT,)
REPORT_HEADING = "Coarse-grained model against its reference"
_SECONDS_PER_DAY = 86_400
_TEMPERATURE_TOLERANCE = 0.1  # relative to the training temperature


@dataclass(frozen=True)
class Run:
    """A run directory as of its last checkpoint."""

    directory: Path
    force_field: ForceField
    settings: dict[str, Any]  # those of `RunOptions` except the time, and the model's digest
    time: float  # fs per replica
    wall_seconds: float
    swap_counts: list[list[int]]  # accepted and attempted, per pair of adjacent temperatures

    @classmethod
    def from_manifest(
        cls, directory: Path, force_field: ForceField, manifest: dict[str, Any]
    ) -> Self:
        """Return the run that the `manifest` of a checkpoint describes."""
        settings, swap_counts = manifest["settings"], manifest.get("swaps", [])
        time = manifest["step"] * settings["timestep"]
        return cls(directory, force_field, settings, time, manifest["seconds"], swap_counts)

    @property
    def temperatures(self) -> np.ndarray:
        """The K temperatures in kelvin; replica i has index i % K. K is 1 without tempering."""
        return resolve_temperatures(self.force_field, self.settings, len(self.force_field.mapping))

    @property
    def trajectory_paths(self) -> list[Path]:
        """The DCD file of each replica."""
        return [self.directory / f"replica-{i:03d}.dcd" for i in range(self.settings["replicas"])]

    @property
    def ns_per_day(self) -> float:
        """The simulation speed, summed over the replicas."""
        nanoseconds = self.time * self.settings["replicas"] / NANOSECOND
        return nanoseconds * _SECONDS_PER_DAY / max(self.wall_seconds, 1e-9)

    def chunks(self, replica: int) -> Iterator[np.ndarray]:
        """Yield the positions (frames, beads, 3) of `replica` in Å, a few megabytes at a time."""
        path, bead_count = self.trajectory_paths[replica], len(self.force_field.mapping)
        chunk_frames = max(1, 200_000 // bead_count)
        return dcd.read_chunks(path, bead_count, chunk_frames, self.force_field.cell is not None)

    def compute_weights(self) -> np.ndarray:
        """Return the MBAR weights (replicas, frames) at the lowest temperature, with mean 1."""
        evaluate = create_backend(self.force_field).evaluate
        kts = np.array(list(map(compute_thermal_energy, self.temperatures)))
        rows = [
            np.concatenate([np.empty(0), *(evaluate(chunk)[0] for chunk in self.chunks(replica))])
            for replica in range(self.settings["replicas"])
        ]
        frame_count = min(map(len, rows))  # the files of a killed run can differ in length
        energies = np.reshape([row[:frame_count] for row in rows], (-1, len(kts), frame_count))
        weights = compute_mbar_weights(energies.swapaxes(0, 1).reshape(len(kts), -1), kts, kts[0])
        weights = weights.reshape(len(kts), -1, frame_count).swapaxes(0, 1)
        return weights.reshape(-1, frame_count) * weights.size


def open_run(run_directory: PathLike) -> Run:
    """Open the output directory of `run_dynamics`, whether or not the run has finished."""
    directory = Path(run_directory)
    if not (directory / CHECKPOINT).is_file():
        raise InputError(
            f"{directory} holds no run; expected an output directory of `cgplugin run`"
        )
    manifest = modelfile.read_contents(directory / CHECKPOINT, "run checkpoint").manifest
    return Run.from_manifest(directory, load_force_field(directory / MODEL_COPY), manifest)


def load_resumed_model(model: ForceField | PathLike, run_directory: Path | None) -> ForceField:
    """Load `model`, or the copy in `run_directory` if that is `model` on another structure."""
    force_field = load_force_field(model)
    if run_directory and (run_directory / MODEL_COPY).is_file():
        copy = load_force_field(run_directory / MODEL_COPY)
        if copy.provenance.get("applied_from") == force_field.compute_digest():
            return replace(copy, verdict=force_field.verdict, source_paths=force_field.source_paths)
    return force_field


def resolve_temperatures(
    force_field: ForceField, settings: dict[str, Any], bead_count: int
) -> np.ndarray:
    """Validate the temperature `settings` of a run, and return its ascending temperatures in K."""
    trained, requested = force_field.temperature, settings.get("temperature")
    lowest = trained if requested is None else requested
    compute_thermal_energy(lowest)
    is_free_energy = "imported" not in force_field.provenance  # a potential energy holds at any T
    if is_free_energy and abs(lowest - trained) > _TEMPERATURE_TOLERANCE * trained:
        raise InputError(
            f"a `temperature` of {lowest:g} K is far from the training temperature of {trained:g} "
            f"K, at which the force field is a free energy; stay within "
            f"{_TEMPERATURE_TOLERANCE:.0%}, train on a reference at {lowest:g} K, or use "
            "`tempering` to sample faster"
        )
    highest, count = settings.get("tempering"), settings.get("rungs")
    if highest is not None:
        return build_temperature_ladder(lowest, highest, bead_count, count)
    if count is not None:
        raise InputError(f"`rungs` is {count}, but it applies only with `tempering`; add that")
    return np.array([lowest])


def count_trajectory_bytes(directory: Path) -> int:
    """Return the total size of the trajectories in a run directory."""
    return sum(path.stat().st_size for path in directory.glob("replica-*.dcd"))


def remove_derived_files(directory: Path) -> None:
    """Delete the results derived from the run's current frames. Any other report.html is kept."""
    (directory / WEIGHTS).unlink(missing_ok=True)
    report = directory / REPORT
    if report.is_file() and f"<h1>{REPORT_HEADING}</h1>".encode() in report.read_bytes():
        report.unlink()
