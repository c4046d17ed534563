"""Elements, masses and bonds from topology files, against the molecules that wrote them."""

import gzip
import json
import warnings

import h5py
import numpy as np
import openmm
import pytest
from ase.data import atomic_masses, chemical_symbols
from ase.geometry import cellpar_to_cell
from openmm import app
from rdkit import Chem
from rdkit.Chem import rdDistGeom
from scipy.spatial.transform import Rotation

from cgplugin.chemistry.elements import assign_elements
from cgplugin.chemistry.extra_particles import find_auxiliary_particles
from cgplugin.errors import InputError
from cgplugin.io.caps import separate_cap_residues
from cgplugin.io.formats.binary import import_mdanalysis
from cgplugin.io.pdb import read_pdb
from cgplugin.io.topology import read_structure, read_topology, select_atoms
from cgplugin.io.trajectory_reader import open_trajectory_reader
from cgplugin.molecule import Molecule, sorted_bonds
from cgplugin.workflows.mapping import map_trajectories

BOX = "CRYST1   24.000   24.000   24.000  90.00  90.00  90.00 P 1           1\n"


class Sample:
    """One conformer of a SMILES, with its heavy atoms first."""

    def __init__(self, smiles, heavy_names=""):
        molecule = Chem.AddHs(Chem.MolFromSmiles(smiles))
        rdDistGeom.EmbedMolecule(molecule, randomSeed=1)
        self.numbers = tuple(atom.GetAtomicNum() for atom in molecule.GetAtoms())
        self.symbols = [chemical_symbols[number] for number in self.numbers]
        self.positions = molecule.GetConformer().GetPositions()
        self.bonds = sorted_bonds(
            (bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()) for bond in molecule.GetBonds()
        )
        self.names = [f"{symbol}{index}" for index, symbol in enumerate(self.symbols)]
        self.names[: len(heavy_names.split())] = heavy_names.split()

    def repartition_masses(self, hydrogen_mass):
        masses = atomic_masses[list(self.numbers)]
        for parent, atom in self.bonds:
            if self.numbers[atom] == 1:
                masses[[parent, atom]] += np.array([-1, 1]) * (hydrogen_mass - 1.008)
        return masses


def format_pdb(names, positions, residue="LIG", symbols=None, number=1):
    rows = zip(names, positions, symbols or [""] * len(names), strict=True)
    return "".join(
        f"ATOM  {serial:5} {name:4} {residue:4}A{number:4}    "
        f"{x:8.3f}{y:8.3f}{z:8.3f}{symbol:>24}\n"
        for serial, (name, (x, y, z), symbol) in enumerate(rows, 1)
    )


def format_gro(names, positions, residue="LIG"):
    rows = "".join(
        f"{1:5}{residue:5}{name:>5}{serial:5}{x:8.3f}{y:8.3f}{z:8.3f}\n"
        for serial, (name, (x, y, z)) in enumerate(zip(names, positions / 10, strict=True), 1)
    )
    return f"title\n{len(names)}\n{rows}   2.4   2.4   2.4\n"


def format_xyz(labels, positions, comment=""):
    rows = (f"{label} {x} {y} {z}\n" for label, (x, y, z) in zip(labels, positions, strict=True))
    return f"{len(labels)}\n{comment}\n{''.join(rows)}"


def format_psf(names, masses, bonds):
    atoms = "".join(
        f"{serial} SYS 1 LIG {name} X 0.0 {mass:.4f} 0\n"
        for serial, (name, mass) in enumerate(zip(names, masses, strict=True), 1)
    )
    pairs = [f" {i + 1} {j + 1}" for i, j in bonds]
    lines = "\n".join("".join(pairs[start : start + 4]) for start in range(0, len(pairs), 4))
    header = "PSF NAMD\n\n1 !NTITLE\nREMARKS\n\n"
    return f"{header}{len(names)} !NATOM\n{atoms}\n{len(bonds)} !NBOND\n{lines}\n"


