import os
import shutil
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import glc
from glc.baselines import flow
from glc.baselines.flow import FlowDataset, compute_optical_flow
from glc.datasets.clips import Clip, Gaze, Split
from glc.datasets.sampling import Window
from glc.datasets.transforms import View
from tests.helpers.common import make_tiny_config

# In pixels of the 128 x 96 frame, per frame.
VELOCITY_X = 1.0
VELOCITY_Y = -0.5
TEXTURE = cv2.resize(
    np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8),
    (384, 288),
    interpolation=cv2.INTER_CUBIC,
)


class PanningFrameSource:
    """Frames of a texture that moves at a known velocity."""

    def read(self, clip, indices):
        frames = []
        for index in indices:
            matrix = np.array([[1, 0, VELOCITY_X * index - 99], [0, 1, VELOCITY_Y * index - 99]])
            frames.append(cv2.warpAffine(TEXTURE, matrix, (128, 96)))
        return frames


@pytest.fixture(scope="module")
def panning_dataset(tmp_path_factory):
    video = tmp_path_factory.mktemp("panning") / "video.mp4"
    video.touch()
    clip = Clip("panning", "panning", video, 0, 24, (128, 96), Gaze.untracked(10))
    cfg = glc.load_config("demo.yaml")
    return FlowDataset(cfg, Split([clip]), PanningFrameSource(), training=True)


@given(st.integers(64, 96), st.integers(64, 128), st.floats(0, 1), st.booleans(), st.integers(0, 2))
def test_cached_and_computed_flow_match_true_motion(
    panning_dataset, height, width, crop_position, flip, start
):
    left = int(crop_position * (width - 64))
    top = int(crop_position * (height - 64))
    view = View((width, height), left, top, 64, flip)
    frames = start + np.array([0, 2, 5, 7])
    sample = panning_dataset.sample(0, Window(frames, frames, view, panning_dataset.clips[0]))
    velocity = [VELOCITY_X * width / 128 * (-1 if flip else 1), VELOCITY_Y * height / 96]
    for actual in (sample.extras.float(), compute_optical_flow(sample.video[None])[0]):
        median = actual.flatten(2).median(2).values
        assert median.numpy() == pytest.approx(np.outer(velocity, [2, 2, 3, 2]), abs=0.15)


def test_optical_flow_is_aligned_with_later_frame():
    frames = np.stack([TEXTURE[:64, :64]] * 2)
    frames[0, 20:44, 10:34] = TEXTURE[99:123, 99:123]
    frames[1, 20:44, 14:38] = TEXTURE[99:123, 99:123]
    flow_x = compute_optical_flow(torch.from_numpy(frames).movedim(-1, 0)[None])[0, 0, 1]
    centroid = (flow_x > 2).nonzero().float().mean(0)
    assert centroid.tolist() == pytest.approx([31.5, 25.5], abs=1.9)


def test_optical_flow_is_equal_for_uint8_and_float(panning_dataset):
    video = panning_dataset[0].video[None]
    assert torch.equal(compute_optical_flow(video), compute_optical_flow(video / 255))


def test_optical_flow_of_single_frame_is_zero(panning_dataset):
    video = panning_dataset[0].video[None, :, :1]
    assert torch.equal(compute_optical_flow(video), torch.zeros(1, 2, 1, 64, 64))


def test_flow_dataset_caches_until_video_changes(recordings, tmp_path, monkeypatch):
    name = "train/synthetic_train_000"
    shutil.copytree(recordings / name, tmp_path / name)
    rgb_dataset = glc.build_dataset(make_tiny_config(tmp_path), "train")
    dataset = FlowDataset(rgb_dataset.cfg, rgb_dataset.split, rgb_dataset.source, training=True)
    compute_flow = Mock(wraps=flow._compute_quantized_flow)
    monkeypatch.setattr(flow, "_compute_quantized_flow", compute_flow)

    sample = dataset[0, 0]
    pair_count = compute_flow.call_count
    assert pair_count > 0
    assert sample.extras.shape == (2, 4, 32, 32)
    assert torch.equal(sample.frames, rgb_dataset[0, 0].frames)

    assert all(dataset[epoch, 0].extras.any() for epoch in range(1, 9))
    assert torch.equal(dataset[0, 0].extras, sample.extras)
    assert compute_flow.call_count == pair_count

    os.utime(tmp_path / name / "video.mp4", (0, 0))
    assert torch.equal(dataset[0, 0].extras, sample.extras)
    assert compute_flow.call_count == 2 * pair_count
