"""Pupil Labs trackers: native recordings of Core and Neon; exports of Core, Neon and Invisible."""

import json
import re
from array import array
from functools import partial
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from glc.datasets.clips import Camera, probe_video
from glc.datasets.readers.gaze_samples import (
    UNLABELED,
    GazeSamples,
    flip_vertical,
    mask_placeholders,
)
from glc.datasets.readers.tabular import check_log_file, read_table
from glc.datasets.readers.trackers.base import (
    RecordingDirectory,
    RecordingFiles,
    TrackerData,
    read_calibration_file,
    read_frame_times,
    report_parse_errors,
    validate_frame_times,
)
from glc.datasets.readers.trackers.pupil_exports import (
    find_exported_logs,
    select_corrected_samples,
)
from glc.errors import GlcError
from glc.structures import GazeType

CORE_MIN_CONFIDENCE = 0.6
CORE_MAX_MESSAGE_BYTES = 1 << 20
CORE_MAX_UNSAVED_FRAMES = 5  # an interrupted recording has times for frames that it never saved

NEON_SIZE = (1600, 1200)
INVISIBLE_SIZE = (1088, 1080)
NOMINAL_CAMERAS = {
    NEON_SIZE: Camera.from_field_of_view(103, NEON_SIZE, fisheye=True),
    INVISIBLE_SIZE: Camera.from_field_of_view(82, INVISIBLE_SIZE, fisheye=True),
}
_NEON_STREAMS = ("gaze_200hz.*", "gaze ps*", "gaze.dtype", "worn*", "fixations*", "blinks*")
HEADER_SEARCH_BYTES = 1 << 16
_EXPORT_TIMES_NAMES = ("scene_timestamps.csv", "world_timestamps.csv")
_TIME_COLUMN = "timestamp [ns]"
_GAZE_COLUMNS = ("gaze x [px]", "gaze y [px]")


def read_wearer_id(directory: RecordingDirectory) -> str:
    """Return the wearer's ID in a recording or an export of Neon or Invisible, or ""."""
    is_pupil_format = "neon scene camera v1 ps1.time" in directory or any(
        name in directory for name in _EXPORT_TIMES_NAMES
    )
    if not is_pupil_format or "info.json" not in directory:
        return ""
    path = directory.require_file("info.json")
    check_log_file(path)
    with report_parse_errors(path, "a Pupil Labs info.json"):
        return str(json.loads(read_calibration_file(path)).get("wearer_id") or "")


def _is_csv(path: Path) -> bool:
    return path.suffix.lower() == ".csv"


def _has_neon_columns(log: Path) -> bool:
    """Return whether a gaze_positions.csv is from Neon Player before 6, and not Pupil Player."""
    check_log_file(log)
    with log.open("rb") as file:
        return b"[ns]" in file.read(HEADER_SEARCH_BYTES).lower()


# Pupil Core


def find_pupil_core(directory: RecordingDirectory) -> list[RecordingFiles]:
    """Find the parts of a Pupil Capture recording."""
    if "gaze.pldata" not in directory and "world_timestamps.npy" not in directory:
        return []
    native_logs = [log for log in directory.match_files("gaze.pldata") if log.stat().st_size]
    exported_logs = find_exported_logs(directory, "gaze_positions.csv")
    if not native_logs:  # gaze from a post-hoc calibration exists only in the exports
        is_single_recording = len(exported_logs) == 1 and all(
            exported_logs[0].with_name(name).is_file()
            for name in ("world.mp4", "world_timestamps.csv")
        )
        if not exported_logs or is_single_recording or "world_timestamps.csv" in directory:
            return []  # a complete export is read as a recording of its own
    first_video = directory.require_video("world.*")
    recordings: list[RecordingFiles] = []
    for video in [first_video, *directory.match_files("world_[0-9][0-9][0-9].mp4")]:
        part = video.stem.lower() if recordings else "world"
        times_file = directory.require_file(f"{part}_timestamps.npy")
        logs = (
            *exported_logs,
            *native_logs,
            times_file,
            *directory.match_files("world.intrinsics"),
        )
        recordings.append(
            RecordingFiles(directory, _read_core, video, logs, part, has_frame_times=True)
        )
    return recordings


