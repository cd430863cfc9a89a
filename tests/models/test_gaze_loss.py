import math

import pytest
import torch

import glc
from glc.losses import LOSSES
from glc.models.gaze_loss import compute_gaze_loss
from tests.helpers.common import make_tiny_config
from tests.helpers.processes import read_log_records
from tests.helpers.training import load_batch


@glc.register_loss("entropy")
def compute_entropy(log_probabilities, labels, gaze):
    return -(log_probabilities.exp() * log_probabilities).sum((1, 2))


glc.register_loss("batch_mean")(lambda *arguments: compute_entropy(*arguments).mean())
glc.register_loss("detached")(lambda *arguments: compute_entropy(*arguments).detach())


@pytest.mark.parametrize("name", [*LOSSES.builtin_modules, "entropy"])
def test_only_kl_losses_train_frames_without_gaze(name, recordings):
    cfg = make_tiny_config(recordings, "unused", "MODEL.LOSS_FUNC", name)
    batch = load_batch(cfg)
    batch.labelled[:] = True
    batch.labelled[0] = False
    batch.gaze[0] = math.nan
    logits = torch.randn(*batch.labelled.shape, 64, requires_grad=True)
    loss = compute_gaze_loss(cfg, logits.log_softmax(2).unflatten(2, (8, 8)), batch)
    loss.sum().backward()
    assert logits.grad.isfinite().all()
    assert logits.grad[1].any()
    assert logits.grad[0].any() == name.startswith("kl_")


def test_extra_losses_are_weighted_summed_and_logged(recordings, tmp_path):
    overrides = ["MODEL.EXTRA_LOSSES", {"cc": 0.5, "entropy": 0.01}, "SOLVER.MAX_EPOCH", 1]
    glc.train(make_tiny_config(recordings, tmp_path, *overrides, "LOG_PERIOD", 1))
    record = read_log_records(tmp_path)[0]
    terms = {key: value for key, value in record.items() if key.startswith("loss/")}
    assert terms.keys() == {"loss/kl_label_prediction", "loss/cc", "loss/entropy"}
    assert record["loss"] == pytest.approx(sum(terms.values()))
    # The untrained model is nearly uniform over 8 x 8 cells, and some frames have no gaze.
    assert 0.7 * 0.01 * math.log(64) < terms["loss/entropy"] <= 0.01 * math.log(64)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["MODEL.LOSS_FUNC", "entropie"], "MODEL.LOSS_FUNC: 'entropie' is unknown.*entropy"),
        (["MODEL.EXTRA_LOSSES.ncc", 1], "MODEL.EXTRA_LOSSES: 'ncc' is unknown"),
        (["MODEL.EXTRA_LOSSES.cc", -1], "MODEL.EXTRA_LOSSES.cc is -1"),
        (["MODEL.EXTRA_LOSSES.cc", 1, "MODEL.LOSS_FUNC", "cc"], "already MODEL.LOSS_FUNC"),
        (["MODEL.LOSS_FUNC", "batch_mean"], r"returned shape \(\).*each frame"),
        (["MODEL.EXTRA_LOSSES.detached", 1], "'detached' has no gradient"),
    ],
)
def test_train_rejects_invalid_loss(overrides, message, recordings, tmp_path):
    with pytest.raises(glc.GlcError, match=message):
        glc.train(make_tiny_config(recordings, tmp_path, *overrides))


def test_train_rejects_extra_loss_that_the_model_ignores(recordings, tmp_path, monkeypatch):
    monkeypatch.setattr(
        glc.GazeModel, "loss", lambda model, batch: model(batch.video).mean((1, 2, 3))
    )
    with pytest.raises(glc.GlcError, match="has cc, but the model glc defines its own loss"):
        glc.train(make_tiny_config(recordings, tmp_path, "MODEL.EXTRA_LOSSES.cc", 1))
