import itertools
import random
from collections import Counter

import numpy as np
import pytest
import scipy.stats

from isoflop.data.examples import Packed, SentencePairs
from isoflop.data.mixtures import MixedStore, deal
from isoflop.data.store import prepare
from isoflop.data.tokenizer import load_tokenizer
from isoflop.errors import UserError

LETTERS, SIZES, WEIGHTS = "abc", (300, 100, 40), (0.2, 0.5, 0.3)
EXAMPLES = [Packed(16), Packed(16, framed=False), SentencePairs(16, "random"), SentencePairs(16, "swap")]


@pytest.fixture(scope="module")
def make_store(write_corpus, tmp_path_factory):
    vocabulary = tmp_path_factory.mktemp("words") / "vocab.txt"
    words = [f"{letter}{number}" for letter in LETTERS for number in range(100)]
    vocabulary.write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", *words]))
    tokenizer = load_tokenizer(vocabulary)
    return lambda documents, share=0.2: prepare(
        [write_corpus(documents)], tokenizer, tmp_path_factory.mktemp("store"), share
    )


def texts(letter, count):
    """Documents whose every word starts with the letter."""
    generator = random.Random(letter)
    return [
        " ".join(" ".join(f"{letter}{generator.randrange(100)}" for _ in range(4)) + "." for _ in range(sentences))
        for sentences in generator.choices(range(2, 7), k=count)
    ]


@pytest.fixture(scope="module")
def stores(make_store):
    return [make_store(texts(letter, size)) for letter, size in zip(LETTERS, SIZES, strict=True)]


@pytest.fixture(scope="module")
def mixture(stores):
    return MixedStore(list(zip(stores, WEIGHTS, strict=True)))


def letters(store, batch):
    """The part that each row is from."""
    found = [{piece[0] for piece in store.tokenizer.pieces(row)} & set(LETTERS) for row in batch["tokens"]]
    assert all(len(row) == 1 for row in found)
    return np.array([row.pop() for row in found])


def stored_documents(store, split):
    arrays = store.split(split)
    return [
        tuple(tuple(arrays.tokens[start:end]) for start, end in itertools.pairwise(arrays.sentences[first : after + 1]))
        for first, after in itertools.pairwise(arrays.documents)
    ]


def test_any_weights_are_dealt_evenly_and_each_part_in_order():
    generator = np.random.default_rng(0)
    for _ in range(200):
        shares = generator.dirichlet(np.full(generator.integers(1, 13), generator.choice([0.3, 5])))
        start = int(generator.choice([0, 0, 10**6, 10**15]))
        dealt = list(deal(start + np.arange(1000), shares.tolist()))
        assert sorted(np.concatenate([rows for rows, _ in dealt])) == list(range(1000))
        for share, (rows, places) in zip(shares, dealt, strict=True):
            assert (np.diff(places) == 1).all() and (start or not places[:1].any())
            errors = np.cumsum(np.isin(np.arange(1000), rows)) - share * np.arange(1, 1001)
            assert np.abs(errors).max() < len(shares) * (1 if start else 0.5)


@pytest.mark.parametrize("split", ["train", "validation"])
@pytest.mark.parametrize("example", EXAMPLES, ids=str)
def test_shares_match_the_weights_in_a_short_run(example, split, mixture):
    counts = Counter(letters(mixture, example.batch(mixture, split, 0, np.arange(208))))
    assert [counts[letter] / 208 for letter in LETTERS] == pytest.approx(WEIGHTS, rel=0.01)


@pytest.mark.parametrize("example", EXAMPLES, ids=str)
def test_any_subset_of_indices_gives_the_same_rows(example, mixture):
    indices = 10**6 * 32 + np.arange(32)
    whole = example.batch(mixture, "train", 3, indices)
    assert {key: array.dtype for key, array in whole.items()} == {
        key: array.dtype for key, array in example.placeholder(32).items()
    }
    for rows in ([7], [31, 0, 5], list(range(16, 32))):
        part = example.batch(mixture, "train", 3, indices[rows])
        assert all(np.array_equal(part[key], whole[key][rows]) for key in whole)


def test_no_part_repeats_before_its_epoch_ends(mixture, stores):
    example = Packed(16)
    batch = example.batch(mixture, "train", 1, np.arange(3000))
    origins = letters(mixture, batch)
    for letter, store in zip(LETTERS, stores, strict=True):
        count = example.count(store, "train")
        epoch = example.batch(store, "train", 0, np.arange(count))["tokens"]
        assert sorted(batch["tokens"][origins == letter][:count].tolist()) == sorted(epoch.tolist())
    first_epoch = batch["tokens"][: example.count(mixture, "train") + 10].tolist()
    first_repeat = next(row for row, tokens in enumerate(first_epoch) if tokens in first_epoch[:row])
    assert first_repeat == pytest.approx(example.count(mixture, "train"), abs=5)
    assert mixture.tokens("train") == round(stores[2].tokens("train") / 0.3)


def test_hash_follows_the_weights_but_not_their_scale_or_order(mixture, stores):
    same = MixedStore(list(zip(stores, (2, 5, 3), strict=True))[::-1])
    other = MixedStore(list(zip(stores, (2, 3, 5), strict=True)))
    assert mixture.hash == same.hash != other.hash
    assert mixture.manifest["inputs"]["corpus"] != other.manifest["inputs"]["corpus"]
    assert np.array_equal(*(Packed(16).batch(each, "train", 0, np.arange(9))["tokens"] for each in (mixture, same)))


def test_a_document_in_two_parts_never_straddles_the_splits(make_store):
    shared = texts("a", 200)
    first, second = make_store(shared, 0.3), make_store(shared[:150] + texts("b", 100), 0.1)
    training = {*stored_documents(first, "train"), *stored_documents(second, "train")}
    assert training & set(stored_documents(first, "validation"))
    for part, _ in MixedStore([(first, 1), (second, 1)]).parts("validation"):
        before = stored_documents(first if part.hash == first.hash else second, "validation")
        assert stored_documents(part, "validation") == [document for document in before if document not in training]


def test_a_part_without_validation_is_left_out_of_it(make_store, stores, caplog):
    single = make_store(texts("b", 1))
    mixed = MixedStore([(stores[0], 1), (single, 1)])
    assert set(letters(mixed, Packed(16).batch(mixed, "validation", 0, np.arange(8)))) == {"a"}
    assert "leaves it out" in caplog.text
    assert MixedStore([(single, 1), (make_store(texts("c", 1)), 1)]).tokens("validation") == 0


def test_unigram_entropy_is_that_of_the_batches(mixture):
    tokens = Packed(16, framed=False).batch(mixture, "train", 0, np.arange(20_000))["tokens"]
    assert mixture.unigram_entropy() == pytest.approx(scipy.stats.entropy(np.bincount(tokens.ravel())), abs=0.01)


def test_mistakes_are_found_at_the_first_batch(make_store, stores, store):
    with pytest.raises(UserError, match="different tokenizers"):
        MixedStore([(stores[0], 1), (store, 1)])
    rare = MixedStore([(stores[0], 1), (make_store(["b1 b2", "b3"]), 1e-6)])
    with pytest.raises(UserError, match="two sentences in a row"):
        SentencePairs(16, "swap").batch(rare, "train", 0, np.arange(8))
