"""GLC Live: a per-frame image backbone and a causal head, for streaming video.

The head applies attention within each frame, then attention over earlier frames, then GLC. Its
logits are upsampled and added to a center prior.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from glc.errors import GlcError
from glc.losses import compute_kl_label_prediction
from glc.metrics.heatmaps import get_label_grid, resample_heatmaps
from glc.models import kernels
from glc.models.block import Block, init_linear_layers
from glc.models.fusions import FusionBuilder, apply_fusion
from glc.models.gaze_loss import Loss, compute_gaze_loss, sum_loss_terms
from glc.models.interface import GazeModel, log_softmax_per_frame
from glc.models.prior import GaussianPrior
from glc.models.timm_backbone import TimmBackbone
from glc.structures import Batch

if TYPE_CHECKING:
    from glc.datasets.dataset import ClipDataset
    from glc.datasets.sampling import Window

POS_EMBED_GRID = (16, 16)  # interpolated to the backbone's grid
MAX_AGE_FRAMES = 32  # frames further apart than this share one attention bias
BACKBONE_PREFIX = "backbone.model."  # of the timm model's keys in the state dict


class TemporalAttention(nn.Module):
    """Causal attention from each token to the same token in its own and in earlier frames.

    Time is encoded only by a relative position bias, indexed by age (the query's frame index minus
    the key's). So the result does not depend on a frame's absolute position in the window.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.q = nn.Linear(width, width)
        self.kv = nn.Linear(width, 2 * width)
        self.proj = nn.Linear(width, width)
        self.age_bias = nn.Parameter(torch.zeros(heads, 2 * MAX_AGE_FRAMES + 1))
        init_linear_layers(self)

    def forward(self, x: Tensor, output_count: int, look_ahead: bool = False) -> Tensor:
        """Return the updated tokens of the latest frames, (B, output_count, N, C).

        Args:
            x: Tokens (B, T, N, C).
            output_count: The number of frames to compute, at the end of the window.
            look_ahead: Whether to omit the causal mask.
        """
        batch_size, frame_count, token_count, _ = x.shape
        normalized = self.norm(x.transpose(1, 2).flatten(0, 1))  # (B * N, T, C)
        q = self.q(normalized[:, -output_count:]).unflatten(2, (self.heads, -1)).transpose(1, 2)
        k, v = self.kv(normalized).unflatten(2, (2, self.heads, -1)).transpose(1, 3).unbind(2)

        frame_indices = torch.arange(frame_count, device=x.device)
        ages = frame_indices[-output_count:, None] - frame_indices
        bias = self.age_bias[:, MAX_AGE_FRAMES + ages.clamp(-MAX_AGE_FRAMES, MAX_AGE_FRAMES)]
        if not look_ahead:
            bias = bias.masked_fill(ages < 0, -math.inf)
        # With only T keys, a fused attention kernel gains nothing.
        attention = (q @ k.mT * q.shape[3] ** -0.5 + bias).softmax(3)
        update = self.proj((attention.to(v.dtype) @ v).transpose(1, 2).flatten(2))
        return x[:, -output_count:] + update.unflatten(0, (batch_size, token_count)).transpose(1, 2)


class CausalHead(nn.Module):
    """Maps a window of per-frame backbone features to one logit per patch.

    Args:
        backbone_width: The channel count of the backbone's features.
        grid: The size (h, w) of the backbone's features.
        width: The head's channel count.
        heads: The number of attention heads.
        temporal: Whether tokens attend to earlier frames.
        global_token: Whether to prepend the mean of each frame's tokens as a global token.
        build_fusion: Builds the fusion module from `width`, `heads` and `hidden_width`.
        dropout: The channel dropout rate on the backbone's features.
    """

    def __init__(
        self,
        backbone_width: int,
        grid: Sequence[int],
        width: int = 128,
        heads: int = 4,
        temporal: bool = True,
        global_token: bool = True,
        build_fusion: FusionBuilder | None = None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.has_global_token = global_token
        self.frame_grid = (1, grid[0], grid[1])
        self.embed = nn.Sequential(
            nn.LayerNorm(backbone_width, elementwise_affine=False), nn.Linear(backbone_width, width)
        )
        self.dropout = nn.Dropout2d(dropout)
        self.positions = nn.Parameter(0.02 * torch.randn(1, width, *POS_EMBED_GRID))
        self.spatial = Block(width, heads, hidden_width=2 * width)
        self.temporal = TemporalAttention(width, heads) if temporal else None
        self.fusion = build_fusion(width, heads, hidden_width=2 * width) if build_fusion else None
        out_width = width if self.fusion is None else 2 * width
        self.norm = nn.LayerNorm(out_width, eps=1e-6)
        self.classifier = nn.Linear(out_width, 1, bias=False)  # the softmax would cancel a bias
        nn.init.zeros_(self.classifier.weight)

    def encode_features(self, features: Tensor) -> Tensor:
        """Map each frame's features (N, C, h, w) to tokens (N, 1 + h * w, width), global first."""
        pos_embed = F.interpolate(self.positions, features.shape[2:], mode="bilinear")
        x = kernels.run(self.embed, self.dropout(features).flatten(2).mT) + pos_embed.flatten(2).mT
        if self.has_global_token:
            x = torch.cat([x.mean(1, keepdim=True), x], dim=1)
        return self.spatial(x)

    def forward(self, x: Tensor, output_count: int, look_ahead: bool = False) -> Tensor:
        """Return one logit per patch of the latest frames, (B, output_count, h * w).

        Through temporal attention, each frame's global token summarizes the window up to it.

        Args:
            x: Windows of `encode_features` output, (B, T, tokens, width).
            output_count: The number of frames to compute, at the end of the window.
            look_ahead: Whether frames may also attend to later frames.
        """
        if self.temporal is not None:
            x = kernels.run(self.temporal, x, output_count, look_ahead)
        else:
            x = x[:, -output_count:]
        x = apply_fusion(self.fusion, x.flatten(0, 1), self.frame_grid).unflatten(0, x.shape[:2])
        logits = self.classifier(self.norm(x))[..., 0]
        return logits[..., 1:] if self.has_global_token else logits


def _convert_backbone_tensors(
    tensors: dict[str, Tensor], convert: Callable[[dict[str, Tensor]], dict[str, Tensor]]
) -> dict[str, Tensor]:
    """Apply `convert` to the timm model's part of a `LiveNetwork` state dict."""
    other_tensors = dict(tensors)
    backbone_tensors = {
        key.removeprefix(BACKBONE_PREFIX): other_tensors.pop(key)
        for key in tensors
        if key.startswith(BACKBONE_PREFIX)
    }
    converted = convert(backbone_tensors)
    return other_tensors | {BACKBONE_PREFIX + key: tensor for key, tensor in converted.items()}


class LiveNetwork(GazeModel):
    """GLC Live. The head's classifier starts at zero, so an untrained model equals the prior.

    Args:
        backbone: Encodes each frame independently.
        head: Maps windows of the backbone's features to logits.
        distillation_weight: The weight of the loss that distills the head without its causal mask
            into the causal head. 0 disables distillation.
    """

    causal = True

    def __init__(
        self, backbone: TimmBackbone, head: CausalHead, distillation_weight: float = 0
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head
        self.prior = GaussianPrior()
        self.is_prior_fitted = False
        self.distillation_weight = distillation_weight
        # Some timm models have layers that do not affect their patch tokens, and get no gradient.
        self.trains_every_parameter = backbone.tuning == "frozen"

    def forward(self, video: Tensor) -> Tensor:
        """Map RGB video (B, 3, T, H, W) to log-probabilities (B, T, H / 4, W / 4)."""
        return self.from_encoded(self._encode_video(video))

    def encode_frames(self, frames: Tensor) -> Tensor:
        return self.head.encode_features(self.backbone(frames))

    def from_encoded(self, encoded: Tensor) -> Tensor:
        return self._to_log_probabilities(self.head(encoded, encoded.shape[1]))

    def decode_last_frame(self, encoded: Tensor) -> Tensor:
        return self._to_log_probabilities(self.head(encoded, 1))[:, 0]

    def predict_batch(self, batch: Batch, windows: Sequence["Window"]) -> Tensor:
        return self.from_encoded(self._encode_batch(batch))

    def loss(self, batch: Batch) -> Loss:
        """Return each clip's loss (B,), or its three terms if distillation is enabled.

        Unlabeled frames are excluded, because a uniform label would only flatten the prior.
        """
        encoded = self._encode_batch(batch)
        frame_count = batch.gaze.shape[1]
        student = self._to_log_probabilities(self.head(encoded, frame_count), batch.region)
        loss = compute_gaze_loss(self.cfg, student, batch, uniform_labels=False)
        if not self.distillation_weight:
            return loss
        # The teacher is the same head without the causal mask.
        teacher = self._to_log_probabilities(
            self.head(encoded, frame_count, look_ahead=True), batch.region
        )
        divergence = compute_kl_label_prediction(student, teacher.detach().exp(), batch.gaze)
        teacher_loss = compute_gaze_loss(self.cfg, teacher, batch, uniform_labels=False)
        return {
            **(loss if isinstance(loss, dict) else {"gaze": loss}),
            "look_ahead": sum_loss_terms(teacher_loss),
            "distillation": self.distillation_weight * divergence.mean(1),
        }

    def training_set(self, dataset: "ClipDataset") -> "ClipDataset":
        """Fit the prior to `dataset`. Fine-tuning keeps it, and resuming restores its own."""
        self.prior.fit_points(dataset.get_view_fixations())
        self.is_prior_fitted = True
        return dataset

    def download_trunk(self) -> Mapping[str, Tensor]:
        return self.backbone.get_pretrained_state_dict()

    def import_trunk(self, tensors: Mapping[str, Tensor]) -> str:
        if "prior.mean" in tensors:  # loading its backbone alone would discard the trained head
            raise GlcError(
                "it is a GLC Live state dict without a config, and lacks some of this model's "
                "keys. Set the LIVE and BACKBONE keys that it was trained with."
            )
        return self.backbone.load_pretrained(tensors)

    def convert_initial_weights(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.is_prior_fitted:
            tensors = tensors | self.prior.state_dict(prefix="prior.")
        return _convert_backbone_tensors(tensors, self.backbone.convert_tuning)

    def resize_weights(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return _convert_backbone_tensors(tensors, self.backbone.resize_weights)

    def get_frozen_backbone(self) -> TimmBackbone | None:
        return self.backbone if self.backbone.tuning == "frozen" else None

    def get_backbone_layers(self) -> list[list[nn.Parameter]]:
        return self.backbone.get_layer_parameters()

    def _encode_video(self, video: Tensor) -> Tensor:
        """Map video (B, 3, T, H, W) to tokens (B, T, N, width)."""
        encoded = self.encode_frames(video.transpose(1, 2).flatten(0, 1))
        return encoded.unflatten(0, (video.shape[0], -1))

    def _encode_batch(self, batch: Batch) -> Tensor:
        """Return tokens (B, T, N, width), from cached backbone features if the batch has them."""
        if not batch.features.numel():
            return self._encode_video(batch.video)
        features = batch.features.flatten(0, 1).movedim(3, 1).float()
        return self.head.encode_features(features).unflatten(0, batch.features.shape[:2])

    def _to_log_probabilities(self, logits: Tensor, region: Tensor | None = None) -> Tensor:
        """Upsample patch logits (B, T, patches) to the label grid, add the prior and normalize."""
        row_count, column_count = self.backbone.grid
        label_grid = get_label_grid((self.backbone.size, self.backbone.size))
        # A logit refers to its patch's center. After padding by one patch on each side, the view
        # therefore starts at index 0.5.
        logits = logits.float().unflatten(2, (row_count, column_count))
        padded = F.pad(logits, (1, 1, 1, 1), "replicate")
        left = 0.5 / (column_count + 2)
        top = 0.5 / (row_count + 2)
        upsampled = resample_heatmaps(padded, label_grid, (left, top, 1 - 3 * left, 1 - 3 * top))
        return log_softmax_per_frame(
            upsampled + self.prior.compute_log_probabilities(label_grid, region).unsqueeze(-3)
        )
