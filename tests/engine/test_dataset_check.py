"""`glc check`: its errors, its suggested corrections and its output files."""

import json
import re
import shutil

import cv2
import numpy as np
import pytest

import glc
from glc.cli import main
from glc.datasets.readers import study
from glc.datasets.readers.recordings import check_no_marker
from glc.engine.recording_table import format_recording_table
from tests.helpers.recordings import write_generic, write_table
from tests.helpers.videos import write_gaze, write_panning_video


def run_check(root, output_directory, *overrides):
    """Return the contents of check.json, and the error message, which is empty on success."""
    argv = ["check", "--cfg", "recordings/tiny.yaml", "DATA.PATH_PREFIX", root]
    argv += ["OUTPUT_DIR", output_directory, "DATA_LOADER.NUM_WORKERS", 0, *overrides]
    message = ""
    try:
        main(list(map(str, argv)))
    except SystemExit as error:
        message = str(error)
    return json.loads((output_directory / "check.json").read_text()), message


def test_check_prints_lines_that_correct_an_offset_and_a_flipped_origin(tmp_path, capsys):
    root = tmp_path / "study"
    write_panning_video(root / "late", 1, gaze_offset_seconds=1.0)
    (root / "late/recording.yaml").write_text("offset_s: 0.4")
    write_gaze(root / "flipped", write_panning_video(root / "flipped", 2) * (1, 1, -1) + (0, 0, 1))
    write_panning_video(root / "early", 3, gaze_offset_seconds=-0.1)
    write_panning_video(root / "still", 4, motion_scale=0)
    report, message = run_check(root, tmp_path / "out")
    offsets = {name: entry["offset_s"] for name, entry in report["recordings"].items()}
    assert offsets.pop("still") is None
    assert offsets == pytest.approx({"late": -1.4, "flipped": 0, "early": 0.1}, abs=0.021)
    output = capsys.readouterr().out
    assert re.search(r"early: \+0.\d\d s \(sure\); put `offset_s: 0.", output)
    assert "No time offset estimate for still:" in output
    assert len(report["faults"]) == 2

    for line, path in re.findall(r"put `(.*)` in (.*)\.", message):
        (root / path).write_text(line)
    report, message = run_check(root, tmp_path / "out")
    assert not message
    assert abs(report["recordings"]["late"]["offset_s"]) <= 0.02


def test_check_accepts_one_recording_and_keeps_its_aspect_ratio(tmp_path, capsys):
    write_gaze(tmp_path / "a", write_panning_video(tmp_path / "a", seconds=5, size=(240, 60))[:25])
    report, message = run_check(tmp_path / "a", tmp_path / "out")
    assert not message
    assert report["splits"]["all"]["clips"] == 1
    assert re.search(r"a: the gaze log covers 1\d%", capsys.readouterr().out)
    assert cv2.imread(str(tmp_path / "out/check_all.png")).shape[1] == 4 * 4 * 288 + 3 * 2


def test_check_reads_each_recording_once(tmp_path, monkeypatch):
    write_generic(tmp_path / "study/train/a", 20)
    write_generic(tmp_path / "study/test/b", 25)
    names = []
    read_recording = study.read_recording

    def record_name(files):
        names.append(files.name)
        return read_recording(files)

    monkeypatch.setattr(study, "read_recording", record_name)
    assert not run_check(tmp_path / "study", tmp_path / "out")[1]
    assert names == ["a", "b"]


def test_check_reports_read_decode_and_overlap_errors_together(tmp_path):
    for seed, name in enumerate(["train/a", "train/b", "train/c", "train/d"]):
        write_panning_video(tmp_path / name, seed, seconds=5)
    (tmp_path / "test").mkdir()
    (tmp_path / "test/duplicate").symlink_to("../train/a")
    (tmp_path / "train/b/gaze.csv").write_text("when,where\n1,2\n")
    (tmp_path / "train/c/video.mp4").write_bytes(b"")
    check_no_marker(glc.read_recordings(tmp_path / "train/d")[0])
    video = tmp_path / "train/d/video.mp4"
    video.write_bytes(video.read_bytes()[:-1500] + bytes(1500))
    report, message = run_check(tmp_path, tmp_path / "out", "DATA_LOADER.NUM_WORKERS", 2)
    for expected in ["b/gaze.csv", "c/video.mp4", "d/video.mp4", "1 of the 1 clips in 'test'"]:
        assert expected in message
        assert any(expected in error for error in report["faults"])
    assert report["recordings"]["b"] == {"offset_s": None}


def test_check_summarizes_a_valid_dataset_and_counts_errors(recordings, tmp_path, capsys):
    root = shutil.copytree(recordings, tmp_path / "data")
    assert not run_check(root, tmp_path / "out")[1]
    assert "% fixation" in capsys.readouterr().out
    assert (tmp_path / "out/check_test.png").exists()

    (root / "train/synthetic_train_001/gaze.csv").unlink()
    (root / "test/synthetic_test_002/video.mp4").write_bytes(b"")
    video = root / "train/synthetic_train_004/video.mp4"
    video.write_bytes(video.read_bytes()[:-3000] + bytes(3000))
    _, message = run_check(root, tmp_path / "out")
    assert re.search(r"(?s)3 error(?=.*train_001)(?=.*train_004)(?=.*test_002)", message)


def test_check_prints_a_row_for_each_recording(tmp_path, capsys):
    gaze_types = ["fixation"] * 30 + ["saccade"] * 15 + ["blink"] * 15
    columns = {"time_s": np.arange(60) / 30, "x": 0.4, "y": 0.6, "type": gaze_types}
    write_table(write_generic(tmp_path / "study/a", 60) / "gaze.csv", columns)
    report, _ = run_check(tmp_path / "study", tmp_path / "out")
    assert report["recordings"]["a"] == {
        "duration_s": 2,
        "tracked_fraction": 0.75,
        "fixation_fraction": 0.5,
        "offset_s": None,
    }
    assert re.search(r"\na +2.0 s +75.0% +50.0% +-\n", capsys.readouterr().out)


def test_recording_table_prints_only_the_lowest_fixation_fractions():
    rows = {f"r{index:02}": {"fixation_fraction": 1 - index / 100} for index in range(50)}
    _, *lines, note = format_recording_table(rows).splitlines()
    assert [line.split()[0] for line in lines] == list(rows)[30:]
    assert "check.json has all 50" in note
