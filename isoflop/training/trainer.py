"""The step on its devices, laid out to fit them."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from isoflop.data.special_tokens import SpecialTokens
from isoflop.errors import UserError
from isoflop.models.config import ModelConfig
from isoflop.models.stack import Parameters
from isoflop.objectives.base import Batch, Objective
from isoflop.training.devices import Execution, choose_devices, choose_kernels, is_light, largest_divisor
from isoflop.training.heap import make_room
from isoflop.training.layout import Layout, fitted
from isoflop.training.optimizers import OptimizerConfig, Schedule
from isoflop.training.programs import Programs
from isoflop.training.step import Clock, Learner, Ratios, State

# On a CPU, a light model runs in passes whose activations (tokens x width) stay in the cache.
LIGHT_PASS_SIZE, HEAVY_PASS_TOKENS = 2**17, 2048
LARGE_SCRATCH = 2**26  # bytes

Given = Callable[[Parameters], Parameters]  # from the shapes of all parameters to the top-level parts that are known


class Trainer:
    """The compiled step on its devices. It takes batches as NumPy arrays: whole, or only this host's `rows`."""

    def __init__(
        self,
        model: ModelConfig,
        objective: Objective,
        optimizer: OptimizerConfig,
        special: SpecialTokens,
        batch: int,
        length: int,
        execution: Execution,
        devices: tuple[jax.Device, ...] | None = None,
    ) -> None:
        self.devices = devices or choose_devices(model, batch, execution)
        self.kernels = choose_kernels(model, self.devices[0], execution)
        # The rate reaches the step through its clock, and must not tell programs apart.
        optimizer = replace(optimizer, learning_rate=1.0, schedule=Schedule())
        self.learner = Learner(replace(model, kernels=self.kernels), objective, optimizer, special)
        self._batch, self._length, self._execution = batch, length, execution

    @cached_property
    def layout(self) -> Layout:
        # The limit is JAX's share of the device, which is the same on every host. A CPU states none.
        execution, layout = self._execution, self._widest(self._length)
        stated = next(device for device in self.devices if device.process_index == jax.process_index()).memory_stats()
        limit = execution.memory * 1e9 if execution.memory else (stated or {}).get("bytes_limit")
        return fitted(layout, limit, execution.fsdp is None, execution.micro_batch is None) if limit else layout

    def _widest(self, length: int) -> Layout:
        """The layout if memory is no object."""
        execution, model, rows = self._execution, self.learner.model, self._batch // len(self.devices)
        largest = execution.micro_batch or rows
        if not execution.micro_batch and self.kernels.backend == "cpu":
            tokens = LIGHT_PASS_SIZE // model.width if is_light(model) else HEAVY_PASS_TOKENS
            largest = largest_divisor(rows, tokens // length)
        return Layout(self.learner, self.devices, self._batch, self._length, execution.fsdp or 1, min(largest, rows))

    @cached_property
    def rows(self) -> np.ndarray:
        return self._programs.own_rows(self._batch)

    def initial_state(
        self, seed: int, start: Callable[[Parameters], Parameters] = dict, given: Given = lambda _: {}
    ) -> State:
        """The parts that are `given` and random others, which `start` may then change, and a fresh optimiser."""
        batch = self.layout.placeholder  # of one shape, whatever the run's first batch is
        shapes = self._programs.parameter_shapes(batch)
        known = given(shapes)
        drawn = self._programs.initial_parameters(seed, batch, [name for name in shapes if name not in known])
        return self._programs.initial_state(self.place(start(known | drawn)))

    def abstract_state(self, batch: Batch) -> State:
        return self._programs.abstract_state(batch)

    def place(self, tree: Any) -> Any:
        return self._programs.place(tree)

    def step(self, state: State, batch: Batch, clock: Clock) -> tuple[State, Ratios]:
        """Uses up `state`, and may return before the device is done."""
        programs, length = self._programs, batch["tokens"].shape[1]
        if length < self._length and self.kernels.backend == "cpu" and not self._execution.memory:
            programs = self._widest(length).programs  # a short batch needs fewer passes
        arguments = (state, self._own(batch), clock)
        if self.kernels.backend != "cpu" or (scratch := programs.scratch_bytes(*arguments)) < LARGE_SCRATCH:
            return programs.step(*arguments)
        # A CPU allocates a step's activations when it is queued, and a large step leaves no core for the host anyway.
        make_room(scratch, len(self.devices) // jax.process_count())
        return jax.block_until_ready(programs.step(*arguments))

    def evaluate(self, parameters: Parameters, batch: Batch, clock: Clock) -> tuple[Ratios, Any]:
        """Metrics and predictions of the whole batch."""
        return self._programs.evaluate(parameters, self._own(batch), clock)

    def describe(self) -> dict[str, Any]:
        return {
            "devices": [device.device_kind for device in self.devices],
            "hosts": jax.process_count(),
            "precision": self.kernels.dtype,
            "fsdp": self.layout.fsdp,
            "micro_batch": self.layout.micro_batch,
        }

    @contextmanager
    def explaining_memory(self) -> Iterator[None]:
        """Turns a device that has run out of memory into the settings which would help."""
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if not re.search("out of memory", str(error), re.IGNORECASE):
                raise
            # A TPU fails while compiling, which may be before the layout is known.
            layout = vars(self).get("layout") or self._widest(self._length)
            cures = {
                f"micro_batch={largest_divisor(layout.micro_batch, layout.micro_batch // 2)}": layout.micro_batch > 1,
                "remat=true": not self.kernels.remat,
                f"fsdp={len(self.devices)}": layout.fsdp < len(self.devices),
            }
            settings = " or ".join(cure for cure, helps in cures.items() if helps)
            cure = f"Run again with {settings}, which changes only rounding" if settings else "Use more devices"
            raise UserError(f"A device ran out of memory. {cure}, or choose a shorter length.") from error

    @cached_property
    def _programs(self) -> Programs:
        return self.layout.programs

    def _own(self, batch: Batch) -> Batch:
        whole = len(self.rows) < self._batch == len(batch["tokens"])
        return {name: array[self.rows] for name, array in batch.items()} if whole else batch
