"""Multipoles and their energies, against the published PIL-Net and GFN2-xTB."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import openmm
from rdkit import Chem, rdBase
from rdkit.Chem import rdDistGeom

import cgplugin
from cgplugin.ase import MultipoleCalculator
from cgplugin.modelfile import BUNDLED
from cgplugin.multipoles.structure import iterate_batches
from cgplugin.openmm import add_multipole_force
from cgplugin.runtime.workers import count_cores
from cgplugin.units import BOHR
from speed.molecules import DRUGS, build_drug_grid, embed_drugs, enumerate_ligands, to_atoms
from speed.timing import measure_seconds, time_command


def time_batch(copies, device="cpu"):
    """Return the seconds per molecule, as the next four functions do."""
    model, molecules = cgplugin.load("multipoles").on(device), embed_drugs(copies)
    return measure_seconds(lambda: model.predict_many(molecules)) / len(molecules)


def time_single_predictions():
    calculator, molecules = MultipoleCalculator(), list(map(to_atoms, embed_drugs()))
    return measure_seconds(lambda: list(map(calculator.get_multipoles, molecules))) / len(molecules)


def time_file_prediction(copies):
    return _time_sdf_command(molecules := embed_drugs(copies), "out.json") / len(molecules)


def time_pilnet():
    from cgplugin.multipoles.torch_model import create_module
    from speed.peers import time_with_best_thread_count

    model, molecules = cgplugin.load(Path(__file__).parents[1] / "pilnet"), embed_drugs(20)
    module = create_module(model.architecture, model.weights).requires_grad_(False)

    def predict(atoms):
        return list(map(module, iterate_batches(map(model.prepare, molecules), atoms)))

    return min(time_with_best_thread_count(partial(predict, n)) for n in (200, 800, 10_000)) / len(
        molecules
    )


def time_xtb(size=None):
    """Time a single point with its gradient, for a drug or for a grid of `size` atoms."""
    from tblite.interface import Calculator

    molecules = [build_drug_grid(size)] if size else list(map(to_atoms, embed_drugs()))

    def solve():
        for atoms in molecules:
            calculator = Calculator("GFN2-xTB", atoms.numbers, atoms.positions / BOHR)
            calculator.set("verbosity", 0)
            calculator.singlepoint()

    return measure_seconds(solve) / len(molecules)


def _time_sdf_command(molecules, output):
    Path("in.sdf").write_text("".join(Chem.MolToMolBlock(m) + "$$$$\n" for m in molecules))
    return time_command("multipoles", "in.sdf", "--overwrite", "-o", output)


def time_smiles_command(output):
    return time_command("multipoles", DRUGS["ibuprofen"], "--overwrite", "-o", output)


def time_large_system(size):
    model, atoms = cgplugin.load("multipoles"), build_drug_grid(size)
    return measure_seconds(lambda: model.predict(atoms))


def _embed_all(molecules):
    settings = rdDistGeom.ETKDGv3()
    settings.randomSeed = 1
    with ThreadPoolExecutor(count_cores()) as pool, rdBase.BlockLogs():  # RDKit releases the GIL
        assert not any(pool.map(lambda m: rdDistGeom.EmbedMolecule(m, settings), molecules))
    return molecules


def time_embedding(count):
    return measure_seconds(partial(_embed_all, enumerate_ligands()[::10])) * count / 100


def time_charge_fitting(count):
    return _time_sdf_command(_embed_all(enumerate_ligands()[::10]) * (count // 100), "out.sdf")


def time_ase_forces(size):
    calculator, atoms = MultipoleCalculator(), build_drug_grid(size)

    def call():
        atoms.positions[0, 0] += 1e-5
        calculator.get_forces(atoms)

    return measure_seconds(call)


def time_openmm_forces(size, force="python"):
    system, atoms = openmm.System(), build_drug_grid(size)
    for mass in atoms.get_masses():
        system.addParticle(mass)
    add_multipole_force(system, atoms, force=force)
    reference = openmm.Platform.getPlatformByName("Reference")
    context = openmm.Context(system, openmm.VerletIntegrator(0.001), reference)
    context.setPositions(atoms.positions / 10)
    call = partial(context.getState, energy=True, forces=True)
    for _ in range(3):  # TorchScript optimizes during the first calls
        call()
    return measure_seconds(call)


def time_labeling(smiles):
    return time_command("label", smiles, "--overwrite", "-o", "out.safetensors")


def time_training(architecture):
    labels = BUNDLED / "multipoles" / "labels.safetensors"
    options = "--architecture", architecture, "--epochs", 1, "--overwrite"
    return time_command("train-multipoles", labels, *options, "-o", "out")
