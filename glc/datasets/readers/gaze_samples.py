"""An eye tracker's gaze samples: conversion to per-frame labels, and plausibility checks."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from glc.datasets.clips import Gaze
from glc.errors import GlcError
from glc.structures import GazeType
from glc.timestamps import find_nearest_indices

MAX_SAMPLE_DISTANCE_S = 0.1 + 1e-9  # from a frame to its sample, with a rounding tolerance
SACCADE_WIDTHS_PER_S = 40 / 1088 * 30  # in image widths: Ego4D's 40 pixels per frame
MAX_REPEAT_S = 0.26  # how long a log may repeat a sample: 5 Hz, rounded up to the log's own rate
MIN_LARGE_PLACEHOLDER = 9999  # beyond any frame size, as are -32768 and 1e8
UNLABELED = 255  # the type of a sample that is classified by its speed
# In median intervals between valid samples. One lost sample makes a gap of 2, or 1 at either end.
MAX_INTERLEAVED_GAP = 1.5
MAX_INTERLEAVED_END_GAP = 0.9

MAX_SAMPLE_INTERVAL_S = 0.9  # a larger median interval indicates milliseconds or frame indices
MIN_MINUTES_RATE_HZ = 280  # even a 5 Hz log exceeds this rate if its times are minutes
MAX_REORDERING_S = 0.5  # samples that are out of order by less are normal
MAX_COVERED_GAP_S = 1.0  # a longer interval between samples counts as not covered by the log
MAX_UNCOVERED_S = 1.5  # the duration of video that a log may miss without a warning


class NoTrackedGazeError(GlcError):
    """A recording has no gaze: an error in a study, but normal for some takes of Ego-Exo4D."""


class GazeSamples(NamedTuple):
    """Gaze at the tracker's own sampling rate."""

    times: np.ndarray  # (N,) in seconds
    xy: np.ndarray  # (N, 2) in [0, 1], origin top left; NaN for a lost sample
    type: np.ndarray | None = None  # (N,) GazeType or UNLABELED

    def select_rows(self, rows: np.ndarray) -> "GazeSamples":
        """Return the samples that the mask or index array `rows` selects."""
        types = None if self.type is None else self.type[rows]
        return GazeSamples(self.times[rows], self.xy[rows], types)

    def sort_by_time(self) -> "GazeSamples":
        """Return a copy in chronological order."""
        return self.select_rows(np.argsort(self.times, kind="stable"))


def mask_placeholders(xy: np.ndarray) -> np.ndarray:
    """Return `xy` (N, 2) with NaN where both coordinates are one placeholder for a lost sample."""
    x, y = xy.T
    is_placeholder = np.isin(x, [0, -1, -999]) | (np.abs(x) >= MIN_LARGE_PLACEHOLDER)
    is_lost = (is_placeholder & (x == y)) | np.isinf(xy).any(1)
    return np.where(is_lost[:, None], np.nan, xy)


def flip_vertical(xy: np.ndarray) -> np.ndarray:
    """Move the origin of `xy` (N, 2) in [0, 1] from the bottom left to the top left."""
    return np.stack([xy[:, 0], 1 - xy[:, 1]], 1)


def drop_interleaved_rows(samples: GazeSamples) -> GazeSamples:
    """Drop the invalid rows that do not interrupt the valid samples, and keep real dropouts.

    Such rows are messages, other sensors or a poorly tracked second eye. A row that is labeled as
    untracked or as a blink is kept.
    """
    is_valid = np.isfinite(samples.xy).all(1)
    valid_times = np.unique(samples.times[is_valid])
    if len(valid_times) < 2:
        return samples
    interval = min(float(np.median(np.diff(valid_times))), MAX_REPEAT_S)
    # Before the first valid sample and after the last, the gap ends at the row itself.
    previous = (np.searchsorted(valid_times, samples.times, "right") - 1).clip(0)
    following = np.searchsorted(valid_times, samples.times).clip(max=len(valid_times) - 1)
    gap_starts = np.minimum(valid_times[previous], samples.times)
    gap_ends = np.maximum(valid_times[following], samples.times)
    max_gaps = np.where(previous == following, MAX_INTERLEAVED_END_GAP, MAX_INTERLEAVED_GAP)
    is_kept = is_valid | (gap_ends - gap_starts > max_gaps * interval + 1e-9)
    if samples.type is not None:
        is_kept |= np.isin(samples.type, [GazeType.UNTRACKED, GazeType.BLINK])
    return samples.select_rows(is_kept)


