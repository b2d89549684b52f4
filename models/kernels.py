"""The operations that differ by back end: matrix products and attention."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from isoflop.models.config import Kernels
from isoflop.models.packing import is_packed

MESH_AXES = ("data", "fsdp")  # rows are split over both
BANDS, SMALLEST_BAND = 4, 64

Operands = tuple[jax.Array, jax.Array]


@struct.dataclass
class Visibility:
    """Which keys a query sees. Kept as a structure, since fused attention is slow with a dense mask."""

    keys: jax.Array  # bool [batch, keys], false on padding; or packed
    causal: bool = struct.field(pytree_node=False, default=False)
    reach: jax.Array | int | None = None  # the farthest distance seen

    def dense(self, positions: jax.Array) -> jax.Array:
        """bool [batch, 1, queries or 1, keys] for queries at `positions` [batch or 1, queries]."""
        visible = self.keys[:, None, :]
        if is_packed(self.keys):
            # XLA would repeat a gather for every key, so queries that are in order use none.
            own = self.keys
            if not _in_order(positions, own.shape[1]):
                own = jnp.take_along_axis(own, positions, axis=1, mode="clip")
            visible = visible == own[..., None]
        distance = positions[:, :, None] - jnp.arange(self.keys.shape[1])
        if self.causal:
            visible &= distance >= 0
        if self.reach is not None:
            visible &= abs(distance) <= self.reach
        return visible[:, None]


def matmul(inputs: jax.Array, weights: jax.Array, kernels: Kernels, transposed: bool = False) -> jax.Array:
    """[..., inputs] x [inputs, outputs], rounded to the kernels' type and summed in float32.

    `transposed` says that the weights are the transpose of a parameter.
    """
    rows = _by_row(inputs.reshape(-1, inputs.shape[-1]))
    flipped = transposed and len(rows) < rows.shape[1]
    product = _product(rows.astype(kernels.dtype), weights.astype(kernels.dtype), kernels, flipped)
    return _by_row(product).reshape(*inputs.shape[:-1], -1)


def _by_row(values: jax.Array) -> jax.Array:
    """On a mesh, activations stay with their rows' device, so that it is the weights which are gathered."""
    mesh = jax.sharding.get_abstract_mesh()
    split = mesh.auto_axes == MESH_AXES and mesh.size > 1 and len(values) % mesh.size == 0
    return jax.lax.with_sharding_constraint(values, jax.P(MESH_AXES)) if split else values


