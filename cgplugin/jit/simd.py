"""A float32 vector as wide as the processor's registers, for use in kernels.

Numba's own vectorizer pays a prologue on every short loop and cannot vectorize exp or log. These
functions emit portable LLVM vector instructions. Arrays are C-contiguous, with flat indices.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, models, overload, register_model

_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
TILE_ROWS = 8 if LANES == 16 else 4  # two vectors per row fill half of the registers

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTEGERS = ir.VectorType(ir.IntType(32), LANES)
_FMA_FLAGS = ("contract",)


class Vector(types.Type):
    """The Numba type of LANES float32 values in one register."""

    def __init__(self) -> None:
        super().__init__("Vector")


vector = Vector()
register_model(Vector)(lambda manager, fe_type: models.PrimitiveModel(manager, fe_type, _FLOATS))


def allocate_aligned(
    shape: tuple[int, ...], values: Any = 0.0, dtype: Any = np.float32
) -> np.ndarray:
    """Return an array that is filled with `values` and starts on a cache line."""
    size = math.prod(shape)
    buffer = np.zeros(size + 16, dtype)
    start = -buffer.ctypes.data % 64 // buffer.itemsize
    array = buffer[start : start + size].reshape(shape)
    array[...] = values
    return array


def _emit_broadcast(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(_FLOATS(ir.Undefined), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INTEGERS(None))


def _cast_to_vectors(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    return [
        value
        if value_type == vector
        else _emit_broadcast(builder, context.cast(builder, value, value_type, types.float32))
        for value, value_type in zip(arguments, signature.args, strict=True)
    ]


def _get_pointer(builder: Any, data: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(data, [index]), _FLOATS.as_pointer())


def _call_llvm(
    builder: Any, name: str, *arguments: Any, result: Any = _FLOATS, **flags: Any
) -> Any:
    function_type = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(
        builder.module, function_type, f"llvm.{name}.v{LANES}f32"
    )
    return builder.call(function, arguments, **flags)


def _define_binary(emit: Callable[..., Any]) -> Any:
    """Return an operation on two vectors. A scalar operand is broadcast to all lanes."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit(builder, *_cast_to_vectors(context, builder, signature, arguments))

    return intrinsic(lambda typing, a, b: (vector(a, b), generate_code))


def _overload_operator(symbol: Any, instruction: str) -> None:
    operation = _define_binary(
        lambda builder, a, b: getattr(builder, instruction)(a, b, flags=_FMA_FLAGS)
    )
    overload(symbol, jit_options={"forceinline": True})(
        lambda a, b: (lambda a, b: operation(a, b)) if vector in (a, b) else None
    )


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")
_overload_operator(operator.truediv, "fdiv")
copysign = _define_binary(lambda builder, a, b: _call_llvm(builder, "copysign", a, b))
maximum = _define_binary(
    lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b)
)


@_define_binary
def ldexp(builder: Any, mantissa: Any, exponent: Any) -> Any:
    """Return mantissa × 2^exponent, for integer exponents that keep the result a normal float."""
    bits = builder.shl(builder.fptosi(exponent, _INTEGERS), _INTEGERS([23] * LANES))
    return builder.bitcast(builder.add(builder.bitcast(mantissa, _INTEGERS), bits), _FLOATS)


@intrinsic
def broadcast_scalar(typing: Any, number: Any) -> Any:
    """Return a vector with `number` in every lane."""
    return vector(number), lambda *arguments: _cast_to_vectors(*arguments)[0]


@intrinsic
def round_lanes(typing: Any, value: Any) -> Any:
    """Round every lane to the nearest integer."""
    return vector(value), lambda _, builder, __, arguments: _call_llvm(builder, "rint", *arguments)


@intrinsic
def sum_lanes(typing: Any, value: Any) -> Any:
    """Return the sum of all lanes."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        name, zero = "vector.reduce.fadd", ir.FloatType()(0)
        return _call_llvm(
            builder, name, zero, arguments[0], result=zero.type, fastmath=("reassoc",)
        )

    return types.float32(value), generate_code


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """Return the vector that starts at the flat `index` of `array`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        return builder.load(_get_pointer(builder, data, arguments[1]), align=4)

    return vector(array, types.intp), generate_code


