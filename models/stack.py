"""Blocks run one after another. Their weights are stacked: each has a leading axis of layers."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from isoflop.models.attention import Layout
from isoflop.models.block import Block, Memory
from isoflop.models.cache import Cursor
from isoflop.models.config import ModelConfig
from isoflop.models.kernels import Visibility
from isoflop.models.layers import Dense, Norm, gather
from isoflop.models.noise import Noise, dropout, fold
from isoflop.models.positions import RelativeBias, rotary_table

Parameters = dict[str, Any]


def unstack_matrices(parameters: Parameters) -> Parameters:
    """Each stacked matrix as a tuple of layers. An unrolled stack takes either, and copies only the stacked kind."""

    def unstack(path: jax.tree_util.KeyPath, leaf: jax.Array) -> Any:
        return jnp.unstack(leaf) if leaf.ndim == 3 and jax.tree_util.DictKey("blocks") in path else leaf

    return jax.tree.map_with_path(unstack, parameters)


@partial(jax.jit, static_argnums=(0, 1))
def _apply_block(config: ModelConfig, mutable: bool | str, variables: Parameters, *arguments: Any) -> Any:
    """Under `jit`, unrolled layers are traced, differentiated and lowered once. XLA inlines the calls."""
    return Block(config, parent=None).apply(variables, *arguments, mutable=mutable)


class Stack(nn.Module):
    config: ModelConfig
    layers: int
    causal: bool = False

    @nn.compact
    def __call__(
        self,
        embedded: jax.Array,  # [batch, length, embedding width]
        mask: jax.Array,  # bool [batch, length], false on padding
        noise: Noise | None = None,  # None turns dropout off
        at: jax.Array | None = None,  # [batch, chosen]
        memory: Memory | None = None,
        cursor: Cursor | None = None,  # reads on from the cache, whose slots `mask` then covers
    ) -> jax.Array:
        """float32 [batch, length, width], or [batch, chosen, width] for the positions `at`."""
        config, length = self.config, embedded.shape[1]
        hidden = embedded
        if hidden.shape[-1] != config.width:
            hidden = Dense(config, config.width, name="projection")(hidden).astype(jnp.float32)
        bias = None
        if config.positions == "relative":
            bias = RelativeBias(config, self.causal, name="relative_bias")(length, cursor.distances if cursor else None)
        blocks = self._blocks(hidden, self._layout(0, mask, bias), memory)
        layouts = [self._layout(index, mask, bias, cursor) for index in range(config.global_every)] if cursor else []

        def layer(hidden: jax.Array, weights: Parameters, index: Any, at: jax.Array | None = None) -> jax.Array:
            normed = index == 0 if self._skips_first_norm else None
            layout = layouts[index % len(layouts)] if cursor else self._layout(index, mask, bias)
            arguments = (layout, memory, fold(noise, index), normed, at)
            if cursor is not None:
                variables = {"params": weights, "cache": self.get_variable("cache", str(index))}
                hidden, changed = _apply_block(config, "cache", variables, hidden, *arguments, cursor.own_positions)
                self.put_variable("cache", str(index), changed["cache"])
                return hidden

            def run(weights: Parameters, hidden: jax.Array) -> Any:
                return _apply_block(config, False, {"params": weights}, hidden, *arguments)

            return (jax.checkpoint(run, prevent_cse=config.kernels.unroll) if config.kernels.remat else run)(
                weights, hidden
            )

        if config.kernels.unroll or cursor is not None:
            leaves, structure = jax.tree.flatten(blocks, is_leaf=lambda leaf: isinstance(leaf, tuple))
            rows = (leaf if isinstance(leaf, tuple) else jnp.unstack(leaf) for leaf in leaves)
            each = [jax.tree.unflatten(structure, row) for row in zip(*rows, strict=True)]
            for index in range(self.layers - 1):
                hidden = layer(hidden, each[index % len(each)], index)
            last = (each[-1], self.layers - 1)
            hidden = layer(hidden, *last, at) if config.kernels.shortcuts else gather(layer(hidden, *last), at)
        else:
            shared = jax.tree.map(lambda stacked: stacked[0], blocks) if config.shared_block else {}
            hidden, _ = jax.lax.scan(
                lambda hidden, row: (layer(hidden, shared or row[0], row[1]), None),
                hidden,
                ({} if shared else blocks, jnp.arange(self.layers)),
            )
            hidden = gather(hidden, at)

        if config.norm_first:
            hidden = Norm(config, name="final_norm")(hidden)
        if config.extra_dropout:
            positions = jnp.arange(length)[None] if at is None else at
            hidden = dropout(hidden, config.dropout, fold(noise, "final"), positions)
        return hidden

    @property
    def _skips_first_norm(self) -> bool:
        """The embeddings' norm serves the first attention, whose own norm then has no weights."""
        return self.config.norm_first and self.config.embedding_norm and not self.config.shared_block

    def _blocks(self, hidden: jax.Array, layout: Layout, memory: Memory | None) -> Parameters:
        def create() -> Parameters:
            keys = jax.random.split(self.make_rng("params"), 1 if self.config.shared_block else self.layers)
            block = Block(self.config, parent=None)
            blocks = dict(jax.vmap(lambda key: block.init(key, hidden, layout, memory, None)["params"])(keys))
            if self._skips_first_norm:
                norms = blocks.pop("attention_norm")
                if self.layers > 1:
                    blocks["attention_norm"] = jax.tree.map(lambda stacked: stacked[1:], norms)
            return blocks

        blocks = dict(self.variable("params", "blocks", create).value)
        if self._skips_first_norm:
            norms = blocks.get("attention_norm") or jax.tree.map(lambda row: row[:0], blocks["feed_forward_norm"])
            blocks["attention_norm"] = jax.tree.map(lambda stacked: jnp.pad(stacked, ((1, 0), (0, 0))), norms)
        return blocks

    def _layout(
        self, index: jax.Array | int, mask: jax.Array, bias: jax.Array | None, cursor: Cursor | None = None
    ) -> Layout:
        config, length = self.config, mask.shape[1]
        rotary = rotary_table(config, config.rotary_base, length) if config.positions == "rotary" else None
        reach = None
        if config.global_every > 1:
            is_global = index % config.global_every == 0
            reach = jnp.where(is_global, length, config.local_reach)
            if rotary is not None:
                rotary = jnp.where(is_global, rotary, rotary_table(config, config.local_rotary_base, length))
        if cursor is None:
            return Layout(Visibility(mask, self.causal, reach), rotary, bias)
        # As a bias, this also rules out fused attention, which takes the visible keys to be the first ones.
        visible = cursor.visible if reach is None else cursor.visible & (cursor.distances <= reach)
        bias = jnp.where(visible[..., None], 0.0 if bias is None else bias, -1e30)
        return Layout(Visibility(mask), rotary, bias, cursor.slot)