def _find_original_indices(samples: GazeSamples) -> np.ndarray:
    """Map each sample to the one that it repeats, or to itself. Some logs upsample by repeating."""
    indices = np.arange(len(samples.times))
    run_starts = np.flatnonzero(np.append(True, (np.diff(samples.xy, axis=0) != 0).any(1)))
    run_lengths = np.diff(run_starts, append=len(indices))
    # The last run is excluded, because it may be truncated.
    tracked_lengths = run_lengths[:-1][np.isfinite(samples.xy[run_starts[:-1]]).all(1)]
    if len(tracked_lengths) < 3:
        return indices
    median_length = int(np.median(tracked_lengths))
    regular_lengths = tracked_lengths[np.abs(tracked_lengths - median_length) <= 1]
    if (
        (regular_lengths > 1).sum() < max(3, 0.1 * len(tracked_lengths))
        or len(regular_lengths) < 0.75 * len(tracked_lengths)
        or median_length * np.median(np.diff(samples.times)) > MAX_REPEAT_S
    ):
        return indices
    # A longer run is a stationary eye, for which new samples still arrive at the median period.
    periods = np.where(run_lengths <= median_length + 1, run_lengths, median_length)
    indices_in_run = indices - np.repeat(run_starts, run_lengths)
    return np.asarray(indices - indices_in_run % np.repeat(periods, run_lengths))


def _detect_saccades(
    sample_times: np.ndarray, frame_times: np.ndarray, distances: np.ndarray
) -> np.ndarray:
    """Return the saccade mask (T,), measuring speed between samples, over at least one frame.

    Args:
        sample_times: The time (T,) of each frame's sample.
        frame_times: The time (T,) of each frame.
        distances: The gaze movement (T - 1,) between consecutive frames, in image widths.
    """
    intervals = np.maximum(np.diff(sample_times), np.diff(frame_times))
    is_fast = np.append(False, distances > SACCADE_WIDTHS_PER_S * intervals)
    # Of the frames that share a sample, only the first has a nonzero distance. The others are
    # saccades only if the movement to the next sample is fast too.
    is_new_sample = np.append(True, np.diff(sample_times) != 0)
    is_fast_sample = is_fast[is_new_sample]
    stays_fast = is_fast_sample & np.append(is_fast_sample[1:], is_fast_sample[-2:].all())
    return np.asarray(is_fast | stays_fast[np.cumsum(is_new_sample) - 1])


def samples_to_frames(
    samples: GazeSamples,
    frame_times: np.ndarray,
    size: tuple[int, int],
    speed_between_frames: bool = False,
) -> Gaze:
    """Assign each frame its nearest sample, and classify unlabeled samples by their speed.

    Args:
        samples: Gaze samples in any order.
        frame_times: The time (T,) of each frame in seconds, on the clock of `samples`.
        size: The width and height of the frames.
        speed_between_frames: Whether to apply Ego4D's rules: measure speed over the frame times
            instead of the sample times, and take every invalid row as a lost sample.
    """
    if not speed_between_frames:
        samples = drop_interleaved_rows(samples)
    samples = samples.sort_by_time()
    nearest = find_nearest_indices(samples.times, frame_times)
    xy = samples.xy[nearest]
    has_sample = np.abs(samples.times[nearest] - frame_times) <= MAX_SAMPLE_DISTANCE_S
    is_tracked = has_sample & np.isfinite(xy).all(1)
    clamped = np.where(is_tracked[:, None], xy.clip(0, 1), np.nan)

    distances = np.linalg.norm(np.diff(clamped, axis=0) * [1, size[1] / size[0]], axis=1)
    if speed_between_frames:
        is_saccade = np.append(False, distances > SACCADE_WIDTHS_PER_S * np.diff(frame_times))
    else:
        sample_times = samples.times[_find_original_indices(samples)[nearest]]
        is_saccade = _detect_saccades(sample_times, frame_times, distances)
    types = np.where(is_saccade, GazeType.SACCADE, GazeType.FIXATION)
    if samples.type is not None:
        types = np.where(samples.type[nearest] == UNLABELED, types, samples.type[nearest])
    is_blink = has_sample & (types == GazeType.BLINK)
    types[(clamped != xy).any(1) & (types != GazeType.UNTRACKED)] = GazeType.OTHER  # out of frame
    types[~is_tracked] = GazeType.UNTRACKED
    types[is_blink] = GazeType.BLINK
    return Gaze(np.nan_to_num(clamped, nan=0.5).astype(np.float32), types.astype(np.uint8))


def _check_no_clock_restart(samples: GazeSamples, log: Path) -> None:
    """Raise GlcError if the valid samples' times jump back and cover the same interval again."""
    valid_rows = np.flatnonzero(np.isfinite(samples.xy).all(1))  # other sensors have their own pass
    times = samples.times[valid_rows]
    deltas = np.diff(times)
    if not (deltas < -MAX_REORDERING_S).any() or (deltas >= 0).mean() < 0.8 or deltas.max() <= 0:
        return  # chronological, or sorted by another column
    # Sorted by time, the samples of two passes alternate although they are far apart in the file.
    distances = np.abs(np.diff(np.argsort(times, kind="stable"))) * np.median(deltas[deltas > 0])
    if np.convolve(distances > MAX_REORDERING_S, np.ones(20)).max() >= 12:
        index = int(deltas.argmin()) + 1
        raise GlcError(
            f"{log}: the clock restarts at sample {valid_rows[index] + 1}, from "
            f"{times[index - 1]:g} to {times[index]:g} s. If it contains several recordings, give "
            "each its own file."
        )


