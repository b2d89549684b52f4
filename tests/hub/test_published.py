"""Published models against Transformers. `pytest -m hub -s tests/hub/test_published.py` prints the errors."""

import pytest

from isoflop.hub.reading import read_model
from isoflop.hub.writing import export
from isoflop.inference import fill_mask

pytestmark = [pytest.mark.peer, pytest.mark.hub]

PUBLISHED = {
    "google-bert/bert-base-uncased": "BertForPreTraining",
    "FacebookAI/roberta-base": "RobertaForMaskedLM",
    "FacebookAI/xlm-roberta-base": "XLMRobertaForMaskedLM",
    "distilbert/distilbert-base-uncased": "DistilBertForMaskedLM",
    "albert/albert-base-v2": "AlbertForMaskedLM",
    "answerdotai/ModernBERT-base": "ModernBertForMaskedLM",
    "google-t5/t5-small": "T5ForConditionalGeneration",
    "google/flan-t5-small": "T5ForConditionalGeneration",
    "HuggingFaceTB/SmolLM2-135M": "LlamaForCausalLM",
    "dslim/bert-base-NER": "BertForTokenClassification",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "DistilBertForSequenceClassification",
    "distilbert/distilbert-base-cased-distilled-squad": "DistilBertForQuestionAnswering",
}
# The long text outreaches ModernBERT's local attention and T5's last bucket.
TEXTS = ["Paris is the capital of France.", "The river rose in the night, and by morning the bridge was gone. " * 10]
PAIRS = ["It lies on the Seine.", "Nobody crossed."]


def load_peer(source, name):
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return getattr(transformers, name).from_pretrained(source, dtype="float32"), tokenizer(TEXTS, PAIRS, padding=True)


@pytest.mark.parametrize("source", PUBLISHED)
def test_logits(source, logit_error, caplog):
    model = read_model(source)
    assert "Left out" not in caplog.text
    error = logit_error(model, *load_peer(source, PUBLISHED[source]))
    print(f"\n{source}: {error:.1e}")
    assert error < 1e-4


@pytest.mark.parametrize("source", ["albert/albert-base-v2", "google/flan-t5-small"])
def test_export_of_an_import(source, logit_error, tmp_path):
    model = read_model(source)
    assert logit_error(model, *load_peer(export(model, tmp_path / "out"), PUBLISHED[source])) < 1e-4


@pytest.mark.parametrize("source", ["distilbert/distilbert-base-uncased", "FacebookAI/roberta-base"])
def test_fill_mask_agrees_with_the_pipeline(source):
    pipeline = pytest.importorskip("transformers").pipeline("fill-mask", source)
    text = "The capital of France is [MASK]."
    expected = pipeline(text.replace("[MASK]", pipeline.tokenizer.mask_token))
    [candidates] = fill_mask(read_model(source), text)
    assert [each.token for each in candidates] == [each["token_str"].strip() for each in expected]
    assert [each.probability for each in candidates] == pytest.approx([each["score"] for each in expected], abs=1e-4)
