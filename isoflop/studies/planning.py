"""A dry run: what each arm of a study would cost."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from isoflop.settings import flatten, to_record
from isoflop.studies import jobs
from isoflop.studies.budgets import Budgets, without_rate
from isoflop.studies.definition import Sources, listed
from isoflop.studies.design import Design, design
from isoflop.studies.grids import bare, keys_of
from isoflop.studies.manifest import Value, describe, format_flops, qualified
from isoflop.studies.published import CREDIT, points_of
from isoflop.studies.variants import Setup, Variant
from isoflop.studies.work import Inputs
from isoflop.tasks.description import as_source
from isoflop.tasks.sources import hub_names, load_tasks
from isoflop.training.corpus import missing_sources
from isoflop.training.memory import plan_memory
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
    memory_bytes: int  # per device, at the step's peak
    state_bytes: int  # of those, the weights and the optimiser's moments
    micro_batch: int
    devices: int
    swept: dict[str, Value]
    # These are None unless FLOPs are counted as in the ELECTRA paper.
    papers_steps: int | None = None  # of the paper's own run, if this one repeats it
    matmul_flops: float | None = None  # the real products in `steps`
    matmul_steps: int | None = None  # what the budget would buy in real products

    @property
    def label(self) -> Text:
        return Text(qualified(self.arm, describe(self.swept)))


@dataclass(frozen=True)
class Plan:
    name: str
    convention: str
    seeds: tuple[int, ...]
    tasks: list[str]
    runs: list[PlannedRun]  # each is run once per seed; a tuned one is shown with its first trial's settings
    pretraining_runs: int  # with the tuning trials, and counting once those that cells share
    total_flops: float  # of those, with each shared trunk once
    trials: int
    tuned: list[str]
    controls: int
    differences: dict[str, dict[str, Any]]  # for each setting that differs, each arm's value

    def __rich__(self) -> Group:
        headings = ("budget", "FLOPs", "steps", "tokens", "epochs", "params", "memory\nper device", "micro-\nbatch")
        runs = _table(headings)
        for run in self.runs:
            sizes = (format_flops(run.budget), format_flops(run.flops), f"{run.steps:,}", format_flops(run.tokens))
            epochs = "?" if run.epochs is None else f"{run.epochs:,.2f}"
            needs = (f"{run.parameters / 1e6:,.2f}M", f"{run.memory_bytes / 1e9:,.2f} GB", str(run.micro_batch))
            runs.add_row(run.label, *sizes, epochs, *needs)
        arms = (Column(Text(arm), overflow="fold") for arm in dict.fromkeys(run.arm for run in self.runs))
        differences = Table("The arms differ in", *arms, box=box.SIMPLE_HEAD)
        for key, values in self.differences.items():
            texts = (f"{value:.4g}" if isinstance(value, float) else str(value) for value in values.values())
            differences.add_row(Text(key), *map(Text, texts))
        controls = "a control" if self.controls == 1 else f"{self.controls} controls"
        tuning = (
            f" That includes the tuning of {', '.join(self.tuned)}, in {self.trials} trials." if self.trials else ""
        )
        summary = (
            f"{self.name}: {self.pretraining_runs} pre-training runs over {len(self.seeds)} seeds, "
            f"{format_flops(self.total_flops)} FLOPs in all ({self.convention} count), and {controls}.{tuning} "
            f"Tasks: {', '.join(self.tasks) or 'none'}."
        )
        counts = self._both_counts() if self.convention == "electra" else []
        return Group(Text(summary), runs, *counts, *([differences] if self.differences else []))

    def _both_counts(self) -> list[Table | Text]:
        headings = (
            "budget",
            "the paper's\nsteps",
            "steps by\nits count",
            "their real\nproducts",
            "steps at\nequal products",
        )
        table = _table(headings)
        for run in self.runs:
            papers, equal = (f"{steps:,}" if steps else "-" for steps in (run.papers_steps, run.matmul_steps))
            products = format_flops(run.matmul_flops or 0)
            table.add_row(run.label, format_flops(run.budget), papers, f"{run.steps:,}", products, equal)
        note = (
            f"The ELECTRA paper ({CREDIT}) counts a backward pass as one forward pass, and a look-up as a dense "
            "product. The last column is what `convention=matmul` runs."
        )
        return [Text(note), table]


def _table(headings: Sequence[str]) -> Table:
    columns = (Column(name, justify="right", no_wrap=True) for name in headings)
    return Table(Column("arm", overflow="fold"), *columns, box=box.SIMPLE_HEAD, padding=0)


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
        names = _task_names(asked, Path(scratch), required=tasks is not None)
        planner = _Planner(Inputs(asked, Path(scratch)), corpus_is_required=corpus is not None)
        budgets, cells = planner.budgets, jobs.cells(asked)
        budgets.check()
        runs = [planner.run(variant, budget) for budget in asked.budgets or (None,) for variant in asked.trained]
        spent = (len(jobs.pretrainings(asked, cells)), budgets.spent())
        firsts = {variant.arm: variant.setups[0] for variant in reversed(asked.trained)}
        configs = {variant.arm: budgets.fitted(firsts[variant.arm]) for variant in asked.trained}
    tuned = list(keys_of(setup.tuned for setup in asked.setups))
    varied = {*map(bare, tuned), *map(bare, keys_of(variant.swept for variant in asked.trained))}
    differences = {key: values for key, values in _differences(configs).items() if key not in varied}
    counts = (*spent, len(jobs.trials(asked, cells)), tuned, len(asked.variants) - len(asked.trained))
    return Plan(asked.name, asked.convention, asked.seeds, names, runs, *counts, differences)


class _Planner:
    def __init__(self, inputs: Inputs, corpus_is_required: bool) -> None:
        self._inputs, self._required = inputs, corpus_is_required
        self.budgets = Budgets(inputs.asked, self._fitted)

    def run(self, variant: Variant, budget: float | None) -> PlannedRun:
        inputs, setup = self._inputs, variant.setups[0]
        bought, execution = self.budgets.buy(setup, budget), setup.request.execution
        config, price, steps = bought.config, bought.price, bought.config.step_count()
        epochs = None
        if self._has_corpus(setup):
            corpus, tokenizer = inputs.corpus(setup), inputs.tokenizer(setup)
            size = inputs.once(("size", setup.corpus_key, tokenizer.hash), lambda: corpus.estimate_tokens(tokenizer))
            epochs = steps * config.batch * config.objective.examples(config.length).length / size
        step = without_rate(self._fitted(setup))
        memory = inputs.once(("memory", step, execution), lambda: plan_memory(step, execution))
        sizes = (bought.flops, steps, steps * config.batch * config.length, epochs)
        needs = (price.parameters, price.trained_parameters, memory.bytes, memory.state_bytes, memory.micro_batch)
        nominal = self.budgets.nominal(variant, budget)
        run = PlannedRun(variant.arm, nominal, *sizes, *needs, memory.devices, variant.swept)
        if config.convention != "electra":
            return run
        record = to_record(config)
        record["objective"]["name"] = type(config.objective).__name__
        papers = next((point.steps for point in points_of(record, nominal)), None)
        products = replace(step, convention="matmul").price.flops
        equal = int(budget / products) if budget else None
        return replace(run, papers_steps=papers, matmul_flops=steps * products, matmul_steps=equal)

    def _fitted(self, setup: Setup) -> PretrainConfig:
        if self._has_corpus(setup):
            return self._inputs.budgets.fitted(setup)
        return self._inputs.once(("no corpus", setup), setup.request.without_corpus)

    def _has_corpus(self, setup: Setup) -> bool:
        def find() -> bool:
            sources = listed(setup.corpus, self._inputs.folder)
            return bool(sources) and (self._required or not _awaited(missing_sources(sources)))

        return self._inputs.once(("has corpus", setup.corpus_key), find)


def _task_names(asked: Design, scratch: Path, required: bool) -> list[str]:
    """Reads the tasks that are here, and downloads none."""
    sources = list(map(as_source, listed(asked.tasks, scratch)))
    parts = [part for source in sources for part in [part for part, _ in source.parts] or [source] if part.is_local]
    files = [file for part in parts for file in (part.path, part.train, part.dev) if file]
    if not required and _awaited([file for file in files if not Path(file).expanduser().exists()]):
        return list(map(str, sources))
    remote = [source for source in sources if not source.is_local]
    names = [name for source in remote for name in ([source.name] if source.name else hub_names(Path(str(source))))]
    names += [task.name for task in load_tasks([source for source in sources if source.is_local])]
    asked.check_tasks(names)
    return names


def _awaited(missing: list[str | Path]) -> bool:
    for source in missing:
        logger.warning(f"{source} does not exist. The plan does without it, but `isoflop run` will need it.")
    return bool(missing)


def _differences(configs: Mapping[str, PretrainConfig]) -> dict[str, dict[str, Any]]:
    records = {
        name: {"objective": type(config.objective).__name__} | flatten(to_record(config))
        for name, config in configs.items()
    }
    keys = dict.fromkeys(key for record in records.values() for key in record if key != "steps")
    table = {key: {name: record.get(key, "-") for name, record in records.items()} for key in keys}
    return {key: values for key, values in table.items() if len(set(map(str, values.values()))) > 1}
