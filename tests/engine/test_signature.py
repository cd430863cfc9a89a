"""Which changes make a different run, and which input settings fine-tuning takes."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import glc
from glc.config import override_config
from glc.config.loader import import_plugin
from glc.engine.signature import RunSignature
from glc.fileio import fingerprint_file
from glc.weights import read_weights
from tests.helpers import toy_model
from tests.helpers.common import ROOT, make_tiny_config


@pytest.fixture
def initial_weights(tmp_path):
    overrides = ["DATA.SAMPLING_RATE", 4, "DATA.TARGET_FPS", 30]
    glc.save_weights(tmp_path / "slow", glc.build_model(make_tiny_config("", "x", *overrides)))
    return tmp_path / "slow"


def test_fine_tuning_takes_input_settings_from_the_weights(
    recordings, initial_weights, tmp_path, log_capture
):
    overrides = ["TRAIN.CHECKPOINT_FILE_PATH", initial_weights, "SOLVER.MAX_EPOCH", 1]
    cfg = make_tiny_config(recordings, tmp_path / "run", *overrides)
    data = glc.load(glc.train(cfg)).cfg.DATA
    assert (data.SAMPLING_RATE, data.TARGET_FPS) == (4, 30)
    assert "DATA.TARGET_FPS 30" in log_capture.text

    initial_weights.unlink()  # a run goes on without the file that it started from
    cfg.SOLVER.MAX_EPOCH = 2
    assert data == glc.load(glc.train(cfg)).cfg.DATA


def test_fine_tuning_keeps_input_settings_that_the_user_set(
    recordings, initial_weights, tmp_path, log_capture
):
    (tmp_path / "mine.yaml").write_text("_BASE_: demo.yaml\nDATA:\n  SAMPLING_RATE: 3\n")
    overrides = [
        "DATA.PATH_PREFIX",
        recordings,
        "OUTPUT_DIR",
        tmp_path / "run",
        "DATA.NUM_FRAMES",
        6,
    ]
    overrides += ["MVIT.EMBED_DIM", 8, "MVIT.STAGE_DEPTHS", [1, 1], "MVIT.DECODER_HEADS", [2, 2]]
    overrides += [
        "TRAIN.CHECKPOINT_FILE_PATH",
        initial_weights,
        "SOLVER.MAX_EPOCH",
        1,
        "NUM_GPUS",
        0,
    ]
    data = glc.load(glc.train(glc.load_config(tmp_path / "mine.yaml", overrides))).cfg.DATA
    assert (data.NUM_FRAMES, data.SAMPLING_RATE, data.TARGET_FPS) == (6, 3, 30)
    assert data.TEST_CROP_SIZE == 32 and re.search(r"SAMPLING_RATE 3.*4", log_capture.text)


def test_signature_identifies_initial_weights_by_content(recordings, initial_weights, tmp_path):
    def train(start, epochs):
        overrides = ["TRAIN.CHECKPOINT_FILE_PATH", start, "SOLVER.MAX_EPOCH", epochs]
        return read_weights(glc.train(make_tiny_config(recordings, tmp_path / "run", *overrides)))

    train(initial_weights, 1)
    moved = initial_weights.rename(tmp_path / "moved")
    assert train(moved, 2).train_state.step == 6
    glc.save_weights(moved, glc.build_model(glc.load(moved).cfg))
    with pytest.raises(glc.GlcError, match=r"different run.*CHECKPOINT_FILE_PATH"):
        train(moved, 2)


def test_signature_changes_with_plugin_code(recordings, tmp_path):
    plugin = tmp_path / "plugin.py"
    plugin.write_text(Path(toy_model.__file__).read_text().replace('"toy"', '"edited"'))
    overrides = ["PLUGINS", [str(plugin)], "MODEL.MODEL_NAME", "edited", "SOLVER.MAX_EPOCH", 1]
    glc.train(make_tiny_config(recordings, tmp_path / "run", *overrides))
    plugin.write_text(plugin.read_text().replace("nn.Tanh", "nn.ReLU"))
    with pytest.raises(glc.GlcError, match=r"different run.*PLUGINS"):
        glc.train(make_tiny_config(recordings, tmp_path / "run", *overrides))


@pytest.mark.parametrize("resume_changed", [False, True])
def test_signature_changes_with_training_videos(tiny_run, recordings, tmp_path, resume_changed):
    """Two videos are exchanged, so the set of videos and all labels stay the same."""
    data = shutil.copytree(recordings, tmp_path / "data")
    run = shutil.copytree(tiny_run.OUTPUT_DIR, tmp_path / "run")
    for source, target in [("000", "001"), ("001", "000")]:
        video = recordings / f"train/synthetic_train_{source}/video.mp4"
        shutil.copy(video, data / f"train/synthetic_train_{target}")
    cfg = make_tiny_config(data, run, "TRAIN.RESUME_CHANGED", resume_changed)
    with pytest.raises(glc.GlcError, match="run: the training or validation videos have changed"):
        glc.train(cfg)


def test_signature_of_format_2_weights_changes_with_training_videos(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/v2", tmp_path / "copy"))
    video = Path("study/train/P1/a/video.mp4")
    video.write_bytes(video.read_bytes() + b"\0\0\0\x08free")  # an empty MP4 box
    with pytest.raises(glc.GlcError, match="run: the training or validation videos have changed"):
        glc.train(glc.load_config("fine_tuning/config.yaml"))


def test_signature_hashes_every_byte_of_initial_weights(tmp_path):
    path = tmp_path / "initial.pth"
    cfg = make_tiny_config("", "unused", "TRAIN.CHECKPOINT_FILE_PATH", path)
    content = bytearray(1 << 20)
    path.write_bytes(content)
    original = RunSignature.from_config(cfg, None)
    format_2 = replace(original, initial_weights=fingerprint_file(path))

    content[10_000] = 1  # between two samples of the fingerprint
    path.write_bytes(content)
    expected = ["the weights in TRAIN.CHECKPOINT_FILE_PATH have changed"]
    assert RunSignature.from_config(cfg, None).diff(original) == expected
    assert original.diff(format_2) == []

    content[0] = 1
    path.write_bytes(content)
    assert RunSignature.from_config(cfg, None).diff(format_2) == expected


def write_plugin(path, model_name):
    path.write_text(Path(toy_model.__file__).read_text().replace('"toy"', f'"{model_name}"'))
    return ["PLUGINS", [str(path)], "MODEL.MODEL_NAME", model_name, "SOLVER.MAX_EPOCH", 1]


def test_train_restarts_after_a_crash_before_the_first_checkpoint(recordings, tmp_path):
    plugin = tmp_path / "plugin.py"
    overrides = write_plugin(plugin, "crashing")
    source = plugin.read_text()
    plugin.write_text(source.replace("super().loss(batch)", "1 / 0"))
    with pytest.raises(ZeroDivisionError):
        glc.train(make_tiny_config(recordings, tmp_path / "run", *overrides))
    plugin.write_text(source)
    path = glc.train(make_tiny_config(recordings, tmp_path / "run", *overrides))
    assert read_weights(path).train_state.step == 3
    assert not list(path.parent.glob("*.kept*"))


def test_resume_changed_allows_only_other_code_and_labels(recordings, tmp_path):
    data = shutil.copytree(recordings, tmp_path / "data")
    plugin = tmp_path / "plugin.py"
    cfg = make_tiny_config(data, tmp_path / "run", *write_plugin(plugin, "commented"))
    glc.train(cfg)
    plugin.write_text(plugin.read_text() + "# a comment\n")
    import_plugin(str(plugin))
    shutil.copy(data / "train/synthetic_train_000/gaze.csv", data / "train/synthetic_train_001")
    cfg = override_config(cfg, ["SOLVER.MAX_EPOCH", 2])
    with pytest.raises(glc.GlcError, match=r"PLUGINS.*labels.*set TRAIN\.RESUME_CHANGED True"):
        glc.train(cfg)
    cfg = override_config(cfg, ["TRAIN.RESUME_CHANGED", True])
    with pytest.raises(glc.GlcError, match="RNG_SEED is 0 in the stored run"):
        glc.train(override_config(cfg, ["RNG_SEED", 1]))
    weights = read_weights(glc.train(cfg))
    assert weights.train_state.step == 6
    assert weights.provenance.resumed_changes == [
        "the source files of PLUGINS or of custom code have changed",
        "the training clips or labels have changed",
    ]


def test_format_1_run_resumes_without_a_data_signature(tmp_path, monkeypatch, log_capture):
    """Its labels are changed in the pack, as a corrected reader would change them."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/v1", tmp_path / "copy"))
    Path("run/model.safetensors").unlink()
    labels = dict(np.load("pack/labels.npz"))
    labels["type"][:3] = glc.GazeType.UNTRACKED
    np.savez("pack/labels.npz", **labels)
    assert read_weights(glc.train(glc.load_config("run/config.yaml"))).train_state.step == 2
    assert "does not identify its training data" in log_capture.text
    assert len(json.loads(Path("run/run.json").read_text())["starts"]) == 2


