"""Each tracker format: generated files, corrupt files, and real samples with reference values."""

import gzip
import json

import msgpack
import numpy as np
import pytest

import glc
from glc.datasets.readers import tabular
from glc.datasets.readers.recordings import check_no_marker
from glc.datasets.readers.study import read_gaze_for_video
from glc.datasets.readers.trackers import tobii
from glc.errors import GlcError
from glc.structures import GazeType
from glc.video import stream_frames
from tests.datasets.readers.common import load_clips, load_gaze_types, read_single_recording
from tests.helpers.common import get_shared_path
from tests.helpers.recordings import (
    NEON_START_NS,
    write_neon_export,
    write_pupil_export,
    write_table,
    write_video,
)

UNTRACKED, FIXATION, SACCADE, OTHER, BLINK = GazeType
TIMES = np.arange(30) / 30
X = 0.25 + TIMES / 4
Y = np.full(30, 0.75)
IS_LOST = np.arange(30) == 7
CAMERA_MATRIX = [[50.0, 0, 33], [0, 51, 23], [0, 0, 1]]
DISTORTION = [-0.376, 0.164, 0, 0, 0.033, 0.082, -0.082, 0.145]


def write_json_lines(path, records):
    path.write_bytes(gzip.compress("\n".join(map(json.dumps, records)).encode()))
    return path


# Each of these writes the same gaze in its own format, and returns the gaze log.


def write_tobii_3(directory):
    write_video(directory / "scenevideo.mp4")
    write_video(directory / "eyevideo.mp4")
    records = [
        {"type": "gaze", "timestamp": time, "data": {} if is_lost else {"gaze2d": [x, 0.75]}}
        for time, x, is_lost in zip(TIMES, X, IS_LOST, strict=True)
    ]
    return write_json_lines(directory / "gazedata.gz", records)


def write_tobii_2(directory):
    write_video(directory / "segments/1/fullstream.mp4")
    records = [{"ts": 85_500_000, "s": 0, "vts": 500_000}, {"ts": 85_000_000, "s": 0, "pd": 3}]
    for time, x, is_lost in zip(TIMES, X, IS_LOST, strict=True):
        records.append({"ts": round(85e6 + time * 1e6), "s": int(is_lost), "gp": [x, 0.75]})
    return write_json_lines(directory / "segments/1/livedata.json.gz", records)


def write_pupil_core(directory):
    write_video(directory / "world.mp4", fps=10)  # the video's own timestamps are wrong
    write_video(directory / "eye0.mp4")
    write_video(directory / "exports/000/world.mp4")
    np.save(directory / "world_timestamps.npy", 500 + TIMES)
    camera = {"camera_matrix": CAMERA_MATRIX, "dist_coefs": [DISTORTION], "cam_type": "radial"}
    (directory / "world.intrinsics").write_bytes(msgpack.packb({"version": 1, "(64, 48)": camera}))
    with (directory / "gaze.pldata").open("wb") as file:
        for time, x, is_lost in zip(TIMES, X, IS_LOST, strict=True):
            sample = {"timestamp": 500 + time, "confidence": 1.0 - is_lost, "norm_pos": [x, 0.25]}
            file.write(msgpack.packb(("gaze.3d.01.", msgpack.packb(sample))))
    return directory / "gaze.pldata"


def write_neon(directory, part=1):
    write_video(directory / f"Neon Scene Camera v1 ps{part}.mp4")
    times_ns = NEON_START_NS + part * 10**10 + (TIMES * 1e9).astype("<i8")
    times_ns.tofile(directory / f"Neon Scene Camera v1 ps{part}.time")
    times_ns.tofile(directory / f"gaze ps{part}.time")
    np.stack([X * 1600, Y * 1200], 1).astype("<f4").tofile(directory / f"gaze ps{part}.raw")
    np.where(IS_LOST, 0, 255).astype("u1").tofile(directory / f"worn ps{part}.raw")
    return directory / f"gaze ps{part}.raw"


