"""Gaze estimation for live video, from past frames only."""

import math
import os
from collections import deque
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import dataclass
from threading import Condition, Event, Thread
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from glc.datasets.inputs import (
    apply_view,
    compute_input_checksums,
    open_inputs,
    read_input_rows,
    wrap_inputs,
)
from glc.datasets.sampling import WindowSampler, get_frame_interval
from glc.datasets.transforms import Size, View, get_evaluation_view
from glc.errors import GlcError
from glc.fileio import expand_path
from glc.inference.backends import (
    encode_images,
    limit_torch_threads,
    stack_inputs,
    stack_windows,
    to_probabilities,
)
from glc.inference.loading import prepare_predictor
from glc.inference.predictor import check_not_forecasting
from glc.inference.results import Estimate
from glc.inference.validation import validate_fps, validate_frame
from glc.models.interface import GazeModel, evaluation_mode
from glc.timestamps import GAP_SECONDS, find_nearest_indices, split_at_gaps

TIMESTAMP_HISTORY_FRAMES = 64  # the timestamps that give the frame rate for gap detection
# A model that is at most this many frames behind encodes the newest two together, which uses two
# cores better than one frame does. A slower one predicts only the newest, to keep the latency low.
MAX_BATCHED_BACKLOG = 3
LIVE_BATCH_SIZE = 2
MAX_QUEUE_SPACING_SECONDS = 0.1  # between the dropped frames kept for windows: well below a gap


@dataclass(eq=False)
class _BufferedFrame:
    time: float
    pixels: np.ndarray  # resized and cropped for the model
    inputs: dict[str, Tensor]  # the extra inputs, transformed likewise
    encoded: Tensor | None = None  # computed when a window first needs it


