"""`results.csv`: one row a score. A run that gave none keeps its row, with an empty value."""

import csv
import io

from isoflop.files import FORMAT_VERSION
from isoflop.studies.results import Results

COLUMNS = "arm,budget,flops,seed,task,finetune_seed,metric,value,main,state,device_hours,convention,version"


def scores_csv(results: Results) -> str:
    main_metrics = {task.name: task.metric for task in results.manifest.tasks}
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(COLUMNS.split(","))
    for cell in results.cells:
        for run in cell.finetunes:
            task = run.finetune.task
            for metric, value in run.metrics.items():
                row = [cell.cell.arm, cell.cell.budget, cell.flops, cell.cell.seed, task, run.finetune.seed]
                row += [metric, value, metric == main_metrics[task], run.state, cell.result.get("device_hours")]
                writer.writerow(map(_inert, [*row, results.manifest.convention, FORMAT_VERSION]))
    return text.getvalue()


def _inert(value: object) -> object:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
