import gzip
import random

import pytest

from isoflop.errors import UserError
from isoflop.tasks.sources import load_tasks
from isoflop.tasks.task import Split

CONLL = "#\tO\nNew\tB-LOC\nYork\tI-LOC\n\n#tag\tO\nRome\tB-LOC\n"


def conllu_row(number, word, tag):
    return "\t".join([number, word, "lemma", tag, "XPOS", "_", "0", "dep", "_", "_"]) + "\n"


CONLLU = "".join(
    [
        "# sent_id = 1\n#comment\n",
        conllu_row("1-2", "Don't", "_"),
        conllu_row("1", "Do", "AUX"),
        conllu_row("2", "n't", "PART"),
        conllu_row("2.1", "go", "VERB"),
        "\n",
        conllu_row("1", "#", "SYM"),
        conllu_row("2", "10 000", "NUM"),
    ]
)


def load(folder, train, dev=None, suffix="conll"):
    (folder / f"train.{suffix}").write_bytes(train.encode())
    (folder / f"dev.{suffix}").write_bytes((train if dev is None else dev).encode())
    return load_tasks([folder])[0]


@pytest.mark.parametrize(
    "variant",
    [
        CONLL,
        "\ufeff" + CONLL.replace("\n", "\r\n"),
        CONLL.replace("\t", " "),
        CONLL.replace("\t", "  NNP I-NP "),
        CONLL.replace("\n\n", "\n\t\n \n"),
        CONLL.replace("\n", " \t\n"),
        "-DOCSTART- -X- -X- O\n\n" + CONLL,
        "# id = 1\n" + CONLL.replace("\t", " "),
        "# a comment\n" + CONLL.rstrip(),
        "1 # O\n2 New B-LOC\n3 York I-LOC\n\n1 #tag O\n2 Rome B-LOC\n",
    ],
)
def test_conll_and_its_variants(tmp_path, variant):
    task = load(tmp_path, variant)
    assert (task.kind, task.labels, task.metrics) == ("tagging", ("B-LOC", "I-LOC", "O"), ("f1", "accuracy"))
    assert task.train == task.dev["dev"] == Split([("#", "New", "York"), ("#tag", "Rome")], [[2, 0, 1], [2, 0]])


@pytest.mark.parametrize(("suffix", "text"), [("conllu", CONLLU), ("conll", CONLLU.replace("#comment\n", ""))])
def test_conllu(tmp_path, suffix, text):
    task = load(tmp_path, text, suffix=suffix)
    assert (task.labels, task.metrics) == (("AUX", "NUM", "PART", "SYM"), ("accuracy",))
    assert task.train == Split([("Do", "n't"), ("#", "10 000")], [[0, 2], [3, 1]])


@pytest.mark.parametrize(
    ("train", "dev", "other"),
    [
        ("en-ud-train.conll.gz", "en-ud-dev.conll", "en-ud-train.txt"),
        ("wnut17train.conll", "emerging.dev.conll", "emerging.test.conll"),
        ("Train.txt", "valid.txt", "test.txt"),
        ("eng.train", "eng.testa", "eng.testb"),
    ],
)
def test_file_names(tmp_path, train, dev, other):
    (tmp_path / train).write_bytes(gzip.compress(CONLL.encode()) if train.endswith(".gz") else CONLL.encode())
    (tmp_path / dev).write_text("Paris\tB-LOC\n")
    (tmp_path / other).write_text("not to be read")
    [task] = load_tasks([tmp_path])
    assert (len(task.train.inputs), task.dev["dev"].inputs) == (2, [("Paris",)])


@pytest.mark.parametrize(
    ("train", "dev", "message"),
    [
        (CONLL + "Paris\t\n", CONLL, r"train.conll, line 7: 'Paris' has no label"),
        (CONLL + "\tO\n", CONLL, r"train.conll, line 7: the row has no word"),
        ("a\tb\tO\n" + CONLL, CONLL, r"train.conll, line 1: expected 2 columns and found 3"),
        ("My places\n\n" + CONLL, CONLL, r"train.conll, line 1: 'My places' has no label"),
        ("Word\tTag\n" + CONLL, CONLL, r"train.conll, line 1: .* no header"),
        (CONLL + "Paris\t0\n", CONLL, r"train.conll, line 7: the label '0' stands among BIO tags"),
        (CONLL, CONLL + "Ada\tB-PER\n", r"dev.conll, line 7: the label 'B-PER' does not occur"),
        (CONLL, "\n\n", r"dev.conll has no sentences"),
        (CONLL.replace("\n\n", "\n"), CONLL, r"blank line between sentences"),
        (CONLL.replace("\n", "\n\n"), CONLL, r"blank line between sentences"),
        ("a O\nb O\n\nc O\n", "a O\n", r"'O' is the only one"),
    ],
)
def test_conll_mistakes(tmp_path, train, dev, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, train, dev)


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (CONLLU + conllu_row("3", "x", "_"), "line 10: the row has no label"),
        (CONLLU + "3\tx\tx\tNUM\n", "line 10: expected 10 columns and found 4"),
        (CONLLU + "\n" + conllu_row("3", "x", "NUM"), "line 11: expected word 1"),
    ],
)
def test_conllu_mistakes(tmp_path, train, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, train, suffix="conllu")


def test_random_sentences_survive(tmp_path):
    generator = random.Random(0)
    vocabulary = ["#", "##", "#a", "=", '"', "1", "2-3", "_", "é", "中", "a\xa0b"]
    for separator in ["\t", " "] * 10:
        inputs = [tuple(generator.choices(vocabulary, k=generator.randint(2, 6))) for _ in range(8)]
        blocks = (
            "".join(f"{word}{separator}{'XY'[index % 2]}\n" for index, word in enumerate(words)) for words in inputs
        )
        targets = [[index % 2 for index in range(len(words))] for words in inputs]
        assert load(tmp_path, "\n".join(blocks)).train == Split(inputs, targets)


@pytest.mark.shared_data
def test_documented_sentence_and_token_counts(shared_data):
    counts = {
        task.name: [(len(split.inputs), sum(map(len, split.targets))) for split in (task.train, task.dev["dev"])]
        for task in load_tasks([shared_data / "tagging"])
    }
    assert counts == {"ud_english_ewt": [(12544, 204577), (2001, 25147)], "wnut17": [(3394, 62730), (1009, 15733)]}
