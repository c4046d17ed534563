"""Data-parallel training on several processes, through Lightning's DDP.

Rank zero runs the job as it would alone, and writes all files. The other ranks only take part in
its optimizer steps.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import cloudpickle
import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.fabric.strategies import DDPStrategy
from torch import Tensor

from cgplugin.runtime.devices import get_torch_device

_COLLECTIVE_TIMEOUT = timedelta(days=30)  # the others wait while rank zero reads, refines, scores
_job_fabric: ContextVar[Fabric | None] = ContextVar("job_fabric", default=None)
_step_fabric: ContextVar[Fabric | None] = ContextVar("step_fabric", default=None)


@contextmanager
def together(device: str = "cpu") -> Iterator[bool]:
    """Join the processes that torchrun started, and yield whether this one is to run the job.

    It yields True on rank zero, and without torchrun. The other ranks take part in all training
    that rank zero does within the block, and get False only after that block has ended.
    """
    if not TorchElasticEnvironment.detect() or int(os.environ["WORLD_SIZE"]) == 1:
        yield True
        return
    local_rank_count = int(os.environ["LOCAL_WORLD_SIZE"])
    fabric = Fabric(
        accelerator=get_torch_device(device).type,
        strategy=DDPStrategy(find_unused_parameters=True, timeout=_COLLECTIVE_TIMEOUT),
        devices=local_rank_count,
        num_nodes=int(os.environ["WORLD_SIZE"]) // local_rank_count,
        plugins=TorchElasticEnvironment(),
    )
    fabric.launch()
    token = _job_fabric.set(fabric)
    try:
        if not fabric.is_global_zero:
            while run_worker := broadcast_from_rank_zero():
                run_worker(fabric)
        yield fabric.is_global_zero
        if fabric.is_global_zero:  # after an error, torchrun terminates the other ranks
            broadcast_from_rank_zero(None)
    finally:
        _job_fabric.reset(token)
    torch.distributed.destroy_process_group()


def get_fabric(device: str) -> Fabric:
    """Return the `Fabric` of `together`, or else one for this process alone, even under SLURM."""
    if fabric := _job_fabric.get():
        return fabric
    torch_device = get_torch_device(device)
    devices = [torch_device.index] if torch_device.type == "cuda" else 1
    return Fabric(accelerator=torch_device.type, devices=devices, plugins=LightningEnvironment())


def count_ranks() -> int:
    """Return the number of processes that share each batch."""
    return fabric.world_size if (fabric := _job_fabric.get()) else 1


def broadcast_from_rank_zero(value: Any = None) -> Any:
    """Return rank zero's `value` on every rank."""
    if not (fabric := _job_fabric.get()):
        return value
    message = fabric.broadcast(cloudpickle.dumps(value))
    return value if fabric.is_global_zero else cloudpickle.loads(message)


@contextmanager
def shard_batches(fabric: Fabric) -> Iterator[None]:
    """Make `BatchShard` divide batches between the ranks, which must all be at the same step."""
    token = _step_fabric.set(fabric)
    try:
        yield
    finally:
        _step_fabric.reset(token)


class BatchShard:
    """This rank's part of a batch of `batch_size` samples.

    The rank evaluates its network on `local_slice` only, and computes the loss from `gather_rows`.
    The loss is thus the same for any number of ranks, even if it is not a sum, such as a variance.
    """

    def __init__(self, batch_size: int) -> None:
        fabric = _step_fabric.get()
        count = fabric.world_size if fabric and batch_size >= fabric.world_size else 1
        rank = fabric.global_rank % count if fabric else 0
        self._rank_count, self._rank = count, rank
        self.local_slice = slice(batch_size * rank // count, batch_size * (rank + 1) // count)

    def gather_rows(self, local_rows: Tensor) -> Tensor:
        """Return the rows of all ranks, concatenated.

        Gradients flow only to `local_rows`, times the number of ranks, since DDP averages them.
        """
        if self._rank_count == 1:
            return local_rows
        shards: list[Any] = [None] * self._rank_count
        constant_rows = local_rows.detach()
        torch.distributed.all_gather_object(shards, constant_rows.numpy())
        shards = list(map(torch.from_numpy, shards))
        shards[self._rank] = constant_rows + self._rank_count * (local_rows - constant_rows)
        return torch.cat(shards)
