"""MLM against RTD on film reviews, in minutes on two cores.

Models this small show their pre-training on few-shot token tasks, and hardly at all on sentiment.
"""

from pathlib import Path

from ml_collections import ConfigDict

from isoflop.studies.definition import arm, study
from isoflop.tasks.reviews import write_reviews


def review_text(folder: Path) -> list[Path]:
    corpus, _ = write_reviews(folder / "reviews")
    return [corpus]


def review_tasks(folder: Path) -> list[Path]:
    _, tasks = write_reviews(folder / "reviews")
    return [tasks]


def get_config() -> ConfigDict:
    config = study(model="modern-micro", corpus=review_text, tasks=review_tasks)
    config.budgets = [4e12]
    config.seeds = [0, 1, 2]
    config.arms = {"mlm": arm("mlm"), "rtd": arm("rtd")}
    config.finetune = {"batch": 16, "steps": 150, "length": 64, "max_rows": 1000, "tagging.max_rows": 100}
    return config
