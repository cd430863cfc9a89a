"""timm backbones under GLC Live. Only the `network` test uses pretrained weights."""

import pytest
import safetensors.torch
import timm
import torch

import glc
from glc.models.timm_backbone import TimmBackbone
from glc.weights import initialize_model, read_initial_weights
from tests.helpers.models import make_live_config


@pytest.mark.parametrize("name", ["test_vit3", "test_resnet", "test_convnext"])
@pytest.mark.parametrize("tuning", ["frozen", "lora", "full"])
def test_backbone_trains_from_local_file_and_loads_without_it(recordings, tmp_path, name, tuning):
    pretrained = timm.create_model(name).state_dict()
    backbone_path = tmp_path / "backbone.safetensors"
    safetensors.torch.save_file(pretrained, backbone_path)
    overrides = ["BACKBONE.NAME", name, "BACKBONE.TUNING", tuning, "SOLVER.LAYER_DECAY", 0.9]
    overrides += ["TRAIN.CHECKPOINT_FILE_PATH", backbone_path]
    cfg = make_live_config(recordings, tmp_path / "run", *overrides)
    cfg.BACKBONE.ARGS = {}
    initial = glc.build_model(cfg)
    initialize_model(initial, read_initial_weights(cfg))

    weights_path = glc.train(cfg)
    backbone_path.unlink()
    trained = glc.load(weights_path)

    stem_key = next(key for key, tensor in pretrained.items() if tensor.ndim == 4)
    stem = trained.backbone.model.get_submodule(stem_key.removesuffix(".weight"))
    stem_weight = stem.parametrizations.weight.original if tuning == "lora" else stem.weight
    assert torch.equal(stem_weight, pretrained[stem_key]) == (tuning != "full")
    frames = torch.rand(2, 3, 32, 32)
    is_unchanged = torch.equal(trained.backbone(frames), initial.eval().backbone(frames))
    assert is_unchanged == (tuning == "frozen")


def test_backbone_features_exclude_register_tokens():
    backbone = TimmBackbone("test_vit", 32, timm_args={"reg_tokens": 3, "patch_size": 8})
    frames = torch.rand(1, 3, 32, 32)
    tokens = backbone.model.forward_features((frames - backbone.mean) / backbone.std)
    torch.testing.assert_close(backbone(frames).flatten(2).mT, tokens[:, 4:])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["BACKBONE.NAME", "resnet_18"], "no model 'resnet_18'.*'resnet18'"),
        (["BACKBONE.NAME", "test_vit.unknown_tag"], "BACKBONE.NAME"),
        (["BACKBONE.ARGS.color", 1], "BACKBONE.NAME test_vit.*color"),
    ],
)
def test_invalid_backbone_setting_error_names_key(overrides, message):
    with pytest.raises(glc.GlcError, match=message):
        glc.build_model(make_live_config("", "unused", *overrides))


@pytest.mark.network
def test_pretrained_dinov2_matches_timm_features_and_trains(recordings, tmp_path):
    overrides = ["DATA.PATH_PREFIX", recordings, "OUTPUT_DIR", tmp_path, "NUM_GPUS", 0]
    overrides += ["DATA.TRAIN_CROP_SIZE", 56, "DATA.TEST_CROP_SIZE", 56, "SOLVER.MAX_EPOCH", 3]
    cfg = glc.load_config("recordings/live.yaml", overrides)
    try:
        reference = timm.create_model(cfg.BACKBONE.NAME, pretrained=True, img_size=56).eval()
    except OSError as error:
        pytest.skip(f"DINOv2 cannot be downloaded: {error}")
    model = glc.load(glc.train(cfg))

    frames = torch.rand(2, 3, 56, 56)
    mean = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
    std = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
    expected = reference.forward_features((frames - mean) / std)[:, 1:]
    torch.testing.assert_close(model.backbone(frames).flatten(2).mT, expected, atol=1e-3, rtol=0)
    assert model.head.classifier.weight.abs().max() > 0


def add_prefix(prefix, tensors):
    return {prefix + key: tensor for key, tensor in tensors.items()}


