"""The three backbones: what pre-training hands on to a task."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from isoflop.models.block import Memory
from isoflop.models.cache import Cursor
from isoflop.models.config import ModelConfig
from isoflop.models.layers import Norm, initializer
from isoflop.models.noise import Noise, dropout, fold
from isoflop.models.packing import is_packed, own_positions
from isoflop.models.stack import Stack


def _anchored(create: nn.initializers.Initializer) -> nn.initializers.Initializer:
    """Starts all rows near one vector.

    Without biases, rotary attention can attend by position alone only through what all tokens have in common. A small
    model that must first learn such a part spends much of its budget at the loss of word frequencies.
    """

    def anchored(key: jax.Array, shape: Any, dtype: Any = jnp.float32) -> jax.Array:
        rows = create(key, (shape[0] + 1, shape[1]), dtype)
        return rows[0] + rows[1:] / 2

    return anchored  # type: ignore[return-value]


class Embeddings(nn.Module):
    config: ModelConfig

    def setup(self) -> None:
        config, width = self.config, self.config.table_width
        # Tables whose logits are scaled down start that much larger, as T5's does.
        gain = width**0.5 if config.scale_output or not config.tied_output else 1.0
        create = initializer(config, width, gain)
        anchored = config.positions == "rotary" and config.initializer == "fan_in"
        self.words = self.param("words", _anchored(create) if anchored else create, (config.vocabulary_size, width))
        if config.positions == "learned":
            self.positions = self.param("positions", create, (config.position_offset + config.max_length, width))
        if config.segments:
            self.segments = self.param("segments", create, (config.segments, width))
        if config.embedding_norm:
            self.norm = Norm(config)

    def __call__(
        self, tokens: jax.Array, segments: jax.Array | None, noise: Noise | None, positions: jax.Array | None = None
    ) -> jax.Array:
        """[batch, length] -> [batch, length, embedding width]"""
        config, length = self.config, tokens.shape[1]
        embedded = jnp.take(self.words, tokens, axis=0, mode="clip")
        if config.positions == "learned":
            table = self.positions[config.position_offset :]
            embedded += table[:length] if positions is None else jnp.take(table, positions, axis=0, mode="clip")
        if config.segments:
            # Not a gather, whose gradient is a slow scatter. A model with one segment uses it for both texts.
            chosen = self.segments[0]
            for index in range(1, 0 if segments is None else config.segments):
                chosen = jnp.where(segments[..., None] >= index, self.segments[index], chosen)  # type: ignore[index]
            embedded += chosen
        if config.embedding_norm:
            embedded = self.norm(embedded)
        return dropout(embedded, config.dropout, fold(noise, "embeddings"), jnp.arange(length)[None])


class Encoder(nn.Module):
    """Every position sees every other."""

    config: ModelConfig

    def setup(self) -> None:
        self.embeddings = Embeddings(self.config)
        self.encoder = Stack(self.config, self.config.layers)

    def __call__(
        self,
        tokens: jax.Array,  # int [batch, length]
        mask: jax.Array,  # bool [batch, length], false on padding; or packed (see packing.py)
        segments: jax.Array | None = None,  # int [batch, length]
        noise: Noise | None = None,  # None turns dropout off
        at: jax.Array | None = None,  # int [batch, chosen]
    ) -> jax.Array:
        """float32 [batch, length, width], or [batch, chosen, width] for the positions `at`."""
        embedded = self.embeddings(tokens, segments, noise, own_positions(mask) if is_packed(mask) else None)
        return self.encoder(embedded, mask, noise, at)


class Decoder(nn.Module):
    """Every position sees itself and those before it."""

    config: ModelConfig

    def setup(self) -> None:
        self.embeddings = Embeddings(self.config)
        self.decoder = Stack(self.config, self.config.layers, causal=True)

    def __call__(self, tokens: jax.Array, mask: jax.Array, noise: Noise | None = None) -> jax.Array:
        """[batch, length] -> float32 [batch, length, width]"""
        return self.decoder(self.embeddings(tokens, None, noise), mask, noise)


class EncoderDecoder(nn.Module):
    """A decoder that also attends to an encoder's output. They share one word table."""

    config: ModelConfig

    def setup(self) -> None:
        self.embeddings = Embeddings(self.config)
        self.encoder = Stack(self.config, self.config.layers)
        self.decoder = Stack(self.config, self.config.decoder_layers or self.config.layers, causal=True)

    def encode(self, tokens: jax.Array, mask: jax.Array, noise: Noise | None = None) -> jax.Array:
        """[batch, length] -> float32 [batch, length, width]"""
        noise = fold(noise, "encoder")
        return self.encoder(self.embeddings(tokens, None, noise), mask, noise)

    def __call__(
        self,
        tokens: jax.Array,  # int [batch, length]
        mask: jax.Array,  # bool [batch, length]
        decoder_tokens: jax.Array,  # int [batch, target length], padded on the right
        noise: Noise | None = None,
    ) -> jax.Array:
        """float32 [batch, target length, width]"""
        memory = Memory(self.encode(tokens, mask, noise), mask)
        noise = fold(noise, "decoder")
        embedded = self.embeddings(decoder_tokens, None, noise)
        return self.decoder(embedded, jnp.ones(decoder_tokens.shape, bool), noise, memory=memory)


def read_on(backbone: Decoder | EncoderDecoder, tokens: jax.Array, cursor: Cursor, memory: Memory | None) -> jax.Array:
    """The decoder's output [batch, queries, width] for `tokens` [batch, queries], which it adds to its cache."""
    embedded = backbone.embeddings(tokens, None, None, cursor.own_positions)
    return backbone.decoder(embedded, jnp.ones(cursor.positions.shape, bool), memory=memory, cursor=cursor)
