"""Write a complete all-atom PDB file from a raw entry, a small molecule or a sequence."""

from collections.abc import Sequence
from pathlib import Path

from cgplugin.chemistry.structure import Structure
from cgplugin.errors import InputError
from cgplugin.preparation.inputs import PreparationOptions, prepare_input
from cgplugin.runtime.files import PathLike, write_text
from cgplugin.runtime.outputs import reserve_files


def prepare(
    molecule: PathLike | None,
    output: PathLike,
    *,
    sequence: str | None = None,
    caps: bool = False,
    ph: float | None = None,
    model: int | None = None,
    chains: Sequence[str] = (),
    keep: Sequence[str] = (),
    overwrite: bool = False,
) -> Structure:
    """Write `molecule` with all of its atoms to the PDB file `output`, and return the structure.

    `molecule` is a PDB, mmCIF, SDF, MOL2, XYZ or FASTA file or a SMILES, or None with a one-letter
    `sequence`. The result's `notes` say what was added and removed.

    `caps` ends peptides with ACE and NME. `ph` sets the protonation of amino acids; by default,
    they keep any that the input states, and otherwise have that of pH 7. `model` is the one-based
    index of a model or a record, and `chains` lists the IDs of the chains to retain. `keep` lists
    ions, water and ligands to retain, as a residue NAME, or as NAME=SMILES to add hydrogens.
    """
    output = Path(output)
    if output.suffix.lower() != ".pdb":
        raise InputError(f"`output` is {output}; expected a name that ends in .pdb")
    keep = [keep] if isinstance(keep, str) else keep
    options = PreparationOptions(
        sequence, caps, ph, model, chains, keep, replaces_modified_residues=True
    )
    with reserve_files([output], inputs=[molecule], overwrite=overwrite):
        structure, text = prepare_input(molecule, options)
        write_text(output, text)
    return structure
