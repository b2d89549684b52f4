"""The ELECTRA paper's GLUE scores (Clark et al. 2020), and which of our runs repeat one of its runs."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from isoflop.models.presets import preset
from isoflop.runs.folder import RunFolder
from isoflop.settings import flatten, to_record
from isoflop.studies.results import Group, Results

CREDIT = "Clark et al. 2020"
TOLERANCE = 0.02  # the paper gives FLOPs to two figures, and copies of GLUE differ by a few rows

# Examples read in fine-tuning: epochs × training rows, with MRPC's and STS-B's pairs in both orders.
EXAMPLES = {
    "cola": 3 * 8551,
    "sst2": 3 * 67_349,
    "mrpc": 3 * 2 * 3668,
    "stsb": 10 * 2 * 5749,
    "qqp": 3 * 363_846,
    "mnli": 3 * 392_702,
    "qnli": 3 * 104_743,
    "rte": 10 * 2490,
}
METRICS = dict.fromkeys(EXAMPLES, "accuracy") | {"cola": "matthews", "stsb": "spearman"}


@dataclass(frozen=True)
class Recipe:
    batch: int
    length: int
    learning_rate: float
    finetuning_rate: float
    generator: Mapping[str, float]


RECIPES = {
    "electra-small": Recipe(128, 128, 5e-4, 3e-4, {"generator_width": 1 / 4}),
    "electra-base": Recipe(256, 512, 2e-4, 1e-4, {"generator_width": 1 / 3}),
    "electra-large": Recipe(2048, 512, 2e-4, 5e-5, {"generator_width": 1 / 4, "mask_rate": 0.25}),
}
MASKING = {"mask_rate": 0.15, "random_share": 0.1, "kept_share": 0.1, "whole_words": False}
GENERATOR = {
    "random_share": 0,
    "kept_share": 0.15,
    "generator_depth": 1,
    "sharing": "embeddings",
    "discriminator_weight": 50,
}


@dataclass(frozen=True)
class Point:
    source: str
    model: str
    objective: str  # its class's name
    score: float  # in points
    flops: float | None  # None where the paper gave its runs equal steps
    steps: int | None = None  # None where it does not say
    settings: Mapping[str, Any] = field(default_factory=dict)  # of the objective

    def is_repeated_by(self, record: Mapping[str, Any], budget: float) -> bool:
        """`record` is a pre-training run's config.json. A run with any other setting of model or objective is not."""
        recipe, found = RECIPES[self.model], flatten(record)
        objective = MASKING | ({} if self.objective == BERT else {**GENERATOR, **recipe.generator})
        wanted = flatten(
            {
                "model": to_record(preset(self.model)) | {"pooler": found.get("model.pooler")},  # BERT's will do
                "objective": {**objective, **self.settings, "name": self.objective},
                "optimizer": {"kind": "adamw", "learning_rate": recipe.learning_rate, "schedule": {"kind": "linear"}},
                **{"batch": recipe.batch, "length": recipe.length, "convention": "electra", "start": None},
            }
        )
        compared = [key for key in found if key in wanted or key.startswith(("model.", "objective."))]
        as_long = _near(budget, self.flops) if self.flops else found.get("steps") == self.steps
        return as_long and "objective.name" in found and all(found[key] == wanted.get(key) for key in compared)


BERT, ELECTRA = "MaskedLM", "ReplacedTokenDetection"
POINTS = (
    Point("Table 1", "electra-small", ELECTRA, 74.1, 8.9e16, 62_500),
    Point("Table 1", "electra-small", ELECTRA, 76.0, 1.8e17, 125_000),
    Point("Table 1", "electra-small", ELECTRA, 77.7, 3.6e17, 250_000),
    Point("Table 1", "electra-small", ELECTRA, 79.0, 7.1e17, 500_000),
    Point("Table 1", "electra-small", ELECTRA, 79.9, 1.4e18, 1_000_000),
    Point("Table 1", "electra-small", BERT, 75.1, 1.4e18, 1_450_000),
    Point("Table 1", "electra-base", ELECTRA, 85.1, 6.4e19, 766_000),
    Point("Table 1", "electra-base", BERT, 82.2, 6.4e19, 1_000_000),
    Point("Table 2", "electra-large", ELECTRA, 89.0, 7.1e20, 400_000),
    Point("Table 2", "electra-large", BERT, 87.2, 7.1e20, 464_000),
    # This table gives no FLOPs. Its BERT is that of Table 1.
    Point("Table 5", "electra-base", ELECTRA, 85.0, 6.4e19),
    Point("Table 5", "electra-base", "AllTokensMLM", 84.3, 6.4e19),
    Point("Table 5", "electra-base", "ReplaceMLM", 82.4, 6.4e19),
    Point("Table 5", "electra-base", "Electra15", 82.4, 6.4e19),
    Point("Table 5", "electra-base", BERT, 82.2, 6.4e19),
    *(
        Point("Section 3.2", "electra-base", ELECTRA, score, None, 500_000, {"generator_width": 1, "sharing": sharing})
        for sharing, score in {"none": 83.6, "embeddings": 84.3, "all": 84.4}.items()
    ),
)

Published = Mapping[Group, Point]


def points_of(record: Mapping[str, Any], budget: float) -> list[Point]:
    return [point for point in POINTS if point.is_repeated_by(record, budget)]


def published_points(study_folder: Path, results: Results) -> Published:
    """For each group with a score that was pre-trained and fine-tuned as one of the paper's runs was."""
    tasks, found = results.manifest.tasks, dict[Group, list[Point]]()
    if {task.name: task.metric for task in tasks} != METRICS:
        return {}
    for group in results.pretrained:
        if cell := next((cell for cell in group.cells if cell.cell.seed in group.scores(tasks)), None):
            points = points_of(RunFolder(study_folder / cell.cell.folder).config() or {}, group.budget)
            runs = {run.finetune.task: run.finetune.folder for run in cell.finetunes if run.value is not None}
            records = ((task, RunFolder(study_folder / folder).config() or {}) for task, folder in runs.items())
            if points and all(_finetuned_alike(task, record, RECIPES[points[0].model]) for task, record in records):
                found[group] = points
    # A run may stand in two tables, and the study is taken to repeat the one that has more of its arms.
    arms = Counter(point.source for points in found.values() for point in points)
    return {group: max(points, key=lambda point: arms[point.source]) for group, points in found.items()}


def _finetuned_alike(task: str, record: Mapping[str, Any], recipe: Recipe) -> bool:
    """The steps tell a whole training set from a part of it."""
    return (
        record.get("batch") == 32
        and _near(32 * record["steps"], EXAMPLES[task])
        and record["optimizer"]["learning_rate"] == recipe.finetuning_rate
        and record["length"] >= 128
        and not (record.get("max_rows") or record.get("max_dev_rows"))
    )


def _near(ours: float, theirs: float) -> bool:
    return math.isclose(ours, theirs, rel_tol=TOLERANCE)
