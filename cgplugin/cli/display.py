"""Terminal output: progress, summaries, notes and failures."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from time import monotonic

from cgplugin.cli.messages import translate_parameters
from cgplugin.runtime.progress import Progress

_LOG_INTERVAL_SECONDS = 10


@contextmanager
def progress_display() -> Iterator[Progress]:
    """Yield a progress callback that draws bars on a terminal, and prints lines elsewhere."""
    if not sys.stderr.isatty():
        yield _ProgressLogger()
        return
    from rich import progress as bars
    from rich.console import Console
    from rich.table import Column

    columns = (
        bars.TextColumn("{task.description}"),
        bars.BarColumn(bar_width=16),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        bars.TextColumn("{task.fields[note]}", table_column=Column(overflow="fold")),
    )
    with bars.Progress(*columns, console=Console(stderr=True), refresh_per_second=4) as display:
        task_ids: dict[str, bars.TaskID] = {}

        def update_bar(task: str, done: float, total: float, note: str = "") -> None:
            if task not in task_ids:
                task_ids[task] = display.add_task(task, note=note)
            display.update(task_ids[task], completed=done, total=total, note=note)

        yield update_bar


class _ProgressLogger:
    """Prints a line when a task finishes, and otherwise at most one per interval."""

    def __init__(self) -> None:
        self._last_print_time = monotonic()

    def __call__(self, task: str, done: float, total: float, note: str = "") -> None:
        if done >= total or monotonic() - self._last_print_time > _LOG_INTERVAL_SECONDS:
            self._last_print_time = monotonic()
            print(f"{task}: {done / total:.0%} {note}".strip(), flush=True)


def print_lines(*lines: str) -> None:
    """Print library messages, one per line, with their parameters translated into options."""
    for line in lines:
        print(translate_parameters(line))


def print_summary(summary: Mapping[str, str]) -> None:
    """Print the keys and values of `summary` as two aligned columns."""
    width = max(map(len, summary))
    print_lines(*(f"{name:<{width}}  {value}" for name, value in summary.items()))


def print_notes(notes: Mapping[str, int]) -> None:
    """Print each note with the number of molecules that it applies to."""
    print_lines(*(f"Note: {note} for {format_molecule_count(n)}" for note, n in notes.items()))


def print_failures(prefix: str, failures: Iterable[str]) -> None:
    """Print each failure to standard error as one line that starts with `prefix`."""
    for failure in failures:
        print(prefix, *translate_parameters(failure).splitlines(), file=sys.stderr)


def format_molecule_count(count: int) -> str:
    """Return text such as "1 molecule" or "1,200 molecules"."""
    return f"{count:,} molecule{'s' * (count != 1)}"
