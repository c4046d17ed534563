"""Regenerate `reference/`, the all-atom trajectory behind the fixtures `reference` and `data`.

It is 600 ps of alanine dipeptide at 300 K from two walkers: 3,000 frames, which is long enough to
learn the torsion bias. Run `python tests/data/make_reference.py`; it takes about a minute.
"""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py

from cgplugin.dynamics.reference import plan_reference, run_reference
from cgplugin.io.pdb import read_pdb
from cgplugin.modelfile import BUNDLED


def copy_compressed(source_directory, output_directory):
    """Copy a reference directory, with lossless compression of the trajectory's arrays."""
    output_directory.mkdir(exist_ok=True)
    shutil.copyfile(source_directory / "topology.pdb", output_directory / "topology.pdb")
    with (
        h5py.File(source_directory / "trajectory.h5") as source,
        h5py.File(output_directory / "trajectory.h5", "w") as output,
    ):
        output.attrs.update(source.attrs)
        for name, array in source.items():
            chunk_shape = (len(array), *[1] * (array.ndim - 1))  # time series compress best
            output.create_dataset(
                name, data=array, chunks=chunk_shape, compression="gzip", shuffle=True
            ).attrs.update(array.attrs)


if __name__ == "__main__":
    structure = read_pdb(BUNDLED / "alanine-dipeptide" / "molecule.pdb")
    with TemporaryDirectory() as scratch:
        run_reference(plan_reference(structure, time=600e3, walkers=2), scratch)
        copy_compressed(Path(scratch), Path(__file__).parent / "reference")
