"""The compiled potential of multipoles at each other's sites, with derivatives through order 4."""

import numpy as np

from cgplugin.electrostatics.engine.derivatives import (
    MOMENT_ROW_COUNT,
    POTENTIAL,
    RECURRENCE,
    ROW_COUNT,
)
from cgplugin.jit.compiler import entry_point, inlined
from cgplugin.jit.simd import LANES, allocate_aligned, build_sparse_product

Array = np.ndarray


def _list_terms(table: Array) -> list[tuple[float, int, int, int, int]]:
    return [(float(table[k, r, p]), k, p, -1, r) for k, r, p in np.argwhere(table).tolist()]


_fill_derivatives = build_sparse_product(_list_terms(RECURRENCE), overwrite=True)
_add_source = build_sparse_product(_list_terms(POTENTIAL))


def allocate_scratch(width: int) -> tuple[Array, ...]:
    """Return the work arrays of `add_potentials` for `width` sites."""
    shapes = (MOMENT_ROW_COUNT, LANES), (4, LANES), (ROW_COUNT, LANES)
    return np.zeros(width), *(allocate_aligned(shape, dtype=float) for shape in shapes)


@inlined
def _fill_scales(scales: Array, pair_scales: tuple, source: int) -> None:
    fragments, distant_factor, row_starts, partners, factors = pair_scales
    for site in range(len(fragments)):
        scales[site] = distant_factor if fragments[site] == fragments[source] else 1.0
    for entry in range(row_starts[source], row_starts[source + 1]):
        scales[partners[entry]] = factors[entry]


@entry_point
def add_potentials(
    out: Array, sites: Array, operators: Array, sources: Array, pair_scales: tuple, scratch: tuple
) -> None:
    """Add the potential of the sites with the indices `sources`, and its derivatives, to `out`.

    `out` has the shape (FIELD_ROW_COUNT, width), and `sites` has (3, width), where the width is the
    site count padded to a multiple of `LANES`. `pair_scales` holds the fields of `PairScales`.
    """
    scales, operator, factors, table = scratch
    for source in sources:
        _fill_scales(scales, pair_scales, source)
        for row in range(MOMENT_ROW_COUNT):
            for lane in range(LANES):
                operator[row, lane] = operators[source, row]
        x0, y0, z0 = sites[0, source], sites[1, source], sites[2, source]
        for start in range(0, len(scales), LANES):
            for lane in range(LANES):
                site = np.uintp(start + lane)
                x, y, z = sites[0, site] - x0, sites[1, site] - y0, sites[2, site] - z0
                inverse_r2 = 1 / (x * x + y * y + z * z + (scales[site] == 0))
                factors[0, lane], factors[1, lane] = x * inverse_r2, y * inverse_r2
                factors[2, lane], factors[3, lane] = z * inverse_r2, inverse_r2
                table[0, lane] = scales[site] * np.sqrt(inverse_r2)
            _fill_derivatives(table, 0, table, 0, table, 0, factors, 0)
            _add_source(out, start, table, 0, table, 0, operator, 0)
