"""The choice of each atom's local frame. Equivalent atoms follow the same rule."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from cgplugin.chemistry.structure import Structure
from cgplugin.electrostatics.frames import AxisType, LocalFrames
from cgplugin.numerics.graphs import build_adjacency_lists, group_indices_by_label


class _FrameRule(NamedTuple):
    axis_type: AxisType
    classes: tuple[int, ...]  # of the z, x and y atoms
    through_z: bool = False  # whether the x and y atoms are bonded to the z atom instead


def choose_frames(
    structure: Structure, classes: np.ndarray, conformers: Sequence[np.ndarray]
) -> LocalFrames:
    """Return every frame that matches each atom's rule, sorted by atom. Most atoms have one.

    Each of the `classes` gets its first rule that is well defined in all `conformers` (N, 3).
    """
    builder, parts = _FrameBuilder(structure, classes), []
    for atoms in group_indices_by_label(classes):
        candidates = (builder.apply_rule(rule, atoms) for rule in builder.iterate_rules(atoms[0]))
        parts.append(next(c for c in candidates if all(map(c.are_well_defined, conformers))))
    frames = LocalFrames(*map(np.concatenate, zip(*parts, strict=True)))
    return frames.select_rows(np.argsort(frames.atoms, kind="stable"))


def add_distant_references(frames: LocalFrames, structure: Structure) -> LocalFrames:
    """Return `frames`, which has one per atom, with Z-then-X in place of Z-only where possible.

    The new references are the first bond beyond the linear group that is not on the group's axis.
    Force-field files cannot refer to atoms that far away.
    """
    axis_types, references = frames.axis_types.copy(), frames.references.copy()
    neighbors = build_adjacency_lists(len(structure), structure.bonds.T.tolist())
    for atom in np.flatnonzero(axis_types == AxisType.Z_ONLY).tolist():
        queue, visited = [(atom, other) for other in neighbors[atom]], {atom}
        for z, x in queue:
            frame = LocalFrames(*map(np.array, ([atom], [AxisType.Z_THEN_X], [[z, x, -1]])))
            if z != atom and frame.are_well_defined(structure.positions):
                axis_types[atom], references[atom] = frame.axis_types[0], frame.references[0]
                break
            visited.add(x)
            queue += [(x, other) for other in neighbors[x] if other not in visited]
    return LocalFrames(frames.atoms, axis_types, references)


class _FrameBuilder:
    def __init__(self, structure: Structure, classes: np.ndarray) -> None:
        self._numbers, self._classes = structure.numbers.tolist(), classes.tolist()
        self._neighbors = build_adjacency_lists(len(structure), structure.bonds.T.tolist())

    def iterate_rules(self, atom: int) -> Iterator[_FrameRule]:
        """Yield the rules for `atom` in order of preference. The last is always well defined."""
        classes = self._list_neighbor_classes(atom)
        if not classes:
            yield _FrameRule(AxisType.NONE, ())
            return
        unique, paired = _select_by_count(classes, 1), _select_by_count(classes, 2)
        if len(unique) > 2 and self._preserves_chirality(atom):
            yield _FrameRule(AxisType.Z_THEN_X, unique[:3])
        if len(classes) == 3 and not unique:
            yield _FrameRule(AxisType.THREE_FOLD, classes)
            yield _FrameRule(AxisType.BISECTOR, classes[:2])
        elif len(classes) == 3:  # well defined only for a pyramid, whose lone pair then lies in xz
            z = unique[-1]
            yield _FrameRule(AxisType.Z_BISECT, (z, *(other for other in classes if other != z)))
        yield from (_FrameRule(AxisType.Z_THEN_X, pair) for pair in combinations(unique, 2))
        yield from (_FrameRule(AxisType.BISECTOR, (both, both)) for both in paired)
        if len(classes) < 3:
            for z in sorted(self._neighbors[atom], key=self._get_sort_key):
                yield from self._iterate_rules_through(atom, z)
        yield _FrameRule(AxisType.Z_ONLY, (*unique, *classes)[:1])

    def apply_rule(self, rule: _FrameRule, atoms: np.ndarray) -> LocalFrames:
        """Return all frames of `atoms` whose references match `rule`."""
        rows = np.array(
            [
                (atom, *references, -1, -1, -1)[:4]
                for atom in atoms.tolist()
                for references in self._iterate_references(atom, rule)
            ]
        )
        return LocalFrames(rows[:, 0], np.full(len(rows), rule.axis_type), rows[:, 1:])

    def _iterate_rules_through(self, atom: int, z: int) -> Iterator[_FrameRule]:
        classes, z_class = self._list_neighbor_classes(z, excluded=atom), self._classes[z]
        unique, paired = _select_by_count(classes, 1), _select_by_count(classes, 2)
        if len(unique) > 1 and self._preserves_chirality(z):
            yield _FrameRule(AxisType.Z_THEN_X, (z_class, *unique[:2]), True)
        yield from (_FrameRule(AxisType.Z_THEN_X, (z_class, x), True) for x in unique + paired)

    def _iterate_references(self, atom: int, rule: _FrameRule) -> Iterator[tuple[int, ...]]:
        if not rule.classes:
            yield ()
            return
        for z in self._select_neighbors(atom, rule.classes[0]):
            center = z if rule.through_z else atom
            for others in product(*(self._select_neighbors(center, c) for c in rule.classes[1:])):
                if len({atom, z, *others}) == 2 + len(others):
                    yield z, *others

    def _select_neighbors(self, atom: int, atom_class: int) -> list[int]:
        return [other for other in self._neighbors[atom] if self._classes[other] == atom_class]

    def _list_neighbor_classes(self, atom: int, excluded: int = -1) -> tuple[int, ...]:
        neighbors = sorted(self._neighbors[atom], key=self._get_sort_key)
        return tuple(self._classes[other] for other in neighbors if other != excluded)

    def _get_sort_key(self, atom: int) -> tuple[int, ...]:
        """Sort the most rigid references first: those with more bonds, then the heavier ones."""
        return -len(self._neighbors[atom]), -self._numbers[atom], self._classes[atom]

    def _preserves_chirality(self, atom: int) -> bool:
        """Exclude amines, whose inversion would make the energy of a chiral frame discontinuous."""
        return len(self._neighbors[atom]) > 3 or self._numbers[atom] > 10


def _select_by_count(classes: Sequence[int], count: int) -> tuple[int, ...]:
    return tuple(value for value, frequency in Counter(classes).items() if frequency == count)