class GazeStream:
    """Estimates the gaze in a live video, one frame at a time, from past frames only.

    Call the stream with each frame. If the model is slower than the camera, call `add` with every
    frame and `estimate` whenever there is time. Only the frames that span one window are kept,
    and a gap in the timestamps clears them. For a causal model, the estimates equal `predict`'s.

    Args:
        model: A gaze model, which runs on the device that it is on, or a path or name as for
            `load_predictor`.
        fps: The frame rate. Without it, each frame needs a `time`.
        precision: "float32", "bfloat16" or "int8". The default is the model's own.

    Raises:
        GlcError: If the model cannot be loaded, or it forecasts.
    """

    def __init__(
        self,
        model: GazeModel | str | os.PathLike[str],
        fps: float | None = None,
        precision: str | None = None,
    ) -> None:
        self.model = prepare_predictor(model, precision)
        self.fps = fps
        cfg = self.model.cfg
        check_not_forecasting(cfg)
        self.window_seconds = (cfg.DATA.NUM_FRAMES - 1) * get_frame_interval(cfg)
        self.reset()

    def __call__(
        self, frame: Any, time: float | None = None, inputs: Mapping[str, Any] | None = None
    ) -> Estimate:
        """Add a frame and return its estimate. The arguments are those of `add`."""
        self.add(frame, time, inputs)
        return self.estimate()

    def reset(self) -> None:
        """Discard all frames, as after a scene cut. The next frame may have any size and time."""
        self.size: Size | None = None
        self._buffer: deque[_BufferedFrame] = deque()
        self._times: deque[float] = deque(maxlen=TIMESTAMP_HISTORY_FRAMES)

    def add(
        self, frame: Any, time: float | None = None, inputs: Mapping[str, Any] | None = None
    ) -> None:
        """Add a frame without running the model.

        Args:
            frame: A uint8 RGB image (H, W, 3), of the same size as the earlier frames.
            time: The frame's timestamp in seconds, later than the previous one. By default the
                first is 0, and each other one is 1 / `fps` after the previous.
            inputs: This frame's row for each name in the model's DATA.INPUTS.
        """
        image = validate_frame(frame, self.size)
        if time is None:
            period = 1 / validate_fps(self.fps)
            time = self._buffer[-1].time + period if self._buffer else 0.0
        if not math.isfinite(time) or (self._buffer and time <= self._buffer[-1].time):
            raise GlcError(f"`time` must be finite and later than the last frame's, but is {time}.")
        size = (image.shape[1], image.shape[0])
        view = get_evaluation_view(self.model.cfg, size)
        frame_inputs = self._transform_inputs(inputs or {}, view)
        self.size = size
        self._times.append(time)
        if self._is_after_gap():
            self._buffer.clear()
        self._buffer.append(_BufferedFrame(time, view.pixels([image])[0], frame_inputs))
        while len(self._buffer) > 1 and self._buffer[1].time < time - self.window_seconds:
            self._buffer.popleft()

    def estimate(self, hurry: bool = False) -> Estimate:
        """Estimate the gaze in the newest frame.

        Until the frames span a whole window, the window is padded by repeating the first frame.

        Args:
            hurry: For a model with a frame encoder, encode only the newest frame. Each other
                frame of the window is replaced by the nearest one that is already encoded.

        Returns:
            The newest frame's point, timestamp, confidence, heatmap, box and radius.
        """
        if self.size is None:
            raise GlcError("The stream has no frames. Call `add` before `estimate`.")
        times = np.array([frame.time for frame in self._buffer])
        window = WindowSampler(self.model.cfg, times, self.size).get_window_until(len(times) - 1)
        frames = [self._buffer[index] for index in window.frames]
        if self.model.has_frame_encoder and hurry and not frames[0].inputs:
            frames = self._find_nearest_encoded(times[window.frames])
        with limit_torch_threads(self.model), evaluation_mode(self.model):
            encoded = stack_windows([[self._encode_frame(frame) for frame in frames]])
            if frames[0].inputs:
                inputs = stack_inputs([frame.inputs for frame in frames], encoded.device)
                output = self.model(encoded.transpose(1, 2), stack_inputs([inputs], encoded.device))
                heatmap = to_probabilities(output, encoded.shape[:2])[0, -1]
            else:
                [heatmap] = to_probabilities(self.model.decode_last_frame(encoded), [1])
        calibration = self.model.provenance.calibration
        return Estimate.from_heatmap(heatmap, times[-1], window.view, self.size, calibration)

    def _estimate_together(self, frames: list[np.ndarray], times: list[float]) -> list[Estimate]:
        """Add frames and return each one's hurried estimate. They are encoded as one batch."""
        view = get_evaluation_view(self.model.cfg, (frames[0].shape[1], frames[0].shape[0]))
        encodings = encode_images(self.model, list(view.pixels(frames)))
        estimates = []
        for frame, time, encoded in zip(frames, times, encodings, strict=True):
            self.add(frame, time)
            self._buffer[-1].encoded = encoded
            estimates.append(self.estimate(hurry=True))
        return estimates

    def _transform_inputs(self, inputs: Mapping[str, Any], view: View) -> dict[str, Tensor]:
        """Validate one frame's extra inputs, and return them in `view`."""
        single_rows = {name: [row] for name, row in inputs.items()}
        arrays = wrap_inputs(self.model.cfg.DATA.INPUTS, single_rows, 1)
        tensors = apply_view(read_input_rows(arrays, [0]), view)
        for name, [row] in tensors.items():
            if self._buffer and row.shape != self._buffer[-1].inputs[name].shape:
                raise GlcError(
                    f"Input '{name}' has shape {tuple(row.shape)}, but had "
                    f"{tuple(self._buffer[-1].inputs[name].shape)} in the previous frame."
                )
        return {name: rows[0] for name, rows in tensors.items()}

    def _is_after_gap(self) -> bool:
        """Return whether a timestamp gap precedes the newest frame."""
        is_late = len(self._times) > 1 and self._times[-1] - self._times[-2] > GAP_SECONDS
        return is_late and len(split_at_gaps(np.array(self._times))[-1]) == 1

    def _encode_frame(self, frame: _BufferedFrame) -> Tensor:
        if frame.encoded is None:
            frame.encoded = encode_images(self.model, [frame.pixels])[0]
        return frame.encoded

    def _find_nearest_encoded(self, times: np.ndarray) -> list[_BufferedFrame]:
        """Return the frame nearest to each of `times`, among the encoded ones and the newest."""
        newest = self._buffer[-1]
        frames = [frame for frame in self._buffer if frame.encoded is not None or frame is newest]
        indices = find_nearest_indices(np.array([frame.time for frame in frames]), times)
        return [frames[index] for index in indices]


class CapturedFrame(NamedTuple):
    """A decoded frame that has not yet been converted to RGB."""

    frame_index: int
    time: float  # on the source's clock
    to_rgb: Callable[[], np.ndarray]
    arrival_time: float  # on the `time.monotonic` clock


class LivePrediction(NamedTuple):
    """One result of `predict_live`."""

    frame_index: int  # from 0, counting dropped frames
    estimate: Estimate
    delay_seconds: float  # from the frame's arrival to its estimate
    image: np.ndarray  # the uint8 RGB frame (H, W, 3)


