"""Finding a study's recordings, and assigning their names, participants and splits."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import glc
from glc.datasets.readers.study import find_recordings, read_tracker_times
from glc.datasets.splits import split_validation
from glc.errors import GlcError
from tests.datasets.readers.common import load_clips, read_split, run_check
from tests.helpers.common import make_tiny_config
from tests.helpers.recordings import write_generic, write_pupil_export, write_video

SPLITS = ("train", "val", "test")
RECORDING_NAMES = [f"P{index}/{task}" for index in range(5) for task in ("cook", "day 2/walk")]


def read_recording_names(root, split, *overrides):
    return {clip.recording for clip in read_split(root, split, *overrides).clips}


def deny_access(monkeypatch, owner, function_name, is_denied):
    """Simulate PermissionError, because file modes do not apply if the tests run as root."""
    original = getattr(owner, function_name)

    def call_unless_denied(path, *args, **kwargs):
        if not isinstance(path, int) and is_denied(Path(path)):  # an int is a file descriptor
            raise PermissionError(13, "Permission denied", str(path))
        return original(path, *args, **kwargs)

    monkeypatch.setattr(owner, function_name, call_unless_denied)


def test_study_derives_unique_names_and_participants_from_paths(make_study):
    root = make_study(
        "Train/P1/cook", "Train/solo", "test/solo", "test/p1/walk", "test/x", "__old/y"
    )
    (root / "test/x/recording.yaml").write_text("participant: 007")
    assert {recording.name: recording.participant for recording in glc.read_recordings(root)} == {
        "P1/cook": "P1",
        "Train/solo": "solo",
        "test/solo": "solo",
        "p1/walk": "P1",
        "x": "007",
    }
    assert "solo_t0" in [clip.name for clip in read_split(root, "test").clips]
    train, test = (read_split(root, split, "DATA.FOLDS", 2) for split in ("train", "test"))
    assert len({clip.name for clip in train.clips + test.clips}) == 5


def test_find_recordings_reports_directories_without_gaze(make_study):
    root = make_study("P1/cook")
    write_video(root / "P1/interview.mp4")
    write_video(root / "P2/scene.mp4")
    (root / "P2/eyes.xlsx").touch()
    (root / "P3").mkdir()
    (valid, invalid), warnings = find_recordings(root)
    assert (valid.name, valid.error) == ("P1/cook", "")
    assert "P2 contains eyes.xlsx, scene.mp4" in invalid.error
    assert "recording.yaml" in invalid.error
    assert [warning[:3] for warning in warnings] == ["P1:", "P3:"]
    with pytest.raises(GlcError, match="contains nothing, but no recording"):
        glc.read_recordings(root / "P3")


def test_study_follows_symlinks_and_reports_dangling_ones(study_root, tmp_path):
    write_generic(tmp_path / "disk/P02/kitchen")
    write_generic(study_root / "test/a")
    (study_root / "test/P02").symlink_to(tmp_path / "disk/P02")
    (study_root / "test/a/loop").symlink_to(study_root / "test")
    assert [clip.name for clip in load_clips(study_root)] == ["P02/kitchen_t0", "a_t0"]
    shutil.rmtree(tmp_path / "disk")
    with pytest.raises(GlcError, match=r"P02 is a .*link"):
        load_clips(study_root)


def test_study_reports_every_unreadable_log_and_directory(study_root, monkeypatch):
    for name in ("first", "second", "unlistable"):
        write_generic(study_root / "test" / name)
    deny_access(monkeypatch, Path, "open", lambda path: path.match("test/*/gaze.csv"))
    for function_name in ("listdir", "scandir"):
        deny_access(monkeypatch, os, function_name, lambda path: path.name == "unlistable")
    with pytest.raises(
        SystemExit, match=r"(?s)first/gaze.csv.*denied.*second/gaze.csv.*unlistable"
    ):
        run_check(study_root)


def test_study_escapes_a_directory_name_that_is_not_utf8(study_root, capsys):
    write_generic(study_root / "test" / os.fsdecode(b"caf\xe9"))
    split = read_split(study_root, "test")
    assert split.names_checksum
    assert split.labels_checksum
    assert [clip.name for clip in split.clips] == ["caf\\xe9_t0"]
    run_check(study_root)
    assert "No errors" in capsys.readouterr().out


def test_study_ignores_an_overlay_video(study_root):
    write_generic(study_root / "test/a")
    write_video(study_root / "test/a/video.overlay.mp4")
    assert load_clips(study_root)[0].video.name == "video.mp4"


@pytest.mark.parametrize("name", ["Val", "validation"])
def test_directory_split_accepts_aliases_of_val(study_root, name):
    write_generic(study_root / name / "a")
    assert [clip.name for clip in load_clips(study_root, split="val")] == ["a_t0"]


def test_directory_split_rejects_a_test_directory_among_participants(make_study):
    root = make_study("P1", "P2", "test/a", "test/b")
    with pytest.raises(GlcError, match=r"no directory 'train'.*rename test/"):
        read_split(root, "test", "DATA.FOLDS", 2)
    assert len(read_recording_names(root / "test", "test", "DATA.FOLDS", 2)) == 1


def test_seed_split_keeps_participants_disjoint(make_study):
    root = make_study(*RECORDING_NAMES)
    tested_names = set()
    for seed in range(6):
        train, val, test = (read_recording_names(root, split, "RNG_SEED", seed) for split in SPLITS)
        assert train | test == set(RECORDING_NAMES)
        assert not val
        assert len(test) == 2
        assert not {name[:2] for name in train} & {name[:2] for name in test}
        tested_names |= test
    assert len(tested_names) > 2
    (warning,) = read_split(root, "test", "RNG_SEED", 5).warnings
    assert f"1 of 5: {min(test)[:2]}." in warning


def test_seed_split_uses_a_single_participant_only_for_testing(make_study):
    root = make_study("P1/a", "P1/b")
    assert read_recording_names(root, "test") == {"P1/a", "P1/b"}
    with pytest.raises(GlcError, match="only one participant"):
        read_split(root, "train")
    assert len(read_recording_names(root, "train", "DATA.FOLDS", 2)) == 1


def test_split_file_lists_participants_or_recordings(make_study, tmp_path):
    root = make_study(*RECORDING_NAMES, "010/a")
    path = tmp_path / "split.yaml"
    path.write_text("Train: [p0, 010]\nvalidation: P1/day 2\ntest:\n  - P1/cook\n")
    assert [read_recording_names(root, split, "DATA.SPLIT_FILE", path) for split in SPLITS] == [
        {"P0/cook", "P0/day 2/walk", "010/a"},
        {"P1/day 2/walk"},
        {"P1/cook"},
    ]
    assert "P2/cook" in read_split(root, "train", "DATA.SPLIT_FILE", path).warnings[0]
    for text, message in [("train: [P1]\ntest: [P1/cook]", "in both"), ("test: [P9]", "'P9'")]:
        path.write_text(text)
        with pytest.raises(GlcError, match=message):
            read_split(root, "test", "DATA.SPLIT_FILE", path)


def test_folds_test_each_recording_once(make_study):
    root = make_study(*RECORDING_NAMES)
    tested_names = []
    for fold in range(3):
        overrides = ["DATA.FOLDS", 3, "DATA.FOLD", fold]
        train, val, test = (read_recording_names(root, split, *overrides) for split in SPLITS)
        assert train == set(RECORDING_NAMES) - test
        assert not val
        tested_names += test
    assert sorted(tested_names) == RECORDING_NAMES


def test_validation_by_recording_holds_out_a_fixed_subset(make_study):
    root = make_study("train/a", "train/b", "train/c", "test/a")
    pts = np.r_[0:200, 400:603]
    write_generic(root / "train/paused", times=pts / 30, pts=pts)
    (root / "train/recording.yaml").write_text("participant: one")
    cfg = make_tiny_config(root, "unused", "DATA.VAL_FRACTION", 0.5, "DATA.VAL_BY", "recording")
    _, validation = split_validation(cfg, read_split(root, "train"))
    assert [clip.name for clip in validation.clips] == ["a_t0", "c_t0"]


def test_read_tracker_times_searches_a_large_directory_once(tmp_path, monkeypatch):
    times = 100 + np.r_[0:5, 20:25] / 30
    write_pupil_export(tmp_path, times, times)
    for index in range(600):
        (tmp_path / f"{index}.mp4").touch()
    np.testing.assert_allclose(read_tracker_times(tmp_path / "world.mp4"), times)
    monkeypatch.delattr("glc.datasets.readers.study.find_tracker_files")
    assert read_tracker_times(tmp_path / "0.mp4") is None


def test_read_tracker_times_rejects_times_that_do_not_match_the_video(tmp_path):
    write_pupil_export(tmp_path, np.arange(10) / 30, np.arange(10) / 30)
    with pytest.raises(GlcError, match=r"frame times for .* 10 timestamps"):
        read_tracker_times(write_video(tmp_path / "world.mp4", 12))


def test_split_seed_fixes_the_test_participants_for_every_seed(make_study):
    root = make_study(*RECORDING_NAMES)
    for split_seed in range(3):
        expected = read_recording_names(root, "test", "RNG_SEED", split_seed)
        for seed in range(3):
            overrides = ["RNG_SEED", seed, "DATA.SPLIT_SEED", split_seed]
            assert read_recording_names(root, "test", *overrides) == expected
