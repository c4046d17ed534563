"""The `import-schnetpack` command, which is the only one that loads a pickle."""

from pathlib import Path
from typing import Annotated

import typer

from cgplugin.cli import options
from cgplugin.cli.display import print_summary


def run_import_command(
    model: Annotated[
        Path, typer.Argument(help="SchNetPack's best_model file, from a source that you trust.")
    ],
    structure: Annotated[Path, typer.Argument(help="Start structure as an XYZ, PDB or GRO file.")],
    output: options.OutputFile,
    units: Annotated[
        str, typer.Option(help="Units of the model as LENGTH,ENERGY, such as angstrom,kcal/mol.")
    ],
    temperature: options.Temperature = 300.0,
    timestep: Annotated[
        float | None, options.create_time_option("Time step to store in the model. Default: 0.5fs.")
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Convert a SchNet from SchNetPack into a force field.

    The model file is a pickle, so loading it runs any code that it contains.
    """
    from ase import Atoms

    from cgplugin.io.topology import read_structure
    from cgplugin.reports.summary import describe_force_field
    from cgplugin.runtime.outputs import reserve_files
    from cgplugin.schnetpack import import_schnet, load_pickled_model

    with reserve_files([output], inputs=[model, structure], overwrite=overwrite):
        start = read_structure(structure)
        atoms = Atoms(start.molecule.numbers, start.positions, cell=start.cell)
        atoms.pbc = atoms.cell.array.any(axis=1)
        force_field = import_schnet(
            load_pickled_model(model),
            atoms,
            units,
            temperature=temperature,
            timestep=timestep or 0.5,
        )
        force_field.save(output)
    print_summary(describe_force_field(force_field))
    print(f"Wrote {output}")
