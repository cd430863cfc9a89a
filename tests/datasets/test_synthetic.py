import numpy as np
import pytest

import glc
from glc.datasets.synthetic import COLORS, SIZE, write_action_dataset
from tests.helpers.actions import make_action_config


@pytest.fixture(scope="module")
def action_root(tmp_path_factory):
    """Each split has 15 training and 5 test recordings, of one clip each."""
    root = tmp_path_factory.mktemp("actions")
    write_action_dataset(root, recordings=20, clips=1)
    return root


def test_action_label_is_the_color_at_the_gaze(action_root):
    cfg = make_action_config(action_root, "unused", "TASK", "gaze", "TEST.NUM_ENSEMBLE_VIEWS", 1)
    dataset = glc.build_dataset(cfg, "train")
    visible_clips = [clip for clip in dataset.clips if np.abs(clip.gaze.xy[-1] - 0.5).max() < 0.48]
    assert len(visible_clips) > 10
    for clip in visible_clips:
        x, y = (clip.gaze.xy[-1] * SIZE).astype(int)
        pixel = dataset.source.read(clip, [len(clip) - 1])[0][y, x]
        assert np.abs(pixel - np.array(COLORS)).sum(1).argmin() == clip.action // 2


def test_action_splits_have_disjoint_test_clips(action_root):
    previous_test_names = set()
    for split in (1, 2, 3):
        cfg = make_action_config(action_root, "unused", "DATA.SPLIT_FILE", f"egtea_split{split}")
        train_names = {clip.name for clip in glc.build_dataset(cfg, "train").clips}
        test_names = {clip.name for clip in glc.build_dataset(cfg, "test").clips}
        assert (len(train_names), len(test_names)) == (15, 5)
        assert test_names.isdisjoint(train_names | previous_test_names)
        previous_test_names |= test_names
