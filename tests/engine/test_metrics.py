"""Plugin metrics, frames.csv, TRAIN.SELECT_METRIC and per-source scores, through the engine."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import glc
from glc.config import override_config
from glc.datasets.clips import Camera, Gaze
from glc.engine.crossval import cross_validate
from glc.engine.results import Result
from glc.metrics.gaze import COLUMN_INDICES, GAZE_METRICS, MeanMetric
from glc.metrics.plugins import PLUGIN_METRICS, RESERVED_NAME_PATTERN
from glc.metrics.sources import average_over_sources
from glc.weights import read_weights
from tests.helpers.common import ROOT, make_tiny_config
from tests.helpers.processes import read_log_records

PRIOR = ["MODEL.MODEL_NAME", "center_prior"]
PROTOCOLS = ["paper", "dense"]


@pytest.fixture
def cfg(tiny_run, tmp_path):
    weights = ["TEST.CHECKPOINT_FILE_PATH", f"{tiny_run.OUTPUT_DIR}/model.safetensors"]
    return override_config(tiny_run, [*weights, "OUTPUT_DIR", tmp_path])


@pytest.fixture
def stored_crossval_cfg(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/v2", tmp_path / "copy"))
    (path,) = Path("crossval").glob("results/*/config.yaml")
    return glc.load_config(path)


def run_test(cfg, *overrides):
    cfg = override_config(cfg, list(overrides))
    return Result.read(cfg.output_directory / glc.test(cfg)["folder"])


def edit_clips(cfg, edit):
    """Return `cfg` with a reader that yields `edit(index, clip)` for each clip."""
    splits = {name: glc.build_dataset(cfg, name).clips for name in ("train", "test")}

    @glc.register_dataset("edited")
    def read_clips(cfg, split):
        return [edit(index, clip) for index, clip in enumerate(splits.get(split, []))]

    return override_config(cfg, ["DATA.DATASET", "edited"])


def register_gaze_coordinate(name, axis, **options):
    glc.register_metric(name, **options)(lambda predicted, labels, gaze: gaze[:, axis])


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_frames_csv_has_each_scored_frame_in_video_coordinates(cfg, protocol):
    names = ["007", "NA", "=1+1", "'quoted", "1e3"]

    def rename_and_trim(index, clip):
        return replace(
            clip,
            name=names[index % 5],
            participant=names[index % 5],
            start=4,
            times=None,
            gaze=Gaze(clip.gaze.xy[4:], clip.gaze.type[4:]),
            camera=Camera((0.5, 0.5)) if index == 0 else None,
        )

    original = glc.build_dataset(cfg, "test").clips[1]
    result = run_test(edit_clips(cfg, rename_and_trim), "TEST.PROTOCOL", protocol)
    frames = result.read_frames()
    assert " ".join(frames.columns[:9]) == (
        "clip recording participant frame time_s gaze_x gaze_y predicted_x predicted_y"
    )
    assert frames["clip"].unique().tolist() == frames["participant"].unique().tolist() == names
    assert "\n'=1+1," in (cfg.output_directory / "frames.csv").read_text()
    assert len(frames) == result.metrics["frames"]
    mean_metrics = [name for name, metric in GAZE_METRICS.items() if isinstance(metric, MeanMetric)]
    assert frames.columns[9:].tolist() == [*mean_metrics, "error_px", "mass_radius_px"]
    for name in mean_metrics:
        assert frames[name].mean() == pytest.approx(result.metrics[name], abs=1e-4), name

    rows = frames[frames["clip"] == "NA"]
    assert rows["error_degrees"].isna().all()
    np.testing.assert_allclose(rows[["gaze_x", "gaze_y"]], original.gaze.xy[rows.frame], atol=1e-6)
    np.testing.assert_allclose(rows.time_s, rows.frame / original.fps, atol=1e-6)
    columns = {*result.metrics, *frames, *pd.read_csv(result.directory / "clips.csv")}
    assert [name for name in columns if not RESERVED_NAME_PATTERN.fullmatch(name)] == []


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_frames_csv_maps_cropped_prediction_to_frame(recordings, tmp_path, protocol):
    overrides = [*PRIOR, "DATA.FRAMING", "center_crop", "TEST.PROTOCOL", protocol]
    cfg = make_tiny_config(recordings, tmp_path, *overrides)
    x, y = glc.load(glc.train(cfg)).mean.tolist()
    result = run_test(cfg)
    points = result.read_frames()[["predicted_x", "predicted_y"]]
    np.testing.assert_allclose(points - [0.5 + (x - 0.5) * 3 / 4, y], 0, atol=0.02)
    assert result.metrics["auc_shuffled"] == pytest.approx(0.5, abs=0.03)


def test_shuffled_auc_is_null_with_one_recording(cfg):
    result = run_test(edit_clips(cfg, lambda index, clip: replace(clip, recording="only")))
    assert result.metrics["auc_shuffled"] is None
    assert "auc_shuffled" not in result.get_metrics()


def test_shuffled_auc_is_independent_of_batch_size(cfg, model):
    first, second = (
        glc.evaluate(model, override_config(cfg, ["TEST.BATCH_SIZE", size])) for size in (1, 4)
    )
    assert first["auc_shuffled"] == pytest.approx(second["auc_shuffled"], abs=1e-6)


def test_results_with_different_plugin_metrics_compare_without_plugin(cfg, tmp_path):
    register_gaze_coordinate("extra", 0)
    register_gaze_coordinate("shared", 0, higher_is_better=False)
    directory = run_test(cfg).directory
    PLUGIN_METRICS.entries.clear()
    register_gaze_coordinate("shared", 1)
    reference_directory = run_test(cfg, "OUTPUT_DIR", tmp_path / "other").directory
    PLUGIN_METRICS.entries.clear()

    result = Result.read(directory)
    reference = Result.read(reference_directory)
    assert result.get_metrics().keys() - reference.get_metrics().keys() == {"extra"}
    metric = result.get_metrics()["shared"]
    assert not metric.higher_is_better
    difference, interval = metric.compute_difference(result.sums, reference.sums, result.groups)
    assert difference == pytest.approx(result.metrics["shared"] - reference.metrics["shared"])
    assert interval[0] < difference < interval[1]


def test_earlier_result_has_no_new_metrics_or_frames():
    (directory,) = ROOT.glob("tests/fixtures/v2/run/results/paper-*")
    result = Result.read(directory)
    assert GAZE_METRICS.keys() - result.get_metrics().keys() == {"cc", "sim", "kl", "auc_shuffled"}
    assert result.split_by_source() == {}
    with pytest.raises(glc.GlcError, match=r"no frames\.csv.*`glc test` again"):
        result.read_frames()


def test_crossval_omits_metric_that_one_stored_fold_lacks(stored_crossval_cfg):
    Path("crossval/fold_0_of_2/metrics.json").unlink()
    scores = cross_validate(stored_crossval_cfg)
    assert "cc" in json.loads(Path("crossval/fold_0_of_2/metrics.json").read_text())
    assert not {"cc", "auc_shuffled"} & {*scores, *scores["differences"]}
    assert not Path("crossval/frames.csv").exists()
    assert scores["coverage_90"] is None


def test_crossval_refit_tests_stored_folds_again_without_retraining(stored_crossval_cfg):
    paths = list(Path("crossval").glob("fold_*/model.safetensors"))
    expected = [path.stat().st_mtime_ns for path in paths]
    scores = cross_validate(stored_crossval_cfg, refit=True)
    assert [path.stat().st_mtime_ns for path in paths] == expected
    assert len(paths) == 2
    assert read_weights("crossval").provenance.calibration.frame_count == scores["frames"]


def test_crossval_scores_stored_folds_again_for_plugin_metric(stored_crossval_cfg):
    register_gaze_coordinate("height", 1)
    scores = cross_validate(stored_crossval_cfg)
    frames = pd.read_csv("crossval/frames.csv")
    assert len(frames) == scores["frames"]
    assert scores["height"] == pytest.approx(frames.gaze_y.mean(), abs=1e-5)
    assert scores["auc_shuffled"] == pytest.approx(frames.auc_shuffled.mean(), abs=1e-5)
    assert scores["center_prior"]["auc_shuffled"] == pytest.approx(0.5, abs=0.03)
    assert scores["differences"]["height"]["value"] == 0
    assert [name for name in scores if not RESERVED_NAME_PATTERN.fullmatch(name)] == ["height"]


@pytest.mark.parametrize("has_results", [True, False])
def test_crossval_replaces_outputs_of_earlier_release(stored_crossval_cfg, has_results):
    if not has_results:
        shutil.rmtree("crossval/results")
    cross_validate(stored_crossval_cfg)
    assert list(Path("crossval").rglob("*.kept*")) == []


@pytest.mark.parametrize(("higher_is_better", "expected_epoch"), [(True, 1), (False, 2)])
def test_select_metric_keeps_best_epoch(recordings, tmp_path, higher_is_better, expected_epoch):
    values = iter([3.0, 1.0, 2.0])  # and then 0 for the final weights

    @glc.register_metric("scripted", higher_is_better)
    def get_next_value(log_probabilities, labels, gaze):
        return torch.full([len(gaze)], next(values, 0.0))

    overrides = ["TRAIN.SELECT_METRIC", "scripted", "DATA.VAL_FRACTION", 0.2, "SOLVER.MAX_EPOCH", 3]
    weights = read_weights(glc.train(make_tiny_config(recordings, tmp_path, *overrides)))
    assert [record["scripted"] for record in read_log_records(tmp_path, "val")] == [3, 1, 2]
    assert weights.provenance.validation["epoch"] == expected_epoch


@pytest.mark.parametrize(
    ("name", "val_fraction", "message"),
    [
        ("nsss", 0.2, "not a metric of TASK gaze.*nss"),
        ("top1", 0.2, "not a metric of TASK gaze"),
        ("nss", 0, "no validation split"),
        ("error_degrees", 0.2, "camera is known"),
        ("auc_shuffled", 0.1, "two recordings"),
    ],
)
def test_select_metric_is_checked_before_training(
    recordings, tmp_path, name, val_fraction, message
):
    overrides = ["TRAIN.SELECT_METRIC", name, "DATA.VAL_FRACTION", val_fraction]
    with pytest.raises(glc.GlcError, match=message):
        glc.train(make_tiny_config(recordings, tmp_path, *overrides))
    assert not (tmp_path / "log.jsonl").exists()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_mixture_scores_are_mean_of_separately_tested_sources(
    cfg, model, recordings, tmp_path, protocol, capsys
):
    cfg = override_config(cfg, ["TEST.PROTOCOL", protocol])
    for split in ("train", "test"):
        for index, directory in enumerate(sorted((recordings / split).iterdir())):
            source = "small" if index < 2 else "large"
            shutil.copytree(directory, tmp_path / source / split / directory.name)
    expected = {}
    sources = {}
    for source in ("small", "large"):
        source_cfg = override_config(cfg, ["DATA.PATH_PREFIX", tmp_path / source])
        expected[source] = glc.evaluate(model, source_cfg)
        sources[source] = {"DATASET": "recordings", "PATH_PREFIX": str(tmp_path / source)}
    result = run_test(cfg, "DATA.PATH_PREFIX", "", "DATA.SOURCES", sources)
    parts = result.split_by_source()
    assert parts.keys() == expected.keys()
    for name in ("f1", "nss", "auc_shuffled", *["information_gain"] * (protocol == "dense")):
        values = [scores[name] for scores in expected.values()]
        actual = [parts[source].metrics[name] for source in expected]
        assert actual == pytest.approx(values, abs=1e-4)
        assert result.metrics[name] == pytest.approx(np.mean(values), abs=1e-4)
    assert result.metrics["frames"] == sum(scores["frames"] for scores in expected.values())
    assert len(parts["small"].read_frames()) == expected["small"]["frames"]

    nss = result.get_metrics()["nss"]
    totals = nss.select_clip_statistics(result.sums).sum(0)
    assert nss.reduce(totals) == pytest.approx(result.metrics["nss"])
    labels = [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:5]]
    assert labels == ["source", "large", "small", "mean"]


def test_mixture_interval_is_that_of_unweighted_mean():
    sums = np.zeros((40, len(COLUMN_INDICES)))
    sums[:, COLUMN_INDICES["frames"]] = [100] * 20 + [1] * 20
    sums[20:, COLUMN_INDICES["nss"]] = 2
    metric = average_over_sources(GAZE_METRICS["nss"], ["long"] * 20 + ["short"] * 20)
    assert metric.compute_interval(sums, list(map(str, range(40)))) == pytest.approx([1, 1])
