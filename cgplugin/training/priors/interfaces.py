"""The prior terms between the molecules of a complex."""

from collections.abc import Sequence

import numpy as np

from cgplugin.cg.complexes import compute_max_distances, find_links
from cgplugin.cg.dataset import Dataset
from cgplugin.cg.prior import INTERVAL_COUNT, Prior, Terms
from cgplugin.errors import InputError
from cgplugin.numerics.geometry import compute_distances
from cgplugin.numerics.splines import tabulate_with_harmonic_extrapolation
from cgplugin.training.priors.bonded import CONTACT_STIFFNESS_FRACTION, tabulate_contact
from cgplugin.training.priors.native_contacts import find_interface_contacts
from cgplugin.units import compute_thermal_energy

_THERMAL_EXTENSION = 0.3  # Å beyond a restraint's flat part, at which its energy is kT/2
_MAX_FRAME_COUNT = 2_000  # of each data set, for the contacts
_RIGID_BODY_MODE_COUNT = 6


def fit_interface_terms(datasets: Sequence[Dataset], prior: Prior) -> Prior:
    """Return the terms that hold a complex together, or none if the data is not of a complex.

    Without a box, any finite binding energy lets the molecules separate for good. The
    "distance_restraints" prevent that, and are zero at every distance in the data. A chain with
    native contacts in `prior` also gets "interface_contacts", which keep its partners' poses.
    """
    links = [find_links(data) if data.cells is None else None for data in datasets]
    if (pairs := next((pairs for pairs in links if pairs is not None), None)) is None:
        return {}
    if (system_count := len({(d.mapping.types, d.mapping.bonds) for d in datasets})) > 1:
        raise InputError(
            "the restraints of a complex belong to its molecules, so all data sets must hold the "
            f"same complex; got {system_count} different systems"
        )
    kt = compute_thermal_energy(datasets[0].temperature)
    stiffnesses = 0.0, kt / _THERMAL_EXTENSION**2
    tables = [
        tabulate_with_harmonic_extrapolation(np.zeros_like, r - 1, r, INTERVAL_COUNT, stiffnesses)
        for r in np.max([compute_max_distances(data, pairs) for data in datasets], axis=0)
    ]
    terms = {"distance_restraints": Terms.from_tables(pairs, tables)}
    if "contacts" not in prior:
        return terms
    samples = [data.subsample(_MAX_FRAME_COUNT) for data in datasets]
    positions = np.concatenate([data.positions for data in samples])
    weights = np.concatenate([data.weights / data.weights.mean() for data in samples])
    contacts = find_interface_contacts(datasets[0].mapping, positions, prior["contacts"].beads)
    if len(contacts):
        # By equipartition, the restraints are then no stiffer than the relative rigid motions.
        mode_count = _RIGID_BODY_MODE_COUNT * len(pairs)
        fraction = min(CONTACT_STIFFNESS_FRACTION, mode_count / len(contacts))
        lengths = compute_distances(positions, contacts).T
        tables = [tabulate_contact(row, weights, fraction * kt) for row in lengths]
        terms["interface_contacts"] = Terms.from_tables(contacts, tables)
    return terms
