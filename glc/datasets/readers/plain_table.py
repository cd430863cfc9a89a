"""The fast path of `tabular.read_table`: pandas parses a table that has nothing irregular."""

from pathlib import Path

import numpy as np
import pandas as pd

from glc.datasets.readers.number_format import MISSING_VALUES, infer_plain_dtype

SAMPLED_ROW_COUNT = 1000  # from which each column's type is inferred
_NA_VALUES = [*MISSING_VALUES, *map(str.upper, MISSING_VALUES), "NaN"]


def read_plain_rows(
    path: Path, header_line_number: int, separator: str, column_count: int, indices: list[int]
) -> pd.DataFrame | None:
    """Return the columns `indices` of the rows below the header, indexed by line number.

    A column is numeric if its first rows prove its number format, and otherwise text.

    Returns:
        None if a row has a quote, a NUL byte or too many cells, or if a numeric column has text.
    """
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for line_number, line in enumerate(file, 1):
            is_too_long = line.count(separator) >= column_count and line_number > header_line_number
            if is_too_long or '"' in line or "\0" in line:
                return None

    def read_rows(dtypes: dict[int, type], row_count: int | None = None) -> pd.DataFrame:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for _ in range(header_line_number):  # `skiprows` miscounts lines that end in CR
                file.readline()
            return pd.read_csv(
                file,
                sep=separator,
                names=range(column_count),
                usecols=indices,
                dtype=dtypes,
                nrows=row_count,
                skip_blank_lines=False,
                skipinitialspace=True,
                keep_default_na=False,
                na_values={index: _NA_VALUES for index in indices if dtypes[index] is np.float64},
            )

    try:
        sample = read_rows(dict.fromkeys(indices, object), SAMPLED_ROW_COUNT)
        dtypes = {index: infer_plain_dtype(sample[index].to_numpy()) for index in indices}
        with np.errstate(invalid="ignore"):  # pandas casts "inf" before it raises
            rows = read_rows(dtypes)
    except (ValueError, OverflowError, IndexError):  # the last if there are no rows
        return None
    rows.index += header_line_number + 1
    return rows
