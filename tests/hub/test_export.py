import json
from dataclasses import replace

import jax
import numpy as np
import pytest

from isoflop.errors import UserError
from isoflop.hub.choice import choose_class
from isoflop.hub.family import spelled_out
from isoflop.hub.reading import read_model
from isoflop.hub.writing import export
from isoflop.models.presets import PRESETS
from isoflop.pretrained import Model

WORDS = ["vocabulary_head"]


@pytest.mark.parametrize(
    ("name", "heads"),
    [
        ("bert-base", [*WORDS, "pooler", "pair_head"]),
        ("albert-base", ["pooler", "classifier"]),
        ("electra-small", ["discriminator_head"]),
        ("modern-tiny", ["tagger_transform", "tagger"]),
        ("t5-1.1-small", WORDS),
        ("t5-1.1-small", ["pooler", "classifier"]),
        ("t5-small", ["tagger"]),
        ("llama-3.1-8b", WORDS),
        ("llama-tiny", ["classifier"]),
        ("llama-tiny", ["span_head"]),
    ],
)
def test_round_trip(name, heads, small_model, tmp_path, caplog):
    model = small_model(name, heads)
    returned = read_model(export(model, tmp_path / "out"))
    jax.tree.map(np.testing.assert_array_equal, returned.parameters, model.parameters)
    assert spelled_out(replace(returned.config, initializer=model.config.initializer)) == spelled_out(model.config)
    assert returned.labels == model.labels
    assert returned.tokenizer.hash == model.tokenizer.framed_for(model.config.architecture).hash
    assert not caplog.records
    assert "library_name: transformers" in (tmp_path / "out" / "README.md").read_text()


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_has_a_class(name, tokenizer):
    model = Model(PRESETS[name], {"backbone": {}, "vocabulary_head": {}}, tokenizer)
    assert choose_class(model).model_class.heads == WORDS


def test_positions_follow_the_padding_id(small_model, tmp_path):
    model = small_model("roberta-base")
    returned = read_model(export(model, tmp_path / "out"))
    assert (returned.config.position_offset, returned.config.max_length) == (model.tokenizer.special.pad + 1, 64)
    tables = [each.parameters["backbone"]["embeddings"]["positions"][-64:] for each in (model, returned)]
    np.testing.assert_array_equal(*tables)


def test_says_what_it_leaves_out(small_model, tmp_path, caplog):
    model = small_model("modern-tiny", ["discriminator_head"])
    model.parameters["generator"] = model.parameters["backbone"]["encoder"]
    out = export(model, tmp_path / "out")
    assert json.loads((out / "config.json").read_text())["architectures"] == ["ModernBertModel"]
    assert "discriminator_head, generator" in caplog.text


@pytest.mark.parametrize(
    ("name", "heads", "changes", "message"),
    [
        ("bert-base", WORDS, {"gated": True}, "BertForMaskedLM, cannot have gated=True"),
        ("bert-base", WORDS, {"key_value_heads": 2}, "key_value_heads=2"),
        ("bert-base", WORDS, {"heads": 5, "head_width": 8}, "head_width=8"),
        ("bert-base", WORDS, {"shared_block": True}, "embedding_width=768"),
        ("bert-base", ["pooler", "classifier"], {"pooling": "mean"}, "pooling=mean"),
        ("bert-base", ["tagger_transform", "tagger"], {"pooler": "transform"}, "this tagger_transform"),
        ("distilbert-base", WORDS, {"norm": "rms", "bias": False}, "DistilBert.* norm=rms, bias=False"),
        ("modern-tiny", WORDS, {"norm": "rms"}, "ModernBertForMaskedLM, cannot have norm=rms"),
        ("modern-tiny", WORDS, {"embedding_width": 64}, "embedding_width=64"),
        ("t5-small", WORDS, {"scale_attention": True}, "scale_attention=True"),
        ("llama-tiny", ["pooler", "classifier"], {}, "Fine-tune the pre-trained model again"),
        ("t5-small", ["pooler", "classifier"], {}, "Fine-tune the pre-trained model again"),
        ("llama-tiny", WORDS, {"global_every": 2}, "global_every=2"),
    ],
)
def test_refuses_by_name(name, heads, changes, message, tokenizer, tmp_path):
    model = Model(replace(PRESETS[name], **changes), {key: {} for key in ["backbone", *heads]}, tokenizer)
    with pytest.raises(UserError, match=message):
        export(model, tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_refuses_parameters_that_it_cannot_place(small_model, tmp_path):
    model = small_model("llama-tiny")
    model.parameters["backbone"]["adapter"] = np.zeros(3)
    with pytest.raises(UserError, match="backbone/adapter"):
        export(model, tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_never_overwrites(small_model, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="already holds"):
        export(small_model("llama-tiny"), tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def test_a_task_s_head_keeps_the_framing_that_it_learnt(small_model, tokenizer, tmp_path):
    model = replace(small_model("llama-tiny", ["classifier"]), tokenizer=tokenizer)
    assert read_model(export(model, tmp_path / "out")).tokenizer.hash == tokenizer.hash
