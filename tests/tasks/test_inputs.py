import csv
import json
import subprocess
import sys

import numpy as np
import pytest

from isoflop.errors import UserError
from isoflop.tasks.inputs import read_inputs, write_predictions
from isoflop.tasks.sources import match_labels, with_model_labels
from isoflop.tasks.task import Split, Task


@pytest.fixture
def read(tmp_path):
    def read(name, content, kind="classification", **options):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content, "utf-8")
        return read_inputs(tmp_path / name, kind, **options)

    return read


SQUAD = json.dumps({"data": [{"paragraphs": [{"context": "In Rome.", "qas": [{"id": "q7", "question": "Where?"}]}]}]})


@pytest.mark.parametrize(
    ("name", "text", "kind", "inputs", "ids"),
    [
        ("a.csv", "ID;Text;label\n9;b, c;\n4;a;x\n", "classification", [("b, c",), ("a",)], ["9", "4"]),
        ("a.csv", 'text\nb, c\nd, e\n"f, ""g"""\n', "classification", [("b, c",), ("d, e",), ('f, "g"',)], list("012")),
        ("a.txt", 'b, "c"\n\nd, e\n', "classification", [('b, "c"',), ("d, e",)], ["0", "1"]),
        ("a.csv", "It is good.\nBad\n", "classification", [("It is good.",), ("Bad",)], ["0", "1"]),
        ("a.txt", "premise\thypothesis\na\tb\n", "classification", [("a", "b")], ["0"]),
        ("a.txt", "a b\nc d\n", "tagging", [("a", "b"), ("c", "d")], ["0", "1"]),
        ("a.txt", "a X\nb Y\n\nc X\n", "tagging", [("a", "b"), ("c",)], ["0", "1"]),
        ("a.conll", "a\nb\n\nc\n", "tagging", [("a", "b"), ("c",)], ["0", "1"]),
        ("a.json", SQUAD, "question_answering", [("Where?", "In Rome.")], ["q7"]),
        ("a.json", SQUAD, "text_to_text", [("question: Where? context: In Rome.",)], ["q7"]),
        ("CoLA/dev.tsv", 'x\t1\t\t"A, b"\nx\t0\t*\tB\n', "classification", [('"A, b"',), ("B",)], ["0", "1"]),
        ("CoLA/test.tsv", "index\tsentence\n5\tA\n", "text_to_text", [("cola sentence: A",)], ["5"]),
    ],
)
def test_rows_keep_their_order_and_ids(read, name, text, kind, inputs, ids):
    found = read(name, text, kind)
    assert (found.inputs, found.ids) == (inputs, ids)


def test_prompts_for_plain_lines(read):
    assert read("a.en", "Hi\n", "text_to_text", source="en", target="de").inputs == [
        ("translate English to German: Hi",)
    ]
    assert read("a.txt", "Hi\n", "text_to_text", template="summarize: {text}").inputs == [("summarize: Hi",)]
    assert read("a.txt", "Hi\n", "text_to_text", template="Spam? {body}").inputs == [("Spam? Hi",)]


def test_a_table_without_known_names_is_not_misread(read, caplog):
    with pytest.raises(UserError, match="--text"):
        read("a.txt", "good film\t1\nbad film\t0\n")
    assert read("a.txt", "good film\t1\nbad film\t0\n", text="1").inputs == [("good film",), ("bad film",)]
    assert read("a.csv", "Great film\nAwful\n").inputs == [("Awful",)] and "give --text 1" in caplog.text
    assert read("a.csv", "Great film\nAwful\n", text="1").inputs == [("Great film",), ("Awful",)]


