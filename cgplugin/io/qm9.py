"""QM9's geometries and internal energies, from the `qm9pack` package."""

import csv
import json
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers

from cgplugin.errors import InputError
from cgplugin.units import HARTREE


def read_qm9() -> tuple[list[np.ndarray], list[np.ndarray], np.ndarray]:
    """Return the atomic numbers, the positions in Å and U0 in eV of every molecule."""
    _, numbers, positions, energies = zip(*_iterate_rows(), strict=True)
    return list(numbers), list(positions), np.array(energies)


def qm9_molecules() -> tuple[int, Iterator[Atoms]]:
    """Return the number of molecules, and each with its name and U0 (eV) as energy in `info`."""
    rows = list(_iterate_rows())
    return len(rows), (Atoms(z, x, info={"name": name, "energy": u}) for name, z, x, u in rows)


def _iterate_rows() -> Iterator[tuple[str, np.ndarray, np.ndarray, float]]:
    package = find_spec("qm9pack")
    if package is None or package.origin is None:
        raise InputError("QM9 is not installed; run: pip install qm9pack")
    for path in sorted(Path(package.origin).parent.glob("data/qm9_part*.csv")):
        with path.open(newline="", encoding="utf-8") as file:
            for row in csv.DictReader(file):
                symbols = json.loads(row["Elements"].replace("'", '"'))
                coordinates = row["XYZ_Ang"].replace("[", "").replace("]", "").split(",")
                yield (
                    row["XYZ_file"].removesuffix(".xyz"),
                    np.array([atomic_numbers[symbol] for symbol in symbols]),
                    np.array(coordinates, dtype=float).reshape(-1, 3),
                    float(row["InternalEnergy_0K_au"]) * HARTREE,
                )
