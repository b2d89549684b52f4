"""Imports a Hugging Face model. Every parameter comes from its files, and every tensor there is accounted for."""

import json
import logging
import re
import shlex
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from isoflop.data.locations import locate
from isoflop.data.tokenizer import Tokenizer, load_tokenizer
from isoflop.errors import UserError
from isoflop.hub.families import FAMILIES
from isoflop.hub.family import Family, ModelClass, Record, Unsupported, read_config
from isoflop.hub.network import WithHeads
from isoflop.hub.tensors import Tensors, from_tensors, listed, places
from isoflop.hub.weight_files import FORMATS, read_weights
from isoflop.models.config import ModelConfig
from isoflop.models.stack import Parameters
from isoflop.models.task_heads import TASK_HEADS, label_count
from isoflop.pretrained import Model
from isoflop.settings import require

logger = logging.getLogger(__name__)

# Constants that older versions of Transformers saved, and a table that T5 has but never reads.
NOT_WEIGHTS = re.compile(r"\.(position_ids|token_type_ids|inv_freq|EncDecAttention\.relative_attention_bias\.weight)$")


def read_model(source: str | Path) -> Model:
    """The model in a Hugging Face folder, or in the Hub repository `org/name`, with all the heads that it has."""
    folder = locate(source, ["config.json"])
    try:
        return _read(folder if Path(source).expanduser().is_dir() else source, _read_record(folder))
    except Unsupported as error:
        raise UserError(
            f"Cannot load {source}: its config.json has {error}, which isoflop's models cannot follow. "
            "Choose another model."
        ) from error
    except UserError as error:
        raise UserError(f"Cannot load {source}: {error}") from error


def _read_record(folder: Path) -> Record:
    try:
        return dict(json.loads((folder / "config.json").read_bytes()))
    except FileNotFoundError as error:
        raise UserError("it has no config.json. Give a run's folder, a model's folder or a Hub name.") from error
    except (ValueError, TypeError) as error:
        raise UserError("its config.json is damaged. Fetch the model again.") from error


def _read(source: str | Path, record: Record) -> Model:
    kind, supported = record.get("model_type"), ", ".join(FAMILIES)
    require(kind, f'its config.json has no "model_type". Add it, if it is one of {supported}.')
    require(str(kind) in FAMILIES, f"its architecture is '{kind}'. Choose a model of one of these: {supported}.")
    family = FAMILIES[str(kind)]
    config = read_config(family, record)
    named = record.get("architectures") or []
    declared = next((each for each in family.classes if family.name + each.suffix in named), None)
    tokenizer = load_tokenizer(source)
    _check_tokenizer(tokenizer, config, record)

    tensors = read_weights(source)
    if tensors is None:
        raise _no_weights(str(source), family.name + declared.suffix if declared else "AutoModelForPreTraining")
    tensors = _standard_names(family, config, tensors)
    config = _settle_tying(family, config, tensors)
    backbone = _shapes(declared or ModelClass("Model"), config, tensors)["backbone"]  # a tagger's has no decoder
    parameters = from_tensors(family.table(config), {"backbone": backbone}, tensors)
    if record.get("problem_type") == "multi_label_classification":  # its logits do not choose one label
        logger.warning(f"{source} gives a text several labels, which isoflop's classifiers do not.")
        declared = None
    # `architectures` often understates which pre-training heads there are, but only it tells tasks' heads apart.
    others = [each for each in family.classes if each is not declared and not set(each.heads) & set(TASK_HEADS)]
    for model_class in [declared, *others] if declared else others:
        parameters |= _read_heads(model_class, config, tensors, parameters, declared=model_class is declared)
    _account_for(list(tensors), family, config)
    if config.architecture == "decoder" and "classifier" in parameters:
        _check_padding(tokenizer, record.get("pad_token_id"))
    return Model(config, parameters, tokenizer, _labels(record, parameters))


def _check_tokenizer(tokenizer: Tokenizer, config: ModelConfig, record: Record) -> None:
    require(
        tokenizer.size <= config.vocabulary_size,
        f"its tokenizer has {tokenizer.size:,} ids, and its weights only {config.vocabulary_size:,}. "
        "Put the tokenizer that it was trained with beside it.",
    )
    start = record.get("decoder_start_token_id")
    if config.architecture == "encoder_decoder" and start not in (None, tokenizer.special.pad):
        raise Unsupported("decoder_start_token_id", start)


def _check_padding(tokenizer: Tokenizer, pad: int | None) -> None:
    """A decoder's classifier reads the last token that is not padding. Both files must agree on which that is."""
    last = tokenizer.frame([-1])[0][-1]
    if (last == pad) != (last == tokenizer.special.pad):
        raise Unsupported("pad_token_id", pad)


