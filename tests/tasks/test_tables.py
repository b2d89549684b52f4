import csv
import gzip
import io
import json
import logging
import random

import pyarrow as pa
import pytest
from pyarrow import parquet

from isoflop.errors import UserError
from isoflop.tasks.sources import load_task, load_tasks, task
from isoflop.tasks.task import Split

TEXTS = ["Fine, really", 'He said "wow"', "Café – déjà vu", "n/a", "None", "dull; very dull", "two\nlines", "5€ wasted"]
ROWS = list(zip(TEXTS, ["good", "bad"] * 4, strict=True))
CLEAN = Split([(text,) for text in TEXTS], [1, 0] * 4)


def table(rows=ROWS, header=("text", "label"), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *rows] if header else rows)
    return text.getvalue()


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


RECORDS = [{"text": text, "label": label} for text, label in ROWS]


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.csv", training=False, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_task(task(tmp_path / name, **options), training)

    return read


VARIANTS = {
    "clean.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "pipes.csv": table(delimiter="|"),
    "excel.tsv": table(delimiter="\t"),
    "all quoted.tsv": table(delimiter="\t", quoting=csv.QUOTE_ALL),
    "unicode text.txt": table(delimiter="\t").replace("\n", "\r\n").encode("utf-16"),
    "bom.CSV": table().encode("utf-8-sig"),
    "windows.csv": table(delimiter=";").replace("\n", "\r\n").encode("cp1252"),
    "old mac.csv": table().replace("\n", "\r"),
    "packed.csv.gz": gzip.compress(table().encode()),
    "hint.csv": "sep=;\n" + table(delimiter=";"),
    "title.csv": "Reviews, exported\n,\n" + table(),
    "blank rows.csv": table([*ROWS[:3], ("", ""), (), (" ",), *ROWS[3:], ("", "")]),
    "empty columns.csv": table([(*row, "", "") for row in ROWS], ("text", "label", "", "")),
    "header case.csv": table(header=(" TEXT", "Label ")),
    "padded.csv": table(quoting=csv.QUOTE_ALL).replace('","', '" , "'),
    "pandas.csv": table([(index, *row) for index, row in enumerate(ROWS)], ("", "text", "label")),
    "two files joined.csv": table(ROWS[:4]) + table(ROWS[4:]),
    "label case.csv": table().replace("good", "Good ", 1),
    "other names.csv": table(header=("Satz", "Klasse"), delimiter=";"),
    "other names in lower case.csv": table(header=("review text", "mood")),
    "other names twice.csv": table(ROWS[:4], ("Satz", "Klasse")) + table(ROWS[4:], ("Satz", "Klasse")),
    "survey.csv": table(header=("What did you think of the film?", "Overall mood")),
    "dated title.csv": "Export,2024\n" + table(header=("Satz", "Klasse")),
    "title and gap.csv": "Source,shop\nMade by,Anna,Ben\n,\n" + table(header=("satz", "klasse")),
    "narrow title.csv": "Reviews,final\n" + table([(9, *row) for row in ROWS], ("id", "Satz", "Klasse")),
    "no header.tsv": table([row[::-1] for row in ROWS], None, delimiter="\t"),
    "lines.jsonl": json_lines(RECORDS).replace("text", "Text", 1),
    "array.json": json.dumps(RECORDS, indent=1),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_give_the_clean_result(read, name):
    loaded = read(VARIANTS[name], name)
    assert (loaded.kind, loaded.labels, loaded.dev) == ("classification", ("bad", "good"), {"dev": CLEAN})


def test_parquet_and_a_folder_of_mixed_formats(tmp_path):
    parquet.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "train-00000-of-00001.parquet")
    (tmp_path / "validation.csv").write_text(table(), "utf-8")
    [loaded] = load_tasks([tmp_path])
    assert (loaded.train, loaded.dev, loaded.metrics) == (CLEAN, {"dev": CLEAN}, ("accuracy", "macro_f1"))


@pytest.mark.parametrize(
    "texts",
    [
        ['"Opens', "between", 'closes"', "last"],
        ['"Whole"', "b", "c", "d"],
        ['"Yes," he said', '5" long', '"a, b"', "d"],
        ["a", "in English, French, German, text, title, label", "c", "d"],
    ],
)
def test_unquoted_tsv_keeps_its_quotes_and_rows(read, texts):
    content = "text\tlabel\n" + "".join(f"{text}\t{row % 2}\n" for row, text in enumerate(texts))
    assert read(content, "data.tsv").dev["dev"] == Split([(text,) for text in texts], [0, 1, 0, 1])


