"""Saving and strictly loading weights files."""

import argparse
import pickle
from datetime import datetime
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import glc
from glc.errors import GlcError
from glc.weights import initialize_model, read_initial_weights
from tests.golden import seeded
from tests.helpers.common import make_tiny_config


def test_load_restores_saved_config_and_outputs(tmp_path):
    cfg = make_tiny_config("", "unused", "MVIT.FUSION", "none", "MODEL.TEMPERATURE", 3)
    model = glc.build_model(cfg).eval()
    glc.save_weights(tmp_path / "any.suffix", model)
    loaded = glc.load(tmp_path / "any.suffix")

    assert loaded.cfg == model.cfg
    assert not loaded.training
    video = torch.rand(1, 3, 4, 32, 32)
    assert torch.equal(loaded(video), model(video))


def test_initialize_model_rejects_different_architecture(tmp_path):
    path = tmp_path / "model.safetensors"
    glc.save_weights(path, glc.build_model(make_tiny_config("", "unused", "MVIT.FUSION", "none")))
    model = glc.build_model(make_tiny_config("", "unused", "TRAIN.CHECKPOINT_FILE_PATH", path))
    with pytest.raises(GlcError, match=r"Config mismatch.*MVIT\.FUSION is none .* and glc "):
        initialize_model(model, read_initial_weights(model.cfg))


def test_load_strips_nested_wrapper_prefixes(tmp_path):
    model = glc.build_model(make_tiny_config())
    wrapped = {f"module._orig_mod.{key}": tensor for key, tensor in model.state_dict().items()}
    torch.save({"state_dict": wrapped}, tmp_path / "wrapped.pt")
    loaded = glc.load(tmp_path / "wrapped.pt", model.cfg)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_load_validates_released_weights(tmp_path, log_capture):
    state_dict = {key: torch.ones(()).expand(shape) for key, shape in seeded.SHAPES.items()}

    def save_and_load(state_dict, config_yaml="DATA:\n  TARGET_FPS: 30"):
        torch.save({"model_state": state_dict, "cfg": config_yaml}, tmp_path / "file.pyth")
        return glc.load(tmp_path / "file.pyth")

    assert save_and_load(state_dict | {"head.bias": torch.ones(1)}).cfg.DATA.TARGET_FPS == 30
    assert len({record for record in log_capture.records if "head.bias" in record.message}) == 1
    with pytest.raises(GlcError, match=r"norm\.bias has shape \(3,\)"):
        save_and_load(state_dict | {"norm.bias": torch.ones(3)})
    with pytest.raises(GlcError, match="frame rate"):
        save_and_load(state_dict, config_yaml="")
    state_dict["blocks.2.norm1.gamma"] = state_dict.pop("blocks.2.norm1.weight")
    with pytest.raises(
        GlcError, match=r"Missing keys: blocks\.2\.norm1\.weight.*Unexpected keys: .*norm1\.gamma"
    ):
        save_and_load(state_dict)


class CreatesFileOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_load_does_not_unpickle_objects(tmp_path):
    marker_path = tmp_path / "executed"
    weights_path = tmp_path / "weights"
    weights_path.write_bytes(pickle.dumps({"model_state": CreatesFileOnUnpickle(marker_path)}, 2))
    with pytest.raises(GlcError, match="not a checkpoint"):
        glc.load(weights_path)
    assert not marker_path.exists()


def test_load_does_not_import_stored_plugins(tmp_path):
    marker_path = tmp_path / "executed"
    (tmp_path / "plugin.py").write_text(f"open({str(marker_path)!r}, 'w').close()")
    model = glc.build_model(make_tiny_config())
    model.cfg.PLUGINS = [str(tmp_path / "plugin.py")]
    glc.save_weights(tmp_path / "weights", model)
    glc.load(tmp_path / "weights")
    assert not marker_path.exists()


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: b"<!DOCTYPE html><html>Sign in", "not a checkpoint.*web page"),
        (lambda content: b"", "not a checkpoint.*empty"),
        (lambda content: content[:-100], "corrupt or truncated"),
        (lambda content: content[:-100] + bytes(byte ^ 1 for byte in content[-100:]), "checksum"),
    ],
)
def test_load_error_names_corrupt_file_and_cause(tmp_path, corrupt, message):
    path = tmp_path / "weights.pyth"
    glc.save_weights(path, glc.build_model(make_tiny_config()))
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(GlcError, match=rf"weights\.pyth is .*{message}"):
        glc.load(path)


@pytest.mark.parametrize(
    "value",
    [
        np.float64(0.5),
        np.int32(3),
        np.arange(3.0),
        argparse.Namespace(lr=np.float32(1), output=Path("runs")),
        SimpleNamespace(start=datetime(2024, 1, 1)),
        torch.__version__,
    ],
)
def test_load_accepts_passive_objects_beside_state_dict(tmp_path, value):
    model = glc.build_model(make_tiny_config())
    torch.save({"state_dict": model.state_dict(), "extra": value}, tmp_path / "checkpoint.pt")
    loaded = glc.load(tmp_path / "checkpoint.pt", model.cfg)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_load_names_the_pickled_class_that_it_rejects(tmp_path):
    torch.save({"state_dict": {"a": torch.ones(1)}, "rate": Fraction(1, 3)}, tmp_path / "a.pt")
    with pytest.raises(glc.GlcError, match=r"a\.pt.*pickled fractions\.Fraction"):
        glc.load(tmp_path / "a.pt")
