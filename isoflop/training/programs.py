"""The step's compiled programs: `pmap` for one host with a whole model on each device, or `jit` over a mesh."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import jax
import numpy as np

from isoflop.models.kernels import MESH_AXES
from isoflop.models.stack import Parameters
from isoflop.objectives.base import Batch
from isoflop.training.step import Clock, Learner, Ratios, State


class Programs:
    """Rows are split over all devices of a data x FSDP mesh, and each weight over `fsdp` of them."""

    def __init__(self, learner: Learner, devices: tuple[jax.Device, ...], fsdp: int) -> None:
        self.learner, self.mesh = learner, jax.sharding.Mesh(np.array(devices).reshape(-1, fsdp), MESH_AXES)
        self._whole, self._by_row = (
            jax.NamedSharding(self.mesh, jax.P()),
            jax.NamedSharding(self.mesh, jax.P(MESH_AXES)),
        )
        # Looped layers compile faster, and the other programs run too seldom to gain from unrolling.
        kernels = replace(learner.model.kernels, unroll=False)
        self._looped = replace(learner, model=replace(learner.model, kernels=kernels))
        self._scratch: dict[tuple, int] = {}

    def sharding(self, path: jax.tree_util.KeyPath, leaf: Any) -> jax.NamedSharding:
        """Splits the longest axis that divides, but never that of layers: each is gathered alone, when it runs."""
        count, first = self.mesh.shape["fsdp"], int(jax.tree_util.DictKey("blocks") in path)
        axes = [axis for axis in range(first, leaf.ndim) if leaf.shape[axis] % count == 0]
        if count == 1 or not axes or leaf.ndim - first < 2:
            return self._whole
        return jax.NamedSharding(self.mesh, jax.P(*[None] * max(axes, key=leaf.shape.__getitem__), "fsdp"))

    def place(self, tree: Any) -> Any:
        """Each host copies only its own devices' parts."""

        def place(path: jax.tree_util.KeyPath, leaf: Any) -> jax.Array:
            if isinstance(leaf, jax.Array) and leaf.sharding.device_set == self._whole.device_set:
                return jax.device_put(leaf, self.sharding(path, leaf))
            # A copy, since a CPU device would share the caller's memory, and the step overwrites its state.
            return jax.make_array_from_callback(
                leaf.shape, self.sharding(path, leaf), lambda part: np.array(leaf[part])
            )

        return jax.tree.map_with_path(place, tree)

    def initial_parameters(self, seed: int, batch: Batch, parts: Iterable[str]) -> Parameters:
        """Only these top-level `parts` are drawn."""
        return self._initial_parameters(np.uint32(seed), batch, tuple(parts))

    def parameter_shapes(self, batch: Batch) -> Parameters:
        return self._all_parameters.eval_shape(np.uint32(0), batch)

    @cached_property
    def initial_state(self) -> Callable[[Parameters], State]:
        return jax.jit(lambda parameters: self._sharded(self.learner.initial_state(parameters)), donate_argnums=0)

    def abstract_state(self, batch: Batch) -> State:
        """The state's shapes and shardings, with nothing allocated."""
        state = jax.eval_shape(self.learner.initial_state, self.parameter_shapes(batch))
        return jax.tree.map_with_path(lambda path, leaf: leaf.update(sharding=self.sharding(path, leaf)), state)

    def own_rows(self, rows: int) -> np.ndarray:
        """Those of a batch's rows that this host's devices get."""
        parts = self._by_row.addressable_devices_indices_map((rows,)).values()
        return np.unique(np.concatenate([np.arange(rows)[part] for part in parts]))

    def step(self, state: State, batch: Batch, clock: Clock) -> tuple[State, Ratios]:
        """`batch` holds this host's rows."""
        with self._context():
            return self._train(state, self._feed(batch), _typed(clock))

    def scratch_bytes(self, state: State, batch: Batch, clock: Clock) -> int:
        """What `step` allocates on each device for its activations and gradients. It then has nothing to compile."""
        shapes = tuple(array.shape for array in jax.tree.leaves(batch))
        if shapes not in self._scratch:
            with self._context():
                compiled = self._train.lower(state, self._feed(batch), _typed(clock)).compile()
            self._scratch[shapes] = compiled.memory_analysis().temp_size_in_bytes
        return self._scratch[shapes]

    def evaluate(self, parameters: Parameters, batch: Batch, clock: Clock) -> tuple[Ratios, Any]:
        with self._context():
            return jax.device_get(self._evaluate(parameters, self._feed(batch), _typed(clock)))

    def lower(self, batch: Batch) -> jax.stages.Lowered:
        """The training step for a whole batch of these shapes, ready to be compiled. Nothing is allocated."""
        state = self.abstract_state(batch)
        with self._context():
            return self._train.lower(state, self._abstract(batch), _typed(Clock(0, 0, 0)))

    @cached_property
    def _all_parameters(self) -> Any:
        return jax.jit(self._looped.initial_parameters)

    @cached_property
    def _initial_parameters(self) -> Callable:
        def draw(seed: jax.Array, batch: Batch, parts: tuple[str, ...]) -> Parameters:
            parameters = self._all_parameters(seed, batch)
            return self._sharded({name: parameters[name] for name in parts})

        return jax.jit(draw, static_argnums=2)

    @cached_property
    def _train(self) -> Any:
        def train(state: State, batch: Batch, clock: Clock) -> tuple[State, Ratios]:
            state, ratios = self.learner.train(state, batch, clock)
            return self._sharded(state), jax.lax.with_sharding_constraint(ratios, self._whole)

        return jax.jit(train, in_shardings=(None, self._by_row, None), donate_argnums=0)

    @cached_property
    def _evaluate(self) -> Callable:
        return jax.jit(self._looped.evaluate, in_shardings=(None, self._by_row, None), out_shardings=self._whole)

    def _sharded(self, tree: Any) -> Any:
        return jax.lax.with_sharding_constraint(tree, jax.tree.map_with_path(self.sharding, tree))

    def _feed(self, batch: Batch) -> Batch:
        alone = self._by_row.is_fully_addressable  # and then `jit` places the rows itself, which is quicker
        return batch if alone else jax.make_array_from_process_local_data(self._by_row, batch)

    def _abstract(self, batch: Batch) -> Batch:
        return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=self._by_row), batch)

    @contextmanager
    def _context(self) -> Iterator[None]:
        with jax.set_mesh(self.mesh):
            yield


