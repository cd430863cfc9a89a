"""Identifying the participant of each recording."""

import json
import unicodedata

import pytest

import glc
from glc.errors import GlcError
from tests.datasets.readers.common import read_split
from tests.helpers.recordings import write_neon_export


def read_participants(root):
    return [recording.participant for recording in glc.read_recordings(root)]


def write_cloud_exports(root, wearer_ids):
    for name, wearer_id in wearer_ids.items():
        write_neon_export(root / name, frame_count=5)
        (root / name / "info.json").write_text(json.dumps({"wearer_id": wearer_id}))


@pytest.mark.parametrize(
    "names",
    [
        ("day1/P1", "day2/P1"),
        ("kitchen/sub-01/a", "office/Sub1/b"),
        ("P1_kitchen", "P1_office"),
        ("Session 1/ann", "Session 2/Ann"),
        ("2024-05-01/ann", "2024-05-02/ann"),
        ("ann_day1", "ann_day2"),
        ("task1/ann", "task2/ann"),
        ("kitchen/ID01", "office/ID01"),
    ],
)
def test_participants_that_paths_suggest_are_one_person_must_be_declared(make_study, names):
    root = make_study(*names)
    for name in names:
        with pytest.raises(GlcError, match=r"one person.*recording\.yaml"):
            read_split(root, "test", "DATA.FOLDS", 2)
        (root / name / "recording.yaml").write_text("participant: A")
    assert read_participants(root) == ["A", "A"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (("P1/kitchen", "P2/kitchen"), ["P1", "P2"]),
        (("P1/day1", "P11/day1"), ["P1", "P11"]),
        (("ann/s1", "bob/s1"), ["ann", "bob"]),
        (("2024_05_01/000", "2024_05_02/000"), ["2024_05_01", "2024_05_02"]),
        (("train/P1", "test/P1"), ["P1", "P1"]),
        (("train/P1_kitchen", "test/P1_office"), ["P1", "P1"]),
        (("train/day1/P01", "train/day1/P2", "test/day2/p1"), ["p1", "p1", "P2"]),
        (("ann/1080p60", "bob/1080p60"), ["ann", "bob"]),
        (("p3qqfab", "p3xyzab"), ["p3qqfab", "p3xyzab"]),
    ],
)
def test_participants_of_ordinary_studies_are_their_directories(make_study, names, expected):
    assert read_participants(make_study(*names)) == expected


def test_participants_follow_the_paths_if_a_split_file_lists_recordings(make_study, tmp_path):
    root = make_study("P1_kitchen", "P1_office")
    (tmp_path / "split.yaml").write_text("{train: [P1_kitchen], test: [P1_office]}")
    split = read_split(root, "test", "DATA.SPLIT_FILE", tmp_path / "split.yaml")
    assert [(clip.recording, clip.participant) for clip in split.clips] == [("P1_office", "P1")]


def test_participants_ignore_unicode_normalization(make_study):
    root = make_study("José/a", unicodedata.normalize("NFD", "José/b"))
    assert read_participants(root) == ["José", "José"]


@pytest.mark.parametrize(
    ("wearer_ids", "expected"),
    [
        ({"a": "x", "b": "y", "c": "x"}, ["a", "b", "a"]),
        ({"day1/P1": "x", "day2/P1": "x"}, ["day1", "day1"]),
        ({"download/a": "x", "download/b": "y"}, ["x", "y"]),
        ({"one/a": "x", "one/b": "y", "two/c": "y", "two/d": "x"}, ["x", "y", "y", "x"]),
        ({"P1/a": "x", "P1/b": "y", "P2/a": "z"}, ["P1", "P1", "P2"]),
    ],
)
def test_participants_follow_the_wearer_id(tmp_path, wearer_ids, expected):
    write_cloud_exports(tmp_path, wearer_ids)
    assert read_participants(tmp_path) == expected


def test_participants_in_recording_yaml_override_the_wearer_id(tmp_path):
    write_cloud_exports(tmp_path, {"a": "x", "b": "x", "c": "x"})
    (tmp_path / "b/recording.yaml").write_text("participant: Ann")
    assert read_participants(tmp_path) == ["Ann", "Ann", "Ann"]
    (tmp_path / "c/recording.yaml").write_text("participant: Bob")
    assert read_participants(tmp_path) == ["a", "Ann", "Bob"]
