"""Parsing of CSV and TSV gaze logs."""

import csv
import io
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from glc.datasets.readers import tabular
from glc.datasets.readers.plain_table import SAMPLED_ROW_COUNT
from glc.errors import GlcError
from glc.structures import GazeType
from tests.datasets.readers.common import read_single_recording
from tests.helpers.recordings import write_table
from tests.helpers.videos import write_indexed_video

VALID_CSV = "time_s,x,y,type\n" + "".join(f"0.{i},0.{i}5,0.5,fixation\n" for i in range(10))


@pytest.fixture
def directory(tmp_path):
    """A directory with a video of ten frames at 10 fps, and no gaze log."""
    return write_indexed_video(tmp_path / "r/scene video.MP4", 100 * np.arange(10)).parent


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("\ufeff" + VALID_CSV.replace("\n", "\r\n"), id="bom_and_crlf"),
        pytest.param(VALID_CSV.replace(",", ";").replace(".", ","), id="decimal_commas"),
        pytest.param(VALID_CSV.replace(",", "\t").upper(), id="tabs_and_upper_case"),
        pytest.param(("title\n\n" + VALID_CSV).replace("\n", "\r"), id="title_and_cr"),
        pytest.param(VALID_CSV.replace(",", " , "), id="spaces"),
        pytest.param(VALID_CSV.replace("type\n", "type\ns,-,-,\n"), id="unit_row"),
        pytest.param(
            "Gaze of session 3,,,\n\n" + VALID_CSV.replace("\n", "\n,,,\n\n"),
            id="title_and_empty_rows",
        ),
        pytest.param(
            "\n".join(VALID_CSV.splitlines()[:1] + VALID_CSV.splitlines()[:0:-1]), id="reversed"
        ),
        pytest.param(
            "\n".join('"' + line.replace(",", '","') + '",' for line in VALID_CSV.splitlines()),
            id="quoted",
        ),
    ],
)
def test_gaze_csv_accepts_spreadsheet_dialects(directory, text):
    (directory / "Gaze.csv").write_bytes(text.encode())
    gaze = read_single_recording(directory).gaze
    np.testing.assert_allclose(gaze.xy, [(i / 10 + 0.05, 0.5) for i in range(10)], atol=1e-6)
    assert gaze.type.tolist() == [GazeType.FIXATION] * 10


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VALID_CSV.replace("0.35", "oops"), "line 5: x is 'oops'"),
        (VALID_CSV.replace("0.3,", ","), "line 5: time_s"),
        (VALID_CSV.replace("fixation", "fxation"), "line 2: type is 'fxation'"),
        (VALID_CSV.replace("time_s", "t"), "no header with the columns time_s, x, y"),
        (VALID_CSV.replace("type", "X"), "2 columns named 'x'"),
        (VALID_CSV.replace(".", ","), "more cells than its header"),
        ("time_s,x,y\n", "no rows"),
        ("time_s,other,x,y\n", "no rows"),
        ("time_s,x,y\n0,640,480\n0.1,630,470", r"scaled to \[0, 1\]"),
        ("time_s,x,y\n0,.5,.5\n33,.5,.5\n67,.5,.5", "times in seconds"),
        ("time_s,x,y\n1700000000,.5,.5", "times in seconds"),
    ],
)
def test_gaze_csv_error_names_the_file_and_cause(directory, text, message):
    (directory / "gaze.csv").write_text(text)
    with pytest.raises(GlcError, match=f"gaze.csv.*{message}"):
        read_single_recording(directory)


def test_gaze_csv_over_the_size_limit_is_rejected(directory, monkeypatch):
    monkeypatch.setattr(tabular, "MAX_LOG_BYTES", 10)
    (directory / "gaze.csv").write_text(VALID_CSV)
    with pytest.raises(GlcError, match="larger than the limit"):
        read_single_recording(directory)


def read_text(tmp_path, text, required="ab"):
    (tmp_path / "table.csv").write_text(text, "utf-8")
    return tabular.read_table(tmp_path / "table.csv", list(required))


