"""Compile every kernel that a Langevin step launches for sm_90, without a GPU.

It prints each kernel's name and shared memory, and fails if a kernel contains an atomic operation.
"""

import re
from dataclasses import replace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

import cgplugin
from cgplugin.cg.screening import ScreenedCoulomb
from cgplugin.engine.gpu import neighbors
from cgplugin.engine.gpu.backend import TritonBackend


def compile_launch(kernel, *arguments, grid, warmup, num_warps=4, **constants):
    """Replace `JITFunction.run`: compile the kernel for these arguments, and do not launch it."""
    signature = dict(zip(kernel.arg_names, map(mangle_type, arguments), strict=False))
    alignments = {
        (index,): [["tt.divisibility", 16]]
        for index, argument in enumerate(arguments)
        if isinstance(argument, torch.Tensor)
    }
    signature |= {name: "constexpr" for name in kernel.arg_names if name in constants}
    source = ASTSource(kernel, signature, constants, alignments)
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": num_warps})
    if re.search(r"\s(atom|red)\.", compiled.asm["ptx"]):
        raise RuntimeError(f"{kernel.__name__} contains an atomic operation")
    print(kernel.__name__, compiled.metadata.shared)  # noqa: T201
    return compiled


def compile_step(force_field):
    with TritonBackend(force_field, torch.device("cpu"))._use_workspace(2) as workspace:
        workspace.set_cells(None if force_field.cell is None else np.array([force_field.cell] * 2))
        workspace.advance_step()


if __name__ == "__main__":
    JITFunction.run = compile_launch
    neighbors.MIN_CELL_LIST_BEAD_COUNT = 0
    charges = ScreenedCoulomb(np.linspace(-1, 1, 8), 10, 0.1)
    compile_step(replace(cgplugin.load("alanine-dipeptide"), electrostatics=charges))
    compile_step(cgplugin.load("water"))
