"""The `recordings` dataset: a study is a directory tree of recordings from any supported tracker.

`find_recordings` locates and names the recordings without opening them. `read_study_split` assigns
them to splits, and reads only those of the requested split.
"""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from glc.config import Config
from glc.datasets.clips import Clip, DataIssue, Gaze, get_dataset_root, register_dataset
from glc.datasets.readers.metadata import (
    METADATA_FILE_NAMES,
    RecordingMetadata,
    read_inherited_metadata,
    read_metadata,
)
from glc.datasets.readers.participants import ParticipantSources, assign_participants
from glc.datasets.readers.recordings import (
    Recording,
    check_no_marker,
    read_recording,
    read_tracker_data,
    split_into_clips,
)
from glc.datasets.readers.trackers import find_tracker_files
from glc.datasets.readers.trackers.base import RecordingDirectory, RecordingFiles
from glc.datasets.readers.trackers.pupil import read_wearer_id
from glc.datasets.readers.trackers.pupil_exports import is_export_directory
from glc.datasets.splits import (
    assign_listed_splits,
    find_split_file,
    parse_split_name,
    shuffle_names,
)
from glc.errors import GlcError, format_names
from glc.fileio import expand_path, get_file_stamp, walk_directory

TEST_FRACTION = 0.2  # of the participants, in a split by DATA.SPLIT_SEED
_EXCLUDED_PREFIX = "__"  # of a directory that is not part of the study


def _is_derived_directory(name: str) -> bool:
    """Return whether a recording's subdirectory has data derived from it, and no other one."""
    return name.lower() in ("offline_data", "mps") or is_export_directory(name)


def _escape_name(name: str) -> str:
    """Escape the bytes of a file name that are not UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")


def _get_directory_split(files: RecordingFiles) -> str | None:
    """Return the split that the top-level directory names, as train/ does."""
    return parse_split_name(files.path_parts[0]) if files.path_parts else None


def _get_parts_in_split(files: RecordingFiles) -> tuple[str, ...]:
    return files.path_parts[1:] if _get_directory_split(files) else files.path_parts


def _get_directory_name(files: RecordingFiles) -> str:
    return _escape_name(Path(os.path.abspath(files.directory.path)).name)


def _get_name_in_split(files: RecordingFiles) -> str:
    """Return a name that is unique below the split directory, if any."""
    return "/".join(_get_parts_in_split(files)) or _get_directory_name(files)


def _open_directory(
    path: Path, file_paths: Iterable[Path], metadata: RecordingMetadata
) -> RecordingDirectory:
    """Index a directory's files, and apply its metadata files to the inherited `metadata`."""
    files = {file.name.lower(): file for file in file_paths}
    for name in METADATA_FILE_NAMES:
        if name in files:
            metadata = read_metadata(files[name], metadata)
    return RecordingDirectory(path, files, metadata)


def _scan_tree(root: Path) -> tuple[list[RecordingFiles], list[RecordingFiles]]:
    """Return the recordings, including unreadable directories, and all other directories."""
    tree = walk_directory(root)
    recordings: list[RecordingFiles] = []
    other_directories = []
    metadata: dict[Path, RecordingMetadata] = {}  # of each directory whose children are searched
    recording_paths: set[Path] = set()
    for path in [*tree.directories, *tree.errors]:
        if path != root and (
            path.parent not in metadata
            or path.name.startswith(_EXCLUDED_PREFIX)
            or (path.parent in recording_paths and _is_derived_directory(path.name))
        ):
            continue
        path_parts = tuple(map(_escape_name, path.relative_to(root).parts))
        inherited = read_inherited_metadata(root) if path == root else metadata[path.parent]
        directory = RecordingDirectory(path, {}, inherited)
        try:
            if path in tree.errors:
                raise GlcError(tree.errors[path])
            directory = _open_directory(path, tree.directories[path], inherited)
            metadata[path] = directory.metadata
            matches = find_tracker_files(directory)
        except GlcError as error:
            matches = [RecordingFiles(directory, error=str(error))]
        for files in matches:
            suffix = (_escape_name(files.part),) if len(matches) > 1 else ()
            recordings.append(replace(files, path_parts=path_parts + suffix))
            recording_paths.add(path)
        if not matches:
            other_directories.append(RecordingFiles(directory, path_parts=path_parts))
    return recordings, other_directories


def _format_missing_gaze_error(directory: RecordingDirectory) -> str:
    columns = directory.metadata.gaze
    hint = f" No file matches '{columns.file}' from {columns.metadata_path}." if columns else ""
    return (
        f"{directory.path} contains {directory.format_contents()}, but no gaze log in a supported "
        f"format.{hint} Add the tracker's files, or a gaze.csv with time_s, x and y, or name a "
        "table's columns under `gaze:` in a recording.yaml. To exclude a directory, start its "
        "name with two underscores."
    )


