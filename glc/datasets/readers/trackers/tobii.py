"""Tobii Pro Glasses 2 and 3, whose logs are gzip files with one JSON object per line."""

import gzip
import zlib
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import simplejson

from glc.datasets.clips import Camera, probe_video
from glc.datasets.readers.gaze_samples import GazeSamples, mask_placeholders
from glc.datasets.readers.tabular import MAX_LINE_LENGTH, MAX_LOG_BYTES
from glc.datasets.readers.trackers.base import RecordingDirectory, RecordingFiles, TrackerData
from glc.errors import GlcError

GLASSES_2_CAMERA = Camera.from_field_of_view(82, (1920, 1080))
GLASSES_3_CAMERA = Camera.from_field_of_view(95, (1920, 1080))


def _parse_json_lines(log: Path, parse_record: Callable[[dict[str, Any]], None]) -> None:
    """Call `parse_record` for each line, and report its exceptions with the line number."""
    line_number = 0
    try:
        with gzip.open(log) as file:
            byte_count = 0
            while line := file.readline(MAX_LINE_LENGTH):
                line_number += 1
                byte_count += len(line)
                if byte_count > MAX_LOG_BYTES:
                    raise GlcError(
                        f"{log} decompresses to more than the limit of {MAX_LOG_BYTES >> 30} GB."
                    )
                if line.strip():
                    parse_record(simplejson.loads(line))
    except (OSError, EOFError, zlib.error) as error:
        raise GlcError(f"{log} is a truncated or corrupt gzip file: {error}.") from None
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        raise GlcError(f"{log}, line {line_number}: invalid Tobii JSON record.") from None


def find_glasses_3(directory: RecordingDirectory) -> list[RecordingFiles]:
    """Find a recording of Tobii Pro Glasses 3."""
    return [
        RecordingFiles(
            directory, _read_glasses_3, directory.require_video("scenevideo.mp4"), (log,)
        )
        for log in directory.match_files("gazedata.gz")
    ]


def _read_glasses_3(video: Path, log: Path) -> TrackerData:
    values = array("d")

    def parse_record(record: dict[str, Any]) -> None:
        if record["type"] == "gaze":
            x, y = record["data"].get("gaze2d", (np.nan, np.nan))
            values.extend((record["timestamp"], x, y))

    _parse_json_lines(log, parse_record)
    rows = np.array(values).reshape(-1, 3)
    samples = GazeSamples(rows[:, 0], mask_placeholders(rows[:, 1:]))
    return TrackerData(samples, probe_video(video).times, GLASSES_3_CAMERA)


def find_glasses_2(directory: RecordingDirectory) -> list[RecordingFiles]:
    """Find a segment of a recording of Tobii Pro Glasses 2."""
    return [
        RecordingFiles(
            directory, _read_glasses_2, directory.require_video("fullstream.mp4"), (log,)
        )
        for log in directory.match_files("livedata.json.gz")
    ]


def _read_glasses_2(video: Path, log: Path) -> TrackerData:
    gaze_values = array("d")
    sync_values = array("d")

    def parse_record(record: dict[str, Any]) -> None:
        # "gp" is the gaze position, "s" a status that is 0 if valid, "ts" the tracker's time and
        # "vts" the video's time, both in microseconds.
        if "gp" in record:
            x, y = record["gp"] if record["s"] == 0 else (np.nan, np.nan)
            gaze_values.extend((record["ts"], x, y))
        elif "vts" in record and record["s"] == 0:
            sync_values.extend((record["ts"], record["vts"]))

    _parse_json_lines(log, parse_record)
    if not sync_values:
        raise GlcError(f"{log} has no 'vts' record, which synchronizes the gaze with the video.")
    rows = np.array(gaze_values).reshape(-1, 3)
    tracker_us, video_us = np.unique(np.array(sync_values).reshape(-1, 2), axis=0).T
    times_us = rows[:, 0] - np.interp(rows[:, 0], tracker_us, tracker_us - video_us)
    samples = GazeSamples(times_us / 1e6, mask_placeholders(rows[:, 1:]))
    return TrackerData(samples, probe_video(video).times, GLASSES_2_CAMERA)
