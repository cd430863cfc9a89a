"""Starting from existing weights: which differences load, and which are refused."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import glc
from glc.models import GazeNetwork
from glc.models.builders import build_gaze_network
from glc.weights import check_same_architecture, initialize_model, read_weights
from tests.helpers.common import make_tiny_config
from tests.helpers.models import (
    build_randomized_live_model,
    make_live_config,
)

CENTER_PRIOR = ["MODEL.MODEL_NAME", "center_prior"]


@glc.register_model("reads_live_heads")
def build_plugin_model(cfg):
    model = glc.GazeModel()
    model.head_count = cfg.LIVE.HEADS
    return model


def save_and_read(model, directory):
    glc.save_weights(directory / "initial.safetensors", model)
    return read_weights(directory / "initial.safetensors")


@pytest.mark.parametrize(
    ("make_config", "overrides", "unused", "used"),
    [
        (make_tiny_config, CENTER_PRIOR, ["MVIT.EMBED_DIM", 48], ["MODEL.MODEL_NAME", "gbvs"]),
        (make_tiny_config, [], ["LIVE.WIDTH", 64], ["MVIT.KV_STRIDE", 1]),
        (make_live_config, [], ["BACKBONE.LORA_RANK", 2], ["BACKBONE.TUNING", "full"]),
        (make_live_config, [], ["MVIT.FUSION", "none"], ["LIVE.HEADS", 4]),
        (
            make_tiny_config,
            ["MODEL.MODEL_NAME", "reads_live_heads"],
            ["LIVE.WIDTH", 64],
            ["LIVE.HEADS", 2],
        ),
    ],
)
def test_check_same_architecture_compares_only_used_keys(
    tmp_path, make_config, overrides, unused, used
):
    weights = save_and_read(glc.build_model(make_config("", "unused", *overrides)), tmp_path)
    random_state = torch.get_rng_state()
    check_same_architecture(weights, make_config("", "unused", *overrides, *unused))
    assert torch.get_rng_state().equal(random_state)
    with pytest.raises(glc.GlcError, match=used[0]):
        check_same_architecture(weights, make_config("", "unused", *overrides, *used))


@pytest.mark.parametrize(
    ("old", "new"), [("frozen", "full"), ("frozen", "lora"), ("lora", "full"), ("lora", "lora")]
)
def test_initialize_model_keeps_output_across_tuning(tmp_path, old, new):
    source = build_randomized_live_model("BACKBONE.TUNING", old)
    for parameter in source.backbone.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    model = glc.build_model(make_live_config("", "unused", "BACKBONE.TUNING", new)).eval()
    initialize_model(model, save_and_read(source, tmp_path))
    video = torch.rand(1, 3, 4, 32, 32)
    torch.testing.assert_close(model(video), source(video))


@pytest.mark.parametrize("tuning", ["frozen", "lora"])
def test_initialize_model_resizes_backbone_positions(tmp_path, tuning):
    source = build_randomized_live_model()
    sizes = ["DATA.TRAIN_CROP_SIZE", 24, "DATA.TEST_CROP_SIZE", 24]
    model = glc.build_model(make_live_config("", "unused", "BACKBONE.TUNING", tuning, *sizes))
    initialize_model(model, save_and_read(source, tmp_path))
    grid = source.backbone.model.pos_embed[:, 1:].mT.unflatten(2, (8, 8))
    expected = F.interpolate(grid, (6, 6), mode="bicubic", antialias=True).flatten(2).mT
    torch.testing.assert_close(model.backbone.model.pos_embed[:, 1:], expected)
    assert model.head.classifier.weight.equal(source.head.classifier.weight)


def test_fine_tuning_refits_live_prior(recordings, tmp_path):
    source = build_randomized_live_model()
    source.prior.mean.copy_(torch.tensor([0.1, 0.9]))
    overrides = ["TRAIN.CHECKPOINT_FILE_PATH", save_and_read(source, tmp_path).path]
    cfg = make_live_config(recordings, tmp_path / "run", *overrides, "SOLVER.MAX_EPOCH", 1)
    points = np.concatenate(list(glc.build_dataset(cfg, "train").get_view_fixations()))
    np.testing.assert_allclose(glc.load(glc.train(cfg)).prior.mean, points.mean(0), atol=1e-5)


def test_live_temperature_is_refused_except_in_stored_weights(tmp_path):
    with pytest.raises(glc.GlcError, match=r"MODEL\.TEMPERATURE is 5.*glc_live"):
        build_randomized_live_model("MODEL.TEMPERATURE", 5)
    source = build_randomized_live_model()
    video = torch.rand(1, 3, 4, 32, 32)
    expected = source(video)
    source.cfg.MODEL.TEMPERATURE = 5
    assert glc.load(save_and_read(source, tmp_path).path)(video).equal(expected)


def test_initialize_model_calls_import_trunk_of_model_with_mvit():
    class CustomNetwork(GazeNetwork):
        def download_trunk(self):
            return {"bias": torch.tensor([7.0])}

        def import_trunk(self, tensors):
            self.decoder.classifier.bias.data.copy_(tensors["bias"])
            return "one bias"

    cfg = make_tiny_config("", "unused", "TRAIN.CHECKPOINT_FILE_PATH", "pretrained")
    network = build_gaze_network(cfg)
    model = CustomNetwork(network.encoder, network.decoder)
    model.cfg = cfg
    initialize_model(model, None)
    assert model.decoder.classifier.bias == 7
