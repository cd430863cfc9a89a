"""Estimating the time offset between a recording's gaze and its video, from optical flow.

While the head turns, a fixating eye follows the image. At the correct lag, the optical flow at the
gaze point predicts the gaze velocity. At any other lag, it predicts worse than zero motion does.
The evidence for a lag is the log-likelihood ratio of these two predictions. Velocities are in
image widths per second.
"""

from typing import NamedTuple

import cv2
import numpy as np

from glc.datasets.readers.gaze_samples import GazeSamples, drop_interleaved_rows
from glc.timestamps import GAP_SECONDS

MAX_LAG_S = 5.0  # in either direction
LAG_STEP_S = 0.02  # also the period to which gaze samples are averaged
LAGS_S = np.arange(-round(MAX_LAG_S / LAG_STEP_S), round(MAX_LAG_S / LAG_STEP_S) + 1) * LAG_STEP_S

# Flow is computed on BLOCK_COUNT blocks of video at FLOW_WIDTH, and is stored at FLOW_GRID_SIZE.
BLOCK_COUNT = 6
BLOCK_DURATION_S = 10
FLOW_FPS = 30
FLOW_WIDTH = 480
FLOW_GRID_SIZE = (32, 24)

VELOCITY_NOISE = 0.0625
MAX_PURSUIT_SPEED = 0.6
OUTLIER_LIKELIHOOD = 0.05  # of a gaze step that no image motion explains, such as a saccade

# The evidence of the best lag must exceed that of every lag at least NEAR_LAG_S away by a margin.
NEAR_LAG_S = 0.15
MIN_MARGIN = 8.0
CONFIDENT_MARGIN = 10.0
# It must exceed those at least FAR_LAG_S away by a fraction, because steady walking fits almost
# equally well one stride later.
FAR_LAG_S = 0.5
MIN_FAR_FRACTION = 0.05
CONFIDENT_FAR_FRACTION = 0.1
# The margin must be this multiple of the noise: the standard deviation of the change in evidence
# over NEAR_LAG_S, far from the best lag. The lower ratio applies if the consistency checks pass.
MIN_MARGIN_TO_NOISE = 2.5
MIN_CONSISTENT_MARGIN_TO_NOISE = 1.5
MIN_OVERLAP_S = 3.0  # of gaze and video: in less, unrelated gaze can fit by chance


class TimeOffset(NamedTuple):
    """An estimated offset between gaze and video."""

    seconds: float  # to add to the gaze timestamps
    evidence: float  # the log-likelihood ratio
    is_confident: bool  # whether the margins reach the CONFIDENT thresholds
    is_flipped: bool = False  # whether y must be inverted first


class _GazeSteps(NamedTuple):
    """The N movements between consecutive gaze samples."""

    times: np.ndarray  # (N,) midpoints in seconds
    durations: np.ndarray  # (N,) seconds
    xy: np.ndarray  # (N, 2) normalized midpoints
    velocities: np.ndarray  # (N, 2)


class FlowAccumulator:
    """Collects the optical flow between consecutive frames of a video of (width, height) `size`."""

    def __init__(self, size: tuple[int, int]) -> None:
        self.size = size
        width = min(max(size[0], 4 * FLOW_GRID_SIZE[0]), FLOW_WIDTH)
        self.flow_size = (width, max(round(width * size[1] / size[0]), 2 * FLOW_GRID_SIZE[1]))
        self.estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        self.previous_time = -np.inf
        self.previous_gray = np.empty(0)
        self.times: list[float] = []  # the midpoint of each pair of frames
        self.velocities: list[np.ndarray] = []  # (grid height, grid width, 2) for each pair

    def add_frame(self, time: float, frame: np.ndarray) -> None:
        """Add an (H, W, 3) RGB frame. `time` is in seconds, and must increase between calls."""
        gray = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)
        gray = cv2.resize(gray, self.flow_size, interpolation=cv2.INTER_AREA)
        elapsed = time - self.previous_time
        if 0 < elapsed < GAP_SECONDS:
            flow = self.estimator.calc(self.previous_gray, gray, None)
            flow = cv2.resize(flow, FLOW_GRID_SIZE, interpolation=cv2.INTER_AREA) / self.flow_size
            self.times.append((time + self.previous_time) / 2)
            self.velocities.append(flow * (1, self.size[1] / self.size[0]) / elapsed)
        self.previous_time = time
        self.previous_gray = gray


