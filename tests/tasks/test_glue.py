import gzip
import random
import shutil

import huggingface_hub
import pyarrow as pa
import pytest
from pyarrow import parquet

from isoflop.errors import UserError
from isoflop.tasks import sources
from isoflop.tasks.sources import load_tasks
from isoflop.tasks.task import Split

SENTIMENT = 'sentence\tlabel\na "fine film \t1\ndull , dull\t0\nn/a\t0\n'
PAIR = ("A one.", "B two.")
# Each task's official header and row, the labels as that file writes them, and the Hub's text columns.
OFFICIAL = {
    "CoLA": (None, "gj04\t{}\t*\tA one.", ["0", "1"], ["sentence"]),
    "SST-2": ("sentence\tlabel", "A one. \t{}", ["0", "1"], ["sentence"]),
    "MRPC": (
        "\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String",
        "{}\t7\t8\tA one.\tB two.",
        ["0", "1"],
        ["sentence1", "sentence2"],
    ),
    "STS-B": (
        "index\tgenre\tfilename\tyear\told_index\tsource1\tsource2\tsentence1\tsentence2\tscore",
        "0\tmain\tMSRvid\t2012\t1\tnone\tnone\tA one.\tB two.\t{}",
        ["3.800", "0.667"],
        ["sentence1", "sentence2"],
    ),
    "QQP": (
        "id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate",
        "0\t\t\tA one.\tB two.\t{}",
        ["0", "1"],
        ["question1", "question2"],
    ),
    "MNLI": (
        "index\tsentence1_parse\tsentence1\tsentence2\tlabel1\tgold_label",
        "0\t(ROOT)\tA one.\tB two.\tneutral\t{}",
        ["entailment", "neutral", "contradiction"],
        ["premise", "hypothesis"],
    ),
    "QNLI": (
        "index\tquestion\tsentence\tlabel",
        "0\tA one.\tB two.\t{}",
        ["entailment", "not_entailment"],
        ["question", "sentence"],
    ),
    "RTE": (
        "index\tsentence1\tsentence2\tlabel",
        "0\tA one.\tB two.\t{}",
        ["entailment", "not_entailment"],
        ["sentence1", "sentence2"],
    ),
    "WNLI": ("index\tsentence1\tsentence2\tlabel", "0\tA one.\tB two.\t{}", ["0", "1"], ["sentence1", "sentence2"]),
}


def load(folder, train, dev=SENTIMENT):
    folder.mkdir()
    for name, text in {"train.tsv": train, "dev.tsv": dev}.items():
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_tasks([folder])[0]


def load_official(folder, official):
    header, row, labels, _ = OFFICIAL[official]
    folder.mkdir()
    for stem in ["train", "dev_matched", "dev_mismatched"] if official == "MNLI" else ["train", "dev"]:
        (folder / f"{stem}.tsv").write_text("\n".join(filter(None, [header, *map(row.format, labels)])), "utf-8")
    return load_tasks([folder])[0]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the download, with the Hub's file names, columns and types."""
    for official, (_, _, labels, columns) in OFFICIAL.items():
        targets = pa.array([3.8, 0.667], pa.float32()) if official == "STS-B" else list(range(len(labels)))
        texts = {column: [f"{text} "] * len(labels) for column, text in zip(columns, PAIR, strict=False)}
        folder = tmp_path / "hub" / official.lower().replace("-", "")
        folder.mkdir(parents=True)
        dev = ["validation_matched", "validation_mismatched"] if official == "MNLI" else ["validation"]
        for split in ["train", *dev]:
            table = pa.table({**texts, "label": targets, "idx": range(len(labels))})
            parquet.write_table(table, folder / f"{split}-00000-of-00001.parquet")

    def download(repo_id, filename, repo_type):
        assert (repo_id, repo_type) == ("nyu-mll/glue", "dataset")
        return str((tmp_path / "hub" / filename).resolve(strict=True))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "hub"


