"""The backbone of a linear polymer, and cuts along it that follow its period and its symmetry."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby, pairwise

from cgplugin.molecule import Molecule
from cgplugin.numerics.graphs import Bond, find_components, iterate_spanning_trees

_MIN_REPEAT_COUNT, _MIN_PERIODIC_LENGTH, _MIN_PERIODIC_FRACTION = 3, 4, 0.6
_MAX_PERIOD = 24
# The cost factor of a central bead that differs from the rest. It exceeds that of beads of 3 atoms
# in place of 4, (4/3)², and not that of 1 atom in place of 2.
_CENTRAL_DEFECT_FACTOR = 2.0


def find_polymer_backbone(molecule: Molecule, bonds: Sequence[Bond]) -> list[Bond]:
    """Return the directed bonds along the backbone, or none if the backbone is not periodic.

    `bonds` must be connected. Ring systems count as single nodes, and their bonds are omitted. The
    backbone leads from the center of the graph into the largest branch at each node.
    """
    numbers = molecule.numbers
    bonds = [(i, j) for i, j in bonds if numbers[i] != 1 and numbers[j] != 1]
    if len(bonds) < _MIN_PERIODIC_LENGTH - 1:
        return []
    atoms = sorted({atom for bond in bonds for atom in bond})
    indices = {atom: index for index, atom in enumerate(atoms)}
    edges = [(indices[i], indices[j]) for i, j in bonds]
    branch_sizes = _measure_branches(len(atoms), edges)
    nodes = find_components(len(atoms), [edge for edge in edges if edge not in branch_sizes])
    node_of = {index: node for node in nodes for index in node}
    branches: dict[tuple[int, ...], list[Bond]] = {node: [] for node in nodes}
    for edge in sorted(branch_sizes, key=branch_sizes.__getitem__, reverse=True):
        branches[node_of[edge[0]]].append(edge)
    center = min(branches.values(), key=lambda row: branch_sizes[row[0]] if row else 0)
    if not center or (len(center) > 2 and branch_sizes[center[0]] == branch_sizes[center[2]]):
        return []

    def follow_largest_branch(edge: Bond) -> list[Bond]:
        path = [edge]
        while row := [e for e in branches[node_of[path[-1][1]]] if e != path[-1][::-1]]:
            is_ambiguous = len(row) > 1 and branch_sizes[row[0]] == branch_sizes[row[1]]
            is_terminal_ring = 1 < len(node_of[row[0][1]]) == branch_sizes[row[0]]
            if is_ambiguous or is_terminal_ring:
                break
            path.append(row[0])
        return path

    backward = follow_largest_branch(center[0][::-1])
    path = [edge[::-1] for edge in reversed(backward[1:])] + follow_largest_branch(center[0])
    labels = [  # each inner node's elements, and its size with its side groups
        (
            sorted(numbers[atoms[index]] for index in node_of[b[0]]),
            branch_sizes[a] - branch_sizes[b],
        )
        for a, b in pairwise(path)
    ]
    return [(atoms[i], atoms[j]) for i, j in path] if find_period(labels) else []


def _measure_branches(node_count: int, edges: Sequence[Bond]) -> dict[Bond, int]:
    """Return the number of nodes beyond each directed edge that is in no ring."""
    tree = next(iterate_spanning_trees(node_count, edges))
    parents, sizes = {node: parent for parent, node in tree}, [1] * node_count
    # An edge outside the tree closes a ring. It is in a subtree's set if just one of its ends is.
    closures: list[set[Bond]] = [set() for _ in range(node_count)]
    for i, j in edges:
        if parents.get(i) != j and parents.get(j) != i:
            closures[i].add((i, j))
            closures[j].add((i, j))
    branch_sizes = {}
    for parent, node in reversed(tree[1:]):
        if not closures[node]:
            branch_sizes[parent, node] = sizes[node]
            branch_sizes[node, parent] = node_count - sizes[node]
        sizes[parent] += sizes[node]
        closures[parent] ^= closures[node]
    return branch_sizes


def find_period(labels: Sequence[object]) -> int | None:
    """Return the shortest period with which most of `labels` repeat at least 3 times, or None."""
    for period in range(1, min(len(labels) // _MIN_REPEAT_COUNT, _MAX_PERIOD) + 1):
        runs = groupby(a == b for a, b in zip(labels, labels[period:], strict=False))
        length = period + max((len(list(run)) for is_equal, run in runs if is_equal), default=0)
        limits = _MIN_REPEAT_COUNT * period, _MIN_PERIODIC_FRACTION * len(labels)
        if length >= max(_MIN_PERIODIC_LENGTH, *limits):
            return period
    return None


def choose_cuts(
    sizes: Sequence[int], labels: Sequence[Hashable], max_size: int, is_symmetric: bool
) -> set[int]:
    """Return the indices at which beads start in a chain of nodes with `sizes`, and its length.

    The cuts repeat with a multiple of the period of `labels`, and are mirrored if `is_symmetric`.
    Of such cuts, they minimize the sum of inverse bead sizes, which favors large and equal beads.
    """
    count, candidates = len(sizes), []
    patterns = list(_iterate_periodic_cuts(count, find_period(labels) or 1, max_size))
    # A terminal atom may join the next bead.
    terminal_cuts = {cut for cut, size in ((1, sizes[0]), (count - 1, sizes[-1])) if size == 1}
    for pattern in patterns + [pattern - terminal_cuts for pattern in patterns]:
        cuts = set(pattern)
        if is_symmetric:
            cuts = {c for cut in pattern if 2 * cut <= count for c in (cut, count - cut)}
        factor = 1.0 if cuts == pattern else _CENTRAL_DEFECT_FACTOR
        for start, stop in pairwise(sorted(cuts)):
            if sum(sizes[start:stop]) > max_size:
                cuts.update(range(start, stop))
        cost = sum(1 / sum(sizes[start:stop]) for start, stop in pairwise(sorted(cuts)))
        candidates.append((round(factor * cost, 9), sorted(cuts)))
    return set(min(candidates)[1])


def _iterate_periodic_cuts(count: int, period: int, max_size: int) -> Iterator[set[int]]:
    """Yield the cuts for several periods per bead, and for several beads per period."""
    patterns = [(span, 1) for span in range(period, min(max_size, count) + 1, period)]
    for span, bead_count in patterns + [(period, n) for n in range(2, period + 1)]:
        for offset in range(span):
            phases = {(offset + bead * span // bead_count) % span for bead in range(bead_count)}
            yield {0, count} | {index for index in range(count) if index % span in phases}
