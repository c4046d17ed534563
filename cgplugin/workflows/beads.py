"""Choice of the mapping by scheme, file or MoINN model, once for each molecular species."""

import os
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Union

import numpy as np

from cgplugin import modelfile
from cgplugin.cg.mapping import Mapping, format_bead_formula
from cgplugin.errors import InputError
from cgplugin.io.beads import read_beads
from cgplugin.moinn import moieties
from cgplugin.molecule import Molecule
from cgplugin.numerics.graphs import find_components, group_indices_by_label
from cgplugin.runtime.files import PathLike

if TYPE_CHECKING:
    from cgplugin.moinn.model import MoINN

MappingChoice = Union[PathLike, "MoINN"]
MAPPING_SCHEMES = ("moinn", "atoms", "heavy", "residue", "ca", "molecule")
_BUNDLED_MOINN_MODELS = ("moinn", "moinn-qm9", "moinn-qm9-end-to-end")
_MAX_SAMPLE_FRAMES = 200  # over which MoINN's assignments and the charges are averaged
_MAX_SAMPLE_ATOMS = 40_000  # summed over MoINN's frames
_MAX_CHARGED_BEADS = 2_000
# For one molecule: the atom indices of each bead, and a label that equal beads have in common.
type _LabeledGroups = tuple[Sequence[Sequence[int]], Sequence[Hashable]]


class _MoinnChoice(NamedTuple):
    model: MappingChoice
    bead_size: int | None  # the maximum number of heavy atoms per bead


def _parse_moinn_choice(beads: MappingChoice) -> _MoinnChoice | None:
    if not isinstance(beads, str | os.PathLike):
        return _MoinnChoice(beads, None)
    name, _, size = str(beads).rpartition(":")
    name, size = (name, size) if name and size.isdecimal() else (str(beads), "")
    if name.endswith(".safetensors") or (isinstance(beads, str) and name in _BUNDLED_MOINN_MODELS):
        return _MoinnChoice(name, int(size) if size else None)
    return None


def locate_mapping_choice(beads: MappingChoice) -> Path | None:
    """Return the mapping file or MoINN model file that `beads` names, or None if there is none."""
    if moinn := _parse_moinn_choice(beads):
        return modelfile.locate_model(moinn.model) if isinstance(moinn.model, str) else None
    return None if beads in MAPPING_SCHEMES else Path(str(beads))


def check_mapping_choice(beads: MappingChoice, molecule: Molecule, source: PathLike) -> None:
    """Validate `beads` for the topology `molecule` from `source`, before any frame is read."""
    if moinn := _parse_moinn_choice(beads):
        moieties.check_bead_size(moinn.bead_size)
        if 1 not in molecule.numbers and isinstance(beads, str | os.PathLike):
            raise InputError(
                f"{source} has no hydrogens, which MoINN needs; if its particles are already "
                "beads, use `beads='atoms'`"
            )
    elif beads not in MAPPING_SCHEMES and not Path(str(beads)).is_file():
        raise InputError(
            f"`beads` must be moinn:N, {', '.join(MAPPING_SCHEMES)} or a mapping file; "
            f"{beads} is not a file"
        )


def choose_mapping(
    molecule: Molecule, beads: MappingChoice, frames: np.ndarray, atoms: np.ndarray | None = None
) -> Mapping:
    """Return the mapping of `molecule` by one of `MAPPING_SCHEMES`, a file or a MoINN model.

    MoINN averages over `frames` (T, N, 3) in Å. The suffix ":4" on a model's name or file limits
    beads to 4 heavy atoms. `atoms` are the molecule's indices in the topology, which a file uses.
    """
    check_mapping_choice(beads, molecule, "the structure")
    if not (moinn := _parse_moinn_choice(beads)) and beads not in MAPPING_SCHEMES:
        return _require_masses(read_beads(str(beads), molecule, atoms))
    scheme = "" if moinn and moinn.model not in _BUNDLED_MOINN_MODELS else str(beads)
    if scheme != "atoms" and not (any(molecule.numbers) or molecule.bonds):
        raise InputError(
            "the topology has neither elements nor bonds, so its molecules are unknown; use one "
            "that has them, such as a LAMMPS data file, or keep its particles with `beads='atoms'`"
        )
    groups: list[list[int]] = []
    labels: list[Hashable] = []
    for copies in molecule.species_atom_indices:
        template = molecule.subset(copies[0].tolist())
        labeled_groups = (
            _group_by_moinn(template, moinn, frames, copies)
            if moinn
            else _group_by_scheme(template, scheme)
        )
        for group, label in zip(*labeled_groups, strict=True):
            groups += copies[:, list(group)].tolist()
            labels += [label] * len(copies)
    if not groups:
        raise InputError("no atom is a Cα, which `beads='ca'` needs; choose another mapping")
    if moinn or scheme == "heavy":
        mapping = Mapping.from_composition(molecule, groups, labels)
    else:
        types = list(map(str, labels))
        if scheme == "molecule":
            types = _disambiguate_isomer_types(types, molecule)
        if scheme == "atoms" and 1 not in molecule.numbers:  # beads, whose names are their types
            types = [molecule.names[atom] for (atom,) in groups]
        mapping = Mapping.from_groups(molecule, groups, types)
    return _require_masses(replace(mapping, mapping_scheme=scheme))


