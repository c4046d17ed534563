"""Readers of GROMACS's TRR and XTC files and of DCD files, through MDAnalysis."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from cgplugin.io.formats.blocks import FrameBlock, TruncatedError, batch_frames
from cgplugin.numerics import cells
from cgplugin.units import KJ_PER_MOL, NANOMETER


def import_mdanalysis() -> ModuleType:
    """Import MDAnalysis without letting it change the process's warning filters."""
    with warnings.catch_warnings(action="ignore"):
        import MDAnalysis

    return MDAnalysis


def read_gromacs(path: Path) -> Iterator[FrameBlock]:
    """Yield the frames of a TRR or XTC file in Å and eV."""
    # The low-level classes are used because the readers write hidden offset files beside the data.
    xdr = import_mdanalysis().lib.formats.libmdaxdr
    with (xdr.TRRFile if path.suffix.lower() == ".trr" else xdr.XTCFile)(str(path)) as file:
        yield from batch_frames(_iterate_xdr(file, path.stat().st_size), (NANOMETER, KJ_PER_MOL))


def _iterate_xdr(file: Any, file_size: int) -> Iterator[FrameBlock]:
    offset = 0
    while offset < file_size:
        try:
            frame = file.read()
        except (OSError, StopIteration):
            if len(file.offsets) and offset < file.offsets[-1]:
                raise
            raise TruncatedError from None
        offset = file._bytes_tell()
        if getattr(frame, "hasx", True):
            forces = frame.f if getattr(frame, "hasf", False) else None
            cell = frame.box if frame.box.any() else None
            yield FrameBlock(frame.x, forces, cell, fraction_read=offset / file_size)


def read_dcd(path: Path) -> Iterator[FrameBlock]:
    """Yield the positions and cells of a DCD file in Å."""
    with warnings.catch_warnings(action="ignore"):  # a deprecation that copying makes irrelevant
        reader = import_mdanalysis().coordinates.DCD.DCDReader(str(path))
    with reader:
        yield from batch_frames(_iterate_dcd(reader, path.stat().st_size), (1.0, 1.0))


def _iterate_dcd(reader: Any, file_size: int) -> Iterator[FrameBlock]:
    for step in reader:
        cell = None if step.dimensions is None else build_optional_cell(step.dimensions)
        fraction_read = (step.frame + 1) / len(reader)
        yield FrameBlock(step.positions.copy(), cells=cell, fraction_read=fraction_read)
    file = reader._file
    if (file_size - file._header_size - file._firstframesize) % file._framesize:
        raise TruncatedError


def build_optional_cell(parameters: np.ndarray) -> np.ndarray | None:
    """Return the cell (3, 3) of three lengths and angles, or None for a placeholder of 0 or 1."""
    return cells.build_cell(parameters) if min(parameters[:3]) > 1 else None
