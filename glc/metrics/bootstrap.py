"""Cluster bootstrap confidence intervals.

The resampled unit is a group (a participant or a recording), since its frames are correlated.
"""

from collections.abc import Callable, Sequence

import numpy as np

from glc.errors import GlcError

Interval = list[float] | None  # the lower and upper bound, or None with too few groups
MIN_GROUP_COUNT = 5
RESAMPLE_COUNT = 2000
TOO_FEW_GROUPS_MESSAGE = (
    f"an interval needs at least {MIN_GROUP_COUNT} recordings with scored frames, "
    "each from another participant where those are known"
)


def sum_by_group(sums: np.ndarray, groups: Sequence[str]) -> np.ndarray:
    """Sum rows (clips, columns) into (groups, columns), with the groups in sorted order."""
    names, group_indices = np.unique(np.asarray(groups), return_inverse=True)
    totals = np.zeros((len(names), sums.shape[1]))
    np.add.at(totals, group_indices, sums)
    return totals


def compute_bootstrap_interval(
    sums: np.ndarray, groups: Sequence[str], statistic: Callable[[np.ndarray], np.ndarray]
) -> Interval:
    """Return the 95% percentile interval of a statistic. Groups with no data are not resampled.

    Args:
        sums: Additive rows (clips, columns). A column that was not stored is NaN.
        groups: The group of each clip.
        statistic: Maps column totals (..., columns) to values (...).
    """
    totals = sum_by_group(sums, groups)
    totals = totals[np.nan_to_num(totals).any(1)]
    group_count = len(totals)
    if group_count < MIN_GROUP_COUNT:
        return None
    probabilities = np.full(group_count, 1 / group_count)
    draws = np.random.default_rng(0).multinomial(group_count, probabilities, RESAMPLE_COUNT)
    return np.percentile(statistic(draws @ totals), [2.5, 97.5]).tolist()


def compute_paired_difference(
    sums: np.ndarray,
    reference_sums: np.ndarray,
    groups: Sequence[str],
    statistic: Callable[[np.ndarray], np.ndarray],
    subtract: Callable[[np.ndarray, np.ndarray], np.ndarray] = np.subtract,
) -> tuple[float, Interval]:
    """Return the difference of a statistic between two methods, and its paired 95% interval.

    Args:
        sums: One method's additive rows (clips, columns).
        reference_sums: The other method's rows, for the same clips.
        groups: The group of each clip.
        statistic: Maps column totals (..., columns) to values (...).
        subtract: Maps the method's and the reference's values to their difference.
    """
    if sums.shape != reference_sums.shape:
        raise GlcError(
            f"Cannot compare results whose sums have shapes {sums.shape} and "
            f"{reference_sums.shape}: they must have the same clips and classes."
        )

    def compute_difference(totals: np.ndarray) -> np.ndarray:
        return subtract(*map(statistic, np.split(totals, 2, -1)))

    paired_sums = np.concatenate([sums, reference_sums], 1)
    interval = compute_bootstrap_interval(paired_sums, groups, compute_difference)
    return float(compute_difference(paired_sums.sum(0))), interval


def excludes_zero(interval: Interval) -> bool | None:
    """Return whether zero is outside `interval`, or None if there is no interval."""
    return None if interval is None else not interval[0] <= 0 <= interval[1]
