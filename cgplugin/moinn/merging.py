"""Merge groups of atoms into beads of limited size, with the symmetry of the bond graph."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

from cgplugin.moinn.chains import choose_cuts, find_polymer_backbone
from cgplugin.molecule import Molecule
from cgplugin.numerics.graphs import Bond, compute_symmetry_classes, find_components

Groups = list[tuple[int, ...]]


class GroupMerger:
    """A partition of `molecule` that starts as `groups`, and grows to `max_size` heavy atoms."""

    def __init__(self, molecule: Molecule, groups: Groups, max_size: int) -> None:
        self._molecule, self._max_size = molecule, max_size
        self._classes = compute_symmetry_classes(molecule.numbers, molecule.bonds).tolist()
        self._group_of = {atom: index for index, group in enumerate(groups) for atom in group}
        self._members = [list(group) for group in groups]
        self._sizes = [sum(molecule.numbers[atom] > 1 for atom in group) for group in groups]

    def list_groups(self) -> Groups:
        """Return the atom indices of each group, ordered by the lowest."""
        return sorted(tuple(sorted(group)) for group in self._members if group)

    def merge_polymer(self, bonds: Sequence[Bond], moiety_bonds: Sequence[Bond] = ()) -> bool:
        """Merge across the connected `bonds` if they have a periodic backbone; return whether so.

        Side groups and rigid bonds are merged first, starting with `moiety_bonds`. The backbone is
        then cut at regular intervals.
        """
        backbone = find_polymer_backbone(self._molecule, bonds)
        if not (flexible := [bond for bond in backbone if not self._is_rigid(bond)]):
            return False
        excluded = {*flexible, *(bond[::-1] for bond in flexible)}
        self.merge_greedily(moiety_bonds, excluded)
        self.merge_greedily(bonds, excluded)
        classes = [self._classes[atom] for bond in flexible for atom in bond]
        if classes[::-1] < classes:  # a direction that is independent of the atom order
            flexible = [(j, i) for i, j in reversed(flexible)]
        links = [(self._group_of[i], self._group_of[j]) for i, j in flexible]
        nodes = list(dict.fromkeys(group for link in links for group in link))
        numbers = self._molecule.numbers
        cuts = choose_cuts(
            [self._sizes[group] for group in nodes],
            [tuple(sorted(numbers[atom] for atom in self._members[group])) for group in nodes],
            self._max_size,
            is_symmetric=classes == classes[::-1],
        )
        # Consecutive nodes have no link if they are parts of one ring.
        merged = {link for index, link in enumerate(pairwise(nodes), 1) if index not in cuts}
        for bond, link in zip(flexible, links, strict=True):
            if link in merged:
                self._join_groups(self._group_of[atom] for atom in bond)
        return True

    def merge_greedily(self, bonds: Sequence[Bond], excluded: Iterable[Bond] = ()) -> None:
        """Merge across `bonds`, except those in `excluded`.

        Rigid bonds come first, then bonds to terminal groups, then the rest. Within each class, the
        smallest pairs come first. Equivalent bonds are merged together or not at all, and symmetry
        classes break ties, so the atom order has no effect.
        """
        group_of = self._group_of
        edges = [(i, j) for i, j in bonds if group_of[i] != group_of[j]]
        degrees = Counter(group_of[atom] for edge in edges for atom in edge)
        orbits = defaultdict(list)
        for i, j in sorted(set(edges).difference(excluded)):
            is_flexible = not self._is_rigid((i, j))
            is_interior = is_flexible and min(degrees[group_of[i]], degrees[group_of[j]]) > 1
            classes = tuple(sorted((self._classes[i], self._classes[j])))
            orbits[is_flexible + is_interior, classes].append((i, j))
        queue = []
        for (priority, classes), orbit in orbits.items():
            # Bonds that meet on a mirror plane come first, or that group would remain alone.
            multiplicity = max(Counter(group_of[atom] for edge in orbit for atom in edge).values())
            queue.append((priority, 0, -multiplicity, classes, orbit))
        heapq.heapify(queue)
        while queue:
            priority, queued_size, rank, classes, orbit = heapq.heappop(queue)
            links = {tuple(sorted((group_of[i], group_of[j]))) for i, j in orbit}
            pairs = [(first, second) for first, second in links if first != second]
            size = min((self._sizes[a] + self._sizes[b] for a, b in pairs), default=0)
            if size > queued_size:
                heapq.heappush(queue, (priority, size, rank, classes, orbit))
            else:
                self._merge_components(pairs, splits_rings=classes[0] == classes[1])

    def _merge_components(self, links: Sequence[Bond], splits_rings: bool) -> None:
        """Merge each connected set of groups that fits. Larger rings may be split equally."""
        groups = sorted({group for link in links for group in link})
        neighbors: dict[int, list[int]] = {group: [] for group in groups}
        for first, second in sorted(links):
            neighbors[first].append(second)
            neighbors[second].append(first)
        indices = {group: index for index, group in enumerate(groups)}
        for component in find_components(len(groups), [(indices[a], indices[b]) for a, b in links]):
            members = [groups[index] for index in component]
            if sum(self._sizes[group] for group in members) <= self._max_size:
                self._join_groups(members)
            elif splits_rings and all(len(neighbors[group]) == 2 for group in members):
                ring = [members[0], neighbors[members[0]][0]]
                while len(ring) < len(members):
                    ring.append(sum(neighbors[ring[-1]]) - ring[-2])
                limit = self._max_size // max(1, *(self._sizes[group] for group in ring))
                length = max((n for n in range(1, limit + 1) if len(ring) % n == 0), default=1)
                for start in range(0, len(ring), length):
                    self._join_groups(ring[start : start + length])

    def _join_groups(self, groups: Iterable[int]) -> None:
        target, *sources = groups
        for source in sources:
            self._group_of.update(dict.fromkeys(self._members[source], target))
            self._members[target] += self._members[source]
            self._sizes[target] += self._sizes[source]
            self._members[source] = []

    def _is_rigid(self, bond: Bond) -> bool:
        return all(map(self._molecule.is_planar, bond))