def _product(left: jax.Array, right: jax.Array, kernels: Kernels, flipped: bool) -> jax.Array:
    """If `flipped`, a CPU computes the transpose of the right operand's gradient, which leaves less to transpose."""
    return _cpu_product(flipped, left, right) if kernels.backend == "cpu" else left @ right


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _cpu_product(flipped: bool, left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.matmul(left, right, preferred_element_type=jnp.float32)


def _cpu_product_forward(flipped: bool, left: jax.Array, right: jax.Array) -> tuple[jax.Array, Operands]:
    left = _stored(left) if left.ndim == 2 else left  # attention's operands are stored anyway
    return _cpu_product(flipped, left, right), (left, right)


def _cpu_product_backward(flipped: bool, operands: Operands, gradient: jax.Array) -> Operands:
    # XLA's CPU products run at half speed when the left operand is transposed, as it is in every weight gradient.
    # The barriers stop XLA from folding a transpose back into the product: this one, or a tied word table's after it.
    left, right = operands
    gradient = _stored(gradient.astype(left.dtype))

    def product(first: jax.Array, second: jax.Array) -> jax.Array:
        return jnp.matmul(first, second, preferred_element_type=jnp.float32).astype(left.dtype)

    def transposed_product(first: jax.Array, second: jax.Array) -> jax.Array:
        return jax.lax.optimization_barrier(product(jax.lax.optimization_barrier(first.mT), second))

    if flipped:
        return product(gradient, right.mT), transposed_product(gradient, left).mT
    return product(gradient, right.mT), transposed_product(left, gradient)


_cpu_product.defvjp(_cpu_product_forward, _cpu_product_backward)


def recomputed(function: Callable[..., jax.Array], kernels: Kernels) -> Callable[..., jax.Array]:
    """Element-wise work whose gradient needs only its inputs. XLA would keep each intermediate result on a CPU."""
    return jax.checkpoint(function) if kernels.backend == "cpu" else function


def _stored(values: jax.Array) -> jax.Array:
    """`values`, computed once. XLA would compute them again inside each consumer, a strided transpose included.

    It never duplicates a division, and learns only after fusing that this one is by 1.
    """
    values, ones = jax.lax.optimization_barrier((values, jnp.ones_like(values)))
    return values / ones


def attend(
    queries: jax.Array,  # [batch, queries, heads, head width], already scaled
    keys: jax.Array,  # [batch, keys, key heads, head width]
    values: jax.Array,  # like the keys
    positions: jax.Array,  # [batch or 1, queries]
    visibility: Visibility,
    bias: jax.Array | None,  # [batch or 1, heads, queries, keys]
    drop: Callable[[jax.Array], jax.Array] | None,
    kernels: Kernels,
) -> jax.Array:
    """Softmax attention, shaped like the queries."""
    batch, length, heads, width = queries.shape
    in_order = _in_order(positions, keys.shape[1])
    plain = bias is None and drop is None and visibility.reach is None and in_order and not is_packed(visibility.keys)
    if kernels.backend == "gpu" and kernels.dtype == "bfloat16" and plain and _fits_cudnn(length, width):
        return jax.nn.dot_product_attention(
            *(part.astype(kernels.dtype) for part in (queries, keys, values)),
            scale=1.0,
            is_causal=visibility.causal,
            query_seq_lengths=jnp.full(batch, length, jnp.int32),
            key_value_seq_lengths=visibility.keys.sum(-1, dtype=jnp.int32),  # training pads on the right
            implementation="cudnn",
        )
    if kernels.shortcuts and visibility.causal and in_order and length >= 2 * SMALLEST_BAND:
        # Each band of queries leaves out the keys after it, which saves three eighths of the work.
        size = max(SMALLEST_BAND, -(-length // BANDS))
        starts = list(range(0, length, size))
        bands = [
            attend(
                band,
                keys[:, : start + size],
                values[:, : start + size],
                positions[:, start : start + size],
                replace(visibility, keys=visibility.keys[:, : start + size]),
                None if bias is None else bias[:, :, start : start + size, : start + size],
                drop and partial(drop, positions=positions[:, start : start + size]),  # type: ignore[call-arg]
                replace(kernels, shortcuts=False),
            )
            for start, band in zip(starts, jnp.split(queries, starts[1:], axis=1), strict=True)
        ]
        return jnp.concatenate(bands, axis=1)
    dtype = "float32" if kernels.backend == "cpu" else kernels.dtype
    queries, keys, values = (part.astype(dtype).swapaxes(1, 2) for part in (queries, keys, values))
    grouped = (batch, keys.shape[1], -1)  # the heads that share a key head become more of its queries
    scores = _product(queries.reshape(*grouped, width), keys.mT, kernels, width > keys.shape[2]).astype(jnp.float32)
    scores = scores.reshape(batch, heads, length, -1)
    if bias is not None:
        scores += bias
    scores += jnp.where(visibility.dense(positions), 0, -1e30)
    # The softmax divides last, so that its gradient takes one pass over the scores.
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    totals = weights.sum(-1, keepdims=True)
    if drop is not None:
        weights = drop(weights)
    attended = _product(weights.astype(dtype).reshape(*grouped, keys.shape[2]), values, kernels, keys.shape[2] > width)
    return (attended.reshape(batch, heads, length, width) * (1 / totals)).swapaxes(1, 2)


def _in_order(positions: jax.Array, keys: int) -> bool:
    """Whether there is known to be a query for each key."""
    return isinstance(positions, np.ndarray) and positions.shape[1] == keys


def _fits_cudnn(length: int, head_width: int) -> bool:
    return length % 64 == 0 and head_width % 8 == 0 and head_width <= 128
