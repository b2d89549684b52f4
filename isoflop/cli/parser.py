"""The commands and their arguments."""

import argparse
import re
from collections.abc import Sequence
from importlib.metadata import version

STUDY = "a shipped study's name, or a .py file"
MODEL = "a run folder, a Hugging Face folder or a Hub name"
TEXTS = "text, JSON Lines or Parquet files, or folders of them"
OBJECTIVE = "such as mlm, rtd, span_corruption or causal_lm"
OVERRIDE = re.compile(r"[A-Za-z_][\w.-]*=.*", re.DOTALL)
TAKE_OVERRIDES = ("run", "plan", "flops", "pretrain", "finetune")
# Flags that are another spelling of `key=value`.
SETTING_FLAGS = {
    "budget": "the run's size in FLOPs, such as 1e13",
    "steps": "the run's size in steps",
    "batch": "examples per step",
    "length": "tokens per example",
    "convention": "how FLOPs are counted: matmul (the default) or electra",
    "tokenizer": "a folder or a Hub name; by default, one is trained on the corpus",
}


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    # Overrides are taken out first, since `--corpus PATH...` would swallow those that follow it.
    allowed = bool(arguments) and arguments[0] in TAKE_OVERRIDES
    is_override = [
        allowed and bool(OVERRIDE.fullmatch(argument)) and not _wants_value(before)
        for before, argument in zip(["", *arguments], arguments, strict=False)
    ]
    options = _parser().parse_args(
        [argument for argument, taken in zip(arguments, is_override, strict=True) if not taken]
    )
    options.overrides = {name: value for name in SETTING_FLAGS if (value := vars(options).get(f"{name}_setting"))}
    options.overrides |= dict(
        argument.split("=", 1) for argument, taken in zip(arguments, is_override, strict=True) if taken
    )
    return options


def _wants_value(argument: str) -> bool:
    return argument.startswith("--") and "=" not in argument and argument != "--json"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("isoflop", description="Compare ways of pre-training at equal compute.")
    parser.add_argument("--version", action="version", version=f"isoflop {version('isoflop')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, *flags: str, out: bool = False, json: bool = True) -> argparse.ArgumentParser:
        epilog = "Any setting can follow as key=value, such as batch=64." if name in TAKE_OVERRIDES else None
        added = commands.add_parser(name, help=purpose, description=purpose, epilog=epilog)
        if out:
            added.add_argument("--out", required=True, metavar="DIR", help="the folder to write")
        if json:
            added.add_argument("--json", action="store_true", help="print one JSON value")
        for flag in flags:
            added.add_argument(f"--{flag}", dest=f"{flag}_setting", metavar=flag.upper(), help=SETTING_FLAGS[flag])
        return added

    run = command("run", "run a study from raw text to its report; running again resumes", "tokenizer", out=True)
    plan = command("plan", "price a study without running it", "tokenizer")
    plan.add_argument("--out", help="accepted as for run; nothing is written")
    for each in (run, plan):
        each.add_argument("study", help=STUDY)
        each.add_argument("--corpus", nargs="+", action="extend", metavar="PATH", help=f"{TEXTS}, or a token store")
        each.add_argument("--tasks", nargs="+", action="extend", metavar="PATH", help="task folders, or glue/NAME")
    command("status", "show each run's state and time left").add_argument("folder", help="a study's or a run's")
    command("report", "write tables and figures of what has finished").add_argument("folder", help="a study's")

    flops = command("flops", "price one run", "steps", "budget", "batch", "length", "convention")
    pretrain = command("pretrain", "pre-train one model, from scratch or continued", *SETTING_FLAGS, out=True)
    pretrain.add_argument("--corpus", nargs="+", action="extend", required=True, metavar="PATH", help=TEXTS)
    for each in (flops, pretrain):
        each.add_argument("--model", required=True, help=f"a preset such as bert-base, or {MODEL}")
        each.add_argument("--objective", required=True, help=OBJECTIVE)
    finetune = command("finetune", "fine-tune a model on a task and score it", out=True)
    finetune.add_argument("model", help=MODEL)
    finetune.add_argument("--task", required=True, help="a task's folder, or glue/NAME")

    tokenizer = command("tokenizer", "train a tokenizer", out=True)
    tokenizer.add_argument("--kind", choices=("wordpiece", "bpe", "unigram"), default="wordpiece")
    tokenizer.add_argument("--size", type=int, required=True, help="the number of ids")
    tokenizer.add_argument("--lowercase", action="store_true")
    prepare = command("prepare", "tokenise a corpus into a token store", out=True)
    prepare.add_argument("--tokenizer", required=True, help="a folder or a Hub name")
    for each in (tokenizer, prepare):
        each.add_argument("paths", nargs="+", metavar="PATH", help=TEXTS)
    tokenize = command("tokenize", "show a text's pieces; with several tokenizers, side by side")
    tokenize.add_argument("tokenizers", nargs="+", metavar="TOKENIZER", help="a folder or a Hub name")
    tokenize.add_argument("text")

    fill_mask = command("fill-mask", "show the likeliest words for each [MASK]")
    fill_mask.add_argument("model", help=MODEL)
    fill_mask.add_argument("text")
    fill_mask.add_argument("--top", type=int, default=5, help="words for each mask")
    command("export", "write a folder that Transformers loads", out=True).add_argument("model", help=MODEL)
    return parser
