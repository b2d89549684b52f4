"""Fine-tunes a model on a task, and scores it on the dev set."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from isoflop.data.tokenizer import Tokenizer
from isoflop.models.config import ModelConfig
from isoflop.models.stack import Parameters
from isoflop.objectives.finetuning import Classification, Similarity, Supervised, Tagging
from isoflop.runs.folder import RunFolder
from isoflop.settings import keys, override, require, require_positive, require_share, to_record
from isoflop.tasks.encoding import Examples, encode
from isoflop.tasks.scores import score
from isoflop.tasks.sources import load_tasks
from isoflop.tasks.task import Split, Task
from isoflop.training.devices import Execution, Trainer, set_up
from isoflop.training.flops import step_price
from isoflop.training.loading import fingerprint, load, transfer
from isoflop.training.loop import Job, Metrics, train
from isoflop.training.optimizers import OptimizerConfig, Schedule
from isoflop.training.step import Clock

logger = logging.getLogger(__name__)

OBJECTIVES = {"classification": Classification, "similarity": Similarity, "tagging": Tagging}
SHORTEST_BUCKET = 32
COMPILATION_FLOPS = 1e12  # a run smaller than this gains less from a second padded length than compiling it costs
FEWEST_STEPS = 150  # unless the epochs are given: three epochs of a small file are too few updates

_cuts_logged: set[tuple[str, str, int]] = set()


@dataclass(frozen=True)
class FinetuneConfig:
    """None follows the model and the task."""

    learning_rate: float | None = None
    layer_decay: float | None = None
    weight_decay: float = 0.0
    warmup: float = 0.1
    epochs: float | None = None
    steps: int | None = None  # in place of epochs
    batch: int = 32
    length: int = 128  # longer texts are truncated, and longer sentences are tagged in parts
    max_rows: int | None = None  # trains on a seeded sample of so many rows
    both_orders: bool = False  # trains on each symmetric pair twice, as the ELECTRA paper did
    seed: int = 0

    def __post_init__(self) -> None:
        require_positive(self, "learning_rate", "layer_decay", "epochs", "steps", "batch", "length", "max_rows")
        require_share(self, "warmup", "weight_decay")
        require(not (self.epochs and self.steps), "Fine-tuning is sized by both epochs and steps. Keep one.")
        require(0 <= self.seed < 2**32, f"seed must lie between 0 and {2**32 - 1}, not {self.seed}.")

    def optimizer(self, model: ModelConfig) -> OptimizerConfig:
        if model.initializer == "fan_in":  # larger weights take larger updates
            rate, decay = 0.15 / model.width, 1.0
        else:  # the ELECTRA paper's, for its small, base and large models
            rate, decay = (3e-4, 0.8) if model.width <= 512 else (1e-4, 0.8) if model.width <= 768 else (5e-5, 0.9)
        return OptimizerConfig(
            learning_rate=self.learning_rate or rate,
            layer_decay=self.layer_decay or decay,
            weight_decay=self.weight_decay,
            bias_correction=model.initializer == "fan_in",
            schedule=Schedule(warmup=self.warmup),
        )


@dataclass(frozen=True)
class Finetuning:
    """A run that is ready to start."""

    config: FinetuneConfig
    task: Task
    model: ModelConfig
    tokenizer: Tokenizer
    start: str  # identifies the starting weights
    execution: Execution

    @cached_property
    def record(self) -> dict[str, Any]:
        """All that decides the result."""
        return {
            "model": to_record(self.model),
            "start": self.start,
            "tokenizer": self.tokenizer.hash,
            "task": self.task.hash,
            "labels": list(self.task.labels),
            **{name: getattr(self.config, name) for name in ("batch", "max_rows", "seed")},
            "length": self._length,
            "optimizer": to_record(self.config.optimizer(self.model)),
            "steps": self._steps,
            **({"both_orders": False} if self.task.symmetric and not self._doubled else {}),
        }

    def check(self) -> None:
        """Finds what is wrong before any training."""
        self._trainer()
        self.tokenizer.room(self._length, texts=1 if self.task.kind == "tagging" else len(self.task.train.inputs[0]))

    def run(self, folder: Path, label: str, weights: Callable[[], Parameters], keep_weights: bool) -> dict[str, Any]:
        """Trains, resumes or skips, and returns the result. Parts that `weights` lacks start from the seed."""
        config, run = self.config, RunFolder(folder)
        with run.claim(self.record):
            if result := run.result():
                return result
            if keep_weights:
                self.tokenizer.save(run.tokenizer)
            generator = np.random.default_rng(config.seed)
            examples = self._examples(self._training_rows(generator))
            batches = list(islice(examples.shuffled(config.batch, generator), self._steps))
            trainer, optimizer = self._trainer(), config.optimizer(self.model)
            # The price does not depend on the rate, so runs that differ in it share one trace.
            priced = (self.model, self._objective, trainer.learner.optimizer, config.batch)
            flops = np.cumsum([0, *(step_price(*priced, examples.bucket(batch)).flops for batch in batches)])
            tokens = np.cumsum([0, *(examples.lengths[batch].sum() for batch in batches)])
            job = Job(
                label=label,
                trainer=trainer,
                optimizer=optimizer,
                seed=config.seed,
                steps=self._steps,
                batch=lambda step: examples.batch(batches[step], config.batch),
                spent=lambda steps: {"flops": float(flops[steps]), "tokens": int(tokens[steps])},
                convention="matmul",
                start=lambda fresh: _start(weights(), fresh),
                score=lambda parameters: self._score(trainer, parameters),
                scorings=1,
                inputs={"task": self.task.hash, "tokenizer": self.tokenizer.hash},
                keep_weights=keep_weights,
            )
            self._log_cuts(examples)
            result = train(job, run, self.execution)
        if result["state"] == "finished":
            logger.info(f"{label}: {self.task.metrics[0]} {100 * result['metrics'][self.task.metrics[0]]:.1f}")
        return result

    @property
    def _objective(self) -> Supervised:
        return OBJECTIVES[self.task.kind](labels=len(self.task.labels) or 1)

    @property
    def _length(self) -> int:
        return min(self.config.length, self.model.max_length)

    @property
    def _row_count(self) -> int:
        return min(len(self.task.train.inputs), self.config.max_rows or len(self.task.train.inputs))

    @property
    def _doubled(self) -> bool:
        return self.task.symmetric and self.config.both_orders

    @property
    def _steps(self) -> int:
        config = self.config
        per_epoch = math.ceil(self._row_count * (2 if self._doubled else 1) / config.batch)
        default = max(FEWEST_STEPS, per_epoch * self.task.epochs)
        return config.steps or (math.ceil(config.epochs * per_epoch) if config.epochs else default)

    def _trainer(self) -> Trainer:
        optimizer, special = self.config.optimizer(self.model), self.tokenizer.special
        return Trainer(self.model, self._objective, optimizer, special, self.config.batch, self._length, self.execution)

    def _training_rows(self, generator: np.random.Generator) -> Split:
        train = self.task.train
        rows = generator.permutation(len(train.inputs))[: self._row_count]
        inputs, targets = [train.inputs[row] for row in rows], [train.targets[row] for row in rows]
        if self._doubled:
            return Split(inputs + [pair[::-1] for pair in inputs], 2 * targets)
        return Split(inputs, targets)

    def _examples(self, split: Split) -> Examples:
        encoded = encode(split, self.task.kind, self.tokenizer, self._length)
        flops = 72 * self.model.layers * self.model.width**2 * self._steps * self.config.batch * self._length
        shortest = self._length if flops < COMPILATION_FLOPS else SHORTEST_BUCKET
        return Examples(encoded, self._objective.examples(self._length), self.tokenizer.special.pad, shortest)

    def _log_cuts(self, train: Examples) -> None:
        """Counts the truncated rows, once for all the runs that encode a task alike."""
        key = (self.task.hash, self.tokenizer.hash, self._length)
        if key in _cuts_logged:
            return
        _cuts_logged.add(key)
        dev = [example for split in self.task.dev.values() for example in self._examples(split).examples]
        splits = {"training": train.examples, "dev": dev}
        cuts = {name: sum(example.truncated for example in examples) for name, examples in splits.items()}
        if any(cuts.values()):
            counts = " and ".join(f"{cut:,} of {len(splits[name]):,} {name} rows" for name, cut in cuts.items())
            logger.info(f"{self.task.name}: {counts} are cut to {self._length} tokens")

    def _score(self, trainer: Trainer, parameters: Parameters) -> Metrics:
        splits = self.task.dev.items()
        return dict(score(self.task, {name: self._predict(trainer, parameters, split) for name, split in splits}))

    def _predict(self, trainer: Trainer, parameters: Parameters, split: Split) -> list:
        """A prediction for each row, in the form of its target."""
        examples, rows = self._examples(split), self.config.batch
        outputs: dict[int, Any] = {}
        for indices in examples.by_length(np.arange(len(examples.examples)), rows):
            _, predictions = trainer.evaluate(parameters, examples.batch(indices, rows), Clock(0, 0, 0))
            outputs.update(zip(indices, predictions, strict=False))  # type: ignore[arg-type]
        if self.task.kind != "tagging":
            return [outputs[index] for index in range(len(outputs))]
        tags: list[list[int]] = [[] for _ in split.inputs]
        for index, example in enumerate(examples.examples):
            tags[example.row] += outputs[index][example.word_starts].tolist()
        return tags


def _start(trained: Parameters, fresh: Parameters) -> Parameters:
    """A head that was trained for other labels is never reused."""
    kept = {name: part for name, part in fresh.items() if name in ("backbone", "pooler") and name in trained}
    return fresh | transfer(trained, kept)


def finetune(
    model: str | Path, task: str | Path, out: str | Path, overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Fine-tunes a trained model on one task and returns the result, whose `metrics` are the dev scores."""
    overrides = dict(overrides or {})
    execution = override(Execution(), {key: overrides.pop(key) for key in keys(Execution()) if key in overrides})
    config = override(FinetuneConfig(), overrides, elsewhere=keys(Execution()))
    set_up(execution.deterministic)
    trained = load(model)
    first, *others = load_tasks([task])
    require(not others, f"{task} holds {len(others) + 1} tasks. Name one of them, or run them all in a study.")
    run = Finetuning(config, first, trained.config, trained.tokenizer, fingerprint(trained), execution)
    run.check()
    return run.run(Path(out), first.name, lambda: trained.parameters, keep_weights=True)
