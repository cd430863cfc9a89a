import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from glc.config import Config
from glc.datasets.transforms import get_evaluation_view
from glc.metrics import find_peaks, make_gaze_labels, resize_log_probabilities

POSITIONS = torch.arange(64) / 64


def compute_centroid(heatmap):
    return np.array([heatmap.sum(0) @ POSITIONS, heatmap.sum(1) @ POSITIONS])


@given(
    st.sampled_from([(64, 64), (56, 56), (16, 16), (24, 32)]), st.floats(-1, 2), st.floats(-1, 2)
)
def test_gaze_label_sums_to_one_and_peaks_at_clamped_gaze(grid, x, y):
    gaze = torch.tensor([x, y])
    label = make_gaze_labels(gaze, grid)
    assert label.sum() == pytest.approx(1, abs=1e-5)
    assert (find_peaks(label) - gaze.clamp(0, 1)).abs().max() <= 1 / min(grid) + 1e-6


def test_gaze_label_has_177_positive_cells_or_is_uniform_without_gaze():
    gaze = torch.tensor([[0.5, 0.5], [0.5, 0.5], [torch.nan, 0.5]])
    labels = make_gaze_labels(gaze, (64, 64), torch.tensor([True, False, True]))
    assert (labels[0] > 0.001).sum() == 177
    assert (labels[1:] == 1 / 4096).all()


@pytest.mark.parametrize("grid_size", [8, 16, 256])
def test_resize_preserves_centroid(grid_size):
    label = make_gaze_labels(torch.tensor([0.25, 0.625]), (grid_size, grid_size))
    resized = resize_log_probabilities(label.log(), (64, 64)).exp()
    assert compute_centroid(resized) == pytest.approx([0.25, 0.625], abs=1e-3)


@given(st.floats(0.2, 0.8), st.floats(0.2, 0.8), st.sampled_from([(640, 480), (1080, 1920)]))
def test_resize_maps_center_crop_to_full_frame(x, y, size):
    region = get_evaluation_view(Config(), size).frame_region
    label = make_gaze_labels(torch.tensor([x, y]), (64, 64))
    uncropped = resize_log_probabilities(label.log(), (64, 64), region).exp()
    position_in_crop = np.rint(np.float32([x, y]) * 64) / 64
    expected = np.array(size) / 2 + (position_in_crop - 0.5) * min(size)
    assert compute_centroid(uncropped) * size == pytest.approx(expected, abs=3)

    uniform = resize_log_probabilities(torch.zeros(1, 8, 8), (64, 64), region).exp()
    assert (uniform > 1e-9).float().mean() == pytest.approx(min(size) / max(size), abs=1 / 64)
