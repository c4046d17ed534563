"""The `cgplugin` program: command registration, and one-line errors with their exit statuses."""

import atexit
import errno
import gc
import io
import sys
from typing import Annotated, NoReturn

import typer

import cgplugin
from cgplugin.cli import (
    build,
    mapping,
    moinn,
    multipoles,
    prepare,
    reference,
    running,
    schnetpack,
    training,
)
from cgplugin.cli.app import app
from cgplugin.cli.display import print_failures
from cgplugin.errors import CGPluginError, ValidationError

_ERROR_STATUS, _USAGE_STATUS, _VALIDATION_STATUS = 1, 2, 3
_INTERRUPT_STATUS = 130  # Typer's status after Ctrl-C
_RESUME_ADVICE = "run the same command with --resume to continue"

app.command("prepare")(prepare.run_prepare_command)
app.command("build")(build.run_build_command)
app.command("reference")(reference.run_reference_command)
app.command("map")(mapping.run_map_command)
app.command("train")(training.run_train_command)
app.command("distill")(training.run_distill_command)
app.command("run")(running.run_dynamics_command)
app.command("compare")(running.run_compare_command)
app.command("info")(running.run_info_command)
app.command("multipoles")(multipoles.run_multipoles_command)
app.command("label")(multipoles.run_label_command)
app.command("train-multipoles")(multipoles.run_train_multipoles_command)
app.command("score-multipoles")(multipoles.run_score_multipoles_command)
app.command("moieties")(moinn.run_moieties_command)
app.command("select")(moinn.run_select_command)
app.command("reaction-coordinate")(moinn.run_reaction_coordinate_command)
app.command("train-moinn")(moinn.run_train_moinn_command)
app.command("import-schnetpack")(schnetpack.run_import_command)


@app.callback(invoke_without_command=True)
def _print_version_or_help(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """Learned coarse-grained force fields and atomic multipoles.

    Every TIME value needs a unit (fs, ps, ns or us), as in 10ns.
    """
    if context.invoked_subcommand is None:
        print(cgplugin.__version__ if version else context.get_help())


def main() -> None:
    """Run the command in `sys.argv` and exit, reporting an expected error as one line."""
    # Importing Numba and torch creates a million objects, none of which is cyclic garbage.
    gc.set_threshold(50_000)
    atexit.register(_skip_final_collections)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a log's encoding may lack Å and φ
    try:
        status = app(prog_name="cgplugin", standalone_mode=False)
    except typer.TyperException as error:
        _exit_with_error(error.format_message(), _USAGE_STATUS)
    except ValidationError as error:
        _exit_with_error(str(error), _VALIDATION_STATUS)
    except CGPluginError as error:
        _exit_with_error(str(error))
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            advice = _RESUME_ADVICE if _is_resumable() else "run the same command again"
            _exit_with_error(f"the disk is full; free some space, and {advice}")
        _exit_with_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except MemoryError as error:
        _exit_with_error(f"out of memory{f' ({error})' if str(error) else ''}; use a smaller job")
    if status == _INTERRUPT_STATUS:
        _exit_with_error("interrupted" + f"; {_RESUME_ADVICE}" * _is_resumable(), status)
    sys.exit(status)


def _skip_final_collections() -> None:
    """Shorten the exit, unless Triton is loaded: its bindings report frozen objects as leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


def _is_resumable() -> bool:
    """Return whether the command in `sys.argv` has the option --resume."""
    commands = typer.main.get_group(app).commands
    return any(
        "--resume" in parameter.opts
        for name in commands.keys() & sys.argv[1:2]
        for parameter in commands[name].params
    )


def _exit_with_error(message: str, status: int = _ERROR_STATUS) -> NoReturn:
    print_failures("error:", [message])
    sys.exit(status)
