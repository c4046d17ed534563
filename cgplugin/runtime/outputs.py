"""Reserve a job's output paths: one writer at a time, and never over an input or an earlier result.

Every job writes inside `reserve_files` or `reserve_directory`. The lock is taken before the
existence checks, so that two processes cannot both pass them.
"""

import errno
import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import filelock

from cgplugin.errors import InputError, OutputExistsError
from cgplugin.runtime.files import PathLike, remove_temporary_files

type Inputs = Iterable[PathLike | None]

_held_locks: ContextVar[frozenset[Path]] = ContextVar("held_locks", default=frozenset())


@contextmanager
def reserve_files(paths: Sequence[Path], *, inputs: Inputs, overwrite: bool) -> Iterator[None]:
    """Lock the output files `paths` for the duration of the block.

    `inputs` lists every file that the job reads; None and names that are not files are ignored.
    Raises if a path is an input, is locked by another job, or exists while `overwrite` is false.
    """
    reject_overwritten_inputs(paths, inputs)
    for index, path in enumerate(paths):
        _reject_directory(path)
        if any(path.resolve() == other.resolve() for other in paths[:index]):
            raise InputError(f"two outputs have the path {path}; choose different paths")
    with ExitStack() as stack:
        for path in paths:
            stack.enter_context(lock_file(path))
            if path.exists() and not overwrite:
                raise OutputExistsError(
                    f"{path} exists; choose another name or pass `overwrite=True`"
                )
        for path in paths:
            remove_temporary_files(path.parent, glob.escape(path.name))
        yield


@contextmanager
def reserve_directory(
    directory: Path,
    products: Sequence[str],
    checkpoints: Sequence[str] = (),
    *,
    inputs: Inputs,
    resume: bool = False,
    overwrite: bool = False,
) -> Iterator[None]:
    """Create and lock the output `directory` for the duration of the block.

    `products` and `checkpoints` are glob patterns of the files that the job writes. With
    `overwrite`, matching files are deleted, and no others. With `resume`, they are kept if a
    checkpoint exists. Raises if a matching file is one of `inputs`, or another job holds the lock.
    """
    with lock_directory(directory):
        existing = check_directory(
            directory, products, checkpoints, inputs=inputs, resume=resume, overwrite=overwrite
        )
        for path in existing if overwrite else ():
            path.unlink()
        for pattern in (*products, *checkpoints):
            remove_temporary_files(directory, pattern)
        yield


def check_directory(
    directory: Path,
    products: Sequence[str],
    checkpoints: Sequence[str] = (),
    *,
    inputs: Inputs,
    resume: bool = False,
    overwrite: bool = False,
) -> list[Path]:
    """Raise what `reserve_directory` would, without locking or deleting. Returns the matches."""
    reject_resume_with_overwrite(resume, overwrite)
    checkpoint_paths = [path for pattern in checkpoints for path in directory.glob(pattern)]
    product_paths = [path for pattern in products for path in directory.glob(pattern)]
    existing = list(dict.fromkeys(checkpoint_paths + product_paths))
    reject_overwritten_inputs(existing, inputs)
    for path in existing:
        _reject_directory(path)
    if existing and not (overwrite or (resume and checkpoint_paths)):
        raise OutputExistsError(
            f"{directory} already holds {existing[-1].relative_to(directory)}; choose another "
            f"directory, or pass {'`resume=True` to continue or ' if checkpoint_paths else ''}"
            "`overwrite=True` to start again"
        )
    return existing


def lock_file(path: Path) -> AbstractContextManager[None]:
    """Lock the output file `path`, for a job that reads its checkpoint before reserving it."""
    target = path.resolve()
    return _lock_output(path, target.with_name(f".{target.name}.lock"))


def lock_directory(directory: Path) -> AbstractContextManager[None]:
    """Create and lock `directory`, for a job that reads its checkpoint before reserving it."""
    if directory.is_file():
        raise InputError(f"the output {directory} is a file; expected the path of a directory")
    return _lock_output(directory, directory.resolve() / ".cgplugin.lock")


def reject_overwritten_inputs(outputs: Iterable[Path], inputs: Inputs) -> None:
    """Raise if an output is the same file as an input, under any spelling or link."""
    # Before Python 3.14, Path.is_file raises for a string that is too long, such as a SMILES.
    files = (path for path in inputs if path and os.path.isfile(path))  # noqa: PTH113
    input_paths = {_get_file_id(Path(path)): path for path in files}
    for output in outputs:
        if output.is_file() and (path := input_paths.get(_get_file_id(output))):
            raise InputError(
                f"the output {output} would replace the input {path}; choose another output path"
            )


def reject_resume_with_overwrite(resume: bool, overwrite: bool) -> None:
    """Raise if both `resume` and `overwrite` are true."""
    if resume and overwrite:
        raise InputError("`resume=True` and `overwrite=True` contradict each other; pass only one")


def _reject_directory(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"the output {path} is a directory; expected the path of a file")


def _get_file_id(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


@contextmanager
def _lock_output(output: Path, lock_path: Path) -> Iterator[None]:
    """Hold an operating-system lock, which ends with the process. A job may nest reservations."""
    if lock_path in _held_locks.get():
        yield
        return
    created_directories = [path for path in lock_path.parents if not path.exists()]
    lock = filelock.FileLock(lock_path, blocking=False)
    try:
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise OutputExistsError(
            f"another process is writing to {output}; wait for it or choose another output path"
        ) from None
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise InputError(
            f"cannot write to {output} ({error.strerror}); choose another output path"
        ) from error
    token = _held_locks.set(_held_locks.get() | {lock_path})
    try:
        yield
    finally:
        _held_locks.reset(token)
        # Unlinking before the release is free of races: after locking, filelock rejects an inode
        # that has no links, so a process that opened this file earlier cannot come to hold it.
        with suppress(OSError):  # Windows cannot delete an open file; filelock deletes it there
            lock_path.unlink()
        lock.release()
        with suppress(OSError):  # a job that wrote nothing leaves no empty directory
            for directory in created_directories:
                directory.rmdir()
