"""Predicting the gaze in every frame of one video."""

import os
import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import batched, chain, pairwise, repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from glc.config import Config
from glc.datasets.inputs import (
    InputArray,
    apply_view,
    compute_input_checksums,
    open_inputs,
    read_input_rows,
    wrap_inputs,
)
from glc.datasets.sampling import Window, WindowSampler
from glc.datasets.transforms import Size, get_evaluation_view
from glc.errors import GlcError
from glc.fileio import expand_path
from glc.inference.backends import (
    INFERENCE_BATCH_SIZE,
    encode_images,
    limit_torch_threads,
    stack_inputs,
    stack_windows,
    to_probabilities,
)
from glc.inference.loading import prepare_predictor
from glc.inference.results import Estimate, Prediction
from glc.inference.validation import validate_fps, validate_frame, validate_frames, validate_times
from glc.models.interface import GazeModel, evaluation_mode, get_model_device

# Interleaved windows consume frames and produce heatmaps in bursts, so the queues are deep.
QUEUE_DEPTH_FRAMES = 128
# Each window, with the positions in it whose heatmaps are used.
WindowPlan = Sequence[tuple[Window, np.ndarray]]
# Returns a window's extra inputs (T, ...) in its view, by name.
WindowInputReader = Callable[[Window], dict[str, Tensor]]


def check_frame_stride(every: int) -> None:
    """Reject an invalid subsampling factor."""
    if every < 1:
        raise GlcError(f"`every` must be 1 or more, but is {every}.")


def check_not_forecasting(cfg: Config) -> None:
    """Reject a model whose heatmaps are for later frames than its input."""
    if cfg.DATA.FORECAST:
        raise GlcError(
            f"These weights forecast the gaze of later frames (DATA.FORECAST {cfg.DATA.FORECAST}), "
            "so they cannot predict or draw it in the input frames. Evaluate them with `glc test`."
        )


def prefetch_in_thread[Item](items: Generator[Item]) -> Generator[Item]:
    """Yield `items`, produced ahead in a thread. An exception is raised at its item's position."""
    with closing(items), ThreadPoolExecutor(1) as executor:
        try:
            futures = deque(executor.submit(next, items, None) for _ in range(QUEUE_DEPTH_FRAMES))
            while (item := futures.popleft().result()) is not None:
                futures.append(executor.submit(next, items, None))
                yield item
        finally:
            executor.shutdown(cancel_futures=True)


def _uses_predict_windows(model: GazeModel, plan: WindowPlan) -> bool:
    """Return whether `plan` goes through `predict_windows`, which takes pixels and needs a clip."""
    first_window, _ = plan[0]
    return model.uses_windows and first_window.clip is not None


def _predict_window_batch(
    model: GazeModel, encoded: Tensor, plan: WindowPlan, read_inputs: WindowInputReader
) -> list[np.ndarray]:
    """Map encoded windows (B, T, ...) to each one's heatmaps (n, h, w) at its planned positions."""
    windows = [window for window, _ in plan]
    with evaluation_mode(model):
        if model.cfg.DATA.INPUTS:
            inputs = stack_inputs([read_inputs(window) for window in windows], encoded.device)
            log_probabilities = model(encoded.transpose(1, 2), inputs)
        elif _uses_predict_windows(model, plan):
            log_probabilities = model.predict_windows(encoded.transpose(1, 2), windows)
        elif model.causal:
            return list(to_probabilities(model.decode_last_frame(encoded), [len(plan)])[:, None])
        else:
            log_probabilities = model.from_encoded(encoded)
    heatmaps = to_probabilities(log_probabilities, encoded.shape[:2])
    return [heatmaps[index, positions] for index, (_, positions) in enumerate(plan)]


def _predict_sampled_frames(
    model: GazeModel,
    frames: Iterable[np.ndarray],
    frame_indices: np.ndarray,
    plan: WindowPlan,
    read_inputs: WindowInputReader,
) -> Iterator[np.ndarray]:
    """Yield a heatmap for each of `frames` in order. `frame_indices` locate them in the video.

    Each frame is encoded once, and is kept until its last window has been predicted.
    """
    # On a CPU, batching helps only a causal model, which does little work for each window.
    should_batch = model.causal or get_model_device(model).type == "cuda"
    batch_size = INFERENCE_BATCH_SIZE if should_batch else 1
    # From here on, an index is a position in `frames`.
    window_indices = np.searchsorted(frame_indices, [window.frames for window, _ in plan])
    oldest_needed = np.minimum.accumulate(window_indices.min(1)[::-1])[::-1]
    encode = partial(encode_images, model, use_encoder=not _uses_predict_windows(model, plan))
    encoded_batches = map(encode, batched(frames, INFERENCE_BATCH_SIZE))
    encoded_frames = enumerate(chain.from_iterable(encoded_batches))

    cache: dict[int, Tensor] = {}
    pending: dict[int, np.ndarray] = {}
    next_index = 0
    for start in range(0, len(plan), batch_size):
        batch_indices = window_indices[start : start + batch_size]
        batch_plan = plan[start : start + batch_size]
        cache = {index: cache[index] for index in cache if index >= oldest_needed[start]}
        while batch_indices.max() not in cache:
            index, encoded_frame = next(encoded_frames)
            cache[index] = encoded_frame
        with limit_torch_threads(model):
            encoded = stack_windows([[cache[index] for index in row] for row in batch_indices])
            outputs = _predict_window_batch(model, encoded, batch_plan, read_inputs)
        for row, (_, positions), heatmaps in zip(batch_indices, batch_plan, outputs, strict=True):
            pending.update(zip(row[positions].tolist(), heatmaps, strict=True))
        while next_index in pending:
            yield pending.pop(next_index)
            next_index += 1


