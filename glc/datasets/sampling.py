"""Temporal sampling: the frames that a model receives, and the frames whose gaze it predicts.

Training, testing, prediction and streams all select their windows here, by timestamp. A segment is
a run of frames without a gap in the timestamps, and no window spans two segments.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from glc.config import Config
from glc.datasets.clips import Clip, Gaze
from glc.datasets.transforms import Size, View, get_evaluation_view
from glc.errors import GlcError
from glc.timestamps import find_nearest_indices, split_at_gaps

NO_FRAME = -1  # the label frame of a forecast that lies past the end of the segment
TIE_BREAK_S = 1e-6  # so that rounding in the timestamps does not decide between two frames
# The relative error allowed in the frame interval, so that no frame needs a second window.
INTERVAL_TOLERANCE = 0.2


class Window(NamedTuple):
    """The T frames of one model input. Indices count from the start of the clip or video.

    Attributes:
        frames: (T,) indices of the input frames.
        labels: (T,) indices of the frames whose gaze is predicted. They equal `frames`, or lie
            DATA.FORECAST later. A forecast past the end of the clip or across a gap has index -1.
        view: The resize, crop and flip of the frames.
        clip: The clip, or None for a video or stream that is not part of a dataset.
    """

    frames: np.ndarray
    labels: np.ndarray
    view: View
    clip: Clip | None = None

    @property
    def gaze(self) -> Gaze:
        """The clip's gaze in the label frames, normalized to the whole frame and not the view."""
        assert self.clip is not None
        return self.clip.gaze.select_rows(self.labels)


def _get_frame_stride(cfg: Config) -> float:
    """Return the stride of a window in frames at DATA.TARGET_FPS: 9 at the paper's settings."""
    return (cfg.DATA.NUM_FRAMES * cfg.DATA.SAMPLING_RATE - 1) / max(cfg.DATA.NUM_FRAMES - 1, 1)


def get_frame_interval(cfg: Config) -> float:
    """Return the seconds between consecutive frames of a window."""
    return _get_frame_stride(cfg) / cfg.DATA.TARGET_FPS


def get_window_duration(cfg: Config) -> float:
    """Return the seconds from the first input frame of a window to its last label frame."""
    forecast_s = cfg.DATA.FORECAST / cfg.DATA.TARGET_FPS
    return (cfg.DATA.NUM_FRAMES - 1) * get_frame_interval(cfg) + forecast_s


def get_window_offsets(cfg: Config, fps: float, shift: int = 0) -> np.ndarray:
    """Return the (T,) frame offsets of a window: 0, 9, ..., 63 at the paper's settings.

    Args:
        cfg: The config.
        fps: The constant frame rate of the video.
        shift: A shift of all offsets, in frames at DATA.TARGET_FPS.
    """
    stride = _get_frame_stride(cfg) * fps / cfg.DATA.TARGET_FPS
    scaled_shift = shift * fps / cfg.DATA.TARGET_FPS
    return np.rint(np.arange(cfg.DATA.NUM_FRAMES) * stride + scaled_shift).astype(np.int64)


