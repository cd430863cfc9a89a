"""Reading a recording, and splitting it into clips."""

import numpy as np
import pytest

import glc
from glc.errors import GlcError
from glc.structures import GazeType
from tests.datasets.readers.common import load_clips, load_gaze_types
from tests.helpers.recordings import write_generic, write_neon_export, write_pupil_export

UNTRACKED, FIXATION, SACCADE, OTHER, BLINK = GazeType


def test_clips_last_five_seconds_and_keep_a_tail_that_fills_a_window(tmp_path):
    write_generic(tmp_path / "test/a", 320)
    write_generic(tmp_path / "test/b", 303)
    assert [(clip.name, clip.start, len(clip)) for clip in load_clips(tmp_path)] == [
        ("a_t0", 0, 150),
        ("a_t5", 150, 150),
        ("a_t10", 300, 20),
        ("b_t0", 0, 150),
        ("b_t5", 150, 150),
    ]


def test_clips_and_label_lag_do_not_span_a_gap_in_tracker_times(study_root):
    frame_times = 1000 + np.r_[0:100, 400:500] / 30
    write_pupil_export(study_root / "test/a", frame_times, 1000 + np.arange(1000) / 60)
    clips = load_clips(study_root, "DATA.LABEL_LAG", 1)
    assert [(clip.start, len(clip)) for clip in clips] == [(0, 100), (100, 100)]
    assert [clip.gaze.type[:2].tolist() for clip in clips] == [[UNTRACKED, FIXATION]] * 2
    np.testing.assert_allclose(clips[1].times, frame_times[100:])


def test_clips_of_a_paused_video_keep_its_fps(study_root):
    pts = np.r_[0:48, 4368:4416]
    write_generic(study_root / "test/a", times=pts / 24, fps=24, pts=pts)
    clips = load_clips(study_root)
    assert [(clip.start, len(clip)) for clip in clips] == [(0, 48), (48, 48)]
    assert clips[0].fps == pytest.approx(24)
    assert clips[0].name != clips[1].name


def test_gray_padding_frames_are_untracked(study_root):
    write_neon_export(study_root / "test/a", frame_count=8, size=(1600, 1200), gray_count=3)
    assert load_gaze_types(study_root) == [UNTRACKED] * 3 + [FIXATION] * 5


def test_recording_with_a_marker_is_readable_but_rejected_for_testing(tmp_path):
    angles = np.arange(60) / 10
    xy = 0.5 + 0.3 * np.stack([np.cos(angles), np.sin(angles)], 1)
    write_generic(tmp_path / "r", 60, x=xy[:, 0], y=xy[:, 1], size=(480, 360), marker_positions=xy)
    (tmp_path / "r/recording.yaml").write_text("offset_s: 0.5")  # the marker is drawn without it
    assert len(glc.read_recordings(tmp_path)) == 1
    with pytest.raises(GlcError, match=r"video\.mp4 has a gaze marker"):
        load_clips(tmp_path)
    (tmp_path / "recording.yaml").write_text("marker_is_real: true")
    assert load_clips(tmp_path)
