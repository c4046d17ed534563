"""The output file, checkpoints and identity of a job that trains one force field."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cgplugin import modelfile
from cgplugin.cg.forcefield import ForceField, load_force_field
from cgplugin.runtime.outputs import (
    Inputs,
    reject_resume_with_overwrite,
    reserve_directory,
    reserve_files,
)
from cgplugin.runtime.progress import Progress
from cgplugin.training.loop import clear_checkpoints, get_checkpoint_directory

_CHECKPOINT_PATTERN = "*.checkpoint"
_CHECKPOINT_KINDS = ("force field", "training checkpoint", "data set")


@dataclass(frozen=True)
class PreviousJob:
    """The job that is being resumed."""

    path: Path  # of its checkpoint directory or its finished model
    identity: dict[str, Any]
    finished_model: ForceField | None


@dataclass(frozen=True)
class JobContext:
    """The options and resources that every stage of a running job uses."""

    identity: dict[str, Any]  # of all input, which checkpoints store
    checkpoint_directory: Path
    device: str
    progress: Progress


@contextmanager
def reserve_model(
    output: Path, *, inputs: Inputs, resume: bool, overwrite: bool
) -> Iterator[PreviousJob | None]:
    """Lock the model file `output` for the block, and yield the job to resume, if there is one.

    Nothing is deleted here, so that a job that is then rejected loses nothing.
    """
    reject_resume_with_overwrite(resume, overwrite)
    with reserve_files([output], inputs=inputs, overwrite=overwrite or resume):
        yield None if overwrite else _read_previous_job(output)


@contextmanager
def reserve_checkpoints(output: Path, *, inputs: Inputs, overwrite: bool) -> Iterator[Path]:
    """Yield the checkpoint directory of `output`, and remove it once the block has succeeded."""
    directory = get_checkpoint_directory(output)
    with reserve_directory(
        directory,
        [],
        [_CHECKPOINT_PATTERN],
        inputs=inputs,
        resume=not overwrite,
        overwrite=overwrite,
    ):
        yield directory
    clear_checkpoints(directory)


def _read_previous_job(output: Path) -> PreviousJob | None:
    """Checkpoints take precedence, since `output` may be the model that their job will replace."""
    directory = get_checkpoint_directory(output)
    if checkpoints := list(directory.glob(_CHECKPOINT_PATTERN)):
        # In a distillation, only the teacher's frames record the whole identity.
        path = min(checkpoints, key=lambda path: (path.stem != "frames", path.name))
        manifest = modelfile.read_contents(path, *_CHECKPOINT_KINDS).manifest
        identity = manifest.get("job") or manifest.get("provenance", {}).get("training", {})
        return PreviousJob(directory, identity, None)
    if output.is_file():
        model = load_force_field(output)
        return PreviousJob(output, model.provenance.get("training", {}), model)
    return None
