import io
import json
import random

import numpy as np
import pytest
import sentencepiece
import tokenizers

from isoflop.data import encoding
from isoflop.data.documents import read_documents
from isoflop.data.encoding import DOCUMENT_END, SENTENCE_START, encode_documents
from isoflop.data.sentences import passages, sentence_starts
from isoflop.data.store import prepare
from isoflop.data.tokenizer import load_tokenizer
from isoflop.data.tokenizer_training import KINDS, train_tokenizer
from isoflop.data.words import WHOLE, word_pattern

WORDS = ["The", "cat", "sat", "Mr", "it's", "'ll", "1984", "Größe", "İz", "ΟΔΟΣ", "ﬁn", "北京", "大", "です", "ﾃﾞ", "กำ"]
SPACES = [*"      \n\n\t\r\x0b\x0c\x1c\x85\xa0\u2003\u2028\u3000", "  ", "\n\n", "    "]
PUNCTUATION = [*'.,;:!?")(-<。！」´▁', ". ", ". ", '." ', "''", "``"]
ODD = [*"\x00\x01\x7f\xad\u0301\u0323\u0338\u0600\u200b\u200d\ufeff\ufffd\uff9e\uf900\u1100\u1161😀", "[MASK]", "</s>"]
PUBLISHED = [
    "google-bert/bert-base-uncased",
    "google-bert/bert-base-multilingual-cased",
    "google-t5/t5-small",
    "albert/albert-base-v2",
    "FacebookAI/roberta-base",
    "answerdotai/ModernBERT-base",
    "HuggingFaceTB/SmolLM2-135M",
]


def odd_documents(count):
    generator = random.Random(0)
    parts = [*WORDS * 3, *SPACES, *PUNCTUATION, *ODD, "x" * 101]
    texts = ("".join(generator.choices(parts, k=generator.choice([1, 3, 30, 30, 100]))) for _ in range(count))
    return [*filter(None, map(str.strip, texts)), "".join(generator.choices(parts, k=3000)).strip()]


def from_whole_passages(tokenizer, document):
    """What the tokenizer itself says, with no text cut into words."""
    marked, parts = [], list(passages(document, tokenizer.space))
    for text, encoded in zip(parts, tokenizer.encode_with_offsets(parts), strict=True):
        starts = set(map(encoded.char_to_token, sentence_starts(text)))
        marked += [token | SENTENCE_START * (place in starts) for place, token in enumerate(encoded.ids)]
    return [*marked, tokenizer.special.end | DOCUMENT_END]


