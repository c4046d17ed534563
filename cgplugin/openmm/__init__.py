"""OpenMM forces, Systems and Simulations.

Each name is imported on first use, so coarse-graining does not load the multipole modules.
"""

from typing import TYPE_CHECKING

from cgplugin.runtime.lazy_exports import export_lazily

if TYPE_CHECKING:
    from cgplugin.openmm.amoeba import amoeba_force as amoeba_force
    from cgplugin.openmm.forces import python_force as python_force
    from cgplugin.openmm.forces import torch_force as torch_force
    from cgplugin.openmm.modeller import create_modeller as create_modeller
    from cgplugin.openmm.multipoles import add_multipole_force as add_multipole_force
    from cgplugin.openmm.nonbonded import set_charges as set_charges
    from cgplugin.openmm.plugin import import_openmmtorch as import_openmmtorch
    from cgplugin.openmm.reporter import ForceReporter as ForceReporter
    from cgplugin.openmm.system import add_beads as add_beads
    from cgplugin.openmm.system import create_simulation as create_simulation
    from cgplugin.openmm.system import create_system as create_system
    from cgplugin.openmm.system import create_topology as create_topology
    from cgplugin.openmm.virtual_sites import place_sites as place_sites

__getattr__, __dir__, __all__ = export_lazily(
    __name__,
    {
        "ForceReporter": "reporter",
        "add_beads": "system",
        "add_multipole_force": "multipoles",
        "amoeba_force": "amoeba",
        "create_modeller": "modeller",
        "create_simulation": "system",
        "create_system": "system",
        "create_topology": "system",
        "import_openmmtorch": "plugin",
        "place_sites": "virtual_sites",
        "python_force": "forces",
        "set_charges": "nonbonded",
        "torch_force": "forces",
    },
)
