"""Gaze losses, selected by MODEL.LOSS_FUNC and MODEL.EXTRA_LOSSES.

Each maps log-probabilities (N, h, w), label heatmaps (N, h, w) and the gaze (N, 2) to one loss per
frame, (N,). The KL divergences are divided by log(h w), as in the paper.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from glc.registry import Registry

LossFunction = Callable[[Tensor, Tensor, Tensor], Tensor]
LABEL_EPSILON = 1e-10
# The losses that also train frames without measured gaze, towards a uniform label, as in the paper.
UNIFORM_LABEL_LOSSES = ("kl_prediction_label", "kl_label_prediction")
LOSSES: Registry[LossFunction] = Registry(
    "MODEL.LOSS_FUNC",
    dict.fromkeys([*UNIFORM_LABEL_LOSSES, "cc", "nss", "bce", "l2"], __name__),
    other_keys=("MODEL.EXTRA_LOSSES",),
)


def register_loss(name: str) -> Callable[[LossFunction], LossFunction]:
    """Return a decorator that registers a gaze loss.

    The loss is called as `loss(log_probabilities, labels, gaze)`, on float32 tensors of shapes
    (N, h, w), (N, h, w) and (N, 2), and returns one value per frame, (N,). Each label is a Gaussian
    that sums to one, at the gaze: x and y in [0, 1]. The values of frames without measured gaze
    are discarded.

    Args:
        name: The value of MODEL.LOSS_FUNC, or the key of MODEL.EXTRA_LOSSES, that selects it.
    """
    return LOSSES.register(name)


def _compute_log_ratio(log_probabilities: Tensor, labels: Tensor) -> Tensor:
    return log_probabilities - (labels + LABEL_EPSILON).log()


def _sum_over_cells(terms: Tensor) -> Tensor:
    height, width = terms.shape[-2:]
    return terms.sum((-2, -1)) / math.log(height * width)


def _standardize(heatmaps: Tensor) -> Tensor:
    """Return the z-scores (N, h * w) of heatmaps (N, h, w) that each sum to one."""
    cells = heatmaps.flatten(1)
    centered = cells * cells.shape[1] - 1
    return centered * (centered.square().mean(1, keepdim=True) + 1e-8).rsqrt()


@register_loss("kl_prediction_label")
def compute_kl_prediction_label(
    log_probabilities: Tensor, labels: Tensor, gaze: Tensor | None = None
) -> Tensor:
    """Return KL(prediction || label), the paper's loss."""
    log_ratio = _compute_log_ratio(log_probabilities, labels)
    return _sum_over_cells(log_probabilities.exp() * log_ratio)


@register_loss("kl_label_prediction")
def compute_kl_label_prediction(
    log_probabilities: Tensor, labels: Tensor, gaze: Tensor | None = None
) -> Tensor:
    """Return KL(label || prediction), which converges faster from random weights."""
    return _sum_over_cells(-labels * _compute_log_ratio(log_probabilities, labels))


@register_loss("cc")
def compute_cc_loss(log_probabilities: Tensor, labels: Tensor, gaze: Tensor) -> Tensor:
    """Return one minus the Pearson correlation of the prediction and the label."""
    return 1 - (_standardize(log_probabilities.exp()) * _standardize(labels)).mean(1)


@register_loss("nss")
def compute_nss_loss(log_probabilities: Tensor, labels: Tensor, gaze: Tensor) -> Tensor:
    """Return the negative z-score of the prediction in the gaze's cell, the label's peak."""
    gaze_cells = labels.flatten(1).argmax(1, keepdim=True)
    return -_standardize(log_probabilities.exp()).gather(1, gaze_cells)[:, 0]


@register_loss("bce")
def compute_bce_loss(log_probabilities: Tensor, labels: Tensor, gaze: Tensor) -> Tensor:
    """Return Gaze-LLE's mean binary cross-entropy over cells, with a label whose peak is 1.

    Our heatmaps sum to one, so the prediction is scaled like the label instead of by a sigmoid.
    """
    peak = labels.amax((1, 2), keepdim=True)
    targets = labels / peak
    log_positive = (log_probabilities - peak.log()).clamp(max=-1e-4)
    log_negative = (-log_positive.expm1()).log()
    return -(targets * log_positive + (1 - targets) * log_negative).mean((1, 2))


@register_loss("l2")
def compute_l2_loss(log_probabilities: Tensor, labels: Tensor, gaze: Tensor) -> Tensor:
    """Return the squared distance from the prediction's expected position to the gaze."""
    _, height, width = log_probabilities.shape
    probabilities = log_probabilities.exp()
    x = (probabilities.sum(1) * torch.arange(width, device=gaze.device) / width).sum(1)
    y = (probabilities.sum(2) * torch.arange(height, device=gaze.device) / height).sum(1)
    return (torch.stack([x, y], 1) - gaze).square().sum(1)
