"""Unreadable clips, and NaN or Inf in a step."""

import math
import shutil

import av
import numpy as np
import pytest
import torch

import glc
from glc.datasets.frame_sources import VideoFrameSource
from glc.engine.checkpointer import Checkpointer
from glc.engine.optimizer import (
    get_optimizer_state,
)
from glc.models.interface import GazeModel
from glc.weights import read_weights
from tests.helpers import toy_model
from tests.helpers.common import make_tiny_config
from tests.helpers.processes import (
    read_final_weights,
    read_log_records,
)
from tests.helpers.training import build_trainer, load_batch


def make_videos_unreadable(monkeypatch, broken):
    read = VideoFrameSource.read

    def failing(source, clip, numbers):
        if clip.recording.endswith(broken):
            raise glc.GlcError(f"{clip.video} is corrupt.")
        return read(source, clip, numbers)

    monkeypatch.setattr(VideoFrameSource, "read", failing)


def test_unreadable_clip_is_logged_counted_and_skipped(train, tmp_path, monkeypatch, log_capture):
    make_videos_unreadable(monkeypatch, "003")
    monkeypatch.setenv("TOY_CLIP_LOG", str(tmp_path / "clips"))
    run = train("run", *toy_model.OVERRIDES, "DATA.MAX_UNREADABLE", 0.1)
    assert (
        len({r.created for r in log_capture.records if "Skipping synthetic_train_003" in r.message})
        == 1
    )
    assert (
        read_log_records(run)[-1]["unreadable_clips"] == 1
        and len(read_final_weights(run)["fitted"]) == 9
    )
    seen = np.bincount(np.loadtxt(tmp_path / "clips", int))
    assert seen.tolist() == [2, 2, 2, 0, 2, 2, 2, 2, 2, 2]


def test_too_many_unreadable_clips_raise(train, monkeypatch):
    make_videos_unreadable(monkeypatch, ("003", "007"))
    with pytest.raises(glc.GlcError, match=r"(?s)_007.*2 of 10 training.*MAX_UNREADABLE allows 10"):
        train("run", *toy_model.OVERRIDES, "DATA.MAX_UNREADABLE", 0.1)


def test_partly_corrupt_video_is_skipped(recordings, tmp_path):
    data = shutil.copytree(recordings, tmp_path / "data")
    video = data / "train/synthetic_train_003/video.mp4"
    content = bytearray(video.read_bytes())
    with av.open(video) as container:
        for packet in [packet for packet in container.demux() if packet.size][8:]:
            content[packet.pos : packet.pos + packet.size] = bytes(packet.size)
    video.write_bytes(content)
    settings = [*toy_model.OVERRIDES, "DATA.MAX_UNREADABLE", 0.1]
    glc.train(make_tiny_config(data, tmp_path / "run", *settings))
    assert read_log_records(tmp_path / "run")[-1]["unreadable_clips"] == 1


@pytest.mark.parametrize("method", ["adamw", "sgd"])
@pytest.mark.parametrize("overflow_in", ["activations", "gradient"])
def test_non_finite_step_changes_no_state(recordings, tmp_path, method, overflow_in):
    overrides = [*toy_model.NOISY_OVERRIDES, "SOLVER.OPTIMIZING_METHOD", method]
    cfg = make_tiny_config(recordings, tmp_path, *overrides, "SOLVER.WARMUP_EPOCHS", 0)
    batch = load_batch(cfg)
    states = []
    for scales in ([1, 1], [math.inf, 1, math.inf, 1]):
        trainer = build_trainer(cfg)
        layer = trainer.model.encoder[0]
        for scale in scales:
            if overflow_in == "gradient":
                hook = layer.bias.register_hook(lambda gradient, scale=scale: gradient * scale)
            else:
                hook = layer.register_forward_hook(lambda _, __, x, scale=scale: x * scale)
            with hook:
                assert trainer.train_step([batch], 3).is_finite == (scale == 1)
        state = trainer.model.state_dict() | get_optimizer_state(trainer.optimizer, trainer.model)
        states.append({k: v for k, v in state.items() if "num_batches_tracked" not in k})
    torch.testing.assert_close(*states, rtol=0, atol=0)


def inject_nan_losses(monkeypatch, is_bad):
    loss, calls = GazeModel.loss, iter(range(10**6))
    monkeypatch.setattr(
        GazeModel, "loss", lambda *given: loss(*given) * (math.nan if is_bad(next(calls)) else 1)
    )


def test_single_nan_step_is_skipped_and_counted(train, monkeypatch, log_capture):
    inject_nan_losses(monkeypatch, lambda step: step == 4)
    run = train("run", *toy_model.OVERRIDES)
    assert [record["skipped_steps"] for record in read_log_records(run)] == [0, 1]
    assert math.isfinite(read_log_records(run)[1]["loss"]) and "Skipped 1 step" in log_capture.text


@pytest.mark.parametrize(("epochs", "first_bad", "limit"), [(1, 0, 2), (2, 1, 4), (30, 1, 30)])
def test_repeated_nan_steps_raise(train, tmp_path, monkeypatch, epochs, first_bad, limit):
    inject_nan_losses(monkeypatch, lambda step: step >= first_bad)
    with pytest.raises(glc.GlcError, match=f"NaN or Inf in {limit} step"):
        train("run", *toy_model.OVERRIDES, "SOLVER.MAX_EPOCH", epochs)
    assert not (tmp_path / "run/model.safetensors").exists()
    for checkpoint in map(read_weights, Checkpointer(tmp_path / "run").list_checkpoints()):
        assert all(
            t.isfinite().all() for t in (checkpoint.tensors | checkpoint.optimizer_state).values()
        )
