"""Checks that reject a job that exceeds the memory or the disk space, before it starts."""

import os
import shutil
from pathlib import Path

from cgplugin.errors import InputError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def get_total_memory() -> float:
    """Return the physical memory in bytes, or a container's or SLURM job's limit if lower."""
    if not hasattr(os, "sysconf"):
        return float("inf")
    values = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.exists()]
    limits = [int(text) for text in values if text.isdecimal()]
    limits += [megabytes << 20] if (megabytes := int(os.getenv("SLURM_MEM_PER_NODE") or 0)) else []
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *limits])


def check_memory(
    required_bytes: float, job: str, remedy: str, available_bytes: float | None = None
) -> None:
    """Raise if `required_bytes` exceeds `available_bytes`, which defaults to the total memory.

    `job` is the subject of the error message, and `remedy` is its advice.
    """
    available_bytes = get_total_memory() if available_bytes is None else available_bytes
    if required_bytes > available_bytes:
        raise InputError(
            f"{job} would need about {required_bytes / 1e9:,.1f} GB of memory, and there is "
            f"{available_bytes / 1e9:,.1f} GB; {remedy}"
        )


def check_disk_space(required_bytes: float, directory: Path, job: str, remedy: str) -> None:
    """Raise if the file system of `directory`, which need not exist yet, has too little space."""
    existing = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if required_bytes > (free_bytes := shutil.disk_usage(existing).free):
        raise InputError(
            f"{job} would need about {required_bytes / 1e9:,.1f} GB of disk space, and "
            f"{free_bytes / 1e9:,.1f} GB is free in {existing}; {remedy}"
        )
