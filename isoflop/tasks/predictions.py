"""Writes predictions beside their rows, as SQuAD's answers, or as a submission to GLUE."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isoflop.errors import UserError
from isoflop.files import write_bytes
from isoflop.settings import require
from isoflop.tasks.description import Place
from isoflop.tasks.glue import GLUE
from isoflop.tasks.labels import NUMERAL, fold, numbers
from isoflop.tasks.task import Kind

FORMATS = (".csv", ".tsv", ".jsonl", ".json", ".txt")


@dataclass(frozen=True)
class Inputs:
    path: Path
    kind: Kind
    inputs: list[tuple[str, ...]]  # as in a `Split`
    ids: list[str]  # the file's own, or row numbers from 0
    columns: tuple[str, ...]
    rows: Sequence[Sequence]  # the file's cells
    glue: str | None = None


def prediction_file(path: Place, inputs: Inputs, submission: bool = False) -> Path:
    """The file that `write_predictions` would write. Asking first finds mistakes before the model runs."""
    file = Path(path).expanduser()
    if submission:
        require(inputs.glue, f"Which GLUE task is {inputs.path}? Its folder's name does not say. Give --glue NAME.")
        file = file if file.suffix == ".tsv" else file / _submission_name(inputs)
    require(file.suffix.lower() in FORMATS, f"{file} must end in one of {', '.join(FORMATS)}, which sets its format.")
    if file.exists():
        what = "is the input" if file.samefile(inputs.path) else "exists"
        raise UserError(f"{file} {what}, and is left as it is. Write the predictions to another file.")
    if _is_squad(file, inputs):
        require(len(set(inputs.ids)) == len(inputs.ids), f"The ids in {inputs.path} repeat. Write to a .jsonl file.")
    return file


def write_predictions(path: Place, inputs: Inputs, predictions: Sequence, submission: bool = False) -> Path:
    """Each prediction is a label's name, a number, a list of tags or a text, or a mapping with that first.

    A submission goes to a folder, under GLUE's name for the file. Returns the file written.
    """
    file = prediction_file(path, inputs, submission)
    found = [_fields(prediction) for prediction, _ in zip(predictions, inputs.rows, strict=True)]
    firsts = [next(iter(fields.values())) for fields in found]
    if submission:
        text = _submission(inputs, firsts)
    elif _is_squad(file, inputs):
        text = _json(dict(zip(inputs.ids, firsts, strict=True))) + "\n"
    elif file.suffix.lower() == ".txt":
        text = "".join(" ".join(_cell(first).split()) + "\n" for first in firsts)
    else:
        header = _distinct([*found[0], *inputs.columns])
        header = header[len(found[0]) :] + header[: len(found[0])]
        rows = [[*row, *fields.values()] for row, fields in zip(inputs.rows, found, strict=True)]
        text = _table(file.suffix.lower(), header, rows)
    file.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(file, text.encode(errors="backslashreplace"))
    return file


def _is_squad(file: Path, inputs: Inputs) -> bool:
    return file.suffix.lower() == ".json" and inputs.kind == "question_answering"


def _fields(prediction: Any) -> dict[str, Any]:
    fields = prediction if isinstance(prediction, Mapping) else {"prediction": prediction}
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in fields.items()}


def _distinct(names: list[str]) -> list[str]:
    """A column whose name is taken gets another, so that none is lost."""
    taken: list[str] = []
    for name in names:
        while name in taken:
            name = f"input_{name}"
        taken.append(name)
    return taken


def _table(form: str, header: list[str], rows: list[list]) -> str:
    if form in (".json", ".jsonl"):
        records = [_json(dict(zip(header, row, strict=True))) for row in rows]
        return "[\n" + ",\n".join(records) + "\n]\n" if form == ".json" else "\n".join(records) + "\n"
    text = io.StringIO()
    writer = csv.writer(text, "excel" if form == ".csv" else "excel-tab", lineterminator="\n")
    writer.writerows([_inert(_cell(value)) for value in row] for row in [header, *rows])
    return text.getvalue() if text.getvalue().isascii() else "\ufeff" + text.getvalue()  # or Excel would garble it


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _cell(value: Any) -> str:
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return " ".join(value)
    return _json(value) if isinstance(value, list | dict) else "" if value is None else str(value)


def _inert(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running a text as a formula."""
    cell = cell.replace("\r\n", "\n").replace("\r", "\n")
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) and not NUMERAL.fullmatch(cell) else cell


def _submission_name(inputs: Inputs) -> str:
    name = inputs.path.name.lower()
    if inputs.glue != "mnli":
        return f"{GLUE[inputs.glue or ''].title}.tsv"
    return (
        "AX.tsv" if name.startswith(("diagnostic", "ax")) else "MNLI-mm.tsv" if "mismatched" in name else "MNLI-m.tsv"
    )


def _submission(inputs: Inputs, predictions: list) -> str:
    layout = GLUE[inputs.glue or ""]
    written: dict[str, str] = {}
    for index, label in enumerate(layout.labels):
        spellings = [label, str(index), f"LABEL_{index}"] if layout.numbered else [label]
        written |= dict.fromkeys(map(fold, spellings), str(index) if layout.numbered else label)

    def spell(prediction: Any) -> str:
        text = str(prediction).strip()
        if layout.labels and fold(text) in written:
            return written[fold(text)]
        if not layout.labels and (value := numbers([text], ".", None).get(text)) is not None:
            return f"{min(max(value, 0), 5):.3f}"
        raise UserError(
            f"The model predicted '{text}', and {layout.title} takes {', '.join(layout.labels) or 'numbers'}. "
            "Use a model that was fine-tuned on it, or leave out --submission."
        )

    rows = (f"{index}\t{spell(prediction)}\n" for index, prediction in zip(inputs.ids, predictions, strict=True))
    return "index\tprediction\n" + "".join(rows)
