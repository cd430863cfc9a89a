"""Rendering tables as Markdown, LaTeX or CSV, with all text escaped."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import pandas as pd

from glc.fileio import escape_spreadsheet_cell

LATEX_ESCAPES = str.maketrans(
    {
        **{special: f"\\{special}" for special in "&%$#_{}"},
        **{bracket: f"{{{bracket}}}" for bracket in "[]*"},  # or a preceding `\\` consumes them
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
        "±": r"$\pm$",
        "†": r"$^\dagger$",
        "↑": r"$\uparrow$",
        "↓": r"$\downarrow$",
    }
)
# The characters of a row that fit one column of a two-column paper, with little or no scaling.
MAX_SINGLE_COLUMN_CHARACTERS = 62


class Cell(NamedTuple):
    """Plain text, with an optional `detail` in small type on the next line."""

    text: str = ""
    detail: str = ""
    is_bold: bool = False


class Column(NamedTuple):
    """A column of numbers. Consecutive columns with one `group` share that heading."""

    group: str
    heading: str
    cells: list[Cell]


@dataclass
class Table:
    """A table that is ready to render.

    Attributes:
        title: The caption.
        row_names: For Markdown and LaTeX: the first column.
        columns: For Markdown and LaTeX: the other columns.
        records: For CSV: a row for each method and test set, with one value in each field.
        notes: The footnotes.
    """

    title: str
    row_names: list[str]
    columns: list[Column]
    records: list[dict[str, Any]]
    notes: list[str]

    def iterate_rows(self) -> Iterator[tuple[str, list[Cell]]]:
        """Yield each row's name and cells."""
        for index, name in enumerate(self.row_names):
            yield name, [column.cells[index] for column in self.columns]


def _escape_markdown(text: str) -> str:
    """Escape markup. An underscore inside a word, as in f1_full, is not markup."""
    pattern = r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(pattern, r"\\\g<0>", " ".join(text.split()))


def _escape_latex(text: str) -> str:
    escaped = " ".join(text.split()).translate(LATEX_ESCAPES)
    return re.sub("-(?=-)", "-{}", escaped)  # or two hyphens become a dash


def _format_latex_number(text: str) -> str:
    return _escape_latex(text).replace("-", "$-$").replace(r" $\pm$ ", r"$\pm$")


def _render_markdown(table: Table) -> str:
    headings = [
        f"{column.group}: {column.heading}" if column.group else column.heading
        for column in table.columns
    ]
    rows = []
    for name, cells in table.iterate_rows():
        texts = [f"**{cell.text}**" if cell.is_bold else cell.text for cell in cells]
        rows.append([_escape_markdown(name), *texts])
        if any(cell.detail for cell in cells):
            rows.append(["", *(cell.detail for cell in cells)])
    frame = pd.DataFrame(rows, columns=["Method", *map(_escape_markdown, headings)])
    body = frame.to_markdown(index=False, disable_numparse=True)
    notes = [f"- {_escape_markdown(note)}" for note in table.notes]
    return "\n".join([f"### {_escape_markdown(table.title)}", "", body, "", *notes, ""])


def _join_latex_row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _list_latex_header_lines(table: Table) -> Iterator[str]:
    if any(column.group for column in table.columns):
        headings = [""]
        rules = []
        first = 2
        for group, columns in groupby(table.columns, lambda column: column.group):
            count = len(list(columns))
            headings.append(rf"\multicolumn{{{count}}}{{c}}{{{_escape_latex(group)}}}")
            if group:
                rules.append(rf"\cmidrule(lr){{{first}-{first + count - 1}}}")
            first += count
        yield _join_latex_row(headings)
        yield " ".join(rules)
    yield _join_latex_row(["Method", *(_escape_latex(column.heading) for column in table.columns)])


def _list_latex_body_lines(table: Table) -> Iterator[str]:
    for name, cells in table.iterate_rows():
        texts = []
        for cell in cells:
            text = _format_latex_number(cell.text)
            texts.append(rf"\textbf{{\boldmath {text}}}" if cell.is_bold else text)
        line = _join_latex_row([_escape_latex(name), *texts])
        if any(cell.detail for cell in cells):
            details = [rf"\scriptsize {_format_latex_number(cell.detail)}" for cell in cells]
            yield line + "[-2pt]"
            yield _join_latex_row(["", *details]) + "[2pt]"
        else:
            yield line


def _count_row_characters(table: Table) -> int:
    """Estimate the width of a table. A `detail` is in smaller type, and is about as wide."""
    widths = [
        max(len(column.heading), *(len(cell.text) for cell in column.cells)) + 3
        for column in table.columns
    ]
    return max(map(len, table.row_names)) + sum(widths)


def _render_latex(table: Table, number: int) -> str:
    """Return a float of one or two columns, which is scaled down if it is still too wide."""
    is_narrow = _count_row_characters(table) <= MAX_SINGLE_COLUMN_CHARACTERS
    environment = "table" if is_narrow else "table*"
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}",
        rf"\begin{{{environment}}}",
        r"\centering",
        rf"\caption{{{_escape_latex(table.title)}}}",
        rf"\label{{tab:scores{number if number > 1 else ''}}}",
        r"\smallskip\small\setlength{\tabcolsep}{3pt}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'c' * len(table.columns)}}}",
        r"\toprule",
        *_list_latex_header_lines(table),
        r"\midrule",
        *_list_latex_body_lines(table),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\par\smallskip\footnotesize\raggedright",
        *map(_escape_latex, table.notes),
        rf"\end{{{environment}}}",
    ]
    return "\n".join(lines) + "\n"


def render_tables(tables: Sequence[Table], output_format: str) -> str:
    """Return `tables` as "markdown", "latex" or "csv". CSV puts all tables under one header."""
    if output_format == "csv":
        records = pd.DataFrame([record for table in tables for record in table.records])
        text = records.map(escape_spreadsheet_cell).to_csv(index=False, float_format="%.10g")
    elif output_format == "latex":
        text = "\n".join(_render_latex(table, number) for number, table in enumerate(tables, 1))
    else:
        text = "\n".join(map(_render_markdown, tables))
    return text.encode(errors="replace").decode()  # a directory name may not be valid UTF-8