def _no_weights(source: str, loader: str) -> UserError:
    steps = (
        f"t.{name}.from_pretrained(sys.argv[1]).save_pretrained('converted')" for name in (loader, "AutoTokenizer")
    )
    return UserError(
        f"it has neither {' nor '.join(FORMATS)}, and isoflop never opens a pickle such as pytorch_model.bin. "
        "If it has one that you trust, convert it with this command, and load ./converted:\n"
        f'python -c "import sys, transformers as t; {"; ".join(steps)}" {shlex.quote(source)}'
    )


def _backbone_modules(family: Family, config: ModelConfig) -> set[str]:
    """The first word after the prefix in the names of the backbone's tensors."""
    return {name.removeprefix(family.prefix).partition(".")[0] for name in family.table(config).values()}


def _standard_names(family: Family, config: ModelConfig, tensors: Tensors) -> Tensors:
    """Each weight once, under the name that the tables use."""
    modules = {*_backbone_modules(family, config), "pooler"}
    prefix = next((each.prefix for each in family.classes if each.prefix), "")
    named = {}
    for name in list(tensors):
        tensor = tensors.pop(name)  # so that its memory is freed once it is converted
        name = name.removeprefix(prefix)
        if not NOT_WEIGHTS.search(name):
            named[family.prefix + name if name.partition(".")[0] in modules else name] = tensor
    for copy, name in family.copies.items():
        _merge(named, copy, name)
        if copy in named and copy.endswith(".bias"):
            logger.warning(f"{copy} differs from {name}, and is left out, as it is in Transformers.")
            del named[copy]
    return named


def _merge(tensors: Tensors, copy: str, name: str) -> None:
    """Leaves one tensor, called `name`, unless there are two that differ."""
    if copy in tensors and (name not in tensors or np.array_equal(tensors[copy], tensors[name])):
        tensors[name] = tensors.pop(copy)


def _settle_tying(family: Family, config: ModelConfig, tensors: Tensors) -> ModelConfig:
    """As in Transformers, an output matrix unlike the word table is kept, whatever config.json says."""
    tables = (model_class.table for model_class in family.classes)
    output = next(f"{table['vocabulary_head/output']}.weight" for table in tables if "vocabulary_head/output" in table)
    if config.tied_output:
        _merge(tensors, output, family.table(config)["backbone/embeddings/words"])
    return replace(config, tied_output=False) if output in tensors else config


def _read_heads(
    model_class: ModelClass, config: ModelConfig, tensors: Tensors, known: Parameters, declared: bool
) -> Parameters:
    """The class's heads that are not yet `known`, if the weights hold them."""
    table = {path: name for path, name in model_class.table.items() if path.partition("/")[0] not in known}
    if not any(name.startswith(theirs) for name in tensors for theirs in table.values()):
        is_word_table = config.architecture != "encoder" and config.tied_output  # such a head has no weights of its own
        if declared and table and not is_word_table:
            logger.warning(f"config.json promises a {' and a '.join(model_class.heads)}, but the weights have none.")
        return {}
    shapes = {head: tree for head, tree in _shapes(model_class, config, tensors).items() if head not in known}
    if not declared and not places(table, shapes).keys() <= tensors.keys():
        return {}
    for name, value in model_class.needs.items():
        require(
            getattr(config, name) == value,
            f"its head has the {name} {value} and its layers {getattr(config, name)}, but isoflop has one for both.",
        )
    return from_tensors(table, shapes, tensors)


def _shapes(model_class: ModelClass, config: ModelConfig, tensors: Tensors) -> Parameters:
    table = model_class.table
    output = tensors.get(f"{table.get('classifier/output') or table.get('tagger/output')}.weight")
    return _traced_shapes(config, tuple(model_class.heads), labels=2 if output is None else len(output))


@lru_cache(maxsize=4)  # tracing takes longer than reading a small model's weights
def _traced_shapes(config: ModelConfig, heads: tuple[str, ...], labels: int) -> Parameters:
    return WithHeads(config, heads, labels).shapes()


def _account_for(unused: list[str], family: Family, config: ModelConfig) -> None:
    """Spare tensors in the backbone mean that the model computes something else. Those of a head do not."""
    modules = tuple(f"{family.prefix}{module}." for module in _backbone_modules(family, config))
    inside = [name for name in unused if name.startswith(modules)]
    require(not inside, f"its config.json has no place for the weights {listed(inside)}. Check that it is the model's.")
    if unused:
        logger.warning(f"Left out, as no part of a head that isoflop has: {listed(unused)}")


def _labels(record: Record, parameters: Parameters) -> tuple[str, ...]:
    head = parameters.get("classifier") or parameters.get("tagger")
    count = label_count(head) if head else 0
    if count == 1 and "classifier" in parameters:  # a similarity
        return ()
    names = record.get("id2label") or {}
    return tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))