def predict_heatmaps(
    model: GazeModel,
    frames: Iterable[np.ndarray],
    sampler: WindowSampler,
    read_inputs: WindowInputReader,
    every: int = 1,
) -> Generator[np.ndarray]:
    """Yield probabilities (h, w) over the view, for every frame of a video.

    A frame that subsampling skips is interpolated linearly between its neighbors' heatmaps. It
    repeats the previous heatmap if the model is causal or the next one is across a timestamp gap.

    Args:
        model: A gaze model.
        frames: The frames at `sampler.subsample(every)`, as uint8 (H, W, 3) after `sampler.view`.
        sampler: The video's window sampler.
        read_inputs: Returns the extra inputs of one of its windows.
        every: Run the model on about one frame in this many.
    """
    check_not_forecasting(model.cfg)
    indices = sampler.subsample(every)
    times = sampler.times
    plan = list(sampler.plan_windows(every, model.causal))
    heatmaps = _predict_sampled_frames(model, frames, indices, plan, read_inputs)
    previous = next(heatmaps)
    yield previous
    for (start, end), current in zip(pairwise(indices.tolist()), heatmaps, strict=True):
        interpolate = end in sampler.get_segment(start) and not model.causal
        for fraction in (times[start + 1 : end] - times[start]) / (times[end] - times[start]):
            yield (
                previous + np.float32(fraction) * (current - previous) if interpolate else previous
            )
        yield current
        previous = current
    yield from repeat(previous, len(times) - indices[-1] - 1)


def _spool_resized_frames(cfg: Config, frames: Iterable[Any]) -> tuple[np.ndarray, Size]:
    """Consume `frames`, and return them in the model's view (N, H, W, 3) with their original size.

    Windows are planned from all timestamps, so the frames must be counted before the first is
    predicted. The result maps a temporary file, and therefore need not fit in memory.
    """
    view = None
    with tempfile.TemporaryFile() as file:
        for image in validate_frames(frames):
            size = (image.shape[1], image.shape[0])
            view = view or get_evaluation_view(cfg, size)
            file.write(view.pixels([image]).tobytes())
        if view is None:
            raise GlcError("`video` has no frames.")
        file.flush()
        return np.memmap(file, np.uint8, "r").reshape(-1, view.crop, view.crop, 3), size