def _check_time_unit(times: np.ndarray, frame_times: np.ndarray, log: Path) -> None:
    """Raise GlcError unless the sorted `times` (N,) are plausible on the video's clock."""
    ranges = (
        f"{log} has {len(times)} samples from {times[0]:g} to {times[-1]:g} s, but the video "
        f"runs from {frame_times[0]:g} to {frame_times[-1]:g} s."
    )
    distances = np.abs(times[find_nearest_indices(times, frame_times)] - frame_times)
    is_too_sparse = len(times) > 2 and np.median(np.diff(times)) > MAX_SAMPLE_INTERVAL_S
    if is_too_sparse or not (distances <= MAX_SAMPLE_DISTANCE_S).any():
        raise GlcError(f"{ranges} Expected times in seconds, on the video's clock.")
    duration = times[-1] - times[0]
    if len(times) > max(MIN_MINUTES_RATE_HZ * duration, 2) and duration < np.ptp(frame_times) / 30:
        raise GlcError(f"{ranges} The times seem to be in minutes, or `time_unit` is wrong.")
    unique = np.unique(times)
    if len(times) > 4 * len(unique) > 4 and np.median(np.diff(unique)) > MAX_SAMPLE_INTERVAL_S:
        raise GlcError(
            f"{ranges} Only {len(unique)} times are distinct: a spreadsheet may have rounded them."
        )


def _compute_coverage(times: np.ndarray, frame_times: np.ndarray) -> float:
    """Return the fraction of frames between two consecutive `times`, which must be sorted."""
    bounds = np.concatenate([[-np.inf], times, [np.inf]])
    following = np.searchsorted(bounds, frame_times, "right")
    is_between = bounds[following] - bounds[following - 1] <= MAX_COVERED_GAP_S
    return float((is_between | (bounds[following - 1] == frame_times)).mean())


def validate_gaze_positions(xy: np.ndarray, source: str | Path) -> None:
    """Raise GlcError unless the positions are plausible as normalized image coordinates.

    Args:
        xy: Measured positions (N, 2).
        source: The file or split that the error message names.
    """
    if not len(xy):
        raise NoTrackedGazeError(f"{source} has no sample in which the gaze was tracked.")
    outside_fraction = ((xy < 0) | (xy > 1)).any(1).mean()
    summary = f"{source}: {outside_fraction:.0%} of the gaze positions are outside the image."
    if (xy < 0).any(1).mean() > 1 / 3:
        raise GlcError(
            f"{summary} x and y seem to run from -1 to 1, or from the image center. They must be "
            "scaled to [0, 1] from a corner."
        )
    if outside_fraction > 1 / 2:
        raise GlcError(
            f"{summary} x and y must be scaled to [0, 1] or, if they are declared as pixels, "
            "refer to the video's resolution."
        )
    if np.minimum(xy, 1 - xy).max() < 0.02 and np.ptp(xy, axis=0).max() < 0.02:
        raise GlcError(
            f"{source}: all gaze positions are in one corner of the image. Coordinates in [0, 1] "
            "may have been read as pixels."
        )


def validate_gaze_samples(samples: GazeSamples, frame_times: np.ndarray, log: Path) -> list[str]:
    """Raise GlcError if a gaze log is implausible for its video.

    Args:
        samples: The samples in file order.
        frame_times: The time (T,) of each frame in seconds, on the clock of `samples`.
        log: The file that error messages name.

    Returns:
        Warnings, which the caller prefixes with the recording's name.
    """
    if not len(samples.times):
        raise GlcError(f"{log} has no gaze samples.")
    if not np.isfinite(samples.times).all():
        raise GlcError(f"{log} has sample times that are NaN or Inf.")
    _check_no_clock_restart(samples, log)
    sorted_times = np.sort(samples.times)
    _check_time_unit(sorted_times, frame_times, log)
    samples = drop_interleaved_rows(samples)
    is_measured = np.isfinite(samples.xy).all(1)
    if samples.type is not None:
        is_measured &= ~np.isin(samples.type, [GazeType.UNTRACKED, GazeType.BLINK])
    validate_gaze_positions(samples.xy[is_measured], log)

    warnings = []
    coverage = _compute_coverage(sorted_times, frame_times)
    uncovered_count = (1 - coverage) * len(frame_times)
    if coverage < 0.9 and uncovered_count * np.median(np.diff(frame_times)) > MAX_UNCOVERED_S:
        warnings.append(f"the gaze log covers {coverage:.0%} of the video. The rest is untracked.")
    if is_measured.mean() < 0.5:
        warnings.append(f"{1 - is_measured.mean():.0%} of the gaze samples are lost.")
    return warnings
