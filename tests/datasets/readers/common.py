"""Shortcuts that the reader tests share."""

import glc
from glc.cli import main
from glc.datasets.build import DatasetIndex
from tests.helpers.common import make_tiny_argv, make_tiny_config


def read_single_recording(directory):
    (recording,) = glc.read_recordings(directory)
    return recording


def read_split(root, split, *overrides):
    """Return a split of the study `root`, including its errors."""
    return DatasetIndex().read_split(make_tiny_config(root, "unused", *overrides), split)


def load_clips(root, *overrides, split="test"):
    """Return the clips of a split as training and testing load them, which raises on errors."""
    return glc.build_dataset(make_tiny_config(root, "unused", *overrides), split).clips


def load_gaze_types(root):
    return [gaze_type for clip in load_clips(root) for gaze_type in clip.gaze.type.tolist()]


def run_check(root, *overrides):
    main(["check", *make_tiny_argv(root, root.parent / "out", *overrides)])
