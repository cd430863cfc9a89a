import pytest
import torch
from torch import nn

import glc
from glc.models.fusions import FUSIONS
from tests.helpers.common import make_tiny_config
from tests.helpers.models import make_live_config

CONFIGS = {"MVIT.FUSION": make_tiny_config, "LIVE.FUSION": make_live_config}


@glc.register_fusion("gating")
class Gate(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, tokens, grid=None):
        self.last_call = (tokens.shape[1], grid)
        return tokens * self.linear(tokens[:, :1]).sigmoid()


@glc.register_fusion("local_only")
class LocalOnly(Gate):
    def forward(self, tokens, grid=None):
        return tokens[:, 1:]


def run_model(key, name):
    cfg = CONFIGS[key]("", "unused", key, name)
    model = glc.build_model(cfg)
    size = cfg.DATA.TEST_CROP_SIZE
    return model, model(torch.rand(2, 3, cfg.DATA.NUM_FRAMES, size, size))


@pytest.mark.parametrize("key", CONFIGS)
def test_registered_fusion_gets_the_global_token_and_the_grid(key):
    model, output = run_model(key, "Gating")
    (gate,) = (module for module in model.modules() if isinstance(module, Gate))
    token_count, (frame_count, height, width) = gate.last_call
    assert token_count == 1 + frame_count * height * width
    output[..., 0, 0].sum().backward()
    assert gate.linear.weight.grad is not None


@pytest.mark.parametrize("key", CONFIGS)
@pytest.mark.parametrize(
    ("name", "message"),
    [("gatin", "{}: 'gatin' is unknown.*gating"), ("local_only", "LocalOnly returned shape")],
)
def test_invalid_fusion_is_rejected(key, name, message):
    with pytest.raises(glc.GlcError, match=message.format(key)):
        run_model(key, name)


def test_weights_name_the_fusion_that_is_not_registered(tmp_path, monkeypatch):
    glc.save_weights(tmp_path / "model.safetensors", run_model("MVIT.FUSION", "gating")[0])
    glc.load(tmp_path / "model.safetensors")
    monkeypatch.delitem(FUSIONS.entries, "gating")
    with pytest.raises(glc.GlcError, match=r"MVIT\.FUSION: 'gating' is unknown.*--plugin"):
        glc.load(tmp_path / "model.safetensors")