class CaptureThread(Thread):
    """Decodes a source, and queues the newest frame and enough earlier ones for its window."""

    def __init__(self, source: str, stream: GazeStream) -> None:
        super().__init__(daemon=True)  # a blocked read from a pipe cannot be interrupted
        self.source = source
        frame_interval = get_frame_interval(stream.model.cfg)
        self.spacing_seconds = min(MAX_QUEUE_SPACING_SECONDS, frame_interval / 2)
        self.queue: deque[CapturedFrame] = deque(
            maxlen=math.ceil(2 * stream.window_seconds / self.spacing_seconds) + 2
        )
        self.condition = Condition()
        self.stopped = Event()
        self.error: Exception | None = None

    def run(self) -> None:
        from glc.video import capture_frames  # deferred, because it imports PyAV

        try:
            is_file = expand_path(self.source).is_file()
            start_time = 0.0
            with closing(capture_frames(self.source)) as frames:
                for frame_index, (time, to_rgb) in enumerate(frames):
                    now = monotonic()
                    start_time = start_time or now
                    arrival_time = start_time + time if is_file else now  # files play in real time
                    if self.stopped.wait(max(arrival_time - now, 0)):
                        break
                    self.put_frame(CapturedFrame(frame_index, time, to_rgb, arrival_time))
        except Exception as error:
            self.error = error
        finally:
            with self.condition:
                self.stopped.set()
                self.condition.notify()

    def put_frame(self, frame: CapturedFrame) -> None:
        """Queue `frame`, replacing the last one if that keeps the spacing in `spacing_seconds`."""
        with self.condition:
            if len(self.queue) > 1 and frame.time - self.queue[-2].time <= self.spacing_seconds:
                self.queue.pop()
            self.queue.append(frame)
            self.condition.notify()

    def get_frames(self) -> list[CapturedFrame]:
        """Wait for frames, and remove all from the queue. Return none once the source has ended."""
        with self.condition:
            self.condition.wait_for(lambda: self.queue or self.stopped.is_set())
            frames = list(self.queue)
            self.queue.clear()
        if self.error and not frames:
            raise self.error
        return frames

    def close(self) -> None:
        self.stopped.set()
        self.join(timeout=1)


def predict_live(stream: GazeStream, source: str) -> Generator[LivePrediction]:
    """Yield estimates for the newest frame of `source`, dropping frames if the model is slower.

    Args:
        stream: The stream to use, which is reset first.
        source: A camera index, a URL, a named pipe, "-" for stdin, or a file to play in real time.
    """
    input_names = stream.model.cfg.DATA.INPUTS
    if input_names and not expand_path(source).is_file():
        raise GlcError(
            f"The model has DATA.INPUTS {input_names}, which can be read only for a video file. "
            "For a camera, a URL or a pipe, pass `inputs` with each frame to glc.GazeStream."
        )
    arrays = open_inputs(input_names, expand_path(source))
    compute_input_checksums(arrays)  # validates every row before predicting

    def read_inputs(frame_index: int) -> dict[str, np.ndarray]:
        return {name: rows[0] for name, rows in read_input_rows(arrays, [frame_index]).items()}

    stream.reset()
    # A warm-up, since the first call is the slowest.
    stream(np.zeros((64, 64, 3), np.uint8), 0.0, read_inputs(0))
    stream.reset()
    with closing(CaptureThread(source, stream)) as capture:
        capture.start()
        can_batch = stream.model.has_frame_encoder and not input_names
        previous_index = -1
        while frames := capture.get_frames():
            backlog = frames[-1].frame_index - previous_index
            previous_index = frames[-1].frame_index
            count = LIVE_BATCH_SIZE if can_batch and backlog <= MAX_BATCHED_BACKLOG else 1
            for frame in frames[:-count]:
                stream.add(frame.to_rgb(), frame.time, read_inputs(frame.frame_index))
            frames = frames[-count:]
            images = [frame.to_rgb() for frame in frames]
            if len(frames) > 1:
                estimates = stream._estimate_together(images, [frame.time for frame in frames])
            else:
                stream.add(images[0], frames[0].time, read_inputs(frames[0].frame_index))
                estimates = [stream.estimate(hurry=True)]
            for frame, estimate, image in zip(frames, estimates, images, strict=True):
                delay_seconds = monotonic() - frame.arrival_time
                yield LivePrediction(frame.frame_index, estimate, delay_seconds, image)
