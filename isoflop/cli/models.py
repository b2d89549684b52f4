"""Commands on a trained model."""

from argparse import Namespace
from dataclasses import asdict

from rich.console import Group

import isoflop
from isoflop.cli.parser import MODEL, Commands
from isoflop.cli.printing import Result, fields, table


def register(commands: Commands) -> None:
    filling = commands.add(fill_mask, "show the likeliest words for each [MASK]")
    filling.add_argument("model", help=MODEL)
    filling.add_argument("text")
    filling.add_argument("--top", type=int, default=5, help="words for each mask")
    commands.add(export, "write a folder that Transformers loads", out=True).add_argument("model", help=MODEL)


def fill_mask(options: Namespace) -> Result:
    masks = isoflop.fill_mask(isoflop.load(options.model), options.text, options.top)
    tables = [
        table((f"mask {number}", "probability"), [(word.token, f"{word.probability:.3f}") for word in words])
        for number, words in enumerate(masks, 1)
    ]
    return [[asdict(word) for word in words] for words in masks], Group(*tables)


def export(options: Namespace) -> Result:
    summary = {"folder": str(isoflop.export(isoflop.load(options.model), options.out))}
    return summary, fields(summary)
