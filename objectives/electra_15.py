"""The ELECTRA paper's ablation "ELECTRA 15%": what is lost without a loss at every position?"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from isoflop.objectives.base import Batch
from isoflop.objectives.masking import put
from isoflop.objectives.rtd import ReplacedTokenDetection


@dataclass(frozen=True)
class Electra15(ReplacedTokenDetection):
    """Replaced-token detection with the discriminator's loss at the chosen positions only."""

    def judged(self, batch: Batch) -> jax.Array:
        return put(jnp.zeros_like(batch["mask"]), batch["positions"], batch["used"], batch["used"])
