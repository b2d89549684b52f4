"""Ids against Transformers', for published tokenizers and for those trained here."""

import io
import json
import random
import shutil

import pytest
import sentencepiece

from isoflop.data.locations import locate
from isoflop.data.sentences import passages
from isoflop.data.tokenizer import load_tokenizer
from isoflop.data.tokenizer_files import PATTERNS
from isoflop.data.tokenizer_training import KINDS, train_tokenizer

pytestmark = pytest.mark.peer

# Each published tokenizer, with the files that are enough for it without tokenizer.json or any settings.
PUBLISHED = {
    "google-bert/bert-base-uncased": ["vocab.txt"],
    "google-bert/bert-base-cased": ["vocab.txt"],
    "google-bert/bert-base-multilingual-cased": ["vocab.txt"],
    "google/bert_uncased_L-2_H-128_A-2": ["vocab.txt"],
    "distilbert/distilbert-base-uncased": ["vocab.txt"],
    "FacebookAI/roberta-base": [],
    "FacebookAI/xlm-roberta-base": ["sentencepiece.bpe.model"],
    "albert/albert-base-v2": ["spiece.model"],
    "answerdotai/ModernBERT-base": ["tokenizer.json"],
    "google-t5/t5-small": ["spiece.model"],
    "google/flan-t5-small": ["spiece.model"],
    "HuggingFaceTB/SmolLM2-135M": [],
}
PLAIN = [
    *["The", "quick", "fox's", "don't", "U.S.A.", "``so''", "(see)", "£5", "12345", "3.14", "1000000", "a-b", "....."],
    *[
        "Größe",
        "İstanbul'da",
        "ışık",
        "naïve",
        "e\u0301",
        "ﬁne",
        "Ａ１",
        "北京大学。",
        "がぎぐ",
        "ｶﾞ",
        "한국어",
        "Привет",
    ],
    *["😀", "👩‍👩‍👧", "\u200b", "\x00", "\xa0", "\xad", "\ufffd", "▁", "##ing", "x" * 120, "aaaaaaa", "-------", "!!!"],
]
SPECIAL = [
    "[MASK]",
    "<mask>",
    "[SEP]",
    "[CLS]",
    "</s>",
    "<s>",
    "<unk>",
    "<extra_id_0>",
    "<extra_id_7>",
    "<|endoftext|>",
]


def random_texts(words, count=300):
    generator = random.Random(0)
    gaps = [" "] * 8 + ["", "", "  ", "\n", "\t", " \n\n", "     "]
    return [
        "".join(generator.choice(words) + generator.choice(gaps) for _ in range(generator.randrange(12)))
        for _ in range(count)
    ]


def auto_tokenizer(source):
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(str(source))


def assert_same_ids(ours, theirs):
    texts = random_texts(PLAIN + SPECIAL)
    for pairs in (None, texts[::-1]):
        whole = theirs(texts, pairs)["input_ids"]
        for limit in (None, 16, 17):
            expected = theirs(texts, pairs, truncation=bool(limit), max_length=limit, return_token_type_ids=True)
            encoded = ours.encode_inputs(texts, pairs, limit)
            assert [row.ids for row in encoded] == expected["input_ids"]
            assert [row.segments for row in encoded] == expected["token_type_ids"]
            assert [row.truncated for row in encoded] == [len(ids) > (limit or len(ids)) for ids in whole]
    plain = random_texts(PLAIN)
    ids = ours.encode(plain)
    assert ids == theirs(plain, add_special_tokens=False)["input_ids"]
    framed = theirs(plain, plain[::-1], return_token_type_ids=True)
    assert list(map(ours.frame, ids, ids[::-1])) == list(
        zip(framed["input_ids"], framed["token_type_ids"], strict=True)
    )
    assert [ours.frame(row)[0] for row in ids] == theirs(plain)["input_ids"]
    assert ours.size == len(theirs)
    assert set(ours.special.all) >= set(theirs.all_special_ids)
    assert ours.special.mask == theirs.mask_token_id


