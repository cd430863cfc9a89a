"""`Timeline`: the timestamp of every frame of a video, and its display geometry."""

from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property, partial
from pathlib import Path

import cv2
import numpy as np

from glc.cache import Arrays
from glc.errors import GlcError
from glc.timestamps import split_at_gaps

DEFAULT_FPS = 30.0  # for a stream that states no frame rate
MAX_SIDE_PIXELS = 8192
MAX_FRAMES = 10_000_000  # 92 hours at 30 fps
_ROTATE_CODES = {1: cv2.ROTATE_90_COUNTERCLOCKWISE, 2: cv2.ROTATE_180, 3: cv2.ROTATE_90_CLOCKWISE}

LazyFrame = Callable[[], np.ndarray]  # converts a frame to uint8 RGB (H, W, 3) when called


@dataclass(frozen=True)
class Timeline:
    """A video's timestamps and display geometry. Its length is the frame count.

    Attributes:
        pts: Presentation timestamps (N,), in units of `time_base`.
        time_base: Seconds per timestamp unit.
        size: Width and height in pixels, as displayed.
        nominal_fps: The frame rate that the file states. It is used only for a single frame.
        quarter_turns: Counterclockwise quarter turns that make a stored frame upright.
        mirrored: Whether the frame is flipped horizontally after the rotation.
        keyframes: The pts and dts of each keyframe (K, 2). Empty if every frame can be decoded
            independently.
        corrected_pts: The dts and the correct pts of each packet (P, 2). Empty if the container's
            own pts are reliable.
        packet_sizes: The encoded size of each frame in bytes (N,). Empty for images and VRS files.
    """

    pts: np.ndarray
    time_base: Fraction
    size: tuple[int, int]
    nominal_fps: float
    quarter_turns: int = 0
    mirrored: bool = False
    keyframes: np.ndarray = field(default_factory=partial(np.empty, 0, np.int64))
    corrected_pts: np.ndarray = field(default_factory=partial(np.empty, 0, np.int64))
    packet_sizes: np.ndarray = field(default_factory=partial(np.empty, 0, np.int64))

    def __len__(self) -> int:
        return len(self.pts)

    @property
    def times(self) -> np.ndarray:
        """The timestamps (N,) in seconds. The first is not necessarily zero."""
        return self.pts * self.time_base.numerator / self.time_base.denominator

    @cached_property
    def fps(self) -> float:
        """The mean frame rate, excluding gaps such as pauses and dropouts."""
        if len(self) == 1:
            return self.nominal_fps
        segments = [s for s in split_at_gaps(self.times) if len(s) > 1] or [range(len(self))]
        ticks = sum(int(self.pts[segment[-1]] - self.pts[segment[0]]) for segment in segments)
        return float(sum(len(segment) - 1 for segment in segments) / (ticks * self.time_base))

    @cached_property
    def keyframe_indices(self) -> np.ndarray:
        """The indices (K,) of the frames at which decoding can start."""
        if not len(self.keyframes):
            return np.arange(len(self))
        return np.searchsorted(self.pts, self.keyframes[:, 0])

    def to_arrays(self) -> Arrays:
        """Serialize for the disk cache. Changing a key requires a new `CACHE_VERSION`."""
        metadata = [
            *self.time_base.as_integer_ratio(),
            *self.size,
            self.quarter_turns,
            self.mirrored,
        ]
        return {
            "pts": self.pts,
            "metadata": np.array(metadata),
            "nominal_fps": np.array(self.nominal_fps),
            "keyframes": self.keyframes,
            "corrected_pts": self.corrected_pts,
            "packet_sizes": self.packet_sizes,
        }

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Timeline":
        """Deserialize the result of `to_arrays`."""
        numerator, denominator, width, height, quarter_turns, mirrored = arrays["metadata"].tolist()
        return cls(
            pts=arrays["pts"],
            time_base=Fraction(numerator, denominator),
            size=(width, height),
            nominal_fps=float(arrays["nominal_fps"]),
            quarter_turns=quarter_turns,
            mirrored=bool(mirrored),
            keyframes=arrays["keyframes"],
            corrected_pts=arrays["corrected_pts"],
            packet_sizes=arrays["packet_sizes"],
        )


def rotate_upright(image: np.ndarray, quarter_turns: int, mirrored: bool = False) -> np.ndarray:
    """Rotate `image` counterclockwise by `quarter_turns`, then flip it if `mirrored`."""
    if quarter_turns:
        image = cv2.rotate(image, _ROTATE_CODES[quarter_turns])
    return cv2.flip(image, 1) if mirrored else image


def check_frame_size(source: Path | str, size: tuple[int, int]) -> None:
    """Raise a GlcError if the width or height exceeds `MAX_SIDE_PIXELS`."""
    if max(size) > MAX_SIDE_PIXELS:
        raise GlcError(
            f"{source} has a frame size of {size[0]} x {size[1]}, which exceeds the limit of "
            f"{MAX_SIDE_PIXELS} pixels per side."
        )


def check_frame_count(source: Path | str, frame_count: int) -> None:
    """Raise a GlcError if `frame_count` exceeds `MAX_FRAMES`."""
    if frame_count > MAX_FRAMES:
        raise GlcError(f"{source} exceeds the limit of {MAX_FRAMES} frames.")
