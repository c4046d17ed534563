"""Fixed multipoles, evaluated by OpenMM: as a force, and read back from XML and Tinker files."""

import io
from xml.etree import ElementTree

import numpy as np
import openmm
import pytest
from engines import create_bare_system, create_context, evaluate_system, find_force
from ligands import create_atoms, create_molecule, create_orthogonal_matrix, load_varied_structures
from openmm import app, unit
from rdkit import Chem
from scipy.spatial.distance import cdist

from cgplugin.electrostatics.export import forcefield_xml, tinker
from cgplugin.electrostatics.fixed import fix_multipoles
from cgplugin.electrostatics.frames import AxisType
from cgplugin.electrostatics.pairs import PairScales, compute_pair_energy, decompose_energy
from cgplugin.errors import InputError
from cgplugin.multipoles.surface import surface_points
from cgplugin.openmm import amoeba_force, create_modeller
from cgplugin.units import COULOMB, KJ_PER_MOL

# `TinkerFiles` parses these as peptides, and omits the atoms that fit no residue.
PEPTIDE_LIKE_SMILES = ("NC(=[NH2+])NCC(=O)[O-]", "O=C([O-])CN1C(=O)CSC1=S", "N#CC([NH3+])C(N)=S")


def create_system_from_force(fixed, directory):
    return create_bare_system(fixed.structure.numbers, amoeba_force(fixed))


def create_system_from_xml(fixed, directory):
    force_field = app.ForceField(io.StringIO(forcefield_xml.format_multipole_xml(fixed, 501)))
    return force_field.createSystem(create_modeller(fixed.structure).topology, rigidWater=False)


def create_system_from_tinker(fixed, directory):
    (directory / "a.key").write_text(tinker.format_tinker_key(fixed, 501))
    (directory / "a.xyz").write_text(tinker.format_tinker_xyz(fixed.structure, 501))
    files = app.TinkerFiles(str(directory / "a.xyz"), str(directory / "a.key"))
    np.testing.assert_allclose(
        files.positions / unit.angstrom, fixed.structure.positions, atol=1e-7
    )
    return files.createSystem()


def assert_openmm_matches(expected, system, structure):
    """Compare the dipoles, the potential close to every atom, and the energy."""
    force = find_force(system, openmm.AmoebaMultipoleForce)
    context = create_context(system, expected.positions)
    dipoles = 10 * np.array(force.getLabFramePermanentDipoles(context))
    np.testing.assert_allclose(dipoles, expected.dipoles, rtol=1e-5, atol=1e-7)
    points = surface_points(structure.numbers, expected.positions, 0.3, 3)
    potential = force.getElectrostaticPotential([openmm.Vec3(*p) for p in points / 10], context)
    np.testing.assert_allclose(
        KJ_PER_MOL * np.array(potential), expected.potential(points, 2), rtol=1e-6, atol=1e-6
    )
    decomposition = decompose_energy(
        expected.positions, expected.packed(), PairScales.from_structure(structure)
    )
    energy = context.getState(energy=True).getPotentialEnergy()._value * KJ_PER_MOL
    assert energy == pytest.approx(decomposition.by_order[:3, :3].sum(), rel=1e-5, abs=1e-9)


@pytest.fixture(scope="module")
def predictions(predictor):
    smiles, structures = zip(
        *(p for p in load_varied_structures() if p[0] not in PEPTIDE_LIKE_SMILES), strict=True
    )
    assert len(set(smiles)) >= 200
    assert min(sum(part in text for text in smiles) for part in ("#N", "C#C", "-]", "+]")) >= 5
    return predictor.predict_prepared(structures)


@pytest.fixture(scope="module")
def averaged_multipoles(predictions):
    return [fix_multipoles(prediction) for prediction in predictions]


@pytest.mark.parametrize(
    "create_system",
    [
        create_system_from_force,
        create_system_from_xml,
        pytest.param(create_system_from_tinker, marks=pytest.mark.slow),
    ],
)
def test_openmm_reproduces_the_moments_under_rotation_and_reflection(
    averaged_multipoles, create_system, tmp_path
):
    assert {
        axis_type for fixed in averaged_multipoles for axis_type in fixed.frames.axis_types
    } == set(AxisType)
    for seed, fixed in enumerate(averaged_multipoles):
        expected = fixed.in_lab(fixed.structure.positions).rotated(create_orthogonal_matrix(seed))
        assert_openmm_matches(expected, create_system(fixed, tmp_path), fixed.structure)


def test_openmm_reproduces_the_predicted_moments_without_averaging(predictions):
    for seed, prediction in enumerate(predictions):
        system = create_system_from_force(fix_multipoles(prediction, average=False), None)
        if is_linear(prediction.positions) and len(prediction.positions) > 2:
            continue  # only numerical noise would define the x axis
        assert_openmm_matches(
            prediction.rotated(create_orthogonal_matrix(2 * seed)), system, prediction.structure
        )


