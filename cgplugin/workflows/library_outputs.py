"""Output reservations for the commands that apply a MoINN model to a library of molecules."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from cgplugin.io.libraries import Source
from cgplugin.modelfile import locate_model
from cgplugin.moinn.model import MoINN
from cgplugin.runtime.files import PathLike
from cgplugin.runtime.outputs import check_directory, lock_directory


def list_input_files(source: Source, model: MoINN | PathLike | None) -> list[PathLike]:
    """Return the paths behind a library `source` and a `model`, unless they are objects."""
    paths: list[PathLike] = [source] if isinstance(source, str | os.PathLike) else []
    return [*paths, locate_model(model)] if isinstance(model, str | os.PathLike) else paths


@contextmanager
def lock_results(
    directory: PathLike | None, products: Sequence[str], inputs: list[PathLike], overwrite: bool
) -> Iterator[Path | None]:
    """Lock and yield `directory`, unless it is None. Raise if `products` may not be written there.

    Nothing is deleted, so a job that fails before it writes leaves the earlier results intact.
    """
    if directory is None:
        yield None
        return
    with lock_directory(path := Path(directory)):
        check_directory(path, products, inputs=inputs, overwrite=overwrite)
        yield path
