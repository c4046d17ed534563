"""One small system, written by other libraries in every format, maps to the same data set."""

import bz2
import shutil
import subprocess
import sys
import warnings
from dataclasses import dataclass

import ase.db
import ase.io
import h5py
import mdtraj
import numpy as np
import pytest
import safetensors.numpy
from ase import Atoms
from ase import units as u
from ase.build import molecule
from ase.calculators.singlepoint import SinglePointCalculator
from ase.geometry import cell_to_cellpar
from scipy.spatial.transform import Rotation

from cgplugin.cg.dataset import Dataset
from cgplugin.errors import InputError
from cgplugin.io.formats.binary import import_mdanalysis
from cgplugin.io.trajectory_reader import open_trajectory_reader
from cgplugin.workflows.mapping import map_trajectories

CELL = np.array([[15.0, 0, 0], [4, 14, 0], [-5, 3, 16]])
KJ, KCAL = u.kJ / u.mol, u.kcal / u.mol
FRAME_COUNT, ATOM_NAMES = 6, ["C1", "O1", "H1", "H2", "H3", "H4", "OW", "HW1", "HW2"]


@dataclass
class Sample:
    """Four methanols, each followed by a water, with atoms wrapped into a triclinic cell."""

    atoms: Atoms
    unwrapped: np.ndarray
    positions: np.ndarray
    forces: np.ndarray

    def iterate_images(self, scale=1.0):
        for positions, forces in zip(self.positions, self.forces, strict=True):
            image = Atoms(self.atoms.numbers, positions, cell=CELL, pbc=True)
            image.calc = SinglePointCalculator(image, forces=scale * forces)
            yield image

    def write_with_mdanalysis(self, path, force_frames=range(FRAME_COUNT), **options):
        mdanalysis, residues = import_mdanalysis(), np.repeat(range(8), [6, 3] * 4)
        universe = mdanalysis.Universe.empty(
            36, 8, atom_resindex=residues, trajectory=True, forces=True
        )
        universe.add_TopologyAttr("names", ATOM_NAMES * 4)
        universe.add_TopologyAttr("resnames", ["MOH", "SOL"] * 4)
        universe.add_TopologyAttr("resids", range(1, 9))
        universe.dimensions = cell_to_cellpar(CELL)
        with (
            warnings.catch_warnings(action="ignore"),
            mdanalysis.Writer(str(path), 36, **options) as writer,
        ):
            for frame in range(1 if path.suffix in (".gro", ".pdb") else FRAME_COUNT):
                step = universe.trajectory.ts
                step.positions, step.forces = self.positions[frame], self.forces[frame] / KJ
                step.has_forces, step.data["step"], step.frame = frame in force_frames, frame, frame
                writer.write(universe.atoms)

    def write_dump(self, path, scaled=False):
        (x, _, _), (xy, y, _), (xz, yz, z) = CELL
        with path.open("w") as file:
            for positions, forces in zip(self.positions, self.forces, strict=True):
                file.write("ITEM: TIMESTEP\n0\nITEM: NUMBER OF ATOMS\n36\n")
                file.write("ITEM: BOX BOUNDS xy xz yz pp pp pp\n")
                file.write(f"{xz} {x + xy} {xy}\n0 {y + yz} {xz}\n0 {z} {yz}\n")
                file.write(f"ITEM: ATOMS id element {'xs ys zs' if scaled else 'x y z'} fx fy fz\n")
                rows = np.hstack(
                    [positions @ np.linalg.inv(CELL) if scaled else positions, forces / KCAL]
                )
                for atom in np.random.default_rng(0).permutation(36):
                    print(atom + 1, self.atoms[atom].symbol, *rows[atom], file=file)

    def assert_matches(self, data, forces=True, tolerance=2e-4):
        membership = np.kron(np.eye(4), [[1] * 6 + [0] * 3, [0] * 6 + [1] * 3])
        masses = membership * self.atoms.get_masses()
        errors = (
            data.positions - masses / masses.sum(1, keepdims=True) @ self.unwrapped[: len(data)]
        )
        fractions = errors @ np.linalg.inv(CELL)
        assert np.abs((fractions - fractions.round()) @ CELL).max() < tolerance
        np.testing.assert_allclose(data.cells, [CELL] * len(data), atol=1e-3)
        if forces:
            np.testing.assert_allclose(
                data.forces, membership @ self.forces[: len(data)], atol=1e-4
            )
        assert data.has_forces == forces


