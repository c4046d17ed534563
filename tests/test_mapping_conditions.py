"""The pressure and ionic strength that `map` records in a data set."""

import json
import shutil
from dataclasses import replace

import h5py
import numpy as np
import pytest

from cgplugin.cg.dataset import Dataset
from cgplugin.errors import InputError
from cgplugin.molecule import Molecule
from cgplugin.training.conditions import resolve_conditions
from cgplugin.training.settings import Settings, Solvent
from cgplugin.workflows.conditions import infer_ionic_strength
from cgplugin.workflows.mapping import map_trajectories

CELL = 31.0 * np.eye(3)  # holds about 1,000 waters
SODIUM, CHLORIDE, MAGNESIUM, SULFATE = (11,), (17,), (12,), (16, 8, 8, 8, 8)


def build_solution(ions, water_count=1000):
    """Return a topology whose first residue is the solute, in four-site water."""
    residues = [(6, 6), *ions, *[(8, 1, 1, 0)] * water_count]
    numbers = tuple(number for residue in residues for number in residue)
    indices = tuple(index for index, residue in enumerate(residues) for _ in residue)
    names = tuple(str(residues[index]) for index in indices)
    return Molecule(numbers, ("X",) * len(numbers), indices, names, ())


def copy_reference(reference, path, **settings):
    with h5py.File(shutil.copy(reference.path, path), "r+") as file:
        file.attrs["settings"] = json.dumps(reference.settings | settings)
    return path


@pytest.mark.parametrize(
    ("ions", "expected"),
    [([], 0), ([SODIUM, CHLORIDE] * 3, 0.166), ([MAGNESIUM, CHLORIDE, CHLORIDE] * 2, 0.332)],
)
def test_ionic_strength_follows_from_the_ions_per_water(ions, expected):
    result = infer_ionic_strength(build_solution(ions), [0], CELL, None)
    assert result == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("ions", "water_count", "cell"),
    [
        ([SODIUM, CHLORIDE], 1000, None),
        ([SODIUM, CHLORIDE], 50, CELL),
        ([SODIUM, SODIUM, SULFATE] * 3, 1000, CELL),
        ([(26,)], 1000, CELL),
    ],
)
def test_unreliable_topologies_give_no_ionic_strength(ions, water_count, cell):
    solution = build_solution(ions, water_count)
    assert infer_ionic_strength(solution, [0], cell, None) is None
    assert infer_ionic_strength(solution, [0], cell, 0.5) == 0.5


def test_specified_ionic_strength_must_match_the_ions():
    solution = build_solution([SODIUM] * 9 + [CHLORIDE] * 3)
    assert infer_ionic_strength(solution, [0], CELL, 0.15) == 0.15
    for specified in (0.0, 1.0):
        with pytest.raises(InputError, match=r"12 ions in 1,000 waters give 0\.332 mol/L"):
            infer_ionic_strength(solution, [0], CELL, specified)


def test_the_ions_of_a_solvated_protein_are_counted(shared, tmp_path):
    topology, trajectory = (shared / f"formats/cobrotoxin.{suffix}" for suffix in ("pdb", "trr"))
    data = map_trajectories(topology, [trajectory], tmp_path / "data", beads="ca", select="protein")
    lines = topology.read_text().splitlines()
    names = [line[12:16].strip() for line in lines if line.startswith(("ATOM", "HETATM"))]
    expected = (names.count("NA") + names.count("CL")) / 2 / names.count("OW") * 55.3
    assert data.ionic_strength == pytest.approx(expected)
    assert expected > 0.05


def test_conditions_come_from_the_reference_or_the_options(cli, reference, tmp_path):
    copy_reference(reference, tmp_path / "npt.h5", pressure=200.0, ionic_strength=0.0)
    copy_reference(reference, tmp_path / "salt.h5", pressure=200.0, ionic_strength=0.3)
    copy_reference(reference, tmp_path / "unknown.h5", pressure=None, ionic_strength=None)
    command = f"map {reference.path.with_name('topology.pdb')} --beads heavy -o data --overwrite"
    for arguments, expected in {
        "npt.h5": (200, 0),
        "unknown.h5": (None, None),
        "unknown.h5 --pressure 5 --ionic-strength 0.1": (5, 0.1),
    }.items():
        assert cli(f"{command} {arguments}")[0] == 0
        data = Dataset.load("data")
        assert (data.pressure, data.ionic_strength) == expected
        assert data.source_path == (tmp_path / "data").resolve()
    for arguments, message in {
        "npt.h5 --pressure 1": "200 bar, and --pressure states 1 bar",
        "npt.h5 salt.h5": "0 mol/L, and salt.h5 states 0.3 mol/L",
        "unknown.h5 --ionic-strength -1": "expected 0 to 30",
        "unknown.h5 --pressure nan": "expected a finite number",
    }.items():
        assert message in cli(f"{command} {arguments}")[2]


def test_the_permittivity_comes_from_the_reference(reference, tmp_path):
    trajectory = copy_reference(reference, tmp_path / "vacuum.h5", permittivity=1.0)
    topology, output = reference.path.with_name("topology.pdb"), tmp_path / "data"
    map_trajectories(topology, [trajectory], output, beads="heavy", electrostatics=True)
    data = Dataset.load(output)

    def resolve_permittivity(requested, dataset):
        settings = Settings(electrostatics=Solvent(requested, 0.0))
        return resolve_conditions(settings, [dataset], {}).electrostatics.permittivity

    assert resolve_permittivity(None, data) == 1.0
    assert resolve_permittivity(4.0, data) == 4.0
    assert resolve_permittivity(None, replace(data, permittivity=None)) == 78.4
