"""Puts the step on this machine's devices, and chooses how it is computed there."""

import ctypes
import os
import platform
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
from jax._src.xla_bridge import backends_are_initialized

from isoflop.data.special_tokens import SpecialTokens
from isoflop.models.config import Kernels, ModelConfig
from isoflop.models.stack import Parameters
from isoflop.objectives.base import Batch, Objective
from isoflop.settings import require, require_positive
from isoflop.training.optimizers import OptimizerConfig, Schedule
from isoflop.training.step import Clock, Learner, Ratios, State

AXIS = "data"
# On a CPU, a narrow model runs one device per core, in passes whose activations (tokens x width) stay in the cache.
NARROW_WIDTH, NARROW_PASS_SIZE = 384, 2**17
# A wide one's products fill every core anyway, and each further device or pass would cost a sweep over its weights.
WIDE_PASS_TOKENS = 2048


@dataclass(frozen=True)
class Execution:
    """Settings that change a result by rounding at most. They are not part of a run's identity."""

    precision: Literal["auto", "float32", "bf16"] = "auto"  # auto is bf16 where the hardware has such products
    devices: int | None = None  # None is all of them
    micro_batch: int | None = None  # rows per device in one pass; gradients are accumulated over the passes
    unroll: bool | None = None  # None unrolls the layers on a CPU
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
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "isoflop" / "compiled"))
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


def choose_devices(model: ModelConfig, batch: int, execution: Execution) -> tuple[jax.Device, ...]:
    cores = set_up(execution.deterministic)
    devices = jax.local_devices()
    count = execution.devices or len(devices)
    if cores and devices[0].platform == "cpu" and not execution.devices:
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
    return tuple(devices[:count])


def choose_kernels(device: jax.Device, execution: Execution) -> Kernels:
    half = execution.precision == "bf16" or (execution.precision == "auto" and _has_bfloat16_products(device))
    return Kernels(
        dtype="bfloat16" if half else "float32",
        backend=device.platform,
        unroll=device.platform == "cpu" if execution.unroll is None else execution.unroll,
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
    """The compiled step, data-parallel over the local devices. It takes whole batches as NumPy arrays."""

    def __init__(
        self,
        model: ModelConfig,
        objective: Objective,
        optimizer: OptimizerConfig,
        special: SpecialTokens,
        batch: int,
        length: int,
        execution: Execution,
    ) -> None:
        self.devices = choose_devices(model, batch, execution)
        self.kernels = choose_kernels(self.devices[0], execution)
        micro_batch = execution.micro_batch
        if micro_batch is None and self.kernels.backend == "cpu":
            tokens = NARROW_PASS_SIZE // model.width if model.width <= NARROW_WIDTH else WIDE_PASS_TOKENS
            micro_batch = _largest_divisor(batch // len(self.devices), tokens // length)
        # The rate reaches the step through its clock, and must not tell programs apart.
        optimizer = replace(optimizer, learning_rate=1.0, schedule=Schedule())
        self.learner = Learner(replace(model, kernels=self.kernels), objective, optimizer, special, micro_batch, AXIS)
        self._programs = _compile(self.learner, self.devices)
        self._replicated = jax.NamedSharding(jax.sharding.Mesh(np.array(self.devices), (AXIS,)), jax.P())

    def initial_parameters(self, seed: int, batch: Batch) -> Parameters:
        return self._programs.initial_parameters(np.uint32(seed), jax.tree.map(lambda array: array[:1], batch))

    def initial_state(self, seed: int, batch: Batch, start: Callable[[Parameters], Parameters] = dict) -> State:
        """Random parameters, of which `start` may replace some, and a fresh optimiser."""
        return self.place(self._programs.initial_state(self.place(start(self.initial_parameters(seed, batch)))))

    def place(self, tree: Any) -> Any:
        return jax.device_put(tree, self._replicated)

    def step(self, state: State, batch: Batch, clock: Clock) -> tuple[State, Ratios]:
        """Returns at once, and uses up `state`."""
        return self._programs.train(state, self._split(batch), _typed(clock))

    def evaluate(self, parameters: Parameters, batch: Batch, clock: Clock) -> tuple[Ratios, np.ndarray | None]:
        ratios, predictions = jax.device_get(self._programs.evaluate(parameters, self._split(batch), _typed(clock)))
        return ratios, None if predictions is None else np.concatenate(predictions)

    def describe(self) -> dict[str, Any]:
        devices = [device.device_kind for device in self.devices]
        return {"devices": devices, "precision": self.kernels.dtype, "micro_batch": self.learner.micro_batch}

    def _split(self, batch: Batch) -> Batch:
        return {name: array.reshape(len(self.devices), -1, *array.shape[1:]) for name, array in batch.items()}


def _typed(clock: Clock) -> Clock:
    return Clock(np.uint32(clock.seed), np.uint32(clock.step), np.float32(clock.learning_rate))


@dataclass(frozen=True)
class _Programs:
    initial_parameters: Callable
    initial_state: Callable
    train: Callable
    evaluate: Callable


@lru_cache(maxsize=16)
def _compile(learner: Learner, devices: tuple[jax.Device, ...]) -> _Programs:
    """Cached, so that runs which differ in seed, rate or budget share their programs."""
    # Looped layers compile faster, and these two programs run too seldom to gain from unrolling.
    looped = replace(learner, model=replace(learner.model, kernels=replace(learner.model.kernels, unroll=False)))
    mapped: dict[str, Any] = {"axis_name": AXIS, "in_axes": (None, 0, None), "devices": devices}
    return _Programs(
        jax.jit(looped.initial_parameters),
        jax.jit(learner.initial_state),
        jax.pmap(learner.train, **mapped, out_axes=None, donate_argnums=0),
        jax.pmap(looped.evaluate, **mapped, out_axes=(None, 0)),
    )
