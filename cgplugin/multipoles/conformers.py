"""Predictions for several conformers of one molecule, over which fixed parameters are averaged."""

import numpy as np
from rdkit import Chem

from cgplugin.chemistry.conformers import MAX_EMBEDDED_ATOMS, check_embeddable, embed
from cgplugin.chemistry.inputs import MoleculeLike
from cgplugin.chemistry.lewis import build_lewis_structure
from cgplugin.chemistry.stereo import assign_stereo, format_smiles
from cgplugin.chemistry.structure import Structure
from cgplugin.errors import InputError
from cgplugin.multipoles.model import MultipoleModel, Prediction, as_multipole_model
from cgplugin.multipoles.structure import replace_positions
from cgplugin.runtime.files import PathLike
from cgplugin.runtime.progress import Progress, ignore_progress

MAX_CONFORMERS = 1000
_ATTEMPTS_PER_CONFORMER = 40  # without stereo tags, few attempts give the right isomer
type MoleculeOrPrediction = MoleculeLike | Prediction
type Conformers = int | np.ndarray


def predict_conformers(
    molecule: MoleculeOrPrediction,
    conformers: Conformers,
    model: MultipoleModel | PathLike,
    progress: Progress = ignore_progress,
) -> list[Prediction]:
    """Return one prediction per conformer.

    `conformers` is either positions (C, N, 3) in Å, or a count that includes the input's conformer.
    """
    if isinstance(molecule, Prediction):
        if isinstance(conformers, int) and conformers == 1:
            return [molecule]
        molecule = molecule.structure
    model = as_multipole_model(model)
    structure = model.prepare(molecule)
    if np.ndim(conformers) == 3 and len(frames := np.asarray(conformers)):
        return model.predict_prepared(replace_positions(structure, frame) for frame in frames)
    count = check_conformer_count(conformers)
    return model.predict_prepared(_generate_conformers(structure, count, progress))


def check_conformer_count(count: object, average: bool = True) -> int:
    """Return `count` as an integer. Raise if it is out of range, or above 1 without `average`."""
    if not (isinstance(count, int | np.integer) and 1 <= count <= MAX_CONFORMERS):
        array = np.asarray(count)
        raise InputError(
            f"`conformers` must be 1 to {MAX_CONFORMERS:,}, or positions of shape (conformers, "
            f"atoms, 3); got {f'shape {np.shape(array)}' if array.ndim else count}"
        )
    if count > 1 and not average:
        raise InputError(
            f"{count} conformers must be averaged; set `conformers=1`, or remove `average=False`"
        )
    return int(count)


def _generate_conformers(structure: Structure, count: int, progress: Progress) -> list[Structure]:
    """Return `structure` and `count` - 1 new conformers of the same stereoisomer."""
    conformers = [structure]
    if count == 1:
        return conformers
    if len(structure) > MAX_EMBEDDED_ATOMS:
        raise InputError(
            f"the molecule has {len(structure)} atoms, and conformers are generated for up to "
            f"{MAX_EMBEDDED_ATOMS}; set `conformers=1`"
        )
    molecule = build_lewis_structure(structure)
    check_embeddable(molecule, "set `conformers=1`")
    isomer, template = format_smiles(molecule), molecule
    for seed in range(2, 2 + _ATTEMPTS_PER_CONFORMER * count):
        try:
            positions = embed(template, seed).GetConformer().GetPositions()
        except InputError:  # RDKit's chirality checks reject the true geometry of a strained cage
            template = Chem.Mol(molecule)
            Chem.RemoveStereochemistry(template)
            positions = embed(template, seed).GetConformer().GetPositions()
        if format_smiles(assign_stereo(molecule, positions)) == isomer:  # relaxation can invert it
            conformers.append(replace_positions(structure, positions))
            progress("Conformers", len(conformers), count)
        if len(conformers) == count:
            return conformers
    raise InputError(
        f"RDKit generated {len(conformers) - 1} of {count - 1} new conformers of the stereoisomer "
        f"{isomer}; lower `conformers`, or pass their positions"
    )
