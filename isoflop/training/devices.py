"""Puts the step on this machine's devices, and chooses how it is computed there."""

import ctypes
import os
import platform
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
from jax._src.xla_bridge import backends_are_initialized

from isoflop.data.special_tokens import SpecialTokens
from isoflop.errors import UserError
from isoflop.files import user_cache
from isoflop.models.config import Kernels, ModelConfig
from isoflop.models.stack import Parameters
from isoflop.objectives.base import Batch, Objective
from isoflop.runs.dashboards import require_installed
from isoflop.settings import keys, override, require, require_positive
from isoflop.training.hosts import join
from isoflop.training.layout import Layout, fitted
from isoflop.training.optimizers import OptimizerConfig, Schedule
from isoflop.training.programs import Programs
from isoflop.training.step import Clock, Learner, Ratios, State

# On a CPU, a narrow model runs one device per core, in passes whose activations (tokens x width) stay in the cache.
NARROW_WIDTH, NARROW_PASS_SIZE = 384, 2**17
# A wide one's products fill every core anyway, and each further device or pass would cost a sweep over its weights.
WIDE_PASS_TOKENS = 2048
# Past these sizes a CPU loops over the layers, so that compiling takes no longer for a deeper model.
UNROLLED_LAYERS, UNROLLED_WIDTH = 32, 1024


@dataclass(frozen=True)
class Execution:
    """Settings that change a result by rounding at most. They are not part of a run's identity."""

    precision: Literal["auto", "float32", "bf16"] = "auto"  # auto is bf16 where the hardware has such products
    devices: int | None = None  # None is all of them
    micro_batch: int | None = None  # rows per device in one pass; gradients are accumulated over the passes
    fsdp: int | None = None  # devices that share one copy of the state; None is as few as memory allows
    remat: bool = False  # computes each block again in the backward pass, in place of keeping its activations
    memory: float | None = None  # GB that a device may use; None asks the device
    unroll: bool | None = None  # None unrolls the layers on a CPU
    distributed: bool | None = None  # true finds the other hosts of a TPU pod; None finds only those of an `srun`
    hosts: int | None = None  # with `host` and `coordinator`, joins hosts by hand
    host: int | None = None
    coordinator: str | None = None  # ADDRESS:PORT of host 0
    deterministic: bool = False  # bit-identical results on a GPU too, at some cost in speed
    log_every: int = 20  # steps
    validations: int = 10  # per pre-training run
    validation_batches: int = 8
    checkpoint_minutes: float = 10.0
    tensorboard: bool = False  # also writes the metrics to the run's folder `tensorboard`
    wandb: str | None = None  # the Weights & Biases project to send the metrics to
    profile: int | None = None  # captures a JAX profile of so many steps, in the run's folder `profile`

    def __post_init__(self) -> None:
        require_positive(self, "devices", "micro_batch", "log_every", "validations", "validation_batches", "profile")
        require_positive(self, "fsdp", "memory", "hosts")
        require_installed(self.tensorboard, self.wandb)


def split_execution(overrides: Mapping[str, Any]) -> tuple[Execution, dict[str, Any]]:
    """The execution that `overrides` ask for, and the others of them. Call it before anything starts JAX."""
    own = keys(Execution())
    execution = override(Execution(), {key: value for key, value in overrides.items() if key in own})
    set_up(execution.deterministic)
    join(execution.distributed, execution.hosts, execution.host, execution.coordinator)
    return execution, {key: value for key, value in overrides.items() if key not in own}


def set_up(deterministic: bool = False) -> int | None:
    """Configures JAX for this process. Returns the number of CPU devices if it was isoflop that chose it."""
    flag, flags = "--xla_gpu_deterministic_ops=true", os.environ.get("XLA_FLAGS", "")
    if deterministic and flag not in flags:
        require(
            not backends_are_initialized() or jax.default_backend() != "gpu",
            f"deterministic=true comes too late, as JAX has started. Run again with XLA_FLAGS={flag}.",
        )
        os.environ["XLA_FLAGS"] = f"{flags} {flag}"
    return _set_up_once()


@cache
def _set_up_once() -> int | None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(user_cache() / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    if platform.libc_ver()[0] == "glibc":
        # Otherwise malloc returns each step's large buffers to the system, and the next step pays for fresh pages.
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)
    if jax.config.values["jax_num_cpu_devices"] > 0 or "host_platform_device_count" in os.environ.get("XLA_FLAGS", ""):
        return None
    # Cores that each run their own rows wait for each other once a step, and not once an operation.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        jax.config.update("jax_num_cpu_devices", min(cores, 4))
    except RuntimeError:  # the caller has started JAX already
        return None
    return min(cores, 4)


