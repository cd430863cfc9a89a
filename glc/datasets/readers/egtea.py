"""The EGTEA Gaze+ dataset. Start reading at `read_egtea`.

cropped_clips/<recording>/<recording>-<ms>-<ms>-F<first>-F<last>.mp4
gaze_data/<recording>.txt                       exports of SMI BeGaze 3.1 and 3.4
action_annotation/{train,test}_split{1,2,3}.txt
"""

import math
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from glc.cache import Arrays, load_or_compute
from glc.config import Config
from glc.datasets.clips import (
    Clip,
    DataIssue,
    Gaze,
    Severity,
    find_subdirectory,
    get_dataset_root,
    hash_names,
    probe_video,
    register_dataset,
)
from glc.datasets.readers.markers import check_videos_have_no_marker
from glc.datasets.readers.tabular import check_log_file, read_table
from glc.datasets.splits import find_published_split, find_split_file, read_split_file
from glc.errors import GlcError, format_names
from glc.structures import GazeType

GAZE_RESOLUTION = np.array([1280, 960])
EGTEA_FPS = 24
FPS_TOLERANCE = 0.02  # relative; it includes 23.976 and excludes 25
MAX_FRAME_INDEX = 2_000_000  # 23 hours
MAX_LENGTH_MISMATCH_FRAMES = 12  # between a clip's video and its name, without a warning
# The dataset's readme lists 68 clips without gaze. 66 start after the end of these two logs.
SHORT_LOG_FRAME_COUNTS = {"OP01-R06-GreekSalad": 16917, "OP03-R01-PastaSalad": 18369}
MAX_OTHER_CLIPS_WITHOUT_GAZE = 2  # both are in the training list of split 1

_EYE_COLUMNS = ("POR X [px]", "POR Y [px]", "Event Info")  # prefixed by B (binocular) or L (left)
_EVENT_TYPES = {"fixation": GazeType.FIXATION, "saccade": GazeType.SACCADE, "blink": GazeType.BLINK}
_FRAME_PATTERN = re.compile(r"(?:(\d{1,3}):(\d\d):(\d\d):)?(\d{1,15})(?:\.0)?")
_ANNOTATION_PATTERN = re.compile(
    r"((\w+-R\d+-\w+)-\d+-\d+-F(\d{1,9})-F(\d{1,9}))"  # the clip's name
    r"(?:\.mp4)?(?: (\d{1,9})(?: \d+)*)?"  # the action, verb and noun IDs
)


class ClipAnnotation(NamedTuple):
    """One line of an annotation list."""

    name: str
    recording: str
    first_frame: int  # in the recording, counted from 1
    last_frame: int
    action: int  # counted from 0; -1 if the line has none


@register_dataset("egtea")
def read_egtea(cfg: Config, split: str) -> Iterator[Clip | DataIssue]:
    """Yield the clips and issues of one split. The gaze logs are read only for TASK gaze."""
    root = get_dataset_root(cfg)
    video_directory = find_subdirectory(root, "cropped_clips")
    annotations = list_clips(cfg, split)
    without_gaze = []
    length_mismatches = []
    for recording, group in groupby(annotations, lambda annotation: annotation.recording):
        log = _find_gaze_log(root, recording) if cfg.TASK == "gaze" else None
        try:
            gaze = read_begaze(log) if log else Gaze.untracked(0)
        except GlcError as error:
            yield from (DataIssue(str(error), name=annotation.name) for annotation in group)
            continue
        clips = []
        for annotation in group:
            if log and annotation.first_frame > len(gaze.type):
                without_gaze.append(annotation)
                continue
            video = video_directory / recording / f"{annotation.name}.mp4"
            try:
                timeline = probe_video(video)
            except GlcError as error:
                yield DataIssue(str(error), name=annotation.name)
                continue
            expected_length = annotation.last_frame - annotation.first_frame + 1
            offsets, fps = _map_frames_to_rows(timeline.times, timeline.fps, expected_length)
            if abs(offsets[-1] + 1 - expected_length) > MAX_LENGTH_MISMATCH_FRAMES:
                length_mismatches.append(
                    f"{annotation.name} ({len(timeline)} frames, expected {expected_length})"
                )
            clip = Clip(
                name=annotation.name,
                recording=recording,
                video=video,
                start=0,
                fps=fps,
                size=timeline.size,
                gaze=gaze.select_rows(annotation.first_frame - 1 + offsets),
                preceding_gaze=gaze.select_before(annotation.first_frame - 1),
                action=annotation.action,
                participant=recording.split("-")[0],
            )
            clips.append(clip)
        try:
            check_videos_have_no_marker([(clip.video, clip.gaze) for clip in clips])
        except GlcError as error:
            yield DataIssue(str(error), name=recording, clip_count=0)
        else:
            yield from clips
    yield from _report_clips_without_gaze(without_gaze, annotations, split)
    if length_mismatches:
        yield DataIssue.warning(
            f"{len(length_mismatches)} clip(s) differ in length from the frame range in their "
            "names. Each is labeled from the first frame in its name to the end of its video: "
            f"{format_names(length_mismatches)}."
        )


