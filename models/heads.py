"""What sits on a backbone. Every head returns float32 logits."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from isoflop.models.config import ModelConfig
from isoflop.models.kernels import matmul
from isoflop.models.layers import Dense, Norm, activate
from isoflop.models.noise import Noise, dropout, fold
from isoflop.models.packing import is_packed, members


class Transform(nn.Module):
    config: ModelConfig
    features: int

    @nn.compact
    def __call__(self, hidden: jax.Array) -> jax.Array:
        hidden = Dense(self.config, self.features, name="dense")(hidden)
        return Norm(self.config, name="norm")(activate(self.config.activation, hidden))


class VocabularyHead(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, hidden: jax.Array, words: jax.Array) -> jax.Array:
        """[..., width] -> [..., vocabulary], with `words` [vocabulary, embedding width] as the tied output matrix."""
        config = self.config
        if config.architecture == "encoder":
            hidden = Transform(config, words.shape[1], name="transform")(hidden)
        if config.scale_output:
            hidden *= config.width**-0.5
        if config.tied_output:
            logits = matmul(hidden, words.T, config.kernels, transposed=True)
        else:
            logits = Dense(config, config.vocabulary_size, bias=False, name="output")(hidden)
        logits = logits.astype(jnp.float32)
        if config.architecture == "encoder":
            logits += self.param("bias", nn.initializers.zeros, config.vocabulary_size)
        return logits


class DiscriminatorHead(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, hidden: jax.Array) -> jax.Array:
        """[..., width] -> [...]: above 0 says that the token was replaced."""
        hidden = activate(self.config.activation, Dense(self.config, self.config.width, name="dense")(hidden))
        return Dense(self.config, 1, bias=True, name="output")(hidden)[..., 0].astype(jnp.float32)


class Pooler(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, hidden: jax.Array, mask: jax.Array) -> jax.Array:
        """[batch, length, width] -> [batch, texts, width]. The first tokens of packed texts must lead their row."""
        config, texts = self.config, members(mask)
        if config.pooling == "mean":
            # A product would count in a step's price, but only prediction packs its rows.
            sums = texts @ hidden if is_packed(mask) else hidden.sum(1, keepdims=True, where=mask[..., None])
            pooled = sums / texts.sum(2, keepdims=True).clip(1)
        else:
            pooled = hidden[:, : texts.shape[1]]
        if config.pooler == "transform":
            return Transform(config, config.width, name="transform")(pooled)
        return activate(config.pooler, Dense(config, config.width, name="dense")(pooled))


class LabelHead(nn.Module):
    config: ModelConfig
    labels: int
    bias: bool = True

    @nn.compact
    def __call__(self, hidden: jax.Array, noise: Noise | None = None) -> jax.Array:
        """[batch, length, width] -> [batch, length, labels]"""
        hidden = dropout(hidden, self.config.dropout, fold(noise, "labels"), jnp.arange(hidden.shape[1])[None])
        return Dense(self.config, self.labels, self.bias, gain=0.1, name="output")(hidden).astype(jnp.float32)
