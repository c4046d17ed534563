"""Convert a SchNet that was trained in SchNetPack into a force field for the compiled engine."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.data import chemical_symbols

from cgplugin.cg.forcefield import ForceField, Network
from cgplugin.cg.mapping import Mapping
from cgplugin.cg.model import NetworkEnergy
from cgplugin.engine import create_backend
from cgplugin.errors import InputError
from cgplugin.molecule import Molecule
from cgplugin.nn.architecture import Architecture
from cgplugin.numerics import cells
from cgplugin.schnetpack.loading import check_model, import_schnetpack
from cgplugin.units import parse_units
from cgplugin.version import __version__

_FORCE_TOLERANCE = 1e-3  # relative to the largest force; another architecture differs by far more


def import_schnet(
    model: Any,
    atoms: Atoms,
    units: str,
    *,
    elements: Sequence[str] = (),
    temperature: float = 300.0,
    timestep: float = 0.5,
) -> ForceField:
    """Return SchNetPack's `model` as a force field with one bead per atom, typed by element.

    `atoms`, in Å, are the start structure. `units` are the model's, such as "angstrom,kcal/mol".
    The force field accepts any number of atoms of the elements in `atoms` and `elements`.
    `temperature` in K and `timestep` in fs are stored as its defaults; the time step is not tested.
    Raises `InputError` unless the engine reproduces the model's forces.
    """
    model = copy.deepcopy(check_model(model)).cpu().eval()
    (length_unit, energy_unit), symbols = parse_units(units), tuple(atoms.get_chemical_symbols())
    type_names = tuple(dict.fromkeys([*symbols, *elements]))
    if unknown := [name for name in type_names if name not in chemical_symbols]:
        raise InputError(f"`elements` must be chemical symbols, got {unknown[0]!r}")
    numbers = [chemical_symbols.index(name) for name in type_names]
    count, masses = len(atoms), tuple(atoms.get_masses().tolist())
    molecule = Molecule(
        tuple(atoms.numbers.tolist()), symbols, tuple(range(count)), ("UNK",) * count, (), masses
    )
    mapping = Mapping(molecule, tuple((n,) for n in range(count)), symbols, "atoms", type_names)
    positions, cell = atoms.positions, None
    if atoms.pbc.any():
        if not atoms.pbc.all():
            raise InputError(
                f"the atoms must be periodic in 0 or 3 directions, got {sum(atoms.pbc)}"
            )
        cell, rotation = cells.to_lower_triangular(atoms.cell.array)
        positions = positions @ rotation
    force_field = ForceField(
        mapping,
        {},
        _convert_network(model, mapping, numbers, length_unit, energy_unit),
        temperature,
        timestep,
        positions[None].copy(),
        {"cgplugin": __version__, "imported": f"SchNetPack, in {units}"},
        cell=cell,
        type_energies=energy_unit * _sum_energy_offsets(model, numbers),
        has_intermolecular_terms=True,
    )
    _check_forces(model, force_field, length_unit, energy_unit)
    return force_field


def _find_readout(model: Any) -> Any:
    """Return the `Atomwise` module whose output the model differentiates, or its only one."""
    spk = import_schnetpack()
    energy_keys = [
        m.energy_key for m in model.output_modules if isinstance(m, spk.atomistic.Forces)
    ]
    readouts = [
        module
        for module in model.output_modules
        if isinstance(module, spk.atomistic.Atomwise)
        and module.output_key in (energy_keys or [module.output_key])
    ]
    if (layouts := [(len(r.outnet), r.aggregation_mode) for r in readouts]) != [(2, "sum")]:
        raise InputError(
            "the engine needs the energy from one summing `Atomwise` of two layers, got the layer "
            f"counts and aggregations {layouts}"
        )
    return readouts[0]


def _convert_network(
    model: Any, mapping: Mapping, numbers: list[int], length_unit: float, energy_unit: float
) -> Network:
    """Layers of unequal width are padded with zeros, which the activations map to zero."""
    spk, representation = import_schnetpack(), model.representation
    if not isinstance(representation, spk.representation.SchNet):
        raise InputError(
            f"the model is a {type(representation).__name__}, but the engine runs only SchNet; "
            "`BorrowedMoINN` accepts any representation"
        )
    basis, readout = representation.radial_basis, _find_readout(model)
    if not isinstance(basis, spk.nn.GaussianRBF):
        raise InputError(f"the model has a {type(basis).__name__}; the engine needs a GaussianRBF")
    if max(numbers) >= getattr(representation.embedding, "num_embeddings", len(chemical_symbols)):
        raise InputError(f"the model has no embedding for {chemical_symbols[max(numbers)]}")
    modules = torch.nn.ModuleDict({"representation": representation, "readout": readout})
    source = {name: value.detach().double().numpy() for name, value in modules.state_dict().items()}
    embedding = representation.embedding(torch.tensor(numbers))
    source["representation.embedding.weight"] = embedding.detach().numpy()
    width = max(
        representation.n_atom_basis, representation.n_filters, 2 * readout.outnet[0].out_features
    )
    cutoff = float(representation.cutoff) * length_unit
    architecture = Architecture(width, len(representation.interactions), basis.n_rbf, cutoff)
    network = NetworkEnergy(mapping, architecture).to_network()
    for name, weights in network.weights.items():
        weights[...] = 0
        scale = energy_unit if name.startswith("readout.outnet.1") else 1.0
        weights[tuple(map(slice, source[name].shape))] = scale * source[name]
    return network


def _sum_energy_offsets(model: Any, numbers: list[int]) -> np.ndarray:
    """Return the constant energy that the postprocessors add per atom of each element."""
    offsets = np.zeros(len(numbers))
    for step in model.postprocessors:
        if isinstance(step, import_schnetpack().transform.AddOffsets) and step.is_extensive:
            offsets += (
                step.add_mean * float(step.mean)
                + step.add_atomrefs * step.atomref.numpy().ravel()[numbers]
            )
    return offsets


def _check_forces(
    model: Any, force_field: ForceField, length_unit: float, energy_unit: float
) -> None:
    """Compare the forces, which detects every SchNetPack option that the conversion ignores."""
    spk, cell, start = import_schnetpack(), force_field.cell, force_field.starts[0]
    # Gaussian noise avoids a minimum, where the forces of both models would be zero.
    positions = start + np.random.default_rng(0).normal(0, 0.05, start.shape)
    forces = create_backend(force_field).evaluate_frame(positions)[1]
    atoms = Atoms(force_field.mapping.molecule.numbers, positions / length_unit)
    if cell is not None:
        atoms.cell, atoms.pbc = cell / length_unit, True
    neighbors = spk.transform.ASENeighborList(float(model.representation.cutoff))
    inputs = spk.interfaces.AtomsConverter(neighbors, dtype=torch.float64)(atoms)
    key = next((m.energy_key for m in model.output_modules if hasattr(m, "energy_key")), None)
    inputs[spk.properties.R].requires_grad_()
    model = model.double()
    with torch.enable_grad():
        for module in (*model.input_modules, model.representation, *model.output_modules):
            if not isinstance(module, spk.atomistic.Forces):
                inputs = module(inputs)
        energy = inputs[key or _find_readout(model).output_key].sum()
        (gradient,) = torch.autograd.grad(energy, inputs[spk.properties.R])
    expected = -gradient.numpy() * energy_unit / length_unit
    if not (error := np.abs(forces - expected).max()) <= _FORCE_TOLERANCE * np.abs(expected).max():
        raise InputError(
            f"the model is not a plain SchNet: the engine's forces differ by {error:.2g} eV/Å; it "
            "needs SchNetPack's default activations, a cosine cutoff, and fixed Gaussians from 0 "
            "to the cutoff"
        )
