"""Completion of proteins and nucleic acids, with a note for everything added or removed."""

from collections import Counter
from collections.abc import Mapping
from itertools import groupby, pairwise

import numpy as np
from ase.data import covalent_radii

from cgplugin.errors import InputError
from cgplugin.numerics.neighbors import find_pairs_within
from cgplugin.preparation import placement
from cgplugin.preparation.hydrogens import add_polymer_hydrogens
from cgplugin.preparation.placement import CARBONYL_LENGTH, extend_opposite, load_templates
from cgplugin.preparation.residues import (
    MAX_LINK_LENGTH,
    Atom,
    Chain,
    Link,
    Residue,
    format_count,
    format_labels,
)

_PEPTIDE_BACKBONE = ("N", "CA", "C")
_SUGAR = ("O5'", "C5'", "C4'", "O4'", "C3'", "O3'", "C2'", "C1'")
_PROLINE_RING = {"CB", "CG", "CD"}
_PHOSPHATE = {"P", "OP1", "OP2"}
_CAP_ATOMS = {"ACE": ("CH3", "C", "O"), "NME": ("N", "C"), "NH2": ("N",)}
_MAX_DISULFIDE_LENGTH = 3.0  # Å, as in OpenMM's PDB reader
_MAX_COORDINATION_LENGTH = 2.8  # Å
_CROSS_LINK_TOLERANCE = 0.2  # Å beyond the sum of covalent radii
_MIN_CAPPED_GAP = 5.5  # Å from C to N; the two caps would overlap in a shorter gap
# Residue names of Amber and CHARMM that state a protonation: the standard name and the variant.
_VARIANTS = {name: ("HIS", name) for name in ("HID", "HIE", "HIP")}
_VARIANTS |= {"HSD": ("HIS", "HID"), "HSE": ("HIS", "HIE"), "HSP": ("HIS", "HIP")}
_VARIANTS |= {"ASH": ("ASP", "ASH"), "GLH": ("GLU", "GLH"), "LYN": ("LYS", "LYN")}
_VARIANTS |= {"CYM": ("CYS", "CYX")}


def assign_variant(residue: Residue, name_in_file: str, keeps_protonation: bool) -> None:
    """Give `residue` its standard name, and the protonation of its name or of its hydrogens."""
    residue.name, variant = _VARIANTS.get(name_in_file, (residue.name, None))
    if not keeps_protonation:
        return
    hydrogens = {name for name, atom in residue.atoms.items() if atom.number == 1}
    if residue.name == "HIS" and hydrogens & {"HD1", "HE2"}:
        variant = "HIP" if hydrogens >= {"HD1", "HE2"} else "HID" if "HD1" in hydrogens else "HIE"
    elif residue.name == "ASP" and hydrogens & {"HD1", "HD2"}:
        variant = "ASH"
    elif residue.name == "GLU" and hydrogens & {"HE1", "HE2"}:
        variant = "GLH"
    elif residue.name == "LYS" and len(hydrogens & {"HZ1", "HZ2", "HZ3"}) == 2:
        variant = "LYN"
    residue.variant = variant


def separate_charmm_caps(residue: Residue) -> list[Residue]:
    """Move the heavy atoms of CHARMM's patches ACE, CT2 and CT3 from `residue` to cap residues."""

    def extract_cap(name: str, offset: int, old_names: tuple[str, ...]) -> list[Residue]:
        if not residue.has_atoms(*_PEPTIDE_BACKBONE, *old_names):
            return []
        atoms = dict(zip(_CAP_ATOMS[name], map(residue.atoms.pop, old_names), strict=True))
        return [Residue(name, residue.chain_id, residue.number + offset, atoms=atoms)]

    amide = extract_cap("NME", 1, ("NT", "CAT")) or extract_cap("NH2", 1, ("NT",))
    return [*extract_cap("ACE", -1, ("CAY", "CY", "OY")), residue, *amide]


