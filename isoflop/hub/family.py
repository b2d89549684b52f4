"""What is known about one of Transformers' model types, and the translation of its config.json in both directions."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from isoflop.data.special_tokens import SpecialTokens
from isoflop.models.config import ModelConfig
from isoflop.settings import override

Record = dict[str, Any]  # a config.json, or values for the fields of a ModelConfig
Table = Mapping[str, str]  # our modules' paths -> their names; tensors.py has the rules

# Their words for our values. The first that fits is the one written.
SPELLINGS = {
    "activation": {
        "gelu": "gelu",
        "gelu_python": "gelu",
        "gelu_new": "gelu_tanh",
        "gelu_pytorch_tanh": "gelu_tanh",
        "gelu_fast": "gelu_tanh",
        "relu": "relu",
        "silu": "silu",
        "swish": "silu",
    },
    "pooling": {"cls": "first", "mean": "mean"},
}
# Keys that change what a model of any type computes, with the one value that isoflop has.
FIXED = {"is_decoder": False, "add_cross_attention": False, "quantization_config": None, "auto_map": None}


class Unsupported(Exception):
    """A value in config.json that isoflop's models do not have."""

    def __init__(self, key: str, value: Any) -> None:
        super().__init__(f"{key}={json.dumps(value)}")
        self.key, self.value = key, value


@dataclass(frozen=True)
class ModelClass:
    """A class of Transformers: the backbone, and the heads that its table names."""

    suffix: str  # after the family's name
    table: Table = field(default_factory=dict)
    needs: Record = field(default_factory=dict)  # our settings that its heads have built in
    prefix: str | None = None  # of the backbone's tensors, where that is not the family's

    @property
    def heads(self) -> list[str]:
        """Top-level keys of a model's parameters."""
        return list(dict.fromkeys(path.partition("/")[0] for path in self.table))


@dataclass(frozen=True)
class Family:
    model_type: str
    name: str  # how its classes' names begin
    prefix: str  # of the backbone's tensors, in a class that has a head
    defaults: ModelConfig  # what a config.json with no keys means
    settings: Mapping[str, str]  # their key -> our field
    backbone: Table
    classes: tuple[ModelClass, ...]  # those with the most to keep come first
    when_gated: Table = field(default_factory=dict)  # rows that replace the backbone's under a gated feed-forward layer
    copies: Mapping[str, str] = field(default_factory=dict)  # a tensor's second name -> the one in the tables
    fixed: Record = field(default_factory=dict)  # like FIXED
    # For the settings that are more than a key and its value.
    read: Callable[[Record, ModelConfig], Record] = lambda record, config: {}
    write: Callable[[ModelConfig, SpecialTokens], Record] = lambda config, special: {}

    def table(self, config: ModelConfig) -> Table:
        return within("backbone", self.prefix, {**self.backbone, **(self.when_gated if config.gated else {})})


def within(ours: str, theirs: str, table: Table) -> dict[str, str]:
    """The table's rows, under a module of ours and after a prefix of theirs."""
    return {f"{ours}/{path}": theirs + name for path, name in table.items()}


def require_value(record: Record, key: str, value: Any) -> None:
    if record.get(key) not in (None, value):
        raise Unsupported(key, record[key])


def our_word(name: str, key: str, value: Any) -> Any:
    """The value of our field `name` for the value of their `key`."""
    if name not in SPELLINGS:
        return value
    if str(value) not in SPELLINGS[name]:
        raise Unsupported(key, value)
    return SPELLINGS[name][value]


def their_word(name: str, value: Any) -> Any:
    return next((theirs for theirs, ours in SPELLINGS.get(name, {}).items() if ours == value), value)


def read_config(family: Family, record: Record) -> ModelConfig:
    for key, value in (FIXED | family.fixed).items():
        require_value(record, key, value)
    values: Record = {}
    for key, name in family.settings.items():
        value = getattr(family.defaults, name) if record.get(key) is None else our_word(name, key, record[key])
        if values.setdefault(name, value) != value:  # several keys of theirs are one setting of ours
            raise Unsupported(key, their_word(name, value))
    config = override(family.defaults, values)
    return replace(config, **family.read(record, config))


def write_config(family: Family, config: ModelConfig, special: SpecialTokens) -> Record:
    values = spelled_out(config)
    return {
        "model_type": family.model_type,
        **{key: their_word(name, values[name]) for key, name in family.settings.items()},
        # Transformers never trains the padding token's embedding, so the end token must not pass for it.
        "pad_token_id": None if special.pad == special.end else special.pad,
        "bos_token_id": special.start,
        "eos_token_id": special.end,
        **family.write(config, special),
    }


def spelled_out(config: ModelConfig) -> Record:
    """Every field, with a number where None stands for one."""
    return {field.name: getattr(config, field.name) for field in fields(config)} | {
        "decoder_layers": config.decoder_layers or config.layers,
        "key_value_heads": config.key_heads,
        "head_width": config.width_per_head,
        "embedding_width": config.table_width,
    }
