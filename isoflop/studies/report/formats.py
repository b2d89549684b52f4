"""One document, rendered for the terminal and as Markdown, HTML and LaTeX."""

import base64
import html
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from string import Template

import rich.table
from markdown_it import MarkdownIt
from rich import box
from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.text import Text

from isoflop.studies.report.document import Document, Picture, Table

# The widest tables, in characters, that a web page and a printed page hold.
PAGE_WIDTH, PAPER_WIDTH = 110, 88
# An underscore inside a word is not markup, and reads better left alone.
MARKDOWN_SPECIALS = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # at the start of a row, arguments of the last `\\`
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "–": "--"}
)


def terminal(document: Document, width: int) -> Iterator[RenderableType]:
    yield Text.assemble((_one_line(document.title), "bold"), ": ", document.summary, "\n")
    for section in document.sections:
        if isinstance(section, Table) and not section.detail:
            yield Text(section.title, style="bold cyan")
            for part in _split(section, width):
                yield _layout(part, _one_line, box.SIMPLE_HEAD)
            yield Text(_one_line(section.caption) + "\n", style="dim")
    yield Text.assemble(("Verdict. ", "bold cyan"), (_one_line(document.verdict), "bold"))


def _split(table: Table, width: int) -> Iterator[Table]:
    """Cuts a wide table into several that fit, each with the row labels."""
    lines = [table.header, *table.rows]
    # A long name wraps or overflows, rather than leave one value beside it in each part.
    widths = [min(max(map(cell_len, column)) + 2, width // 3) for column in zip(*lines, strict=True)]
    labels = list(range(table.labels))
    parts = [labels.copy()]
    for column in range(table.labels, len(widths)):
        if parts[-1] != labels and sum(widths[index] for index in [*parts[-1], column]) > width:
            parts.append(labels.copy())
        parts[-1].append(column)
    for part in parts:
        header, *rows = ([line[index] for index in part] for line in lines)
        yield replace(table, header=header, rows=rows)


def _layout(table: Table, escape: Callable[[str], str], lines: box.Box) -> rich.table.Table:
    compact = lines is not box.MARKDOWN
    layout = rich.table.Table(box=lines, show_edge=not compact, padding=(0, 1, 0, 0) if compact else (0, 1))
    for index, header in enumerate(table.header):
        layout.add_column(Text(escape(header)), justify="left" if index < table.labels else "right", overflow="fold")
    for row in table.rows:
        layout.add_row(*(Text(escape(value)) for value in row))
    return layout


def markdown(document: Document, image_address: Callable[[str], str] = str) -> str:
    parts = [f"# {_escape_markdown(document.title)}", _escape_markdown(document.summary)]
    parts.append(f"> **Verdict.** {_escape_markdown(document.verdict)}")
    for section in document.sections:
        if isinstance(section, Picture):
            body = f"![{section.title}]({image_address(section.file)})"
        else:
            body = "\n\n".join(map(_markdown_table, _split(section, PAGE_WIDTH)))
        parts += [f"## {section.title}", body, _escape_markdown(section.caption)]
    return "\n\n".join(parts) + "\n"


def _markdown_table(table: Table) -> str:
    text = io.StringIO()
    console = Console(file=text, width=100_000, color_system=None, force_jupyter=False)
    console.print(_layout(table, _escape_markdown, box.MARKDOWN))
    header, rule, *rows = text.getvalue().strip().splitlines()
    # rich aligns the source text, but does not mark the alignment for a renderer.
    dashes = rule.strip("|").split("|")
    rule = "|".join(column if index < table.labels else f"{column[1:]}:" for index, column in enumerate(dashes))
    return "\n".join([header, f"|{rule}|", *rows])


def _escape_markdown(text: str) -> str:
    return MARKDOWN_SPECIALS.sub(r"\\\g<0>", _one_line(text))


def html_page(document: Document, folder: Path) -> str:
    def inline(file: str) -> str:
        return f"data:image/png;base64,{base64.b64encode((folder / file).read_bytes()).decode()}"

    body = MarkdownIt("commonmark", {"html": False}).enable("table").render(markdown(document, inline))
    page = Template((files("isoflop.studies.report") / "page.html").read_text(encoding="utf-8"))
    return page.substitute(title=html.escape(document.title), body=body)


def latex(table: Table) -> str:
    lines = [r"% For \input in a document that has \usepackage{booktabs}.", r"\begin{table}", r"\centering\small"]
    lines += [r"\setlength{\tabcolsep}{3pt}", "\n\\par\\medskip\n".join(map(_tabular, _split(table, PAPER_WIDTH)))]
    return "\n".join([*lines, rf"\caption{{{_escape_latex(table.caption)}}}", r"\end{table}", ""])


def _tabular(table: Table) -> str:
    header, *rows = (" & ".join(map(_escape_latex, line)) + r" \\" for line in [table.header, *table.rows])
    begin = rf"\begin{{tabular}}{{{'l' * table.labels}{'r' * (len(table.header) - table.labels)}}}"
    return "\n".join([begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"])


def _escape_latex(text: str) -> str:
    return _one_line(text).translate(LATEX_ESCAPES)


def _one_line(text: str) -> str:
    """A line break in a name would end a table's row, and an escape code would reach the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)