@intrinsic
def store(typing: Any, array: Any, index: Any, value: Any) -> Any:
    """Write the vector `value` at the flat `index` of `array`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        builder.store(arguments[2], _get_pointer(builder, data, arguments[1]), align=4)

    return types.void(array, types.intp, value), generate_code


def build_tile_product(panel_count: int) -> Any:
    """Return `multiply_tile(out, bias, inputs, panels, row, panel)`, which sums in registers.

    It sets TILE_ROWS rows and `panel_count` panels of `out` to `bias + inputs @ matrix`. The matrix
    is stored as panels (columns / LANES, depth, LANES). `bias` is a single row, or `out` itself.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, bias, inputs, panels = (
            context.make_array(value_type)(context, builder, value)
            for value_type, value in zip(signature.args[:4], arguments, strict=False)
        )
        row, panel = arguments[4:]
        constant, add, mul = row.type, builder.add, builder.mul
        width, depth = (builder.extract_value(array.shape, 1) for array in (out, inputs))
        has_one_row = builder.icmp_signed("==", builder.extract_value(bias.shape, 0), constant(1))
        rows = [add(row, constant(offset)) for offset in range(TILE_ROWS)]
        columns = [
            mul(add(panel, constant(offset)), constant(LANES)) for offset in range(panel_count)
        ]

        sums = {}
        for r in rows:
            origin = builder.select(has_one_row, constant(0), mul(r, width))
            for c in columns:
                first = builder.load(_get_pointer(builder, bias.data, add(origin, c)), align=4)
                sums[r, c] = cgutils.alloca_once_value(builder, first)
        with cgutils.for_range(builder, depth) as loop:
            offsets = [add(mul(c, depth), mul(loop.index, constant(LANES))) for c in columns]
            weights = [
                builder.load(_get_pointer(builder, panels.data, o), align=4) for o in offsets
            ]
            for r in rows:
                scalar = builder.load(builder.gep(inputs.data, [add(mul(r, depth), loop.index)]))
                factor = _emit_broadcast(builder, scalar)
                for c, weight in zip(columns, weights, strict=True):
                    updated = _call_llvm(
                        builder, "fmuladd", factor, weight, builder.load(sums[r, c])
                    )
                    builder.store(updated, sums[r, c])
        for (r, c), accumulator in sums.items():
            target = _get_pointer(builder, out.data, add(mul(r, width), c))
            builder.store(builder.load(accumulator), target, align=4)

    return intrinsic(
        lambda typing, out, bias, inputs, panels, row, panel: (
            types.void(out, bias, inputs, panels, types.intp, types.intp),
            generate_code,
        )
    )


def build_sparse_product(
    terms: Sequence[tuple[float, int, int, int, int]], overwrite: bool = False
) -> Any:
    """Return an unrolled sparse product `add_product(out, index, x, index, y, index, z, index)`.

    A term (c, k, p, q, r) adds c x[p] y[q] z[r] to out[k]. Row p of x is the vector at the flat
    `index` of the array x[p]; row -1 of an operand is 1. Rows are written in order, so a term may
    use an earlier row of `out`. With `overwrite`, the sums start from zero. Arrays are all float32
    or all float64.
    """
    grouped_terms: dict[int, dict[int, list[tuple[float, int, int]]]] = {}
    for coefficient, k, p, q, r in terms:
        if k >= 0:
            grouped_terms.setdefault(k, {}).setdefault(r, []).append((coefficient, p, q))

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        floats = ir.VectorType(context.get_value_type(signature.args[0].dtype), LANES)

        def get_row_pointer(operand: int, row: int) -> Any:
            value, flat_index = arguments[2 * operand : 2 * operand + 2]
            array = context.make_array(signature.args[2 * operand])(context, builder, value)
            row_bytes = builder.extract_value(array.strides, 0)
            start = builder.gep(array.data, [flat_index])
            offset = builder.mul(row_bytes, flat_index.type(row))
            return cgutils.pointer_add(builder, start, offset, floats.as_pointer())

        @cache
        def load_row(operand: int, row: int) -> Any:
            if row < 0:
                return floats([1.0] * LANES)
            return builder.load(get_row_pointer(operand, row), align=4)

        def add_product(total: Any, a: Any, b: Any) -> Any:
            return builder.fadd(total, builder.fmul(a, b, flags=_FMA_FLAGS), flags=_FMA_FLAGS)

        zero = floats([-0.0] * LANES)
        for k, terms_by_z_row in grouped_terms.items():
            result = zero if overwrite else load_row(0, k)
            for r, products in terms_by_z_row.items():
                inner = zero
                for coefficient, p, q in products:
                    pair = builder.fmul(load_row(1, p), load_row(2, q), flags=_FMA_FLAGS)
                    inner = add_product(inner, floats([coefficient] * LANES), pair)
                result = add_product(result, inner, load_row(3, r))
            builder.store(result, get_row_pointer(0, k), align=4)

    index = types.intp
    return intrinsic(
        lambda typing, out, o, x, i, y, j, z, k: (
            types.void(out, index, x, index, y, index, z, index),
            generate_code,
        )
    )
