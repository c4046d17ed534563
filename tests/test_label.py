"""DFT labels, checked against Psi4, and the labeling job."""

from pathlib import Path

import numpy as np
import pytest
from ase import Atoms
from numpy.testing import assert_allclose

from cgplugin.chemistry.inputs import to_structure
from cgplugin.multipoles import tensors
from cgplugin.multipoles.labels.readers import read_label_sets
from cgplugin.multipoles.labels.workflow import label_structure
from cgplugin.multipoles.moments import Multipoles

dft = pytest.importorskip("cgplugin.multipoles.labels.dft")


@pytest.mark.parametrize("name", ["water", "acetate"])
def test_labels_match_psi4(psi4, name):
    reference = psi4[name]
    atoms = Atoms(reference["symbols"], reference["positions"])
    points = np.array(reference["esp_points"])
    moments, potential = dft.compute_labels(
        atoms.numbers, atoms.positions, reference["charge"], points, 4000
    )
    for order, moment, tolerance in zip(tensors.ORDERS, moments, [1e-3] + [2e-4] * 3, strict=True):
        assert_allclose(moment, reference[f"{order}s"], atol=tolerance)
    assert_allclose(potential, reference["esp"], atol=1e-3)


def test_in_memory_potential_matches_the_pyscf_implementation():
    structure = to_structure("Cl")
    conformer = label_structure(structure)
    assert_allclose(conformer.moments, label_structure(structure, megabytes=1).moments, atol=1e-4)
    multipoles = Multipoles.from_packed(structure.positions, conformer.moments)
    assert_allclose(multipoles.potential(conformer.esp[:, :3]), conformer.esp[:, 3], atol=0.01)


def test_job_continues_after_failures_and_resume_skips_completed_labels(cli, monkeypatch):
    Path("in.smi").write_text("[H][H]\n[CH3] methyl\nI iodane\nF\n")
    status, _, errors = cli("label in.smi -o labels.safetensors --workers 2")
    assert status == 1
    assert "(methyl): atom 1 (C) has an unpaired electron" in errors
    assert "iodane: atom 1 (I) is heavier than krypton" in errors
    assert "--resume" in cli("label O -o labels.safetensors")[2]

    calls, compute_labels = [], dft.compute_labels
    monkeypatch.setattr(
        dft, "compute_labels", lambda *args: calls.append(args[0]) or compute_labels(*args)
    )
    Path("in.smi").write_text("F\n[F-]\n")
    assert cli("label in.smi -o labels.safetensors --resume --workers 1")[0] == 0
    assert len(calls) == 1
    conformers = [record.read() for record in read_label_sets(["labels.safetensors"])]
    assert [conformer.structure.name for conformer in conformers] == ["F", "[F-]", "[H][H]"]
    assert_allclose(conformers[1].moments, [[-1] + [0] * 19], atol=1e-4)
