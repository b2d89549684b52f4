"""A run's folder, loaded and exported, gives the same ids and logits in Transformers."""

import json

import pytest

import isoflop

pytestmark = pytest.mark.peer

NARROW = {"model.embedding_width": 16}
TEXTS = ["The good film ends.", "Every poor tale drags. A fine song starts."]


@pytest.fixture(scope="module")
def store(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    isoflop.train_tokenizer([toy / "corpus.txt"], "unigram", 100, folder / "tokenizer")
    isoflop.prepare([toy / "corpus.txt"], folder / "tokenizer", folder / "store")
    return folder / "store"


@pytest.mark.parametrize(
    ("name", "objective", "changes", "class_name"),
    [
        ("modern-micro", "rtd", {"objective.sharing": "disentangled"}, "ModernBertModel"),
        ("t5-tiny", "span_corruption", {}, "T5ForConditionalGeneration"),
        ("llama-tiny", "causal_lm", {}, "LlamaForCausalLM"),
        ("bert-base", "mlm_nsp", {"length": 48}, "BertForPreTraining"),
        ("roberta-base", "mlm", {}, "RobertaForMaskedLM"),
        ("distilbert-base", "mlm", {}, "DistilBertForMaskedLM"),
        ("albert-base", "mlm_sop", NARROW | {"length": 48}, "AlbertForPreTraining"),
        ("electra-small", "rtd", NARROW, "ElectraForPreTraining"),
    ],
)
def test_same_ids_and_logits(name, objective, changes, class_name, store, tiny, logit_error, tmp_path):
    transformers = pytest.importorskip("transformers")
    brief = {"steps": 3, "validations": 1, "validation_batches": 1, "optimizer.learning_rate": 0.03}
    isoflop.pretrain(name, objective, store, tmp_path / "run", tiny | brief | changes)
    model = isoflop.load(tmp_path / "run")
    out = isoflop.export(model, tmp_path / "out")
    assert json.loads((out / "config.json").read_text())["architectures"] == [class_name]
    peer, report = getattr(transformers, class_name).from_pretrained(out, output_loading_info=True)
    assert not any(report.values())

    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    ids, end = tokenizer(TEXTS)["input_ids"], model.tokenizer.special.end
    assert ids == [row.ids for row in model.tokenizer.framed_for(model.config.architecture).encode_inputs(TEXTS)]
    assert peer.config.eos_token_id == end
    assert (ids[0][-1] == end) == (objective != "causal_lm")  # a prompt must not close its document
    assert logit_error(model, peer, tokenizer(TEXTS, padding=True)) < 1e-5


@pytest.mark.parametrize(
    ("name", "task", "class_name"),
    [("llama-tiny", "mood", "LlamaForSequenceClassification"), ("t5-tiny", "tags", "T5ForTokenClassification")],
)
def test_a_fine_tuned_run_keeps_its_head_and_labels(name, task, class_name, small_model, toy, logit_error, tmp_path):
    transformers = pytest.importorskip("transformers")
    settings = {"steps": 3, "batch": 8, "length": 32, "devices": 1}
    isoflop.finetune(small_model(name), toy / "tasks" / task, tmp_path / "run", settings)
    model = isoflop.load(tmp_path / "run")
    out = isoflop.export(model, tmp_path / "out")
    peer, report = getattr(transformers, class_name).from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    assert tuple(peer.config.id2label.values()) == model.labels == isoflop.load(out).labels
    assert logit_error(model, peer, transformers.AutoTokenizer.from_pretrained(out)(TEXTS, padding=True)) < 1e-5
