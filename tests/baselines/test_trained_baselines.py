"""Contracts that every trainable baseline must meet."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.optim.swa_utils import update_bn
from torch.utils.data import default_collate

import glc
from glc.datasets.build import DatasetIndex
from glc.datasets.clips import Gaze, Split
from glc.datasets.dataset import ClipDataset
from glc.distributed import DistributedContext
from glc.engine.evaluators import build_evaluator
from glc.errors import GlcError
from glc.video import read_frames
from tests.baselines.common import TWO_STREAM_METHODS, make_config

METHODS = [*TWO_STREAM_METHODS, "attention_transition", "egogaze"]


@pytest.mark.parametrize("name", METHODS)
def test_baseline_predictions_do_not_depend_on_test_labels(name, train_baseline, monkeypatch):
    cfg, weights_path = train_baseline(name)
    model = glc.load(weights_path)
    predictions = []
    predict_batch = model.predict_batch

    def record_prediction(*args):
        predictions.append(predict_batch(*args))
        return predictions[-1]

    monkeypatch.setattr(model, "predict_batch", record_prediction)
    dataset = glc.build_dataset(cfg, "test")
    relabeled_clips = []
    for clip in dataset.clips:
        gaze = Gaze(1 - clip.gaze.xy, np.resize(np.uint8([1, 0, 2]), len(clip)))
        relabeled_clips.append(replace(clip, gaze=gaze, action=0))
    relabeled = ClipDataset(cfg, Split(relabeled_clips), dataset.source, training=False)

    evaluator = build_evaluator(cfg, DatasetIndex())
    context = DistributedContext(torch.device("cpu"))
    sums = evaluator.compute_sums(model, dataset, context)
    relabeled_sums = evaluator.compute_sums(model, relabeled, context)
    assert not np.allclose(sums, relabeled_sums)
    maps, relabeled_maps = predictions
    assert torch.equal(maps, relabeled_maps)
    assert maps.shape == (2, 4, 8, 8)
    assert torch.allclose(maps.exp().sum((2, 3)), torch.ones(2, 4))
    with torch.no_grad():
        assert torch.equal(model(default_collate([dataset[0], dataset[1]]).video), maps)


@pytest.mark.parametrize("name", ["deep_gaze", "attention_transition", "egogaze"])
def test_predict_matches_baseline_forward(name, train_baseline, baseline_data):
    video = baseline_data / "test/synthetic_test_000/video.mp4"
    cfg, weights_path = train_baseline(name)
    model = glc.load(weights_path)
    # With the BatchNorm statistics of so short a run, the output would not depend on the input.
    update_bn([glc.build_dataset(cfg, "test")[0].video[None]], model)
    prediction = glc.predict(model, video, heatmaps=True)
    assert prediction.points.shape == (48, 2)

    def compute_heatmaps(indices):
        frames = torch.from_numpy(prediction.view.pixels(read_frames(video, indices)))
        with torch.no_grad():
            return model(frames.movedim(-1, 0)[None])[0].exp().numpy()

    first_window = [0, 2, 4, 6]
    expected = compute_heatmaps(first_window)
    assert not np.allclose(compute_heatmaps([40, 42, 44, 46]), expected, rtol=1e-2, atol=0)
    np.testing.assert_allclose(prediction.heatmaps[first_window], expected, rtol=1e-4)

    # The 8 x 8 cells cover the whole 128 x 96 frame, and a point is refined by up to half a cell.
    rows, columns = np.unravel_index(expected.reshape(4, -1).argmax(1), (8, 8))
    actual_cells = prediction.points[first_window] / (16, 12)
    np.testing.assert_allclose(actual_cells, np.column_stack([columns, rows]), atol=0.5)


@pytest.mark.parametrize("name", METHODS)
def test_egtea_config_uses_same_frames_as_glc(name):
    cfg = glc.load_config(f"egtea/{name}.yaml")
    assert name == cfg.MODEL.MODEL_NAME
    assert replace(cfg.DATA, TRAIN_CROP_SIZE=256) == glc.load_config("egtea/glc.yaml").DATA


@pytest.mark.parametrize(
    ("name", "key", "value", "expected"),
    [
        ("deep_gaze", "narrow", 3, "1, 2, 4 or 8"),
        ("deep_gaze", "stride", 4, "8, 16 or 32"),
        ("deep_gaze", "frames_per_map", 2, "1 or 8"),
        ("deep_gaze", "max_flow", 0, "positive"),
        ("attention_transition", "saliency_epochs", -1, "at least 0"),
        ("attention_transition", "max_flow", -1, "positive"),
        ("egogaze", "windows", 0, "a positive integer"),
    ],
)
def test_build_model_rejects_invalid_argument(name, key, value, expected):
    with pytest.raises(GlcError, match=rf"MODEL\.ARGS\.{key} must be {expected}, not {value}"):
        glc.build_model(make_config(name, f"MODEL.ARGS.{key}", value))
