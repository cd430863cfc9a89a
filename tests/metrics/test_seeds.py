import numpy as np
import pytest
from scipy import stats

from glc.metrics.bootstrap import excludes_zero
from glc.metrics.seeds import RunSums, compute_difference_interval


def compute_mean(totals):
    return totals[..., 1] / totals[..., 0]


def compute_interval(scores, reference_scores, frame_counts=1):
    """Return the interval of the frame-weighted mean, from scores (seeds, participants)."""
    sums, reference_sums = (
        np.stack(np.broadcast_arrays(frame_counts, frame_counts * values), -1)
        for values in (scores, reference_scores)
    )
    groups = [f"P{index}" for index in range(scores.shape[1])]
    runs = [RunSums(rows, compute_mean) for rows in sums]
    reference_runs = [RunSums(rows, compute_mean) for rows in reference_sums]
    return compute_difference_interval(runs, reference_runs, groups).bounds


def test_welch_interval_matches_welch_test_if_only_seeds_vary():
    scores = np.array([23.9, 29.1, 19.1])
    reference_scores = np.array([28.5, 28.5, 31.7])
    offsets = np.linspace(-10, 10, 6)  # shared by both methods, so pairing removes them
    interval = compute_interval(scores[:, None] + offsets, reference_scores[:, None] + offsets)
    expected = stats.ttest_ind(scores, reference_scores, equal_var=False).confidence_interval()
    assert interval == pytest.approx(list(expected))
    assert not excludes_zero(interval)


@pytest.mark.parametrize("reference_seed_count", [1, 2])
def test_welch_interval_matches_paired_test_if_only_participants_vary(reference_seed_count):
    scores, reference_scores = np.random.default_rng(0).normal(size=(2, 7))
    interval = compute_interval(
        np.tile(scores, (3, 1)), np.tile(reference_scores, (reference_seed_count, 1))
    )
    expected = stats.ttest_rel(scores, reference_scores).confidence_interval()
    assert interval == pytest.approx(list(expected))


def test_welch_interval_adds_participant_and_seed_variances():
    """With one constant reference, the two variances are those of two independent samples."""
    seed_effects = np.array([1.0, 2.5, 6.0])
    participant_effects = np.array([0.0, 1.0, -2.0, 4.0, 3.0, 0.5])
    interval = compute_interval(seed_effects[:, None] - participant_effects, np.zeros((1, 6)))
    test = stats.ttest_ind(seed_effects, participant_effects, equal_var=False)
    assert interval == pytest.approx(list(test.confidence_interval()))


@pytest.mark.parametrize(("seed_std", "participant_std"), [(3, 0.1), (1, 2), (0.01, 2)])
def test_welch_interval_limits_false_positives(seed_std, participant_std):
    rng = np.random.default_rng(0)
    false_positives = []
    for _ in range(1000):
        scores = rng.normal(0, seed_std, (2, 3, 1)) + rng.normal(0, participant_std, (2, 1, 6))
        interval = compute_interval(*scores, frame_counts=rng.integers(50, 150, 6))
        false_positives.append(excludes_zero(interval))
    assert 0.02 < np.mean(false_positives) < 0.07


def test_welch_interval_covers_seeds_alone_under_five_groups_with_frames():
    scores = np.random.default_rng(0).normal(size=(2, 3, 6))
    expected = stats.ttest_ind(*scores[..., :4].mean(2), equal_var=False).confidence_interval()
    assert compute_interval(*scores, np.array([1, 1, 1, 1, 0, 0])) == pytest.approx(list(expected))
    interval = compute_interval(*scores, np.array([1, 1, 1, 1, 1, 0]))
    assert interval == pytest.approx(compute_interval(*scores[..., :5]))


def test_welch_interval_of_identical_results_is_zero():
    scores = np.tile(np.arange(6.0), (2, 1))
    assert compute_interval(scores, scores) == [0, 0]


@pytest.mark.parametrize("seed_count", [1, 3])
def test_welch_interval_needs_five_groups_or_variance_between_seeds(seed_count):
    scores = np.tile(np.arange(4.0), (seed_count, 1))
    assert compute_interval(scores, scores + 0.1) is None