@pytest.mark.hub
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_tokenizer(name, tmp_path):
    ours, theirs = load_tokenizer(name), auto_tokenizer(name)
    assert_same_ids(ours, theirs)
    assert set(ours.encode([" ".join(SPECIAL)])[0]) & set(ours.special.all) <= {theirs.unk_token_id}
    words = ["The", "antidisestablishment", "of", "1999", "fox's", "Größe"]
    pieces = ours.encode_words([words])[0]
    assert [token for word in pieces for token in word] == theirs(" ".join(words), add_special_tokens=False).input_ids
    assert all(ours.word_starts[word[0]] for word in pieces[1:])
    assert not ours.word_starts[pieces[1][1:]].any()
    document = "".join(random_texts(PLAIN)).strip()
    in_parts = ours.encode(list(passages(document, ours.space)))
    assert [token for part in in_parts for token in part] == ours.encode([document])[0]

    ours.save(tmp_path)
    assert load_tokenizer(tmp_path).hash == ours.hash
    assert_same_ids(ours, auto_tokenizer(tmp_path))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    assert_same_ids(ours, auto_tokenizer(tmp_path))


@pytest.mark.hub
@pytest.mark.parametrize("name", [name for name, files in PUBLISHED.items() if files])
def test_bare_vocabulary(name, tmp_path):
    for file in PUBLISHED[name]:
        shutil.copy(locate(name, PATTERNS) / file, tmp_path)
    ours = load_tokenizer(tmp_path / PUBLISHED[name][0])
    assert_same_ids(ours, auto_tokenizer(name))
    ours.save(tmp_path / "saved")
    assert load_tokenizer(tmp_path / "saved").hash == ours.hash
    assert_same_ids(ours, auto_tokenizer(tmp_path / "saved"))


@pytest.mark.hub
@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "HuggingFaceTB/SmolLM2-135M", "google/flan-t5-small"])
def test_folder_without_tokenizer_json(name, tmp_path):
    shutil.copytree(locate(name, PATTERNS), tmp_path / "old", ignore=lambda _, names: set(names) - set(PATTERNS[1:]))
    assert_same_ids(load_tokenizer(tmp_path / "old"), auto_tokenizer(tmp_path / "old"))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("model_type", ["bert", "modernbert", "t5", "llama"])
def test_trained_tokenizer_beside_any_model(kind, model_type, corpus, tmp_path):
    (tmp_path / "odd.txt").write_text("\n".join(random_texts(PLAIN)), encoding="utf-8")
    ours = train_tokenizer([corpus, tmp_path / "odd.txt"], kind, 2100, tmp_path / "model")
    (tmp_path / "model" / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert_same_ids(ours, auto_tokenizer(tmp_path / "model"))
    assert load_tokenizer(tmp_path / "model").hash == ours.hash


@pytest.mark.parametrize(
    "settings", [{"add_bos_token": True, "legacy": False}, {"add_eos_token": True, "legacy": True}]
)
def test_llama_2_layout(settings, documents, tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(documents),
        model_writer=model,
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer", **settings}))
    ours, theirs = load_tokenizer(tmp_path), auto_tokenizer(tmp_path)
    assert_same_ids(ours, theirs)
    assert ours.encode(documents) == sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(
        documents
    )
    theirs.save_pretrained(tmp_path / "converted")
    assert_same_ids(load_tokenizer(tmp_path / "converted"), auto_tokenizer(tmp_path / "converted"))


@pytest.mark.hub
@pytest.mark.shared_data
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_tokenizer_on_real_text(name, shared_data):
    files = [*sorted(shared_data.glob("multilingual/*.txt")), shared_data / "domain/tweets/val_text.txt"]
    texts = [line for file in files for line in file.read_text(encoding="utf-8").split("\n")[:300]]
    assert [row.ids for row in load_tokenizer(name).encode_inputs(texts)] == auto_tokenizer(name)(texts)["input_ids"]
