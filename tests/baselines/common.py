"""Small configs and batches that the tests of the trainable baselines share."""

import torch

import glc
from glc.structures import Batch

TWO_STREAM_METHODS = ["simplegaze", "deep_gaze", "gaze_mle", "joint_learning"]
SMALL_OVERRIDES = [
    "DATA.TRAIN_CROP_SIZE", 32, "DATA.TEST_CROP_SIZE", 32, "DATA.TRAIN_JITTER_SCALES", [32, 40],
    "SOLVER.MAX_EPOCH", 1, "TRAIN.BATCH_SIZE", 6, "DATA_LOADER.NUM_WORKERS", 0, "NUM_GPUS", 0,
]  # fmt: skip


def make_config(name, *overrides):
    return glc.load_config(f"demo/{name}.yaml", [*SMALL_OVERRIDES, *overrides])


def make_batch(gaze, gaze_types):
    """Return a batch of one clip of random 32 x 32 frames, with these labels."""
    gaze_type = torch.tensor([gaze_types], dtype=torch.uint8)
    return Batch(
        frames=torch.randint(256, (1, len(gaze_types), 32, 32, 3), dtype=torch.uint8),
        gaze=torch.tensor([gaze]),
        gaze_type=gaze_type,
        labelled=gaze_type > 0,
        action=torch.tensor([0]),
        clip=torch.tensor([0]),
        weight=torch.ones(1),
    )
