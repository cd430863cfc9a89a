"""Applies the losses that a config selects to a batch of heatmaps."""

from collections.abc import Collection

import torch
from torch import Tensor

from glc.config import Config
from glc.errors import GlcError
from glc.losses import LOSSES, UNIFORM_LABEL_LOSSES
from glc.metrics.heatmaps import make_gaze_labels
from glc.structures import Batch

Loss = Tensor | dict[str, Tensor]  # for each clip, (B,): one loss, or terms that are summed


def apply_loss(name: str, log_probabilities: Tensor, labels: Tensor, gaze: Tensor) -> Tensor:
    """Call a registered loss in float32, and return its value for each frame, (B, T).

    Args:
        name: The loss.
        log_probabilities: The predictions, (B, T, h, w).
        labels: Heatmaps of the same shape.
        gaze: Positions (B, T, 2), as x and y in [0, 1].
    """
    inputs = [tensor.flatten(0, 1).float() for tensor in (log_probabilities, labels, gaze)]
    with torch.autocast(gaze.device.type, enabled=False):
        values = LOSSES[name](*inputs)
    frame_count = len(inputs[0])
    if not isinstance(values, Tensor) or values.shape != (frame_count,):
        actual = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else type(values)
        raise GlcError(
            f"The loss '{name}' returned {actual}, but must return one value for each frame: a "
            f"tensor of shape ({frame_count},)."
        )
    if inputs[0].requires_grad and not values.requires_grad:
        raise GlcError(
            f"The loss '{name}' has no gradient. Compute it from `log_probabilities` with "
            "differentiable PyTorch operations, without argmax, detach or NumPy."
        )
    return values.view(gaze.shape[:2])


def compute_gaze_loss(
    cfg: Config, log_probabilities: Tensor, batch: Batch, uniform_labels: bool = True
) -> Loss:
    """Return MODEL.LOSS_FUNC or, with MODEL.EXTRA_LOSSES, each weighted term by name.

    Args:
        cfg: The config.
        log_probabilities: The predictions, (B, T, h, w).
        batch: The batch that they were made for.
        uniform_labels: Whether the KL losses train frames without measured gaze towards a uniform
            heatmap. Otherwise, and in every other loss, such frames count as zero.
    """
    grid = log_probabilities.shape[-2:]
    gaze = batch.gaze.nan_to_num(0.5)

    def compute_term(name: str) -> Tensor:
        if uniform_labels and name.lower() in UNIFORM_LABEL_LOSSES:
            labels = make_gaze_labels(batch.gaze, grid, batch.labelled)
            return apply_loss(name, log_probabilities, labels, gaze).mean(1)
        values = apply_loss(name, log_probabilities, make_gaze_labels(gaze, grid), gaze)
        return (values * batch.labelled).mean(1)

    loss = compute_term(cfg.MODEL.LOSS_FUNC)
    if not cfg.MODEL.EXTRA_LOSSES:
        return loss
    extra_terms = {
        name: weight * compute_term(name) for name, weight in cfg.MODEL.EXTRA_LOSSES.items()
    }
    return {cfg.MODEL.LOSS_FUNC: loss, **extra_terms}


def sum_loss_terms(loss: Loss) -> Tensor:
    """Return each clip's total loss, (B,)."""
    return torch.stack(list(loss.values())).sum(0) if isinstance(loss, dict) else loss


def check_losses_registered(cfg: Config) -> None:
    """Raise if the config names an unknown loss."""
    LOSSES.get_entry(cfg.MODEL.LOSS_FUNC, "MODEL.LOSS_FUNC")
    for name in cfg.MODEL.EXTRA_LOSSES:
        LOSSES.get_entry(name, "MODEL.EXTRA_LOSSES")


def check_extra_losses_applied(cfg: Config, terms: Collection[str]) -> None:
    """Raise if a model's loss `terms` omit one of MODEL.EXTRA_LOSSES."""
    for name in cfg.MODEL.EXTRA_LOSSES:
        if name not in terms:
            raise GlcError(
                f"MODEL.EXTRA_LOSSES has {name}, but the model {cfg.MODEL.MODEL_NAME} defines its "
                "own loss without that term."
            )
