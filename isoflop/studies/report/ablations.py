"""A table for each swept setting."""

from isoflop.studies.manifest import format_flops, format_value, short_key
from isoflop.studies.report.comparisons import Comparison, between_values, listing
from isoflop.studies.report.document import Table
from isoflop.studies.report.series import all_series, best_group, companions, file_name
from isoflop.studies.report.tables import MISSING, interval, p_value, share
from isoflop.studies.results import Group, Results
from isoflop.studies.statistics import estimate

LOSS_CAUTION = "Losses are not comparable between objectives, their settings, corpora or tokenizers."


def ablation_tables(results: Results) -> dict[str, Table]:
    """By the name of their files."""
    pairs = {(pair.first, pair.second): pair for pair in between_values(results)}
    return {file_name(key): _table(results, key, pairs) for key in results.swept}


def _table(results: Results, key: str, pairs: dict[tuple[Group, Group], Comparison]) -> Table:
    tasks, keys, rows = results.manifest.tasks, [key, *companions(results, key)], []
    for series in all_series(results, key):
        first, (best, at_edge) = next(iter(series.groups.values())), best_group(results, key, series)
        for group in series.groups.values() if tasks or series.budget != 0 else ():
            values = [format_value(group.swept.get(each, MISSING)) for each in keys]
            measures = group.scores(tasks) if tasks else group.losses()
            row = [series.name, format_flops(group.budget), *values, share(len(measures), len(group.cells))]
            mean, pair = estimate(measures.values()), pairs.get((group, first))
            if tasks:
                row += [interval(mean), *([interval(pair.difference, "+"), p_value(pair)] if pair else ["", ""])]
            else:
                row.append(f"{mean.mean:.3f}" + (f" ± {mean.margin:.3f}" if mean.margin else "") if mean else MISSING)
            rows.append([*row, ("best: edge" if at_edge else "best") if group is best else ""])
    caption = f"{'The score' if tasks else 'Validation loss'} for each value of {key}"
    caption += f", which changes together with {listing(keys[1:])}" if keys[1:] else ""
    caption += ", ± the half-width of the 95% t interval over n pre-training seeds. "
    if tasks:
        caption += "Differences are from the first value, paired by seed. "
        caption += "p has Holm's correction over all the ablation tables."
    else:
        caption += LOSS_CAUTION
    if any(row[-1] for row in rows):
        caption += " The best mean is marked, however small its lead. At the edge, a value beyond may be better still."
    if not results.manifest.budgeted and len(results.budgets) > 1:
        caption += " The study is sized in steps or tokens, so the values differ in their FLOPs as well."
    header = ["Arm", "FLOPs", *map(short_key, keys), "n", *(["Score", "Difference", "p"] if tasks else ["Loss"])]
    return Table(f"Ablation of {key}", caption, [*header, "Note"], rows, labels=2 + len(keys))