def write_glasses_tools(directory):
    write_video(directory / "worldCamera.mp4")
    frames = {"frame_idx": np.arange(30), "timestamp": TIMES * 1000}
    write_table(directory / "frameTimestamps.tsv", frames, "\t")
    gaze = {"gaze_pos_vid_x": np.where(IS_LOST, np.nan, X * 64), "gaze_pos_vid_y": 36}
    return write_table(directory / "gazeData.tsv", frames | gaze, "\t")


def write_table_by_time(directory):
    write_video(directory / "scene.mp4")
    (directory / "recording.yaml").write_text(
        "offset_s: -2\ngaze:\n  file: '*.TSV'\n  time: Stamp\n  time_unit: ms\n"
        "  x: Gaze X\n  y: Gaze Y\n  unit: px\n  origin: bottom_left\n"
    )
    columns = {
        "Stamp": 2000 + TIMES * 1000,
        "Gaze X": np.where(IS_LOST, 0, X * 64),
        "Gaze Y": np.where(IS_LOST, 0, 12),
    }
    return write_table(directory / "export.tsv", columns, "\t")


def write_table_by_frame(directory):
    write_video(directory / "scene.mp4")
    (directory / "recording.yaml").write_text("gaze: {file: gaze.csv, frame: n, x: u, y: v}")
    columns = {"n": np.flatnonzero(~IS_LOST), "u": X[~IS_LOST], "v": 0.75}
    return write_table(directory / "gaze.csv", columns)


BINARY_WRITERS = [write_tobii_3, write_tobii_2, write_pupil_core, write_neon]
WRITERS = [*BINARY_WRITERS, write_glasses_tools, write_table_by_time, write_table_by_frame]


@pytest.mark.parametrize("write_recording", WRITERS)
def test_tracker_formats_give_the_same_gaze(tmp_path, write_recording):
    write_recording(tmp_path)
    recording = read_single_recording(tmp_path)
    assert recording.gaze.type.tolist() == np.where(IS_LOST, UNTRACKED, FIXATION).tolist()
    expected_xy = np.stack([X, Y], 1)
    np.testing.assert_allclose(recording.gaze.xy[~IS_LOST], expected_xy[~IS_LOST], atol=1e-6)
    np.testing.assert_allclose(recording.times - recording.times[0], TIMES, atol=1e-6)
    np.testing.assert_allclose(recording.samples.times, recording.times, atol=1e-5)
    assert (read_gaze_for_video(recording.video).xy == recording.gaze.xy).all()
    assert read_gaze_for_video(recording.video.with_name("other.mp4")) is None