@pytest.fixture(scope="module")
def sample():
    rng, parts = np.random.default_rng(0), [molecule(name) for name in ["CH3OH", "H2O"] * 4]
    corners = np.indices((2, 2, 2)).reshape(3, -1).T / 2 @ CELL
    unwrapped = np.array(
        [
            np.vstack(
                [
                    Rotation.random(random_state=rng).apply(p.positions) + c
                    for p, c in zip(parts, corners, strict=True)
                ]
            )
            for _ in range(FRAME_COUNT)
        ]
    )
    unwrapped += rng.normal(0, 0.02, unwrapped.shape)
    wrapped = unwrapped @ np.linalg.inv(CELL) % 1 @ CELL
    return Sample(sum(parts, Atoms()), unwrapped, wrapped, rng.normal(size=unwrapped.shape))


@pytest.fixture(scope="module")
def input_directory(sample, tmp_path_factory):
    input_directory = tmp_path_factory.mktemp("formats")
    for name in ("a.gro", "a.pdb", "a.trr", "a.xtc", "a.dcd"):
        sample.write_with_mdanalysis(input_directory / name)
    sample.write_with_mdanalysis(input_directory / "a.nc", forces=True)
    sample.write_with_mdanalysis(
        input_directory / "a.h5md",
        n_frames=FRAME_COUNT,
        velocities=False,
        lengthunit="nm",
        forceunit="kJ/(mol*nm)",
        timeunit="ps",
    )
    sample.write_dump(input_directory / "a.lammpstrj")
    sample.write_dump(input_directory / "scaled.dump", scaled=True)
    for name in ("a.extxyz", "a.traj"):
        ase.io.write(input_directory / name, list(sample.iterate_images()))
    with ase.db.connect(input_directory / "a.db") as database:
        units = {"forces": "kcal/mol/Ang"}
        database.metadata = {"_distance_unit": "Ang", "_property_unit_dict": units}
        for image in sample.iterate_images():
            database.write(image.copy(), data={"forces": image.get_forces() / KCAL})
    arrays = {
        "positions": sample.positions / 10,
        "forces": 10 * sample.forces / KJ,
        "cell": CELL / 10,
    }
    np.savez_compressed(input_directory / "a.npz", numbers=sample.atoms.numbers, **arrays)
    return input_directory


def map_files(input_directory, topology, trajectory, **options):
    options = {"beads": "molecule", "overwrite": True} | options
    return map_trajectories(
        input_directory / topology,
        [input_directory / trajectory],
        input_directory / "data",
        **options,
    )


CASES = [
    ("a.gro", "a.trr", None),
    ("a.pdb", "a.nc", None),
    ("a.gro", "a.h5md", None),
    ("a.lammpstrj", "a.lammpstrj", "real"),
    ("a.gro", "scaled.dump", "real"),
    ("a.extxyz", "a.extxyz", None),
    ("a.traj", "a.traj", None),
    ("a.db", "a.db", None),
    ("a.npz", "a.npz", "nm,kJ/mol"),
]


@pytest.mark.parametrize(("topology", "trajectory", "units"), CASES)
def test_all_formats_give_equal_beads(sample, input_directory, topology, trajectory, units):
    data = map_files(input_directory, topology, trajectory, units=units)
    assert (len(data), data.notes, data.mapping.types) == (FRAME_COUNT, (), ("COH4", "OH2") * 4)
    sample.assert_matches(data)
    sample.assert_matches(Dataset.load(input_directory / "data"))
    assert not list(input_directory.glob(".*"))


@pytest.mark.parametrize(("topology", "trajectory", "units"), CASES)
def test_bom_crlf_and_uppercase_names_are_supported(
    sample, input_directory, tmp_path, topology, trajectory, units
):
    for name in {topology, trajectory}:
        content = (input_directory / name).read_bytes()
        if name.endswith((".gro", ".pdb", ".lammpstrj", ".dump", ".extxyz")):
            content = b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n")
        (tmp_path / f"my {name}".upper()).write_bytes(content)
    names = (f"my {name}".upper() for name in (topology, trajectory))
    sample.assert_matches(map_files(tmp_path, *names, units=units))


