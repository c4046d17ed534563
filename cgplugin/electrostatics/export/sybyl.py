"""SYBYL atom and bond types, for MOL2."""

from rdkit import Chem

# An atom gets the first type that matches it, or else its element symbol.
_ATOM_TYPES = {
    atom_type: Chem.MolFromSmarts(f"[{pattern}]")
    for atom_type, pattern in {
        "C.cat": "$([#6X3](=[NX3+])(-[NX3])-[NX3])",
        "C.1": "#6;X1,X2",
        "C.2": "#6X3",
        "C.3": "#6",
        "N.4": "#7X4",
        "N.1": "#7;X1+0,X2+",
        "N.2": "#7;X1,$([X2]=*)",
        "N.am": "$([#7X3+0]-[#6]=[O,S])",
        "N.pl3": "#7X3;+,$(*-*=,#*)",
        "N.3": "#7",
        "O.co2": "$([OX1]~[#6X3]~[OX1])",
        "O.2": "$(O=*)",
        "O.3": "#8",
        "S.O2": "$([#16X4](~[OX1])~[OX1])",
        "S.O": "$([#16X3]~[OX1])",
        "S.2": "$([#16X1]=*)",
        "S.3": "#16",
        "P.3": "#15",
    }.items()
}
_AMIDE = Chem.MolFromSmarts("[#7X3+0]-[#6]=O")


def assign_types(molecule: Chem.Mol) -> tuple[list[str], list[str]]:
    """Return the atom types and the bond types. Only benzenoid rings are typed as aromatic."""
    kekule = Chem.Mol(molecule)
    Chem.Kekulize(kekule, clearAromaticFlags=True)
    atoms = [atom.GetSymbol() for atom in kekule.GetAtoms()]
    for atom_type, pattern in reversed(_ATOM_TYPES.items()):
        for (atom,) in kekule.GetSubstructMatches(pattern, maxMatches=len(atoms)):
            atoms[atom] = atom_type
    bonds = [str(int(bond.GetBondTypeAsDouble())) for bond in kekule.GetBonds()]
    for nitrogen, carbon, _ in kekule.GetSubstructMatches(_AMIDE, maxMatches=len(bonds)):
        bonds[kekule.GetBondBetweenAtoms(nitrogen, carbon).GetIdx()] = "am"
    for bond in map(kekule.GetBondWithIdx, _find_benzenoid_bonds(molecule, kekule)):
        bonds[bond.GetIdx()] = "ar"
        for end in (bond.GetBeginAtom(), bond.GetEndAtom()):
            atoms[end.GetIdx()] = f"{end.GetSymbol()}.ar"
    return atoms, bonds


def _find_benzenoid_bonds(molecule: Chem.Mol, kekule: Chem.Mol) -> set[int]:
    """Return the bonds of aromatic six-rings of C and N whose double bonds lie in such rings."""
    rings = [ring for ring in molecule.GetRingInfo().BondRings() if len(ring) == 6]
    rings = [r for r in rings if all(molecule.GetBondWithIdx(b).GetIsAromatic() for b in r)]

    def get_bond_atoms(bonds: list[int] | tuple[int, ...]) -> set[int]:
        selected = map(kekule.GetBondWithIdx, bonds)
        return {end for bond in selected for end in (bond.GetBeginAtomIdx(), bond.GetEndAtomIdx())}

    while True:
        bonds = {bond for ring in rings for bond in ring}
        unsaturated = get_bond_atoms(
            [b for b in bonds if kekule.GetBondWithIdx(b).GetBondTypeAsDouble() == 2]
        )
        unsaturated = {
            atom for atom in unsaturated if kekule.GetAtomWithIdx(atom).GetAtomicNum() < 8
        }
        valid_rings = [ring for ring in rings if get_bond_atoms(ring) <= unsaturated]
        if len(valid_rings) == len(rings):
            return bonds
        rings = valid_rings
