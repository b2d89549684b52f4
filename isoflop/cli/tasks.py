"""Commands on a model and a task."""

from argparse import Namespace

import isoflop
from isoflop.cli.parser import MODEL, OVERRIDE, Commands
from isoflop.cli.printing import Result, fields


def register(commands: Commands) -> None:
    tuning = commands.add(finetune, "fine-tune a model on a task and score it", out=True, overrides=OVERRIDE)
    tuning.add_argument("model", help=MODEL)
    tuning.add_argument("--task", required=True, help="a task's folder, or glue/NAME")


def finetune(options: Namespace) -> Result:
    result = isoflop.finetune(options.model, options.task, options.out, options.overrides)
    points = {name: f"{100 * value:.1f}" for name, value in result["metrics"].items()}
    return result, fields({"state": result["state"], "steps": result["steps"]} | points)
