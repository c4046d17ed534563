"""A sparse linear map from atoms to beads, applied to many frames."""

import numpy as np
from scipy import sparse

from cgplugin.jit.compiler import entry_point


def project_frames(matrix: sparse.csr_array, frames: np.ndarray) -> np.ndarray:
    """Return `matrix @ frame` in float32 for each of `frames` (T, atoms, 3).

    SciPy would need to transpose both the input and the output.
    """
    out = np.empty((len(frames), matrix.shape[0], 3), np.float32)
    _multiply_csr(matrix.indptr, matrix.indices, matrix.data, frames, out)
    return out


@entry_point
def _multiply_csr(
    offsets: np.ndarray, atoms: np.ndarray, weights: np.ndarray, frames: np.ndarray, out: np.ndarray
) -> None:
    for frame in range(len(frames)):
        values = frames[frame]
        for bead in range(len(offsets) - 1):
            x = y = z = 0.0
            for slot in range(np.uintp(offsets[bead]), np.uintp(offsets[bead + 1])):
                weight, row = weights[slot], values[np.uintp(atoms[slot])]
                x, y, z = x + weight * row[0], y + weight * row[1], z + weight * row[2]
            out[frame, bead, 0], out[frame, bead, 1], out[frame, bead, 2] = x, y, z
