"""The commands that predict multipoles, compute labels, and train and score multipole models."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from cgplugin.cli import options
from cgplugin.cli.display import (
    format_molecule_count,
    print_failures,
    print_lines,
    print_notes,
    print_summary,
    progress_display,
)
from cgplugin.cli.distributed import start_training
from cgplugin.cli.options import create_output_option
from cgplugin.errors import InputError

Source = Annotated[
    str,
    typer.Argument(
        metavar="INPUT",
        help="A SMILES, or a .smi, .csv, .tsv, .sdf, .mol2, .xyz or .pdb file, optionally gzipped.",
    ),
]
Labels = Annotated[
    list[Path],
    typer.Argument(help="Files from `cgplugin label`, or SPICE, QMDFAM or ANI-1x files."),
]
Potentials = Annotated[
    Path | None, typer.Option(help="QMDFAM's separate file of electrostatic potentials.")
]


def run_multipoles_command(
    source: Source,
    output: Annotated[
        Path,
        create_output_option(
            "Output file. Its suffix selects the content: multipoles in .json or .extxyz, the "
            "potential in .cube, point charges in .sdf or .mol2, or local-frame multipoles in .xml "
            "(OpenMM) or .key (Tinker)."
        ),
    ],
    picture: Annotated[
        Path | None,
        typer.Option(help="Plot the first molecule's surface potential to a .png, .svg or .pdf."),
    ] = None,
    charge: options.Charge = None,
    conformers: Annotated[
        int,
        typer.Option(
            help="Number of conformers to fit or average over: the input geometry, and generated "
            "ones."
        ),
    ] = 1,
    charges: Annotated[
        str | None,
        typer.Option(
            help="Point charges: fitted (to the potential; the default) or mbis. With this option, "
            "an .xml file holds charges instead of multipoles."
        ),
    ] = None,
    sites: Annotated[
        bool,
        typer.Option(
            "--sites",
            help="Write fitted charges with virtual sites for σ-holes and lone pairs to .xml.",
        ),
    ] = False,
    average: Annotated[
        bool, typer.Option(help="Average local-frame multipoles over equivalent atoms.")
    ] = True,
    first_type: Annotated[
        int, typer.Option(help="Number of the first atom type in .xml and .key files.")
    ] = 501,
    model: Annotated[
        str, typer.Option(help="A multipole model file, or the name of a bundled model.")
    ] = "multipoles",
    device: options.Device = "cpu",
    scheduler: options.Scheduler = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Predict and export multipoles or point charges."""
    from cgplugin.electrostatics.export.formats import ExportOptions
    from cgplugin.electrostatics.export.workflow import predict_file
    from cgplugin.multipoles.reports.summary import describe_prediction

    with progress_display() as progress:
        summary = predict_file(
            source,
            output,
            picture=picture,
            model=model,
            charge=charge,
            options=ExportOptions(conformers, charges, sites, average, first_type),
            device=device,
            scheduler=scheduler,
            overwrite=overwrite,
            progress=progress,
        )
    print_notes(summary.notes)
    if summary.first_prediction and summary.molecule_count == 1:
        print_lines(describe_prediction(summary.first_prediction))
    paths = " and ".join(map(str, summary.paths))
    print(f"Wrote {format_molecule_count(summary.molecule_count)} to {paths}")
    if summary.caveat:
        print(summary.caveat)
    _exit_on_failures(summary.failures)


def run_label_command(
    source: Source,
    output: Annotated[Path, create_output_option("Output .safetensors file.")],
    charge: options.Charge = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Number of worker processes. Default: one per core.")
    ] = None,
    memory: Annotated[float, typer.Option(min=0.5, help="Memory per worker in GB.")] = 4.0,
    scheduler: options.Scheduler = None,
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Compute DFT labels for training a multipole model.

    The labels are MBIS multipoles and the electrostatic potential at PBE0/def2-TZVP, from PySCF.
    """
    from cgplugin.chemistry.inputs import to_structure
    from cgplugin.chemistry.records import get_source_path, prepare_records, read_records
    from cgplugin.multipoles.labels.workflow import label_structures, reserve_labels

    with (
        reserve_labels(
            output, inputs=[get_source_path(source)], resume=resume, overwrite=overwrite
        ),
        progress_display() as progress,
    ):
        structures, input_failures = prepare_records(
            read_records(source), lambda molecule: to_structure(molecule, charge), progress
        )
        print_notes(Counter(note for s in structures.values() for note in s.notes))
        label_failures = label_structures(
            list(structures.values()),
            output,
            workers=workers,
            megabytes=1000 * memory,
            scheduler=scheduler,
            resume=resume,
            overwrite=overwrite,
            progress=progress,
        )
    if labeled_count := len(structures) - len(label_failures):
        print(f"Wrote the labels of {format_molecule_count(labeled_count)} to {output}")
    _exit_on_failures(input_failures + label_failures)


def run_train_multipoles_command(
    data: Labels,
    output: options.OutputDirectory,
    initial_model: Annotated[
        str | None, typer.Option("--from", help="A model to fine-tune, such as multipoles.")
    ] = None,
    architecture: Annotated[
        str | None,
        typer.Option(help="Network: equivariant (the default), or pilnet for published PIL-Net."),
    ] = None,
    constraint: Annotated[
        str | None,
        typer.Option(help="Physical constraints of PIL-Net: soft (the default), hard or none."),
    ] = None,
    epochs: options.Epochs = None,
    learning_curve: Annotated[
        bool, typer.Option("--learning-curve", help="Also train on 1/8, 1/4 and 1/2 of the data.")
    ] = False,
    esp: Potentials = None,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Train or fine-tune a multipole model.

    The model is scored on molecules that are excluded from training.
    """
    from cgplugin.multipoles.architectures import choose_architecture
    from cgplugin.multipoles.model import as_multipole_model
    from cgplugin.multipoles.reports import summary
    from cgplugin.multipoles.training.workflow import MultipoleTrainingSettings, train_from_files

    if initial_model and (architecture or constraint):
        raise InputError(
            "--from keeps its model's architecture; omit --architecture and --constraint"
        )
    start = (
        as_multipole_model(initial_model)
        if initial_model
        else choose_architecture(architecture, constraint)
    )
    with start_training(device) as progress:
        model, scores = train_from_files(
            data,
            output,
            MultipoleTrainingSettings(start, epochs, learning_curve, seed),
            esp=esp,
            device=device,
            resume=resume,
            overwrite=overwrite,
            progress=progress,
        )
    print_summary(summary.describe_multipoles(model) | summary.describe_scoring(scores))
    print_lines(*summary.format_score_table(scores))
    print(f"\nWrote {output / 'model.safetensors'} and {output / 'report.html'}")


def run_score_multipoles_command(
    model: options.Model,
    data: Labels,
    output: Annotated[
        Path | None, create_output_option("Output directory for an HTML report. Default: none.")
    ] = None,
    esp: Potentials = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Score a multipole model against labels."""
    from cgplugin.multipoles.reports import summary
    from cgplugin.multipoles.training.workflow import score_files

    with progress_display() as progress:
        scores = score_files(model, data, output, esp=esp, overwrite=overwrite, progress=progress)
    print_summary(summary.describe_scoring(scores))
    print_lines(*summary.format_score_table(scores))
    if output:
        print(f"\nWrote {output / 'report.html'}")


def _exit_on_failures(failures: list[str]) -> None:
    if failures:
        print_failures("error:", failures)
        raise typer.Exit(1)
