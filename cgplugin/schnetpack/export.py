"""A force field as a SchNetPack model with the same weights."""

from functools import lru_cache
from typing import Any

import torch

from cgplugin import modelfile
from cgplugin.cg.domain import check_domain
from cgplugin.cg.forcefield import ForceField, load_force_field
from cgplugin.cg.model import Energy
from cgplugin.errors import InputError
from cgplugin.nn.schnet import load_weights, use_torch_seed
from cgplugin.runtime.files import PathLike
from cgplugin.schnetpack.loading import import_schnetpack


class PriorEnergy(torch.nn.Module):
    """An output module that adds every term of a force field except the network.

    Users pickle exported models, so the names of its attributes must not change.
    """

    precision: torch.Tensor

    def __init__(self, force_field: ForceField) -> None:
        super().__init__()
        self.energy = Energy(force_field.without_network())
        self.beads = len(force_field.mapping)
        self.model_outputs = ["energy"]
        self.register_buffer("precision", torch.zeros((), dtype=torch.float64))

    def forward(self, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Add the prior's energy in eV to `inputs["energy"]`."""
        if bool((inputs["_n_atoms"] != self.beads).any()):
            raise ValueError(
                f"the prior needs systems of {self.beads} beads, got {inputs['_n_atoms']}"
            )
        dtype = self.precision.dtype  # follows the model's `to`
        cells = inputs["_cell"].view(-1, 3, 3).to(dtype) if bool(inputs["_pbc"].any()) else None
        prior = self.energy(inputs["_positions"].view(-1, self.beads, 3).to(dtype), cells)
        inputs["energy"] = inputs["energy"] + prior.to(inputs["energy"].dtype)
        return inputs


class DomainCheck(torch.nn.Module):
    """An input module that rejects the cells in which a force field is not valid."""

    def __init__(self, force_field: ForceField) -> None:
        super().__init__()
        # Pickled with the model, so it is in the stored format, which later releases can read.
        self.model_file = modelfile.encode_contents(force_field.without_network().to_stored())

    def forward(self, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return `inputs` unchanged, or raise `InputError` for a cell outside the domain."""
        force_field = _decode_force_field(self.model_file)
        cells = inputs["_cell"].detach().view(-1, 3, 3) * inputs["_pbc"].view(-1, 3, 1)
        for cell in cells.cpu().double().numpy():
            check_domain(force_field, force_field.mapping, cell if cell.any() else None)
        return inputs


@lru_cache(maxsize=4)
def _decode_force_field(model_file: bytes) -> ForceField:
    return ForceField.from_stored(
        modelfile.decode_contents(model_file, "the exported model", "force field")
    )


def network_potential(force_field: ForceField | PathLike, *, prior: bool = False) -> Any:
    """Return a `NeuralNetworkPotential` in eV and Å of the network, or with `prior` of all terms.

    Its atomic numbers are `mapping.type_indices + 1`, because SchNetPack reserves 0.
    """
    spk, force_field = import_schnetpack(), load_force_field(force_field)
    network = force_field.network
    if network is None:
        raise InputError("expected a force field with a network, got one with only a prior")
    architecture = network.architecture
    embedding = network.weights["representation.embedding.weight"]
    with use_torch_seed(0):
        representation = spk.representation.SchNet(
            architecture.features,
            architecture.interactions,
            spk.nn.GaussianRBF(architecture.gaussians, architecture.cutoff),
            spk.nn.CosineCutoff(architecture.cutoff),
            nuclear_embedding=torch.nn.Embedding(len(embedding) + 1, architecture.features),
        )
        readout = spk.atomistic.Atomwise(architecture.features, output_key="energy")
    modules = torch.nn.ModuleDict({"representation": representation, "readout": readout})
    weights = {name: value.numpy() for name, value in modules.state_dict().items()}
    padded = {"representation.embedding.weight": embedding[[0, *range(len(embedding))]]}
    load_weights(modules, weights | network.weights | padded)
    outputs = [readout, PriorEnergy(force_field)] if prior else [readout]
    checks = [DomainCheck(force_field)] if prior and force_field.cell is not None else []
    return spk.model.NeuralNetworkPotential(
        representation,
        input_modules=[*checks, spk.atomistic.PairwiseDistances()],
        output_modules=[*outputs, spk.atomistic.Forces(energy_key="energy", force_key="forces")],
    ).eval()
