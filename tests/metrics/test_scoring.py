import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import mannwhitneyu, pearsonr

import glc
from glc.metrics import compute_frame_scores, make_gaze_labels, reduce_clip_sums
from glc.metrics.heatmaps import locate_peaks
from glc.metrics.negatives import ShuffledNegatives

EPSILON = 2.2204e-16
GRIDS = st.sampled_from([(64, 64), (56, 56), (24, 32), (8, 8), (2, 3)])
SEEDS = st.integers(0, 10_000)
HEATMAPS = np.random.default_rng(0).random((3, 8, 8))
GAZE = np.array([[0.2, 0.3], [1, 0], [0.5, 0.9]])


def make_label(point, grid):
    """Return the truncated Gaussian of the paper, in float64."""
    profiles = []
    for position, size in zip(point[::-1], grid, strict=True):
        distance = np.abs(np.arange(size) - np.round(position * size))
        is_inside = distance <= max(round(9 * size / 64), 1)
        profiles.append(np.exp(-0.5 * (distance / (3.2 * size / 64)) ** 2) * is_inside)
    return np.outer(*profiles) / np.outer(*profiles).sum()


def sample_heatmap(heatmap, points):
    size = np.array(heatmap.shape[::-1])
    x, y = np.minimum(np.round(points * size), size - 1).astype(int).T
    return heatmap[y, x]


@given(SEEDS, GRIDS, st.sampled_from(["noise", "sparse", "near_label"]))
def test_saliency_metrics_match_reference_formulas(seed, grid, kind):
    rng = np.random.default_rng(seed)
    point = rng.uniform(-0.1, 1.1, 2).clip(0, 1).astype(np.float32)
    label = make_label(point, grid)
    heatmap = {
        "noise": rng.random(grid),
        "sparse": np.maximum(rng.random(grid) - 0.9, 0) + make_label(rng.random(2), grid),
        "near_label": make_label((point + rng.normal(0, 0.03, 2)).clip(0, 1), grid) + 1e-6,
    }[kind]
    predicted = heatmap / heatmap.sum()
    expected = {
        "cc": pearsonr(predicted.ravel(), label.ravel()).statistic,
        "sim": np.minimum(predicted, label).sum(),
        "kl": (label * np.log(EPSILON + label / (predicted + EPSILON))).sum(),
    }
    scores = glc.compute_metrics(heatmap[None] * 10.0 ** rng.integers(-50, 50), point[None])
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-5)


@given(SEEDS, GRIDS)
def test_shuffled_auc_matches_mann_whitney_statistic(seed, grid):
    rng = np.random.default_rng(seed)
    gaze = [rng.random((count, 2), np.float32) for count in (3, 4, 20, 0, 9, 5)]
    negatives = ShuffledNegatives(gaze, list("aabbca"), list("xxxxxy"), grid)
    heatmaps = rng.integers(1, 5, (3, *grid)).astype(float)  # with many ties
    heatmaps /= heatmaps.sum((1, 2), keepdims=True)
    other_gaze = np.concatenate(gaze[2:5])
    expected = [
        mannwhitneyu(sample_heatmap(heatmap, point[None]), sample_heatmap(heatmap, other_gaze))[0]
        for heatmap, point in zip(heatmaps, gaze[0], strict=True)
    ]

    def score_clip(clip_index):
        counts = negatives.count_negatives(clip_index).expand(3, -1)
        rows = compute_frame_scores(torch.tensor(heatmaps).log(), torch.tensor(gaze[0]), counts)
        return reduce_clip_sums(rows.numpy())["auc_shuffled"]

    assert score_clip(0) == pytest.approx(np.mean(expected) / len(other_gaze), abs=1e-5)
    assert score_clip(5) is None  # the only recording of its source


