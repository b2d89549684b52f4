"""What the report says, and in what order."""

from collections.abc import Mapping

from isoflop.studies.manifest import format_flops
from isoflop.studies.published import Published
from isoflop.studies.report import tables
from isoflop.studies.report.ablations import ablation_tables
from isoflop.studies.report.comparisons import against_control, between_arms, listing, plural, verdict
from isoflop.studies.report.document import Document, Picture, Table
from isoflop.studies.report.multipliers import crossing_table, multiplier_table
from isoflop.studies.report.series import file_name, leading_keys
from isoflop.studies.report.trials import trial_table, winner_table
from isoflop.studies.results import Results


def build_document(results: Results, pictures: Mapping[str, Picture], published: Published | None = None) -> Document:
    tasks = results.manifest.tasks
    sections: list[Table | Picture | None] = [pictures.get("score"), tables.task_table(results)] if tasks else []
    sections += [tables.published_table(results, published or {}), multiplier_table(results), crossing_table(results)]
    ablations = ablation_tables(results)
    for name in map(file_name, leading_keys(results)):
        sections += [ablations[name], pictures.get(name)]
    sections.append(winner_table(results))
    if tasks:
        arms, control = between_arms(results), against_control(results)
        sections += [
            tables.comparison_table("Between arms", arms),
            tables.comparison_table("Against the control", control),
            tables.spread_table(results),
        ]
        if len(tasks) > 1:
            sections += [
                pictures.get("tasks"),
                tables.task_difference_table(arms + control, tasks),
                tables.task_spread_table(results),
            ]
    sections += [
        trial_table(results),
        tables.compute_table(results),
        pictures.get("hours"),
        tables.shortfall_table(results),
        pictures.get("loss"),
        pictures.get("diagnostics"),
    ]
    present = [section for section in sections if section and (isinstance(section, Picture) or section.rows)]
    return Document(results.manifest.name, _summary(results), verdict(results), present)


def _summary(results: Results) -> str:
    seeds = {cell.seed for cell in results.manifest.cells}
    finetune_seeds = {finetune.seed for cell in results.manifest.cells for finetune in cell.finetunes}
    varied = {"Swept": results.swept, "Tuned": results.tuned}
    return (
        f"{plural(len(results.arms), 'arm')} at {listing(map(format_flops, results.budgets)) or 0} FLOPs, "
        f"with {plural(len(seeds), 'pre-training seed')}, {plural(len(results.manifest.tasks), 'task')} "
        f"and {plural(len(finetune_seeds), 'fine-tuning seed')}."
    ) + "".join(f" {how}: {listing(keys)}." for how, keys in varied.items() if keys)
