"""Loading Kinetics MViT weights from torchvision, PyTorchVideo and PySlowFast."""

import pytest
import torch
from torch import nn
from torchvision.models.video import mvit_v1_b

from glc.errors import GlcError
from glc.models import Block, Encoder, MViT
from glc.models.convert import load_kinetics_weights, to_slowfast_key
from tests.helpers.pytorchvideo_reference import import_pytorchvideo


def build_pytorchvideo_mvit():
    return import_pytorchvideo("models.hub").mvit_base_16x4()


def randomize_reference(model):
    """Return `model` in eval mode, with random parameters that keep activations near unit scale."""
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        is_norm_weight = parameter.ndim == 1 and name.endswith("weight")
        std = 0.2 if parameter.ndim == 1 or "pos" in name else parameter[0].numel() ** -0.5
        parameter.data.normal_(1.0 if is_norm_weight else 0.0, std)
    return model.eval()


@pytest.mark.slow
@pytest.mark.parametrize("build_reference", [mvit_v1_b, build_pytorchvideo_mvit])
def test_load_kinetics_weights_reproduces_reference_output(build_reference):
    reference = randomize_reference(build_reference())
    backbone = MViT((16, 224, 224), class_token=True, global_embed="none")
    encoder = Encoder(backbone, None, 768).eval()
    for layer in encoder.modules():
        if isinstance(layer, nn.LayerNorm):
            layer.eps = 1e-6
    summary = load_kinetics_weights(encoder, reference.state_dict())
    assert "0 resized, 0 newly initialized in the encoder, 2 unused" in summary

    video = torch.rand(1, 3, 16, 224, 224)
    outputs = []
    reference.blocks[-1].register_forward_hook(lambda _, __, output: outputs.append(output[0]))
    with torch.no_grad():
        reference((video - 0.45) / 0.225)
        actual = backbone(video)[-1].tokens
    torch.testing.assert_close(actual, outputs[0], atol=1e-4, rtol=0)


@pytest.fixture
def slowfast_tensors():
    """A narrow MViT as PySlowFast stores it, without key and value pooling in the last stage."""
    source = MViT((16, 224, 224), 8, class_token=True, global_embed="none")
    tensors = {to_slowfast_key(key): tensor for key, tensor in source.state_dict().items()}
    for key in list(tensors):
        if key.startswith(("blocks.14", "blocks.15")) and ("_k" in key or "_v" in key):
            del tensors[key]
    return tensors


def test_load_kinetics_weights_interpolates_position_embeddings(slowfast_tensors):
    # Each embedding's value is its column index or its frame index.
    column_indices = torch.arange(56.0).repeat(56)
    slowfast_tensors["pos_embed_spatial"] = column_indices[None, :, None].expand(1, -1, 8)
    slowfast_tensors["pos_embed_temporal"] = torch.arange(8.0)[None, :, None].expand(1, -1, 8)
    backbone = MViT(width=8)
    summary = load_kinetics_weights(Encoder(backbone, Block(64, 8), 64), slowfast_tensors)

    assert summary.startswith("PySlowFast")
    assert "2 resized" in summary
    expected = ((torch.arange(64) + 0.5) * 56 / 64 - 0.5).clamp(0, 55).expand(64, -1)
    torch.testing.assert_close(backbone.pos_embed_spatial[0, :, 0].view(64, 64), expected)
    assert backbone.pos_embed_temporal[0, :, 0].tolist() == [0.5, 2.5, 4.5, 6.5]
    assert torch.equal(backbone.blocks[7].fc1.weight, slowfast_tensors["blocks.7.mlp.fc1.weight"])


@pytest.mark.parametrize("key", ["blocks.3.attn.pool_k.weight", "pos_embed_temporal"])
def test_load_kinetics_weights_names_missing_key(slowfast_tensors, key):
    del slowfast_tensors[key]
    with pytest.raises(GlcError, match=f"{key} is missing"):
        load_kinetics_weights(Encoder(MViT(width=8), Block(64, 8), 64), slowfast_tensors)
