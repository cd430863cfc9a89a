"""Action recognition (the paper's Table 4): the encoder with a classifier instead of a decoder."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from glc.models.block import init_linear_layers
from glc.models.gaze import Encoder, EncoderModel
from glc.models.interface import VideoModel, to_unit_range
from glc.models.tokens import split_tokens
from glc.structures import Batch

MIXUP_ALPHA = 0.8


def sample_mixing_mask(size: Sequence[int], probability: float, device: torch.device) -> Tensor:
    """Return the weight (H, W) of a second clip at each pixel: uniform for mixup, a box for CutMix.

    It samples on `device` without branching, so a step neither synchronizes nor recompiles.
    torchvision's MixUp and CutMix sample on the host, which would break the compiled graph.

    Args:
        size: The frame size (H, W).
        probability: The probability of mixing at all. Otherwise the mask is zero.
        device: The device to sample on.
    """
    # CutMix draws the box's area from Beta(1, 1), which is uniform.
    mix_draw, cutmix_draw, box_area, *box_center = torch.rand(5, device=device)
    alpha = torch.full((), MIXUP_ALPHA, device=device)
    mixup_weight = torch.distributions.Beta(alpha, alpha, validate_args=False).sample()
    box_rows, box_columns = (
        ((torch.arange(length, device=device) + 0.5) / length - center).abs() < box_area.sqrt() / 2
        for length, center in zip(size, box_center, strict=True)
    )
    mask = torch.where(cutmix_draw < 0.5, (box_rows[:, None] & box_columns).float(), mixup_weight)
    return mask * (mix_draw < probability)


def _mix_input(rows: Tensor, mask: Tensor) -> Tensor:
    """Mix an input (B, T, ...) with its reverse: by `mask` (H, W) if an image, or by its mean."""
    if rows.shape[2:4] != mask.shape:
        return rows.lerp(rows.flip(0), mask.mean())
    return rows.lerp(rows.flip(0), mask[..., None] if rows.ndim == 5 else mask)


class ActionModel(VideoModel):
    """The base class of action models, which map video (B, 3, T, H, W) to logits (B, classes)."""

    def loss(self, batch: Batch) -> Tensor:
        """Return each clip's cross-entropy (B,), averaged over its repeated augmentations.

        With probability AUG.MIX_PROB, the batch is mixed with its reverse by mixup or CutMix.
        """
        video = to_unit_range(batch.video.flatten(0, -5))  # (B * repeats, 3, T, H, W)
        actions = batch.action.repeat_interleave(len(video) // len(batch.action))
        mask = sample_mixing_mask(video.shape[-2:], self.cfg.AUG.MIX_PROB, video.device)
        inputs = {
            name: _mix_input(rows.flatten(0, batch.video.ndim - 5), mask)
            for name, rows in batch.inputs.items()
        }
        logits = self.forward_inputs(video.lerp(video.flip(0), mask), inputs).float()
        one_hot = F.one_hot(actions, logits.shape[1]).float()
        targets = one_hot.lerp(one_hot.flip(0), mask.mean())
        losses = F.cross_entropy(
            logits, targets, reduction="none", label_smoothing=self.cfg.AUG.LABEL_SMOOTHING
        )
        return losses.view(len(batch.action), -1).mean(1)


class ActionNetwork(EncoderModel, ActionModel):
    """An encoder and a linear classifier.

    Args:
        encoder: Maps video to a list of `Stage`.
        class_count: The number of action classes.
        dropout: The dropout rate before the classifier.
        class_token: Whether to classify the last special token, or the mean of the local tokens.
    """

    def __init__(
        self,
        encoder: Encoder,
        class_count: int = 106,
        dropout: float = 0.5,
        class_token: bool = False,
    ) -> None:
        super().__init__()
        self.uses_class_token = class_token
        self.encoder = encoder
        self.dropout = nn.Dropout(dropout)
        self.classifier = nn.Linear(encoder.out_width, class_count)
        init_linear_layers(self.classifier)

    def forward(self, video: Tensor) -> Tensor:
        """Map RGB video (B, 3, T, H, W) to logits (B, class_count)."""
        special, volume = split_tokens(*self.encoder(video)[-1])
        pooled = special[:, -1] if self.uses_class_token else volume.mean((2, 3, 4))
        return self.classifier(self.dropout(pooled))
