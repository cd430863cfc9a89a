"""Selecting splits from a config."""

import shutil

import pytest

import glc
from glc.datasets.clips import SYNTHETIC_MARKER
from tests.helpers.common import make_tiny_config
from tests.helpers.recordings import write_generic


def count_train_and_val_clips(root, fraction, min_clips):
    overrides = ["DATA.VAL_FRACTION", fraction, "DATA.VAL_LEAST_CLIPS", min_clips]
    cfg = make_tiny_config(root, "unused", *overrides)
    return [len(glc.build_dataset(cfg, split)) for split in ("train", "val")]


def test_optional_validation_is_skipped_below_the_minimum_clip_count(recordings):
    assert count_train_and_val_clips(recordings, 0.2, min_clips=10) == [8, 2]
    assert count_train_and_val_clips(recordings, 0.2, min_clips=11) == [10, 0]


def test_optional_validation_never_takes_most_of_the_clips(tmp_path):
    counts = []
    for long_name, short_name in ("ab", "ba"):  # the same name is held out both times
        root = tmp_path / long_name
        write_generic(root / "train" / long_name, 450)
        write_generic(root / "train" / short_name)
        counts.append(count_train_and_val_clips(root, 0.15, min_clips=2))
    assert sorted(counts) == [[3, 1], [4, 0]]


@pytest.mark.parametrize("has_marker", [True, False])
def test_is_synthetic_follows_the_marker_in_every_kind_of_split(recordings, tmp_path, has_marker):
    root = shutil.copytree(recordings, tmp_path / "data")
    if not has_marker:
        (root / SYNTHETIC_MARKER).unlink()  # the recordings' names still contain "synthetic"
    for overrides in (["DATA.VAL_FRACTION", 0.2], ["DATA.FOLDS", 3, "DATA.VAL_FRACTION", 0.2]):
        cfg = make_tiny_config(root, "unused", *overrides)
        for name in ("train", "val", "test"):
            dataset = glc.build_dataset(cfg, name)
            assert dataset.split.is_synthetic == has_marker
            assert dataset.select_clips([0], training=False).split.is_synthetic == has_marker
