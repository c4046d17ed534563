"""The file formats that `cgplugin multipoles` writes, and the options that each one supports."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import NamedTuple

from cgplugin.chemistry import parsers
from cgplugin.chemistry.records import Record
from cgplugin.electrostatics.charges import PointCharges, check_method, fit_charges
from cgplugin.electrostatics.export import charge_files, multipole_files
from cgplugin.electrostatics.export.atom_types import FIRST_TYPE
from cgplugin.electrostatics.export.comments import MULTIPOLE_CAVEAT, format_charge_caveat
from cgplugin.electrostatics.export.forcefield_xml import format_charge_xml, format_multipole_xml
from cgplugin.electrostatics.export.tinker import format_tinker_key, format_tinker_xyz
from cgplugin.electrostatics.fixed import FixedMultipoles, fix_multipoles
from cgplugin.errors import InputError
from cgplugin.multipoles.conformers import check_conformer_count
from cgplugin.multipoles.model import MultipoleModel, Prediction
from cgplugin.runtime.progress import Progress

_CHARGE_OPTIONS = ("conformers", "charges")
_MULTIPOLE_OPTIONS = ("conformers", "average", "first_type")


@dataclass(frozen=True)
class ExportOptions:
    """How point charges and local-frame multipoles are derived from the predictions."""

    conformers: int = 1  # to fit or average over, including the input geometry
    charges: str | None = None  # "fitted" or "mbis"; in XML, they replace the multipoles
    sites: bool = False  # whether to fit off-center charges too
    average: bool = True  # whether to average multipoles over equivalent atoms
    first_type: int = FIRST_TYPE  # the number of the first atom type


class ExportContext(NamedTuple):
    """The input for rendering one molecule."""

    prediction: Prediction
    record: Record
    options: ExportOptions
    model: MultipoleModel
    progress: Progress

    def fit_point_charges(self) -> PointCharges:
        """Return the point charges that the options specify."""
        return fit_charges(
            self.prediction,
            self.options.conformers,
            sites=self.options.sites,
            method=self.options.charges or "fitted",
            model=self.model,
            progress=self.progress,
        )

    def fix_local_multipoles(self) -> FixedMultipoles:
        """Return the multipoles in local frames that force-field files can express."""
        return fix_multipoles(
            self.prediction,
            self.options.conformers,
            average=self.options.average,
            distant_references=False,
            model=self.model,
            progress=self.progress,
        )

    def get_original_text(self, parser: Callable) -> str:
        """Return the input record's text if `parser` reads its format, or else ""."""
        return self.record.text if self.record.parser is parser else ""


@dataclass(frozen=True)
class ExportFormat:
    """A file format: `header`, then the rendered molecules joined by `separator`, then `footer`."""

    render: Callable[[ExportContext], str]
    header: str = ""
    separator: str = ""
    footer: str = ""
    is_single_molecule: bool = False
    supported_options: tuple[str, ...] = ()  # fields of `ExportOptions`
    caveat: str = ""  # what the file omits
    companion: tuple[str, Callable[[Prediction], str]] | None = None  # a second file, by suffix
    relative_cost: int = 1  # of a molecule, relative to its prediction alone


def select_format(path: Path, options: ExportOptions) -> ExportFormat:
    """Return the format for `path`'s suffix. Raise `InputError` for an option that it ignores."""
    formats = _create_formats(options)
    if (file_format := formats.get(path.suffix.lower())) is None:
        raise InputError(f"`output` must end in one of {' '.join(formats)}, got {path}")
    for option in fields(options):
        name, value = option.name, getattr(options, option.name)
        if value != option.default and name not in file_format.supported_options:
            suffixes = " ".join(
                s for s, other in formats.items() if name in other.supported_options
            )
            raise InputError(
                f"`{name}={value!r}` does not apply to what {path} would hold; it applies to "
                f"{suffixes}"
            )
    return file_format


def _create_formats(options: ExportOptions) -> dict[str, ExportFormat]:
    method, first_type = options.charges or "fitted", options.first_type
    check_method(method, options.sites)
    check_conformer_count(options.conformers, options.average)
    if first_type < 1:
        raise InputError(f"`first_type` must be at least 1, got {first_type}")

    def create_charge_format(render: Callable[..., str], parser: Callable) -> ExportFormat:
        return ExportFormat(
            lambda context: render(context.fit_point_charges(), context.get_original_text(parser)),
            supported_options=_CHARGE_OPTIONS,
            caveat=format_charge_caveat(method),
            relative_cost=3,
        )

    charge_xml = ExportFormat(
        lambda context: format_charge_xml(context.fit_point_charges(), first_type),
        is_single_molecule=True,
        supported_options=(*_CHARGE_OPTIONS, "sites", "first_type"),
        caveat=format_charge_caveat(method),
    )
    multipole_xml = ExportFormat(
        lambda context: format_multipole_xml(context.fix_local_multipoles(), first_type),
        is_single_molecule=True,
        supported_options=_MULTIPOLE_OPTIONS,
        caveat=MULTIPOLE_CAVEAT,
    )
    extended_xyz = ExportFormat(
        lambda context: multipole_files.format_extended_xyz(
            context.prediction, context.record.number
        )
    )
    return {
        ".json": ExportFormat(
            lambda context: multipole_files.format_json_entry(
                context.prediction, context.record.number
            ),
            *multipole_files.JSON_DELIMITERS,
        ),
        ".extxyz": extended_xyz,
        ".xyz": extended_xyz,
        ".cube": ExportFormat(
            lambda context: multipole_files.format_cube(context.prediction), is_single_molecule=True
        ),
        ".sdf": create_charge_format(charge_files.format_sdf_record, parsers.parse_mol),
        ".mol2": create_charge_format(charge_files.format_mol2_record, parsers.parse_mol2),
        ".xml": charge_xml if options.charges or options.sites else multipole_xml,
        ".key": replace(
            multipole_xml,
            render=lambda context: format_tinker_key(context.fix_local_multipoles(), first_type),
            companion=(".xyz", lambda result: format_tinker_xyz(result.structure, first_type)),
        ),
    }