def is_linear(positions):
    return np.linalg.svd(positions - positions.mean(axis=0), compute_uv=False)[1:].sum() < 0.3


@pytest.mark.parametrize("create_system", [create_system_from_xml, create_system_from_tinker])
def test_files_without_averaging_omit_only_off_axis_moments_of_linear_groups(
    predictions, create_system, tmp_path
):
    for prediction in predictions[1::3]:
        if len(prediction.positions) > 1:
            fixed = fix_multipoles(prediction, average=False, distant_references=False)
            exported, is_axial = fixed.in_lab(prediction.positions), fixed.frames.is_axial
            np.testing.assert_allclose(
                exported.packed()[~is_axial, :10], prediction.packed()[~is_axial, :10], atol=1e-7
            )
            assert (np.bincount(fixed.structure.bonds.ravel())[is_axial] < 3).all()
            assert_openmm_matches(exported, create_system(fixed, tmp_path), fixed.structure)


@pytest.mark.parametrize(
    ("smiles", "axis_types"),
    [
        ("O", [AxisType.BISECTOR, AxisType.Z_THEN_X]),
        ("N", [AxisType.THREE_FOLD, AxisType.Z_THEN_X]),
        ("CN", [AxisType.Z_ONLY, AxisType.Z_BISECT]),
        ("CC#N", [AxisType.Z_ONLY] * 3 + [AxisType.Z_THEN_X]),
        ("[O-][N+](=O)[O-]", [AxisType.Z_THEN_X, AxisType.BISECTOR]),
        ("[Cl-]", [AxisType.NONE]),
    ],
)
def test_axis_type_matches_the_local_symmetry(smiles, axis_types):
    assert (
        fix_multipoles(create_molecule(smiles)).frames.axis_types[: len(axis_types)].tolist()
        == axis_types
    )


@pytest.mark.parametrize("smiles", ["F[C@H](Cl)C#N", "C[S@](=O)CF", "CNCC", "c1ccccc1C#C"])
def test_both_enantiomers_get_the_same_parameters(smiles):
    atoms, mirrored = create_atoms(smiles), create_atoms(smiles)
    mirrored.positions = atoms.positions @ create_orthogonal_matrix(1).T
    original_moments, mirrored_moments = (
        fix_multipoles(enantiomer).local_multipoles.packed() for enantiomer in (atoms, mirrored)
    )
    np.testing.assert_allclose(original_moments, mirrored_moments, atol=1e-5)


def test_stereocenter_keeps_its_out_of_plane_moments(predictor):
    prediction = predictor.predict(create_molecule("F[C@H](Cl)C#N"))
    fixed = fix_multipoles(prediction)
    assert abs(fixed.local_multipoles.dipoles[1, 1]) > 0.005
    np.testing.assert_allclose(
        fixed.in_lab(prediction.positions).dipoles[1], prediction.dipoles[1], atol=1e-7
    )


def test_averaging_over_equivalent_atoms_and_conformers_conserves_charge(predictor):
    source = create_molecule("CC(C)CC(=O)[O-]")
    fixed = fix_multipoles(source, 4)
    rows = fixed.local_multipoles.packed()
    assert (
        (rows[0] == rows[2]).all()
        and (rows[5] == rows[6]).all()
        and rows[:, 0].sum() == pytest.approx(-1)
    )
    assert np.abs(rows - fix_multipoles(source).local_multipoles.packed()).max() > 1e-3
    positions = source.GetConformer().GetPositions()
    perturbed = positions + np.random.default_rng(0).normal(0, 0.03, (2, *positions.shape))
    frame_moments = [
        fix_multipoles(source, frame[None]).local_multipoles.packed() for frame in perturbed
    ]
    np.testing.assert_allclose(
        fix_multipoles(source, perturbed).local_multipoles.packed(),
        np.mean(frame_moments, 0),
        atol=1e-6,
    )
    with pytest.raises(InputError, match="must be averaged"):
        fix_multipoles(source, 2, average=False)


def test_a_topology_may_have_any_order_and_many_copies():
    ligand = create_molecule("C[C@H](O)C#N")
    order = np.random.default_rng(0).permutation(ligand.GetNumAtoms())
    modeller, water = (
        create_modeller(Chem.RenumberAtoms(ligand, order.tolist())),
        create_modeller("O"),
    )
    for shift in (0.6, -0.7):
        modeller.add(
            water.topology,
            np.array(water.positions / unit.nanometer + np.full(3, shift)) * unit.nanometer,
        )
    positions = np.array(modeller.positions / unit.angstrom)
    numbers = [atom.element.atomic_number for atom in modeller.topology.atoms()]
    matched = create_bare_system(numbers, amoeba_force(["O", ligand], modeller.topology))
    in_order = create_bare_system(numbers, amoeba_force([ligand, "O", "O"]))
    ligand_order = [*np.argsort(order), *range(len(order), len(numbers))]
    assert evaluate_system(matched, positions)[0] == pytest.approx(
        evaluate_system(in_order, positions[ligand_order])[0]
    )
    with pytest.raises(InputError, match="none of the molecules"):
        amoeba_force(ligand, modeller.topology)


