"""Integration of replicas on the CPUs of a Dask cluster."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import lru_cache

import joblib
import numpy as np

from cgplugin import modelfile
from cgplugin.cg.forcefield import ForceField
from cgplugin.engine import Backend, create_backend
from cgplugin.engine.integration import (
    BlockResult,
    IntegrationResult,
    LangevinState,
    integrate_blocks,
)
from cgplugin.runtime.cluster import Cluster


class ClusterIntegrator:
    """The integration methods of a `Backend`, on the cluster of `scheduler`.

    The state stays in this process, so the loss of a worker repeats only its current block.
    """

    chunk_seconds = 5.0

    def __init__(self, force_field: ForceField, scheduler: str) -> None:
        with Cluster(scheduler) as self._cluster:
            pass  # a wrong address raises here, before any work
        self._model_file = modelfile.encode_contents(force_field.to_stored())

    @contextmanager
    def open_workers(self, replica_count: int) -> Iterator[None]:
        """Connect to the cluster. `integrate` works only within this context."""
        with self._cluster:
            yield

    def integrate(
        self, state: LangevinState, step_count: int, save_steps: Sequence[int] | np.ndarray = ()
    ) -> IntegrationResult:
        """Do `Backend.integrate` with one block of replicas per worker thread."""
        create_job, arguments = joblib.delayed(_integrate_on_worker), (step_count, save_steps)
        return integrate_blocks(
            state,
            min(self._cluster.n_jobs, len(state.positions)),
            lambda blocks: self._cluster(
                create_job(self._model_file, b, *arguments) for b in blocks
            ),
        )


def _integrate_on_worker(
    model_file: bytes, block: LangevinState, step_count: int, save_steps: Sequence[int]
) -> BlockResult:
    block = deepcopy(block)  # Dask may repeat a job, so its arguments must stay unchanged
    return block, _load_backend(model_file).integrate(block, step_count, save_steps)


@lru_cache(maxsize=1)
def _load_backend(model_file: bytes) -> Backend:
    contents = modelfile.decode_contents(model_file, "the model", "force field")
    return create_backend(ForceField.from_stored(contents), threads=1)
