from functools import cache

import pytest

import glc
from glc.datasets.synthetic import write_action_dataset, write_dataset
from tests.baselines.common import make_config

ONE_EPOCH_PER_STAGE = [
    "MODEL.ARGS.saliency_epochs", 1, "MODEL.ARGS.transition_epochs", 1, "SOLVER.MAX_EPOCH", 3,
    "TRAIN.KEEP_CHECKPOINTS", 3,
]  # fmt: skip


@pytest.fixture(scope="session")
def baseline_data(tmp_path_factory):
    """Recordings with hand masks, and clips with action labels under `actions`."""
    root = tmp_path_factory.mktemp("baselines")
    write_dataset(root, train=6, test=2, seconds=2, mask_stride=8)
    write_action_dataset(root / "actions", recordings=4, clips=2)
    return root


@pytest.fixture(scope="session")
def train_baseline(baseline_data):
    """A function that trains a method once, and returns its config and the path of its weights."""
    overrides = {
        "egogaze": ["MODEL.ARGS.masks", str(baseline_data / "masks")],
        "attention_transition": ONE_EPOCH_PER_STAGE,
        "gaze_mle": ["DATA.PATH_PREFIX", baseline_data / "actions"],
        "joint_learning": ["DATA.PATH_PREFIX", baseline_data / "actions"],
    }

    @cache
    def train(name):
        paths = ["DATA.PATH_PREFIX", baseline_data, "OUTPUT_DIR", baseline_data / name]
        cfg = make_config(name, *paths, *overrides.get(name, []))
        return cfg, glc.train(cfg)

    return train