def test_locate_peaks_recovers_gaussian_means_and_centers_flat_heatmap():
    y, x = np.mgrid[:12, :16]
    heatmaps = [np.exp(-((x - 4.3) ** 2 + (y - 7.6) ** 2) / 8), np.ones(x.shape), 1 / (1 + x + y)]
    expected = [[4.3 / 16, 7.6 / 12], [0.5, 0.5], [0, 0]]
    np.testing.assert_allclose(locate_peaks(np.stack(heatmaps)), expected, atol=1e-6)


def test_compute_metrics_skips_nan_gaze_and_accepts_tensors(monkeypatch):
    expected = glc.compute_metrics(HEATMAPS, GAZE)
    assert expected["frames"] == 3
    assert not {"auc_shuffled", "error_degrees", "clips", "f1_interval"} & expected.keys()
    monkeypatch.setattr("glc.metrics.scoring.CHUNK_CELL_COUNT", 128)
    heatmaps = torch.tensor(np.insert(HEATMAPS, 1, np.nan, 0), requires_grad=True)
    gaze = torch.tensor(np.insert(GAZE, 1, [np.nan, 0.5], 0))
    assert glc.compute_metrics(heatmaps, gaze) == pytest.approx(expected, abs=1e-6)


def test_compute_metrics_treats_zero_heatmap_as_uniform():
    scores = glc.compute_metrics(np.zeros((3, 8, 8), np.uint8), GAZE)
    actual = [scores[name] for name in ("cc", "nss", "auc_rank", "log2_likelihood")]
    assert actual == pytest.approx([0, 0, 0.5, -6])


@pytest.mark.parametrize(
    ("heatmaps", "gaze", "message"),
    [
        (HEATMAPS, GAZE * 640, "Divide pixels"),
        (HEATMAPS, GAZE - 0.1, r"must be in \[0, 1\]"),
        (HEATMAPS, GAZE * np.nan, "none without NaN"),
        (np.log(HEATMAPS), GAZE, "non-negative"),
        (HEATMAPS * np.inf, GAZE, "NaN or Inf"),
        (HEATMAPS[0], GAZE, r"\(8, 8\) and \(3, 2\)"),
        (HEATMAPS, GAZE[:2], "must have shapes"),
        ([HEATMAPS[0], HEATMAPS[1, :4]], GAZE[:2], "cannot be converted"),
        ("maps.npy", GAZE, "real numbers"),
    ],
)
def test_compute_metrics_rejects_invalid_input(heatmaps, gaze, message):
    with pytest.raises(glc.GlcError, match=message):
        glc.compute_metrics(heatmaps, gaze)


def test_plugin_metric_may_edit_its_arguments():
    expected = glc.compute_metrics(HEATMAPS, GAZE)

    @glc.register_metric("Destructive")
    def edit_arguments(log_probabilities, labels, gaze):
        log_probabilities.zero_()
        labels.zero_()
        return gaze.zero_()[:, 0].numpy()

    @glc.register_metric("overlap")
    def compute_overlap(log_probabilities, labels, gaze):
        assert torch.equal(labels, make_gaze_labels(gaze, (8, 8)))
        return torch.minimum(log_probabilities.exp(), labels).sum((1, 2))

    expected |= {"destructive": 0, "overlap": expected["sim"]}
    assert glc.compute_metrics(HEATMAPS, GAZE) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (torch.tensor(1.0), r"shape \(\) for 3 frames"),
        (torch.ones(3, 1), r"shape \(3, 1\)"),
        (None, "NoneType"),
        (torch.tensor([0, torch.nan, 0]), "NaN or Inf"),
    ],
)
def test_plugin_metric_with_invalid_output_is_rejected(output, message):
    glc.register_metric("broken")(lambda *arguments: output)
    with pytest.raises(glc.GlcError, match=f"'broken' returned {message}"):
        glc.compute_metrics(HEATMAPS, GAZE)


@pytest.mark.parametrize("name", ["NSS", "recall@0.5", "f1_interval", "epoch", "a,b", "", len])
def test_register_metric_rejects_invalid_name(name):
    with pytest.raises(glc.GlcError, match="Cannot register the metric"):
        glc.register_metric(name)
