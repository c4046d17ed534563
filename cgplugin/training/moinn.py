"""Train MoINN: the features on energies and then the type head, or both end to end."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from cgplugin.moinn.loss import compute_loss_terms, compute_total_loss
from cgplugin.moinn.model import USED_SHARE, MoINN, TypeHead
from cgplugin.moinn.molecules import Molecules
from cgplugin.moinn.objective import DEFAULT_OBJECTIVE, ENTROPY_WEIGHTS, Objective
from cgplugin.nn.schnet import Readout, use_torch_seed
from cgplugin.runtime.progress import Progress, ignore_progress
from cgplugin.training.loop import Schedule, run_training_loop
from cgplugin.training.ranks import BatchShard


class EnergyObjective(nn.Module):
    """The loss on molecular energies in eV, after subtracting a linear fit to the composition."""

    def __init__(
        self,
        model: MoINN,
        molecules: Molecules,
        energies: np.ndarray,
        training: np.ndarray,
        seed: int = 0,
    ) -> None:
        super().__init__()
        # The list keeps the model's head out of this module's parameters.
        self.representation, self._model, self.molecules = model.representation, [model], molecules
        with use_torch_seed(seed):
            self.readout = Readout(model.architecture.features)
        width = model.elements[-1] + 1
        composition = np.array([np.bincount(row, minlength=width) for row in molecules.numbers])
        per_element = np.linalg.lstsq(composition[training], energies[training])[0]
        self.targets = torch.tensor(energies - composition @ per_element, dtype=torch.float32)

    def _compute_errors(self, indices: np.ndarray) -> Tensor:
        model = self._model[0]
        graph = self.molecules.build_graph(indices, model.architecture.cutoff)
        atom_energies = self.readout(model.compute_features(*graph)).cpu()
        segments = torch.repeat_interleave(torch.tensor(self.molecules.get_atom_counts(indices)))
        energies = torch.zeros(len(indices)).index_add(0, segments, atom_energies)
        return 0.2 * energies - self.targets[indices]  # an atom typically contributes 0.2 eV

    def forward(self, indices: np.ndarray) -> Tensor:
        """Return the smoothed mean absolute error of the molecules at `indices`, in eV."""
        shard = BatchShard(len(indices))
        errors = shard.gather_rows(self._compute_errors(indices[shard.local_slice]))
        return (errors.square() + 0.05**2).sqrt().mean()

    @torch.no_grad()
    def mean_absolute_error(self, indices: np.ndarray) -> float:
        """Return the mean absolute energy error of the molecules at `indices`, in eV."""
        errors = [self._compute_errors(batch) for batch in self.molecules.split_batches(indices)]
        return float(torch.cat(errors).abs().mean())


class ClusteringObjective(nn.Module):
    """The three-term clustering loss, with a consistency term if `noise` is positive.

    The consistency term compares two copies of each molecule, perturbed with Gaussian `noise` in Å.
    Without it the types would depend on thermal noise, since the orthogonality term rewards any
    difference between equivalent atoms.
    """

    def __init__(
        self,
        model: MoINN,
        molecules: Molecules,
        entropy_weight: float,
        objective: Objective = DEFAULT_OBJECTIVE,
        end_to_end: bool = False,
        noise: float = 0.0,
    ) -> None:
        super().__init__()
        # The list keeps a frozen representation out of this module's parameters.
        self.head, self._model = model.head, [model]
        self.representation = model.representation if end_to_end else None
        self.molecules, self.objective = molecules, objective
        self.entropy_weight, self.noise = entropy_weight, noise
        self.warm_up_factors = [1.0, 1.0]  # of the cut and the entropy
        self._feature_cache: dict[int, Tensor] = {}

    def _compute_features(self, indices: np.ndarray, displacements: np.ndarray | None) -> Tensor:
        model, is_trainable = self._model[0], self.representation is not None
        is_cacheable = not is_trainable and displacements is None
        if is_cacheable and self._feature_cache.keys() >= set(indices.tolist()):
            return torch.cat([self._feature_cache[index] for index in indices.tolist()])
        graph = self.molecules.build_graph(indices, model.architecture.cutoff, displacements)
        with torch.set_grad_enabled(torch.is_grad_enabled() and is_trainable):
            features = model.compute_features(*graph)
        if is_cacheable:
            blocks = features.split(self.molecules.get_atom_counts(indices))
            self._feature_cache.update(zip(indices.tolist(), blocks, strict=True))
        return features

    def _assign_types(self, indices: np.ndarray, displacements: np.ndarray | None = None) -> Tensor:
        features = self._compute_features(indices, displacements)
        return self.head(features.to(self.head.output.weight.device)).cpu()

    def _compute_terms(self, indices: np.ndarray, assignments: Tensor) -> Tensor:
        atom_counts = torch.tensor(self.molecules.get_atom_counts(indices))
        mask = torch.arange(int(atom_counts.max())) < atom_counts[:, None]
        padded = assignments.new_zeros(*mask.shape, assignments.shape[1])
        positions = [torch.tensor(self.molecules.positions[index]) for index in indices]
        return compute_loss_terms(
            padded.index_put((mask,), assignments),
            pad_sequence(positions, batch_first=True).float(),
            mask,
            self.objective,
        )

    def forward(self, indices: np.ndarray) -> Tensor:
        """Return the mean loss of the molecules at `indices`."""
        (cut_factor, entropy_factor), shard = self.warm_up_factors, BatchShard(len(indices))
        local, copy_count, displacements = shard.local_slice, 2 if self.noise else 1, None
        if self.noise:  # drawn for the whole batch, so that it is independent of the rank count
            offsets = np.cumsum([0, *self.molecules.get_atom_counts(indices)])
            rng = np.random.default_rng(np.tile(indices, copy_count))
            noise = rng.normal(0, self.noise, (copy_count, offsets[-1], 3))
            displacements = noise[:, offsets[local.start] : offsets[local.stop]].reshape(-1, 3)
        assignments = self._assign_types(np.tile(indices[local], copy_count), displacements)
        copies = assignments.unflatten(0, (copy_count, -1))
        terms = shard.gather_rows(self._compute_terms(indices[local], copies.mean(0)))
        consistency = shard.gather_rows((copies[0] - copies[-1]).square().sum(1)).mean()
        loss = compute_total_loss(terms, entropy_factor * self.entropy_weight, cut_factor).mean()
        return loss + entropy_factor * consistency

    @torch.no_grad()
    def compute_mean_terms(self, indices: np.ndarray) -> Tensor:
        """Return the mean cut, orthogonality and entropy (3,) of the unperturbed molecules."""
        batches = self.molecules.split_batches(indices)
        return torch.cat([self._compute_terms(b, self._assign_types(b)) for b in batches]).mean(0)


def compute_clustering_scores(
    model: MoINN,
    molecules: Molecules,
    indices: np.ndarray,
    objective: Objective = DEFAULT_OBJECTIVE,
) -> dict[str, float]:
    """Return the mean loss terms of the molecules at `indices`, and the number of types in use."""
    terms = ClusteringObjective(model, molecules, 0.0, objective).compute_mean_terms(indices)
    maxima = np.max([rows.max(0) for rows in model.assign_each(molecules, indices)], axis=0)
    keys = ("cut_loss", "orthogonality_loss", "entropy")
    scores = {key: round(term, 4) for key, term in zip(keys, terms.tolist(), strict=True)}
    return scores | {"types_used": int((maxima > USED_SHARE).sum())}


def train_features(
    model: MoINN,
    molecules: Molecules,
    energies: np.ndarray,
    training: np.ndarray,
    validation: np.ndarray,
    schedule: Schedule,
    checkpoint: Path | None = None,
    progress: Progress = ignore_progress,
    *,
    seed: int = 0,
    device: str = "cpu",
) -> EnergyObjective:
    """Fit `model.representation` in place to `energies` (M,) in eV.

    `training` and `validation` are indices into `molecules`. An existing `checkpoint` is resumed.
    Returns the objective, whose `mean_absolute_error` evaluates any other indices.
    """
    objective = EnergyObjective(model, molecules, energies, training, seed)
    run_training_loop(
        objective,
        training,
        lambda: objective.mean_absolute_error(validation),
        schedule,
        task="Features",
        format_status="validation MAE {:.4f} eV".format,
        seed=seed,
        device=device,
        checkpoint_path=checkpoint,
        progress=progress,
    )
    return objective


def train_head(
    model: MoINN,
    molecules: Molecules,
    training: np.ndarray,
    validation: np.ndarray,
    schedule: Schedule,
    entropy_weight: float = ENTROPY_WEIGHTS["moinn"],
    seed: int = 0,
    checkpoint: Path | None = None,
    progress: Progress = ignore_progress,
    *,
    objective: Objective = DEFAULT_OBJECTIVE,
    end_to_end: bool = False,
    warm_up: tuple[float, float] = (0.0, 0.0),
    noise: float = 0.0,
    device: str = "cpu",
) -> float:
    """Replace `model.head` with a newly trained head, and return its lowest validation loss.

    `training` and `validation` are indices into `molecules`. `end_to_end` also trains the features.
    The weights of the cut and entropy terms rise quadratically over the two fractions of the run
    in `warm_up`. `noise` is the standard deviation in Å of the perturbation of the positions.
    """
    with use_torch_seed(seed):
        model.head = TypeHead(model.architecture.features, model.type_count)
    loss = ClusteringObjective(model, molecules, entropy_weight, objective, end_to_end, noise)

    def update_warm_up(fraction: float) -> None:
        loss.warm_up_factors = [min(1.0, fraction / end) ** 2 if end else 1.0 for end in warm_up]

    history = run_training_loop(
        loss,
        training,
        lambda: float(compute_total_loss(loss.compute_mean_terms(validation), entropy_weight)),
        schedule,
        task="Types",
        seed=seed,
        before_step=update_warm_up,
        device=device,
        checkpoint_path=checkpoint,
        progress=progress,
    )
    return min(history)