@pytest.mark.parametrize(
    ("cells", "other_cell", "expected"),
    [
        (["839", "1,108"], "1", [839, 1108]),
        (["839", "1.100"], "1", [839, 1100]),
        (["960", "980", "1.000", "12.000"], "1", [960, 980, 1000, 12000]),
        (["1,108", "1,234.5"], "1", [1108, 1234.5]),
        (["1.108", "1.234.567"], "1", [1108, 1234567]),
        (["1,108", "0,125"], "0.5", [1.108, 0.125]),
        (["1.108", "2000"], "1", [1.108, 2000]),
        (["1,108", "1,200"], "0.5", [1108, 1200]),
        (["1,108", "1,200"], "0,5", [1.108, 1.2]),
        (["1,108", "1,200"], "640,125", [1.108, 1.2]),
        (["640.125", "5.125", "-999"], "1", [640.125, 5.125, -999]),
        (["1\xa0234,5", "1'234", "\N{MINUS SIGN}1,5E-01"], "1", [1234.5, 1234, -0.15]),
        (["-", "N/A", ".", "", "7"], "1", [np.nan] * 4 + [7]),
    ],
)
def test_get_numbers_infers_one_format_per_column(tmp_path, cells, other_cell, expected):
    table = read_text(tmp_path, "a;b\n" + "".join(f"{cell};{other_cell}\n" for cell in cells))
    np.testing.assert_allclose(table.get_numbers("a"), expected, rtol=1e-15)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('a,b\n"1,108",1\n"1,200",2', "line 2: a is '1,108', which can be 1108 or 1.108"),
        ("a;b\n0.5;1\n0,5;2", "line 3: a is '0,5', which is not a number"),
        ('a,b,c\n1,2,"two\nlines"\noops,2,', "line 4: a is 'oops'"),
        ("a,b,c\n999,2,\n1,108,2,\n", "line 3: the row has more cells"),
        ("a,b\n1,2\n1,2,,4", "line 3: the row has more cells"),
        ('a,b,c\n1,2,"x\n3,4,y\n5,6,z"\n7,8,', "line 2: .*unpaired quote"),
        ('c,a,b\n"x,1,2\ny",3,4', "line 2: .*unpaired quote"),
        ('a,b,c\n1,2,x\n3,4,"y\n5,6,z\n', "line 3: .*unpaired quote"),
        ("a,b\n1,2\n3,4" + "\0" * 99 + "5\n6,7", "line 3: .*NUL bytes"),
        ("a,b\n1,2\n" + "\0" * 99 + "\n6,7", "line 3: .*NUL bytes"),
    ],
)
def test_read_table_error_names_the_line_and_cause(tmp_path, text, message):
    with pytest.raises(GlcError, match=f"table.csv, {message}"):
        read_text(tmp_path, text).get_numbers("a")


def test_read_table_keeps_tsv_rows_between_unpaired_quotes(tmp_path):
    table = read_text(tmp_path, 'a\tnote\tb\n1\t"start\t2\n3\t\t4\n5\t15" screen\t6\n')
    assert table.get_points("a", "b").tolist() == [[1, 2], [3, 4], [5, 6]]


def test_get_points_takes_a_message_as_missing(tmp_path):
    table = read_text(tmp_path, "t\ta\tb\n0\t1\t2\n1\t# Message: 1\n2\tMSG\ttrial 1\n", "tab")
    np.testing.assert_array_equal(table.get_points("a", "b"), [[1, 2], *[[np.nan] * 2] * 2])


def test_read_table_skips_comments_and_repeated_headers(tmp_path):
    table = read_text(tmp_path, "a\tb\n1\t2\n# trial 2\nMSG\t1000 start\na\tb\n3\t4\n")
    assert table.get_points("a", "b").tolist() == [[1, 2], [3, 4]]


def test_read_table_accepts_a_separator_after_every_row(tmp_path):
    table = read_text(tmp_path, "a,b\n20,807,\n40,814,\n")
    assert table.get_points("a", "b").tolist() == [[20, 807], [40, 814]]


@pytest.mark.parametrize(
    ("first_cell", "last_cell", "expected"),
    [("839", "1.108", 1108), ("0.5", "1.108", 1.108), ("0.5", "1,108", 1108), ("2000", "2.5", 2.5)],
)
def test_get_numbers_applies_the_format_after_the_sampled_rows(
    tmp_path, first_cell, last_cell, expected
):
    cells = [first_cell] * SAMPLED_ROW_COUNT + [last_cell]
    table = read_text(tmp_path, "a;b\n" + "".join(f"{cell};1\n" for cell in cells))
    assert table.get_numbers("a")[[0, -1]].tolist() == [float(first_cell), expected]


