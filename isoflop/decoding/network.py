"""A decoder or an encoder-decoder as a step function, and the compiled programs around it."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from isoflop.decoding.search import Search, Strategy, run
from isoflop.decoding.weights import as_parameters
from isoflop.models.backbones import Decoder, EncoderDecoder, read_on
from isoflop.models.block import Memory
from isoflop.models.cache import Cursor, empty_cache, with_more_slots
from isoflop.models.config import ModelConfig
from isoflop.models.heads import VocabularyHead
from isoflop.models.stack import Parameters

# A decoder reads prompts some columns at a time, so that one program serves all lengths and memory stays small.
LONG_PROMPT, LONG_CHUNK, SHORT_CHUNK_TOKENS = 128, 128, 16

Entries = dict[str, Any]  # a backbone's "cache" collection


@struct.dataclass
class Context:
    """All that the model has read."""

    entries: Entries
    cursor: Cursor  # at the first free slot, with what each beam has seen
    position: jax.Array  # int [batch]: of the next token
    memory: Memory | None


def read_prompts(
    config: ModelConfig, weights: Parameters, tokens: np.ndarray, lengths: np.ndarray, beams: int, room: int
) -> Context:
    """Reads `lengths` [batch] of `tokens` [batch, length], and leaves slots for `room` steps."""
    batch, length = tokens.shape
    if config.architecture == "encoder_decoder":
        slots, mask = beams * room, np.arange(length) < lengths[:, None]
        entries, memory = _encode(config, slots, weights, tokens, mask), Memory(None, jnp.asarray(mask))
        lengths = np.zeros_like(lengths)
    else:
        slots = length + beams * room
        entries, memory = _empty_cache(config, batch, slots), None
        chunk = LONG_CHUNK if length > LONG_PROMPT else max(SHORT_CHUNK_TOKENS // batch, 8)
        for start in range(0, lengths.max(), chunk):
            entries = _read_chunk(config, slots, weights, entries, tokens[:, start : start + chunk], start)
    positions = np.tile(np.arange(slots, dtype=np.int32), (batch, 1))
    visible = np.repeat((positions < lengths[:, None])[:, None], beams, axis=1)
    return Context(entries, *jax.device_put((Cursor(lengths.max(), positions, visible), lengths)), memory)  # type: ignore


@partial(jax.jit, static_argnums=1)
def with_more_room(context: Context, steps: int) -> Context:
    cursor = context.cursor
    more = steps * cursor.visible.shape[1]
    positions, visible = jnp.pad(cursor.positions, ((0, 0), (0, more))), cursor.visible
    cursor = Cursor(cursor.slot, positions, jnp.pad(visible, ((0, 0), (0, 0), (0, more))))
    return replace(context, entries=with_more_slots(context.entries, more), cursor=cursor)


def step(
    config: ModelConfig, weights: Parameters, context: Context, tokens: jax.Array, parents: jax.Array
) -> tuple[jax.Array, Context]:
    """A `search.Step`, once it has its first two arguments."""
    cursor, beams = context.cursor, tokens.shape[1]
    offsets = jnp.arange(cursor.positions.shape[1]) - cursor.slot
    inherited = jnp.take_along_axis(cursor.visible, parents[..., None], axis=1, mode="clip")
    positions = jnp.where(offsets >= 0, context.position[:, None], cursor.positions)
    cursor = Cursor(cursor.slot, positions, inherited | (offsets == jnp.arange(beams)[:, None]))
    hidden, entries = _read(config, weights, context.entries, tokens, cursor, context.memory)
    parameters = as_parameters(weights)
    logits = VocabularyHead(config).bind({"params": parameters["vocabulary_head"]})(hidden, parameters["output"])
    return logits, Context(entries, replace(cursor, slot=cursor.slot + beams), context.position + 1, context.memory)


@partial(jax.jit, static_argnums=0, donate_argnames="context")
@jax.default_matmul_precision("highest")
def write(
    config: ModelConfig, weights: Parameters, strategy: Strategy, context: Context, search: Search, until: int
) -> tuple[Context, Search]:
    return run(strategy, partial(step, config, weights), context, search, until)


_empty_cache = jax.jit(empty_cache, static_argnums=(0, 1, 2))


@partial(jax.jit, static_argnums=(0, 1))
@jax.default_matmul_precision("highest")
def _encode(config: ModelConfig, slots: int, weights: Parameters, tokens: jax.Array, mask: jax.Array) -> Entries:
    """An empty cache with the keys and values of the encoder's output."""
    hidden = EncoderDecoder(config).bind({"params": as_parameters(weights)["backbone"]}).encode(tokens, mask)
    # A step of the decoder, of which XLA keeps only the products that are returned.
    empty, cursor = empty_cache(config, len(tokens), slots), _in_order(len(tokens), 1, slots, 0)
    _, entries = _read(config, weights, empty, tokens[:, :1], cursor, Memory(hidden, mask))
    return {"decoder": {layer: entries["decoder"][layer] | own for layer, own in empty["decoder"].items()}}


@partial(jax.jit, static_argnums=(0, 1), donate_argnames="entries")
@jax.default_matmul_precision("highest")
def _read_chunk(
    config: ModelConfig, slots: int, weights: Parameters, entries: Entries, tokens: jax.Array, start: int
) -> Entries:
    return _read(config, weights, entries, tokens, _in_order(len(tokens), tokens.shape[1], slots, start), None)[1]


def _in_order(batch: int, length: int, slots: int, start: int) -> Cursor:
    """For tokens whose slots are their positions."""
    visible = jnp.arange(slots) <= start + jnp.arange(length)[:, None]
    return Cursor(jnp.asarray(start), jnp.tile(jnp.arange(slots), (batch, 1)), jnp.tile(visible, (batch, 1, 1)))


def _read(
    config: ModelConfig, weights: Parameters, entries: Entries, tokens: jax.Array, cursor: Cursor, memory: Memory | None
) -> tuple[Any, Entries]:
    backbone = Decoder(config) if config.architecture == "decoder" else EncoderDecoder(config)
    variables = {"params": as_parameters(weights)["backbone"], "cache": entries}
    hidden, changed = backbone.apply(variables, tokens, cursor, memory, method=read_on, mutable="cache")
    return hidden, changed["cache"]
