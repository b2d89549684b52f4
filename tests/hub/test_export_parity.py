"""A model made here, with a tokenizer made here, gives the same ids and logits in Transformers."""

import json
from dataclasses import replace

import pytest

from isoflop.data.tokenizer import load_tokenizer
from isoflop.hub.reading import read_model
from isoflop.hub.writing import export
from isoflop.models.config import RotaryScaling

pytestmark = pytest.mark.peer

WORDS, VERDICTS = ["vocabulary_head"], ["discriminator_head"]
PAIRS, CLASSES = [*WORDS, "pooler", "pair_head"], ["pooler", "classifier"]
CASES = [
    ("bert-base", WORDS, {}, "BertForMaskedLM"),
    ("bert-base", WORDS, {"tied_output": False, "activation": "relu"}, "BertForMaskedLM"),
    ("bert-base", PAIRS, {}, "BertForPreTraining"),
    ("bert-base", CLASSES, {"labels": ()}, "BertForSequenceClassification"),
    ("bert-base", ["tagger"], {}, "BertForTokenClassification"),
    ("bert-base", ["span_head"], {}, "BertForQuestionAnswering"),
    ("bert-base", ["pooler"], {}, "BertModel"),
    ("bert-base", VERDICTS, {}, "ElectraForPreTraining"),
    ("bert-small", WORDS, {}, "ElectraForMaskedLM"),
    ("bert-small", PAIRS, {}, "AlbertForPreTraining"),
    ("bert-small", CLASSES, {}, "AlbertForSequenceClassification"),
    ("electra-small", VERDICTS, {}, "ElectraForPreTraining"),
    ("electra-small", CLASSES, {}, "ElectraForSequenceClassification"),
    ("roberta-base", WORDS, {}, "RobertaForMaskedLM"),
    ("roberta-base", WORDS, {"activation": "silu"}, "BertForMaskedLM"),
    ("roberta-base", CLASSES, {}, "RobertaForSequenceClassification"),
    ("roberta-base", VERDICTS, {}, "ElectraForPreTraining"),
    ("distilbert-base", WORDS, {}, "DistilBertForMaskedLM"),
    ("distilbert-base", CLASSES, {}, "DistilBertForSequenceClassification"),
    ("albert-base", PAIRS, {}, "AlbertForPreTraining"),
    ("modern-tiny", WORDS, {}, "ModernBertForMaskedLM"),
    ("modern-tiny", WORDS, {"layers": 1, "tied_output": False}, "ModernBertForMaskedLM"),
    ("modern-tiny", WORDS, {"layers": 3, "global_every": 2, "local_reach": 3, "bias": True}, "ModernBertForMaskedLM"),
    ("modern-nano", WORDS, {"layers": 3}, "ModernBertForMaskedLM"),
    ("modern-tiny", VERDICTS, {}, "ModernBertModel"),
    ("modern-tiny", CLASSES, {}, "ModernBertForSequenceClassification"),
    ("modern-tiny", ["tagger_transform", "tagger"], {}, "ModernBertForTokenClassification"),
    ("modern-tiny", ["tagger_transform", "span_head"], {}, "ModernBertForQuestionAnswering"),
    ("t5-small", WORDS, {"decoder_layers": 1}, "T5ForConditionalGeneration"),
    ("t5-small", WORDS, {"scale_output": False, "gated": True, "activation": "gelu"}, "T5ForConditionalGeneration"),
    ("t5-1.1-small", WORDS, {}, "T5ForConditionalGeneration"),
    ("t5-1.1-small", WORDS, {"scale_output": True}, "T5ForConditionalGeneration"),
    ("t5-small", CLASSES, {}, "T5ForSequenceClassification"),
    ("t5-1.1-small", CLASSES, {"labels": ()}, "T5ForSequenceClassification"),
    ("t5-1.1-small", ["tagger"], {}, "T5ForTokenClassification"),
    ("t5-1.1-small", ["span_head"], {}, "T5ForQuestionAnswering"),
    ("llama-tiny", WORDS, {}, "LlamaForCausalLM"),
    ("llama-tiny", ["classifier"], {}, "LlamaForSequenceClassification"),
    ("llama-2-7b", ["tagger"], {}, "LlamaForTokenClassification"),
    ("llama-tiny", ["span_head"], {}, "LlamaForQuestionAnswering"),
    ("llama-3.1-8b", WORDS, {"rotary_scaling": RotaryScaling(original_length=16), "head_width": 8}, "LlamaForCausalLM"),
]


