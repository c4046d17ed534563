"""Describe a force field in a few labeled lines, for the terminal and the HTML report."""

from collections import Counter

import numpy as np

from cgplugin.cg.forcefield import ForceField
from cgplugin.cg.mapping import Mapping
from cgplugin.units import BAR

_MAX_LISTED_BEADS = 80


def describe_beads(mapping: Mapping) -> str:
    """Return one line with the bead and atom counts, and the beads' types."""
    counts, names = Counter(mapping.types), " ".join(mapping.types)
    if mapping.molecule_count > 1 or len(mapping) > _MAX_LISTED_BEADS:
        names = ", ".join(f"{count:,} {name}" for name, count in counts.items())
    return (
        f"{len(mapping):,} beads of {len(counts)} type{'s' * (len(counts) > 1)} from "
        f"{len(mapping.molecule):,} atoms: {names}"
    )


def describe_force_field(force_field: ForceField) -> dict[str, str]:
    """Return the terms, conditions and training history of `force_field`, as text by label."""
    mapping, provenance = force_field.mapping, force_field.provenance
    terms = [
        f"{len(t)} {role.replace('_', ' ')}" for role, t in force_field.prior.items() if len(t)
    ]
    lines = {
        "Mapping": describe_beads(mapping),
        "Prior": ", ".join(terms + ["non-bonded tables"] * bool(force_field.nonbonded)) or "none",
        "Network": str(force_field.network.architecture) if force_field.network else "none",
        "Temperature": f"{force_field.temperature:g} K",
        "Time step": f"{force_field.timestep:g} fs",
    }
    if "reference" in provenance:
        lines["Reference"] = provenance["reference"]
    if force_field.verdict:
        lines["Verdict"] = str(force_field.verdict)
    if (cell := force_field.cell) is not None:
        lengths = " × ".join(f"{length:.2f}" for length in np.linalg.norm(cell, axis=1))
        lines["Box"] = f"{mapping.molecule_count:,} molecules in {lengths} Å"
    if "pressure" in provenance:
        offset = force_field.pressure_offset / BAR
        lines["Pressure"] = f"{provenance['pressure']:g} bar, after a correction of {-offset:+,.0f}"
    if metrics := provenance.get("distillation"):
        lines |= {
            "Distilled": f"{metrics['speed_up']:.1f} times the ns/day of its teacher",
            "Force error": f"{metrics['force_error']:.4f} eV/Å; without a network, "
            f"{metrics['network_force']:.4f}",
            "Energy error": f"{metrics['energy_error_kt']:.2f} kT in the total energy",
        }
        if cell is None:  # in a periodic system it grows with the size, and is uninformative
            lines["JS divergence"] = f"{metrics['js_divergence']:.4f}, of the joint distribution"
    if provenance.get("data_sets", 1) > 1:
        lines["Types"] = f"{' '.join(mapping.type_names)}, from {provenance['data_sets']} data sets"
    if provenance.get("data_sets_with_forces") == 0:
        lines["Training"] = "by relative entropy alone, from the priors; the data had no forces"
    if "imported" in provenance:
        lines["Imported from"] = provenance["imported"]
    if coulomb := force_field.electrostatics:
        lines["Bead charges"] = (
            f"{' '.join(f'{charge:+.3f}' for charge in coulomb.charges)} e, screened by a "
            f"permittivity of {coulomb.permittivity:g} and {coulomb.ionic_strength:g} mol/L of salt"
        )
    if test := provenance.get("timestep_test"):
        lines["Time step"] += (
            f", with a configurational temperature bias of {test['temperature_bias']:+.1%} "
            f"± {test['standard_error']:.1%}"
        )
    if losses := provenance.get("validation_loss"):
        values = (f"{name.replace('_', ' ')} {loss:.3f}" for name, loss in losses.items())
        lines["Validation loss"] = ", ".join(values) + " (eV²/Å²)"
    if scores := provenance.get("refinement_scores"):
        lines["Refinement"] = (
            f"kept round {provenance['refinement_round']}; validation JS divergence after rounds "
            f"0 to {len(scores) - 1}: {', '.join(f'{score:.2g}' for score in scores)}"
        )
    return lines
