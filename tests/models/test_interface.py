"""The output contract of gaze models, in training, scoring and prediction."""

import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import glc
from glc.models.action import ActionModel
from glc.models.interface import check_model_output, log_softmax_per_frame, to_unit_range
from glc.structures import Batch
from tests.helpers.common import make_tiny_config
from tests.helpers.models import compute_heatmaps, make_noise_frames

INVALID_OUTPUTS = {
    "logits": (lambda logits: logits, "not logits"),
    "large logits": (lambda logits: logits + 1000, "not logits"),
    "probabilities": (lambda logits: log_softmax_per_frame(logits).exp(), "not logits"),
    "rows": (lambda logits: logits.log_softmax(-1), "not logits"),
    "channel": (lambda logits: log_softmax_per_frame(logits)[:, None], r"returned shape \("),
    "one frame": (lambda logits: log_softmax_per_frame(logits)[:, :1], r"returned shape \("),
    "tuple": (lambda logits: (log_softmax_per_frame(logits),), "returned tuple"),
}


class NoisyModel(glc.GazeModel):
    def __init__(self, transform=log_softmax_per_frame):
        super().__init__()
        self.conv = nn.Conv3d(3, 1, 1, (1, 4, 4))
        self.norm = nn.BatchNorm3d(1)
        self.transform = transform

    def forward(self, video):
        noise = random.random() + np.random.rand() + torch.rand(())
        return self.transform(self.norm(self.conv(video / 255))[:, 0] + noise)


def make_batch():
    frames = torch.randint(256, (3, 4, 32, 32, 3), dtype=torch.uint8)
    return Batch(frames, torch.rand(3, 4, 2), *[torch.ones(3, 4)] * 2, *[torch.ones(3)] * 3)


@pytest.mark.parametrize("name", INVALID_OUTPUTS)
def test_check_model_output_rejects_invalid_output(name):
    transform, message = INVALID_OUTPUTS[name]
    with pytest.raises(glc.GlcError, match=message):
        check_model_output(NoisyModel(transform), make_batch())


def test_check_model_output_has_no_side_effects():
    model = NoisyModel(lambda logits: log_softmax_per_frame(logits).bfloat16())
    model.conv.eval()
    batch = make_batch()
    states = random.getstate(), np.random.get_state()[1:3], torch.get_rng_state()
    check_model_output(model, batch)
    np.testing.assert_equal(np.random.get_state()[1:3], states[1])
    assert random.getstate() == states[0]
    assert torch.get_rng_state().equal(states[2])
    assert [module.training for module in model.modules()] == [True, False, True]
    assert model.norm.num_batches_tracked == 0


def test_check_model_output_skips_action_models_and_cached_features():
    calls = []
    action_model = ActionModel()
    action_model.forward = calls.append
    check_model_output(action_model, make_batch())
    check_model_output(NoisyModel(calls.append), make_batch()._replace(features=torch.ones(3)))
    assert not calls


@pytest.mark.parametrize("name", ["logits", "one frame"])
def test_scoring_and_prediction_reject_invalid_output(name, recordings, tmp_path):
    transform, message = INVALID_OUTPUTS[name]
    model = NoisyModel(transform)
    model.cfg = make_tiny_config(recordings, tmp_path)
    with pytest.raises(glc.GlcError, match=message):
        glc.evaluate(model, model.cfg)
    with pytest.raises(glc.GlcError, match=message):
        glc.predict(model, np.zeros((4, 32, 32, 3), np.uint8), fps=24)


def test_stream_rejects_logits():
    model = NoisyModel(lambda logits: logits)
    model.cfg = make_tiny_config("", "unused")
    with pytest.raises(glc.GlcError, match="not logits"):
        glc.GazeStream(model, fps=24)(np.zeros((32, 32, 3), np.uint8))


class WindowModel(glc.GazeModel):
    """Has a per-frame helper named `encode_frames`, and no `from_encoded`."""

    def encode_frames(self, frames):
        return nn.functional.avg_pool2d(10 * to_unit_range(frames[:, :1]), 4)

    def forward(self, video):
        encoded = self.encode_frames(video.transpose(1, 2).flatten(0, 1))
        return log_softmax_per_frame(encoded[:, 0].unflatten(0, (len(video), -1)))

    def predict_windows(self, video, windows):
        return self(video)


class EncodingWindowModel(WindowModel):
    def from_encoded(self, encoded):
        return log_softmax_per_frame(encoded[:, :, 0])


def test_dense_scoring_passes_pixels_to_predict_windows(recordings, tmp_path):
    cfg = make_tiny_config(recordings, tmp_path, "TEST.PROTOCOL", "dense")
    expected = glc.evaluate(nn.Sequential(WindowModel()), cfg)
    actual = glc.evaluate(EncodingWindowModel(), cfg)
    assert actual["nss"] == pytest.approx(expected["nss"], abs=1e-5)


def test_predict_ignores_encode_frames_without_from_encoded():
    frames = make_noise_frames(4)
    models = [WindowModel(), EncodingWindowModel()]
    for model in models:
        model.cfg = make_tiny_config("", "unused")
    np.testing.assert_array_equal(*(compute_heatmaps(model, frames) for model in models))


def test_subpackages_resolve_after_importing_only_glc():
    script = "import glc; print(glc.models.MViT.__name__, glc.inference.export.__name__)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "MViT export\n"


def test_get_model_args_rejects_a_number_for_a_string():
    cfg = make_tiny_config("", "unused", "MODEL.MODEL_NAME", "external", "MODEL.ARGS.folder", "007")
    with pytest.raises(glc.GlcError, match=r"MODEL\.ARGS\.folder must be a string.* 7\."):
        glc.build_model(cfg)