@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
@pytest.mark.parametrize("prefix", ["backbone.", "module.encoder."])
def test_load_pretrained_removes_known_prefix(name, prefix):
    source = TimmBackbone(name, 32)
    backbone = TimmBackbone(name, 32)
    tensors = add_prefix(prefix, source.model.state_dict())
    backbone.load_pretrained(tensors | {"decode_head.weight": torch.ones(1)})
    frames = torch.rand(1, 3, 32, 32)
    assert backbone(frames).equal(source(frames))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: add_prefix("unknown.", tensors), "Unexpected keys: unknown"),
        (
            lambda tensors: add_prefix("student.", tensors) | add_prefix("teacher.", tensors),
            "student",
        ),
        (
            lambda tensors: {k: v for k, v in tensors.items() if k != "norm.bias"},
            r"Missing keys: norm\.bias",
        ),
        (lambda tensors: tensors | {"blocks.9.norm1.weight": torch.ones(64)}, r"blocks\.9"),
        (lambda tensors: {"embeddings.cls_token": tensors["cls_token"]}, "transformers library"),
    ],
)
def test_load_pretrained_rejects_incomplete_coverage(edit, message):
    backbone = TimmBackbone("test_vit", 32)
    with pytest.raises(glc.GlcError, match=message):
        backbone.load_pretrained(edit(backbone.model.state_dict()))


def test_load_pretrained_accepts_file_without_unused_head():
    source = TimmBackbone("test_convnext", 32)
    backbone = TimmBackbone("test_convnext", 32)
    tensors = {key: value for key, value in source.model.state_dict().items() if "head" not in key}
    summary = backbone.load_pretrained(tensors)
    assert f" {len(tensors)} tensors loaded" in summary
    frames = torch.rand(1, 3, 32, 32)
    assert backbone(frames).equal(source(frames))


def test_load_pretrained_converts_dinov2_from_transformers_layout():
    arguments = ("vit_small_patch14_dinov2", 28, "frozen", 0, {"depth": 1})
    expected = {
        key: torch.randn_like(tensor)
        for key, tensor in TimmBackbone(*arguments).model.state_dict().items()
    }
    layer = "encoder.layer.0"
    tensors = {
        "embeddings.cls_token": expected["cls_token"],
        "embeddings.mask_token": torch.zeros(1, 384),
        "embeddings.position_embeddings": expected["pos_embed"],
        f"{layer}.layer_scale1.lambda1": expected["blocks.0.ls1.gamma"],
        f"{layer}.layer_scale2.lambda1": expected["blocks.0.ls2.gamma"],
    }
    names = {
        "embeddings.patch_embeddings.projection": "patch_embed.proj",
        "layernorm": "norm",
        f"{layer}.attention.output.dense": "blocks.0.attn.proj",
    }
    for name in ("norm1", "norm2", "mlp.fc1", "mlp.fc2"):
        names[f"{layer}.{name}"] = f"blocks.0.{name}"
    for kind in ("weight", "bias"):
        tensors |= {f"{name}.{kind}": expected[f"{names[name]}.{kind}"] for name in names}
        parts = expected[f"blocks.0.attn.qkv.{kind}"].chunk(3)
        for name, part in zip(("query", "key", "value"), parts, strict=True):
            tensors[f"{layer}.attention.attention.{name}.{kind}"] = part
    backbone = TimmBackbone(*arguments)
    backbone.load_pretrained(tensors)
    torch.testing.assert_close(dict(backbone.model.state_dict()), expected, atol=0, rtol=0)


def test_hiera_backbone_returns_last_stage():
    backbone = TimmBackbone("hiera_tiny_224", 64, timm_args={"embed_dim": 16})
    frames = torch.rand(1, 3, 64, 64)
    tokens = backbone.model.forward_features((frames - backbone.mean) / backbone.std)
    torch.testing.assert_close(backbone(frames).flatten(2).mT, tokens)


def test_shallower_backbone_loads_the_first_blocks():
    name = "vit_small_patch14_dinov2"
    tensors = timm.create_model(name, img_size=28, depth=2).state_dict()
    backbone = TimmBackbone(name, 28, timm_args={"depth": 1})
    backbone.load_pretrained(tensors)
    assert backbone.model.blocks[0].mlp.fc1.weight.equal(tensors["blocks.0.mlp.fc1.weight"])
