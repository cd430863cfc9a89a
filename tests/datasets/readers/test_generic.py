"""Mapped tables and glassesTools: rows that are not samples, confidence and frame indices."""

import numpy as np
import pytest

from glc.errors import GlcError
from glc.structures import GazeType
from tests.datasets.readers.common import read_single_recording
from tests.helpers.recordings import write_table, write_video

FRAME_TIMES = np.arange(30) / 25
SAMPLE_TIMES = np.arange(60) / 50 + 0.007
IS_LOST = (SAMPLE_TIMES > 0.38) & (SAMPLE_TIMES < 0.58)  # frames 10 to 14


def compute_x(times):
    return 0.25 + times / 4


def read_mapped_table(directory, lines, extra_keys=""):
    write_video(directory / "scene.mp4", fps=25)
    mapping = f"file: log.tsv, time: t, x: x, y: y, {extra_keys}"
    (directory / "recording.yaml").write_text(f"gaze: {{{mapping}}}")
    (directory / "log.tsv").write_text("\n".join(["t\tx\ty\tquality", *lines]))
    return read_single_recording(directory)


def assert_only_dropout_is_untracked(recording):
    is_tracked = recording.gaze.type != GazeType.UNTRACKED
    assert np.flatnonzero(~is_tracked).tolist() == [10, 11, 12, 13, 14]
    expected_x = compute_x(FRAME_TIMES + 0.007)
    np.testing.assert_allclose(recording.gaze.xy[is_tracked, 0], expected_x[is_tracked], atol=1e-6)
    assert not recording.warnings


@pytest.mark.parametrize(
    "extra_row",
    [
        pytest.param("{time}\t\t\t0.12", id="other_sensor"),
        pytest.param("{time}\t# Message: trial 1", id="message"),
        pytest.param("\t\t\t1", id="empty_timestamp"),
    ],
)
def test_mapped_table_ignores_rows_between_samples(tmp_path, extra_row):
    lines = []
    for time, is_lost in zip(SAMPLE_TIMES, IS_LOST, strict=True):
        lines += [extra_row.format(time=time - offset) for offset in (0.007, 0.004)]
        lines.append(f"{time}\t-\t-" if is_lost else f"{time}\t{compute_x(time)}\t0.5")
    assert_only_dropout_is_untracked(read_mapped_table(tmp_path, lines))


@pytest.mark.parametrize(
    ("low", "high", "threshold_key"), [(0.5, 0.6, ""), (79, 80, "min_confidence: 80")]
)
def test_mapped_table_masks_low_confidence(tmp_path, low, high, threshold_key):
    lines = [
        f"{time}\t{compute_x(time)}\t0.5\t{low if is_lost else high}"
        for time, is_lost in zip(SAMPLE_TIMES, IS_LOST, strict=True)
    ]
    recording = read_mapped_table(tmp_path, lines, f"confidence: quality, {threshold_key}")
    assert_only_dropout_is_untracked(recording)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("confidence: quality", "line 2: quality is '80'.*must set `min_confidence`"),
        ("confidence: score", "0 columns named 'score'"),
        ("min_confidence: 0.5", "'min_confidence' requires 'confidence'"),
    ],
)
def test_mapped_table_rejects_unusable_confidence(tmp_path, keys, message):
    with pytest.raises(GlcError, match=message):
        read_mapped_table(tmp_path, ["0\t0.5\t0.5\t80"], keys)


@pytest.mark.parametrize("layout", ["vor", "empty_vor", "vor_time_only", "shifted", "drifting"])
def test_glasses_tools_follows_the_synchronized_frame_index(tmp_path, layout):
    write_video(tmp_path / "worldCamera.mp4", fps=25)
    write_table(tmp_path / "frameTimestamps.tsv", {"timestamp": FRAME_TIMES * 1000}, "\t")
    times_ms = np.arange(-3, 92) * 40 / 3
    frames = np.round(times_ms / 40).astype(int)  # from -1 to 30
    shifted = {"timestamp": times_ms + 200, "frame_idx": frames + 5}
    columns = {
        "vor": shifted | {"timestamp_VOR": times_ms, "frame_idx_VOR": frames},
        "empty_vor": {"timestamp": times_ms, "timestamp_VOR": "nan", "frame_idx_VOR": "nan"},
        "vor_time_only": shifted | {"timestamp_VOR": times_ms},
        "shifted": shifted | {"frame_idx": frames},
        "drifting": {"timestamp": times_ms * 1.1, "frame_idx": frames},
    }[layout]
    gaze = {"gaze_pos_vid_x": compute_x(times_ms / 1000) * 64, "gaze_pos_vid_y": 24}
    write_table(tmp_path / "gazeData.tsv", columns | gaze, "\t")
    x = read_single_recording(tmp_path).gaze.xy[:, 0]
    np.testing.assert_allclose(x, compute_x(FRAME_TIMES), atol=1e-6)
