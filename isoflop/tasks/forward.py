"""Runs a model's head over many examples, in batches of about equal cost."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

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
from isoflop.training.devices import Execution, choose_kernels
from isoflop.training.progress import SECONDS_BETWEEN_LINES

logger = logging.getLogger(__name__)

CPU_TOKENS, ACCELERATOR_TOKENS = 1024, 8192  # of a batch, on each device
UNROLLING_PAYS = 5  # where the work takes so many times as long as compiling unrolled layers


def outputs(model: Model, objective: Supervised, examples: Sequence[Example], execution: Execution) -> list[np.ndarray]:
    """Each example's logits, or the losses of its written answer. The padding is still there."""
    rows = Examples(examples, objective, model.tokenizer.special.pad)
    devices = jax.local_devices()
    on_cpu = devices[0].platform == "cpu"
    count = min(execution.devices or (1 if on_cpu else len(devices)), len(devices))
    require(count >= (execution.devices or 1) or jax.process_count() > 1, f"There are only {count} devices.")
    mesh = jax.sharding.Mesh(np.array(devices[:count]), ("data",))

    kernels, work = choose_kernels(model.config, devices[0], execution), row_flops(model.config, rows.sizes).sum()
    if execution.unroll is None and work < UNROLLING_PAYS * compilation_flops(model.config, training=False):
        kernels = replace(kernels, unroll=False)
    compilation = compilation_flops(model.config, training=False, unrolled=kernels.unroll)
    shapes = choose_shapes(model.config, rows.sizes, enclosing(rows.sizes, model.config), compilation)

    require_room(sum(leaf.nbytes for leaf in jax.tree.leaves(model.parameters)))
    parameters = _unstacked(model.parameters) if kernels.unroll else model.parameters
    parameters = jax.device_put(parameters, jax.NamedSharding(mesh, jax.P()))
    run = partial(_run, replace(model.config, kernels=kernels), objective, model.tokenizer.special, parameters)

    def start(indices: np.ndarray, size: int, shape: Shape) -> tuple[np.ndarray, jax.Array]:
        return indices, run(jax.device_put(rows.batch(indices, size, shape), jax.NamedSharding(mesh, jax.P("data"))))

    with jax.default_matmul_precision("highest" if kernels.dtype == "float32" else "default"):
        planned = batches(shapes, rows.sizes, CPU_TOKENS if on_cpu else ACCELERATOR_TOKENS, count)
        return _collect((start(*batch) for batch in planned), len(examples))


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


def _collect(started: Iterator[tuple[np.ndarray, jax.Array]], count: int) -> list[np.ndarray]:
    """Fetches each batch once the next has been started, so that the device never waits for the host."""
    results: dict[int, np.ndarray] = {}
    pending, said_at = next(started, None), time.monotonic()
    while pending:
        (indices, values), pending = pending, next(started, None)
        results.update(zip(indices.tolist(), np.asarray(values), strict=False))
        if time.monotonic() - said_at > SECONDS_BETWEEN_LINES:
            said_at = time.monotonic()
            logger.info(f"Read {len(results):,} of {count:,} examples")
    return [results[index] for index in range(count)]


def _unstacked(parameters: Parameters) -> Parameters:
    """`unstack_matrices` in views of the host's arrays, so that nothing is copied twice."""
    wanted = jax.eval_shape(unstack_matrices, parameters)
    return jax.tree.map(lambda leaf, form: tuple(leaf) if isinstance(form, tuple) else leaf, parameters, wanted)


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
    prepared, _ = objective.prepare(batch, special, Noise.of(0, 0, np.arange(len(batch["tokens"]))))  # type: ignore[arg-type]
    return _Head(model, objective).apply({"params": parameters}, prepared)  # type: ignore[return-value]
