"""The training step, validation and logging."""

import logging
import math
import multiprocessing
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import default_collate
from tqdm.std import TqdmDefaultWriteLock, tqdm

import glc
from glc.datasets.batch_sampler import ResumableBatchSampler
from glc.distributed import DistributedContext
from glc.engine.checkpointer import Checkpointer
from glc.engine.evaluators import GazeEvaluator
from glc.engine.optimizer import (
    get_learning_rate,
)
from glc.engine.trainer import Trainer
from glc.models import GazeNetwork
from glc.models.interface import GazeModel
from glc.weights import read_weights
from tests.helpers import toy_model
from tests.helpers.common import make_tiny_config
from tests.helpers.processes import (
    assert_complete_logs,
    assert_same_weights,
    read_final_weights,
    read_log_records,
)
from tests.helpers.training import build_trainer, load_batch


def test_train_step_matches_a_plain_pytorch_loop(recordings, tmp_path):
    overrides = [*toy_model.OVERRIDES, "SOLVER.CLIP_GRAD_L2NORM", 0.01]
    overrides += ["SOLVER.LR_FACTORS", "{encoder: 0.5, head: 0.5}"]
    cfg = make_tiny_config(recordings, tmp_path, *overrides)
    trainer = build_trainer(cfg)
    batch = load_batch(cfg)
    reference = glc.build_model(cfg)
    reference.load_state_dict(trainer.model.state_dict())
    first, last = reference.encoder[0], reference.head[1]
    groups = [{"params": [first.weight, last.weight]}, {"params": [first.bias], "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.05)
    for step in (1, 3, 5):
        for group in optimizer.param_groups:
            group["lr"] = 0.5 * get_learning_rate(cfg.SOLVER, step / 3)
        optimizer.zero_grad()
        loss = reference.loss(batch).mean()
        loss.backward()
        grad_norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.01)
        optimizer.step()

        trainer.state.step = step
        result = trainer.train_step([batch], 3)
        assert result.is_finite
        assert result.loss.item() == pytest.approx(loss.item(), 1e-4)
        assert result.grad_norm.item() == pytest.approx(grad_norm.item(), 1e-4)
    torch.testing.assert_close(trainer.model.state_dict(), reference.state_dict())


@given(st.integers(1, 40), st.integers(1, 15), st.integers(1, 5), st.integers(1, 3))
def test_batch_sampler_yields_each_clip_once_per_epoch(clips, batch_size, size, accumulation_steps):
    sampler, seen = ResumableBatchSampler(clips, batch_size, seed=0), []
    steps = range(sampler.steps_per_epoch, 2 * sampler.steps_per_epoch)
    for rank in range(size):
        requests = list(
            sampler.iterate_requests(
                steps, DistributedContext(torch.device("cpu"), rank, size), accumulation_steps
            )
        )
        assert len(requests) == accumulation_steps * len(steps) and all(r.indices for r in requests)
        seen += [index for r in requests if not r.is_filler for index in r.indices]
    assert sorted(seen) == list(range(clips))
    assert sum(map(sampler.get_batch_size, steps)) == clips


def test_train_is_deterministic_for_a_seed(train, tiny_run):
    assert_same_weights(train("again"), tiny_run.OUTPUT_DIR)
    other, first = (
        read_final_weights(train("other", "RNG_SEED", 1)),
        read_final_weights(tiny_run.OUTPUT_DIR),
    )
    assert not any(torch.equal(other[name], first[name]) for name in first if first[name].ndim > 1)


@pytest.fixture
def float64_default():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def test_gradient_accumulation_equals_the_whole_batch(train, float64_default):
    """In float32, the order of summation alone moves a weight by 1e-5. In float64, by 1e-16."""
    sgd = ["SOLVER.OPTIMIZING_METHOD", "sgd", "SOLVER.CLIP_GRAD_L2NORM", 0, "SOLVER.BASE_LR", 0.1]
    sgd += ["MVIT.GLOBAL_EMBED", "max_tokens"]  # the default has BatchNorm, which sees one pass
    accumulated_run = train("parts", *sgd, "TRAIN.ACCUMULATE", 3)
    assert_same_weights(accumulated_run, train("whole", *sgd), tolerance=1e-12)


def test_train_writes_log_records_and_images(train):
    run = train("run", *toy_model.OVERRIDES, "LOG_PERIOD", 2)
    assert_complete_logs(run, 6)
    logged = read_log_records(run)
    assert [record["step"] for record in logged] == [2, 3, 4, 6]
    assert logged[2]["epoch"] == 4 / 3 and logged[2]["lr"] == pytest.approx(3e-3)
    for record in logged:
        assert record["loss"] > 0 and record["clips_per_second"] > 0 < record["data_wait"] < 1
    images = EventAccumulator(str(run)).Reload().Images("predictions")
    assert [image.step for image in images] == [3, 6]


def test_validation_selects_epoch_and_threshold_without_the_test_split(
    recordings, tmp_path, monkeypatch
):
    data = shutil.copytree(recordings, tmp_path / "data", ignore=shutil.ignore_patterns("test"))
    settings = [*toy_model.NOISY_OVERRIDES, "DATA.VAL_FRACTION", 0.2, "SOLVER.MAX_EPOCH", 5]
    settings += ["BN.NUM_BATCHES_PRECISE", 2, "SOLVER.BASE_LR", 0.05]
    reduce_sums, bonuses = GazeEvaluator.reduce_sums, iter([0, 2, 1, 0, 0, 2])

    def favor_second_epoch(*arguments):
        scores = reduce_sums(*arguments)
        return scores | {"f1_full": scores["f1_full"] + next(bonuses)}

    with monkeypatch.context() as patch:
        patch.setattr(GazeEvaluator, "reduce_sums", favor_second_epoch)
        weights = read_weights(
            glc.train(make_tiny_config(data, run := tmp_path / "run", *settings))
        )
    chosen, second = weights.provenance.validation, read_log_records(run, "val")[1]
    assert {"type": "val", "step": 4, **chosen} == second and chosen["clips"] == 2
    assert len(weights.tensors["fitted"]) == 8
    kept = [read_weights(path) for path in Checkpointer(run).list_checkpoints()]
    assert [checkpoint.train_state.step for checkpoint in kept] == [10, 8, 4]
    same = [torch.equal(c.tensors["head.1.weight"], weights.tensors["head.1.weight"]) for c in kept]
    assert same == [False, False, True]
    scores = glc.test(cfg := make_tiny_config(recordings, run, *settings))
    assert scores["threshold_held_out"] == chosen["threshold_full"]

    kept[-1].path.unlink()  # with the best epoch gone, the last is better than nothing
    weights.path.unlink()
    assert read_weights(glc.train(cfg)).provenance.validation["epoch"] == 5


def test_precise_batch_norm_uses_the_final_weights(train, recordings):
    run = train(
        "run", *toy_model.NOISY_OVERRIDES, "BN.NUM_BATCHES_PRECISE", 9, "TRAIN.BATCH_SIZE", 5
    )
    model = glc.load(run / "model.safetensors")
    dataset = glc.build_dataset(model.cfg, "train")
    features = model.encoder[0](default_collate([dataset[2, i] for i in range(10)]).video / 255)
    torch.testing.assert_close(model.encoder[1].running_mean, features.mean((0, 2, 3, 4)))


@pytest.mark.parametrize("use_bfloat16", [False, True])
@pytest.mark.parametrize("gaze", ["untracked", "nan"])
def test_train_step_is_finite_without_gaze(recordings, tmp_path, gaze, use_bfloat16):
    cfg = make_tiny_config(recordings, tmp_path)
    trainer = build_trainer(cfg)
    trainer.use_bfloat16 = use_bfloat16
    batch = load_batch(cfg)
    if gaze == "untracked":
        batch = batch._replace(labelled=batch.labelled & False, gaze_type=batch.gaze_type * 0)
    else:
        batch = batch._replace(gaze=batch.gaze * math.nan)
    result = trainer.train_step([batch], 3)
    assert result.is_finite and 0 <= result.loss < math.inf and 0 < result.grad_norm < math.inf


@pytest.mark.gpu
@pytest.mark.parametrize("model", [[], [*toy_model.NOISY_OVERRIDES, "BN.NUM_BATCHES_PRECISE", 2]])
def test_gpu_training_uses_bfloat16_and_resumes(train, monkeypatch, model):
    settings = [*model, "NUM_GPUS", 1, "DATA_LOADER.NUM_WORKERS", 2, "DATA.VAL_FRACTION", 0.2]
    settings += ["SOLVER.MAX_EPOCH", 10, "TRAIN.CHECKPOINT_MINUTES", 0]
    reference_run, step = train("unbroken", *settings), Trainer.train_step

    def interrupt_step_7(trainer, *arguments):
        assert trainer.use_bfloat16 == torch.cuda.is_bf16_supported(False)
        if trainer.state.step == 7:
            raise KeyboardInterrupt
        return step(trainer, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "train_step", interrupt_step_7)
        train("resumed", *settings)
    assert_complete_logs(resumed := train("resumed", *settings), 20, validated=range(2, 21, 2))
    actual, expected = (
        [record["loss"] for record in read_log_records(run)] for run in (resumed, reference_run)
    )
    assert actual == pytest.approx(expected, rel=0.02)  # GPU kernels do not repeat bit for bit
    assert '"device": "cuda"' in Path(resumed, "run.json").read_text()


@pytest.mark.gpu
def test_gpu_step_skips_nan_without_synchronizing(recordings, tmp_path):
    cfg = make_tiny_config(recordings, tmp_path)
    trainer = build_trainer(cfg, "cuda:0")
    batch = load_batch(cfg).to(trainer.context.device)
    trainer.train_step([batch], 3)
    expected = {name: tensor.clone() for name, tensor in trainer.model.named_parameters()}
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = trainer.train_step([batch._replace(weight=batch.weight * math.nan)], 3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not result.is_finite
    torch.testing.assert_close(dict(trainer.model.named_parameters()), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["SOLVER.LR_FACTORS.bakbone", 0.1], "named 'bakbone'.*'backbone'"),
        (["SOLVER.LR_FACTORS.decoder", -1], "decoder must be at least 0, got -1"),
        ([*toy_model.OVERRIDES, "SOLVER.LAYER_DECAY", 0.5], r"get_backbone_layers"),
        (["TRAIN.FREEZE_ENCODER", True], "nothing in the encoder is pretrained"),
    ],
)
def test_train_rejects_settings_without_effect(recordings, tmp_path, overrides, message):
    with pytest.raises(glc.GlcError, match=message):
        glc.train(make_tiny_config(recordings, tmp_path, *overrides))