def choose_devices(
    model: ModelConfig, batch: int, execution: Execution, among: list[jax.Device] | None = None
) -> tuple[jax.Device, ...]:
    cores = set_up(execution.deterministic)
    devices, alone = among or jax.devices(), jax.process_count() == 1
    require(
        alone or execution.devices in (None, len(devices)),
        f"Several hosts train on all their {len(devices)} devices. Leave out devices={execution.devices}.",
    )
    count = execution.devices or len(devices)
    if cores and alone and devices[0].platform == "cpu" and not (execution.devices or execution.fsdp):
        count = _largest_divisor(batch, cores) if model.width <= NARROW_WIDTH else 1
    require(
        batch % count == 0,
        f"A batch of {batch} does not divide over {count} devices. Use a multiple of {count}, or set devices=N.",
    )
    require(count <= len(devices), f"devices={count} asks for more than the {len(devices)} there are.")
    require(
        batch // count % min(execution.micro_batch or 1, batch // count) == 0,
        f"micro_batch={execution.micro_batch} does not divide the {batch // count} rows that each device gets.",
    )
    require(
        count % (execution.fsdp or 1) == 0,
        f"fsdp={execution.fsdp} does not divide the {count} devices. Choose a divisor.",
    )
    return tuple(devices[:count])


def choose_kernels(model: ModelConfig, device: jax.Device, execution: Execution) -> Kernels:
    small = model.layers <= UNROLLED_LAYERS and model.width <= UNROLLED_WIDTH and not execution.remat
    half = execution.precision == "bf16" or (execution.precision == "auto" and _has_bfloat16_products(device))
    return Kernels(
        dtype="bfloat16" if half else "float32",
        backend=device.platform,
        unroll=device.platform == "cpu" and small if execution.unroll is None else execution.unroll,
        remat=execution.remat,
        shortcuts=True,
    )


def _has_bfloat16_products(device: jax.Device) -> bool:
    if device.platform == "cpu":
        description = Path("/proc/cpuinfo")
        return description.exists() and "avx512_bf16" in description.read_text()
    return device.platform == "tpu" or float(getattr(device, "compute_capability", 8)) >= 8


def _largest_divisor(number: int, limit: int) -> int:
    return next(divisor for divisor in range(max(1, limit), 0, -1) if number % divisor == 0)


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
        execution, layout = self._execution, self._widest
        stated = next(device for device in self.devices if device.process_index == jax.process_index()).memory_stats()
        limit = execution.memory * 1e9 if execution.memory else (stated or {}).get("bytes_limit")
        return fitted(layout, limit, execution.fsdp is None, execution.micro_batch is None) if limit else layout

    @property
    def _widest(self) -> Layout:
        """The layout if memory is no object."""
        execution, model, rows = self._execution, self.learner.model, self._batch // len(self.devices)
        largest = execution.micro_batch or rows
        if not execution.micro_batch and self.kernels.backend == "cpu":
            tokens = NARROW_PASS_SIZE // model.width if model.width <= NARROW_WIDTH else WIDE_PASS_TOKENS
            largest = _largest_divisor(rows, tokens // self._length)
        return Layout(self.learner, self.devices, self._batch, self._length, execution.fsdp or 1, min(largest, rows))

    @cached_property
    def rows(self) -> np.ndarray:
        return self._programs.own_rows(self._batch)

    def initial_parameters(self, seed: int, batch: Batch) -> Parameters:
        return self._programs.initial_parameters(seed, batch)

    def initial_state(self, seed: int, batch: Batch, start: Callable[[Parameters], Parameters] = dict) -> State:
        """Random parameters, of which `start` may replace some, and a fresh optimiser."""
        return self._programs.initial_state(self.place(start(self.initial_parameters(seed, batch))))

    def abstract_state(self, batch: Batch) -> State:
        return self._programs.abstract_state(batch)

    def place(self, tree: Any) -> Any:
        return self._programs.place(tree)

    def step(self, state: State, batch: Batch, clock: Clock) -> tuple[State, Ratios]:
        """Returns at once, and uses up `state`."""
        return self._programs.step(state, self._own(batch), clock)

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
            layout = vars(self).get("layout") or self._widest
            cures = {
                f"micro_batch={_largest_divisor(layout.micro_batch, layout.micro_batch // 2)}": layout.micro_batch > 1,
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
