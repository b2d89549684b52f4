"""A study's report: tables, figures and a verdict, from whatever has finished."""

from dataclasses import dataclass
from pathlib import Path

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from isoflop.studies.report import formats
from isoflop.studies.report.content import build_document
from isoflop.studies.report.document import Document
from isoflop.studies.report.figures import draw_figures
from isoflop.studies.report.scores_csv import scores_csv
from isoflop.studies.report.tables import task_table
from isoflop.studies.results import read_results

__all__ = ["Report", "report"]


@dataclass(frozen=True)
class Report:
    """Print it with a rich console to see the main tables and the verdict."""

    folder: Path
    document: Document

    @property
    def verdict(self) -> str:
        return self.document.verdict

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield from formats.terminal(self.document, options.max_width)
        yield Text(f"Full report: {self.folder / 'report.html'}", style="dim", overflow="fold")


def report(study_folder: Path | str) -> Report:
    """Writes `report/` in the study's folder. Raises UserError if the arms cannot fairly be compared."""
    results = read_results(Path(study_folder))
    folder = Path(study_folder) / "report"
    folder.mkdir(exist_ok=True)
    document = build_document(results, draw_figures(results, folder))
    files = {
        "results.csv": scores_csv(results),
        "report.md": formats.markdown(document),
        "report.html": formats.html_page(document, folder),
        "table.tex": formats.latex(task_table(results)),
    }
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    return Report(folder, document)
