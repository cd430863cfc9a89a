"""The contract between dataset readers and the rest of the package.

A reader yields a `Clip` for each labeled frame range and a `DataIssue` for each problem. A `Split`
collects them. Nothing after a reader knows a dataset's file format.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyval

from glc.config import Config
from glc.errors import GlcError
from glc.registry import Registry
from glc.structures import GazeType

if TYPE_CHECKING:
    from glc.video import Timeline

CLIP_SECONDS = 5
SYNTHETIC_MARKER = ".synthetic"  # a file in the root of a generated dataset
MAX_LISTED_ERRORS = 5
# The angles from the optical axis at which lens distortion is tabulated, in order to invert it.
RAY_ANGLES_RAD = np.radians(np.linspace(0, 89, 4000))


@dataclass(frozen=True)
class Camera:
    """The intrinsics of a scene camera, from which angular errors are computed.

    The fields are stored in pack.json, and `repr(camera)` is part of a stored checksum.

    Attributes:
        focal: The focal length in image widths and in image heights.
        centre: The principal point, normalized to [0, 1].
        distortion: OpenCV's radial coefficients: k1 to k6 of its rational model, or those of its
            fisheye model. Tangential coefficients are omitted: they are near zero on these cameras.
        fisheye: Whether the lens follows the fisheye (equidistant) model.
    """

    focal: tuple[float, float]
    centre: tuple[float, float] = (0.5, 0.5)
    distortion: tuple[float, ...] = ()
    fisheye: bool = False

    def __post_init__(self) -> None:
        for name in ("focal", "centre", "distortion"):  # JSON gives lists, and NumPy its scalars
            object.__setattr__(self, name, tuple(float(value) for value in getattr(self, name)))
        if not np.isfinite([*self.focal, *self.centre, *self.distortion]).all():
            raise ValueError("the camera intrinsics contain NaN or Inf")
        if min(self.focal) <= 0:
            raise ValueError(f"the camera's focal length must be positive, got {self.focal}")

    @classmethod
    def from_field_of_view(
        cls, degrees: float, size: tuple[int, int], fisheye: bool = False
    ) -> "Camera":
        """Build an undistorted camera from its horizontal field of view and (width, height)."""
        half_angle = np.radians(degrees / 2)
        focal = 0.5 / (half_angle if fisheye else np.tan(half_angle))
        return cls((focal, focal * size[0] / size[1]), fisheye=fisheye)

    @classmethod
    def from_opencv(
        cls, matrix: object, coefficients: object, size: tuple[int, int], fisheye: bool = False
    ) -> "Camera":
        """Build a camera from an OpenCV calibration.

        Args:
            matrix: The (3, 3) camera matrix, in pixels.
            coefficients: The distortion coefficients, in OpenCV's order.
            size: The width and height of the calibrated image.
            fisheye: Whether the coefficients belong to OpenCV's fisheye model.
        """
        (fx, _, cx), (_, fy, cy), _ = np.asarray(matrix, float).reshape(3, 3)
        values = np.asarray(coefficients, float).ravel().tolist()
        radial = values if fisheye else values[:2] + values[4:8]
        width, height = size
        return cls((fx / width, fy / height), (cx / width, cy / height), tuple(radial), fisheye)

    def _compute_distorted_radii(self) -> np.ndarray:
        """Return the image radius of a ray at each of RAY_ANGLES_RAD, in focal lengths."""
        if self.fisheye:
            return np.asarray(RAY_ANGLES_RAD * polyval(RAY_ANGLES_RAD**2, [1, *self.distortion]))
        undistorted = np.tan(RAY_ANGLES_RAD)
        numerator = polyval(undistorted**2, [1, *self.distortion[:3]])
        denominator = polyval(undistorted**2, [1, *self.distortion[3:]])
        return np.asarray(undistorted * numerator / denominator)

    def unproject(self, xy: np.ndarray) -> np.ndarray:
        """Unproject normalized image positions (N, 2) to unit vectors (N, 3)."""
        offsets = (xy - np.array(self.centre)) / self.focal
        radius = np.linalg.norm(offsets, axis=1)
        if self.fisheye or self.distortion:
            radii = self._compute_distorted_radii()
            # A fitted polynomial stops increasing somewhere outside the image.
            end = np.argmin(np.append(np.diff(radii) > 0, False)) + 1
            angle = np.interp(radius, radii[:end], RAY_ANGLES_RAD[:end])
        else:
            angle = np.arctan(radius)
        lateral = offsets * (np.sin(angle) / radius.clip(1e-12))[:, None]
        return np.column_stack([lateral, np.cos(angle)])


class Gaze(NamedTuple):
    """Gaze labels for N frames.

    Attributes:
        xy: (N, 2) float32 positions, normalized to [0, 1] with the origin at the top left. The
            position of an untracked frame is ignored.
        type: (N,) uint8 `GazeType` values.
    """

    xy: np.ndarray
    type: np.ndarray

    @classmethod
    def untracked(cls, frame_count: int) -> "Gaze":
        """Return the labels of `frame_count` frames without gaze."""
        return cls(np.full((frame_count, 2), 0.5, np.float32), np.zeros(frame_count, np.uint8))

    @property
    def fixations(self) -> np.ndarray:
        """The (n, 2) positions of the fixation frames."""
        return np.asarray(self.xy[self.type == GazeType.FIXATION])

    def select_before(self, index: int) -> "Gaze":
        """Return the rows before `index`, without copying them."""
        return Gaze(self.xy[:index], self.type[:index])

    def select_range(self, first: int, count: int) -> "Gaze":
        """Return a copy of `count` rows from `first`. Rows that are out of range are untracked."""
        return self.select_rows(np.arange(first, first + count))

    def select_rows(self, rows: np.ndarray) -> "Gaze":
        """Return a copy of these rows. Negative rows and rows past the end are untracked."""
        selected = Gaze.untracked(len(rows))
        in_range = (rows >= 0) & (rows < len(self.type))
        selected.xy[in_range] = self.xy[rows[in_range]]
        selected.type[in_range] = self.type[rows[in_range]]
        return selected


class Span(NamedTuple):
    """The half-open range [start, stop) of a video file, a gaze log or a published recording."""

    source: str
    start: int
    stop: int


@dataclass(frozen=True)
class Clip:
    """Consecutive frames of a video with their labels. `len(clip)` is the frame count N.

    Attributes:
        name: The clip's name, unique in its split.
        recording: The name of its recording, unique in the dataset.
        video: The path of the video.
        start: The index of the clip's first frame in the video.
        fps: The frame rate.
        size: The width and height of a frame as displayed, in pixels.
        gaze: One label for each frame. Its length is the length of the clip.
        action: The action class, from 0, or -1 if there is none.
        times: (N,) frame timestamps in seconds, or None for a constant rate of `fps`.
        participant: The camera wearer, or "" if unknown. Folds, validation splits and confidence
            intervals group clips by participant.
        camera: The intrinsics, if known. Errors in degrees require them.
        preceding_gaze: The labels of the frames just before `start`, which DATA.LABEL_LAG shifts
            into the clip. Without them, the first DATA.LABEL_LAG frames are untracked.
        sample_span: A checksum of the tracker's samples, and the range of those that were taken
            during the clip. It identifies a copy of the video at another frame rate.
        source: The name of its dataset in DATA.SOURCES, which a mixture sets, or else "".
        input_checksums: The checksum of each of its video's DATA.INPUTS, by name. They are
            computed after the reader has run.
    """

    name: str
    recording: str
    video: Path
    start: int
    fps: float
    size: tuple[int, int]
    gaze: Gaze
    action: int = -1
    times: np.ndarray | None = None
    participant: str = ""
    camera: Camera | None = None
    preceding_gaze: Gaze | None = None
    sample_span: Span | None = None
    input_checksums: Mapping[str, str] = field(default_factory=dict)
    source: str = ""

    def __len__(self) -> int:
        return len(self.gaze.type)

    @property
    def frame_times(self) -> np.ndarray:
        """The (N,) frame timestamps in seconds."""
        return np.arange(len(self)) / self.fps if self.times is None else self.times

    @property
    def stored_video_id(self) -> str | None:
        """The video's fingerprint if a pack stores it, or None if it must be read from `video`."""
        return None

    @property
    def is_packed(self) -> bool:
        """Whether the frames are read from a pack instead of `video`."""
        return False

    def apply_label_lag(self, lag: int) -> "Clip":
        """Return a copy without `preceding_gaze`, in which frame i has the gaze of i - `lag`."""
        if not lag:
            return replace(self, preceding_gaze=None)
        preceding = self.preceding_gaze or Gaze.untracked(0)
        head = preceding.select_range(len(preceding.type) - lag, lag)
        xy = np.concatenate([head.xy, self.gaze.xy])[: len(self)]
        types = np.concatenate([head.type, self.gaze.type])[: len(self)]
        return replace(self, gaze=Gaze(xy, types), preceding_gaze=None)


