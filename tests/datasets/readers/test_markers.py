"""Detection of drawn gaze markers and gray padding frames."""

import cv2
import numpy as np
import pytest

import glc
from glc.datasets.clips import Gaze
from glc.datasets.readers.markers import find_padding_frames, has_marker
from glc.structures import GazeType
from glc.video import Mp4Writer, probe, stream_frames
from tests.datasets.readers.common import read_single_recording, run_check
from tests.helpers.common import get_shared_path
from tests.helpers.videos import record_pyav_calls, write_panning_video

DRAW_MARKER = {
    "ring": lambda image, center: cv2.circle(image, center, 14, (255, 0, 0), 2),
    "thick_ring": lambda image, center: cv2.circle(image, center, 24, (255, 255, 0), 6),
    "dot": lambda image, center: cv2.circle(image, center, 2, (255, 0, 0), -1),
    "disc": lambda image, center: cv2.circle(image, center, 9, (0, 255, 0), -1),
    "cross": lambda image, center: cv2.drawMarker(image, center, (255, 255, 255), markerSize=24),
}


@pytest.mark.parametrize("shape", DRAW_MARKER)
def test_marker_is_an_error_unless_declared_real(tmp_path, shape):
    write_panning_video(tmp_path / "a", seconds=2, size=(480, 360), draw=DRAW_MARKER[shape])
    with pytest.raises(SystemExit, match="has a gaze marker"):
        run_check(tmp_path / "a", "--quick")
    (tmp_path / "a/recording.yaml").write_text("marker_is_real: true")
    run_check(tmp_path / "a", "--quick")


def test_has_marker_ignores_scene_texture_and_synthetic_objects(tmp_path, recordings):
    write_panning_video(tmp_path / "a", seconds=2, size=(480, 360))
    for recording in [read_single_recording(tmp_path), *glc.read_recordings(recordings)]:
        assert not has_marker(recording.video, recording.gaze)


def test_has_marker_detects_markers_in_real_recordings(tmp_path):
    marked = read_single_recording(get_shared_path("data/pupil_player"))
    assert has_marker(marked.video, marked.gaze)
    clean = read_single_recording(get_shared_path("data/tobii_g3/train/table"))
    gaze = clean.gaze.select_range(0, 40)
    with Mp4Writer(tmp_path / "ring.mp4", (960, 540), 25) as writer:
        for frame, xy in zip(stream_frames(clean.video, range(40)), gaze.xy, strict=True):
            center = (xy * (960, 540)).astype(int).tolist()
            writer.write(DRAW_MARKER["ring"](cv2.resize(frame, (960, 540)), center))
    assert has_marker(tmp_path / "ring.mp4", gaze)


@pytest.mark.parametrize("x264_options", [{"g": "25"}, {"g": "100000", "sc_threshold": "0"}])
def test_has_marker_decodes_few_frames(tmp_path, monkeypatch, x264_options):
    write_panning_video(tmp_path / "a", seconds=100, size=(64, 48), **x264_options)
    video = tmp_path / "a/video.mp4"
    frame_count = len(probe(video))
    gaze = Gaze(np.full((frame_count, 2), 0.5), np.full(frame_count, GazeType.FIXATION))
    counts = record_pyav_calls(monkeypatch)
    assert not has_marker(video, gaze)
    assert 0 < len(counts["packets"]) < 200


def test_find_padding_frames_finds_all_runs_and_decodes_few_others(tmp_path, monkeypatch):
    expected = np.zeros(400, bool)
    expected[np.r_[0:15, 203:212, 390:400]] = True
    rng = np.random.default_rng(0)
    video = tmp_path / "video.mp4"
    with Mp4Writer(video, (128, 96), 25, g="25") as writer:
        for is_padding in expected:
            low, high = (128, 129) if is_padding else (0, 256)
            writer.write(rng.integers(low, high, (96, 128, 3), np.uint8))
    probe(video)
    counts = record_pyav_calls(monkeypatch)
    assert np.array_equal(find_padding_frames(video), expected)
    assert len(counts["packets"]) < 150
