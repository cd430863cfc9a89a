"""Gaze forecasting, in which the labels lie DATA.FORECAST frames after the input frames."""

from pathlib import Path

import numpy as np
import pytest
import torch

import glc
from glc.cli import main
from glc.config import override_config
from glc.datasets.build import DatasetIndex
from glc.datasets.clips import Split
from glc.datasets.dataset import ClipDataset
from glc.distributed import DistributedContext
from glc.engine.evaluators import build_evaluator
from glc.provenance import Provenance
from tests.helpers.common import make_tiny_argv, make_tiny_config
from tests.helpers.videos import read_frame_index, write_indexed_video

FORECAST = ["DATA.FORECAST", 8]
CENTER_PRIOR = ["MODEL.MODEL_NAME", "center_prior"]


@pytest.fixture(scope="module")
def indexed_root(tmp_path_factory):
    """Five seconds at 30 fps, in which both the pixels and the gaze encode the frame index."""
    root = tmp_path_factory.mktemp("indexed")
    times_ms = np.round(np.arange(150) * 1000 / 30)
    for split, offset in [("train", 0.5), ("test", 0.6)]:  # so that the two recordings differ
        write_indexed_video(root / split / "r/v.mp4", times_ms + 1000 * offset)
        rows = [f"{time / 1000 + offset},{i / 1000},{offset}" for i, time in enumerate(times_ms)]
        (root / split / "r/gaze.csv").write_text("\n".join(["time_s,x,y", *rows]))
    return root


def decode_frame_and_label_indices(sample):
    frame_indices = [read_frame_index(frame.numpy()) for frame in sample.frames]
    return frame_indices, (1000 * sample.gaze[:, 0]).round().tolist()


@pytest.mark.parametrize("use_pack", [False, True])
def test_ego4d_forecast_config_follows_the_published_protocol(indexed_root, tmp_path, use_pack):
    overrides = ["DATA.DATASET", "recordings", "DATA.PATH_PREFIX", indexed_root]
    overrides += ["DATA.FRAMING", "whole", "DATA.RANDOM_FLIP", False]
    overrides += ["DATA.TRAIN_JITTER_SCALES", "[256,256]"]
    if use_pack:
        overrides += ["DATA.PACK_DIR", tmp_path, "DATA_LOADER.NUM_WORKERS", 0]
        main(["pack", "--cfg", "ego4d/forecast.yaml", *map(str, overrides)])
    cfg = glc.load_config("ego4d/forecast.yaml", overrides)

    frames, labels = decode_frame_and_label_indices(glc.build_dataset(cfg, "test")[0])
    assert frames == [*range(22, 86, 9)]
    assert labels == [*range(86, 150, 9)]
    train_dataset = glc.build_dataset(cfg, "train")
    for epoch in range(4):
        frames, labels = decode_frame_and_label_indices(train_dataset[epoch, 0])
        assert frames[0] <= 22
        assert labels == [frame + 64 for frame in frames]
    if use_pack:
        with pytest.raises(glc.GlcError, match=r"DATA\.FORECAST 64, but the config has 0"):
            glc.build_dataset(override_config(cfg, ["DATA.FORECAST", 0]), "test")


def test_forecast_setting_is_read_from_the_weights(recordings, tmp_path):
    glc.train(make_tiny_config(recordings, tmp_path, *CENTER_PRIOR, *FORECAST))
    metrics = glc.test(make_tiny_config(recordings, tmp_path, *CENTER_PRIOR))
    assert metrics["protocol"] == "forecast"
    assert 0.01 <= metrics["threshold"] <= 0.07
    assert (tmp_path / "predictions.png").exists()
    argv = make_tiny_argv(recordings, tmp_path, *CENTER_PRIOR, "TEST.PROTOCOL", "dense")
    with pytest.raises(SystemExit, match=r"(?i)dense.*forecast|forecast.*dense"):
        main(["test", *argv])


def test_forecast_longer_than_every_clip_is_rejected(recordings):
    cfg = make_tiny_config(recordings, "unused", "DATA.FORECAST", 28)
    assert len(glc.build_dataset(cfg, "train")) == 10
    with pytest.raises(glc.GlcError, match=r"span 1\.50 s, but the longest clip spans 1\.46 s"):
        glc.build_dataset(override_config(cfg, ["DATA.FORECAST", 29]), "train")


class SquareFrameSource:
    """Black frames with a white square at the gaze position."""

    def read(self, clip, frame_indices):
        frames = np.zeros((len(frame_indices), 32, 32, 3), np.uint8)
        for frame, (x, y) in zip(frames, np.int32(32 * clip.gaze.xy[frame_indices]), strict=True):
            frame[y - 2 : y + 3, x - 2 : x + 3] = 255
        return list(frames)


def make_moving_square_dataset(cfg, clip_count, seed, training):
    """Return clips in which the gaze target moves right by 0.03 of the width in each frame."""
    starts = np.random.default_rng(seed).uniform(0.1, (0.45, 0.9), (clip_count, 2))
    clips = []
    for index, start in enumerate(starts):
        xy = np.float32(start + np.arange(16)[:, None] * (0.03, 0))
        gaze = glc.Gaze(xy, np.full(16, glc.GazeType.FIXATION, np.uint8))
        clips.append(glc.Clip(str(index), str(index), Path(), 0, 24, (32, 32), gaze))
    return ClipDataset(cfg, Split(clips), SquareFrameSource(), training)


@pytest.mark.slow
def test_forecast_model_learns_motion_and_beats_center_prior():
    overrides = [*FORECAST, "DATA.RANDOM_FLIP", False, "DATA.TRAIN_JITTER_SCALES", "[32,32]"]
    cfg = make_tiny_config("", "unused", *overrides)
    train_dataset = make_moving_square_dataset(cfg, 640, seed=0, training=True)
    test_dataset = make_moving_square_dataset(cfg, 24, seed=1, training=False)
    torch.manual_seed(0)
    model = glc.build_model(cfg)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for batch in torch.utils.data.DataLoader(train_dataset, 8):
        optimizer.zero_grad()
        model.loss(batch).mean().backward()
        optimizer.step()
    # The prior is fitted to the test labels, which is its best case.
    prior = glc.build_model(override_config(cfg, CENTER_PRIOR))
    prior.fit_points(test_dataset.get_test_windows(index)[0].gaze.xy for index in range(24))

    def evaluate_model(model):
        evaluator = build_evaluator(cfg, DatasetIndex())
        context = DistributedContext(torch.device("cpu"))
        sums = evaluator.compute_sums(model.eval(), test_dataset, context)
        return evaluator.reduce_sums(sums, test_dataset, Provenance())

    model_metrics = evaluate_model(model)
    prior_metrics = evaluate_model(prior)
    assert model_metrics["f1_full"] > 2 * prior_metrics["f1_full"]
    assert model_metrics["nss"] > 2 * prior_metrics["nss"]
    assert model_metrics["peak_distance"] < 0.12  # the square moves 0.24 from input to label
