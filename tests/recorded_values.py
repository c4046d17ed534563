"""Results of the bundled models. Version 0.2.0 wrote `data/recorded-values.json` from these."""

import numpy as np
from ase.build import molecule

import cgplugin
from cgplugin.ase import CGCalculator, MultipoleCalculator, bead_atoms
from cgplugin.dynamics.langevin import Replicas
from cgplugin.dynamics.starts import start_positions
from cgplugin.moinn.molecules import Molecules


def compute_force_field_values(name):
    beads = bead_atoms(name)
    beads.calc = CGCalculator(name)
    values = {"energy": beads.get_potential_energy(), "forces": beads.get_forces()[:16]}
    return values | ({"stress": beads.get_stress()} if beads.pbc.all() else {})


def compute_trajectory_values(name):
    """Return the first beads of two seeded replicas after 20 steps."""
    model = cgplugin.load(name)
    replicas = Replicas(model, start_positions(model, 2), seed=1)
    return {"positions": replicas.sample(20 * model.timestep, 20 * model.timestep)[0, :, :8]}


def compute_moinn_values(name):
    molecules = [molecule(formula) for formula in ("CH3CONH2", "C5H5N", "CH3CH2OH", "CF3CN")]
    batch = Molecules([m.numbers for m in molecules], [m.positions for m in molecules])
    assignments = np.concatenate(list(cgplugin.load(name).assign_each(batch)))
    return {"types": assignments.argmax(axis=1), "probabilities": assignments.max(axis=1)}


def compute_multipole_values(name):
    atoms = molecule("CH3CONH2")
    atoms.calc = MultipoleCalculator(name)
    multipoles = atoms.calc.get_multipoles(atoms)
    return {
        "moments": multipoles.packed(),
        "potential": multipoles.potential([[4.0, 0.0, 1.0], [0.0, -4.0, 2.0]]),
        "energy": atoms.get_potential_energy(),
        "forces": atoms.get_forces(),
    }


CASES = {
    f"{function.__name__.split('_', 1)[1].removesuffix('_values')}/{name}": (function, name)
    for function, names in {
        compute_force_field_values: ("alanine-dipeptide", "water"),
        compute_trajectory_values: ("alanine-dipeptide", "water"),
        compute_moinn_values: ("moinn", "moinn-qm9", "moinn-qm9-end-to-end"),
        compute_multipole_values: ("multipoles",),
    }.items()
    for name in names
}
