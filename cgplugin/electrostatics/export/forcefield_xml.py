"""Fixed multipoles or point charges as an OpenMM force-field file."""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np
from ase.data import atomic_masses, chemical_symbols

from cgplugin.chemistry.structure import Structure
from cgplugin.electrostatics.charges import PointCharges
from cgplugin.electrostatics.equivalence import find_equivalent_atoms
from cgplugin.electrostatics.export.atom_types import get_frame_types, number_classes
from cgplugin.electrostatics.export.comments import (
    MULTIPOLE_CAVEAT,
    format_charge_caveat,
    format_comment,
    sanitize_name,
)
from cgplugin.electrostatics.fixed import THOLE_DAMPING, FixedMultipoles
from cgplugin.electrostatics.pairs import AMOEBA_SCALES
from cgplugin.errors import InputError
from cgplugin.molecule import sorted_bonds
from cgplugin.units import NANOMETER

# Amber's files name their types with bare numbers. Only the AMOEBA export needs numbers.
_CHARGE_TYPE_PREFIX = "cgplugin-"


def format_multipole_xml(fixed: FixedMultipoles, first_type: int) -> str:
    """Return a force field with an `AmoebaMultipoleForce`, whose polarizabilities are zero."""
    root, residues = _create_templates(fixed.structure, fixed.classes, first_type, MULTIPOLE_CAVEAT)
    scales = {f"mpole1{n}Scale": str(scale) for n, scale in enumerate(AMOEBA_SCALES[:4], 2)}
    force = SubElement(root, "AmoebaMultipoleForce", scales)
    charges, dipoles, quadrupoles = fixed.local_multipoles.in_convention("openmm")
    for atom in residues:
        moments = {"c0": charges[atom]} | {f"d{n + 1}": dipoles[atom, n] for n in range(3)}
        moments |= {
            f"q{i + 1}{j + 1}": quadrupoles[atom, i, j] for i in range(3) for j in range(i + 1)
        }
        types = map(str, [first_type + atom, *get_frame_types(fixed, atom, first_type)])
        frame = dict(zip(("type", "kz", "kx", "ky"), types, strict=False))
        values = {name: f"{value + 0:.12g}" for name, value in moments.items()}
        SubElement(force, "Multipole", frame | values)
    thole = str(THOLE_DAMPING)
    for atom in residues:
        SubElement(force, "Polarize", type=str(first_type + atom), polarizability="0", thole=thole)
    return _serialize_xml(root)


def format_charge_xml(fitted: PointCharges, first_type: int) -> str:
    """Return a force field with a `NonbondedForce` and any virtual sites.

    It has the 1-4 scales of Amber and OpenFF, and every Lennard-Jones epsilon is zero.
    """
    structure, caveat = fitted.structure, format_charge_caveat(fitted.method)
    root, residues = _create_templates(
        structure, find_equivalent_atoms(structure), first_type, caveat, _CHARGE_TYPE_PREFIX
    )
    force = SubElement(root, "NonbondedForce", coulomb14scale=repr(1 / 1.2), lj14scale="0.5")
    names = structure.get_unique_atom_names()
    charges = {
        f"{_CHARGE_TYPE_PREFIX}{first_type + atom}": fitted.charges[atom] for atom in residues
    }
    for index, site in enumerate(fitted.sites):
        if (residue := residues.get(site.atoms[0])) is not None:
            name = f"EP{index + 1}"
            site_type = f"{_CHARGE_TYPE_PREFIX}{first_type + len(structure) + index}"
            charges[site_type] = fitted.site_charges[index]
            SubElement(root[1], "Type", {"name": site_type, "class": site_type, "mass": "0"})
            residue.insert(len(residue.findall("Atom")), Element("Atom", name=name, type=site_type))
            vectors = {
                "atomName": [names[atom] for atom in site.atoms],
                "wo": site.origin_weights,
                "wx": site.x_weights,
                "wy": site.y_weights,
                "p": [length / NANOMETER for length in site.offset],
            }
            values = {f"{k}{n}": str(v) for k, row in vectors.items() for n, v in enumerate(row, 1)}
            SubElement(residue, "VirtualSite", {"type": "localCoords", "siteName": name} | values)
    for atom_type, charge in charges.items():
        SubElement(force, "Atom", type=atom_type, charge=f"{charge:.6f}", sigma="0.1", epsilon="0")
    return _serialize_xml(root)


def _create_templates(
    structure: Structure, classes: np.ndarray, first_type: int, caveat: str, type_prefix: str = ""
) -> tuple[Element, dict[int, Element]]:
    """Return the root, with atom types and a residue per species, and those atoms' residues."""
    root = Element("ForceField")
    root.append(ElementTree.Comment(f"\n{format_comment(caveat, structure.notes, '    ')}  "))
    types, templates = SubElement(root, "AtomTypes"), SubElement(root, "Residues")
    names, class_indices, residues = structure.get_unique_atom_names(), number_classes(classes), {}
    species = _list_distinct_fragments(structure, classes)
    for number, atoms in enumerate(species, 1):
        name = (sanitize_name(structure.name) or "LIG") + f" ({number})" * (len(species) > 1)
        residue = SubElement(templates, "Residue", name=name)
        for atom in atoms.tolist():
            residues[atom] = residue
            attributes = {
                "name": f"{type_prefix}{first_type + atom}",
                "class": f"{type_prefix}{first_type + class_indices[atom]}",
                "element": chemical_symbols[structure.numbers[atom]],
                "mass": str(atomic_masses[structure.numbers[atom]]),
            }
            SubElement(types, "Type", attributes)
            SubElement(residue, "Atom", name=names[atom], type=attributes["name"])
    for i, j in sorted_bonds(structure.bonds.T.tolist()):  # so that equivalent atoms match in order
        if i in residues:
            SubElement(residues[i], "Bond", atomName1=names[i], atomName2=names[j])
    return root, residues


def _list_distinct_fragments(structure: Structure, classes: np.ndarray) -> list[np.ndarray]:
    """Return the atoms of the first fragment of each species, whose copies must share `classes`."""
    symmetry_classes, first_copies = find_equivalent_atoms(structure), dict[int, np.ndarray]()
    for fragment, atoms in enumerate(structure.list_fragment_atoms()):
        first_copy = first_copies.setdefault(symmetry_classes[atoms].min(), atoms)
        if classes[first_copy].min() != classes[atoms].min():
            raise InputError(
                f"it has {structure.format_fragment_formula(fragment)} twice, and XML holds one "
                "set of parameters per molecule; omit `average=False`"
            )
    return list(first_copies.values())


def _serialize_xml(root: Element) -> str:
    ElementTree.indent(root)
    return ElementTree.tostring(root, "us-ascii").decode() + "\n"  # the same in any locale
