"""The Ego-Exo4D dataset. It has no gaze benchmark, so its `val` takes are the "test" split.

takes.json
annotations/splits.json
takes/<take>/frame_aligned_videos/[downscaled/448/]<camera>_214-1.mp4
takes/<take>/eye_gaze/{personalized,general}_eye_gaze_2d.csv
"""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from glc.config import Config
from glc.datasets.clips import (
    CLIP_SECONDS,
    Clip,
    DataIssue,
    get_dataset_root,
    probe_video,
    register_dataset,
)
from glc.datasets.readers.gaze_samples import GazeSamples, NoTrackedGazeError, mask_placeholders
from glc.datasets.readers.recordings import (
    Recording,
    check_no_marker,
    read_recording,
    split_into_clips,
)
from glc.datasets.readers.tabular import Table, check_log_file, read_table
from glc.datasets.readers.trackers.base import (
    RecordingDirectory,
    RecordingFiles,
    TrackerData,
    report_parse_errors,
)
from glc.datasets.readers.trackers.project_aria import GAZE_KINDS, NOMINAL_CAMERA
from glc.datasets.splits import assign_listed_splits, find_split_file
from glc.errors import GlcError, format_names

GAZE_IMAGE_SIZE_PX = 1408  # of the upright image that the gaze refers to, at any video resolution
VIDEO_FPS = 30
DEFAULT_FRAMES_PER_SAMPLE = 3  # 10 Hz
MAX_CLOCK_DRIFT = 0.005  # between the device's clock and the video's nominal rate, as a fraction
MAX_DURATION_MISMATCH_S = 1.0  # between a video and a log that has no timestamps
_TIME_COLUMN = "tracking_timestamp_us"
_OFFICIAL_SPLITS = {"train": "train", "val": "test"}


class Take(NamedTuple):
    """One entry of takes.json."""

    name: str
    uid: str
    participant: str
    clip_count: int  # estimated from the duration; 0 if unknown


@register_dataset("egoexo4d")
def read_egoexo4d(cfg: Config, split: str) -> Iterator[Clip | DataIssue]:
    """Yield the clips and issues of one split."""
    root = get_dataset_root(cfg)
    takes = _read_takes(root / "takes.json")
    splits = _assign_splits(cfg, root, takes)
    selected = [take for take in takes if splits.get(take.name) == split]
    skipped_names = []
    for take in selected:
        try:
            recording = read_recording(_find_take_files(root / "takes" / take.name, take))
        except NoTrackedGazeError:
            skipped_names.append(take.name)
        except GlcError as error:
            yield DataIssue(str(error), name=take.name, clip_count=take.clip_count)
        else:
            yield from _split_unmarked_take(cfg, recording)
    if skipped_names:
        yield DataIssue.warning(
            f"Skipped {len(skipped_names)} of the {len(selected)} takes in '{split}': they are "
            f"not downloaded, or have no gaze: {format_names(skipped_names)}."
        )


def _split_unmarked_take(cfg: Config, recording: Recording) -> Iterator[Clip | DataIssue]:
    """Yield a take's clips, or an error that DATA.MAX_UNREADABLE does not tolerate."""
    try:
        check_no_marker(recording)
    except GlcError as error:
        yield DataIssue(str(error), name=recording.name, clip_count=0)
    else:
        yield from split_into_clips(cfg, recording, recording.name)


def _read_json(path: Path) -> Any:
    check_log_file(path)
    with report_parse_errors(path, "JSON"):
        return json.loads(path.read_bytes())


def _read_takes(path: Path) -> list[Take]:
    with report_parse_errors(path, "Ego-Exo4D's list of takes"):
        return sorted(
            Take(
                name=str(entry["take_name"]),
                uid=str(entry["take_uid"]),
                participant=(
                    "" if entry.get("participant_uid") is None else str(entry["participant_uid"])
                ),
                clip_count=math.ceil((entry.get("duration_sec") or 0) / CLIP_SECONDS),
            )
            for entry in _read_json(path)
        )


