"""Label files, splits, metrics, and the training of both architectures."""

import json
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from ase.data import chemical_symbols
from ligands import PARACETAMOL, create_molecule, load_bundled_labels
from models import InterruptAt
from numpy.testing import assert_allclose
from scipy.stats import pearsonr

import cgplugin
from cgplugin import modelfile
from cgplugin.chemistry.inputs import to_structure
from cgplugin.errors import InputError
from cgplugin.multipoles import tensors
from cgplugin.multipoles.architectures import EquivariantArchitecture, PILNetArchitecture
from cgplugin.multipoles.labels.readers import read_label_sets
from cgplugin.multipoles.labels.records import (
    ConformerRecord,
    LabeledConformer,
    split_records,
    to_records,
    to_stored,
)
from cgplugin.multipoles.model import MultipoleModel
from cgplugin.multipoles.moments import Multipoles
from cgplugin.multipoles.reports.scores import (
    MetricAccumulator,
    compute_rotation_error,
    score_model,
)
from cgplugin.multipoles.torch_model import create_module
from cgplugin.multipoles.training import fitting
from cgplugin.multipoles.training.fitting import train_model
from cgplugin.multipoles.training.loss import WeightedLoss
from cgplugin.nn.schnet import export_weights
from cgplugin.training.loop import Schedule

SMALL_ARCHITECTURE = EquivariantArchitecture(
    scalar_count=16, channel_count=16, hidden_width=16, layer_count=2
)
FORMAT_1 = Path(__file__).parent / "format-1"


@pytest.fixture(scope="module")
def conformers():
    return load_bundled_labels("labels")[290:330]


def compute_charge_mae(model, records):
    return score_model(model, records).to_table()["neutral molecules"]["charge"]["all"]["mae"]


def test_training_reduces_the_error_and_resumes_exactly(conformers, tmp_path):
    records, schedule = to_records(conformers), Schedule(12, 4, 1e-2)
    arguments = (SMALL_ARCHITECTURE, records[:32], records[32:], schedule)
    uninterrupted = train_model(*arguments)
    mean_magnitude = np.abs(
        np.concatenate([conformer.moments[:, 0] for conformer in conformers[32:]])
    ).mean()
    assert compute_charge_mae(uninterrupted, records[32:]) < 0.4 * mean_magnitude
    with pytest.raises(KeyboardInterrupt):
        train_model(
            *arguments,
            checkpoint_path=tmp_path / "checkpoint",
            progress=InterruptAt("Training", 0.5),
        )
    resumed = train_model(*arguments, checkpoint_path=tmp_path / "checkpoint")
    assert (resumed.elements, resumed.charges) == (uninterrupted.elements, (-1, 0, 1))
    assert_allclose(resumed.weights["readout"], uninterrupted.weights["readout"], atol=1e-4)


def test_checkpoint_resumes_only_with_the_same_labels(conformers, predictor, tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "_SAMPLE_SIZE", 1)  # the identity covers more than the sample
    path = tmp_path / "checkpoint"

    def run_training(data, start=SMALL_ARCHITECTURE):
        records = to_records(data)
        return train_model(
            start, records[:3], records[3:], Schedule(1, 4, 1e-3), checkpoint_path=path
        )

    expected = run_training(conformers[:4]).weights["readout"]
    for index, conformer in enumerate(conformers[:4]):
        mirrored = replace(conformer.structure, positions=-conformer.structure.positions)
        for change in ({"structure": mirrored}, {"moments": 1.01 * conformer.moments}):
            with pytest.raises(InputError, match="was started with another"):
                run_training(
                    [*conformers[:index], replace(conformer, **change), *conformers[index + 1 : 4]]
                )
    with pytest.raises(InputError, match="was started with another"):
        run_training(conformers[:4], predictor)
    contents = modelfile.read_contents(path, "training checkpoint")
    del contents.manifest["job"]["set_of_labels"]  # an optional key
    modelfile.write_contents(path, contents)
    assert_allclose(run_training(conformers[:4]).weights["readout"], expected)


def test_fine_tuning_on_a_carbocation_adds_it_to_the_domain(predictor):
    structure = to_structure("C[CH+]C")
    records = to_records([LabeledConformer(structure, np.full((len(structure), 20), 0.1))])
    tuned = train_model(predictor, records, records, Schedule(1, 4, 1e-4))
    tuned = MultipoleModel.from_stored(tuned.to_stored())
    assert tuned.valence_states == predictor.valence_states | {"C+X3v3"}
    assert tuned.predict("[CH3+]").charges.sum() == pytest.approx(1)