def format_data(masses, bonds, columns="1 {} 0.0", style=""):
    header = f"title\n\n{len(masses)} atoms\n{len(bonds)} bonds\n"
    header += "".join(f"0 24 {axis}lo {axis}hi\n" for axis in "xyz")
    sections = {
        "Masses": [f"{mass:.4f}" for mass in masses],
        f"Atoms # {style}": [f"{columns.format(i + 1)} {i} 0 0" for i in range(len(masses))],
        "Bonds": [f"1 {i + 1} {j + 1}" for i, j in bonds],
    }
    return header + "".join(
        f"\n{title}\n\n" + "".join(f"{serial} {row}\n" for serial, row in enumerate(rows, 1))
        for title, rows in sections.items()
        if rows
    )


@pytest.fixture
def write_file(tmp_path):
    def write(name, text):
        content = text.encode()
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        return tmp_path / name

    return write


@pytest.fixture(scope="module")
def ethanol():
    return Sample("CCO")


@pytest.mark.parametrize(
    ("smiles", "names"),
    [
        ("CC(=O)NCCl", "CL CLP OL NA CA CL1"),
        ("ClCCBr", "Cl0A CD Ca BR1"),
        ("C[Se]CCI", "CE SE CO CU I1"),
        ("OP(=O)(O)OCF", "OS PB O1 O2 OM CS FE"),
        ("C[Si](C)(C)B(O)O", "C1 SI C2 C3 B1 O1 O2 HG HE 1HO"),
    ],
)
@pytest.mark.parametrize("suffix", ["pdb", "gro", "xyz"])
def test_names_and_distances_give_the_elements(write_file, smiles, names, suffix):
    sample = Sample(smiles, names)
    formatter = {"pdb": format_pdb, "gro": format_gro, "xyz": format_xyz}[suffix]
    positions = sample.positions % 24 if suffix == "gro" else sample.positions
    molecule = read_structure(
        write_file(f"a.{suffix}", formatter(sample.names, positions))
    ).molecule
    assert (molecule.numbers, molecule.bonds) == (sample.numbers, sample.bonds)


def test_ion_names_of_charmm_amber_and_gromacs(write_file):
    ions = {"SOD": 11, "CLA": 17, "POT": 19, "CAL": 20, "CES": 55, "LIT": 3, "ZN2": 30, "MG": 12}
    ions |= {"Na+": 11, "Cl-": 17, "K+": 19, "NA": 11, "CL": 17, "CA": 20, "IOD": 53, "CU1": 29}
    text = format_pdb(["OH2", "H1", "H2"], Sample("O").positions, "TIP3")
    for index, name in enumerate(ions, 1):  # two ions with one residue number
        text += format_pdb([name] * 2, [[5 * index, 0, 0], [5 * index, 5, 0]], name)
    molecule = read_topology(write_file("a.pdb", text)).molecule
    assert molecule.numbers[3::2] == molecule.numbers[4::2] == tuple(ions.values())
    assert molecule.residues[3:] == tuple(range(1, 2 * len(ions) + 1))


def test_beads_get_no_elements(write_file):
    for names in (["BB", "SC1"], ["NC3", "GL1"], ["W", "W"]):
        path = write_file("a.gro", format_gro(names, 4 * np.eye(3)[:2]))
        assert read_topology(path).molecule.numbers == (0, 0)
    path = write_file("a.data", format_data([1, 1, 1], [(0, 1), (1, 2)]))
    assert read_topology(path).molecule.numbers == (0, 0, 0)


def test_conflicting_evidence_is_rejected(write_file):
    sample = Sample("CCO", "CA CB OG")
    text = format_pdb(sample.names, sample.positions, symbols=["CA", *sample.symbols[1:]])
    with pytest.raises(InputError, match=r"LIG1:CA\) has the element Ca, but is 1\.\d+ Å"):
        read_topology(write_file("a.pdb", text))
    text = format_psf(
        ["C1", "C2", "N3", *sample.names[3:]], sample.repartition_masses(1.008), sample.bonds
    )
    with pytest.raises(InputError, match=r"is N by its name, but its mass of 15\.999"):
        read_topology(write_file("a.psf", text))
    dump = "ITEM: NUMBER OF ATOMS\n2\nITEM: ATOMS id type element\n1 1 C\n2 2 C\n"
    with pytest.raises(InputError, match="dump_modify element"):
        read_topology(write_file("a.dump", dump))


