import itertools
import random
import shutil
from collections import Counter

import pytest
import scipy.stats

from isoflop.data import encoding
from isoflop.data import store as store_module
from isoflop.data.store import SPLITS, _choose_validation, is_store, open_store, prepare
from isoflop.data.tokenizer import load_tokenizer
from isoflop.data.tokenizer_training import train_tokenizer
from isoflop.errors import UserError


def stored_sentences(store):
    """The ids of every sentence of every document, in both splits."""
    return [
        [split.tokens[start:end].tolist() for start, end in itertools.pairwise(split.sentences[first : after + 1])]
        for split in map(store.split, SPLITS)
        for first, after in itertools.pairwise(split.documents)
    ]


def with_end(tokenizer, sentences):
    ids = tokenizer.encode(sentences)
    ids[-1].append(tokenizer.special.end)
    return ids


def test_store_holds_every_sentence_of_every_document(store, tokenizer, sentences):
    assert sorted(stored_sentences(store)) == sorted(with_end(tokenizer, document) for document in sentences)
    assert store.tokens("validation") / sum(map(store.tokens, SPLITS)) == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram"])
def test_one_long_document_across_batches(kind, sentences, write_corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "BATCH_CHARACTERS", 5_000)
    novel = list(itertools.chain.from_iterable(sentences[:60]))
    corpus = write_corpus([" ".join(novel)])
    tokenizer = train_tokenizer([corpus], kind, 200, tmp_path / "tokenizer")
    store = prepare([corpus], tokenizer, tmp_path / "store")
    assert stored_sentences(store) == [with_end(tokenizer, novel)]
    assert store.tokens("validation") == 0


def test_ids_beyond_sixteen_bits(write_corpus, tmp_path):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(5, 66_000))]
    (tmp_path / "vocab.txt").write_text("\n".join(pieces))
    store = prepare([write_corpus(["65999 7"])], tmp_path / "vocab.txt", tmp_path / "store")
    assert store.split("train").tokens.tolist() == [65_999, 7, 3]


def test_validation_split_of_any_small_corpus():
    generator = random.Random(0)
    for _ in range(300):
        texts = [f"{number} " * generator.choice([1, 5, 1000]) for number in range(generator.randint(1, 8))]
        documents = generator.choices(texts, k=generator.randint(1, 12))
        share = generator.choice([0.001, 0.1, 0.9])
        held_out = set(itertools.compress(documents, _choose_validation(documents, share)[0]))
        training = set(itertools.compress(documents, ~_choose_validation(documents, share)[0]))
        assert training and not training & held_out
        assert bool(held_out) == (len(set(documents)) > 1)
        assert held_out == set(itertools.compress(documents[::-1], _choose_validation(documents[::-1], share)[0]))


def test_huge_document_stays_in_training(documents):
    for number in range(30):
        assert not _choose_validation([f"{number} " * 20_000, "x" * 50_000, *documents], 0.05)[0][:2].any()


def test_preparing_again(store, corpus, tokenizer, write_corpus, tmp_path):
    other = train_tokenizer([corpus], "wordpiece", 200, tmp_path / "other")
    written = {path: path.stat().st_mtime_ns for path in store.folder.rglob("*")}
    assert prepare([corpus], store.folder, store.folder, 0.1).hash == store.hash
    with pytest.raises(UserError, match="another tokenizer"):
        prepare([corpus], other, store.folder, 0.1)
    with pytest.raises(UserError, match="another corpus"):
        prepare([write_corpus(["Other"])], tokenizer, store.folder, 0.1)
    with pytest.raises(UserError, match="another tokenizer"):
        store.require_tokenizer(other)
    store.require_tokenizer(load_tokenizer(store.folder))
    assert written == {path: path.stat().st_mtime_ns for path in store.folder.rglob("*")}
    assert prepare([shutil.copy(corpus, tmp_path)], tokenizer, tmp_path / "elsewhere", 0.1).hash == store.hash


def test_broken_corpus_leaves_nothing_behind(tokenizer, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{')
    with pytest.raises(UserError, match="line 2"):
        prepare([tmp_path], tokenizer, tmp_path / "store")
    assert [path.name for path in tmp_path.iterdir()] == ["a.jsonl"]
    assert not is_store(tmp_path)
    with pytest.raises(UserError, match="not a token store"):
        open_store(tmp_path)


@pytest.mark.parametrize("name", ["train.tokens.bin", "validation.sentences.bin", "manifest.json"])
def test_truncated_store(name, store, tmp_path):
    folder = shutil.copytree(store.folder, tmp_path / "copy")
    (folder / name).write_bytes((folder / name).read_bytes()[:-8])
    with pytest.raises(UserError, match="damaged"):
        open_store(folder)


def test_unigram_entropy_is_exact_for_a_small_store_and_close_from_a_sample(store, monkeypatch):
    exact = scipy.stats.entropy(list(Counter(store.split("train").tokens.tolist()).values()))
    assert open_store(store.folder).unigram_entropy() == pytest.approx(exact)
    monkeypatch.setattr(store_module, "SAMPLE_RUNS", 100)
    monkeypatch.setattr(store_module, "SAMPLE_RUN", store.tokens("train") // 300)
    assert 0 < abs(open_store(store.folder).unigram_entropy() - exact) < 0.1
