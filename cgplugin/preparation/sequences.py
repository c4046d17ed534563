"""Construction of a peptide's backbone from its sequence."""

import re
from pathlib import Path

import numpy as np
from rdkit import Chem

from cgplugin.errors import InputError
from cgplugin.numerics.geometry import compute_dihedrals
from cgplugin.preparation import placement
from cgplugin.preparation.placement import extend_by_dihedral, extend_opposite
from cgplugin.preparation.residues import Atom, Residue
from cgplugin.runtime.files import read_text

MAX_RESIDUES = 2_000  # the extended chain must fit the PDB format's coordinate columns
_CODES = "ACDEFGHIKLMNPQRSTVWY"
_PHI, _PSI = -75.0, 145.0  # degrees: polyproline II, which every amino acid can adopt
_N_CA_C_ANGLE = 111.2


def read_fasta(path: Path) -> list[str]:
    """Return the sequences of a FASTA file, without comments and final stop signs."""
    records = re.split(r"(?m)^>.*", re.sub(r"(?m)^;.*", "", read_text(path)))
    sequences = [text.strip().removesuffix("*") for text in records if text.strip()]
    if not sequences:
        raise InputError(f"{path} contains no sequence")
    return sequences


def build_backbone(sequence: str) -> list[Residue]:
    """Return chain A with the atoms N, CA, C and O of a one-letter `sequence`, numbered from 1."""
    codes = "".join(sequence.upper().split())
    if not 1 <= len(codes) <= MAX_RESIDUES:
        raise InputError(f"`sequence` has {len(codes):,} residues; expected 1 to {MAX_RESIDUES:,}")
    if match := re.search(f"[^{_CODES}]", codes):
        raise InputError(
            f"`sequence` has {match[0]!r} at position {match.start() + 1}; expected one-letter "
            f"codes of the standard amino acids, {_CODES}"
        )
    names = {
        code: Chem.MolFromSequence(code).GetAtomWithIdx(0).GetPDBResidueInfo().GetResidueName()
        for code in set(codes)
    }
    # The proline ring fixes φ, because the nitrogen of a peptide bond is planar.
    proline = placement.load_templates()["PRO"].atoms
    ring = np.array([proline[name].position for name in ("CD", "N", "CA", "C")])
    proline_phi = 180 + np.degrees(compute_dihedrals(ring, np.array([[0, 1, 2, 3]]))[0])
    path = list(np.array([[0.0, 1.0, 0.0], [0.0, 0.0, 0.0], [1.0, 0.0, 0.0]]))
    for code in codes + "G":  # the nitrogen of one more residue orients the last carbonyl group
        for length, angle, dihedral in (
            (placement.PEPTIDE_LENGTH, placement.CA_C_N_ANGLE, _PSI),
            (placement.N_CA_LENGTH, placement.C_N_CA_ANGLE, 180),
            (placement.CA_C_LENGTH, _N_CA_C_ANGLE, proline_phi if code == "P" else _PHI),
        ):
            path.append(extend_by_dihedral(path[-3], path[-2], path[-1], length, angle, dihedral))
    backbone = (path[3:] - np.min(path, axis=0)).reshape(-1, 3, 3)
    residues = []
    for index, code in enumerate(codes):
        nitrogen, alpha, carbon = backbone[index]
        oxygen = extend_opposite(carbon, [alpha, backbone[index + 1, 0]], placement.CARBONYL_LENGTH)
        atoms = {"N": Atom(7, nitrogen), "CA": Atom(6, alpha), "C": Atom(6, carbon)}
        residues.append(Residue(names[code], "A", index + 1, atoms=atoms | {"O": Atom(8, oxygen)}))
    return residues
