"""All-atom reference runs: parallel OpenMM walkers under an adaptive torsion bias."""

from cgplugin.dynamics.reference.execution import (
    CHECKPOINTS,
    PRODUCTS,
    check_reference_size,
    check_resumable,
    run_reference,
)
from cgplugin.dynamics.reference.inputs import load_start_structure
from cgplugin.dynamics.reference.planning import ReferenceConfig, plan_reference
from cgplugin.dynamics.reference.schedule import MIN_BIASED_TIME

__all__ = [
    "CHECKPOINTS",
    "MIN_BIASED_TIME",
    "PRODUCTS",
    "ReferenceConfig",
    "check_reference_size",
    "check_resumable",
    "load_start_structure",
    "plan_reference",
    "run_reference",
]
