"""`study.json`: which runs a study is made of. The planner writes it; `status` and `report` start from it."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from isoflop.errors import UserError
from isoflop.files import read_json, write_json
from isoflop.studies.tuning import Search, read_search

FILE_NAME = "study.json"
SOURCE = "source.json"  # beside it: the study file and overrides that it was made from, for a bundle
CONTROL = "control"

Value = str | float | bool


@dataclass(frozen=True)
class TaskEntry:
    name: str
    metric: str  # the main one, which enters the score
    hash: str


@dataclass(frozen=True)
class Finetune:
    task: str
    seed: int
    folder: str  # relative to the study's folder


@dataclass(frozen=True)
class Cell:
    """One pre-training run and its fine-tunes. A control cell has no budget, FLOPs, steps or corpus."""

    arm: str
    budget: float  # nominal FLOPs, the same for every arm at this rung
    flops: float  # what the cell's whole number of steps really spends
    seed: int
    steps: int
    corpus: str  # a hash
    folder: str  # relative to the study's folder. Cells that differ only in fine-tuning share it
    finetunes: tuple[Finetune, ...]
    store: str = ""  # the hash of the corpus as this cell's tokenizer cuts it
    qualifier: str = ""  # tells the cell from its arm's cells at other points of the sweep
    control: str = ""  # the qualifier of the control that it is measured against
    swept: dict[str, Value] = field(default_factory=dict, hash=False)
    tuned: dict[str, Value] = field(default_factory=dict, hash=False)
    search: str = ""  # names the trials that choose `tuned`
    trial: bool = False  # its fine-tunes are scored on held-out training rows

    @property
    def name(self) -> str:
        return qualified(self.arm, self.qualifier)

    @property
    def label(self) -> str:
        """Tells the cell from the others of its study."""
        which = f"trial {describe(self.tuned)}" if self.trial else f"seed {self.seed}"
        return f"{self.name}{f' {format_flops(self.budget)}' if self.budget else ''} {which}"


@dataclass(frozen=True)
class Manifest:
    """The file lists a tuned cell once for each setting that may win, so tuning never has to change it.

    `read_manifest` keeps the one that has won, or until then a cell whose folders do not exist.
    """

    name: str
    convention: str  # how FLOPs are counted: "matmul" or "electra"
    tasks: tuple[TaskEntry, ...]
    cells: tuple[Cell, ...]
    trials: tuple[Cell, ...] = ()
    budgeted: bool = True  # false if the study is sized in steps or tokens
    searches: dict[str, Search] = field(default_factory=dict)  # read from the trials' folders, and not stored

    def all_cells(self) -> tuple[Cell, ...]:
        """Every cell that runs, tuning trials included, each once."""
        return (*self.trials, *self.cells)


def write_manifest(study_folder: Path, manifest: Manifest) -> None:
    study_folder.mkdir(parents=True, exist_ok=True)
    write_json(study_folder / FILE_NAME, {key: value for key, value in asdict(manifest).items() if key != "searches"})


def read_manifest(study_folder: Path) -> Manifest:
    path = study_folder / FILE_NAME
    if not path.is_file():
        raise UserError(f"{study_folder} is not a study: it has no {FILE_NAME}. Give the --out of `isoflop run`.")
    record = read_json(path)
    try:
        return _decided(study_folder, parse_manifest(record))
    except (KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged. Run the study again to write it anew; finished runs are kept.") from error


def parse_manifest(record: Mapping[str, Any]) -> Manifest:
    """As it is stored, with every tuning candidate."""
    tasks = tuple(TaskEntry(**task) for task in record["tasks"])
    cells, trials = tuple(map(_cell, record["cells"])), tuple(map(_cell, record.get("trials", ())))
    return Manifest(record["name"], record["convention"], tasks, cells, trials, record.get("budgeted", True))


def _cell(record: dict[str, Any]) -> Cell:
    return Cell(**{**record, "finetunes": tuple(Finetune(**finetune) for finetune in record["finetunes"])})


def _decided(study_folder: Path, stored: Manifest) -> Manifest:
    trials: dict[str, list[Cell]] = {}
    for trial in stored.trials:
        trials.setdefault(trial.search, []).append(trial)
    searches = {name: read_search(study_folder, group, stored.tasks) for name, group in trials.items()}
    cells = []
    for cell in stored.cells:
        winner = searches[cell.search].winner if cell.search else None
        if not cell.search or (winner and winner.cell.tuned == cell.tuned):
            cells.append(cell)
        elif not winner and cell.tuned == trials[cell.search][0].tuned:
            finetunes = tuple(replace(run, folder=f"undecided/{run.folder}") for run in cell.finetunes)
            cells.append(replace(cell, folder=f"undecided/{cell.folder}", finetunes=finetunes, tuned={}))
    return replace(stored, cells=tuple(cells), searches=searches)


def format_flops(flops: float) -> str:
    """Three figures, written as on the command line: 1e13, 2.5e16."""
    return f"{flops:.3g}".replace("e+0", "e").replace("e+", "e")


def format_value(value: Value) -> str:
    """As on the command line."""
    if isinstance(value, float) or (isinstance(value, int) and abs(value) >= 10**6):
        return re.sub(r"e\+?(-?)0?", r"e\1", f"{value:.4g}")
    return str(value).lower() if isinstance(value, bool) else str(value)


def short_key(key: str) -> str:
    """A setting's name without its section, where that is plain without."""
    section, _, name = key.partition(".")
    return name if section in ("model", "objective", "optimizer") and name not in ("", "kind") else key


def describe(settings: Mapping[str, Value]) -> str:
    return ", ".join(f"{short_key(key)}={format_value(value)}" for key, value in settings.items())


def qualified(arm: str, qualifier: str) -> str:
    return f"{arm} ({qualifier})" if qualifier else arm
