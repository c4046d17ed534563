"""Learned coarse-grained force fields and atomic multipoles, for ASE and OpenMM."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cgplugin.version import __version__

if TYPE_CHECKING:
    from os import PathLike

    from cgplugin.cg.forcefield import ForceField
    from cgplugin.moinn.model import MoINN
    from cgplugin.multipoles.model import MultipoleModel

__all__ = ["__version__", "load"]


def load(model: str | PathLike[str]) -> ForceField | MoINN | MultipoleModel:
    """Load a model file, or a bundled model by name. No code in the file is run.

    The file determines the class of the result, and only that class's modules are imported.
    """
    from dataclasses import replace

    from cgplugin import modelfile

    path = modelfile.locate_model(model)
    contents = modelfile.read_contents(path, *modelfile.MODEL_KINDS)
    if contents.kind == "multipole model":
        from cgplugin.multipoles.model import MultipoleModel

        return replace(MultipoleModel.from_stored(contents), source_paths=(path.resolve(),))
    if contents.kind == "MoINN model":
        from cgplugin.moinn.model import MoINN

        return MoINN.from_stored(contents)
    from cgplugin.cg.forcefield import ForceField

    return replace(ForceField.from_stored(contents), source_paths=(path.resolve(),))
