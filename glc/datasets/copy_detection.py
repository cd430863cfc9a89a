"""Fingerprints that identify a video's copies: its packet sizes, its gaze and one thumbnail."""

import hashlib
from pathlib import Path

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from glc.cache import Arrays, load_or_compute
from glc.datasets.clips import Clip, probe_video
from glc.datasets.published import parse_published_span
from glc.errors import GlcError
from glc.provenance import Anchor, SourceRecord
from glc.structures import GazeType

# Weights store the hashes, so these constants are part of their format.
WINDOW_FRAMES = 12
POSITION_LEVELS = 1024
HASH_MULTIPLIERS = np.cumprod(np.full(2 * WINDOW_FRAMES, 0x9E3779B97F4A7C15, np.uint64))
HASH_SHIFT = np.uint64(11)  # leaves 53 bits, which every JSON parser reads exactly
THUMBNAIL_SIZE = (8, 8)

ANCHOR_STRIDE_FRAMES = 32
MIN_MOVING_FRAMES = 5  # in a window, since constant gaze identifies nothing
MIN_SACCADE_DIFFERENCE = 0.1  # of the fourth order, which a jump of 0.033 exceeds
MIN_DISTINCT_PACKET_SIZES = 8  # a still or uncompressed video has fewer, which identify nothing
MIN_COPY_CORRELATION = 0.98
MAX_COPY_DIFFERENCE = 4  # mean absolute, in 8-bit levels
MAX_UNRELATED_CORRELATION = 0.5


def hash_gaze_windows(clip: Clip) -> tuple[np.ndarray, np.ndarray]:
    """Hash each window of WINDOW_FRAMES in which the gaze is tracked and moves.

    Returns:
        The (N,) hashes, and the (N,) index in the clip of each window's first frame.
    """
    if len(clip) < WINDOW_FRAMES:
        return np.zeros(0, np.uint64), np.zeros(0, np.int64)
    levels = np.rint(np.nan_to_num(clip.gaze.xy).clip(0, 1) * POSITION_LEVELS).astype(np.uint64)
    is_tracked = clip.gaze.type != GazeType.UNTRACKED
    is_moving = (levels[1:] != levels[:-1]).any(1)
    tracked_counts = np.convolve(is_tracked, np.ones(WINDOW_FRAMES, int), "valid")
    moving_counts = np.convolve(is_moving, np.ones(WINDOW_FRAMES - 1, int), "valid")
    starts = np.flatnonzero(
        (tracked_counts == WINDOW_FRAMES) & (moving_counts >= MIN_MOVING_FRAMES)
    )
    windows = sliding_window_view(levels.ravel(), 2 * WINDOW_FRAMES)[2 * starts]
    return (windows @ HASH_MULTIPLIERS) >> HASH_SHIFT, starts


def select_anchors(clip: Clip) -> list[Anchor]:
    """Return the window with the most abrupt gaze motion in every ANCHOR_STRIDE_FRAMES."""
    hashes, starts = hash_gaze_windows(clip)
    if not len(starts):
        return []
    differences = np.abs(np.diff(np.nan_to_num(clip.gaze.xy), 4, axis=0)).max(1)
    abruptness = sliding_window_view(differences, WINDOW_FRAMES - 4)[starts].max(1)
    blocks = starts // ANCHOR_STRIDE_FRAMES
    order = np.lexsort((-abruptness, blocks))
    selected = order[np.unique(blocks, return_index=True)[1]]
    frames = clip.start + starts[selected]
    has_saccade = abruptness[selected] > MIN_SACCADE_DIFFERENCE
    return list(zip(hashes[selected].tolist(), frames.tolist(), has_saccade.tolist(), strict=True))


def hash_packet_sizes(clip: Clip) -> str:
    """Return a checksum of a clip's video that remuxing keeps, or "" if it has none."""
    if clip.is_packed or parse_published_span(clip.name):
        return ""
    try:
        sizes = probe_video(clip.video).packet_sizes.astype("<i8")
    except GlcError:  # it is reported when the clip is loaded
        return ""
    if len(np.unique(sizes)) < MIN_DISTINCT_PACKET_SIZES:
        return ""
    return hashlib.sha256(sizes.tobytes()).hexdigest()[:16]


def _decode_thumbnail(video: Path) -> Arrays:
    from glc.video import probe, stream_lazy_frames  # packs are read without PyAV

    frame_count = len(probe(video, fps=1))
    frames = [load_frame() for load_frame in stream_lazy_frames(video, [frame_count // 2], 1)]
    thumbnail = cv2.resize(frames[0], THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)
    return {"frame_count": np.array(frame_count), "thumbnail": thumbnail}


def read_appearance(clip: Clip) -> SourceRecord:
    """Return `frame_count` and `thumbnail` of a clip's video, unless it is packed or unreadable.

    A published clip has none either: its name identifies its copies, and EGTEA has 10,321 videos.
    """
    if clip.is_packed or parse_published_span(clip.name):
        return {}
    try:
        arrays = load_or_compute("thumbnail", [clip.video], lambda: _decode_thumbnail(clip.video))
    except GlcError:  # it is reported when the clip is loaded
        return {}
    return {
        "frame_count": int(arrays["frame_count"]),
        "thumbnail": arrays["thumbnail"].tobytes().hex(),
    }


def _compare_thumbnails(first: SourceRecord, second: SourceRecord) -> tuple[float, float]:
    """Return the correlation of two thumbnails, and their mean absolute difference."""
    thumbnails = [list(bytes.fromhex(record["thumbnail"])) for record in (first, second)]
    pixels = np.array(thumbnails, float).reshape(2, -1, 3)
    centered = (pixels - pixels.mean(1, keepdims=True)).reshape(2, -1)
    norm_product = np.linalg.norm(centered, axis=1).prod()
    correlation = centered[0] @ centered[1] / max(norm_product, 1e-9)
    return float(correlation), float(np.abs(pixels[0] - pixels[1]).mean())


def has_equal_thumbnails(first: SourceRecord, second: SourceRecord) -> bool:
    """Return whether both videos have a thumbnail, and these differ only as encodings do."""
    if "thumbnail" not in first or "thumbnail" not in second:
        return False
    correlation, difference = _compare_thumbnails(first, second)
    return difference <= MAX_COPY_DIFFERENCE and correlation >= MIN_COPY_CORRELATION


def is_same_recording(
    first: SourceRecord, second: SourceRecord, frame_offset: int, has_saccade: bool
) -> bool:
    """Return whether two videos that share a gaze window show the same recording.

    A window with a saccade suffices unless the thumbnails are unrelated. Smooth gaze may come from
    a formula, so it also requires equal thumbnails.

    Args:
        first: The appearance of one video.
        second: The appearance of the other.
        frame_offset: The difference between the window's frame indices in the two.
        has_saccade: Whether the window contains a saccade.
    """
    if (
        frame_offset
        or "thumbnail" not in first
        or first["frame_count"] != second.get("frame_count")
    ):
        return has_saccade  # the thumbnails do not show the same instant
    if has_saccade:
        correlation, difference = _compare_thumbnails(first, second)
        return difference <= MAX_COPY_DIFFERENCE or correlation > MAX_UNRELATED_CORRELATION
    return has_equal_thumbnails(first, second)
