"""Coarse-grained runs on disk: one DCD file per replica, and a checkpoint that resumes exactly."""

from cgplugin.dynamics.run.directory import (
    CHECKPOINT,
    CHECKPOINTS,
    MODEL_COPY,
    PRODUCTS,
    REPORT,
    REPORT_HEADING,
    Run,
    count_trajectory_bytes,
    load_resumed_model,
    open_run,
    remove_derived_files,
)
from cgplugin.dynamics.run.execution import run_dynamics
from cgplugin.dynamics.run.planning import DEFAULT_REPLICAS, RunOptions, check_run, check_run_size

__all__ = [
    "CHECKPOINT",
    "CHECKPOINTS",
    "DEFAULT_REPLICAS",
    "MODEL_COPY",
    "PRODUCTS",
    "REPORT",
    "REPORT_HEADING",
    "Run",
    "RunOptions",
    "check_run",
    "check_run_size",
    "count_trajectory_bytes",
    "load_resumed_model",
    "open_run",
    "remove_derived_files",
    "run_dynamics",
]
