"""The `isoflop` command. Results go to standard output, and everything else to standard error."""

import gc
import json
import logging
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import redirect_stdout

from rich.console import Console

from isoflop.cli import data, generation, models, pretraining, studies, tasks
from isoflop.cli.parser import Commands
from isoflop.cli.printing import Result
from isoflop.errors import UserError, explaining_a_full_disk
from isoflop.runs import signals

DIVERGED, MISTAKE, INTERRUPTED, TERMINATED = 1, 2, 130, 143
FAREWELL = "isoflop: interrupted. Training goes on from its last checkpoint if the command is run again."


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)  # looked up each time, since a progress bar redirects it


def parse(arguments: Sequence[str]) -> Namespace:
    commands = Commands()
    for group in (studies, pretraining, tasks, generation, models, data):
        group.register(commands)
    return commands.parse(arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    gc.set_threshold(10_000)  # at Python's own 700, a fifth of the time that JAX traces goes into collecting
    options = parse(sys.argv[1:] if arguments is None else arguments)
    logger = logging.getLogger("isoflop")
    logger.handlers, logger.propagate = [_Lines()], False
    logger.setLevel(logging.INFO)
    try:
        with redirect_stdout(sys.stderr):  # a study file may print
            value, shown = _call(options)
    except (UserError, OSError) as error:
        print(f"isoflop: {error}", file=sys.stderr)
        return MISTAKE
    except (KeyboardInterrupt, SystemExit) as stop:
        if isinstance(stop, SystemExit) and stop.code != TERMINATED:
            raise
        print(FAREWELL, file=sys.stderr)
        return TERMINATED if isinstance(stop, SystemExit) else INTERRUPTED
    finally:
        logger.handlers, logger.propagate = [], True
    if options.json:
        print(json.dumps(value, indent=2))
    elif shown is not None:
        Console().print(shown)
    return DIVERGED if isinstance(value, dict) and value.get("state") == "diverged" else 0


def _call(options: Namespace) -> Result:
    with signals.enforced(FAREWELL) as stop, explaining_a_full_disk(getattr(options, "out", None) or "a file"):
        try:
            return options.call(options)
        except Exception as error:
            if stop.raised and not isinstance(error, UserError):  # as when an interrupted import raises ImportError
                stop.leave()
            if type(error).__module__.startswith(("gcsfs.", "google.auth.")):
                cure = "Check the bucket's name, and log in with `gcloud auth application-default login`."
                raise UserError(f"A request to gs:// failed: {error}. {cure}") from error
            raise
