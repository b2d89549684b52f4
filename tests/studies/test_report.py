import csv
import html
import io
import re
import shutil
import subprocess
import sys

import pytest
from rich.console import Console

from isoflop.studies.report import figures, formats, report
from isoflop.studies.report.content import build_document
from isoflop.studies.report.multipliers import multiplier_table
from isoflop.studies.report.tables import task_table
from isoflop.studies.results import read_results
from isoflop.tasks.glue import PAPER_TASKS

AWKWARD = "=1+1 <b>[/red] *a* | $\\frac$ _b_ &amp; 5% #{~^} `c`"


def printed(*renderables):
    console = Console(width=80, file=io.StringIO())
    for renderable in renderables:
        console.print(renderable)
    return console.file.getvalue()


def score_rows(folder):
    return list(csv.DictReader((folder / "results.csv").read_text().splitlines()))


def test_a_half_finished_study_gives_every_file_and_drops_no_run(synthetic_study, edit_json):
    study = synthetic_study(budgets=(1e13, 4e13))
    edit_json(study / "2-0-2/result.json", state="diverged")
    shutil.rmtree(study / "2-1-0")
    result = report(study)

    figures = {f"{name}.{kind}" for name in ("score", "hours", "loss") for kind in ("png", "pdf")}
    assert {path.name for path in result.folder.iterdir()} == {
        "results.csv", "report.md", "report.html", "table.tex", "multipliers.tex", *figures
    }  # fmt: skip
    assert result.verdict.endswith("; 1 run diverged and 2 runs had not finished.")
    page, markdown = ((result.folder / name).read_text() for name in ("report.html", "report.md"))
    for text in (page, markdown, " ".join(printed(result).split())):
        assert all(part in text for part in (result.verdict, "75.0 ± 5.0", "2 of 3", "diverged", "pending"))
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * 3

    rows = [row for row in score_rows(result.folder) if row["main"] == "True"]
    assert len(rows) == 15
    assert [float(rows[0][name]) for name in ("budget", "flops", "value")] == [0, 0, 0.6]
    assert [(row["arm"], row["state"]) for row in rows if not row["value"]] == [("rtd", "skipped"), ("rtd", "pending")]


def test_a_study_that_has_not_started(synthetic_study):
    study = synthetic_study()
    for folder in study.glob("*-*-*"):
        shutil.rmtree(folder)
    result = report(study)
    assert result.verdict.startswith("No verdict")
    assert not list(result.folder.glob("*.png"))


def test_a_study_without_tasks_still_has_its_losses(synthetic_study):
    result = report(synthetic_study(tasks=(), arms=["mlm"]))
    assert [path.name for path in result.folder.glob("*.png")] == ["loss.png"]
    assert score_rows(result.folder) == []


@pytest.mark.parametrize(("low", "bottom"), [(0.5, -3), (-0.5, -103)])
def test_a_wide_interval_is_cut_at_the_range_of_scores(synthetic_study, low, bottom):
    results = read_results(synthetic_study(lambda arm, budget, seed, *_: (low, 1.0)[seed], seeds=2))
    (axes,) = figures._score_figure(results, ["mlm", "rtd"], [results.manifest.tasks], {}).axes
    assert axes.get_ylim() == (bottom, 103)


def test_one_seed_has_no_interval(synthetic_study):
    document = build_document(read_results(synthetic_study(seeds=1)), {})
    assert not [value for table in document.sections for row in table.rows for value in row if "±" in value]


def test_names_stay_text_in_every_format(synthetic_study):
    result = report(synthetic_study(lambda *key: 0.5 + key[2] / 10, arms=[AWKWARD], tasks=[AWKWARD], name=AWKWARD))
    page = (result.folder / "report.html").read_text()
    assert all(f"<{tag}>{html.escape(AWKWARD)}</{tag}>" in page for tag in ("h1", "td"))
    assert "<b>" not in page
    assert AWKWARD in printed(result)
    assert {row["task"] for row in score_rows(result.folder)} == {f"'{AWKWARD}"}
    assert r"\$\textbackslash{}frac\$ \_b\_ \&amp; 5\% \#\{" in (result.folder / "table.tex").read_text()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex and booktabs")
def test_the_latex_tables_compile(synthetic_study):
    letters = "".join(map(chr, [*range(1, 0x400), 0x4E2D, 0x1F600]))
    arms = ["[a]", "*b", AWKWARD, r"\end{table}\input{missing} ^^5c", "λ=50", letters]
    study = synthetic_study(lambda _, budget, seed, *__: budget / 1e14 + seed / 99, arms=arms, budgets=(1e13, 4e13))
    shutil.rmtree(study / "1-0-0")
    results = read_results(study)
    assert "Missing character" not in compiled(study, task_table(results), multiplier_table(results))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex and booktabs")
def test_the_papers_tables_fit_the_page(synthetic_study):
    shape = {"arms": ["mlm", "all_tokens_mlm"], "budgets": (8.9e16, 1.4e18), "tasks": PAPER_TASKS}
    study = synthetic_study(lambda arm, budget, seed, *_: 0.6 + budget / 1e19 + len(arm) * seed / 999, **shape)
    results = read_results(study)
    assert "Overfull" not in compiled(study, task_table(results), multiplier_table(results))


def compiled(folder, *tables):
    """LaTeX's log."""
    body = "".join(map(formats.latex, tables))
    paper = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    (folder / "paper.tex").write_text(paper, encoding="utf-8")
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=folder, check=True, stdin=subprocess.DEVNULL)
    return (folder / "paper.log").read_text(encoding="latin-1")


def test_ten_tasks_are_whole_at_80_columns(synthetic_study):
    tasks = [f"glue/task{index}" for index in range(10)]
    study = synthetic_study(lambda *key: 0.111 + tasks.index(key[3]) / 100, tasks=tasks, seeds=2)
    text = printed(*formats.terminal(build_document(read_results(study), {}), 80))
    assert max(map(len, text.splitlines())) <= 80
    assert all(text.count(task) == 2 and text.count(f"{11.1 + index:.1f}") == 3 for index, task in enumerate(tasks))


def test_the_report_does_not_import_jax():
    subprocess.run(
        [sys.executable, "-c", "import sys, isoflop.studies.report; assert 'jax' not in sys.modules"], check=True
    )