def _assign_names(
    root: Path, recordings: list[RecordingFiles], has_explicit_split: bool
) -> Iterator[RecordingFiles]:
    """Yield the recordings sorted by path, with `name` and `participant` set."""
    recordings = sorted(recordings, key=lambda files: files.path_parts)
    name_counts = Counter(map(_get_name_in_split, recordings))
    sources = []
    for files in recordings:
        name = _get_name_in_split(files)
        if name_counts[name] > 1:
            name = "/".join(files.path_parts) or "."
        directory_name = next(iter(_get_parts_in_split(files)), "")
        if directory_name and files.directory.path == root:  # parts of one participant's recording
            directory_name = _get_directory_name(files)
        sources.append(
            ParticipantSources(
                name=name,
                path_parts=() if files.error else _get_parts_in_split(files),
                directory=directory_name,
                declared=files.directory.metadata.participant,
                wearer_id=read_wearer_id(files.directory),
            )
        )
    participants = assign_participants(sources, has_explicit_split)
    for files, source, participant in zip(recordings, sources, participants, strict=True):
        yield replace(files, name=source.name, participant=participant)


def find_recordings(
    root: Path, has_split_file: bool = False
) -> tuple[list[RecordingFiles], list[str]]:
    """Locate and name the recordings at any depth below `root`, without opening them.

    Args:
        root: The study's directory.
        has_split_file: Whether DATA.SPLIT_FILE assigns the recordings to splits.

    Returns:
        The recordings, of which unusable ones have an `error`, and warnings about directories.
    """
    recordings, other_directories = _scan_tree(root)
    ancestors = {parent for files in recordings for parent in files.directory.path.parents}
    has_split_directories = any(map(_get_directory_split, recordings))
    root_is_recording = any(files.directory.path == root for files in recordings)
    warnings = []
    for files in reversed(other_directories):  # children before their parents
        directory = files.directory
        name = _get_name_in_split(files)
        is_participant_directory = (
            len(_get_parts_in_split(files)) == 1
            and not root_is_recording
            and (_get_directory_split(files) or not has_split_directories)
        )
        if directory.videos and directory.path in ancestors:
            warnings.append(f"{name}: skipped the videos directly in it, which have no gaze log.")
        elif directory.videos:
            recordings.append(replace(files, error=_format_missing_gaze_error(directory)))
            ancestors.update(directory.path.parents)
        elif is_participant_directory and directory.path not in ancestors:
            warnings.append(f"{name}: this directory contains no recording.")
    if not recordings:
        contents = format_names(sorted(_escape_name(path.name) for path in root.iterdir()))
        raise GlcError(
            f"{root} contains {contents or 'nothing'}, but no recording at any depth. A recording "
            "is a directory with a scene video and a gaze log."
        )
    has_explicit_split = has_split_file or has_split_directories
    return list(_assign_names(root, recordings, has_explicit_split)), warnings[::-1]


def read_recordings(directory: str | os.PathLike[str]) -> list[Recording]:
    """Read all recordings of a study, or a single recording.

    Args:
        directory: The root of the study, or a recording's directory. It needs no splits.

    Raises:
        GlcError: If any recording cannot be read. The message lists all of them.
    """
    root = expand_path(directory)
    if not root.is_dir():
        raise GlcError(f"{root} is not a directory.")
    recordings = []
    errors = []
    for files in find_recordings(root)[0]:
        try:
            recordings.append(read_recording(files))
        except GlcError as error:
            errors.append(str(error))
    if errors:
        raise GlcError("\n".join(errors))
    return recordings


def _find_recordings_in(path: Path) -> list[RecordingFiles]:
    """Return the recordings directly in the directory `path`."""
    try:
        paths = [file for file in sorted(path.iterdir()) if not file.name.startswith(".")]
    except OSError as error:
        raise GlcError(f"{path} cannot be listed: {error.strerror}.") from None
    directory = _open_directory(path, paths, read_inherited_metadata(path))
    try:
        return find_tracker_files(directory)
    except GlcError:  # for example, one gaze.csv among several videos
        return []


def _find_recording_of_video(video: Path) -> RecordingFiles | None:
    """Return the recording whose scene video is `video`, searching only its directory."""
    recordings = _find_recordings_in(video.parent)
    return next((files for files in recordings if files.video == video), None)


@lru_cache(maxsize=16)
def _list_videos_with_frame_times(directory: Path, _cache_key: object) -> frozenset[Path]:
    """Search `directory` once for all of its videos, until `_cache_key` changes."""
    recordings = _find_recordings_in(directory)
    return frozenset(files.video for files in recordings if files.has_frame_times)


def read_gaze_for_video(video: Path) -> Gaze | None:
    """Return the measured gaze for each frame, or None if `video` is not part of a recording."""
    files = _find_recording_of_video(video)
    return read_recording(files).gaze if files else None