def compute_image_energy(lab, side, cell_count):
    count = len(lab.charges)
    no_exceptions = np.zeros(2 * count + 1, int), np.zeros(0, int), np.zeros(0)
    scales, rows = (
        PairScales(np.repeat([0, 1], count), 0.0, *no_exceptions),
        np.vstack([lab.packed()] * 2),
    )
    shifts = side * (np.indices((cell_count,) * 3).reshape(3, -1).T - cell_count // 2)
    pairs = (np.vstack([lab.positions, lab.positions + shift]) for shift in shifts if shift.any())
    return sum(compute_pair_energy(positions, rows, scales).energy for positions in pairs) / 2


def test_pme_energy_matches_a_direct_sum_over_images():
    atoms = create_atoms("O.O.O")
    atoms.center(vacuum=3)
    side = atoms.cell.lengths().max()
    atoms.cell, atoms.pbc = [side] * 3, True
    force = amoeba_force(atoms)
    force.setEwaldErrorTolerance(1e-7)
    system = create_bare_system(atoms.numbers, force)
    system.setDefaultPeriodicBoxVectors(*np.eye(3) * side / 10)
    atoms.pbc = False
    fixed = fix_multipoles(atoms)
    lab = fixed.in_lab(atoms.positions)
    isolated_energy = compute_pair_energy(
        lab.positions, lab.packed(), PairScales.from_structure(fixed.structure)
    ).energy
    # Cubes of images approach their limit as 1/n². Ewald's boundary removes the surface term.
    images = (81 * compute_image_energy(lab, side, 9) - 25 * compute_image_energy(lab, side, 5)) / (
        81 - 25
    )
    surface = 2 * np.pi / 3 * COULOMB * np.sum(lab.molecular_moment(1) ** 2) / side**3
    assert evaluate_system(system, atoms.positions)[0] - isolated_energy == pytest.approx(
        images - surface, rel=2e-3
    )
    atoms.pbc = True
    atoms.positions -= atoms.positions[0]
    atoms.wrap()
    assert cdist(atoms.positions, atoms.positions).max() > side / 2
    with pytest.raises(InputError, match="make the molecules whole"):
        amoeba_force(atoms)


@pytest.mark.parametrize("suffix", ["xml", "key"])
def test_export_lists_omitted_terms_and_escapes_names(cli, tmp_path, suffix):
    name = "a\"<b>&é --> \x01]]> 'polarize 501 9 9"
    (tmp_path / "in.smi").write_text(f"CCO {name}\n", encoding="utf-8")
    status, output, _ = cli(f"multipoles in.smi -o out.{suffix} --conformers 2 --first-type 700")
    text = (tmp_path / f"out.{suffix}").read_text(encoding="utf-8")
    assert status == 0
    for word in ("octupoles", "polarizabilities", "Waals", "bonded"):
        assert word in output and word in text
    if suffix == "xml":
        assert ElementTree.fromstring(text).find(".//Residue").get("name") == name.replace(
            "\x01", ""
        )
        system = app.ForceField("out.xml").createSystem(create_modeller("OCC").topology)
    else:
        system = app.TinkerFiles("out.xyz", "out.key").createSystem()
    force = find_force(system, openmm.AmoebaMultipoleForce)
    assert [force.getMultipoleParameters(i)[-1]._value for i in range(9)] == [0] * 9


def test_xml_has_one_residue_per_species_and_loads_together_with_amoeba(cli):
    assert cli("multipoles CC(=O)[O-].C[NH3+].C[NH3+] -o salt.xml")[0] == 0
    force_field = app.ForceField("amoeba2018.xml", "salt.xml")
    topology = create_modeller("C[NH3+].CC(=O)[O-]").topology
    assert len({template.name for template in force_field.getMatchingTemplates(topology)}) == 2
    assert "twice" in cli("multipoles O.O -o water.xml --no-average")[2]


def test_key_enables_only_multipoles_and_respects_the_class_limit():
    records = [
        line.split() for line in tinker.format_tinker_key(fix_multipoles("CO"), 997).splitlines()
    ]
    assert ["parameters", "none"] in records
    assert ["multipoleterm", "only"] in records
    classes = [int(record[2]) for record in records if record[:1] == ["atom"]]
    assert classes == [997, 998, 999, 999, 999, 1000]


def test_tinker_xyz_never_replaces_the_input_or_an_existing_file(cli, tmp_path):
    create_atoms("CO").write(tmp_path / "a.xyz", format="xyz")
    before = (tmp_path / "a.xyz").read_text()
    assert "would replace the input" in cli("multipoles a.xyz -o a.key --overwrite")[2]
    assert "a.xyz exists" in cli("multipoles CO -o a.key")[2]
    assert (tmp_path / "a.xyz").read_text() == before and not (tmp_path / "a.key").exists()
