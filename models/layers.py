"""Small layers that blocks and heads are made of."""

from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp

from isoflop.models.config import ModelConfig
from isoflop.models.kernels import matmul

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    # `jax.nn.gelu` uses erfc, which costs several times as much as erf.
    "gelu": lambda values: values * (0.5 + 0.5 * jax.lax.erf(values * 0.5**0.5)),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
}


def initializer(config: ModelConfig, inputs: int, gain: float = 1.0) -> nn.initializers.Initializer:
    spread = 0.02 if config.initializer == "fixed" else gain * inputs**-0.5
    return nn.initializers.truncated_normal(spread)


def gather(values: jax.Array, positions: jax.Array | None) -> jax.Array:
    """The rows of `values` [batch, length, ...] at `positions` [batch, chosen]; all of them for None."""
    return values if positions is None else jax.vmap(lambda row, chosen: row[chosen])(values, positions)


def parameter(module: nn.Module, name: str, create: nn.initializers.Initializer, *shape: int) -> jax.Array:
    """`module.param`, which would trace `create` at every use only to check the shape."""
    return module.variable("params", name, lambda: create(module.make_rng("params"), shape)).value


class Dense(nn.Module):
    config: ModelConfig
    features: int
    bias: bool | None = None  # None follows the config
    gain: float = 1.0

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        """[..., inputs] -> [..., features]"""
        width = inputs.shape[-1]
        kernel = parameter(self, "kernel", initializer(self.config, width, self.gain), width, self.features)
        outputs = matmul(inputs, kernel, self.config.kernels)
        if self.config.bias if self.bias is None else self.bias:
            outputs += parameter(self, "bias", nn.initializers.zeros, self.features).astype(outputs.dtype)
        return outputs


class Norm(nn.Module):
    """LayerNorm or RMSNorm over the last axis, always in float32."""

    config: ModelConfig

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        values = inputs.astype(jnp.float32)
        if self.config.norm == "layer":
            values -= values.mean(-1, keepdims=True)
        values *= jax.lax.rsqrt(jnp.square(values).mean(-1, keepdims=True) + self.config.norm_epsilon)
        values *= parameter(self, "scale", nn.initializers.ones, inputs.shape[-1])
        if self.config.bias:
            values += parameter(self, "bias", nn.initializers.zeros, inputs.shape[-1])
        return values


def activate(name: str, values: jax.Array) -> jax.Array:
    return ACTIVATIONS[name](values.astype(jnp.float32))