def _map_frames_to_rows(
    times: np.ndarray, fps: float, expected_length: int
) -> tuple[np.ndarray, float]:
    """Return each frame's offset (T,) from the clip's first log row, and the clip's frame rate.

    A frame takes the next row, unless the video was converted to another frame rate. Then its
    duration matches the clip's name better than its frame count does, and it is labeled by time.

    Args:
        times: The time (T,) of each frame in seconds.
        fps: The video's frame rate.
        expected_length: The number of frames at EGTEA_FPS that the clip's name states.
    """
    count_error = abs(len(times) - expected_length)
    duration_error = abs(len(times) / fps * EGTEA_FPS - expected_length)
    has_other_rate = not math.isclose(fps, EGTEA_FPS, rel_tol=FPS_TOLERANCE)
    if has_other_rate and duration_error < min(count_error, MAX_LENGTH_MISMATCH_FRAMES):
        return np.rint((times - times[0]) * EGTEA_FPS).astype(int), fps
    return np.arange(len(times)), EGTEA_FPS


def _report_clips_without_gaze(
    without_gaze: list[ClipAnnotation], annotations: list[ClipAnnotation], split: str
) -> Iterator[DataIssue]:
    """Skip the clips whose gaze the dataset is known to lack. Any others are errors."""
    unexplained = {
        annotation
        for annotation in without_gaze
        if annotation.first_frame <= SHORT_LOG_FRAME_COUNTS.get(annotation.recording, math.inf)
    }
    checksum = hash_names(annotation.name for annotation in annotations)
    is_split1_test = split == "test" and find_published_split(split, checksum) == "egtea_split1"
    allowed_count = 0 if is_split1_test else MAX_OTHER_CLIPS_WITHOUT_GAZE
    for annotation in without_gaze:
        if len(unexplained) > allowed_count and annotation in unexplained:
            yield DataIssue(
                f"The gaze log of {annotation.recording} ends before some of its clips start. "
                f"{len(without_gaze)} of the {len(annotations)} clips in '{split}' have no gaze, "
                "which is more than the dataset is known to lack. The logs may be truncated.",
                name=annotation.name,
            )
        else:
            yield DataIssue(
                "the clip starts after the end of its gaze log", Severity.SKIPPED, annotation.name
            )


# Annotation lists


def list_clips(cfg: Config, split: str) -> list[ClipAnnotation]:
    """Return the clips that DATA.SPLIT_FILE selects for `split`, sorted by name."""
    root = get_dataset_root(cfg)
    split_file = find_split_file(cfg, "egtea_split1")
    document = read_split_file(split_file)
    if not document.get(split):
        return []
    annotations = _select_clips(root, document[split], split_file)
    if split != "train" and document.get("train"):
        train_names = {clip.name for clip in _select_clips(root, document["train"], split_file)}
        for annotation in annotations:
            if annotation.name in train_names:
                raise GlcError(f"{split_file}: {annotation.name} is in both 'train' and '{split}'.")
    return annotations


