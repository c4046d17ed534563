"""ASE calculators. Each is imported on first use, so neither product loads the other."""

from typing import TYPE_CHECKING

from cgplugin.runtime.lazy_exports import export_lazily

if TYPE_CHECKING:
    from cgplugin.ase.cg_calculator import CGCalculator as CGCalculator
    from cgplugin.ase.cg_calculator import bead_atoms as bead_atoms
    from cgplugin.ase.multipole_calculator import MultipoleCalculator as MultipoleCalculator

__getattr__, __dir__, __all__ = export_lazily(
    __name__,
    {
        "CGCalculator": "cg_calculator",
        "MultipoleCalculator": "multipole_calculator",
        "bead_atoms": "cg_calculator",
    },
)
