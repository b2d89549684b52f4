"""How a step is cut to fit a device's memory: the state over devices, and the rows into passes."""

from dataclasses import dataclass, replace
from functools import lru_cache

import jax

from isoflop.objectives.base import Batch
from isoflop.training.devices import divisors, largest_divisor
from isoflop.training.programs import Programs, device_bytes, programs
from isoflop.training.step import Learner

USABLE = 0.9  # of a device's memory; the rest is lost to fragmentation and to validation
STATE_SHARE = 0.4  # the most that weights and moments may take, since gradients and activations come on top


@dataclass(frozen=True)
class Layout:
    learner: Learner
    devices: tuple[jax.Device, ...]
    batch: int
    length: int
    fsdp: int
    micro_batch: int  # rows per device in one pass

    @property
    def programs(self) -> Programs:
        return programs(replace(self.learner, micro_batch=self.micro_batch), self.devices, self.fsdp)

    @property
    def placeholder(self) -> Batch:
        return self.learner.objective.examples(self.length).placeholder(self.batch)

    def state_bytes(self) -> int:
        """Per device, for the weights and the optimiser's moments."""
        return device_bytes(self.programs.abstract_state(self.placeholder))


@lru_cache
def peak_bytes(layout: Layout) -> int:
    """Per device, by the compiler's own account of the step. Nothing is allocated."""
    sizes = layout.programs.lower(layout.placeholder).compile().memory_analysis()
    assert sizes
    outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes  # the new state overwrites the old
    return sizes.argument_size_in_bytes + outputs + sizes.temp_size_in_bytes


@lru_cache
def fitted(layout: Layout, limit: float, may_shard: bool, may_accumulate: bool) -> Layout:
    """The least sharding and the largest pass that fit into `limit` bytes; if none do, the leanest there is."""
    for fsdp in divisors(len(layout.devices)) if may_shard else ():
        layout = replace(layout, fsdp=fsdp)
        if layout.state_bytes() <= STATE_SHARE * limit:
            break
    while may_accumulate and layout.micro_batch > 1 and (peak := _peak_or_twice(limit, layout)) > USABLE * limit:
        # Activations grow with the rows, so one compilation tells nearly how many will fit.
        state = layout.state_bytes()
        rows = layout.micro_batch * (USABLE * limit - state) / max(peak - state, 1)
        fitting = largest_divisor(layout.batch // len(layout.devices), min(rows, layout.micro_batch - 1))
        layout = replace(layout, micro_batch=fitting)
    return layout


def _peak_or_twice(limit: float, layout: Layout) -> float:
    try:
        return peak_bytes(layout)
    except jax.errors.JaxRuntimeError as error:  # a TPU's compiler refuses a step that does not fit
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return 2 * limit
