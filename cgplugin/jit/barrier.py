"""A spin barrier that synchronizes threads inside a kernel."""

import os
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from cgplugin.jit.compiler import kernel

_MAX_SPIN_COUNT = 300  # after this many polls, a waiting thread yields its core
_yield_core = types.ExternalFunction(
    "SwitchToThread" if os.name == "nt" else "sched_yield", types.intc()
)


def create_barrier(thread_count: int) -> np.ndarray:
    """Return one cache line per thread for its arrival count, and a last one for the abort flag."""
    return np.zeros((thread_count + 1, 16), np.int64)


def abort_barrier(barrier: np.ndarray) -> None:
    """Release all current and future waiters, so that a failed thread cannot cause a deadlock."""
    barrier[-1, 0] = 1


@intrinsic
def _load_acquire(typing: Any, cache_line: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(cache_line)(context, builder, arguments[0]).data
        return builder.load_atomic(data, "acquire", 8)

    return types.int64(cache_line), generate_code


@intrinsic
def _store_release(typing: Any, cache_line: Any, value: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(cache_line)(context, builder, arguments[0]).data
        builder.store_atomic(arguments[1], data, "release", 8)

    return types.void(cache_line, types.int64), generate_code


@kernel
def wait_at_barrier(barrier: np.ndarray, thread_index: int) -> None:
    """Return when every thread has arrived. Their earlier writes are then visible."""
    if len(barrier) == 2:  # a single thread
        return
    arrival_count, spin_count = barrier[thread_index, 0] + 1, 0
    _store_release(barrier[thread_index], arrival_count)
    for other in range(len(barrier) - 1):
        while _load_acquire(barrier[other]) < arrival_count and not _load_acquire(barrier[-1]):
            spin_count += 1
            if spin_count > _MAX_SPIN_COUNT:
                _yield_core()
