"""One pre-training run, from scratch or continued."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from isoflop.data.store import TokenStore
from isoflop.data.tokenizer import Tokenizer
from isoflop.files import digest
from isoflop.models.noise import Noise
from isoflop.models.stack import Parameters
from isoflop.objectives.base import Batch, Objective
from isoflop.objectives.causal_lm import CausalLM
from isoflop.objectives.mlm import MaskedLM
from isoflop.pretrained import Model
from isoflop.runs.folder import Record, RunFolder
from isoflop.runs.provenance import definitions
from isoflop.settings import to_record
from isoflop.training.claims import claimed
from isoflop.training.devices import Execution
from isoflop.training.flops import COUNTER_VERSION
from isoflop.training.loading import carried_over, fingerprint, load, transfer
from isoflop.training.loop import Job, Metrics, averages, train
from isoflop.training.recipes import PretrainConfig, sources
from isoflop.training.step import Clock
from isoflop.training.trainer import Trainer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pretraining:
    """A run that is ready to start."""

    config: PretrainConfig
    store: TokenStore
    execution: Execution
    start: Model | None = None

    @cached_property
    def record(self) -> dict[str, Any]:
        """All that decides the result, and nothing else: no path, and not the unit in which its size was given."""
        config = self.config
        settings = to_record(replace(config, budget=None, tokens=None, steps=config.step_count()))
        objective = {"name": type(config.objective).__name__, "code": _code_hash(config.objective)}
        objective |= {name: fingerprint(load(source)) for name, source in sources(config.objective).items()}
        return {
            **{name: value for name, value in settings.items() if name not in ("budget", "tokens")},
            "objective": settings["objective"] | objective,
            "corpus": self.store.hash,
            "start": self.start and fingerprint(self.start),
            "counter": COUNTER_VERSION,
        }

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Frames text as the model meets it in pre-training, or as it did before if it is continued."""
        known = self.start.tokenizer if self.start else self.store.tokenizer
        return known.framed_for(self.config.model.architecture, from_scratch=self.start is None)

    def check(self) -> None:
        """Finds what is wrong before any training."""
        self.config.objective.check(self.config.model, self.store.tokenizer.special)
        self.config.step_count()
        learner = self._trainer().learner
        objective, special, rows = self.config.objective, self.store.tokenizer.special, np.arange(self.config.batch)
        for split in ("train", "validation") if self.store.tokens("validation") else ("train",):
            batch = self._batch(split, 0, rows)
        jax.eval_shape(lambda batch: objective.prepare(batch, special, Noise.of(0, 0, jnp.asarray(rows))), batch)
        if self.start:
            transfer(self.start.parameters, jax.eval_shape(lambda batch: learner.initial_parameters(0, batch), batch))

    def run(self, folder: Path, label: str, longer: tuple[RunFolder, Record] | None = None) -> dict[str, Any]:
        """Trains, resumes or skips, and returns the result. `longer` is handed the steps that it has in common."""
        config, run = self.config, RunFolder(folder)
        with claimed(run, self.record) as result:
            if result:
                return result
            run.save_tokenizer(self.tokenizer)
            trainer = self._trainer()
            flops = replace(config, optimizer=trainer.learner.optimizer).price.flops  # one trace for every rate
            job = Job(
                label=label,
                trainer=trainer,
                optimizer=config.optimizer,
                seed=config.seed,
                steps=config.step_count(),
                batch=lambda step: self._batch("train", step, trainer.rows),
                spent=lambda steps: {"flops": steps * flops, "tokens": steps * config.batch * config.length},
                convention=config.convention,
                start=self._starting_parameters,
                score=lambda parameters: self._validate(trainer, parameters),
                scorings=self.execution.validations,
                inputs={"corpus": self.store.hash, "tokenizer": self.store.tokenizer.hash},
                carried=carried_over(self.start, config.model),
                baselines=self._baselines(),
                longer=longer,
            )
            result = train(job, run, self.execution)
        if result["state"] == "finished":
            loss = result["metrics"].get("loss")
            validation = "" if loss is None else f", validation loss {loss:.3f}"
            logger.info(f"{label}: {result['steps']:,} steps in {result['seconds']:.0f} s{validation}")
        return result

    def _trainer(self) -> Trainer:
        config, special = self.config, self.store.tokenizer.special
        return Trainer(
            config.model, config.objective, config.optimizer, special, config.batch, config.length, self.execution
        )

    def _starting_parameters(self, random: Parameters) -> Parameters:
        parameters = self.config.objective.starting_parameters(random, self.config.model, load)
        if self.start is None:
            return parameters
        started = transfer(self.start.parameters, parameters)
        if fresh := [name for name in parameters if started[name] is random[name]]:
            logger.warning(f"The model has no weights of the right shape for {', '.join(fresh)}. They start anew.")
        return started

    def _baselines(self) -> dict[str, float]:
        """The terms that predict ordinary words, whose loss shows whether context is used at all."""
        objective = self.config.objective
        term = "mlm" if isinstance(objective, MaskedLM) else "lm" if isinstance(objective, CausalLM) else None
        return {f"{term}_loss": self.store.unigram_entropy()} if term else {}

    def _batch(self, split: str, step: int, rows: np.ndarray) -> Batch:
        config = self.config
        seed = config.seed if split == "train" else 0  # every run is validated on the same examples and masks
        return config.objective.examples(config.length).batch(self.store, split, seed, step * config.batch + rows)

    def _validate(self, trainer: Trainer, parameters: Parameters) -> Metrics:
        if not self.store.tokens("validation"):
            return {}
        return averages(
            trainer.evaluate(parameters, self._batch("validation", step, trainer.rows), Clock(0, step, 0))[0]
            for step in range(self.execution.validation_batches)
        )


def _code_hash(objective: Objective) -> str | None:
    """Identifies a user's own objective by its code, so that editing it never reuses a stale run."""
    own = [kind for kind in type(objective).__mro__[:-1] if not kind.__module__.startswith("isoflop.")]
    return digest([definitions(kind) for kind in own]) if own else None
