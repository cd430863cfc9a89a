import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import av
import numpy as np
import pytest
import torch
import yaml
from torch import nn

import glc
from glc.cli import main
from glc.config import override_config
from glc.datasets.clips import DataIssue, Severity
from glc.engine import tester
from glc.provenance import Provenance
from glc.weights import read_weights
from tests.helpers.common import make_tiny_argv, make_tiny_config

PRIOR = ["MODEL.MODEL_NAME", "center_prior"]


class PlainModule(nn.Module):
    """Wraps a trained model, without any of its attributes."""

    def __init__(self, model, transform_output):
        super().__init__()
        self.model = model
        self.transform_output = transform_output

    def forward(self, video):
        assert video.dtype == torch.float32 and video.max() <= 1
        assert not self.training
        return self.transform_output(self.model(video))


@pytest.fixture
def cfg(tiny_run, tmp_path):
    """A config that tests the weights of `tiny_run` into a new directory."""
    weights = ["TEST.CHECKPOINT_FILE_PATH", f"{tiny_run.OUTPUT_DIR}/model.safetensors"]
    return override_config(tiny_run, [*weights, "OUTPUT_DIR", tmp_path / "out"])


@pytest.fixture
def overlapping_data(recordings, tmp_path):
    """A dataset whose test split has a renamed copy of, and a link to, training recordings."""
    data = shutil.copytree(recordings, tmp_path / "data")
    shutil.copytree(data / "train/synthetic_train_003", data / "test/renamed")
    (data / "test/linked").symlink_to(data / "train/synthetic_train_004")
    return data


# glc.test


@pytest.mark.parametrize(
    "change", [{"SAMPLING_RATE": 7}, {"TARGET_FPS": 8}, {"TRAIN_JITTER_SCALES": [40, 40]}]
)
def test_tester_takes_input_settings_from_weights_over_config_file(recordings, tmp_path, change):
    cfg = make_tiny_config(recordings, tmp_path, *PRIOR, "DATA.FRAMING", "center_crop")
    glc.train(cfg)
    document = yaml.safe_load((tmp_path / "config.yaml").read_text())
    document["DATA"] |= change
    (tmp_path / "other.yaml").write_text(yaml.safe_dump(document))
    actual = glc.test(glc.load_config(tmp_path / "other.yaml"))
    expected = glc.test(cfg)
    assert (actual["frames"], actual["nss"]) == (expected["frames"], expected["nss"])
    assert actual["departures"] == {}


def test_tester_applies_and_records_input_overrides(cfg, capsys):
    scores = glc.test(override_config(cfg, ["DATA.SAMPLING_RATE", 7, "DATA.LABEL_LAG", 1]))
    assert "DATA.SAMPLING_RATE was 7 in this test, and 2 in training" in capsys.readouterr().out
    assert json.loads(Path(cfg.OUTPUT_DIR, "metrics.json").read_text())["departures"] == {
        "DATA.SAMPLING_RATE": {"trained": 2, "tested": 7},
        "DATA.LABEL_LAG": {"trained": 0, "tested": 1},
    }
    assert scores["nss"] != glc.test(cfg)["nss"]


