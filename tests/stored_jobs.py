"""Small jobs that write every kind of file, for `test_stored_files.py`.

Version 0.2.0 ran these functions to write the samples in `format-3/`, which are never regenerated.
Each `write_*` function takes the samples' directory for its inputs, and an output directory.
"""

import numpy as np
import pytest
from ase.build import molecule
from models import InterruptAt

import cgplugin
from cgplugin.cg.dataset import Dataset
from cgplugin.dynamics.reference import plan_reference, run_reference
from cgplugin.dynamics.run import run_dynamics
from cgplugin.io.pdb import locate_pdb, read_pdb
from cgplugin.multipoles.training.workflow import MultipoleTrainingSettings, train_from_files
from cgplugin.nn.architecture import Architecture
from cgplugin.training import moinn_settings
from cgplugin.training.distillation import distill
from cgplugin.training.force_field import train
from cgplugin.training.settings import Preset, Settings
from cgplugin.workflows.build import build
from cgplugin.workflows.train_moinn import train_moinn

ARCHITECTURE = Architecture(4, 1, 4, 7.0)
MOLECULE_NAMES = ("H2O", "CH4", "NH3", "CH3OH", "H2CO", "HCN", "C2H4", "HCOOH")


def write_tempering_run(samples, output, time=1000, **options):
    options |= {"save_every": 250, "replicas": 2, "tempering": 330, "rungs": 2, "seed": 1}
    return run_dynamics(samples / "charged-model.safetensors", output, time=time, **options)


def write_box_run(samples, output, time=40, **options):
    options |= {"save_every": 10, "replicas": 1, "seed": 1}
    return run_dynamics(samples / "model.safetensors", output, time=time, **options)


def write_reference(samples, output, **options):
    plan = plan_reference(read_pdb(locate_pdb("alanine-dipeptide")), time=600, walkers=1)
    return run_reference(plan, output, **options)


def write_build(samples, output, **options):
    return build("alanine-dipeptide", output, beads="heavy", reference_time=600e3, **options)


def write_training(samples, output, **options):
    settings = Settings(Preset(ARCHITECTURE, 0.1, 1e-2), epochs=4, refine_rounds=1)
    data = Dataset.load(samples / "springs-data.safetensors")
    return train(data, output / "model.safetensors", settings, **options)


def write_distillation(samples, output, **options):
    options |= {"features": 4, "interactions": 1, "frames": 60, "epochs": 4}
    return distill(samples / "charged-model.safetensors", output / "model.safetensors", **options)


def write_moinn_training(samples, output, **options):
    preset = moinn_settings.MoINNPreset(ARCHITECTURE, 0.05)
    settings = moinn_settings.MoINNSettings(preset=preset, type_count=4, epochs=4)
    molecules = list(map(molecule, MOLECULE_NAMES))
    return train_moinn(molecules, output / "model.safetensors", settings, **options)


def write_multipole_training(samples, output, **options):
    start = cgplugin.load(samples.with_name("format-1") / "multipoles.safetensors")
    settings = MultipoleTrainingSettings(start, epochs=4)
    return train_from_files([samples / "labels.safetensors"], output, settings, **options)


# The sample's directory, its job, and the task and the completed fraction at the interruption.
INTERRUPTED_JOBS = {
    "reference-interrupted": (write_reference, "Reference", 0.4),
    "build-interrupted": (write_build, "Reference", 0.0),
    "matching-interrupted": (write_training, "Force matching", 0.3),
    "refinement-interrupted": (write_training, "Refinement", 0.0),
    "distillation-interrupted": (write_distillation, "Distilling", 0.2),
    "moinn-interrupted": (write_moinn_training, "Types", 0.3),
    "multipoles-interrupted": (write_multipole_training, "Training", 0.3),
}
FINISHED_JOBS = {
    "tempering-run": write_tempering_run,
    "box-run": write_box_run,
    "reference": write_reference,
}


def write_sample(name, samples, output):
    """Run the job of the sample directory `name`, up to its interruption if it has one."""
    if name in FINISHED_JOBS:
        FINISHED_JOBS[name](samples, output)
        return
    write_job, task, fraction = INTERRUPTED_JOBS[name]
    with pytest.raises(KeyboardInterrupt):
        write_job(samples, output, progress=InterruptAt(task, fraction))


def create_schnetpack_model(schnetpack):
    """Return a small SchNetPack potential whose weights depend on no random generator."""
    representation = schnetpack.representation.SchNet(
        4, 1, schnetpack.nn.GaussianRBF(4, 3.0), schnetpack.nn.CosineCutoff(3.0)
    )
    for parameter in representation.parameters():
        values = (np.arange(parameter.numel()) * 7 % 16 - 8) / 8
        parameter.data = parameter.new_tensor(values).view_as(parameter)
    output = schnetpack.atomistic.Atomwise(4, output_key="energy")
    return schnetpack.model.NeuralNetworkPotential(representation, output_modules=[output])
