"""The callback through which long jobs report their progress. The library never prints."""

from typing import Protocol


class Progress(Protocol):
    """The signature of a progress callback."""

    def __call__(self, task: str, done: float, total: float, note: str = "") -> None:
        """Report that `done` of `total` units of `task` are finished."""


def ignore_progress(task: str, done: float, total: float, note: str = "") -> None:
    """Discard the report. This is the default callback."""
