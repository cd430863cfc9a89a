"""Tracker-independent tables: `gaze.csv`, a table that `recording.yaml` maps, and glassesTools."""

from functools import partial
from pathlib import Path

import numpy as np

from glc.datasets.clips import probe_video
from glc.datasets.readers.gaze_samples import (
    MAX_SAMPLE_DISTANCE_S,
    UNLABELED,
    GazeSamples,
    flip_vertical,
    mask_placeholders,
)
from glc.datasets.readers.metadata import METADATA_FILE_NAMES, SECONDS_PER_UNIT, GazeColumns
from glc.datasets.readers.tabular import Table, read_table
from glc.datasets.readers.trackers.base import (
    RecordingDirectory,
    RecordingFiles,
    TrackerData,
    read_frame_times,
)
from glc.errors import GlcError
from glc.structures import GazeType
from glc.timestamps import find_nearest_indices

FRAME_TIME_TOLERANCE_S = 1e-3  # logs round their times to milliseconds
DEFAULT_MIN_CONFIDENCE = 0.6  # for a confidence from 0 to 1
_GAZE_TYPES = {"": UNLABELED} | {gaze_type.name.lower(): gaze_type.value for gaze_type in GazeType}


def find_gaze_csv(directory: RecordingDirectory) -> list[RecordingFiles]:
    """Find one video with a `gaze.csv` of the columns time_s, x, y and optionally type."""
    return [
        RecordingFiles(directory, _read_gaze_csv, directory.require_video(), (log,))
        for log in directory.match_files("gaze.csv")
    ]


def _read_gaze_csv(video: Path, log: Path) -> TrackerData:
    hint = "To use other columns, name them under `gaze:` in a recording.yaml."
    table = read_table(log, ["time_s", "x", "y"], ["type"], hint)
    samples = GazeSamples(
        table.get_numbers("time_s", required=True),
        mask_placeholders(table.get_points("x", "y")),
        _parse_type_column(table),
    )
    return TrackerData(samples, probe_video(video).times)


def _parse_type_column(table: Table) -> np.ndarray:
    if "type" not in table:
        return np.full(len(table.rows), UNLABELED, np.uint8)
    names = table.get_strings("type")
    choices = ", ".join(filter(None, _GAZE_TYPES))
    table.reject_rows(~np.isin(names, list(_GAZE_TYPES)), "type", f"is not one of: {choices}")
    return np.array([_GAZE_TYPES[name] for name in names], np.uint8)


def find_mapped_table(directory: RecordingDirectory) -> list[RecordingFiles]:
    """Find one video with the table that the `gaze` key of `recording.yaml` describes."""
    columns = directory.metadata.gaze
    if columns is None:
        return []
    matches = directory.match_files(columns.file)
    logs = [path for path in matches if path.name.lower() not in METADATA_FILE_NAMES]
    if len(logs) > 1:
        raise GlcError(
            f"{columns.metadata_path}: '{columns.file}' matches {len(logs)} files in "
            f"{directory.path}, expected 1."
        )
    read = partial(_read_mapped_table, columns)
    return [
        RecordingFiles(directory, read, directory.require_video(), (log, columns.metadata_path))
        for log in logs
    ]


def _read_mapped_table(
    columns: GazeColumns, video: Path, log: Path, _metadata_path: Path
) -> TrackerData:
    optional = ["type", columns.confidence] if columns.confidence else ["type"]
    table = read_table(log, [columns.time or columns.frame, columns.x, columns.y], optional)
    # Only in a standard gaze.csv is a column named "type" known to contain gaze types.
    is_gaze_csv = log.name.lower() == "gaze.csv" and columns.time == "time_s"
    types = _parse_type_column(table) if is_gaze_csv else None
    timeline = probe_video(video)
    xy = mask_placeholders(table.get_points(columns.x, columns.y))
    if columns.confidence:
        xy = _mask_low_confidence(table, columns, xy)
    if columns.unit == "px":
        xy = xy / timeline.size
    if columns.origin == "bottom_left":
        xy = flip_vertical(xy)
    if columns.time:
        times = table.get_numbers(columns.time, required=True) * SECONDS_PER_UNIT[columns.time_unit]
        return TrackerData(GazeSamples(times, xy, types), timeline.times)
    return TrackerData(_frames_to_samples(table, columns.frame, xy, timeline.times), timeline.times)


def _mask_low_confidence(table: Table, columns: GazeColumns, xy: np.ndarray) -> np.ndarray:
    """Return `xy` (N, 2) with NaN where the confidence is missing or below the minimum."""
    has_position = np.isfinite(xy).all(1)
    confidence = np.full(len(xy), np.nan)
    confidence[has_position] = table.select_rows(has_position).get_numbers(columns.confidence)
    min_confidence = columns.min_confidence
    if min_confidence is None:
        min_confidence = DEFAULT_MIN_CONFIDENCE
        cause = f"exceeds 1, so {columns.metadata_path} must set `min_confidence`"
        table.reject_rows(confidence > 1, columns.confidence, cause)
    return np.where((confidence >= min_confidence)[:, None], xy, np.nan)


