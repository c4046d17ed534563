"""The pressure and the solvent of a training job: from its data, or from the user."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import isclose
from typing import Any

from cgplugin.cg.dataset import Dataset
from cgplugin.errors import InputError
from cgplugin.training.settings import Settings

_RELATIVE_TOLERANCE = 0.02  # so that 1 bar and 1 atm agree
_WATER_PERMITTIVITY = 78.4


def has_pressure(data: Dataset) -> bool:
    """Return whether the beads fill their cell as a liquid, whose pressure is then matched."""
    return data.cells is not None and data.mapping.is_liquid(data.cells.mean(0))


def resolve_conditions(
    settings: Settings, datasets: Sequence[Dataset], previous_identity: Mapping[str, Any]
) -> Settings:
    """Return `settings` with a liquid's pressure and the solvent's properties filled in.

    A value that neither `settings` nor the data states is taken from `previous_identity`, that of
    the job being resumed. Raises if it is still unknown, or if the pressures disagree. An unknown
    permittivity is that of water.
    """
    if pressures := [data.pressure for data in datasets if has_pressure(data)]:
        requested = settings.pressure
        if requested is None and None in pressures and previous_identity:
            requested = get_stored_pressure(previous_identity)
        settings = replace(settings, pressure=_resolve_pressure(requested, pressures))
    if (solvent := settings.electrostatics) and solvent.ionic_strength is None:
        ionic_strength = datasets[0].ionic_strength
        if ionic_strength is None:
            ionic_strength = (previous_identity.get("electrostatics") or {}).get("ionic_strength")
        if ionic_strength is None:
            raise InputError(
                "the reference does not state its salt concentration; pass it in mol/L, as in "
                "`ionic_strength=0.15`, or `ionic_strength=0` if it has no salt"
            )
        settings = replace(settings, electrostatics=replace(solvent, ionic_strength=ionic_strength))
    if (solvent := settings.electrostatics) and solvent.permittivity is None:
        permittivity = datasets[0].permittivity or _WATER_PERMITTIVITY
        settings = replace(settings, electrostatics=replace(solvent, permittivity=permittivity))
    return settings


def get_stored_pressure(identity: Mapping[str, Any]) -> float:
    """Return the pressure in bar of a liquid's stored job. In those files, null stands for 1."""
    return 1.0 if identity.get("pressure") is None else identity["pressure"]


def _resolve_pressure(requested: float | None, pressures: Sequence[float | None]) -> float:
    recorded = [pressure for pressure in pressures if pressure is not None]
    if requested is None and len(recorded) < len(pressures):
        raise InputError(
            "the liquid's reference does not state its pressure; pass it in bar: `pressure=1` if "
            "it ran at ambient pressure, or at a fixed volume that was equilibrated there"
        )
    expected = recorded[0] if requested is None else requested
    for pressure in recorded:
        if isclose(pressure, expected, rel_tol=_RELATIVE_TOLERANCE):
            continue
        if requested is None:
            raise InputError(
                f"the data sets differ in pressure ({expected:g} and {pressure:g} bar); "
                "train on those that agree"
            )
        raise InputError(
            f"`pressure` is {requested:g} bar, but the reference was sampled at {pressure:g} bar; "
            f"omit `pressure`, or run the reference at {requested:g} bar"
        )
    return expected