@pytest.mark.parametrize("sites", [["OM"], ["MW"], ["EPW"], ["LP1", "LP2"], ["DOH2", "OM"]])
@pytest.mark.parametrize("suffix", ["pdb", "gro"])
def test_virtual_sites_are_dropped(write_file, sites, suffix):
    water = Sample("O").positions
    offsets = np.array([[0, 0, 0.7 if name[0] == "L" else 0.15] for name in sites])
    positions = np.vstack([water, water[0] + offsets])
    formatter = format_pdb if suffix == "pdb" else format_gro
    text = formatter(["OH2", "H1", "H2", *sites], positions, "SWM4")
    assert read_structure(write_file(f"a.{suffix}", text)).molecule.numbers == (8, 1, 1)


@pytest.mark.parametrize("hydrogen_mass", [1.008, 1.5, 2.016, 3.024, 4.032])
@pytest.mark.parametrize("suffix", ["psf", "data"])
def test_repartitioned_masses_are_restored(write_file, hydrogen_mass, suffix):
    sample = Sample("CC(=O)NC(CO)C(N)S")
    masses = sample.repartition_masses(hydrogen_mass)
    text = format_psf(sample.names, masses, sample.bonds)
    path = write_file(f"a.{suffix}", text if suffix == "psf" else format_data(masses, sample.bonds))
    molecule = read_topology(path).molecule
    assert molecule.numbers == sample.numbers
    np.testing.assert_allclose(molecule.masses, atomic_masses[list(sample.numbers)], atol=1e-3)


def test_united_atoms_and_deuterium_keep_their_masses(write_file, tmp_path, ethanol):
    masses, atoms = [15.035, 14.027, 15.999, 1.008], [0, 1, 2, 8]
    topology = write_file("data.united", format_data(masses, [(0, 1), (1, 2), (2, 3)]))
    frames = write_file("a.xyz", format_xyz("1234", ethanol.positions[atoms]))
    mapping = map_trajectories(topology, [frames], tmp_path / "out", beads="heavy").mapping
    assert mapping.molecule.numbers == (6, 6, 8, 1)
    np.testing.assert_allclose(mapping.masses, [15.035, 14.027, 17.007])
    masses = [12.011, 12.011, 15.999] + [2.014] * 6
    molecule = read_topology(write_file("d.data", format_data(masses, ethanol.bonds))).molecule
    assert molecule.numbers == ethanol.numbers
    np.testing.assert_allclose(molecule.masses, masses)


def test_rounded_mass_of_nitrogen_or_a_united_atom_is_rejected(write_file):
    text = format_data([15, 14, 16, 1], [(0, 1), (1, 2), (2, 3)])
    with pytest.raises(InputError, match="nitrogen or a united CH2"):
        read_topology(write_file("a.data", text))
    labeled = text.replace("14.0000", "14.0 # CH2").replace("16.0000", "16.0 # spc oxygen")
    assert read_topology(write_file("a.data", labeled)).molecule.numbers == (6, 6, 8, 1)


def test_virtual_hydrogens_get_their_masses_back():
    names = ("MCB1", "MCB2", "CB", "HB1", "HB2", "HB3", "OG", "HG")
    masses, bonds = (
        (7.5175, 7.5175, 0, 0, 0, 0, 15.999, 1.008),
        ((2, 3), (2, 4), (2, 5), (2, 6), (6, 7)),
    )
    molecule = Molecule((0,) * 8, names, (0,) * 8, ("MOH",) * 8, bonds, masses)
    molecule = assign_elements(molecule, ["", "", *"CHHHOH"])
    np.testing.assert_allclose(molecule.masses[2:], atomic_masses[[6, 1, 1, 1, 8, 1]], atol=1e-3)
    assert find_auxiliary_particles(molecule).tolist() == [[0, 1], [2, 2]]


def test_damaged_atom_record_is_not_skipped(write_file, ethanol):
    text = format_pdb(ethanol.names, ethanol.positions).replace("ATOM      2", "> ATOM      2")
    with pytest.raises(InputError, match="must start with ATOM or HETATM"):
        read_topology(write_file("a.pdb", text))


