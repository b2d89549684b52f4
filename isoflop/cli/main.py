"""The `isoflop` command. Results go to standard output, and everything else to standard error."""

import json
import logging
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from rich.console import Console

from isoflop.cli import data, generation, models, pretraining, studies, tasks
from isoflop.cli.parser import Commands
from isoflop.errors import UserError

DIVERGED, MISTAKE, INTERRUPTED = 1, 2, 130


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)  # looked up each time, since a progress bar redirects it


def main(arguments: Sequence[str] | None = None) -> int:
    commands = Commands()
    for group in (studies, pretraining, tasks, generation, models, data):
        group.register(commands)
    options = commands.parse(sys.argv[1:] if arguments is None else arguments)
    logger = logging.getLogger("isoflop")
    logger.handlers, logger.propagate = [_Lines()], False
    logger.setLevel(logging.INFO)
    try:
        with redirect_stdout(sys.stderr):  # a study file may print
            value, shown = options.call(options)
    except (UserError, OSError) as error:
        print(f"isoflop: {error}", file=sys.stderr)
        return MISTAKE
    except KeyboardInterrupt:
        print("isoflop: interrupted. The same command goes on from the last checkpoint.", file=sys.stderr)
        return INTERRUPTED
    finally:
        logger.handlers, logger.propagate = [], True
    if options.json:
        print(json.dumps(value, indent=2))
    elif shown is not None:
        Console().print(shown)
    return DIVERGED if isinstance(value, dict) and value.get("state") == "diverged" else 0
