"""The `run`, `compare` and `info` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cgplugin.cli import options
from cgplugin.cli.display import print_lines, print_summary, progress_display
from cgplugin.cli.options import create_output_option, create_time_option
from cgplugin.errors import InputError, ValidationError
from cgplugin.units import PICOSECOND, format_time

if TYPE_CHECKING:
    from cgplugin.dynamics.run import Run


def run_dynamics_command(
    model: options.Model,
    output: options.OutputDirectory,
    time: Annotated[
        float | None, create_time_option("Simulation time per replica. Default: 1ns.")
    ] = None,
    replicas: Annotated[
        int | None, typer.Option(help="Number of replicas. Default: 64, or 1 for a periodic box.")
    ] = None,
    molecules: Annotated[
        int | None,
        typer.Option(help="Number of molecules in a liquid's box. Default: as in the model."),
    ] = None,
    structure: Annotated[
        str | None,
        typer.Option(help="Atoms to map and start from: a GRO or XYZ file, or as for `prepare`."),
    ] = None,
    select: options.Select = None,
    beads: Annotated[
        str | None,
        typer.Option(help="Mapping of --structure, as for `map`. Default: as in training."),
    ] = None,
    temperature: Annotated[
        float | None,
        typer.Option(help="Temperature in K, within 10% of the model's. Default: the model's."),
    ] = None,
    tempering: options.Tempering = None,
    rungs: Annotated[
        int | None,
        typer.Option(
            help="Number of temperatures for --tempering. Default: depends on the system's size."
        ),
    ] = None,
    timestep: Annotated[
        float | None, create_time_option("Integration time step. Default: the model's.")
    ] = None,
    save_every: Annotated[
        float | None, create_time_option("Interval between frames. Default: 1ps.")
    ] = None,
    friction: Annotated[
        float | None, typer.Option(min=0, help="Langevin friction in 1/ps. Default: 1.")
    ] = None,
    start: Annotated[
        str | None,
        typer.Option(
            help="Start structures: boltzmann (equilibrium samples; the default), or minima "
            "(free-energy minima, as in the paper)."
        ),
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Random seed. Default: random.")] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, help="Number of threads. Default: one per core.")
    ] = None,
    device: options.Device = "cpu",
    scheduler: options.Scheduler = None,
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Run NVT Langevin dynamics with a force field."""
    from cgplugin.cg.forcefield import load_force_field
    from cgplugin.dynamics.run import RunOptions, check_run, load_resumed_model, run_dynamics
    from cgplugin.runtime.outputs import lock_directory

    if (structure and molecules is not None) or ((select or beads) and not structure):
        raise InputError("--select and --beads require --structure, and --molecules excludes it")
    friction = None if friction is None else friction / PICOSECOND
    run_options = RunOptions(
        time, replicas, timestep, save_every, friction, start, temperature, tempering, rungs, seed
    )
    force_field = load_force_field(model)
    with lock_directory(output):
        if structure:
            from cgplugin.workflows.structures import for_structure

            force_field = for_structure(
                force_field, structure, select=select, beads=beads, on_note=print_lines
            )
        elif molecules is not None:
            from cgplugin.dynamics.boxes import count_beads, with_molecules

            check_run(
                force_field,
                output,
                run_options,
                bead_count=count_beads(force_field, molecules),
                threads=threads,
                resume=resume,
                overwrite=overwrite,
            )
            force_field = with_molecules(force_field, molecules)
        elif resume:
            force_field = load_resumed_model(force_field, output)
        if force_field.verdict:
            print_summary({"Verdict": str(force_field.verdict)})
        with progress_display() as progress:
            run = run_dynamics(
                force_field,
                output,
                **run_options.to_keywords(),
                threads=threads,
                device=device,
                scheduler=scheduler,
                resume=resume,
                overwrite=overwrite,
                progress=progress,
            )
    _report_run(run, output)


def _report_run(run: "Run", output: Path) -> None:
    if run.settings["timestep"] > (timestep := run.force_field.timestep):
        print(f"The time step was longer than the tested {timestep:g} fs: averages may be biased.")
    if run.swap_counts:
        counts = zip(*run.swap_counts, strict=True)
        rates = (f"{accepted / max(attempted, 1):.0%}" for accepted, attempted in counts)
        print("Rungs at", *(f"{kelvin:.0f}" for kelvin in run.temperatures), "K; swaps", *rates)
        print(f"Averages at {run.temperatures[0]:g} K need {output / 'tempering-weights.npy'}.")
    print(
        f"Wrote {len(run.trajectory_paths)} × {format_time(run.time)} to {output} "
        f"(seed {run.settings['seed']}, {run.ns_per_day:,.0f} ns/day)"
    )


def run_compare_command(
    data: Annotated[Path, typer.Argument(help="The reference: a data set from `cgplugin map`.")],
    run_directory: Annotated[Path, typer.Argument(help="The output directory of `cgplugin run`.")],
    output: Annotated[
        Path | None, create_output_option("Output file. Default: report.html in RUN_DIRECTORY.")
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Compare a run with its reference in an HTML report.

    The report also shows a run of the prior alone. The exit status is 3 if the model fails the
    comparison.
    """
    from cgplugin.dynamics.run import REPORT
    from cgplugin.reports.comparison import summarize_comparison
    from cgplugin.workflows.compare import compare

    output = output or run_directory / REPORT
    with progress_display() as progress:
        comparison = compare(data, run_directory, output, overwrite=overwrite, progress=progress)
    print_lines(*summarize_comparison(comparison), f"Wrote {output}")
    if comparison.verdict.status == "failed":
        raise ValidationError(f"the model failed: {comparison.verdict.reason}; see {output}")


def run_info_command(model: options.Model) -> None:
    """Show a model's contents and provenance."""
    from cgplugin.cli.model_summary import describe_file
    from cgplugin.modelfile import locate_model

    print_summary(describe_file(locate_model(model)))
