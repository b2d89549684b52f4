"""The nine GLUE tasks: their columns, labels, metrics and prompts, and their files on the Hub."""

import re
from dataclasses import dataclass
from pathlib import Path

from isoflop.errors import UserError
from isoflop.tasks.task import Task

HUB_DATASET = "nyu-mll/glue"


@dataclass(frozen=True)
class Layout:
    title: str  # as GLUE's folders and submission files spell it
    columns: tuple[str, ...]  # the texts, then the label
    labels: tuple[str, ...]  # in the Hub's order, and T5's words for them; none for similarity
    metrics: tuple[str, ...] = ("accuracy",)
    hub_texts: tuple[str, ...] = ()  # where the Hub renamed the text columns
    dev_splits: tuple[str, ...] = ("dev",)
    symmetric: bool = False
    epochs: int = Task.epochs  # as in the ELECTRA paper
    numbered: bool = True  # whether the official files write a class as its index

    @property
    def prompt(self) -> str:
        """T5's: the task's name, then each text after its name on the Hub, in alphabetical order."""
        texts = sorted(f"{name}: {{text{index}}}" for index, name in enumerate(self.hub_texts or self.columns[:-1], 1))
        return " ".join([glue_name(self.title), *texts])


PAIR = ("sentence1", "sentence2")
ENTAILMENT = ("entailment", "not_entailment")
GLUE = {
    "cola": Layout("CoLA", ("sentence", "label"), ("unacceptable", "acceptable"), ("matthews", "accuracy")),
    "sst2": Layout("SST-2", ("sentence", "label"), ("negative", "positive")),
    "mrpc": Layout(
        "MRPC",
        ("#1 string", "#2 string", "quality"),
        ("not_equivalent", "equivalent"),
        ("accuracy", "f1"),
        hub_texts=PAIR,
        symmetric=True,
    ),
    "stsb": Layout("STS-B", (*PAIR, "score"), (), ("spearman", "pearson"), symmetric=True, epochs=10),
    "qqp": Layout(
        "QQP", ("question1", "question2", "is_duplicate"), ("not_duplicate", "duplicate"), ("accuracy", "f1")
    ),
    "mnli": Layout(
        "MNLI",
        (*PAIR, "gold_label"),
        ("entailment", "neutral", "contradiction"),
        hub_texts=("premise", "hypothesis"),
        dev_splits=("matched", "mismatched"),
        numbered=False,
    ),
    "qnli": Layout("QNLI", ("question", "sentence", "label"), ENTAILMENT, numbered=False),
    "rte": Layout("RTE", (*PAIR, "label"), ENTAILMENT, epochs=10, numbered=False),
    "wnli": Layout("WNLI", (*PAIR, "label"), ENTAILMENT[::-1]),
}
PAPER_TASKS = tuple(name for name in GLUE if name != "wnli")


def glue_name(text: str) -> str:
    """`SST-2`, `sst_2` and `sst2` are one name."""
    return re.sub(r"[\W_]", "", text.lower())


def hub_files(name: str, for_training: bool) -> dict[str, list[Path]]:
    from huggingface_hub import hf_hub_download

    stems = {"train": "train"} if for_training else {}
    stems |= {split: "validation" if split == "dev" else f"validation_{split}" for split in GLUE[name].dev_splits}
    try:
        return {
            split: [Path(hf_hub_download(HUB_DATASET, f"{name}/{stem}-00000-of-00001.parquet", repo_type="dataset"))]
            for split, stem in stems.items()
        }
    except Exception as error:  # the types depend on the HTTP client that this version of the library uses
        raise UserError(
            f"Could not fetch glue/{name} from the Hub's {HUB_DATASET} ({type(error).__name__}). "
            "Check the connection, or give the path of a folder with the task's TSV files."
        ) from error
