"""The cells and densities that a force field accepts."""

from dataclasses import replace

import numpy as np
import pytest

import cgplugin
from cgplugin.ase import CGCalculator, bead_atoms
from cgplugin.cg.domain import check_domain, compute_density
from cgplugin.errors import InputError


@pytest.fixture(scope="module")
def water():
    return cgplugin.load("water")


@pytest.fixture
def beads(water):
    beads = bead_atoms(water)
    beads.calc = CGCalculator(water)
    beads.get_forces()
    return beads


def scale_density(cell, ratio):
    return cell * ratio ** (-1 / 3)


def test_density_is_in_grams_per_cubic_centimeter(water):
    volume = 512 * 29.915  # Å³; a molecule of water at 1 g/cm³ occupies 29.915
    assert compute_density(water.mapping, np.cbrt(volume) * np.eye(3)) == pytest.approx(1, 1e-3)


@pytest.mark.parametrize(
    ("pbc", "message"), [(False, "got no cell"), ((True, True, False), "non-periodic direction")]
)
def test_a_liquid_needs_a_periodic_cell(beads, pbc, message):
    beads.pbc = pbc
    for _ in range(2):
        with pytest.raises(InputError, match=message):
            beads.get_forces()


@pytest.mark.parametrize(("ratio", "received"), [(1 / 8, r"0\.12\d"), (2, r"1\.9\d")])
def test_a_density_outside_the_range_is_rejected(beads, ratio, received):
    beads.set_cell(scale_density(beads.cell.array, ratio), scale_atoms=True)
    with pytest.raises(InputError, match=rf"expected 0\.6\d+ to 1\.4\d g/cm³, got {received}"):
        beads.get_forces()


def test_removing_molecules_changes_the_density(beads):
    del beads[64:]
    with pytest.raises(InputError, match=r"got 0\.12\d"):
        beads.get_forces()


def test_barostat_fluctuations_are_accepted_and_restored(beads):
    cell, pressures = beads.cell.array.copy(), []
    for ratio in (0.85, 1.15):
        beads.set_cell(scale_density(cell, ratio), scale_atoms=True)
        pressures.append(-beads.get_stress()[:3].mean())
    assert pressures[0] < pressures[1]


def test_a_dilute_model_can_be_diluted_but_not_condensed(water):
    dilute = replace(water, cell=scale_density(water.cell, 0.05))
    for cell in (None, 10 * dilute.cell):
        check_domain(dilute, water.mapping, cell)
    with pytest.raises(InputError, match=r"expected 0 to 0\.4 g/cm³"):
        check_domain(dilute, water.mapping, water.cell)


def test_the_range_covers_all_training_boxes(water):
    model = replace(water, provenance={"data_sets": 2, "densities": [1.0, 2.0]})
    check_domain(model, water.mapping, scale_density(water.cell, 2.5))
    with pytest.raises(InputError, match=r"density of 1 to 2 g/cm³; expected 0\.667 to 3 "):
        check_domain(model, water.mapping, scale_density(water.cell, 3.5))


def test_an_unknown_range_is_not_checked(water):
    check_domain(replace(water, provenance={"imported": "SchNetPack"}), water.mapping, None)
    several_boxes = replace(water, provenance={"data_sets": 2})
    check_domain(several_boxes, water.mapping, scale_density(water.cell, 2))
    with pytest.raises(InputError, match="got no cell"):
        check_domain(several_boxes, water.mapping, None)
