import shutil
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
import torch

import glc
from glc.cli import main
from glc.config import override_config
from glc.datasets.build import DatasetIndex
from glc.datasets.clips import Camera
from glc.distributed import DistributedContext
from glc.engine.evaluators import build_evaluator
from glc.provenance import Provenance
from glc.weights import read_weights
from tests.helpers.common import make_tiny_argv, make_tiny_config
from tests.helpers.videos import write_indexed_video

CPU = DistributedContext(torch.device("cpu"))
DENSE = ["TEST.PROTOCOL", "dense"]
PRIOR = ["MODEL.MODEL_NAME", "center_prior"]


@pytest.fixture
def dense_cfg(tiny_run, tmp_path):
    weights = ["TEST.CHECKPOINT_FILE_PATH", f"{tiny_run.OUTPUT_DIR}/model.safetensors"]
    return override_config(tiny_run, [*DENSE, *weights, "OUTPUT_DIR", tmp_path / "run"])


def test_dense_evaluator_scores_predict_output_on_every_fixation(dense_cfg, model, recordings):
    heatmaps = []
    points = []
    gaze = []
    for directory in sorted((recordings / "test").iterdir()):
        fixations = pd.read_csv(directory / "gaze.csv").query("type == 'fixation'")
        prediction = glc.predict(model, directory / "video.mp4", heatmaps=True)
        heatmaps.extend(prediction.heatmaps[fixations.index])
        points.extend(prediction.points[fixations.index] / prediction.size)
        gaze.extend(fixations[["x", "y"]].to_numpy(np.float32))
    log_probabilities = torch.from_numpy(np.stack(heatmaps)).log()
    rows = glc.metrics.compute_frame_scores(log_probabilities, torch.from_numpy(np.stack(gaze)))
    expected = glc.metrics.reduce_clip_sums(rows.numpy(), threshold="full")
    expected["peak_distance"] = np.linalg.norm(np.subtract(points, gaze), axis=1).mean()

    actual = glc.test(dense_cfg)
    assert (actual["protocol"], actual["threshold_from"]) == ("dense", "test")
    assert actual["frames"] == len(gaze) > 100
    for name in ("f1", "threshold", "aae", "nss", "peak_distance"):
        assert actual[name] == pytest.approx(expected[name], abs=1e-4)
    assert len(pd.read_csv(Path(dense_cfg.OUTPUT_DIR, "clips.csv"))) == 5


def test_information_gain_is_zero_for_prior_and_high_for_oracle(recordings, tmp_path):
    class Oracle(glc.GazeModel):
        def predict_windows(self, video, windows):
            gaze = np.array([window.gaze.xy for window in windows])
            return glc.metrics.make_gaze_labels(torch.from_numpy(gaze), (8, 8)).log()

    cfg = make_tiny_config(recordings, tmp_path, *PRIOR, *DENSE)
    glc.train(cfg)
    assert glc.test(cfg)["information_gain"] == pytest.approx(0, abs=1e-4)

    oracle = Oracle().eval()
    oracle.cfg = cfg
    evaluator = build_evaluator(cfg, DatasetIndex())
    dataset = glc.build_dataset(cfg, "test")
    sums = evaluator.compute_sums(oracle, dataset, CPU)
    scores = evaluator.reduce_sums(sums, dataset, Provenance())
    assert scores["f1"] > 0.95
    assert scores["information_gain"] > 3


def test_information_gain_is_null_without_training_split(dense_cfg, recordings, tmp_path, capsys):
    shutil.copytree(recordings / "test", tmp_path / "data/test")
    scores = glc.test(override_config(dense_cfg, ["DATA.PATH_PREFIX", tmp_path / "data"]))
    assert scores["f1"] > 0
    assert scores["information_gain"] is None
    assert "needs the training split" in capsys.readouterr().out


def test_dense_threshold_comes_from_validation_under_paper_protocol(recordings, tmp_path):
    cfg = make_tiny_config(recordings, tmp_path, *PRIOR, *DENSE, "DATA.VAL_FRACTION", 0.3)
    validation = read_weights(glc.train(cfg)).provenance.validation
    scores = glc.test(cfg)
    assert (validation["protocol"], scores["threshold_from"]) == ("paper", "validation")
    assert scores["threshold"] == validation["threshold_full"] != scores["threshold_full"]
    assert scores["f1"] < scores["f1_full"]


def test_dense_evaluator_shards_clips_across_ranks(dense_cfg, model, monkeypatch):
    evaluator = build_evaluator(dense_cfg, DatasetIndex())
    dataset = glc.build_dataset(dense_cfg, "test")
    monkeypatch.setattr(DistributedContext, "all_reduce_sum", lambda self, values: values)
    monkeypatch.setattr(DistributedContext, "all_gather", lambda self, items: items)
    contexts = [replace(CPU, rank=rank, world_size=2) for rank in (0, 1)]
    shards = [evaluator.compute_sums(model, dataset, context) for context in contexts]
    assert [np.count_nonzero(sums[:, 0]) for sums in shards] == [3, 2]
    assert (sum(shards) == evaluator.compute_sums(model, dataset, CPU)).all()


