"""Models with a frame encoder: each frame is encoded once, in videos, streams and evaluation."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import glc
from glc.inference.predictor import VideoInput
from tests.helpers.models import (
    FadingAverageModel,
    compute_distance,
    compute_heatmaps,
    make_noise_frames,
)

MODEL = FadingAverageModel()
WINDOW_STRIDE_FRAMES = 5  # of MODEL, at 24 fps


def test_predict_encodes_each_frame_once_for_causal_model():
    model = FadingAverageModel()
    frames = make_noise_frames(50)
    actual = compute_heatmaps(model, frames)
    assert model.encoded_count == 50

    windows = frames[(np.arange(50)[:, None] - [15, 10, 5, 0]).clip(0)]
    with torch.no_grad():
        expected = model(torch.from_numpy(windows).movedim(-1, 1))[:, -1].exp().numpy()
    assert compute_distance(actual, expected) < 1e-5


def test_predict_encodes_each_frame_once_for_noncausal_model():
    class ForwardOnlyModel(glc.GazeModel):
        def forward(self, video):
            return model(video)

    model = FadingAverageModel()
    model.causal = False
    frames = make_noise_frames(50)
    actual = compute_heatmaps(model, frames)
    assert model.encoded_count == 50

    reference = ForwardOnlyModel()
    reference.cfg = model.cfg
    assert compute_distance(actual, compute_heatmaps(reference, frames)) < 1e-5
    assert model.encoded_count > 100


def test_dense_evaluation_encodes_each_frame_once(recordings):
    model = FadingAverageModel("DATA.PATH_PREFIX", recordings, "TEST.PROTOCOL", "dense")
    glc.evaluate(model)
    assert model.encoded_count == 5 * 36


@given(st.integers(1, 40 - WINDOW_STRIDE_FRAMES), st.integers(1, 5))
def test_predict_is_causal_for_any_subsampling(first_changed, every):
    frames = make_noise_frames(40)
    changed_frames = frames.copy()
    changed_frames[first_changed:] = make_noise_frames(40, seed=1)[first_changed:]
    original = compute_heatmaps(MODEL, frames, every=every)
    changed = compute_heatmaps(MODEL, changed_frames, every=every)

    # Skipped frames repeat the previous heatmap, so the change appears at the next sampled frame.
    is_sampled = np.diff(original, axis=0, prepend=0).any((1, 2))
    first_affected = first_changed + is_sampled[first_changed:].argmax()
    assert first_affected - first_changed < (1 if every == 1 else WINDOW_STRIDE_FRAMES)
    assert (original[:first_affected] == changed[:first_affected]).all()
    assert compute_distance(original[first_affected], changed[first_affected]) > 0.01


@given(
    st.sampled_from([10, 24, 30000 / 1001, 48, 60]),
    st.lists(st.sampled_from([1, 1, 1, 1, 1, 1, 2, 0.9, 500]), min_size=30, max_size=30),
)
def test_stream_equals_predict_at_variable_frame_rate(fps, periods):
    frames = make_noise_frames(40)
    times = np.cumsum([1] * 10 + periods) / fps
    model = FadingAverageModel()
    stream = glc.GazeStream(model)
    actual = [stream(frame, time).heatmap for frame, time in zip(frames, times, strict=True)]
    assert model.encoded_count == 40

    video_input = VideoInput(lambda indices: frames[indices], times, (32, 32))
    expected = [estimate.heatmap for estimate in video_input.estimate_gaze(model)]
    assert compute_distance(np.array(actual), np.array(expected)) < 1e-5


@pytest.mark.parametrize("fps", [12, 24, 30, 36, 60])  # at 12 and 36, times fall between frames
def test_stream_equals_predict_at_constant_frame_rate(fps):
    frames = make_noise_frames(90)
    stream = glc.GazeStream(MODEL, fps)
    actual = np.array([stream(frame).point for frame in frames])
    assert actual == pytest.approx(glc.predict(MODEL, frames, fps=fps).points, abs=0.01)


@pytest.mark.parametrize("interval", [2, 3, 7, 20])
def test_stream_encodes_one_frame_per_hurried_estimate(interval):
    frames = make_noise_frames(60)
    hurried_stream = glc.GazeStream(FadingAverageModel(), fps=24)
    exact_stream = glc.GazeStream(FadingAverageModel(), fps=24)
    expected = compute_heatmaps(MODEL, frames)
    for index, frame in enumerate(frames):
        hurried_stream.add(frame)
        exact_stream.add(frame)
        if index % interval == 0:
            hurried_stream.estimate(hurry=True)
            assert hurried_stream.model.encoded_count == index // interval + 1
            assert compute_distance(exact_stream.estimate().heatmap, expected[index]) < 1e-5


def test_stream_encodes_only_the_window_for_first_estimate():
    frames = make_noise_frames(60)
    stream = glc.GazeStream(FadingAverageModel(), fps=24)
    for frame in frames:
        stream.add(frame)
    assert compute_distance(stream.estimate().heatmap, compute_heatmaps(MODEL, frames)[-1]) < 1e-5
    assert stream.model.encoded_count == 4
