"""The report's tables. Scores are stored as fractions and shown here as points."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from isoflop.studies.manifest import CONTROL, TaskEntry, format_flops, qualified
from isoflop.studies.published import CREDIT, Published
from isoflop.studies.report.comparisons import Comparison, listing, plural
from isoflop.studies.report.document import Table
from isoflop.studies.results import Group, Results
from isoflop.studies.statistics import ALPHA, Estimate, estimate, paired_difference

MISSING = "–"


def task_table(results: Results) -> Table:
    tasks = results.manifest.tasks
    rows = []
    for group in results.groups:
        scores = group.scores(tasks)
        row = [*_label(group), share(len(scores), len(group.cells)), interval(estimate(scores.values()))]
        for task in tasks:
            values = group.scores([task]).values()
            own_seeds = f" (n={len(values)})" if len(values) != len(scores) else ""
            row.append(points(fmean(values)) + own_seeds if values else MISSING)
        rows.append(row)
    names = {task.metric: listing(other.name for other in tasks if other.metric == task.metric) for task in tasks}
    metrics = "; ".join(f"{metric} for {names[metric]}" for metric in names) or "no tasks"
    caption = (
        f"Dev-set points ({metrics}). The score is their mean, ± the half-width of its 95% t interval over n "
        f"pre-training seeds. FLOPs are for pre-training alone ({results.manifest.convention} convention)."
    )
    return Table("Scores", caption, ["Arm", "FLOPs", "n", "Score", *(task.name for task in tasks)], rows)


def published_table(results: Results, published: Published) -> Table:
    rows = [
        [*_label(group), interval(estimate(group.scores(results.manifest.tasks).values())), f"{it.score}", it.source]
        for group, it in published.items()
    ]
    caption = (
        f"GLUE dev scores from the ELECTRA paper ({CREDIT}), for the runs that have its model, objective, budget and "
        "fine-tuning. Each of its scores is the median of 10 fine-tunes of one model. The corpus is not checked: "
        "the paper's was Wikipedia and BooksCorpus, and XLNet's data for the large models."
    )
    return Table("Beside the paper", caption, ["Arm", "FLOPs", "Ours", "Published", "Source"], rows)


def comparison_table(title: str, comparisons: Sequence[Comparison]) -> Table:
    rows = [
        [
            *_pair_label(pair),
            str(pair.difference.n if pair.difference else 0),
            interval(pair.difference, sign="+"),
            p_value(pair),
            _finding(pair),
        ]
        for pair in comparisons
    ]
    caption = "Differences in score, paired by seed, ± the half-width of the 95% t interval."
    if len(rows) > 1:
        caption += f" p has Holm's correction for these {len(rows)} comparisons; the intervals have none."
    return Table(title, caption, ["Pair", "FLOPs", "n", "Difference", "p", "Finding"], rows)


def p_value(pair: Comparison) -> str:
    return MISSING if pair.adjusted_p is None else "<0.001" if pair.adjusted_p < 0.001 else f"{pair.adjusted_p:.3f}"


def _finding(pair: Comparison) -> str:
    if pair.winner:
        return f"{(pair.first if pair.winner == pair.first.name else pair.second).arm} is better"
    if pair.difference is None or pair.difference.p_value is None:
        return "one seed: no verdict" if pair.difference else "no scores to pair"
    return "not shown after Holm" if pair.difference.p_value < ALPHA else "no difference shown"


def task_difference_table(comparisons: Sequence[Comparison], tasks: Sequence[TaskEntry]) -> Table:
    rows = []
    for pair in comparisons:
        differences = (paired_difference(pair.first.scores([task]), pair.second.scores([task])) for task in tasks)
        rows.append([*_pair_label(pair), *(interval(difference, sign="+") for difference in differences)])
    caption = (
        "Paired differences ± the half-width of the 95% t interval. They describe: they are not corrected for "
        "their number, and no verdict rests on them."
    )
    return Table("Differences by task", caption, ["Pair", "FLOPs", *(task.name for task in tasks)], rows, detail=True)


def spread_table(results: Results) -> Table:
    tasks = results.manifest.tasks
    rows = []
    for group in results.groups:
        scores = group.scores(tasks)
        each_seed = "  ".join(points(scores.get(cell.cell.seed)) for cell in group.cells)
        runs = [run for cell in group.cells for run in cell.finetunes]
        finetunes = share(sum(run.value is not None for run in runs), len(runs))
        rows.append([*_label(group), *_spreads(group, tasks), finetunes, each_seed])
    caption = (
        "Standard deviations of the score: between pre-training seeds, each the mean of its fine-tunes; and between "
        "fine-tuning seeds of one pre-trained model, pooled."
    )
    return Table("Spread", caption, ["Arm", "FLOPs", "Pre-train SD", "Fine-tune SD", "Fine-tunes", "Each seed"], rows)


def task_spread_table(results: Results) -> Table:
    tasks = results.manifest.tasks
    rows = [[*_label(group), *(" / ".join(_spreads(group, [task])) for task in tasks)] for group in results.groups]
    caption = "Standard deviation between pre-training seeds / between fine-tuning seeds."
    return Table("Spread by task", caption, ["Arm", "FLOPs", *(task.name for task in tasks)], rows, detail=True)


def compute_table(results: Results) -> Table:
    rows = []
    for group in results.groups:
        finished = [cell for cell in group.cells if cell.state == "finished"]
        row = _label(group)
        for key, show in (("flops", format_flops), ("steps", _count), ("tokens", _count), ("device_hours", _hours)):
            values = [cell.result[key] for cell in finished if key in cell.result]
            row.append(show(fmean(values)) if values else MISSING)
        hours = [sum(run.device_hours for run in cell.finetunes) for cell in finished]
        rows.append([*row, _hours(fmean(hours)) if any(hours) else MISSING])
    caption = (
        f"Means over the seeds whose pre-training has finished. FLOPs follow the {results.manifest.convention} "
        "convention. Hours are device-hours: of one pre-training run, and of all its fine-tunes so far."
    )
    header = ["Arm", "FLOPs", "Spent", "Steps", "Tokens", "Pre-train h", "Fine-tune h"]
    return Table("Compute", caption, header, rows)


def shortfall_table(results: Results) -> Table:
    by_cell: dict[tuple[str, float, int], Counter[tuple[str | None, str]]] = {}
    for cell, task, state in results.shortfalls():
        # Thirty pending fine-tunes are one fact, but a failed one is worth its task's name.
        stage = None if task is None else f"{task} fine-tune" if state in ("diverged", "unscored") else "fine-tune"
        by_cell.setdefault((cell.name, cell.budget, cell.seed), Counter())[stage, state] += 1
    rows = [
        [arm, format_flops(budget), str(seed), plural(count, stage) if stage else "pre-training", state]
        for (arm, budget, seed), stages in by_cell.items()
        for (stage, state), count in stages.items()
    ]
    caption = (
        "A seed that lacks a whole task has no score. Means are over the runs that remain, so they flatter an arm "
        "that diverges."
    )
    return Table("Diverged and missing runs", caption, ["Arm", "FLOPs", "Seed", "Runs", "State"], rows, labels=5)


def _label(group: Group) -> list[str]:
    return [group.name, format_flops(group.budget)]


def _pair_label(pair: Comparison) -> list[str]:
    return [pair_name(pair.first, pair.second), format_flops(pair.first.budget)]


def pair_name(first: Group, second: Group) -> str:
    alike = second.arm == CONTROL or first.plan.qualifier == second.plan.qualifier
    return qualified(f"{first.arm} − {second.arm}", first.plan.qualifier) if alike else f"{first.name} − {second.name}"


def _spreads(group: Group, tasks: Sequence[TaskEntry]) -> list[str]:
    score = estimate(group.scores(tasks).values())
    return [points(score.deviation if score else None, ".2f"), points(group.finetune_deviation(tasks), ".2f")]


def share(done: int, planned: int) -> str:
    return str(done) if done == planned else f"{done} of {planned}"


def interval(value: Estimate | None, sign: str = "") -> str:
    if value is None:
        return MISSING
    return points(value.mean, f"{sign}z.1f") + ("" if value.margin is None else f" ± {points(value.margin)}")


def points(fraction: float | None, style: str = "z.1f") -> str:
    return MISSING if fraction is None else format(100 * fraction, style)


def _count(value: float) -> str:
    return f"{value:,.0f}"


def _hours(value: float) -> str:
    return f"{value:,.1f}" if value >= 10 else f"{value:.4f}"
