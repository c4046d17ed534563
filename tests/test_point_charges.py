"""Fitted charges, their export to files, and their use in an OpenMM System."""

import copy
import io
import json
from itertools import combinations
from pathlib import Path

import numpy as np
import openmm
import pytest
from ase import Atoms
from engines import create_bare_system, evaluate_system, find_force
from hypothesis import given
from hypothesis import strategies as st
from ligands import (
    PARACETAMOL,
    create_atoms,
    create_molecule,
    create_orthogonal_matrix,
    load_bundled_labels,
    load_varied_structures,
)
from openmm import app, unit
from rdkit import Chem
from rdkit.Chem import rdinchi

from cgplugin.chemistry.conformers import embed
from cgplugin.chemistry.lewis import build_lewis_structure
from cgplugin.electrostatics.charges import fit_charges
from cgplugin.electrostatics.export import charge_files, forcefield_xml
from cgplugin.electrostatics.rounding import round_charges
from cgplugin.errors import InputError
from cgplugin.multipoles.surface import surface_points
from cgplugin.openmm import create_modeller, place_sites, set_charges
from cgplugin.units import COULOMB, KCAL_PER_MOL

DIPEPTIDE = "CC(=O)N[C@@H](C)C(=O)NC"


def compute_potential_error(charges, points, volts):
    return np.abs(charges.potential(points) - volts).mean() / KCAL_PER_MOL


def test_fitted_charges_have_less_potential_error_than_mbis_on_the_test_set():
    errors = [
        [
            compute_potential_error(fit_charges(e.structure, **options), e.esp[:, :3], e.esp[:, 3])
            for e in load_bundled_labels("test-labels")[::3]
        ]
        for options in ({"method": "mbis"}, {}, {"sites": True})
    ]
    mbis, fitted, with_sites = np.mean(errors, axis=1)
    assert with_sites < 0.9 * fitted < 0.7 * mbis


def test_a_site_halves_the_error_around_chlorobenzenes_chlorine():
    path = Path(__file__).parents[1] / "benchmarks/electrostatics/references.json"
    reference = json.loads(path.read_text())["chlorobenzene"]
    atoms = Atoms("ClC6H5", reference["positions"])
    without_site, with_site = fit_charges(atoms), fit_charges(atoms, sites=True)
    errors = [
        compute_potential_error(q, reference["points"], reference["volts"])
        for q in (without_site, with_site)
    ]
    assert with_site.site_charges[0] > 0 and errors[1] < errors[0] / 2


@pytest.mark.parametrize(
    ("smiles", "equivalent_atoms"),
    [
        ("CC(=O)[O-]", [2, 3]),
        ("CC[N+](=O)[O-]", [3, 4]),
        ("NC(N)=[NH2+]", [0, 2, 3]),
        ("c1c[nH+]c[nH]1", [2, 4]),
        ("CCO.[OH-].O", [5, 6, 7]),
    ],
)
def test_equivalent_atoms_have_equal_charges_and_fragments_integer_totals(smiles, equivalent_atoms):
    fitted = fit_charges(create_molecule(smiles), 2)
    sums = np.bincount(fitted.structure.fragments, np.rint(1e6 * fitted.charges))
    assert len(set(fitted.charges[equivalent_atoms])) == 1
    assert sums.tolist() == (10**6 * fitted.structure.fragment_charges).tolist()


@given(sizes=st.lists(st.integers(1, 9), min_size=1, max_size=8), total=st.integers(-1, 1))
def test_rounding_keeps_the_total(sizes, total):
    classes = np.repeat(np.arange(len(sizes)), sizes)
    charges = np.random.default_rng(sizes).normal(size=len(sizes))
    charges += (total - charges @ sizes) / sum(sizes)
    rounded = round_charges(charges, classes, 0 * classes, np.array([total]))
    assert sum(round(1e6 * float(f"{q:.6f}")) for q in rounded) == total * 10**6
    np.testing.assert_allclose(rounded, charges[classes], atol=4e-5)
    if total * 10**6 % np.gcd.reduce(sizes) == 0:
        assert len(set(zip(classes, rounded, strict=True))) == len(sizes)