def _assign_splits(cfg: Config, root: Path, takes: list[Take]) -> dict[str, str]:
    """Return each take's split by name, from DATA.SPLIT_FILE or else from the official splits."""
    if cfg.DATA.SPLIT_FILE:
        participants = {take.name: take.participant for take in takes}
        return assign_listed_splits(find_split_file(cfg, ""), participants)
    path = root / "annotations" / "splits.json"
    with report_parse_errors(path, "Ego-Exo4D's list of splits"):
        official = _read_json(path)["take_uid_to_split"]
        return {take.name: _OFFICIAL_SPLITS.get(official.get(take.uid), "") for take in takes}


def _find_take_files(directory: Path, take: Take) -> RecordingFiles:
    """Raise NoTrackedGazeError if the take's video or gaze is not downloaded."""
    video_directory = directory / "frame_aligned_videos"
    videos = [
        *video_directory.glob("downscaled/448/[!.]*_214-1.mp4"),
        *video_directory.glob("[!.]*_214-1.mp4"),
    ]
    for kind in GAZE_KINDS:
        log = directory / "eye_gaze" / f"{kind}_eye_gaze_2d.csv"
        if videos and log.exists():
            return RecordingFiles(
                RecordingDirectory(directory),
                _read_take,
                videos[0],
                (log,),
                name=take.name,
                participant=take.participant,
            )
    raise NoTrackedGazeError(f"{directory} has no scene video with a gaze file.")


def _compute_sample_times(table: Table, video_duration_s: float) -> np.ndarray:
    """Return each sample's time (N,) in seconds from the first frame.

    `frame_num` counts samples, whose rate the timestamps give. If there is one sample every few
    frames, the count is used, because the device's clock drifts against the video's nominal rate.
    """
    sample_indices = table.get_numbers("frame_num", required=True)
    if _TIME_COLUMN not in table or np.ptp(sample_indices) == 0:
        times = sample_indices * DEFAULT_FRAMES_PER_SAMPLE / VIDEO_FPS
        if abs(times.max() - video_duration_s) > MAX_DURATION_MISMATCH_S:
            raise GlcError(
                f"{table.path} lasts {times.max():.1f} s at 10 Hz, but its video lasts "
                f"{video_duration_s:.1f} s. Another rate requires the column {_TIME_COLUMN}."
            )
        return times
    device_times = table.get_numbers(_TIME_COLUMN, required=True) / 1e6
    unique_indices, rows = np.unique(sample_indices, return_index=True)
    intervals = np.diff(device_times[rows])
    if not (intervals > 0).all():
        raise GlcError(
            f"{table.path}: {_TIME_COLUMN} does not increase with frame_num. A spreadsheet may "
            "have rounded it."
        )
    period = np.median(intervals / np.diff(unique_indices))
    frames_per_sample = round(period * VIDEO_FPS)
    has_no_gaps = (np.abs(intervals - np.diff(unique_indices) * period) < period / 2).all()
    if has_no_gaps and math.isclose(period * VIDEO_FPS, frames_per_sample, rel_tol=MAX_CLOCK_DRIFT):
        return np.asarray(sample_indices * frames_per_sample / VIDEO_FPS)
    return np.asarray(device_times - device_times[rows[0]] + unique_indices[0] * period)


def _read_take(video: Path, log: Path) -> TrackerData:
    table = read_table(log, ["frame_num", "x", "y"], [_TIME_COLUMN])
    frame_times = probe_video(video).times
    samples = GazeSamples(
        frame_times[0] + _compute_sample_times(table, np.ptp(frame_times)),
        mask_placeholders(table.get_points("x", "y")) / GAZE_IMAGE_SIZE_PX,
    )
    return TrackerData(samples, frame_times, NOMINAL_CAMERA)
