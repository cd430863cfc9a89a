"""CSV and TSV parsing that tolerates tracker exports and files re-saved by a spreadsheet."""

import csv
import math
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from operator import itemgetter
from pathlib import Path

import numpy as np
import pandas as pd

from glc.datasets.readers.number_format import (
    MISSING_VALUES,
    find_ambiguous_cell,
    infer_column_mark,
    infer_table_mark,
    parse_numbers,
)
from glc.datasets.readers.plain_table import read_plain_rows
from glc.errors import GlcError

MAX_LOG_BYTES = 2 << 30  # an hour at 200 Hz is about 0.2 GB
MAX_HEADER_LINE_NUMBER = 200
MAX_LINE_LENGTH = 1 << 16
# A cell that may be a number or a time in some format.
_NUMERIC_CELL = re.compile(r"[^\w#]*\d[\d\W]*(?:e[+-]?\d+)?")
# The two halves of a number such as 1,108 in a comma-separated row without quotes.
_SPLIT_NUMBER = re.compile(r"(?:^|,)-?[1-9]\d{0,2},\d{3}(?:[.,]|$)")
_NOT_A_NUMBER = "is not a number in the format of the column's other cells"


def check_log_file(path: Path) -> None:
    """Raise GlcError unless `path` is a readable file of at most MAX_LOG_BYTES."""
    try:
        if not path.is_file():
            raise GlcError(f"Cannot read the table {path}: no such file.")
        path.open("rb").close()
    except OSError as error:
        raise GlcError(f"{path} cannot be read: {error.strerror}.") from None
    if path.stat().st_size > MAX_LOG_BYTES:
        raise GlcError(
            f"{path} is larger than the limit for gaze logs, {MAX_LOG_BYTES >> 30} GiB. "
            "Export fewer columns, or split the recording."
        )


def _normalize_column_name(name: str) -> str:
    return re.sub(r"[\s_#]+", "", name).lower()


def _is_text(column: np.ndarray) -> bool:
    return bool(column.dtype == object)


def _has_value(column: np.ndarray) -> np.ndarray:
    return np.asarray(column != "" if _is_text(column) else ~np.isnan(column))


def _format_cells(column: np.ndarray) -> np.ndarray:
    """Return a column (N,) as text, with "" for a missing value."""
    if _is_text(column):
        return column
    return np.where(np.isnan(column), "", column.astype(str)).astype(object)


def _has_numeric_cell(columns: list[np.ndarray]) -> np.ndarray:
    """Return a mask (N,) of the rows in which a cell of any of `columns` resembles a number."""
    has_number = np.zeros(len(columns[0]), bool)
    for column in sorted(columns, key=_is_text):  # the slower text columns need fewer rows
        if _is_text(column):
            matches = map(_NUMERIC_CELL.fullmatch, column[~has_number])
            has_number[~has_number] = np.fromiter(map(bool, matches), bool)
        else:
            has_number |= _has_value(column)
    return has_number


