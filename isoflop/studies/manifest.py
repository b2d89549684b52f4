"""`study.json`: which runs a study is made of. The planner writes it; `status` and `report` start from it."""

from dataclasses import asdict, dataclass
from pathlib import Path

from isoflop.errors import UserError
from isoflop.files import read_json, write_json

FILE_NAME = "study.json"
CONTROL = "control"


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
    folder: str  # relative to the study's folder
    finetunes: tuple[Finetune, ...]

    @property
    def label(self) -> str:
        """Tells the cell from the others of its study."""
        return f"{self.arm}{f' {format_flops(self.budget)}' if self.budget else ''} seed {self.seed}"


@dataclass(frozen=True)
class Manifest:
    name: str
    convention: str  # how FLOPs are counted: "matmul" or "electra"
    tasks: tuple[TaskEntry, ...]
    cells: tuple[Cell, ...]

    def all_cells(self) -> tuple[Cell, ...]:
        """Every cell that runs, tuning trials included, each once."""
        return self.cells


def write_manifest(study_folder: Path, manifest: Manifest) -> None:
    study_folder.mkdir(parents=True, exist_ok=True)
    write_json(study_folder / FILE_NAME, asdict(manifest))


def read_manifest(study_folder: Path) -> Manifest:
    path = study_folder / FILE_NAME
    if not path.is_file():
        raise UserError(f"{study_folder} is not a study: it has no {FILE_NAME}. Give the --out of `isoflop run`.")
    record = read_json(path)
    try:
        tasks = tuple(TaskEntry(**task) for task in record["tasks"])
        cells = tuple(
            Cell(**{**cell, "finetunes": tuple(Finetune(**finetune) for finetune in cell["finetunes"])})
            for cell in record["cells"]
        )
        return Manifest(record["name"], record["convention"], tasks, cells)
    except (KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged. Run the study again to write it anew; finished runs are kept.") from error


def format_flops(flops: float) -> str:
    """Three figures, written as on the command line: 1e13, 2.5e16."""
    return f"{flops:.3g}".replace("e+0", "e").replace("e+", "e")