@pytest.mark.parametrize(("smiles", "tolerance"), [(PARACETAMOL, 2e-5), ("CC(C)(C)Cl", 5e-3)])
def test_charges_are_invariant_to_rotation_reflection_and_permutation(smiles, tolerance):
    atoms = create_atoms(smiles)
    order = np.random.default_rng(0).permutation(len(atoms))
    other = Atoms(atoms.numbers[order], atoms.positions[order] @ create_orthogonal_matrix(1).T + 7)
    expected = fit_charges(atoms).charges[order]
    np.testing.assert_allclose(fit_charges(other).charges, expected, atol=tolerance)


def test_more_conformers_fit_another_conformer_better(predictor):
    source = create_molecule("OCCCC(=O)NCCO")
    single_fit, ensemble_fit = fit_charges(source), fit_charges(create_atoms("OCCCC(=O)NCCO"), 8)
    errors = []
    for seed in range(100, 104):
        prediction = predictor.predict(embed(source, seed))
        points = surface_points(prediction.structure.numbers, prediction.positions)
        transferred = (
            type(q)(prediction.structure, q.charges, (), np.zeros(0), "")
            for q in (single_fit, ensemble_fit)
        )
        errors.append(
            [compute_potential_error(q, points, prediction.potential(points)) for q in transferred]
        )
    single_error, ensemble_error = np.mean(errors, axis=0)
    assert ensemble_error < single_error


def get_resonance_invariants(source):
    """Return the InChI and the total charge, which all resonance forms share."""
    return rdinchi.MolToInchi(source, "-FixedH -SNon")[0], Chem.GetFormalCharge(source)


@pytest.fixture(scope="module")
def fitted_molecules(predictor):
    smiles, structures = zip(*load_varied_structures(), strict=True)
    return list(zip(smiles, map(fit_charges, predictor.predict_prepared(structures)), strict=True))


def test_rdkit_reads_sdf_back_with_the_perceived_bond_orders(fitted_molecules):
    text = "".join(charge_files.format_sdf_record(fitted) for _, fitted in fitted_molecules)
    supplier = Chem.ForwardSDMolSupplier(io.BytesIO(text.encode()), removeHs=False)
    for parsed, (smiles, fitted) in zip(supplier, fitted_molecules, strict=True):
        assert [
            a.GetDoubleProp("PartialCharge") for a in parsed.GetAtoms()
        ] == fitted.charges.tolist()
        assert get_resonance_invariants(parsed) == get_resonance_invariants(
            Chem.MolFromSmiles(smiles)
        )


def test_rdkit_reads_mol2_back(fitted_molecules):
    mismatches = []
    for smiles, fitted in fitted_molecules:
        parsed = Chem.MolFromMol2Block(charge_files.format_mol2_record(fitted), removeHs=False)
        if parsed is None or get_resonance_invariants(parsed) != get_resonance_invariants(
            Chem.MolFromSmiles(smiles)
        ):
            mismatches.append(smiles)
            continue
        charges = [float(atom.GetProp("_TriposPartialCharge")) for atom in parsed.GetAtoms()]
        assert charges == fitted.charges.tolist()
    assert not mismatches


def test_a_geometry_without_bond_orders_keeps_its_stereochemistry(predictor):
    smiles = "C/C=C/[C@H](F)C(=O)[O-]"
    perceived = build_lewis_structure(predictor.prepare(create_atoms(smiles)))
    assert Chem.MolToSmiles(Chem.RemoveHs(perceived)) == Chem.CanonSmiles(smiles)


