"""Initial weights, freezing and the GPU check."""

from pathlib import Path
from urllib.error import URLError

import pytest
import torch

import glc
from glc import device
from glc.cli import main
from glc.engine.checkpointer import Checkpointer
from glc.engine.optimizer import (
    get_optimizer_state,
)
from glc.models import MViT
from glc.models.convert import to_slowfast_key
from glc.models.interface import GazeModel
from glc.weights import initialize_model, read_initial_weights, read_weights
from tests.helpers import toy_model
from tests.helpers.common import make_tiny_argv, make_tiny_config
from tests.helpers.processes import (
    assert_complete_logs,
    read_final_weights,
)
from tests.helpers.training import build_trainer


@pytest.mark.parametrize("model", [[], [*toy_model.NOISY_OVERRIDES, "BN.NUM_BATCHES_PRECISE", 2]])
def test_freeze_encoder_keeps_encoder_tensors(train, model):
    source = train("source", *model, "SOLVER.MAX_EPOCH", 1)
    start = [*model, "TRAIN.CHECKPOINT_FILE_PATH", Checkpointer(source).list_checkpoints()[0]]
    before = read_weights(start[-1]).tensors
    tuned = train("tuned", *start, "TRAIN.FREEZE_ENCODER", True)
    assert_complete_logs(tuned, 6)  # from epoch 0, though the file is a checkpoint of epoch 1
    changed = {
        name
        for name, tensor in read_final_weights(tuned).items()
        if not torch.equal(tensor, before[name])
    }
    assert not any(name.startswith("encoder.") for name in changed)
    assert changed >= {n for n in before if not n.startswith("encoder.") and before[n].ndim > 1}


def test_initial_weights_contribute_no_epoch_or_optimizer_state(recordings, tmp_path, monkeypatch):
    def import_trunk(model, tensors):
        return str(model.encoder[0].load_state_dict(tensors))

    monkeypatch.setattr(GazeModel, "import_trunk", import_trunk)
    backbone = {"weight": torch.rand(4, 3, 1, 4, 4), "bias": torch.rand(4)}
    optimizer = {"state": {0: {"exp_avg": torch.ones(7)}}, "param_groups": [{"lr": 9.0}]}
    torch.save(
        {"epoch": 199, "model_state": backbone, "optimizer_state": optimizer}, tmp_path / "k"
    )
    start = [*toy_model.OVERRIDES, "TRAIN.CHECKPOINT_FILE_PATH", tmp_path / "k"]
    trainer = build_trainer(make_tiny_config(recordings, tmp_path / "run", *start))
    assert trainer.epoch == 0 and not get_optimizer_state(trainer.optimizer, trainer.model)
    assert torch.equal(trainer.model.encoder[0].weight, backbone["weight"])
    trainer.run()
    assert_complete_logs(tmp_path / "run", 6)


def test_failed_weight_download_names_the_remedy(train, tmp_path, monkeypatch):
    def offline(*_, **__):
        raise URLError("no network")

    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", offline)
    with pytest.raises(glc.GlcError, match=r"no network.*TRAIN.CHECKPOINT_FILE_PATH scratch"):
        train("run", "TRAIN.CHECKPOINT_FILE_PATH", "pretrained")
    assert not list(tmp_path.rglob("*.safetensors"))


def test_freeze_encoder_trains_parameters_missing_from_kinetics(recordings, tmp_path):
    backbone = MViT((16, 64, 64), 8, 1, (1, 1), 4, 2, class_token=True, global_embed="none")
    torch.save(
        {to_slowfast_key(n): t for n, t in backbone.state_dict().items()}, tmp_path / "k.pth"
    )
    argv = ["TRAIN.CHECKPOINT_FILE_PATH", tmp_path / "k.pth", "TRAIN.FREEZE_ENCODER", True]
    cfg = make_tiny_config(recordings, tmp_path / "run", *argv)
    torch.manual_seed(cfg.RNG_SEED)
    initialize_model(model := glc.build_model(cfg), read_initial_weights(cfg))
    glc.train(cfg)
    glc.train(
        make_tiny_config(recordings, tmp_path / "run", *argv, "SOLVER.MAX_EPOCH", 3)
    )  # resumed
    after = read_final_weights(tmp_path / "run")
    for name, before in model.named_parameters():
        pretrained = name.startswith("encoder.backbone") and "global_embed" not in name
        if pretrained or before.ndim > 1:
            assert torch.equal(before, after[name]) == pretrained, name


@pytest.mark.parametrize("embedding", ["conv_tokens", "max_input"])
@pytest.mark.parametrize(("frames", "size"), [(8, 32), (4, 72), (2, 64)])
def test_initial_weights_are_resized_to_the_input_shape(tmp_path, embedding, frames, size):
    """Resized weights give what the trained ones give on that shape."""
    kind = ["MVIT.GLOBAL_EMBED", embedding]
    glc.save_weights(
        path := tmp_path / "w", trained := glc.build_model(make_tiny_config("", "x", *kind))
    )
    sizes = ["DATA.TRAIN_CROP_SIZE", size, "DATA.TEST_CROP_SIZE", size, "DATA.NUM_FRAMES", frames]
    sizes += ["DATA.TRAIN_JITTER_SCALES", [size, size], "TRAIN.CHECKPOINT_FILE_PATH", path]
    model = glc.build_model(make_tiny_config("", "x", *kind, *sizes))
    assert not initialize_model(model, read_initial_weights(model.cfg))
    video = torch.rand(1, 3, 1, 1, 1).expand(1, 3, frames, size, size)
    actual, expected = (m.eval().encoder.backbone.embed(video).tokens for m in (model, trained))
    torch.testing.assert_close(actual[:, 1:], expected[:, 1:])
    assert torch.cosine_similarity(actual[:, 0], expected[:, 0]) > 0.95
    assert (actual[:, 0].norm() / expected[:, 0].norm()).item() == pytest.approx(1, abs=0.2)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine's GPU works")
def test_unusable_gpu_stops_training(recordings, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(device, "_list_nvidia_devices", lambda: ["/dev/nvidia0"])
    argv = make_tiny_argv(recordings, tmp_path, *toy_model.OVERRIDES)
    with pytest.raises(SystemExit, match=r"(?s)NVIDIA GPU.*Update the driver.*NUM_GPUS 0"):
        main(["train", *argv, "NUM_GPUS", "1"])
    main(["train", *argv])
    main(["test", *argv, "NUM_GPUS", "1"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert device.diagnose_gpu() is None


@pytest.mark.parametrize("wrapper", [None, "state_dict", "model_state"])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
def test_bare_state_dict_loads_with_a_config(tiny_run, recordings, tmp_path, wrapper, prefix):
    trained = glc.load(Path(tiny_run.OUTPUT_DIR, "model.safetensors"))
    state = {prefix + name: tensor for name, tensor in trained.state_dict().items()}
    torch.save({wrapper: state, "epoch": 3} if wrapper else state, path := tmp_path / "bare.pt")
    argv = ["TRAIN.CHECKPOINT_FILE_PATH", path, "SOLVER.MAX_EPOCH", 0]
    started = glc.load(glc.train(make_tiny_config(recordings, tmp_path / "run", *argv)))
    for model in (started, glc.load(path, tiny_run)):
        torch.testing.assert_close(model.state_dict(), trained.state_dict(), rtol=0, atol=0)
    with pytest.raises(glc.GlcError, match="contains no config"):
        glc.load(path)
