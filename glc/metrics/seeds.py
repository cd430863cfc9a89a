"""Confidence intervals for methods that were run with one or more seeds."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from glc.metrics.bootstrap import (
    MIN_GROUP_COUNT,
    Interval,
    compute_bootstrap_interval,
    sum_by_group,
)


class RunSums(NamedTuple):
    """One run's data for one metric. Runs may differ in their columns and their threshold.

    Attributes:
        rows: Additive rows (clips, columns).
        statistic: Maps column totals (..., columns) to values (...).
    """

    rows: np.ndarray
    statistic: Callable[[np.ndarray], np.ndarray]


class DifferenceInterval(NamedTuple):
    """The 95% interval of a difference, and the sources of variance that it covers."""

    bounds: Interval
    covers_groups: bool = False
    covers_seeds: bool = False


def compute_weighted_interval(
    runs: Sequence[RunSums], weights: Sequence[float], groups: Sequence[str]
) -> Interval:
    """Return the 95% bootstrap interval of a weighted sum of the runs' statistics.

    A group is resampled with its clips from all runs.
    """
    boundaries = np.cumsum([run.rows.shape[1] for run in runs])[:-1]

    def compute_weighted_sum(totals: np.ndarray) -> np.ndarray:
        parts = zip(runs, np.split(totals, boundaries, -1), strict=True)
        return np.asarray(np.dot(weights, [run.statistic(part) for run, part in parts]))

    rows = np.concatenate([run.rows for run in runs], 1)
    return compute_bootstrap_interval(rows, groups, compute_weighted_sum)


def compute_difference_interval(
    runs: Sequence[RunSums], reference_runs: Sequence[RunSums], groups: Sequence[str]
) -> DifferenceInterval:
    """Return the 95% interval of the difference between two methods' means over seeds.

    Two single runs get a paired bootstrap interval. Otherwise it is a t interval, because a
    bootstrap of a few seeds underestimates their variance. Its variance is that of each method's
    mean over seeds plus, with MIN_GROUP_COUNT groups, the paired jackknife variance over groups.
    The degrees of freedom are Welch-Satterthwaite's. Groups with no data are ignored.

    Args:
        runs: One method's sums for each seed.
        reference_runs: The same for the other method, on the same clips.
        groups: The participant or recording of each clip.
    """
    from scipy.special import stdtrit  # slow to import

    all_runs = [*runs, *reference_runs]
    if len(all_runs) == 2:
        bounds = compute_weighted_interval(all_runs, [1, -1], groups)
        return DifferenceInterval(bounds, covers_groups=bounds is not None)

    scores = [run.statistic(run.rows.sum(0)) for run in runs]
    reference_scores = [run.statistic(run.rows.sum(0)) for run in reference_runs]
    variances = []
    degrees_of_freedom = []
    for seed_scores in (scores, reference_scores):
        if len(seed_scores) > 1:
            variances.append(np.var(seed_scores, ddof=1) / len(seed_scores))
            degrees_of_freedom.append(len(seed_scores) - 1)
    covers_seeds = len(variances) == 2

    all_rows = np.concatenate([run.rows for run in all_runs], 1)
    has_data = np.nan_to_num(sum_by_group(all_rows, groups)).any(1)
    group_count = int(has_data.sum())
    covers_groups = group_count >= MIN_GROUP_COUNT
    if covers_groups:
        replicates = _compute_jackknife_replicates(runs, groups)
        reference_replicates = _compute_jackknife_replicates(reference_runs, groups)
        variances.append((group_count - 1) * np.var((replicates - reference_replicates)[has_data]))
        degrees_of_freedom.append(group_count - 1)
    elif np.ptp(scores) == np.ptp(reference_scores) == 0:  # deterministic: no variance to cover
        return DifferenceInterval(None)

    difference = float(np.mean(scores) - np.mean(reference_scores))
    variance = sum(variances)
    margin = 0.0
    if variance > 0:
        welch_degrees = 1 / np.sum(np.divide(variances, variance) ** 2 / degrees_of_freedom)
        margin = float(stdtrit(welch_degrees, 0.975)) * math.sqrt(variance)
    bounds = [difference - margin, difference + margin]
    return DifferenceInterval(bounds, covers_groups, covers_seeds)


def _compute_jackknife_replicates(runs: Sequence[RunSums], groups: Sequence[str]) -> np.ndarray:
    """Return the mean over seeds of the statistic without each group, (groups,)."""
    replicates = []
    for run in runs:
        totals = sum_by_group(run.rows, groups)
        replicates.append(run.statistic(totals.sum(0) - totals))
    return np.asarray(np.mean(replicates, 0))
