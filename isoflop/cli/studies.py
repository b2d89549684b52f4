"""Commands on whole studies."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import asdict
from typing import Any

from rich.text import Text

import isoflop
from isoflop.cli.data import CORPUS
from isoflop.cli.parser import OVERRIDE, Commands
from isoflop.cli.printing import Result
from isoflop.studies.status import status_table


def register(commands: Commands) -> None:
    purpose = "run a study from raw text to its report; running again resumes"
    running = commands.add(run, purpose, "tokenizer", out=True, overrides=OVERRIDE)
    planning = commands.add(plan, "price a study without running it", "tokenizer", overrides=OVERRIDE)
    planning.add_argument("--out", help="accepted as for run; nothing is written")
    for each in (running, planning):
        each.add_argument("study", help="a shipped study's name, or a .py file")
        each.add_argument("--corpus", nargs="+", action="extend", metavar="PATH", help=CORPUS)
        each.add_argument("--tasks", nargs="+", action="extend", metavar="PATH", help="files, folders or glue/NAME")
    running.add_argument("--from", dest="from_bundle", metavar="BUNDLE", help="skip the runs that this bundle holds")
    _add_launcher_options(running)
    either = "a study's folder or a bundle"
    commands.add(status, "show each run's state and time left").add_argument("folder", help=f"a run's or {either}")
    commands.add(report, "write tables and figures of what has finished").add_argument("folder", help=either)
    add = commands.add(bundle, "pack a study's results for publishing; bundling again updates", out=True).add_argument
    add("folder", help="a study's")
    add("--weights", action="store_true", help="add the pre-trained models and their tokenizers")
    add("--study", help="the study's .py file or shipped name, if the folder has no record of it")


def _add_launcher_options(running: ArgumentParser) -> None:
    add = running.add_argument_group("many devices and machines").add_argument
    add("--shard", type=_shard, metavar="I/N", help="do only part I of N, counted from 0")
    add("--launcher", choices=("local", "slurm"), help="a worker for each GPU or core here, or Slurm job arrays")
    add("--dry-run", action="store_true", help="show the workers or the scripts; start and write nothing")
    add("--throttle", type=int, metavar="N", help="at most so many jobs at once")
    add("--logs", metavar="DIR", help="for scripts and logs; by default launches/ in --out, or here for gs://")
    add("--per-gpu", type=int, metavar="N", help="local: workers that share each GPU")
    add("--sbatch", action="append", metavar="[STAGE.]NAME=VALUE", help="slurm: an option of sbatch; may be repeated")
    add("--setup", metavar="LINE", help="slurm: a line of shell for every job to run first")
    add("--array-size", type=int, metavar="N", help="slurm: the most tasks in an array; each then does several jobs")


def _shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise ArgumentTypeError(f"write I/N with I from 0 to N - 1, as in 0/4, not '{text}'")
    return int(index), int(count)


def run(options: Namespace) -> Result:
    sbatch = {
        name: value if equals else True
        for name, equals, value in (each.partition("=") for each in options.sbatch or ())
    }
    names = ("corpus", "tasks", "shard", "launcher", "dry_run", "logs", "throttle", "per_gpu", "setup", "array_size")
    given = {name: getattr(options, name) for name in (*names, "from_bundle")}
    done = isoflop.run(options.study, options.out, options.overrides, sbatch=sbatch, **given)
    if options.dry_run or options.launcher == "slurm":
        return {"folder": str(done.folder), "jobs": done.jobs, "scripts": done.scripts}, done
    return _report(done)


def plan(options: Namespace) -> Result:
    planned = isoflop.plan(options.study, options.overrides, options.corpus, options.tasks)
    return asdict(planned), planned


def status(options: Namespace) -> Result:
    statuses = isoflop.status(options.folder)
    return [asdict(each) for each in statuses], status_table(statuses)


def report(options: Namespace) -> Result:
    return _report(isoflop.report(options.folder))


def bundle(options: Namespace) -> Result:
    made = isoflop.bundle(options.folder, options.out, options.weights, options.study)
    summary = f"{made.folder} holds {made.runs:,} ended runs. The study is {'' if made.complete else 'not '}complete."
    return asdict(made) | {"folder": str(made.folder)}, Text(summary)


def _report(written: Any) -> Result:
    return {"verdict": written.verdict, "folder": str(written.folder)}, written
