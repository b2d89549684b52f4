"""From a study's design to runs that are ready to start. Data are read, and models traced, only as cells need them."""

import logging
import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from isoflop.data.store import TokenStore
from isoflop.data.tokenizer import Tokenizer
from isoflop.files import digest, remove
from isoflop.runs.folder import RunFolder
from isoflop.studies.budgets import Budgets
from isoflop.studies.definition import listed
from isoflop.studies.design import Design
from isoflop.studies.held_out import held_out
from isoflop.studies.jobs import Slot, tuned_at
from isoflop.studies.manifest import CONTROL, Cell, Finetune, TaskEntry, format_flops
from isoflop.studies.variants import Setup
from isoflop.tasks.finetuning import Finetuning
from isoflop.tasks.sources import load_tasks
from isoflop.tasks.task import Task
from isoflop.training.checkpoints import FINAL, read_final
from isoflop.training.claims import on_first
from isoflop.training.corpus import Corpus
from isoflop.training.loading import fingerprint
from isoflop.training.pretraining import Pretraining

logger = logging.getLogger(__name__)

Thing = TypeVar("Thing")


class Inputs:
    """A study's tasks, corpora, tokenizers and token stores, each made once, in `folder`."""

    def __init__(self, asked: Design, folder: Path) -> None:
        self.asked, self.folder = asked, folder
        self.budgets = Budgets(asked, lambda setup: setup.request.fitted(self.tokenizer(setup)))
        self._made: dict[Hashable, Any] = {}

    @cached_property
    def tasks(self) -> list[Task]:
        return load_tasks(listed(self.asked.tasks, self.folder))

    @cached_property
    def tuning_tasks(self) -> list[Task]:
        return [held_out(task) for task in self.tasks]

    @property
    def task_entries(self) -> tuple[TaskEntry, ...]:
        return tuple(TaskEntry(task.name, task.metrics[0], task.hash) for task in self.tasks)

    def corpus(self, setup: Setup) -> Corpus:
        key = ("corpus", setup.corpus_key)
        return self.once(key, lambda: Corpus(listed(setup.corpus, self.folder), self.folder))

    def tokenizer(self, setup: Setup) -> Tokenizer:
        key = ("tokenizer", setup.corpus_key, setup.tokenizer_key)
        return self.once(key, lambda: setup.request.choose_tokenizer(self.corpus(setup)))

    def store(self, setup: Setup) -> TokenStore:
        tokenizer = self.tokenizer(setup)
        return self.once(("store", setup.corpus_key, tokenizer.hash), lambda: self.corpus(setup).store(tokenizer))

    def once(self, key: Hashable, make: Callable[[], Thing]) -> Thing:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]