@pytest.mark.slow
def test_fine_tuning_on_charges_preserves_the_other_orders(predictor, conformers):
    neutral = [conformer for conformer in conformers if not conformer.structure.charge]
    label_factors = np.where(tensors.get_column_mask(["charge"]), 0.9, np.nan)
    records = to_records(replace(c, moments=c.moments * label_factors) for c in neutral)
    tuned = train_model(predictor, records[:-4], records[-4:], Schedule(6, 4, 1e-3))
    assert compute_charge_mae(tuned, records[-4:]) < 0.5 * compute_charge_mae(
        predictor, records[-4:]
    )
    before, after = (model.predict(neutral[-1].structure) for model in (predictor, tuned))
    assert np.abs(after.quadrupoles - before.quadrupoles).mean() < 0.002
    assert (tuned.elements, tuned.charges) == (predictor.elements, predictor.charges)


@pytest.mark.slow
def test_rehearsal_reduces_forgetting_on_a_narrow_data_set(predictor, conformers):
    narrow_records = to_records([replace(conformers[0], moments=0.8 * conformers[0].moments)] * 4)
    arguments = (predictor, narrow_records, narrow_records[:1], Schedule(20, 4, 3e-4))
    rehearsed = train_model(
        *arguments, rehearsal=[conformer.structure for conformer in conformers[1:20]]
    )
    other_records = to_records(conformers[20:])
    assert compute_charge_mae(rehearsed, other_records) < 0.7 * compute_charge_mae(
        train_model(*arguments), other_records
    )


def test_plain_loss_matches_the_published_formula(conformers):
    loss = WeightedLoss(None, np.array([0.4, 0.3, 0.2, 0.1]), robust=False)
    errors = torch.tensor(np.repeat([1.0, 2, 3, 4], [1, 3, 6, 10])).float().expand(5, 20)
    assert loss.reduce_errors([], errors) / 1e3 == pytest.approx(
        1 / 0.4 + 4 / 0.3 + 9 / 0.2 + 16 / 0.1
    )


@pytest.mark.parametrize("constraint", ["soft", "hard", "none"])
def test_pilnet_has_the_published_size_constraints_and_rotation_error(constraint):
    weights = export_weights(create_module(PILNetArchitecture(constraint)))
    assert sum(array.size for array in weights.values()) == 1_793_240
    model = MultipoleModel(PILNetArchitecture(constraint), weights, (1, 6, 7, 8), (0,))
    prediction = model.predict(create_molecule(PARACETAMOL))
    traces = np.trace(prediction.octupoles, axis1=1, axis2=2)
    assert (max(abs(prediction.charges.sum()), np.abs(traces).max()) < 1e-5) == (
        constraint != "none"
    )
    assert compute_rotation_error(model, [prediction.structure])["charge"] > 1e-3


def test_only_the_soft_constraint_tolerates_a_small_net_charge():
    for constraint, total in (("soft", 0.009), ("hard", 0.0)):
        module = create_module(PILNetArchitecture(constraint, width=4)).requires_grad_(False)
        module.towers[0].readout.weight.zero_()
        module.towers[0].readout.bias.fill_(0.003)
        assert module([to_structure(create_molecule("O"))])[:, 0].sum() == pytest.approx(
            total, abs=1e-7
        )


@pytest.mark.parametrize(
    "options", ["--learning-curve", "--from multipoles", "--architecture pilnet --constraint hard"]
)
def test_train_command_writes_a_model_and_a_report(cli, conformers, options):
    modelfile.write_contents("data.safetensors", to_stored(conformers[:20], {}))
    line = f"train-multipoles data.safetensors -o out --epochs 1 {options}"
    status, output, errors = cli(line)
    assert (status, errors) == (0, "")
    assert "ESP through octupoles" in output
    scores = next(iter(json.loads(Path("out/scores.json").read_text()).values()))
    assert scores["octupole"]["C"]["rmsd"] > 0
    assert "Learning curves" in Path("out/report.html").read_text("utf-8")
    assert "Rotation error" in cli("info out")[1]
    assert "--resume" in cli(line)[2]


def test_scores_of_a_single_training_molecule_are_marked_as_training_data(cli, conformers):
    modelfile.write_contents("data.safetensors", to_stored(conformers[:1], {}))
    status, output, _ = cli("train-multipoles data.safetensors -o out --epochs 1")
    assert status == 0
    assert "which were used in training" in output


def test_overwrite_keeps_unrelated_checkpoint_files(cli, conformers):
    modelfile.write_contents("data.safetensors", to_stored(conformers[:1], {}))
    Path("checkpoint.pt").write_text("user data")
    assert cli("train-multipoles data.safetensors -o . --epochs 1 --overwrite")[0] == 0
    assert Path("checkpoint.pt").read_text() == "user data"