class Severity(Enum):
    """How a `DataIssue` affects a split."""

    WARNING = auto()  # printed by `glc check`, training and testing
    SKIPPED = auto()  # clips omitted as expected, such as those without gaze
    ERROR = auto()  # clips that cannot be read


@dataclass(frozen=True)
class DataIssue:
    """A problem that a reader reports instead of raising, so that all are found in one pass.

    Attributes:
        message: The cause.
        severity: Whether clips were omitted, and whether that is expected.
        name: The clip or recording that was omitted.
        clip_count: How many clips were omitted. 0 means unknown, which stops any run.
    """

    message: str
    severity: Severity = Severity.ERROR
    name: str = ""
    clip_count: int = 1

    @classmethod
    def warning(cls, message: str) -> "DataIssue":
        """Return an issue that omits no clip."""
        return cls(message, Severity.WARNING)


@dataclass
class Split:
    """The clips of one dataset split.

    Attributes:
        clips: The readable clips.
        skipped: The issues that omitted clips, of severity SKIPPED or ERROR.
        warnings: The messages of the other issues.
        is_synthetic: Whether the dataset is generated, as SYNTHETIC_MARKER declares.
    """

    clips: list[Clip]
    skipped: list[DataIssue] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    is_synthetic: bool = False

    @classmethod
    def from_items(cls, items: Iterable[Clip | DataIssue]) -> "Split":
        """Collect what a reader yields."""
        split = cls([])
        for item in items:
            if isinstance(item, Clip):
                split.clips.append(item)
            elif item.severity is Severity.WARNING:
                split.warnings.append(item.message)
            else:
                split.skipped.append(item)
        return split

    @property
    def errors(self) -> list[DataIssue]:
        """The issues of the unreadable clips."""
        return [issue for issue in self.skipped if issue.severity is Severity.ERROR]

    @property
    def names_checksum(self) -> str:
        """The SHA-256 of the clip names, including SKIPPED clips but not unreadable ones."""
        skipped_names = [issue.name for issue in self.skipped if issue.severity is Severity.SKIPPED]
        return hash_names([clip.name for clip in self.clips] + skipped_names)

    @property
    def labels_checksum(self) -> str:
        """The SHA-256 of the names, actions and gaze labels of `clips`, in order."""
        digest = hashlib.sha256()
        for clip in self.clips:
            digest.update(_encode_text(f"{clip.name} {clip.action}") + clip.gaze.type.tobytes())
            digest.update(clip.gaze.xy[clip.gaze.type != GazeType.UNTRACKED].tobytes())
        return digest.hexdigest()