@pytest.mark.parametrize(("trajectory", "setting"), [("a.xtc", "nstfout"), ("a.dcd", "ntwf")])
def test_missing_forces_note_names_the_output_setting(sample, input_directory, trajectory, setting):
    data = map_files(input_directory, "a.gro", trajectory)
    sample.assert_matches(data, forces=False, tolerance=0.01)
    assert "has no forces" in data.notes[0]
    assert setting in data.notes[0]
    with pytest.raises(InputError, match=f"{trajectory} has no forces and .*a.trr has"):
        map_trajectories(
            input_directory / "a.gro",
            [input_directory / "a.trr", input_directory / trajectory],
            input_directory / "both",
        )
    assert not list(input_directory.glob("*both*"))


def test_frames_without_forces_are_skipped_and_counted(sample, input_directory):
    sample.write_with_mdanalysis(input_directory / "partial.trr", force_frames=[2, 5])
    data = map_files(input_directory, "a.gro", "partial.trr")
    assert data.notes == ("Skipped 4 of the 6 frames of partial.trr, which have no forces.",)
    np.testing.assert_array_equal(
        data.forces, map_files(input_directory, "a.gro", "a.trr").forces[[2, 5]]
    )


@pytest.mark.parametrize("name", ["a.trr", "a.xtc", "a.dcd", "a.lammpstrj", "a.extxyz"])
@pytest.mark.parametrize("lost_fraction", [0.1, 0.5, 0.97])  # of one frame
def test_truncated_last_frame_is_dropped_with_a_note(
    sample, input_directory, tmp_path, name, lost_fraction
):
    content = (input_directory / name).read_bytes()
    size = (len(content) - 356 * name.endswith("dcd")) / FRAME_COUNT
    (tmp_path / name).write_bytes(content[: -int(lost_fraction * size)])
    data = map_files(
        tmp_path, input_directory / "a.gro", name, units="real" if "lammps" in name else None
    )
    assert len(data) == FRAME_COUNT - 1
    assert f"last frame of {name} is truncated" in data.notes[0]
    sample.assert_matches(data, forces=data.has_forces, tolerance=0.01)


@pytest.mark.parametrize("name", ["a.nc", "a.h5md", "a.npz", "a.db"])
def test_truncated_containers_are_rejected(input_directory, tmp_path, name):
    (tmp_path / name).write_bytes(
        (input_directory / name).read_bytes()[: -5000 if name == "a.db" else -300]
    )
    with pytest.raises(InputError, match="truncated"):
        map_files(
            tmp_path, input_directory / "a.gro", name, units="real" if name == "a.npz" else None
        )


def test_selection_drops_solvent_and_mapping_file_uses_topology_indices(sample, input_directory):
    (input_directory / "beads").write_text("ME 0 2 4 5\nOH 1 3\n")
    data = map_files(
        input_directory, "a.pdb", "a.trr", select="not resname SOL", beads=input_directory / "beads"
    )
    assert data.mapping.types == ("ME", "OH") * 4
    np.testing.assert_allclose(data.forces[:, 3], sample.forces[:, [10, 12]].sum(1), atol=1e-5)
    data = map_files(input_directory, "a.gro", "a.trr", select="resname SOL", beads="heavy")
    assert "OH2     6-8 " in (input_directory / "data.beads.txt").read_text()
    shutil.copy(input_directory / "data.beads.txt", input_directory / "again")
    assert (
        map_files(
            input_directory, "a.gro", "a.trr", select="resname SOL", beads=input_directory / "again"
        ).mapping
        == data.mapping
    )


def test_single_molecule_is_unwrapped_and_has_no_cell(sample, input_directory):
    data = map_files(input_directory, "a.gro", "a.trr", select="resid 1", beads="heavy")
    assert data.cells is None
    np.testing.assert_allclose(
        np.linalg.norm(np.diff(data.positions, axis=1), axis=2), 1.5, atol=0.1
    )


