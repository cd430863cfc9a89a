"""Grouping gaze points into fixations, with optional compensation for head motion."""

import math
import os
from collections.abc import Iterable
from itertools import repeat, zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

import cv2
import numpy as np

from glc.errors import GlcError
from glc.fileio import expand_path
from glc.inference.results import Prediction
from glc.inference.validation import validate_frames, validate_times
from glc.prediction_files import FIXATION_COLUMNS
from glc.timestamps import split_at_gaps

if TYPE_CHECKING:
    import pandas as pd

FIXATION_RADIUS_FRACTION = 0.03  # of the frame width: about 3 degrees for a head-worn camera
MIN_FIXATION_SECONDS = 0.1
FLOW_WIDTH_PIXELS = 192
FLOW_RADIUS_PIXELS = FLOW_WIDTH_PIXELS // 12  # of the patch around the gaze that is tracked


class Fixation(NamedTuple):
    """One row of the fixations file, in the order of FIXATION_COLUMNS."""

    start_time: float  # of the first frame, in seconds
    end_time: float  # of the last frame
    x: float  # the mean of the points, in pixels
    y: float
    first_frame: int
    last_frame: int
    duration: float


class FixationDetector:
    """Groups consecutive gaze points that stay near an anchor, which follows the optical flow.

    Gaze that stays on an object while the head turns is therefore one fixation.

    Args:
        capture_times: The timestamps (N,) of all frames. No fixation spans a gap in them.
        radius_px: The greatest distance of a point from the anchor. The default is
            FIXATION_RADIUS_FRACTION of the width of the images.
        min_duration_s: The least time from a fixation's first frame to its last.
    """

    def __init__(
        self,
        capture_times: np.ndarray,
        radius_px: float | None = None,
        min_duration_s: float = MIN_FIXATION_SECONDS,
    ) -> None:
        self.fixations: list[Fixation] = []
        self.radius_px = radius_px
        self.min_duration_s = min_duration_s
        self._segment_ends = {segment[-1] for segment in split_at_gaps(capture_times)}
        self._optical_flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
        self._optical_flow.setFinestScale(1)
        self._group: list[tuple[int, float, np.ndarray]] = []  # frame index, time and point
        self._anchor = np.zeros(2)
        self._previous_gray = np.empty(0)

    def add_frame(
        self, index: int, time: float, point: np.ndarray, image: np.ndarray | None
    ) -> None:
        """Add the gaze `point` (2,), in pixels of the RGB `image` (H, W, 3). NaN is missing gaze.

        Without images, the anchor does not move, and `radius_px` must be set.
        """
        if image is not None:
            self.radius_px = self.radius_px or FIXATION_RADIUS_FRACTION * image.shape[1]
            self._move_anchor(image)
        assert self.radius_px is not None
        is_tracked = np.isfinite(point).all()
        if not is_tracked or np.linalg.norm(point - self._anchor) > self.radius_px:
            self._end_group()
        if is_tracked:
            self._group.append((index, time, point))
            # The anchor is the running mean of the motion-compensated points.
            self._anchor = self._anchor + (point - self._anchor) / len(self._group)
        if index in self._segment_ends:
            self._end_group()

    def _end_group(self) -> None:
        """End the current group, which is a fixation if it is long enough."""
        if self._group:
            indices, times, points = zip(*self._group, strict=True)
            duration = times[-1] - times[0]
            if duration >= self.min_duration_s - 1e-6:
                x, y = np.mean(points, 0)
                self.fixations.append(
                    Fixation(times[0], times[-1], x, y, indices[0], indices[-1], duration)
                )
        self._group = []

    def _move_anchor(self, image: np.ndarray) -> None:
        """Move the anchor by the median flow around the last point, from the previous image."""
        size = np.array(image.shape[1::-1])
        # DIS optical flow needs a height of at least 32 pixels.
        flow_size = (FLOW_WIDTH_PIXELS, max(round(FLOW_WIDTH_PIXELS * size[1] / size[0]), 32))
        gray = cv2.resize(
            cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), flow_size, interpolation=cv2.INTER_AREA
        )
        if self._group:
            scale = flow_size / size
            flow = self._optical_flow.calc(self._previous_gray, gray, None)
            center = self._group[-1][2].clip(0, size) * scale
            left, top = (center - FLOW_RADIUS_PIXELS).clip(0).astype(int)
            right, bottom = (center + FLOW_RADIUS_PIXELS).astype(int)
            self._anchor = self._anchor + np.median(flow[top:bottom, left:right], (0, 1)) / scale
        self._previous_gray = gray


