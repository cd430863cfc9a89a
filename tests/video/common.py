"""Frame times and a helper that the video tests share."""

import numpy as np

from tests.helpers.videos import read_frame_index

CONSTANT_RATE_MS = np.arange(130) * 40
VARIABLE_RATE_MS = 1500 + np.cumsum(np.random.default_rng(0).choice([20, 40, 120], 130))


def read_frame_indices(frames):
    return [read_frame_index(frame) for frame in frames]