@pytest.mark.parametrize("write_recording", WRITERS)
def test_corrupt_file_gives_valid_gaze_or_glc_error(tmp_path, write_recording):
    write_recording(tmp_path)
    rng = np.random.default_rng(0)
    for path in sorted(tmp_path.rglob("*.*")):
        if path.suffix == ".mp4":
            continue
        original = path.read_bytes()
        bit_flipped = np.frombuffer(original, np.uint8).copy()
        bit_flipped[rng.random(len(original)) < 0.02] ^= 64
        truncated = original[: len(original) // 2 + 1]
        for contents in (b"", truncated, rng.bytes(300), bit_flipped.tobytes()):
            path.write_bytes(contents)
            try:
                recording = read_single_recording(tmp_path)
            except GlcError as error:
                assert str(tmp_path) in str(error)
            else:
                assert ((recording.gaze.xy >= 0) & (recording.gaze.xy <= 1)).all()
        path.write_bytes(original)


@pytest.mark.parametrize("write_recording", BINARY_WRITERS)
def test_truncated_binary_log_is_rejected(tmp_path, write_recording):
    log = write_recording(tmp_path)
    if write_recording is write_neon:
        write_neon(tmp_path, part=2)
    log.write_bytes(log.read_bytes()[:-16])
    with pytest.raises(GlcError, match=f"{log.name}.* truncated"):
        glc.read_recordings(tmp_path)


@pytest.mark.parametrize("write_recording", WRITERS)
def test_log_over_the_size_limit_is_rejected(tmp_path, write_recording, monkeypatch):
    log = write_recording(tmp_path)
    monkeypatch.setattr(tabular, "MAX_LOG_BYTES", log.stat().st_size - 1)
    with pytest.raises(GlcError, match=f"{log.name} is larger than the limit"):
        glc.read_recordings(tmp_path)


@pytest.mark.parametrize("name", ["neon", "tobii_g2", "pupil_core"])
def test_real_recording_matches_reference_values(name):
    expected = json.loads(get_shared_path("golden/native.json").read_text())
    recording = read_single_recording(get_shared_path(f"data/native/{name}"))
    check_no_marker(recording)
    assert len(recording.gaze.xy) == expected[name]["frames"]
    for frame, xy in expected[name]["xy"].items():
        assert recording.gaze.xy[int(frame)] == pytest.approx(xy, abs=expected["tolerance"])


# Tobii


def test_tobii_3_accepts_any_name_for_a_single_video(tmp_path):
    write_tobii_3(tmp_path)
    (tmp_path / "eyevideo.mp4").unlink()
    (tmp_path / "scenevideo.mp4").rename(tmp_path / "scene video.MP4")
    gaze = read_single_recording(tmp_path).gaze
    assert gaze.type.tolist() == np.where(IS_LOST, UNTRACKED, FIXATION).tolist()
    assert gaze.xy[0] == pytest.approx([0.25, 0.75])


def test_tobii_log_that_decompresses_over_the_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(tobii, "MAX_LOG_BYTES", write_tobii_2(tmp_path).stat().st_size)
    with pytest.raises(GlcError, match="decompresses to more than the limit"):
        glc.read_recordings(tmp_path)


# Pupil Labs


def test_pupil_core_uses_the_export_if_the_native_log_is_empty(tmp_path):
    write_pupil_core(tmp_path).write_bytes(b"")
    write_pupil_export(tmp_path / "exports/000", TIMES, TIMES)
    assert read_single_recording(tmp_path).gaze.xy[0] == pytest.approx([0.4, 0.7])


def test_pupil_core_low_confidence_samples_are_untracked(study_root):
    times = np.arange(120) / 60
    confidence = np.where((times > 1) & (times < 1.18), 0.0, 1.0)
    write_pupil_export(study_root / "test/a", 1000 + times[::2], 1000 + times, confidence)
    assert load_gaze_types(study_root) == [FIXATION] * 31 + [UNTRACKED] * 5 + [FIXATION] * 24


def test_pupil_player_gaze_matches_the_drawn_dot():
    recording = read_single_recording(get_shared_path("data/pupil_player"))
    distances = []
    for frame, xy in zip(stream_frames(recording.video), recording.gaze.xy, strict=True):
        red, green, blue = np.moveaxis(frame.astype(int), 2, 0)
        rows, columns = np.nonzero((red > 190) & (green < 70) & (blue < 140))
        if len(rows):
            dot = (np.median(columns), np.median(rows))
            distances.append(np.linalg.norm(xy * frame.shape[1::-1] - dot))
    assert len(distances) > 40
    assert np.median(distances) < 5


def test_neon_reads_each_part_with_its_blinks(tmp_path):
    directory = tmp_path / "P01"
    for part in (1, 2, 3):
        write_neon(directory, part)
    (directory / "Neon Scene Camera v1 ps3.mp4").unlink()
    blink_ns = NEON_START_NS + 10**10 + np.array([490, 610]) * 10**6
    blink_ns.tofile(directory / "blinks ps1.raw")
    blink_ns[:1].tofile(directory / "blinks ps1.time")
    first, second = glc.read_recordings(tmp_path)
    assert (first.name, second.name, second.participant) == ("P01/ps1", "P01/ps2", "P01")
    assert np.flatnonzero(first.gaze.type == BLINK).tolist() == [15, 16, 17, 18]
    assert BLINK not in second.gaze.type
    assert "ps3" in first.warnings[0]


def test_neon_export_reads_events_and_calibration(tmp_path):
    events = {
        "worn": [1, 1, 1, 0, 255],
        "fixation id": [1, "", "", 2, 3],
        "blink id": ["", "", 1, "", ""],
    }
    write_neon_export(tmp_path, events=events, frame_count=5)
    calibration = {
        "camera_matrix": [[800, 0, 800], [0, 900, 600], [0, 0, 1]],
        "distortion_coefficients": DISTORTION,
    }
    (tmp_path / "scene_camera.json").write_text(json.dumps(calibration))
    recording = read_single_recording(tmp_path)
    assert recording.gaze.type.tolist() == [FIXATION, SACCADE, BLINK, UNTRACKED, FIXATION]
    assert recording.camera.focal == (0.5, 0.75)
    write_video(tmp_path / "video.mp4", 6)
    with pytest.raises(GlcError, match=r"5 timestamps, but .* 6 frames"):
        glc.read_recordings(tmp_path)


def test_neon_export_normalizes_gaze_by_the_camera_resolution(study_root):
    write_neon_export(study_root / "test/a", size=(160, 120))
    assert (load_clips(study_root)[0].gaze.xy == 0.75).all()
    write_neon_export(study_root / "test/a", size=(160, 90))
    with pytest.raises(GlcError, match="160 x 90"):
        load_clips(study_root)


def test_neon_export_prefers_the_scene_video(study_root):
    write_neon_export(study_root / "test/a", "scene", "scene")
    assert load_clips(study_root)[0].video.name == "scene.mp4"
    write_neon_export(study_root / "test/a", "world", "world")
    assert load_clips(study_root)[0].video.name == "scene.mp4"


# Tables that recording.yaml maps


def read_table_of_frames(directory, frames):
    """Write and read 150 frames with gaze only at `frames`. The gaze jumps at frame 60."""
    write_video(directory / "scene.mp4", 150)
    (directory / "recording.yaml").write_text("gaze: {file: log.csv, frame: n, x: u, y: v}")
    columns = {"n": frames, "u": np.where(frames < 60, 0.2, 0.8), "v": 0.7}
    write_table(directory / "log.csv", columns)
    return read_single_recording(directory)


def test_mapped_gaze_csv_keeps_its_types(tmp_path):
    write_video(tmp_path / "video.mp4")
    write_table(tmp_path / "gaze.csv", {"time_s": TIMES, "x": X, "y": 0.25, "type": "saccade"})
    (tmp_path / "recording.yaml").write_text(
        "gaze: {file: gaze.csv, time: time_s, x: x, y: y, origin: bottom_left}"
    )
    gaze = read_single_recording(tmp_path).gaze
    assert (gaze.xy[:, 1] == 0.75).all()
    assert (gaze.type == SACCADE).all()


def test_table_of_frames_may_list_every_third_frame(tmp_path):
    recording = read_table_of_frames(tmp_path, np.setdiff1d(np.arange(0, 150, 3), [90]))
    expected = np.full(150, FIXATION)
    expected[59] = SACCADE
    expected[[89, 90, 91, 149]] = UNTRACKED
    assert recording.gaze.type.tolist() == expected.tolist()
    assert not recording.warnings


def test_table_of_frames_is_checked_for_coverage_and_restarts(tmp_path):
    recording = read_table_of_frames(tmp_path / "short", np.arange(87))
    assert (recording.gaze.type[87:] == UNTRACKED).all()
    assert "covers 60%" in recording.warnings[0]
    with pytest.raises(GlcError, match="clock restarts"):
        read_table_of_frames(tmp_path / "twice", np.tile(np.arange(150), 2))
