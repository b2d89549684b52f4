"""Fine-tunes a model on a task, and scores it on the dev set."""

import logging
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from isoflop.data.tokenizer import Tokenizer
from isoflop.models.config import ModelConfig
from isoflop.models.stack import Parameters
from isoflop.objectives.finetuning import Similarity, Supervised
from isoflop.pretrained import Model
from isoflop.runs.folder import RunFolder
from isoflop.settings import keys, override, require, require_positive, require_share, to_record
from isoflop.tasks.batching import (
    Examples,
    Shape,
    choose_shapes,
    common_shapes,
    compilation_flops,
    drawn,
    enclosing,
    first_fit,
    row_flops,
    sized,
)
from isoflop.tasks.description import Place, TaskSource
from isoflop.tasks.dev_scores import dev_scores, sampled, say_cut
from isoflop.tasks.encoding import Example, Reading
from isoflop.tasks.evaluation import open_trained
from isoflop.tasks.forward import require_room
from isoflop.tasks.kinds import KINDS, Predictor, ReadingConfig, rows_cut
from isoflop.tasks.sources import load_task
from isoflop.tasks.task import Split, Task
from isoflop.training.claims import claimed
from isoflop.training.devices import Execution, split_execution
from isoflop.training.flops import step_price
from isoflop.training.hosts import gathered, padded_rows
from isoflop.training.loading import fingerprint, transfer
from isoflop.training.loop import Job, Metrics, train
from isoflop.training.optimizers import OptimizerConfig, Schedule
from isoflop.training.trainer import Trainer

logger = logging.getLogger(__name__)

FEWEST_STEPS = 150  # unless the epochs are given: three epochs of a small file are too few updates
SMALL_WIDTH, STEPS_PER_CLASS, MOST_EPOCHS = 512, 20, 30  # a small model is slow to tell many classes apart
PROBED_ROWS = 100  # encoded before training, to find mistakes and the number of windows in a row

_said: set[str] = set()  # so that a study counts the truncated rows once for all the runs that encode a task alike
_last_encoded: dict[Hashable, list[Example]] = {}