def _read_core(video: Path, *logs: Path) -> TrackerData:
    files = {path.suffix.lower(): path for path in logs}
    times_file = files[".npy"]
    with report_parse_errors(times_file, "a NumPy array of timestamps"):
        times = np.array(np.lib.format.open_memmap(times_file, "r"), float).ravel()
    camera = None
    if ".intrinsics" in files:
        camera = _read_core_camera(files[".intrinsics"], probe_video(video).size)
    native = GazeSamples(np.empty(0), np.empty((0, 2)))
    if ".pldata" in files:
        native = _read_core_samples(files[".pldata"])
    exports = {log: _read_exported_core_samples(log) for log in logs if _is_csv(log)}
    return TrackerData(
        select_corrected_samples(native, exports),
        validate_frame_times(times, times_file, video, CORE_MAX_UNSAVED_FRAMES),
        camera,
    )


def _read_core_camera(path: Path, size: tuple[int, int]) -> Camera | None:
    with report_parse_errors(path, "a Pupil Core intrinsics file"):
        entry = msgpack.unpackb(read_calibration_file(path)).get(str(size))
        if entry is None or entry["cam_type"] == "dummy":
            return None
        is_fisheye = entry["cam_type"] == "fisheye"
        return Camera.from_opencv(entry["camera_matrix"], entry["dist_coefs"], size, is_fisheye)


def _read_core_samples(log: Path) -> GazeSamples:
    values = array("d")
    parsed_bytes = 0
    with log.open("rb") as file, report_parse_errors(log, "a Pupil Core gaze file"):
        messages = msgpack.Unpacker(file, max_buffer_size=CORE_MAX_MESSAGE_BYTES)
        try:
            for _topic, payload in messages:
                sample = msgpack.unpackb(payload, strict_map_key=False, use_list=False)
                x, y = sample["norm_pos"]
                values.extend((sample["timestamp"], sample["confidence"], x, y))
                parsed_bytes = messages.tell()
        except msgpack.BufferFull:
            raise GlcError(f"{log} is corrupt: a sample exceeds the limit of 1 MB.") from None
    if parsed_bytes != log.stat().st_size:
        raise GlcError(f"{log} is truncated or corrupt after {len(values) // 4} samples.")
    rows = np.array(values).reshape(-1, 4)
    return _build_core_samples(rows[:, 0], rows[:, 1], rows[:, 2:])


def _build_core_samples(
    times: np.ndarray, confidence: np.ndarray, norm_pos: np.ndarray
) -> GazeSamples:
    """Keep low-confidence samples as lost ones, so that their frames do not take a neighbor's."""
    xy = flip_vertical(mask_placeholders(norm_pos))
    return GazeSamples(times, np.where((confidence >= CORE_MIN_CONFIDENCE)[:, None], xy, np.nan))


def find_pupil_core_export(directory: RecordingDirectory) -> list[RecordingFiles]:
    """Find a Pupil Player export."""
    is_copy_in_recording = "gaze.pldata" in directory and "world_timestamps.csv" not in directory
    if "gaze_positions.csv" not in directory or is_copy_in_recording:
        return []
    if _has_neon_columns(directory.require_file("gaze_positions.csv")):
        return []
    logs = (
        directory.require_file("gaze_positions.csv"),
        directory.require_file("world_timestamps.csv"),
    )
    video = directory.require_video("world.mp4")
    return [
        RecordingFiles(
            directory, _read_core_export, video, logs, has_frame_times=True, has_gray_padding=True
        )
    ]


def _read_exported_core_samples(log: Path) -> GazeSamples:
    table = read_table(log, ["gaze_timestamp", "confidence", "norm_pos_x", "norm_pos_y"])
    return _build_core_samples(
        table.get_numbers("gaze_timestamp", required=True),
        table.get_numbers("confidence"),
        table.get_points("norm_pos_x", "norm_pos_y"),
    )


def _read_core_export(video: Path, log: Path, times_file: Path) -> TrackerData:
    samples = _read_exported_core_samples(log)
    return TrackerData(samples, read_frame_times(times_file, "timestamps [seconds]", video))


# Neon


