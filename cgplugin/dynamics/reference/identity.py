"""The identity of a reference job, which decides whether stored results may be resumed."""

import hashlib
import json
import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from cgplugin.chemistry.structure import Structure
from cgplugin.errors import InputError
from cgplugin.io.pdb import list_atom_records, read_fixed_width_text
from cgplugin.numerics import cells
from cgplugin.numerics.geometry import compute_dihedrals
from cgplugin.numerics.graphs import build_adjacency_lists

_PDB_TOLERANCE = 1e-3  # Å; the format has three decimals
_VERSION_ATTRIBUTE = re.compile(r'(?<=openmmVersion=")[^"]*')


def compute_text_digest(text: str) -> str:
    """Return the SHA-256 of `text` in UTF-8."""
    return hashlib.sha256(text.encode()).hexdigest()


def compute_input_digests(structure: Structure, calculator_files: Sequence[Path]) -> dict[str, str]:
    """Return the SHA-256 of each input that the serialized System does not contain."""
    inputs = {
        "topology": structure.molecule.without_annotations().to_manifest(),
        "start_geometry": np.asarray(structure.positions, float).tolist(),
        "cell": None if structure.cell is None else np.asarray(structure.cell, float).tolist(),
        "calculator_file": [_compute_file_digest(path) for path in calculator_files],
    }
    return {name: compute_text_digest(json.dumps(value)) for name, value in inputs.items()}


def compute_system_digest(system_xml: str, version: str = "") -> str:
    """Return the SHA-256 of `system_xml`, with `version` in place of the release that wrote it."""
    return compute_text_digest(_VERSION_ATTRIBUTE.sub(version, system_xml, count=1))


def matches_system_digest(digest: str, system_xml: str) -> bool:
    """Return whether `digest` is that of `system_xml`, whichever OpenMM serialized it.

    In a job that stores no input digests, the digest includes the version of OpenMM 8.5 or later.
    """
    releases = (
        f"8.{minor}{patch}" for minor, patch in product(range(5, 9), ("", ".1", ".2", ".3"))
    )
    versions = ("", *_VERSION_ATTRIBUTE.findall(system_xml), *releases)
    return any(digest == compute_system_digest(system_xml, version) for version in versions)


def check_stored_structure(directory: Path, structure: Structure, frame: np.ndarray) -> None:
    """Raise if a job that stores no input digests did not start from `structure`.

    A finished job has its start geometry in topology.pdb. An unfinished one has only frames, such
    as `frame` (N, 3), which retain the stereochemistry of the start.
    """
    if (path := directory / "topology.pdb").is_file():
        matches, quantity = _is_same_geometry(path, structure), "start geometry"
    else:
        matches, quantity = _is_same_stereoisomer(structure, frame), "stereoisomer"
    if not matches:
        raise InputError(
            f"{directory} was started with another {quantity}; resume with the same structure, "
            "or choose another output directory"
        )


def _compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_same_geometry(path: Path, structure: Structure) -> bool:
    """Read the coordinates directly: OpenMM drops atoms whose name repeats within a residue."""
    records = list_atom_records(read_fixed_width_text(path))
    positions = np.array([[line[i : i + 8] for i in (30, 38, 46)] for line in records], float)
    return positions.shape == structure.positions.shape and np.allclose(
        positions, structure.positions, rtol=0, atol=_PDB_TOLERANCE
    )


def _is_same_stereoisomer(structure: Structure, frame: np.ndarray) -> bool:
    """Compare the chirality of tetrahedral centers, and cis or trans at planar bonds."""
    molecule = structure.molecule
    if frame.shape != structure.positions.shape:
        return False
    neighbors = build_adjacency_lists(len(molecule), molecule.bonds)
    heavy = [[atom for atom in row if molecule.numbers[atom] > 1] for row in neighbors]
    centers = [
        (center, *heavy[center][:3])
        for center, row in enumerate(neighbors)
        if len(row) == 4 and len(heavy[center]) >= 3 and molecule.numbers[center] in (6, 7, 15, 16)
    ]
    planar_torsions = [
        (min(set(heavy[j]) - {k}), j, k, min(set(heavy[k]) - {j}))
        for j, k in molecule.bonds
        if molecule.is_planar(j) and molecule.is_planar(k) and min(len(heavy[j]), len(heavy[k])) > 1
    ]
    geometries = np.array([structure.positions, frame])
    corners = geometries[:, np.array(centers, int).reshape(-1, 4)]
    volumes = np.linalg.det(
        cells.apply_minimum_image(corners[:, :, 1:] - corners[:, :, :1], structure.cell)
    )
    cosines = np.cos(compute_dihedrals(geometries, np.array(planar_torsions, int).reshape(-1, 4)))
    return bool((volumes.prod(0) >= 0).all() and (cosines.prod(0) > -0.5).all())


def has_input_digests(settings: dict[str, Any]) -> bool:
    """Return whether `settings` has the keys of `compute_input_digests`, which are optional."""
    return "start_geometry" in settings
