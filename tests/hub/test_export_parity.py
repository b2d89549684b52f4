"""A model made here, with a tokenizer made here, gives the same ids and logits in Transformers."""

import json

import pytest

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
    ("modern-tiny", VERDICTS, {}, "ModernBertModel"),
    ("modern-tiny", CLASSES, {}, "ModernBertForSequenceClassification"),
    ("modern-tiny", ["tagger_transform", "tagger"], {}, "ModernBertForTokenClassification"),
    ("modern-tiny", ["tagger_transform", "span_head"], {}, "ModernBertForQuestionAnswering"),
    ("t5-small", WORDS, {"decoder_layers": 1}, "T5ForConditionalGeneration"),
    ("t5-small", WORDS, {"scale_output": False, "gated": True, "activation": "gelu"}, "T5ForConditionalGeneration"),
    ("t5-1.1-small", WORDS, {}, "T5ForConditionalGeneration"),
    ("t5-1.1-small", WORDS, {"scale_output": True}, "T5ForConditionalGeneration"),
    ("llama-tiny", WORDS, {}, "LlamaForCausalLM"),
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