def assert_exact(tokenizer, documents, folder, by_word=True):
    tokenizer.save(folder)
    assert (word_pattern(json.loads((folder / "tokenizer.json").read_bytes())) is not WHOLE) == by_word
    marked = np.frombuffer(b"".join(encode_documents(documents, folder, tokenizer.space, 0)), np.uint32)
    each = np.split(marked, np.flatnonzero(marked >= DOCUMENT_END)[:-1] + 1)
    for document, ids in zip(documents, each, strict=True):
        assert ids.tolist() == from_whole_passages(tokenizer, document), ascii(document)

    library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    edges = ["", " ", "  ", "\n", "[MASK] ", " <mask>", "<s>", "<extra_id_0> ", *PUNCTUATION[:3]]
    texts = [edges[row % 11] + text[:200] * (row % 7 > 0) + edges[row // 11 % 11] for row, text in enumerate(documents)]
    for pairs in (None, texts[::-1]):
        wanted = library.encode_batch(list(zip(texts, pairs, strict=True)) if pairs else texts)
        for text, ours, theirs in zip(texts, tokenizer.encode_inputs(texts, pairs), wanted, strict=True):
            assert (ours.ids, ours.segments) == (theirs.ids, theirs.type_ids), ascii(text)


@pytest.mark.parametrize("kind", KINDS)
def test_trained_tokenizers_give_the_same_ids_word_by_word(kind, write_corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "BATCH_CHARACTERS", 5_000)
    monkeypatch.setattr(encoding, "CACHE_BYTES", 200_000)
    monkeypatch.setattr("isoflop.data.tokenizer.TEXTS_AT_ONCE", 50)
    monkeypatch.setattr("isoflop.data.tokenizer.REMEMBERED_CHARACTERS", 5_000)
    corpus = write_corpus(odd_documents(100))
    tokenizer = train_tokenizer([corpus], kind, 400, tmp_path / "trained", lowercase=kind != "bpe")
    assert_exact(tokenizer, odd_documents(600), tmp_path / "saved")


@pytest.mark.parametrize(("size", "lowercase"), [(700, True), (2100, False)], ids=["unknown words", "byte fallback"])
def test_text_without_spaces_gives_the_same_ids_in_segments(size, lowercase, write_corpus, tmp_path):
    generator, characters = random.Random(0), [chr(0x4E00 + 7 * index) for index in range(400)]
    words = ["".join(generator.choices(characters, k=generator.randint(1, 4))) for _ in range(900)]
    parts = [*words, *"。！，」 \n" * 25, *WORDS, *"Ａ１…か\u3099ㄱㅏ가각", *ODD]
    texts = ["".join(generator.choices(parts, k=40)).strip() for _ in range(800)]
    tokenizer = train_tokenizer([write_corpus(texts[:400])], "bpe", size, tmp_path / "trained", lowercase)
    unseen = [text.replace(characters[0], "鼎鼐").replace(characters[1], "。鼎") for text in texts[400:]]
    assert_exact(tokenizer, [*unseen, *odd_documents(300)], tmp_path / "saved")
    encoder = encoding.WordEncoder(tmp_path / "saved")
    encoder.encode(["".join(words)])
    assert len(encoder._segments) > 50


def test_sentencepiece_normalisation_gives_the_same_ids_word_by_word(documents, tmp_path):
    model = io.BytesIO()
    options = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "num_threads": 1, "minloglevel": 2}
    texts = iter([*documents[:30], *WORDS * 20])
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=texts, model_writer=model, vocab_size=200, **options)
    (tmp_path / "spiece.model").write_bytes(model.getvalue())
    assert_exact(load_tokenizer(tmp_path / "spiece.model"), odd_documents(600), tmp_path / "saved")


@pytest.mark.parametrize(
    ("options", "added", "by_word"),
    [
        ({}, [], True),
        ({}, ["   ", "cat"], True),
        ({}, ["cat sat"], False),
        ({"use_regex": False}, [], False),
        ({"add_prefix_space": True}, [], False),
    ],
)
def test_byte_level_text_is_cut_only_where_that_is_exact(options, added, by_word, tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(**{"add_prefix_space": False} | options)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=600, special_tokens=["<|endoftext|>"], show_progress=False)
    backend.train_from_iterator(odd_documents(200), trainer)
    backend.add_tokens(added)
    backend.save(str(tmp_path / "tokenizer.json"))
    assert_exact(load_tokenizer(tmp_path / "tokenizer.json"), odd_documents(400), tmp_path / "saved", by_word)


@pytest.mark.hub
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_tokenizers_give_the_same_ids_word_by_word(name, tmp_path):
    assert_exact(load_tokenizer(name), odd_documents(3000), tmp_path)


@pytest.mark.slow
@pytest.mark.shared_data
@pytest.mark.parametrize("kind", KINDS)
def test_real_languages_give_the_same_ids_word_by_word(kind, shared_data, write_corpus, tmp_path):
    files = sorted((shared_data / "multilingual").glob("*.txt"))
    documents = [document for file in files for document in list(read_documents([file]))[:200]]
    tokenizer = train_tokenizer([write_corpus(documents[::4])], kind, 5000, tmp_path / "trained", lowercase=True)
    assert_exact(tokenizer, documents, tmp_path / "saved")


@pytest.fixture
def two_helpers(monkeypatch):
    monkeypatch.setattr(encoding, "BATCH_CHARACTERS", 3_000)
    monkeypatch.setattr(encoding, "CHARACTERS_PER_PROCESS", 1)
    monkeypatch.setattr(encoding, "_cores", lambda: 2)


def test_helper_processes_write_the_same_store(two_helpers, store, corpus, tokenizer, tmp_path):
    assert prepare([corpus], tokenizer, tmp_path / "store", 0.1).hash == store.hash


def test_a_helper_that_dies_is_an_error(two_helpers, documents, tmp_path):
    with pytest.raises(ChildProcessError, match="ended early"):
        list(encode_documents(documents, tmp_path / "no tokenizer", "", 100))
