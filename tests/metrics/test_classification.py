"""Action recognition metrics. A row is a clip's true class, followed by its class scores."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import balanced_accuracy_score, top_k_accuracy_score

import glc
from glc.metrics.classification import ACTION_METRICS, compute_accuracies

CLASS_COUNT = 9


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@given(st.integers(0, 1000), st.integers(8, 60))
def test_accuracies_match_scikit_learn(seed, clip_count):
    rng = np.random.default_rng(seed)
    labels = rng.integers(CLASS_COUNT - 2, size=clip_count)  # two classes never occur
    scores = rng.random((clip_count, CLASS_COUNT))
    actual = compute_accuracies(np.column_stack([labels, scores]), ["one"] * clip_count)
    for k in (1, 5):
        expected = top_k_accuracy_score(labels, scores, k=k, labels=range(CLASS_COUNT))
        assert actual[f"top{k}"] == pytest.approx(expected)
    expected = balanced_accuracy_score(labels, scores.argmax(1))
    assert actual["mean_class_accuracy"] == pytest.approx(expected)
    assert actual["top1_interval"] is None
    assert "5 recordings" in actual["interval_note"]


def test_accuracies_of_tied_scores_are_at_chance():
    rows = np.column_stack([np.arange(10), np.full((10, 10), 0.1)])
    actual = compute_accuracies(rows, list("abcdefghij"))
    assert (actual["top1"], actual["top5"]) == (0.1, 0.5)


def test_accuracies_reject_nan():
    rows = np.column_stack([np.arange(10), np.full((10, 10), 0.1)])
    rows[3, 4] = np.nan
    with pytest.raises(glc.GlcError, match="NaN"):
        compute_accuracies(rows, list("abcdefghij"))


def test_paired_difference_detects_a_gain_within_unpaired_intervals():
    recording_indices, clip_indices = np.divmod(np.arange(200), 20)
    groups = list(map(str, recording_indices))

    def make_rows(is_correct):
        return np.column_stack([np.zeros(200), is_correct, ~is_correct])

    worse = make_rows(clip_indices < 2 * recording_indices)
    better = make_rows(clip_indices <= 2 * recording_indices)
    gain, interval = ACTION_METRICS["top1"].compute_difference(better, worse, groups)
    assert [gain, *interval] == pytest.approx([0.05] * 3)
    low, high = compute_accuracies(worse, groups)["top1_interval"]
    assert low < 0.3
    assert high > 0.6
    with pytest.raises(glc.GlcError, match="same clips"):
        ACTION_METRICS["top1"].compute_difference(better, worse[:100], groups)
