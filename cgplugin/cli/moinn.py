"""The commands that train MoINN and apply its atom types."""

from typing import TYPE_CHECKING, Annotated

import typer

from cgplugin.cli import options
from cgplugin.cli.display import (
    format_molecule_count,
    print_failures,
    print_notes,
    print_summary,
    progress_display,
)
from cgplugin.cli.distributed import start_training
from cgplugin.errors import InputError

if TYPE_CHECKING:
    from cgplugin.io.libraries import Library

Source = Annotated[
    str,
    typer.Argument(
        metavar="INPUT",
        help="A .sdf, .xyz, .extxyz, .smi, .csv, .tsv, .mol2 or .pdb file, optionally gzipped, a "
        ".db or .traj file, a SMILES, or qm9.",
    ),
]
Model = Annotated[str, typer.Option(help="A MoINN model file, or the name of a bundled model.")]
Sample = Annotated[
    int | None, typer.Option(min=1, help="Use a random sample of this many molecules.")
]


def run_moieties_command(
    source: Source,
    output: options.OutputDirectory,
    model: Model = "moinn",
    bead_size: Annotated[
        int | None,
        typer.Option(min=1, help="Also find and draw beads of at most this many heavy atoms."),
    ] = None,
    sample: Sample = None,
    pictures: Annotated[
        int, typer.Option(min=0, help="Number of molecules to draw, starting with the first.")
    ] = 1_000,
    overwrite: options.Overwrite = False,
) -> None:
    """Find, draw and count the moieties of molecules."""
    from cgplugin.reports.moieties.writers import describe_statistics
    from cgplugin.workflows.moieties import find_moieties

    with progress_display() as progress:
        statistics = find_moieties(
            source,
            output,
            model=model,
            bead_size=bead_size,
            sample=sample,
            pictures=pictures,
            overwrite=overwrite,
            progress=progress,
        )
    _print_input_messages(statistics.library)
    print_summary(describe_statistics(statistics))
    print(f"Wrote {output / 'molecules.csv'} and {output / 'report.html'}")


def run_select_command(
    source: Source,
    output: options.OutputDirectory,
    count: Annotated[int, typer.Option("--count", "-n", help="Number of molecules to select.")],
    method: Annotated[
        str,
        typer.Option(
            help="Selection method: reconstruction, or the baselines random, stratified and "
            "k-medoids."
        ),
    ] = "reconstruction",
    model: Annotated[
        str | None,
        typer.Option(
            help="MoINN model. Default: moinn-qm9-end-to-end for molecules like those of QM9, and "
            "otherwise moinn."
        ),
    ] = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Select a representative subset of molecules."""
    from cgplugin.io.subsets import get_subset_suffix
    from cgplugin.workflows.selection import select_molecules

    with progress_display() as progress:
        library = select_molecules(
            source,
            count,
            output,
            method=method,
            model=model,
            seed=seed,
            overwrite=overwrite,
            progress=progress,
        ).library
    _print_input_messages(library)
    subset = output / f"subset{get_subset_suffix(source)}"
    print(f"Wrote {count:,} of {format_molecule_count(len(library))} to {subset}")
    print(f"Wrote {output / 'selected.csv'} and {output / 'selection.png'}")


def run_reaction_coordinate_command(
    source: Annotated[
        str,
        typer.Argument(
            metavar="INPUT", help="A trajectory as a .xyz, .extxyz, .traj, .db, .sdf or .pdb file."
        ),
    ],
    output: options.OutputDirectory,
    model: Model = "moinn",
    overwrite: options.Overwrite = False,
) -> None:
    """Compute a reaction coordinate from atom types."""
    from cgplugin.workflows.reaction import reaction_coordinate

    with progress_display() as progress:
        result = reaction_coordinate(
            source, output, model=model, overwrite=overwrite, progress=progress
        )
    print_failures("skipped:", result.failures)
    is_changed = result.types[0] != result.types[-1]
    print_summary(
        {
            "Frames": f"{len(result.frame_numbers):,}",
            "Atoms that change type": f"{sum(is_changed)} of {len(is_changed)}, from first to last",
            "Variance explained": f"{result.coordinate.explained_variance_ratio:.0%}; "
            f"{result.adjacency.explained_variance_ratio:.0%} for the adjacency baseline",
        }
    )
    print(f"Wrote {output / 'coordinate.csv'} and {output / 'coordinate.png'}")


def run_train_moinn_command(
    source: Source,
    output: options.OutputFile,
    variant: Annotated[
        str | None,
        typer.Option(
            help="end-to-end or pretrained. Default: pretrained with --features or --energy, and "
            "otherwise end-to-end."
        ),
    ] = None,
    features: Annotated[
        str | None,
        typer.Option(help="A MoINN model whose features are reused unchanged, such as moinn-qm9."),
    ] = None,
    energy: Annotated[
        str | None,
        typer.Option(help="Name of the property to pretrain the features on. Default: energy."),
    ] = None,
    energy_unit: Annotated[
        str | None, typer.Option(help="Unit of that property, if the file does not specify it.")
    ] = None,
    preset: Annotated[
        str, typer.Option(help="Network size: default, or paper for the published network.")
    ] = "default",
    objective: Annotated[
        str, typer.Option(help="Loss function: moinn, or the baselines mincut and diffpool.")
    ] = "moinn",
    types: Annotated[int, typer.Option(help="Maximum number of atom types, K.")] = 100,
    alpha: Annotated[
        float | None,
        typer.Option(help="Weight of the entropy loss. Default: 0.16 for --objective moinn."),
    ] = None,
    bond_cutoff: Annotated[
        float,
        typer.Option(help="Cutoff in Å of the min-cut loss. A longer one gives larger moieties."),
    ] = 1.8,
    bead_cutoff: Annotated[
        float, typer.Option(help="Distance in Å beyond which atoms share a type at no cost.")
    ] = 3.5,
    warm_up: Annotated[
        tuple[float, float] | None,
        typer.Option(
            metavar="CUT ENTROPY",
            help="Fractions of the training over which the weights of the cut loss and the entropy "
            "loss rise.",
        ),
    ] = None,
    epochs: options.Epochs = None,
    sample: Sample = None,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Train a MoINN model on molecules of any elements."""
    from cgplugin.cli.model_summary import describe_file
    from cgplugin.io.libraries import Energy
    from cgplugin.moinn.objective import Objective
    from cgplugin.training.moinn_settings import PRESETS, MoINNSettings
    from cgplugin.workflows.train_moinn import train_moinn

    if preset not in PRESETS:
        raise InputError(f"--preset must be {' or '.join(PRESETS)}, got {preset!r}")
    energy_property = Energy(energy or "energy", energy_unit) if energy or energy_unit else None
    variant = variant or ("pretrained" if features or energy_property else "end-to-end")
    loss = Objective(objective, bond_cutoff, bead_cutoff)
    settings = MoINNSettings(variant, PRESETS[preset], loss, types, alpha, epochs, warm_up, seed)
    with start_training(device) as progress:
        result = train_moinn(
            source,
            output,
            settings,
            features=features,
            energy=energy_property,
            sample=sample,
            device=device,
            resume=resume,
            overwrite=overwrite,
            progress=progress,
        )
    _print_input_messages(result.library)
    print_summary(describe_file(output))
    print(f"Wrote {output} and {result.chart}")


def _print_input_messages(library: "Library") -> None:
    print_notes(library.notes)
    print_failures("skipped:", library.failures)
