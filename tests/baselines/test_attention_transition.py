import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import glc
from glc.baselines.attention_transition import (
    TransitionNetwork,
    compute_channel_weights,
    compute_weighted_cross_entropy,
)
from glc.weights import read_weights
from tests.baselines.common import make_batch


def test_training_stage_updates_only_its_own_network(train_baseline):
    cfg, weights_path = train_baseline("attention_transition")
    torch.manual_seed(cfg.RNG_SEED)
    before = glc.build_model(cfg).state_dict()
    updated_modules = []
    for path in sorted(weights_path.parent.glob("checkpoints/step_*")):
        after = read_weights(path).tensors
        modules = {key.split(".")[0] for key in after if not torch.equal(before[key], after[key])}
        updated_modules.append(modules - {"stage"})
        before = after
    assert updated_modules == [{"saliency"}, {"transition"}, {"fusion"}]
    assert after["stage"] == 3


@pytest.mark.parametrize(
    ("gaze", "has_gradient"),
    [([[0.2, 0.2]] * 4, False), ([[0.2, 0.2]] * 2 + [[0.8, 0.8]] * 2, True)],
)
def test_transition_loss_trains_lstm_only_between_fixations(gaze, has_gradient):
    transition = TransitionNetwork(narrow=8)
    rgb_features, flow_features = torch.rand(2, 1, 4, 64, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):  # as on a GPU
        loss = transition.compute_loss(rgb_features, flow_features, make_batch(gaze, [1] * 4))
    loss.backward()
    assert transition.lstm.weight_ih_l0.grad.any() == has_gradient


@pytest.mark.parametrize("is_fixating", [False, True])
def test_transition_keeps_weights_in_fixation_and_otherwise_uses_lstm(is_fixating):
    transition = TransitionNetwork(narrow=8)
    transition.fixation[-1].bias.data = torch.tensor([0.0, 99 if is_fixating else -99])
    weights = torch.rand(1, 64)
    actual, _ = transition(weights, torch.rand(1, 64, 2, 2), None)
    assert torch.allclose(actual, weights if is_fixating else transition.lstm(weights)[0])


@given(st.floats(0, 1), st.floats(0, 1))
def test_channel_weights_average_window_inside_map(x, y):
    features = torch.arange(96.0).view(2, 6, 8) ** 2
    gaze = torch.tensor([x, y])
    left = min(max(int(gaze[0] * 8) - 1, 0), 5)
    top = min(max(int(gaze[1] * 6) - 1, 0), 3)
    expected = features[:, top : top + 3, left : left + 3].mean((1, 2))
    assert torch.allclose(compute_channel_weights(features, gaze), expected)


def test_weighted_cross_entropy_weights_by_distance_and_skips_untracked_frames():
    logits = torch.randn(1, 2, 8, 8)
    total = 0
    for row, column in np.ndindex(8, 8):
        distance = math.dist((column / 8, row / 8), (0.25, 0.5))
        logit = logits[0, 0, row, column]
        target = math.exp(-((distance * 960) ** 2) / (2 * 70**2))
        log_likelihood = target * F.logsigmoid(logit) + (1 - target) * F.logsigmoid(-logit)
        total -= (1 + distance) * log_likelihood
    actual = compute_weighted_cross_entropy(logits, make_batch([[0.25, 0.5]] * 2, [1, 0]))
    assert actual.item() == pytest.approx(total.item() / 128, rel=1e-5)
