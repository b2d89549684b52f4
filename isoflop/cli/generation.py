"""Commands that write text."""

import logging
import re
import sys
from argparse import Namespace
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import isoflop
from isoflop.cli.parser import MODEL, Commands
from isoflop.cli.printing import Result, table
from isoflop.decoding.settings import BEAMS, STRATEGIES, TOP_K, TOP_P, Decoding, split_by_strategy
from isoflop.errors import UserError
from isoflop.settings import keys, require

logger = logging.getLogger(__name__)

# Only a setting's own name makes one, so that "x=3" is a prompt.
SETTING = re.compile(rf"({'|'.join(keys(Decoding())).replace('_', '[_-]')})=\S*")
FLAGS = {
    "max_new_tokens": f"the most tokens to write for a prompt (default: {Decoding.max_new_tokens})",
    "beams": f"for beam search (default: {BEAMS})",
    "n_best": "how many of the beams' texts to show (default: 1)",
    "length_penalty": "above 0 favours longer beams (default: 1)",
    "top_k": f"draw from so many of the likeliest tokens (default: {TOP_K})",
    "top_p": f"draw from the likeliest tokens that hold this share of the probability (default: {TOP_P})",
    "temperature": "below 1 sharpens the draws, and above 1 flattens them (default: 1)",
    "seed": f"of the draws (default: {Decoding.seed})",
}


def register(commands: Commands) -> None:
    writing = commands.add(generate, "continue or answer prompts with a T5 or a Llama", overrides=SETTING)
    writing.epilog = "Settings can follow as key=value: precision=bf16, batch=N, chat=false."
    writing.add_argument("model", help=MODEL)
    # With nargs="*", argparse would not find prompts that follow a flag.
    writing.add_argument("prompts", nargs="+", metavar="PROMPT", help="by default, standard input").required = False
    writing.add_argument("--file", help="prompts, one on each line")
    writing.add_argument("--encoding", help="of that file, such as cp1251 or shift_jis")
    writing.add_argument("--whole", action="store_true", help="read the file or standard input as one prompt")
    writing.add_argument("--strategy", choices=[*STRATEGIES, "all"], help="all shows the four side by side")
    for name, purpose in FLAGS.items():
        writing.add_argument(f"--{name.replace('_', '-')}", metavar="N", help=purpose)
    writing.set_defaults(output=sys.stdout)  # as it is now, before `main` redirects it


def generate(options: Namespace) -> Result:
    settings = {name: value for name in ("strategy", *FLAGS) if (value := getattr(options, name)) is not None}
    settings |= {name.replace("-", "_"): value for name, value in options.overrides.items()}
    if settings.get("strategy") == "all":
        return _compare(options, settings)
    several_each = (Decoding.of(settings).n_best or 1) > 1
    prompts, on_terminal = _prompts(options), options.output.isatty()
    write = partial(print, file=options.output, flush=True)  # not through `rich`, which would break long lines
    streams = on_terminal and len(prompts) == 1 and not (options.json or several_each)
    stream = partial(write, end="") if streams else None
    generations = isoflop.generate(isoflop.load(options.model), prompts, stream=stream, **settings)
    records = [{"prompt": prompt, **asdict(each)} for prompt, each in zip(prompts, generations, strict=True)]
    if options.json:
        return records, None
    if several_each:
        rows = [(each["prompt"], best["text"], f"{best['score']:.3f}") for each in records for best in each["best"]]
        return records, table(("prompt", "text", "score"), rows)
    if len(prompts) == 1:
        write("" if streams else generations[0].text)
    elif on_terminal:
        return records, table(("prompt", "text"), [(each["prompt"], each["text"]) for each in records])
    else:
        write("\n".join(each.text.replace("\r", r"\r").replace("\n", r"\n") for each in generations))
    return records, None


def _compare(options: Namespace, settings: dict[str, Any]) -> Result:
    from isoflop.decoding.comparison import compare_strategies

    split_by_strategy(settings)  # finds a mistake before the model is loaded
    prompts = _prompts(options)
    outcomes = compare_strategies(isoflop.load(options.model), prompts, **settings)
    rows = [[prompt, *(each.texts[number] for each in outcomes)] for number, prompt in enumerate(prompts)]
    rows += [[name, *(f"{getattr(each, name):.0%}" for each in outcomes)] for name in ("repetition", "diversity")]
    shown = table(("", *STRATEGIES), rows)
    shown.show_lines = True
    return [asdict(each) for each in outcomes], shown


def _prompts(options: Namespace) -> list[str]:
    require(not (options.prompts and options.file), "Give prompts as arguments or with --file, not both.")
    if options.prompts:
        return options.prompts
    if options.file:
        from isoflop.tasks.lines import read_text

        text = read_text(Path(options.file).expanduser(), options.encoding)
    else:
        require(not sys.stdin.isatty(), "No prompt was given. Write one after the model, or use --file or a pipe.")
        try:
            text = sys.stdin.read().removeprefix("\N{BYTE ORDER MARK}")
        except UnicodeDecodeError as error:
            raise UserError("Standard input is not UTF-8. Convert it, or use --file.") from error
    text = text.replace("\r\n", "\n").rstrip("\n")
    require(text.strip(), f"{options.file or 'Standard input'} is empty. Give a prompt on each line.")
    lines = [text] if options.whole else text.split("\n")
    prompts = [line for line in lines if line.strip()]
    if len(prompts) < len(lines):
        logger.warning(f"Skipped {len(lines) - len(prompts):,} blank lines. --whole reads all lines as one prompt.")
    return prompts
