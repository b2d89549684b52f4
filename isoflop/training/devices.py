"""Which devices a run uses, and how it computes on them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

import jax
from jax._src.xla_bridge import backends_are_initialized

from isoflop.files import user_cache
from isoflop.models.config import Kernels, ModelConfig
from isoflop.runs.dashboards import require_installed
from isoflop.settings import keys, override, require, require_positive
from isoflop.training.heap import keep_memory
from isoflop.training.hosts import join

NARROW_WIDTH = 384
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
    keep_memory()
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
        count = largest_divisor(batch, cores) if is_light(model) else 1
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


def is_light(model: ModelConfig) -> bool:
    """Whether a CPU gains from one device per core, and from small passes. Each costs a sweep over the weights.

    A wide model's products fill every core anyway, and one that is mostly word table does little else than sweep.
    """
    blocks = 12 * model.layers * model.width**2
    return model.width <= NARROW_WIDTH and model.vocabulary_size * model.table_width <= 2 * blocks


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


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def largest_divisor(number: int, limit: float) -> int:
    return max(divisor for divisor in divisors(number) if divisor <= max(1, limit))
