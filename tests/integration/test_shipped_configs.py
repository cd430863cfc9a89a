"""Every built-in config builds its model, and trains all of its parameters."""

import pytest
import torch
from torch.utils.data import default_collate

import glc
from glc.config import override_config
from glc.datasets.synthetic import write_action_dataset
from tests.helpers.common import ROOT

CONFIG_ROOT = ROOT / "configs"
CONFIG_NAMES = sorted(str(path.relative_to(CONFIG_ROOT)) for path in CONFIG_ROOT.rglob("*.yaml"))
SMALL_OVERRIDES = [
    "DATA.TRAIN_CROP_SIZE", 64, "DATA.TEST_CROP_SIZE", 64, "DATA.TRAIN_JITTER_SCALES", [64, 72],
    "MVIT.EMBED_DIM", 8, "MVIT.STAGE_DEPTHS", [1, 1, 1], "MVIT.DECODER_HEADS", [2, 2, 2],
    "MVIT.DROPPATH_RATE", 0, "MVIT.FUSION_DROPPATH_RATE", 0, "DATA.SAMPLING_RATE", 1,
    "DATA.DATASET", "egtea", "DATA_LOADER.NUM_WORKERS", 0, "BACKBONE.NAME", "test_vit",
]  # fmt: skip


@pytest.fixture(scope="module")
def dataset_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("actions")
    write_action_dataset(root, recordings=4, clips=1)
    return root


def shrink_config(cfg, dataset_root):
    cfg = override_config(cfg, [*SMALL_OVERRIDES, "DATA.PATH_PREFIX", dataset_root])
    cfg.DATA.FORECAST = min(cfg.DATA.FORECAST, 4)  # the clips are one second long
    cfg.BACKBONE.CENTER_SIZE = min(cfg.BACKBONE.CENTER_SIZE, 2)  # of 4 patches a side
    demo_name = f"demo/{cfg.MODEL.MODEL_NAME}.yaml"
    if demo_name in CONFIG_NAMES:  # a baseline: use the demo's narrow backbone
        demo_args = glc.load_config(demo_name).MODEL.ARGS
        demo_args.pop("masks", None)
        schedule = {key: value for key, value in cfg.MODEL.ARGS.items() if key.endswith("epochs")}
        cfg.MODEL.ARGS = demo_args | schedule
    return cfg


def cannot_affect_loss(cfg, parameter_name):
    """Return whether the architecture makes this parameter's gradient zero."""
    if parameter_name.endswith("resample_k.norm.bias"):  # softmax is invariant to a shift
        return True
    # The class token bypasses pooling, and under GLC's mask it attends to no pooled token.
    last_block = f"encoder.backbone.blocks.{sum(cfg.MVIT.STAGE_DEPTHS) - 1}"
    pooling_names = [f"{last_block}.attn.resample_q.conv.weight"]
    pooling_names += [f"encoder.fusion.attn.resample_{role}.conv.weight" for role in "qkv"]
    return cfg.MVIT.CLS_EMBED_ON and parameter_name in pooling_names


@pytest.mark.parametrize("config_name", CONFIG_NAMES)
def test_config_builds_a_model_whose_parameters_get_nonzero_gradients(config_name, dataset_root):
    cfg = glc.load_config(config_name)
    with torch.device("meta"):
        glc.build_model(cfg)

    cfg = shrink_config(cfg, dataset_root)
    torch.manual_seed(0)
    model = glc.build_model(cfg)
    dataset = model.training_set(glc.build_dataset(cfg, "train"))
    batch = default_collate([dataset[0], dataset[1]])
    if not list(model.parameters()):
        assert model.eval()(batch.video).exp().sum((2, 3)).allclose(torch.tensor(1.0), atol=1e-4)
        return

    # Attention Transition's LSTM is trained only on transitions between fixations.
    batch.gaze_type.fill_(glc.GazeType.FIXATION)
    batch.gaze.uniform_()
    # A zero-initialized layer blocks the gradient of all layers before it until it is updated.
    with torch.no_grad():
        for parameter in model.parameters():
            if not parameter.any():
                parameter.normal_(std=0.02)
    for epoch in range(1 if model.trains_every_parameter else cfg.SOLVER.MAX_EPOCH):
        model.train().begin_epoch(epoch)
        loss = model.loss(batch)
        (sum(loss.values()) if isinstance(loss, dict) else loss).sum().backward()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            assert parameter.grad is not None and parameter.grad.isfinite().all(), name
            assert parameter.grad.any() or cannot_affect_loss(cfg, name), name
