"""Readers of cgplugin's label files, and lazy readers of the SPICE, QMDFAM and ANI-1x data sets."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from ase.data import atomic_numbers
from rdkit import Chem

from cgplugin.chemistry.inputs import parse_smiles
from cgplugin.chemistry.structure import Structure, assemble_structure, format_hill_formula
from cgplugin.errors import InputError
from cgplugin.multipoles import tensors
from cgplugin.multipoles.labels.records import (
    SPLITS,
    ConformerRecord,
    LabeledConformer,
    read_labels,
    to_records,
)
from cgplugin.runtime.files import PathLike
from cgplugin.runtime.progress import Progress, ignore_progress
from cgplugin.units import BOHR, HARTREE

_SPICE_KEYS = [f"mbis_{order}s" for order in tensors.ORDERS]
_ANI_KEYS = [f"wb97x_tz.{key}" for key in _SPICE_KEYS]
_QMDFAM_KEYS = ["monopoles", "dipoles", "quadrupoles", "octupoles"]
# ANI-1x stores the norms of spherical moments. These are their ratios to Frobenius norms.
_SPHERICAL_NORM_FACTORS = np.sqrt([1, 1, 3 / 2, 5 / 2])

_GroupIndex = tuple[np.ndarray, Sequence[int], str]  # atomic numbers, conformer indices, split


class _Layout(NamedTuple):
    """The schema of one published data set, in which each HDF5 group is a molecule."""

    marker_key: str  # a key that identifies the layout
    index_group: Callable[[h5py.Group], _GroupIndex]
    read_conformer: Callable[[h5py.Group, int], LabeledConformer]


class _PicklableFile(h5py.File):
    def __reduce__(self) -> tuple:
        return _open_hdf5, (Path(self.filename).absolute(),)  # each rank opens the file again


def read_label_sets(
    paths: Sequence[PathLike], esp: PathLike | None = None, progress: Progress = ignore_progress
) -> list[ConformerRecord]:
    """Return a record for each labeled conformer. `esp` is QMDFAM's file of potentials."""
    esp_file = None if esp is None else _open_hdf5(Path(esp))
    records: list[ConformerRecord] = []
    for path in map(Path, paths):
        if path.is_file() and path.suffix != ".safetensors":
            file_records = list(_index_file(path, esp_file, progress))
        else:
            file_records = to_records(read_labels(path))
        if not file_records:
            raise InputError(f"{path} contains no MBIS labels; expected at least one conformer")
        records += file_records
    return records


def _open_hdf5(path: Path) -> h5py.File:
    try:
        return _PicklableFile(path, "r")
    except OSError as error:
        if h5py.is_hdf5(path) or not path.is_file():
            raise InputError(f"{path} is missing or damaged; copy it again") from error
        raise InputError(
            f"{path} is not HDF5; expected a SPICE, QMDFAM or ANI-1x file, or a .safetensors file "
            "from `cgplugin label`"
        ) from error


def _index_file(
    path: Path, esp_file: h5py.File | None, progress: Progress
) -> Iterator[ConformerRecord]:
    file = _open_hdf5(path)
    task, group_count = f"Indexing {path.name}", len(file)
    for completed_count, name in enumerate(file, 1):
        group = file[name]
        keys = set(group) if isinstance(group, h5py.Group) else set()
        layout = next((layout for layout in _LAYOUTS if layout.marker_key in keys), None)
        if layout is None:
            raise InputError(f"{path} has {name!r} in a layout other than SPICE, QMDFAM or ANI-1x")
        try:
            numbers, indices, split = layout.index_group(group)
        except (KeyError, ValueError) as error:
            raise InputError(f"{path}: {name} is incomplete ({error})") from error
        formula = format_hill_formula(numbers)
        for index in indices:
            read = partial(_read_conformer, file, name, index, layout, esp_file)
            yield ConformerRecord(formula, split, False, read)
        progress(task, completed_count, group_count)


def _read_conformer(
    file: h5py.File, name: str, index: int, layout: _Layout, esp_file: h5py.File | None
) -> LabeledConformer:
    try:
        conformer = layout.read_conformer(file[name], index)
        if esp_file is None or name not in esp_file:
            return conformer
        points, potential = (esp_file[name][key][()] for key in ("vdw_surface", "esp"))
        esp = np.column_stack([points.reshape(-1, 3), HARTREE * potential.ravel()])
        return replace(conformer, esp=esp)
    except (KeyError, ValueError) as error:
        message = f"{Path(file.filename).name}: {name}, conformer {index}: {error}"
        raise InputError(message) from error


def _has_values(group: h5py.Group, key: str) -> bool:
    return key in group and bool(group[key].size)