def _group_by_moinn(
    molecule: Molecule, choice: _MoinnChoice, frames: np.ndarray, copies: np.ndarray
) -> _LabeledGroups:
    from cgplugin.moinn.model import MoINN  # only this choice needs torch

    frame_count = int(np.clip(_MAX_SAMPLE_ATOMS // len(molecule), 5, _MAX_SAMPLE_FRAMES))
    sample = frames[:, copies[:frame_count]].reshape(-1, len(molecule), 3)
    sample = sample[:: -(-len(sample) // frame_count)]
    atom_types = moieties.atom_types(MoINN.load(choice.model), molecule, sample)
    return moieties.beads(atom_types, molecule, choice.bead_size)


def _group_by_scheme(molecule: Molecule, scheme: str) -> _LabeledGroups:
    atoms = range(len(molecule))
    if scheme == "atoms":
        groups = [[atom] for atom in atoms]
        return groups, [format_bead_formula(molecule.list_elements(group)) for group in groups]
    if scheme == "heavy":
        components = find_components(len(molecule), molecule.find_bonds_to_hydrogen())
        return components, [0] * len(components)
    if scheme == "residue":
        groups = [group.tolist() for group in group_indices_by_label(np.array(molecule.residues))]
        return groups, [_get_residue_type(molecule, group) for group in groups]
    if scheme == "ca":  # a single atom named CA is calcium
        carbons = [atom for atom in atoms if molecule.names[atom] == "CA" and len(molecule) > 1]
        return [[atom] for atom in carbons], [molecule.residue_names[atom] for atom in carbons]
    formula = format_bead_formula(molecule.list_elements(atoms))
    return [atoms], [formula if any(molecule.numbers) else molecule.names[0]]


def _get_residue_type(molecule: Molecule, group: Sequence[int]) -> str:
    name = molecule.residue_names[group[0]]
    return format_bead_formula(molecule.list_elements(group)) if name == "UNK" else name


def _disambiguate_isomer_types(types: list[str], molecule: Molecule) -> list[str]:
    """Return one type per molecule, with a numeric suffix for species that repeat a formula."""
    counts: Counter[str] = Counter()
    distinct_types: list[str] = []
    for copies in molecule.species_atom_indices:
        name = types[len(distinct_types)]
        counts[name] += 1
        distinct_types += [f"{name}_{counts[name]}" if counts[name] > 1 else name] * len(copies)
    return distinct_types


def _require_masses(mapping: Mapping) -> Mapping:
    """Return `mapping`, or raise if a bead of several atoms has one of unknown mass."""
    molecule = mapping.molecule
    if not (all(molecule.numbers) or molecule.explicit_masses):
        for atom in (a for g in mapping.groups if len(g) > 1 for a in g if not molecule.numbers[a]):
            raise InputError(
                f"atom {atom} ({molecule.format_atom_label(atom)}) has no known element or mass, "
                "so its bead has no center of mass; use a topology that specifies them"
            )
    return mapping


def check_bead_count(mapping: Mapping) -> None:
    """Raise `InputError` if `mapping` has fewer than the two beads that a force field needs."""
    if len(mapping) < 2:
        raise InputError("the mapping has 1 bead; choose one with 2 or more")


def compute_optional_charges(
    mapping: Mapping, frames: np.ndarray, electrostatics: bool, charge: int | None
) -> np.ndarray | None:
    """Return the beads' charges in e, averaged over `frames`, or None without `electrostatics`."""
    if not electrostatics:
        if charge is not None:
            raise InputError(f"`charge` is {charge}, but applies only with `electrostatics=True`")
        return None
    if mapping.molecule_count > 1 or len(mapping) > _MAX_CHARGED_BEADS:
        raise InputError(
            f"`electrostatics=True` supports one molecule of up to {_MAX_CHARGED_BEADS:,} beads, "
            f"since its term has no cutoff; got {mapping.molecule_count:,} with {len(mapping):,}"
        )
    from cgplugin.electrostatics.beads import compute_bead_charges  # loads RDKit

    return compute_bead_charges(mapping, frames[:: -(-len(frames) // _MAX_SAMPLE_FRAMES)], charge)
