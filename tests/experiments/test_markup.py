import csv
import io
import re

from hypothesis import given
from hypothesis import strategies as st

from glc.experiments.markup import Cell, Column, Table, render_tables

SPECIAL_TEXT = st.text('ab1 \n|\\`*_[]<>&%$#{}~^=+-@,"', min_size=1, max_size=12)


def render_text(text, output_format):
    """Render a table that has `text` as its title, row name, headings and footnote."""
    table = Table(text, [text], [Column(text, text, [Cell("x")])], [{"a": text, "b": -1.5}], [text])
    return render_tables([table], output_format)


@given(SPECIAL_TEXT)
def test_markdown_escapes_cell_text(text):
    lines = render_text(text, "markdown").splitlines()
    assert len(lines) == 7
    cell, _ = re.fullmatch(r"\| ((?:\\.|[^\\|`*\[<&])*) \| (x +) \|", lines[4]).groups()
    assert re.sub(r"\\(.)", r"\1", cell).strip() == " ".join(text.split())


def find_unescaped_latex(text):
    escapes = r"\\text(backslash|ascii\w+|less|greater|bar)\{\}|\\[&%$#_{}]|\{[][*]\}"
    escapes += r"|\\texttt\{\\char34\}|-\{\}"
    return re.findall(r"[\\&%$#_{}~^[\n]", re.sub(escapes, "", render_text(text, "latex")))


@given(SPECIAL_TEXT)
def test_latex_escapes_special_characters(text):
    assert find_unescaped_latex(text) == find_unescaped_latex("a")


@given(SPECIAL_TEXT)
def test_csv_escapes_formulas_but_not_negative_numbers(text):
    _, (cell, value) = csv.reader(io.StringIO(render_text(text, "csv")))
    assert cell in (text, f"'{text}")
    assert cell[0] not in "=+-@"
    assert value == "-1.5"
