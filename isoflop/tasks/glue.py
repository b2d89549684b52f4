"""The nine GLUE tasks, from the official TSV folders or the Hub, and other tasks laid out like them."""

import logging
import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from isoflop.errors import UserError
from isoflop.tasks.rows import Label, Row, label_texts, make_splits, plain_name, visible_files
from isoflop.tasks.task import Kind, Task
from isoflop.tasks.tsv import find_header, read_rows

HUB_DATASET = "nyu-mll/glue"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Layout:
    columns: tuple[str, ...]  # the texts, then the label
    labels: tuple[str, ...]  # in the Hub's order; none for similarity
    metrics: tuple[str, ...] = ("accuracy",)
    hub_texts: tuple[str, ...] = ()  # where the Hub renamed the text columns
    dev_splits: tuple[str, ...] = ("dev",)
    symmetric: bool = False
    epochs: int = Task.epochs  # as in the ELECTRA paper
    implied_header: tuple[str, ...] = ()  # for files that have none


PAIR = ("sentence1", "sentence2")
GLUE = {
    "cola": Layout(
        ("sentence", "label"),
        ("unacceptable", "acceptable"),
        ("matthews", "accuracy"),
        implied_header=("source", "label", "judgment", "sentence"),
    ),
    "sst2": Layout(("sentence", "label"), ("negative", "positive")),
    "mrpc": Layout(
        ("#1 string", "#2 string", "quality"),
        ("not_equivalent", "equivalent"),
        ("accuracy", "f1"),
        hub_texts=PAIR,
        symmetric=True,
    ),
    "stsb": Layout((*PAIR, "score"), (), ("spearman", "pearson"), symmetric=True, epochs=10),
    "qqp": Layout(("question1", "question2", "is_duplicate"), ("not_duplicate", "duplicate"), ("accuracy", "f1")),
    "mnli": Layout(
        (*PAIR, "gold_label"),
        ("entailment", "neutral", "contradiction"),
        hub_texts=("premise", "hypothesis"),
        dev_splits=("matched", "mismatched"),
    ),
    "qnli": Layout(("question", "sentence", "label"), ("entailment", "not_entailment")),
    "rte": Layout((*PAIR, "label"), ("entailment", "not_entailment"), epochs=10),
    "wnli": Layout((*PAIR, "label"), ("not_entailment", "entailment")),
}
PAPER_TASKS = tuple(name for name in GLUE if name != "wnli")


def glue_name(text: str) -> str:
    """`SST-2`, `sst_2` and `sst2` are one name."""
    return re.sub(r"[\W_]", "", text.lower())


def holds_tsv_task(folder: Path) -> bool:
    return any(plain_name(path) in ("train.tsv", "dev.tsv", "dev_matched.tsv") for path in visible_files(folder))


def read_tsv_task(folder: Path, name: str) -> Task:
    """Reads a GLUE task if `name` is one. Otherwise the header says which task's layout and metrics apply."""
    files = {plain_name(path): path for path in visible_files(folder)}

    def file(stem: str) -> Path:
        if f"{stem}.tsv" not in files:
            raise UserError(f"{folder} has no {stem}.tsv. Add it, or give that name to the file that holds this split.")
        return files[f"{stem}.tsv"]

    official = glue_name(name) in GLUE
    layout = GLUE[glue_name(name)] if official else _layout_from_header(file("train"))
    if not official and "dev.tsv" in files:
        layout = replace(layout, dev_splits=("dev",))
    train = read_rows(file("train"), layout.columns, layout.implied_header)
    dev = {
        split: read_rows(file(_stem("dev", split)), layout.columns, layout.implied_header)
        for split in layout.dev_splits
    }
    indices = _indices(layout.labels)
    if not official and layout.labels and not indices.keys() >= set(label_texts(train)):
        layout = Layout(layout.columns, _own_classes(train), dev_splits=layout.dev_splits)
        indices = {label: index for index, label in enumerate(layout.labels)}
    return _task(glue_name(name) if official else name, layout, indices, train, dev)


def read_hub_task(name: str) -> Task:
    layout = GLUE[name]
    dev = {split: _hub_rows(name, _stem("validation", split)) for split in layout.dev_splits}
    return _task(name, layout, _indices(layout.labels), _hub_rows(name, "train"), dev)


def _stem(prefix: str, split: str) -> str:
    return prefix if split == "dev" else f"{prefix}_{split}"


def _layout_from_header(path: Path) -> Layout:
    # QNLI's columns include SST-2's, so the longest match wins.
    for layout in sorted(GLUE.values(), key=lambda layout: -len(layout.columns)):
        if not layout.implied_header and find_header(path, layout.columns):
            # RTE and WNLI share a header but give 0 and 1 opposite meanings, so such labels stay as they are written.
            return Layout(layout.columns, ("0", "1")) if layout is GLUE["rte"] else layout
    raise UserError(
        f"{path} has no header that isoflop knows. Its first line must name unquoted, tab-separated columns: "
        "'sentence' and 'label'; 'sentence1', 'sentence2' and 'label' or 'score'; or those of a GLUE task. "
        "CoLA, which has no header, needs a folder called CoLA; files of tagged words need names that end in .conll."
    )


def _own_classes(train: list[Row]) -> tuple[str, ...]:
    """The labels of the training file. Nothing else lists them, so a slip must not pass for a class."""
    labels = [row.labels[0] for row in train]
    words = [label for label in labels if not re.fullmatch("-?[0-9]+", label.text)]
    if 0 < len(words) < len(labels) / 2:
        raise words[0].error("is not a whole number, as most others are. Correct it, or remove the row.")
    counts = Counter(label.text for label in labels)
    for label in labels:
        if counts[label.text] == 1:
            logger.warning("%s", label.error("occurs only once, and becomes a class of its own. Is it a slip?"))
    return label_texts(train)


def _indices(labels: tuple[str, ...]) -> dict[str, int]:
    """GLUE writes a class as its name in some files and as its index in others."""
    return {text: index for index, label in enumerate(labels) for text in (str(index), label)}


def _task(name: str, layout: Layout, indices: dict[str, int], train: list[Row], dev: dict[str, list[Row]]) -> Task:
    kind: Kind = "classification" if layout.labels else "similarity"
    for row in train if layout.labels else ():
        if row.labels[0].text not in indices:
            raise row.labels[0].error(f"is not one of {name}'s. Write one of: {', '.join(indices)}.")
    splits = make_splits(kind, indices, train, dev)
    return Task(name, kind, layout.labels, *splits, layout.metrics, layout.symmetric, layout.epochs)


def _hub_rows(name: str, split: str) -> list[Row]:
    from huggingface_hub import hf_hub_download
    from pyarrow import parquet

    try:
        path = Path(hf_hub_download(HUB_DATASET, f"{name}/{split}-00000-of-00001.parquet", repo_type="dataset"))
    except Exception as error:  # the types depend on the HTTP client that this version of the library uses
        raise UserError(
            f"Could not fetch glue/{name} from the Hub's {HUB_DATASET} ({type(error).__name__}). "
            "Check the connection, or give the path of a folder with the task's TSV files."
        ) from error
    columns = [*(GLUE[name].hub_texts or GLUE[name].columns[:-1]), "label"]
    table = parquet.read_table(path, columns=columns).to_pydict()
    return [
        Row(tuple(text.strip() for text in texts), (Label(str(label), path, number),))
        for number, (*texts, label) in enumerate(zip(*(table[column] for column in columns), strict=True), 1)
    ]
