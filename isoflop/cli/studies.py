"""Commands on whole studies."""

from argparse import Namespace
from dataclasses import asdict
from typing import Any

import isoflop
from isoflop.cli.parser import OVERRIDE, TEXTS, Commands
from isoflop.cli.printing import Result
from isoflop.studies.status import status_table


def register(commands: Commands) -> None:
    purpose = "run a study from raw text to its report; running again resumes"
    running = commands.add(run, purpose, "tokenizer", out=True, overrides=OVERRIDE)
    planning = commands.add(plan, "price a study without running it", "tokenizer", overrides=OVERRIDE)
    planning.add_argument("--out", help="accepted as for run; nothing is written")
    for each in (running, planning):
        each.add_argument("study", help="a shipped study's name, or a .py file")
        each.add_argument("--corpus", nargs="+", action="extend", metavar="PATH", help=f"{TEXTS}, or a token store")
        each.add_argument("--tasks", nargs="+", action="extend", metavar="PATH", help="task folders, or glue/NAME")
    commands.add(status, "show each run's state and time left").add_argument("folder", help="a study's or a run's")
    commands.add(report, "write tables and figures of what has finished").add_argument("folder", help="a study's")


def run(options: Namespace) -> Result:
    return _report(isoflop.run(options.study, options.out, options.overrides, options.corpus, options.tasks))


def plan(options: Namespace) -> Result:
    planned = isoflop.plan(options.study, options.overrides, options.corpus, options.tasks)
    return asdict(planned), planned


def status(options: Namespace) -> Result:
    statuses = isoflop.status(options.folder)
    return [asdict(each) for each in statuses], status_table(statuses)


def report(options: Namespace) -> Result:
    return _report(isoflop.report(options.folder))


def _report(written: Any) -> Result:
    return {"verdict": written.verdict, "folder": str(written.folder)}, written