@dataclass(frozen=True)
class FinetuneConfig(ReadingConfig):
    """None follows the model and the task."""

    learning_rate: float | None = None
    layer_decay: float | None = None
    weight_decay: float = 0.0
    warmup: float = 0.1
    epochs: float | None = None
    steps: int | None = None  # in place of epochs
    batch: int = 32
    max_rows: int | None = None  # trains on a seeded sample of so many rows
    both_orders: bool = False  # trains on each symmetric pair twice, as the ELECTRA paper did
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "learning_rate", "layer_decay", "epochs", "steps", "batch", "max_rows")
        require_share(self, "warmup", "weight_decay")
        require(not (self.epochs and self.steps), "Fine-tuning is sized by both epochs and steps. Keep one.")
        require(0 <= self.seed < 2**32, f"seed must lie between 0 and {2**32 - 1}, not {self.seed}.")

    def optimizer(self, model: ModelConfig) -> OptimizerConfig:
        if model.initializer == "fan_in":  # larger weights take larger updates
            rate, decay = 0.15 / model.width, 1.0
        elif model.architecture == "decoder":  # 1e-4 for SmolLM2-135M, and 1.5e-5 for Llama's 7B and 8B
            rate, decay = 0.06 / model.width, 1.0
        else:  # the ELECTRA paper's, for its small, base and large models
            rate, decay = (
                (3e-4, 0.8) if model.width <= SMALL_WIDTH else (1e-4, 0.8) if model.width <= 768 else (5e-5, 0.9)
            )
        return OptimizerConfig(
            learning_rate=self.learning_rate or rate,
            layer_decay=self.layer_decay or decay,
            weight_decay=self.weight_decay,
            bias_correction=decay == 1,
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
        optional = {"max_dev_rows": self.config.max_dev_rows, "templates": list(self.task.templates)}
        return {
            "model": to_record(self.model),
            "start": self.start,
            "tokenizer": self.tokenizer.hash,
            "task": self.task.hash,
            "labels": list(self.task.labels),
            **{name: getattr(self.config, name) for name in ("batch", "max_rows", "seed")},
            **{name: value for name, value in (to_record(self._reading) | optional).items() if value},
            "optimizer": to_record(self.config.optimizer(self.model)),
            "steps": self._steps,
            **({"both_orders": False} if self.task.symmetric and not self._doubled else {}),
            **self._objective.record(self.model),
        }

    def check(self) -> None:
        """Finds what is wrong before any training."""
        require(
            self.model.architecture in self._objective.architectures,
            f"{self.task.name} is a text-to-text task, and this model is an encoder, which cannot write text. "
            "Use a T5 or a Llama, or give another --kind.",
        )
        self._trainer((self._reading.length, self._reading.answer_length))
        require(self._windows, f"{self.task.name} has no rows to train on.")

    def run(self, folder: Path, label: str, weights: Callable[[], Parameters], keep_weights: bool) -> dict[str, Any]:
        """Trains, resumes or skips, and returns the result. Parts that `weights` lacks start from the seed."""
        run = RunFolder(folder)
        with claimed(run, self.record) as result:
            if result:
                return result
            if keep_weights:
                run.save_tokenizer(self.tokenizer)
            result = train(self._job(label, weights, keep_weights), run, self.execution)
        if result["state"] == "finished":
            logger.info(f"{label}: {self.task.metrics[0]} {100 * result['metrics'][self.task.metrics[0]]:.1f}")
        return result

    def _job(self, label: str, weights: Callable[[], Parameters], keep_weights: bool) -> Job:
        config, generator = self.config, np.random.default_rng(self.config.seed)
        examples = self._examples(generator)
        batches = list(islice(examples.shuffled(config.batch, generator), self._steps))
        shapes = self._shapes(examples)
        padded = [shapes[index] for index in first_fit(shapes, examples.least_shapes(batches))]
        trainer = self._trainer(shapes[-1])
        # The trainer's optimiser has no rate, so runs that differ in it share one trace.
        priced = (trainer.learner.optimizer, config.batch)
        prices = {
            shape: step_price(self.model, sized(self._objective, shape), *priced, shape[0]) for shape in {*padded}
        }
        require_room(4 * prices[padded[0]].trained_parameters)  # for scoring, which would fail only at the very end
        flops = np.cumsum([0, *(prices[shape].flops for shape in padded)])
        read = examples.sizes[:, 0] + examples.sizes[:, 1] * (self.model.architecture == "encoder_decoder")
        tokens = np.cumsum([0, *(read[batch].sum() for batch in batches)])
        return Job(
            label=label,
            trainer=trainer,
            optimizer=config.optimizer(self.model),
            seed=config.seed,
            steps=self._steps,
            batch=lambda step: examples.batch(batches[step], self._rows, padded[step]),
            spent=lambda steps: {"flops": float(flops[steps]), "tokens": int(tokens[steps])},
            convention="matmul",
            given=lambda shapes: _given(weights(), shapes),
            score=self._score,
            scorings=1,
            inputs={"task": self.task.hash, "tokenizer": self.tokenizer.hash},
            keep_weights=keep_weights,
        )

    @cached_property
    def _objective(self) -> Supervised:
        if self.task.kind == "similarity":
            return Similarity.of(self.task.train.targets, self.model)
        objective = KINDS[self.task.kind].objective
        return objective(labels=len(self.task.labels)) if self.task.labels else objective()

    @cached_property
    def _reading(self) -> Reading:
        return self.config.reading(KINDS[self.task.kind].reading, self.model, self.task.kind)

    @property
    def _row_count(self) -> int:
        return min(len(self.task.train.inputs), self.config.max_rows or len(self.task.train.inputs))

    @cached_property
    def _windows(self) -> int:
        """How many examples a row usually becomes."""
        count = len(self.task.train.inputs)
        probe = self.task.train.take(range(0, count, max(1, count // PROBED_ROWS)))
        return round(len(self._encode(probe)) / max(1, len(probe.inputs)))

    @property
    def _rows(self) -> int:
        return padded_rows(self.config.batch)

    @property
    def _doubled(self) -> bool:
        return self.task.symmetric and self.config.both_orders

    @property
    def _steps(self) -> int:
        config = self.config
        per_epoch = math.ceil(self._row_count * self._windows * (2 if self._doubled else 1) / config.batch)
        if config.steps or config.epochs:
            return config.steps or math.ceil((config.epochs or 0) * per_epoch)
        classes = len(self.task.labels) * (self.task.kind == "classification" and self.model.width <= SMALL_WIDTH)
        return max(FEWEST_STEPS, per_epoch * self.task.epochs, min(STEPS_PER_CLASS * classes, MOST_EPOCHS * per_epoch))

    def _trainer(self, largest: Shape) -> Trainer:
        objective, optimizer = sized(self._objective, largest), self.config.optimizer(self.model)
        return Trainer(self.model, objective, optimizer, self.tokenizer.special, self._rows, largest[0], self.execution)

    def _training_rows(self, generator: np.random.Generator) -> Split:
        train, count = self.task.train, self._row_count
        if train.weights and count < len(train.inputs):  # a sample by weight keeps the mixture's shares
            return replace(train.take(drawn(np.array(train.weights), count, generator).tolist()), weights=None)
        rows = train.take(generator.permutation(len(train.inputs))[:count].tolist())
        return Split(rows.inputs + [pair[::-1] for pair in rows.inputs], 2 * rows.targets) if self._doubled else rows

    def _encode_once(self, generator: np.random.Generator) -> tuple[Split, list[Example]]:
        """The whole training split in a seeded order. The task's next seed need not encode it again."""
        key = (self.task.hash, self.tokenizer.hash, self.tokenizer.chat_template, self.model, self._reading)
        train = self.task.train
        if key not in _last_encoded:
            _last_encoded.clear()
            _last_encoded[key] = self._encode(train)
        places = np.argsort(generator.permutation(len(train.inputs))).tolist()
        return train, sorted(_last_encoded[key], key=lambda example: places[example.row])

    def _encode(self, split: Split) -> list[Example]:
        return KINDS[self.task.kind].examples(split, self.tokenizer, self.model, self._reading)

    def _examples(self, generator: np.random.Generator) -> Examples:
        if self._row_count == len(self.task.train.inputs) and not self._doubled:
            split, encoded = self._encode_once(generator)
        else:
            encoded = self._encode(split := self._training_rows(generator))
        say_cut(self.task.name, rows_cut(encoded), len(split.inputs), "training rows", self._reading, _said)
        weights = np.array([split.weights[example.row] for example in encoded]) if split.weights else None
        return Examples(encoded, self._objective, self.tokenizer.special.pad, weights)

    def _shapes(self, examples: Examples) -> list[Shape]:
        """They decide the run's price, so they depend on no device and no speed setting."""
        sizes, largest = examples.typical_batches(self.config.batch), enclosing(examples.sizes, self.model)
        work = 3 * self.config.batch * self._steps  # in forward passes of one row
        compilation, whole = compilation_flops(self.model, training=True), (max(self._reading.length, largest[0]), 0)
        compilations = work * row_flops(self.model, np.array(whole)) / compilation
        if not largest[1] and compilations < 10:  # small runs come in numbers, and can share their programs
            return [whole] if compilations < 0.6 else common_shapes(sizes, whole)
        return choose_shapes(self.model, sizes, largest, compilation * len(sizes) / work)

    def _score(self, parameters: Parameters) -> Metrics:
        finished = self._objective.finished_parameters(gathered(parameters))
        model = Model(self.model, finished, self.tokenizer, self.task.labels)
        predictor = Predictor(model, self.task.kind, self._reading, replace(self.execution, precision="float32"))
        return dict(dev_scores(predictor, sampled(self.task, self.config.max_dev_rows), _said))


def _given(trained: Parameters, shapes: Parameters) -> Parameters:
    """A head that was trained for other labels is never reused."""
    names = {"backbone", "pooler", "vocabulary_head", "span_head"}
    names |= {"tagger_transform"} if "span_head" in trained and "span_head" in shapes else set()
    found = transfer(trained, {name: shapes[name] for name in names & trained.keys() & shapes.keys()})
    return {name: part for name, part in found.items() if part is not shapes[name]}


def finetune(
    model: Model | Place, task: Place | TaskSource, out: str | Path, overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Fine-tunes a trained model on one task and returns the result, whose `metrics` are the dev scores.

    `task` is a path, `glue/NAME`, or what `isoflop.task` or `isoflop.mixture` gave.
    """
    execution, rest = split_execution(overrides or {})
    config = override(FinetuneConfig(), rest, elsewhere=keys(Execution()))
    loaded, folder = load_task(task, for_training=True), RunFolder(out)
    trained, _ = open_trained(model)
    run = Finetuning(config, loaded, trained.config, trained.tokenizer, fingerprint(trained), execution)
    run.check()
    doubled = replace(run, config=replace(config, both_orders=True))
    if "both_orders" not in rest and folder.config() == doubled.record:  # as isoflop 0.1.0 did by default
        run = doubled
    return run.run(folder.path, loaded.name, lambda: trained.parameters, keep_weights=True)
