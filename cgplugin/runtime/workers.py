"""Worker processes that need no `if __name__ == "__main__"` and never outlive their parent."""

import os
import signal
import threading
import time

import joblib

from cgplugin.runtime.cluster import Cluster


def count_cores() -> int:
    """Return the number of cores that this process may use, within any container's quota."""
    return joblib.cpu_count()


def create_process_pool(
    max_workers: int, return_as: str = "list", scheduler: str | None = None
) -> joblib.Parallel | Cluster:
    """Return a pool of up to `max_workers` processes, or the Dask cluster at `scheduler`.

    `return_as` is joblib's: "list", "generator" or "generator_unordered". Jobs are dispatched
    without batching, since there are often no more of them than workers.
    """
    if scheduler:
        return Cluster(scheduler, return_as)
    return joblib.Parallel(
        min(max_workers, count_cores()),
        batch_size=1,
        return_as=return_as,
        max_nbytes=None,
        initializer=_initialize_worker,
        initargs=(os.getpid(),),
    )


def _initialize_worker(parent_pid: int) -> None:
    # OpenMM's PME ignores a context's thread count, and would start one thread per core in every
    # worker, with a rounding that depends on their number.
    os.environ["OPENMM_CPU_THREADS"] = "1"
    _start_parent_watchdog(parent_pid)


def _start_parent_watchdog(parent_pid: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C and stops the workers

    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        os._exit(1)

    if os.name == "posix":  # elsewhere the direct parent can be a launcher process
        threading.Thread(target=exit_with_parent, daemon=True).start()