def extract_polymers(
    residues: list[Residue], parents: Mapping[str, str], notes: list[str]
) -> tuple[list[Chain], list[Residue]]:
    """Return the unbroken chains of standard residues, without hydrogens, and the other residues.

    A modified residue in a chain becomes its standard parent, by `parents` or PDBFixer's table.
    """
    from pdbfixer.pdbfixer import substitutions

    templates, chains, others = load_templates(), list[Chain](), []
    replaced, fragments, extra_atoms = [], [], []
    for index, residue in enumerate(residues):
        is_linked = (index > 0 and _are_linked(residues[index - 1], residue)) or any(
            _are_linked(residue, following) for following in residues[index + 1 : index + 2]
        )
        is_amino_acid = residue.has_atoms(*_PEPTIDE_BACKBONE)
        if residue.name not in templates and residue.name not in _CAP_ATOMS:
            names = [parents.get(residue.name), substitutions.get(residue.name)]
            names += ["ALA" if "CB" in residue.atoms else "GLY"] * is_amino_acid
            if not (is_linked and (parent := next((n for n in names if n in templates), None))):
                others.append(residue)
                continue
            replaced.append(f"{residue} with {parent}")
            if (residue.name, parent) == ("MSE", "MET") and "SE" in residue.atoms:
                residue.atoms["SD"] = Atom(16, residue.atoms.pop("SE").position)
            residue.name = parent
        elements = {"N": 7}  # of NH2, which has no template
        if template := templates.get(residue.name):
            elements = {name: atom.number for name, atom in template.atoms.items()} | {"OXT": 8}
        backbone = _CAP_ATOMS.get(residue.name, _PEPTIDE_BACKBONE if "CA" in elements else _SUGAR)
        if not residue.has_atoms(*backbone):
            fragments.append(residue)
            continue
        heavy_atoms = {name: atom for name, atom in residue.atoms.items() if atom.number > 1}
        residue.atoms = {
            name: Atom(atom.number, atom.position)
            for name, atom in heavy_atoms.items()
            if elements.get(name) == atom.number
        }
        extra_atoms += [f"{name} of {residue}" for name in heavy_atoms if name not in residue.atoms]
        if chains and _are_linked(chains[-1][-1], residue):
            chains[-1].append(residue)
        else:
            chains.append([residue])
    if len(fragments) > sum(map(len, chains)):
        raise InputError(
            f"{format_labels(fragments)} lack backbone atoms; expected N, CA and C in amino acids "
            "and the sugar in nucleotides, so rebuild a Cα trace with a modeling program first"
        )
    if any(len(chain) > 1 for chain in chains):  # force fields have no free amino acids
        fragments += [chain[0] for chain in chains if len(chain) == 1]
        chains = [chain for chain in chains if len(chain) > 1]
    for items, note in (
        (replaced, "Replaced the nonstandard residues {}"),
        (extra_atoms, "Removed atoms that standard residues lack: {}"),
        (fragments, "Removed residues that lack backbone atoms or are bonded to no other: {}"),
    ):
        notes += [note.format(format_labels(items))] * bool(items)
    return chains, others


def complete_polymers(
    chains: list[Chain], others: list[Residue], ph: float, caps: bool, notes: list[str]
) -> list[Link]:
    """Add heavy atoms, termini and hydrogens to `chains` in place, and return their cross-links.

    `others` are the residues that remain beside them. With `caps`, peptides end in ACE and NME.
    """
    links = _find_cross_links(chains, others, notes)
    cyclic = [chain for chain in chains if len(chain) > 2 and _is_peptide_bond(chain[-1], chain[0])]
    for chain in cyclic:
        links.append((chain[-1], "C", chain[0], "N"))
        notes.append(f"Closed the cyclic peptide between {chain[-1]} and {chain[0]}")
    closed_ends = {end for chain in cyclic for end in (chain[0], chain[-1])}
    capped_ends = {end for chain in chains for end in (chain[0], chain[-1])} if caps else set()
    for last, first in ((before[-1], after[0]) for before, after in pairwise(chains)):
        is_continued = last.chain_id == first.chain_id and last.number <= first.number
        if (
            not is_continued
            or "OXT" in last.atoms
            or last.name in _CAP_ATOMS
            or last in closed_ends
        ):
            continue
        is_capped = (
            last.has_atoms("CA") and first.has_atoms("CA") and last.number + 2 < first.number
        )
        if is_capped := is_capped and np.linalg.norm(last["C"] - first["N"]) > _MIN_CAPPED_GAP:
            capped_ends |= {last, first}
        ends = "the caps NME and ACE" if is_capped or caps else "termini"
        notes.append(f"Left the chain break between {last} and {first} open, with {ends}")
    environment = placement.Environment([*(r for chain in chains for r in chain), *others])
    added_counts = Counter[Residue]()
    for chain in chains:
        added_counts += _add_heavy_atoms(chain, chain[0] in closed_ends, environment, notes)
    terminal_atoms = []
    for chain in (chain for chain in chains if chain[0] not in closed_ends):
        first, last = chain[0], chain[-1]
        if first in capped_ends and "CA" in first.atoms:
            chain.insert(0, placement.create_acetyl_cap(first, environment))
            terminal_atoms.append(str(chain[0]))
        if last in capped_ends and "CA" in last.atoms:
            last.atoms.pop("OXT", None)
            chain.append(placement.create_methylamide_cap(last))
            terminal_atoms.append(str(chain[-1]))
        elif "CA" in last.atoms and "OXT" not in last.atoms:
            last.atoms["OXT"] = Atom(8, extend_opposite(last["C"], [last["CA"], last["O"]], 1.25))
            terminal_atoms.append(f"OXT of {last}")
    if added_counts:
        added = format_count(added_counts.total(), "heavy atom")
        notes.append(f"Added {added} to {format_labels(list(added_counts))}")
    if terminal_atoms:
        notes.append(f"Added {format_labels(terminal_atoms)}")
    add_polymer_hydrogens(chains, links, ph)
    return links


