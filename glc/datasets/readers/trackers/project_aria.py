"""Project Aria: VRS recordings, with eye gaze from Aria's Machine Perception Services (MPS).

The conventions and thresholds come from facebookresearch/projectaria_tools (Apache-2.0). Points are
in meters in the central pupil frame (CPF).
"""

import os
from pathlib import Path

import numpy as np

from glc.datasets.clips import Camera
from glc.datasets.readers.gaze_samples import GazeSamples
from glc.datasets.readers.tabular import Table, read_table
from glc.datasets.readers.trackers.aria_calibration import RgbCalibration, parse_calibration
from glc.datasets.readers.trackers.base import RecordingDirectory, RecordingFiles, TrackerData
from glc.errors import GlcError

DEFAULT_DEPTH_M = 1.0
MIN_VERGENCE_DEGREES = 0.75
MAX_RAY_DISTANCE_M = 0.03
MAX_VERGENCE_DEPTH_M = 6.0

GAZE_KINDS = ("personalized", "general")  # in order of preference
# The RGB camera of one Gen 1 device, for videos that have no calibration.
NOMINAL_CAMERA = Camera(
    (0.431, 0.431), (0.5, 0.5), (0.405, -0.496, 0.237, 0.995, -1.574, 0.609), True
)
# Early versions of MPS call the two kinds "calibrated" and "generalized".
_GAZE_FILE_NAMES = [f"{kind}_eye_gaze.csv" for kind in (*GAZE_KINDS, "calibrated", "generalized")]
_MAIN_FILE_NAMES = ("recording.vrs", "video.vrs", "data.vrs")

_TIME = "tracking_timestamp_us"
_YAW = "yaw_rads_cpf"
_PITCH = "pitch_rads_cpf"
_DEPTH = "depth_m"
_EYE_YAWS = [f"left_{_YAW}", f"right_{_YAW}"]
_EYE_PITCHES = [f"left_{_PITCH}", f"right_{_PITCH}"]
_EYE_ORIGINS = [f"t{axis}_{eye}_eye_cpf" for eye in ("left", "right") for axis in "xyz"]
_RAY_COLUMNS = [*_EYE_YAWS, *_EYE_PITCHES, *_EYE_ORIGINS]


def _read_angles(table: Table, column: str) -> np.ndarray:
    """Return `column` (N,), with NaN for an angle that does not point forward."""
    angles = table.get_numbers(column)
    return np.where(np.abs(angles) < np.pi / 2, angles, np.nan)


def _compute_combined_points(table: Table) -> np.ndarray:
    """Return the points (N, 3) at `depth_m` along the combined gaze direction."""
    if _YAW in table:
        tan_yaw = np.tan(_read_angles(table, _YAW))
    elif all(column in table for column in _EYE_YAWS):
        tan_yaw = np.mean([np.tan(_read_angles(table, column)) for column in _EYE_YAWS], axis=0)
    else:
        raise GlcError(f"{table.path} requires the column {_YAW}, or {' and '.join(_EYE_YAWS)}.")
    tan_pitch = np.tan(_read_angles(table, _PITCH))
    directions = np.column_stack([tan_yaw, tan_pitch, np.ones_like(tan_yaw)])
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    depths = table.get_numbers(_DEPTH) if _DEPTH in table else np.zeros_like(tan_yaw)
    depths = np.where(np.isnan(depths) | (depths == 0), DEFAULT_DEPTH_M, depths)
    return np.asarray(directions * depths[:, None])


