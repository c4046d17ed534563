"""Independent jobs on a Dask cluster, which reruns the jobs of a worker that is lost."""

import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cgplugin.errors import CGPluginError, InputError

_CONNECT_TIMEOUT_SECONDS = 10
_MAX_PENDING_JOBS_PER_THREAD = 3  # bounds the memory of pending results
Job = tuple[Any, tuple, dict]  # from `joblib.delayed`


class Cluster:
    """A Dask client with the interface of `joblib.Parallel`, for use as a context manager.

    `scheduler` is an address, or the path of a scheduler file that ends in ".json".
    """

    def __init__(self, scheduler: str, return_as: str = "list") -> None:
        if not find_spec("distributed"):
            raise CGPluginError("`scheduler` needs Dask; run: pip install 'cgplugin[cluster]'")
        self._scheduler, self._return_as = scheduler, return_as

    def __enter__(self) -> "Cluster":
        from distributed import Client

        is_file = self._scheduler.endswith(".json")
        if is_file and not Path(self._scheduler).is_file():  # Dask would wait indefinitely
            raise InputError(f"there is no scheduler file {self._scheduler}; start the cluster")
        location = {"scheduler_file" if is_file else "address": self._scheduler}
        try:
            self._client = Client(
                **location, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False
            )
        except (OSError, ValueError) as error:
            raise InputError(
                f"no Dask scheduler answers at {self._scheduler} ({error}); give the address "
                "that `dask scheduler` prints"
            ) from error
        return self

    def __exit__(self, *exception: object) -> None:
        self._client.close()

    @property
    def n_jobs(self) -> int:
        """The current number of worker threads, which can change during a run."""
        return max(1, sum(self._client.nthreads().values()))

    def __call__(self, jobs: Iterable[Job]) -> Any:
        results = self._iterate_results(jobs)
        return list(results) if self._return_as == "list" else results

    def _iterate_results(self, jobs: Iterable[Job]) -> Iterator[Any]:
        pending: deque = deque()
        for function, arguments, keywords in jobs:
            with warnings.catch_warnings():  # scattered data would be lost with its worker
                warnings.filterwarnings("ignore", "Sending large graph")
                # Dask would search plain arguments for tasks and keys, but not those of a partial.
                job = partial(function, *arguments, **keywords)
                pending.append(self._client.submit(job, pure=False))
            while len(pending) > _MAX_PENDING_JOBS_PER_THREAD * self.n_jobs:
                yield self._pop_result(pending)
        while pending:
            yield self._pop_result(pending)

    def _pop_result(self, pending: deque) -> Any:
        from concurrent.futures import CancelledError

        from distributed import KilledWorker, wait

        future = pending[0]
        try:
            if self._return_as == "generator_unordered":
                with self._client.as_current():
                    future = wait(list(pending), return_when="FIRST_COMPLETED").done.pop()
            pending.remove(future)
            return future.result()
        except KilledWorker as error:
            raise CGPluginError(
                "several Dask workers died on the same job; give them more memory"
            ) from error
        except CancelledError as error:
            raise CGPluginError(f"lost the Dask scheduler at {self._scheduler}") from error
