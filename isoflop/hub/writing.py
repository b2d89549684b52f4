"""Exports a model as a folder that Transformers loads."""

import json
import logging
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy

from isoflop.files import absolute, as_path, new_folder
from isoflop.hub.choice import Choice, choose_class
from isoflop.hub.family import Record, read_config, write_config
from isoflop.hub.tensors import Tensors, to_tensors
from isoflop.models.stack import Parameters
from isoflop.models.task_heads import TASK_HEADS, label_count
from isoflop.pretrained import Model

logger = logging.getLogger(__name__)

PIPELINES = {"classifier": "text-classification", "tagger": "token-classification", "span_head": "question-answering"}
CARD = """\
---
library_name: transformers
pipeline_tag: {pipeline}
tags:
- isoflop
---

# {title}

A `{name}`, exported by isoflop with float32 weights.

| Parameters | Layers | Width | Heads | Vocabulary | Positions |
|---|---|---|---|---|---|
|{parameters:,}|{config.layers}|{config.width}|{config.heads}|{config.vocabulary_size:,}|{config.max_length:,}|

```python
from transformers import AutoTokenizer, {name}

tokenizer = AutoTokenizer.from_pretrained("{title}")
model = {name}.from_pretrained("{title}")
```
"""


def export(model: Model, out: str | Path) -> Path:
    """Writes weights, config, tokenizer and a model card into the new folder `out`, and returns that."""
    out = as_path(Path(out).expanduser())
    if not model.parameters.keys() & TASK_HEADS:  # a task's head has learnt the framing that it was given
        model = replace(model, tokenizer=model.tokenizer.framed_for(model.config.architecture))
    choice = choose_class(model)
    keys = ["backbone", *choice.model_class.heads]
    kept = {key: tree for key, tree in model.parameters.items() if key in keys}
    record, pipeline = _record(model, choice), _pipeline(model, choice)
    with new_folder(out) as folder:
        _write_json(folder / "config.json", record)
        safetensors.numpy.save_file(
            _tensors(model, kept, choice, record), folder / "model.safetensors", {"format": "pt"}
        )
        # safetensors makes a file that only its owner can read.
        (folder / "model.safetensors").chmod((folder / "config.json").stat().st_mode)
        _write_tokenizer(model, folder)
        if pipeline == "text-generation":
            _write_json(folder / "generation_config.json", _generation_record(model, record))
        card = CARD.format(
            title=absolute(out).name,
            name=choice.name,
            pipeline=pipeline,
            parameters=sum(leaf.size for leaf in jax.tree.leaves(kept)),
            config=model.config,
        )
        (folder / "README.md").write_text(card, encoding="utf-8")
    if left_out := [key for key in model.parameters if key not in kept]:
        logger.warning(f"{choice.name} has no place for {', '.join(left_out)}: left out of the export.")
    return out


def _pipeline(model: Model, choice: Choice) -> str:
    words = "fill-mask" if model.config.architecture == "encoder" else "text-generation"
    pipelines = PIPELINES | {"vocabulary_head": words}
    return next((pipelines[head] for head in choice.model_class.heads if head in pipelines), "feature-extraction")


def _record(model: Model, choice: Choice) -> Record:
    record = write_config(choice.family, model.config, model.tokenizer.special)
    record = {"architectures": [choice.name], **record, "dtype": "float32"}
    if "classifier" in choice.model_class.heads:  # a decoder's finds the last token by it
        record["pad_token_id"] = model.tokenizer.special.pad
    for head in {"classifier", "tagger"}.intersection(choice.model_class.heads):
        count = label_count(model.parameters[head])
        labels = model.labels or [f"LABEL_{index}" for index in range(count)]
        record["id2label"] = dict(enumerate(labels))
        record["label2id"] = {label: index for index, label in enumerate(labels)}
        if head == "classifier":
            record["problem_type"] = "regression" if count == 1 else "single_label_classification"
    return record


def _generation_record(model: Model, record: Record) -> Record:
    starts = {key: record[key] for key in ("bos_token_id", "decoder_start_token_id") if record.get(key) is not None}
    ends, pad = model.tokenizer.ends, model.tokenizer.special.pad
    return {**starts, "eos_token_id": ends if len(ends) > 1 else ends[0], "pad_token_id": pad}


def _tensors(model: Model, kept: Parameters, choice: Choice, record: Record) -> Tensors:
    family, config = replace(choice.family, prefix=choice.model_class.prefix or choice.family.prefix), model.config
    table = {**family.table(config), **choice.model_class.table}
    tensors = to_tensors(table, kept)
    offset = read_config(family, record).position_offset
    if config.positions == "learned" and offset != config.position_offset:
        name = table["backbone/embeddings/positions"]
        tensors[name] = np.pad(tensors[name][config.position_offset :], ((offset, 0), (0, 0)))
    # Versions of Transformers disagree on which name a bias goes by. They all tie the tables.
    tensors |= {copy: tensors[name] for copy, name in family.copies.items() if name in tensors and "bias" in name}
    prefix = family.prefix if choice.model_class.suffix == "Model" else ""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}


def _write_tokenizer(model: Model, folder: Path) -> None:
    model.tokenizer.save(folder, segments=model.config.segments > 1)
    file = folder / "tokenizer_config.json"
    settings = json.loads(file.read_bytes()) | {"model_max_length": model.config.max_length}
    if model.parameters.keys() & TASK_HEADS:  # Transformers cannot batch a task's texts without a padding token
        settings.setdefault("pad_token", *model.tokenizer.pieces([model.tokenizer.special.pad]))
    _write_json(file, settings)


def _write_json(file: Path, record: Record) -> None:
    file.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
