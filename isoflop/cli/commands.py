"""Each command calls one public function, and returns its result twice: as a JSON value, and for people."""

from argparse import Namespace
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from itertools import zip_longest
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

import isoflop
from isoflop.studies.status import status_table

Result = tuple[Any, RenderableType]


def run(options: Namespace) -> Result:
    return _report(isoflop.run(options.study, options.out, options.overrides, options.corpus, options.tasks))


def report(options: Namespace) -> Result:
    return _report(isoflop.report(options.folder))


def plan(options: Namespace) -> Result:
    planned = isoflop.plan(options.study, options.overrides, options.corpus, options.tasks)
    return asdict(planned), planned


def status(options: Namespace) -> Result:
    statuses = isoflop.status(options.folder)
    return [asdict(each) for each in statuses], status_table(statuses)


def flops(options: Namespace) -> Result:
    price = isoflop.flops(options.model, options.objective, options.overrides)
    return price, _fields(price)


def pretrain(options: Namespace) -> Result:
    result = isoflop.pretrain(options.model, options.objective, options.corpus, options.out, options.overrides)
    validation = {f"validation {name}": value for name, value in result["metrics"].items()}
    return result, _fields({name: result[name] for name in ("state", "steps", "flops", "tokens")} | validation)


def finetune(options: Namespace) -> Result:
    result = isoflop.finetune(options.model, options.task, options.out, options.overrides)
    points = {name: f"{100 * value:.1f}" for name, value in result["metrics"].items()}
    return result, _fields({"state": result["state"], "steps": result["steps"]} | points)


def tokenizer(options: Namespace) -> Result:
    trained = isoflop.train_tokenizer(options.paths, options.kind, options.size, options.out, options.lowercase)
    summary = {"folder": options.out, "size": trained.size}
    return summary, _fields(summary)


def tokenize(options: Namespace) -> Result:
    results = []
    for source in options.tokenizers:
        loaded = isoflop.load_tokenizer(source)
        ids = loaded.encode_inputs([options.text])[0].ids
        results.append({"tokenizer": source, "ids": ids, "pieces": loaded.pieces(ids)})
    columns = [column for result in results for column in (result["pieces"], result["ids"])]
    headings = [heading for source in options.tokenizers for heading in (source, "id")]
    return results, _table(headings, zip_longest(*columns, fillvalue=""))


def prepare(options: Namespace) -> Result:
    store = isoflop.prepare(options.paths, options.tokenizer, options.out)
    summary = {"folder": options.out} | {f"{split}_tokens": store.tokens(split) for split in ("train", "validation")}
    return summary, _fields(summary)


def fill_mask(options: Namespace) -> Result:
    masks = isoflop.fill_mask(isoflop.load(options.model), options.text, options.top)
    tables = [
        _table((f"mask {number}", "probability"), [(word.token, f"{word.probability:.3f}") for word in words])
        for number, words in enumerate(masks, 1)
    ]
    return [[asdict(word) for word in words] for words in masks], Group(*tables)


def export(options: Namespace) -> Result:
    summary = {"folder": str(isoflop.export(isoflop.load(options.model), options.out))}
    return summary, _fields(summary)


def _report(written: Any) -> Result:
    return {"verdict": written.verdict, "folder": str(written.folder)}, written


def _table(headings: Iterable[str], rows: Iterable[Iterable[Any]]) -> Table:
    table = Table(*(Column(Text(heading), overflow="fold") for heading in headings), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    return table


def _fields(values: Mapping[str, Any]) -> Table:
    table = Table.grid(Column(), Column(overflow="fold"), padding=(0, 2))
    for name, value in values.items():
        shown = f"{value:,}" if isinstance(value, int) else f"{value:.4g}" if isinstance(value, float) else str(value)
        table.add_row(Text(name.replace("_", " ")), Text(shown))
    return table