def find_neon(directory: RecordingDirectory) -> list[RecordingFiles]:
    """Find a native Neon recording. Each part that has a video is a separate recording."""
    times_files = directory.match_files("neon scene camera v1 ps*.time")
    if not times_files:
        return []
    logs = (
        directory.require_file("gaze_200hz.raw", "gaze ps*.raw"),
        *directory.match_files(*_NEON_STREAMS, "calibration.bin"),
        *times_files,
        *find_exported_logs(directory, "gaze.csv", "gaze_positions.csv"),
    )
    videos = [path for path in directory.videos if re.fullmatch(r"Neon Scene .* ps\d+", path.stem)]
    if not videos:
        raise GlcError(
            f"{directory.path} is a Neon recording, but lacks {times_files[0].stem}.mp4."
        )
    skipped = sorted({path.stem for path in times_files} - {path.stem for path in videos})
    warnings = (f"skipped parts without a video: {', '.join(skipped)}.",) if skipped else ()
    return [
        RecordingFiles(
            directory,
            partial(_read_neon, directory),
            video,
            logs,
            part=video.stem.split()[-1],
            has_frame_times=True,
            warnings=warnings if video == videos[0] else (),
        )
        for video in videos
    ]


def _read_neon(directory: RecordingDirectory, video: Path, *logs: Path) -> TrackerData:
    times_file = directory.require_file(video.with_suffix(".time").name)
    with report_parse_errors(times_file, "a Neon timestamp file"):
        times_ns = np.frombuffer(times_file.read_bytes(), "<i8")
        start_ns = int(times_ns[0])
    # As in Pupil Labs' library, all times after the video's last frame are dropped.
    times = validate_frame_times((times_ns - start_ns) / 1e9, times_file, video, len(times_ns))
    calibration_file = directory.files.get("calibration.bin")
    camera = _read_neon_camera(calibration_file) if calibration_file else NOMINAL_CAMERAS[NEON_SIZE]
    native = _read_neon_samples(directory, start_ns)
    exports = {
        log: _read_exported_neon_samples(log, start_ns, NEON_SIZE) for log in logs if _is_csv(log)
    }
    return TrackerData(select_corrected_samples(native, exports), times, camera)


def _read_neon_camera(path: Path) -> Camera:
    from pupil_labs.neon_recording.calib import Calibration

    with report_parse_errors(path, "a Neon calibration file"):
        values = np.frombuffer(read_calibration_file(path), Calibration.dtype, count=1)[0]
        return Camera.from_opencv(
            values["scene_camera_matrix"], values["scene_distortion_coefficients"], NEON_SIZE
        )


def _read_neon_samples(directory: RecordingDirectory, start_ns: int) -> GazeSamples:
    from pupil_labs.neon_recording import NeonRecording

    from glc.video import silence_ffmpeg

    silence_ffmpeg()  # importing neon_recording enables FFmpeg's log

    def has_stream(*patterns: str) -> bool:
        return any(path.stat().st_size for path in directory.match_files(*patterns))

    _check_neon_gaze_lengths(directory)
    recording = NeonRecording(directory.path)
    try:
        times_ns = np.asarray(recording.gaze.time)
        pixels = np.asarray(recording.gaze.point, float)
        is_fixation = is_blink = is_unworn = np.zeros(len(times_ns), bool)
        if has_stream("fixations ps*.raw"):
            is_fixation = _is_during_event(recording.fixations, times_ns)
        if has_stream("blinks ps*.raw"):
            is_blink = _is_during_event(recording.blinks, times_ns)
        if has_stream("worn_200hz.raw", "worn ps*.raw"):
            is_unworn = np.isin(times_ns, recording.worn.time[recording.worn.worn == 0])
    except NeonRecording.SensorError as error:
        raise GlcError(f"{directory.path} has corrupt Neon files: {error}.") from None
    return GazeSamples(
        (times_ns - start_ns) / 1e9,
        mask_placeholders(pixels) / NEON_SIZE,
        _events_to_types(is_fixation, is_blink, is_unworn),
    )


def _check_neon_gaze_lengths(directory: RecordingDirectory) -> None:
    """After a truncated part, the library would misalign later parts' times and positions."""
    raw_files = (
        directory.match_files("gaze_200hz.raw") or directory.match_files("gaze ps*.raw")[:-1]
    )
    for raw_file in raw_files:
        times_file = directory.require_file(raw_file.with_suffix(".time").name)
        if raw_file.stat().st_size != times_file.stat().st_size:  # both have 8 bytes per sample
            raise GlcError(f"{raw_file} and {times_file.name} differ in size, so one is truncated.")


