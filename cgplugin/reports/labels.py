"""The names by which a report refers to beads, residues and internal coordinates."""

from collections.abc import Iterable
from itertools import groupby

from cgplugin.cg.mapping import Mapping
from cgplugin.io.bead_labels import label_beads


class Labels:
    """The bead `names` and `residues` of `mapping`, per bead, as in a run's topology files.

    A residue is written as "ALA12", or as "B:ALA12" if there are several chains.
    """

    def __init__(self, mapping: Mapping) -> None:
        labels = label_beads(mapping)
        has_chains = len({label.chain_id for label in labels}) > 1
        self.names = [label.name for label in labels]
        self.residues = [label.format_residue(has_chains) for label in labels]
        self.distinct_residues = list(dict.fromkeys(self.residues))

    def format_beads(self, beads: Iterable[int]) -> str:
        """Return a label such as "ACE1 C – ALA2 N–CA–C". A sole residue is not named."""
        has_residues = len(self.distinct_residues) > 1
        return " – ".join(
            f"{residue} " * has_residues + "–".join(self.names[bead] for bead in group)
            for residue, group in groupby(beads, self.residues.__getitem__)
        )