@pytest.mark.parametrize("official", OFFICIAL)
def test_official_folder_equals_the_hub(tmp_path, hub, official):
    task = load_official(tmp_path / official, official)
    assert task.name == official.lower().replace("-", "")
    assert task.train.inputs[0] == PAIR[: len(OFFICIAL[official][3])]
    assert task.train.targets == {"STS-B": [3.8, 0.667], "MNLI": [0, 1, 2]}.get(official, [0, 1])
    assert task.metrics[0] == {"CoLA": "matthews", "STS-B": "spearman"}.get(official, "accuracy")
    assert task.symmetric == (official in ("MRPC", "STS-B"))
    assert list(task.dev) == (["matched", "mismatched"] if official == "MNLI" else ["dev"])
    [fetched] = load_tasks([f"glue/{official}"])
    assert (fetched, fetched.hash) == (task, task.hash)


def test_glue_alone_is_the_papers_eight_unless_a_folder_has_that_name(tmp_path, hub):
    names = [task.name for task in load_tasks(["glue"])]
    assert names == ["cola", "sst2", "mrpc", "stsb", "qqp", "mnli", "qnli", "rte"]
    (tmp_path / "glue").mkdir()
    load(tmp_path / "glue" / "sst_2", SENTIMENT)
    assert [len(task.train.inputs) for task in load_tasks(["glue"])] == [3]


def test_hub_mistakes(hub):
    with pytest.raises(UserError, match="Did you mean 'sst2'"):
        load_tasks(["glue/sst"])
    shutil.rmtree(hub)
    with pytest.raises(UserError, match="Could not fetch glue/rte"):
        load_tasks(["glue/rte"])


@pytest.mark.parametrize("official", ["SST-2", "MRPC", "STS-B", "QQP", "MNLI", "QNLI", "RTE"])
def test_renamed_folder_is_known_by_its_header(tmp_path, official):
    renamed = load_official(tmp_path / "my data", official)
    assert renamed.name == "my_data"
    assert renamed.hash == load_official(tmp_path / official, official).hash


def test_renamed_folder_is_not_guessed_where_the_header_does_not_tell(tmp_path):
    assert load_official(tmp_path / "pairs", "WNLI").labels == ("0", "1")
    with pytest.raises(UserError, match="Give --text and --label"):
        load_official(tmp_path / "grammar", "CoLA")


def test_own_classes(tmp_path):
    train = "label\tsentence\nspam\tbuy\nham\thello\n"
    task = load(tmp_path / "mail", train, train)
    assert (task.labels, task.train) == (("ham", "spam"), Split([("buy",), ("hello",)], [1, 0]))
    with pytest.raises(UserError, match=r"dev.tsv, line 2: the label '1' does not occur in the training file"):
        load(tmp_path / "other", train)


@pytest.mark.parametrize(
    "variant",
    [
        SENTIMENT,
        "\ufeff" + SENTIMENT,
        SENTIMENT.replace("\n", "\r\n"),
        SENTIMENT.replace("\n", "\n\n\t\n"),
        SENTIMENT.replace("\n", "\t\n"),
        SENTIMENT.replace("sentence\tlabel", "Sentence \t LABEL"),
        SENTIMENT.replace("\t1", "\tpositive"),
        SENTIMENT.replace("\t1", "\t1.0"),
        "Reviews, exported\n\n" + SENTIMENT,
        SENTIMENT.encode("utf-16"),
    ],
)
def test_variants_read_as_the_clean_file(tmp_path, variant):
    task = load(tmp_path / "sst2", variant)
    assert task.train == Split([('a "fine film',), ("dull , dull",), ("n/a",)], [1, 0, 0])


def test_a_slip_does_not_pass_for_a_class_of_ones_own(tmp_path, caplog):
    with pytest.raises(UserError, match="line 5: the label 'NaN' is not a whole number"):
        load(tmp_path / "missing", SENTIMENT + "text\tNaN\n")
    load(tmp_path / "total", SENTIMENT + "Total\t5\n")
    assert "line 5: the label '5' occurs only once" in caplog.text


def test_one_text_of_a_pair_may_be_empty_but_not_in_every_row(tmp_path):
    text = "question1\tquestion2\tis_duplicate\na\t\t0\nb\tc\t1\n"
    assert load(tmp_path / "qqp", text, text).train.inputs == [("a", ""), ("b", "c")]
    with pytest.raises(UserError, match="'question2' is empty in every row"):
        load(tmp_path / "QQP_", text.replace("\tc\t", "\t\t"), text)


