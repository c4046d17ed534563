"""The training loop of every model, with a cosine schedule, early stopping and exact resumption."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from lightning.fabric import Fabric
from torch import nn

from cgplugin import modelfile
from cgplugin.errors import InputError, UnstableError
from cgplugin.nn.schnet import export_weights, load_weights
from cgplugin.runtime.progress import Progress, ignore_progress
from cgplugin.training import ranks


@dataclass(frozen=True)
class Schedule:
    """The length of a training run, its samples per batch, and its peak learning rate."""

    epochs: int
    batch_size: int
    learning_rate: float
    patience: int = 25  # epochs without a lower validation loss before training stops early

    def __post_init__(self) -> None:
        if self.epochs < 1:
            raise InputError(f"`epochs` is {self.epochs}; training needs at least 1 epoch")

    def to_manifest(self) -> dict[str, float]:
        """Return the schedule under the keys that checkpoints store."""
        return {
            "epochs": self.epochs,
            "batch_size": self.batch_size,
            "learning_rate": self.learning_rate,
            "patience": self.patience,
        }


def get_checkpoint_directory(model_path: Path) -> Path:
    """Return the directory for the checkpoints of the job that writes `model_path`."""
    return model_path.with_name(f"{model_path.name}.checkpoints")


def clear_checkpoints(directory: Path) -> None:
    """Delete the checkpoints in `directory`, and the directory unless it holds other files."""
    for path in directory.glob("*.checkpoint"):
        path.unlink()
    with suppress(OSError):
        directory.rmdir()


def compute_learning_rate_factor(step: int, step_count: int) -> float:
    """Return the factor on the peak rate: a short linear warm-up, then a cosine decay to zero."""
    warm_up = min(1.0, (step + 1) / (0.03 * step_count))
    return warm_up * 0.5 * (1 + math.cos(math.pi * step / step_count))


def run_training_loop(
    objective: nn.Module,
    training_indices: np.ndarray,
    validate: Callable[[], float],
    schedule: Schedule,
    *,
    task: str,
    format_status: Callable[[float], str] = "validation loss {:.4f}".format,
    seed: int = 0,
    optimizer: torch.optim.Optimizer | None = None,
    before_step: Callable[[float], None] = lambda completed_fraction: None,
    device: str = "cpu",
    checkpoint_path: Path | None = None,
    job_identity: dict | None = None,
    progress: Progress = ignore_progress,
) -> list[float]:
    """Minimize `objective` on batches of `training_indices`, and return each epoch's `validate()`.

    `objective` is on `device` during training, and ends on the CPU with the weights of its lowest
    validation loss. `optimizer` defaults to Adam. An existing `checkpoint_path` is resumed if it
    has the same `schedule`, `seed` and `job_identity`. `before_step` receives the completed
    fraction of the run. Within `ranks.together`, all ranks share each batch.
    """
    parameters = [parameter for parameter in objective.parameters() if parameter.requires_grad]
    optimizer = optimizer or torch.optim.Adam(parameters, schedule.learning_rate, fused=True)
    identity = {**schedule.to_manifest(), "seed": seed, **(job_identity or {})}
    state = _TrainingState(objective, optimizer, identity, export_weights(objective))
    if checkpoint_path and checkpoint_path.exists():
        state.restore_checkpoint(checkpoint_path)

    runner = _EpochRunner(objective, optimizer, training_indices, schedule, seed, before_step)
    ranks.broadcast_from_rank_zero(runner.run_worker)
    run_epoch, history, status = runner.prepare_epochs(ranks.get_fabric(device)), state.history, ""
    for epoch in range(len(history), schedule.epochs):
        if history and epoch - np.argmin(history) > schedule.patience:
            break
        for step in run_epoch(ranks.broadcast_from_rank_zero(epoch)):
            progress(task, step, runner.step_count, status)
        history.append(validate())
        if not math.isfinite(history[-1]):
            raise UnstableError(f"{task} diverged in epoch {epoch + 1}; check the data's units")
        if history[-1] == min(history):
            state.best_weights = export_weights(objective)
        status = format_status(min(history))
        if checkpoint_path:
            state.save_checkpoint(checkpoint_path)
    ranks.broadcast_from_rank_zero(None)
    load_weights(objective.cpu(), state.best_weights)
    progress(task, runner.step_count, runner.step_count, format_status(min(history)))
    return history


@dataclass(frozen=True)
class _EpochRunner:
    """The state that every rank needs to take the optimizer steps."""

    objective: nn.Module
    optimizer: torch.optim.Optimizer
    training_indices: np.ndarray
    schedule: Schedule
    seed: int
    before_step: Callable[[float], None]

    @property
    def step_count(self) -> int:
        batch_count = math.ceil(len(self.training_indices) / self.schedule.batch_size)
        return self.schedule.epochs * batch_count

    def prepare_epochs(self, fabric: Fabric) -> Callable[[int], Iterator[int]]:
        """Return a function that runs an epoch on `fabric`, and yields the index of each step."""
        self.objective.to(fabric.device)
        self.optimizer.load_state_dict(self.optimizer.state_dict())  # moves it to that device too
        model, optimizer = fabric.setup(self.objective, self.optimizer, move_to_device=False)
        parameters, step_count = list(self.objective.parameters()), self.step_count
        batch_count = step_count // self.schedule.epochs

        def run_epoch(epoch: int) -> Iterator[int]:
            order = np.random.default_rng([self.seed, epoch]).permutation(self.training_indices)
            for step, batch in enumerate(np.array_split(order, batch_count), epoch * batch_count):
                factor = compute_learning_rate_factor(step, step_count)
                self.optimizer.param_groups[0]["lr"] = self.schedule.learning_rate * factor
                self.before_step(step / step_count)
                optimizer.zero_grad()
                with ranks.shard_batches(fabric):
                    fabric.backward(model(batch))
                nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
                optimizer.step()
                yield step

        return run_epoch

    def run_worker(self, fabric: Fabric) -> None:
        """Run each epoch that rank zero announces, until it sends None."""
        run_epoch = self.prepare_epochs(fabric)
        while (epoch := ranks.broadcast_from_rank_zero()) is not None:
            for _ in run_epoch(epoch):
                pass


@dataclass
class _TrainingState:
    """The contents of a checkpoint, which only rank zero keeps."""

    objective: nn.Module
    optimizer: torch.optim.Optimizer
    identity: dict
    best_weights: dict[str, np.ndarray]
    history: list[float] = field(default_factory=list)  # the validation loss of each epoch

    def save_checkpoint(self, path: Path) -> None:
        arrays = modelfile.add_prefix("last", export_weights(self.objective))
        arrays |= modelfile.add_prefix("best", self.best_weights)
        for index, moments in self.optimizer.state_dict()["state"].items():
            arrays |= {f"adam/{index}/{name}": m.cpu().numpy() for name, m in moments.items()}
        manifest = {"job": self.identity, "history": self.history}
        contents = modelfile.FileContents("training checkpoint", manifest, arrays)
        modelfile.write_contents(path, contents)

    def restore_checkpoint(self, path: Path) -> None:
        contents = modelfile.read_contents(path, "training checkpoint")
        modelfile.check_same_job(path, contents.manifest["job"], self.identity)
        load_weights(self.objective, contents.get_section("last"))
        state = self.optimizer.state_dict()
        for key, array in contents.get_section("adam").items():
            index, name = key.split("/")
            state["state"].setdefault(int(index), {})[name] = torch.tensor(array)
        self.optimizer.load_state_dict(state)
        self.history, self.best_weights = contents.manifest["history"], contents.get_section("best")
