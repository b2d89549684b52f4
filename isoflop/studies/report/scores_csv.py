"""`results.csv`: one row a score. A run that gave none keeps its row, with an empty value."""

import csv
import io

from isoflop.files import FORMAT_VERSION
from isoflop.studies.manifest import CONTROL, qualified
from isoflop.studies.results import Results

COLUMNS = "arm,budget,flops,seed,task,finetune_seed,metric,value,main,state,device_hours,convention,version"


def scores_csv(results: Results) -> str:
    main_metrics = {task.name: task.metric for task in results.manifest.tasks}
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    varied = [*results.swept, *results.tuned, *["control"] * (len(results.controls) > 1)]
    writer.writerow(map(_inert, [*COLUMNS.split(","), *varied]))
    for cell in results.cells:
        settings = cell.cell.swept | cell.cell.tuned | {"control": qualified(CONTROL, cell.cell.control)}
        for run in cell.finetunes:
            task = run.finetune.task
            for metric, value in run.metrics.items():
                row = [cell.cell.arm, cell.cell.budget, cell.flops, cell.cell.seed, task, run.finetune.seed]
                row += [metric, value, metric == main_metrics[task], run.state, cell.result.get("device_hours")]
                writer.writerow(
                    map(_inert, [*row, results.manifest.convention, FORMAT_VERSION, *map(settings.get, varied)])
                )
    return text.getvalue()


def _inert(value: object) -> object:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
