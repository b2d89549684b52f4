"""isoflop's side: the trainer that `isoflop pretrain` uses, with its default execution."""

from dataclasses import replace

import jax

from benchmarks.contender import LEARNING_RATE, Work, random_tokens, serve
from isoflop.training.devices import Execution, Trainer, set_up
from isoflop.training.flops import placeholder_tokens
from isoflop.training.recipes import pretrain_config
from isoflop.training.step import Clock


class Isoflop:
    def __init__(self, work: Work) -> None:
        set_up()
        config = pretrain_config(work.model, work.objective, {"batch": work.batch, "length": work.length})
        # Pinned, so that a change of recipe cannot make the two sides do different work.
        model = replace(config.model, dropout=work.dropout, attention_dropout=work.dropout)
        optimizer = replace(config.optimizer, kind="adamw", clip=1.0)
        special = placeholder_tokens(model)
        self.trainer = Trainer(model, config.objective, optimizer, special, config.batch, config.length, Execution())
        self.batch = config.objective.examples(config.length).placeholder(config.batch)
        self.batch["tokens"] = random_tokens(self.batch["tokens"].shape, model.vocabulary_size)
        self.batch["mask"][:] = self.batch["content"][:] = True
        self.state = self.trainer.initial_state(seed=0, batch=self.batch)
        self.step = 0

        self.device = jax.devices()[0].device_kind
        self.software = f"JAX {jax.__version__}"
        self.dtype = self.trainer.kernels.dtype
        self.parameters = sum(leaf.size for leaf in jax.tree.leaves(self.state.parameters))

    def train(self, steps: int) -> float:
        for _ in range(steps):
            self.state, ratios = self.trainer.step(self.state, self.batch, Clock(0, self.step, LEARNING_RATE))
            self.step += 1
        jax.block_until_ready(self.state)
        return float(ratios["loss"][0])

    def device_memory(self) -> int | None:
        return None if self.device == "cpu" else jax.devices()[0].memory_stats()["peak_bytes_in_use"]


if __name__ == "__main__":
    serve(lambda work, _: Isoflop(work))
