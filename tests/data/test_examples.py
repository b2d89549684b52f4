import numpy as np
import pytest
from sklearn.ensemble import ExtraTreesClassifier

from isoflop.data.examples import Packed, SentencePairs
from isoflop.data.shuffling import shuffled
from isoflop.data.store import prepare
from isoflop.errors import UserError

EXAMPLES = [Packed(48), Packed(48, framed=False), SentencePairs(48, "random"), SentencePairs(48, "swap")]


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000])
def test_every_epoch_is_a_permutation(count):
    for epoch in (0, 1, 10**12):
        assert sorted(shuffled(epoch * count + np.arange(count), count, seed=3)) == list(range(count))


def test_orders_are_unrelated():
    indices = np.arange(5000)
    orders = [indices, shuffled(indices, 5000, 0), shuffled(indices, 5000, 1), shuffled(indices + 5000, 5000, 0)]
    assert np.abs(np.corrcoef([*orders, np.roll(orders[1], 1)]) - np.eye(5)).max() < 0.05


@pytest.mark.parametrize("example", EXAMPLES, ids=str)
def test_rows_depend_on_seed_and_index_alone(example, store):
    indices = np.array([5, 0, 10**15, 77])
    batch = example.batch(store, "train", 1, indices)
    for row in range(4):
        alone = example.batch(store, "train", 1, indices[row : row + 1])
        assert all(np.array_equal(alone[key][0], batch[key][row]) for key in batch)
    assert not np.array_equal(batch["tokens"], example.batch(store, "train", 2, indices)["tokens"])


@pytest.mark.parametrize("example", EXAMPLES, ids=str)
def test_arrays_agree_with_the_placeholder_and_the_pieces(example, store):
    batch = example.batch(store, "validation", 0, np.arange(16))
    layouts = [{key: (array.shape, array.dtype) for key, array in b.items()} for b in (batch, example.placeholder(16))]
    assert layouts[0] == layouts[1]
    pieces = np.array([store.tokenizer.pieces(row) for row in batch["tokens"]])
    assert np.array_equal(batch["mask"], pieces != "[PAD]")
    assert (np.diff(batch["mask"].astype(int)) <= 0).all()
    assert np.array_equal(batch["content"], ~np.strings.startswith(pieces, "["))
    assert np.array_equal(batch["word_starts"], batch["mask"] & ~np.strings.startswith(pieces, "##"))


def test_an_epoch_of_packed_windows_is_the_stream(store):
    stream = store.split("train").tokens
    count = Packed(34).count(store, "train")
    tokens = Packed(34).batch(store, "train", 0, count + np.arange(count))["tokens"]
    assert sorted(tokens[:, 1:-1].tolist()) == sorted(np.resize(stream, (count, 32)).tolist())
    assert 0 <= count * 32 - len(stream) < 32
    assert (tokens[:, [0, -1]] == [store.tokenizer.special.start, store.tokenizer.special.end]).all()


def runs(batch, row):
    return [tuple(batch["tokens"][row][batch["content"][row] & (batch["segments"][row] == side)]) for side in (0, 1)]


@pytest.mark.parametrize("negative", ["random", "swap"])
def test_pairs_are_whole_sentences_with_the_right_labels(negative, store, sentences):
    encoded = [store.tokenizer.encode(document) for document in sentences]
    places = {
        tuple(token for sentence in document[first:after] for token in sentence): (number, first, after)
        for number, document in enumerate(encoded)
        for first in range(len(document))
        for after in range(first + 1, len(document) + 1)
    }
    example = SentencePairs(64, negative)
    batch = example.batch(store, "train", 0, np.arange(example.count(store, "train")))
    seen = set()
    for row, label in enumerate(batch["pair_labels"]):
        first, second = (places[run] for run in runs(batch, row))
        if label and negative == "random":
            assert first[0] != second[0]
            continue
        if label:
            first, second = second, first
        assert (first[0], first[2]) == (second[0], second[1])
        following = encoded[first[0]][second[2] : second[2] + 1]
        assert not following or batch["mask"][row].sum() + len(following[0]) > 64
        assert (first, second) not in seen
        seen.add((first, second))
    assert batch["pair_labels"].mean() == pytest.approx(0.5, abs=0.06)
    assert batch["content"].sum() > 0.8 * store.tokens("train")


@pytest.mark.parametrize("negative", ["random", "swap"])
def test_lengths_do_not_tell_the_label(negative, store):
    example = SentencePairs(64, negative)
    batch = example.batch(store, "train", 0, np.arange(10 * example.count(store, "train")))
    second = batch["segments"].sum(axis=1)
    first = batch["mask"].sum(axis=1) - second
    labels = batch["pair_labels"]
    for lengths in (first, second, first - second, first + second):
        assert abs(np.corrcoef(lengths, labels)[0, 1]) < 0.04
    shapes = np.stack([first, second], axis=1) // 6  # finer, and the trees would learn so few windows by heart
    model = ExtraTreesClassifier(5, random_state=0).fit(shapes[::2], labels[::2])
    assert model.score(shapes[1::2], labels[1::2]) < 0.53


@pytest.mark.parametrize("example", EXAMPLES, ids=str)
def test_split_shorter_than_a_window(example, tokenizer, write_corpus, tmp_path):
    store = prepare([write_corpus(["Baba dada. Fafa!", "Gaga kaka. Lala mama."])], tokenizer, tmp_path)
    for split in ("train", "validation"):
        assert example.batch(store, split, 0, np.arange(8))["content"].any(axis=1).all()


def test_impossible_requests(tokenizer, write_corpus, tmp_path):
    store = prepare([write_corpus(["Baba dada."])], tokenizer, tmp_path)
    for example, split, message in [
        (Packed(8), "validation", "is empty"),
        (Packed(2), "train", "no room"),
        (Packed(8), "valid", "Did you mean 'validation'"),
        (SentencePairs(16, "swap"), "train", "two sentences"),
    ]:
        with pytest.raises(UserError, match=message):
            example.batch(store, split, 0, np.arange(2))
