"""Detection of exporter artifacts in a scene video: a drawn gaze marker, and gray padding."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np

from glc.cache import load_or_compute
from glc.datasets.clips import Gaze, probe_video
from glc.datasets.readers.metadata import METADATA_FILE_NAMES, read_inherited_metadata
from glc.errors import GlcError
from glc.structures import MEASURED_GAZE_TYPES, GazeType

MIN_SAMPLED_FRAMES = 5
MAX_SAMPLED_FRAMES = 24
MAX_SAMPLED_VIDEOS = 8  # of a recording that is stored as many short videos
FRAME_STRIDE = 4  # between sampled frames that follow the same keyframe
MAX_FRAMES_AFTER_KEYFRAME = 300
REFERENCE_HEIGHT_PX = 720  # the lengths below refer to a frame that is scaled to this height
MARKER_TOLERANCE_PX = 2  # between the marker's center and the gaze position
EDGE_DISTANCES_PX = (8, 16)  # from a ring or a disc's edge to the adjacent background
MAX_RING_RADIUS_PX = 90
MAX_DISC_RADIUS_PX = 28  # a larger disc is more likely an object in the scene
CROP_RADIUS_PX = MAX_RING_RADIUS_PX + max(EDGE_DISTANCES_PX)
ANGLE_COUNT = 32
MIN_MARKER_CONTRAST = 15  # out of 255

PADDING_COLORS = (
    (129, 129, 129),  # 128 in RGB, or a limited-range luma of 128, which decodes to 130
    (160, 160, 164),  # Neon Player
)
PADDING_TOLERANCE = 5  # out of 255, in each channel
# Packet size limits as (header bytes, bytes per pixel).
MAX_UNIFORM_PACKET_BYTES = (1000, 4e-3)  # of a frame of one color
MAX_REPEATED_PACKET_BYTES = (50, 1e-4)  # of a frame that equals the previous one


def _decode_frames(video: Path, frame_indices: list[int]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (index, frame) up to the first corrupt frame, which is reported with its own clip."""
    from glc.video import stream_frames  # imports PyAV, which reading a pack must not require

    if frame_indices:
        with suppress(GlcError):
            yield from zip(frame_indices, stream_frames(video, frame_indices), strict=True)