def test_splits_group_by_formula_and_keep_a_published_split():
    records = [ConformerRecord(f"C{n % 30}", "", False, None) for n in range(300)]
    records += [
        ConformerRecord("C3", "test", False, None),
        ConformerRecord("C4", "train", False, None),
    ]
    formulas = {name: {c.formula for c in part} for name, part in split_records(records).items()}
    assert [len(part) for part in formulas.values()] == [23, 3, 4]
    assert len(set().union(*formulas.values())) == 30
    assert "C3" in formulas["test"]
    assert "C4" in formulas["train"]


def test_running_metrics_match_their_definitions():
    rng, accumulator = np.random.default_rng(0), MetricAccumulator()
    labels = rng.normal(2, 1, (50, 1))
    predicted = labels + rng.normal(0.1, 0.5, (50, 1))
    accumulator.add(labels[:20], predicted[:20])
    accumulator.add(labels[20:], predicted[20:])
    errors = predicted - labels
    expected = [50, np.abs(errors).mean(), np.sqrt(np.mean(errors**2))]
    expected += [1 - np.mean(errors**2) / labels.var(), pearsonr(labels[:, 0], predicted[:, 0])[0]]
    assert list(accumulator.compute_metrics().values()) == pytest.approx(expected)


def test_qmdfam_reader_handles_traces_empty_groups_and_potentials(cli, conformers):
    conformer = next(c for c in conformers if 17 in c.structure.numbers and not c.structure.charge)
    structure, rows = conformer.structure, conformer.moments
    with h5py.File("data.hdf5", "w") as file, h5py.File("esp.hdf5", "w") as potentials:
        for name, split in (("a", "test_gdb"), ("b", "train"), ("empty", "test")):
            file[f"{name}/elements"] = np.array(
                [chemical_symbols[z].upper() for z in structure.numbers], "S"
            )
            file[f"{name}/set"], file[f"{name}/coordinates"] = split, structure.positions
            file[f"{name}/monopoles"] = rows[:, :1] if name != "empty" else np.empty(0)
            file[f"{name}/dipoles"] = rows[:, 1:4]
            file[f"{name}/quadrupoles"] = rows[:, 4:10] - np.array([1, 0, 0, 1, 0, 1])
            file[f"{name}/octupoles"] = rows[:, 10:] + np.array([3, 0, 0, 1, 0, 1, 0, 0, 0, 0])
        potentials["a/vdw_surface"] = conformer.esp[:, :3]
        potentials["a/esp"] = conformer.esp[:, 3] / 27.211386
    records = read_label_sets(["data.hdf5"], "esp.hdf5")
    assert [record.split for record in records] == ["test", "train"]
    assert_allclose(records[0].read().moments, rows, atol=1e-6)
    assert_allclose(records[0].read().esp, conformer.esp, atol=1e-5)
    assert "Neutral molecules (1)" in cli("score-multipoles multipoles data.hdf5 --esp esp.hdf5")[1]
    Path("text.hdf5").write_text("not labels")
    assert "is not HDF5" in cli("score-multipoles multipoles text.hdf5")[2]


def test_spice_reader_converts_units(shared, predictor):
    path = shared / "multipoles/spice_sample.hdf5"
    records = read_label_sets([path])
    conformer = records[7].read()
    assert (len(records), conformer.structure.charge) == (50, 1)
    with h5py.File(path) as file:
        dipole = file["103147721/scf_dipole"][7] * 0.529177
    multipoles = Multipoles.from_packed(conformer.structure.positions, conformer.moments)
    assert_allclose(multipoles.molecular_moment(1), dipole, atol=2e-3)
    table = score_model(predictor, records[:5]).to_table()["ions"]
    assert min(table[order]["all"]["r2"] for order in tensors.ORDERS) > 0.7


def test_ani1x_is_scored_on_norms(shared, predictor):
    records = read_label_sets([shared / "multipoles/ani1x_sample.hdf5"])
    table = score_model(predictor, records).to_table()["neutral molecules"]
    assert list(table) == ["charge", "dipole norm", "quadrupole norm", "octupole norm"]
    assert min(by_element["all"]["r2"] for by_element in table.values()) > 0.7


def test_format_1_model_reproduces_its_stored_predictions():
    (conformer,) = (c.read() for c in read_label_sets([FORMAT_1 / "multipole-labels.safetensors"]))
    assert conformer.model_labeled
    prediction = cgplugin.load(FORMAT_1 / "multipoles.safetensors").predict(conformer.structure)
    assert_allclose(prediction.packed(), conformer.moments, atol=1e-5)
