"""Arguments and options that several commands use."""

from pathlib import Path
from typing import Annotated, Any

import typer

from cgplugin.errors import InputError
from cgplugin.training.settings import Solvent
from cgplugin.units import parse_time

TIME_METAVAR = "TIME"


def create_time_option(help: str) -> Any:
    """Return an option that takes a time with its unit, and passes it to the command in fs."""

    def parse_value(text: str) -> float:
        try:
            return parse_time(text)
        except InputError as error:
            raise typer.BadParameter(str(error)) from None

    return typer.Option(parser=parse_value, metavar=TIME_METAVAR, help=help)


def create_output_option(help: str) -> Any:
    """Return the option --output, or -o."""
    return typer.Option("--output", "-o", help=help)


def parse_solvent(
    electrostatics: bool, permittivity: float | None, ionic_strength: float | None
) -> Solvent | None:
    """Return the solvent that screens the bead charges, or None without --electrostatics."""
    if electrostatics:
        return Solvent(permittivity, ionic_strength)
    if permittivity is not None or ionic_strength is not None:
        raise InputError("--permittivity and --ionic-strength require --electrostatics")
    return None


# Input and output
Model = Annotated[str, typer.Argument(help="A model file, or the name of a bundled model.")]
MoleculeName = Annotated[
    str | None,
    typer.Argument(
        help="A molecule, complex or periodic box: a PDB, mmCIF, SDF, MOL2 or FASTA file, a "
        "SMILES, or the name alanine-dipeptide."
    ),
]
Sequence = Annotated[
    str | None, typer.Option(help="Build a peptide from one-letter codes, such as AVGS.")
]
Caps = Annotated[bool, typer.Option("--caps", help="Cap the chain ends with ACE and NME.")]
Ph = Annotated[
    float | None, typer.Option(help="pH at which amino acids are protonated. Default: 7.")
]
OutputDirectory = Annotated[Path, create_output_option("Output directory.")]
OutputFile = Annotated[Path, create_output_option("Output file.")]
Resume = Annotated[bool, typer.Option("--resume", help="Continue an interrupted job.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace existing output.")]

# Execution
Seed = Annotated[int, typer.Option(min=0, help="Random seed.")]
Device = Annotated[
    str,
    typer.Option(help="Compute device: cpu, cuda, cuda:N, or torch (the GPU code, on the CPU)."),
]
Scheduler = Annotated[
    str | None, typer.Option(help="Run on a Dask cluster: its scheduler's address or .json file.")
]

# Simulation
Temperature = Annotated[float, typer.Option(help="Temperature in K.")]
Tempering = Annotated[
    float | None,
    typer.Option(metavar="KELVIN", help="Use parallel tempering, up to this temperature."),
]
ReferenceTime = Annotated[
    float | None,
    create_time_option(
        "All-atom simulation time, summed over walkers. Default: 18ns, less for larger molecules."
    ),
]
ForceFieldFiles = Annotated[
    list[str] | None,
    typer.Option(
        "--force-field",
        metavar="XML",
        help="OpenMM force-field file (repeat the option for several), mmff94, or an OpenFF name. "
        "Default: Amber ff99SB-ILDN, and for other molecules OpenFF if installed or else MMFF94, "
        "with OBC implicit solvent, or with TIP3P water in a periodic box.",
    ),
]
SystemFile = Annotated[
    Path | None, typer.Option(help="Serialized OpenMM System, instead of --force-field.")
]
Calculator = Annotated[
    str | None,
    typer.Option(metavar="MODULE:NAME", help="ASE calculator, instead of --force-field."),
]
CalculatorOptions = Annotated[
    str | None, typer.Option(metavar="JSON", help="Keyword arguments of the ASE calculator.")
]
Vacuum = Annotated[bool, typer.Option("--vacuum", help="Simulate the molecule without solvent.")]

# Mapping
Beads = Annotated[
    str,
    typer.Option(
        help="Mapping from atoms to beads: moinn (learned), moinn:N (at most N heavy atoms per "
        "bead), atoms, heavy, residue, ca, molecule, a mapping file, or a MoINN model."
    ),
]
Select = Annotated[
    str | None,
    typer.Option(help="Atoms to keep, as an MDAnalysis selection such as 'protein'. Default: all."),
]
Charge = Annotated[
    int | None, typer.Option(help="Total charge in e, for input that does not specify it.")
]
Electrostatics = Annotated[
    bool,
    typer.Option(
        "--electrostatics", help="Use predicted bead charges, with screened Coulomb interactions."
    ),
]

# Training
PresetName = Annotated[
    str,
    typer.Option(help="Network size: default, or the published networks paper and atomistic."),
]
Cutoff = Annotated[
    float | None,
    typer.Option(help="Network cutoff in Å. Default: the preset's, increased for coarse beads."),
]
Epochs = Annotated[
    int | None,
    typer.Option(min=1, help="Number of training epochs. Default: depends on the data set's size."),
]
RefineRounds = Annotated[
    int,
    typer.Option(
        min=0, help="Number of relative-entropy refinement rounds. 0 also skips validation."
    ),
]
Permittivity = Annotated[
    float | None,
    typer.Option(
        help="Relative permittivity of the solvent, for --electrostatics. Default: that of the "
        "reference, or else 78.4."
    ),
]
IonicStrength = Annotated[
    float | None,
    typer.Option(
        help="Ionic strength in mol/L at which the model runs, for --electrostatics. Default: "
        "that of the reference."
    ),
]
