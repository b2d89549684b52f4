"""Runs a model's head over many examples, in batches of about equal cost."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from isoflop.data.special_tokens import SpecialTokens
from isoflop.models.config import ModelConfig
from isoflop.models.noise import Noise
from isoflop.models.stack import Parameters, unstack_matrices
from isoflop.objectives.base import Batch
from isoflop.objectives.finetuning import Supervised
from isoflop.objectives.text_to_text import TextToText
from isoflop.pretrained import Model
from isoflop.settings import require
from isoflop.tasks.batching import Examples, Shape, choose_shapes, compilation_flops, enclosing, first_fit, row_flops
from isoflop.tasks.encoding import Example
from isoflop.tasks.packing import Places, packed_batches, row_lengths
from isoflop.training.devices import NARROW_WIDTH, Execution, choose_kernels
from isoflop.training.progress import SECONDS_BETWEEN_LINES

logger = logging.getLogger(__name__)

CPU_TOKENS, ACCELERATOR_TOKENS = 1024, 8192  # of a batch, on each device


def outputs(model: Model, objective: Supervised, examples: Sequence[Example], execution: Execution) -> list[np.ndarray]:
    """Each example's logits, or the losses of its written answer. Padding may follow them."""
    rows = Examples(examples, objective, model.tokenizer.special.pad)
    devices = jax.local_devices()
    on_cpu = devices[0].platform == "cpu"
    is_brief = row_flops(model.config, rows.sizes).sum() < compilation_flops(model.config, training=False)
    alone = on_cpu and (is_brief or model.config.width > NARROW_WIDTH)  # wide products fill every core anyway
    count = min(execution.devices or (1 if alone else len(devices)), len(devices))
    require(count >= (execution.devices or 1) or jax.process_count() > 1, f"There are only {count} devices.")
    mesh = jax.sharding.Mesh(np.array(devices[:count]), ("data",))

    kernels = choose_kernels(model.config, devices[0], execution)
    if execution.unroll is None and is_brief and model.config.layers > 2:  # fewer are quick to compile unrolled
        kernels = replace(kernels, unroll=False)
    compilation = compilation_flops(model.config, training=False, unrolled=kernels.unroll)
    tokens = CPU_TOKENS if on_cpu else ACCELERATOR_TOKENS
    if model.config.architecture == "encoder":
        lengths, pooled = row_lengths(model.config, rows.sizes, compilation), objective.head == "classifier"
        planned = packed_batches(examples, lengths, tokens, count, rows.pad, pooled)
    else:
        shapes = choose_shapes(model.config, rows.sizes, enclosing(rows.sizes, model.config), compilation)
        planned = (
            ({index: row for row, index in enumerate(indices.tolist())}, rows.batch(indices, size, shape))
            for indices, size, shape in batches(shapes, rows.sizes, tokens, count)
        )

    require_room(sum(leaf.nbytes for leaf in jax.tree.leaves(model.parameters)))
    parameters = _unstacked(model.parameters) if kernels.unroll else model.parameters
    parameters = jax.device_put(parameters, jax.NamedSharding(mesh, jax.P()))
    run = partial(_run, replace(model.config, kernels=kernels), objective, model.tokenizer.special, parameters)
    by_row = jax.NamedSharding(mesh, jax.P("data"))
    with jax.default_matmul_precision("highest" if kernels.dtype == "float32" else "default"):
        return _collect(((places, run(jax.device_put(batch, by_row))) for places, batch in planned), len(examples))


def require_room(size: int) -> None:
    """Every device that predicts holds all the `size` bytes of the weights. A CPU states no limit."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)
    require(
        size < limit,
        f"Predicting and scoring need the model's {size / 1e9:.1f} GB of weights on one device, which has "
        f"{limit / 1e9:.1f} GB. Use a smaller model, or a larger device.",
    )


def batches(
    shapes: list[Shape], sizes: np.ndarray, tokens: int, devices: int
) -> Iterator[tuple[np.ndarray, int, Shape]]:
    """Each batch's examples, rows and shape. Shorter examples fill the spare rows of a shape's last batch."""
    assigned, left = first_fit(shapes, sizes), np.argsort(-sizes.sum(1), kind="stable")
    for number, shape in reversed(list(enumerate(shapes))):
        own, others = left[assigned[left] == number], left[assigned[left] != number]
        if not len(own):
            continue
        rows = devices * min(max(1, tokens // sum(shape)), 1 << (-(-len(own) // devices) - 1).bit_length())
        fillers = others[(sizes[others] <= shape).all(1)][: -len(own) % rows]
        left = others[~np.isin(others, fillers)]
        for indices in np.split(np.concatenate([own, fillers]), range(rows, len(own), rows)):
            yield indices, rows, shape


def _collect(started: Iterator[tuple[Places, jax.Array]], count: int) -> list[np.ndarray]:
    """Fetches each batch once the next has been started, so that the device never waits for the host."""
    results: dict[int, np.ndarray] = {}
    pending, said_at = next(started, None), time.monotonic()
    while pending:
        (places, values), pending = pending, next(started, None)
        fetched = np.asarray(values)
        results |= {index: fetched[place] for index, place in places.items()}
        if time.monotonic() - said_at > SECONDS_BETWEEN_LINES:
            said_at = time.monotonic()
            logger.info(f"Read {len(results):,} of {count:,} examples")
    return [results[index] for index in range(count)]


def _unstacked(parameters: Parameters) -> Parameters:
    """`unstack_matrices` in transposed views of the host's arrays, which is how those of the Hub lie in memory."""
    wanted = jax.eval_shape(unstack_matrices, parameters)
    return jax.tree.map(lambda leaf, form: tuple(leaf.mT) if isinstance(form, tuple) else leaf, parameters, wanted)


def _turned_back(parameters: Parameters) -> Parameters:
    """Undoes the transposes of `_unstacked`. XLA's products read a transposed right operand in place."""

    def turn(leaf: Any) -> Any:
        return tuple(matrix.T for matrix in leaf) if isinstance(leaf, tuple) else leaf

    return jax.tree.map(turn, parameters, is_leaf=lambda leaf: isinstance(leaf, tuple))


class _Head(nn.Module):
    model: ModelConfig
    objective: Supervised

    @nn.compact
    def __call__(self, batch: Batch) -> jax.Array:
        if isinstance(self.objective, TextToText):
            return self.objective.forward(self.model, batch, None).losses["task"]
        return self.objective.logits(self.model, batch, None)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _run(
    model: ModelConfig, objective: Supervised, special: SpecialTokens, parameters: Parameters, batch: Batch
) -> jax.Array:
    batch = {"counted": batch["mask"], **batch}  # no loss is weighed here, and a packed batch has no targets
    prepared, _ = objective.prepare(batch, special, Noise.of(0, 0, np.arange(len(batch["tokens"]))))  # type: ignore[arg-type]
    return _Head(model, objective).apply({"params": _turned_back(parameters)}, prepared)  # type: ignore[return-value]