def test_whatever_a_csv_library_writes_is_read_back(read):
    generator = random.Random(0)
    for _ in range(150):
        texts = ["x" + "".join(generator.choices('""\' ,;\t\n|é中\x85\\a', k=5)) + "x" for _ in range(6)]
        rows = [(text, "ab"[row % 2]) for row, text in enumerate(texts)]
        dialect = {
            "delimiter": generator.choice(",;\t"),
            "quoting": generator.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        }
        assert read(table(rows, **dialect)).dev["dev"].inputs == [(text,) for text in texts]


@pytest.mark.parametrize(
    ("written", "name", "kind", "labels", "targets"),
    [
        (["1", "1.0", "0", "0.000e+00"], "label", "classification", ("0", "1"), [1, 1, 0, 0]),
        (["TRUE", "true", "FALSE", "False"], "label", "classification", ("false", "true"), [1, 1, 0, 0]),
        (["None", "n/a", "None", "mild"], "label", "classification", ("None", "mild", "n/a"), [0, 2, 0, 1]),
        (["1", "5", "3", "5"], "stars", "classification", ("1", "3", "5"), [0, 2, 1, 2]),
        (["3,8", "1.250,5", "-2", "4,000"], "label", "similarity", (), [3.8, 1250.5, -2, 4]),
        (["3.8", "1,250.5", "−2", "4,000"], "label", "similarity", (), [3.8, 1250.5, -2, 4000]),
        (["50%", "1e-7", "1 200", ".5"], "label", "similarity", (), [0.5, 1e-7, 1200, 0.5]),
        (
            ["a b c", "d e f", "g h i", "j k l"],
            "target",
            "text_to_text",
            (),
            [["a b c"], ["d e f"], ["g h i"], ["j k l"]],
        ),
    ],
)
def test_the_kind_follows_the_labels_and_is_logged(read, caplog, written, name, kind, labels, targets):
    caplog.set_level(logging.INFO)
    loaded = read(table(zip("wxyz", written, strict=True), ("text", name)))
    assert (loaded.kind, loaded.labels, loaded.dev["dev"].targets) == (kind, labels, targets)
    assert f"data: {kind}" in caplog.text


def test_flags_settle_what_a_file_leaves_open(read):
    assert read(table([("a", 1), ("b", 5)]), kind="regression").dev["dev"].targets == [1.0, 5.0]
    assert read(table([("a", 1.1), ("b", "1.10")]), kind="classification").labels == ("1.1", "1.10")
    grouped = table([("a", "1,250"), ("b", "2,500")])
    assert read(grouped, decimal=",").dev["dev"].targets == [1.25, 2.5]
    assert read(grouped, decimal=".").dev["dev"].targets == [1250, 2500]
    assert read("text,label\nхорошо,1\n".encode("cp1251"), encoding="cp1251").dev["dev"].inputs == [("хорошо",)]
    assert read('text,label\n"a" b,1\n', quotes="none").dev["dev"].inputs == [('"a" b',)]
    assert read("a,b,c\nx,y,z\n", text=["B", "a"], label="c").dev["dev"].inputs == [("y", "x")]
    assert read("a^b^c\nx^y^z\n", text=3, label=1, separator="^").dev["dev"].inputs == [("c",), ("z",)]
    assert read(table([("a", 1), ("b", 0)]), labels="no,yes").labels == ("no", "yes")


@pytest.mark.parametrize("text", ["It was a joy.", "Wow!", "the best film of the year", "这部电影很好看。"])
def test_a_first_row_whose_label_is_the_only_one_is_data(read, text):
    rows = [(text, "joy"), ("It drags.", "bad"), *ROWS]
    assert read(table(rows, None)).dev == read(table(rows)).dev


def test_a_first_row_in_doubt_is_settled_by_the_flags_that_the_message_names(read):
    content = table([("Why so long?", "anger"), *ROWS], None)
    with pytest.raises(UserError, match=r"line 1 could be the header .* --text 'Why so long\?'.* data, give --text 1"):
        read(content)
    assert read(content, text="Why so long?").dev["dev"] == CLEAN
    assert read(content, text=1).labels == ("anger", "bad", "good")


