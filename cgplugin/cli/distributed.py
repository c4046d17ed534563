"""Run a training command in one process, or in several under torchrun."""

from collections.abc import Iterator
from contextlib import contextmanager

import typer

from cgplugin.cli.display import progress_display
from cgplugin.runtime.progress import Progress


@contextmanager
def start_training(device: str) -> Iterator[Progress]:
    """Yield a progress callback on rank 0, which runs the body of the `with` statement.

    Other ranks take part in rank 0's training steps, and then exit the command with status 0.
    """
    from cgplugin.training.ranks import together

    with together(device) as is_rank_zero, progress_display() as progress:
        if is_rank_zero:
            yield progress
            return
    raise typer.Exit
