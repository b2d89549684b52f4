"""What the commands' arguments have in common. Each module beside this one adds its own commands."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from importlib.metadata import version

from isoflop.cli.printing import Result

MODEL = "a run folder, a Hugging Face folder or a Hub name"
TEXTS = "text, JSON Lines or Parquet files, or folders of them"
OVERRIDE = re.compile(r"[A-Za-z_][\w.-]*=.*", re.DOTALL)
# Flags that are another spelling of `key=value`.
SETTING_FLAGS = {
    "budget": "the run's size in FLOPs, such as 1e13",
    "steps": "the run's size in steps",
    "batch": "examples per step",
    "length": "tokens per example",
    "convention": "how FLOPs are counted: matmul (the default) or electra",
    "tokenizer": "a folder or a Hub name; by default, one is trained on the corpus",
}


class Commands:
    def __init__(self) -> None:
        self._parser = ArgumentParser("isoflop", description="Compare ways of pre-training at equal compute.")
        self._parser.add_argument("--version", action="version", version=f"isoflop {version('isoflop')}")
        self._commands = self._parser.add_subparsers(required=True, metavar="COMMAND")
        self._overrides: dict[str, re.Pattern] = {}

    def add(
        self,
        call: Callable[[Namespace], Result],
        purpose: str,
        *flags: str,
        out: bool = False,
        overrides: re.Pattern | None = None,  # matches the arguments that are settings
    ) -> ArgumentParser:
        """Adds the command that is named like `call`."""
        name = call.__name__.replace("_", "-")
        epilog = "Settings can follow as key=value." if overrides else None
        added = self._commands.add_parser(name, help=purpose, description=purpose, epilog=epilog)
        added.set_defaults(call=call)
        if overrides:
            self._overrides[name] = overrides
        if out:
            added.add_argument("--out", required=True, metavar="DIR", help="the folder to write")
        added.add_argument("--json", action="store_true", help="print one JSON value")
        for flag in flags:
            added.add_argument(f"--{flag}", dest=f"{flag}_setting", metavar=flag.upper(), help=SETTING_FLAGS[flag])
        return added

    def parse(self, arguments: Sequence[str]) -> Namespace:
        # Overrides are taken out first, since `--corpus PATH...` would swallow those that follow it.
        others: list[str] = []
        overrides: list[str] = []
        for before, argument in zip(["", *arguments], arguments, strict=False):
            pattern = self._overrides.get(arguments[0])
            taken = pattern and pattern.fullmatch(argument) and not self._wants_value(arguments[0], before)
            (overrides if taken else others).append(argument)
        options = self._parser.parse_args(others)
        options.overrides = {name: value for name in SETTING_FLAGS if (value := vars(options).get(f"{name}_setting"))}
        options.overrides |= dict(argument.split("=", 1) for argument in overrides)
        return options

    def _wants_value(self, command: str, flag: str) -> bool:
        actions = self._commands.choices[command]._actions
        return any(flag in action.option_strings and action.nargs != 0 for action in actions)
