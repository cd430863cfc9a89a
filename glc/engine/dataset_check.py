"""`glc check`: reads and decodes a dataset, estimates time offsets, and reports all errors."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import simplejson
from tqdm import tqdm

from glc.config import Config
from glc.config.sources import get_source_configs
from glc.datasets.build import DatasetIndex
from glc.datasets.clips import Clip, Severity, Split, get_dataset_root
from glc.datasets.loader import get_worker_count, run_jobs
from glc.datasets.overlap import (
    check_folds_disjoint,
    find_overlap,
    merge_frame_records,
    record_frames,
)
from glc.datasets.pack import MANIFEST_FILE, Pack
from glc.datasets.readers.recordings import read_tracker_data
from glc.datasets.readers.study import find_recordings
from glc.datasets.readers.trackers.base import RecordingFiles
from glc.datasets.splits import (
    SPLITS,
    can_hold_out_validation,
    find_published_split,
    pool_splits,
    split_validation,
)
from glc.datasets.time_offset import (
    LAG_STEP_S,
    FlowAccumulator,
    TimeOffset,
    estimate_offset,
    select_smooth_pursuit_frames,
)
from glc.device import count_usable_cores
from glc.engine.recording_table import format_recording_table, summarize_recordings
from glc.errors import GlcError, format_names
from glc.fileio import check_writable
from glc.ownership import stage_files, write_owned_text
from glc.provenance import FrameRecord
from glc.structures import MEASURED_GAZE_TYPES, GazeType
from glc.video import LazyFrame, probe, stream_lazy_frames
from glc.visualization.draw import (
    add_caption,
    draw_dot,
    draw_frame_grid,
    resize_to_height,
    save_image,
)

FORMAT_VERSION = 1  # of check.json
MAX_OFFSET_S = 0.25  # a larger time offset is an error
MAX_PRINTED_OFFSETS = 20  # check.json has all of them
PREVIEW_CLIP_COUNT = 6  # per split
PREVIEW_FRAME_COUNT = 4  # per clip
PREVIEW_HEIGHT_PX = 288


@dataclass
class VideoCheck:
    """The work on one video, which a worker process returns with the results filled in."""

    video: Path
    recording: RecordingFiles | None = None  # if set, its time offset is estimated
    frame_ranges: list[range] = field(default_factory=list)  # that must decode without errors
    preview_indices: set[int] = field(default_factory=set)
    # Results.
    errors: list[str] = field(default_factory=list)
    previews: dict[int, np.ndarray] = field(default_factory=dict)  # RGB images by frame index
    offset: TimeOffset | None = None


def check_dataset(cfg: Config, decode: bool = True) -> None:
    """Print a summary of the dataset, and write check.json and preview images to OUTPUT_DIR.

    Args:
        cfg: The config that selects the dataset.
        decode: Whether to decode every clip and estimate time offsets.

    Raises:
        GlcError: With all errors found, after the report is written.
    """
    check_writable(cfg.output_directory, "OUTPUT_DIR")
    index = DatasetIndex()
    check = _check_mixture if cfg.DATA.SOURCES else _check_single_dataset
    if errors := check(cfg, index, decode):
        raise GlcError("\n".join([f"Found {len(errors)} error(s):", *errors]))
    print("No errors found.")


def _check_mixture(cfg: Config, index: DatasetIndex, decode: bool) -> list[str]:
    """Check each source in OUTPUT_DIR/<source>, and then the overlap between the sources."""
    errors = []
    for name, source_cfg in get_source_configs(cfg).items():
        print(f"Source {name}")
        source_cfg = replace(source_cfg, OUTPUT_DIR=str(Path(cfg.OUTPUT_DIR, name)))
        errors += [f"{name}: {error}" for error in _check_single_dataset(source_cfg, index, decode)]
    if errors:
        return errors
    try:
        splits = {name: index.open_split(cfg, name)[0] for name in SPLITS}
    except GlcError as error:
        return [str(error)]
    # Each source's validation clips are already held out.
    return _find_overlap_errors(replace(cfg, DATA=replace(cfg.DATA, VAL_FRACTION=0)), splits)


def _check_single_dataset(cfg: Config, index: DatasetIndex, decode: bool) -> list[str]:
    """Print the summary, write the report and the previews, and return the errors."""
    splits, errors = _read_splits(cfg, index)
    errors += _find_overlap_errors(cfg, splits)
    errors += _find_pack_errors(cfg, index)
    for name, split in splits.items():
        print(_format_split_summary(name, split))
    recordings: list[RecordingFiles] = []
    if splits and _is_study(cfg):
        recordings, _ = find_recordings(get_dataset_root(cfg), bool(cfg.DATA.SPLIT_FILE))
    checks = _check_videos(cfg, splits, recordings, decode)
    errors += [error for check in checks.values() for error in check.errors]

    offsets = [
        (files, checks[files.video].offset)
        for files in recordings
        if decode and files.video in checks
    ]
    summaries = summarize_recordings(clip for split in splits.values() for clip in split.clips)
    names = [*summaries, *(files.name for files in recordings)]
    rows = {name: summaries.get(name, {}) | {"offset_s": None} for name in names}
    for files, offset in offsets:
        if offset:
            errors += _find_offset_errors(files, offset)
            rows[files.name] |= {
                "offset_s": offset.seconds,
                "sure": offset.is_confident,
                "evidence": round(offset.evidence, 1),
                "flipped": offset.is_flipped,
                "line": _format_offset_line(files, offset),
            }
    if rows:
        print(format_recording_table(rows), *_format_offset_advice(offsets), sep="\n")
    for name, split in splits.items():
        _save_preview(cfg.output_directory / f"check_{name}.png", split, checks)

    errors = list(dict.fromkeys(errors))
    report = {
        "format_version": FORMAT_VERSION,
        "faults": errors,
        "splits": {
            name: {"clips": len(split.clips), "remarks": split.warnings}
            for name, split in splits.items()
        },
        "recordings": rows,
    }
    write_owned_text(cfg.output_directory / "check.json", simplejson.dumps(report, indent=2) + "\n")
    return errors


# Splits


def _is_study(cfg: Config) -> bool:
    return cfg.DATA.DATASET.lower() == "recordings"


def _read_splits(cfg: Config, index: DatasetIndex) -> tuple[dict[str, Split], list[str]]:
    """Return the non-empty splits and all errors. A study that cannot be split becomes "all"."""
    splits = {}
    errors = []
    for name in SPLITS:
        try:
            splits[name] = index.read_split(cfg, name)
        except GlcError as error:
            errors.append(str(error))
    if errors and _is_study(cfg) and not cfg.DATA.SPLIT_FILE and not cfg.DATA.FOLDS:
        try:
            splits = {"all": index.read_pool(replace(cfg, DATA=replace(cfg.DATA, FOLDS=2)))}
            splits["all"].warnings.append(f"`glc train` requires a split. {errors[0]}")
            errors = []
        except GlcError as error:
            errors = [str(error)]
    for name, split in splits.items():
        errors += [issue.message for issue in split.errors]
        if not split.clips and not split.skipped and name != "val":
            errors.append(f"The '{name}' split has no clips.")
    return {name: split for name, split in splits.items() if split.clips or split.skipped}, errors


def _group_for_overlap_check(cfg: Config, splits: dict[str, Split]) -> dict[str, list[Clip]]:
    """Return the groups of clips that must not share frames, as training would partition them."""
    groups = {name: splits[name].clips if name in splits else [] for name in SPLITS}
    if groups["train"] and not groups["val"] and cfg.DATA.VAL_FRACTION:
        is_required = cfg.DATA.VAL_LEAST_CLIPS == 0
        if is_required or can_hold_out_validation(cfg, splits["train"]):
            training, validation = split_validation(cfg, splits["train"])
            groups |= {"train": training.clips, "val": validation.clips}
    return {name: clips for name, clips in groups.items() if clips}


def _find_overlap_errors(cfg: Config, splits: dict[str, Split]) -> list[str]:
    """Compare each split with those before it. A published overlap is added to its warnings."""
    try:
        groups = _group_for_overlap_check(cfg, splits)
        if cfg.DATA.FOLDS and "test" in groups:
            check_folds_disjoint(cfg, pool_splits(splits).clips)
    except GlcError as error:
        return [str(error)]
    errors = []
    record: FrameRecord = {}
    names = list(groups)
    for index, (previous_name, name) in enumerate(pairwise(names), 1):
        previous_record = record_frames(cfg, groups[previous_name], previous_name, decode=False)
        record = merge_frame_records(record, previous_record)
        other_names = " or ".join(map(repr, names[:index]))
        other_clips = [clip for other_name in names[:index] for clip in groups[other_name]]
        overlap = find_overlap(cfg, record, groups[name], name, recorded_clips=other_clips)
        try:
            overlap.check_allowed(cfg, f"clips in '{name}'", f"clips in {other_names}", other_clips)
        except GlcError as error:
            errors.append(str(error))
        if overlap.published_clips and name in splits:
            splits[name].warnings.append(
                f"As the split was published, {len(overlap.published_clips)} clips share frames "
                f"with training clips, and {overlap.contained_count} lie wholly inside them."
            )
    return errors


def _find_pack_errors(cfg: Config, index: DatasetIndex) -> list[str]:
    """Verify the pack in DATA.PACK_DIR, if it has been written."""
    if not cfg.DATA.PACK_DIR or not (cfg.DATA.pack_directory / MANIFEST_FILE).is_file():
        return []
    try:
        pack = Pack(cfg, index.read_split)
        pack.check_frames()
        for name in SPLITS:
            pack.read_split(name)
    except GlcError as error:
        return [str(error)]
    return []


def _format_split_summary(name: str, split: Split) -> str:
    recording_count = len({clip.recording for clip in split.clips})
    lines = [f"{name}: {len(split.clips)} clips of {recording_count} recordings"]
    if published_name := find_published_split(name, split.names_checksum):
        lines[0] += f", matching the published split {published_name}"
    if split.clips:
        types = np.concatenate([clip.gaze.type for clip in split.clips])
        untracked, *tracked = (
            f"{(types == gaze_type).mean():.1%} {gaze_type.name.lower()}" for gaze_type in GazeType
        )
        lines.append(f"{len(types)} frames: {', '.join([*tracked, untracked])}")
    if skipped := [issue for issue in split.skipped if issue.severity is Severity.SKIPPED]:
        lines.append(f"{len(skipped)} skipped as expected: {skipped[0].message}")
    return "\n  ".join([*lines, *dict.fromkeys(split.warnings)])


# Decoding


def _check_videos(
    cfg: Config, splits: dict[str, Split], recordings: list[RecordingFiles], decode: bool
) -> dict[Path, VideoCheck]:
    """Run one check per video in worker processes. Without `decode`, only previews are decoded."""
    recordings_by_video = {files.video: files for files in recordings}
    checks: dict[Path, VideoCheck] = {}
    for split in splits.values():
        if decode:
            for clip in split.clips:
                check = checks.setdefault(
                    clip.video, VideoCheck(clip.video, recordings_by_video.get(clip.video))
                )
                check.frame_ranges.append(range(clip.start, clip.start + len(clip)))
        for clip, frame_indices in _select_preview_frames(split):
            check = checks.setdefault(clip.video, VideoCheck(clip.video))
            check.preview_indices.update(clip.start + index for index in frame_indices)
    worker_count = min(get_worker_count(cfg, runs_with_model=False), len(checks))
    thread_count = max(count_usable_cores() // max(worker_count, 1), 1)
    results = run_jobs(partial(_run_check, thread_count), list(checks.values()), worker_count)
    for check in tqdm(results, total=len(checks), unit="video", leave=False):
        checks[check.video] = check
    return checks


def _run_check(thread_count: int, check: VideoCheck) -> list[VideoCheck]:
    """The job for `run_jobs`, which expects an iterable of results."""
    try:
        _decode_and_measure(check, thread_count)
    except GlcError as error:
        check.errors.append(str(error))
    return [check]


def _decode_and_measure(check: VideoCheck, thread_count: int) -> None:
    """Fill in the results of `check` in one pass over its video."""
    timeline = probe(check.video, fps=1)
    flow_indices = set()
    if check.recording:
        samples, frame_times, _ = read_tracker_data(check.recording)
        flow = FlowAccumulator(timeline.size)
        flow_indices = set(
            select_smooth_pursuit_frames(samples, frame_times, timeline.size).tolist()
        )
    rgb_indices = check.preview_indices | flow_indices
    all_indices = np.array(sorted(rgb_indices.union(*check.frame_ranges)), int)
    for index, load_frame in _stream_decodable_frames(check, all_indices, thread_count):
        # The decoder has already checked a frame of a video file. Other sources have no keyframes,
        # and show corruption only when a frame is loaded.
        if len(timeline.keyframes) and index not in rgb_indices:
            continue
        try:
            frame = load_frame()
        except GlcError as error:
            check.errors.append(str(error))
            continue
        if index in check.preview_indices:
            check.previews[index] = resize_to_height(frame, timeline.size, PREVIEW_HEIGHT_PX)
        if index in flow_indices:
            flow.add_frame(frame_times[index], frame)
    if check.recording:
        check.offset = estimate_offset(flow, samples)


def _stream_decodable_frames(
    check: VideoCheck, indices: np.ndarray, thread_count: int
) -> Iterator[tuple[int, LazyFrame]]:
    """Yield (index, frame). Record a decoding error in `check`, and resume at the next keyframe."""
    keyframes = probe(check.video, fps=1).keyframe_indices
    position = 0
    while position < len(indices):
        try:
            for frame in stream_lazy_frames(check.video, indices[position:].tolist(), thread_count):
                yield int(indices[position]), frame
                position += 1
        except GlcError as error:
            check.errors.append(str(error))
            later = keyframes[keyframes > indices[position]]
            position = int(np.searchsorted(indices, later[0])) if len(later) else len(indices)


# Preview images


def _select_preview_frames(split: Split) -> Iterator[tuple[Clip, list[int]]]:
    """Yield evenly spaced clips with frame indices, preferring frames with measured gaze."""
    clip_count = min(PREVIEW_CLIP_COUNT, len(split.clips))
    for clip_index in np.linspace(0, len(split.clips) - 1, clip_count).astype(int):
        clip = split.clips[clip_index]
        measured = np.flatnonzero(np.isin(clip.gaze.type, MEASURED_GAZE_TYPES))
        candidates = measured if len(measured) else np.arange(len(clip))
        selection = np.linspace(0, len(candidates) - 1, PREVIEW_FRAME_COUNT).astype(int)
        yield clip, candidates[selection].tolist()


def _save_preview(path: Path, split: Split, checks: dict[Path, VideoCheck]) -> None:
    """Save a grid of frames with their gaze labels, unless no frame could be decoded."""
    rows = []
    titles = []
    for clip, frame_indices in _select_preview_frames(split):
        previews = checks[clip.video].previews
        tiles = []
        for index in frame_indices:
            if clip.start + index in previews:
                image = previews[clip.start + index].copy()
                gaze_type = GazeType(clip.gaze.type[index])
                if gaze_type in MEASURED_GAZE_TYPES:
                    draw_dot(image, clip.gaze.xy[index].tolist())
                tiles.append(add_caption(image, f"frame {index}: {gaze_type.name.lower()}"))
        if tiles:
            rows.append(tiles)
            titles.append(clip.name)
    if rows:
        with stage_files(path.parent) as staging_directory:
            save_image(staging_directory / path.name, draw_frame_grid(rows, titles))
        print(f"Check that the green dots in {path} are on what the wearer looks at.")


# Time offsets


def _format_offset_line(files: RecordingFiles, offset: TimeOffset) -> str:
    """Return the line for recording.yaml. The estimate adds to the current `offset_s`."""
    return f"offset_s: {round(files.directory.metadata.offset_s + offset.seconds, 6)}"


def _format_offset_fix(files: RecordingFiles, offset: TimeOffset) -> str:
    return f"put `{_format_offset_line(files, offset)}` in {files.directory.metadata_path}"


def _format_origin_fix(files: RecordingFiles) -> str:
    if columns := files.directory.metadata.gaze:
        origin = "top_left" if columns.origin == "bottom_left" else "bottom_left"
        return f"put `origin: {origin}` under `gaze` in {columns.metadata_path}"
    metadata_path = files.directory.metadata_path
    if [log.name.lower() for log in files.logs] == ["gaze.csv"]:
        line = "gaze: {file: gaze.csv, time: time_s, x: x, y: y, origin: bottom_left}"
        return f"put `{line}` in {metadata_path}"
    return f"name the log's columns under `gaze` in {metadata_path}, with the correct `origin`"


def _find_offset_errors(files: RecordingFiles, offset: TimeOffset) -> list[str]:
    """Return one error if a confident estimate has a flipped y axis or a large offset."""
    causes = []
    if offset.is_flipped:
        causes.append(
            "The gaze's y axis is flipped: the gaze moves up when the scene moves down. "
            f"To correct it, {_format_origin_fix(files)}."
        )
    if abs(offset.seconds) > MAX_OFFSET_S:
        causes.append(
            f"The gaze has a time offset: it is {abs(offset.seconds):.2f} s "
            f"{'early' if offset.seconds > 0 else 'late'}. "
            f"To correct it, {_format_offset_fix(files, offset)}."
        )
    return [f"{files.name}: {' '.join(causes)}"] if offset.is_confident and causes else []


def _format_offset_advice(offsets: list[tuple[RecordingFiles, TimeOffset | None]]) -> list[str]:
    """Return lines for the offsets to correct, largest first, and for those without an estimate."""
    estimates = [
        (files, offset)
        for files, offset in offsets
        if offset and (abs(offset.seconds) > LAG_STEP_S or offset.is_flipped)
    ]
    estimates.sort(key=lambda estimate: -abs(estimate[1].seconds))
    lines = []
    for files, offset in estimates[:MAX_PRINTED_OFFSETS]:
        is_significant = abs(offset.seconds) > LAG_STEP_S  # the resolution of the estimate
        flip_note = ", with y flipped" if offset.is_flipped else ""
        confidence = "sure" if offset.is_confident else "likely"
        fix = f"; {_format_offset_fix(files, offset)}" if is_significant else ""
        lines.append(
            f"Offset of {files.name}: {offset.seconds:+.2f} s{flip_note} ({confidence}){fix}"
        )
    if len(estimates) > MAX_PRINTED_OFFSETS:
        lines.append(f"check.json has {len(estimates) - MAX_PRINTED_OFFSETS} smaller offsets.")
    if names := [files.name for files, offset in offsets if offset is None]:
        lines.append(
            f"No time offset estimate for {format_names(names)}: it needs at least 3 s of head "
            "motion, during which the gaze follows the scene."
        )
    return lines
