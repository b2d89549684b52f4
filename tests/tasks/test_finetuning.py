import numpy as np
import pytest

import isoflop
from isoflop.objectives.finetuning import Labelled
from isoflop.runs.folder import RunFolder
from isoflop.tasks.encoding import Example, Examples, encode
from isoflop.tasks.task import Split

SETTINGS = {"batch": 8, "length": 16, "devices": 1}


@pytest.fixture(scope="module")
def model(toy, tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("model")
    isoflop.pretrain("modern-micro", "mlm", toy / "corpus.txt", out, tiny | {"steps": 20})
    return out


@pytest.mark.parametrize(
    ("task", "metric", "head"),
    [("mood", "accuracy", "classifier"), ("STS-B", "pearson", "classifier"), ("tags", "accuracy", "tagger")],
)
def test_each_kind_of_task_is_learnt(model, toy, tmp_path, task, metric, head):
    result = isoflop.finetune(model, toy / "tasks" / task, tmp_path, SETTINGS)
    assert result["metrics"][metric] > 0.9
    assert {"backbone", head} <= isoflop.load(tmp_path).parameters.keys()


def test_a_cap_on_rows_limits_what_is_read(model, toy, tmp_path):
    result = isoflop.finetune(model, toy / "tasks/tags", tmp_path, SETTINGS | {"max_rows": 10, "epochs": 3})
    assert result["steps"] == 3 * 2
    assert RunFolder(tmp_path).metrics()[-1]["tokens"] == 3 * 10 * (4 + 2)


def test_every_word_of_a_long_sentence_is_tagged_once(model):
    tokenizer, generator = isoflop.load_tokenizer(model), np.random.default_rng(0)
    words = tuple(generator.choice(["film", "goodbad", "thea" * 9], 60))
    examples = encode(Split([words], [list(range(60))]), "tagging", tokenizer, 12)
    assert max(len(example.ids) for example in examples) <= 12
    assert [tag for example in examples for tag in example.target] == list(range(60))
    first_pieces = [example.ids[start] for example in examples for start in example.word_starts]
    assert first_pieces == [pieces[0] for pieces in tokenizer.encode_words([words])[0]]


@pytest.mark.parametrize("count", [1, 7, 8, 333])
def test_an_epoch_counts_every_row_once(count):
    generator = np.random.default_rng(count)
    rows = [Example(row, [5] * size, [0] * size, row) for row, size in enumerate(generator.integers(1, 100, count))]
    examples = Examples(rows, Labelled(100, per_token=False, dtype=np.int32), pad=0, shortest=16)
    order = examples.shuffled(8, generator)
    for _ in range(2):
        batches = [examples.batch(next(order), 8) for _ in range(-(-count // 8))]
        assert sorted(np.concatenate([batch["targets"][batch["counted"]] for batch in batches])) == list(range(count))
        assert sum(batch["mask"][batch["counted"]].sum() for batch in batches) == examples.lengths.sum()
