"""A model's weights on the device, laid out for steps of few rows, whose time goes into reading them."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np

from isoflop.models.stack import Parameters
from isoflop.pretrained import Model

FEW_ROWS = 128

# For each model and type of matrix: the arrays that were placed, and the result.
_placed: WeakKeyDictionary[Model, dict[str, tuple[list[Any], Parameters]]] = WeakKeyDictionary()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Matrix:
    """Stands for a matrix [inputs, outputs] in `rows @ matrix`, and is stored the other way round.

    XLA's CPU products repack their right operand on every call. With the weights on the left, it is the few rows that
    are repacked, and the product takes half the time.
    """

    stored: jax.Array  # [outputs, inputs]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape[::-1]

    def astype(self, dtype: Any) -> "Matrix":
        return Matrix(self.stored.astype(dtype))

    def __rmatmul__(self, rows: jax.Array) -> jax.Array:
        if len(rows) == 1:
            return jnp.matmul(self.stored, rows[0], preferred_element_type=jnp.float32)[None]
        if len(rows) > FEW_ROWS:
            return jnp.matmul(rows, self.stored.T, preferred_element_type=jnp.float32)
        # Without the barriers, XLA would fold the transposes back into the product.
        product = jnp.matmul(self.stored, jax.lax.optimization_barrier(rows.T), preferred_element_type=jnp.float32)
        return jax.lax.optimization_barrier(product).T


@dataclass(frozen=True)
class Table:
    """Stands for the word table where it is the output matrix."""

    T: Matrix


def place(model: Model, dtype: str) -> Parameters:
    """Copies the weights to the device, once for as long as the model lives and keeps its arrays.

    Each layer's matrix is an array of its own, since a slice of a stacked one would be copied at every step.
    """

    def lay_out(path: jax.tree_util.KeyPath, leaf: Any) -> Any:
        def put(values: np.ndarray) -> jax.Array:
            return jax.device_put(values.T).astype(dtype) if _is_matrix(path) else jax.device_put(values)

        leaf = np.asarray(leaf)
        return tuple(map(put, leaf)) if leaf.ndim == 3 else put(leaf)

    used = {key: model.parameters.get(key, {}) for key in ("backbone", "vocabulary_head")}
    known, leaves = _placed.setdefault(model, {}), jax.tree.leaves(used)
    if dtype not in known or list(map(id, known[dtype][0])) != list(map(id, leaves)):
        weights = jax.tree.map_with_path(lay_out, used)
        if model.config.tied_output:
            weights["output"] = weights["backbone"]["embeddings"]["words"].astype(dtype)
        known[dtype] = leaves, weights
    return known[dtype][1]


def as_parameters(weights: Parameters) -> Parameters:
    """What `place` gave, in the shapes that the modules expect. For use inside a compiled function."""
    parameters = jax.tree.map_with_path(lambda path, leaf: Matrix(leaf) if _is_matrix(path) else leaf, weights)
    return parameters | {"output": Table(Matrix(weights["output"])) if "output" in weights else None}


def _is_matrix(path: jax.tree_util.KeyPath) -> bool:
    return jax.tree_util.DictKey("kernel") in path
