"""A matrix product that does not use BLAS, and therefore starts no threads."""

import numpy as np

from cgplugin.jit.compiler import kernel
from cgplugin.jit.simd import TILE_ROWS, build_tile_product

_multiply_wide_tile, _multiply_narrow_tile = build_tile_product(2), build_tile_product(1)


@kernel
def apply_dense_layer(
    out: np.ndarray, bias: np.ndarray, inputs: np.ndarray, panels: np.ndarray
) -> None:
    """Set `out = bias + inputs @ matrix`, with the layouts of `simd.build_tile_product`.

    The last tile may overlap the previous one, so `bias` can be `out` only if the row count is a
    multiple of TILE_ROWS.
    """
    panel_count, last_row = len(panels), len(out) - TILE_ROWS
    for panel in range(0, panel_count - 1, 2):
        for row in range(0, len(out), TILE_ROWS):
            _multiply_wide_tile(out, bias, inputs, panels, min(row, last_row), panel)
    if panel_count % 2:
        for row in range(0, len(out), TILE_ROWS):
            _multiply_narrow_tile(out, bias, inputs, panels, min(row, last_row), panel_count - 1)
