"""Per-frame arrays that are appended to files, so that memory use is independent of their size."""

from pathlib import Path
from typing import Literal

import numpy as np


class AppendableArrayStore:
    """Named arrays with a common first axis, each stored as a raw file in `directory`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._frame_dtypes: dict[str, np.dtype] = {}
        self.frame_count = 0

    def append(self, arrays: dict[str, np.ndarray]) -> None:
        """Append the same number of frames to each named array."""
        for name, values in arrays.items():
            self._frame_dtypes[name] = np.dtype((values.dtype, values.shape[1:]))
            with (self._directory / name).open("ab") as file:
                values.tofile(file)
        self.frame_count += len(values)

    def clear(self) -> None:
        """Delete all frames and their files."""
        for name in self._frame_dtypes:
            (self._directory / name).unlink()
        self._frame_dtypes, self.frame_count = {}, 0

    def map_arrays(self, mode: Literal["r", "r+"] = "r") -> dict[str, np.ndarray]:
        """Return memory maps of the arrays that have every frame, writable with `mode` "r+"."""
        return {
            name: np.memmap(path, dtype.base, mode, shape=(self.frame_count, *dtype.shape))
            for name, dtype in self._frame_dtypes.items()
            if (path := self._directory / name).stat().st_size == self.frame_count * dtype.itemsize
        }
