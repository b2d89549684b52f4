"""Moves weights between a parameter tree and Transformers' named tensors, both ways by the same table.

A table's row pairs a module of ours, such as "backbone/encoder/blocks/attention/query", with theirs. It covers the
module's weight and bias; a row for a single parameter names the whole tensor. In their name, `{layer}` counts along
our leading axis of layers from 0, and `{later_layer}` from 1. Rows with one name are fused, in the table's order.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from isoflop.errors import UserError
from isoflop.hub.family import Table
from isoflop.models.stack import Parameters

ALIGNMENT = 64  # bytes

Tensors = dict[str, np.ndarray]


@dataclass(frozen=True)
class Place:
    """Where a tensor, or a part of a fused one, lies in our tree."""

    path: str
    layer: int | None

    def view(self, leaves: Mapping[str, np.ndarray]) -> np.ndarray:
        """That part of the tree, laid out as in PyTorch."""
        values = leaves[self.path] if self.layer is None else leaves[self.path][self.layer]
        return values.T if self.path.endswith("/kernel") else values


def places(table: Table, tree: Parameters) -> dict[str, list[Place]]:
    """Each tensor's name and parts. The tree may hold shapes in place of arrays."""
    leaves = flatten_dict(tree, sep="/")
    names = {}
    for ours, theirs in table.items():
        names[ours] = theirs
        names |= {f"{ours}/{leaf}": f"{theirs}.weight" for leaf in ("kernel", "scale")}
        names[f"{ours}/bias"] = f"{theirs}.bias"
    if strays := [path for path in leaves if path not in names]:
        raise UserError(f"Transformers has no place for the parameters {listed(strays)}.")
    found = defaultdict(list)
    for path, name in names.items():
        if path in leaves and "{" in name:
            for layer in range(leaves[path].shape[0]):
                found[name.format(layer=layer, later_layer=layer + 1)].append(Place(path, layer))
        elif path in leaves:
            found[name].append(Place(path, None))
    return dict(found)


def to_tensors(table: Table, tree: Parameters) -> Tensors:
    leaves = {path: np.asarray(leaf, np.float32) for path, leaf in flatten_dict(tree, sep="/").items()}
    return {
        name: np.ascontiguousarray(np.concatenate([part.view(leaves) for part in parts]))
        for name, parts in places(table, tree).items()
    }


def from_tensors(table: Table, shapes: Parameters, tensors: Tensors) -> Parameters:
    """A float32 tree of the given shapes. The tensors that it is made of are removed from `tensors`."""
    wanted = places(table, shapes)
    if missing := [name for name in wanted if name not in tensors]:
        raise UserError(f"its weights lack {listed(missing)}. Check that its files are whole and belong together.")
    leaves = {path: _empty(path, leaf.shape) for path, leaf in flatten_dict(shapes, sep="/").items()}
    for name, parts in wanted.items():
        tensor, views = tensors.pop(name), [part.view(leaves) for part in parts]
        shape = (len(views) * len(views[0]), *views[0].shape[1:])
        if tensor.shape != shape:
            raise UserError(f"{name} has the shape {tensor.shape}, where config.json calls for {shape}.")
        if "float" not in tensor.dtype.name:
            raise UserError(f"{name} holds {tensor.dtype.name}, and isoflop does not read quantised weights.")
        for view, values in zip(views, np.split(tensor, len(views)), strict=True):
            view[...] = values
    return unflatten_dict(leaves, sep="/")


def _empty(path: str, shape: tuple[int, ...]) -> np.ndarray:
    """Laid out as in PyTorch, as decoding and prediction read it, and aligned so that a CPU device needs no copy."""
    size = math.prod(shape)
    spare = np.empty(size + ALIGNMENT // 4, np.float32)
    values = spare[-spare.ctypes.data % ALIGNMENT // 4 :][:size]
    return values.reshape(*shape[:-2], *shape[:-3:-1]).mT if path.endswith("/kernel") else values.reshape(shape)


def listed(names: list[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
