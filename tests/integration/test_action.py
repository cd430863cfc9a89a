"""Action recognition, from the configs and the dataset to the loss and the reported accuracy."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import default_collate

import glc
from glc.cli import main
from glc.config import override_config
from glc.datasets.synthetic import write_action_dataset
from glc.models import action
from tests.helpers.actions import make_action_config
from tests.helpers.common import TINY_OVERRIDES


@pytest.fixture(scope="module")
def action_root(tmp_path_factory):
    """15 training and 5 test recordings, of one clip each."""
    root = tmp_path_factory.mktemp("actions")
    write_action_dataset(root, recordings=20, clips=1)
    return root


@pytest.mark.parametrize("head", ["cls", "pool"])
@pytest.mark.parametrize("variant", ["mvit", "global", "glc"])
def test_action_config_builds_its_architecture(variant, head):
    cfg = glc.load_config(f"egtea/action/{variant}_{head}.yaml")
    with torch.device("meta"):
        model = glc.build_model(cfg)
    backbone = model.encoder.backbone
    assert model.classifier.weight.shape == (106, 1536 if variant == "glc" else 768)
    assert (backbone.cls_token is not None) == (head == "cls")
    if variant == "mvit":
        assert backbone.global_embed is None
    else:
        assert backbone.global_embed.linear.in_features == 18816
    assert cfg.OUTPUT_DIR.endswith(f"{variant}_{head}")


@pytest.mark.parametrize("has_class_token", [False, True])
def test_action_model_classifies_the_class_token_or_the_mean_local_token(has_class_token):
    cfg = make_action_config("", "unused", "MVIT.CLS_EMBED_ON", has_class_token)
    model = glc.build_model(cfg).eval()
    video = torch.rand(2, 3, 2, 32, 32)
    tokens = model.encoder(video)[-1].tokens.transpose(0, 1)  # global, class, local
    pooled = tokens[1] if has_class_token else tokens[1:].mean(0)
    torch.testing.assert_close(model(video), model.classifier(pooled))
    assert model.encoder.global_attention(video).shape == (2, 2, 1, 4, 4)


def test_action_loss_mixes_labels_in_proportion_to_pixels(action_root, monkeypatch):
    cfg = make_action_config(action_root)
    dataset = glc.build_dataset(cfg, "train")
    model = glc.build_model(cfg).eval()
    torch.nn.init.normal_(model.classifier.weight)
    batch = default_collate([dataset[index] for index in range(3)])
    batch = batch._replace(action=torch.tensor([1, 4, 7]))
    mask = (torch.arange(32) < 8).float().expand(32, 32)
    monkeypatch.setattr(action, "sample_mixing_mask", lambda *_: mask)
    expected = torch.zeros(3)
    for clip_index, copy_index in np.ndindex(3, 2):
        video = batch.video[clip_index, copy_index].clone()
        video[..., :8] = batch.video[2 - clip_index, 1 - copy_index, ..., :8]
        class_losses = -model(video[None])[0].log_softmax(0)
        clip_loss, partner_loss = class_losses[batch.action[[clip_index, 2 - clip_index]]]
        mixed_loss = 0.75 * clip_loss + 0.25 * partner_loss
        expected[clip_index] += (0.9 * mixed_loss + 0.1 * class_losses.mean()) / 2
    torch.testing.assert_close(model.loss(batch), expected)


def test_action_testing_averages_the_softmax_of_all_windows(action_root, tmp_path):
    cfg = make_action_config(action_root, tmp_path / "run", "BN.NUM_BATCHES_PRECISE", 2)
    weights_path = glc.train(cfg)
    model = glc.load(weights_path)
    dataset = glc.build_dataset(cfg, "test")
    with torch.no_grad():
        logits = torch.cat([model(dataset[index].video[None]) for index in range(15)])
    expected = logits.softmax(1).view(5, 3, 10).mean(1)
    labels = [clip.action for clip in dataset.clips]

    output_directory = tmp_path / "test"
    overrides = ["TEST.BATCH_SIZE", 2, "TEST.CHECKPOINT_FILE_PATH", weights_path]
    metrics = glc.test(override_config(cfg, [*overrides, "OUTPUT_DIR", output_directory]))
    rows = np.load(output_directory / metrics["folder"] / "sums.npz")["sums"]
    np.testing.assert_allclose(rows, np.column_stack([labels, expected]), atol=1e-6)
    clips = pd.read_csv(output_directory / "clips.csv")
    classes = pd.read_csv(output_directory / "classes.csv")
    assert clips["predicted"].tolist() == (expected.argmax(1) + 1).tolist()
    assert metrics["top1"] == (clips["predicted"] == clips["action"]).mean()
    assert metrics["top5"] == (clips["rank"] <= 5).mean()
    assert metrics["mean_class_accuracy"] == pytest.approx(classes["top1"].mean())
    assert (metrics["clips"], metrics["views"], len(metrics["top1_interval"])) == (5, 3, 2)


def test_action_demo_reuses_existing_clips_and_reports_accuracy(action_root, tmp_path, capsys):
    shutil.copytree(action_root, tmp_path / "action_data")
    main(["demo", "--task", "action", "--out", str(tmp_path), *TINY_OVERRIDES])
    assert "top-1 accuracy" in capsys.readouterr().out
    assert len(pd.read_csv(tmp_path / "action" / "clips.csv")) == 5
