"""Estimation of the time offset between gaze and video from optical flow."""

import numpy as np
import pytest

import glc
from glc.datasets.readers.gaze_samples import GazeSamples
from glc.datasets.readers.recordings import check_no_marker
from glc.datasets.time_offset import FlowAccumulator, estimate_offset, select_smooth_pursuit_frames
from glc.video import probe, stream_frames
from tests.helpers.common import get_shared_path
from tests.helpers.videos import write_panning_video

TOBII_RECORDINGS = ["train/bottle", "train/table", "train/ward", "test/two_bottles"]


def compute_flow(video, frame_times=None):
    timeline = probe(video)
    flow = FlowAccumulator(timeline.size)
    frame_times = timeline.times if frame_times is None else frame_times
    for time, frame in zip(frame_times, stream_frames(video), strict=True):
        flow.add_frame(time, frame)
    return flow


def make_samples(rows, delay_s=0.0):
    return GazeSamples(rows[:, 0] + delay_s, rows[:, 1:])


@pytest.mark.parametrize("rate", [10, 30, 50, 200])
def test_estimate_offset_recovers_a_delay_at_any_gaze_rate(tmp_path, rate):
    rows = write_panning_video(tmp_path / "a", seed=rate, seconds=12, rate=rate)
    flow = compute_flow(tmp_path / "a/video.mp4")
    for delay_s in [0, 3, *np.random.default_rng(rate).uniform(-4.5, 4.5, 3)]:
        offset = estimate_offset(flow, make_samples(rows, delay_s))
        assert offset.is_confident
        assert not offset.is_flipped
        assert abs(offset.seconds + delay_s) <= 0.04


def test_estimate_offset_is_none_for_a_still_head_or_unrelated_gaze(tmp_path):
    rows = {}
    for seed, (name, head_motion) in enumerate({"still": 0, "a": 1, "b": 1, "c": 1}.items()):
        rows[name] = write_panning_video(tmp_path / name, seed, motion_scale=head_motion)
    for video_name in rows:
        flow = compute_flow(tmp_path / video_name / "video.mp4")
        for gaze_name in rows:
            if gaze_name != video_name or gaze_name == "still":
                assert estimate_offset(flow, make_samples(rows[gaze_name])) is None


def test_select_high_motion_frames_finds_the_minute_with_motion():
    times = np.arange(60 * 600) / 60
    motion = np.where((times >= 300) & (times < 360), 0.1 * np.sin(2 * times), 0)
    xy = 0.5 + motion[:, None] + np.random.default_rng(0).normal(0, 1, (len(times), 2)) * 0.002
    frame_indices = select_smooth_pursuit_frames(GazeSamples(times, xy), times, (640, 480))
    assert frame_indices.tolist() == list(range(300 * 60, 360 * 60, 2))


@pytest.mark.slow
def test_estimate_offset_recovers_delays_in_real_recordings_within_a_frame():
    recordings = []
    for name in TOBII_RECORDINGS:
        recordings += glc.read_recordings(get_shared_path(f"data/tobii_g3/{name}"))
    for recording in recordings:
        check_no_marker(recording)
        flow = compute_flow(recording.video, recording.times)
        samples = recording.samples
        baseline = estimate_offset(flow, samples)
        assert abs(baseline.seconds) <= 0.12
        assert not baseline.is_flipped
        for delay_s in (-0.5, -0.13, 0.27, 0.5, 3):
            offset = estimate_offset(flow, samples._replace(times=samples.times + delay_s))
            assert offset.is_confident
            assert abs(offset.seconds + delay_s - baseline.seconds) <= 0.04
        for other in recordings:
            if other is not recording:
                assert estimate_offset(flow, other.samples) is None