def _unpack_gaze(gaze: Prediction | Any, times: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the validated points (N, 2) and timestamps (N,)."""
    if isinstance(gaze, Prediction):
        times = gaze.times if times is None else times
        gaze = gaze.points
    try:
        points = np.asarray(gaze, float)
    except (TypeError, ValueError):
        raise GlcError("`gaze` must be a Prediction or numeric points of shape (N, 2).") from None
    if points.shape[1:] != (2,):
        raise GlcError(f"`gaze` must have shape (N, 2), but has shape {points.shape}.")
    return points, validate_times(times, len(points))


def detect_fixations(
    gaze: Prediction | Any,
    times: Any = None,
    *,
    frames: str | os.PathLike[str] | Iterable[Any] | None = None,
    radius_px: float | None = None,
    min_duration_s: float = MIN_FIXATION_SECONDS,
) -> "pd.DataFrame":
    """Group consecutive gaze points into fixations, as `glc predict --fixations` does.

    Args:
        gaze: A `Prediction`, or points (N, 2) as x and y in pixels. NaN ends a fixation.
        times: The timestamps (N,) in seconds, which points require. A gap ends a fixation.
        frames: The video's path, or an iterable of its N uint8 RGB frames (H, W, 3). With them, a
            fixation follows the optical flow, so it continues while the head turns. Without them,
            it is fixed in the image.
        radius_px: The greatest distance of a point from the fixation's running mean. The default
            is 3% of the frame width, so points without `frames` require it.
        min_duration_s: The least time from a fixation's first frame to its last.

    Returns:
        One row for each fixation, with the columns of NAME.fixations.csv.

    Raises:
        GlcError: If an argument is invalid, or the numbers of points, times and frames differ.
    """
    import pandas as pd  # slow to import

    points, times = _unpack_gaze(gaze, times)
    size = gaze.size if isinstance(gaze, Prediction) else None
    if radius_px is None and size is not None:
        radius_px = FIXATION_RADIUS_FRACTION * size[0]
    if radius_px is None and frames is None:
        raise GlcError("Points without `frames` require `radius_px`: the frame width is unknown.")
    if radius_px is not None and not 0 < radius_px < math.inf:
        raise GlcError(f"`radius_px` must be positive and finite, but is {radius_px}.")
    if not 0 <= min_duration_s < math.inf:
        raise GlcError(f"`min_duration_s` must be finite and 0 or more, but is {min_duration_s}.")
    if isinstance(frames, str | os.PathLike):
        from glc.video import stream_frames  # deferred, because it imports PyAV

        frames = stream_frames(expand_path(frames))

    detector = FixationDetector(times, radius_px, min_duration_s)
    images = repeat(None, len(points)) if frames is None else validate_frames(frames, size)
    for index, image in zip_longest(range(len(points)), images):
        if index is None or (image is None and frames is not None):
            frame_count = "more" if index is None else index
            raise GlcError(f"`gaze` has {len(points)} points, but `frames` has {frame_count}.")
        detector.add_frame(index, times[index], points[index], image)
    table = pd.DataFrame(detector.fixations, columns=list(FIXATION_COLUMNS), dtype=float)
    return table.astype({"first_frame": int, "last_frame": int})
