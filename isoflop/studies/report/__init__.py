"""A study's report: tables, figures and a verdict, from whatever has finished."""

from dataclasses import dataclass
from pathlib import Path

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from isoflop.files import as_path, remove, write_bytes
from isoflop.studies.published import published_points
from isoflop.studies.report import formats
from isoflop.studies.report.ablations import ablation_tables
from isoflop.studies.report.content import build_document
from isoflop.studies.report.document import Document
from isoflop.studies.report.figures import NAMES, draw_figures
from isoflop.studies.report.multipliers import multiplier_table
from isoflop.studies.report.scores_csv import scores_csv
from isoflop.studies.report.tables import task_table
from isoflop.studies.results import read_results

__all__ = ["Report", "report", "summary"]


@dataclass(frozen=True)
class Report:
    """Print it with a rich console to see the main tables and the verdict."""

    folder: Path
    document: Document
    complete: bool  # whether every run has ended

    @property
    def verdict(self) -> str:
        return self.document.verdict

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield from formats.terminal(self.document, options.max_width)
        yield Text(f"Full report: {self.folder / 'report.html'}", style="dim", overflow="fold")


def report(study_folder: Path | str) -> Report:
    """Writes `report/` in the study's folder. Raises UserError if the arms cannot fairly be compared."""
    results, folder = read_results(as_path(study_folder)), as_path(study_folder) / "report"
    published = published_points(as_path(study_folder), results)
    pictures, tables = draw_figures(results, published), ablation_tables(results)
    if (multipliers := multiplier_table(results)).rows:
        tables["multipliers"] = multipliers
    document = build_document(results, pictures, published)
    texts = {
        "results.csv": scores_csv(results),
        "report.md": formats.markdown(document),
        "report.html": formats.html_page(document),
        "table.tex": formats.latex(task_table(results)),
        **{f"{name}.tex": formats.latex(table) for name, table in tables.items()},
    }
    files = {name: text.encode() for name, text in texts.items()}
    for name, picture in pictures.items():
        files |= {f"{name}.png": picture.png, f"{name}.pdf": picture.pdf}
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        write_bytes(folder / name, content)
    for path in list(folder.iterdir()):
        if NAMES.fullmatch(path.name) and path.name not in files:  # left by an earlier, wider study
            remove(path)
    return Report(folder, document, results.complete)


def summary(study_folder: Path) -> Report:
    """The report without its figures, for a process that must write nothing."""
    results = read_results(study_folder)
    return Report(study_folder / "report", build_document(results, {}), results.complete)
