"""Selecting windows by timestamp."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from glc.config import Config
from glc.datasets.sampling import NO_FRAME, WindowSampler, get_frame_interval, get_window_offsets

PAPER_CONFIG = Config()
PAPER_INTERVAL_S = 9 / 24
SIZE = (640, 480)
common_rates = st.sampled_from([5, 10, 15, 24, 25, 30000 / 1001, 30, 36, 50, 60, 120, 200])
extreme_rates = st.sampled_from([0.2, 1, 4, 10, 24, 30, 60, 240])


def make_config(frame_count=8, sampling_rate=8, fps=24, forecast=0):
    cfg = Config()
    cfg.DATA.NUM_FRAMES = frame_count
    cfg.DATA.SAMPLING_RATE = sampling_rate
    cfg.DATA.TARGET_FPS = fps
    cfg.DATA.FORECAST = forecast
    return cfg


def plan_frames(times, every=1):
    """Return the (windows, 8) frames that predict a video at the paper's settings."""
    sampler = WindowSampler(PAPER_CONFIG, times, SIZE)
    return np.array([window.frames for window, _ in sampler.plan_windows(every)])


def test_window_offsets_match_the_paper_and_scale_with_fps():
    assert get_window_offsets(PAPER_CONFIG, 24).tolist() == [0, 9, 18, 27, 36, 45, 54, 63]
    assert get_window_offsets(PAPER_CONFIG, 48)[-1] == 126


def test_get_window_from_pads_with_the_last_frame():
    sampler = WindowSampler(PAPER_CONFIG, np.arange(30) / 24, SIZE)
    assert sampler.get_window_from(0).frames.tolist() == [0, 9, 18, 27, 29, 29, 29, 29]


@given(
    st.integers(1, 9),
    st.integers(1, 9),
    common_rates,
    st.integers(1, 400),
    st.sampled_from([3, 12]),
)
def test_sampler_uses_fixed_offsets_at_a_constant_rate(
    frame_count, sampling_rate, fps, video_length, decimals
):
    times = (3 + np.arange(video_length) / fps).round(decimals)
    sampler = WindowSampler(make_config(frame_count, sampling_rate), times, SIZE, fps)
    stride = (frame_count * sampling_rate - 1) / max(frame_count - 1, 1) * fps / 24
    offsets = np.array([round(index * stride) for index in range(frame_count)])  # half to even
    assert sampler.get_start_frames().tolist() == [*range(max(video_length - offsets[-1], 1))]
    for start in (0, sampler.get_start_frames()[-1], video_length - 1):
        window = sampler.get_window_from(start)
        assert window.frames.tolist() == np.minimum(start + offsets, video_length - 1).tolist()
        assert window.labels.tolist() == window.frames.tolist()


@given(
    common_rates,
    st.lists(st.tuples(st.integers(8, 150), st.floats(0.8, 200)), min_size=2, max_size=4),
    st.integers(1, 8),
    st.sampled_from([0, 5, 64]),
    st.sampled_from([1, 3, 99]),
    st.data(),
)
def test_sampler_windows_never_span_a_gap(fps, segments, frame_count, forecast, every, data):
    periods = np.concatenate([[gap_s, *[1 / fps] * (length - 1)] for length, gap_s in segments])
    frame_segments = np.repeat(np.arange(len(segments)), [length for length, _ in segments])
    times = np.cumsum(periods)
    cfg = make_config(frame_count, forecast=forecast)
    sampler = WindowSampler(cfg, times, SIZE, len(times) / times[-1])
    frame = data.draw(st.integers(0, len(times) - 1))
    start = data.draw(st.integers(0, len(times) - 1))
    containing = sampler.get_window_containing(frame, start)
    assert frame in containing.frames
    assert sampler.get_window_until(frame).frames.max() == frame

    windows = [containing, sampler.get_window_until(frame), *sampler.get_test_windows()]
    windows += map(sampler.get_window_from, sampler.get_start_frames()[::7])
    for causal in (False, True):
        plan = list(sampler.plan_windows(every, causal))
        predicted = np.concatenate([window.frames[positions] for window, positions in plan])
        assert sorted(predicted) == sampler.subsample(every).tolist()
        windows += [window for window, _ in plan]
    for window in windows:
        assert len(window.frames) == frame_count
        used_frames = [*window.frames, *window.labels[window.labels != NO_FRAME]]
        assert len(set(frame_segments[used_frames])) == 1