def test_dense_evaluator_gives_same_scores_from_pack(dense_cfg, recordings, tmp_path):
    overrides = [*DENSE, "DATA.PACK_DIR", tmp_path / "pack"]
    main(["pack", *make_tiny_argv(recordings, tmp_path, *overrides)])
    actual = glc.test(override_config(dense_cfg, [*overrides, "DATA.PATH_PREFIX", ""]))
    expected = glc.test(dense_cfg)
    for name in ("f1", "nss", "information_gain"):
        assert actual[name] == expected[name]


@pytest.mark.parametrize("protocol", ["paper", "dense"])
def test_evaluator_is_independent_of_worker_count(tiny_run, model, monkeypatch, protocol):
    monkeypatch.setattr("glc.datasets.loader.MIN_CLIPS_PER_JOB", 2)
    cfg = override_config(tiny_run, ["TEST.PROTOCOL", protocol])
    expected = glc.evaluate(model, cfg)
    assert glc.evaluate(model, override_config(cfg, ["DATA_LOADER.NUM_WORKERS", 2])) == expected


def test_gaze_evaluator_uses_participants_and_cameras(model, tiny_run):
    class CenterModel(glc.GazeModel):
        def forward(self, video):
            gaze = torch.full((len(video), video.shape[2], 2), 0.5)
            return glc.metrics.make_gaze_labels(gaze, (64, 64)).log()

    scores = glc.evaluate(model)
    assert scores["f1_interval"]
    assert "error_degrees" not in scores

    dataset = glc.build_dataset(tiny_run, "test")
    clips = [
        replace(clip, participant=f"P{index % 2}", camera=Camera((0.5, 2 / 3)))
        for index, clip in enumerate(dataset.clips)
    ]
    glc.register_dataset("two_participants")(lambda cfg, split: clips)
    cfg = override_config(tiny_run, ["DATA.DATASET", "two_participants"])
    scores = glc.evaluate(CenterModel(), cfg)
    assert scores["f1_interval"] is None
    assert "participant" in scores["f1_interval_note"]
    gaze = np.concatenate([dataset.get_test_windows(index)[0].gaze.fixations for index in range(5)])
    angles = np.degrees(np.arctan(np.linalg.norm((gaze - 0.5) * (2, 1.5), axis=1)))
    assert scores["error_degrees"] == pytest.approx(angles.mean(), abs=1e-3)


def write_single_keyframe_recording(directory, times_ms):
    """Write a recording whose frames encode their indices."""
    write_indexed_video(directory / "v.mp4", times_ms, options={"g": "9999", "sc_threshold": "0"})
    gaze_x = 0.3 + 0.2 * np.sin(np.arange(len(times_ms)) / 40)
    rows = [f"{time / 1000},{x},0.5" for time, x in zip(times_ms, gaze_x, strict=True)]
    (directory / "gaze.csv").write_text("\n".join(["time_s,x,y", *rows]))


@pytest.mark.parametrize(
    ("command", "protocol"), [("test", "paper"), ("test", "dense"), ("pack", "dense")]
)
def test_single_keyframe_video_is_not_reopened_for_each_clip(
    tmp_path, recordings, monkeypatch, command, protocol
):
    data = tmp_path / "data"
    write_single_keyframe_recording(data / "test/long", np.arange(400) * 100)
    shutil.copytree(recordings / "train/synthetic_train_000", data / "train/short")
    overrides = [*PRIOR, "TEST.PROTOCOL", protocol]
    cfg = make_tiny_config(data, tmp_path / "run", *overrides)
    glc.train(cfg)
    assert len(glc.build_dataset(cfg, "test").clips) == 8

    opened_paths = []
    open_container = av.open

    def record_open(path, *args, **kwargs):
        opened_paths.append(str(path))
        return open_container(path, *args, **kwargs)

    monkeypatch.setattr(av, "open", record_open)
    if command == "pack":
        overrides += ["DATA.PACK_DIR", tmp_path / "pack"]
    main([command, *make_tiny_argv(data, tmp_path / "run", *overrides)])
    # Once for all clips, and once for the first frames: predictions.png or the size estimate.
    assert sum("long" in path for path in opened_paths) == 2


def test_gaze_evaluator_checks_the_output_of_an_overridden_predict_batch(tiny_run):
    class LogitsModel(glc.GazeModel):
        def predict_batch(self, batch, windows):
            return batch.video.float().mean(1)

    with pytest.raises(glc.GlcError, match="must return log-probabilities"):
        glc.evaluate(LogitsModel(), tiny_run)
