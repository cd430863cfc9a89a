"""Inference of a text column's decimal mark, and conversion of its cells to numbers."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

MISSING_VALUES = frozenset(
    {"", ".", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "na", "n/a", "<na>", "null", "none"}
    | {"nan", "-nan", "#n/a", "#na", "1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan"}
)
# The patterns match whole lines of a column's text, which has one cell per line.
_GROUP_SEPARATORS = ", '\u2019\xa0\u202f\u2009"
_GROUPED = rf"[1-9]\d{{0,2}}(?:[{_GROUP_SEPARATORS}]\d{{3}})+"
_GROUPED_NUMBER = re.compile(rf"^[+-]?{_GROUPED}(?:\.\d*)?$", re.MULTILINE)
_AMBIGUOUS = r"[+-]?[1-9]\d{0,2}[.,]\d{3}$"  # 1,108 is either 1108 or 1.108
_AMBIGUOUS_NUMBER = re.compile(rf"^{_AMBIGUOUS}", re.MULTILINE)
_POINT_NUMBER = re.compile(  # a number that is valid only with a decimal point
    rf"^(?!{_AMBIGUOUS})[+-]?(?:(?:\d*|{_GROUPED})\.\d+(?:e[+-]?\d+)?|\d+(?:,\d{{3}}){{2,}})$",
    re.MULTILINE,
)
_THREE_DIGIT_INTEGER = re.compile(r"^[+-]?[1-9]\d\d$", re.MULTILINE)
_UNGROUPED_INTEGER = re.compile(r"^[+-]?\d{4,}$", re.MULTILINE)
_SWAP_MARKS = str.maketrans(".,", ",.")
OTHER_MARK = {".": ",", ",": "."}


def _join_cells(cells: np.ndarray) -> str:
    return "\n".join(cells.tolist()).replace("\N{MINUS SIGN}", "-")


def find_ambiguous_cell(cells: np.ndarray) -> str:
    """Return the first of `cells` (N,) whose value depends on the decimal mark, or ""."""
    match = _AMBIGUOUS_NUMBER.search(_join_cells(cells))
    return match[0] if match else ""


def infer_column_mark(cells: np.ndarray) -> str | None:
    """Return the decimal mark that the text `cells` (N,) imply, or None if both marks fit."""
    text = _join_cells(cells)
    if "." not in text and "," not in text:
        return None
    if _POINT_NUMBER.search(text):
        return "."
    if _POINT_NUMBER.search(text.translate(_SWAP_MARKS)):
        return ","
    ambiguous_cells = [cell.lstrip("+-") for cell in _AMBIGUOUS_NUMBER.findall(text)]
    if not ambiguous_cells:
        return None
    mark = ambiguous_cells[0][-4]
    if _UNGROUPED_INTEGER.search(text):  # 1108 shows that the column has no thousands separators
        return mark
    # 839 beside 1,108: the values cross 1000. A single integer, as -999 beside 640.123 and 5.123,
    # may be a placeholder.
    integer_count = len(set(_THREE_DIGIT_INTEGER.findall(text)))
    is_below_ten = [len(cell) == len("1,108") for cell in ambiguous_cells]
    if (integer_count and all(is_below_ten)) or (integer_count > 1 and any(is_below_ten)):
        return OTHER_MARK[mark]
    return None


def infer_plain_dtype(cells: np.ndarray) -> type:
    """Return the type of a column that starts with the text `cells` (N,).

    It is `object` unless they prove that a "." in any later cell is a decimal point.
    """
    text = _join_cells(cells)
    if _POINT_NUMBER.search(text):
        return np.float64
    if _UNGROUPED_INTEGER.search(text) and all(map(str.isdecimal, cells)):
        return np.int64
    return object


def infer_table_mark(columns: Iterable[np.ndarray], mark: str) -> str | None:
    """Return the decimal mark for a column that fits both marks, or None if it is unknown.

    Args:
        columns: The text cells (N,) of each column of the table, including that column.
        mark: The "." or "," in that column's cells.
    """
    columns = list(columns)
    known_marks = {infer_column_mark(cells) for cells in columns} - {None}
    if known_marks:
        return mark if mark in known_marks else OTHER_MARK[mark]
    # 640.123 has three decimals, since no image is 640123 pixels wide.
    large_number = re.compile(rf"^[+-]?\d{{2,3}}[{mark}]\d{{3}}$", re.MULTILINE)
    return mark if any(large_number.search(_join_cells(cells)) for cells in columns) else None


def parse_numbers(cells: np.ndarray, decimal_mark: str) -> np.ndarray:
    """Return float64 values (N,), with NaN for a cell that is no number with `decimal_mark`.

    Args:
        cells: Lower-case text (N,) without line breaks.
        decimal_mark: "." or ",". The other mark, a space or an apostrophe may separate thousands.
    """
    if not len(cells):
        return np.zeros(0)
    text = _join_cells(cells)
    if decimal_mark == ",":
        text = text.translate(_SWAP_MARKS)
    if any(separator in text for separator in _GROUP_SEPARATORS):
        text = _GROUPED_NUMBER.sub(lambda match: re.sub(r"[^\d.+-]", "", match[0]), text)
    values = pd.to_numeric(np.array(text.split("\n"), object), errors="coerce")
    return np.asarray(values, np.float64)