def test_a_folder_laid_out_like_glue_keeps_quotes_and_spellings_unless_told(tmp_path, caplog):
    text = 'sentence\tlabel\n"a ""b"""\tSpam\nc\tspam\nd\tham\n'
    loaded = load(tmp_path / "mail", text, text)
    assert (loaded.labels, loaded.train.inputs[0]) == (("Spam", "ham", "spam"), ('"a ""b"""',))
    assert "--quotes csv" in caplog.text and "--label" in caplog.text
    [told] = load_tasks([sources.task(tmp_path / "mail", label="label")])
    assert (told.labels, told.train.inputs[0]) == (("ham", "spam"), ('a "b"',))


def test_gzip(tmp_path):
    task = load(tmp_path / "sst2", SENTIMENT)
    (tmp_path / "sst2/train.tsv").unlink()
    (tmp_path / "sst2/train.tsv.gz").write_bytes(gzip.compress(SENTIMENT.encode()))
    assert load_tasks([tmp_path / "sst2"]) == [task]


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (SENTIMENT + "one\ttab\t1\n", r"train.tsv, line 5: the row has 3 columns"),
        (SENTIMENT + "no label\t\n", r"train.tsv, line 5: the row has no label"),
        (SENTIMENT + "\t1\n", r"train.tsv, line 5: the row has no text"),
        (SENTIMENT + "odd\t-1\n", r"train.tsv, line 5: the label '-1' is not one of sst2's"),
        (SENTIMENT.replace("sentence", "phrase"), r"train.tsv has no column 'sentence'"),
        ("sentence\tlabel\tlabel\na\t0\t1\n", r"train.tsv: the header names 'label' twice"),
        (SENTIMENT.replace("\t1", "\t0"), r"dev.tsv, line 2: the label '1' does not occur"),
        ("sentence\tlabel\n", r"train.tsv has no rows"),
        ("", r"train.tsv has no rows"),
    ],
)
def test_mistakes_name_the_place(tmp_path, train, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path / "sst2", train)


@pytest.mark.parametrize("value", ["3,8,1", "nan", "38", "high"])
def test_bad_similarity(tmp_path, value):
    text = f"sentence1\tsentence2\tscore\na\tb\t{value}\n"
    with pytest.raises(UserError, match=f"line 2: the label '{value}' is not a similarity"):
        load(tmp_path / "stsb", text, text)


def test_any_text_survives_and_any_change_alters_the_hash(tmp_path):
    generator = random.Random(0)
    hashes = set()
    for trial in range(20):
        texts = ["x" + "".join(generator.choices("\"' ,#\\é中\x85\u2028\x0c", k=6)) + "x" for _ in range(10)]
        content = "sentence\tlabel\n" + "".join(f"{text}\t{row % 2}\n" for row, text in enumerate(texts))
        task = load(tmp_path / str(trial), content)
        assert task.train == Split([(text,) for text in texts], [0, 1] * 5)
        hashes.add(task.hash)
    hashes.add(load(tmp_path / "other_dev", content, SENTIMENT.replace("n/a\t0", "n/a\t1")).hash)
    assert len(hashes) == 21


@pytest.mark.shared_data
def test_documented_row_counts(shared_data):
    tasks = load_tasks([shared_data / "glue"])
    assert {task.name: [len(split.inputs) for split in (task.train, *task.dev.values())] for task in tasks} == {
        "cola": [8551, 1043],
        "sst2": [67349, 872],
        "mrpc": [3668, 408],
        "stsb": [5749, 1500],
        "rte": [2490, 277],
        "wnli": [635, 71],
        "qnli": [9999, 5463],
        "mnli": [12925, 9815, 9832],
        "qqp": [11942, 40430],
    }


@pytest.mark.shared_data
def test_mnli_with_every_column_filled(shared_data, tmp_path):
    sample = (shared_data / "glue/MNLI/train_all_columns_sample.tsv").read_text("utf-8")
    rows = [line.split("\t") for line in sample.splitlines()[1:]]
    assert load(tmp_path / "sample", sample, sample).train.inputs == [(row[8].strip(), row[9].strip()) for row in rows]
    assert len(rows) == 48