def test_tester_takes_input_settings_from_config_for_bare_state_dict(cfg, model, tmp_path):
    state_dict = {f"module.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.save({"state_dict": state_dict}, tmp_path / "bare.pt")
    scores = glc.test(override_config(cfg, ["TEST.CHECKPOINT_FILE_PATH", tmp_path / "bare.pt"]))
    assert scores["nss"] == glc.test(cfg)["nss"]


@pytest.mark.parametrize(("skip_count", "expected"), [(0, "egtea_split1"), (15, None)])
def test_tester_names_published_split_only_if_complete(
    recordings, tmp_path, monkeypatch, skip_count, expected
):
    clips = glc.build_dataset(make_tiny_config(recordings), "test").clips
    issue = DataIssue(name="lost", message="it has no gaze", severity=Severity.SKIPPED)
    name = f"skips_{skip_count}"
    glc.register_dataset(name)(lambda cfg, split: clips + [issue] * skip_count)
    monkeypatch.setattr(tester, "find_published_split", lambda split, checksum: "egtea_split1")
    cfg = make_tiny_config(recordings, tmp_path, "DATA.DATASET", name, "MODEL.MODEL_NAME", "gbvs")
    assert glc.test(cfg)["split"] == expected


def test_tester_records_synthetic_by_marker_and_not_by_name(cfg, recordings, tmp_path):
    assert glc.test(cfg)["synthetic"] is True
    shutil.copytree(recordings / "test", tmp_path / "data/test")
    scores = glc.test(override_config(cfg, ["DATA.PATH_PREFIX", tmp_path / "data"]))
    assert scores["synthetic"] is False


def test_tester_classifies_study_named_synthetic_as_real(cfg, recordings, tmp_path):
    source = recordings / "test/synthetic_test_000"
    shutil.copytree(source, tmp_path / "data/test/P01/synthetic_turf")
    scores = glc.test(override_config(cfg, ["DATA.PATH_PREFIX", tmp_path / "data"]))
    assert scores["synthetic"] is False


def test_tester_checks_output_directory_before_decoding(cfg, tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # permissions would not stop root
    monkeypatch.setattr(av, "open", None)
    with pytest.raises(glc.GlcError, match=r"OUTPUT_DIR.*file/run"):
        glc.test(override_config(cfg, ["OUTPUT_DIR", tmp_path / "file/run"]))


def test_tester_configures_allocator(cfg, monkeypatch):
    monkeypatch.setattr(tester, "reuse_freed_memory", Mock())
    glc.test(cfg)
    tester.reuse_freed_memory.assert_called_once()


# The check for training clips


def test_overlap_check_rejects_training_clips_unless_allowed(cfg, overlapping_data, capsys):
    assert glc.test(cfg)["training_clips"] == 0
    cfg = override_config(cfg, ["DATA.PATH_PREFIX", overlapping_data])
    with pytest.raises(glc.GlcError, match=r"2 of the 7 clips .* share frames"):
        glc.test(cfg)
    scores = glc.test(override_config(cfg, ["TEST.ALLOW_TRAINING_CLIPS", True]))
    assert scores["training_clips"] == 2
    assert "2 of these clips were trained on" in capsys.readouterr().out


def test_overlap_check_works_on_pack_without_source(overlapping_data, tmp_path):
    overrides = ["DATA.PACK_DIR", tmp_path / "pack"]
    main(["pack", *make_tiny_argv(overlapping_data, "unused", *overrides)])
    shutil.rmtree(overlapping_data)
    cfg = make_tiny_config("", tmp_path / "run", *PRIOR, *overrides)
    glc.train(cfg)
    with pytest.raises(glc.GlcError, match="2 of the 7 clips"):
        glc.test(cfg)


def save_without_clip_ids(path, model):
    """Save weights that identify their training split only by its checksum, as format 1 does."""
    checksum = model.provenance.train_split_checksum
    glc.save_weights(path, model, Provenance(train_split_checksum=checksum))


def test_overlap_check_recovers_clip_ids_from_training_split(cfg, overlapping_data, tmp_path):
    model = glc.load(cfg.TEST.CHECKPOINT_FILE_PATH)
    model.cfg.DATA.PATH_PREFIX = "moved"
    path = tmp_path / "old.safetensors"
    save_without_clip_ids(path, model)
    assert read_weights(path).provenance.training_clips is None
    overrides = ["TEST.CHECKPOINT_FILE_PATH", path, "DATA.PATH_PREFIX", overlapping_data]
    cfg = override_config(cfg, overrides)
    with pytest.raises(glc.GlcError, match="2 of the 7 clips"):
        glc.test(cfg)
    (overlapping_data / "test/linked").unlink()
    shutil.rmtree(overlapping_data / "train")
    assert glc.test(cfg)["training_clips"] is None  # unknown, as opposed to 0


def test_overlap_check_recovers_validation_clips(recordings, tmp_path):
    data = shutil.copytree(recordings, tmp_path / "data")
    shutil.rmtree(data / "test")
    shutil.copytree(recordings / "train", data / "test")
    cfg = make_tiny_config(recordings, tmp_path / "run", *PRIOR, "DATA.VAL_FRACTION", 0.3)
    path = glc.train(cfg)
    save_without_clip_ids(path, glc.load(path))
    with pytest.raises(glc.GlcError, match="10 of the 10 clips"):
        glc.test(override_config(cfg, ["DATA.PATH_PREFIX", data]))


def test_overlap_check_allows_only_disjoint_frame_ranges_of_training_video(recordings, tmp_path):
    video = recordings / "train/synthetic_train_000/video.mp4"

    @glc.register_dataset("neighbors")
    def read_clips(cfg, split):
        for start in {"train": [0, 5], "val": [], "test": [14, 15]}[split]:
            gaze = glc.Gaze(np.full((10, 2), 0.5, np.float32), np.ones(10, np.uint8))
            yield glc.Clip(f"{split}{start}", "one", video, start, 24, (128, 96), gaze)

    cfg = make_tiny_config(recordings, tmp_path, *PRIOR, "DATA.DATASET", "neighbors")
    glc.train(cfg)
    with pytest.raises(glc.GlcError, match=r"1 of the 2 clips .* such as test14"):
        glc.test(cfg)


# glc.evaluate


@pytest.mark.parametrize("protocol", ["paper", "dense"])
def test_evaluate_matches_tester_for_model_and_plain_module(cfg, model, protocol):
    cfg = override_config(cfg, ["TEST.PROTOCOL", protocol])
    expected = glc.test(cfg)
    actual = glc.evaluate(model, cfg)
    assert actual == {name: expected[name] for name in actual}
    assert actual["protocol"] == protocol
    for transform_output in (torch.clone, torch.exp, lambda output: output + 7):
        module = PlainModule(model, transform_output)
        assert glc.evaluate(module, cfg)["nss"] == pytest.approx(expected["nss"], abs=1e-3)
        assert module.training


def scale_to_unit_maximum(log_probabilities):
    return (log_probabilities - log_probabilities.amax((2, 3), keepdim=True)).exp()


def test_evaluate_normalizes_map_in_unit_range(cfg, model):
    expected = pytest.approx(glc.evaluate(model, cfg)["log2_likelihood"], abs=1e-4)
    module = PlainModule(model, scale_to_unit_maximum)
    assert glc.evaluate(module, cfg)["log2_likelihood"] == expected
    assert glc.evaluate(module, cfg, output="logits")["log2_likelihood"] != expected
    module = PlainModule(model, lambda output: 255 * scale_to_unit_maximum(output))
    assert glc.evaluate(module, cfg, output="probabilities")["log2_likelihood"] == expected
    with pytest.raises(glc.GlcError, match="negative value"):
        glc.evaluate(PlainModule(model, torch.clone), cfg, output="probabilities")
    with pytest.raises(glc.GlcError, match="but got 'map'"):
        glc.evaluate(module, cfg, output="map")


@pytest.mark.parametrize("transforms", [(torch.exp, torch.clone), (torch.clone, torch.exp)])
def test_evaluate_rejects_batch_that_contradicts_first(cfg, model, transforms):
    remaining = iter(transforms)
    module = PlainModule(model, lambda output: next(remaining)(output))
    with pytest.raises(glc.GlcError, match="a later batch"):
        glc.evaluate(module, override_config(cfg, ["TEST.BATCH_SIZE", 3]))


def test_evaluate_scores_every_split(tiny_run, model):
    assert glc.evaluate(model)["clips"] == 5
    scores = glc.evaluate(model, split="train")
    assert scores["clips"] == scores["training_clips"] == 10
    assert scores == glc.evaluate(model, split="train")  # it is not augmented
    with pytest.raises(glc.GlcError, match="no 'val' clips"):
        glc.evaluate(model, split="val")
    cfg = override_config(tiny_run, ["DATA.VAL_FRACTION", 0.3])
    assert glc.evaluate(glc.build_model(cfg), split="val")["clips"] == 3
    with pytest.raises(glc.GlcError, match="3 of the 3 clips"):  # it was trained on them
        glc.evaluate(model, cfg, "val")


def test_evaluate_rejects_invalid_arguments(tiny_run, model):
    with pytest.raises(glc.GlcError, match="`cfg` is required"):
        glc.evaluate(nn.Identity())
    with pytest.raises(glc.GlcError, match=r"must return a tensor of shape \(5, 4, h, w\)"):
        glc.evaluate(nn.Identity(), tiny_run)
    with pytest.raises(glc.GlcError, match="'dev'"):
        glc.evaluate(model, split="dev")


@pytest.mark.parametrize(
    "transform",
    [lambda heatmap: heatmap * (1 + 1e-6), lambda heatmap: (255 * heatmap).round().byte()],
    ids=["rounded_above_one", "uint8"],
)
def test_evaluate_recognizes_maps_that_exceed_one(cfg, model, transform):
    module = PlainModule(model, lambda output: transform(scale_to_unit_maximum(output)))
    assert glc.evaluate(module, cfg) == glc.evaluate(module, cfg, output="probabilities")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_evaluate_accepts_model_cast_to_another_dtype(tiny_run, model, dtype):
    cast_model = glc.load(tiny_run.OUTPUT_DIR).to(dtype)
    expected = glc.evaluate(model)["log2_likelihood"]
    assert glc.evaluate(cast_model)["log2_likelihood"] == pytest.approx(expected, abs=0.01)
    assert {parameter.dtype for parameter in cast_model.parameters()} == {dtype}
