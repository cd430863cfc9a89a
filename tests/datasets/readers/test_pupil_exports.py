"""Exports of Pupil Player and Neon Player, alone and inside a native recording."""

import numpy as np
import pytest

import glc
from glc.errors import GlcError
from glc.structures import GazeType
from glc.video import Mp4Writer
from tests.datasets.readers.common import read_single_recording
from tests.datasets.readers.test_trackers import IS_LOST, TIMES, X, write_neon, write_pupil_core
from tests.helpers.recordings import NEON_START_NS, write_neon_export, write_table


def write_core_gaze(path, offset, rows=slice(None)):
    columns = {
        "gaze_timestamp": 500 + TIMES[rows],
        "confidence": 1.0 - IS_LOST[rows],
        "norm_pos_x": X[rows] + offset,
        "norm_pos_y": 0.25,
    }
    write_table(path, columns)


def write_neon_gaze(path, offset, rows=slice(None)):
    columns = {
        "timestamp [ns]": NEON_START_NS + 10**10 + (TIMES[rows] * 1e9).astype(int),
        "gaze x [px]": (X[rows] + offset) * 1600,
        "gaze y [px]": 900,
    }
    write_table(path, columns)


NATIVE_FORMATS = [
    (write_pupil_core, write_core_gaze, "exports/00{}/gaze_positions.csv"),
    (write_neon, write_neon_gaze, "neon_player/exports/00{}/gaze_positions.csv"),
    (write_neon, write_neon_gaze, "2025-05-07_10-00-0{}_export/gaze.csv"),
]


@pytest.mark.parametrize(("write_native", "write_gaze", "log_name"), NATIVE_FORMATS)
def test_corrected_export_replaces_native_gaze(tmp_path, write_native, write_gaze, log_name):
    write_native(tmp_path)
    write_gaze(tmp_path / log_name.format(0), 0.1)
    write_gaze(tmp_path / log_name.format(1), 0.1, slice(5, 15))
    gaze = read_single_recording(tmp_path).gaze
    np.testing.assert_allclose(gaze.xy[10:, 0], X[10:] + 0.1, atol=1e-6)

    write_gaze(tmp_path / log_name.format(1), 0.2, slice(5, 15))
    with pytest.raises(GlcError, match="exports of one recording with different gaze"):
        glc.read_recordings(tmp_path)


@pytest.mark.parametrize(("write_native", "write_gaze", "log_name"), NATIVE_FORMATS)
def test_trimmed_export_is_used_only_if_corrected(tmp_path, write_native, write_gaze, log_name):
    write_native(tmp_path)
    write_gaze(tmp_path / log_name.format(0), 0.0, slice(15))
    assert read_single_recording(tmp_path).gaze.xy[29, 0] == pytest.approx(X[29])
    write_gaze(tmp_path / log_name.format(0), 0.1, slice(15))
    assert read_single_recording(tmp_path).gaze.type[29] == GazeType.UNTRACKED


def test_corrected_neon_export_keeps_the_native_worn_state(tmp_path):
    write_neon(tmp_path)
    write_neon_gaze(tmp_path / "exports/000/gaze.csv", 0.1)
    gaze = read_single_recording(tmp_path).gaze
    assert gaze.xy[0, 0] == pytest.approx(0.35)
    assert gaze.type[7] == GazeType.UNTRACKED


def test_post_hoc_calibration_uses_the_native_video(tmp_path):
    write_pupil_core(tmp_path).write_bytes(b"")
    write_core_gaze(tmp_path / "exports/000/gaze_positions.csv", 0.1)
    recording = read_single_recording(tmp_path)
    assert recording.video == tmp_path / "world.mp4"
    assert recording.gaze.xy[0] == pytest.approx([0.35, 0.75])


def test_neon_player_5_export_is_read(tmp_path):
    write_neon_export(tmp_path, "world")
    (tmp_path / "gaze.csv").rename(tmp_path / "gaze_positions.csv")
    np.save(tmp_path / "world_timestamps.npy", TIMES)
    assert (read_single_recording(tmp_path).gaze.xy == 0.75).all()


def test_neon_player_padding_is_untracked(tmp_path):
    write_neon_export(tmp_path, "scene", "scene")
    rng = np.random.default_rng(0)
    with Mp4Writer(tmp_path / "scene.mp4", (64, 48), 30) as writer:
        for _ in range(10):
            writer.write(np.full((48, 64, 3), (160, 160, 164), np.uint8))
        for _ in range(20):
            writer.write(rng.integers(0, 256, (48, 64, 3), np.uint8))
    expected = [GazeType.UNTRACKED] * 10 + [GazeType.FIXATION] * 20
    assert read_single_recording(tmp_path).gaze.type.tolist() == expected