Reader = Callable[[Config, str], Iterable[Clip | DataIssue]]
DATASETS: Registry[Reader] = Registry(
    "DATA.DATASET",
    {
        "egtea": "glc.datasets.readers.egtea",
        "ego4d": "glc.datasets.readers.ego4d",
        "egoexo4d": "glc.datasets.readers.egoexo4d",
        "recordings": "glc.datasets.readers.study",
    },
)


def register_dataset(name: str) -> Callable[[Reader], Reader]:
    """Return a decorator that registers a dataset reader.

    The reader is called as `reader(cfg, split)`, where `split` is "train", "val" or "test". It
    yields a `Clip` for each labeled frame range, and may yield a `DataIssue` for each problem. It
    yields nothing for "val" if the dataset has no validation split. DATA.LABEL_LAG, DATA.FOLDS and
    DATA.VAL_FRACTION are applied to its clips afterwards. Its own options are in `cfg.DATA.ARGS`.

    Args:
        name: The value of DATA.DATASET that selects the reader, in any letter case. It cannot be
            the name of a built-in dataset.
    """
    return DATASETS.register(name)


def get_dataset_root(cfg: Config) -> Path:
    """Return DATA.PATH_PREFIX, which must be a directory."""
    if not cfg.DATA.PATH_PREFIX:
        raise GlcError("DATA.PATH_PREFIX is not set. Set it to the dataset's root directory.")
    root = cfg.DATA.root_directory
    if not root.is_dir():
        raise GlcError(f"DATA.PATH_PREFIX: {root} is not a directory.")
    return root


def find_subdirectory(root: Path, *names: str) -> Path:
    """Return the first of `names` that is a directory in the dataset root."""
    for name in names:
        if (root / name).is_dir():
            return root / name
    raise GlcError(f"DATA.PATH_PREFIX: {root} has no subdirectory '{names[-1]}'.")


def probe_video(video: Path) -> "Timeline":
    """Call `glc.video.probe`, which is imported late so that packs can be read without PyAV."""
    from glc.video import probe

    return probe(video)


def _encode_text(text: str) -> bytes:
    return text.encode(errors="surrogateescape")  # a file name need not be valid UTF-8


def hash_names(names: Iterable[str]) -> str:
    """Return the SHA-256 of `names`, independent of their order."""
    return hashlib.sha256(_encode_text("\n".join(sorted(names)))).hexdigest()


def format_errors(errors: list[DataIssue]) -> str:
    """Return the first MAX_LISTED_ERRORS distinct messages, one on each line."""
    lines = list(dict.fromkeys(error.message for error in errors))
    if len(lines) > MAX_LISTED_ERRORS:
        unlisted_count = len(lines) - MAX_LISTED_ERRORS
        lines[MAX_LISTED_ERRORS:] = [f"... and {unlisted_count} more: run `glc check`."]
    return "\n".join(lines)


def check_read_errors(
    cfg: Config, split_name: str, errors: list[DataIssue], readable_count: int
) -> None:
    """Raise GlcError if a split has too many unreadable clips.

    Args:
        cfg: The config.
        split_name: "train" tolerates a fraction DATA.MAX_UNREADABLE, and other splits none.
        errors: The issues of the unreadable clips.
        readable_count: The number of other clips in the split.
    """
    if errors and (split_name != "train" or not all(error.clip_count for error in errors)):
        raise GlcError(format_errors(errors))
    unreadable_count = sum(error.clip_count for error in errors)
    total_count = unreadable_count + readable_count
    if unreadable_count > cfg.DATA.MAX_UNREADABLE * total_count:
        raise GlcError(
            f"{format_errors(errors)}\n{unreadable_count} of {total_count} training clips cannot "
            f"be read, and DATA.MAX_UNREADABLE allows {cfg.DATA.MAX_UNREADABLE:.1%}."
        )
