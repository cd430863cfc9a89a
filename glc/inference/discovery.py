"""Finding the videos that a prediction job reads, their output names and their measured gaze."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from glc.datasets.clips import Gaze
from glc.datasets.readers.study import read_gaze_for_video
from glc.errors import GlcError
from glc.fileio import (
    OVERLAY_SUFFIX,
    VIDEO_SUFFIXES,
    walk_directory,
)
from glc.video.reader import IMAGE_SUFFIXES

log = logging.getLogger(__name__)


def _search_directory(root: Path, include_images: bool) -> tuple[list[Path], list[str]]:
    tree = walk_directory(root)
    videos = [
        path
        for path in tree.files
        if path.suffix.lower() in VIDEO_SUFFIXES and not path.name.endswith(OVERLAY_SUFFIX)
    ]
    video_directories = {video.parent for video in videos}  # images beside a video are thumbnails
    image_directories = [
        directory
        for directory, paths in tree.directories.items()
        if directory not in video_directories
        and any(path.suffix.lower() in IMAGE_SUFFIXES for path in paths)
    ]
    if include_images:
        videos += image_directories
    if not videos and not tree.errors:
        remedy = " To read its images as frames, pass --fps." if image_directories else ""
        return [], [f"Directory {root} contains no videos.{remedy}"]
    return videos, list(tree.errors.values())


class NamedVideo(NamedTuple):
    """An input, and the path of its outputs in the output directory, without a suffix."""

    name: Path
    path: Path


def _get_base_name(path: Path) -> str:
    """Return the last component of `path`, even if it is `.`, without following a symlink."""
    return os.path.basename(os.path.abspath(path))


def find_videos(paths: Sequence[Path], include_images: bool) -> tuple[list[NamedVideo], list[str]]:
    """Expand directories recursively, skipping hidden files and overlays, and name each video.

    A file's name is its stem. In a directory, the name is the relative path without the suffix. If
    there are several directories, that starts with the directory's own name, so `study/*` and
    `study` give the same names.

    Args:
        paths: Video files, and directories to search. Their order has no effect.
        include_images: Whether a directory of images counts as a video.

    Returns:
        The videos sorted by name, and an error message for each path that failed the search.
    """
    roots = sorted(path for path in paths if os.path.isdir(path))
    has_several_roots = len(set(map(os.path.realpath, roots))) > 1
    videos = [NamedVideo(Path(path.stem), path) for path in set(paths) - set(roots)]
    errors = []
    for root in roots:
        found_paths, search_errors = _search_directory(root, include_images)
        errors += search_errors
        for path in found_paths:
            name = path.relative_to(root)
            if has_several_roots or path == root:
                name = _get_base_name(root) / name
            videos.append(NamedVideo(name if path.is_dir() else name.with_suffix(""), path))
    unique_videos = {(video.name, os.path.realpath(video.path)): video for video in sorted(videos)}
    return list(unique_videos.values()), errors


def read_measured_gaze(video: Path) -> Gaze | None:
    """Return the eye tracker's gaze for drawing, or None. An invalid log only causes a warning."""
    try:
        return None if video.is_dir() else read_gaze_for_video(video)
    except (GlcError, OSError) as error:
        log.warning("The measured gaze of %s is not drawn: %s", video, error)
        return None