@dataclass(frozen=True)
class Table:
    """The requested columns of a file, as numbers or lower-case text, where "" is missing.

    Column names ignore case, whitespace, "_" and "#".
    """

    path: Path
    header: list[str]  # all normalized column names
    rows: pd.DataFrame  # the index is the line number; the columns are indices into `header`
    separator: str = ","

    def __contains__(self, name: str) -> bool:
        return _normalize_column_name(name) in self.header

    def _get_column(self, name: str) -> np.ndarray:
        match_count = self.header.count(_normalize_column_name(name))
        if match_count != 1:
            raise GlcError(f"{self.path} has {match_count} columns named '{name}', expected 1.")
        return np.asarray(self.rows[self.header.index(_normalize_column_name(name))])

    def _get_cells(self, name: str) -> np.ndarray:
        return _format_cells(self._get_column(name))

    def _infer_decimal_mark(self, name: str) -> str:
        """Decide from the column's own cells or else from the other columns, or raise GlcError."""
        cells = self._get_cells(name)
        column_mark = infer_column_mark(cells)
        if column_mark:
            return column_mark
        cell = find_ambiguous_cell(cells)
        if not cell:
            return "."
        mark = "." if "." in cell else ","
        columns = (_format_cells(self.rows[index].to_numpy()) for index in self.rows)
        table_mark = infer_table_mark(columns, mark)
        if table_mark:
            return table_mark
        if (self.separator, mark) != (",", "."):
            self.reject_rows(
                cells == cell,
                name,
                f"can be {cell.replace(mark, '')} or {cell.replace(mark, '.')}. Save the table "
                "without thousands separators, or with more than three decimals",
            )
        return "."

    def _parse_column(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the values (N,), and a mask (N,) of cells that are neither missing nor numbers."""
        cells = self._get_column(name)
        if not _is_text(cells):
            return cells.astype(np.float64), np.zeros(len(cells), bool)
        values = parse_numbers(cells, self._infer_decimal_mark(name))
        is_text = np.isnan(values)
        is_text[is_text] = cells[is_text] != ""
        return values, is_text

    def select_rows(self, mask: np.ndarray) -> "Table":
        """Return the rows where `mask` (N,) is true."""
        return replace(self, rows=self.rows[mask])

    def get_strings(self, name: str) -> np.ndarray:
        """Return a column (N,) in lower case, with "" for a missing value.

        A column of integers has one spelling: "0.00" becomes "0", and "1,108" becomes "1108".
        """
        values, is_text = self._parse_column(name)
        is_integer = (np.floor(values) == values) & (np.abs(values) < 2**53)
        if is_text.any() or not is_integer[~np.isnan(values)].all():
            return self._get_cells(name)
        return np.where(is_integer, np.nan_to_num(values).astype(np.int64).astype(str), "")

    def get_numbers(self, name: str, required: bool = False) -> np.ndarray:
        """Return a float64 column (N,), with NaN for a missing value.

        Args:
            name: The column. It has one number format, which may have thousands separators and a
                decimal comma.
            required: Whether to raise GlcError for a missing or non-finite value.
        """
        values, is_text = self._parse_column(name)
        self.reject_rows(is_text, name, _NOT_A_NUMBER)
        if required:
            self.reject_rows(~np.isfinite(values), name, "must be a finite number")
        return values

    def get_points(self, x_name: str, y_name: str) -> np.ndarray:
        """Return two numeric columns as (N, 2).

        A row with text is a message, and gives NaN, if neither of its cells resembles a number.
        """
        x, is_x_text = self._parse_column(x_name)
        y, is_y_text = self._parse_column(y_name)
        is_invalid = is_x_text | is_y_text
        columns = [self._get_column(name)[is_invalid] for name in (x_name, y_name)]
        is_invalid[is_invalid] = _has_numeric_cell(columns)
        self.reject_rows(is_invalid & is_x_text, x_name, _NOT_A_NUMBER)
        self.reject_rows(is_invalid & is_y_text, y_name, _NOT_A_NUMBER)
        return np.stack([x, y], 1)

    def reject_rows(self, is_invalid: np.ndarray, name: str, cause: str) -> None:
        """Raise GlcError for the first invalid row, if there is one.

        Args:
            is_invalid: A mask (N,) over the rows.
            name: The column whose cell the message quotes.
            cause: The end of the sentence "`name` is 'cell', which ...".
        """
        if is_invalid.any():
            line_number = self.rows.index[is_invalid.argmax()]
            cell = self._get_cells(name)[is_invalid.argmax()][:40]
            raise GlcError(f"{self.path}, line {line_number}: {name} is {cell!r}, which {cause}.")


def _find_header(path: Path, required: Sequence[str], hint: str) -> tuple[int, str, list[str]]:
    """Return the header's line number, the separator and the normalized column names."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for line_number in range(1, MAX_HEADER_LINE_NUMBER + 1):
            line = file.readline(MAX_LINE_LENGTH)
            for separator in ",\t;|":
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                header = [_normalize_column_name(cell) for cell in cells]
                if all(_normalize_column_name(name) in header for name in required):
                    return line_number, separator, header
    raise GlcError(
        f"{path} has no header with the columns {', '.join(required)}. "
        f"It must be UTF-8 text, separated by commas, semicolons or tabs. {hint}".strip()
    )


def _read_lines(path: Path, separator: str, column_count: int) -> Iterator[str]:
    """Yield the lines of a file, or raise GlcError at a NUL byte."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for line_number, line in enumerate(file, 1):
            if "\0" in line:
                raise GlcError(
                    f"{path}, line {line_number}: the file is corrupt, since it has NUL bytes, "
                    "which may have replaced rows. Copy or export it again, or delete that line."
                )
            # Trackers write TSV without escaping, so a quote in a complete row encloses no tab.
            if separator == "\t" and '"' in line and line.count("\t") == column_count - 1:
                yield line.replace('"', "")
            else:
                yield line


def _has_quoted_rows(cells: Iterable[str], separator: str) -> bool:
    """Return whether a cell contains a number between separators or line breaks."""
    number = re.compile(rf"[\n{separator}] ?-?\d[\d.,]*[\n{separator}]")
    return any(separator in cell and number.search(cell) for cell in cells)


def _read_text_rows(
    path: Path, header_line_number: int, separator: str, column_count: int, indices: list[int]
) -> pd.DataFrame:
    """Return the columns `indices` of the rows below the header, indexed by line number."""
    lines = islice(_read_lines(path, separator, column_count), header_line_number, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    select_cells = itemgetter(*indices)
    rows = []
    line_numbers = array("q")
    line_number = header_line_number + 1
    shortest_length = math.inf  # of the complete rows
    split_number_rows: dict[int, int] = {}  # the first line number for each row length
    try:
        for cells in reader:
            next_line_number = header_line_number + reader.line_num + 1
            spans_lines = next_line_number > line_number + 1 or (cells and "\n" in cells[-1])
            if spans_lines and _has_quoted_rows(cells, separator):
                raise csv.Error("a quoted cell contains other rows")
            if len(cells) > column_count:
                if "".join(cells[column_count:]).strip():
                    raise _build_long_row_error(path, line_number, column_count)
                if separator == "," and _SPLIT_NUMBER.search(",".join(cells[:column_count])):
                    split_number_rows.setdefault(len(cells), line_number)
            if len(cells) < column_count:
                cells += [""] * (column_count - len(cells))
            elif len(cells) < shortest_length and any(cells):
                shortest_length = len(cells)
            rows.append(select_cells(cells))
            line_numbers.append(line_number)
            line_number = next_line_number
    except csv.Error as error:
        raise GlcError(
            f'{path}, line {line_number}: {error}. Check that line for an unpaired quote (").'
        ) from None
    # Empty cells may trail every row. In only some rows, an unquoted comma has shifted them.
    for length, line_number in split_number_rows.items():
        if length > shortest_length:
            raise _build_long_row_error(path, line_number, column_count)
    matrix = np.array(rows, object).reshape(len(rows), len(indices))
    return pd.DataFrame(matrix, np.asarray(line_numbers), indices, dtype=object, copy=False)


def _build_long_row_error(path: Path, line_number: int, column_count: int) -> GlcError:
    return GlcError(
        f"{path}, line {line_number}: the row has more cells than its header, which has "
        f"{column_count}. Numbers with commas require quotes, or semicolons or tabs as separators."
    )


def _normalize_cells(cells: np.ndarray) -> list[str]:
    """Return `cells` (N,) stripped and in lower case, with "" for a missing value."""
    lower_cells = "\0".join(cells.tolist()).lower().replace("\n", " ").split("\0")
    return ["" if cell in MISSING_VALUES else cell for cell in map(str.strip, lower_cells)]


def read_table(
    path: Path, required: Sequence[str], optional: Sequence[str] = (), hint: str = ""
) -> Table:
    """Read some columns of a delimited text file.

    Rows that have no value in any `required` column are skipped, as are rows without a number,
    such as units, comments and repeated headers.

    Args:
        path: A UTF-8 file.
        required: Column names. The first line that has all of them is the header.
        optional: Further columns to read if they exist.
        hint: A sentence to add to the error message if there is no header.
    """
    check_log_file(path)
    header_line_number, separator, header = _find_header(path, required, hint)
    requested = {_normalize_column_name(name) for name in [*required, *optional]}
    column_indices = [index for index, name in enumerate(header) if name in requested]
    required_indices = {header.index(_normalize_column_name(name)) for name in required}
    arguments = (path, header_line_number, separator, len(header), column_indices)
    rows = read_plain_rows(*arguments)
    if rows is None:
        rows = _read_text_rows(*arguments)
    for index in column_indices:
        if _is_text(rows[index].to_numpy()) and len(rows):
            rows[index] = pd.Series(_normalize_cells(rows[index].to_numpy()), rows.index, object)
    is_kept = np.any([_has_value(rows[index].to_numpy()) for index in required_indices], axis=0)
    is_kept &= _has_numeric_cell([rows[index].to_numpy() for index in column_indices])
    if not is_kept.any():
        raise GlcError(f"{path} has a header, but no rows with numbers.")
    return Table(path, header, rows[is_kept], separator)
