"""Commands on one pre-training run."""

from argparse import Namespace

import isoflop
from isoflop.cli.data import CORPUS
from isoflop.cli.parser import MODEL, OVERRIDE, SETTING_FLAGS, Commands
from isoflop.cli.printing import Result, fields


def register(commands: Commands) -> None:
    flags = ("steps", "budget", "batch", "length", "convention")
    pricing = commands.add(flops, "price one run", *flags, overrides=OVERRIDE)
    purpose = "pre-train one model, from scratch or continued"
    training = commands.add(pretrain, purpose, *SETTING_FLAGS, out=True, overrides=OVERRIDE)
    training.add_argument("--corpus", nargs="+", action="extend", required=True, metavar="PATH", help=CORPUS)
    for each in (pricing, training):
        each.add_argument("--model", required=True, help=f"a preset such as bert-base, or {MODEL}")
        each.add_argument("--objective", required=True, help="such as mlm, rtd, span_corruption or causal_lm")


def flops(options: Namespace) -> Result:
    price = isoflop.flops(options.model, options.objective, options.overrides)
    return price, fields(price)


def pretrain(options: Namespace) -> Result:
    result = isoflop.pretrain(options.model, options.objective, options.corpus, options.out, options.overrides)
    validation = {f"validation {name}": value for name, value in result["metrics"].items()}
    return result, fields({name: result[name] for name in ("state", "steps", "flops", "tokens")} | validation)
