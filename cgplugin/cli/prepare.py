"""The `prepare` command."""

from typing import Annotated

import typer

from cgplugin.cli import options
from cgplugin.cli.display import print_lines


def run_prepare_command(
    output: options.OutputFile,
    molecule: Annotated[
        str | None,
        typer.Argument(help="A PDB, mmCIF, SDF, MOL2, XYZ or FASTA file, or a SMILES."),
    ] = None,
    sequence: options.Sequence = None,
    caps: options.Caps = False,
    ph: options.Ph = None,
    model: Annotated[
        int | None, typer.Option(help="Model or record to use, counting from 1. Default: 1.")
    ] = None,
    chains: Annotated[
        str | None, typer.Option(help="IDs of the chains to retain, such as A,B. Default: all.")
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME[=SMILES]",
            help="Retain the ions, water or ligands of this residue name; a ligand without "
            "hydrogens needs its SMILES. Repeat the option for several.",
        ),
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Write a complete all-atom PDB file.

    Adds missing atoms and hydrogens, and reports everything that it adds and removes.
    """
    from cgplugin.workflows.prepare import prepare

    structure = prepare(
        molecule,
        output,
        sequence=sequence,
        caps=caps,
        ph=ph,
        model=model,
        chains=(chains or "").replace(",", " ").split(),
        keep=keep or (),
        overwrite=overwrite,
    )
    print_lines(*structure.notes or ["The input is complete"])
    print(f"Wrote {len(structure):,} atoms to {output}")
