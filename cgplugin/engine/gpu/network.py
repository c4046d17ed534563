"""SchNet's energy and analytic forces, with two kernels per interaction in each direction.

The convolution evaluates its filters from cubic B-splines, so no pairs-by-features tensor exists.
A program covers at most 32 features, which keeps its slice of the spline table in the L1 cache.
"""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from scipy.interpolate import make_interp_spline

from cgplugin.cg.forcefield import Network
from cgplugin.engine.gpu.neighbors import NeighborList
from cgplugin.engine.gpu.primitives import (
    allocate_zeros,
    get_tile_rows,
    kernel,
    load_masked_vector,
    upload_array,
)
from cgplugin.nn.packing import tabulate_filters

DOT_PRECISION = "ieee"
CONVOLUTION_TILE = {"ROWS": 4, "SLOTS": 8, "num_warps": 4}
DENSE_TILE = {"ROWS": 64, "num_warps": 8}  # 4 warps spill registers at 128 features
_LOG_2 = tl.constexpr(math.log(2))


@triton.jit
def _evaluate_filters(spline, distance, cutoff, interval_count, WIDTH: tl.constexpr):
    """Return the filters and their derivatives with respect to the distance."""
    density = interval_count / cutoff
    interval = tl.minimum((distance * density).to(tl.int32), interval_count - 1)
    t = distance * density - interval
    s, pointer = 1.0 - t, spline + interval * WIDTH
    a, b = tl.load(pointer), tl.load(pointer + WIDTH)
    c, d = tl.load(pointer + 2 * WIDTH), tl.load(pointer + 3 * WIDTH)
    value = (s * s * s * (1 / 6)) * a + (2 / 3 + t * t * (0.5 * t - 1.0)) * b
    value += (t * t * t * (1 / 6)) * d
    value += (2 / 3 + s * s * (0.5 * s - 1.0)) * c
    slope = (0.5 * density * s * s) * (b - a) + (density * (0.5 + s * t)) * (c - b)
    return value, slope + (0.5 * density * t * t) * (d - c)


@kernel
def _convolve(
    spline, sources, messages, neighbors, distances, counts, row_count, capacity, cutoff,
    interval_count, WIDTH: tl.constexpr, FEATURES: tl.constexpr, ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
):  # fmt: skip
    """Compute messages[i] = Σ_j filter(r_ij) ⊙ sources[j] on tiles (ROWS, SLOTS, FEATURES)."""
    rows, in_range = get_tile_rows(row_count, ROWS)
    rows, in_range = rows[:, :, None], in_range[:, :, None]
    features = tl.program_id(1) * FEATURES + tl.arange(0, FEATURES)[None, None, :]
    sizes = tl.load(counts + rows)
    total = tl.zeros((ROWS, SLOTS, FEATURES), tl.float32)
    for start in range(0, tl.max(sizes), SLOTS):
        slots = start + tl.arange(0, SLOTS)[None, :, None]
        distance = tl.load(distances + rows * capacity + slots, slots < sizes, other=cutoff)
        others = tl.load(neighbors + rows * capacity + slots, slots < sizes, other=0)
        value, _ = _evaluate_filters(spline + features, distance, cutoff, interval_count, WIDTH)
        total += value * tl.load(sources + others * WIDTH + features, distance < cutoff, other=0.0)
    tl.store(messages + rows * WIDTH + features, tl.sum(total, 1, keep_dims=True), in_range)


