"""Gaze labels, and the label lag."""

from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from glc.datasets.clips import Clip, Gaze
from glc.structures import GazeType

UNTRACKED_ROW = (0.5, 0.5, GazeType.UNTRACKED)
coordinates = st.floats(0, 1, width=32)
gaze_rows = st.tuples(coordinates, coordinates, st.sampled_from(GazeType))
clip_rows = st.lists(gaze_rows, min_size=1, max_size=12)
preceding_rows = st.none() | st.lists(gaze_rows, max_size=12)
lags = st.integers(0, 20)


def rows_to_gaze(rows):
    table = np.array(rows, np.float32).reshape(-1, 3)
    return Gaze(table[:, :2], table[:, 2].astype(np.uint8))


def gaze_to_rows(gaze):
    return [(x, y, kind) for (x, y), kind in zip(gaze.xy.tolist(), gaze.type.tolist(), strict=True)]


def make_clip(rows, preceding=None):
    preceding_gaze = None if preceding is None else rows_to_gaze(preceding)
    gaze = rows_to_gaze(rows)
    return Clip("c", "r", Path("v.mp4"), 7, 24, (64, 48), gaze, 3, preceding_gaze=preceding_gaze)


@given(clip_rows, preceding_rows, lags)
def test_apply_label_lag_gives_each_frame_the_label_of_an_earlier_frame(rows, preceding, lag):
    rows_by_frame = dict(enumerate([*(preceding or []), *rows], -len(preceding or [])))
    expected = [rows_by_frame.get(frame - lag, UNTRACKED_ROW) for frame in range(len(rows))]
    assert gaze_to_rows(make_clip(rows, preceding).apply_label_lag(lag).gaze) == expected


@given(clip_rows, clip_rows, lags)
def test_apply_label_lag_does_not_depend_on_clip_boundaries(first_rows, second_rows, lag):
    whole = make_clip(first_rows + second_rows).apply_label_lag(lag)
    first = make_clip(first_rows).apply_label_lag(lag)
    second = make_clip(second_rows, preceding=first_rows).apply_label_lag(lag)
    assert gaze_to_rows(first.gaze) + gaze_to_rows(second.gaze) == gaze_to_rows(whole.gaze)


@given(clip_rows, lags, lags)
def test_apply_label_lag_is_additive(rows, first_lag, second_lag):
    actual = make_clip(rows).apply_label_lag(first_lag).apply_label_lag(second_lag)
    expected = make_clip(rows).apply_label_lag(first_lag + second_lag)
    assert gaze_to_rows(actual.gaze) == gaze_to_rows(expected.gaze)


@given(clip_rows, preceding_rows, lags)
def test_apply_label_lag_keeps_its_input_dtypes_and_other_fields(rows, preceding, lag):
    clip = make_clip(rows, preceding)
    lagged = clip.apply_label_lag(lag)
    assert gaze_to_rows(clip.gaze) == rows
    assert lagged.gaze.xy.dtype == np.float32
    assert lagged.gaze.type.dtype == np.uint8
    assert vars(lagged) | {"gaze": None} == vars(clip) | {"gaze": None, "preceding_gaze": None}
