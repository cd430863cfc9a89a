import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter
from sklearn.metrics import roc_auc_score

from glc import metrics
from glc.errors import GlcError
from glc.metrics.gaze import GAZE_METRICS, SWEEPS, THRESHOLDS


def score_batch(log_probabilities, gaze, is_scored):
    sums = metrics.compute_clip_sums(log_probabilities, gaze, is_scored)
    return metrics.reduce_clip_sums(sums.numpy())


def make_predictions(seed, grid, batch_size, frame_count):
    """Return noisy log-probabilities (B, T, h, w) that peak near random gaze, and the gaze."""
    torch.manual_seed(seed)
    gaze = torch.rand(batch_size, frame_count, 2)
    peaks = metrics.make_gaze_labels(gaze + 0.05 * torch.randn_like(gaze), grid)
    heatmaps = peaks + torch.rand_like(peaks) ** 8 * peaks.amax() / 4
    return (heatmaps / heatmaps.sum((2, 3), keepdim=True)).log(), gaze


@given(st.integers(0, 10_000), st.sampled_from([(64, 64), (56, 56), (16, 16), (24, 32)]))
def test_frame_scores_match_reference_implementations(seed, grid):
    log_probabilities, gaze = make_predictions(seed, grid, 1, 1)
    height, width = grid
    x, y = gaze[0, 0].tolist()
    heatmap = log_probabilities[0, 0].exp().numpy()
    rows = metrics.compute_frame_scores(log_probabilities[0], gaze[0]).numpy()

    scaled = (heatmap - heatmap.min()) / (heatmap.max() - heatmap.min() + 1e-6)
    is_positive = metrics.make_gaze_labels(gaze[0, 0], grid).numpy() > 0.001 * 4096 / heatmap.size
    is_predicted = scaled > THRESHOLDS[:, None, None].astype(np.float32)
    hit_counts = (is_predicted & is_positive).sum((1, 2))
    precision, recall, _ = metrics.compute_precision_recall(rows[0])
    np.testing.assert_allclose(recall, hit_counts / is_positive.sum(), atol=1e-5)
    predicted_counts = np.maximum(is_predicted.sum((1, 2)), 1)
    np.testing.assert_allclose(precision, hit_counts / predicted_counts, atol=1e-5)

    scores = metrics.reduce_clip_sums(rows)
    at_gaze = heatmap[min(round(y * height), height - 1), min(round(x * width), width - 1)]
    assert scores["nss"] == pytest.approx((at_gaze - heatmap.mean()) / heatmap.std(), abs=1e-3)
    expected_auc = roc_auc_score([1] + [0] * heatmap.size, [at_gaze, *heatmap.flat])
    assert scores["auc_rank"] == pytest.approx(expected_auc, abs=1e-5)
    row, column = np.unravel_index(heatmap.argmax(), grid)
    expected_distance = np.hypot(column / width - x, row / height - y)
    assert scores["peak_distance"] == pytest.approx(expected_distance, abs=1e-5)

    impulse = np.zeros(grid)
    impulse[tuple(int((axis * scaled).sum() / scaled.sum()) for axis in np.indices(grid))] = 1
    blurred = gaussian_filter(impulse, (3.2 * height / 64, 3.2 * width / 64))
    blurred_at_gaze = blurred[round(y * (height - 1)), round(x * (width - 1))]
    assert scores["auc"] == pytest.approx((blurred <= blurred_at_gaze * (1 + 1e-9)).mean())


def test_score_batch_gives_chance_for_flat_heatmap():
    heatmap = torch.full((1, 1, 64, 64), -np.log(4096))
    scores = score_batch(heatmap, torch.full((1, 1, 2), 0.5), torch.tensor([[True]]))
    assert [scores[name] for name in ("f1", "auc_rank", "nss", "aae")] == [0, 0.5, 0, 0]


@pytest.mark.parametrize(
    ("value", "is_scored", "message"),
    [(torch.nan, True, "NaN or Inf"), (0.0, False, "no fixation frame")],
)
def test_score_batch_rejects_nan_and_empty_mask(value, is_scored, message):
    heatmap = torch.full((1, 1, 64, 64), value)
    with pytest.raises(GlcError, match=message):
        score_batch(heatmap, torch.full((1, 1, 2), 0.5), torch.tensor([[is_scored]]))


@pytest.mark.parametrize(("grid_size", "kernel_size"), [(64, 27), (16, 7), (8, 5)])
def test_paper_auc_of_complete_miss_counts_cells_outside_kernel(grid_size, kernel_size):
    """The kernel is cut at 4 sigma, and all cells outside it are tied with the gaze."""
    heatmap = metrics.make_gaze_labels(torch.full((1, 1, 2), 0.5), (grid_size, grid_size))
    scores = score_batch(heatmap.log(), torch.zeros(1, 1, 2), torch.tensor([[True]]))
    assert scores["auc"] == pytest.approx(1 - (kernel_size / grid_size) ** 2)


def test_f1_interval_resamples_groups():
    log_probabilities, gaze = make_predictions(0, (16, 16), 20, 3)
    is_scored = torch.ones(20, 3, dtype=torch.bool)
    sums = metrics.compute_clip_sums(log_probabilities, gaze, is_scored).numpy()
    assert metrics.reduce_clip_sums(sums, list("abcd") * 5)["f1_interval"] is None
    groups = list("abcdefghij") * 2
    scores = metrics.reduce_clip_sums(sums, groups, "full")
    assert scores["f1_interval"][0] < scores["f1"] < scores["f1_interval"][1]
    repeated = metrics.reduce_clip_sums(np.tile(sums, (9, 1)), groups * 9, "full")
    assert repeated["f1_interval"] == pytest.approx(scores["f1_interval"])

    shuffled = metrics.compute_clip_sums(log_probabilities.roll(1, 0), gaze, is_scored).numpy()
    _, interval = GAZE_METRICS["f1"].compute_difference(sums, shuffled, groups, "full")
    assert interval[0] > 0
    assert GAZE_METRICS["f1"].compute_difference(sums, sums, groups) == (0, [0, 0])


def test_sweeps_match_published_thresholds():
    np.testing.assert_allclose(THRESHOLDS[SWEEPS["paper"]], np.linspace(0, 0.02, 11))
    np.testing.assert_allclose(THRESHOLDS[SWEEPS["forecast"]], np.linspace(0.01, 0.07, 31))
    expected = [*np.linspace(0, 0.02, 11), *np.linspace(0.04, 1, 49)]
    np.testing.assert_allclose(THRESHOLDS[SWEEPS["full"]], expected)
