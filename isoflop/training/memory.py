"""What a run needs of each device's memory."""

from dataclasses import dataclass

import jax
from jaxlib.xla_client import make_cpu_client

from isoflop.training.devices import Execution, choose_devices, set_up
from isoflop.training.flops import placeholder_tokens
from isoflop.training.layout import peak_bytes
from isoflop.training.recipes import PretrainConfig
from isoflop.training.trainer import Trainer


@dataclass(frozen=True)
class Memory:
    bytes: int  # per device, at the step's peak
    state_bytes: int  # of those, the weights and the optimiser's moments
    micro_batch: int
    devices: int
    fsdp: int


def plan_memory(config: PretrainConfig, execution: Execution) -> Memory:
    """Compiles the step without allocating it. More devices than there are here are simulated on the CPU."""
    set_up(execution.deterministic)
    simulated = (execution.devices or 0) > jax.device_count()
    among = make_cpu_client(num_devices=execution.devices).devices() if simulated else None  # type: ignore[attr-defined]
    devices = choose_devices(config.model, config.batch, execution, among)
    sizes = (placeholder_tokens(config.model), config.batch, config.length)
    layout = Trainer(config.model, config.objective, config.optimizer, *sizes, execution, devices).layout
    return Memory(peak_bytes(layout), layout.state_bytes(), layout.micro_batch, len(devices), layout.fsdp)