@pytest.mark.parametrize("has_config", [True, False], ids=["trained", "state_dict"])
def test_resumed_fine_tuning_rejects_a_removed_input_key(
    recordings, initial_weights, tmp_path, has_config
):
    if not has_config:
        torch.save(glc.load(initial_weights).state_dict(), initial_weights)
    overrides = ["TRAIN.CHECKPOINT_FILE_PATH", initial_weights, "SOLVER.MAX_EPOCH", 1]
    glc.train(make_tiny_config(recordings, tmp_path / "run", *overrides, "DATA.TARGET_FPS", 12))
    expected = 30 if has_config else 24
    with pytest.raises(
        glc.GlcError, match=rf"TARGET_FPS is 12\S* in the stored run and {expected}"
    ):
        glc.train(make_tiny_config(recordings, tmp_path / "run", *overrides))


def test_signature_changes_with_validation_labels(recordings, tmp_path):
    data = shutil.copytree(recordings, tmp_path / "data")
    (data / "test").rename(data / "val")
    cfg = make_tiny_config(data, tmp_path / "run")
    glc.train(cfg)
    log_path = data / "val/synthetic_test_001/gaze.csv"
    table = pd.read_csv(log_path)
    table.assign(x=table.x * 0.9).to_csv(log_path, index=False)
    with pytest.raises(glc.GlcError, match=r"run: the validation clips or labels.*RESUME_CHANGED"):
        glc.train(cfg)

    overrides = ["TRAIN.RESUME_CHANGED", True, "SOLVER.MAX_EPOCH", 3]
    state = read_weights(glc.train(override_config(cfg, overrides))).train_state
    assert state.best_steps[0] == 6  # the first epoch that was scored on the new labels


def test_signature_distinguishes_only_a_disabled_feature_cache():
    def build_signature(limit_gb):
        cfg = make_tiny_config("", "unused", "DATA.FEATURE_CACHE_GB", limit_gb)
        return RunSignature.from_config(cfg, None)

    assert build_signature(5).diff(build_signature(20)) == []
    assert len(build_signature(0).diff(build_signature(20))) == 1