def test_amber_files_match_mdanalysis():
    files = pytest.importorskip("MDAnalysisTests.datafiles")
    assert set(read_topology(files.PRM_UreyBradley).molecule.numbers) == {1, 6, 7, 8, 15}
    with warnings.catch_warnings(action="ignore"):
        universe = import_mdanalysis().Universe(files.PRM, files.TRJ)
        expected = [step.positions.copy() for step in universe.trajectory]
    (block,) = open_trajectory_reader(files.TRJ).read_blocks(len(universe.atoms))
    np.testing.assert_allclose(block.positions, expected, atol=1e-5)


def test_united_atom_masses_follow_from_the_geometry(write_file):
    sample = Sample("CC(C)C=CCOC(=O)C(C)(C)CO")
    atoms, expected = [*range(14), len(sample.names) - 1], atomic_masses[list(sample.numbers[:14])]
    for parent, atom in sample.bonds:
        expected[parent] += 1.008 * (atom not in atoms)
    path = write_file(
        "a.gro", format_gro([sample.names[i] for i in atoms], sample.positions[atoms])
    )
    np.testing.assert_allclose(read_structure(path).molecule.masses, [*expected, 1.008])
    assert not read_structure(path, "name C0 C1").molecule.explicit_masses


def test_drude_particles_add_their_masses_and_forces_to_their_parents(
    write_file, tmp_path, ethanol
):
    masses = np.append(ethanol.repartition_masses(1.008), [0.4, 0.4, 0.4, 0])
    masses[:3] -= 0.4
    bonds = [*ethanol.bonds, (0, 9), (1, 10), (2, 11), (2, 12)]
    topology = write_file(
        "a.psf", format_psf([*ethanol.names, "DC0", "DC1", "DO2", "LP1A"], masses, bonds)
    )
    positions = np.vstack([ethanol.positions, ethanol.positions[[0, 1, 2, 2]] + 0.05])
    forces = np.random.default_rng(0).normal(size=(1, 13, 3))
    np.savez(tmp_path / "a.npz", positions=positions[None], forces=forces)
    data = map_trajectories(
        topology, [tmp_path / "a.npz"], tmp_path / "out", beads="heavy", units="metal"
    )
    np.testing.assert_allclose(data.mapping.masses, [15.035, 14.027, 17.007], atol=1e-3)
    expected = [forces[0, atoms].sum(0) for atoms in ([0, 3, 4, 5, 9], [1, 6, 7, 10], [2, 8, 11])]
    np.testing.assert_allclose(data.forces[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("style", "columns"),
    [
        *[(style, "{}") for style in ("atomic", "", "hybrid")],
        *[(style, "{} -0.5") for style in ("charge", "charge/kk", "")],
        *[(style, "7 {}") for style in ("molecular", "bond", "angle", "")],
        *[(style, "7 {} 0.5") for style in ("full", "")],
        ("template", "7 1 1 {}"),
        ("sphere", "{} 1.0 1.0"),
    ],
)
def test_lammps_atom_styles(write_file, style, columns):
    system = read_topology(
        write_file("a.data", format_data([15.999, 1.008, 1.008], [], columns, style))
    )
    assert (system.molecule.numbers, system.molecule.names) == ((8, 1, 1), ("T1", "T2", "T3"))
    assert select_atoms(system, "type 1 or prop x > 1.5").tolist() == [0, 2]


@pytest.mark.parametrize("residue", ["UNL", "ALA"])
def test_repeated_atom_names_keep_every_atom(write_file, ethanol, residue):
    structure = read_pdb(
        write_file("a.pdb", format_pdb(ethanol.symbols, ethanol.positions, residue))
    )
    molecule = structure.molecule
    assert (molecule.names, molecule.bonds) == (tuple(ethanol.symbols), ethanol.bonds)
    np.testing.assert_allclose(structure.positions, ethanol.positions, atol=1e-3)


@pytest.mark.parametrize("separator", ["", "END\n"])
def test_molecules_with_one_residue_number_are_separate_residues(write_file, ethanol, separator):
    water = Sample("O").positions
    text = BOX + format_pdb(ethanol.names, ethanol.positions) + separator
    text += "".join(format_pdb(["OW", "HW1", "HW2"], water + 5 * n, "SOL") for n in (1, 2, 3))
    molecule = read_pdb(write_file("a.pdb", text)).molecule
    assert molecule.residues == (0,) * 9 + (1, 1, 1, 2, 2, 2, 3, 3, 3)
    assert (len(molecule.bonds), set(molecule.residue_numbers)) == (8 + 6, {1})


def test_selection_ignores_alternate_locations(write_file, ethanol):
    lines = format_pdb(ethanol.names, ethanol.positions).splitlines(keepends=True)
    lines[:1] = [lines[0][:16] + location + lines[0][17:] for location in "AB"]
    assert select_atoms(
        read_topology(write_file("a.pdb", "".join(lines))), "element O"
    ).tolist() == [2]


def test_cyclic_peptide_is_closed_without_conect_records(write_file):
    sample = Sample("N1CC(=O)" + "NCC(=O)" * 4 + "NCC1=O", "N CA C O " * 6)
    parents = dict(bond[::-1] for bond in sample.bonds if sample.numbers[bond[1]] == 1)
    text = ""
    for residue in range(6):
        atoms = [i for i in range(42) if parents.get(i, i) // 4 == residue]
        text += format_pdb(
            [sample.names[i] for i in atoms], sample.positions[atoms], "GLY", number=residue
        )
    topology = read_pdb(write_file("a.pdb", text)).topology
    assert topology.getNumBonds() == len(sample.bonds)
    assert not app.ForceField("amber99sbildn.xml").getUnmatchedResidues(topology)


@pytest.mark.parametrize("order", [range(22), [*range(14, 22), *range(14)]])
def test_charmm_caps_within_a_residue_have_the_amber_energy(write_file, alanine_pdb, order):
    def compute_energy(structure):
        system = app.ForceField("amber99sbildn.xml").createSystem(structure.topology)
        platform = openmm.Platform.getPlatformByName("Reference")
        context = openmm.Context(system, openmm.VerletIntegrator(1), platform)
        context.setPositions(structure.positions / 10)
        return context.getState(getEnergy=True).getPotentialEnergy()._value

    expected = read_pdb(alanine_pdb)
    names = "HY1 CAY HY2 HY3 CY OY N HN CA HA CB HB1 HB2 HB3 C O NT HNT CAT HT1 HT2 HT3"
    text = format_pdb(np.take(names.split(), order), expected.positions[order], "ALA")
    actual = separate_cap_residues(read_pdb(write_file("a.pdb", text)))
    assert [residue.name for residue in actual.topology.residues()] == ["ACE", "ALA", "NME"]
    assert compute_energy(actual) == pytest.approx(compute_energy(expected), abs=0.05)


@pytest.mark.parametrize("suffix", ["pdb", "gro", "psf"])
def test_selection_keeps_the_bonds_of_a_chain(write_file, tmp_path, suffix):
    sample = Sample("COCCOCCOCCOC")
    text = {
        "pdb": format_pdb(sample.names, 0 * sample.positions),  # placeholder coordinates
        "gro": format_gro(sample.names, sample.positions),
        "psf": format_psf(sample.names, sample.repartition_masses(3.024), sample.bonds),
    }[suffix]
    frames = write_file("a.xyz", format_xyz(sample.names, sample.positions))
    data = map_trajectories(
        write_file(f"a.{suffix}", text), [frames], tmp_path / "out", select="name O*", beads="atoms"
    )
    assert data.mapping.bonds == ((0, 1), (1, 2), (2, 3))


def format_mdcrd(frames, box=()):
    def format_rows(values):
        fields = [f"{value:8.3f}" for value in values]
        return "".join("".join(fields[i : i + 10]) + "\n" for i in range(0, len(fields), 10))

    return "title\n" + "".join(format_rows(frame.ravel()) + format_rows(box) for frame in frames)


@pytest.mark.parametrize("compression", ["", ".gz"])
@pytest.mark.parametrize(
    "name", ["models.pdb", "vmd.pdb", "a.mdcrd", "box.crd", "names.xyz", "types.xyz"]
)
def test_text_trajectories_give_their_frames(write_file, tmp_path, ethanol, name, compression):
    frames = ethanol.positions + np.random.default_rng(0).normal(0, 0.02, (4, 9, 3)) - 110
    models = [format_pdb(ethanol.names, frame) for frame in frames]
    text = {
        "models.pdb": "".join(f"{BOX}MODEL 1\n{model}ENDMDL\n" for model in models),
        "vmd.pdb": BOX + "".join(f"{model}END\n" for model in models),
        "a.mdcrd": format_mdcrd(frames),
        "box.crd": format_mdcrd(frames, [24] * 3),
        "names.xyz": "".join(format_xyz(ethanol.names, frame) for frame in frames),
        "types.xyz": "".join(format_xyz("112333334", frame) for frame in frames),
    }[name]
    topology = write_file(f"a.gro{compression}", format_gro(ethanol.names, ethanol.positions))
    for content, frame_count in ((text, 4), (text[:-100], 3)):
        path, output = write_file(name + compression, content), tmp_path / f"out{frame_count}"
        data = map_trajectories(path if "pdb" in name else topology, [path], output, beads="atoms")
        np.testing.assert_allclose(data.positions, frames[:frame_count], atol=1e-3)
        assert ("truncated" in data.notes[0]) == (frame_count == 3)


def test_mdcrd_takes_its_angles_from_the_topology(write_file, ethanol):
    cell = cellpar_to_cell([24, 24, 24, 109.47, 109.47, 109.47])
    reader = open_trajectory_reader(
        write_file("a.mdcrd", format_mdcrd([ethanol.positions] * 3, [24] * 3))
    )
    np.testing.assert_allclose(next(reader.read_blocks(9, 0.9 * cell)).cells, [cell] * 3, atol=1e-6)
    with pytest.raises(InputError, match="do not have the topology's 8 atoms"):
        list(reader.read_blocks(8))


def test_invalid_text_trajectories_are_rejected(write_file, tmp_path, ethanol):
    topology = write_file("a.gro", format_gro(ethanol.names, ethanol.positions))
    text = format_xyz("122333333", ethanol.positions)
    for encoding, message in (("utf-8", "has the type 2 of atomic number 6"), ("utf-16", "UTF-8")):
        (tmp_path / "a.xyz").write_text(text, encoding)
        with pytest.raises(InputError, match=message):
            map_trajectories(topology, [tmp_path / "a.xyz"], tmp_path / "out", beads="heavy")


def test_mdtraj_hdf5_and_compressed_md17_arrays_need_no_topology(tmp_path, ethanol):
    atoms = [
        {"index": index, "name": name, "element": symbol}
        for index, (name, symbol) in enumerate(zip(ethanol.names, ethanol.symbols, strict=True))
    ]
    chains = [{"residues": [{"name": "EOH", "resSeq": 5, "atoms": atoms}]}]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["topology"] = [json.dumps({"chains": chains, "bonds": []}).encode()]
        file["coordinates"] = (ethanol.positions[None] % 24) / 10
        file["cell_lengths"], file["cell_angles"] = [[2.4] * 3], [[90.0] * 3]
    np.savez(tmp_path / "a.npz", nuclear_charges=ethanol.numbers, coords=ethanol.positions[None])
    (tmp_path / "a.npz.gz").write_bytes(gzip.compress((tmp_path / "a.npz").read_bytes()))
    for name, options in {"a.h5": {"select": "resid 5"}, "a.npz.gz": {"units": "metal"}}.items():
        path = tmp_path / name
        data = map_trajectories(path, [path], tmp_path / f"out{name}", beads="atoms", **options)
        assert data.mapping.molecule.numbers == ethanol.numbers
        np.testing.assert_allclose(
            np.diff(data.positions[0], axis=0), np.diff(ethanol.positions, axis=0), atol=1e-4
        )


def test_positions_that_were_rotated_without_their_forces_are_rejected(tmp_path, ethanol):
    rng = np.random.default_rng(0)
    positions, forces = ethanol.positions + rng.normal(0, 0.02, (20, 9, 3)), np.zeros((20, 9, 3))
    for i, j in ethanol.bonds:
        force = rng.normal(size=(20, 1)) * (positions[:, i] - positions[:, j])
        forces[:, i] += force
        forces[:, j] -= force

    def map_frames(name, frames):
        np.savez(path := tmp_path / f"{name}.npz", z=ethanol.numbers, R=frames, F=forces)
        return map_trajectories(path, [path], tmp_path / name, beads="heavy", units="metal")

    assert map_frames("original", positions).has_forces
    with pytest.raises(InputError, match="rotated without them"):
        map_frames("fitted", positions @ Rotation.random(20, random_state=rng).as_matrix())