def test_named_loss_terms_are_summed_and_logged(recordings, tmp_path, monkeypatch):
    glc.train(make_tiny_config(recordings, tmp_path / "whole", *toy_model.OVERRIDES))
    loss = GazeModel.loss

    def in_parts(model, batch):
        whole = loss(model, batch)
        return {"most": 0.75 * whole, "rest": 0.25 * whole}

    monkeypatch.setattr(GazeModel, "loss", in_parts)
    glc.train(make_tiny_config(recordings, tmp_path / "parts", *toy_model.OVERRIDES))
    assert_same_weights(tmp_path / "parts", tmp_path / "whole", 1e-5)
    for actual, whole in zip(
        read_log_records(tmp_path / "parts"), read_log_records(tmp_path / "whole"), strict=True
    ):
        fractions = [actual[name] / whole["loss"] for name in ("loss", "loss/most", "loss/rest")]
        assert fractions == pytest.approx([1, 0.75, 0.25], 1e-4)


def test_train_rejects_a_model_that_returns_logits(train, monkeypatch):
    forward = GazeNetwork.forward
    monkeypatch.setattr(GazeNetwork, "forward", lambda model, video: forward(model, video) + 1)
    with pytest.raises(glc.GlcError, match="must return log-probabilities"):
        train("run")


def test_train_rejects_a_model_that_returns_logits_only_in_training(train, monkeypatch):
    forward = GazeNetwork.forward
    monkeypatch.setattr(GazeNetwork, "forward", lambda model, x: forward(model, x) + model.training)
    with pytest.raises(glc.GlcError, match="must return log-probabilities"):
        train("run")


def test_train_leaves_the_start_method_unset_at_the_first_progress_bar(train, monkeypatch):
    monkeypatch.setattr(multiprocessing.context._default_context, "_actual_context", None)
    monkeypatch.setattr(logging.getLogger("glc"), "handlers", [])  # the CLI's handler uses tqdm
    monkeypatch.delattr(tqdm, "_lock", raising=False)
    monkeypatch.delattr(TqdmDefaultWriteLock, "mp_lock", raising=False)
    train("run", "SOLVER.MAX_EPOCH", 1)
    assert multiprocessing.get_start_method(allow_none=True) is None
