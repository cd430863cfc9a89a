import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch.distributions import Categorical, kl_divergence

from glc.losses import LOSSES
from glc.metrics import make_gaze_labels

GRID = (12, 20)


@pytest.fixture
def arguments():
    torch.manual_seed(0)
    log_probabilities = torch.randn(6, math.prod(GRID)).log_softmax(1).unflatten(1, GRID)
    gaze = 0.9 * torch.rand(6, 2)
    return log_probabilities, make_gaze_labels(gaze, GRID), gaze


@pytest.mark.parametrize("name", ["kl_prediction_label", "kl_label_prediction"])
def test_kl_loss_matches_torch_distributions(name):
    torch.manual_seed(0)
    log_probabilities, log_labels = (2 * torch.randn(2, 6, 256)).log_softmax(2)
    prediction = Categorical(log_probabilities.exp())
    label = Categorical(log_labels.exp())
    arguments = (prediction, label) if name == "kl_prediction_label" else (label, prediction)
    actual = LOSSES[name](
        log_probabilities.view(6, 16, 16), log_labels.exp().view(6, 16, 16), torch.zeros(6, 2)
    )
    torch.testing.assert_close(actual, kl_divergence(*arguments) / math.log(256), atol=1e-4, rtol=0)


def compute_reference_loss(name, prediction, label, gaze):
    height, width = GRID
    if name == "cc":
        return 1 - stats.pearsonr(prediction.ravel(), label.ravel()).statistic
    if name == "nss":
        return -stats.zscore(prediction, None)[round(gaze[1] * height), round(gaze[0] * width)]
    if name == "bce":
        scaled = prediction / label.max()
        target = label / label.max()
        return -np.mean(target * np.log(scaled) + (1 - target) * np.log(1 - scaled))
    rows, columns = np.indices(GRID)
    mean = [
        np.average(columns / width, None, prediction),
        np.average(rows / height, None, prediction),
    ]
    return math.dist(mean, gaze) ** 2


@pytest.mark.parametrize("name", ["cc", "nss", "bce", "l2"])
def test_loss_matches_numpy_formula(name, arguments):
    frames = zip(
        arguments[0].exp().numpy(), arguments[1].numpy(), arguments[2].tolist(), strict=True
    )
    expected = [compute_reference_loss(name, *frame) for frame in frames]
    np.testing.assert_allclose(LOSSES[name](*arguments), expected, atol=1e-5)


@pytest.mark.parametrize("name", LOSSES.builtin_modules)
def test_loss_moves_a_uniform_heatmap_to_the_gaze(name, arguments):
    _, labels, gaze = arguments
    logits = torch.zeros(len(gaze), math.prod(GRID), requires_grad=True)
    optimizer = torch.optim.Adam([logits], 0.2)
    for _ in range(60):
        optimizer.zero_grad()
        LOSSES[name](logits.log_softmax(1).unflatten(1, GRID), labels, gaze).sum().backward()
        optimizer.step()
    cells = torch.cartesian_prod(*(torch.arange(size) / size for size in GRID)).flip(1)
    # l2 constrains only the mean, and cc and nss are invariant to a uniform offset.
    points = logits.softmax(1) @ cells if name == "l2" else cells[logits.argmax(1)]
    torch.testing.assert_close(points, gaze, atol=0.06, rtol=0)
