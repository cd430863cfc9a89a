"""GazeStream and predict_live."""

import gc
import sys
import threading

import numpy as np
import pytest

import glc
from glc.inference.stream import CapturedFrame, CaptureThread, predict_live
from tests.helpers.models import (
    FRAMES_BEFORE_GAP,
    BrightSpotModel,
    FadingAverageModel,
    is_after_gap,
    make_frames_with_gap,
    make_indexed_frames,
    make_moving_spot_frames,
    make_noise_frames,
)


def test_stream_samples_past_frames_by_time():
    model = BrightSpotModel("DATA.SAMPLING_RATE", 4)  # a stride of 5 frames at 24 fps
    stream = glc.GazeStream(model, fps=48)
    for frame in make_indexed_frames(100):
        stream(frame)
    actual = [window[:, 0, 0, 0].tolist() for window in model.input_windows]
    assert actual == [[max(index - age, 0) for age in (30, 20, 10, 0)] for index in range(100)]
    assert len(stream._buffer) <= 32


def test_stream_add_does_not_run_the_model():
    times = np.cumsum(np.tile([0.02, 0.05], 10))
    frames, positions = make_moving_spot_frames(times)
    stream = glc.GazeStream(BrightSpotModel())
    for frame, time in zip(frames, times, strict=True):
        stream.add(frame, time)
    estimate = stream.estimate()
    assert estimate.point == pytest.approx(positions[-1], abs=0.4)
    assert estimate.time == times[-1]
    assert len(stream.model.input_windows) == 1


def test_stream_rejects_invalid_calls():
    [frame] = make_indexed_frames(1)
    stream = glc.GazeStream(BrightSpotModel())
    stream.add(frame, 1.0)
    with pytest.raises(glc.GlcError, match=r"later than the last frame's, but is 1\.0"):
        stream(frame, 1.0)
    with pytest.raises(glc.GlcError, match="fps=30"):
        stream(frame)
    stream.reset()
    with pytest.raises(glc.GlcError, match="no frames"):
        stream.estimate()


def test_stream_discards_frames_before_a_gap():
    frames, times = make_frames_with_gap()
    times[FRAMES_BEFORE_GAP:] -= 177.8  # the gap is now shorter than a window
    model = BrightSpotModel("DATA.SAMPLING_RATE", 8)
    stream = glc.GazeStream(model)
    for frame, time in zip(frames, times, strict=True):
        stream(frame, time)
    assert not is_after_gap(model)[:FRAMES_BEFORE_GAP].any()
    assert is_after_gap(model)[FRAMES_BEFORE_GAP:].all()


@pytest.mark.slow
def test_stream_memory_is_constant_over_100_000_frames():
    stream = glc.GazeStream(FadingAverageModel(), fps=30)
    [frame] = make_noise_frames(1)
    block_counts = []
    for index in range(100_001):
        stream.add(frame)
        if index % 50 == 0:
            stream.estimate()
        if index in (10_000, 100_000):
            gc.collect()
            block_counts.append(sys.getallocatedblocks())
    assert block_counts[1] - block_counts[0] < 500  # leaking one object per estimate adds 1,800


@pytest.mark.parametrize("burst_size", [1, 4, 1000])
def test_predict_live_estimates_newest_frame_and_converts_few_others(monkeypatch, burst_size):
    """The source delivers a burst of frames between estimates."""
    frames = make_noise_frames(1 + 3 * burst_size)
    converted_indices = []
    estimated = threading.Semaphore(0)
    delivered = threading.Semaphore(0)

    def convert_frame(index):
        converted_indices.append(index)
        return frames[index]

    def capture_frames(_):
        for index in range(len(frames)):
            yield index / 24, lambda index=index: convert_frame(index)
            if index % burst_size == 0:
                delivered.release()
                estimated.acquire()

    monkeypatch.setattr("glc.video.capture_frames", capture_frames)
    model = FadingAverageModel()
    predictions = []
    for prediction in predict_live(glc.GazeStream(model), "camera"):
        predictions.append(prediction)
        assert delivered.acquire(timeout=60)
        estimated.release()
        if prediction.frame_index < 3 * burst_size:
            assert delivered.acquire(timeout=60)
            delivered.release()

    frame_indices = [prediction.frame_index for prediction in predictions]
    assert frame_indices == [0, burst_size, 2 * burst_size, 3 * burst_size]
    assert len(converted_indices) <= 1 + 3 * min(burst_size, 16)
    if burst_size < 1000:
        assert model.encoded_count == 1 + 4  # including the warm-up frame
    if burst_size == 1:
        actual = np.array([prediction.estimate.point for prediction in predictions])
        assert actual == pytest.approx(glc.predict(model, frames, fps=24).points, abs=0.01)


def test_predict_live_reports_unreadable_source(tmp_path):
    with pytest.raises(glc.GlcError, match=r"absent\.mp4"):
        list(predict_live(glc.GazeStream(BrightSpotModel()), str(tmp_path / "absent.mp4")))


def test_predict_live_encodes_two_waiting_frames_together(monkeypatch):
    frames = make_noise_frames(9)
    queued = [
        CapturedFrame(index, index / 24, lambda index=index: frames[index], 0.0)
        for index in range(len(frames))
    ]
    batches = iter([queued[:1], queued[1:3], queued[3:5], queued[5:9], []])
    monkeypatch.setattr(CaptureThread, "run", lambda _: None)
    monkeypatch.setattr(CaptureThread, "get_frames", lambda _: next(batches))
    model = FadingAverageModel()
    predictions = list(predict_live(glc.GazeStream(model), "camera"))
    assert [prediction.frame_index for prediction in predictions] == [0, 1, 2, 3, 4, 8]
    expected = glc.predict(model, frames, fps=24, heatmaps=True).heatmaps
    for prediction in predictions[:5]:
        assert prediction.estimate.heatmap == pytest.approx(
            expected[prediction.frame_index], abs=1e-6
        )
