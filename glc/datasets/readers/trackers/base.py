"""The types and helpers that all tracker modules share.

A finder turns a `RecordingDirectory` into `RecordingFiles`, whose `read` returns `TrackerData`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import numpy as np

from glc.datasets.clips import Camera, probe_video
from glc.datasets.readers.gaze_samples import GazeSamples
from glc.datasets.readers.metadata import METADATA_FILE_NAMES, RecordingMetadata
from glc.datasets.readers.tabular import read_table
from glc.errors import GlcError, format_names
from glc.fileio import OVERLAY_SUFFIX, VIDEO_SUFFIXES
from glc.prediction_files import is_prediction_table

MAX_CALIBRATION_BYTES = 1 << 20


@dataclass(frozen=True)
class RecordingDirectory:
    """A case-insensitive directory listing, with the metadata that applies to it."""

    path: Path
    files: dict[str, Path] = field(default_factory=dict)  # by lower-case name; none is hidden
    metadata: RecordingMetadata = RecordingMetadata()

    def __contains__(self, name: str) -> bool:
        return name.lower() in self.files and bool(self.match_files(name))

    @property
    def videos(self) -> list[Path]:
        """The video files, except overlays from `glc predict`."""
        return [
            path
            for name, path in self.files.items()
            if path.suffix.lower() in VIDEO_SUFFIXES and not name.endswith(OVERLAY_SUFFIX)
        ]

    @property
    def metadata_path(self) -> Path:
        """The `recording.yaml` that messages tell the user to edit. It need not exist."""
        return self.path / METADATA_FILE_NAMES[0]

    def format_contents(self) -> str:
        """Return the file names for an error message."""
        return format_names([path.name for path in self.files.values()])

    def match_files(self, *patterns: str) -> list[Path]:
        """Return the files that match each name or glob pattern, in the order of `patterns`.

        The tables of `glc predict` never match, so that a prediction is not read as a gaze log.
        """
        paths = []
        for pattern in map(str.lower, patterns):
            if pattern in self.files:
                paths.append(self.files[pattern])
            else:
                paths += [path for name, path in self.files.items() if fnmatchcase(name, pattern)]
        return [path for path in paths if not is_prediction_table(path)]

    def require_file(self, *patterns: str) -> Path:
        """Return the first file that matches `patterns`, or raise GlcError."""
        if paths := self.match_files(*patterns):
            return paths[0]
        raise GlcError(
            f"{self.path} lacks {' or '.join(patterns)}. It contains {self.format_contents()}."
        )

    def require_video(self, *patterns: str) -> Path:
        """Return the first video that matches `patterns`, or the only video, or raise GlcError."""
        matches = [path for path in self.match_files(*patterns) if path in self.videos]
        if not matches and len(self.videos) != 1:
            raise GlcError(
                f"{self.path} must contain one video, but has {len(self.videos)} among "
                f"{self.format_contents()}. "
                + ("Keep only the scene video there." if self.videos else "Add the scene video.")
            )
        return (matches or self.videos)[0]


class TrackerData(NamedTuple):
    """The parsed contents of a recording's files."""

    samples: GazeSamples  # in file order
    frame_times: np.ndarray  # (T,) in seconds, on the clock of `samples`
    camera: Camera | None = None


@dataclass(frozen=True)
class RecordingFiles:
    """A recording that has been located, but not opened.

    Attributes:
        directory: The directory that contains it.
        read: The parser, called as `read(video, *logs)`.
        video: The scene video.
        logs: All other files that `read` depends on, starting with the gaze log. They are part of
            the cache key.
        part: Distinguishes several recordings in one directory.
        has_frame_times: Whether the tracker logs frame times, which override the video's.
        has_gray_padding: Whether the exporter replaces missing frames with gray ones.
        warnings: Problems that the finder noticed.
        path_parts: The path from the study's root, followed by `part` if that is needed.
        name: Unique in the study.
        participant: Empty if unknown.
        error: Why the directory is unusable, in which case `read`, `video` and `logs` are unset.
    """

    directory: RecordingDirectory
    # Set by the tracker's finder.
    read: Callable[..., TrackerData] | None = None
    video: Path = Path()
    logs: tuple[Path, ...] = ()
    part: str = ""
    has_frame_times: bool = False
    has_gray_padding: bool = False
    warnings: tuple[str, ...] = ()
    # Set by `study.find_recordings`.
    path_parts: tuple[str, ...] = ()
    name: str = ""
    participant: str = ""
    error: str = ""


@contextmanager
def report_parse_errors(path: Path, expected_format: str) -> Iterator[None]:
    """Convert the exceptions that malformed contents cause into a GlcError that names `path`."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, EOFError, RecursionError):
        raise GlcError(f"{path} is corrupt, or is not {expected_format}.") from None


def read_calibration_file(path: Path) -> bytes:
    """Return the contents of a file of at most MAX_CALIBRATION_BYTES."""
    if path.stat().st_size > MAX_CALIBRATION_BYTES:
        raise GlcError(f"{path} is larger than the limit for calibration files, 1 MB.")
    return path.read_bytes()


def validate_frame_times(
    times: np.ndarray, path: Path, video: Path, max_extra_count: int = 0
) -> np.ndarray:
    """Return one strictly increasing time (T,) for each frame, or raise GlcError.

    Args:
        times: The frame times (N,) that the tracker logged.
        path: Their file, for error messages.
        video: The video of T frames.
        max_extra_count: How many trailing times may have no frame. They are dropped.
    """
    frame_count = len(probe_video(video))
    if not frame_count <= len(times) <= frame_count + max_extra_count:
        raise GlcError(f"{path} has {len(times)} timestamps, but {video} has {frame_count} frames.")
    if not (np.diff(times[:frame_count]) > 0).all():
        raise GlcError(
            f"{path} has timestamps that do not increase: a spreadsheet may have rounded them."
        )
    return times[:frame_count]


def read_frame_times(path: Path, column: str, video: Path) -> np.ndarray:
    """Read and validate the frame times (T,) of `video` from a `column` of the table `path`."""
    times = read_table(path, [column]).get_numbers(column, required=True)
    return validate_frame_times(times, path, video)
