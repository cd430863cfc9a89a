"""The Ego-Exo4D reader."""

import json

import numpy as np
import pytest

import glc
from glc.datasets.build import DatasetIndex
from glc.errors import GlcError
from glc.structures import GazeType
from tests.helpers.recordings import write_table, write_video

GAZE_COLUMNS = {"frame_num": np.arange(10), "x": [*(352 + 14.08 * np.arange(9)), ""], "y": 1056}
PERSONALIZED_LOG = "takes/b/eye_gaze/personalized_eye_gaze_2d.csv"


@pytest.fixture
def root(tmp_path):
    """A dataset of four takes, of which one is not downloaded and one is in the official test."""
    splits = {"a": "train", "b": "val", "absent": "val", "hidden": "test"}
    takes = [{"take_name": name, "take_uid": name * 2, "participant_uid": 0} for name in splits]
    (tmp_path / "takes.json").write_text(json.dumps(takes))
    (tmp_path / "annotations").mkdir()
    official = {"take_uid_to_split": {name * 2: split for name, split in splits.items()}}
    (tmp_path / "annotations/splits.json").write_text(json.dumps(official))
    for name, subdirectory in [("a", ""), ("b", "downscaled/448"), ("hidden", "")]:
        take = tmp_path / "takes" / name
        video = take / "frame_aligned_videos" / subdirectory / "aria01_214-1.mp4"
        write_video(video, size=(48, 48))
        write_table(take / "eye_gaze/general_eye_gaze_2d.csv", GAZE_COLUMNS | {"y": 704})
    write_table(tmp_path / PERSONALIZED_LOG, GAZE_COLUMNS)
    return tmp_path


def read_split(root, split):
    cfg = glc.load_config("egoexo4d/glc.yaml", ["DATA.PATH_PREFIX", root])
    return DatasetIndex().read_split(cfg, split)


def test_egoexo4d_tests_on_val_takes_and_prefers_personalized_gaze(root):
    (train_clip,) = read_split(root, "train").clips
    (clip,) = read_split(root, "test").clips
    assert (train_clip.name, clip.name, clip.participant) == ("a_t0", "b_t0", "0")
    np.testing.assert_allclose(clip.gaze.xy[[0, 3, 24]], [(0.25, 0.75), (0.26, 0.75), (0.33, 0.75)])
    assert clip.gaze.type.tolist() == [GazeType.FIXATION] * 26 + [GazeType.UNTRACKED] * 4


def test_egoexo4d_skips_takes_that_are_absent_or_have_no_gaze(root):
    assert "1 of the 2" in read_split(root, "test").warnings[0]
    write_table(root / PERSONALIZED_LOG, GAZE_COLUMNS | {"x": ""})
    split = read_split(root, "test")
    assert not split.errors
    assert "2 of the 2" in split.warnings[0]


def test_egoexo4d_rejects_a_corrupt_take_list(root):
    (root / "takes.json").write_text("[1]")
    with pytest.raises(GlcError, match=r"takes\.json is corrupt"):
        read_split(root, "test")


@pytest.mark.parametrize("rate_hz", [5, 10, 9.99, 20, 30, 60])
def test_egoexo4d_takes_the_gaze_rate_from_the_timestamps(root, rate_hz):
    indices = np.arange(round(rate_hz))
    columns = {
        "frame_num": indices,
        "tracking_timestamp_us": np.round(6e9 + 1e6 * indices / rate_hz),
        "x": 1408 * (0.25 + 0.5 * indices / round(rate_hz)),
        "y": 704,
    }
    write_table(root / PERSONALIZED_LOG, columns)
    (clip,) = read_split(root, "test").clips
    np.testing.assert_allclose(clip.gaze.xy[[0, 12, 24], 0], [0.25, 0.45, 0.65], atol=1e-6)


def test_egoexo4d_rejects_another_rate_without_timestamps(root):
    write_table(root / PERSONALIZED_LOG, {"frame_num": np.arange(30), "x": 704, "y": 704})
    (error,) = read_split(root, "test").errors
    assert "tracking_timestamp_us" in error.message


def test_egoexo4d_rejects_a_drawn_marker(root):
    video = root / "takes/a/frame_aligned_videos/aria01_214-1.mp4"
    write_video(video, size=(240, 240), marker_positions=np.full((30, 2), 0.5))
    write_table(
        root / "takes/a/eye_gaze/general_eye_gaze_2d.csv", GAZE_COLUMNS | {"x": 704, "y": 704}
    )
    (error,) = read_split(root, "train").errors
    assert "has a gaze marker" in error.message
    assert error.clip_count == 0
