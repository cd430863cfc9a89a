"""How often a table says "differs", on simulated runs."""

from dataclasses import replace

import numpy as np
import pytest

from glc.engine.results import Result
from glc.experiments.statistics import compare_experiments
from glc.metrics.bootstrap import excludes_zero
from glc.metrics.gaze import COLUMN_INDICES
from tests.helpers.common import ROOT

TRIAL_COUNT = 400


@pytest.fixture(scope="module")
def template():
    (directory,) = ROOT.glob("tests/fixtures/v1/run/results/paper-*")
    return Result.read(directory)


def make_result(template, frame_counts, scores):
    """Return a result with one clip for each participant, whose mean NSS are `scores`."""
    sums = np.zeros((len(scores), template.sums.shape[1]))
    sums[:, COLUMN_INDICES["frames"]] = frame_counts
    sums[:, COLUMN_INDICES["nss"]] = frame_counts * scores
    metrics = template.metrics | {"nss": np.average(scores, weights=frame_counts)}
    groups = [f"P{index}" for index in range(len(scores))]
    return replace(template, sums=sums, metrics=metrics, groups=groups, sources=[""] * len(scores))


def simulate_experiments(
    template, rng, seed_count, participant_count, shared_seed_std=0, interaction_std=0, effect=0
):
    """Return two experiments whose true scores differ by `effect`. Seeds have a deviation of 1."""
    scores = rng.normal(0, 3, participant_count)  # shared by both methods
    scores = scores + rng.normal(0, shared_seed_std, (seed_count, 1))
    scores = scores + rng.normal(0, 1, (2, seed_count, 1))
    scores += rng.normal(0, interaction_std, (2, 1, participant_count))
    scores += rng.normal(0, 0.5, scores.shape)
    scores[0] += effect
    frame_counts = rng.integers(50, 150, participant_count)
    return [[make_result(template, frame_counts, run) for run in runs] for runs in scores]


def compute_rate(template, trial_count, *arguments, **options):
    rng = np.random.default_rng(0)
    outcomes = []
    for _ in range(trial_count):
        experiments = simulate_experiments(template, rng, *arguments, **options)
        _, interval = compare_experiments(*experiments, "nss")
        outcomes.append(excludes_zero(interval.bounds))
    return np.mean(outcomes)


@pytest.mark.parametrize(
    ("seed_count", "participant_count", "options"),
    [
        (3, 1, {}),
        (5, 4, {"shared_seed_std": 1}),
        (3, 5, {"interaction_std": 3}),
        (3, 20, {"interaction_std": 1}),
    ],
)
def test_comparison_rarely_differs_without_true_difference_and_usually_with_one(
    template, seed_count, participant_count, options
):
    arguments = (seed_count, participant_count)
    assert compute_rate(template, TRIAL_COUNT, *arguments, **options) <= 0.07
    assert compute_rate(template, 50, *arguments, effect=8, **options) >= 0.8
