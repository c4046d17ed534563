"""Conformers with reference multipoles, their splits, and the format of cgplugin's label files."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from cgplugin import modelfile
from cgplugin.chemistry.inputs import check_elements
from cgplugin.chemistry.structure import Structure, format_hill_formula
from cgplugin.errors import InputError
from cgplugin.runtime.files import PathLike

KIND = "set of multipole labels"
SPLITS = ("train", "validation", "test")


@dataclass(frozen=True, eq=False)
class LabeledConformer:
    """A structure with its reference values. NaN marks a missing label."""

    structure: Structure
    moments: np.ndarray  # (N, 20), the packed traceless moments in e·Åⁿ
    esp: np.ndarray = field(default_factory=lambda: np.empty((0, 4)))  # x, y, z in Å, and volts
    norms: np.ndarray | None = None  # (N, 3), the Frobenius norms of orders 1 to 3, from ANI-1x
    smiles: str = ""
    model_labeled: bool = False  # whether another model, and not DFT, produced the labels


class ConformerRecord(NamedTuple):
    """A reference to a labeled conformer, which stays on disk until `read` is called."""

    formula: str
    split: str  # one of `SPLITS` if the source file assigns it, or else empty
    model_labeled: bool
    read: Callable[[], LabeledConformer]


def to_records(conformers: Iterable[LabeledConformer]) -> list[ConformerRecord]:
    """Return a record for each of the `conformers`, with no split."""

    def to_record(conformer: LabeledConformer) -> ConformerRecord:
        formula = format_hill_formula(conformer.structure.numbers)
        return ConformerRecord(formula, "", conformer.model_labeled, lambda: conformer)

    return list(map(to_record, conformers))


def split_records(
    records: Sequence[ConformerRecord], fraction: float = 0.1, seed: int = 0
) -> dict[str, list[ConformerRecord]]:
    """Return the records of "train", "validation" and "test". A published split is kept.

    Of the other formulas, `fraction` goes to validation and as many go to the test set, so that no
    conformer or isomer of their molecules is trained on.
    """
    splits = {record.formula: record.split for record in records if record.split}
    splits |= {record.formula: "test" for record in records if record.split == "test"}
    unassigned = [formula for formula in _shuffle_formulas(records, seed) if formula not in splits]
    count = max(1, round(fraction * len(unassigned)))
    splits |= dict(zip(unassigned[1:], ["validation"] * count + ["test"] * count, strict=False))
    return {
        name: [r for r in records if name == (r.split or splits.get(r.formula, "train"))]
        for name in SPLITS
    }


def subsample_formulas(
    records: Sequence[ConformerRecord], fraction: float, seed: int
) -> list[ConformerRecord]:
    """Return the records of a random `fraction` of the formulas. Samples of one seed are nested."""
    formulas = _shuffle_formulas(records, seed)
    selected = set(formulas[: max(1, round(fraction * len(formulas)))])
    return [record for record in records if record.formula in selected]


def _shuffle_formulas(records: Sequence[ConformerRecord], seed: int) -> list[str]:
    formulas = {record.formula for record in records}
    return sorted(formulas, key=lambda text: hashlib.sha256(f"{seed} {text}".encode()).digest())


class LabelReader:
    """Reads records, and keeps the reason for each that it skips in `skipped`.

    Published data sets contain radicals, broken bonds and atomic numbers outside `elements`.
    """

    def __init__(self, elements: Collection[int]) -> None:
        self.elements = elements
        self.skipped: dict[ConformerRecord, str] = {}

    def read(self, records: Iterable[ConformerRecord]) -> list[LabeledConformer]:
        """Return the usable conformers of `records`."""
        conformers = []
        for record in records:
            try:
                conformer = record.read()
                check_elements(conformer.structure.numbers, self.elements)
                conformers.append(conformer)
            except InputError as error:
                self.skipped[record] = str(error)
        return conformers

    def read_sample(
        self, records: Sequence[ConformerRecord], max_count: int
    ) -> list[LabeledConformer]:
        """Return a reproducible random sample. Raise `InputError` if it would be empty."""
        indices = np.random.default_rng(0).permutation(len(records))[:max_count]
        if conformers := self.read(records[index] for index in np.sort(indices)):
            return conformers
        reason = next(reversed(self.skipped.values()), "there are no records")
        raise InputError(f"the data must contain a usable conformer; {reason}")


def hash_geometry(structure: Structure) -> str:
    """Return the SHA-256 of the atomic numbers, the positions and the fragment charges."""
    arrays = (structure.numbers, structure.positions, structure.fragment_charges)
    return hashlib.sha256(repr([array.tolist() for array in arrays]).encode()).hexdigest()


def read_labels(path: PathLike) -> list[LabeledConformer]:
    """Return the conformers of a file from `cgplugin label`."""
    return from_stored(modelfile.read_contents(path, KIND))


def to_stored(
    conformers: Sequence[LabeledConformer], provenance: dict[str, Any]
) -> modelfile.FileContents:
    """Return the contents of a label file. It stores neither norms nor bond orders."""
    rows = [_to_arrays(conformer) for conformer in conformers]
    arrays = {key: np.concatenate([row[key] for row in rows]) for key in rows[0]}
    lengths = {key: np.array([len(row[key]) for row in rows], np.int32) for key in rows[0]}
    molecules = [
        {"name": c.structure.name, "smiles": c.smiles, "model_labelled": c.model_labeled}
        for c in conformers
    ]
    manifest = {"molecules": molecules, "provenance": provenance}
    return modelfile.FileContents(KIND, manifest, arrays | modelfile.add_prefix("lengths", lengths))


def from_stored(contents: modelfile.FileContents) -> list[LabeledConformer]:
    """Return the conformers that `to_stored` stored."""
    columns = {
        key: np.split(contents.arrays[key], np.cumsum(lengths)[:-1])
        for key, lengths in contents.get_section("lengths").items()
    }
    return [
        _from_arrays({key: column[index] for key, column in columns.items()}, molecule)
        for index, molecule in enumerate(contents.manifest["molecules"])
    ]


def _to_arrays(conformer: LabeledConformer) -> dict[str, np.ndarray]:
    structure = conformer.structure
    return {
        "numbers": structure.numbers.astype(np.uint8),
        "positions": structure.positions,
        "bonds": structure.bonds.T.astype(np.int32),
        "fragments": structure.fragments.astype(np.int32),
        "fragment_charges": structure.fragment_charges.astype(np.int8),
        "moments": conformer.moments.astype(np.float32),
        "esp": conformer.esp.astype(np.float32),
    }


def _from_arrays(arrays: dict[str, np.ndarray], molecule: dict[str, Any]) -> LabeledConformer:
    structure = Structure(
        molecule["name"],
        arrays["numbers"].astype(int),
        arrays["positions"],
        arrays["bonds"].T.astype(int),
        arrays["fragments"].astype(int),
        arrays["fragment_charges"].astype(int),
    )
    smiles, model_labeled = molecule["smiles"], molecule["model_labelled"]
    return LabeledConformer(
        structure, arrays["moments"], arrays["esp"], smiles=smiles, model_labeled=model_labeled
    )
