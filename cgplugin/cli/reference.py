"""The `reference` command."""

from typing import Annotated

import typer

from cgplugin.cli import options
from cgplugin.cli.display import print_lines, progress_display
from cgplugin.units import format_time


def run_reference_command(
    molecule: options.MoleculeName = None,
    *,
    output: options.OutputDirectory,
    sequence: options.Sequence = None,
    caps: options.Caps = False,
    ph: options.Ph = None,
    time: options.ReferenceTime = None,
    temperature: options.Temperature = 300.0,
    force_field: options.ForceFieldFiles = None,
    flexible: Annotated[
        bool,
        typer.Option(
            "--flexible", help="Do not constrain bonds to hydrogen. `map --beads atoms` needs this."
        ),
    ] = False,
    vacuum: options.Vacuum = False,
    pressure: Annotated[
        float | None,
        typer.Option(help="Pressure in bar, of a periodic box; not with --system. Default: 1."),
    ] = None,
    system: options.SystemFile = None,
    calculator: options.Calculator = None,
    calculator_options: options.CalculatorOptions = None,
    save_every: Annotated[
        float | None, options.create_time_option("Interval between frames. Default: 0.2ps.")
    ] = None,
    walkers: Annotated[
        int | None,
        typer.Option(
            min=1, help="Number of parallel simulations. Default: 2 to 8, depending on --time."
        ),
    ] = None,
    seed: options.Seed = 0,
    scheduler: options.Scheduler = None,
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Simulate an all-atom reference trajectory.

    Writes positions, forces and energies. The torsions are biased, so that rare conformations are
    sampled too, and each frame has a statistical weight.
    """
    from cgplugin.dynamics.reference import (
        MIN_BIASED_TIME,
        load_start_structure,
        plan_reference,
        run_reference,
    )

    structure = load_start_structure(
        molecule,
        sequence=sequence,
        caps=caps,
        ph=ph,
        has_system=bool(system),
        has_calculator=bool(calculator),
    )
    print_lines(*(f"Note: {note}" for note in structure.notes))
    config = plan_reference(
        structure,
        time=time,
        temperature=temperature,
        force_field=force_field or (),
        flexible=flexible,
        system=system,
        calculator=calculator,
        calculator_options=calculator_options,
        save_every=save_every,
        walkers=walkers,
        seed=seed,
        vacuum=vacuum,
        pressure=pressure,
    )
    if parameters := config.settings.get("parameters"):
        print(f"Parameters: {parameters}")
    with progress_display() as progress:
        result = run_reference(
            config,
            output,
            scheduler=scheduler,
            resume=resume,
            overwrite=overwrite,
            progress=progress,
        )
    print(f"Wrote {result.frame_count:,} frames to {result.path}, and {output / 'topology.pdb'}")
    if len(config.sampler.torsions) and not config.schedule.learns_bias:
        print(f"The torsions are unbiased: the bias needs --time {format_time(MIN_BIASED_TIME)}.")
