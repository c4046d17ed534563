"""The `train` and `distill` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cgplugin.cli import options
from cgplugin.cli.display import print_summary
from cgplugin.cli.distributed import start_training
from cgplugin.errors import ValidationError
from cgplugin.training.settings import DEFAULT_SETTINGS, Settings, get_preset

if TYPE_CHECKING:
    from cgplugin.cg.forcefield import ForceField


def run_train_command(
    data: Annotated[
        list[Path],
        typer.Argument(help="Data sets from `cgplugin map`. One force field is fitted to all."),
    ],
    output: options.OutputFile,
    temperature: Annotated[
        float | None,
        typer.Option(
            help="Temperature in K at which the data was sampled. Required if the data set does "
            "not specify it."
        ),
    ] = None,
    pressure: Annotated[
        float | None,
        typer.Option(
            help="Pressure in bar at which a liquid was sampled. Required if the data set does not "
            "specify it."
        ),
    ] = None,
    preset: options.PresetName = "default",
    cutoff: options.Cutoff = None,
    epochs: options.Epochs = None,
    refine_rounds: options.RefineRounds = DEFAULT_SETTINGS.refine_rounds,
    electrostatics: options.Electrostatics = False,
    permittivity: options.Permittivity = None,
    ionic_strength: options.IonicStrength = None,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Train a force field on mapped data sets.

    Fits the priors, trains the network by force matching, refines it by relative entropy, and
    selects a time step. The exit status is 3 if the model was written, but failed its validation.
    """
    solvent = options.parse_solvent(electrostatics, permittivity, ionic_strength)
    settings = Settings(get_preset(preset), epochs, refine_rounds, seed, solvent, cutoff, pressure)
    from cgplugin.cg.dataset import Dataset

    datasets = [Dataset.load(path).with_temperature(temperature) for path in data]
    from cgplugin.training.force_field import train  # imports torch, so the input is checked first

    with start_training(device) as progress:
        model = train(
            datasets,
            output,
            settings,
            device=device,
            resume=resume,
            overwrite=overwrite,
            progress=progress,
        )
    _report_model(model, output)


def run_distill_command(
    model: options.Model,
    output: options.OutputFile,
    features: Annotated[
        int, typer.Option(min=2, help="Number of features of the student network.")
    ] = 16,
    interactions: Annotated[
        int, typer.Option(min=1, help="Number of interaction layers of the student network.")
    ] = 2,
    cutoff: Annotated[
        float | None,
        typer.Option(
            help="Cutoff of the student network in Å. Default: the model's, and at least 7 without "
            "a periodic box."
        ),
    ] = None,
    frames: Annotated[
        int | None,
        typer.Option(
            min=50, help="Number of training frames. Default: depends on the system's size."
        ),
    ] = None,
    epochs: Annotated[int, typer.Option(min=1, help="Number of training epochs.")] = 20,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Distill a force field into a smaller, faster one.

    Reports the speedup and the errors of the new (student) network. The exit status is 3 if the
    model was written, but failed its validation.
    """
    from cgplugin.training.distillation import distill

    with start_training(device) as progress:
        student = distill(
            model,
            output,
            features=features,
            interactions=interactions,
            cutoff=cutoff,
            frames=frames,
            epochs=epochs,
            seed=seed,
            device=device,
            resume=resume,
            overwrite=overwrite,
            progress=progress,
        )
    _report_model(student, output)


def _report_model(model: "ForceField", output: Path) -> None:
    """Print the model's summary, and raise `ValidationError` if its verdict is a failure."""
    from cgplugin.reports.summary import describe_force_field

    print_summary(describe_force_field(model))
    print(f"Wrote {output}")
    if model.verdict and model.verdict.status == "failed":
        raise ValidationError(f"the model failed: {model.verdict.reason}; {output} was kept")