def _compute_gaze_steps(samples: GazeSamples, size: tuple[int, int]) -> _GazeSteps:
    """Differentiate the gaze, after averaging a fast tracker's samples to LAG_STEP_S."""
    samples = drop_interleaved_rows(samples)
    rows = np.column_stack([samples.times, samples.xy])[np.argsort(samples.times, kind="stable")]
    rows = rows[(np.diff(rows[:, 1:], axis=0, prepend=np.nan) != 0).any(1)]  # drop repeated xy
    period = float(np.median(np.diff(rows[:, 0]))) if len(rows) > 1 else LAG_STEP_S
    group_size = max(round(LAG_STEP_S / max(period, 1e-3)), 1)
    rows = rows[: len(rows) // group_size * group_size].reshape(-1, group_size, 3).mean(1)
    deltas = np.diff(rows, axis=0)
    is_valid = np.isfinite(deltas).all(1) & (deltas[:, 0] > 0) & (deltas[:, 0] < GAP_SECONDS)
    deltas = deltas[is_valid]
    midpoints = ((rows[1:] + rows[:-1]) / 2)[is_valid]
    velocities = deltas[:, 1:] / deltas[:, :1] * (1, size[1] / size[0])
    return _GazeSteps(midpoints[:, 0], deltas[:, 0], midpoints[:, 1:], velocities)


def select_smooth_pursuit_frames(
    samples: GazeSamples, times: np.ndarray, size: tuple[int, int]
) -> np.ndarray:
    """Return the frame indices of the 60 s with the most smooth gaze motion, at about FLOW_FPS.

    Args:
        samples: The gaze samples. Smooth motion in them indicates that the head turns.
        times: (N,) frame timestamps in seconds.
        size: The width and height of a frame.
    """
    steps = _compute_gaze_steps(samples, size)
    is_pursuit = np.linalg.norm(steps.velocities, axis=1, keepdims=True) < MAX_PURSUIT_SPEED
    pursuit = steps.velocities * is_pursuit
    # The autocorrelation at two steps, in which independent noise sums to zero.
    cumulative_motion = np.append(0, (pursuit[2:] * pursuit[:-2]).sum(1).cumsum())
    frame_blocks = (times - times[0]) // BLOCK_DURATION_S
    blocks, first_frames = np.unique(frame_blocks, return_index=True)
    boundaries = np.searchsorted(steps.times[1:-1], np.append(times[first_frames], times[-1]))
    order = np.argsort(-np.diff(cumulative_motion[boundaries]), kind="stable")
    frame_indices = np.flatnonzero(np.isin(frame_blocks, blocks[order[:BLOCK_COUNT]]))
    period = float(np.median(np.diff(times))) if len(times) > 1 else 1.0
    return frame_indices[:: max(round(1 / (FLOW_FPS * period)), 1)]


def _compute_log_likelihood(errors: np.ndarray) -> np.ndarray:
    """Map velocity errors (N, 2) to heavy-tailed log-likelihoods (N,)."""
    return np.log(OUTLIER_LIKELIHOOD + 1 / (1 + (errors**2).sum(1) / VELOCITY_NOISE**2))


def _compute_step_evidence(flow: FlowAccumulator, steps: _GazeSteps) -> np.ndarray:
    """Return each step's evidence at each lag, as (lags, steps). It is NaN where flow is absent."""
    times = np.array(flow.times)
    velocities = np.array(flow.velocities)
    columns, rows = (
        (steps.xy * FLOW_GRID_SIZE).clip(0, np.subtract(FLOW_GRID_SIZE, 1)).T.astype(int)
    )
    baseline = _compute_log_likelihood(steps.velocities)
    evidence = []
    for lag in LAGS_S:
        before = (np.searchsorted(times, steps.times + lag) - 1).clip(0, len(times) - 2)
        period = times[before + 1] - times[before]
        weight = (steps.times + lag - times[before]) / period
        predicted = (1 - weight[:, None]) * velocities[before, rows, columns]
        predicted += weight[:, None] * velocities[before + 1, rows, columns]
        has_flow = (period < GAP_SECONDS) & (weight >= 0) & (weight <= 1)
        log_ratio = _compute_log_likelihood(steps.velocities - predicted) - baseline
        evidence.append(np.where(has_flow, log_ratio, np.nan))
    return np.array(evidence)


def _is_lag_consistent(step_evidence: np.ndarray, steps: _GazeSteps, lag_index: int) -> bool:
    """Run two more checks on a lag whose margin could be due to chance."""
    has_flow = np.isfinite(step_evidence[lag_index])
    # Smooth gaze resembles many motions. The true one predicts it about as well as its own past.
    velocities = steps.velocities[has_flow]
    past_evidence = _compute_log_likelihood(velocities[2:] - velocities[:-2])
    past_evidence -= _compute_log_likelihood(velocities[2:])
    if np.nansum(step_evidence[lag_index]) < past_evidence.sum() / 2:
        return False
    # In each third of the steps, the lag must be in the top quartile.
    for third in np.array_split(step_evidence[:, has_flow], 3, axis=1):
        evidence = np.nansum(third, 1)
        if evidence[lag_index] < np.quantile(evidence[np.isfinite(third).mean(1) > 0.25], 0.75):
            return False
    return True


def _select_offset(step_evidence: np.ndarray, steps: _GazeSteps) -> TimeOffset | None:
    """Return the lag with the most evidence, or None if it is not significant."""
    evidence = np.nansum(step_evidence, 1)
    best_index = int(evidence.argmax())
    peak = float(evidence[best_index])
    distances = np.abs(LAGS_S - LAGS_S[best_index])
    margin = peak - evidence[distances >= NEAR_LAG_S].max(initial=0)
    far_margin = peak - evidence[distances >= FAR_LAG_S].max(initial=0)
    overlap_s = steps.durations[np.isfinite(step_evidence[best_index])].sum()
    if margin < MIN_MARGIN or far_margin < MIN_FAR_FRACTION * peak or overlap_s < MIN_OVERLAP_S:
        return None
    shift = round(NEAR_LAG_S / LAG_STEP_S)
    noise = (evidence[shift:] - evidence[:-shift])[distances[shift:] > FAR_LAG_S].std()
    is_consistent = _is_lag_consistent(step_evidence, steps, best_index)
    if margin < noise * (MIN_CONSISTENT_MARGIN_TO_NOISE if is_consistent else MIN_MARGIN_TO_NOISE):
        return None
    is_confident = margin >= CONFIDENT_MARGIN and far_margin >= CONFIDENT_FAR_FRACTION * peak
    return TimeOffset(round(float(LAGS_S[best_index]), 2), peak, bool(is_confident))


def estimate_offset(flow: FlowAccumulator, samples: GazeSamples) -> TimeOffset | None:
    """Estimate the offset of the gaze timestamps, and whether the y axis is inverted.

    Args:
        flow: The optical flow of the frames that `select_high_motion_frames` returned.
        samples: The gaze samples.

    Returns:
        None if the head is still, or if no single lag explains the gaze.
    """
    if len(flow.times) < 2:
        return None
    steps = _compute_gaze_steps(samples, flow.size)
    bounds = np.searchsorted(flow.times, np.add.outer(steps.times, [-MAX_LAG_S, MAX_LAG_S]))
    steps = _GazeSteps(*(values[bounds[:, 0] < bounds[:, 1]] for values in steps))
    step_evidence = _compute_step_evidence(flow, steps)
    flipped = steps._replace(xy=steps.xy * (1, -1) + (0, 1), velocities=steps.velocities * (1, -1))
    flipped_offset = _select_offset(_compute_step_evidence(flow, flipped), flipped)
    peak = np.nansum(step_evidence, 1).max(initial=0)
    if flipped_offset and flipped_offset.evidence - peak >= CONFIDENT_MARGIN:
        return flipped_offset._replace(is_flipped=True)
    return _select_offset(step_evidence, steps)
