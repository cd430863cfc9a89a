"""The gaze subset of Ego4D. Clips are frame ranges of the full-length videos.

[v2/]full_scale/<uid>.mp4       or full_scale.gaze/<uid>.mp4
[v2/]gaze/<uid>.csv
"""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from glc.cache import Arrays, load_or_compute
from glc.config import Config
from glc.datasets.clips import (
    CLIP_SECONDS,
    Clip,
    DataIssue,
    Gaze,
    find_subdirectory,
    get_dataset_root,
    probe_video,
    register_dataset,
)
from glc.datasets.readers.gaze_samples import (
    GazeSamples,
    flip_vertical,
    samples_to_frames,
    validate_gaze_samples,
)
from glc.datasets.readers.markers import check_videos_have_no_marker
from glc.datasets.readers.tabular import check_log_file, read_table
from glc.datasets.splits import SPLITS, find_split_file, read_split_file
from glc.errors import GlcError

MAX_VIDEO_SECONDS = 100_000
SPAN_TOLERANCE_S = 1e-6  # for rounding errors: 5.1 - 5 is less than 0.1


@register_dataset("ego4d")
def read_ego4d(cfg: Config, split: str) -> Iterator[Clip | DataIssue]:
    """Yield the clips and issues of one split."""
    root = _find_release_directory(get_dataset_root(cfg))
    video_directory = find_subdirectory(root, "full_scale.gaze", "full_scale")
    gaze_directory = find_subdirectory(root, "gaze")
    for uid, starts in list_clips(cfg, split).items():
        video = _find_file(root / "full_scale" / f"{uid}.mp4", video_directory / f"{uid}.mp4")
        # The downloader may give the CSV file the suffix .mp4.
        log = _find_file(gaze_directory / f"{uid}.csv", gaze_directory / f"{uid}.mp4")
        try:
            timeline = probe_video(video)
            gaze, warnings = _read_gaze(log, video)
        except GlcError as error:
            yield from (
                DataIssue(str(error), name=format_clip_name(uid, start)) for start in starts
            )
            continue
        try:
            check_videos_have_no_marker([(video, gaze)])
        except GlcError as error:
            yield DataIssue(str(error), name=uid, clip_count=0)
            continue
        yield from (DataIssue.warning(f"{uid}: {warning}") for warning in warnings)
        times = timeline.times
        fps = timeline.fps
        midpoints = times + 0.5 / fps
        for start in starts:
            first, stop = np.searchsorted(midpoints, [start, start + CLIP_SECONDS]).tolist()
            if first == stop:
                yield DataIssue(
                    f"{video} ends at {times[-1]:.0f} s, before its last span in the split file.",
                    name=format_clip_name(uid, start),
                )
            else:
                yield Clip(
                    name=format_clip_name(uid, start),
                    recording=uid,
                    video=video,
                    start=first,
                    fps=fps,
                    size=timeline.size,
                    gaze=gaze.select_range(first, stop - first),
                    preceding_gaze=gaze.select_before(first),
                    times=times[first:stop],
                )


def format_clip_name(uid: str, start: float) -> str:
    """Return the name of the clip that starts `start` seconds into the video `uid`."""
    return f"{uid}_t{start:g}_t{start + CLIP_SECONDS:g}"


def list_clips(cfg: Config, split: str) -> dict[str, list[float]]:
    """Return the clips' start times in seconds for each video UID of `split`."""
    path = find_split_file(cfg, "ego4d")
    document = read_split_file(path)
    splits = {}
    for name in SPLITS:
        spans_by_uid = document.get(name) or {}
        if not isinstance(spans_by_uid, dict):
            raise GlcError(f"{path}: '{name}' must map video UIDs to spans in seconds.")
        splits[name] = {
            str(uid): _parse_spans(spans, f"{path}: {uid}") for uid, spans in spans_by_uid.items()
        }
    for uid in splits[split]:
        starts = sorted(start for videos in splits.values() for start in videos.get(uid, []))
        for previous, start in pairwise(starts):
            if start - previous < CLIP_SECONDS - 2 * SPAN_TOLERANCE_S:
                raise GlcError(f"{path}: two spans of {uid} overlap at {start:g} s.")
    return dict(sorted(splits[split].items()))


def _parse_spans(spans: Any, location: str) -> list[float]:
    """Return the sorted start times of the clips that fit into a list of [start, end] spans."""
    try:
        pairs = [(float(start), float(end)) for start, end in spans]
    except (TypeError, ValueError):
        raise GlcError(
            f"{location} must be a list of spans in seconds, such as [[0, 300], [385, 395]]."
        ) from None
    starts = []
    for start, end in pairs:
        duration = end - start + SPAN_TOLERANCE_S
        if not (start >= 0 and duration >= CLIP_SECONDS and end <= MAX_VIDEO_SECONDS):
            raise GlcError(
                f"{location}: the span [{start:g}, {end:g}] must last at least {CLIP_SECONDS} s, "
                f"and lie between 0 and {MAX_VIDEO_SECONDS} s."
            )
        clip_count = int(duration // CLIP_SECONDS)
        starts += [start + CLIP_SECONDS * index for index in range(clip_count)]
    return sorted(starts)


def _find_release_directory(root: Path) -> Path:
    """Return the directory that has gaze/. The downloader creates one per release, such as v2/."""
    candidates = [root, *sorted(root.glob("v[0-9]*"), reverse=True)]
    return next((directory for directory in candidates if (directory / "gaze").is_dir()), root)


def _find_file(default: Path, alternative: Path) -> Path:
    return alternative if alternative.is_file() and not default.is_file() else default


def _read_gaze(log: Path, video: Path) -> tuple[Gaze, list[str]]:
    """Return one row for each frame of `video`, and warnings, through the disk cache."""

    def parse_log() -> Arrays:
        table = read_table(log, ["canonical_timestamp_s", "norm_pos_x", "norm_pos_y"])
        samples = GazeSamples(
            table.get_numbers("canonical_timestamp_s", required=True),
            flip_vertical(table.get_points("norm_pos_x", "norm_pos_y")),
        )
        timeline = probe_video(video)
        warnings = validate_gaze_samples(samples, timeline.times, log)
        gaze = samples_to_frames(samples, timeline.times, timeline.size, speed_between_frames=True)
        return {"xy": gaze.xy, "type": gaze.type, "warnings": np.array(warnings, str)}

    check_log_file(log)
    cached = load_or_compute("ego4d_gaze", [log, video], parse_log)
    return Gaze(cached["xy"], cached["type"]), cached["warnings"].tolist()