def test_tables_keep_every_column_and_formulas_stay_text(read, tmp_path):
    inputs = read("a.csv", 'text,prediction\n"=1+1, é",old\n-2,old\n')
    with write_predictions(tmp_path / "out.csv", inputs, ["@x", np.float32(-0.5)]).open(encoding="utf-8-sig") as file:
        header, *rows = csv.reader(file)
    assert header == ["text", "input_prediction", "prediction"]
    assert rows == [["'=1+1, é", "old", "'@x"], ["-2", "old", "-0.5"]]
    lines = write_predictions(tmp_path / "out.jsonl", inputs, [{"label": "a", "score": 0.5}] * 2).read_text("utf-8")
    assert json.loads(lines.split("\n")[0]) == {"text": "=1+1, é", "prediction": "old", "label": "a", "score": 0.5}
    for name, message in {"a.csv": "is the input", "out.csv": "exists", "out.xlsx": "must end in"}.items():
        with pytest.raises(UserError, match=message):
            write_predictions(tmp_path / name, inputs, ["a", "b"])


def test_squad_answers(read, tmp_path):
    file = write_predictions(tmp_path / "out.json", read("a.json", SQUAD, "question_answering"), ["Rome"])
    assert json.loads(file.read_text()) == {"q7": "Rome"}


@pytest.mark.parametrize(
    ("name", "header", "predictions", "file", "written"),
    [
        ("QQP/test.tsv", "id\tquestion1\tquestion2", ["Duplicate", "LABEL_0"], "QQP.tsv", ["1", "0"]),
        ("STS-B/test.tsv", "index\tsentence1\tsentence2", [5.3, -1e-5], "STS-B.tsv", ["5.000", "0.000"]),
        (
            "MNLI/test_mismatched.tsv",
            "index\tsentence1\tsentence2",
            ["NEUTRAL", "entailment"],
            "MNLI-mm.tsv",
            ["neutral", "entailment"],
        ),
    ],
)
def test_glue_submissions(read, tmp_path, name, header, predictions, file, written):
    inputs = read(name, f'{header}\n0\t"a\tb\n1\tc\td"\n')
    write_predictions(tmp_path / "out", inputs, predictions, submission=True)
    assert (tmp_path / "out" / file).read_text() == f"index\tprediction\n0\t{written[0]}\n1\t{written[1]}\n"
    with pytest.raises(UserError, match="The model predicted 'spam'"):
        write_predictions(tmp_path / "other", inputs, ["spam", "spam"], submission=True)


def labelled(labels, glue=None):
    return Task("task", "classification", tuple(labels.split()), Split([], []), {}, ("accuracy",), glue=glue)


@pytest.mark.parametrize(
    ("task", "model", "indices"),
    [
        (labelled("negative positive", "sst2"), "POSITIVE NEGATIVE", [1, 0]),
        (labelled("negative positive", "sst2"), "LABEL_0 LABEL_1", [0, 1]),
        (labelled("0 1", "sst2"), "POSITIVE NEGATIVE", [1, 0]),
        (labelled("0 10 2"), " ".join(f"LABEL_{index}" for index in range(11)), [0, 3, 2, *range(4, 11), 1]),
        (labelled("ham spam"), "eggs Spam HAM", [2, 1, 0]),
        (labelled("A a"), "a A", [1, 0]),
    ],
)
def test_labels_match_by_name(task, model, indices):
    assert match_labels(task, model.split()) == indices
    assert len(with_model_labels(task, model.split()).labels) == len(indices)


@pytest.mark.parametrize(
    ("task", "model"),
    [
        (labelled("entailment not_entailment", "rte"), "LABEL_0 LABEL_1"),
        (labelled("0 1"), "NEGATIVE POSITIVE"),
        (labelled("1 2"), "LABEL_0 LABEL_1"),
        (labelled("ham spam"), "ham eggs"),
    ],
)
def test_labels_are_never_matched_by_position(task, model):
    with pytest.raises(UserError, match="--labels"):
        match_labels(task, model.split())


def test_readers_and_scores_need_no_jax():
    code = (
        "import sys, isoflop.cli.task_flags, isoflop.tasks.inputs, isoflop.tasks.scores; sys.exit('jax' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