def _is_during_event(events: Any, times_ns: np.ndarray) -> np.ndarray:
    started_count = np.searchsorted(np.sort(events.start_time), times_ns, "right")
    return np.asarray(started_count > np.searchsorted(np.sort(events.stop_time), times_ns, "left"))


def _events_to_types(
    is_fixation: np.ndarray, is_blink: np.ndarray, is_unworn: np.ndarray
) -> np.ndarray:
    """Combine masks (N,) into gaze types. If there is no fixation, the detector was not run."""
    types = np.full(len(is_fixation), UNLABELED, np.uint8)
    if is_fixation.any():
        types[:] = np.where(is_fixation, GazeType.FIXATION, GazeType.SACCADE)
    types[is_blink] = GazeType.BLINK
    types[is_unworn] = GazeType.UNTRACKED
    return types


def find_neon_export(directory: RecordingDirectory) -> list[RecordingFiles]:
    """Find a Neon Player export, or a Pupil Cloud export of Neon or Invisible."""
    times_files = directory.match_files(*_EXPORT_TIMES_NAMES)
    gaze_logs = directory.match_files("gaze.csv")
    gaze_logs += filter(_has_neon_columns, directory.match_files("gaze_positions.csv"))
    if not gaze_logs or not times_files:
        return []
    logs = (
        gaze_logs[0],
        times_files[0],
        *directory.match_files("scene_camera.json"),
    )
    # Neon Player's world.mp4 may have the gaze overlay, so it is used only as the sole video.
    video = directory.require_video("scene.mp4", "neon scene camera v1 ps1.mp4")
    return [
        RecordingFiles(
            directory, _read_neon_export, video, logs, has_frame_times=True, has_gray_padding=True
        )
    ]


def _read_exported_neon_samples(log: Path, start_ns: float, size: tuple[int, int]) -> GazeSamples:
    table = read_table(log, [_TIME_COLUMN, *_GAZE_COLUMNS], ["fixation id", "blink id", "worn"])

    def get_optional_column(name: str) -> np.ndarray:
        return table.get_strings(name) if name in table else np.full(len(table.rows), "")

    types = _events_to_types(
        is_fixation=get_optional_column("fixation id") != "",
        is_blink=get_optional_column("blink id") != "",
        is_unworn=np.isin(get_optional_column("worn"), ["0", "0.0", "0,0", "false"]),
    )
    return GazeSamples(
        (table.get_numbers(_TIME_COLUMN, required=True) - start_ns) / 1e9,
        mask_placeholders(table.get_points(*_GAZE_COLUMNS)) / size,
        types,
    )


def _read_neon_export(
    video: Path, log: Path, times_file: Path, calibration_file: Path | None = None
) -> TrackerData:
    frame_times_ns = read_frame_times(times_file, _TIME_COLUMN, video)
    size = _infer_camera_size(video)
    return TrackerData(
        _read_exported_neon_samples(log, frame_times_ns[0], size),
        (frame_times_ns - frame_times_ns[0]) / 1e9,
        _read_cloud_camera(calibration_file, size) if calibration_file else NOMINAL_CAMERAS[size],
    )


def _infer_camera_size(video: Path) -> tuple[int, int]:
    """Return the resolution that the gaze refers to. The video may have been rescaled."""
    width, height = probe_video(video).size
    for size in NOMINAL_CAMERAS:
        if abs(width * size[1] / size[0] - height) <= 1.5:
            return size
    raise GlcError(
        f"{video} is {width} x {height}, which has the aspect ratio of neither Neon (1600 x 1200) "
        "nor Invisible (1088 x 1080), so the gaze cannot be mapped onto it. Use the video as it "
        "was exported."
    )


def _read_cloud_camera(path: Path, size: tuple[int, int]) -> Camera:
    with report_parse_errors(path, "a Pupil Cloud calibration file"):
        values = json.loads(read_calibration_file(path))
        distortion = values.get("distortion_coefficients") or values["dist_coefs"]
        return Camera.from_opencv(values["camera_matrix"], distortion, size)
