"""Small gaze models with known outputs, and inputs for them."""

from fractions import Fraction
from pathlib import Path

import numpy as np
import torch
from torch import nn

import glc
from glc.models.interface import log_softmax_per_frame, to_unit_range
from glc.provenance import Calibration, Provenance
from glc.video import Mp4Writer
from glc.weights.tensor_file import hash_tensors
from tests.helpers.common import make_tiny_config

TINY_LIVE_OVERRIDES = [
    "BACKBONE.NAME", "test_vit", "BACKBONE.ARGS", "{patch_size: 4, depth: 1}",
    "TRAIN.CHECKPOINT_FILE_PATH", "scratch", "LIVE.WIDTH", 32, "LIVE.HEADS", 2,
    "DATA.TRAIN_CROP_SIZE", 32, "DATA.TEST_CROP_SIZE", 32, "DATA.TRAIN_JITTER_SCALES", [32, 40],
    "DATA.NUM_FRAMES", 4, "SOLVER.MAX_EPOCH", 2, "NUM_GPUS", 0, "DATA_LOADER.NUM_WORKERS", 0,
]  # fmt: skip
FRAMES_BEFORE_GAP = 40


class BrightSpotModel(glc.GazeModel):
    """Predicts a Gaussian at each frame's bright spot, and records its inputs (T, H, W, 3)."""

    def __init__(self, *overrides, cell_size=4):
        super().__init__()
        size_overrides = ["DATA.TRAIN_JITTER_SCALES", "[64,64]", "DATA.TEST_CROP_SIZE", 64]
        self.cfg = make_tiny_config("", "unused", *size_overrides, *overrides)
        self.cell_size = cell_size
        self.input_windows = []
        self.eval()

    def forward(self, video):
        self.input_windows += list(video.movedim(1, -1).numpy())
        brightness = (video[:, 0] / 255) ** 4 + 1e-12
        pixels = torch.arange(64) + 0.5
        cells = torch.arange(0, 64, self.cell_size)
        x = brightness.sum(2) @ pixels / brightness.sum((2, 3))
        y = brightness.sum(3) @ pixels / brightness.sum((2, 3))
        distance = (cells - x[..., None, None]) ** 2 + (cells[:, None] - y[..., None, None]) ** 2
        return log_softmax_per_frame(-distance / (2 * 4**2))


class FadingAverageModel(glc.GazeModel):
    """A causal model with a frame encoder, which counts the frames that it encodes.

    Each heatmap is a weighted sum over the frames so far, with more weight on the newer ones.
    """

    causal = True

    def __init__(self, *overrides):
        super().__init__()
        torch.manual_seed(0)
        self.cfg = make_tiny_config("", "unused", "DATA.SAMPLING_RATE", 4, *overrides)
        self.patch_embed = nn.Conv2d(3, 8, 4, 4)
        self.hidden = nn.Linear(8, 8)
        self.classifier = nn.Linear(8, 1)
        self.encoded_count = 0
        self.eval()

    def encode_frames(self, frames):
        if not torch.compiler.is_compiling():
            self.encoded_count += len(frames)
        return self.hidden(self.patch_embed(to_unit_range(frames)).movedim(1, -1)).tanh()

    def from_encoded(self, encoded):
        weights = torch.arange(1.0, encoded.shape[1] + 1)[:, None, None, None]
        return log_softmax_per_frame(self.classifier((weights * encoded).cumsum(1))[..., 0])

    def forward(self, video):
        encoded = self.encode_frames(video.transpose(1, 2).flatten(0, 1))
        return self.from_encoded(encoded.unflatten(0, (len(video), -1)))


def make_live_config(data="", out="unused", *overrides):
    path_overrides = ["DATA.PATH_PREFIX", data, "OUTPUT_DIR", out]
    return glc.load_config(
        "recordings/live.yaml", [*TINY_LIVE_OVERRIDES, *path_overrides, *overrides]
    )


def build_randomized_live_model(*overrides):
    """Return a tiny GLC Live with a random head, so that every layer affects its output."""
    torch.manual_seed(0)
    model = glc.build_model(make_live_config("", "unused", *overrides)).eval()
    for parameter in model.head.parameters():
        parameter.data.normal_(0, 0.3)
    return model


def build_center_prior():
    """Return a built-in model that is instant to run."""
    return glc.build_model(make_tiny_config("", "unused", "MODEL.MODEL_NAME", "center_prior"))


def make_noise_frames(count, seed=0):
    return np.random.default_rng(seed).integers(256, size=(count, 32, 32, 3), dtype=np.uint8)


def make_indexed_frames(count):
    """Return frames (count, 8, 8, 3) whose pixels all equal the frame's index."""
    return np.arange(count, dtype=np.uint8)[:, None, None, None] * np.ones((8, 8, 3), np.uint8)


def make_moving_spot_frames(times, size=(160, 96)):
    """Return frames with a bright spot inside the center crop, and its positions in pixels."""
    positions = np.array(size) / 2 + 28 * np.stack([np.sin(times), np.cos(1.3 * times)], 1)
    y, x = np.mgrid[: size[1], : size[0]] + 0.5
    gray = [255 * np.exp(-((x - a) ** 2 + (y - b) ** 2) / 72) for a, b in positions]
    return np.uint8(gray)[..., None].repeat(3, 3), positions


def make_frames_with_gap():
    """Return 80 frames at 24 fps with a gap of 3 minutes in the middle, and their times.

    The blue channel is saturated after the gap.
    """
    indices = np.arange(FRAMES_BEFORE_GAP)
    times = np.concatenate([indices, 24 * 180 + indices]) / 24
    frames, _ = make_moving_spot_frames(times)
    frames[FRAMES_BEFORE_GAP:, ..., 2] = 255
    return frames, times


def is_after_gap(model):
    """Return whether each frame of each input window (windows, T) came after the gap."""
    return np.array(model.input_windows)[:, :, 0, 0, 2] > 128


def add_calibration(model, factor=2.0):
    """Give `model` a calibration with held-out errors of 7.5 and 9.25 degrees, and return it."""
    calibration = Calibration(factor, "participant", 4, 1000, 7.5, 9.25, "degrees")
    checksum = hash_tensors(model.state_dict())
    model.provenance = Provenance(calibration=calibration, tensors_checksum=checksum)
    return model


def write_spot_video(path, frame_count=12, times_ms=None, size=(160, 96)):
    """Write a video of a moving spot, and return the spot's positions in pixels."""
    times_ms = np.arange(frame_count) * 40 if times_ms is None else np.array(times_ms)
    frames, positions = make_moving_spot_frames(times_ms / 1000, size)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Mp4Writer(Path(path), size, 25, Fraction(1, 1000), crf="8") as writer:
        for frame, time_ms in zip(frames, times_ms.tolist(), strict=True):
            writer.write(frame, time_ms)
    return positions


def compute_heatmaps(model, frames, **options):
    """Return the heatmaps of `glc.predict`, at 24 fps."""
    return glc.predict(model, frames, fps=24, heatmaps=True, **options).heatmaps


def compute_stream_heatmaps(model, frames, **options):
    """Return the heatmaps of a `glc.GazeStream`, at 24 fps."""
    stream = glc.GazeStream(model, fps=24, **options)
    return np.array([stream(frame).heatmap for frame in frames])


def compute_distance(actual, expected):
    """Return the largest total variation distance between corresponding heatmaps."""
    return np.abs(actual - expected).sum((-2, -1)).max() / 2
