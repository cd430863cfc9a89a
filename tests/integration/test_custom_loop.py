"""`glc.build_dataset` in a user's own training loop."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import glc
from tests.engine.test_evaluators import write_single_keyframe_recording
from tests.helpers.common import make_tiny_config
from tests.helpers.videos import read_frame_index


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_data_loader_augments_each_epoch_from_torch_seed(recordings, options):
    dataset = glc.build_dataset(make_tiny_config(recordings), "train")
    subset = dataset.select_clips(range(3), training=True)

    def load_two_epochs(seed):
        torch.manual_seed(seed)
        loader = DataLoader(subset, 3, **options)
        return [batch.gaze.tolist() for _ in range(2) for batch in loader]

    first, second = load_two_epochs(0)
    assert all(a != b for a, b in zip(first, second, strict=True))
    assert load_two_epochs(0) == [first, second] != load_two_epochs(1)


def test_dataset_indexed_by_epoch_ignores_torch_seed(recordings):
    dataset = glc.build_dataset(make_tiny_config(recordings), "train")
    expected = dataset[3, 1]
    rng_state = torch.manual_seed(99).get_state()
    assert torch.equal(dataset[3, 1].frames, expected.frames)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_dataset_window_never_spans_gap_in_video(tmp_path):
    write_single_keyframe_recording(tmp_path / "train/r", np.r_[0:60, 70:140] * 40)  # 0.44 s gap
    overrides = ["DATA.TRAIN_JITTER_SCALES", "[64,64]", "DATA.TRAIN_CROP_SIZE", 64]
    overrides += ["DATA.RANDOM_FLIP", False, "DATA.SAMPLING_RATE", 8]
    dataset = glc.build_dataset(make_tiny_config(tmp_path, "unused", *overrides), "train")
    for epoch in range(12):
        for index in range(len(dataset)):
            frames = dataset[epoch, index].frames
            frame_indices = np.array([read_frame_index(frame.numpy()) for frame in frames])
            assert (frame_indices < 60).all() or (frame_indices >= 60).all()
