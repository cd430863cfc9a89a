import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import glc
from glc.config import override_config
from glc.datasets.synthetic import write_action_dataset
from glc.engine.crossval import cross_validate
from glc.engine.results import Result, read_run_results
from glc.engine.signature import RunSignature
from glc.metrics.gaze import reduce_clip_sums
from glc.provenance import Provenance
from tests.helpers.common import ROOT, make_tiny_config

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture
def cfg(tiny_run, tmp_path):
    weights = ["TEST.CHECKPOINT_FILE_PATH", f"{tiny_run.OUTPUT_DIR}/model.safetensors"]
    return override_config(tiny_run, [*weights, "OUTPUT_DIR", tmp_path])


def copy_stored_result(destination):
    """Copy a result that has no `columns` array and no `synthetic` key."""
    (directory,) = FIXTURES.glob("v2/run/results/paper-*")
    return shutil.copytree(directory, destination / "results" / directory.name)


def read_arrays(directory):
    with np.load(directory / "sums.npz") as file:
        return dict(file)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_result_without_column_names_reduces_to_stored_metrics(version):
    (directory,) = FIXTURES.glob(f"{version}/run/results/paper-*")
    result = Result.read(directory)
    actual = reduce_clip_sums(result.sums, result.groups)
    del actual["f1_interval_note"]
    assert actual == pytest.approx({name: result.metrics[name] for name in actual})


def test_result_reads_columns_by_name(cfg, tmp_path):
    directory = tmp_path / glc.test(cfg)["folder"]
    expected = Result.read(directory).sums
    arrays = read_arrays(directory)
    reordered = {
        "columns": ["unknown_metric", *arrays["columns"][::-1]],
        "sums": np.column_stack([np.ones(5), arrays["sums"][:, ::-1]]),
    }
    np.savez(directory / "sums.npz", **arrays | reordered)
    np.testing.assert_array_equal(Result.read(directory).sums, expected)


def test_new_metric_is_reported_without_changing_stored_results(cfg, tmp_path, capsys):
    expected = glc.test(cfg)
    glc.register_metric("mass")(lambda predicted, labels, gaze: predicted.exp().sum((1, 2)))

    (stored,) = read_run_results(tmp_path)
    scores = reduce_clip_sums(stored.sums, stored.groups)
    assert "mass" not in scores
    assert scores == {name: expected[name] for name in scores}

    actual = glc.test(cfg)
    assert actual.pop("mass") == pytest.approx(1)
    assert actual["folder"] == expected["folder"]
    assert actual["nss"] == expected["nss"]
    assert pd.read_csv(tmp_path / "clips.csv")["mass"].tolist() == pytest.approx([1] * 5)
    assert "mass" in capsys.readouterr().out


@pytest.mark.parametrize("dataset", ["recordings", "egtea"])
def test_result_without_synthetic_key_recognizes_demo_recordings(dataset, recordings, tmp_path):
    data = recordings
    if dataset == "egtea":
        data = tmp_path / "data"
        write_action_dataset(data, recordings=2, clips=1)
    overrides = ["DATA.DATASET", dataset, "MODEL.MODEL_NAME", "gbvs"]
    metrics = glc.test(make_tiny_config(data, tmp_path, *overrides))
    assert metrics.pop("synthetic")
    (tmp_path / metrics["folder"] / "metrics.json").write_text(json.dumps(metrics))
    assert Result.read(tmp_path / metrics["folder"]).metrics["synthetic"]


@pytest.mark.parametrize(
    "names", [["P01/synthetic_turf", "P02/synthetic_turf"], ["synthetic_test_000", "kitchen"]]
)
def test_result_without_synthetic_key_treats_other_names_as_real(tmp_path, names):
    directory = copy_stored_result(tmp_path)
    np.savez(directory / "sums.npz", **read_arrays(directory) | {"recordings": names})
    assert Result.read(directory).metrics["synthetic"] is False


def test_result_of_newer_format_is_rejected(tmp_path):
    path = Path(copy_stored_result(tmp_path), "metrics.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(glc.GlcError, match=r"format 99.*newer"):
        Result.read(path.parent)


def make_signature(*overrides, start_checksum="a", **checksums):
    cfg = make_tiny_config("", "unused", *overrides)
    checksums = {
        "weights_checksum": "a",
        "labels_checksum": "a",
        "videos_checksum": "a",
    } | checksums
    return RunSignature.from_result(cfg, cfg, Provenance(start_checksum=start_checksum), checksums)


@pytest.mark.parametrize(
    ("overrides", "checksums", "expected"),
    [
        ([], {"weights_checksum": "b"}, "the tested weights"),
        ([], {"labels_checksum": "b"}, "the test clips or labels"),
        ([], {"videos_checksum": "b"}, "the test videos"),
        (["TEST.PROTOCOL", "dense"], {}, "TEST.PROTOCOL is paper in the stored run and dense"),
        (["DATA.SAMPLING_RATE", 7], {}, "DATA.SAMPLING_RATE is 2 in the stored run and 7"),
        (["SOLVER.MAX_EPOCH", 3], {}, "SOLVER.MAX_EPOCH is 2 in the stored run and 3"),
        (["BN.SYNC", True], {}, "BN.SYNC is False in the stored run and True"),
        ([], {"start_checksum": "b"}, "the weights in TRAIN.CHECKPOINT_FILE_PATH"),
        (["TRAIN.CHECKPOINT_FILE_PATH", "b"], {"start_checksum": "b"}, "FILE_PATH is scratch"),
    ],
)
def test_result_signature_reports_each_difference_once(overrides, checksums, expected):
    (message,) = make_signature(*overrides, **checksums).diff(make_signature())
    assert expected in message


def test_result_signature_ignores_unknown_hash_and_moved_initial_weights():
    stored = replace(make_signature(), test_videos=None)
    signature = make_signature("TRAIN.CHECKPOINT_FILE_PATH", "moved", videos_checksum="b")
    assert signature.diff(stored) == []
    assert signature.experiment_key == stored.experiment_key


@pytest.mark.parametrize("damage", ["truncated", "zeroed"])
def test_crossval_scores_fold_with_corrupt_sums_again(tmp_path, monkeypatch, damage):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/v2", tmp_path / "copy"))
    (path,) = Path("crossval").glob("fold_0*/results/*/sums.npz")
    content = path.read_bytes()
    suffix = b"" if damage == "truncated" else bytes(40) + content[98:]
    path.write_bytes(content[:58] + suffix)  # the first member's data starts here
    expected = json.loads(Path("crossval/metrics.json").read_text())
    metrics = cross_validate(glc.load_config(Path("crossval", expected["folder"], "config.yaml")))
    assert metrics["nss"] == pytest.approx(expected["nss"], abs=1e-3)