def test_a_title_in_doubt_is_settled_by_the_flags_that_the_message_names(read):
    content = "Reviews,final\n" + table(header=("Satz", "Klasse"))
    with pytest.raises(UserError, match=r"line 1, or line 2 below a title. Give --text Reviews .* --text Satz"):
        read(content)
    assert read(content, text="Satz").dev["dev"] == CLEAN
    assert read(content, text="Reviews").labels == ("Klasse", "bad", "good")


def test_a_header_that_is_a_guess_is_announced(read, caplog):
    assert read(table(header=("Satz", "Klasse"))).dev["dev"] == CLEAN
    assert "line 1 is taken for the header. If it is data, give --text 1" in caplog.text


@pytest.mark.parametrize("text", ["naïve", "£5", "où", "déjà", "½", "Ærø", "it’s “ÜBER”"])
def test_a_short_western_file_is_windows_1252(read, text):
    assert read(table([(text, 1)]).encode("cp1252")).dev["dev"].inputs == [(text,)]


def test_own_zeros_and_ones_stay_as_written(read):
    assert read(table([("a", 1), ("b", 0)], ("sentence", "label"))).labels == ("0", "1")


def test_a_thousand_classes(read):
    loaded = read(table([(f"text {row}", row % 1000) for row in range(3000)]), training=True)
    assert len(loaded.labels) == len(set(loaded.train.targets)) == len(set(loaded.dev["dev"].targets)) == 1000


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (table(), {"label": "mood"}, "no column 'mood'. Its columns are: 'text', 'label'. .* --label"),
        (table([*ROWS, ("lost", "")]), {}, "line 11: the row has no label"),
        (table([*ROWS, ("", "bad")]), {}, "line 11: the row has no text"),
        (table() + "one, two,bad\n", {}, "line 11: the row has 3 columns, not 2"),
        (table() + '"open,bad\nnext,good\n', {}, "line 11: a quoted text is not closed.* --quotes none"),
        ("a,b,c\nx,y,z\n", {}, "'a', 'b', 'c'. Give --text and --label"),
        ("text,sentiment,topic\nx,y,z\n", {}, "Give --text and --label"),
        (table(), {"text": "label", "label": "label"}, "both an input and the label"),
        (table(), {"template": "{text} is {label}"}, "both an input and the label"),
        (table(), {"template": "Judge {review}"}, r"\{review\} is not an input"),
        (table([("a", "1,250"), ("b", "2,500")]), {}, "--decimal"),
        (table([("a", 1), ("b", 2), ("c", "#N/A")]), {}, "line 4: the label '#N/A' .* --kind classification"),
        (table([("a", 1.5), ("b", 2), ("c", "NaN")]), {}, "line 4: the label 'NaN'"),
        ("text,label\nхорошо,1\n".encode("cp1251"), {}, "line 2: not UTF-8.* --encoding"),
        ("text,label\ncafé,1\n".encode("mac_roman"), {}, "--encoding"),
        ("text,label\nçok sıkıcı,1\n".encode("cp1254"), {}, "--encoding"),
        ("text,label\n5€,1\n".encode() + b"caf\xe9,0\n", {}, "line 3: not UTF-8"),
        (table().encode() + b"caf\xe9,bad\n", {}, "line 11: not UTF-8"),
        (table(), {"encoding": "klingon"}, "Unknown encoding"),
        (b"PK\x03\x04", {}, "Save the sheet as CSV"),
        ("text,label\n", {}, "has no rows"),
        (table(), {"kind": "ranking"}, "Unknown kind"),
        (table(), {"txt": "a"}, "Did you mean 'text'"),
        (table(), {"labels": "a,b"}, "OLD=NEW"),
        (table(ROWS[:2]), {"training": True}, "too few different texts"),
        ('{"text": "a", "label": 1}\n{"text": }\n', {"name": "a.jsonl"}, "line 2: broken JSON"),
        ('{"text": "a", "label": 1}\n\n{"text": "b"}\n', {"name": "a.jsonl"}, "line 3: the row has no label"),
        ('{"text": "a", "label": [1, 2]}\n', {"name": "a.jsonl"}, "several labels"),
        ('{"text": "\\ud83d", "label": 1}\n', {"name": "a.jsonl"}, "half a character"),
        ("not parquet", {"name": "a.parquet"}, "cannot be read as Parquet"),
    ],
)
def test_mistakes_name_the_cause_and_the_cure(read, content, options, message):
    with pytest.raises(UserError, match=message):
        read(content, **options)