def test_premapped_numpy_arrays_keep_types_and_masses(tmp_path):
    positions, forces = np.random.default_rng(0).normal(size=(2, 5, 3, 3))
    np.savez(
        tmp_path / "beads.npz",
        bead_names=["A", "B", "A"],
        masses=[72, 36, 72],
        bonds=[[0, 1], [1, 2]],
    )
    np.save(tmp_path / "r.npy", np.asfortranarray(positions))
    np.save(tmp_path / "f.npy", forces)
    data = map_files(
        tmp_path,
        "beads.npz",
        "r.npy",
        beads="atoms",
        units="bohr, Hartree",
        forces=[tmp_path / "f.npy"],
    )
    assert (data.mapping.types, data.mapping.masses.tolist()) == (("A", "B", "A"), [72, 36, 72])
    np.testing.assert_allclose(data.positions, positions * u.Bohr, rtol=1e-6)
    np.testing.assert_allclose(data.forces, forces * u.Hartree / u.Bohr, rtol=1e-6)
    np.testing.assert_array_equal(
        safetensors.numpy.load_file(tmp_path / "data")["forces"], data.forces
    )


def test_h5md_box_unit_is_independent_of_position_unit(sample, input_directory, tmp_path):
    with h5py.File(shutil.copy(input_directory / "a.h5md", tmp_path), "r+") as file:
        edges = file["particles/trajectory/box/edges/value"]
        edges[:], edges.attrs["unit"] = 10 * edges[:], "Angstrom"
    sample.assert_matches(map_files(tmp_path, input_directory / "a.gro", "a.h5md"))


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ("stored", "stored"),
        ("total stored", "stored"),
        ("total random stored", "stored"),
        ("total random", "total"),
        ("total unrelated", "total"),
        ("random stored", None),
    ],
)
def test_lammps_forces_exclude_the_thermostat_if_possible(tmp_path, columns, expected):
    positions, stored, random, unrelated = np.random.default_rng(0).normal(size=(4, 100, 3))
    arrays = {"stored": stored - stored.mean(0), "unrelated": unrelated - unrelated.mean(0)}
    arrays |= {"random": random, "total": arrays["stored"] + random}
    names = " ".join(
        "fx fy fz" if name == "total" else f"f_{name}[1] f_{name}[2] f_{name}[3]"
        for name in columns.split()
    )
    header = "ITEM: NUMBER OF ATOMS\n100\nITEM: BOX BOUNDS pp pp pp\n" + "0 20\n" * 3
    table = np.column_stack([np.arange(100), positions, *(arrays[n] for n in columns.split())])
    path = tmp_path / "run.dump"
    np.savetxt(path, table, "%g", header=f"{header}ITEM: ATOMS id x y z {names}", comments="")
    assert (
        next(open_trajectory_reader(path, "metal", ignore_forces=True).read_blocks()).forces is None
    )
    if expected is None:
        with pytest.raises(InputError, match=r"f_random\[1] or f_stored\[1]"):
            next(open_trajectory_reader(path, "metal").read_blocks())
    else:
        (block,) = open_trajectory_reader(path, "metal").read_blocks()
        np.testing.assert_allclose(block.forces[0], arrays[expected], atol=1e-5)


