"""The files of a build, and the removal of those that a change has made stale."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from cgplugin import modelfile
from cgplugin.dynamics import reference, run
from cgplugin.io.beads import is_edited
from cgplugin.runtime.outputs import (
    Inputs,
    check_directory,
    lock_directory,
    lock_file,
    reserve_directory,
)
from cgplugin.runtime.progress import Progress
from cgplugin.training.loop import get_checkpoint_directory

_DATA, _BEADS, _CHECKPOINT = "data.safetensors", "data.beads.txt", "build.checkpoint"
_MODEL, _PREVIOUS_MODEL = "model.safetensors", "model.previous.safetensors"
_CHECKPOINT_KIND = "build checkpoint"
_TRAINING_AND_RUN_PRODUCTS = (
    run.REPORT,
    *(f"run/{name}" for name in run.PRODUCTS + run.CHECKPOINTS),
    f"{get_checkpoint_directory(Path(_MODEL))}/*.checkpoint",
    _MODEL,
)
_PRODUCTS = (
    *(f"reference/{name}" for name in reference.PRODUCTS + reference.CHECKPOINTS),
    _DATA,
    _PREVIOUS_MODEL,
    *_TRAINING_AND_RUN_PRODUCTS,
)


class BuildDirectory:
    """The output directory of `build`, with the paths of its files and subdirectories."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.reference, self.trajectory = path / "reference", path / "reference" / "trajectory.h5"
        self.data, self.beads, self.model = path / _DATA, path / _BEADS, path / _MODEL
        self.run, self.report = path / "run", path / run.REPORT

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Lock the directory, and every output in it that a single step's command could write."""
        with ExitStack() as stack:
            for directory in (self.path, self.reference, self.run):
                stack.enter_context(lock_directory(directory))
            for path in (self.data, self.beads, self.model, self.report):
                stack.enter_context(lock_file(path))
            yield

    def check_outputs(
        self, inputs: Inputs, *, writes_beads: bool, resume: bool, overwrite: bool
    ) -> None:
        """Raise if the build would replace one of `inputs`, or a result without `overwrite`.

        `writes_beads` is False if data.beads.txt is the build's input, and so is not written.
        """
        products = (_BEADS, *_PRODUCTS) if writes_beads else _PRODUCTS
        check_directory(
            self.path, products, [_CHECKPOINT], inputs=inputs, resume=resume, overwrite=overwrite
        )

    def read_checkpoint(self) -> dict[str, Any]:
        """Return the input from which the data set was made, or {} for a new build."""
        path = self.path / _CHECKPOINT
        return modelfile.read_contents(path, _CHECKPOINT_KIND).manifest if path.exists() else {}

    def write_checkpoint(self, manifest: dict[str, Any]) -> None:
        """Store `manifest`, which identifies the input of the data set."""
        modelfile.write_contents(
            self.path / _CHECKPOINT, modelfile.FileContents(_CHECKPOINT_KIND, manifest, {})
        )

    def has_training_results(self) -> bool:
        """Return whether a model or a training checkpoint exists."""
        return self.model.exists() or any(get_checkpoint_directory(self.model).glob("*.checkpoint"))

    def remove_results(self) -> None:
        """Delete the results of every step, except the mapping file."""
        self._remove_files(_PRODUCTS)

    def remove_training_results(self, progress: Progress) -> None:
        """Delete the results of training and of the later steps. A finished model is renamed."""
        if self.model.exists():
            previous = self.model.replace(self.path / _PREVIOUS_MODEL)
            progress("Previous model", 1, 1, f"moved to {previous}")
        self._remove_files(_TRAINING_AND_RUN_PRODUCTS)

    def remove_beads(self, progress: Progress) -> None:
        """Delete the mapping file, or rename it if it may hold a user's edits."""
        if self.beads.exists() and is_edited(self.beads):
            backups = (self.path / f"data.beads.edited-{number}.txt" for number in count(1))
            backup = self.beads.rename(next(path for path in backups if not path.exists()))
            progress("Edited mapping", 1, 1, f"moved to {backup}")
        self.beads.unlink(missing_ok=True)

    def _remove_files(self, patterns: tuple[str, ...]) -> None:
        """Delete the matching files. `check_outputs` has verified that none is an input."""
        with reserve_directory(self.path, patterns, inputs=(), overwrite=True):
            run.remove_derived_files(self.run)
