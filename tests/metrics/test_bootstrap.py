import numpy as np
import pytest

from glc.errors import GlcError
from glc.metrics.bootstrap import (
    compute_bootstrap_interval,
    compute_paired_difference,
    excludes_zero,
)

GROUPS = list("abcdef")
# Each row is a count and a sum.
SUMS = np.array([[1.0, 0], [1, 0], [1, 0], [1, 0], [1, 0], [1, 6]])


def compute_mean(totals):
    return totals[..., 1] / totals[..., 0]


def test_bootstrap_interval_matches_binomial_quantiles():
    """The mean is the number of draws of `f`, which is Binomial(6, 1 / 6)."""
    assert compute_bootstrap_interval(SUMS, GROUPS, compute_mean) == [0, 3]


def test_bootstrap_interval_needs_five_groups_with_data():
    sums = np.column_stack([SUMS, np.full(6, np.nan)])  # a column that was not stored
    sums[0, :2] = 0
    assert compute_bootstrap_interval(sums, GROUPS, compute_mean) is not None
    sums[1, :2] = 0
    assert compute_bootstrap_interval(sums, GROUPS, compute_mean) is None


def test_paired_difference_cancels_variance_between_groups():
    shifted = np.add(SUMS, [0, 2])
    assert compute_paired_difference(shifted, SUMS, GROUPS, compute_mean) == (2, [2, 2])


def test_paired_difference_rejects_different_shapes():
    with pytest.raises(GlcError, match=r"\(6, 2\) and \(5, 2\)"):
        compute_paired_difference(SUMS, SUMS[1:], GROUPS, compute_mean)


@pytest.mark.parametrize(
    ("interval", "expected"), [([1, 2], True), ([-2, -1], True), ([-1, 1], False), (None, None)]
)
def test_excludes_zero_checks_both_bounds(interval, expected):
    assert excludes_zero(interval) is expected