def test_sdf_to_sdf_keeps_the_users_data_and_replaces_old_charges(cli, tmp_path):
    source = create_molecule("CCO")
    for name, value in {"_Name": "first", "IC50": "12 nM", "note": "two\nlines"}.items():
        source.SetProp(name, value)
    with Chem.SDWriter("in.sdf") as writer:
        writer.write(source)
    lines = Path("in.sdf").read_text().split("\n")
    Path("in.sdf").write_text("\n".join([*lines[:2], "batch 7, docked", *lines[3:]]))
    assert cli("multipoles in.sdf -o mbis.sdf --charges mbis")[0] == 0
    assert "Dropped: dipoles" in cli("multipoles mbis.sdf -o out.sdf")[1]
    (parsed,) = Chem.SDMolSupplier("out.sdf", removeHs=False)
    assert [parsed.GetProp(key) for key in ("_Name", "IC50", "note")] == [
        "first",
        "12 nM",
        "two\nlines",
    ]
    assert parsed.GetProp("_MolFileComments") == "batch 7, docked"
    assert (tmp_path / "out.sdf").read_text().count("PartialCharge") == 1
    charges = [atom.GetDoubleProp("PartialCharge") for atom in parsed.GetAtoms()]
    np.testing.assert_allclose(charges, fit_charges(source).charges, atol=1e-3)


def test_mol2_to_mol2_changes_only_the_charges(cli, tmp_path):
    rows = [
        "1 OW 0.0 0.0 0.0 oh 7 WAT",
        "2 HA 0.96 0.0 0.0 ho 7 WAT",
        "3 HB -0.24 0.93 0.0 ho 7 WAT",
    ]
    header, bonds = (
        "@<TRIPOS>MOLECULE\nw\n3 2\nSMALL\nNO_CHARGES\n\n",
        "@<TRIPOS>BOND\n1 1 2 1\n2 1 3 1",
    )
    (tmp_path / "in.mol2").write_text(f"{header}@<TRIPOS>ATOM\n" + "\n".join([*rows, bonds, ""]))
    assert (
        cli("multipoles in.mol2 -o a.mol2 --charge 0")[0]
        == cli("multipoles a.mol2 -o b.mol2")[0]
        == 0
    )
    text = (tmp_path / "b.mol2").read_text()
    output_rows = [line.split() for line in text.split("ATOM\n")[1].split("\n")[:3]]
    assert [" ".join(fields[:8]) for fields in output_rows] == rows
    assert float(output_rows[0][8]) == -2 * float(output_rows[1][8]) < -0.6
    assert bonds in text and "USER_CHARGES" in text and text == (tmp_path / "a.mol2").read_text()


@pytest.mark.parametrize("suffix", ["sdf", "mol2"])
def test_a_name_cannot_end_a_record(cli, tmp_path, suffix):
    (tmp_path / "in.smi").write_text("CO $$$$\nCC[Fe] iron\nCN @<TRIPOS>ATOM\n")
    assert cli(f"multipoles in.smi -o out.{suffix}")[0] == 1
    assert "Wrote 2 molecules" in cli(f"multipoles out.{suffix} -o again.json")[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a.sdf --sites", "--sites does not apply"),
        ("a.json --conformers 3", "--conformers 3 does not apply"),
        ("a.key --charges fitted", "--charges fitted does not apply"),
        ("a.sdf --charges resp", "must be fitted or mbis"),
        ("a.sdf --conformers 0", "1 to 1,000"),
        ("a.xml --sites --charges mbis", "only fitted"),
        ("a.sdf --conformers 1000000000", "got 1000000000"),
        ("a.key --first-type 4999", "lower --first-type"),
        ("a.key --first-type 2001", "4 atom classes from 2001 on, and Tinker's end at 1000"),
        ("a.key --first-type 998", "4 atom classes from 998 on"),
        ("a.json --picture a.gif", "picture must end in"),
    ],
)
def test_unsupported_options_are_rejected(cli, tmp_path, line, message):
    status, _, error = cli(f"multipoles CO -o {line}")
    assert status and message in error and not list(tmp_path.iterdir())


def get_charges(system):
    force = find_force(system, openmm.NonbondedForce)
    return np.array(
        [force.getParticleParameters(i)[0]._value for i in range(force.getNumParticles())]
    )