class WindowSampler:
    """Selects the windows of one clip, video or stream. They all have the evaluation view.

    Args:
        cfg: The config.
        times: (N,) increasing frame timestamps in seconds.
        size: The width and height of a frame.
        fps: The nominal frame rate. The default is the median rate of `times`.
        clip: The clip that the windows refer to, if any.
    """

    def __init__(
        self,
        cfg: Config,
        times: np.ndarray,
        size: Size,
        fps: float | None = None,
        clip: Clip | None = None,
    ) -> None:
        self.cfg = cfg
        self.times = times
        self.clip = clip
        self.view = get_evaluation_view(cfg, size)
        self.segments = split_at_gaps(times)
        period = float(np.median(np.diff(times))) if len(times) > 1 else 1.0
        self._fps = fps or 1 / period
        self._tolerance_s = 0.99 * period  # just under one frame
        self._offsets_s = np.arange(cfg.DATA.NUM_FRAMES) * get_frame_interval(cfg)

    @classmethod
    def from_clip(cls, cfg: Config, clip: Clip) -> "WindowSampler":
        return cls(cfg, clip.frame_times, clip.size, clip.fps, clip)

    def get_segment(self, frame: int) -> range:
        """Return the segment that contains `frame`."""
        return self.segments[bisect_right(self.segments, frame, key=lambda s: s.start) - 1]

    def _find_frames_by_time(self, frame: int, offsets_s: np.ndarray) -> np.ndarray:
        """Return the frames nearest to `offsets_s` after `frame`, within its segment."""
        segment = self.get_segment(frame)
        target_times = self.times[frame] + offsets_s - TIE_BREAK_S
        return segment.start + find_nearest_indices(
            self.times[segment.start : segment.stop], target_times
        )

    def _select_frames(self, frame: int, shift: int = 0, direction: int = 1) -> np.ndarray:
        """Return T frames from `frame`, forward (`direction` 1) or backward (-1).

        Offsets at the nominal rate are used if they are accurate to within one frame, so that
        timestamp jitter has no effect and constant-rate video gets the published offsets.
        Otherwise frames are selected by time. `shift` is in frames at DATA.TARGET_FPS.
        """
        segment = self.get_segment(frame)
        offsets_s = direction * (self._offsets_s + shift / self.cfg.DATA.TARGET_FPS)
        nominal = frame + direction * get_window_offsets(self.cfg, self._fps, shift)
        nominal = nominal.clip(segment[0], segment[-1])
        target_times = (self.times[frame] + offsets_s).clip(
            self.times[segment[0]], self.times[segment[-1]]
        )
        if np.abs(self.times[nominal] - target_times).max() < self._tolerance_s:
            return np.asarray(nominal)
        return self._find_frames_by_time(frame, offsets_s)

    def _build_window(self, frames: np.ndarray) -> Window:
        """Return the window of these input frames, whose labels lie DATA.FORECAST later."""
        if not self.cfg.DATA.FORECAST:
            return Window(frames, frames, self.view, self.clip)
        label_times = self.times[frames] + self.cfg.DATA.FORECAST / self.cfg.DATA.TARGET_FPS
        labels = self._find_frames_by_time(frames[0], label_times - self.times[frames[0]])
        is_past_end = label_times - self.times[self.get_segment(frames[0])[-1]] > self._tolerance_s
        return Window(frames, np.where(is_past_end, NO_FRAME, labels), self.view, self.clip)

    def get_window_from(self, frame: int) -> Window:
        """Return the window that starts at `frame`, padded with its segment's last frame."""
        return self._build_window(self._select_frames(frame))

    def get_window_until(self, frame: int) -> Window:
        """Return the window that ends at `frame`, padded with its segment's first frame."""
        return self._build_window(self._find_frames_by_time(frame, -self._offsets_s[::-1]))

    def get_window_containing(self, frame: int, start: int) -> Window:
        """Return the window that contains `frame` and starts nearest to `start`."""
        preferred = self.get_window_from(start)
        if frame in preferred.frames:
            return preferred
        # These include `frame` itself, so one of their windows always contains it.
        starts = set(self._select_frames(frame, direction=-1).tolist())
        windows = map(self.get_window_from, sorted(starts, key=lambda s: abs(s - start)))
        return next(window for window in windows if frame in window.frames)

    def get_window_with_frames(self, frames: np.ndarray) -> Window:
        """Return a window of these (T,) input frames, which approximate a regular window.

        A forecast has the labels of the regular window that starts at the same frame.
        """
        window = self.get_window_from(int(frames[0]))
        labels = window.labels if self.cfg.DATA.FORECAST else frames
        return window._replace(frames=frames, labels=labels)

    def _get_last_start(self, segment: range) -> int:
        return int(self._select_frames(segment[-1], self.cfg.DATA.FORECAST, direction=-1)[-1])

    def get_start_frames(self) -> np.ndarray:
        """Return every start at which a window fits, and the first frame of shorter segments."""
        return np.concatenate(
            [np.arange(s.start, self._get_last_start(s) + 1) for s in self.segments]
        )

    def get_test_windows(self) -> list[Window]:
        """Return TEST.NUM_ENSEMBLE_VIEWS evenly spaced windows of the longest segment.

        They start from the segment's first frame. Forecasts start from its end, as in their
        published protocol.
        """
        segment = max(self.segments, key=len)
        count = self.cfg.TEST.NUM_ENSEMBLE_VIEWS
        last_start = self._get_last_start(segment)
        offsets = np.arange(count) * ((last_start - segment.start) // max(count - 1, 1))
        starts = last_start - offsets if self.cfg.DATA.FORECAST else segment.start + offsets
        return [self.get_window_from(start) for start in starts.tolist()]

    def get_test_frames(self) -> np.ndarray:
        """Return the sorted, distinct input frames of the test windows."""
        return np.unique([window.frames for window in self.get_test_windows()])

    def _subsample_segment(self, segment: range, every: int) -> np.ndarray:
        """Return about one frame in `every`, at a period that divides the frame interval."""
        if 1 in (self.cfg.DATA.NUM_FRAMES, every, len(segment)):
            return np.arange(segment.start, segment.stop, every)
        times = self.times[segment.start : segment.stop]
        duration = times[-1] - times[0]
        interval = get_frame_interval(self.cfg)
        period = interval / max(round(interval / duration * (len(times) - 1) / every), 1)
        target_times = times[0] + np.arange(int(duration / period + 1e-6) + 1) * period
        return segment.start + np.unique(find_nearest_indices(times, target_times))

    def subsample(self, every: int) -> np.ndarray:
        """Return the indices of about one frame in `every`, including each segment's first."""
        return np.concatenate([self._subsample_segment(s, every) for s in self.segments])

    def plan_windows(
        self, every: int = 1, causal: bool = False
    ) -> Iterator[tuple[Window, np.ndarray]]:
        """Yield windows that predict each frame of `subsample(every)` exactly once.

        Args:
            every: The subsampling factor. The windows contain only subsampled frames.
            causal: Whether only the last output of a window is used. Otherwise the windows
                interleave, and all outputs are used.

        Yields:
            A window, and the positions in it whose outputs are the predictions.
        """
        length = self.cfg.DATA.NUM_FRAMES
        for segment in self.segments:
            frames = self._subsample_segment(segment, every)
            times = self.times[frames]
            if causal or length == 1:
                for time in times:
                    indices = find_nearest_indices(
                        times, time - self._offsets_s[::-1] - TIE_BREAK_S
                    )
                    yield self._build_window(frames[indices]), np.array([length - 1])
            else:
                interval = get_frame_interval(self.cfg)
                for indices, positions in _interleave_windows(times, interval, length):
                    yield self._build_window(frames[indices]), positions


def _fit_window(
    times: np.ndarray, frame: int, interval: float, length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the frames of a window that starts at `frame`, with and without padding.

    Near the end of `times`, the window moves back by whole intervals. If it still does not fit,
    it is padded with the last frame.
    """
    steps_before = int((times[frame] - times[0]) / interval + 1e-6)
    steps_after = int((times[-1] - times[frame]) / interval + 1e-6)
    steps_back = min(max(length - 1 - steps_after, 0), steps_before)
    frames = find_nearest_indices(times, times[frame] + (np.arange(length) - steps_back) * interval)
    return frames, frames[: steps_back + 1 + steps_after]


def _interleave_windows(
    times: np.ndarray, interval: float, length: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each window's frames, and the positions of those that no earlier window covers.

    A window starts at the first uncovered frame, and has `length` frames `interval` seconds apart.
    At a constant frame rate their stride is an integer, so that windows interleave exactly: 9 of
    them cover 72 frames at the paper's settings. Otherwise the frames are selected by time.
    """
    indices = np.arange(len(times), dtype=float)
    is_uncovered = np.ones(len(times), bool)
    previous_stride = 0
    for frame in range(len(times)):
        if not is_uncovered[frame]:
            continue
        frames, unpadded = _fit_window(times, frame, interval, length)
        local_stride = round((unpadded[-1] - unpadded[0]) / max(len(unpadded) - 1, 1))
        # The previous stride is preferred, because a change of stride leaves frames uncovered.
        for stride in filter(None, (previous_stride, local_stride)):
            strided, strided_unpadded = _fit_window(indices, frame, stride, length)
            errors = np.abs(np.diff(times[strided_unpadded]) / interval - 1)
            if (errors <= INTERVAL_TOLERANCE + 1e-6).all():
                frames = strided
                unpadded = strided_unpadded
                previous_stride = stride
                break
        distinct_frames, positions = np.unique(unpadded, return_index=True)
        yield frames, positions[is_uncovered[distinct_frames]]
        is_uncovered[distinct_frames] = False


def check_forecast_horizon(cfg: Config, clips: Sequence[Clip]) -> None:
    """Raise GlcError if no clip is long enough to label every output of a forecast."""
    if not cfg.DATA.FORECAST or not clips:
        return
    windows = (WindowSampler.from_clip(cfg, clip).get_test_windows()[0] for clip in clips)
    if all(NO_FRAME in window.labels for window in windows):
        longest_s = max(np.ptp(clip.frame_times) for clip in clips)
        raise GlcError(
            f"DATA.FORECAST is {cfg.DATA.FORECAST}, so a window and its labels span "
            f"{get_window_duration(cfg):.2f} s, but the longest clip spans {longest_s:.2f} s. "
            "Reduce DATA.FORECAST or DATA.SAMPLING_RATE."
        )
