"""Reading frames by index from a video file, an Aria VRS recording or a directory of images."""

import math
import re
from collections.abc import Generator, Sequence
from contextlib import closing
from fractions import Fraction
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from glc.cache import load_or_compute
from glc.errors import GlcError
from glc.fileio import get_file_stamp
from glc.video import pyav, vrs
from glc.video.timeline import LazyFrame, Timeline, check_frame_size

IMAGE_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}


def probe(path: str | Path, fps: float | None = None) -> Timeline:
    """Return a video's timestamps and display size.

    A file is scanned once. The result is cached in memory and on disk until the file changes.

    Args:
        path: A video file, an Aria `.vrs` recording, or a directory of images.
        fps: The frame rate of a directory of images, which requires it. It is ignored for a file.

    Returns:
        The `Timeline`. `len(timeline)` is the frame count, `timeline.times` (N,) the timestamps in
        seconds, `timeline.fps` the mean frame rate, and `timeline.size` the width and height.

    Raises:
        GlcError: The video is missing, truncated or corrupt, or a directory has no valid `fps`.
    """
    path = Path(path)
    if not path.is_dir():
        return _probe_file(path, get_file_stamp(path))
    files, size = _scan_image_directory(path, get_file_stamp(path))
    if fps is None or not 0 < fps < math.inf:
        raise GlcError(
            f"{path} is a directory of images, so it requires a positive frame rate, but fps is "
            f"{fps}."
        )
    period = (1 / Fraction(fps)).limit_denominator(1_000_000)
    return Timeline(np.arange(len(files)), period, size, fps)


def stream_frames(
    path: str | Path, indices: Sequence[int] | None = None, threads: int = 0
) -> Generator[np.ndarray, None, None]:
    """Decode frames in one pass, without holding the video in memory.

    Frames appear as in a player: rotated upright, with square pixels, and tone-mapped if HDR.

    Args:
        path: A video file, an Aria `.vrs` recording, or a directory of images.
        indices: Strictly increasing frame indices, from 0. The default is every frame.
        threads: The number of decoder threads for a video file, or 0 for FFmpeg's default.

    Yields:
        uint8 RGB frames (H, W, 3).

    Raises:
        GlcError: The video cannot be decoded, or an index is out of range.
        ValueError: `indices` is not strictly increasing.
    """
    with closing(stream_lazy_frames(path, indices, threads)) as lazy_frames:
        for get_frame in lazy_frames:
            yield get_frame()


def stream_lazy_frames(
    path: str | Path, indices: Sequence[int] | None = None, threads: int = 0
) -> Generator[LazyFrame, None, None]:
    """Like `stream_frames`, but yield functions that return the frames.

    A frame whose function is never called is not converted to RGB.
    """
    path = Path(path)
    timeline = probe(path, fps=1)  # indices do not depend on the frame rate
    requested = np.arange(len(timeline)) if indices is None else np.asarray(indices, np.int64)
    if not len(requested):
        return
    if (np.diff(requested) <= 0).any():
        raise ValueError("`indices` must be strictly increasing.")
    if requested[0] < 0 or requested[-1] >= len(timeline):
        index = requested[0] if requested[0] < 0 else requested[-1]
        raise GlcError(f"{path} has frames 0 to {len(timeline) - 1}, and no frame {index}.")
    if path.is_dir():
        yield from (partial(_read_directory_frame, path, index) for index in requested.tolist())
    elif _is_vrs(path):
        yield from vrs.decode_frames(path, requested)
    else:
        yield from pyav.decode_frames(path, timeline, requested, threads)


def read_frames(path: str | Path, indices: Sequence[int]) -> list[np.ndarray]:
    """Read a few frames by index, with one decoder thread.

    Args:
        path: A video file, an Aria `.vrs` recording, or a directory of images.
        indices: Frame indices from 0, in any order. A repeated frame is decoded once.

    Returns:
        One uint8 RGB frame (H, W, 3) per entry of `indices`, as `stream_frames` yields it.

    Raises:
        GlcError: The video cannot be decoded, or an index is out of range.
    """
    unique_indices = sorted(set(indices))
    frames = dict(zip(unique_indices, stream_frames(path, unique_indices, threads=1), strict=True))
    return [frames[index] for index in indices]


def list_image_files(directory: Path) -> list[Path]:
    """Return the images of `directory`, in frame order."""
    return _scan_image_directory(directory, get_file_stamp(directory))[0]


def _is_vrs(path: Path) -> bool:
    return path.suffix.lower() == ".vrs"


@lru_cache(maxsize=256)
def _probe_file(path: Path, _stamp: str) -> Timeline:
    if _is_vrs(path):
        return vrs.load_frame_table(path).timeline
    arrays = load_or_compute("timelines", [path], lambda: pyav.scan_video(path).to_arrays())
    return Timeline.from_arrays(arrays)


def _get_natural_sort_key(path: Path) -> tuple[list[str | int], str]:
    """Return a key that sorts frame_9 before frame_10."""
    parts = re.split(r"([0-9]+)", path.stem.lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.name


@lru_cache(maxsize=8)
def _scan_image_directory(directory: Path, _stamp: str) -> tuple[list[Path], tuple[int, int]]:
    """Return the image files in frame order, and the first one's width and height."""
    try:
        files = [
            path
            for path in directory.iterdir()
            if path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")
        ]
    except OSError as error:
        raise GlcError(f"{directory} cannot be read: {error.strerror}.") from None
    if not files:
        raise GlcError(
            f"{directory} is a directory with no images ({' '.join(sorted(IMAGE_SUFFIXES))})."
        )
    files.sort(key=_get_natural_sort_key)
    height, width, _ = _read_image(files[0]).shape
    return files, (width, height)


def _read_image(path: Path) -> np.ndarray:
    """Return uint8 RGB (H, W, 3), with the EXIF orientation applied."""
    try:
        with Image.open(path) as image:
            check_frame_size(path, image.size)
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I"):  # 16-bit grayscale, which Pillow would clip to white
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            return np.array(upright.convert("RGB"))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise GlcError(f"{path} cannot be read as an image: {error}.") from None


def _read_directory_frame(directory: Path, index: int) -> np.ndarray:
    files, (width, height) = _scan_image_directory(directory, get_file_stamp(directory))
    image = _read_image(files[index])
    if image.shape[:2] != (height, width):
        raise GlcError(
            f"{files[index]} is {image.shape[1]} x {image.shape[0]}, but {files[0].name} is "
            f"{width} x {height}. All images in the directory must have the same size."
        )
    return image
