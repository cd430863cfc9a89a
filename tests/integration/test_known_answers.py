"""Results compared with values computed with the authors' released code."""

import json

import numpy as np
import pytest
import torch

import glc
from glc import metrics
from glc.cli import main
from glc.datasets.clips import hash_names
from glc.datasets.readers import ego4d, egtea
from glc.datasets.readers.egtea import read_begaze
from glc.datasets.splits import find_published_split
from glc.losses import compute_kl_prediction_label
from glc.models.convert import to_slowfast_key
from glc.models.interface import log_softmax_per_frame
from glc.structures import GazeType
from tests.golden import seeded
from tests.helpers.common import GOLDEN, get_shared_path

MODEL = np.load(GOLDEN / "model.npz")
SCORING = np.load(GOLDEN / "scoring.npz")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_network_matches_reference_logits_attention_loss_and_gradients(
    released_weights_path, device, monkeypatch, cpu_backend
):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = glc.load(released_weights_path).to(device)
    clip = seeded.make_clip(0).to(device)
    assert sum(parameter.numel() for parameter in model.parameters()) == 70_181_857
    with torch.no_grad():
        logits = model.compute_logits(clip).cpu()
        attention = model.encoder.global_attention(clip).cpu()
    np.testing.assert_allclose(logits, MODEL["logits"], atol=1e-3, rtol=0)
    np.testing.assert_allclose(attention, MODEL["global_attention"], atol=1e-4, rtol=0)

    labels = torch.from_numpy(SCORING["heatmaps"][:1]).to(device)
    loss = compute_kl_prediction_label(model(clip), labels).mean()
    loss.backward()
    assert loss.item() == pytest.approx(MODEL["loss"], rel=1e-3)
    norms = {
        to_slowfast_key(name): parameter.grad.norm().item()
        for name, parameter in model.named_parameters()
    }
    expected = dict(zip(MODEL["gradient_names"], MODEL["gradient_norms"], strict=True))
    assert norms == pytest.approx(expected, rel=1e-3, abs=1e-6)


def test_labels_loss_and_metrics_match_reference():
    gaze = torch.from_numpy(SCORING["gaze_xy"])
    predicted = log_softmax_per_frame(torch.from_numpy(SCORING["logits"]), 2)
    labels = metrics.make_gaze_labels(gaze, (64, 64))
    np.testing.assert_allclose(labels, SCORING["heatmaps"], atol=1e-7)
    assert compute_kl_prediction_label(predicted, labels).mean() == pytest.approx(
        SCORING["loss"], abs=1e-5
    )
    sums = metrics.compute_clip_sums(predicted, gaze, torch.from_numpy(SCORING["fixation"]).bool())
    scores = metrics.reduce_clip_sums(sums.numpy())
    for name in ("f1", "recall", "precision", "threshold", "auc", "aae", "frames", "clips"):
        assert scores[name] == pytest.approx(SCORING[name], abs=1e-5), name


def test_read_begaze_matches_reference_gaze():
    for name, rows in np.load(get_shared_path("golden/egtea_gaze.npz")).items():
        gaze = read_begaze(get_shared_path(f"data/egtea_mini/gaze_data/{name}.txt"))
        is_event = np.isin(rows[:, 2], (1, 2))
        is_compared = is_event & (gaze.type != GazeType.UNTRACKED)  # a lost sample drops its frame
        assert is_compared.sum() > 0.99 * is_event.sum()
        np.testing.assert_allclose(gaze.xy[is_compared], rows[is_compared, :2], atol=1e-5)
        assert (gaze.type[is_compared] == rows[is_compared, 2]).all()
        assert not np.isin(gaze.type[~is_event], (1, 2)).any()


@pytest.mark.parametrize(
    ("name", "lag", "cpu_backend"),
    [("egtea", 0, "mkl"), ("ego4d", 0, "mkl"), ("ego4d", 1, "onednn")],
    indirect=["cpu_backend"],
)
@pytest.mark.slow
def test_mini_dataset_samples_and_metrics_match_reference(
    released_weights_path, tmp_path, name, lag, cpu_backend, monkeypatch
):
    monkeypatch.setattr("glc.engine.evaluators.REPORT_CLIP_COUNT", 1)  # each takes a forward pass
    root = get_shared_path(f"data/{name}_mini")
    reference = json.loads(get_shared_path(f"golden/{name}_mini.json").read_text())
    overrides = ["DATA.PATH_PREFIX", root, "DATA.LABEL_LAG", lag, "OUTPUT_DIR", tmp_path]
    overrides += ["NUM_GPUS", 0, "TEST.CHECKPOINT_FILE_PATH", released_weights_path]
    if name == "ego4d":
        reference = reference[f"label_lag_{lag}"]
        overrides += ["DATA.SPLIT_FILE", root / "split.yaml", "DATA.TARGET_FPS", 30]

    dataset = glc.build_dataset(glc.load_config(f"{name}/glc.yaml", overrides), "test")
    assert {clip.name for clip in dataset.clips} == reference["clips"].keys()
    for clip, sample in zip(dataset.clips, dataset, strict=True):
        expected = reference["clips"][clip.name]
        scored = sample.gaze_type == GazeType.FIXATION
        assert scored.tolist() == expected["scored"]
        xy = torch.tensor([expected["x"], expected["y"]]).T
        np.testing.assert_allclose(sample.gaze[scored], xy[scored], atol=1e-4)
        means = sample.frames.float().mean((1, 2, 3)) / 255
        np.testing.assert_allclose(means, expected["input_mean"], atol=5e-4)

    main(["test", "--cfg", f"{name}/glc.yaml", *map(str, overrides)])
    scores = json.loads((tmp_path / "metrics.json").read_text())
    for key, value in reference["scores"].items():
        assert scores[key] == pytest.approx(value, abs=0.02 if key == "aae" else 5e-4), key
    assert scores["split"] is None


def test_egtea_splits_match_published_clip_lists(tmp_path):
    (tmp_path / "action_annotation").symlink_to(get_shared_path("data/egtea_annotations"))
    cfg = glc.load_config("egtea/glc.yaml", ["DATA.PATH_PREFIX", tmp_path])
    for split, clip_count, digest in [
        ("train", 8299, "fefa87d8adb8c6cd"),
        ("test", 2022, "654a65bd1d110ec6"),
    ]:
        names = [entry.name for entry in egtea.list_clips(cfg, split)]
        assert len(names) == clip_count
        assert hash_names(names).startswith(digest)
        assert find_published_split(split, hash_names(names)) == "egtea_split1"

    cfg.DATA.SPLIT_FILE = "egtea_participants"
    train_participants = [entry.name.split("-")[0] for entry in egtea.list_clips(cfg, "train")]
    test_participants = [entry.name.split("-")[0] for entry in egtea.list_clips(cfg, "test")]
    assert len(train_participants + test_participants) == 8299 + 2022
    assert not set(train_participants) & set(test_participants)


def test_ego4d_split_matches_published_clip_list():
    for split, video_count, clip_count in [("train", 20, 15310), ("test", 7, 5202)]:
        starts = ego4d.list_clips(glc.load_config("ego4d/glc.yaml"), split)
        names = [ego4d.format_clip_name(uid, start) for uid in starts for start in starts[uid]]
        assert (len(starts), len(names)) == (video_count, clip_count)
        assert find_published_split(split, hash_names(names)) == "ego4d"