def compute_amber_coulomb_energy(source, fitted):
    """Sum the pairs explicitly, giving each site the bond distances of its parent atom."""
    positions = fitted.structure.positions
    parent_atoms = [*range(len(positions)), *(site.atoms[0] for site in fitted.sites)]
    all_positions = [*positions, *(site.compute_position(positions) for site in fitted.sites)]
    charges, bond_distances = (
        [*fitted.charges, *fitted.site_charges],
        Chem.GetDistanceMatrix(source),
    )
    return COULOMB * sum(
        (1 / 1.2 if bond_distances[parent_atoms[i], parent_atoms[j]] == 3 else 1)
        * charges[i]
        * charges[j]
        / np.linalg.norm(all_positions[i] - all_positions[j])
        for i, j in combinations(range(len(parent_atoms)), 2)
        if bond_distances[parent_atoms[i], parent_atoms[j]] > 2
    )


def create_coulomb_system(structure, charge=0.0, scale=1 / 1.2):
    force = openmm.NonbondedForce()
    for atom in range(len(structure)):
        force.addParticle(charge * (atom - (len(structure) - 1) / 2 + 0.01), 0.3, 0)
    force.createExceptionsFromBonds(structure.bonds.T.tolist(), scale, 0.5)
    return create_bare_system(structure.numbers, force)


@pytest.mark.parametrize("sites", [False, True])
def test_system_and_xml_file_give_the_coulomb_energy_of_the_fitted_charges(sites):
    source = create_molecule("Clc1ccncc1C(=O)CSCN(C)CC#N")
    fitted = fit_charges(source, sites=sites)
    expected, positions = compute_amber_coulomb_energy(source, fitted), fitted.structure.positions
    assert len(fitted.sites) == 8 * sites
    system = create_coulomb_system(fitted.structure, 0.01)
    set_charges(system, fitted)
    energy, _ = evaluate_system(system, place_sites(system, positions * unit.angstrom))
    assert energy == pytest.approx(expected)
    modeller = create_modeller(source)
    force_field = app.ForceField(io.StringIO(forcefield_xml.format_charge_xml(fitted, 501)))
    modeller.addExtraParticles(force_field)
    system = force_field.createSystem(modeller.topology)
    assert evaluate_system(system, modeller.positions)[0] == pytest.approx(expected)


@pytest.mark.parametrize("amber", ["amber99sbildn.xml", "amber14-all.xml"])
def test_charge_xml_loads_together_with_amber(amber):
    source = create_molecule("ClCC#N")
    fitted = fit_charges(source, sites=True)
    force_field = app.ForceField(amber, io.StringIO(forcefield_xml.format_charge_xml(fitted, 501)))
    modeller = create_modeller(source)
    modeller.addExtraParticles(force_field)
    system = force_field.createSystem(modeller.topology)
    np.testing.assert_allclose(get_charges(system), [*fitted.charges, *fitted.site_charges])


def test_placeholder_charges_need_the_1_4_scale():
    source = create_molecule("OCCF")
    fitted = fit_charges(source)
    system = create_coulomb_system(fitted.structure)
    with pytest.raises(InputError, match="coulomb_14"):
        set_charges(system, fitted)
    assert not get_charges(system).any()
    set_charges(system, fitted, coulomb_14=1 / 1.2)
    energy = evaluate_system(system, fitted.structure.positions)[0]
    assert energy == pytest.approx(compute_amber_coulomb_energy(source, fitted))


@pytest.fixture
def peptide(alanine_pdb):
    pdb = app.PDBFile(str(alanine_pdb))
    return app.Modeller(pdb.topology, pdb.positions)