def _select_clips(root: Path, selection: Any, split_file: Path) -> list[ClipAnnotation]:
    """Resolve a split's value: a list's file name, or {lists: [...], participants: [...]}."""
    if isinstance(selection, str):
        selection = {"lists": [selection]}
    if (
        not isinstance(selection, dict)
        or selection.keys() - {"participants"} != {"lists"}
        or not all(isinstance(value, list) for value in selection.values())
    ):
        raise GlcError(
            f"{split_file}: a split must be a file name, or a mapping with the list 'lists' and "
            "optionally the list 'participants'."
        )
    participants = selection.get("participants")
    annotations = {}
    for list_name in selection["lists"]:
        annotations.update(_read_annotation_list(root / str(list_name)))
    return sorted(
        annotation
        for name, annotation in annotations.items()
        if not participants or name.split("-")[0] in participants
    )


def _read_annotation_list(path: Path) -> dict[str, ClipAnnotation]:
    """Parse lines of `clip action verb nouns...`, by clip name. A header may precede them."""
    check_log_file(path)
    annotations: dict[str, ClipAnnotation] = {}
    for line_number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
        text = re.sub(r'[\s,;|"]+', " ", line).strip()
        if match := _ANNOTATION_PATTERN.fullmatch(text):
            name, recording, first_frame, last_frame, action = match.groups("0")
            if name in annotations:
                raise GlcError(f"{path}, line {line_number}: {name} is listed twice.")
            annotations[name] = ClipAnnotation(
                name, recording, int(first_frame), int(last_frame), int(action) - 1
            )
        elif text and not text.startswith("#") and (annotations or re.search(r"-[rR]\d+-", text)):
            raise GlcError(
                f"{path}, line {line_number}: expected a clip name and an action ID, "
                f"got '{text[:80]}'."
            )
    if not annotations:
        raise GlcError(f"{path} lists no clips. It must be UTF-8 text, with one clip per line.")
    return annotations


# Gaze logs


def _find_gaze_log(root: Path, recording: str) -> Path:
    directory = find_subdirectory(root, "gaze_data/gaze_data", "gaze_data")
    path = directory / f"{recording}-GazeData.txt"
    return path if path.is_file() else directory / f"{recording}.txt"


def read_begaze(path: Path) -> Gaze:
    """Return one row for each frame of a recording from its BeGaze export, through the cache."""
    check_log_file(path)
    return Gaze(**load_or_compute("begaze", [path], lambda: _parse_begaze(path)))


def _parse_frame_index(text: str) -> int:
    """Parse an integer or an hh:mm:ss:ff timecode. Return -1 for anything else."""
    match = _FRAME_PATTERN.fullmatch(text)
    if not match:
        return -1
    hours, minutes, seconds, frames = map(int, match.groups("0"))
    return (hours * 3600 + minutes * 60 + seconds) * EGTEA_FPS + frames


def _parse_begaze(path: Path) -> Arrays:
    eye_columns = [f"{eye} {name}" for eye in "BL" for name in _EYE_COLUMNS]
    table = read_table(path, ["Type", "Frame"], eye_columns)
    table = table.select_rows(table.get_strings("Type") != "msg")
    eye = "B" if "B POR X [px]" in table else "L"
    positions = table.get_points(f"{eye} POR X [px]", f"{eye} POR Y [px]")
    frames = np.array([_parse_frame_index(text) for text in table.get_strings("Frame")], np.int64)
    table.reject_rows(frames < 0, "Frame", "is neither an integer nor hh:mm:ss:ff")
    table.reject_rows(frames > MAX_FRAME_INDEX, "Frame", f"exceeds the limit of {MAX_FRAME_INDEX}")
    events = table.get_strings(f"{eye} Event Info")

    frame_count = frames.max(initial=-1) + 1
    xy = np.tile(GAZE_RESOLUTION / 2, (frame_count, 1))
    types = np.zeros(frame_count, np.uint8)
    for frame, position, event in zip(frames, np.nan_to_num(positions), events, strict=True):
        # The dataset's own rule: average with the frame's current value, and keep the last event.
        xy[frame] = (xy[frame] + position) / 2 if types[frame] else position
        types[frame] = _EVENT_TYPES.get(event, GazeType.OTHER)
    lost_frames = frames[~np.isfinite(positions).all(1) | (positions == 0).all(1)]
    types[lost_frames[types[lost_frames] != GazeType.BLINK]] = GazeType.UNTRACKED
    return {
        "xy": (xy.clip(0, GAZE_RESOLUTION - 1) / GAZE_RESOLUTION).astype(np.float32),
        "type": types,
    }