def _read_string(dataset: h5py.Dataset) -> str:
    return np.ravel(dataset.asstr()[()])[0]


def _index_finite_charges(charges_key: str, group: h5py.Group) -> _GroupIndex:
    charges = group[charges_key][()] if _has_values(group, charges_key) else np.empty((0, 1))
    is_finite = np.isfinite(charges).all(axis=tuple(range(1, charges.ndim)))
    return group["atomic_numbers"][()], np.flatnonzero(is_finite).tolist(), ""


def _read_moments(
    group: h5py.Group, keys: Sequence[str], read_order: Callable, atom_count: int
) -> np.ndarray:
    """Return packed traceless moments from `read_order(dataset, order)`, and NaN where absent."""
    rows = np.full((atom_count, tensors.WIDTH), np.nan, np.float32)
    for order, key in enumerate(keys):
        if _has_values(group, key):
            moments = tensors.detrace(read_order(group[key], order))
            rows[:, tensors.COLUMNS[order]] = tensors.pack(moments)
    return rows


def _read_spice(group: h5py.Group, index: int) -> LabeledConformer:
    numbers, smiles = group["atomic_numbers"][()], _read_string(group["smiles"])
    molecule = parse_smiles(smiles)
    atom_order = np.argsort([atom.GetAtomMapNum() for atom in molecule.GetAtoms()])
    molecule = Chem.RenumberAtoms(molecule, atom_order.tolist())
    if [atom.GetAtomicNum() for atom in molecule.GetAtoms()] != numbers.tolist():
        raise InputError(f"the atom map of the SMILES {smiles} does not match atomic_numbers")
    structure = assemble_structure(
        group.name[1:],
        numbers,
        group["conformations"][index] * BOHR,
        atom_charges=np.array([atom.GetFormalCharge() for atom in molecule.GetAtoms()]),
        bonds=np.array(np.nonzero(np.triu(Chem.GetAdjacencyMatrix(molecule)))),
    )

    def read_order(dataset: h5py.Dataset, order: int) -> np.ndarray:
        return dataset[index].reshape((len(numbers),) + (3,) * order) * BOHR**order

    rows = _read_moments(group, _SPICE_KEYS, read_order, len(numbers))
    return LabeledConformer(replace(structure, lewis=molecule), rows, smiles=smiles)


def _read_ani(group: h5py.Group, index: int) -> LabeledConformer:
    structure = _assemble_neutral(group, group["atomic_numbers"][()], group["coordinates"][index])
    rows = _read_moments(group, _ANI_KEYS[:1], lambda dataset, _: dataset[index], len(structure))
    norms = np.full((len(structure), 3), np.nan)
    for order, key in enumerate(_ANI_KEYS[1:], 1):
        if _has_values(group, key):
            norms[:, order - 1] = group[key][index] * BOHR**order / _SPHERICAL_NORM_FACTORS[order]
    return LabeledConformer(structure, rows, norms=norms)


def _read_qmdfam_numbers(group: h5py.Group) -> np.ndarray:
    symbols: Any = np.ravel(group["elements"].asstr()[()]) if _has_values(group, "elements") else []
    return np.array([atomic_numbers[symbol.strip().capitalize()] for symbol in symbols], int)


def _index_qmdfam(group: h5py.Group) -> _GroupIndex:
    split = _read_string(group["set"]).removesuffix("_gdb") if _has_values(group, "set") else ""
    is_complete = all(_has_values(group, key) for key in ("elements", "coordinates", "monopoles"))
    return _read_qmdfam_numbers(group), [0] if is_complete else [], split if split in SPLITS else ""


def _read_qmdfam(group: h5py.Group, _: int) -> LabeledConformer:
    structure = _assemble_neutral(group, _read_qmdfam_numbers(group), group["coordinates"][()])

    def read_order(dataset: h5py.Dataset, order: int) -> np.ndarray:
        return tensors.unpack(dataset[()].reshape(len(structure), -1), order)

    rows = _read_moments(group, _QMDFAM_KEYS, read_order, len(structure))
    return LabeledConformer(structure, rows)


def _assemble_neutral(group: h5py.Group, numbers: np.ndarray, positions: np.ndarray) -> Structure:
    return assemble_structure(group.name[1:], numbers, positions.reshape(-1, 3), charge=0)


_LAYOUTS = (
    _Layout("conformations", partial(_index_finite_charges, _SPICE_KEYS[0]), _read_spice),
    _Layout("elements", _index_qmdfam, _read_qmdfam),
    _Layout("coordinates", partial(_index_finite_charges, _ANI_KEYS[0]), _read_ani),
)
