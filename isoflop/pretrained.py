"""A trained model, wherever it came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from isoflop.data.tokenizer import Tokenizer
from isoflop.models.config import ModelConfig
from isoflop.models.stack import Parameters


@dataclass(frozen=True, eq=False)
class Model:
    config: ModelConfig
    parameters: Parameters  # "backbone", and a key for each head, such as "vocabulary_head" or "classifier"
    tokenizer: Tokenizer
    labels: tuple[str, ...] = ()  # of the classifier or tagger; empty for a similarity head
    objective: Mapping[str, Any] = field(default_factory=dict)  # as a pre-training run's config.json has it
    finetuning: Mapping[str, Any] = field(default_factory=dict)  # a fine-tuning run's config.json: lengths, templates