def _get_frame_indices(table: Table, column: str, frame_count: int) -> np.ndarray:
    """Return `column` as integers (N,), or raise GlcError unless all are below `frame_count`."""
    frames = table.get_numbers(column, required=True)
    is_invalid = (frames % 1 != 0) | (frames < 0) | (frames >= frame_count)
    table.reject_rows(is_invalid, column, f"is not a frame index from 0 to {frame_count - 1}")
    return frames.astype(int)


def _frames_to_samples(
    table: Table, column: str, xy: np.ndarray, frame_times: np.ndarray
) -> GazeSamples:
    """Convert positions `xy` (N, 2) at the frame indices in `column` to samples.

    A frame whose row is missing is untracked, but a table may list only every k-th frame.
    """
    frames = _get_frame_indices(table, column, len(frame_times))
    times = frame_times[frames]
    listed = np.unique(frames)
    half_stride = np.median(np.diff(listed)) // 2 if len(listed) > 1 else 0
    all_frames = np.arange(len(frame_times))
    nearest = listed[find_nearest_indices(listed, all_frames)]
    # Insert lost samples only where a frame would otherwise take a neighbor's sample, so that the
    # log's coverage stays measurable. Insert them in time order, or the clock appears to restart.
    has_sample = np.abs(frame_times[nearest] - frame_times) <= MAX_SAMPLE_DISTANCE_S
    lost_times = frame_times[has_sample & (np.abs(nearest - all_frames) > half_stride)]
    indices = np.searchsorted(np.maximum.accumulate(times), lost_times)
    return GazeSamples(
        np.insert(times, indices, lost_times),
        np.insert(xy, indices, np.nan, 0),
        np.insert(np.full(len(times), UNLABELED, np.uint8), indices, GazeType.UNTRACKED),
    )


def find_glasses_tools(directory: RecordingDirectory) -> list[RecordingFiles]:
    """Find a recording in the common format of the glassesTools package."""
    if "gazeData.tsv" not in directory:
        return []
    logs = (directory.require_file("gazeData.tsv"), directory.require_file("frameTimestamps.tsv"))
    video = directory.require_video("worldCamera.*")
    return [RecordingFiles(directory, _read_glasses_tools, video, logs, has_frame_times=True)]


def _read_glasses_tools(video: Path, log: Path, times_file: Path) -> TrackerData:
    position_columns = ("gaze_pos_vid_x", "gaze_pos_vid_y")
    vor_columns = ("timestamp_VOR", "frame_idx_VOR")  # gaze after synchronization with the video
    table = read_table(log, ["timestamp", *position_columns], ["frame_idx", *vor_columns])

    def has_values(name: str) -> bool:
        return name in table and bool(np.isfinite(table.get_numbers(name)).any())

    time_column = "timestamp_VOR" if has_values("timestamp_VOR") else "timestamp"
    frame_column = "frame_idx_VOR" if any(map(has_values, vor_columns)) else "frame_idx"
    has_frame_indices = has_values(frame_column)
    frame_times = read_frame_times(times_file, "timestamp", video) / 1e3
    if has_frame_indices:
        frames = table.get_numbers(frame_column)
        # -1 is outside the video, and so is an index that was rounded up past the last frame.
        table = table.select_rows(~np.isnan(frames) & ~np.isin(frames, [-1, len(frame_times)]))
    times = table.get_numbers(time_column, required=True) / 1e3
    if has_frame_indices:
        frames = _get_frame_indices(table, frame_column, len(frame_times))
        times = _align_times_to_frames(times, frames, frame_times)
    pixels = mask_placeholders(table.get_points(*position_columns))
    return TrackerData(GazeSamples(times, pixels / probe_video(video).size), frame_times)


def _align_times_to_frames(
    times: np.ndarray, frames: np.ndarray, frame_times: np.ndarray
) -> np.ndarray:
    """Return `times` if they agree with `frames`, or else center each frame's samples on it.

    Args:
        times: The sample times (N,) in seconds.
        frames: The frame index (N,) of each sample.
        frame_times: The time (T,) of each frame in seconds.
    """
    nearest_distances = np.abs(times - frame_times[find_nearest_indices(frame_times, times)])
    if (np.abs(times - frame_times[frames]) <= nearest_distances + FRAME_TIME_TOLERANCE_S).all():
        return times
    mean_times = np.bincount(frames, times)[frames] / np.bincount(frames)[frames]
    max_offset = 0.49 * np.median(np.diff(frame_times))  # stays nearest to its own frame
    return np.asarray(frame_times[frames] + (times - mean_times).clip(-max_offset, max_offset))
