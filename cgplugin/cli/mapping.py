"""The `map` command."""

from pathlib import Path
from typing import Annotated

import typer

from cgplugin.cli import options
from cgplugin.cli.display import print_lines, print_summary, progress_display


def run_map_command(
    topology: Annotated[
        Path,
        typer.Argument(
            help="A PDB, GRO, TPR, PRMTOP, PSF or LAMMPS data file, or a trajectory that names its "
            "atoms."
        ),
    ],
    output: options.OutputFile,
    trajectories: Annotated[
        list[Path] | None,
        typer.Argument(
            help="TRR, XTC, DCD, NetCDF, mdcrd, PDB, LAMMPS, H5MD, MDTraj, ASE, NumPy or cgplugin "
            "trajectories. Default: TOPOLOGY."
        ),
    ] = None,
    beads: options.Beads = "moinn",
    select: options.Select = None,
    units: Annotated[
        str | None,
        typer.Option(
            help="Units of a trajectory that does not specify them: LENGTH,ENERGY as in nm,kJ/mol, "
            "or LAMMPS's real, metal or electron."
        ),
    ] = None,
    forces: Annotated[
        list[Path] | None,
        typer.Option(help="A .npy file of forces; repeat it for each .npy file of positions."),
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(help="Temperature in K, if the trajectory does not specify it.")
    ] = None,
    pressure: Annotated[
        float | None, typer.Option(help="Pressure in bar, if the trajectory does not specify it.")
    ] = None,
    ionic_strength: Annotated[
        float | None,
        typer.Option(
            help="Ionic strength in mol/L. Default: from the trajectory, or from the ions in the "
            "topology."
        ),
    ] = None,
    timestep: Annotated[
        float | None,
        options.create_time_option(
            "Time step (dt) of an AMBER run, to align its forces with its positions. Default: "
            "inferred from the constrained bonds."
        ),
    ] = None,
    ignore_forces: Annotated[
        bool, typer.Option("--ignore-forces", help="Map only the positions.")
    ] = False,
    electrostatics: options.Electrostatics = False,
    charge: options.Charge = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Map all-atom trajectories to a data set of beads.

    The mapping is written next to the data set, as a text file that you can edit and pass to
    --beads.
    """
    from cgplugin.reports.summary import describe_beads
    from cgplugin.workflows.mapping import list_mapping_outputs, map_trajectories

    with progress_display() as progress:
        data = map_trajectories(
            topology,
            trajectories or [topology],
            output,
            beads=beads,
            select=select,
            units=units,
            forces=forces or (),
            temperature=temperature,
            pressure=pressure,
            ionic_strength=ionic_strength,
            timestep=timestep,
            ignore_forces=ignore_forces,
            electrostatics=electrostatics,
            charge=charge,
            overwrite=overwrite,
            progress=progress,
        )
    print_summary({"Mapping": describe_beads(data.mapping)})
    paths = ", and ".join(map(str, [output, *list_mapping_outputs(output, beads)]))
    print_lines(*data.notes, f"Wrote {len(data):,} frames to {paths}")
