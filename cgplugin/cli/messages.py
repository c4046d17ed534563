"""Translate the Python parameters that library messages name into command-line options."""

import ast
import re
import shlex
from functools import cache

import typer
from typer.core import TyperOption

from cgplugin.cli.app import app
from cgplugin.cli.options import TIME_METAVAR

_PARAMETER_PATTERN = re.compile(r"`([^`]*)`")


def translate_parameters(message: str) -> str:
    """Return `message` with each backticked `name` or `name=value` written as an option.

    For example, `overwrite=True` becomes --overwrite, and `beads='heavy'` becomes --beads heavy.
    Backticked text that matches no option of any command is left unchanged.
    """
    return _PARAMETER_PATTERN.sub(lambda match: _format_option(match[1]) or match[0], message)


@cache
def _collect_options() -> dict[str, TyperOption]:
    """Return the options of all commands, keyed by their long names with underscores."""
    return {
        option.opts[0].removeprefix("--").replace("-", "_"): option
        for command in typer.main.get_group(app).commands.values()
        for option in command.params
        if isinstance(option, TyperOption)
    }


def _format_option(text: str) -> str | None:
    """Return the command-line form of `name` or `name=value`, or None if it has none."""
    name, _, value_text = text.partition("=")
    if (option := _collect_options().get(name)) is None:
        return None
    flag = option.opts[0]
    if not value_text or (option.is_flag and value_text == "True"):
        return flag
    if option.is_flag or value_text == "None":
        return option.secondary_opts[0] if option.secondary_opts else None
    try:
        value = ast.literal_eval(value_text)
    except (SyntaxError, ValueError):  # a placeholder such as FILE, or an unquoted path
        return f"{flag} {value_text}"
    if option.metavar == TIME_METAVAR and not isinstance(value, str):
        return f"{flag} {value_text}fs"
    words = [shlex.quote(str(v)) for v in (value if isinstance(value, list | tuple) else [value])]
    return f"{flag} " + (f" {flag} " if option.multiple else " ").join(words)
