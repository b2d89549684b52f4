"""A dry run: what each arm of a study would cost."""

import logging
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from isoflop.settings import flatten, to_record
from isoflop.studies.definition import Sources
from isoflop.studies.design import Design, design, paths
from isoflop.studies.manifest import format_flops
from isoflop.tasks.sources import hub_names, load_tasks
from isoflop.training.corpus import Corpus
from isoflop.training.recipes import PretrainConfig

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlannedRun:
    arm: str
    budget: float
    flops: float
    steps: int
    tokens: int
    epochs: float | None  # None without a corpus; from a sample, unless the corpus is a token store
    parameters: int  # of the backbone
    trained_parameters: int
    state_bytes: int  # per device, for weights, gradients and two optimiser moments; activations come on top


@dataclass(frozen=True)
class Plan:
    name: str
    convention: str
    seeds: tuple[int, ...]
    tasks: list[str]
    runs: list[PlannedRun]  # each is run once per seed
    total_flops: float
    differences: dict[str, dict[str, Any]]  # for each setting that differs, each arm's value

    def __rich__(self) -> Group:
        headings = ("budget", "FLOPs", "steps", "tokens", "epochs", "params", "state")
        runs = Table(
            "arm", *(Column(name, justify="right") for name in headings), box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0)
        )
        for run in self.runs:
            sizes = (format_flops(run.budget), format_flops(run.flops), f"{run.steps:,}", format_flops(run.tokens))
            epochs = "?" if run.epochs is None else f"{run.epochs:,.2f}"
            runs.add_row(
                Text(run.arm), *sizes, epochs, f"{run.parameters / 1e6:,.2f}M", f"{run.state_bytes / 1e9:,.2f} GB"
            )
        arms = list(dict.fromkeys(run.arm for run in self.runs))
        differences = Table("The arms differ in", *map(Text, arms), box=box.SIMPLE_HEAD)  # type: ignore[arg-type]
        for key, values in self.differences.items():
            texts = (f"{value:.4g}" if isinstance(value, float) else str(value) for value in values.values())
            differences.add_row(Text(key), *map(Text, texts))
        summary = (
            f"{self.name}: {len(self.runs) * len(self.seeds)} pre-training runs over {len(self.seeds)} seeds, "
            f"{format_flops(self.total_flops)} FLOPs in all ({self.convention} count), and a control. "
            f"Tasks: {', '.join(self.tasks) or 'none'}."
        )
        return Group(Text(summary), runs, *([differences] if self.differences else []))


def plan(
    study: str | Path,
    overrides: Mapping[str, Any] | None = None,
    corpus: Sources | None = None,
    tasks: Sources | None = None,
) -> Plan:
    """Prices a study and checks its settings and local data. Trains nothing and leaves no file.

    Data that only the study file names need not be here yet.
    """
    asked = design(study, overrides, corpus, tasks)
    with tempfile.TemporaryDirectory() as scratch:
        texts, sources = paths(asked.corpus, Path(scratch)), paths(asked.tasks, Path(scratch))
        if tasks is None and _awaited([source for source in sources if not _is_on_hub(source)]):
            names = list(map(str, sources))
        else:
            names = [name for source in filter(_is_on_hub, sources) for name in hub_names(Path(source))]
            names += [task.name for task in load_tasks([source for source in sources if not _is_on_hub(source)])]
            asked.check_tasks(names)
        configs, corpus_tokens = _fit(asked, [] if corpus is None and _awaited(texts) else texts, Path(scratch))
    runs = []
    for budget, arms in asked.ladder(configs).items():
        for name, config in arms.items():
            price, steps = config.price, config.step_count()
            tokens = steps * config.batch * config.length
            read = steps * config.batch * config.objective.examples(config.length).length
            epochs = read / corpus_tokens[name] if corpus_tokens else None
            sizes = (price.parameters, price.trained_parameters, 16 * price.trained_parameters)
            runs.append(PlannedRun(name, budget, config.flops, steps, tokens, epochs, *sizes))
    total = len(asked.seeds) * sum(run.flops for run in runs)
    convention = next(iter(configs.values())).convention
    return Plan(asked.name, convention, asked.seeds, names, runs, total, _differences(configs))


def _is_on_hub(source: str | Path) -> bool:
    return Path(str(source).lower()).parts[:1] == ("glue",) and not Path(source).exists()


def _awaited(sources: list[str | Path]) -> bool:
    missing = [source for source in sources if not Path(source).expanduser().exists()]
    for source in missing:
        logger.warning(f"{source} does not exist. The plan does without it, but `isoflop run` will need it.")
    return bool(missing)


def _fit(asked: Design, sources: list[str | Path], scratch: Path) -> tuple[dict[str, PretrainConfig], dict[str, int]]:
    """Each arm's config for its tokenizer, and the corpus's size in that tokenizer's tokens."""
    configs, tokens, sizes = {}, {}, {}
    for name, request in asked.arms.items():
        if sources:
            corpus = Corpus(sources, scratch)
            tokenizer = request.choose_tokenizer(corpus)
            if tokenizer.hash not in sizes:
                sizes[tokenizer.hash] = corpus.estimate_tokens(tokenizer)
            configs[name], tokens[name] = request.fitted(tokenizer), sizes[tokenizer.hash]
        else:
            configs[name] = request.without_corpus()
    return configs, tokens


def _differences(configs: Mapping[str, PretrainConfig]) -> dict[str, dict[str, Any]]:
    records = {
        name: {"objective": type(config.objective).__name__} | flatten(to_record(config))
        for name, config in configs.items()
    }
    keys = dict.fromkeys(key for record in records.values() for key in record if key != "steps")
    table = {key: {name: record.get(key, "-") for name, record in records.items()} for key in keys}
    return {key: values for key, values in table.items() if len(set(map(str, values.values()))) > 1}