def _read_eye_rays(table: Table, eye: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the origins (N, 3) and unit directions (N, 3) of the "left" or "right" `eye`."""
    yaw = _read_angles(table, f"{eye}_{_YAW}")
    pitch = _read_angles(table, f"{eye}_{_PITCH}")
    origins = np.column_stack([table.get_numbers(f"t{axis}_{eye}_eye_cpf") for axis in "xyz"])
    directions = [np.sin(yaw) * np.cos(pitch), np.sin(pitch), np.cos(yaw) * np.cos(pitch)]
    return origins, np.column_stack(directions)


def _compute_vergence_points(table: Table) -> np.ndarray:
    """Return the midpoints (N, 3) of the shortest segment between the eyes' rays, or NaN."""
    left_origins, left_directions = _read_eye_rays(table, "left")
    right_origins, right_directions = _read_eye_rays(table, "right")
    baselines = right_origins - left_origins
    normals = np.cross(left_directions, right_directions)
    sine_squared = np.vecdot(normals, normals)
    left_distances = np.vecdot(np.cross(baselines, right_directions), normals) / sine_squared
    right_distances = np.vecdot(np.cross(baselines, left_directions), normals) / sine_squared
    left_points = left_origins + left_distances[:, None] * left_directions
    right_points = right_origins + right_distances[:, None] * right_directions
    midpoints = (left_points + right_points) / 2
    cosine = np.vecdot(left_directions, right_directions)
    is_valid = cosine <= np.cos(np.radians(MIN_VERGENCE_DEGREES))
    is_valid &= (left_distances > 0) & (right_distances > 0)
    is_valid &= np.linalg.norm(left_points - right_points, axis=1) <= MAX_RAY_DISTANCE_M
    is_valid &= np.linalg.norm(midpoints, axis=1) <= MAX_VERGENCE_DEPTH_M
    return np.where(is_valid[:, None], midpoints, np.nan)


def read_gaze_points(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Read an eye gaze file of Gen 1 or Gen 2.

    Returns:
        Device times (N,) in seconds, and gaze points (N, 3) in the CPF, NaN for a lost sample.
    """
    table = read_table(path, [_TIME, _PITCH], [_YAW, _DEPTH, *_RAY_COLUMNS])
    times = table.get_numbers(_TIME, required=True) / 1e6
    with np.errstate(all="ignore"):  # parallel rays and infinite values give NaN
        points = _compute_combined_points(table)
        if any(column in table for column in _EYE_PITCHES):  # Gen 2, which needs _RAY_COLUMNS
            vergence_points = _compute_vergence_points(table)
            points = np.where(np.isnan(vergence_points), points, vergence_points)
    return times, points


def _normalize_pixels(pixels: np.ndarray, size: tuple[int, int], is_rotated: bool) -> np.ndarray:
    """Convert pixels (N, 2) of the stored image of `size` to [0, 1] of the upright image."""
    width, height = size
    if not is_rotated:
        return np.asarray(pixels / (width, height))
    return np.column_stack([(height - 1 - pixels[:, 1]) / height, pixels[:, 0] / width])


def _build_camera(calibration: RgbCalibration, is_rotated: bool) -> Camera:
    """Return the intrinsics of the upright image."""
    width, height = calibration.size[::-1] if is_rotated else calibration.size
    focal = (calibration.focal_length / width, calibration.focal_length / height)
    x, y = _normalize_pixels(calibration.principal_point[None], calibration.size, is_rotated)[0]
    return Camera(focal, (x, y), tuple(calibration.radial), fisheye=True)


def read_aria(video: Path, gaze_file: Path) -> TrackerData:
    """Project the samples of `gaze_file` onto the upright RGB frames of the VRS file `video`."""
    from glc.video import vrs  # imports PyAV, which reading a pack must not require

    table = vrs.load_frame_table(video)
    calib_json = vrs.read_file_tags(video).get("calib_json")
    if not calib_json:
        raise GlcError(f"{video} has no calibration, which is needed to project {gaze_file.name}.")
    calibration = parse_calibration(video, calib_json, table.stored_size)
    times, points = read_gaze_points(gaze_file)
    with np.errstate(all="ignore"):  # a non-finite point gives NaN, a lost sample
        pixels = calibration.project_points(points)
    is_rotated = table.timeline.quarter_turns != 0
    samples = GazeSamples(times, _normalize_pixels(pixels, calibration.size, is_rotated))
    return TrackerData(samples, table.timeline.times, _build_camera(calibration, is_rotated))


def _find_gaze_file(directories: list[Path]) -> Path | None:
    paths = [directory / name for directory in directories for name in _GAZE_FILE_NAMES]
    return next((path for path in paths if os.path.isfile(path)), None)


def find_aria(directory: RecordingDirectory) -> list[RecordingFiles]:
    """Find each VRS file that has an eye gaze file."""
    root = directory.path
    videos = directory.match_files("*.vrs")
    has_generic_gaze = "gaze.csv" in directory
    default_gaze_directories = [root / "mps" / "eye_gaze", root / "eye_gaze", root]
    if root.name == "data":  # as in Nymeria
        default_gaze_directories.append(root.parent / "mps" / "eye_gaze")
    if not videos and directory.videos and not has_generic_gaze:
        gaze_file = _find_gaze_file(default_gaze_directories)
        if gaze_file:
            raise GlcError(
                f"{gaze_file} contains angles, which cannot be projected without the device "
                f"calibration. That is in the recording's .vrs file, which {root} lacks."
            )

    # There may also be VRS files of other sensors. The default directories apply only to the main
    # file; the MPS command line tool names its output directory after the VRS file.
    main_videos = videos if len(videos) == 1 else directory.match_files(*_MAIN_FILE_NAMES)[:1]
    gaze_files = {}
    for video in videos:
        gaze_directories = [root / f"mps_{video.stem}_vrs" / "eye_gaze"]
        if video in main_videos:
            gaze_directories += default_gaze_directories
        gaze_files[video] = _find_gaze_file(gaze_directories)
    if videos and not any(gaze_files.values()) and not has_generic_gaze:
        raise GlcError(
            f"{root} contains {directory.format_contents()}, but no "
            "mps/eye_gaze/general_eye_gaze.csv for any VRS file. Generate it with Aria's Machine "
            "Perception Services."
        )

    skipped = [video.name for video in videos if not gaze_files[video] and not main_videos]
    warnings = (f"skipped VRS files without gaze: {', '.join(skipped)}.",) if skipped else ()
    return [
        RecordingFiles(directory, read_aria, video, (gaze_file,), video.stem, warnings=warnings)
        for video, gaze_file in gaze_files.items()
        if gaze_file
    ]