def test_get_strings_gives_integers_one_spelling(tmp_path):
    table = read_text(tmp_path, "a;b\n0,00; Blink\n1.108,00;-\n-;7\n")
    assert table.get_strings("a").tolist() == ["0", "1108", ""]
    assert table.get_strings("b").tolist() == ["blink", "", "7"]


@seed(0)
@given(
    st.lists(st.none() | st.integers(-(10**9), 10**9), max_size=20),
    st.sampled_from([1, 2, 3, 4, 6]),
    st.sampled_from([("", "."), (",", "."), ("'", "."), ("", ","), (".", ","), ("\xa0", ",")]),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["", "-", "NaN", "#N/A"]),
    st.text('ab ,;"', max_size=5),
)
def test_read_table_inverts_any_number_format(
    tmp_path_factory, integers, decimal_count, marks, separator, quoting, missing_value, note
):
    expected = np.array([5, *integers], float) / 10**decimal_count
    translation = str.maketrans({",": marks[0], ".": marks[1]})
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, quoting=quoting)
    writer.writerow(["a", "note", "b"])
    for index, value in enumerate(expected):
        cell = f"{value:,.{decimal_count}f}".translate(translation)
        writer.writerow([index, note, missing_value if np.isnan(value) else cell])
    table = read_text(tmp_path_factory.getbasetemp(), text.getvalue())
    np.testing.assert_allclose(table.get_numbers("b"), expected, rtol=1e-14)


@seed(0)
@given(st.lists(st.integers(0, 4000), min_size=1, max_size=9), st.sampled_from(",. "))
def test_get_numbers_reads_grouped_pixels_or_rejects_them(tmp_path_factory, pixels, mark):
    rows = "".join(f"{value:,};1\n".replace(",", mark) for value in pixels)
    table = read_text(tmp_path_factory.getbasetemp(), "a;b\n" + rows)
    has_three_digits = any(100 <= value < 1000 for value in pixels)
    if mark == " " or has_three_digits or max(pixels) < 1000:
        assert table.get_numbers("a").tolist() == pixels
    else:
        with pytest.raises(GlcError, match="without thousands separators"):
            table.get_numbers("a")


@seed(0)
@given(
    st.lists(st.text('a "\0', max_size=3), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.permutations(["a", "b", "note"]),
)
def test_read_table_never_loses_rows_silently(tmp_path_factory, notes, separator, names):
    rows = [{"a": index, "b": index + 0.5, "note": note} for index, note in enumerate(notes)]
    lines = [names, *([str(row[name]) for name in names] for row in rows)]
    text = "".join(separator.join(cells) + "\n" for cells in lines)
    try:
        points = read_text(tmp_path_factory.getbasetemp(), text).get_points("a", "b")
    except GlcError:
        assert "\0" in text or ('"' in text and separator != "\t")
    else:
        assert points.tolist() == [[row["a"], row["b"]] for row in rows]


def test_read_table_keeps_only_requested_columns_in_memory(tmp_path):
    columns = {"time": np.arange(3000) / 200, "confidence": 1, "x": 0.5, "y": 0.5}
    other_columns = {f"other{index}": 0.5 for index in range(200)}
    path = write_table(tmp_path / "gaze.csv", columns | other_columns)
    tracemalloc.start()
    times = tabular.read_table(path, list(columns)).get_numbers("time")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_allclose(times, columns["time"])
    assert peak_bytes < 200 * 3000 * 8 / 3


@pytest.mark.parametrize("placeholder", [-999, -9999, -32768, 1e8, "inf"])
def test_gaze_csv_placeholder_is_untracked(directory, placeholder):
    (directory / "gaze.csv").write_text(
        VALID_CSV.replace("0.35,0.5", f"{placeholder},{placeholder}")
    )
    types = read_single_recording(directory).gaze.type
    assert np.flatnonzero(types != GazeType.FIXATION).tolist() == [3]
    assert types[3] == GazeType.UNTRACKED


def test_gaze_csv_sorted_by_sensor_is_no_clock_restart(directory):
    times = np.arange(100) / 100
    columns = {"time_s": [*times, *(times + 0.003)], "x": [0.4] * 100 + [""] * 100, "y": 0.6}
    write_table(directory / "gaze.csv", columns)
    assert read_single_recording(directory).gaze.type.tolist() == [GazeType.FIXATION] * 10
