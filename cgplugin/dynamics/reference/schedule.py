"""The division of a reference run into walkers and stages, which never depends on the machine."""

import math
from dataclasses import dataclass
from typing import Any

from cgplugin.chemistry.structure import Structure
from cgplugin.dynamics.reference.identity import has_input_digests
from cgplugin.errors import InputError
from cgplugin.units import format_time

DEFAULT_FRAME_INTERVAL = 200.0  # fs: long enough for the forces to decorrelate
MAX_WALKERS = 1024
_EQUILIBRATION_FRAMES = 50
_ADAPTATION_FRACTION = 0.1
_ADAPTATION_STAGES = 48
_MIN_STAGE_FRAMES = 20
_MIN_ADAPTATION_FRAMES = _ADAPTATION_STAGES * _MIN_STAGE_FRAMES
MIN_BIASED_TIME = _MIN_ADAPTATION_FRAMES * DEFAULT_FRAME_INTERVAL  # fs


@dataclass(frozen=True)
class ReferenceSchedule:
    """The stages of each walker: adaptation, which is discarded, and then production.

    Adaptation equilibrates the walkers and, if `learns_bias`, learns the torsion bias. Every stage
    ends with one checkpoint file per walker.
    """

    walker_count: int
    frame_count: int  # recorded per walker
    production_stage_frames: int  # the last stage may be shorter
    adaptation_stage_count: int
    adaptation_stage_frames: int
    adaptation_frame_interval: float  # fs
    learns_bias: bool

    @property
    def stage_count(self) -> int:
        """The number of adaptation and production stages."""
        return self.adaptation_stage_count + -(-self.frame_count // self.production_stage_frames)

    @property
    def adaptation_frame_count(self) -> int:
        """The number of frames that each walker discards."""
        return self.adaptation_stage_count * self.adaptation_stage_frames

    def list_stage_frames(self) -> list[int]:
        """Return the number of frames per walker in each stage."""
        size = self.production_stage_frames
        production = [min(size, self.frame_count - i) for i in range(0, self.frame_count, size)]
        return [self.adaptation_stage_frames] * self.adaptation_stage_count + production


def choose_walker_count(requested: int | None, time: float, frame_interval: float) -> int:
    """Validate `requested`, or choose the default for the total `time` and `frame_interval` (fs).

    The default is 2. It rises to 4 or 8 if each walker then still records ten times as long as it
    adapts, so that more walkers cost no extra steps.
    """
    frame_count = max(1, round(time / frame_interval))
    if requested is None:
        effective_frames = time / max(frame_interval, DEFAULT_FRAME_INTERVAL)
        max_count = _ADAPTATION_FRACTION * effective_frames / _MIN_ADAPTATION_FRAMES
        return next((count for count in (8, 4) if count <= max_count), min(2, frame_count))
    if not 1 <= requested <= MAX_WALKERS:
        raise InputError(f"`walkers` is {requested:,}; expected 1 to the limit of {MAX_WALKERS:,}")
    if requested > frame_count:
        raise InputError(
            f"`walkers` is {requested:,}, but {format_time(time)} gives only {frame_count:,} "
            "frames; use fewer walkers or a longer time"
        )
    return requested


def create_schedule(
    settings: dict[str, Any], structure: Structure, has_torsions: bool
) -> ReferenceSchedule:
    """Divide the job of `settings` into stages that take seconds each.

    Whether a bias is learned depends on the total time, and not on the walker count. In checkpoints
    that store no input digests, however, the walkers have a bias only if each records at least as
    many frames as the adaptation needs.
    """
    time, frame_interval = settings["time"], settings["frame_interval"]
    walker_count = settings["number_of_walkers"]
    frame_count = max(1, round(time / (frame_interval * walker_count)))
    production_frames = max(10, 1_500_000 // max(len(structure.molecule), 22) ** 2)
    equilibration_frames = min(frame_count, _EQUILIBRATION_FRAMES)
    adaptation_frames = _ADAPTATION_FRACTION * frame_count
    short_interval = min(frame_interval, DEFAULT_FRAME_INTERVAL)
    interval, learns_bias = frame_interval, has_torsions
    if structure.cell is not None and not has_torsions:
        stage_frames = min(production_frames, frame_count)
        stage_count = math.ceil(max(equilibration_frames, round(adaptation_frames)) / stage_frames)
    elif frame_count >= _MIN_ADAPTATION_FRAMES:
        stage_count = _ADAPTATION_STAGES
        stage_frames = max(_MIN_STAGE_FRAMES, round(adaptation_frames / stage_count))
    elif (
        has_torsions
        and has_input_digests(settings)
        and time >= _MIN_ADAPTATION_FRAMES * short_interval
    ):
        stage_count, stage_frames, interval = _ADAPTATION_STAGES, _MIN_STAGE_FRAMES, short_interval
    else:  # an unconverged bias samples worse than none
        stage_count, stage_frames, learns_bias = 1, equilibration_frames, False
    return ReferenceSchedule(
        walker_count,
        frame_count,
        production_frames,
        stage_count,
        stage_frames,
        interval,
        learns_bias,
    )
