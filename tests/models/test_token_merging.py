import pytest
import torch
import torch.nn.functional as F

import glc
from glc.models.timm_backbone import TimmBackbone
from glc.weights.tensor_file import hash_tensors
from tests.helpers.models import build_randomized_live_model, make_live_config


def build_backbone(center_size):
    torch.manual_seed(0)
    arguments = {"patch_size": 4, "depth": 2}
    return TimmBackbone("test_vit", 32, timm_args=arguments, center_size=center_size).eval()


def test_merged_features_equal_the_blocks_on_pooled_peripheral_tokens():
    frames = torch.rand(2, 3, 32, 32)
    backbone = build_backbone(0)
    vit = backbone.model
    tokens = vit._pos_embed(vit.patch_embed((frames - backbone.mean) / backbone.std))
    patches = tokens[:, 1:].mT.unflatten(2, (8, 8))
    is_peripheral = torch.ones(4, 4, dtype=torch.bool)
    is_peripheral[1:3, 1:3] = False
    center = patches[:, :, 2:6, 2:6].flatten(2).mT
    periphery = F.avg_pool2d(patches, 2)[:, :, is_peripheral].mT
    expected = vit.norm(vit.blocks(torch.cat([tokens[:, :1], center, periphery], 1)))

    actual = build_backbone(4)(frames)
    torch.testing.assert_close(actual[:, :, 2:6, 2:6].flatten(2).mT, expected[:, 1:17])
    for row, column in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        cells = actual[:, :, row::2, column::2][:, :, is_peripheral]
        torch.testing.assert_close(cells.mT, expected[:, 17:])


def test_merging_changes_the_checksum_of_cached_features():
    checksums = {hash_tensors(build_backbone(size).state_dict()) for size in (0, 2, 4)}
    assert len(checksums) == 3


def test_merged_model_survives_saving_and_casting(tmp_path):
    model = build_randomized_live_model("BACKBONE.CENTER_SIZE", 4)
    glc.save_weights(tmp_path / "model.safetensors", model)
    frames = torch.randint(256, (3, 32, 32, 3), dtype=torch.uint8)
    expected = glc.predict(model, frames, fps=8, heatmaps=True).heatmaps
    for precision, tolerance in [("float32", 0), ("bfloat16", 0.1)]:
        loaded = tmp_path / "model.safetensors"
        actual = glc.predict(loaded, frames, fps=8, heatmaps=True, precision=precision).heatmaps
        assert abs(actual - expected).sum((1, 2)).max() <= tolerance


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["BACKBONE.CENTER_SIZE", 8], "less than the 8 patches"),
        (
            ["BACKBONE.CENTER_SIZE", 2, "BACKBONE.NAME", "test_resnet", "BACKBONE.ARGS", {}],
            "ResNet",
        ),
    ],
)
def test_invalid_merging_is_rejected(overrides, message):
    with pytest.raises(glc.GlcError, match=message):
        glc.build_model(make_live_config("", "unused", *overrides))
