"""Render Jinja templates to HTML and Matplotlib figures to PNG."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from cgplugin.runtime.files import write_atomically
from cgplugin.units import format_time

_PACKAGE = "cgplugin.reports"
_DPI = 110


def render_template(template: str, package: str = _PACKAGE, /, **variables: Any) -> str:
    """Return the HTML of the file `template` in `package`, with all `variables` escaped.

    A template can include "head.html" and use the filters `png` (a figure as a data URI) and
    `time` (a time in fs as text). An undefined variable or attribute raises an error.
    """
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(p, ".") for p in (package, _PACKAGE)]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(png=_encode_data_uri, time=format_time)
    return environment.get_template(template).render(**variables)


def save_figure(figure: Figure, path: Path) -> None:
    """Write `figure` to `path` as a PNG file, atomically."""
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format="png", dpi=_DPI)


def _encode_data_uri(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=_DPI)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
