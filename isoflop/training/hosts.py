"""Several processes that train one run together. With one process, every call here is free."""

import os
import re
from typing import Any

import jax
import numpy as np
from jax._src.xla_bridge import backends_are_initialized
from jax.experimental import multihost_utils

from isoflop.settings import convert, require


def join(distributed: bool | None, hosts: int | None, host: int | None, coordinator: str | None) -> None:
    """Starts JAX's distributed runtime if settings, ISOFLOP_* variables or an `srun` of several tasks ask for it."""

    def given(name: str, value: Any, kind: type) -> Any:
        variable = f"ISOFLOP_{name.upper()}"
        return convert(variable, os.environ.get(variable), kind | None) if value is None else value

    hosts, host = given("hosts", hosts, int), given("host", host, int)
    coordinator = given("coordinator", coordinator, str)
    in_slurm = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1
    explicit = hosts is not None or host is not None or (coordinator is not None and "SLURM_JOB_ID" not in os.environ)
    if (
        jax.distributed.is_initialized()
        or distributed is False
        or hosts == 1
        or not (distributed or explicit or in_slurm)
    ):
        return
    if explicit:
        require(
            hosts and host is not None and 0 <= host < hosts and re.fullmatch(r".+:\d+", coordinator or ""),
            "Several hosts need hosts=N, host=I from 0 to N - 1, and coordinator=ADDRESS:PORT of host 0.",
        )
    require(not backends_are_initialized(), "Hosts cannot join once JAX has started. Call isoflop before using JAX.")
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from the training loop
    jax.distributed.initialize(
        coordinator,
        hosts,
        host,
        local_device_ids=_own_gpus() if in_slurm and not explicit else None,
        cluster_detection_method="deactivate" if explicit else "slurm" if in_slurm else None,
        # JAX would listen on every interface, even for hosts that meet on loopback.
        coordinator_bind_address=coordinator if re.match(r"127\.|localhost:", coordinator or "") else None,
    )


def _own_gpus() -> list[int] | None:
    """This Slurm task's share of the GPUs that it sees. JAX by itself would take one."""
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return None
    visible = len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    tasks = int(re.split(r"\D", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "1"))[0])
    if visible < tasks or "SLURM_GPUS_PER_TASK" in os.environ:  # Slurm has shared them out already
        return list(range(visible))
    return np.array_split(np.arange(visible), tasks)[int(os.environ["SLURM_LOCALID"])].tolist()


def is_first() -> bool:
    """Whether this is the process that writes the run's files."""
    return jax.process_index() == 0


def padded_rows(batch: int) -> int:
    """Several hosts train on all their devices, so a small fine-tuning batch is filled with rows that do not count."""
    return batch + -batch % jax.device_count() if jax.process_count() > 1 else batch


def anyone(*flags: bool) -> list[bool]:
    """For each flag, whether any process has it set. Every process must call this, and it waits for them all."""
    if jax.process_count() == 1:
        return list(flags)
    return multihost_utils.process_allgather(np.array(flags)).any(0).tolist()


def wait_for_all() -> None:
    anyone(False)


def gathered(tree: Any) -> Any:
    """The whole of each array as NumPy, however it is sharded. Every process must call this."""
    return jax.device_get(tree) if jax.process_count() == 1 else multihost_utils.process_allgather(tree, tiled=True)
