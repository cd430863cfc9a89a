"""Fixation detection, in a scene that pans as the head turns. test_job.py covers the files."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import glc

SCENE = cv2.resize(
    np.random.default_rng(0).integers(256, size=(60, 100, 3), dtype=np.uint8),
    (1500, 900),
    interpolation=cv2.INTER_CUBIC,
)


def detect_fixations(origins, points, size=(320, 240), fps=30):
    """Each frame is the crop of SCENE whose top left corner is its entry of `origins`."""
    frames = (SCENE[top : top + size[1], left : left + size[0]] for left, top in origins)
    table = glc.detect_fixations(points, np.arange(len(points)) / fps, frames=frames)
    return list(table.itertuples())


@settings(max_examples=12)
@given(st.integers(-7, 7), st.integers(-4, 4))
def test_detect_fixations_compensates_head_motion(x_speed, y_speed):
    origins = (600, 300) + np.arange(-10, 10)[:, None] * (x_speed, y_speed)
    targets = np.repeat([(720, 400), (800, 440)], 10, 0)
    points = targets - origins + np.random.default_rng(0).uniform(-2, 2, (20, 2))
    first, second = detect_fixations(origins, points)
    assert (first.first_frame, first.last_frame, second.first_frame) == (0, 9, 10)
    assert (second.start_s, second.end_s) == pytest.approx((10 / 30, 19 / 30))
    assert (second.x, second.y) == pytest.approx((targets - origins)[10:].mean(0), abs=1)


def test_detect_fixations_ignores_gaze_that_moves_with_the_head():
    origins = (300, 300) + np.arange(20)[:, None] * (9, 0)
    assert not detect_fixations(origins, np.full((20, 2), 120.0))
    assert len(detect_fixations(origins * 0, np.full((20, 2), 120.0))) == 1


def test_detect_fixations_drops_short_groups():
    points = np.repeat([(50.0, 50), (200, 50), (50, 200)], [4, 3, 5], 0)
    fixations = detect_fixations([(0, 0)] * 12, points)
    assert [fixation.first_frame for fixation in fixations] == [0, 7]


@pytest.mark.parametrize("size", [(8, 8), (600, 9), (9, 600)])
@pytest.mark.parametrize("corner", [-1, 0, 1, 2])
def test_detect_fixations_accepts_corner_and_outside_points_at_any_frame_size(size, corner):
    assert len(detect_fixations([(0, 0)] * 5, np.tile(size, (5, 1)) * corner, size)) == 1


@pytest.mark.parametrize(
    ("radius_px", "min_duration_s", "expected"),
    [
        (5, 0.1, [[0, 2], [3, 4], [6, 9]]),
        (50, 0.1, [[0, 4], [6, 9]]),
        (5, 0.25, [[6, 9]]),
        (5, 1, []),
    ],
)
def test_detect_fixations_applies_thresholds_without_frames(radius_px, min_duration_s, expected):
    points = np.repeat([(0, 0), (20, 0), (np.nan, np.nan), (20, 0)], [3, 2, 1, 4], 0)
    options = {"radius_px": radius_px, "min_duration_s": min_duration_s}
    table = glc.detect_fixations(points.tolist(), np.arange(10) / 10, **options)
    assert table[["first_frame", "last_frame"]].to_numpy().tolist() == expected
    assert table.duration_s.tolist() == pytest.approx([(b - a) / 10 for a, b in expected])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"radius_px": None}, "require `radius_px`"),
        ({"radius_px": 0}, "`radius_px` must be positive"),
        ({"min_duration_s": -1}, "`min_duration_s`"),
        ({"times": None}, "`times` .* is None"),
        ({"times": [0, 1]}, "2 values, but there are 3"),
        ({"gaze": np.zeros((2, 3))}, r"shape \(2, 3\)"),
        ({"frames": [SCENE] * 2}, "3 points, but `frames` has 2"),
        ({"frames": [SCENE] * 4}, "3 points, but `frames` has more"),
    ],
)
def test_detect_fixations_rejects_invalid_arguments(options, message):
    defaults = {"gaze": np.zeros((3, 2)), "times": [0, 0.1, 0.2], "radius_px": 5}
    with pytest.raises(glc.GlcError, match=message):
        glc.detect_fixations(**defaults | options)
