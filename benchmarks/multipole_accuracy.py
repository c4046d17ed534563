"""The bundled multipole model and the published PIL-Net on every test set.

python benchmarks/multipole_accuracy.py DIRECTORY

DIRECTORY holds qcml62_pbe0.npz, ani1x_sample.hdf5 and psi4_pbe0.json. With --dft, our DFT labels
are compared with that last file's, which takes a minute.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from ase import Atoms

import cgplugin
from cgplugin.modelfile import BUNDLED
from cgplugin.multipoles import tensors
from cgplugin.multipoles.labels.readers import read_label_sets
from cgplugin.multipoles.labels.records import to_records
from cgplugin.multipoles.moments import Multipoles
from cgplugin.multipoles.reports.scores import score_model
from cgplugin.multipoles.reports.summary import format_score_table

sys.path.insert(0, str(BUNDLED / "multipoles"))
import data


def check_dft_labels(references):
    from cgplugin.multipoles.labels import dft

    atomic, molecular = [], []
    for record in references:
        atoms, points = (
            Atoms(record["symbols"], record["positions"]),
            np.array(record["esp_points"]),
        )
        expected = [np.array(record[f"{name}s"]) for name in tensors.ORDERS]
        actual, potential = dft.compute_labels(
            atoms.numbers, atoms.positions, record["charge"], points, 4000
        )
        pairs = zip([*actual, potential], [*expected, record["esp"]], strict=True)
        atomic.append([np.abs(a - b).max() for a, b in pairs])
        summed = Multipoles(atoms.positions, *expected).molecular_moment
        molecular += [
            np.abs(summed(n) - record[f"molecular_{tensors.ORDERS[n]}"]).max() for n in (1, 2, 3)
        ]
    print("Largest differences from Psi4 by order, and of the ESP in V:", np.max(atomic, axis=0))
    print(f"Largest difference of its summed moments from its molecular ones: {max(molecular):.1e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--dft", action="store_true")
    arguments = parser.parse_args()
    sets = {
        "our test set": read_label_sets([data.TEST_LABELS]),
        "larger drugs": read_label_sets([data.DIRECTORY / "larger-test-labels.safetensors"]),
        "QCML": to_records(data.read_qcml(arguments.directory / "qcml62_pbe0.npz")),
        "ANI-1x": read_label_sets([arguments.directory / "ani1x_sample.hdf5"]),
    }
    for name, model in (
        ("multipoles", "multipoles"),
        ("PIL-Net", Path(__file__).parent / "pilnet"),
    ):
        for title, entries in sets.items():
            scores = score_model(cgplugin.load(model), entries)
            print(f"\n== {name} on {title}, {len(scores.skipped)} skipped")
            print(*format_score_table(scores), sep="\n")
            charges = scores.to_table()["neutral molecules"]["charge"]
            print(
                "Charge MAE:",
                *(f"{element} {record['mae']:.4f}" for element, record in charges.items()),
            )
            print("Rotation error:", *(f"{error:.1e}" for error in scores.rotation_error.values()))
    if arguments.dft:
        check_dft_labels(json.loads((arguments.directory / "psi4_pbe0.json").read_text()))


if __name__ == "__main__":
    main()
