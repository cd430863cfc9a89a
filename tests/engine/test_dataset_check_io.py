"""How `glc check` reads videos and writes its output."""

import os

import pytest

import glc
from glc.cli import main
from glc.fileio import write_text
from tests.helpers.videos import record_pyav_calls, write_panning_video


def run_check(data_directory, output_directory):
    overrides = [
        *("DATA.PATH_PREFIX", str(data_directory)),
        *("OUTPUT_DIR", str(output_directory)),
        *("DATA_LOADER.NUM_WORKERS", "0"),
    ]
    main(["check", "--cfg", "recordings/tiny.yaml", *overrides])


def test_check_accepts_non_utf8_paths(tmp_path):
    directory = tmp_path / os.fsdecode(b"caf\xe9")
    write_text(directory / "note.txt", f"in {directory}")
    assert "caf" in (directory / "note.txt").read_text(encoding="utf-8")
    write_panning_video(directory / "train" / directory.name, seconds=2)
    write_panning_video(directory / "test" / "b", 1, seconds=2)
    run_check(directory, directory / "out")
    assert (directory / "out" / "check_train.png").exists()


@pytest.mark.parametrize("x264_options", [{"g": "25"}, {"g": "100000", "sc_threshold": "0"}])
def test_check_reads_each_video_once(tmp_path, monkeypatch, x264_options):
    write_panning_video(tmp_path / "train" / "a", seconds=60, size=(64, 48), **x264_options)
    write_panning_video(tmp_path / "test" / "b", 1, seconds=2, size=(64, 48))
    cfg = glc.load_config("recordings/tiny.yaml", ["DATA.PATH_PREFIX", tmp_path])
    glc.build_dataset(cfg, "train")  # caches the timeline, so that its scan is not counted
    records = record_pyav_calls(monkeypatch)
    run_check(tmp_path, tmp_path / "out")
    video = str(tmp_path / "train/a/video.mp4")
    assert records["opened"].count(video) == 1
    assert sum(path == video for path, _ in records["packets"]) == 1500


def test_check_rejects_unwritable_output_before_decoding(tmp_path, monkeypatch):
    write_panning_video(tmp_path / "train" / "a", seconds=2)
    (tmp_path / "file").touch()  # unlike permissions, this also blocks root
    records = record_pyav_calls(monkeypatch)
    with pytest.raises(SystemExit, match="file/out") as exit_info:
        run_check(tmp_path, tmp_path / "file" / "out")
    assert "OUTPUT_DIR" in str(exit_info.value)
    assert not records["opened"]
