"""Fixed multipoles as a Tinker key file, with its xyz file."""

from itertools import combinations

from ase.data import atomic_masses, chemical_symbols

from cgplugin.chemistry.structure import Structure
from cgplugin.electrostatics.export.atom_types import get_frame_types, number_classes
from cgplugin.electrostatics.export.comments import MULTIPOLE_CAVEAT, format_comment, sanitize_name
from cgplugin.electrostatics.fixed import THOLE_DAMPING, FixedMultipoles
from cgplugin.electrostatics.pairs import AMOEBA_SCALES
from cgplugin.errors import InputError
from cgplugin.numerics.graphs import build_adjacency_lists

_MAX_TYPE, _MAX_CLASS = 5000, 1000  # maxtyp and maxclass in Tinker's sizes.f


def format_tinker_key(fixed: FixedMultipoles, first_type: int) -> str:
    """Return a key file with the atom types and multipoles, and only the multipole term enabled."""
    structure, classes = fixed.structure, [first_type + n for n in number_classes(fixed.classes)]
    types = range(first_type, first_type + len(structure))
    for label, numbers, limit in (("types", types, _MAX_TYPE), ("classes", classes, _MAX_CLASS)):
        if max(numbers) > limit:
            raise InputError(
                f"it needs {len(set(numbers))} atom {label} from {first_type} on, and Tinker's end "
                f"at {limit}; lower `first_type`, or use a smaller molecule"
            )
    neighbors = build_adjacency_lists(len(structure), structure.bonds.T.tolist())
    lines = [
        f"# {sanitize_name(structure.name)}",
        format_comment(MULTIPOLE_CAVEAT, structure.notes, "# "),
        "# Tinker aborts on a term without parameters. Change these lines when you add terms.",
        "parameters none",
        "multipoleterm only",
        "",
        *(f"mpole-1{n}-scale {scale}" for n, scale in enumerate(AMOEBA_SCALES[:4], 2)),
        "",
    ]
    for atom, name in enumerate(structure.get_unique_atom_names()):
        element = structure.numbers[atom]
        lines.append(
            f'atom {types[atom]:5d} {classes[atom]:5d}  {chemical_symbols[element]:3s} "{name}" '
            f"{element:3d} {atomic_masses[element]:8.3f} {len(neighbors[atom]):2d}"
        )
    lines.append("")
    moments = zip(*fixed.local_multipoles.in_convention("tinker"), strict=True)
    for atom, (charge, dipole, quadrupole) in enumerate(moments):
        frame = "".join(
            f" {n:5d}" for n in (types[atom], *get_frame_types(fixed, atom, first_type))
        )
        rows = [[charge], dipole, *(quadrupole[n, : n + 1] for n in range(3))]
        for prefix, row in zip([f"multipole{frame}", "", "", "", ""], rows, strict=True):
            lines.append(f"{prefix:34s}" + "".join(f" {value + 0:14.10f}" for value in row))
    return "\n".join(lines + _format_placeholders(types, classes, neighbors)) + "\n"


def _format_placeholders(types: range, classes: list[int], neighbors: list[list[int]]) -> list[str]:
    angles = {
        (first, classes[center], last)
        for center, bonded in enumerate(neighbors)
        for first, last in combinations(sorted(classes[atom] for atom in bonded), 2)
    }
    return [
        "",
        "# Placeholders of no strength, without which OpenMM's TinkerFiles builds no System.",
        "# Replace them with your own.",
        *(f"polarize {atom_type:5d}  0.0  {THOLE_DAMPING}" for atom_type in types),
        *(
            "angle   " + "".join(f" {n:5d}" for n in angle) + "  0.0  120.0"
            for angle in sorted(angles) or [(types[0],) * 3]
        ),
    ]


def format_tinker_xyz(structure: Structure, first_type: int) -> str:
    """Return an xyz file with the positions in Å, the bonds, and the key file's atom types."""
    lines = [f"{len(structure):6d}  {sanitize_name(structure.name)}"]
    neighbors = build_adjacency_lists(len(structure), structure.bonds.T.tolist())
    for atom, element in enumerate(structure.numbers):
        position = "".join(f" {value:13.8f}" for value in structure.positions[atom])
        numbers = "".join(
            f" {n:5d}" for n in (first_type + atom, *(n + 1 for n in neighbors[atom]))
        )
        lines.append(f"{atom + 1:6d}  {chemical_symbols[element]:3s}{position}{numbers}")
    return "\n".join(lines) + "\n"
