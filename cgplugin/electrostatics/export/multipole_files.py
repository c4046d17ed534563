"""Predicted multipoles as JSON, extended XYZ, or a Gaussian cube of their potential."""

import json

import numpy as np
from ase.data import chemical_symbols

from cgplugin.chemistry.parsers import ASE_JSON_PREFIX
from cgplugin.errors import InputError
from cgplugin.multipoles import tensors
from cgplugin.multipoles.model import Prediction
from cgplugin.units import BOHR, HARTREE

_CUBE_SPACING, _CUBE_MARGIN = 0.3, 4.5  # Å
_TARGET_CUBE_POINTS = 2_000_000  # a large molecule gets a coarser grid
_CUBE_COMMENT = "Electrostatic potential in hartree/e; valid only outside the van der Waals surface"
_MAX_CUBE_SPACING = 3.0  # Å
_MAX_CUBE_PAIRS, _SECONDS_PER_PAIR = 1e11, 5e-9  # pairs of a grid point and an atom
_MIN_NUCLEUS_DISTANCE = 0.01  # Å; the potential is singular at a nucleus


def format_json_entry(prediction: Prediction, record: int) -> str:
    """Return one molecule as a JSON object, in e and Å. `record` is its number in the input."""
    structure, center = prediction.structure, prediction.structure.center_of_mass
    content = {
        "name": structure.name,
        "record": record,
        "charge": structure.charge,
        "notes": structure.notes,
        "symbols": [chemical_symbols[number] for number in structure.numbers],
        "positions": prediction.positions.round(8).tolist(),
        "charges": prediction.charges.round(12).tolist(),
        **{f"{tensors.ORDERS[n]}s": prediction.by_order[n].round(8).tolist() for n in (1, 2, 3)},
        "origin": center.round(8).tolist(),
        **{
            f"molecular_{tensors.ORDERS[n]}": prediction.molecular_moment(n, center)
            .round(8)
            .tolist()
            for n in (1, 2, 3)
        },
    }
    return json.dumps(content, separators=(",", ":"))


def format_extended_xyz(prediction: Prediction, record: int) -> str:
    """Return one molecule as an extended XYZ frame, in e and Å.

    The charges are also written as initial charges, which specify each fragment's total charge.
    """
    structure = prediction.structure
    columns = "initial_charges:R:1:charges:R:1:dipoles:R:3:quadrupoles:R:6:octupoles:R:10"
    dipole = " ".join(f"{value:.8f}" for value in prediction.molecular_moment(1))
    comment = (
        f"Properties=species:S:1:pos:R:3:{columns} {_format_text_field('name', structure.name)}"
        f'record={record} total_charge={structure.charge} dipole="{dipole}" '
        f'{_format_text_field("notes", "; ".join(structure.notes))}pbc="F F F"'
    )
    rows = np.column_stack([prediction.positions, prediction.charges, prediction.packed()]).tolist()
    line = "%-2s" + " %12.8f" * 3 + " %13.10f" * 2 + " %11.8f" * (tensors.WIDTH - 1) + "\n"
    symbols = (chemical_symbols[number] for number in structure.numbers)
    body = "".join(line % (symbol, *row) for symbol, row in zip(symbols, rows, strict=True))
    return f"{len(structure)}\n{comment}\n{body}"


def _format_text_field(key: str, text: str) -> str:
    """Return `key="text" ` so that ASE reads the same string, or nothing if `text` is blank."""
    from ase.io.extxyz import key_val_str_to_dict  # slow to import, and only this format needs it

    if not (text := " ".join(text.split())):
        return ""  # after an empty value, ASE takes the next field for the value
    quoted = json.dumps(text, ensure_ascii=False)
    parsed = None if text.startswith(ASE_JSON_PREFIX) else key_val_str_to_dict(f"k={quoted}")["k"]
    if not (isinstance(parsed, str) and parsed == text):  # such as 0042, 1e5 and T
        quoted = json.dumps(ASE_JSON_PREFIX + json.dumps(text))
    return f"{key}={quoted} "


def _check_cube_size(atom_count: int, point_count: float, spacing: float, length: float) -> None:
    if spacing > _MAX_CUBE_SPACING or point_count > 2 * _TARGET_CUBE_POINTS:
        raise InputError(
            f"the atoms span {length:,.0f} Å, so a cube would have {point_count:,.0f} points at a "
            f"spacing of {spacing:.1f} Å; the limits are {2 * _TARGET_CUBE_POINTS:,} points and "
            f"{_MAX_CUBE_SPACING} Å, so write one cube per molecule"
        )
    if atom_count * point_count > _MAX_CUBE_PAIRS:
        raise InputError(
            f"a cube of {point_count:,.0f} points around {atom_count:,} atoms would take about "
            f"{atom_count * point_count * _SECONDS_PER_PAIR / 60:,.0f} minutes; the limit is "
            f"{_MAX_CUBE_PAIRS / point_count:,.0f} atoms, so write .json or .extxyz"
        )


def format_cube(prediction: Prediction) -> str:
    """Return a Gaussian cube file of the electrostatic potential, in atomic units."""
    origin = prediction.positions.min(axis=0) - _CUBE_MARGIN
    extent = np.ptp(prediction.positions, axis=0) + 2 * _CUBE_MARGIN
    spacing = max(_CUBE_SPACING, (extent.prod() / _TARGET_CUBE_POINTS) ** (1 / 3))
    shape = np.ceil(extent / spacing).astype(int) + 1
    _check_cube_size(len(prediction.positions), shape.prod(dtype=float), spacing, extent.max())
    points = origin + spacing * np.moveaxis(np.indices(shape), 0, -1)
    for nucleus in prediction.positions:
        point = points[tuple(np.rint((nucleus - origin) / spacing).astype(int))]
        if np.linalg.norm(point - nucleus) < _MIN_NUCLEUS_DISTANCE:
            point += _MIN_NUCLEUS_DISTANCE
    values = prediction.potential(points) / HARTREE

    def format_row(first: int, *numbers: float) -> str:
        return f"{first:5d}" + "".join(f" {number:11.6f}" for number in numbers)

    numbers = prediction.structure.numbers
    header = [
        f"cgplugin: {' '.join(prediction.structure.name.split())}",
        "; ".join([_CUBE_COMMENT, *prediction.structure.notes]),
        format_row(len(numbers), *origin / BOHR),
        *(
            format_row(count, *axis)
            for count, axis in zip(shape, np.eye(3) * spacing / BOHR, strict=True)
        ),
        *(
            format_row(z, z, *position)
            for z, position in zip(numbers, prediction.positions / BOHR, strict=True)
        ),
    ]
    line_count, remainder = divmod(int(shape[2]), 6)
    column = (" %12.5E" * 6 + "\n") * line_count + (" %12.5E" * remainder + "\n") * (remainder > 0)
    return "\n".join([*header, column * int(shape[0] * shape[1]) % tuple(values.ravel().tolist())])


_JSON_HEADER = json.dumps(
    {
        "format": 1,
        "convention": "traceless Cartesian moments with no prefactor, in e and angstrom",
        "molecules": [],
    }
).removesuffix("]}")
JSON_DELIMITERS = _JSON_HEADER + "\n", ",\n", "\n]}\n"  # before, between and after the entries