@pytest.mark.parametrize(("name", "heads", "changes", "class_name"), CASES)
def test_same_ids_and_logits(name, heads, changes, class_name, small_model, texts, logit_error, tmp_path):
    transformers = pytest.importorskip("transformers")
    model = small_model(name, heads, **changes)
    out = export(model, tmp_path / "out")
    assert json.loads((out / "config.json").read_text())["architectures"] == [class_name]
    peer, report = getattr(transformers, class_name).from_pretrained(out, output_loading_info=True)
    assert not any(report.values())

    inputs = transformers.AutoTokenizer.from_pretrained(out)(texts[:3], texts[3:6])
    encoded = model.tokenizer.framed_for(model.config.architecture).encode_inputs(texts[:3], texts[3:6])
    assert inputs["input_ids"] == [row.ids for row in encoded]
    assert inputs.get("token_type_ids") == ([row.segments for row in encoded] if model.config.segments > 1 else None)
    inputs = transformers.AutoTokenizer.from_pretrained(out).pad(inputs)
    assert logit_error(model, peer, inputs) < 1e-5

    # What Transformers itself saves, in the current form of its config, comes back too.
    peer.save_pretrained(tmp_path / "saved")
    model.tokenizer.save(tmp_path / "saved")
    returned = read_model(tmp_path / "saved")
    assert returned.labels == model.labels
    assert logit_error(returned, peer, inputs) < 1e-5


def test_a_classifier_whose_tokenizer_pads_with_the_end_token(small_model, texts, logit_error, tmp_path):
    transformers = pytest.importorskip("transformers")
    model = small_model("llama-tiny", ["classifier"])
    model.tokenizer.framed_for("decoder").save(tmp_path / "tokenizer")
    file = tmp_path / "tokenizer" / "tokenizer_config.json"
    file.write_text(
        json.dumps({key: value for key, value in json.loads(file.read_text()).items() if key != "pad_token"})
    )
    model = replace(model, tokenizer=load_tokenizer(file.parent))
    assert model.tokenizer.special.pad == model.tokenizer.special.end

    out = export(model, tmp_path / "out")
    inputs = transformers.AutoTokenizer.from_pretrained(out)([*texts[:3], f"{texts[0]}[SEP]"], padding=True)
    peer = transformers.AutoModelForSequenceClassification.from_pretrained(out)
    assert logit_error(model, peer, inputs) < 1e-5
    assert logit_error(read_model(out), peer, inputs) < 1e-5


@pytest.mark.parametrize("name", ["llama-tiny", "t5-small"])
def test_generation_settings_and_chat_template(name, small_model, tmp_path):
    transformers = pytest.importorskip("transformers")
    model, template = small_model(name), "{% for message in messages %}{{ message.content }}?{% endfor %}"
    model.tokenizer.framed_for(model.config.architecture).save(tmp_path / "tokenizer")
    (tmp_path / "tokenizer" / "chat_template.jinja").write_text(template)
    model = replace(model, tokenizer=load_tokenizer(tmp_path / "tokenizer"))

    out, special = export(model, tmp_path / "out"), model.tokenizer.special
    settings = transformers.GenerationConfig.from_pretrained(out)
    assert (settings.eos_token_id, settings.pad_token_id) == (special.end, special.pad)
    assert settings.decoder_start_token_id == (special.pad if name == "t5-small" else None)
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == template