def _sample_frame_indices(gaze: Gaze, keyframe_indices: np.ndarray, max_count: int) -> list[int]:
    """Return frames from the whole video that are cheap to decode: shortly after a keyframe."""
    candidates = np.flatnonzero(gaze.type == GazeType.FIXATION)  # a marker lags during a saccade
    if len(candidates) < max_count:
        candidates = np.flatnonzero(np.isin(gaze.type, MEASURED_GAZE_TYPES))
    keyframes = keyframe_indices[np.searchsorted(keyframe_indices, candidates, "right") - 1]
    is_cheap = candidates - keyframes < MAX_FRAMES_AFTER_KEYFRAME
    unique_keyframes = np.unique(keyframes[is_cheap])
    keyframe_count = min(max_count, len(unique_keyframes))
    frame_indices: list[int] = []
    for index in np.linspace(0, len(unique_keyframes) - 1, keyframe_count).astype(int):
        following = candidates[is_cheap & (keyframes == unique_keyframes[index])]
        frame_indices += following[::FRAME_STRIDE][: max_count // keyframe_count].tolist()
    return frame_indices


def _measure_circle_contrasts(frame: np.ndarray, xy: np.ndarray) -> np.ndarray:
    """Return the contrast of each disc and ring around `xy`, as its lower quartile over angles.

    Args:
        frame: An RGB image (H, W, 3).
        xy: The gaze position (2,) in [0, 1].

    Returns:
        Contrasts (shapes, 6), for the channels Y, Cr and Cb and for their inverses.
    """
    height, width, _ = frame.shape
    radius = CROP_RADIUS_PX
    side = round(2 * radius * height / REFERENCE_HEIGHT_PX)
    crop = cv2.getRectSubPix(frame, (side, side), (xy * (width, height) - 0.5).tolist())
    crop = cv2.resize(crop, (2 * radius + 1, 2 * radius + 1), interpolation=cv2.INTER_AREA)
    ycrcb = cv2.cvtColor(crop, cv2.COLOR_RGB2YCrCb)
    polar_images = []
    for channels in (ycrcb, 255 - ycrcb):  # light, red and blue; then dark, green and yellow
        dilated = cv2.dilate(channels, np.ones((2 * MARKER_TOLERANCE_PX + 1,) * 2, np.uint8))
        polar_images.append(
            cv2.warpPolar(
                dilated, (radius, ANGLE_COUNT), (radius, radius), radius, cv2.INTER_LINEAR
            )
        )
    polar = np.concatenate(polar_images, 2).astype(np.int16)  # (angles, radii, channels)
    # A dot, a disc or the center of a cross. Only a sharp edge distinguishes it from an object.
    outside = polar[:, EDGE_DISTANCES_PX[0] :]
    contrasts = [polar[:, :MAX_DISC_RADIUS_PX] - outside[:, :MAX_DISC_RADIUS_PX]]
    for distance in EDGE_DISTANCES_PX:  # a thin ring, and a thick one
        background = np.maximum(polar[:, : -2 * distance], polar[:, 2 * distance :])
        contrasts.append(polar[:, distance:-distance] - background)
    return np.sort(np.concatenate(contrasts, 1), axis=0)[ANGLE_COUNT // 4]


def _detect_marker(gaze_by_video: dict[Path, Gaze]) -> bool:
    """Pool the frames of several videos, so that one fixation on a round object is no marker."""
    frames_per_video = MAX_SAMPLED_FRAMES // len(gaze_by_video)
    contrasts = []
    for video, gaze in gaze_by_video.items():
        keyframe_indices = probe_video(video).keyframe_indices
        frame_indices = _sample_frame_indices(gaze, keyframe_indices, frames_per_video)
        for index, frame in _decode_frames(video, frame_indices):
            contrasts.append(_measure_circle_contrasts(frame, gaze.xy[index]))
    return bool(
        len(contrasts) >= MIN_SAMPLED_FRAMES
        and np.median(contrasts, axis=0).max() > MIN_MARKER_CONTRAST
    )


def has_marker(video: Path, gaze: Gaze) -> bool:
    """Return whether a ring, dot or cross is centered on the gaze in most sampled frames.

    Args:
        video: The scene video.
        gaze: One row for each of its frames.
    """
    return _detect_marker({video: gaze})


def check_videos_have_no_marker(videos: Sequence[tuple[Path, Gaze]]) -> None:
    """Raise GlcError if a gaze marker is drawn in, unless recording.yaml sets `marker_is_real`.

    Every built-in reader calls this once for each recording. It decodes at most
    MAX_SAMPLED_FRAMES frames, and caches the result on disk.

    Args:
        videos: The videos of one recording, each with one row of gaze for each of its frames.
    """
    tracked = [pair for pair in videos if np.isin(pair[1].type, MEASURED_GAZE_TYPES).any()]
    if not tracked:
        return
    indices = np.linspace(0, len(tracked) - 1, MAX_SAMPLED_VIDEOS).astype(int)
    gaze_by_video = dict(tracked[index] for index in indices)
    gaze_digest = hashlib.sha256()
    for gaze in gaze_by_video.values():
        gaze_digest.update(gaze.xy.tobytes() + gaze.type.tobytes())
    is_marked = load_or_compute(
        f"markers/{gaze_digest.hexdigest()[:16]}",
        list(gaze_by_video),
        lambda: {"marked": np.array(_detect_marker(gaze_by_video))},
    )["marked"]
    video = tracked[0][0]
    if is_marked and not read_inherited_metadata(video).marker_is_real:
        raise GlcError(
            f"{video} has a gaze marker drawn in, which a model would learn to detect. "
            "Use the video without the gaze overlay. If the shape is part of the scene, put "
            f"`marker_is_real: true` in {video.parent / METADATA_FILE_NAMES[0]}."
        )


def _find_gray_frames(video: Path, is_candidate: np.ndarray) -> np.ndarray:
    """Decode the frames of the mask `is_candidate` (T,), and return the mask of the gray ones."""
    is_gray = np.zeros_like(is_candidate)
    for index, frame in _decode_frames(video, np.flatnonzero(is_candidate).tolist()):
        extremes = np.array([frame.min(0).min(0), frame.max(0).max(0)], int)  # (2, RGB)
        is_gray[index] = any(
            np.abs(extremes - color).max() <= PADDING_TOLERANCE for color in PADDING_COLORS
        )
    return is_gray


def find_padding_frames(video: Path) -> np.ndarray:
    """Return the mask (T,) of uniformly gray frames, decoding only frames with small packets."""
    timeline = probe_video(video)
    if not len(timeline.packet_sizes):
        return np.zeros(len(timeline), bool)
    pixel_count = timeline.size[0] * timeline.size[1]
    is_small, is_repeated = (
        timeline.packet_sizes < header_bytes + bytes_per_pixel * pixel_count
        for header_bytes, bytes_per_pixel in (MAX_UNIFORM_PACKET_BYTES, MAX_REPEATED_PACKET_BYTES)
    )
    # Test the first frame of each run of repeated frames, and each small keyframe.
    is_candidate = is_repeated & ~np.append(False, is_repeated[:-1])
    is_candidate |= is_small & np.isin(np.arange(len(timeline)), timeline.keyframe_indices)
    run_ids = np.cumsum(~is_small)  # a run is one large packet and the small ones that follow it
    gray_run_ids = run_ids[_find_gray_frames(video, is_candidate)]
    return _find_gray_frames(video, np.isin(run_ids, gray_run_ids))