def test_a_dev_label_that_training_lacks(tmp_path):
    (tmp_path / "a.csv").write_text(table(), "utf-8")
    (tmp_path / "b.csv").write_text("Label;Text\nGOOD;x\nodd;y\n")
    with pytest.raises(UserError, match=r"b.csv, line 3: the label 'odd' does not occur in the training file"):
        load_task(task(train=tmp_path / "a.csv", dev=tmp_path / "b.csv"))


def test_the_split_is_seeded_stratified_and_keeps_copies_together(read, tmp_path):
    rows = [(f"text {row}", "rare" if row < 20 else "common") for row in range(200)]
    rows += [(f" TEXT  {row}", label) for row, (_, label) in enumerate(rows)]

    def numbers(split):
        return sorted(int(text.split()[1]) for (text,) in split.inputs)

    loaded = read(table(rows), training=True)
    train, dev = numbers(loaded.train), numbers(loaded.dev["dev"])
    assert not set(train) & set(dev)
    assert (len(train), len(dev), loaded.dev["dev"].targets.count(1)) == (360, 40, 4)
    assert load_task(task(train=tmp_path / "data.csv"), for_training=False).dev == loaded.dev
    assert numbers(read(table(rows[::-1]), training=True).dev["dev"]) == dev
    assert numbers(read(table(rows), training=True, split_seed=1).dev["dev"]) != dev


def test_tags_in_lists_and_in_a_tsv_of_words(read):
    records = [{"tokens": ["New", "York"], "ner_tags": [1, 2]}, {"tokens": ["Hi"], "ner_tags": [0]}]
    listed = read(json_lines(records), "a.jsonl", labels="O,B-LOC,I-LOC")
    assert (listed.labels, listed.metrics) == (("O", "B-LOC", "I-LOC"), ("f1", "accuracy"))
    assert listed.dev["dev"] == Split([("New", "York"), ("Hi",)], [[1, 2], [0]])
    assert read("New\tB-LOC\nYork\tI-LOC\n\nHi\tO\n", "a.tsv").dev["dev"].inputs == listed.dev["dev"].inputs


@pytest.mark.parametrize(
    "rows",
    [
        [(["It", "'s", ","], [0, 12, 0]), (["Hi"], [0])],
        [("['It' \"'s\"\n ',']", "[ 0 12  0]"), ("['Hi']", "[0]")],
        [('["It","\\u0027s",","]', '["0","12","0"]'), ('["Hi"]', '["0"]')],
        [("It 's ,", "0 12 0"), ("Hi", "0")],
    ],
)
def test_lists_of_words_in_a_csv(read, rows):
    loaded = read(table([rows[0], *rows], ("tokens", "ner_tags")))
    assert (loaded.kind, loaded.labels) == ("tagging", ("0", "12"))
    assert loaded.dev["dev"].take([1, 2]) == Split([("It", "'s", ","), ("Hi",)], [[0, 1, 0], [0]])


def test_a_list_that_was_cut_short_is_refused(read):
    with pytest.raises(UserError, match=r"line 4: .* not a whole list"):
        read(table([(["a", "b"], [0, 1])] * 2 + [("['a' ... 'b']", "[0 ... 1]")], ("tokens", "ner_tags")))


@pytest.mark.parametrize("column", [list, lambda cells: dict(enumerate(cells))])
def test_json_that_is_stored_by_column(read, column):
    columns = {name: column(record[name] for record in RECORDS) for name in ("text", "label")}
    assert read(json.dumps(columns), "a.json").dev["dev"] == CLEAN
    assert read('{"tokens": ["a", "b"], "tags": ["X", "Y"]}', "a.json").dev["dev"].inputs == [("a", "b")]


def test_tasks_of_the_first_release_keep_their_hashes(toy):
    assert {loaded.name: loaded.hash[:12] for loaded in load_tasks([toy / "tasks"])} == {
        "stsb": "de7a2703d409",
        "mood": "751b74a8a8e4",
        "tags": "039af415fa64",
    }