def test_molecule_is_matched_in_a_solvated_topology(peptide):
    force_field = app.ForceField("amber14-all.xml", "amber14/tip4pew.xml")
    peptide.addSolvent(force_field, "tip4pew", boxSize=openmm.Vec3(1.9, 1.9, 1.9))
    system = force_field.createSystem(
        peptide.topology, app.PME, 0.9, constraints=app.HBonds, hydrogenMass=3 * unit.dalton
    )
    before, fitted = get_charges(system), fit_charges(create_molecule(DIPEPTIDE), sites=True)
    set_charges(system, fitted, peptide.topology)
    after = get_charges(system)
    names = [(atom.residue.name, atom.name) for atom in peptide.topology.atoms()]
    assert after[names.index(("ALA", "CA"))] == fitted.charges[4]
    assert (after[22 : len(before)] == before[22:]).all() and abs(after.sum()) < 1e-9
    simulation = app.Simulation(
        peptide.topology, system, openmm.LangevinMiddleIntegrator(300, 1, 0.001)
    )
    simulation.context.setPositions(place_sites(system, peptide.positions))
    simulation.minimizeEnergy(maxIterations=5)
    simulation.step(5)
    assert simulation.context.getState(energy=True).getPotentialEnergy()._value < 0
    set_charges(system, create_molecule(DIPEPTIDE), peptide.topology)
    assert not get_charges(system)[len(before) :].any()


@pytest.mark.parametrize("solvent", ["amber99_obc.xml", "implicit/gbn2.xml"])
def test_implicit_solvent_gets_the_new_charges(peptide, solvent):
    system = app.ForceField("amber99sbildn.xml", solvent).createSystem(peptide.topology)
    set_charges(system, create_molecule(DIPEPTIDE), peptide.topology)
    force = find_force(system, (openmm.GBSAOBCForce, openmm.CustomGBForce))
    solvent_charges = [force.getParticleParameters(i)[0] for i in range(22)]
    assert [getattr(q, "_value", q) for q in solvent_charges] == get_charges(system).tolist()


@pytest.mark.parametrize(
    ("smiles", "options", "message"),
    [
        ("CCO", {}, "has 9 atoms and the System has 22"),
        ("CCO", {"atoms": range(20, 29)}, "distinct particles"),
        (DIPEPTIDE, {}, "of mass"),
        ("CC(=O)NCCC(=O)NC", {"topology": True}, "no whole molecule"),
        (DIPEPTIDE, {"topology": True, "sites": True}, "off-center"),
    ],
)
def test_mismatch_leaves_the_system_unchanged(peptide, smiles, options, message):
    system = app.ForceField("amber99sbildn.xml", "amber99_obc.xml").createSystem(peptide.topology)
    before = openmm.XmlSerializer.serialize(system)
    fitted = fit_charges(create_molecule(smiles), sites=options.get("sites", False))
    with pytest.raises(InputError, match=message):
        set_charges(
            system, fitted, options.get("topology") and peptide.topology, atoms=options.get("atoms")
        )
    assert openmm.XmlSerializer.serialize(system) == before


def test_isomer_and_different_charge_state_are_rejected():
    system = create_coulomb_system(fit_charges(create_molecule("CCCO")).structure, 0.01)
    with pytest.raises(InputError, match="bonds between particles"):
        set_charges(copy.deepcopy(system), create_molecule("CC(C)O"))
    with pytest.raises(InputError, match="same charge state"):
        acetate = fit_charges(create_molecule("CC(=O)[O-]"))
        set_charges(create_coulomb_system(acetate.structure, 0.01), acetate)


def test_conformer_generation_rejects_a_hypervalent_atom():
    hexafluoride = Atoms("SF6", 1.56 * np.vstack([np.zeros(3), np.eye(3), -np.eye(3)]))
    assert len(set(fit_charges(hexafluoride).charges)) == 2
    with pytest.raises(InputError, match="hypervalent; set `conformers=1`"):
        fit_charges(hexafluoride, 2)


def test_forces_with_every_site_type_match_finite_differences():
    fitted = fit_charges(create_molecule("Clc1ccncc1C(=O)CSCN(C)CC#N"), sites=True)
    system = create_coulomb_system(fitted.structure, 0.01)
    set_charges(system, fitted)
    start = np.array(
        place_sites(system, fitted.structure.positions * unit.angstrom) / unit.angstrom
    )
    step = np.random.default_rng(0).normal(0, 1e-5, start.shape)
    step[len(fitted.charges) :] = 0
    change = evaluate_system(system, start + step)[0] - evaluate_system(system, start - step)[0]
    assert -2 * np.sum(evaluate_system(system, start)[1] * step) == pytest.approx(change, rel=1e-5)
