"""Turns what a user asked for, by name and `key=value`, into a pre-training run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from isoflop.data.tokenizer import Tokenizer, load_tokenizer
from isoflop.files import absolute, as_path, require_unused, undone_on_mistake
from isoflop.models.config import ModelConfig
from isoflop.models.presets import PRESETS
from isoflop.objectives.base import Objective
from isoflop.pretrained import Model
from isoflop.runs.folder import RunFolder
from isoflop.settings import keys, override, require, section
from isoflop.training.corpus import Corpus, Sources, TokenizerConfig
from isoflop.training.devices import Execution, choose_devices, split_execution
from isoflop.training.loading import load, objective_defaults
from isoflop.training.pretraining import Pretraining
from isoflop.training.recipes import CONTINUED, PretrainConfig, pretrain_config, sources

Overrides = Mapping[str, Any]


@dataclass(frozen=True)
class Request:
    """A run's settings before its tokenizer is known."""

    config: PretrainConfig
    tokenizer: TokenizerConfig
    execution: Execution
    start: Model | None

    @cached_property
    def trained_model(self) -> Model | None:
        """The model to continue or to learn from, whose vocabulary the run must keep."""
        models = ([self.start] if self.start else []) + list(map(load, sources(self.config.objective).values()))
        require(
            len({model.tokenizer.hash for model in models}) < 2,
            "The model and its teacher have different tokenizers. Start from a preset, or choose another teacher.",
        )
        return models[0] if models else None

    def choose_tokenizer(self, corpus: Corpus) -> Tokenizer:
        trained = self.trained_model
        required = trained.tokenizer if trained else None
        return corpus.tokenizer(self.tokenizer, self.config.model.vocabulary_size, required)

    def fitted(self, tokenizer: Tokenizer | None) -> PretrainConfig:
        """The settings with the vocabulary of the trained model, or else of the tokenizer."""
        size = tokenizer.size if tokenizer else self.config.model.vocabulary_size
        size = self.trained_model.config.vocabulary_size if self.trained_model else size
        return replace(self.config, model=replace(self.config.model, vocabulary_size=size))

    def without_corpus(self) -> PretrainConfig:
        return self.fitted(load_tokenizer(self.tokenizer.source) if self.tokenizer.source else None)


def open_model(model: str | Path | ModelConfig) -> Model | None:
    """The trained model that `model` names, or None for a preset. A bare name is always a preset."""
    if isinstance(model, ModelConfig):
        return None
    if isinstance(model, str) and "/" not in model and model != ".":
        if model not in PRESETS and Path(model).is_dir():
            return load(Path(model))
        require(
            not Path(model).is_dir() or RunFolder(model).provenance() is None,
            f"'{model}' is both a preset and a run here. Write ./{model} for the run, or rename it.",
        )
        return None
    return load(model)


def request(
    model: str | Path | ModelConfig,
    objective: str | Objective,
    overrides: Overrides,
    elsewhere: Sequence[str] = (),
    opener: Callable[[str | Path | ModelConfig], Model | None] = open_model,
) -> Request:
    """Sends each key to the settings that have it."""
    overrides = {"tokenizer.source" if key == "tokenizer" else key: value for key, value in overrides.items()}
    execution, overrides = split_execution(overrides)
    others = [*keys(Execution()), *(f"tokenizer.{key}" for key in keys(TokenizerConfig()))]
    own = {key: value for key, value in overrides.items() if key not in others}
    start = opener(model)
    shape = start.config if start else model if isinstance(model, ModelConfig) else str(model)
    recipe = replace(CONTINUED, objective=objective_defaults(start, objective)) if start else None
    return Request(
        pretrain_config(shape, objective, own, recipe, [*others, *elsewhere]),
        override(TokenizerConfig(), section(overrides, "tokenizer")),
        execution,
        start,
    )


def pretrain(
    model: str | Path | ModelConfig,
    objective: str | Objective,
    corpus: Sources,
    out: str | Path,
    overrides: Overrides | None = None,
) -> dict[str, Any]:
    """Pre-trains a preset from scratch, or continues a trained model, and returns the result.

    The run's size is the override `budget` (FLOPs), `tokens` or `steps`. Calling again resumes.
    """
    out = as_path(out)
    asked, folder = request(model, objective, overrides or {}), RunFolder(out)
    choose_devices(asked.config.model, asked.config.batch, asked.execution)
    if folder.config() is None:
        require_unused(out, apart_from=folder.data.name)
    texts = Corpus(corpus, folder.data)
    with undone_on_mistake(folder.data):
        tokenizer = asked.choose_tokenizer(texts)
        config = asked.fitted(tokenizer)
        config.step_count()
        run = Pretraining(config, texts.store(tokenizer), asked.execution, asked.start)
        run.check()
        folder.require_same(run.record)
    return run.run(out, absolute(out).name)


def flops(
    model: str | Path | ModelConfig, objective: str | Objective, overrides: Overrides | None = None
) -> dict[str, Any]:
    """Prices a run without allocating it. Unless a size is given, it is the published run's, or else one step."""
    config = request(model, objective, overrides or {}).without_corpus()
    steps, price = config.step_count() if config.is_sized else 1, config.price
    return {
        "flops": steps * price.flops,
        "flops_per_step": price.flops,
        "convention": config.convention,
        "steps": steps,
        "batch": config.batch,
        "length": config.length,
        "tokens": steps * config.batch * config.length,
        "parameters": price.parameters,
        "trained_parameters": price.trained_parameters,
    }