def test_h5md_forces_are_matched_by_step(sample, input_directory, tmp_path):
    with h5py.File(shutil.copy(input_directory / "a.h5md", tmp_path / "run.h5"), "r+") as file:
        force = file["particles/trajectory/force"]
        values, unit = force["value"][1::2], force["value"].attrs["unit"]
        del force["value"], force["step"]
        force["value"], force["step"] = values, [1, 3, 5]
        force["value"].attrs["unit"] = unit
    data = map_files(tmp_path, input_directory / "a.gro", "run.h5")
    np.testing.assert_allclose(
        data.forces, map_files(input_directory, "a.gro", "a.trr").forces[1::2], atol=1e-5
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{ala} a.trr", "a.trr has 36 atoms and the topology"),
        ("a.gro nan.extxyz", "forces in frame 4 of nan.extxyz are NaN or infinite at atom 7"),
        ("a.gro swapped.extxyz", "atom 0 of frame 0 of swapped.extxyz has atomic number 1"),
        ("a.lammpstrj", "unit style"),
        ("a.lammpstrj --units lj", "'lj'"),
        ("a.npz", "does not state its units"),
        ("a.npz --units angstrom,kJ/mol", "check the units"),
        ("a.gro a.trr --units real", "has fixed units"),
        ("a.trr", "put a topology before it"),
        ("a.gro a.trr --select protein", "matches no atom"),
        ("a.gro a.trr --select solvent", "is not understood"),
        ("a.gro a.trr --beads ca", "no atom is a Cα"),
        ("a.gro a.trr --beads twice", "uses atom 1 (MOH1:O1) more than once"),
        ("a.gro a.trr --beads across", "another molecule"),
        ("a.gro a.trr --electrostatics", "one molecule"),
        ("a.gro junk.trr", "junk.trr is truncated"),
        ("junk.tpr a.trr", "cannot be read as a .tpr"),
    ],
)
def test_invalid_input_error_names_the_cause(
    cli, sample, input_directory, alanine_pdb, tmp_path, line, message
):
    for name in ("a.gro", "a.trr", "a.lammpstrj", "a.npz"):
        shutil.copy(input_directory / name, tmp_path)
    images = list(sample.iterate_images())
    ase.io.write("swapped.extxyz", images[0][::-1])
    images[4].calc.results["forces"][7, 1] = np.nan
    ase.io.write("nan.extxyz", images)
    texts = {
        "twice": "A 0 1\nB 1 2",
        "across": "A 0-8",
        "junk.trr": "junk" * 99,
        "junk.tpr": "junk",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    status, _, error = cli(f"map --beads heavy {line.format(ala=alanine_pdb)} -o out")
    assert (status, error.count("\n")) == (1, 1)
    assert message in error
    assert not list(tmp_path.glob("*out*"))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_is_independent_of_trajectory_length(sample, input_directory, tmp_path):
    for name, repeats in (("short", 2_000), ("long", 20_000)):
        (tmp_path / f"{name}.trr").write_bytes((input_directory / "a.trr").read_bytes() * repeats)
    program = f"""
from cgplugin.workflows.mapping import map_trajectories
for name in ("short", "long"):
    map_trajectories({str(input_directory / "a.gro")!r}, [name + ".trr"], name, beads="atoms")
    print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    short, long = map(
        int, subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path).split()
    )
    assert 1024 * (long - short) < (tmp_path / "long").stat().st_size / 5


def test_trr_forces_match_gromacs_output(shared, tmp_path):
    formats = shared / "formats"
    with bz2.open(formats / "cobrotoxin_protein_forces.xvg.bz2", "rt") as file:
        expected = np.loadtxt(file, comments=("#", "@"))[:, 1:].reshape(3, -1, 3)
    inputs = tmp_path, formats / "cobrotoxin.pdb", formats / "cobrotoxin.trr"
    data = map_files(*inputs, select="protein", beads="atoms")
    np.testing.assert_allclose(data.forces, expected * KJ / 10, rtol=1e-6, atol=1e-7)
    assert data.forces_are_biased  # its bonds to hydrogen were constrained
    alpha_carbons = map_files(*inputs, beads="ca")
    assert (len(alpha_carbons.mapping), len(alpha_carbons.mapping.bonds)) == (
        62,
        61 + 4,
    )  # four disulfides
    loaded = mdtraj.load(formats / "cobrotoxin.trr", top=formats / "cobrotoxin.pdb")
    pairs = loaded.topology.select("name CA")[np.array(alpha_carbons.mapping.bonds)]
    lengths = np.linalg.norm(
        np.diff(alpha_carbons.positions[:, np.array(alpha_carbons.mapping.bonds)], axis=2), axis=3
    )
    np.testing.assert_allclose(
        lengths[..., 0], 10 * mdtraj.compute_distances(loaded, pairs), atol=1e-3
    )


@pytest.mark.parametrize(
    ("name", "units", "energy"), [("ace_tip3p.nc", None, KJ), ("image_vf.lammpstrj", "metal", 1)]
)
def test_amber_and_lammps_samples_match_mdanalysis(shared, tmp_path, name, units, energy):
    path = shared / "formats" / name
    (block,) = open_trajectory_reader(path, units).read_blocks()
    with warnings.catch_warnings(action="ignore"):
        kind = "LAMMPSDUMP" if units else "NCDF"
        with import_mdanalysis().coordinates.core.reader(str(path), format=kind) as reader:
            lag = 0 if units else 0.002  # ps, the time step of the AMBER run
            expected = [(s.positions - lag * s.velocities, s.forces.copy()) for s in reader]
    np.testing.assert_allclose(block.positions, np.array(expected)[:, 0], atol=1e-5)
    np.testing.assert_allclose(block.forces, energy * np.array(expected)[:, 1], rtol=1e-5)
    topology = path if units else path.with_suffix(".parm7")
    data = map_files(tmp_path, topology, path, units=units, beads="atoms" if units else "molecule")
    assert len(data.mapping) == (7 if units else 465)
