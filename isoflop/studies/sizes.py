"""The sizes that the shipped studies share, as in `isoflop run efficiency size=gpu`.

`cpu` and `gpu` have the modern recipe. The others have the ELECTRA paper's models, recipes and count of FLOPs.
"""

from dataclasses import dataclass

from ml_collections import ConfigDict

from isoflop.errors import unknown
from isoflop.studies.definition import Arm, arm, study


@dataclass(frozen=True)
class Size:
    model: str
    budget: float  # of an ablation
    ladder: tuple[float, ...]


SIZES = {
    "cpu": Size("modern-nano", 3e12, (1.25e12, 5e12, 2e13)),
    "gpu": Size("modern-small", 4e15, (1e15, 4e15, 1.6e16)),
    "small": Size("electra-small", 1.4e18, (8.9e16, 1.8e17, 3.6e17, 7.1e17, 1.4e18)),
    "base": Size("electra-base", 6.4e19, (6.4e19,)),
    "large": Size("electra-large", 7.1e20, (7.1e20,)),
}
# After 150 steps, models of the CPU's size still give every text one label.
FEW_SHOT = {"batch": 16, "steps": 150, "length": 64, "tagging.max_rows": 300, "classification.steps": 400}


def sized(size: str, ladder: bool = False, papers_steps: int | None = None) -> ConfigDict:
    """A study that lacks only its arms. At the paper's sizes, `papers_steps` stand in place of a budget."""
    if size not in SIZES:
        raise unknown("size", size, SIZES)
    config = study(model=SIZES[size].model, tasks=["glue"])
    config.budgets = list(SIZES[size].ladder) if ladder else [SIZES[size].budget]
    if size == "cpu":
        config.finetune = dict(FEW_SHOT)
    elif size == "gpu":
        config.finetune_seeds = [0, 1, 2]
    else:
        config.convention = "electra"
        config.tokenizer.source = "google-bert/bert-base-uncased"
        config.finetune_seeds = list(range(10))
        config.finetune.length = 128 if size == "small" else 512
        config.finetune.both_orders = True
        if papers_steps:
            config.budgets, config.steps = [], papers_steps
            config.optimizer.schedule.warmup = 10_000 / papers_steps
    return config


def bert(size: str) -> Arm:
    """ELECTRA-Large masks 25% of its tokens, and the BERT that it was compared with 15%."""
    return arm("mlm", {"objective.mask_rate": 0.15} if size == "large" else {})
