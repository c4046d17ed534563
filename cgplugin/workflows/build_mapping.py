"""Choose the mapping of a build, and decide whether its existing data set is still valid."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cgplugin.cg.dataset import Dataset
from cgplugin.cg.force_map import build_sum_force_map
from cgplugin.cg.mapping import Mapping
from cgplugin.dynamics.reference import ReferenceConfig
from cgplugin.io.beads import format_beads, is_edited
from cgplugin.runtime.files import PathLike, read_text
from cgplugin.workflows.beads import check_bead_count, choose_mapping, compute_optional_charges
from cgplugin.workflows.build_directory import BuildDirectory
from cgplugin.workflows.mapping import list_mapping_outputs
from cgplugin.workflows.projection import select_pairs

DEFAULT_BEADS = "moinn"


@dataclass(frozen=True)
class MappingOptions:
    """The keyword arguments of `map_trajectories` that the user of `build` chooses."""

    beads: PathLike
    select: str | None
    electrostatics: bool
    charge: int | None


@dataclass(frozen=True)
class MappingPlan:
    """The mapping step of a build, as decided before anything is computed."""

    options: MappingOptions  # `beads` is data.beads.txt if the user's edits apply
    draft: Mapping  # chosen on the start structure alone
    start: np.ndarray  # (beads, 3) in Å
    identity: dict[str, Any]  # as stored in the checkpoint
    is_stale: bool  # whether the data set is missing, or has other beads or charges
    writes_beads: bool  # whether data.beads.txt is an output rather than the input


def plan_mapping(
    directory: BuildDirectory,
    checkpoint: dict[str, Any],
    config: ReferenceConfig,
    atoms: np.ndarray,
    options: MappingOptions,
) -> MappingPlan:
    """Choose between `options.beads` and an edited data.beads.txt, and check the mapping.

    `atoms` are the indices that `options.select` matches, and `checkpoint` is empty for a new
    build. The edited file is used unless `beads` is neither the default nor the previous request.
    """
    beads, frames = options.beads, config.structure.positions[None, atoms]
    molecule = config.structure.molecule.subset(atoms.tolist())
    existing = None
    if checkpoint and checkpoint["selection"] == options.select and directory.data.exists():
        existing = Dataset.load(directory.data).mapping
    draft = choose_mapping(molecule, beads, frames, atoms)
    current = requested = beads if beads == DEFAULT_BEADS else _identify_mapping(draft)
    previous_request = checkpoint.get("requested_mapping", checkpoint.get("mapping"))
    if checkpoint and _has_edits(directory.beads, existing, atoms):
        is_requested = not list_mapping_outputs(directory.data, beads)
        if is_requested or requested in (DEFAULT_BEADS, previous_request):
            beads, requested = directory.beads, previous_request
            draft = choose_mapping(molecule, beads, frames, atoms)
            current = _identify_mapping(draft)
    check_bead_count(draft)
    if not draft.mapping_scheme:  # raises if a mapping file splits a constraint
        build_sum_force_map(draft, select_pairs(config.constraints, atoms))
    compute_optional_charges(draft, frames, options.electrostatics, options.charge)
    identity = {
        "mapping": current,
        "requested_mapping": requested,
        "selection": options.select,
        "choice_of_electrostatics": [options.charge or 0] if options.electrostatics else None,
    }
    is_stale = (
        existing is None
        or identity["choice_of_electrostatics"] != checkpoint["choice_of_electrostatics"]
        or (
            current != checkpoint["mapping"]
            and _identify_mapping(draft) != _identify_mapping(existing)
        )
    )
    start = draft.build_position_map() @ frames[0]
    writes_beads = bool(list_mapping_outputs(directory.data, beads))
    return MappingPlan(
        replace(options, beads=beads), draft, start, identity, is_stale, writes_beads
    )


def _identify_mapping(mapping: Mapping) -> Any:
    """Return the groups and types as nested lists, as a checkpoint returns them."""
    return json.loads(json.dumps([mapping.groups, mapping.types]))


def _has_edits(path: Path, mapping: Mapping | None, atoms: np.ndarray) -> bool:
    """A file without a checksum is unedited if it is the text of the data set's `mapping`."""
    if not (path.exists() and is_edited(path)):
        return False
    return mapping is None or read_text(path) != format_beads(mapping, atoms)
