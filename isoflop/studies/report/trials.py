"""The tables of what tuning tried and chose."""

from isoflop.studies.manifest import format_flops, format_value, short_key
from isoflop.studies.report.document import Table
from isoflop.studies.report.tables import MISSING, points
from isoflop.studies.results import Results
from isoflop.studies.tuning import Search, Trial


def winner_table(results: Results) -> Table:
    rows = [_row(results, search, search.winner) for search in results.manifest.searches.values()]
    rule = (
        "best score on rows held out from the training splits" if results.manifest.tasks else "lowest validation loss"
    )
    tuned_at = {cell.budget for cell in results.manifest.trials}
    caption = f"The trial with the {rule}, on the first seed."
    if any(cell.search and cell.budget not in tuned_at for cell in results.manifest.cells):
        caption += " Larger budgets take the smallest one's choice."
    caption += " A winner at the edge of the grid may be beaten by a value beyond it: widen the grid, and run again."
    return _table(results, "Tuning", caption, rows, detail=False)


def trial_table(results: Results) -> Table:
    rows = [_row(results, search, trial) for search in results.manifest.searches.values() for trial in search.trials]
    spent = {cell.folder: cell.flops for cell in results.manifest.trials}
    caption = f"Pre-training them takes {format_flops(sum(spent.values()))} FLOPs, the winners included."
    return _table(results, "Tuning trials", caption, rows, detail=True)


def _table(results: Results, title: str, caption: str, rows: list[list[str]], detail: bool) -> Table:
    header = ["Arm", "FLOPs", *map(short_key, results.tuned), "Held out" if results.manifest.tasks else "Loss", "Note"]
    return Table(title, caption, header, rows, detail=detail)


def _row(results: Results, search: Search, trial: Trial | None) -> list[str]:
    cell = search.trials[0].cell
    label = [cell.name, format_flops(cell.budget)]
    if trial is None:
        ended = sum(each.state != "pending" for each in search.trials)
        return [*label, *(MISSING for _ in results.tuned), MISSING, f"{ended} of {len(search.trials)} trials ended"]
    edges = {key: f" ({end})" for key, end in search.edges(trial).items() if trial is search.winner}
    values = [format_value(trial.cell.tuned.get(key, MISSING)) + edges.get(key, "") for key in results.tuned]
    value = points(trial.value) if results.manifest.tasks or trial.value is None else f"{trial.value:.3f}"
    return [*label, *values, value, _note(search, trial)]


def _note(search: Search, trial: Trial) -> str:
    if trial is not search.winner:
        return "" if trial.state == "finished" else trial.state
    if trial.state == "diverged":
        return "every trial diverged"
    return "chosen: edge" if search.edges(trial) else "chosen"
