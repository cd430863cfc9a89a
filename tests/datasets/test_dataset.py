"""The samples of ClipDataset: their pixels and labels must agree."""

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import glc
from glc import metrics
from glc.datasets.clips import Clip, Gaze, Split
from glc.datasets.dataset import ClipDataset
from glc.structures import GazeType
from tests.helpers.common import make_tiny_config
from tests.helpers.videos import read_frame_index, write_indexed_video

CONFIGS = {
    framing: glc.load_config("egtea/glc.yaml", ["DATA.FRAMING", framing])
    for framing in ("center_crop", "whole")
}
positions = st.tuples(st.floats(0.03, 0.97), st.floats(0.03, 0.97))
sizes = st.sampled_from([(640, 480), (360, 640), (544, 540)])


class DotFrameSource:
    """Black frames with a white dot at the gaze position."""

    def read(self, clip, frame_indices):
        frames = [np.zeros((*clip.size[::-1], 3), np.uint8) for _ in frame_indices]
        for frame, xy in zip(frames, clip.gaze.xy[frame_indices], strict=True):
            cv2.circle(frame, (xy * clip.size).round().astype(int), 5, (255, 255, 255), -1)
        return frames


def make_dot_dataset(cfg, size, xy, gaze_type=GazeType.FIXATION):
    gaze = Gaze(np.array(xy, np.float32), np.full(len(xy), gaze_type, np.uint8))
    clip = Clip("c", "r", None, 0, 24, size, gaze)
    return ClipDataset(cfg, Split([clip]), DotFrameSource(), training=True)


@given(st.sampled_from([*CONFIGS]), sizes, positions, st.integers(0, 999))
def test_training_sample_keeps_the_gaze_target_in_view_and_at_its_label(framing, size, xy, epoch):
    sample = make_dot_dataset(CONFIGS[framing], size, [xy] * 70)[epoch, 0]
    dot_xy = sample.frames[0, :, :, 0].nonzero().float().mean(0).flip(0) + 0.5
    assert (dot_xy - 256 * sample.gaze[0]).abs().max() < 3
    peak_xy = metrics.find_peaks(metrics.make_gaze_labels(sample.gaze[0], (64, 64)))
    assert (dot_xy - 256 * peak_xy).abs().max() < 5


def test_sample_region_locates_the_training_view_in_the_evaluation_view():
    dataset = make_dot_dataset(CONFIGS["center_crop"], (640, 480), [(0.4, 0.6)] * 70)
    evaluation_sample = dataset.select_clips([0], training=False)[0]
    assert evaluation_sample.region.tolist() == [0, 0, 1, 1]
    for epoch in range(8):
        sample = dataset[epoch, 0]
        top_left, bottom_right = sample.region.view(2, 2)
        actual = top_left + (bottom_right - top_left) * sample.gaze
        torch.testing.assert_close(actual, evaluation_sample.gaze)


def test_training_crop_contains_as_many_gaze_points_as_possible():
    xy = [(0.02, 0.5)] * 20 + [(0.98, 0.5)] * 44  # 3 frames of the window, then 5
    dataset = make_dot_dataset(CONFIGS["center_crop"], (640, 480), xy)
    samples = [dataset[epoch, 0] for epoch in range(20)]
    for sample in samples:
        assert sample.frames.flatten(1).any(1).tolist() == [False] * 3 + [True] * 5
    assert {bool(sample.gaze[-1, 0] > 0.5) for sample in samples} == {False, True}  # the flip
    assert torch.equal(dataset[7, 0].frames, samples[7].frames)


@pytest.mark.parametrize(("blink_label", "labels_blinks"), [("uniform", False), ("gaussian", True)])
def test_sample_labels_measured_frames_and_optionally_blinks(blink_label, labels_blinks):
    cfg = glc.load_config("egtea/glc.yaml", ["DATA.BLINK_LABEL", blink_label])
    for gaze_type, expected in zip(GazeType, [False, True, True, True, labels_blinks], strict=True):
        sample = make_dot_dataset(cfg, (320, 256), [(0.5, 0.5)], gaze_type)[0]
        assert sample.labelled.tolist() == [expected] * 8


@pytest.mark.parametrize("lag", [0, 1])
def test_sample_labels_belong_to_its_frames_minus_the_lag(tmp_path, lag):
    times_ms = 2000 + 40 * np.arange(300)  # 12 s, with a nonzero start
    write_indexed_video(tmp_path / "train/r/v.mp4", times_ms)
    rows = [f"{time / 1000},{index / 1000},0.5" for index, time in enumerate(times_ms)]
    (tmp_path / "train/r/gaze.csv").write_text("\n".join(["time_s,x,y", *rows]))
    overrides = ["DATA.TRAIN_JITTER_SCALES", "[64,64]", "DATA.TRAIN_CROP_SIZE", 64]
    overrides += ["DATA.RANDOM_FLIP", False, "DATA.LABEL_LAG", lag]
    dataset = glc.build_dataset(make_tiny_config(tmp_path, "unused", *overrides), "train")
    assert [(clip.start, len(clip)) for clip in dataset.clips] == [(0, 125), (125, 125), (250, 50)]
    for epoch in range(5):
        for index in (1, 2):
            sample = dataset[epoch, index]
            expected = [read_frame_index(frame.numpy()) - lag for frame in sample.frames]
            assert (1000 * sample.gaze[:, 0]).round().tolist() == expected