def group_into_chains(residues: list[Residue]) -> list[Chain]:
    """Return the runs of consecutive `residues` that have the same chain ID."""
    return [list(group) for _, group in groupby(residues, lambda residue: residue.chain_id)]


def _find_contacts(residues: list[Residue], cutoff: float) -> list[tuple[Link, float]]:
    """Return the pairs of heavy atoms of different residues within `cutoff` (Å), nearest first."""
    atoms = [(r, name) for r in residues for name, atom in r.atoms.items() if atom.number > 1]
    positions = np.array([residue[name] for residue, name in atoms])
    pairs, distances = find_pairs_within(positions, cutoff)
    return [
        ((*atoms[first], *atoms[second]), distance)
        for distance, first, second in sorted(zip(distances.tolist(), *pairs.tolist(), strict=True))
        if atoms[first][0] is not atoms[second][0]
    ]


def _is_peptide_bond(first: Residue, second: Residue) -> bool:
    return _are_bonded(first, "C", second, "N") and "OXT" not in first.atoms


def _are_linked(first: Residue, second: Residue) -> bool:
    return _are_bonded(first, "C", second, "N") or _are_bonded(first, "O3'", second, "P")


def _are_bonded(first: Residue, first_name: str, second: Residue, second_name: str) -> bool:
    if first_name not in first.atoms or second_name not in second.atoms:
        return False
    return bool(np.linalg.norm(first[first_name] - second[second_name]) < MAX_LINK_LENGTH)


def _add_heavy_atoms(
    chain: Chain, is_cyclic: bool, environment: placement.Environment, notes: list[str]
) -> Counter[Residue]:
    added_counts = Counter[Residue]()
    if _PHOSPHATE & chain[0].atoms.keys():
        chain[0].atoms = {n: atom for n, atom in chain[0].atoms.items() if n not in _PHOSPHATE}
        notes.append(f"Removed the 5' phosphate of {chain[0]}, which Amber's templates lack")
    padded = [chain[-1] if is_cyclic else None, *chain, chain[0] if is_cyclic else None]
    for previous, residue, following in zip(padded, chain, padded[2:], strict=False):
        if following:
            residue.atoms.pop("OXT", None)
        substituent = following.atoms.get("N") if following else residue.atoms.get("OXT")
        if substituent and "CA" in residue.atoms and "O" not in residue.atoms:
            neighbors = [residue["CA"], substituent.position]
            residue.atoms["O"] = Atom(8, extend_opposite(residue["C"], neighbors, CARBONYL_LENGTH))
            added_counts[residue] += 1
        if residue.name == "PRO" and previous and residue.atoms.keys() & _PROLINE_RING == {"CB"}:
            added_counts[residue] += placement.close_proline_ring(residue, previous["C"])
        if residue.name not in _CAP_ATOMS:
            omitted = _PHOSPHATE if residue is chain[0] else set()
            added_counts[residue] += placement.add_template_atoms(residue, environment, omitted)
    return added_counts


def _find_cross_links(chains: list[Chain], others: list[Residue], notes: list[str]) -> list[Link]:
    """Return the disulfides, deprotonate the ligands of metal ions, and refuse other bonds."""
    polymers = dict.fromkeys(residue for chain in chains for residue in chain)
    solutes = [residue for residue in others if residue.name != "HOH"]
    disulfides: list[Link] = []
    bridged: set[Residue] = set()
    for link, distance in _find_contacts([*polymers, *solutes], _MAX_DISULFIDE_LENGTH):
        first, first_name, second, second_name = link
        numbers = [first.atoms[first_name].number, second.atoms[second_name].number]
        if first not in polymers or {first_name, second_name} in ({"C", "N"}, {"O3'", "P"}):
            continue
        if first_name == second_name == "SG" and second in polymers:
            if not bridged & {first, second}:
                disulfides.append(link)
                bridged |= {first, second}
                first.variant = second.variant = "CYX"
        elif second not in polymers and len(second.atoms) == 1:
            is_metal = numbers[1] not in (9, 17, 35, 53)
            variants = {("CYS", "SG"): "CYX", ("HIS", "ND1"): "HIE", ("HIS", "NE2"): "HID"}
            if is_metal and distance < _MAX_COORDINATION_LENGTH:
                first.variant = variants.get((first.name, first_name), first.variant)
        elif distance < covalent_radii[numbers].sum() + _CROSS_LINK_TOLERANCE:
            raise InputError(
                f"{first_name} of {first} and {second_name} of {second} are {distance:.2f} Å "
                "apart, which is a covalent bond or a clash; only peptide, phosphodiester and "
                "disulfide bonds can be prepared, so delete one of the two atoms or residues"
            )
    if disulfides:
        labels = [f"{link[0]} to {link[2]}" for link in sorted(disulfides, key=_get_link_key)]
        notes.append(f"Formed {format_count(len(labels), 'disulfide')}: {format_labels(labels)}")
    return disulfides


def _get_link_key(link: Link) -> tuple[str, int]:
    return link[0].chain_id, link[0].number
