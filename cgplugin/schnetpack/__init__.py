"""Convert models to and from SchNetPack. The module `md` adapts them to its molecular dynamics."""

from cgplugin.schnetpack.export import network_potential
from cgplugin.schnetpack.features import BorrowedMoINN
from cgplugin.schnetpack.importing import import_schnet
from cgplugin.schnetpack.loading import import_schnetpack, load_pickled_model

__all__ = [
    "BorrowedMoINN",
    "import_schnet",
    "import_schnetpack",
    "load_pickled_model",
    "network_potential",
]
