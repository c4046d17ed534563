"""Device functions and allocation helpers that all kernels share.

A row is one bead of one replica. A vector is a tuple of three tensors. Positions are float64, and
displacements are converted to float32 after the subtraction. Kernel parameters are device pointers
or scalars, which Triton requires to be unannotated, or upper-case compile-time constants.
"""

import math

import numpy as np
import torch
import triton
import triton.language as tl

from cgplugin.errors import InputError

# Triton would otherwise compile a variant, possibly with another summation order, for sizes that
# equal 1 or are multiples of 16.
_SIZE_PARAMETERS = [
    *("row_count", "bead_count", "capacity", "bin_capacity", "bins_x", "bins_y", "bins_z"),
    *("term_count", "item_count", "type_count", "exclusion_count", "incidence_count"),
    *("partial_count", "interval_count"),
]
kernel = triton.jit(do_not_specialize=_SIZE_PARAMETERS)

_MAX_ELEMENT_COUNT = 2**31 - 2**20  # offsets are int32, and a tile can extend past a buffer


def allocate_zeros(
    shape: tuple[int, ...], device: torch.device, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """Allocate a buffer that the kernels can address with 32-bit offsets."""
    if math.prod(shape) > _MAX_ELEMENT_COUNT:
        raise InputError(
            f"a GPU buffer of shape {shape} exceeds the limit of {_MAX_ELEMENT_COUNT:,} elements; "
            "set fewer `replicas`"
        )
    return torch.zeros(shape, dtype=dtype, device=device)


def upload_array(
    array: np.ndarray, device: torch.device, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """Copy an array to a contiguous device tensor."""
    return torch.tensor(np.ascontiguousarray(array), dtype=dtype, device=device)


@triton.jit
def get_tile_rows(row_count, ROWS: tl.constexpr):
    """Return this program's rows (ROWS, 1), clamped to the last row, and the mask of valid ones."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    return tl.minimum(rows, row_count - 1), rows < row_count


@triton.jit
def load_vector(pointer):
    """Return the three consecutive components at `pointer`."""
    return tl.load(pointer), tl.load(pointer + 1), tl.load(pointer + 2)


@triton.jit
def load_masked_vector(pointer, stride, mask):
    """Return three components that are `stride` apart, with zeros where `mask` is false."""
    return (
        tl.load(pointer, mask, other=0.0),
        tl.load(pointer + stride, mask, other=0.0),
        tl.load(pointer + 2 * stride, mask, other=0.0),
    )


@triton.jit
def store_vector(pointer, stride, vector, mask):
    """Store three components `stride` apart, where `mask` is true."""
    tl.store(pointer, vector[0], mask)
    tl.store(pointer + stride, vector[1], mask)
    tl.store(pointer + 2 * stride, vector[2], mask)


@triton.jit
def dot(a, b):
    """Return the scalar product of two vectors."""
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@triton.jit
def cross(a, b):
    """Return the vector product of two vectors."""
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@triton.jit
def scale_vector(factor, a):
    """Return `a` multiplied by `factor`."""
    return factor * a[0], factor * a[1], factor * a[2]


@triton.jit
def add_scaled(a, factor, b):
    """Return a + factor × b."""
    return a[0] + factor * b[0], a[1] + factor * b[1], a[2] + factor * b[2]


@triton.jit
def compute_displacement(start, end, box, PERIODIC: tl.constexpr):
    """Return end − start in float32. `box` points to 3 lattice vectors and 3 reciprocal vectors."""
    direct = end[0] - start[0], end[1] - start[1], end[2] - start[2]
    nearest = direct
    if PERIODIC:
        for axis in tl.static_range(3):
            shift = tl.floor(dot(direct, load_vector(box + 9 + 3 * axis)) + 0.5)
            nearest = add_scaled(nearest, -shift, load_vector(box + 3 * axis))
    return nearest[0].to(tl.float32), nearest[1].to(tl.float32), nearest[2].to(tl.float32)
