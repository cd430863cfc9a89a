"""When training uses torch.compile."""

import logging

import pytest
import torch

import glc
from glc.engine import compiler
from tests.helpers import toy_model
from tests.helpers.common import make_tiny_config
from tests.helpers.training import build_trainer, load_batch


def test_should_compile_needs_a_long_gpu_run_and_a_working_compiler(monkeypatch, caplog):
    with torch.device("meta"):
        model = glc.build_model(glc.load_config("egtea/glc.yaml"))
    monkeypatch.setattr(logging.getLogger("glc"), "propagate", True)
    gpu, clips = torch.device("cuda"), 25 * 8232
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "is_compiler_available", lambda _: True)
        assert compiler.should_compile(model, gpu, clips)
        assert not compiler.should_compile(model, gpu, 100)
        assert not compiler.should_compile(model, torch.device("cpu"), clips)
    make_compiler_fail(monkeypatch)
    assert (
        not compiler.is_compiler_available(torch.device("cpu"))
        and "without torch.compile" in caplog.text
    )


def make_compiler_fail(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("Python.h: No such file or directory")

    torch.compiler.reset()
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", fail)


@pytest.mark.parametrize("setting", ["null", "true"])
def test_compile_error_is_raised_only_if_compiling_was_requested(
    recordings, tmp_path, monkeypatch, setting
):
    make_compiler_fail(monkeypatch)
    monkeypatch.setattr("glc.engine.compiler.should_compile", lambda *_: True)
    cfg = make_tiny_config(recordings, tmp_path, *toy_model.OVERRIDES, "TRAIN.COMPILE", setting)
    trainer = build_trainer(cfg)
    batch = load_batch(cfg, 4)
    if cfg.TRAIN.COMPILE:
        with pytest.raises(RuntimeError, match=r"Python\.h"):
            trainer.train_step([batch], 4)
    else:
        assert trainer.train_step([batch], 4).is_finite