@given(common_rates, st.integers(0, 99))
def test_sampler_keeps_the_window_duration_when_frames_are_dropped(fps, seed):
    indices = np.arange(6 * fps)
    is_kept = (indices % 3 > 0) | (np.random.default_rng(seed).random(len(indices)) < 0.5)
    times = np.flatnonzero(is_kept) / fps
    sampler = WindowSampler(PAPER_CONFIG, times, SIZE, fps)
    for start in sampler.get_start_frames()[::5]:
        elapsed = times[sampler.get_window_from(start).frames] - times[start]
        assert np.abs(elapsed - np.arange(8) * PAPER_INTERVAL_S).max() <= 2 / fps


def test_get_window_until_pads_with_the_first_frame_after_a_gap():
    sampler = WindowSampler(PAPER_CONFIG, np.r_[0:100, 200:300] / 24, SIZE)
    assert sampler.get_window_until(99).frames.tolist() == [*range(36, 100, 9)]
    assert sampler.get_window_until(120).frames.tolist() == [100] * 5 + [102, 111, 120]
    causal = [window.frames.tolist() for window, _ in sampler.plan_windows(causal=True)]
    assert causal == [sampler.get_window_until(frame).frames.tolist() for frame in range(200)]


def test_forecast_windows_follow_the_published_protocol():
    sampler = WindowSampler(make_config(fps=30, forecast=64), np.arange(150) / 30, SIZE, 30)
    assert sampler.get_start_frames().tolist() == [*range(23)]
    assert sampler.get_window_from(5).labels.tolist() == [5 + 64 + 9 * k for k in range(8)]
    (test_window,) = sampler.get_test_windows()
    assert test_window.frames.tolist() == [*range(22, 86, 9)]
    assert test_window.labels.tolist() == [*range(86, 150, 9)]
    assert sampler.get_window_from(23).labels.tolist() == [*range(87, 150, 9), NO_FRAME]


def test_plan_windows_covers_72_frames_with_9_interleaved_windows():
    expected = [[*range(start, start + 64, 9)] for start in [*range(9), *range(72, 81)]]
    assert plan_frames(np.arange(144) / 24).tolist() == expected


@pytest.mark.parametrize("fps", [8, 15, 24, 25, 30000 / 1001, 30.67, 60, 240])
@pytest.mark.parametrize("jitter", [0, 0.2])
def test_plan_windows_uses_one_window_per_8_frames_at_a_constant_rate(fps, jitter):
    times = (np.arange(2000) + np.random.default_rng(0).uniform(0, jitter, 2000)) / fps
    frames = plan_frames(times)
    stride = round(PAPER_INTERVAL_S * fps)
    assert len(frames) <= 2000 / 8 + stride  # the end adds at most one window for each phase
    assert np.abs(np.diff(times[frames]) - PAPER_INTERVAL_S).max() <= 0.7 / fps


def test_plan_windows_pads_a_short_video_with_its_last_frame():
    expected = [np.minimum(np.arange(start, start + 64, 9), 19).tolist() for start in range(9)]
    assert plan_frames(np.arange(20) / 24).tolist() == expected


@given(
    st.lists(st.tuples(extreme_rates, st.integers(1, 200)), min_size=1, max_size=4),
    st.integers(1, 8),
)
def test_plan_windows_predicts_each_frame_once_at_a_variable_rate(sections, frame_count):
    cfg = make_config(frame_count)
    times = 7 + np.cumsum(np.concatenate([np.full(length, 1 / fps) for fps, length in sections]))
    sampler = WindowSampler(cfg, times, SIZE)
    plan = [(window.frames, positions) for window, positions in sampler.plan_windows()]
    predicted = np.concatenate([frames[positions] for frames, positions in plan])
    assert sorted(predicted) == [*range(len(times))]

    expected_interval = get_frame_interval(cfg)
    tolerance = max(0.2 * expected_interval, np.diff(times).max(initial=0)) + 1e-6
    for frames, positions in plan:
        assert len(frames) == frame_count
        assert len(positions) > 0
        intervals = np.diff(times[frames])[frames[1:] < sampler.get_segment(frames[0])[-1]]
        assert (np.abs(intervals - expected_interval) <= tolerance).all()


@pytest.mark.parametrize(
    ("fps", "every", "stride"), [(24, 3, 3), (30, 4, 3), (60, 2, 11), (24, 99, 1)]
)
def test_plan_windows_subsampling_saves_windows_and_keeps_the_interval(fps, every, stride):
    times = np.arange(60 * fps) / fps
    frames = plan_frames(times, every)
    assert len(frames) == 20 * stride
    assert np.abs(np.diff(times[frames]) - PAPER_INTERVAL_S).max() <= 1 / fps
