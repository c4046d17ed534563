"""The `build` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cgplugin.cli import options
from cgplugin.cli.display import print_lines, print_summary
from cgplugin.cli.distributed import start_training
from cgplugin.cli.options import create_output_option, create_time_option
from cgplugin.errors import ValidationError
from cgplugin.training.settings import DEFAULT_SETTINGS, Settings, get_preset

if TYPE_CHECKING:
    from cgplugin.chemistry.structure import Structure

_MAX_SEQUENCE_NAME_LENGTH = 32


def run_build_command(
    molecule: options.MoleculeName = None,
    output: Annotated[
        Path | None,
        create_output_option("Output directory. Default: the input's name or formula, plus -cg."),
    ] = None,
    sequence: options.Sequence = None,
    caps: options.Caps = False,
    ph: options.Ph = None,
    beads: options.Beads = "moinn",
    select: options.Select = None,
    preset: options.PresetName = "default",
    cutoff: options.Cutoff = None,
    epochs: options.Epochs = None,
    refine_rounds: options.RefineRounds = DEFAULT_SETTINGS.refine_rounds,
    electrostatics: options.Electrostatics = False,
    permittivity: options.Permittivity = None,
    ionic_strength: options.IonicStrength = None,
    charge: options.Charge = None,
    reference_time: options.ReferenceTime = None,
    run_time: Annotated[
        float | None,
        create_time_option(
            "Coarse-grained simulation time per replica. Default: 2ns, less for larger molecules, "
            "and 200ps for a periodic box."
        ),
    ] = None,
    replicas: Annotated[
        int | None, typer.Option(help="Number of replicas. Default: 64, or 4 for a periodic box.")
    ] = None,
    tempering: options.Tempering = None,
    temperature: options.Temperature = 300.0,
    force_field: options.ForceFieldFiles = None,
    system: options.SystemFile = None,
    calculator: options.Calculator = None,
    calculator_options: options.CalculatorOptions = None,
    vacuum: options.Vacuum = False,
    pressure: Annotated[
        float | None,
        typer.Option(
            help="Pressure of a liquid in bar. Default: 1, or that of the barostat in --system."
        ),
    ] = None,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Build and validate a force field from a structure, a SMILES or a sequence.

    Runs the steps reference, map, train, run and compare in one directory. The exit status is 3 if
    all files were written, but the model did not pass the comparison with its reference.
    """
    solvent = options.parse_solvent(electrostatics, permittivity, ionic_strength)
    settings = Settings(get_preset(preset), epochs, refine_rounds, seed, solvent, cutoff, pressure)
    from cgplugin.dynamics.reference import load_start_structure
    from cgplugin.reports.comparison import summarize_comparison
    from cgplugin.reports.summary import describe_force_field
    from cgplugin.workflows.build import build

    with start_training(device) as progress:
        structure = load_start_structure(
            molecule,
            sequence=sequence,
            caps=caps,
            ph=ph,
            has_system=bool(system),
            has_calculator=bool(calculator),
        )
        print_lines(*(f"Note: {note}" for note in structure.notes))
        output = output or Path(f"{_choose_output_name(structure, molecule, sequence)}-cg")
        model, comparison = build(
            structure,
            output,
            beads=beads,
            select=select,
            settings=settings,
            charge=charge,
            reference_time=reference_time,
            run_time=run_time,
            replicas=replicas,
            tempering=tempering,
            temperature=temperature,
            force_field=force_field or (),
            system=system,
            calculator=calculator,
            calculator_options=calculator_options,
            vacuum=vacuum,
            device=device,
            resume=resume,
            overwrite=overwrite,
            progress=progress,
        )
    verdict, report = comparison.verdict, output / "report.html"
    print_summary({k: text for k, text in describe_force_field(model).items() if k != "Verdict"})
    print_lines(
        *summarize_comparison(comparison), f"Wrote {output / 'model.safetensors'} and {report}"
    )
    if verdict.status == "failed":
        raise ValidationError(
            f"the model failed: {verdict.reason}. Its files were kept; see {report}"
        )
    if verdict.status == "unchecked":
        raise ValidationError(
            f"the model could not be validated: {verdict.reason}. Its files were kept; repeat with "
            "--resume and a longer --run-time, or build again with a longer --reference-time"
        )


def _choose_output_name(structure: "Structure", molecule: str | None, sequence: str | None) -> str:
    """Return the file's stem, a short sequence, or else the formula. A SMILES is no safe name."""
    from cgplugin.chemistry.structure import format_hill_formula

    if molecule and structure.source:
        return Path(molecule.removesuffix(".gz")).stem
    if sequence and sequence.isalpha() and len(sequence) <= _MAX_SEQUENCE_NAME_LENGTH:
        return sequence
    return format_hill_formula(structure.numbers)
