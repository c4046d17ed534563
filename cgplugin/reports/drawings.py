"""Draw molecules with RDKit, with groups of atoms highlighted in color."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.image import imread
from rdkit import Chem
from rdkit.Chem import rdCoordGen, rdDepictor
from rdkit.Chem.Draw import rdMolDraw2D

MAX_ATOMS = 300  # in a legible drawing
_BOND_PIXELS = 46
_PALETTE = np.vstack([colormaps[name](np.arange(20))[:, :3] for name in ("tab20", "tab20b")])
_PALETTE = 0.3 + 0.7 * np.vstack([_PALETTE[:20:2], _PALETTE[22::4], _PALETTE[1:20:2]])
Color = tuple[float, float, float]


def colours_of(types: Sequence[int]) -> dict[int, Color]:
    """Return an RGB color for each of the `types`. The first get the most distinct colors."""
    return {label: tuple(_PALETTE[i % len(_PALETTE)].tolist()) for i, label in enumerate(types)}


def draw_groups(
    molecule: Chem.Mol,
    groups: Sequence[Sequence[int]],
    types: Sequence[int],
    colors: dict[int, Color],
    labelled: bool = True,
    layout_template: Chem.Mol | None = None,
) -> bytes:
    """Return a PNG of `molecule`, with each group of atom indices in the color of its type.

    `labelled` adds the type's number to each group. The 2D coordinates are computed for
    `layout_template` if it is given, which must have the same atoms.
    """
    depiction, layout = Chem.Mol(molecule, quickCopy=True), Chem.Mol(layout_template or molecule)
    rdCoordGen.AddCoords(layout)  # with bonds of length 1
    if not np.isfinite(layout.GetConformer().GetPositions()).all():  # as for H2
        rdDepictor.Compute2DCoords(layout, bondLength=1.0)
    depiction.AddConformer(layout.GetConformer())
    group_of = {atom: index for index, group in enumerate(groups) for atom in group}
    for group, label in zip(groups, types, strict=True) if labelled else ():
        heaviest = max(map(depiction.GetAtomWithIdx, group), key=Chem.Atom.GetAtomicNum)
        heaviest.SetProp("atomNote", str(label))
    atom_colors = {atom: colors[types[index]] for atom, index in group_of.items()}
    bond_colors = {
        bond.GetIdx(): atom_colors[bond.GetBeginAtomIdx()]
        for bond in depiction.GetBonds()
        if group_of.get(bond.GetBeginAtomIdx(), -1) == group_of.get(bond.GetEndAtomIdx())
    }
    extent = np.ptp(depiction.GetConformer().GetPositions()[:, :2], axis=0) + 2
    canvas = rdMolDraw2D.MolDraw2DCairo(*(_BOND_PIXELS * extent).astype(int).tolist())
    style = canvas.drawOptions()
    style.useBWAtomPalette()
    style.highlightRadius, style.highlightBondWidthMultiplier = 0.3, 14
    style.atomHighlightsAreCircles = True
    style.prepareMolsBeforeDrawing = False  # it would wedge the bonds to explicit hydrogens
    Chem.Kekulize(depiction)
    canvas.DrawMolecule(depiction, list(atom_colors), list(bond_colors), atom_colors, bond_colors)
    canvas.FinishDrawing()
    return canvas.GetDrawingText()


def as_image(png: bytes) -> np.ndarray:
    """Decode `png` to an array (height, width, channels) for Matplotlib's `imshow`."""
    return imread(io.BytesIO(png))