class VideoInput(NamedTuple):
    """A video file, an image directory or frames in memory, behind one interface.

    Attributes:
        read_frames: Maps increasing frame indices to uint8 RGB frames (H, W, 3).
        times: The presentation timestamps (N,), in seconds, which estimates report.
        size: The width and height of a frame.
        tracker_times: The eye tracker's timestamps (N,) of the same frames, if there are any.
        extra_inputs: The arrays of DATA.INPUTS, by name.
        is_resized: Whether `read_frames` returns frames in the model's view instead of `size`.
    """

    read_frames: Callable[[Sequence[int]], Iterable[np.ndarray]]
    times: np.ndarray
    size: Size
    tracker_times: np.ndarray | None = None
    extra_inputs: Mapping[str, InputArray] = {}
    is_resized: bool = False

    @property
    def capture_times(self) -> np.ndarray:
        """The timestamps that windows are sampled by: the tracker's can show dropped frames."""
        return self.times if self.tracker_times is None else self.tracker_times

    @classmethod
    def from_path(
        cls, path: Path, fps: float | None, input_names: Sequence[str] = ()
    ) -> "VideoInput":
        # Deferred, so that a pack can be evaluated without PyAV.
        from glc.datasets.readers.study import read_tracker_times
        from glc.video import probe, stream_frames

        timeline = probe(path, fps)
        return cls(
            partial(stream_frames, path),
            timeline.times,
            timeline.size,
            read_tracker_times(path),
            open_inputs(input_names, path),
        )

    @classmethod
    def from_frames(
        cls, cfg: Config, frames: Any, fps: float | None, times: Any = None
    ) -> "VideoInput":
        # Validated first, so that an invalid argument does not consume a generator.
        if times is None:
            fps = validate_fps(fps)
        elif fps is None:
            validate_times(times)
        else:
            raise GlcError("Pass either `fps` or `times`, not both.")
        is_indexable = isinstance(frames, Sequence | np.ndarray | Tensor) and len(frames) > 0
        if is_indexable:
            height, width, _ = validate_frame(frames[0]).shape
            size = (width, height)
        else:
            frames, size = _spool_resized_frames(cfg, frames)

        def read_frames(indices: Sequence[int]) -> Iterable[np.ndarray]:
            images = (frames[index] for index in indices)
            return validate_frames(images, size) if is_indexable else map(np.array, images)

        times = np.arange(len(frames)) / fps if fps else validate_times(times, len(frames))
        return cls(read_frames, times, size, is_resized=not is_indexable)

    def read_extra_inputs(self, window: Window) -> dict[str, Tensor]:
        """Return the window's extra inputs in its view, as float32 (T, ...) by name."""
        return apply_view(read_input_rows(self.extra_inputs, window.frames.tolist()), window.view)

    def estimate_gaze(self, model: GazeModel, every: int = 1) -> Generator[Estimate]:
        """Yield an estimate for every frame. Decoding and resizing run in another thread."""
        check_frame_stride(every)
        sampler = WindowSampler(model.cfg, self.capture_times, self.size)
        images = self.read_frames(sampler.subsample(every).tolist())
        resized = (
            image if self.is_resized else sampler.view.pixels([image])[0] for image in images
        )
        with closing(prefetch_in_thread(resized)) as frames:
            heatmaps = predict_heatmaps(model, frames, sampler, self.read_extra_inputs, every)
            calibration = model.provenance.calibration
            for heatmap, time in zip(heatmaps, self.times, strict=True):
                yield Estimate.from_heatmap(heatmap, time, sampler.view, self.size, calibration)


def predict(
    model: GazeModel | str | os.PathLike[str],
    video: str | os.PathLike[str] | Iterable[Any],
    *,
    fps: float | None = None,
    times: Any = None,
    heatmaps: bool = False,
    every: int = 1,
    precision: str | None = None,
    inputs: Mapping[str, Any] | None = None,
) -> Prediction:
    """Predict the gaze in every frame of a video.

    Args:
        model: A gaze model, which runs on the device that it is on, or a path or name as for
            `load_predictor`.
        video: A video file, a directory of images, or any iterable of uint8 RGB frames (H, W, 3),
            such as an array, a CPU tensor or a generator. A generator may reuse its buffer: its
            frames are resized to the model's input and stored in a temporary file.
        fps: The frame rate. Images require it, and frames require either it or `times`.
        times: The strictly increasing timestamps (N,) of frames, in seconds.
        heatmaps: Whether to return the heatmaps as well as their peaks.
        every: Run the model on about one frame in this many. The other frames' heatmaps are
            interpolated or, for a causal model, repeated.
        precision: "float32", "bfloat16" or "int8". The default is the model's own.
        inputs: An array (N, ...) for each name in the model's DATA.INPUTS. It is required with
            frames. For a path, the default is what the registered functions return.

    Returns:
        The point, timestamp, confidence and radius of each of the N frames.

    Raises:
        GlcError: If the video cannot be read, an argument is invalid, or the model forecasts.
    """
    model = prepare_predictor(model, precision)
    input_names = model.cfg.DATA.INPUTS
    if not isinstance(video, str | os.PathLike):
        video_input = VideoInput.from_frames(model.cfg, video, fps, times)
    elif times is not None:
        raise GlcError(f"Pass `times` only with frames in memory, not with the path {video}.")
    elif fps is None or expand_path(video).is_dir():
        video_input = VideoInput.from_path(expand_path(video), fps, () if inputs else input_names)
    else:
        raise GlcError(f"{video} has its own timestamps. Pass `fps` only with frames or images.")

    frame_count = len(video_input.times)
    if not video_input.extra_inputs:
        extra_inputs = wrap_inputs(input_names, inputs or {}, frame_count)
        video_input = video_input._replace(extra_inputs=extra_inputs)
    compute_input_checksums(video_input.extra_inputs)  # validates every row before predicting
    points = np.empty((frame_count, 2))
    confidence = np.empty(frame_count)
    radii = None if model.provenance.calibration is None else np.empty(frame_count)
    all_heatmaps = None
    for index, estimate in enumerate(video_input.estimate_gaze(model, every)):
        points[index] = estimate.point
        confidence[index] = estimate.confidence
        if radii is not None:
            radii[index] = estimate.radius_90_px
        if heatmaps:
            if all_heatmaps is None:
                all_heatmaps = np.empty((frame_count, *estimate.heatmap.shape), np.float32)
            all_heatmaps[index] = estimate.heatmap
    view = get_evaluation_view(model.cfg, video_input.size)
    return Prediction(
        points, video_input.times, confidence, all_heatmaps, view, video_input.size, radii
    )
