"""Validation of the frames and timestamps that a caller passes in memory."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from glc.datasets.transforms import Size
from glc.errors import GlcError


def validate_frame(frame: Any, expected_size: Size | None = None) -> np.ndarray:
    """Return `frame` as an array, which must be uint8 (H, W, 3), and of `expected_size` if set."""
    image = np.asarray(frame)
    if image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.size:
        raise GlcError(
            "A frame must be uint8 RGB of shape (height, width, 3), "
            f"but is {image.dtype} of shape {image.shape}."
        )
    if expected_size not in (None, image.shape[1::-1]):
        raise GlcError(
            f"All frames must have the same size: (width, height) is {image.shape[1::-1]}, "
            f"but expected {expected_size}."
        )
    return image


def validate_fps(fps: float | None) -> float:
    """Return `fps`, which must be positive and finite."""
    if fps is None or not 0 < fps < math.inf:
        raise GlcError(
            f"Frames without timestamps require a positive `fps`, such as fps=30, but it is {fps}."
        )
    return fps


def validate_frames(frames: Iterable[Any], size: Size | None = None) -> Iterator[np.ndarray]:
    """Yield `validate_frame` of each frame. All must have `size`, or else that of the first."""
    if not isinstance(frames, Iterable):
        raise GlcError(f"Expected a path or an iterable of frames, not {type(frames).__name__}.")
    for frame in frames:
        image = validate_frame(frame, size)
        size = (image.shape[1], image.shape[0])
        yield image


def validate_times(times: Any, frame_count: int | None = None) -> np.ndarray:
    """Return `times` (N,) as a float64 copy. They must increase, and N be any `frame_count`."""
    expected = "`times` must be a non-empty 1-D array of finite, strictly increasing seconds"
    try:
        array = np.array(times, float)
    except (TypeError, ValueError):
        raise GlcError(f"{expected}, but is a non-numeric {type(times).__name__}.") from None
    if array.ndim != 1 or not array.size:
        actual = "is None" if times is None else f"has shape {array.shape}"
        raise GlcError(f"{expected}, but {actual}.")
    is_valid = np.isfinite(array) & (np.diff(array, prepend=-np.inf) > 0)
    if not is_valid.all():
        index = is_valid.argmin()
        raise GlcError(f"{expected}, but times[{index}] is {array[index]}.")
    if frame_count not in (None, len(array)):
        raise GlcError(f"`times` has {len(array)} values, but there are {frame_count} frames.")
    return array
