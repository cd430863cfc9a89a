"""Operations on sorted timestamps: nearest-neighbor lookup, and splitting at gaps."""

from itertools import pairwise

import numpy as np

# An interval between frames is a gap if it exceeds both GAP_SECONDS and GAP_PERIODS median frame
# periods, or if it exceeds LONG_GAP_SECONDS.
GAP_SECONDS = 0.25
GAP_PERIODS = 3.5
LONG_GAP_SECONDS = 2.0


def find_nearest_indices(times: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the index of the closest time to each target. A tie selects the earlier time.

    Args:
        times: (N,) timestamps in increasing order.
        targets: Timestamps of any shape, which the result shares.
    """
    after = np.searchsorted(times, targets).clip(max=len(times) - 1)
    before = (after - 1).clip(0)
    return np.where(targets - times[before] <= times[after] - targets, before, after)


def split_at_gaps(times: np.ndarray) -> list[range]:
    """Return the ranges of frame indices between gaps, such as pauses or dropouts in a recording.

    Args:
        times: (N,) frame timestamps in seconds, in increasing order.
    """
    periods = np.diff(times)
    median_period = float(np.median(periods)) if len(periods) else 0.0
    max_period = min(max(GAP_SECONDS, GAP_PERIODS * median_period), LONG_GAP_SECONDS)
    starts = (np.flatnonzero(periods > max_period) + 1).tolist()
    return [range(start, end) for start, end in pairwise([0, *starts, len(times)])]