@dataclass(frozen=True)
class Work:
    """One cell's runs. A control has an arm's model and tokenizer, and skips its pre-training."""

    inputs: Inputs
    slot: Slot

    @cached_property
    def pretraining(self) -> Pretraining:
        inputs, setup = self.inputs, self.slot.setup
        if self.slot.is_control:
            config = inputs.budgets.fitted(setup)
        else:
            config = inputs.budgets.buy(setup, self.slot.budget).config
        asked = setup.request
        return Pretraining(replace(config, seed=self.slot.seed), inputs.store(setup), asked.execution, asked.start)

    @cached_property
    def finetunings(self) -> dict[Finetune, Finetuning]:
        inputs, slot, pretraining = self.inputs, self.slot, self.pretraining
        model, seeds = pretraining.config.model, inputs.asked.finetune_seeds
        tokenizer = inputs.once(
            ("framed", pretraining.store.hash, model.architecture, pretraining.start),
            lambda: pretraining.tokenizer,
        )
        folder = f"{self._head.folder}/{'trials' if slot.trial else 'finetunes'}"
        runs = {}
        for task in inputs.tuning_tasks if slot.trial else inputs.tasks:
            for seed in seeds[:1] if slot.trial else seeds:
                settings = slot.setup.finetune_config(task, slot.seed, seed)
                run = Finetuning(settings, task, model, tokenizer, self._weights_hash, pretraining.execution)
                runs[Finetune(task.name, seed, f"{folder}/{task.name}-seed{seed}-{self._hash(run.record)[:10]}")] = run
        return runs

    @property
    def cell(self) -> Cell:
        return replace(self._head, finetunes=tuple(self.finetunings))

    def pretraining_result(self, out: Path) -> Mapping[str, Any] | None:
        return {"state": "finished"} if self.slot.is_control else on_first(RunFolder(out / self._head.folder).result)

    def needs_pretraining(self, out: Path) -> bool:
        return not self.slot.is_control and (
            not self.pretraining_result(out) or on_first(lambda: self._misses_weights(out))
        )

    def pretrain(self, out: Path, longer: "Work | None" = None) -> None:
        """`longer` is this cell at a larger budget, which is handed the trunk."""
        for work in filter(None, (self, longer)):
            on_first(partial(work._reopen, out))
        heir = (RunFolder(out / longer._head.folder), longer.pretraining.record) if longer else None
        self.pretraining.run(out / self._head.folder, self._head.label, heir)

    def finetune(self, out: Path) -> None:
        """Pre-training must have ended."""
        if (self.pretraining_result(out) or {}).get("state") == "diverged":
            return
        cell, start = self._head, self.pretraining.start

        @cache
        def weights() -> Any:
            if self.slot.is_control:
                return start.parameters if start else {}
            return read_final(RunFolder(out / cell.folder).checkpoints)

        for entry, run in self.finetunings.items():
            if not on_first(RunFolder(out / entry.folder).result):
                run.run(out / entry.folder, f"{cell.label}, {entry.task} {entry.seed}", weights, keep_weights=False)

    def _misses_weights(self, out: Path) -> bool:
        """Whether a fine-tune is still to be done, from a finished run of which only the scores were kept."""
        run = RunFolder(out / self._head.folder)
        if (run.result() or {}).get("state") != "finished" or (run.checkpoints / FINAL).is_dir():
            return False
        return not all(RunFolder(out / entry.folder).result() for entry in self.finetunings)

    def _reopen(self, out: Path) -> None:
        """Makes such a run unfinished. Its fine-tunes stay."""
        if self._misses_weights(out):
            with RunFolder(out / self._head.folder).claim(self.pretraining.record):
                if self._misses_weights(out):  # or another launch has just trained it
                    logger.warning(f"{self._head.label}: its weights were not kept, so it is pre-trained again.")
                    remove(out / self._head.folder / "result.json")

    @cached_property
    def _head(self) -> Cell:
        """The cell without its fine-tunes, for which no task has to be read."""
        asked, budgets, slot, variant = self.inputs.asked, self.inputs.budgets, self.slot, self.slot.variant
        search = f"{variant.name} {tuned_at(asked, slot)}" if len(variant.setups) > 1 else ""
        place = (variant.qualifier, variant.control, variant.swept, slot.setup.tuned, search, slot.trial)
        if slot.is_control:
            return Cell(CONTROL, 0.0, 0.0, slot.seed, 0, "", f"runs/{CONTROL}-seed{slot.seed}", (), "", *place)
        budget = self.inputs.once((variant, slot.budget), lambda: budgets.nominal(variant, slot.budget))
        owner = re.sub(r"[^\w-]+", "_", asked.owners[slot.setup.pretraining_key])[:40]
        folder = f"runs/{owner}-{format_flops(budget)}-seed{slot.seed}-{self._weights_hash[:10]}"
        flops, steps = budgets.buy(slot.setup, slot.budget).flops, self.pretraining.config.step_count()
        store = self.pretraining.store
        text = store.manifest["inputs"]["corpus"]  # arms may cut the same text into different tokens
        return Cell(variant.arm, budget, flops, slot.seed, steps, text, folder, (), store.hash, *place)

    @cached_property
    def _weights_hash(self) -> str:
        """Identifies the weights that fine-tuning starts from."""
        if not self.slot.is_control:
            return self._hash(self.pretraining.record)
        return fingerprint(self.pretraining.start) if self.pretraining.start else "random"

    def _hash(self, record: Mapping[str, Any]) -> str:
        execution = self.slot.setup.execution
        return digest([record, execution] if execution else record)