def read_tracker_times(video: Path) -> np.ndarray | None:
    """Return the frame times (T,) that a tracker logged for `video`, or None if there are none.

    They show dropped frames, which the video's own timestamps may not.

    Raises:
        GlcError: If the tracker logged frame times, but its files cannot be read.
    """
    cache_key = (get_file_stamp(video.parent), read_inherited_metadata(video))
    if video not in _list_videos_with_frame_times(video.parent, cache_key):
        return None
    files = _find_recording_of_video(video)
    try:
        return read_tracker_data(files).frame_times if files else None
    except GlcError as error:
        raise GlcError(
            f"Cannot read the tracker's frame times for {video}: {error} To use the video's own "
            "timestamps, copy it to another directory."
        ) from None


def _assign_splits_by_seed(
    cfg: Config, recordings: list[RecordingFiles], split: str
) -> tuple[dict[str, str], list[str]]:
    """Hold out TEST_FRACTION of the participants. The return value is as in `_assign_splits`."""
    groups = {
        files.name: files.participant or files.name
        for files in recordings
        if files.participant or not files.error
    }
    participants = shuffle_names(groups.values(), cfg.split_seed)
    if len(participants) == 1 and split == "train":
        raise GlcError(
            f"{cfg.DATA.PATH_PREFIX} has only one participant, {participants[0]}, so the 'train' "
            "split is empty. Recordings with one top-level directory or one tracker wearer_id are "
            "one participant. Set `participant` in recording.yaml files, or define the splits "
            "with train/ and test/ directories or with DATA.SPLIT_FILE."
        )
    held_out = set(participants[: max(round(TEST_FRACTION * len(participants)), 1)])
    splits = {name: "test" if group in held_out else "train" for name, group in groups.items()}
    members = sorted({groups[name] for name in splits if splits[name] == split})
    warning = (
        f"The study is split by participant, with DATA.SPLIT_SEED {cfg.split_seed}. '{split}' "
        f"has {len(members)} of {len(participants)}: {format_names(members, 50)}."
    )
    return splits, [warning] if members and len(participants) > 1 else []


def _assign_splits(
    cfg: Config, recordings: list[RecordingFiles], split: str
) -> tuple[dict[str, str], list[str]]:
    """Split by DATA.SPLIT_FILE, or else by top-level directory, or else by DATA.SPLIT_SEED.

    Returns:
        The split of each recording that has one, by name, and the warnings for `split`.
    """
    splits = {files.name: name for files in recordings if (name := _get_directory_split(files))}
    if cfg.DATA.SPLIT_FILE:
        participants = {files.name: files.participant for files in recordings}
        splits = assign_listed_splits(find_split_file(cfg, ""), participants)
        reason = "not in DATA.SPLIT_FILE"
    elif splits:
        reason = "not under train/, val/ or test/"
        # Folds need no splits, but a pilot named test/ must not hide the other participants.
        needs_train_and_test = not cfg.DATA.FOLDS or len(splits) < len(recordings)
        if split != "val" and split not in splits.values() and needs_train_and_test:
            names = {f"{files.path_parts[0]}/" for files in recordings if files.name in splits}
            raise GlcError(
                f"DATA.PATH_PREFIX: {cfg.DATA.PATH_PREFIX} is split by directory, but has no "
                f"directory '{split}' with recordings. If no split was intended, rename "
                f"{format_names(sorted(names))}."
            )
    elif cfg.DATA.FOLDS:
        return {files.name: "train" for files in recordings}, []  # folds pool all splits
    else:
        return _assign_splits_by_seed(cfg, recordings, split)
    unused = [files.name for files in recordings if files.name not in splits]
    return splits, [f"Skipped recordings {reason}: {format_names(unused)}."] if unused else []


@register_dataset("recordings")
def read_study_split(cfg: Config, split: str) -> Iterator[Clip | DataIssue]:
    """Yield the clips and issues of one split of the study in DATA.PATH_PREFIX."""
    recordings, directory_warnings = find_recordings(
        get_dataset_root(cfg), bool(cfg.DATA.SPLIT_FILE)
    )
    if recordings[0].error and not recordings[0].path_parts:  # the root, which is in no split
        raise GlcError(recordings[0].error)
    splits, split_warnings = _assign_splits(cfg, recordings, split)
    selected = [files for files in recordings if splits.get(files.name) == split]
    if selected:
        yield from map(DataIssue.warning, split_warnings + directory_warnings)
    for files in selected:
        try:
            recording = read_recording(files)
            check_no_marker(recording)
        except GlcError as error:
            yield DataIssue(str(error), name=files.name, clip_count=0)
        else:
            yield from split_into_clips(cfg, recording, _get_name_in_split(files))
