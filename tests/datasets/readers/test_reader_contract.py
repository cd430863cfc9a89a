"""What every reader can rely on: label lag, validation, caching, folds and the camera model."""

import json
from dataclasses import asdict

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import glc
from glc.datasets.build import DatasetIndex
from glc.datasets.clips import Camera, Clip, Gaze, Split
from glc.datasets.splits import assign_folds, split_validation
from glc.errors import GlcError
from glc.structures import GazeType
from tests.datasets.readers.common import load_clips, read_split
from tests.helpers.common import make_tiny_config
from tests.helpers.recordings import write_video


def test_label_lag_applies_to_plugin_clips(tmp_path):
    video = write_video(tmp_path / "video.mp4", 4)

    @glc.register_dataset("lagged_ramp")
    def read_ramp(cfg, split):
        xy = np.float32([[0.125], [0.25], [0.5], [0.75]]).repeat(2, 1)
        gaze = glc.Gaze(xy, np.full(4, GazeType.FIXATION, np.uint8))
        yield glc.Clip("a", "a", video, 0, 30, (64, 48), gaze)

    (clip,) = load_clips(tmp_path, "DATA.DATASET", "lagged_ramp", "DATA.LABEL_LAG", 2)
    assert clip.gaze.type.tolist() == [GazeType.UNTRACKED] * 2 + [GazeType.FIXATION] * 2
    assert clip.gaze.xy[2:, 0].tolist() == [0.125, 0.25]


def test_plugin_reader_runs_once_per_split_and_is_validated():
    calls = []

    @glc.register_dataset("counted")
    def read_counted(cfg, split):
        calls.append(split)
        gaze = Gaze(np.float32([[0.5, 0.5]]) * cfg.DATA.NUM_FRAMES, np.ones(1, np.uint8))
        yield Clip(split, split, None, 0, 30, (4, 3), gaze)

    overrides = ["DATA.DATASET", "counted", "DATA.FOLDS", 3]
    index = DatasetIndex()
    for fold in range(3):
        cfg = make_tiny_config("", "unused", *overrides, "DATA.FOLD", fold, "DATA.NUM_FRAMES", 1)
        assert len(index.read_split(cfg, "train").clips) == 2
    assert calls == ["train", "val", "test"]
    with pytest.raises(GlcError, match=r"counted.*outside the image"):
        read_split("", "train", *overrides, "DATA.NUM_FRAMES", 8)


@given(st.lists(st.integers(0, 9), min_size=5, max_size=30), st.integers(2, 5), st.randoms())
def test_folds_and_validation_keep_participants_disjoint(participant_ids, fold_count, rng):
    clips = []
    for index, participant_id in enumerate(participant_ids):
        for part in range(2):
            fields = (f"{index}_{part}", f"r{index}", None, 0, 30, (4, 3), Gaze.untracked(1))
            clips.append(Clip(*fields, participant=f"P{participant_id}"))
    names = [clip.name for clip in clips]
    folds = dict(zip(names, assign_folds(clips, fold_count), strict=True))
    assert set(folds.values()) == set(range(fold_count))
    attribute = "participant" if len(set(participant_ids)) >= fold_count else "recording"
    group_folds = {(getattr(clip, attribute), folds[clip.name]) for clip in clips}
    assert len(group_folds) == len({group for group, _ in group_folds})
    rng.shuffle(clips)
    assert assign_folds(clips, fold_count) == [folds[clip.name] for clip in clips]
    if len(set(participant_ids)) > 1:
        cfg = make_tiny_config("", "unused", "DATA.VAL_FRACTION", 0.3)
        train, validation = split_validation(cfg, Split(clips))
        assert validation.clips
        assert len(train.clips + validation.clips) == len(clips)
        train_participants = {clip.participant for clip in train.clips}
        assert train_participants.isdisjoint(clip.participant for clip in validation.clips)


@pytest.mark.parametrize(
    ("is_fisheye", "distortion"),
    [(False, [-0.376, 0.164, 0, 0, 0.033, 0.082, -0.082, 0.145]), (True, [0.4, -0.5, 0.2, 0.1])],
)
def test_camera_rays_invert_opencv_projection(is_fisheye, distortion):
    matrix = np.array([[50.0, 0, 33], [0, 51, 23], [0, 0, 1]])
    points = np.random.default_rng(0).uniform([-0.7, -0.5, 1], [0.7, 0.5, 1], (1, 50, 3))
    project_points = cv2.fisheye.projectPoints if is_fisheye else cv2.projectPoints
    pixels, _ = project_points(points, np.zeros(3), np.zeros(3), matrix, np.array(distortion))
    camera = Camera.from_opencv(matrix, distortion, (64, 48), is_fisheye)
    assert Camera(**json.loads(json.dumps(asdict(camera)))) == camera
    rays = camera.unproject(pixels.reshape(-1, 2) / (64, 48))
    np.testing.assert_allclose(rays / rays[:, 2:], points[0], atol=1e-5)
