"""isoflop's side: its public calls, and the trainer that `isoflop pretrain` uses, all with their default execution."""

import json
import tempfile
from collections import Counter
from dataclasses import replace
from itertools import count, product
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import isoflop
from benchmarks.contender import CPU_MATRIX, GPU_MATRIX, LEARNING_RATE, Side, Variant, product_speed, random_tokens
from benchmarks.works import NEW_TOKENS, SWEEP_SEEDS, SWEEP_TASKS, Work
from isoflop.decoding.generation import generate_ids
from isoflop.objectives.base import Objective
from isoflop.objectives.mlm import MaskedLM
from isoflop.training.devices import Execution, choose_kernels, set_up
from isoflop.training.flops import count_products, placeholder_tokens, step_price
from isoflop.training.recipes import pretrain_config
from isoflop.training.step import Clock
from isoflop.training.trainer import Trainer

set_up()
_events: Counter[str] = Counter()
jax.monitoring.register_event_duration_secs_listener(lambda event, seconds, **_: _events.update([event]))


def pinned_objective(work: Work) -> Objective | str:
    """The peer masks as BERT did, whatever a preset's recipe says."""
    return MaskedLM() if work.objective == "mlm" else work.objective


def pretraining(work: Work, variant: Variant, folder: Path) -> Side:
    config = pretrain_config(work.model, pinned_objective(work), {"batch": work.batch, "length": work.length})
    # Pinned, so that a change of recipe cannot make the two sides do different work.
    model = replace(config.model, dropout=work.dropout, attention_dropout=work.dropout * work.attention_dropout)
    model = replace(model, layers=work.layers or model.layers)
    optimizer = replace(config.optimizer, kind="adamw", clip=1.0)
    special = placeholder_tokens(model)
    trainer = Trainer(model, config.objective, optimizer, special, config.batch, config.length, Execution())
    batch = config.objective.examples(config.length).placeholder(config.batch)
    batch["tokens"] = random_tokens(batch["tokens"].shape, model.vocabulary_size)
    batch["mask"][:] = batch["content"][:] = True
    state, steps = trainer.initial_state(seed=0), count()

    def run() -> jax.Array:
        nonlocal state
        state, ratios = trainer.step(state, batch, Clock(0, next(steps), LEARNING_RATE))
        return ratios["loss"][0]

    def products() -> dict[str, float]:
        step = jax.make_jaxpr(trainer.learner.train)(state, batch, Clock(0, 0, 0.0))
        price = step_price(model, config.objective, optimizer, config.batch, config.length).flops
        # Fused attention hides its products, so only a CPU's step can be counted.
        computed = count_products(step.jaxpr) if trainer.kernels.backend == "cpu" else price
        return {"flops": price, "computed_flops": computed, "ceiling": ceiling(trainer.kernels.dtype)}

    plain = side(run, state.parameters, trainer.kernels.dtype)
    return replace(plain, wait=lambda: jax.block_until_ready(state), products=products)


def finetuning(work: Work, variant: Variant, folder: Path) -> Side:
    """One process, in which the runs share their model and their compiled programs."""

    def run() -> float:
        accuracies = []
        for task, seed in product(range(SWEEP_TASKS), range(SWEEP_SEEDS)):
            settings = {"steps": work.steps, "batch": work.batch, "seed": seed}
            with tempfile.TemporaryDirectory() as out:
                result = isoflop.finetune(model, folder / f"task{task}", out, settings)
            accuracies.append(result["metrics"]["accuracy"])
        return float(np.mean(accuracies))

    model = isoflop.load(folder / "model")
    return side(run, model.parameters, choose_kernels(model.config, jax.devices()[0], Execution()).dtype)


def prediction(work: Work, variant: Variant, folder: Path) -> Side:
    model = isoflop.load(folder / "model")

    def run() -> float:
        model.tokenizer.forget_words()  # or only the first round would tokenise the file
        predictions = isoflop.predict(model, folder / "rows.tsv")
        return float(np.mean([each["probabilities"][model.labels[0]] for each in predictions[::7]]))

    return side(run, model.parameters)


def decoding(work: Work, variant: Variant, folder: Path) -> Side:
    model, prompts = isoflop.load(folder / "model"), json.loads((folder / "prompts.json").read_text())
    settings = {"max_new_tokens": NEW_TOKENS} | ({"beams": work.beams} if work.beams > 1 else {})
    return side(lambda: sum(map(sum, generate_ids(model, prompts, **settings))), model.parameters)


def ceiling(dtype: str) -> float:
    """FLOP/s of one large product."""
    size, summed = (CPU_MATRIX, jnp.float32) if jax.default_backend() == "cpu" else (GPU_MATRIX, None)
    matrix = jnp.asarray(np.random.default_rng(0).standard_normal((size, size), np.float32), dtype)
    return product_speed(
        lambda: jnp.matmul(matrix, matrix, preferred_element_type=summed).block_until_ready(), 2 * size**3
    )


def side(run: Any, parameters: Any, dtype: str = "float32") -> Side:
    device = jax.devices()[0]
    return Side(
        run,
        compilations=lambda: _events["/jax/core/compile/backend_compile_duration"],
        device=device.device_kind,
        device_memory=lambda: (device.memory_stats() or {}).get("peak_bytes_in_use"),
        software=f"JAX {jax.__version__}",
        dtype=dtype,
        parameters=sum(leaf.size for leaf in jax.tree.leaves(parameters)),
    )