class MappedPrograms(Programs):
    """Each device runs the step on its own rows, and they add up their gradients once a step."""

    def __init__(self, learner: Learner, devices: tuple[jax.Device, ...], fsdp: int) -> None:
        super().__init__(learner, devices, fsdp)
        # As `pmap` returns its state. With another mesh, the second step would be traced again.
        self._whole = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), (learner.axis,)), jax.P())

    def evaluate(self, parameters: Parameters, batch: Batch, clock: Clock) -> tuple[Ratios, Any]:
        ratios, predictions = super().evaluate(parameters, batch, clock)
        return ratios, jax.tree.map(np.concatenate, predictions)

    @cached_property
    def _train(self) -> Any:
        return self._mapped(self.learner.train, out_axes=None, donate_argnums=0)

    @cached_property
    def _evaluate(self) -> Callable:
        return self._mapped(self._looped.evaluate, out_axes=(None, 0))

    def _mapped(self, function: Callable, **settings: Any) -> Callable:
        devices = list(self.mesh.devices.flat)
        return jax.pmap(function, self.learner.axis, in_axes=(None, 0, None), devices=devices, **settings)

    def _feed(self, batch: Batch) -> Batch:
        return jax.tree.map(lambda array: array.reshape(self.mesh.size, -1, *array.shape[1:]), batch)

    _abstract = _feed

    @contextmanager
    def _context(self) -> Iterator[None]:
        yield


@lru_cache(maxsize=64)
def programs(learner: Learner, devices: tuple[jax.Device, ...], fsdp: int) -> Programs:
    """Cached, so that runs which differ in seed, rate or budget share their programs.

    The learner's micro-batch is in rows per device.
    """
    if len(devices) > 1 and fsdp == 1 and len({device.process_index for device in devices}) == 1:
        return MappedPrograms(replace(learner, axis="data"), devices, fsdp)
    return Programs(
        replace(learner, micro_batch=learner.micro_batch and learner.micro_batch * len(devices)), devices, fsdp
    )


def device_bytes(tree: Any) -> int:
    """What one device holds of these arrays."""
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)


def _typed(clock: Clock) -> Clock:
    return Clock(np.uint32(clock.seed), np.uint32(clock.step), np.float32(clock.learning_rate))
