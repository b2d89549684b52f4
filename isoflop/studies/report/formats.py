"""One document, rendered for the terminal and as Markdown, HTML and LaTeX."""

import base64
import html
import re
from collections.abc import Iterator
from dataclasses import replace
from importlib.resources import files
from string import Template

import rich.table
from rich import box
from rich.cells import cell_len
from rich.console import RenderableType
from rich.text import Text

from isoflop.studies.report.document import Document, Picture, Table

# The widest tables, in characters, that a web page and a printed page hold.
PAGE_WIDTH, PAPER_WIDTH = 110, 88
TERMINAL_ROWS = 100
# An underscore inside a word is not markup, and reads better left alone.
MARKDOWN_SPECIALS = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")
GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi psi "
    "omega"
)
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # at the start of a row, arguments of the last `\\`
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "–": "--", "−": "$-$", "×": r"$\times$"}
    | {"≤": r"$\leq$", "≥": r"$\geq$", '"': r"\texttt{\char34}"}
    | {letter: f"$\\{name}$" for letter, name in zip("αβγδεζηθικλμνξπρστυφχψω", GREEK.split(), strict=True)}
)
# pdfLaTeX stops at a character that its default fonts lack, so there it gets the code point. XeTeX and LuaTeX do not.
BEYOND_PDFLATEX = re.compile("[^ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿĆćČčĚěĞğİıŁłŃńŐőŒœŘřŚśŞşŠšŰűŹ-ž]")


def terminal(document: Document, width: int) -> Iterator[RenderableType]:
    yield Text.assemble((_one_line(document.title), "bold"), ": ", document.summary, "\n")
    for section in document.sections:
        if isinstance(section, Table) and not section.detail:
            yield Text(section.title, style="bold cyan")
            yield from map(_layout, _split(replace(section, rows=section.rows[:TERMINAL_ROWS]), width))
            if len(section.rows) > TERMINAL_ROWS:
                yield Text(f"The full report has all {len(section.rows):,} rows.")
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


def _layout(table: Table) -> rich.table.Table:
    layout = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
    for index, header in enumerate(table.header):
        layout.add_column(Text(_one_line(header)), justify="left" if index < table.labels else "right", overflow="fold")
    for row in table.rows:
        layout.add_row(*(Text(_one_line(value)) for value in row))
    return layout


def markdown(document: Document) -> str:
    parts = [f"# {_escape_markdown(document.title)}", _escape_markdown(document.summary)]
    parts.append(f"> **Verdict.** {_escape_markdown(document.verdict)}")
    for section in document.sections:
        title = _escape_markdown(section.title)
        if isinstance(section, Picture):
            body = f"![{title}]({section.name}.png)"
        else:
            body = "\n\n".join(map(_markdown_table, _split(section, PAGE_WIDTH)))
        parts += [f"## {title}", body, _escape_markdown(section.caption)]
    return "\n\n".join(parts) + "\n"


def _markdown_table(table: Table) -> str:
    """Not laid out by rich, which takes seconds for a thousand rows."""
    columns = []
    for index, column in enumerate(zip(table.header, *table.rows, strict=True)):
        header, *values = map(_escape_markdown, column)
        width = max(3, *map(len, [header, *values]))
        pad, end = (str.ljust, "-") if index < table.labels else (str.rjust, ":")
        columns.append([pad(value, width) for value in (header, end.rjust(width, "-"), *values)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def _escape_markdown(text: str) -> str:
    return MARKDOWN_SPECIALS.sub(r"\\\g<0>", _one_line(text))


def html_page(document: Document) -> str:
    parts = [_element("h1", document.title), _element("p", document.summary)]
    parts.append(
        f"<blockquote><p><strong>Verdict.</strong> {html.escape(_one_line(document.verdict))}</p></blockquote>"
    )
    for section in document.sections:
        if isinstance(section, Picture):
            address = f"data:image/png;base64,{base64.b64encode(section.png).decode()}"
            body = f'<p><img src="{address}" alt="{html.escape(section.title)}"></p>'
        else:
            body = "\n".join(map(_html_table, _split(section, PAGE_WIDTH)))
        parts += [_element("h2", section.title), body, _element("p", section.caption)]
    page = Template((files("isoflop.studies.report") / "page.html").read_text(encoding="utf-8"))
    return page.substitute(title=html.escape(document.title), body="\n".join(parts))


def _html_table(table: Table) -> str:
    def line(tag: str, values: list[str]) -> str:
        styles = ("" if index < table.labels else ' style="text-align:right"' for index in range(len(values)))
        return f"<tr>{''.join(_element(tag, *pair) for pair in zip(values, styles, strict=True))}</tr>\n"

    rows = "".join(line("td", row) for row in table.rows)
    return f"<table>\n<thead>{line('th', table.header)}</thead>\n<tbody>\n{rows}</tbody>\n</table>"


def _element(tag: str, text: str, attributes: str = "") -> str:
    return f"<{tag}{attributes}>{html.escape(_one_line(text))}</{tag}>"


def latex(table: Table) -> str:
    lines = [r"% For \input in a document that has \usepackage{booktabs}.", r"\begin{table}", r"\centering\small"]
    lines += [r"\setlength{\tabcolsep}{3pt}", "\n\\par\\medskip\n".join(map(_tabular, _split(table, PAPER_WIDTH)))]
    return "\n".join([*lines, rf"\caption{{{_escape_latex(table.caption)}}}", r"\end{table}", ""])


def _tabular(table: Table) -> str:
    header, *rows = (" & ".join(map(_escape_latex, line)) + r" \\" for line in [table.header, *table.rows])
    begin = rf"\begin{{tabular}}{{{'l' * table.labels}{'r' * (len(table.header) - table.labels)}}}"
    return "\n".join([begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"])


def _escape_latex(text: str) -> str:
    escaped = _one_line(text).translate(LATEX_ESCAPES)
    return BEYOND_PDFLATEX.sub(lambda it: rf"{{\ifdefined\Umathchar {it[0]}\else U+{ord(it[0]):04X}\fi}}", escaped)


def _one_line(text: str) -> str:
    """A line break in a name would end a table's row, and an escape code would reach the terminal."""
    return text if text.isprintable() else "".join(character if character.isprintable() else " " for character in text)