@kernel
def _backpropagate_convolution(
    spline, sources, message_gradient, source_gradient, partial_forces, directions, neighbors,
    distances, counts, row_count, capacity, cutoff, interval_count, IS_FIRST: tl.constexpr,
    WIDTH: tl.constexpr, FEATURES: tl.constexpr, ROWS: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """Compute the forces of one block of features, and the gradient of its sources."""
    rows, in_range = get_tile_rows(row_count, ROWS)
    rows, in_range = rows[:, :, None], in_range[:, :, None]
    features = tl.program_id(1) * FEATURES + tl.arange(0, FEATURES)[None, None, :]
    sizes = tl.load(counts + rows)
    # Loading at the tile's full shape gives these tensors the register layout of the loop.
    row_offsets = tl.broadcast_to(rows * WIDTH + features, (ROWS, SLOTS, FEATURES))
    row_source, row_gradient = (
        tl.load(sources + row_offsets),
        tl.load(message_gradient + row_offsets),
    )
    total = tl.zeros((ROWS, SLOTS, FEATURES), tl.float32)
    force_x, force_y, force_z = total, total, total
    for start in range(0, tl.max(sizes), SLOTS):
        slots = start + tl.arange(0, SLOTS)[None, :, None]
        distance = tl.load(distances + rows * capacity + slots, slots < sizes, other=cutoff)
        others = tl.load(neighbors + rows * capacity + slots, slots < sizes, other=0)
        x, y, z = load_masked_vector(
            directions + 3 * rows * capacity + slots, capacity, slots < sizes
        )
        value, slope = _evaluate_filters(spline + features, distance, cutoff, interval_count, WIDTH)
        offsets = others * WIDTH + features
        gradient = tl.load(message_gradient + offsets, distance < cutoff, other=0.0)
        source = tl.load(sources + offsets, distance < cutoff, other=0.0)
        total += value * gradient
        radial = slope * (row_gradient * source + row_source * gradient)
        force_x, force_y, force_z = force_x + radial * x, force_y + radial * y, force_z + radial * z
    if not IS_FIRST:  # the first sources depend on the bead types only
        total_gradient = tl.sum(total, 1, keep_dims=True)
        tl.store(source_gradient + rows * WIDTH + features, total_gradient, in_range)
    output = partial_forces + 3 * (tl.program_id(1) * row_count + rows)
    tl.store(output, _sum_tile(force_x), in_range)
    tl.store(output + 1, _sum_tile(force_y), in_range)
    tl.store(output + 2, _sum_tile(force_z), in_range)


@triton.jit
def _sum_tile(values):
    return tl.sum(tl.sum(values, 2, keep_dims=True), 1, keep_dims=True)


@triton.jit
def _multiply_tile(
    inputs, matrix, row_offsets, columns, WIDTH: tl.constexpr, PRECISION: tl.constexpr
):
    """Return the given rows and columns of inputs @ matrix."""
    total = tl.zeros((row_offsets.shape[0], columns.shape[1]), tl.float32)
    for start in range(0, WIDTH, 16):
        inner = start + tl.arange(0, 16)
        left = tl.load(inputs + row_offsets + inner[None, :])
        right = tl.load(matrix + inner[:, None] * WIDTH + columns)
        total = tl.dot(left, right, total, input_precision=PRECISION)
    return total


@kernel
def _update_features(
    matrices, biases, messages, hidden, previous_features, features, outputs, output_weights,
    energies, IS_LAST: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Apply the three dense layers that follow a convolution.

    `outputs` receives the next sources or, after the last interaction, the gradient of the energy
    with respect to the readout's hidden layer.
    """
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    offsets, lanes = rows[:, None] * WIDTH, tl.arange(0, COLUMNS)[None, :]
    for start in range(0, WIDTH, COLUMNS):
        columns = start + lanes
        z = _multiply_tile(messages, matrices, offsets, columns, WIDTH, PRECISION)
        z += tl.load(biases + columns)
        softplus = tl.maximum(z, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(z)))
        tl.store(hidden + offsets + columns, softplus - _LOG_2)
    tl.debug_barrier()
    for start in range(0, WIDTH, COLUMNS):
        columns = start + lanes
        z = _multiply_tile(hidden, matrices + WIDTH * WIDTH, offsets, columns, WIDTH, PRECISION)
        z += tl.load(biases + WIDTH + columns) + tl.load(previous_features + offsets + columns)
        tl.store(features + offsets + columns, z)
    tl.debug_barrier()
    energy = tl.zeros((ROWS,), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        columns, matrix = start + lanes, matrices + 2 * WIDTH * WIDTH
        z = _multiply_tile(features, matrix, offsets, columns, WIDTH, PRECISION)
        if IS_LAST:
            z += tl.load(biases + 2 * WIDTH + columns)
            sigmoid = 1.0 / (1.0 + tl.exp(tl.minimum(-z, 80.0)))
            weighted = tl.load(output_weights + columns) * sigmoid
            energy += tl.sum(weighted * z, 1)
            z = weighted * (1.0 + z * (1.0 - sigmoid))
        tl.store(outputs + offsets + columns, z)
    if IS_LAST:
        tl.store(energies + rows, energy)


@kernel
def _backpropagate_update(
    transposes, output_gradient, feature_gradient, hidden, message_gradient, IS_LAST: tl.constexpr,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Reverse `_update_features`. `hidden` is overwritten with the gradient of its input."""
    offsets = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None] * WIDTH
    lanes = tl.arange(0, COLUMNS)[None, :]
    for start in range(0, WIDTH, COLUMNS):
        columns, matrix = start + lanes, transposes + 2 * WIDTH * WIDTH
        z = _multiply_tile(output_gradient, matrix, offsets, columns, WIDTH, PRECISION)
        if not IS_LAST:
            z += tl.load(feature_gradient + offsets + columns)
        tl.store(feature_gradient + offsets + columns, z)
    tl.debug_barrier()
    for start in range(0, WIDTH, COLUMNS):
        columns, matrix = start + lanes, transposes + WIDTH * WIDTH
        z = _multiply_tile(feature_gradient, matrix, offsets, columns, WIDTH, PRECISION)
        sigmoid = 1.0 - 0.5 * tl.exp(-tl.load(hidden + offsets + columns))
        tl.store(hidden + offsets + columns, z * sigmoid)
    tl.debug_barrier()
    for start in range(0, WIDTH, COLUMNS):
        columns = start + lanes
        z = _multiply_tile(hidden, transposes, offsets, columns, WIDTH, PRECISION)
        tl.store(message_gradient + offsets + columns, z)


def _fit_filter_splines(network: Network) -> np.ndarray:
    """Return B-spline coefficients (interactions, intervals + 3, features) of the filters.

    They interpolate the CPU engine's table at its knots, in a quarter of its memory.
    """
    cubics = tabulate_filters(network.architecture, network.weights).transpose(1, 2, 0, 3)
    zero = np.zeros_like(cubics[0, 0])  # the value and the slope at the cutoff
    knots = np.arange(-3.0, len(cubics) + 4)
    end_slopes = [(1, cubics[0, 1])], [(1, zero)]
    spline = make_interp_spline(knots[3:-3], [*cubics[:, 0], zero], t=knots, bc_type=end_slopes)
    return spline.c.swapaxes(0, 1)


class NetworkParameters:
    """A network's weights on the device, zero-padded to `width` features."""

    def __init__(self, network: Network, type_indices: np.ndarray, device: torch.device) -> None:
        architecture, weights = network.architecture, network.weights
        self.cutoff, self.layer_count = float(architecture.cutoff), architecture.interactions
        self.width = (
            16 if architecture.features <= 16 else 32 * math.ceil(architecture.features / 32)
        )

        def pad_axes(array: np.ndarray, axis_count: int = 1) -> np.ndarray:
            padding = [(0, self.width - size) for size in array.shape[-axis_count:]]
            return np.pad(array, [(0, 0)] * (array.ndim - axis_count) + padding)

        prefixes = [f"representation.interactions.{index}" for index in range(self.layer_count)]
        projections = [f"{prefix}.in2f" for prefix in prefixes] + ["readout.outnet.0"]
        names = [
            name
            for prefix, projection in zip(prefixes, projections[1:], strict=True)
            for name in (f"{prefix}.f2out.0", f"{prefix}.f2out.1", projection)
        ]
        transposes = np.array([pad_axes(weights[f"{name}.weight"], 2) for name in names])
        biases = np.array([pad_axes(weights.get(f"{name}.bias", np.zeros(0))) for name in names])
        embedding = weights["representation.embedding.weight"].astype(float)
        sources = np.einsum("ti,oi->to", embedding, weights[f"{projections[0]}.weight"])
        self.transposes = upload_array(transposes, device).unflatten(0, (-1, 3))
        self.matrices = self.transposes.mT.contiguous()
        self.biases = upload_array(biases, device).unflatten(0, (-1, 3))
        self.output_weights = upload_array(pad_axes(weights["readout.outnet.1.weight"]), device)
        self.splines = upload_array(pad_axes(_fit_filter_splines(network)), device)
        self.embedding = upload_array(pad_axes(embedding[type_indices]), device)
        self.first_sources = upload_array(pad_axes(sources[type_indices]), device)


class NetworkForces:
    """The activations of a batch of replicas, and the kernel launches that fill them.

    `compute_forces` writes `energies` per row in eV, without the output bias, and
    `partial_forces` (interactions, feature blocks, rows, 3) in eV/Å, which sum to the forces.
    """

    def __init__(self, parameters: NetworkParameters, replica_count: int) -> None:
        self._parameters, device = parameters, parameters.embedding.device
        width, layer_count = parameters.width, parameters.layer_count
        row_count = replica_count * len(parameters.embedding)
        # The dense kernels work on whole tiles, without masks.
        shape = DENSE_TILE["ROWS"] * triton.cdiv(row_count, DENSE_TILE["ROWS"]), width
        self._embedded, self._features, self._messages = (
            allocate_zeros(shape, device) for _ in range(3)
        )
        self._sources = [allocate_zeros(shape, device) for _ in range(layer_count + 1)]
        self._hidden = [allocate_zeros(shape, device) for _ in range(layer_count)]
        self._embedded[:row_count] = parameters.embedding.repeat(replica_count, 1)
        self._sources[0][:row_count] = parameters.first_sources.repeat(replica_count, 1)
        self.energies = allocate_zeros(shape[:1], device)
        block_count = triton.cdiv(width, 32)
        self.partial_forces = allocate_zeros((layer_count, block_count, row_count, 3), device)

    def compute_forces(self, pairs: NeighborList) -> None:
        """Launch the forward and the backward pass. This does not synchronize."""
        parameters = self._parameters
        width, last_layer = parameters.width, parameters.layer_count - 1
        pair_arguments = (
            *(pairs.neighbors, pairs.distances, pairs.counts, pairs.row_count, pairs.capacity),
            *(parameters.cutoff, parameters.splines.shape[1] - 3),
        )
        pair_grid = triton.cdiv(pairs.row_count, CONVOLUTION_TILE["ROWS"]), triton.cdiv(width, 32)
        pair_options = {"WIDTH": width, "FEATURES": min(width, 32), **CONVOLUTION_TILE}
        dense_grid = (len(self._features) // DENSE_TILE["ROWS"],)
        dense_options = {"WIDTH": width, "COLUMNS": math.gcd(width, 128), **DENSE_TILE}
        for layer in range(parameters.layer_count):
            _convolve[pair_grid](
                parameters.splines[layer], self._sources[layer], self._messages, *pair_arguments,
                **pair_options,
            )  # fmt: skip
            _update_features[dense_grid](
                parameters.matrices[layer], parameters.biases[layer], self._messages,
                self._hidden[layer], self._features if layer else self._embedded, self._features,
                self._sources[layer + 1], parameters.output_weights, self.energies,
                IS_LAST=layer == last_layer, PRECISION=DOT_PRECISION, **dense_options,
            )  # fmt: skip
        # The backward pass stores its gradients in the features, the messages and the last sources.
        for layer in reversed(range(parameters.layer_count)):
            _backpropagate_update[dense_grid](
                parameters.transposes[layer], self._sources[-1], self._features,
                self._hidden[layer], self._messages, IS_LAST=layer == last_layer,
                PRECISION=DOT_PRECISION, **dense_options,
            )  # fmt: skip
            _backpropagate_convolution[pair_grid](
                parameters.splines[layer], self._sources[layer], self._messages, self._sources[-1],
                self.partial_forces[layer], pairs.directions, *pair_arguments, IS_FIRST=layer == 0,
                **pair_options,
            )  # fmt: skip
